//! Turns a subquery that uses columns of the query around it into a join.
//!
//! Mostly those columns are only in the subquery's conditions, which are then *lifted* into the join.
//! Otherwise the subquery is computed for its *domain*, the distinct values of those columns, and joined
//! back on them.

use datafusion::logical_expr::WindowFrame;

use super::{Aggregate, Call, Ids, Join, JoinKind, Limit, Rel, Window};
use crate::error::{Error, Result};
use crate::values::{Comparison, Op, Scalar, Type, Var};

fn uses(rel: &Rel, outer: &[Var]) -> bool {
    rel.any_scalar(|scalar| scalar.uses_any(outer))
}

/// The counts of an aggregate that an outer join has left NULL.
fn zero_counts(calls: &[Call]) -> Vec<(Var, Scalar)> {
    let zero = |call: &Call| {
        (call.output.clone(), call.output.scalar().or_else(Scalar::constant(0i64, Type::Int8)))
    };
    calls.iter().filter(|call| matches!(call.name, "count" | "regr_count")).map(zero).collect()
}

/// A limit for each partition.
fn limit_each(Limit { input, order, skip, fetch }: Limit, partition: Vec<Var>, ids: &Ids) -> Rel {
    let number = ids.var(Type::Int8);
    let bound = |comparison, bound: usize| {
        number
            .scalar()
            .compare(comparison, Scalar::constant(bound.min(i64::MAX as usize), Type::Int8))
    };
    let last = fetch.map(|fetch| bound(Comparison::LessOrEqual, skip.saturating_add(fetch)));
    let conditions = last.into_iter().chain([bound(Comparison::Greater, skip)]).collect();
    let calls = vec![(Call::new(number.clone(), "row_number", []), WindowFrame::new(None))];
    Rel::Window(Window { input, partition, order, sees_ties: true, calls }).filter(conditions)
}

/// The subquery without the conditions that use `outer`, and those. None if they cannot move up.
fn lift(rel: Rel, outer: &[Var], ids: &Ids) -> Option<(Rel, Vec<Scalar>)> {
    let is_correlated = |it: &mut Scalar| it.uses_any(outer);
    if !uses(&rel, outer) {
        return Some((rel, Vec::new()));
    }
    match rel {
        Rel::Filter(input, conditions) => {
            let (input, mut lifted) = lift(*input, outer, ids)?;
            let mut own = Vec::from_iter(conditions.into_iter().flat_map(Scalar::conjuncts));
            lifted.extend(own.extract_if(.., is_correlated));
            Some((input.filter(own), lifted))
        }
        Rel::Project(input, mut items) if !items.iter().any(|(_, it)| it.uses_any(outer)) => {
            let (input, lifted) = lift(*input, outer, ids)?;
            let mut renamed = Vec::new();
            for var in input
                .columns()
                .into_iter()
                .filter(|var| lifted.iter().any(|it| it.ids().contains(&var.id)))
            {
                let item = ids.item(var.scalar());
                renamed.push((var, item.0.scalar()));
                items.push(item);
            }
            Some((input.project(items), lifted.iter().map(|it| it.substitute(&renamed)).collect()))
        }
        Rel::Join(Join { kind: JoinKind::Inner, left, right, on }) => {
            let ((left, mut lifted), (right, more)) =
                (lift(*left, outer, ids)?, lift(*right, outer, ids)?);
            let mut on = Vec::from_iter(on.into_iter().flat_map(Scalar::conjuncts));
            lifted.extend(more.into_iter().chain(on.extract_if(.., is_correlated)));
            Some((left.join(JoinKind::Inner, right, on), lifted))
        }
        Rel::Join(Join { kind, left, right, on })
            if kind != JoinKind::Full
                && !uses(&right, outer)
                && !on.iter().any(|it| it.uses_any(outer)) =>
        {
            let (left, lifted) = lift(*left, outer, ids)?;
            Some((left.join(kind, *right, on), lifted))
        }
        Rel::Aggregate(Aggregate { input, keys, calls }) if !keys.is_empty() => {
            let (input, more, lifted) = lift_keys(*input, outer, ids)?;
            Some((input.aggregate([keys, more].concat(), calls), lifted))
        }
        Rel::Window(window) => {
            let (input, more, lifted) = lift_keys(*window.input, outer, ids)?;
            let partition = [window.partition, more].concat();
            Some((Rel::Window(Window { input: input.into(), partition, ..window }), lifted))
        }
        Rel::Limit(limit) => {
            let (input, keys, lifted) = lift_keys(*limit.input, outer, ids)?;
            Some((limit_each(Limit { input: input.into(), ..limit }, keys, ids), lifted))
        }
        _ => None,
    }
}

