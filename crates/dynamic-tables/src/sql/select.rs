//! One SELECT. Its clauses are bound first, and then its operators are stacked in SQL's order.

use datafusion::logical_expr::WindowFrame;
use sqlparser::ast::{
    self, Distinct, Expr, OrderByExpr, Select, SelectItem, SelectItemQualifiedWildcardKind,
    Spanned, Value,
};

use super::expression::Expressions;
use super::grouping::{self, Grouping};
use super::literals::output_name;
use super::parse::{name_of, parts_of, placed};
use super::scope::Scope;
use super::{Binder, Relation, from, positions, unsupported};
use crate::error::{Error, Result};
use crate::functions::{equality_key, sort_key};
use crate::plan::{Call, Ids, Rel, SortKey, Window};
use crate::values::{Comparison, Scalar, Type, Var};

/// An item of `ORDER BY`, before it has a column.
#[derive(Clone, PartialEq)]
pub(super) struct Ordering {
    pub(super) value: Scalar,
    pub(super) descending: bool,
    pub(super) nulls_first: bool,
}

impl Ordering {
    pub(super) fn ascending(var: &Var) -> Self {
        Self { value: var.scalar(), descending: false, nulls_first: false }
    }

    pub(super) fn by(key: &SortKey) -> Self {
        Self { value: key.var.scalar(), descending: key.descending, nulls_first: key.nulls_first }
    }

    pub(super) fn of(value: Scalar, item: &OrderByExpr) -> Self {
        let descending = item.options.asc == Some(false);
        Self { value, descending, nulls_first: item.options.nulls_first.unwrap_or(descending) }
    }
}

/// The output that a number, or a name by itself, stands for.
pub(super) fn output_for(expr: &Expr, outputs: &[(String, Scalar)]) -> Result<Option<Scalar>> {
    match expr {
        Expr::Nested(inner) => output_for(inner, outputs),
        Expr::Value(ast::ValueWithSpan { value: Value::Number(number, _), .. }) => {
            let found =
                number.parse::<usize>().ok().and_then(|number| outputs.get(number.checked_sub(1)?));
            let missing = || {
                placed(
                    Error::sql(format!("position {number} is not in the select list")),
                    expr.span(),
                )
            };
            Ok(Some(found.ok_or_else(missing)?.1.clone()))
        }
        Expr::Identifier(ident) => {
            let mut found =
                outputs.iter().filter(|(name, _)| *name == name_of(ident)).map(|(_, value)| value);
            let first = found.next();
            match found.all(|other| Some(other) == first) {
                true => Ok(first.cloned()),
                false => {
                    Err(placed(Error::sql(format!("{:?} is ambiguous", ident.value)), ident.span))
                }
            }
        }
        _ => Ok(None),
    }
}

fn output_or_value(
    expressions: &mut Expressions<'_>,
    expr: &Expr,
    outputs: &[(String, Scalar)],
) -> Result<Scalar> {
    output_for(expr, outputs)?.map_or_else(|| expressions.bind(expr), Ok)
}

pub(super) fn order_by(
    expressions: &mut Expressions<'_>,
    items: &[OrderByExpr],
    outputs: &[(String, Scalar)],
) -> Result<Vec<Ordering>> {
    let bind = |item: &OrderByExpr| {
        let value = output_or_value(expressions, &item.expr, outputs)?;
        sort_key(value.clone()).map_err(|error| placed(error, item.span()))?;
        Ok(Ordering::of(value, item))
    };
    items.iter().map(bind).collect()
}

/// Gives each value a column, unless it is one or is a constant.
fn as_columns<'a>(
    rel: Rel,
    values: impl IntoIterator<Item = &'a mut Scalar>,
    keeps_constants: bool,
    ids: &Ids,
) -> Rel {
    let (own, mut items) = (rel.columns(), Vec::new());
    for value in values {
        let is_own = value.as_column().is_some_and(|var| own.contains(&var));
        if !(is_own || keeps_constants && value.as_constant().is_some()) {
            let item = ids.item(value.clone());
            *value = item.0.scalar();
            items.push(item);
        }
    }
    rel.extend(items)
}

pub(super) fn sort_columns(
    rel: Rel,
    mut order: Vec<Ordering>,
    ids: &Ids,
) -> Result<(Rel, Vec<SortKey>)> {
    for item in &mut order {
        item.value = sort_key(item.value.clone())?;
    }
    let rel = as_columns(rel, order.iter_mut().map(|item| &mut item.value), false, ids);
    let key = |Ordering { value, descending, nulls_first }| {
        Some(SortKey { var: value.as_column()?, descending, nulls_first })
    };
    Ok((rel, order.into_iter().filter_map(key).collect()))
}

