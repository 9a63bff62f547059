//! Targets that hold the slot, because they retain rows and are not covered.
//!
//! The slot stays at or before each hold, so every new connection replays a held target's changes.
//! A target that waits for a copy spools them. When the copy is done and the stream has passed its
//! snapshot, the transactions before the snapshot are recorded as a backlog, then the copy is
//! reconciled, and then the later ones are applied. All that is one commit, which ends the hold.
//! The spool is only a cache: the alternative, a spool in the lake, would store masked text there.

use tokio::time::Instant;
use waldelta_model::{Oid, Storage, TableDef};
use waldelta_state::{Lapse, Retry};
use waldelta_wal_reader::Operations;
use waldelta_wal_reader::pgoutput::Relation;

use super::restore::resume;
use super::{MARKER_PREFIX, Session};
use crate::Error;
use crate::backlog::Backlog;
use crate::entry::{Copying, Entry, State};
use crate::mirror::AfterBacklog;
use crate::spool::Spool;

impl Entry {
    fn awaits_copy_under_hold(&self) -> bool {
        self.retained.hold.is_some()
            && matches!(self.state, State::Waiting { .. } | State::Copying(_))
    }

    /// Whether only its backlog keeps it from being set aside for good.
    pub(crate) fn can_drain(&self) -> bool {
        let is_writable = match &self.state {
            State::Skipped { .. }
            | State::Failed { retry: Retry::WhenMended | Retry::WhenRebuildsAreAllowed, .. } => {
                true
            }
            _ => self.lacks_a_key(),
        };
        self.has_ended && self.retained.hold.is_some() && is_writable
    }

    pub(super) fn lacks_a_key(&self) -> bool {
        matches!(&self.state, State::Failed { retry: Retry::WithMissingRows, .. })
    }

    pub(super) fn lacks_backlog(&self) -> bool {
        self.awaits_copy_under_hold() && self.backlog.is_none()
    }
}