/// As [`lift`], where each condition is an equality. Its inner side becomes a column, to group by.
fn lift_keys(rel: Rel, outer: &[Var], ids: &Ids) -> Option<(Rel, Vec<Var>, Vec<Scalar>)> {
    let (rel, mut lifted) = lift(rel, outer, ids)?;
    let (inner, mut items) = (rel.columns(), Vec::new());
    for condition in lifted.iter_mut().filter(|it| it.uses_any(&inner)) {
        let (own, other) = condition.sides(&inner, outer)?;
        let item = ids.item(own.clone());
        condition.args = vec![item.0.scalar(), other.clone()];
        items.push(item);
    }
    let keys = items.iter().map(|(var, _)| var.clone()).collect();
    Some((rel.extend(items), keys, lifted))
}

struct Domain<'a> {
    left: &'a Rel,
    /// The columns of `left` that the subquery uses.
    outer: Vec<Var>,
    ids: &'a Ids,
}

fn same(these: &[Var], those: &[Var]) -> Vec<Scalar> {
    these
        .iter()
        .zip(those)
        .map(|(one, two)| one.scalar().compare(Comparison::NotDistinct, two.scalar()))
        .collect()
}

impl Domain<'_> {
    fn values(&self) -> (Rel, Vec<Var>) {
        let items = Vec::from_iter(self.outer.iter().map(|var| self.ids.item(var.scalar())));
        let keys = Vec::from_iter(items.iter().map(|(var, _)| var.clone()));
        (self.left.clone().project(items).aggregate(keys.clone(), Vec::new()), keys)
    }

    /// The rows of `rel` for each value of the domain, and the columns that hold that value.
    fn push(&self, rel: Rel) -> Result<(Rel, Vec<Var>)> {
        if !uses(&rel, &self.outer) {
            let (values, keys) = self.values();
            return Ok((values.join(JoinKind::Inner, rel, Vec::new()), keys));
        }
        let (rel, keys) = match rel {
            Rel::Join(Join { kind, left, right, mut on }) if kind != JoinKind::Full => {
                let (left, keys) = self.push(*left)?;
                let mut right = *right;
                if uses(&right, &self.outer) {
                    let others;
                    (right, others) = self.push(right)?;
                    on.extend(same(&keys, &others));
                }
                (left.join(kind, right, on), keys)
            }
            Rel::Union(columns, inputs) => {
                let keys =
                    Vec::from_iter(self.outer.iter().map(|var| self.ids.var(var.ty.clone())));
                let push = |(input, own)| {
                    self.push(input).map(|(input, keys)| (input, [own, keys].concat()))
                };
                let inputs = inputs.into_iter().map(push).collect::<Result<_>>()?;
                (Rel::Union([columns, keys.clone()].concat(), inputs), keys)
            }
            Rel::Join(_) | Rel::Recursive(..) => {
                return Err(Error::sql(
                    "a FULL JOIN or a recursive query cannot use columns of the query around it",
                ));
            }
            mut unary => {
                let input = unary.inputs_mut().remove(0);
                let keys;
                (*input, keys) = self.push(std::mem::replace(input, Rel::single()))?;
                self.carry(unary, keys)
            }
        };
        let items = Vec::from_iter(self.outer.iter().cloned().zip(keys.iter().map(Var::scalar)));
        Ok((rel.map_scalars(|scalar| scalar.substitute(&items)), keys))
    }

    /// Has an operator keep the values of the domain apart, which its input has in `domain`.
    fn carry(&self, mut rel: Rel, domain: Vec<Var>) -> (Rel, Vec<Var>) {
        match rel {
            Rel::Project(_, ref mut items) => items.extend(domain.iter().map(Var::passed_on)),
            Rel::Window(Window { partition: ref mut keys, .. }) => keys.extend(domain.clone()),
            Rel::Aggregate(Aggregate { ref mut keys, .. }) if !keys.is_empty() => {
                keys.extend(domain.clone())
            }
            Rel::Aggregate(Aggregate { input, calls, .. }) => {
                let ((values, keys), counts) = (self.values(), zero_counts(&calls));
                let on = same(&keys, &domain);
                return (
                    values.join(JoinKind::Left, input.aggregate(domain, calls), on).extend(counts),
                    keys,
                );
            }
            Rel::Limit(limit) => return (limit_each(limit, domain.clone(), self.ids), domain),
            _ => {}
        }
        (rel, domain)
    }
}