/// Gives each key a column whose bytes are equal for equal keys.
pub(super) fn key_columns(rel: Rel, keys: Vec<Scalar>, ids: &Ids) -> Result<(Rel, Vec<Var>)> {
    let mut keys = keys.into_iter().map(equality_key).collect::<Result<Vec<_>>>()?;
    let rel = as_columns(rel, &mut keys, false, ids);
    Ok((rel, keys.iter().filter_map(Scalar::as_column).collect()))
}

fn outputs(
    expressions: &mut Expressions<'_>,
    items: &[SelectItem],
) -> Result<Vec<(String, Scalar)>> {
    let mut outputs = Vec::new();
    for item in items {
        let qualifier = match item {
            SelectItem::UnnamedExpr(expr) => {
                outputs.push((output_name(expr), expressions.bind(expr)?));
                continue;
            }
            SelectItem::ExprWithAlias { expr, alias } => {
                outputs.push((name_of(alias), expressions.bind(expr)?));
                continue;
            }
            SelectItem::Wildcard(_) => Vec::new(),
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                parts_of(name)
            }
            _ => return unsupported("this select item"),
        };
        let before = outputs.len();
        let shown = expressions
            .scope
            .names
            .iter()
            .filter(|name| name.is_in_star && name.is_under(&qualifier));
        outputs.extend(shown.map(|name| (name.name.clone(), name.value.clone())));
        if outputs.len() == before {
            return Err(placed(Error::sql(format!("{item} stands for no column")), item.span()));
        }
    }
    Ok(outputs)
}

fn refuse_other_dialects(select: &Select) -> Result<()> {
    let has_lists = !(select.lateral_views.is_empty()
        && select.connect_by.is_empty()
        && select.cluster_by.is_empty()
        && select.distribute_by.is_empty()
        && select.sort_by.is_empty());
    let has_clauses = select.top.is_some()
        || select.into.is_some()
        || select.prewhere.is_some()
        || select.qualify.is_some();
    if has_lists || has_clauses {
        unsupported("a clause that Postgres does not have")
    } else {
        Ok(())
    }
}

/// The values that are computed after grouping.
struct Results {
    outputs: Vec<(String, Scalar)>,
    order: Vec<Ordering>,
    distinct_on: Vec<Scalar>,
}

impl Results {
    fn values(&mut self) -> impl Iterator<Item = &mut Scalar> {
        let order = self.order.iter_mut().map(|item| &mut item.value);
        self.outputs.iter_mut().map(|(_, value)| value).chain(order).chain(&mut self.distinct_on)
    }

    /// Computes each value once, also where `ORDER BY` repeats an output.
    fn compute(&mut self, rel: Rel, ids: &Ids) -> Rel {
        let before = Vec::from_iter(self.outputs.iter().map(|(_, value)| format!("{value:?}")));
        let rel = as_columns(rel, self.outputs.iter_mut().map(|(_, value)| value), true, ids);
        for value in self.order.iter_mut().map(|item| &mut item.value).chain(&mut self.distinct_on)
        {
            if let Some(at) = before.iter().position(|output| *output == format!("{value:?}")) {
                *value = self.outputs[at].1.clone();
            }
        }
        rel
    }

    fn distinct(&mut self, rel: Rel, ids: &Ids) -> Result<Rel> {
        let mut keys =
            Vec::from_iter(self.outputs.iter().filter_map(|(_, value)| value.as_column()));
        keys.sort_by_key(|var| var.id);
        keys.dedup();
        if self.order.iter().any(|item| self.outputs.iter().all(|(_, value)| *value != item.value))
        {
            return Err(Error::sql(
                "for SELECT DISTINCT, ORDER BY expressions must appear in the select list",
            ));
        }
        let mut items = Vec::from_iter(keys.iter().map(|var| var.passed_on()));
        items.extend(keys.is_empty().then(|| ids.item(Scalar::constant(true, Type::Bool))));
        grouping::group(rel, items, Vec::new(), Vec::new(), ids)
    }

    fn first_of_each(&self, rel: Rel, ids: &Ids) -> Result<Rel> {
        let (rel, partition) = key_columns(rel, self.distinct_on.clone(), ids)?;
        let (rel, order) = sort_columns(rel, self.order.clone(), ids)?;
        let number = ids.var(Type::Int8);
        let is_first =
            number.scalar().compare(Comparison::Equal, Scalar::constant(1i64, Type::Int8));
        let calls = vec![(Call::new(number, "row_number", []), WindowFrame::new(None))];
        Ok(Rel::Window(Window { input: rel.into(), partition, order, sees_ties: true, calls })
            .filter(vec![is_first]))
    }
}

