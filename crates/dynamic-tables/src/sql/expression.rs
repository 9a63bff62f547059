//! Binds expressions. What needs an operator of its own, such as an aggregate or a subquery, is given a
//! column at once and is kept *pending*, for the SELECT to add in its place.

use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CastKind, CeilFloorKind, Expr, NamedWindowDefinition, Query,
    Spanned, Subscript, UnaryOperator, Value,
};

use super::aggregates::Collector;
use super::parse::{name_of, parts_of, placed};
use super::scope::Scope;
use super::subqueries::Subqueries;
use super::windows::Windows;
use super::{Binder, calls, from, literals, query, unsupported};
use crate::error::{Error, Result};
use crate::functions::{self, arithmetic, array_of, call, compare, negate, resolve_literal, unify};
use crate::plan::{Rel, SortKey};
use crate::values::{Comparison, Op, Scalar, Type, Var};

const LARGEST_EXPRESSION: usize = 50_000;

pub(super) struct Expressions<'a> {
    pub(super) binder: &'a Binder<'a>,
    pub(super) scope: &'a Scope<'a>,
    pub(super) named_windows: &'a [NamedWindowDefinition],
    /// The order of `FROM`, if that is a subquery with `ORDER BY`.
    pub(super) input_order: &'a [SortKey],
    /// Stands for the place of each row of `FROM` in its array, if it comes from one.
    pub(super) position: Option<Var>,
    pub(super) aggregates: Collector,
    /// The calls of `GROUPING`.
    pub(super) groupings: Vec<(Var, Vec<Scalar>)>,
    pub(super) windows: Windows,
    pub(super) subqueries: Subqueries,
    /// The calls of set-returning functions, each with its array.
    pub(super) sets: Vec<(Var, Scalar)>,
}

fn comparison(op: &BinaryOperator) -> Option<Comparison> {
    Some(match op {
        BinaryOperator::Eq => Comparison::Equal,
        BinaryOperator::NotEq => Comparison::NotEqual,
        BinaryOperator::Lt => Comparison::Less,
        BinaryOperator::LtEq => Comparison::LessOrEqual,
        BinaryOperator::Gt => Comparison::Greater,
        BinaryOperator::GtEq => Comparison::GreaterOrEqual,
        _ => return None,
    })
}

fn opposite(comparison: Comparison) -> Comparison {
    use Comparison::*;
    match comparison {
        Equal | NotDistinct => NotEqual,
        NotEqual => Equal,
        Less => GreaterOrEqual,
        LessOrEqual => Greater,
        Greater => LessOrEqual,
        GreaterOrEqual => Less,
    }
}

/// Postgres gives several constants after `IN` one type with the value. That changes an answer only for
/// a `real`, which is otherwise compared as a `double precision`.
fn as_reals(value: &[Scalar], list: Vec<Vec<Scalar>>) -> Result<Vec<Vec<Scalar>>> {
    let is_constant = |item: &Scalar| item.ids().is_empty();
    let constants = Vec::from_iter(list.iter().flatten().filter(|item| is_constant(item)));
    let are_reals = matches!(value, [one] if one.ty == Type::Float4)
        && constants.len() > 1
        && constants.iter().all(|item| item.ty.becomes(&Type::Float4));
    let cast =
        |it: Scalar| if are_reals && is_constant(&it) { it.cast(&Type::Float4) } else { Ok(it) };
    list.into_iter().map(|item| item.into_iter().map(cast).collect()).collect()
}

fn escape_of(written: Option<&ast::ValueWithSpan>) -> Result<String> {
    let text = written.map_or(Some("\\".into()), |it| it.clone().into_string());
    text.filter(|it| it.chars().count() < 2)
        .ok_or_else(|| Error::sql("ESCAPE takes one character, or none"))
}

fn negated_if(is_negated: bool, condition: Scalar) -> Scalar {
    if is_negated { condition.negated() } else { condition }
}

/// The fields of `(a, b)` or `ROW(a, b)`. None for any other expression.
pub(super) fn fields(expr: &Expr) -> Result<Option<Vec<&Expr>>> {
    Ok(match expr {
        Expr::Tuple(items) => Some(items.iter().collect()),
        Expr::Function(ast::Function {
            name, args: ast::FunctionArguments::List(list), ..
        }) if parts_of(name) == ["row"] => {
            Some(calls::plain_arguments(&list.args)?).filter(|fields| fields.len() > 1)
        }
        _ => None,
    })
}

