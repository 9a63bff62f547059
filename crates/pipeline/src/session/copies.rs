//! Starts copies, and lands them.
//!
//! The order is: publish, uncover in the checkpoint, start spooling, take the snapshot. So each
//! transaction is either in the snapshot or in the spool. The copy and the spooled transactions that
//! end after the snapshot are staged together, and land with the next batch in one commit.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waldelta_model::{Oid, Severity};
use waldelta_state::{Retained, Retry};
use waldelta_wal_reader::SourceError;
use waldelta_wal_reader::pgoutput::{self, Message};
use waldelta_writer::WriterError;

use super::apply::{Tuples, spool_of, try_apply};
use super::{MARKER_PREFIX, Session};
use crate::Error;
use crate::backlog::Backlog;
use crate::copy::{Copied, CopyJob, Outcome, Staged};
use crate::entry::{Copying, Entry, State};
use crate::mirror::{AfterBacklog, Mirror, SharedWriter};
use crate::spool::{Spool, SpoolReader};

/// Small tables share a snapshot. An old snapshot holds back vacuum, so a group stays small.
const GROUP_PAGES: u64 = 1 << 17;
const GROUP_TABLES: usize = 100;
const MOST_GIVING_WAY: u32 = 5;

/// None when the job has ended. Pending for ever if there is no job.
pub(super) async fn next_outcome(job: &mut Option<CopyJob>) -> Option<Outcome> {
    match job {
        Some(job) => job.outcomes.recv().await,
        None => std::future::pending().await,
    }
}

fn ready_at(entry: &Entry) -> Option<Instant> {
    match entry.state {
        State::Waiting { not_before, .. } if entry.live.as_ref()?.is_published => Some(not_before),
        _ => None,
    }
}

