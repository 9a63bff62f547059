//! Changes and lookups for joins of every kind.
//!
//! A left row's part of the result depends only on that row and on its partners. So the rows that can
//! differ are the left rows that changed, and the unchanged ones whose key a right row's change has.

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray};
use datafusion::arrow::compute::filter;

use super::evaluator::Evaluator;
use super::probe::Probe;
use super::rows::{BOTH, Rows, group_numbers};
use crate::error::Result;
use crate::plan::{Join, JoinKeys, JoinKind, Rel};
use crate::values::{Batch, Scalar, Type, Var};

const PAIRS_AT_ONCE: usize = 1 << 15;
/// The budget counts this many pairs in memory as one row that is read from the cache.
const PAIRS_FOR_A_ROW: usize = 8;

/// A join as seen from one of its sides.
struct Side<'a> {
    evaluator: &'a Evaluator<'a>,
    own: &'a Rel,
    other: &'a Rel,
    own_key: &'a [Scalar],
    other_key: &'a [Scalar],
    keys: &'a JoinKeys,
}

/// The pairs of some rows with their partners.
struct Matches {
    /// Empty unless they were asked for.
    pairs: Vec<Rows>,
    /// For each row, the versions in which it has a partner.
    partnered: Vec<u8>,
}

fn arrays(key: &[Scalar], rows: &Rows) -> Result<Vec<ArrayRef>> {
    key.iter().map(|it| it.array(&rows.batch)).collect()
}

fn beside(left: Batch, right: Batch) -> Batch {
    Batch::new([left.columns, right.columns].concat(), left.rows)
}

impl<'a> Side<'a> {
    fn both(evaluator: &'a Evaluator<'a>, join: &'a Join, keys: &'a JoinKeys) -> (Self, Self) {
        (
            Self {
                evaluator,
                own: &join.left,
                other: &join.right,
                own_key: &keys.left,
                other_key: &keys.right,
                keys,
            },
            Self {
                evaluator,
                own: &join.right,
                other: &join.left,
                own_key: &keys.right,
                other_key: &keys.left,
                keys,
            },
        )
    }

    fn can_match(&self, key: &[ArrayRef], row: usize) -> bool {
        self.keys.nulls_match || key.iter().all(|array| array.is_valid(row))
    }

    /// The other side's rows that may be partners of these.
    fn partners(&self, rows: &Rows) -> Result<Rows> {
        if rows.is_empty() && !self.evaluator.tables.is_warming {
            return Ok(Rows::none(&self.other.columns()));
        }
        let key = arrays(self.own_key, rows)?;
        let usable =
            BooleanArray::from_iter((0..rows.len()).map(|row| Some(self.can_match(&key, row))));
        let values = key.iter().map(|array| filter(array, &usable)).collect::<Result<_, _>>()?;
        self.evaluator.find(self.other, &Probe::keys(self.other_key.into(), values))
    }

    /// `wanted` says by its tag whether a pair is to be returned.
    fn matches(&self, own: &Rows, other: &Rows, wanted: impl Fn(u8) -> bool) -> Result<Matches> {
        let (own_key, other_key) = (arrays(self.own_key, own)?, arrays(self.other_key, other)?);
        let ([other_groups, own_groups], count) =
            group_numbers([(&other_key, other.len()), (&own_key, own.len())])?;
        let (mut members, mut versions) = (vec![Vec::new(); count], vec![0; count]);
        for (row, group) in
            other_groups.into_iter().enumerate().filter(|&(row, _)| self.can_match(&other_key, row))
        {
            members[group].push(row as u32);
            versions[group] |= other.tags[row];
        }
        let mut matches = Matches { pairs: Vec::new(), partnered: vec![0; own.len()] };
        if self.keys.rest.is_empty() && !(1..=BOTH).any(&wanted) {
            matches.partnered = own_groups.into_iter().map(|group| versions[group]).collect();
            return Ok(matches);
        }
        let tag = |left: u32, right: u32| own.tags[left as usize] & other.tags[right as usize];
        let all = (0..)
            .zip(&own_groups)
            .flat_map(|(left, &group)| members[group].iter().map(move |&right| (left, right)));
        let (mut all, budget) = (
            all.filter(|&(left, right)| tag(left, right) != 0).peekable(),
            self.evaluator.tables.budget,
        );
        while all.peek().is_some() {
            let (left, right): (Vec<u32>, Vec<u32>) = all.by_ref().take(PAIRS_AT_ONCE).unzip();
            budget.spend_rows(left.len() / PAIRS_FOR_A_ROW)?;
            let tags = left.iter().zip(&right).map(|(&left, &right)| tag(left, right)).collect();
            let pairs =
                Rows { batch: beside(own.batch.take(&left)?, other.batch.take(&right)?), tags };
            let passes = Scalar::all(self.keys.rest.clone()).test(&pairs.batch)?;
            let pairs = pairs.retag(|pair, tag| {
                let tag = if passes.value(pair) { tag } else { 0 };
                matches.partnered[left[pair] as usize] |= tag;
                if wanted(tag) { tag } else { 0 }
            })?;
            budget.spend_bytes(pairs.batch.bytes() + pairs.len())?;
            matches.pairs.push(pairs);
        }
        Ok(matches)
    }

