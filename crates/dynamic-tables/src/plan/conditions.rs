//! Moves each condition as far down as it can go, and orders inner joins so that each has a key.
//!
//! The order follows the SQL and not the tables' sizes, so that a query always has the same plan.

use super::{Aggregate, Join, JoinKind, Rel, Window};
use crate::values::{Scalar, Var};

/// A condition that would grow past this by moving through a projection stays above it.
const LARGEST_MOVED: usize = 500;

/// Takes out of `conditions` those that can be tested on these columns.
fn take_within(conditions: &mut Vec<Scalar>, columns: &[Var]) -> Vec<Scalar> {
    conditions.extract_if(.., |it| it.is_within(columns) && !it.is_volatile()).collect()
}

pub(super) fn push_down(mut rel: Rel, mut conditions: Vec<Scalar>) -> Rel {
    let moved = match &mut rel {
        Rel::Filter(input, own) => {
            let own = std::mem::take(own).into_iter().flat_map(Scalar::conjuncts);
            return push_down(
                std::mem::replace(input, Rel::single()),
                own.chain(conditions).collect(),
            );
        }
        Rel::Join(Join { kind: JoinKind::Inner, .. }) => return inner_joins(rel, conditions),
        Rel::Join(join) if join.kind != JoinKind::Full => {
            join.on =
                std::mem::take(&mut join.on).into_iter().flat_map(Scalar::conjuncts).collect();
            let left = take_within(&mut conditions, &join.left.columns());
            let right = take_within(&mut join.on, &join.right.columns());
            vec![left, right]
        }
        Rel::Project(_, items) => {
            let can_move = |it: &mut Scalar| {
                let moved = it.substitute(items);
                !moved.is_volatile() && moved.size() <= LARGEST_MOVED.max(it.size())
            };
            vec![conditions.extract_if(.., can_move).map(|it| it.substitute(items)).collect()]
        }
        Rel::Union(columns, inputs) => {
            let moved = take_within(&mut conditions, columns);
            let for_input = |(_, own): &(Rel, Vec<Var>)| {
                let items =
                    Vec::from_iter(columns.iter().cloned().zip(own.iter().map(Var::scalar)));
                moved.iter().map(|it| it.substitute(&items)).collect()
            };
            inputs.iter().map(for_input).collect()
        }
        Rel::Unnest(input, _) => vec![take_within(&mut conditions, &input.columns())],
        // A condition that uses the time is cheaper above, where the rows are fewer.
        Rel::Aggregate(Aggregate { keys, .. }) | Rel::Window(Window { partition: keys, .. })
            if !keys.is_empty() && !conditions.iter().any(Scalar::uses_time) =>
        {
            vec![take_within(&mut conditions, keys)]
        }
        _ => Vec::new(),
    };
    let mut moved = moved.into_iter();
    rel.map_inputs(|input| push_down(input, moved.next().unwrap_or_default()))
        .filter(guarded(conditions))
}

/// Those that cannot fail come first, since they may rule out the rows on which the others would.
fn guarded(mut conditions: Vec<Scalar>) -> Vec<Scalar> {
    conditions.sort_by_key(Scalar::can_fail);
    conditions
}

fn flatten(rel: Rel, leaves: &mut Vec<Rel>, conditions: &mut Vec<Scalar>) {
    match rel {
        Rel::Join(Join { kind: JoinKind::Inner, left, right, on }) => {
            flatten(*left, leaves, conditions);
            flatten(*right, leaves, conditions);
            conditions.extend(on.into_iter().flat_map(Scalar::conjuncts));
        }
        _ if rel.is_single() => {}
        leaf => leaves.push(leaf),
    }
}

/// What an `OR` over several tables implies for one of them.
fn implied(condition: &Scalar, columns: &[Var]) -> Option<Scalar> {
    let part = |alternative: &Scalar| {
        let mut own = take_within(&mut alternative.clone().conjuncts(), columns);
        own.retain(|it| !it.can_fail());
        (!own.is_empty()).then(|| Scalar::all(own))
    };
    let is_alternatives = condition.op == crate::values::Op::Or;
    let args =
        condition.args.iter().map(part).collect::<Option<Vec<_>>>().filter(|_| is_alternatives)?;
    Some(Scalar { args, ..condition.clone() })
}

fn inner_joins(rel: Rel, above: Vec<Scalar>) -> Rel {
    let (mut unfiltered, mut conditions) = (Vec::new(), Vec::new());
    flatten(rel, &mut unfiltered, &mut conditions);
    conditions.extend(above);
    let mut leaves = Vec::new();
    for leaf in unfiltered {
        let columns = leaf.columns();
        let mut own = take_within(&mut conditions, &columns);
        own.extend(conditions.iter().filter_map(|it| implied(it, &columns)));
        leaves.push(push_down(leaf, own));
    }
    let mut joined = if leaves.is_empty() { Rel::single() } else { leaves.remove(0) };
    while !leaves.is_empty() {
        let columns = joined.columns();
        let has_key = |leaf: &Rel| {
            let own = leaf.columns();
            conditions.iter().any(|it| it.sides(&columns, &own).is_some())
        };
        let next = leaves.remove(leaves.iter().position(has_key).unwrap_or(0));
        let mut on = take_within(&mut conditions, &[columns, next.columns()].concat());
        let timed = Vec::from_iter(on.extract_if(.., |it| it.uses_time()));
        joined = joined.join(JoinKind::Inner, next, guarded(on)).filter(timed);
    }
    joined.filter(guarded(conditions))
}
