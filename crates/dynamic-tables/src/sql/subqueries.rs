//! Subqueries in expressions. Each is given a column at once, and is joined in where that is needed.

use super::Binder;
use super::aggregates::Collector;
use crate::error::{Error, Result};
use crate::functions::compare;
use crate::plan::{self, Call, Ids, JoinKind, Rel};
use crate::values::{Cell, Comparison, Op, Scalar, Type, Var};

enum Subquery {
    /// It has exactly one row, whose columns are added.
    Row(Rel),
    /// The column says whether it has a row that meets the conditions.
    Exists(Var, Rel, Vec<Scalar>),
}

impl Subquery {
    fn columns(&self) -> Vec<Var> {
        match self {
            Self::Row(rel) => rel.columns(),
            Self::Exists(mark, ..) => vec![mark.clone()],
        }
    }

    fn uses(&self, columns: &[Var]) -> bool {
        let (Self::Row(rel) | Self::Exists(_, rel, _)) = self;
        rel.any_scalar(|it| it.uses_any(columns))
            || matches!(self, Self::Exists(.., on) if on.iter().any(|it| it.uses_any(columns)))
    }

    fn attach(self, left: Rel, kind: Option<JoinKind>, ids: &Ids) -> Result<Rel> {
        Binder::within_size(match self {
            Self::Row(rel) => plan::apply(left, JoinKind::Inner, rel, Vec::new(), ids)?,
            Self::Exists(mark, rel, on) => {
                plan::exists(left, kind.unwrap_or(JoinKind::Mark(mark)), rel.filter(on), ids)?
            }
        })
    }
}

/// Those that are not yet joined in. One may use the columns of those before it.
#[derive(Default)]
pub(super) struct Subqueries(Vec<Subquery>);

impl Subqueries {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn uses(&self, var: &Var) -> bool {
        self.0.iter().any(|it| it.uses(std::slice::from_ref(var)))
    }

    /// The comparisons of `IN` and `ANY`, whose left sides belong to the query around.
    pub(super) fn operands(&mut self) -> impl Iterator<Item = &mut Scalar> {
        self.0
            .iter_mut()
            .flat_map(|it| if let Subquery::Exists(.., on) = it { &mut on[..] } else { &mut [] })
    }

    pub(super) fn exists(&mut self, rel: Rel, on: Vec<Scalar>, ids: &Ids) -> Scalar {
        let mark = ids.var(Type::Bool);
        self.0.push(Subquery::Exists(mark.clone(), rel, on));
        mark.scalar()
    }

    pub(super) fn value(&mut self, rel: Rel, column: Var, ids: &Ids) -> Scalar {
        if rel.has_one_row() {
            self.0.push(Subquery::Row(rel));
            return column.scalar();
        }
        let (mut collector, count, any) =
            (Collector::default(), ids.var(Type::Int8), ids.var(column.ty.clone()));
        collector.choose(column.scalar(), any.clone(), ids);
        collector.calls.push(Call::new(count.clone(), "count", []));
        self.0.push(Subquery::Row(
            rel.project(collector.items).aggregate(Vec::new(), collector.calls),
        ));
        Scalar::lenient("only", column.ty, [any.scalar(), count.scalar()], |c| match c[1].int() {
            ..=1 => Ok(c[0].clone().owned()),
            _ => Err(Error::data("more than one row returned by a subquery used as an expression")),
        })
    }