/// The subquery as an ordinary input, and the conditions that join it to `left`.
fn detach(left: &Rel, right: Rel, ids: &Ids) -> Result<(Rel, Vec<Scalar>)> {
    let mut outer = left.columns();
    if let Some(lifted) = lift(right.clone(), &outer, ids) {
        return Ok(lifted);
    }
    outer.retain(|var| uses(&right, std::slice::from_ref(var)));
    let domain = Domain { left, outer, ids };
    let (right, keys) = domain.push(right)?;
    Ok((right, same(&domain.outer, &keys)))
}

/// A lateral join, inner or left: `right` may use the columns of `left`.
pub(crate) fn apply(
    left: Rel,
    kind: JoinKind,
    right: Rel,
    on: Vec<Scalar>,
    ids: &Ids,
) -> Result<Rel> {
    let outer = left.columns();
    let always_matches = on.iter().all(|it| it.op == Op::Constant(true.into()));
    let is_inner = kind == JoinKind::Inner || always_matches && right.has_one_row();
    if !uses(&right, &outer) {
        return Ok(left.join(kind, right, on));
    }
    let inner = |left, right| apply(left, JoinKind::Inner, right, Vec::new(), ids);
    let joined = match right {
        Rel::Project(input, items) if is_inner => {
            inner(left, *input)?.project(outer.iter().map(Var::passed_on).chain(items).collect())
        }
        Rel::Filter(input, conditions) if is_inner => inner(left, *input)?.filter(conditions),
        Rel::Unnest(input, arrays) if is_inner => Rel::Unnest(inner(left, *input)?.into(), arrays),
        Rel::Aggregate(Aggregate { ref input, ref keys, ref calls })
            if is_inner
                && keys.is_empty()
                && let Some((input, keys, lifted)) = lift_keys((**input).clone(), &outer, ids) =>
        {
            left.join(JoinKind::Left, input.aggregate(keys, calls.clone()), lifted)
                .extend(zero_counts(calls))
        }
        _ => {
            let (right, lifted) = detach(&left, right, ids)?;
            return Ok(left.join(kind, right, [lifted, on].concat()));
        }
    };
    Ok(joined.filter(on))
}

/// A semi, anti or mark join with a subquery.
pub(crate) fn exists(left: Rel, kind: JoinKind, right: Rel, ids: &Ids) -> Result<Rel> {
    let (right, on) = detach(&left, right, ids)?;
    if !on.is_empty() {
        return Ok(left.join(kind, right, on));
    }
    // A join without a key would read all the subquery's rows for each change.
    let count = ids.var(Type::Int8);
    let any = count.scalar().compare(Comparison::Greater, Scalar::constant(0i64, Type::Int8));
    let counted = right.aggregate(Vec::new(), vec![Call::new(count, "count", [])]);
    Ok(left.join(kind, counted.filter(vec![any]).project(Vec::new()), Vec::new()))
}

impl Rel {
    /// Whether it has exactly one row, whatever the tables hold.
    pub(crate) fn has_one_row(&self) -> bool {
        match self {
            Self::Project(input, _) => input.has_one_row(),
            Self::Aggregate(aggregate) => aggregate.keys.is_empty(),
            _ => self.is_single(),
        }
    }
}
