//! Function calls: scalar, aggregate, window and set-returning.

use sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, ObjectName, OrderByExpr,
};

use super::aggregates::{Aggregation, Collector, Frame, is_aggregate};
use super::expression::{Expressions, fields};
use super::parse::parts_of;
use super::select::Ordering;
use super::{positions, query, unsupported, windows};
use crate::error::{Error, Result};
use crate::functions::{call, row_key, set_returning};
use crate::values::{Cell, Scalar, Type};

pub(super) fn function_name(name: &ObjectName) -> Result<String> {
    match &parts_of(name)[..] {
        [name] => Ok(name.clone()),
        [schema, name] if schema == "pg_catalog" => Ok(name.clone()),
        _ => unsupported(&format!("the function {name}")),
    }
}

pub(super) fn plain_arguments(args: &[FunctionArg]) -> Result<Vec<&Expr>> {
    let mut plain = Vec::new();
    for arg in args {
        match arg {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => plain.push(expr),
            FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if args.len() == 1 => {}
            _ => return unsupported("a named argument, or a whole row as one,"),
        }
    }
    Ok(plain)
}

/// `ARRAY(SELECT …)`.
fn array_of_query(
    expressions: &mut Expressions<'_>,
    subquery: &sqlparser::ast::Query,
) -> Result<Scalar> {
    let binder = expressions.binder;
    let (rel, columns, order) =
        query::bind(binder, subquery, expressions.scope)?.settle(binder.ids)?;
    let [(_, column)] = &columns[..] else {
        return Err(Error::sql("a subquery must return only one column"));
    };
    let position = positions::column_for(&rel, binder.ids);
    let order = Vec::from_iter(
        order.iter().map(Ordering::by).chain(position.iter().map(Ordering::ascending)),
    );
    let rel = match position {
        Some(position) => positions::add(rel, position, binder.ids)?,
        None => rel,
    };
    let (mut collector, ids) = (Collector::default(), binder.ids);
    let mut aggregation = Aggregation {
        collector: &mut collector,
        ids,
        free_scale: 0,
        distinct: false,
        filter: None,
        order,
        frame: Frame::Group,
    };
    let array = aggregation.bind("array_agg", vec![column.scalar()])?;
    let item = ids.item(array.clone().or_else(Scalar::constant(Cell::List(Vec::new()), array.ty)));
    let rel = rel
        .project(collector.items)
        .aggregate(Vec::new(), collector.calls)
        .project(vec![item.clone()]);
    Ok(expressions.subqueries.value(rel, item.0, ids))
}

pub(super) fn bind(expressions: &mut Expressions<'_>, function: &Function) -> Result<Scalar> {
    let name = function_name(&function.name)?;
    let (args, distinct, clauses) = match &function.args {
        FunctionArguments::None => (Vec::new(), false, &[][..]),
        FunctionArguments::Subquery(subquery) if name == "array" => {
            return array_of_query(expressions, subquery);
        }
        FunctionArguments::Subquery(_) => {
            return unsupported("a subquery without its own parentheses");
        }
        FunctionArguments::List(list) => (
            plain_arguments(&list.args)?,
            list.duplicate_treatment == Some(DuplicateTreatment::Distinct),
            &list.clauses[..],
        ),
    };
    let order: &[OrderByExpr] = match clauses {
        [] if function.null_treatment.is_none() => &function.within_group,
        [FunctionArgumentClause::OrderBy(order)] if function.null_treatment.is_none() => order,
        _ => return unsupported("this clause of a function"),
    };
    let args = match args[..] {
        [row]
            if name == "count"
                && let Some(fields) = fields(row)? =>
        {
            vec![row_key(expressions.all(fields)?)?]
        }
        _ => expressions.all(args)?,
    };
    let filter =
        function.filter.as_ref().map(|filter| expressions.condition(filter)).transpose()?;
    let order = order
        .iter()
        .map(|it| Ok(Ordering::of(expressions.bind(&it.expr)?, it)))
        .collect::<Result<Vec<_>>>()?;
    let (ids, is_plain) = (expressions.binder.ids, !distinct && order.is_empty());
    match &function.over {
        _ if filter.is_some() && !is_aggregate(&name) => {
            Err(Error::sql(format!("{name} is no aggregate, and takes no FILTER")))
        }
        Some(over) if is_plain => windows::bind(expressions, &name, args, filter, over),
        Some(_) => unsupported("DISTINCT or ORDER BY in a window function's arguments"),
        None if is_aggregate(&name) => aggregate(expressions, &name, args, distinct, filter, order),
        None if !is_plain => Err(Error::sql(format!(
            "the aggregate {name} does not exist, or waldelta does not have it"
        ))),
        None if name == "grouping" => {
            let var = ids.var(Type::Int4);
            expressions.groupings.push((var.clone(), args));
            Ok(var.scalar())
        }
        None => match set_returning(&name, &args)?.as_deref() {
            None => call(&name, args),
            Some([(_, array @ Scalar { ty: Type::Array(element), .. })]) => {
                if let Some((known, _)) =
                    expressions.sets.iter().find(|(_, it)| it == array && !it.is_volatile())
                {
                    return Ok(known.scalar());
                }
                let var = ids.var((**element).clone());
                expressions.sets.push((var.clone(), array.clone()));
                Ok(var.scalar())
            }
            Some(_) => Err(Error::sql(format!("{name} has several columns here. Move it to FROM"))),
        },
    }
}

fn aggregate(
    expressions: &mut Expressions<'_>,
    name: &str,
    args: Vec<Scalar>,
    distinct: bool,
    filter: Option<Scalar>,
    mut order: Vec<Ordering>,
) -> Result<Scalar> {
    let all = || args.iter().chain(&filter).chain(order.iter().map(|item| &item.value));
    if all().any(|it| expressions.is_computed_later(it)) {
        return Err(Error::sql(
            "an aggregate cannot contain an aggregate, a window function or a set-returning function",
        ));
    }
    // Postgres gives an aggregate of outer columns alone to the outer query.
    let outer = std::iter::successors(expressions.scope.outer, |scope| scope.outer)
        .flat_map(|scope| &scope.names);
    let (outer, used) = (
        Vec::from_iter(outer.flat_map(|name| name.value.ids())),
        Vec::from_iter(all().flat_map(Scalar::ids)),
    );
    if !used.is_empty() && used.iter().all(|id| outer.contains(id)) {
        return unsupported("an aggregate of nothing but an outer query's columns");
    }
    if name.ends_with("_agg") && order.is_empty() && !distinct {
        order = expressions.input_order.iter().map(Ordering::by).collect();
        order.extend(expressions.position.as_ref().map(Ordering::ascending));
    }
    let (collector, ids, free_scale) =
        (&mut expressions.aggregates, expressions.binder.ids, expressions.binder.free_scale);
    Aggregation { collector, ids, free_scale, distinct, filter, order, frame: Frame::Group }
        .bind(name, args)
}