/// Adds the columns of set-returning functions. Those that are inside others come first.
fn expand(mut rel: Rel, mut sets: Vec<(Var, Scalar)>, ids: &Ids) -> Rel {
    while !sets.is_empty() {
        let pending = Vec::from_iter(sets.iter().map(|(var, _)| var.clone()));
        let (vars, arrays): (Vec<_>, Vec<_>) =
            sets.extract_if(.., |(_, array)| !array.uses_any(&pending)).unzip();
        let (unnested, elements) = from::unnest(rel, arrays, ids);
        rel = unnested.extend(vars.into_iter().zip(elements).collect());
    }
    rel
}

pub(super) fn bind(
    binder: &Binder<'_>,
    select: &Select,
    order: &[OrderByExpr],
    outer: &Scope<'_>,
) -> Result<Relation> {
    refuse_other_dialects(select)?;
    let (source, ids) = (from::bind(binder, &select.from, outer)?, binder.ids);
    let (scope, mut rel) = (Scope::inside(outer, source.names), source.rel);
    let mut expressions = Expressions::new(binder, &scope);
    (expressions.named_windows, expressions.input_order) = (&select.named_window, &source.order);
    expressions.position = positions::column_for(&rel, ids);
    if let Some(condition) = &select.selection {
        let conditions = expressions.conditions(condition)?;
        expressions.refuse_aggregates("WHERE").map_err(|error| placed(error, condition.span()))?;
        rel = expressions.subqueries.filter(rel, conditions, ids)?;
    }
    let outputs = outputs(&mut expressions, &select.projection)?;
    let grouping = Grouping::bind(&mut expressions, &select.group_by, &outputs)?;
    let mut having =
        select.having.as_ref().map_or(Ok(Vec::new()), |it| expressions.conditions(it))?;
    let order = order_by(&mut expressions, order, &outputs)?;
    let distinct_on = match &select.distinct {
        Some(Distinct::On(keys)) => keys
            .iter()
            .map(|key| output_or_value(&mut expressions, key, &outputs))
            .collect::<Result<_>>()?,
        _ => Vec::new(),
    };
    let mut results = Results { outputs, order, distinct_on };
    let is_grouped =
        !grouping.is_empty() || !expressions.aggregates.calls.is_empty() || select.having.is_some();
    if let Some(position) = expressions.position.take() {
        let Expressions { aggregates, windows, .. } = &mut expressions;
        let none = [(position.clone(), Scalar::null(position.ty.clone()))];
        // A window over groups has no place in an array to go by.
        for value in windows.values().filter(|_| is_grouped) {
            *value = value.substitute(&none);
        }
        let arguments = aggregates.items.iter_mut().map(|(_, value)| value);
        if windows.values().chain(arguments).any(|value| value.ids().contains(&position.id)) {
            rel = positions::add(rel, position, ids)?;
        }
    }
    if is_grouped {
        // A set-returning function in GROUP BY is expanded before the rows are grouped.
        let early = Vec::from_iter(expressions.sets.extract_if(.., |(var, _)| grouping.uses(var)));
        let arrays = Vec::from_iter(early.iter().map(|(_, array)| array.clone()));
        rel = expand(expressions.subqueries.attach(rel, &arrays, ids)?, early, ids);
        rel =
            grouping.apply(rel, &mut expressions, results.values().chain(&mut having).collect())?;
    }
    let Expressions { subqueries, windows, sets, .. } = &mut expressions;
    rel = subqueries.filter(rel, having, ids)?;
    rel = subqueries.attach_all(rel, ids)?;
    rel = std::mem::take(windows).apply(rel, ids)?;
    rel = expand(rel, std::mem::take(sets), ids);
    rel = results.compute(rel, ids);
    rel = match &select.distinct {
        Some(Distinct::Distinct) => results.distinct(rel, ids)?,
        Some(Distinct::On(_)) if results.order.is_empty() && !source.order.is_empty() => {
            return Err(Error::sql(
                "DISTINCT ON needs an ORDER BY of its own, and does not go by its subquery's",
            ));
        }
        Some(Distinct::On(_)) => results.first_of_each(rel, ids)?,
        _ => rel,
    };
    let (rel, order) = match results.order.is_empty() && !is_grouped && select.distinct.is_none() {
        true => (rel, source.order.clone()),
        false => sort_columns(rel, results.order, ids)?,
    };
    Ok(Relation { rel, outputs: results.outputs, order })
}
