//! Turns our operators into DataFusion's. Each result has the operator's columns, in their order.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Decimal256Type};
use datafusion::catalog::TableProvider;
use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::{
    Column, JoinConstraint, JoinType, NullEquality, ScalarValue, UnnestOptions,
};
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::functions_window::all_default_window_functions;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::{
    self as logical, Expr, LogicalPlan, LogicalPlanBuilder as Builder, SortExpr,
    WindowFunctionDefinition, cast, lit,
};

use super::expression::{column, compile, name};
use super::scan::Sizing;
use super::{Effort, Request, scan};
use crate::error::{Error, Result};
use crate::lake::Reader;
use crate::plan::{Aggregate, Call, Join, JoinKind, Limit, Rel, SortKey, Window};
use crate::values::{Batch, Id, Scalar, Type, Var, decimal};

/// The name of the work table whose rows the caller gives.
pub(crate) const GIVEN: &str = "given";
/// The first rows of a longer limit are found by a whole sort, which can spill.
const LONGEST_TOP: usize = 100_000;
/// Ten billion values of this many digits cannot overflow their sum.
const SAFE_DIGITS: u8 = 28;

pub(super) struct Lowering<'a> {
    request: &'a Request<'a>,
    effort: &'a Effort,
    sizing: Sizing,
    /// Counts down, so that it gives ids that the binder did not.
    spare: Cell<Id>,
}

fn sorts(order: &[SortKey]) -> Vec<SortExpr> {
    order.iter().map(|key| column(key.var.id).sort(!key.descending, key.nulls_first)).collect()
}

fn columns(vars: &[Var]) -> Vec<Expr> {
    vars.iter().map(|var| column(var.id)).collect()
}

fn project(plan: LogicalPlan, exprs: Vec<Expr>) -> Result<LogicalPlan> {
    Ok(Builder::from(plan).project(exprs)?.build()?)
}

fn has_wide_sum(call: &Call) -> bool {
    call.name == "sum" && matches!(call.args[0].ty, Type::Numeric(it) if it.precision > SAFE_DIGITS)
}

fn arguments(call: &Call) -> Result<Vec<Expr>> {
    let mut args = columns(&call.args);
    if has_wide_sum(call) {
        args[0] = cast(args[0].clone(), DataType::Decimal256(66, call.args[0].ty.scale() as i8));
    }
    for constant in &call.constants {
        args.push(lit(ScalarValue::try_from_array(
            &constant.array(&Batch::new(Vec::new(), 1))?,
            0,
        )?));
    }
    args.extend((args.is_empty() && call.name == "count").then(|| lit(1i64)));
    Ok(args)
}

fn aggregate_function(call: &Call) -> Option<Arc<logical::AggregateUDF>> {
    all_default_aggregate_functions()
        .into_iter()
        .find(|it| it.name() == call.name || it.aliases().iter().any(|it| it == call.name))
}

impl<'a> Lowering<'a> {
    pub(super) fn new(request: &'a Request<'a>, effort: &'a Effort, sizing: Sizing) -> Self {
        Self { request, effort, sizing, spare: Cell::new(Id::MAX) }
    }

    fn spare(&self) -> Id {
        self.spare.replace(self.spare.get() - 1)
    }

    fn expr(&self, scalar: &Scalar) -> Result<Expr> {
        Ok(compile(scalar.clone().fold(Some(self.request.moment.now))?, self.spare()))
    }

    fn table(&self, provider: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
        Ok(Builder::scan(format!("t{}", self.spare()), provider_as_source(provider), None)?
            .build()?)
    }

    pub(super) fn sorted(&self, rel: &Rel, order: &[SortKey]) -> Result<LogicalPlan> {
        let plan = self.lower(rel)?;
        if order.is_empty() {
            Ok(plan)
        } else {
            Ok(Builder::from(plan).sort(sorts(order))?.build()?)
        }
    }

