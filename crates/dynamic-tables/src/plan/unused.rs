//! Drops the columns that nothing reads, and then settles ties.
//!
//! Where SQL leaves the order of equal rows open, the remaining columns decide it. A query thus has one
//! answer, which every refresh and `verify` agree on.

use std::collections::BTreeSet;

use super::{Aggregate, Join, JoinKind, Limit, Rel, SortKey, Window};
use crate::values::{Id, Scalar, Var};

fn break_ties(order: &mut Vec<SortKey>, columns: Vec<Var>) {
    for var in columns {
        if order.iter().all(|key| key.var.id != var.id) {
            order.push(SortKey::ascending(var));
        }
    }
}

/// The result has at least the `wanted` columns.
pub(super) fn prune(mut rel: Rel, wanted: &BTreeSet<Id>) -> Rel {
    let is_wanted = |var: &Var| wanted.contains(&var.id);
    let mut needed = wanted.clone();
    let mut need = |vars: Vec<&Var>| needed.extend(vars.into_iter().map(|var| var.id));
    match &mut rel {
        Rel::Scan(scan) => scan.columns.retain(|(_, var)| is_wanted(var)),
        Rel::Project(_, items) => {
            items.retain(|(var, _)| is_wanted(var));
            needed.clear();
        }
        Rel::Union(columns, inputs) => {
            for (input, own) in inputs {
                *own = own
                    .iter()
                    .zip(&*columns)
                    .filter(|(_, var)| is_wanted(var))
                    .map(|(own, _)| own.clone())
                    .collect();
                *input = prune(
                    std::mem::replace(input, Rel::single()),
                    &own.iter().map(|var| var.id).collect(),
                );
            }
            columns.retain(is_wanted);
            return rel;
        }
        Rel::Recursive(..) => {
            return rel.map_inputs(|input| {
                let all = input.columns().iter().map(|var| var.id).collect();
                prune(input, &all)
            });
        }
        Rel::Join(Join { kind: JoinKind::Mark(mark), left, .. }) if !is_wanted(mark) => {
            return prune(std::mem::replace(left, Rel::single()), wanted);
        }
        Rel::Unnest(_, arrays) => need(arrays.iter().map(|(array, _)| array).collect()),
        Rel::Aggregate(Aggregate { keys, calls, .. }) => {
            calls.retain(|call| is_wanted(&call.output));
            if keys.is_empty() && calls.is_empty() {
                return Rel::single();
            }
            needed = keys
                .iter()
                .chain(calls.iter().flat_map(|call| call.inputs()))
                .map(|var| var.id)
                .collect();
        }
        Rel::Window(Window { input, partition, order, calls, .. }) => {
            calls.retain(|(call, _)| is_wanted(&call.output));
            if calls.is_empty() {
                return prune(std::mem::replace(input, Rel::single()), wanted);
            }
            let inputs = calls.iter().flat_map(|(call, _)| call.inputs());
            need(partition.iter().chain(order.iter().map(|key| &key.var)).chain(inputs).collect());
        }
        Rel::Limit(Limit { order, .. }) => need(order.iter().map(|key| &key.var).collect()),
        Rel::Values(..) | Rel::WorkTable(..) | Rel::Filter(..) | Rel::Join(_) => {}
    }
    needed.extend(rel.scalars().into_iter().flat_map(Scalar::ids));
    let is_projection = matches!(rel, Rel::Project(..));
    let mut rel = rel.map_inputs(|input| match is_projection {
        true => prune(input, &needed),
        false => narrowed(prune(input, &needed), &needed),
    });
    match &mut rel {
        Rel::Window(Window { input, partition, order, sees_ties: true, .. }) => {
            break_ties(
                order,
                input.columns().into_iter().filter(|var| !partition.contains(var)).collect(),
            );
        }
        Rel::Limit(Limit { input, order, .. }) => break_ties(order, input.columns()),
        _ => {}
    }
    rel
}

/// Leaves out the columns that only the operator's own conditions needed.
fn narrowed(rel: Rel, wanted: &BTreeSet<Id>) -> Rel {
    let (kept, others): (Vec<_>, Vec<_>) =
        rel.columns().into_iter().partition(|var| wanted.contains(&var.id));
    if others.is_empty() { rel } else { rel.project(kept.iter().map(Var::passed_on).collect()) }
}
