//! Keeps the checkpoint in step with the targets, and says when it must be saved.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Checkpoint, Revision, Status, TargetRecord};

use super::batcher::ClosedBatch;
use crate::context::Context;
use crate::error::Error;
use crate::runtime::now_millis;
use crate::tables::{Group, Tables};

/// More than the WAL that saving a small checkpoint in Postgres can cause, page images included.
const OWN_WAL_BYTES: u64 = 256 << 10;
/// How long what some tables have committed may stay unsaved, while a slow one keeps the batch from ending.
const SHORTEST_SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// How soon a change must be saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    /// With the end of the batch. A crash before that loses nothing, since each table knows its position.
    WithBatch,
    /// Before any other commit, since a restart finds the commit of a copy only if that is the newest.
    BeforeNextCommit,
    /// The slot is waiting to follow it.
    Soon,
    /// Before anything is done that relies on it, such as a copy or a change to the publication.
    Now,
}

fn urgency(old: Option<&TargetRecord>, new: Option<&TargetRecord>) -> Urgency {
    let Some((old, new)) = old.zip(new) else { return Urgency::Now };
    match (&old.status, &new.status) {
        _ if (&old.kept_partitions, &old.hidden, &old.retained.lapses)
            != (&new.kept_partitions, &new.hidden, &new.retained.lapses) =>
        {
            Urgency::Now
        }
        _ if (&old.semantics, &old.parts.left_out) != (&new.semantics, &new.parts.left_out) => {
            Urgency::Now
        }
        _ if new.parts.has_work() && old.parts != new.parts => Urgency::Now,
        (Status::Streaming(old), Status::Streaming(new)) if old.stalled == new.stalled => {
            Urgency::WithBatch
        }
        (Status::Copying { .. }, Status::Streaming(_)) => Urgency::BeforeNextCommit,
        _ => Urgency::Now,
    }
}

pub(super) struct Checkpointer {
    /// As it will next be saved.
    checkpoint: Checkpoint,
    revision: Revision,
    /// The targets whose records are other than in that revision.
    changed: BTreeSet<Target>,
    /// None if it is saved. Else also since when it has not been.
    unsaved: Option<(Urgency, Instant)>,
    /// The newest batch that every table has committed, while a stalled one keeps the checkpoint from it.
    withheld: Option<ClosedBatch>,
    saved_lsn: Lsn,
    saved_bytes: usize,
}

impl Checkpointer {
    /// Takes over a stored checkpoint, which must be saved once more to fence its last writer. Records
    /// that no target continues are dropped.
    pub(super) fn new(revision: Revision, mut checkpoint: Checkpoint, tables: &Tables) -> Self {
        let dropped = checkpoint.targets.extract_if(.., |target, _| tables.find(target).is_none());
        let changed = dropped.map(|(target, _)| target).collect();
        let (saved_lsn, unsaved) = (tables.checkpoint(), Some((Urgency::Now, Instant::now())));
        Self { checkpoint, revision, changed, unsaved, withheld: None, saved_lsn, saved_bytes: 0 }
    }

    pub(super) fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    pub(super) fn saved_lsn(&self) -> Lsn {
        self.saved_lsn
    }

    /// How much WAL a save may cause. State in the source's own cluster must not call for yet another save.
    pub(super) fn own_wal(&self, context: &Context) -> u64 {
        if context.settings.state.is_some() {
            OWN_WAL_BYTES + 4 * self.saved_bytes as u64
        } else {
            0
        }
    }

    fn note(&mut self, urgency: Urgency) {
        let (known, _) = self.unsaved.get_or_insert((urgency, Instant::now()));
        *known = urgency.max(*known);
    }

    pub(super) fn note_cut(&mut self, lsn: Lsn) {
        self.checkpoint.cut = Some(lsn);
        self.note(Urgency::Now);
    }

