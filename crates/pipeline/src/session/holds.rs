//! Targets that hold the slot, because they retain rows and are not covered.
//!
//! The slot stays at or before each hold, so every new connection replays a held target's changes.
//! A target that waits for a copy spools them. When the copy is done and the stream has passed its
//! snapshot, the transactions before the snapshot are recorded as a backlog, then the copy is
//! reconciled, and then the later ones are applied. All that is one commit, which ends the hold.
//! The spool is only a cache: the alternative, a spool in the lake, would store masked text there.

use std::collections::BTreeSet;

use waldelta_model::{Mode, Storage};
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
    fn can_drain(&self) -> bool {
        self.has_ended
            && self.retained.hold.is_some()
            && matches!(
                self.state,
                State::Skipped { .. } | State::Failed { retry: Retry::WhenMended, .. }
            )
    }

    pub(super) fn lacks_backlog(&self) -> bool {
        self.awaits_copy_under_hold() && self.backlog.is_none()
    }
}

impl Session<'_> {
    /// Whether a held target needs a new connection.
    pub(super) fn needs_backlog(&self) -> bool {
        self.entries.iter().any(|entry| entry.lacks_backlog() || entry.can_drain())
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
                    let (covered, shape) = (&hold.covered, &mirror.shape);
                    let backlog = Backlog::new(
                        covered,
                        &covered.definition,
                        &covered.shaping,
                        shape,
                        shape.schema.clone(),
                    );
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
                self.entries[index].let_go();
                self.entries_changed();
            } else {
                self.warn_once(format!("{table} holds the slot, so the source keeps all WAL from {lsn} on. See source.max_retained_wal"));
            }
        }
        Ok(())
    }

    /// For a relation that no target has. If it is gone, and had the columns of a partitioned table,
    /// it may have been a partition that came and went between two looks. Nothing can prove that.
    pub(super) async fn look_for_lost_partition(
        &mut self,
        relation: &Relation,
    ) -> Result<(), Error> {
        let names = BTreeSet::from_iter(relation.columns.iter().map(|column| &column.name));
        let may_be_root = |&index: &usize| {
            let entry = &self.entries[index];
            let is_like = entry.live.as_ref().map(|table| &table.definition).is_some_and(|table| {
                matches!(table.storage, Storage::Partitioned(_))
                    && table.columns.iter().filter(|c| names.contains(&c.name)).count()
                        == names.len()
            });
            let has_it = entry
                .retained
                .hold
                .as_ref()
                .map_or(entry.checkpointed, |hold| hold.lsn)
                .includes_commit_at(self.commit.start);
            is_like
                && !has_it
                && entry.version.is_some()
                && entry.options.shaping.mode != Mode::Mirror
        };
        let roots = Vec::from_iter((0..self.entries.len()).filter(may_be_root));
        if roots.is_empty()
            || !self.catalog().describe(&[relation.oid], Operations::Inserts).await?.is_empty()
        {
            return Ok(());
        }
        for index in roots {
            let reason = format!(
                "{} may have been a partition, and was dropped before it was seen",
                relation.name
            );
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