impl Session<'_> {
    pub(super) fn next_copy(&self) -> Option<Instant> {
        self.entries.iter().filter_map(ready_at).min()
    }

    pub(super) fn measure_spools(&mut self) {
        let bytes = |index| {
            spool_of(&mut self.entries, &mut self.slices, index).map_or(0, |spool| spool.bytes())
        };
        self.spooled = self.by_target.values().copied().map(bytes).sum();
        self.pipeline.monitor.seen().spool_bytes = self.spooled;
    }

    pub(super) fn spool_is_full(&mut self) -> bool {
        if self.spooled <= self.pipeline.settings.max_spool {
            return false;
        }
        self.measure_spools();
        // A range that has been copied needs the stream to go on before it can land.
        let is_full =
            self.spooled > self.pipeline.settings.max_spool && self.carried.copy.is_some();
        if is_full {
            self.warn_once(
                "the spool is full: reading pauses until the copy is done. See copy.max_spool"
                    .into(),
            );
        }
        is_full
    }

    /// One group at a time, smallest tables first.
    pub(super) fn start_copies(&mut self) {
        if self.carried.copy.is_some() || self.unsaved || self.audit.is_some() {
            return;
        }
        let is_ready = |&index: &usize| {
            ready_at(&self.entries[index]).is_some_and(|at| at <= Instant::now())
                && self.needs_new_stream(&self.entries[index]).is_none()
                && !self.entries[index].lacks_backlog()
                && !self.upkeep.cancel(index)
        };
        let mut ready: Vec<usize> = (0..self.entries.len()).filter(is_ready).collect();
        ready.sort_by_key(|&index| self.entries[index].pages);
        let (mut orders, mut pages) = (Vec::new(), 0);
        for index in ready.into_iter().take(GROUP_TABLES) {
            let entry = &mut self.entries[index];
            pages += entry.pages;
            let (Some(table), State::Waiting { reason, .. }) = (entry.live.clone(), &entry.state)
            else {
                continue;
            };
            if pages > GROUP_PAGES && !orders.is_empty() {
                break;
            }
            let (id, cancelled) = (Uuid::new_v4(), CancellationToken::new());
            orders.push(entry.order(id, table.definition.oid, None, cancelled.clone()));
            // What was dropped of its partitions so far will be in the snapshot.
            for oid in table.definition.relations() {
                self.unrouted.remove(&oid);
            }
            entry.state = State::Copying(Copying {
                reason: reason.clone(),
                id,
                table,
                spool: Spool::default(),
                copied: None,
                _cancel: cancelled.drop_guard(),
            });
        }
        if !orders.is_empty() {
            self.reroute();
            self.carried.copy = Some(CopyJob::start(self.pipeline, self.server.clone(), orders));
        }
    }

    pub(super) async fn on_copy(&mut self, outcome: Option<Outcome>) -> Result<(), Error> {
        let Some((id, result)) = outcome else {
            self.carried.copy = None;
            for index in 0..self.entries.len() {
                if matches!(self.entries[index].state, State::Copying(Copying { copied: None, .. }))
                {
                    self.copy_again(index, "its copy ended without a result".into());
                }
            }
            if self
                .slices
                .front()
                .and_then(|task| task.attempt.as_ref())
                .is_some_and(|attempt| attempt.copied.is_none())
            {
                self.slice_failed("its copy ended without a result".into());
            }
            return Ok(());
        };
        if let Ok(copied) = &result {
            self.checkpoint.copied_at = self.checkpoint.copied_at.max(copied.snapshot.time);
        }
        if self
            .slices
            .front()
            .and_then(|task| task.attempt.as_ref())
            .is_some_and(|attempt| attempt.id == id)
        {
            return self.on_slice_copied(result.map_err(|error| error.to_string())).await;
        }
        let is_waiting =
            |entry: &Entry| matches!(&entry.state, State::Copying(copying) if copying.id == id);
        match (self.entries.iter().position(is_waiting), result) {
            (Some(index), Ok(copied)) if self.entries[index].retained.hold.is_some() => {
                if let State::Copying(copying) = &mut self.entries[index].state {
                    copying.copied = Some(copied);
                }
                // So that the stream passes the snapshot even if the source is idle.
                self.sql.emit_message(MARKER_PREFIX, "").await?;
            }
            (Some(index), Ok(copied)) => self.land(index, *copied).await?,
            (Some(index), Err(error)) => self.copy_failed(index, &error),
            (None, _) => {}
        }
        Ok(())
    }

    pub(super) fn copy_failed(&mut self, index: usize, error: &Error) {
        let entry = &mut self.entries[index];
        match error {
            Error::Writer(error @ WriterError::Damaged { .. })
                if entry.options.shaping.mode.retains() && entry.version.is_some() =>
            {
                let reason = format!(
                    "{error}. Restore it, or give up what only the lake holds with `waldelta resync --discard-history`"
                );
                self.fail(index, reason, Retry::OnRestart);
            }
            Error::AppendWithoutKey => self.fail(index, error.to_string(), Retry::WithMissingRows),
            Error::Writer(error) => self.table_fault(index, error),
            Error::Source(SourceError::GaveWay { .. }) => {
                tracing::warn!(table = entry.name.to_string(), reason = %error, "giving way");
                entry.attempts.gave_way += 1;
                entry.attempts.all += 1;
                if entry.attempts.gave_way < MOST_GIVING_WAY {
                    entry.rebuild(error.to_string());
                    return self.entries_changed();
                }
                let reason = format!(
                    "its copy gave way to a lock {MOST_GIVING_WAY} times in a row. Run `waldelta resync` when no DDL \
                     runs on it, or copy from a standby with source.copy_url"
                );
                self.fail(index, reason, Retry::OnRestart);
            }
            Error::Source(cause) if cause.is_bad_encoding() => {
                let reason = format!(
                    "it holds text that cannot be converted to UTF-8. Mend that, and run `waldelta resync`. {error}"
                );
                self.fail(index, reason, Retry::OnRestart);
            }
            Error::Source(cause)
                if matches!(cause, SourceError::TableChanged) || cause.code() == Some("42703") =>
            {
                self.refresh_due = Instant::now();
                self.rebuild(index, error.to_string());
            }
            _ if error.severity() == Severity::Transient || error.may_pass() => {
                self.copy_again(index, error.to_string())
            }
            _ => self.fail(index, error.to_string(), Retry::OnRestart),
        }
    }

    pub(super) async fn land(
        &mut self,
        index: usize,
        Copied { snapshot, table, shape, staged, .. }: Copied,
    ) -> Result<(), Error> {
        if let State::Copying(copying) = &self.entries[index].state
            && self.doubtful_partitions(&copying.table) != self.doubtful_partitions(&table)
        {
            self.rebuild(index, "a partition was attached".into());
            return Ok(());
        }
        let (entry, Staged::Table { writer, copy, retains, lapse }) =
            (&mut self.entries[index], staged)
        else {
            return Ok(());
        };
        let departed = entry.unseen_departures(&table.definition);
        if !departed.is_empty() && !entry.options.shaping.mode.retains() {
            entry.kept_partitions.extend(departed.into_iter().map(|oid| (oid, snapshot.lsn)));
            self.rebuild(index, "a partition left while it was not streaming".into());
            return Ok(());
        }
        let mut mirror = Mirror::new(Arc::new(table.definition), shape, snapshot.lsn);
        if let Some((copy, hold)) = copy.zip(entry.retained.hold.as_ref()) {
            let backlog = Backlog::new(
                &hold.covered,
                mirror.definition.clone(),
                &entry.options.shaping,
                &mirror.shape,
                writer.schema(),
            );
            mirror.position = writer.head().map_or(hold.lsn, |head| head.position.max(hold.lsn));
            mirror.backlog = Some((backlog, AfterBacklog::Copy(copy)));
        }
        if !retains {
            entry.retained = Retained {
                hold: entry.retained.hold.take(),
                consent: entry.retained.consent,
                keep_ms: entry.options.keep_ms,
                ..Default::default()
            };
        }
        lapse.into_iter().for_each(|lapse| entry.note_lapse(lapse));
        let held = entry.retained.hold.iter().flat_map(|hold| hold.covered.definition.relations());
        let gone =
            Vec::from_iter(held.filter(|oid| mirror.definition.relations().all(|own| own != *oid)));
        (mirror.writer, mirror.dirty) = (Some(SharedWriter::new(*writer)), true);
        let State::Copying(Copying { spool, .. }) =
            std::mem::replace(&mut entry.state, State::Streaming(mirror))
        else {
            return Ok(());
        };
        let spool = entry.backlog.take().unwrap_or(spool);
        let complete_to = spool.complete_to;
        // To the checkpoint it is still being copied, so there is nothing to save.
        self.reroute();
        self.batch.add(0);
        // The spool may have columns that were added after the snapshot.
        self.refresh(&[index]).await?;

        self.replay_spool(index, spool, &gone).await?;
        if let Some(mirror) = self.entries[index].mirror_mut() {
            mirror.take_copy();
            mirror.position = mirror.position.max(complete_to);
        }
        // The routes may have had tables and partitions for the backlog alone.
        self.reroute();
        (self.batch.is_urgent, self.wants_cut) = (true, true);
        // What the backlog could not record must be known before the commit that has it.
        if self.unsaved && self.entries[index].retained.hold.is_some() {
            self.await_flush().await?;
            self.save().await?;
        }
        Ok(())
    }

    /// Applies the spooled transactions that the entry wants. The relations in `gone` count only in its backlog.
    pub(super) async fn replay_spool(
        &mut self,
        index: usize,
        spool: Spool,
        gone: &[Oid],
    ) -> Result<(), Error> {
        let replayed = match spool.into_reader() {
            Ok(spool) => self.apply_spool(index, spool, gone).await?,
            Err(error) => Err(error),
        };
        if let Err(error) = replayed {
            self.copy_again(index, self.pipeline.settings.spool_error(error).to_string());
        }
        self.entries[index].mirror_mut().into_iter().for_each(|mirror| mirror.layouts.clear());
        Ok(())
    }

    /// The spool may end in the part of a transaction that is still arriving.
    async fn apply_spool(
        &mut self,
        index: usize,
        mut spool: SpoolReader,
        gone: &[Oid],
    ) -> Result<std::io::Result<()>, Error> {
        let (mut relations, mut message) = (HashMap::default(), Vec::new());
        while let Some(mirror) = self.entries[index].mirror_mut() {
            let commit = match spool.next(&mut message) {
                Ok(Some(commit)) => commit,
                ended => return Ok(ended.map(drop)),
            };
            if matches!(&mirror.backlog, Some((_, AfterBacklog::Copy(copy))) if !copy.snapshot.lsn.includes_commit_at(commit.start))
            {
                mirror.take_copy();
            }
            match pgoutput::decode(&message)? {
                Message::Relation(relation) => {
                    mirror.describe(&relation);
                    relations.insert(relation.oid, relation);
                }
                Message::Change(change)
                    if mirror.backlog.is_none() && gone.contains(&change.relation) => {}
                Message::Truncate(oids) => self.truncate(index, commit, &oids).await,
                Message::Change(change)
                    if mirror.wants(commit.start) && !mirror.ignores(change.kind) =>
                {
                    match try_apply(mirror, &change, commit.stamp, &mut Tuples::default())? {
                        Some(bytes) => self.batch.add(bytes),
                        None => {
                            let relation = relations
                                .get(&change.relation)
                                .ok_or(SourceError::Malformed("a change has no relation"))?;
                            self.apply_slowly(index, commit, relation, &change).await?;
                        }
                    }
                }
                _ => {}
            }
            if self.batch.bytes >= self.pipeline.settings.batch_bytes() {
                self.spill().await?;
            }
        }
        Ok(Ok(()))
    }
}
