//! `UNION`, `INTERSECT` and `EXCEPT`. The last two count how often each side has a row.

use sqlparser::ast::{SetExpr, SetOperator, SetQuantifier};

use super::grouping::group;
use super::scope::Scope;
use super::{Binder, Relation, query, unsupported};
use crate::error::{Error, Result};
use crate::functions::{arithmetic, call, set_returning, unify};
use crate::plan::{Call, Rel};
use crate::values::{Comparison, Scalar, Type, Var};

pub(super) fn bind(binder: &Binder<'_>, body: &SetExpr, scope: &Scope<'_>) -> Result<Relation> {
    let SetExpr::SetOperation { left, op, set_quantifier, right } = body else {
        return unsupported("this query");
    };
    let keeps_duplicates = match set_quantifier {
        SetQuantifier::All => true,
        SetQuantifier::None | SetQuantifier::Distinct => false,
        _ => return unsupported("BY NAME"),
    };
    // A long chain of one kind of union is one operator.
    let (mut operands, mut first) = (vec![&**right], &**left);
    while let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier: own, right } =
        first
        && *op == SetOperator::Union
        && own == set_quantifier
    {
        operands.push(right);
        first = left;
    }
    let operands = [first].into_iter().chain(operands.into_iter().rev());
    let sides =
        operands.map(|it| query::body(binder, it, &[], scope)).collect::<Result<Vec<_>>>()?;
    let width = sides[0].outputs.len();
    if sides.iter().any(|side| side.outputs.len() != width) {
        return Err(Error::sql(format!("each {op} query must have the same number of columns")));
    }
    let unified = (0..width).map(|at| {
        unify(&op.to_string(), sides.iter().map(|side| side.outputs[at].1.clone()).collect())
    });
    let mut values = unified.collect::<Result<Vec<_>>>()?;
    if *op != SetOperator::Union {
        let (present, absent) = (Scalar::constant(true, Type::Bool), Scalar::null(Type::Bool));
        values.extend([vec![present.clone(), absent.clone()], vec![absent, present]]);
    }
    let vars = Vec::from_iter(values.iter().map(|column| binder.ids.var(column[0].ty.clone())));
    let outputs = Vec::from_iter(
        sides[0].outputs.iter().zip(&vars).map(|((name, _), var)| (name.clone(), var.scalar())),
    );
    let input = |(number, side): (usize, Relation)| {
        let items = vars.iter().cloned().zip(values.iter().map(|column| column[number].clone()));
        (side.rel.project(items.collect()), vars.clone())
    };
    let all = Rel::Union(vars.clone(), sides.into_iter().enumerate().map(input).collect());
    let keys = vars[..width].iter().map(Var::passed_on).collect();
    let rel = match op {
        SetOperator::Union if keeps_duplicates => all,
        SetOperator::Union => group(all, keys, Vec::new(), Vec::new(), binder.ids)?,
        _ => {
            let counts = [0, 1].map(|_| binder.ids.var(Type::Int8));
            let calls = counts
                .iter()
                .zip(&vars[width..])
                .map(|(count, side)| Call::new(count.clone(), "count", [side.clone()]));
            let arguments = vars[width..].iter().map(Var::passed_on).collect();
            let counted = group(all, keys, arguments, calls.collect(), binder.ids)?;
            repeat(binder, counted, counts.map(|count| count.scalar()), *op, keeps_duplicates)?
        }
    };
    Ok(Relation { rel, outputs, order: Vec::new() })
}

/// Has each row as often as the operator makes of the two sides' counts.
fn repeat(
    binder: &Binder<'_>,
    rel: Rel,
    [left, right]: [Scalar; 2],
    op: SetOperator,
    keeps_duplicates: bool,
) -> Result<Rel> {
    let number = |value: i64| Scalar::constant(value, Type::Int8);
    let times = match op {
        SetOperator::Intersect => call("least", vec![left, right])?,
        _ if keeps_duplicates => arithmetic("-", left, right, 0)?,
        _ => left.only_if(right.compare(Comparison::Equal, number(0))),
    };
    if !keeps_duplicates {
        return Ok(rel.filter(vec![times.compare(Comparison::Greater, number(0))]));
    }
    let series = set_returning("generate_series", &[number(1), times])?.into_iter().flatten();
    let items = Vec::from_iter(series.map(|(_, array)| binder.ids.item(array)));
    let arrays =
        items.iter().map(|(array, _)| (array.clone(), binder.ids.var(Type::Int8))).collect();
    Ok(Rel::Unnest(rel.extend(items).into(), arrays))
}
