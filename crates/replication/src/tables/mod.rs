//! The targets of one connection, and the jobs of their writers.
//!
//! Every change to a target goes through [`Tables`], which then files the target again and notes that
//! its record in the checkpoint may be out of date. So no other part has to remember either.

mod contents;
mod feed;
mod index;
mod layouts;
mod parts;
mod replay;
mod streaming;
mod target;
mod upcoming;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waldelta_model::{Lsn, Oid, Target};
use waldelta_storage::Folder;
use waldelta_writer::{Destination, Owner, RowCache};

pub(crate) use self::feed::{Feed, Intake};
use self::index::Index;
pub(crate) use self::index::{Group, Publishing};
pub(crate) use self::parts::{PartsCopy, PendingParts};
pub(crate) use self::replay::Replay;
pub(crate) use self::streaming::{StreamingTable, Tuples};
pub(crate) use self::target::TargetTable;
pub(crate) use self::upcoming::{Readiness, Upcoming};
pub(crate) use self::writes::{
    Committed, Done, Generation, Outcome, Pool, SharedWriter, Ticket, Writes,
};
use crate::copy::{CopyRequest, Journal, JournalStore, Purpose, Replaced, Scope};
use crate::lifecycle::{BatchNumber, Event, State};
use crate::monitor::Monitor;
use crate::selection::Wanted;
use crate::spool::SpoolDisk;

/// Stands for a target until the connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TableId(usize);

pub(crate) struct Tables {
    owner: Arc<Owner>,
    lake: Folder,
    row_cache: Arc<RowCache>,
    monitor: Arc<Monitor>,
    all: Vec<TargetTable>,
    by_target: BTreeMap<Target, TableId>,
    index: Index,
    /// Those whose records may have changed.
    touched: BTreeSet<TableId>,
    /// The checkpoint's LSN, from which a target would retain WAL.
    checkpoint: Lsn,
}

impl std::ops::Index<TableId> for Tables {
    type Output = TargetTable;

    fn index(&self, id: TableId) -> &TargetTable {
        &self.all[id.0]
    }
}

impl Tables {
    pub(crate) fn new(
        owner: Arc<Owner>,
        lake: Folder,
        row_cache: Arc<RowCache>,
        monitor: Arc<Monitor>,
        checkpoint: Lsn,
    ) -> Self {
        let (all, by_target, index, touched) = Default::default();
        Self { owner, lake, row_cache, monitor, all, by_target, index, touched, checkpoint }
    }

    /// Has the cached rows of former targets deleted, beside the loop.
    pub(crate) fn sweep_row_cache(&self) {
        let (owner, kept) = (self.owner.clone(), Vec::from_iter(self.by_target.keys().cloned()));
        tokio::task::spawn_blocking(move || waldelta_writer::sweep_row_cache(&owner, &kept));
    }

    /// A new target, which is still to be added.
    pub(crate) fn make(&self, target: Target, source: Wanted) -> TargetTable {
        let destination = Destination::new(self.owner.clone(), &self.lake, &target)
            .with_row_cache(self.row_cache.clone());
        TargetTable::new(target, destination, source)
    }

    /// What a copy of the target would now be for.
    pub(crate) fn copy_purpose(&self, id: TableId) -> Purpose {
        let (table, pipeline, lineage) = (&self[id], self.owner.pipeline, self.owner.lineage);
        let (target, shaping) = (table.target.clone(), table.source.options.shaping.clone());
        let replaced = match table.state() {
            State::Streaming(covered) => Replaced::Parts(covered.position),
            _ => Replaced::Table(table.contents.version),
        };
        Purpose { pipeline, target, lineage, replaced, shaping }
    }

    /// Starts a copy that goes on from where an earlier attempt has left off, if there was one.
    pub(crate) fn start_journaled_copy(
        &mut self,
        id: TableId,
        scope: Scope,
        store: JournalStore,
        disk: &SpoolDisk,
    ) -> Option<CopyRequest> {
        let purpose = self.copy_purpose(id);
        self.update(id, |table| {
            if let Some(journal) = table.journal.take_if(|journal| !journal.serves(&purpose)) {
                journal.discard();
            }
            let journal = table.journal.get_or_insert_with(|| Journal::new(store, purpose).into());
            journal.expect(table.described.as_ref()?, &scope);
            let progress = Some(journal.progress());
            table.start_copy(scope, disk).map(|request| CopyRequest { progress, ..request })
        })
    }

    /// How far the slot can go towards `wanted`, since it must not pass what any journal has saved.
    pub(crate) fn slot_within(&self, wanted: Lsn) -> Lsn {
        self.journals().filter_map(Journal::saved_until).fold(wanted, Lsn::min)
    }

    pub(crate) fn journals(&self) -> impl Iterator<Item = &Journal> {
        self.each_in(Group::Journaled).filter_map(|(_, table)| table.journal.as_deref())
    }

    pub(crate) fn add(&mut self, table: TargetTable) -> TableId {
        let id = TableId(self.all.len());
        self.by_target.insert(table.target.clone(), id);
        self.all.push(table);
        self.update(id, |_| ());
        id
    }