    fn lower(&self, rel: &Rel) -> Result<LogicalPlan> {
        let builder = |input: &Rel| self.lower(input).map(Builder::from);
        Ok(match rel {
            Rel::Scan(own) => {
                let reader = Reader::new(own, self.request.moment.version(&own.input)?.clone())?;
                self.table(scan::of_table(reader, self.sizing, self.effort)?)?
            }
            Rel::Values(vars, rows) => {
                self.table(scan::of_batch(&Batch::of_cells(vars, rows)?, vars)?)?
            }
            Rel::WorkTable(own, vars) => match &self.request.given {
                Some(batch) if own == GIVEN => self.table(scan::of_batch(batch, vars)?)?,
                _ => self.table(Arc::new(CteWorkTable::new(own, scan::schema(vars))))?,
            },
            Rel::Filter(input, conditions) => {
                builder(input)?.filter(self.expr(&Scalar::all(conditions.clone()))?)?.build()?
            }
            Rel::Project(input, items) => {
                let item = |(var, value): &(Var, Scalar)| Ok(self.expr(value)?.alias(name(var.id)));
                project(self.lower(input)?, items.iter().map(item).collect::<Result<_>>()?)?
            }
            Rel::Join(join) => project(self.join(join)?, columns(&rel.columns()))?,
            Rel::Union(vars, inputs) => {
                let input = |(input, own): &(Rel, Vec<Var>)| {
                    let items =
                        own.iter().zip(vars).map(|(own, var)| column(own.id).alias(name(var.id)));
                    project(self.lower(input)?, items.collect()).map(Arc::new)
                };
                LogicalPlan::Union(logical::Union::try_new_with_loose_types(
                    inputs.iter().map(input).collect::<Result<_>>()?,
                )?)
            }
            Rel::Unnest(input, arrays) => {
                let names = arrays
                    .iter()
                    .map(|(array, _)| Column::new_unqualified(name(array.id)))
                    .collect();
                let plain = Vec::from_iter(
                    input.columns().iter().map(|var| column(var.id).alias(name(var.id))),
                );
                let options = UnnestOptions::new().with_preserve_nulls(false);
                let plan = Builder::from(project(self.lower(input)?, plain)?)
                    .unnest_columns_with_options(names, options)?
                    .build()?;
                let items = input
                    .columns()
                    .into_iter()
                    .zip(rel.columns())
                    .map(|(own, var)| column(own.id).alias(name(var.id)));
                project(plan, items.collect())?
            }
            Rel::Aggregate(Aggregate { input, keys, calls }) => {
                let call = |call: &Call| {
                    let function = aggregate_function(call)
                        .ok_or_else(|| Error::Engine(format!("{} is missing", call.name)))?;
                    let filter = call.filter.as_ref().map(|var| column(var.id).into());
                    let own = AggregateFunction::new_udf(
                        function,
                        arguments(call)?,
                        call.distinct,
                        filter,
                        Vec::new(),
                        None,
                    );
                    Ok(Expr::AggregateFunction(own).alias(format!("raw{}", call.output.id)))
                };
                let plan = builder(input)?.aggregate(
                    columns(keys),
                    calls.iter().map(call).collect::<Result<Vec<_>>>()?,
                )?;
                self.with_results(plan.build()?, keys, calls.iter().collect())?
            }
            Rel::Window(window) => self.window(window)?,
            Rel::Limit(Limit { fetch: Some(0), .. }) => {
                self.lower(&Rel::Values(rel.columns(), Arc::default()))?
            }
            Rel::Limit(Limit { input, order, skip, fetch }) => {
                let top = fetch
                    .map(|fetch| fetch.saturating_add(*skip))
                    .filter(|top| *top <= LONGEST_TOP);
                let sorted = if order.is_empty() {
                    builder(input)?
                } else {
                    builder(input)?.sort_with_limit(sorts(order), top)?
                };
                sorted.limit(*skip, *fetch)?.build()?
            }
            Rel::Recursive(own, first, next, is_distinct) => builder(first)?
                .to_recursive_query(own.clone(), self.lower(next)?, *is_distinct)?
                .build()?,
        })
    }

    /// Brings the results of calls to their columns' types.
    fn with_results(
        &self,
        plan: LogicalPlan,
        kept: &[Var],
        calls: Vec<&Call>,
    ) -> Result<LogicalPlan> {
        let raw =
            |call: &Call| Expr::Column(Column::new_unqualified(format!("raw{}", call.output.id)));
        let typed = |call: &&Call| {
            if has_wide_sum(call) { raw(call) } else { cast(raw(call), call.output.ty.arrow()) }
                .alias(name(call.output.id))
        };
        let plan =
            project(plan, columns(kept).into_iter().chain(calls.iter().map(typed)).collect())?;
        let narrowed = |call: &&Call| {
            let ty = call.output.ty.clone();
            let narrow =
                Scalar::kernel("narrow", ty.clone(), [call.output.scalar()], move |args, _| {
                    let digits = args[0]
                        .array
                        .as_primitive::<Decimal256Type>()
                        .try_unary::<_, Decimal128Type, _>(decimal::narrow)?;
                    Ok(Arc::new(digits.with_data_type(ty.arrow())) as ArrayRef)
                });
            Ok(self
                .expr(&if has_wide_sum(call) { narrow } else { call.output.scalar() })?
                .alias(name(call.output.id)))
        };
        project(
            plan,
            columns(kept)
                .into_iter()
                .map(Ok)
                .chain(calls.iter().map(narrowed))
                .collect::<Result<_>>()?,
        )
    }

