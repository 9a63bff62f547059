//! A whole query: `WITH`, its body, `ORDER BY` and `LIMIT`.

use datafusion::logical_expr::WindowFrame;
use sqlparser::ast::{
    self, Cte, LimitClause, OrderByExpr, OrderByKind, Query, SetExpr, SetOperator, SetQuantifier,
    Spanned, TableAlias,
};

use super::expression::Expressions;
use super::parse::{name_of, placed};
use super::scope::{Name, Scope};
use super::{Binder, Relation, select, set_operations, unsupported};
use crate::error::{Error, Result};
use crate::functions::unify;
use crate::plan::{Call, Limit, Rel, Window};
use crate::values::{Comparison, Numeric, Scalar, Type, Var};

pub(super) fn bind(binder: &Binder<'_>, query: &Query, outer: &Scope<'_>) -> Result<Relation> {
    binder.nested(|| bind_parts(binder, query, outer)).map_err(|error| placed(error, query.span()))
}

fn bind_parts(binder: &Binder<'_>, query: &Query, outer: &Scope<'_>) -> Result<Relation> {
    if !query.locks.is_empty() || query.for_clause.is_some() || query.settings.is_some() {
        return unsupported("FOR UPDATE, or a clause of another dialect,");
    }
    let mut scope = Scope::inside(outer, Vec::new());
    if let Some(with) = &query.with {
        for cte in &with.cte_tables {
            let relation = match with.recursive {
                true => recursive(binder, cte, &scope)?,
                false => bind(binder, &cte.query, &scope)?,
            };
            scope.tables.push((name_of(&cte.alias.name), renamed(relation, Some(&cte.alias))?));
        }
    }
    let order = match query.order_by.as_ref().map(|order| &order.kind) {
        Some(OrderByKind::Expressions(order)) => &order[..],
        Some(OrderByKind::All(_)) => return unsupported("ORDER BY ALL"),
        None => &[],
    };
    let mut relation = body(binder, &query.body, order, &scope)?;
    relation = limit(binder, query, relation)?;
    Ok(Relation { rel: Binder::within_size(relation.rel)?, ..relation })
}

pub(super) fn body(
    binder: &Binder<'_>,
    body: &SetExpr,
    order: &[OrderByExpr],
    scope: &Scope<'_>,
) -> Result<Relation> {
    let relation = match body {
        SetExpr::Select(own) => return select::bind(binder, own, order, scope),
        SetExpr::Query(query) => bind(binder, query, scope)?,
        SetExpr::Values(values) => self::values(binder, values, scope)?,
        SetExpr::SetOperation { .. } => {
            binder.nested(|| set_operations::bind(binder, body, scope))?
        }
        _ => return unsupported("this kind of query"),
    };
    if order.is_empty() {
        return Ok(relation);
    }
    let names =
        relation.outputs.iter().map(|(name, value)| Name::new(&[], name.clone(), value.clone()));
    let scope = Scope::inside(scope, names.collect());
    let mut expressions = Expressions::new(binder, &scope);
    let order = select::order_by(&mut expressions, order, &relation.outputs)?;
    expressions.refuse_pending("ORDER BY after a set operation")?;
    let (rel, order) = select::sort_columns(relation.rel, order, binder.ids)?;
    Ok(Relation { rel, order, ..relation })
}

/// Applies the column names of an alias such as `t(a, b)`.
pub(super) fn renamed(mut relation: Relation, alias: Option<&TableAlias>) -> Result<Relation> {
    let names = alias.map_or(&[][..], |alias| &alias.columns);
    if names.len() > relation.outputs.len() {
        return Err(Error::sql("an alias names more columns than there are"));
    }
    for ((name, _), new) in relation.outputs.iter_mut().zip(names) {
        *name = name_of(&new.name);
    }
    Ok(relation)
}

fn values(binder: &Binder<'_>, values: &ast::Values, scope: &Scope<'_>) -> Result<Relation> {
    let (mut expressions, width) =
        (Expressions::new(binder, scope), values.rows.first().map_or(0, |row| row.content.len()));
    if values.rows.iter().any(|row| row.content.len() != width) {
        return Err(Error::sql("VALUES lists must all be the same length"));
    }
    let mut columns = Vec::new();
    for column in 0..width {
        let own = values.rows.iter().map(|row| expressions.bind(&row.content[column]));
        columns.push(unify("VALUES", own.collect::<Result<_>>()?)?);
    }
    expressions.refuse_pending("VALUES")?;
    let vars = Vec::from_iter(columns.iter().map(|column| binder.ids.var(column[0].ty.clone())));
    let rows = (0..values.rows.len()).map(|row| columns.iter().map(move |column| &column[row]));
    let constants = rows.clone().map(|row| row.map(|value| value.as_constant().cloned()).collect());
    let rel = match constants.collect::<Option<Vec<_>>>() {
        Some(constants) => Rel::Values(vars.clone(), constants.into()),
        None => {
            let inputs = rows.map(|row| {
                (
                    Rel::single().project(vars.iter().cloned().zip(row.cloned()).collect()),
                    vars.clone(),
                )
            });
            Rel::Union(vars.clone(), inputs.collect())
        }
    };
    let outputs =
        vars.iter().zip(1..).map(|(var, number)| (format!("column{number}"), var.scalar()));
    Ok(Relation { rel, outputs: outputs.collect(), order: Vec::new() })
}