    pub(crate) fn find(&self, target: &Target) -> Option<TableId> {
        self.by_target.get(target).copied()
    }

    /// In the order of their targets.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (TableId, &TargetTable)> {
        self.by_target.values().map(|&id| (id, &self[id]))
    }

    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn ids(&self) -> Vec<TableId> {
        self.by_target.values().copied().collect()
    }

    pub(crate) fn into_all(self) -> Vec<TargetTable> {
        self.all
    }

    pub(crate) fn group(&self, group: Group) -> &BTreeSet<TableId> {
        self.index.group(group)
    }

    /// The group as it is now, for a caller that changes its members.
    pub(crate) fn members(&self, group: Group) -> Vec<TableId> {
        self.group(group).iter().copied().collect()
    }

    pub(crate) fn each_in(&self, group: Group) -> impl Iterator<Item = (TableId, &TargetTable)> {
        self.group(group).iter().map(|&id| (id, &self[id]))
    }

    pub(crate) fn has_any(&self, group: Group) -> bool {
        !self.group(group).is_empty()
    }

    /// The targets that a relation's changes go to, in order.
    pub(crate) fn fed_by(&self, relation: Oid) -> &[TableId] {
        self.index.fed_by(relation)
    }

    /// The oldest batch that some target has yet to commit.
    pub(crate) fn oldest_debt(&self) -> Option<BatchNumber> {
        self.index.oldest_debt()
    }

    /// Whether each target that is not at rest can be the source's table at `position`.
    pub(crate) fn are_settled_at(&self, position: Lsn) -> bool {
        !self.has_any(Group::Unsettled) && self.index.furthest <= position
    }

    pub(crate) fn checkpoint(&self) -> Lsn {
        self.checkpoint
    }

    pub(crate) fn retention_ms(&self) -> u64 {
        self.owner.retention.as_millis() as u64
    }

    pub(crate) fn timeline(&self) -> u32 {
        self.owner.lineage.timeline
    }

    pub(crate) fn generation(&self, table: TableId) -> Generation {
        Generation { table, number: self[table].generation }
    }

    /// Whether the target still has the writer, or the copy, that it had then.
    pub(crate) fn is_current(&self, of: Generation) -> bool {
        self.generation(of.table) == of
    }

    pub(crate) fn update<T>(
        &mut self,
        id: TableId,
        change: impl FnOnce(&mut TargetTable) -> T,
    ) -> T {
        let result = change(&mut self.all[id.0]);
        self.index.update(id, &self.all[id.0]);
        self.touched.insert(id);
        result
    }

    /// Does nothing for a target that takes no changes.
    pub(crate) fn update_feed<T>(
        &mut self,
        id: TableId,
        change: impl FnOnce(&mut Feed) -> T,
    ) -> Option<T> {
        self.update(id, |table| table.feed.as_deref_mut().map(change))
    }

    /// For passing on one message, which must cost little. Of all that the target is filed by, that can
    /// only make it dirty, or have a part of it replaced.
    #[inline]
    pub(crate) fn deliver<T>(
        &mut self,
        id: TableId,
        deliver: impl FnOnce(&mut TargetTable) -> T,
    ) -> T {
        let table = &mut self.all[id.0];
        let has_changes =
            |table: &TargetTable| table.feed.as_deref().is_some_and(Feed::has_changes);
        let filing = |table: &TargetTable| {
            (has_changes(table), table.feed.as_ref().is_some_and(|it| it.table.has_bulk()))
        };
        let before = filing(table);
        let result = deliver(table);
        if filing(table) != before {
            self.index.update(id, table);
        }
        result
    }

    /// The only way in which a target changes its state.
    pub(crate) fn step(&mut self, id: TableId, event: Event) {
        self.all[id.0].step(event, self.checkpoint, &self.monitor.counters);
        self.update(id, |_| ());
    }

    pub(crate) fn note_checkpoint(&mut self, lsn: Lsn) {
        self.checkpoint = lsn;
        for id in self.members(Group::KeepsPartitions) {
            self.step(id, Event::Checkpointed);
        }
        for id in self.members(Group::HasEarlier) {
            let table = &self[id];
            let is_settled = matches!(table.state(), State::Streaming(_))
                && table.life().retained_wal().is_none()
                && table.feed.as_ref().is_some_and(|feed| feed.upcoming.is_none());
            if is_settled && table.earlier.as_ref().is_some_and(|earlier| earlier.until <= lsn) {
                self.update(id, |table| table.earlier = None);
            }
        }
    }

    /// The targets whose records may have changed since the last call.
    pub(crate) fn take_touched(&mut self) -> BTreeSet<TableId> {
        std::mem::take(&mut self.touched)
    }

    /// Whether what any target asks of the publications has changed since the last call.
    pub(crate) fn take_publishing_changed(&mut self) -> bool {
        std::mem::take(&mut self.index.has_publishing_changed)
    }
}
