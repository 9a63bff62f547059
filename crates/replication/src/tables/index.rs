//! Finds targets by what they are doing, so that a turn of the loop costs nothing for idle ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use waldelta_model::{Lsn, Oid, RowKey};
use waldelta_wal_reader::{Operations, Table};

use super::{TableId, TargetTable};
use crate::error::COMMAND_ATTEMPTS;
use crate::lifecycle::{BatchNumber, State};

/// A smaller table is copied within moments.
const LEAST_WATCHED_PAGES: u64 = 512;

/// A target can be in several.
#[derive(Clone, Copy)]
pub(crate) enum Group {
    Waiting,
    Copied,
    /// Its copy is being replayed or committed.
    Landing,
    /// Its messages go to a spool, until its writer is open and has had them.
    CatchingUp,
    /// A batch that closes now is one that it owes.
    Dirty,
    /// It is dirty, and is not to wait for `batch.interval`.
    Urgent,
    Stalled,
    /// It drains, or is about to.
    Draining,
    /// It cannot be in a cut that is made now, though it is not at rest.
    Unsettled,
    RetainsWal,
    KeepsPartitions,
    Partitioned,
    NeedsMaintenance,
    /// It has columns to take, parts to follow, or work of that kind for its writer.
    Migrating,
    /// Some of its parts are still to be copied.
    LacksParts,
    /// The stream may bring changes from before its last change of columns.
    HasEarlier,
    Merged,
    /// The keys that change during its copy are noted.
    Journaled,
    /// Its copy has failed as often as a command bears with.
    Exhausted,
}

const GROUPS: usize = Group::Exhausted as usize + 1;

/// In the order of [`Group`].
fn groups_of(table: &TargetTable) -> [bool; GROUPS] {
    let (life, state, feed) = (table.life(), table.state(), table.feed.as_deref());
    let is_catching_up = feed.is_some_and(|feed| feed.is_catching_up());
    let is_dirty =
        feed.is_some_and(|feed| feed.has_changes()) && !matches!(state, State::Replaying { .. });
    let is_draining = matches!(state, State::Draining { .. }) || life.can_drain();
    let is_ready =
        matches!(state, State::Streaming(_) | State::Committing { .. } | State::Resting(_));
    [
        matches!(state, State::Waiting { .. }),
        matches!(state, State::Copied { .. }),
        matches!(state, State::Replaying { .. } | State::Committing { .. }),
        is_catching_up,
        is_dirty,
        is_dirty && feed.is_some_and(|feed| feed.is_urgent),
        matches!(state, State::Stalled(_)),
        is_draining,
        !is_ready || is_catching_up || is_draining || feed.is_some_and(|feed| feed.is_migrating()),
        life.retained_wal().is_some(),
        !life.kept_partitions().is_empty(),
        table.is_partitioned(),
        feed.is_some_and(|feed| feed.needs_maintenance),
        matches!(state, State::Streaming(_))
            && feed.is_some_and(|it| {
                it.is_migrating() || it.is_in_doubt || it.is_direct() && it.table.has_bulk()
            }),
        feed.is_some_and(|feed| !feed.table.parts().unread().is_empty()),
        table.earlier.is_some(),
        table.source.is_merged(),
        table.journal.is_some(),
        matches!(state, State::Waiting { .. } | State::Copied { .. })
            && life.attempts().faults >= COMMAND_ATTEMPTS,
    ]
}

/// What a target asks of our own publications.
#[derive(Clone, Default)]
pub(crate) enum Publishing {
    #[default]
    Nothing,
    Wanted(Operations, Arc<Table>),
    /// It needs only inserts, but its copy can be resumed only if updates and deletes are published too.
    Watched(Arc<Table>),
    /// It is not to be published, but stays so if it is. Retained WAL is worth nothing once its table
    /// is unpublished, and the role may be unable to publish a paused one again.
    Kept(Operations, Arc<Table>),
    /// It retains WAL and cannot be replicated at present. It stays published if that harms nobody.
    KeptIfSafe(Operations, Oid),
}

