//! Turns `count(DISTINCT x)` and the like into two aggregates, each of which accumulates.
//!
//! The lower one has a row for each group and value, and the upper one counts those. With several
//! distinct arguments, each row is first repeated once for each of them, with the others as NULL.

use super::{Aggregate, Call, Ids, Rel};
use crate::values::{Scalar, Type, Var};

pub(super) fn count_by_value(rel: Rel, ids: &Ids) -> Rel {
    let plain = |call: &Call| Call { distinct: false, ..call.clone() };
    let (input, keys, calls) = match rel.map_inputs(|input| count_by_value(input, ids)) {
        Rel::Aggregate(Aggregate { input, keys, calls })
            if calls.iter().any(|call| call.distinct)
                && calls.iter().all(|call| plain(call).accumulates()) =>
        {
            (*input, keys, calls)
        }
        other => return other,
    };
    let mut values: Vec<Var> = Vec::new();
    for call in calls.iter().filter(|call| call.distinct) {
        values.extend(call.args.iter().find(|arg| !values.contains(arg)).cloned());
    }
    // Each call gets an argument of its own, which is NULL in the repeats that are not for it.
    let (mut lower, mut upper, mut results) = (Vec::new(), Vec::new(), Vec::new());
    let mut items = Vec::from_iter(
        values.iter().enumerate().map(|(repeat, value)| (repeat, ids.item(value.scalar()))),
    );
    let by_value =
        Vec::from_iter(keys.iter().cloned().chain(items.iter().map(|(_, (var, _))| var.clone())));
    for call in calls {
        if let Some(at) = values.iter().position(|value| call.distinct && call.args.contains(value))
        {
            upper.push(Call::new(call.output, call.name, [items[at].1.0.clone()]));
            continue;
        }
        let argument =
            ids.item(call.args.first().map_or(Scalar::constant(true, Type::Bool), Var::scalar));
        let partial = ids.var(call.output.ty.clone());
        lower.push(Call::new(partial.clone(), call.name, [argument.0.clone()]));
        items.push((0, argument));
        if call.name == "count" {
            results.push((
                call.output.clone(),
                call.output.scalar().or_else(Scalar::constant(0i64, Type::Int8)),
            ));
        }
        upper.push(Call::new(
            call.output,
            if call.name == "count" { "sum" } else { call.name },
            [partial],
        ));
    }
    let repeat = |number: usize| {
        let own = items.iter().map(|(repeat, (var, value))| {
            (
                var.clone(),
                if *repeat == number { value.clone() } else { Scalar::null(var.ty.clone()) },
            )
        });
        input.clone().project(keys.iter().map(Var::passed_on).chain(own).collect())
    };
    let columns = repeat(0).columns();
    let repeats = match values.len() {
        1 => repeat(0),
        count => Rel::Union(
            columns.clone(),
            (0..count).map(|number| (repeat(number), columns.clone())).collect(),
        ),
    };
    repeats.aggregate(by_value, lower).aggregate(keys, upper).extend(results)
}