    /// `left op ANY (subquery)`. It is NULL if no row makes it true and some row leaves it open.
    pub(super) fn any(
        &mut self,
        left: Vec<Scalar>,
        comparison: Comparison,
        rel: Rel,
        columns: &[Var],
        ids: &Ids,
    ) -> Result<Scalar> {
        let pairs = left
            .iter()
            .zip(columns)
            .map(|(left, right)| compare(comparison, left.clone(), right.scalar()));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let is_found = self.exists(rel.clone(), pairs.clone(), ids);
        let is_open = match (&left[..], columns) {
            ([left], [right]) => {
                let [rows, values] = [0, 1].map(|_| ids.var(Type::Int8));
                let calls = vec![
                    Call::new(rows.clone(), "count", []),
                    Call::new(values.clone(), "count", [right.clone()]),
                ];
                self.0.push(Subquery::Row(rel.aggregate(Vec::new(), calls)));
                let sure = values
                    .scalar()
                    .only_if(left.is_null().negated())
                    .or_else(Scalar::constant(0i64, Type::Int8));
                rows.scalar().compare(Comparison::Greater, sure)
            }
            _ => self.exists(rel, vec![Scalar::all(pairs).is_null()], ids),
        };
        let unknown = Scalar::boolean(Op::And, [is_open, Scalar::constant(Cell::Null, Type::Bool)]);
        Ok(Scalar::boolean(Op::Or, [is_found, unknown]))
    }

    /// Takes out those that `values` need, in their order.
    fn take(&mut self, values: &[Scalar]) -> Vec<Subquery> {
        let mut taken: Vec<Subquery> = Vec::new();
        for at in (0..self.0.len()).rev() {
            let columns = self.0[at].columns();
            if values.iter().any(|it| it.uses_any(&columns))
                || taken.iter().any(|it| it.uses(&columns))
            {
                taken.insert(0, self.0.remove(at));
            }
        }
        taken
    }

    pub(super) fn attach(&mut self, rel: Rel, values: &[Scalar], ids: &Ids) -> Result<Rel> {
        self.take(values).into_iter().try_fold(rel, |rel, it| it.attach(rel, None, ids))
    }

    pub(super) fn attach_all(&mut self, rel: Rel, ids: &Ids) -> Result<Rel> {
        self.0.drain(..).try_fold(rel, |rel, it| it.attach(rel, None, ids))
    }

    /// For the condition of an outer join, where each subquery must be about one side.
    pub(super) fn attach_to_sides(
        &mut self,
        mut left: Rel,
        mut right: Rel,
        ids: &Ids,
    ) -> Result<(Rel, Rel)> {
        for subquery in self.0.drain(..) {
            match (subquery.uses(&left.columns()), subquery.uses(&right.columns())) {
                (true, true) => {
                    return Err(Error::sql(
                        "a subquery in an outer join's condition can use only one side",
                    ));
                }
                (true, false) => left = subquery.attach(left, None, ids)?,
                (false, _) => right = subquery.attach(right, None, ids)?,
            }
        }
        Ok((left, right))
    }

    /// Applies conditions. One that is only an `EXISTS` or an `IN` becomes a semi or an anti join.
    pub(super) fn filter(
        &mut self,
        rel: Rel,
        mut conditions: Vec<Scalar>,
        ids: &Ids,
    ) -> Result<Rel> {
        let pending = Vec::from_iter(self.0.iter().flat_map(Subquery::columns));
        let later = Vec::from_iter(conditions.extract_if(.., |it| it.uses_any(&pending)));
        let mut rel = rel.filter(conditions);
        for (at, condition) in later.iter().enumerate() {
            let (tested, kind) = match condition.op {
                Op::Not => (&condition.args[0], JoinKind::Anti),
                _ => (condition, JoinKind::Semi),
            };
            let mut needed = self.take(std::slice::from_ref(condition));
            let is_alone = |it: &mut Subquery| matches!(it, Subquery::Exists(mark, ..) if mark.scalar() == *tested && !later[at + 1..].iter().any(|it| it.ids().contains(&mark.id)));
            let last = needed.pop_if(is_alone);
            rel = needed.into_iter().try_fold(rel, |rel, it| it.attach(rel, None, ids))?;
            rel = match last {
                Some(exists) => exists.attach(rel, Some(kind), ids)?,
                None => rel.filter(vec![condition.clone()]),
            };
        }
        Ok(rel)
    }

    /// How many are pending, for [`Subqueries::forget_unused`].
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Drops the newer ones, which a condition turned out not to need.
    pub(super) fn forget_unused(&mut self, since: usize, values: &[Scalar]) {
        let mut newer = Self(self.0.split_off(since));
        self.0.extend(newer.take(values));
    }
}