/// Rows are compared by their first column that differs.
fn compare_rows(comparison: Comparison, left: &[Scalar], right: &[Scalar]) -> Result<Scalar> {
    use Comparison::*;
    let first = |comparison| compare(comparison, left[0].clone(), right[0].clone());
    let rest = || compare_rows(comparison, &left[1..], &right[1..]);
    Ok(match comparison {
        _ if left.len() != right.len() || !(1..=100).contains(&left.len()) => {
            return Err(Error::sql(
                "rows that are compared must have equally many columns, and at most 100",
            ));
        }
        _ if left.len() == 1 => first(comparison)?,
        Equal | NotDistinct => Scalar::all(vec![first(comparison)?, rest()?]),
        NotEqual => compare_rows(Equal, left, right)?.negated(),
        _ => {
            let strictly = if matches!(comparison, Less | LessOrEqual) { Less } else { Greater };
            Scalar::boolean(Op::Or, [first(strictly)?, Scalar::all(vec![first(Equal)?, rest()?])])
        }
    })
}

impl<'a> Expressions<'a> {
    pub(super) fn new(binder: &'a Binder<'a>, scope: &'a Scope<'a>) -> Self {
        Self {
            binder,
            scope,
            named_windows: &[],
            input_order: &[],
            position: None,
            aggregates: Collector::default(),
            groupings: Vec::new(),
            windows: Windows::default(),
            subqueries: Subqueries::default(),
            sets: Vec::new(),
        }
    }

    /// The columns that exist only once the rows have been grouped.
    fn later_columns(&self) -> Vec<Var> {
        let calls =
            self.aggregates.calls.iter().map(|call| &call.output).chain(self.windows.columns());
        calls
            .chain(self.sets.iter().map(|(var, _)| var))
            .chain(self.groupings.iter().map(|(var, _)| var))
            .cloned()
            .collect()
    }

    pub(super) fn is_computed_later(&self, value: &Scalar) -> bool {
        value.uses_any(&self.later_columns())
    }

    pub(super) fn refuse_aggregates(&self, place: &str) -> Result<()> {
        match self.later_columns().is_empty() {
            true => Ok(()),
            false => Err(Error::sql(format!(
                "aggregates, window functions and set-returning functions are not allowed in {place}"
            ))),
        }
    }

    pub(super) fn refuse_pending(&self, place: &str) -> Result<()> {
        if self.subqueries.is_empty() {
            self.refuse_aggregates(place)
        } else {
            unsupported(&format!("a subquery in {place}"))
        }
    }

    pub(super) fn bind(&mut self, expr: &Expr) -> Result<Scalar> {
        let bound = self.binder.nested(|| match self.translate(expr)? {
            large if large.size() > LARGEST_EXPRESSION => {
                Err(Error::sql("an expression is too large"))
            }
            value => value.fold(None),
        });
        bound.map_err(|error| placed(error, expr.span()))
    }

    pub(super) fn condition(&mut self, expr: &Expr) -> Result<Scalar> {
        match self.bind(expr)? {
            value if value.ty.becomes(&Type::Bool) => value.cast(&Type::Bool),
            value => Err(placed(
                Error::sql(format!("a condition must be boolean, and not {}", value.ty)),
                expr.span(),
            )),
        }
    }

    /// For a filter, to which NULL is as good as false.
    pub(super) fn conditions(&mut self, expr: &Expr) -> Result<Vec<Scalar>> {
        let before = self.subqueries.len();
        let conditions = self.condition(expr)?.conjuncts();
        let arguments = self.aggregates.items.iter().map(|(_, value)| value);
        self.subqueries
            .forget_unused(before, &Vec::from_iter(conditions.iter().chain(arguments).cloned()));
        Ok(conditions)
    }