fn count(binder: &Binder<'_>, expr: &ast::Expr) -> Result<Option<usize>> {
    let value = Expressions::new(binder, &Scope::default()).bind(expr)?.cast(&Type::Int8)?;
    let value =
        value.as_constant().ok_or_else(|| Error::sql("LIMIT and OFFSET must be constants"))?;
    // No table has more rows, and sums of such counts cannot overflow.
    let count = usize::try_from(value.int().min(1 << 60))
        .map_err(|_| Error::sql("LIMIT and OFFSET must not be negative"))?;
    Ok((!value.is_null()).then_some(count))
}

fn limit(binder: &Binder<'_>, query: &Query, relation: Relation) -> Result<Relation> {
    let (limit, offset) = match &query.limit_clause {
        None => (None, None),
        Some(LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
            (limit.as_ref(), offset.as_ref())
        }
        Some(_) => return unsupported("this form of LIMIT"),
    };
    let skip = offset.map_or(Ok(None), |offset| count(binder, &offset.value))?.unwrap_or(0);
    let fetch = match &query.fetch {
        Some(fetch) if fetch.percent => return unsupported("FETCH … PERCENT"),
        Some(fetch) => fetch.quantity.as_ref().map_or(Ok(Some(1)), |it| count(binder, it))?,
        None => limit.map_or(Ok(None), |it| count(binder, it))?,
    };
    let (input, order) = (Box::new(relation.rel), relation.order.clone());
    let rel = match fetch {
        None if skip == 0 => *input,
        Some(fetch) if query.fetch.as_ref().is_some_and(|fetch| fetch.with_ties) => {
            if skip > 0 || order.is_empty() {
                return unsupported("WITH TIES with an OFFSET, or without ORDER BY,");
            }
            let rank = binder.ids.var(Type::Int8);
            let is_within =
                rank.scalar().compare(Comparison::LessOrEqual, Scalar::constant(fetch, Type::Int8));
            let calls = vec![(Call::new(rank, "rank", []), WindowFrame::new(None))];
            Rel::Window(Window { input, partition: Vec::new(), order, sees_ties: false, calls })
                .filter(vec![is_within])
        }
        _ => Rel::Limit(Limit { input, order, skip, fetch }),
    };
    Ok(Relation { rel, ..relation })
}

/// A common table expression under `WITH RECURSIVE`, which need not use itself.
fn recursive(binder: &Binder<'_>, cte: &Cte, outer: &Scope<'_>) -> Result<Relation> {
    let query = &cte.query;
    let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } =
        &*query.body
    else {
        return bind(binder, query, outer);
    };
    if query.with.is_some() {
        return unsupported("WITH inside a recursive query");
    }
    let mut first = renamed(body(binder, left, &[], outer)?, Some(&cte.alias))?;
    // Later steps may need more digits than the first has.
    for (_, value) in &mut first.outputs {
        if let Type::Numeric(own) = &mut value.ty {
            *own = Numeric::widest(own.scale, own.form);
        }
    }
    let (first, columns, _) = first.settle(binder.ids)?;
    let vars = Vec::from_iter(columns.iter().map(|(_, var)| var.clone()));
    let (label, mut scope) = (
        format!("work{}", binder.recursions.replace(binder.recursions.get() + 1)),
        Scope::inside(outer, Vec::new()),
    );
    let outputs = Vec::from_iter(columns.into_iter().map(|(name, var)| (name, var.scalar())));
    let work = Relation {
        rel: Rel::WorkTable(label.clone(), vars.clone()),
        outputs: outputs.clone(),
        order: Vec::new(),
    };
    scope.tables.push((name_of(&cte.alias.name), work));
    let next = body(binder, right, &[], &scope)?;
    match next
        .rel
        .all()
        .iter()
        .filter(|rel| matches!(rel, Rel::WorkTable(own, _) if *own == label))
        .count()
    {
        0 => return bind(binder, query, outer),
        1 if query.order_by.is_none()
            && query.limit_clause.is_none()
            && next.outputs.len() == vars.len() => {}
        _ => {
            return Err(Error::sql(
                "a recursive query must use itself once, with equally many columns, and with no ORDER BY or LIMIT",
            ));
        }
    }
    let as_first = |(var, (_, value)): (&Var, (String, Scalar))| match &var.ty {
        ty if value.ty.becomes(ty)
            || matches!(ty, Type::Numeric(own) if value.ty.exact().is_some_and(|it| it.scale <= own.scale)) =>
        {
            Ok((var.clone(), value.cast(ty)?))
        }
        ty => Err(Error::sql(format!(
            "a column of a recursive query starts as {ty} and goes on as {}. Cast both alike",
            value.ty
        ))),
    };
    let next =
        next.rel.project(vars.iter().zip(next.outputs).map(as_first).collect::<Result<_>>()?);
    let first = first.project(vars.iter().map(Var::passed_on).collect());
    let is_distinct = *set_quantifier != SetQuantifier::All;
    if let Some(var) = vars.iter().find(|var| is_distinct && !var.ty.is_equal_by_bytes()) {
        return Err(Error::sql(format!(
            "a recursive UNION cannot compare values of {} as Postgres would. Write UNION ALL",
            var.ty
        )));
    }
    let rel = Rel::Recursive(label, first.into(), next.into(), is_distinct);
    Ok(Relation { rel, outputs, order: Vec::new() })
}