impl Session<'_> {
    /// Whether a held target needs a new connection.
    pub(super) fn needs_backlog(&self) -> bool {
        let must_wait = |entry: &Entry| matches!(entry.state, State::Waiting { not_before, .. } if not_before > Instant::now());
        self.entries
            .iter()
            .any(|entry| entry.lacks_backlog() && !must_wait(entry) || entry.can_drain())
    }

    /// Call after giving a backlog a message.
    pub(super) fn note_doubts(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        let Some((backlog, after)) = entry.mirror_mut().and_then(|mirror| mirror.backlog.as_mut())
        else {
            return;
        };
        let (until, time) = match after {
            AfterBacklog::Copy(copy) => (copy.snapshot.lsn, copy.snapshot.time),
            AfterBacklog::Leave(until, _) => (*until, self.commit.stamp.time),
        };
        for reason in std::mem::take(&mut backlog.doubts) {
            entry.note_lapse(Lapse { until, time, reason: reason.into() });
            self.unsaved = true;
        }
    }

    /// A partition that has left a held table may be published as a table of its own from now on.
    pub(super) async fn note_departures(&mut self, index: usize) -> Result<(), Error> {
        let entry = &mut self.entries[index];
        let Some((hold, table)) = entry.retained.hold.as_ref().zip(entry.live.as_ref()) else {
            return Ok(());
        };
        let is_there = |oid: Oid| table.definition.relations().any(|own| own == oid);
        let is_new = |oid: &Oid| !is_there(*oid) && !entry.kept_partitions.contains_key(oid);
        let gone = Vec::from_iter(
            hold.covered
                .definition
                .partitions()
                .iter()
                .map(|partition| partition.oid)
                .filter(is_new),
        );
        entry.kept_partitions.retain(|oid, _| !is_there(*oid));
        if !gone.is_empty() {
            let now = self.sql.inserted_lsn().await?;
            entry.kept_partitions.extend(gone.into_iter().map(|oid| (oid, now)));
            // Before it is published.
            self.save().await?;
        }
        Ok(())
    }

    /// Call before anything is read from the stream.
    pub(super) async fn start_backlogs(&mut self) -> Result<(), Error> {
        for index in 0..self.entries.len() {
            let entry = &mut self.entries[index];
            let Some(hold) = entry.retained.hold.clone() else { continue };
            if entry.awaits_copy_under_hold() {
                entry.backlog = Some(Spool::after(hold.lsn));
            } else if entry.can_drain() {
                let after = std::mem::replace(&mut entry.state, State::Ignored);
                if !resume(&self.pipeline.settings, entry, hold.covered.clone()) {
                    let reason = "the table went while its options were being changed".into();
                    entry.note_lapse(Lapse {
                        until: self.position,
                        time: crate::now_millis() as i64 * 1000,
                        reason,
                    });
                    entry.state = after;
                    entry.let_go();
                    continue;
                }
                let until = self.sql.emit_message(MARKER_PREFIX, "").await?;
                if let Some(mirror) = entry.mirror_mut() {
                    let backlog = Backlog::of_leaving(&hold.covered, &mirror.shape);
                    mirror.backlog = Some((backlog, AfterBacklog::Leave(until, after)));
                }
            }
        }
        self.entries_changed();
        Ok(())
    }

    /// Lands the copies, and sets aside the tables, whose backlogs are complete. Call between transactions.
    pub(super) async fn end_backlogs(&mut self) -> Result<(), Error> {
        for index in 0..self.entries.len() {
            let entry = &mut self.entries[index];
            match &mut entry.state {
                State::Copying(Copying { copied, .. }) if entry.backlog.is_some() => {
                    if let Some(copied) =
                        copied.take_if(|copied| copied.snapshot.lsn <= self.position)
                    {
                        self.land(index, *copied).await?;
                    }
                }
                State::Streaming(mirror) if mirror.stalled().is_none() => {
                    if matches!(mirror.backlog, Some((_, AfterBacklog::Leave(until, _))) if until <= self.position)
                    {
                        self.leave(index).await?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn leave(&mut self, index: usize) -> Result<(), Error> {
        self.close_batch().await?;
        self.await_flush().await?;
        let entry = &mut self.entries[index];
        let is_done = entry.mirror_mut().filter(|mirror| mirror.stalled().is_none());
        if let Some((_, AfterBacklog::Leave(_, state))) =
            is_done.and_then(|mirror| mirror.backlog.take())
        {
            entry.state = state;
            entry.let_go();
            self.wants_cut = true;
            self.entries_changed();
        }
        Ok(())
    }

    /// Past `max_retained_wal`, a target that is paused, has failed or keeps failing stops holding the slot.
    pub(super) async fn let_go_of_held(&mut self) -> Result<(), Error> {
        let is_stuck = |entry: &Entry| match entry.state {
            State::Waiting { .. } => entry.attempts.all >= 2,
            _ => !entry.is_active(),
        };
        let held =
            |entry: &Entry| Some(entry.retained.hold.as_ref().filter(|_| is_stuck(entry))?.lsn);
        if self.entries.iter().all(|entry| held(entry).is_none()) {
            return Ok(());
        }
        let now = self.sql.flushed_lsn().await?;
        for index in 0..self.entries.len() {
            let Some(lsn) = held(&self.entries[index]) else { continue };
            let table = self.entries[index].name.to_string();
            if self
                .pipeline
                .settings
                .max_retained_wal
                .is_some_and(|most| now.bytes_since(lsn) > most)
            {
                tracing::warn!(
                    table,
                    "letting go of the slot past max_retained_wal: changes will go unrecorded"
                );
                let reason = "it let go of the slot past max_retained_wal, and records nothing until it is rebuilt".into();
                self.entries[index].note_lapse(Lapse {
                    until: now,
                    time: crate::now_millis() as i64 * 1000,
                    reason,
                });
                self.entries[index].let_go();
                self.entries_changed();
            } else {
                self.warn_once(format!("{table} holds the slot, so the source keeps all WAL from {lsn} on. See source.max_retained_wal"));
            }
        }
        Ok(())
    }

    /// A relation that arrives though nobody knew it to be published, and has the columns of a
    /// partitioned table, may have been a partition that came and went between two looks.
    pub(super) async fn look_for_lost_partition(
        &mut self,
        relation: &Relation,
    ) -> Result<(), Error> {
        let is_known = |entry: &Entry| {
            entry.name == relation.name
                || entry
                    .live
                    .iter()
                    .any(|table| table.definition.relations().any(|oid| oid == relation.oid))
        };
        let may_be_root = |&index: &usize| {
            let entry = &self.entries[index];
            let hold = entry.retained.hold.as_ref();
            let table = entry
                .live
                .as_ref()
                .map(|table| &table.definition)
                .or(hold.map(|hold| &*hold.covered.definition));
            let is_like = |table: &TableDef| {
                matches!(table.storage, Storage::Partitioned(_))
                    && relation
                        .columns
                        .iter()
                        .all(|sent| table.columns.iter().any(|column| column.name == sent.name))
            };
            entry.options.shaping.mode.retains()
                && entry.version.is_some()
                && table.is_some_and(is_like)
                && !hold
                    .map_or(entry.checkpointed, |hold| hold.lsn)
                    .includes_commit_at(self.commit.start)
                && !entry.relations().contains(&relation.oid)
                && hold.is_none_or(|hold| {
                    hold.covered.definition.relations().all(|oid| oid != relation.oid)
                })
                && !is_known(entry)
        };
        let roots = Vec::from_iter((0..self.entries.len()).filter(may_be_root));
        let is_lost = match self.published_at.get(&relation.oid) {
            _ if roots.is_empty() => false,
            Some(since) => since.includes_commit_at(self.commit.start),
            None if self.entries.iter().any(is_known)
                || self.routes.contains_key(&relation.oid) =>
            {
                false
            }
            // A DBA's publication may have tables that we know nothing of.
            None => {
                self.publications.is_own
                    || self
                        .catalog()
                        .describe(&[relation.oid], Operations::Inserts)
                        .await?
                        .is_empty()
            }
        };
        for index in roots.into_iter().filter(|_| is_lost) {
            let reason =
                format!("{} may have been a partition, and left before it was seen", relation.name);
            self.entries[index].note_lapse(Lapse {
                until: self.commit.start,
                time: self.commit.stamp.time,
                reason,
            });
            self.unsaved = true;
        }
        Ok(())
    }
}