    /// The part of the result that these rows of this side give, as the left side of a join of that kind.
    fn result(&self, kind: &JoinKind, rows: &Rows) -> Result<Vec<Rows>> {
        let has_pairs = matches!(kind, JoinKind::Inner | JoinKind::Left | JoinKind::Full);
        let Matches { mut pairs, partnered } =
            self.matches(rows, &self.partners(rows)?, |_| has_pairs)?;
        let with = || rows.retag(|row, tag| tag & partnered[row]);
        let without = || rows.retag(|row, tag| tag & !partnered[row]);
        match kind {
            JoinKind::Inner => {}
            JoinKind::Semi => pairs.push(with()?),
            JoinKind::Anti => pairs.push(without()?),
            JoinKind::Left | JoinKind::Full => pairs.push(self.padded(without()?)),
            JoinKind::Mark(mark) => {
                for (mut rows, value) in [(with()?, true), (without()?, false)] {
                    rows.batch
                        .columns
                        .push((mark.id, Scalar::constant(value, Type::Bool).array(&rows.batch)?));
                    pairs.push(rows);
                }
            }
        }
        Ok(pairs)
    }

    fn padded(&self, rows: Rows) -> Rows {
        Rows {
            batch: beside(rows.batch, Batch::nulls(&self.other.columns(), rows.tags.len())),
            tags: rows.tags,
        }
    }

    /// Those of these rows that have no partner, with NULLs for the other side.
    fn lonely(&self, rows: &Rows) -> Result<Rows> {
        Ok(self.padded(Rows::concat(&self.own.columns(), self.result(&JoinKind::Anti, rows)?)?))
    }
}

pub(super) fn changes(evaluator: &Evaluator<'_>, join: &Join, columns: &[Var]) -> Result<Rows> {
    let keys = join.keys();
    let (left, right) = Side::both(evaluator, join, &keys);
    let (left_changes, right_changes) =
        (evaluator.changes(&join.left)?, evaluator.changes(&join.right)?);
    let unchanged = right.partners(&right_changes)?.only(BOTH)?;
    let mut parts = left.result(&join.kind, &left_changes)?;
    match join.kind {
        JoinKind::Inner => parts.extend(left.matches(&unchanged, &right_changes, |_| true)?.pairs),
        _ => parts.extend(left.result(&join.kind, &unchanged)?),
    }
    if join.kind == JoinKind::Full {
        parts.extend([
            right.lonely(&right_changes)?,
            right.lonely(&left.partners(&left_changes)?.only(BOTH)?)?,
        ]);
    }
    Rows::concat(columns, parts.iter().map(Rows::changed).collect::<Result<_>>()?)
}

/// The rows of the largest table whose columns the probe uses. A key of a larger table has more values, and so finds fewer rows.
fn selectivity(evaluator: &Evaluator<'_>, rel: &Rel, probe: &Probe) -> Option<u64> {
    if matches!(probe, Probe::All) {
        return None;
    }
    let below = match rel {
        Rel::Scan(scan) => {
            return evaluator.tables.moment.version(&scan.input).ok().map(|version| version.rows());
        }
        Rel::Project(_, items) => probe.through(items),
        _ => probe.clone(),
    };
    let inputs = rel
        .inputs()
        .into_iter()
        .map(|input| selectivity(evaluator, input, &below.within(&input.columns())));
    Some(inputs.flatten().max().unwrap_or(0))
}

pub(super) fn find(
    evaluator: &Evaluator<'_>,
    join: &Join,
    probe: &Probe,
    columns: &[Var],
) -> Result<Rows> {
    let keys = join.keys();
    let (left, right) = Side::both(evaluator, join, &keys);
    // A side can lead if the probe does not want the rows in which an outer join has left it NULL.
    let lead = |side: &Side<'_>, is_padded: bool| {
        let (columns, own) = (side.own.columns(), probe.within(&side.own.columns()));
        Ok::<_, crate::error::Error>(if is_padded && own.wants_nulls(&columns)? {
            Probe::All
        } else {
            own
        })
    };
    let by_left = lead(&left, join.kind == JoinKind::Full)?;
    let by_right = lead(&right, join.kind != JoinKind::Inner)?;
    let mut parts;
    if selectivity(evaluator, &join.right, &by_right) > selectivity(evaluator, &join.left, &by_left)
    {
        let kind = if join.kind == JoinKind::Full { JoinKind::Left } else { JoinKind::Inner };
        parts = right.result(&kind, &evaluator.find(&join.right, &by_right)?)?;
    } else {
        parts = left.result(&join.kind, &evaluator.find(&join.left, &by_left)?)?;
        if join.kind == JoinKind::Full && matches!(by_left, Probe::All) {
            parts.push(right.lonely(&evaluator.find(&join.right, &Probe::All)?)?);
        }
    }
    Rows::concat(columns, parts)
}