    /// A copy brings changes that the stream never had, so no later cut may be dated before it.
    pub(super) fn note_copy(&mut self, time: i64) {
        self.checkpoint.copied_at = self.checkpoint.copied_at.max(time);
    }

    pub(super) fn forget_unwritten(&mut self, target: &Target) {
        self.checkpoint.unwritten.remove(target);
        self.note(Urgency::Now);
    }

    pub(super) fn note_undecodable(&mut self, reason: String) {
        self.checkpoint.undecodable = Some(reason);
        self.note(Urgency::Now);
    }

    /// Moves the checkpoint to the newest batch that no table owes, unless one is stalled and has missed
    /// it. Returns whether it has moved forward.
    pub(super) fn advance(&mut self, committed: Option<ClosedBatch>, tables: &mut Tables) -> bool {
        self.withheld = committed.or(self.withheld);
        let Some(batch) = self.withheld.take_if(|_| !tables.has_any(Group::Stalled)) else {
            return false;
        };
        let has_moved = self.checkpoint.lsn < Some(batch.to);
        (self.checkpoint.lsn, self.checkpoint.last_transaction) =
            (Some(batch.to), batch.last_transaction);
        tables.note_checkpoint(batch.to);
        self.note(Urgency::Soon);
        has_moved
    }

    /// Takes in the targets' changes. Returns how soon it must be saved, if at all.
    pub(super) fn collect(&mut self, tables: &mut Tables) -> Option<Urgency> {
        for id in tables.take_touched() {
            let (target, mut new) = (&tables[id].target, tables[id].record());
            let old = self.checkpoint.targets.get(target);
            if let Some(new) = &mut new {
                new.written_at = match old.filter(|old| old.version == new.version) {
                    Some(old) => old.written_at,
                    None => new.version.map(|_| now_millis()),
                };
            }
            if old != new.as_ref() {
                self.note(urgency(old, new.as_ref()));
                self.changed.insert(target.clone());
                match new {
                    Some(new) => self.checkpoint.targets.insert(target.clone(), new),
                    None => self.checkpoint.targets.remove(target),
                };
            }
        }
        self.unsaved.map(|(urgency, _)| urgency)
    }

    /// When it is to be saved. A cut that is expected by `cut_by` saves a write if it comes first.
    pub(super) fn deadline(
        &self,
        tables: &Tables,
        interval: Duration,
        cut_by: Option<Instant>,
    ) -> Option<Instant> {
        let (urgency, since) = self.unsaved?;
        let is_batch_under_way = tables.oldest_debt().is_some();
        let due = match urgency {
            Urgency::Now => return Some(since),
            Urgency::WithBatch if is_batch_under_way => {
                since + interval.max(SHORTEST_SAVE_INTERVAL)
            }
            Urgency::BeforeNextCommit if is_batch_under_way => since + SHORTEST_SAVE_INTERVAL,
            _ => since,
        };
        Some(due.max(cut_by.unwrap_or(due)))
    }

    /// Saves it with each target's present state. Returns how far the slot may now go.
    pub(super) async fn save(
        &mut self,
        context: &Context,
        tables: &mut Tables,
    ) -> Result<Lsn, Error> {
        self.collect(tables);
        let (changed, is_first) = (std::mem::take(&mut self.changed), self.saved_bytes == 0);
        (self.revision, self.saved_bytes) =
            context.state.save_changes(self.revision, &self.checkpoint, &changed).await?;
        context.monitor.note_saved(
            &self.checkpoint,
            Some(&changed).filter(|_| !is_first),
            self.saved_bytes,
        );
        (self.unsaved, self.saved_lsn) = (None, tables.checkpoint());
        context.state_changed.send_replace(());
        let retained =
            tables.each_in(Group::RetainsWal).filter_map(|(_, table)| table.life().retained_wal());
        Ok(retained.map(|hold| hold.lsn).fold(self.saved_lsn, Lsn::min))
    }
}
