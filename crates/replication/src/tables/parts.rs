//! The parts whose rows a streaming target has yet to remove, or to replace by a copy.
//!
//! The WAL does not say when a partition left. Its rows are deleted at the LSN where the catalog showed that, or
//! earlier if another partition gets a row in its range. Nothing is committed from then until that LSN, so a
//! table's position tells whether the rows have gone.
//!
//! A copy takes the place of its parts' rows at its snapshot, and nothing is committed before that. If it is
//! lost, another can take their place in the same way.

use std::collections::{BTreeMap, BTreeSet};

use waldelta_model::{Cell, Lsn, Oid, Region, Stamp, TableDef};
use waldelta_state::{Leaving, Parts, Unread};
use waldelta_writer::{PartReplacement, StagedCopy};

use crate::transform::{Matcher, Shape};

struct Departure {
    leaving: Leaving,
    matcher: Matcher,
    is_removed: bool,
}

/// A finished copy of some leaves.
pub(crate) struct PartsCopy {
    pub(crate) leaves: BTreeSet<Oid>,
    pub(crate) region: Region,
    pub(crate) rows: StagedCopy,
}

#[derive(Default)]
pub(crate) struct PendingParts {
    departures: Vec<Departure>,
    unread: BTreeMap<Oid, Unread>,
    copy: Option<(PartsCopy, Matcher)>,
    /// Oldest first. They go to the writer before any later change.
    due: Vec<PartReplacement>,
}

fn removal(matcher: &Matcher, at: Stamp) -> PartReplacement {
    matcher.clone().replacement(StagedCopy { files: Vec::new(), snapshot: at, rescued_values: 0 })
}

impl PendingParts {
    /// Goes on where an earlier connection left off. None if the rows of a part can no longer be told.
    pub(crate) fn stored(parts: &Parts, table: &TableDef, shape: &Shape) -> Option<Self> {
        let mut pending = Self::default();
        parts.leaving.iter().try_for_each(|it| pending.add_leaving(it.clone(), table, shape))?;
        Some(Self { unread: parts.unread.clone(), ..pending })
    }

    pub(crate) fn add_leaving(
        &mut self,
        leaving: Leaving,
        table: &TableDef,
        shape: &Shape,
    ) -> Option<()> {
        let matcher = Matcher::new(&leaving.region, table, shape)?;
        self.unread.retain(|oid, _| !leaving.relations.contains(oid));
        self.copy
            .take_if(|(copy, _)| leaving.relations.iter().any(|oid| copy.leaves.contains(oid)));
        self.departures.push(Departure { leaving, matcher, is_removed: false });
        Some(())
    }

    /// A copy that has been made of the leaf already is of no use then.
    pub(crate) fn add_unread(&mut self, leaf: Oid, unread: Unread) {
        let known = self.unread.entry(leaf).or_insert(unread);
        *known = unread.max(*known);
        self.copy.take_if(|(copy, _)| copy.leaves.contains(&leaf));
    }

    pub(crate) fn unread(&self) -> &BTreeMap<Oid, Unread> {
        &self.unread
    }

    pub(crate) fn needs_copy(&self) -> bool {
        !self.unread.is_empty() && self.copy.is_none()
    }

    pub(crate) fn add_copy(
        &mut self,
        copy: PartsCopy,
        table: &TableDef,
        shape: &Shape,
    ) -> Option<()> {
        let matcher = Matcher::new(&copy.region, table, shape)?;
        self.copy = Some((copy, matcher));
        Some(())
    }

    /// The table has other columns. None if the rows of a part can no longer be told.
    pub(crate) fn reshape(&mut self, table: &TableDef, shape: &Shape) -> Option<()> {
        self.copy = None;
        for departure in &mut self.departures {
            departure.matcher = Matcher::new(&departure.leaving.region, table, shape)?;
        }
        Some(())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.departures.is_empty() && self.unread.is_empty()
    }

    /// Whether no other part is leaving or unread.
    pub(crate) fn are_among(&self, leaves: &[Oid]) -> bool {
        self.departures.is_empty() && self.unread.keys().all(|leaf| leaves.contains(leaf))
    }

    /// Whether a commit now would show the table as the source never had it.
    pub(crate) fn holds_commits(&self) -> bool {
        !self.unread.is_empty() || self.departures.iter().any(|it| it.is_removed)
    }

    /// The Delta table is at `position`, so it has lost the rows of the parts that had left by then.
    pub(crate) fn note_opened(&mut self, position: Lsn) {
        self.departures.retain(|it| it.leaving.by > position);
    }

    /// Whether [`PendingParts::reach`] would do anything.
    pub(crate) fn is_due_at(&self, reached: Lsn) -> bool {
        self.departures.iter().any(|it| it.leaving.by <= reached)
            || self.copy.as_ref().is_some_and(|(copy, _)| copy.rows.snapshot.lsn <= reached)
    }

    /// The table has been given the transactions that end at or before `reached`, and no later one.
    pub(crate) fn reach(&mut self, reached: Lsn) {
        for Departure { leaving, matcher, is_removed } in
            self.departures.extract_if(.., |it| it.leaving.by <= reached)
        {
            self.due.extend(
                (!is_removed)
                    .then(|| removal(&matcher, Stamp { lsn: leaving.by, time: leaving.time })),
            );
        }
        if let Some((copy, matcher)) =
            self.copy.take_if(|(copy, _)| copy.rows.snapshot.lsn <= reached)
        {
            self.unread.retain(|leaf, _| !copy.leaves.contains(leaf));
            self.due.push(matcher.replacement(copy.rows));
        }
    }

    /// Whether the relation's changes would find no rows, or rows of other columns.
    pub(crate) fn passes_over(&self, relation: Oid) -> bool {
        self.unread.get(&relation) == Some(&Unread::New)
            || self.departures.iter().any(|it| it.leaving.passed_over.contains(&relation))
    }

    /// Call before a change is applied. `row` is its new row, or else its old one. Returns false if the change
    /// cannot have been made while its relation was a part of the table.
    pub(crate) fn note_change(&mut self, relation: Oid, row: &[Cell<'_>], stamp: Stamp) -> bool {
        for Departure { leaving, matcher, is_removed } in &mut self.departures {
            match (leaving.relations.contains(&relation), matcher.matches(row)) {
                // Later ones may have had its range after it.
                (true, matches) => return matches == Some(true) && !*is_removed,
                (false, Some(true)) if !std::mem::replace(is_removed, true) => {
                    self.due.push(removal(matcher, stamp))
                }
                (false, _) => {}
            }
        }
        true
    }

    /// Deletes the rows of a leaving part now, and ignores its later changes. That is right only in a mirror, and
    /// only for a part with a `_source`: other bounds may have been wider before.
    pub(crate) fn give_up(&mut self, relation: Oid, stamp: Stamp) {
        let own = self.departures.iter_mut().find(|it| it.leaving.relations.contains(&relation));
        if let Some(Departure { leaving, matcher, is_removed }) = own {
            leaving.passed_over.clone_from(&leaving.relations);
            self.due
                .extend((!std::mem::replace(is_removed, true)).then(|| removal(matcher, stamp)));
        }
    }

    pub(crate) fn is_leaving(&self, relation: Oid) -> bool {
        self.departures.iter().any(|it| it.leaving.relations.contains(&relation))
    }

    /// The source has emptied the rows that match.
    pub(crate) fn remove_now(&mut self, matcher: &Matcher, stamp: Stamp) {
        self.due.push(removal(matcher, stamp));
    }

    pub(crate) fn take_due(&mut self) -> Vec<PartReplacement> {
        std::mem::take(&mut self.due)
    }
}