impl Publishing {
    pub(crate) fn of(table: &TargetTable) -> Self {
        let (life, operations) = (table.life(), table.operations());
        match (table.described.clone(), life.retained_wal()) {
            (Some(described), None)
                if operations == Operations::Inserts
                    && life.state().copy_reason().is_some()
                    && described.definition.key != RowKey::WholeRow
                    && table.source.pages >= LEAST_WATCHED_PAGES =>
            {
                Self::Watched(described)
            }
            (Some(described), _) if life.state().is_active() => Self::Wanted(operations, described),
            (Some(described), hold) if hold.is_some() || table.source.options.paused => {
                Self::Kept(operations, described)
            }
            (None, Some(hold)) if !life.has_ended() => {
                Self::KeptIfSafe(operations, hold.covered.definition.oid)
            }
            _ => Self::Nothing,
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Nothing, Self::Nothing) => true,
            (Self::Wanted(a, old), Self::Wanted(b, new))
            | (Self::Kept(a, old), Self::Kept(b, new)) => {
                a == b && (Arc::ptr_eq(old, new) || old.to_publish == new.to_publish)
            }
            (Self::Watched(old), Self::Watched(new)) => old.to_publish == new.to_publish,
            (Self::KeptIfSafe(a, old), Self::KeptIfSafe(b, new)) => (a, old) == (b, new),
            _ => false,
        }
    }
}

/// How one target is filed.
#[derive(Default)]
struct Filed {
    groups: [bool; GROUPS],
    relations: BTreeSet<Oid>,
    debt: Option<BatchNumber>,
    publishing: Publishing,
}

#[derive(Default)]
pub(super) struct Index {
    filed: Vec<Filed>,
    groups: [BTreeSet<TableId>; GROUPS],
    /// The targets that each relation feeds, in order.
    routes: HashMap<Oid, Vec<TableId>>,
    debts: BTreeSet<(BatchNumber, TableId)>,
    /// The furthest that any target has been ahead of the stream.
    pub(super) furthest: Lsn,
    pub(super) has_publishing_changed: bool,
}

impl Index {
    pub(super) fn group(&self, group: Group) -> &BTreeSet<TableId> {
        &self.groups[group as usize]
    }

    pub(super) fn fed_by(&self, relation: Oid) -> &[TableId] {
        self.routes.get(&relation).map_or(&[], Vec::as_slice)
    }

    pub(super) fn oldest_debt(&self) -> Option<BatchNumber> {
        self.debts.first().map(|&(batch, _)| batch)
    }

    pub(super) fn update(&mut self, id: TableId, table: &TargetTable) {
        if self.filed.len() <= id.0 {
            self.filed.resize_with(id.0 + 1, Filed::default);
        }
        let new = Filed {
            groups: groups_of(table),
            relations: table.relations(),
            debt: table.feed.as_ref().and_then(|feed| feed.progress.oldest_debt()),
            publishing: Publishing::of(table),
        };
        let old = std::mem::replace(&mut self.filed[id.0], new);
        let new = &self.filed[id.0];
        for ((group, was), is) in self.groups.iter_mut().zip(old.groups).zip(new.groups) {
            match (was, is) {
                (false, true) => group.insert(id),
                (true, false) => group.remove(&id),
                _ => continue,
            };
        }
        for oid in old.relations.difference(&new.relations) {
            let route = self.routes.entry(*oid).or_default();
            route.retain(|&other| other != id);
            if route.is_empty() {
                self.routes.remove(oid);
            }
        }
        for oid in new.relations.difference(&old.relations) {
            let route = self.routes.entry(*oid).or_default();
            route.insert(route.partition_point(|&other| other < id), id);
        }
        if let Some(batch) = old.debt {
            self.debts.remove(&(batch, id));
        }
        self.debts.extend(new.debt.map(|batch| (batch, id)));
        self.has_publishing_changed |= !old.publishing.is_like(&new.publishing);
        if let Some(feed) = &table.feed {
            self.furthest = self.furthest.max(feed.table.position());
        }
    }
}
