//! Which of a table's columns a Relation message has. It names them as they then were, without numbers.
//!
//! But it lists them by attribute number. So it is a beginning of all the columns that the table has
//! had, less some that were dropped, and names and types need only choose among those few readings.

use std::ops::RangeInclusive;

use waldelta_model::Oid;
use waldelta_wal_reader::pgoutput::{Relation, RelationColumn};

/// Where a sent value goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Slot {
    /// A position among the table's present columns, followed by the target's dropped ones.
    Column(usize),
    /// The column came and went between two catalog polls.
    Rescued,
    Nowhere,
}

/// A column that the table has had.
pub(super) struct Candidate {
    /// Its name and type when the target last saw it, and now.
    pub(super) before: Option<(String, Oid)>,
    pub(super) now: Option<(String, Oid)>,
    /// Whether it has been sent ever since it was added.
    pub(super) is_lasting: bool,
    pub(super) slot: Slot,
}

impl Candidate {
    /// One that came and went unseen.
    pub(super) fn passing(slot: Slot) -> Self {
        Self { before: None, now: None, is_lasting: false, slot }
    }

    pub(super) fn has_name_of(&self, sent: &RelationColumn) -> bool {
        self.before.iter().chain(&self.now).any(|(name, _)| *name == sent.name)
    }

    fn likeness(&self, sent: &RelationColumn) -> u32 {
        let has_type =
            self.before.iter().chain(&self.now).any(|(_, type_oid)| *type_oid == sent.type_oid);
        // A type alone is too little to put a value in a column, if it may be of one that came and went.
        let is_passing = self.before.is_none() && self.now.is_none();
        4 * u32::from(self.has_name_of(sent)) + 3 * u32::from(is_passing) + 2 * u32::from(has_type)
    }
}

/// For each sent column its position in `all`, under the likeliest reading. Of equally likely ones it
/// takes the earliest in time, or the latest.
pub(super) fn align(
    sent: &[RelationColumn],
    all: &[Candidate],
    latest: bool,
) -> Option<Vec<usize>> {
    align_by(sent, all, latest, Candidate::likeness)
}

/// For each sent column, the positions in `all` that order and names alone leave open.
pub(super) fn leeway(
    sent: &[RelationColumn],
    all: &[Candidate],
) -> Option<Vec<RangeInclusive<usize>>> {
    let by_name =
        |latest| align_by(sent, all, latest, |known, sent| known.has_name_of(sent).into());
    Some(
        by_name(false)?.into_iter().zip(by_name(true)?).map(|(a, b)| a.min(b)..=a.max(b)).collect(),
    )
}

fn align_by(
    sent: &[RelationColumn],
    all: &[Candidate],
    latest: bool,
    likeness: fn(&Candidate, &RelationColumn) -> u32,
) -> Option<Vec<usize>> {
    // The best likeness of `sent[i..]` to `all[j..]`.
    let mut best = vec![vec![None; all.len() + 1]; sent.len() + 1];
    best[sent.len()].fill(Some(0));
    let choices = |best: &[Vec<Option<u32>>], i: usize, j: usize| {
        (
            best[i + 1][j + 1].map(|rest| rest + likeness(&all[j], &sent[i])),
            best[i][j + 1].filter(|_| !all[j].is_lasting),
        )
    };
    for i in (0..sent.len()).rev() {
        for j in (0..all.len()).rev() {
            let (taken, passed) = choices(&best, i, j);
            best[i][j] = taken.max(passed);
        }
    }
    best[0][0]?;
    let mut positions = Vec::new();
    for j in 0..all.len() {
        if positions.len() < sent.len() {
            let (taken, passed) = choices(&best, positions.len(), j);
            positions.extend((taken > passed || taken == passed && !latest).then_some(j));
        }
    }
    Some(positions)
}

pub(super) fn names_agree(relation: &Relation, all: &[Candidate], positions: &[usize]) -> bool {
    relation.columns.iter().zip(positions).all(|(sent, &position)| all[position].has_name_of(sent))
}

/// For a relation with an order of its own.
pub(super) fn by_name(sent: &RelationColumn, all: &[Candidate], latest: bool) -> Option<usize> {
    let is =
        |known: &Option<(String, Oid)>| known.as_ref().is_some_and(|(name, _)| *name == sent.name);
    let (before, now) = (
        all.iter().position(|column| is(&column.before)),
        all.iter().position(|column| is(&column.now)),
    );
    if latest { now.or(before) } else { before.or(now) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each column is `name before>name now`.
    fn readings(table: &str, sent: &str) -> [Option<Vec<usize>>; 2] {
        let known = |name: &str| Some((name.to_owned(), 25)).filter(|_| !name.is_empty());
        let candidate = |text: &str| {
            let (before, now) = text.split_once('>').unwrap();
            Candidate {
                before: known(before),
                now: known(now),
                is_lasting: !now.is_empty(),
                slot: Slot::Nowhere,
            }
        };
        let column =
            |name: &str| RelationColumn { name: name.into(), type_oid: 25, in_identity: false };
        let (all, sent) = (
            Vec::from_iter(table.split(' ').map(candidate)),
            Vec::from_iter(sent.split(' ').map(column)),
        );
        [false, true].map(|latest| align(&sent, &all, latest))
    }

    #[test]
    fn order_tells_columns_whose_names_do_not() {
        let cases: [(&str, &str, &[usize]); 6] = [
            ("id>id v>old >v >later", "id old v", &[0, 1, 2]),
            ("id>id a>c", "id passing", &[0, 1]),
            ("id>id >email", "id mail", &[0, 1]),
            ("id>id a> b>b", "id b", &[0, 2]),
            ("id>id > >d", "id brief d", &[0, 1, 2]),
            ("id>id > >d", "id brief", &[0, 1]),
        ];
        for (table, sent, positions) in cases {
            assert_eq!(
                readings(table, sent),
                [(); 2].map(|()| Some(positions.to_vec())),
                "{table}"
            );
        }
    }

    #[test]
    fn where_two_readings_are_as_likely_both_are_found() {
        assert_eq!(
            readings("id>id p> l>p >l", "id p l"),
            [Some(vec![0, 1, 2]), Some(vec![0, 2, 3])]
        );
        assert_eq!(readings("id>id", "id more"), [None, None]);
    }
}