    pub(super) fn all<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
    ) -> Result<Vec<Scalar>> {
        exprs.into_iter().map(|expr| self.bind(expr)).collect()
    }

    /// The values of `(a, b)`, or the one of any other expression.
    fn row(&mut self, expr: &Expr) -> Result<Vec<Scalar>> {
        self.all(fields(expr)?.unwrap_or(vec![expr]))
    }

    fn compare(&mut self, comparison: Comparison, left: &Expr, right: &Expr) -> Result<Scalar> {
        compare_rows(comparison, &self.row(left)?, &self.row(right)?)
    }

    fn subquery(&self, subquery: &Query, width: usize) -> Result<(Rel, Vec<Var>)> {
        let (rel, columns, _) =
            query::bind(self.binder, subquery, self.scope)?.settle(self.binder.ids)?;
        match columns.len() == width {
            true => Ok((rel, columns.into_iter().map(|(_, var)| var).collect())),
            false => Err(Error::sql(format!(
                "a subquery has {} columns, where {width} are needed",
                columns.len()
            ))),
        }
    }

    fn any_of_query(
        &mut self,
        left: &Expr,
        comparison: Comparison,
        subquery: &Query,
    ) -> Result<Scalar> {
        let left = self.row(left)?;
        if left.len() > 1 && comparison != Comparison::Equal {
            return unsupported("a row with ANY or ALL");
        }
        let (rel, columns) = self.subquery(subquery, left.len())?;
        self.subqueries.any(left, comparison, rel, &columns, self.binder.ids)
    }

    /// `left op ANY (right)`, for a subquery or an array.
    fn any(&mut self, left: &Expr, comparison: Comparison, right: &Expr) -> Result<Scalar> {
        if let Expr::Subquery(subquery) = right {
            return self.any_of_query(left, comparison, subquery);
        }
        let left = self.bind(left)?;
        let array = resolve_literal(self.bind(right)?, &left.ty.clone().array())?;
        let Type::Array(element) = &array.ty else {
            return Err(Error::sql("ANY and ALL need an array or a subquery"));
        };
        if let Some(constant) = array.as_constant().filter(|it| !it.is_null()) {
            let each = constant.list().iter().map(|it| {
                compare(comparison, left.clone(), Scalar::constant(it.clone(), (**element).clone()))
            });
            return Ok(Scalar::boolean(
                Op::Or,
                each.chain([Ok(Scalar::constant(false, Type::Bool))])
                    .collect::<Result<Vec<_>>>()?,
            ));
        }
        if comparison == Comparison::Equal {
            return call("= any", vec![array, left]);
        }
        let (rel, elements) = from::unnest(Rel::single(), vec![array.clone()], self.binder.ids);
        let columns = Vec::from_iter(elements.iter().filter_map(Scalar::as_column));
        Ok(self
            .subqueries
            .any(vec![left], comparison, rel, &columns, self.binder.ids)?
            .only_if(array.is_null().negated()))
    }

    fn binary(&mut self, left: &Expr, op: &BinaryOperator, right: &Expr) -> Result<Scalar> {
        if let Some(comparison) = comparison(op) {
            return self.compare(comparison, left, right);
        }
        if matches!(op, BinaryOperator::And | BinaryOperator::Or) {
            let (mut operands, mut first) = (vec![right], left);
            while let Expr::BinaryOp { left, op: own, right } = first
                && own == op
            {
                operands.push(right);
                first = left;
            }
            let args =
                [first].into_iter().chain(operands.into_iter().rev()).map(|it| self.condition(it));
            return Ok(Scalar::boolean(
                if *op == BinaryOperator::And { Op::And } else { Op::Or },
                args.collect::<Result<Vec<_>>>()?,
            ));
        }
        let (left, right) = (self.bind(left)?, self.bind(right)?);
        match op.to_string().as_str() {
            op @ ("+" | "-" | "*" | "/" | "%") => {
                arithmetic(op, left, right, self.binder.free_scale)
            }
            op @ ("~~" | "~~*" | "!~~" | "!~~*") => Ok(negated_if(
                op.starts_with('!'),
                functions::like(&left, right, "\\", op.ends_with('*'))?,
            )),
            op => call(op, vec![left, right]),
        }
    }

    fn case(
        &mut self,
        operand: Option<&Expr>,
        branches: &[ast::CaseWhen],
        default: Option<&Expr>,
    ) -> Result<Scalar> {
        let operand = operand.map(|it| self.bind(it)).transpose()?;
        let mut results = self.all(branches.iter().map(|branch| &branch.result).chain(default))?;
        results.extend(default.is_none().then(|| Scalar::null(Type::Unknown)));
        let (mut args, results) = (Vec::new(), unify("CASE", results)?);
        let ty = results[0].ty.clone();
        for (result, branch) in results.into_iter().zip(branches.iter().map(Some).chain([None])) {
            match (branch, &operand) {
                (Some(branch), Some(operand)) => args.push(compare(
                    Comparison::Equal,
                    operand.clone(),
                    self.bind(&branch.condition)?,
                )?),
                (Some(branch), None) => args.push(self.condition(&branch.condition)?),
                (None, _) => {}
            }
            args.push(result);
        }
        Ok(Scalar { op: Op::Case, args, ty })
    }

    fn access(&mut self, root: &Expr, chain: &[AccessExpr]) -> Result<Scalar> {
        let field = |it: &AccessExpr| {
            if let AccessExpr::Dot(Expr::Identifier(name)) = it { Some(name.clone()) } else { None }
        };
        let fields = Vec::from_iter(chain.iter().map_while(field));
        let mut value = match root {
            Expr::Identifier(first) => self
                .bind(&Expr::CompoundIdentifier([vec![first.clone()], fields.clone()].concat()))?,
            _ if fields.is_empty() => self.bind(root)?,
            _ => return unsupported("a field of a composite value"),
        };
        for step in &chain[fields.len()..] {
            value = match step {
                AccessExpr::Subscript(Subscript::Index { index }) => {
                    functions::subscript(value, self.bind(index)?, None)?
                }
                AccessExpr::Subscript(Subscript::Slice {
                    lower_bound,
                    upper_bound,
                    stride: None,
                }) => {
                    let mut bound = |bound: &Option<Expr>, default: i32| {
                        bound
                            .as_ref()
                            .map_or(Ok(Scalar::constant(i64::from(default), Type::Int4)), |it| {
                                self.bind(it)
                            })
                    };
                    functions::subscript(
                        value,
                        bound(lower_bound, 1)?,
                        Some(bound(upper_bound, i32::MAX)?),
                    )?
                }
                _ => return unsupported("a field of a composite value"),
            };
        }
        Ok(value)
    }

    fn is(&mut self, expr: &Expr, value: bool) -> Result<Scalar> {
        Ok(self
            .condition(expr)?
            .compare(Comparison::NotDistinct, Scalar::constant(value, Type::Bool)))
    }

    fn translate(&mut self, expr: &Expr) -> Result<Scalar> {
        let (ids, free_scale) = (self.binder.ids, self.binder.free_scale);
        Ok(match expr {
            Expr::Identifier(name) => self.scope.column(&[name_of(name)])?,
            Expr::CompoundIdentifier(parts) => {
                self.scope.column(&Vec::from_iter(parts.iter().map(name_of)))?
            }
            Expr::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain)?,
            Expr::Value(value) => literals::literal(&value.value)?,
            Expr::TypedString(typed) => literals::cast(
                literals::literal(&typed.value.value)?,
                &typed.data_type,
                free_scale,
            )?,
            Expr::Interval(interval) => literals::interval(interval)?,
            Expr::Array(array) => array_of(self.all(&array.elem)?)?,
            Expr::Nested(inner) => self.bind(inner)?,
            Expr::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
                let args = [expr, overlay_what, overlay_from].into_iter().chain(overlay_for);
                call("overlay", self.all(args.map(|it| &**it))?)?
            }
            Expr::Collate { expr, collation }
                if matches!(parts_of(collation).pop().as_deref(), Some("C" | "POSIX")) =>
            {
                match self.bind(expr)? {
                    value if value.ty == Type::Collated => Scalar { ty: Type::Text, ..value },
                    value if value.ty == Type::Collated.array() => {
                        Scalar { ty: Type::Text.array(), ..value }
                    }
                    value => value,
                }
            }
            Expr::Cast {
                kind: CastKind::Cast | CastKind::DoubleColon,
                expr,
                data_type,
                array: false,
                format: None,
            } => literals::cast(self.bind(expr)?, data_type, free_scale)?,
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right)?,
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => self.condition(expr)?.negated(),
            Expr::UnaryOp { op: UnaryOperator::Plus, expr } => negate(negate(self.bind(expr)?)?)?,
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match &**expr {
                Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }) => {
                    literals::number(&format!("-{digits}"))?
                }
                // In Postgres the sign binds more tightly.
                Expr::BinaryOp { left, op: BinaryOperator::PGExp, right } => {
                    call("power", vec![negate(self.bind(left)?)?, self.bind(right)?])?
                }
                _ => negate(self.bind(expr)?)?,
            },
            Expr::IsNull(expr) => {
                Scalar::all(self.row(expr)?.iter().map(Scalar::is_null).collect())
            }
            Expr::IsNotNull(expr) => {
                Scalar::all(self.row(expr)?.iter().map(|it| it.is_null().negated()).collect())
            }
            Expr::IsUnknown(expr) => self.condition(expr)?.is_null(),
            Expr::IsNotUnknown(expr) => self.condition(expr)?.is_null().negated(),
            Expr::IsTrue(expr) => self.is(expr, true)?,
            Expr::IsFalse(expr) => self.is(expr, false)?,
            Expr::IsNotTrue(expr) => self.is(expr, true)?.negated(),
            Expr::IsNotFalse(expr) => self.is(expr, false)?.negated(),
            Expr::IsNotDistinctFrom(left, right) => {
                self.compare(Comparison::NotDistinct, left, right)?
            }
            Expr::IsDistinctFrom(left, right) => {
                self.compare(Comparison::NotDistinct, left, right)?.negated()
            }
            Expr::Between { expr, negated, low, high } => {
                let (value, low, high) = (self.row(expr)?, self.row(low)?, self.row(high)?);
                let bounds = vec![
                    compare_rows(Comparison::GreaterOrEqual, &value, &low)?,
                    compare_rows(Comparison::LessOrEqual, &value, &high)?,
                ];
                negated_if(*negated, Scalar::all(bounds))
            }
            Expr::InList { expr, list, negated } if !list.is_empty() => {
                let value = self.row(expr)?;
                let list = list.iter().map(|item| self.row(item)).collect::<Result<_>>()?;
                let list = as_reals(&value, list)?;
                let each = list.iter().map(|item| compare_rows(Comparison::Equal, &value, item));
                negated_if(*negated, Scalar::boolean(Op::Or, each.collect::<Result<Vec<_>>>()?))
            }
            Expr::InSubquery { expr, subquery, negated } => {
                negated_if(*negated, self.any_of_query(expr, Comparison::Equal, subquery)?)
            }
            Expr::AnyOp { left, compare_op, right, .. }
                if let Some(op) = comparison(compare_op) =>
            {
                self.any(left, op, right)?
            }
            Expr::AllOp { left, compare_op, right } if let Some(op) = comparison(compare_op) => {
                self.any(left, opposite(op), right)?.negated()
            }
            Expr::Exists { subquery, negated } => {
                let rel = query::bind(self.binder, subquery, self.scope)?.rel;
                negated_if(
                    *negated,
                    self.subqueries.exists(rel.project(Vec::new()), Vec::new(), ids),
                )
            }
            Expr::Subquery(subquery) => {
                let (rel, mut columns) = self.subquery(subquery, 1)?;
                self.subqueries.value(rel, columns.remove(0), ids)
            }
            Expr::Like { negated, any: false, expr: value, pattern, escape_char }
            | Expr::ILike { negated, any: false, expr: value, pattern, escape_char } => {
                let escape = escape_of(escape_char.as_ref())?;
                let matches = functions::like(
                    &self.bind(value)?,
                    self.bind(pattern)?,
                    &escape,
                    matches!(expr, Expr::ILike { .. }),
                )?;
                negated_if(*negated, matches)
            }
            Expr::SimilarTo { negated, expr, pattern, escape_char } => {
                let escape = escape_of(escape_char.as_ref())?;
                negated_if(
                    *negated,
                    functions::similar(self.bind(expr)?, self.bind(pattern)?, &escape)?,
                )
            }
            _ if fields(expr)?.is_some() => return unsupported("a row as a value"),
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())?
            }
            Expr::Function(function) => calls::bind(self, function)?,
            _ => self.keyword_function(expr)?,
        })
    }

    /// The functions that SQL gives a syntax of their own.
    fn keyword_function(&mut self, expr: &Expr) -> Result<Scalar> {
        let plain = CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime);
        match expr {
            Expr::AtTimeZone { timestamp, time_zone } => {
                call("timezone", self.all([&**time_zone, timestamp])?)
            }
            Expr::Extract { field, expr, .. } => {
                let unit = Scalar::constant(field.to_string().trim_matches('\''), Type::Text);
                call("extract", vec![unit, self.bind(expr)?])
            }
            Expr::Ceil { expr, field } if *field == plain => call("ceil", self.all([&**expr])?),
            Expr::Floor { expr, field } if *field == plain => call("floor", self.all([&**expr])?),
            Expr::Position { expr, r#in } => call("strpos", self.all([&**r#in, expr])?),
            Expr::Substring { expr, substring_from, substring_for, shorthand, .. } => {
                let start = substring_from
                    .as_ref()
                    .map_or(Ok(Scalar::constant(1i64, Type::Int4)), |it| self.bind(it))?;
                let args =
                    [vec![self.bind(expr)?, start], self.all(substring_for.as_deref())?].concat();
                call(if *shorthand { "substr" } else { "substring" }, args)
            }
            Expr::Trim { trim_where, trim_what, expr, trim_characters } => {
                let args = [&**expr]
                    .into_iter()
                    .chain(trim_what.as_deref())
                    .chain(trim_characters.iter().flatten());
                call(literals::trim_function(trim_where.as_ref()), self.all(args)?)
            }
            _ => unsupported(&format!("{:.60}", expr.to_string().escape_debug().to_string())),
        }
    }
}