    fn window(
        &self,
        Window { input, partition, order, calls, .. }: &Window,
    ) -> Result<LogicalPlan> {
        let mut exprs = Vec::new();
        for (call, frame) in calls {
            let own = all_default_window_functions().into_iter().find(|it| it.name() == call.name);
            let function = own
                .map(WindowFunctionDefinition::WindowUDF)
                .or(aggregate_function(call).map(WindowFunctionDefinition::AggregateUDF));
            let mut function = WindowFunction::new(
                function.ok_or_else(|| Error::Engine(format!("{} is missing", call.name)))?,
                arguments(call)?,
            );
            (function.params.partition_by, function.params.order_by) =
                (columns(partition), sorts(order));
            (function.params.window_frame, function.params.filter) =
                (frame.clone(), call.filter.as_ref().map(|var| column(var.id).into()));
            exprs.push(Expr::from(function).alias(format!("raw{}", call.output.id)));
        }
        let plan = Builder::from(self.lower(input)?).window(exprs)?.build()?;
        self.with_results(plan, &input.columns(), calls.iter().map(|(call, _)| call).collect())
    }

    /// The rows of the largest table below, and the share of them that conditions leave.
    fn estimate(&self, rel: &Rel) -> (f64, f64) {
        let inputs = Vec::from_iter(rel.inputs().into_iter().map(|input| self.estimate(input)));
        let (rows, share) = inputs
            .iter()
            .fold((1.0, 1.0), |all: (f64, f64), one| (all.0.max(one.0), all.1 * one.1));
        match rel {
            Rel::Scan(scan) => {
                (self.request.moment.version(&scan.input).map_or(0.0, |it| it.rows() as f64), 1.0)
            }
            Rel::Filter(..) => (rows, share * 0.2),
            Rel::Aggregate(Aggregate { keys, .. }) if keys.is_empty() => (1.0, 1.0),
            Rel::Aggregate(_) => (rows * 0.2, share),
            Rel::Join(Join { kind: JoinKind::Inner | JoinKind::Full, .. }) => (rows, share),
            Rel::Join(_) => inputs[0],
            _ => (rows, share),
        }
    }

    fn join(&self, join: &Join) -> Result<LogicalPlan> {
        let keys = join.keys();
        let side = |rel: &Rel, keys: &[Scalar]| {
            let ids = Vec::from_iter(
                keys.iter().map(|key| key.as_column().map_or_else(|| self.spare(), |var| var.id)),
            );
            let computed = keys.iter().zip(&ids).filter(|(key, _)| key.as_column().is_none());
            let computed = computed.map(|(key, &id)| Ok(self.expr(key)?.alias(name(id))));
            let plan = project(
                self.lower(rel)?,
                columns(&rel.columns())
                    .into_iter()
                    .map(Ok)
                    .chain(computed)
                    .collect::<Result<_>>()?,
            )?;
            let keys = ids.into_iter().map(|id| {
                Ok(Expr::Column(
                    plan.schema().qualified_field_with_unqualified_name(&name(id))?.into(),
                ))
            });
            Ok::<_, Error>((keys.collect::<Result<Vec<_>>>()?, Arc::new(plan)))
        };
        let (mut first, mut second) =
            (side(&join.left, &keys.left)?, side(&join.right, &keys.right)?);
        // The first input is held in memory, so it should be the smaller.
        let [left, right] = [&join.left, &join.right]
            .map(|rel| self.estimate(rel))
            .map(|(rows, share)| rows * share);
        let mut kind = match join.kind {
            JoinKind::Inner => JoinType::Inner,
            JoinKind::Left => JoinType::Left,
            JoinKind::Full => JoinType::Full,
            JoinKind::Semi => JoinType::LeftSemi,
            JoinKind::Anti => JoinType::LeftAnti,
            JoinKind::Mark(_) => JoinType::LeftMark,
        };
        if right < left {
            (first, second, kind) = (second, first, kind.swap());
        }
        let filter =
            (!keys.rest.is_empty()).then(|| self.expr(&Scalar::all(keys.rest))).transpose()?;
        let nulls = if keys.nulls_match {
            NullEquality::NullEqualsNull
        } else {
            NullEquality::NullEqualsNothing
        };
        let on = first.0.into_iter().zip(second.0).collect();
        let plan = LogicalPlan::Join(logical::Join::try_new(
            first.1,
            second.1,
            on,
            filter,
            kind,
            JoinConstraint::On,
            nulls,
            false,
        )?);
        let JoinKind::Mark(mark) = &join.kind else { return Ok(plan) };
        let own = plan.schema().columns().pop().map(|it| Expr::Column(it).alias(name(mark.id)));
        project(plan, columns(&join.left.columns()).into_iter().chain(own).collect())
    }
}
