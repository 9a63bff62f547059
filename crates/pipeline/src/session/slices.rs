//! `resync --range`: copies one range of a table afresh while the table streams on.
//!
//! The table's changes are applied as ever, and spooled as well. Once the copy is done and the stream
//! has passed its snapshot, the copy takes the place of the range, and the spooled transactions after
//! the snapshot are applied once more, by key. All that lands in one commit. Until then the table is
//! covered as it was, so a crash costs only the slice, whose request is still filed.

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;
use waldelta_state::ColumnRange;
use waldelta_writer::Changes;

use super::{MARKER_PREFIX, Session};
use crate::Error;
use crate::copy::{Copied, CopyJob, Staged};
use crate::error::backoff;
use crate::schema_change::{Verdict, compare};
use crate::service::COMMAND_ATTEMPTS;
use crate::spool::Spool;

pub(super) struct SliceTask {
    pub(super) request: Uuid,
    pub(super) index: usize,
    range: ColumnRange,
    failures: u32,
    not_before: Instant,
    pub(super) attempt: Option<SliceAttempt>,
}

pub(super) struct SliceAttempt {
    pub(super) id: Uuid,
    pub(super) spool: Spool,
    pub(super) copied: Option<Box<Copied>>,
    _cancel: DropGuard,
}

impl SliceTask {
    pub(super) fn new(request: Uuid, index: usize, range: ColumnRange) -> Self {
        Self { request, index, range, failures: 0, not_before: Instant::now(), attempt: None }
    }
}

impl Session<'_> {
    /// Takes the oldest slice one step further. Call between transactions.
    pub(super) async fn advance_slice(&mut self) -> Result<(), Error> {
        let Some(task) = self.slices.front_mut() else { return Ok(()) };
        let entry = &self.entries[task.index];
        let Some(mirror) = entry.mirror().filter(|_| entry.is_covered()) else {
            // A rebuild will copy the range too. It must be on record before the request goes.
            self.entries[task.index].doubt();
            self.save().await?;
            return self.finish_slice().await;
        };
        match &mut task.attempt {
            _ if mirror.stalled().is_some() => {}
            None if self.carried.copy.is_none() && task.not_before <= Instant::now() => {
                let (id, cancelled) = (Uuid::new_v4(), CancellationToken::new());
                let order = entry.order(
                    id,
                    mirror.definition.oid,
                    Some(task.range.clone()),
                    cancelled.clone(),
                );
                task.attempt = Some(SliceAttempt {
                    id,
                    spool: Spool::default(),
                    copied: None,
                    _cancel: cancelled.drop_guard(),
                });
                self.carried.copy =
                    Some(CopyJob::start(self.pipeline, self.server.clone(), vec![order]));
            }
            Some(SliceAttempt { copied: Some(copied), .. })
                if copied.snapshot.lsn.max(mirror.position) <= self.position =>
            {
                let index = task.index;
                if let Some(SliceAttempt { spool, copied: Some(copied), .. }) = task.attempt.take()
                {
                    self.land_slice(index, *copied, spool).await?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) async fn on_slice_copied(
        &mut self,
        result: Result<Box<Copied>, String>,
    ) -> Result<(), Error> {
        match (result, self.slices.front_mut().and_then(|task| task.attempt.as_mut())) {
            (Ok(copied), Some(attempt)) => {
                attempt.copied = Some(copied);
                // So that the stream passes the snapshot even if the source is idle.
                self.sql.emit_message(MARKER_PREFIX, "").await?;
            }
            (Err(reason), _) => self.slice_failed(reason),
            _ => {}
        }
        Ok(())
    }

    /// What cannot be copied as a range is rebuilt whole.
    pub(super) fn slice_failed(&mut self, reason: String) {
        let Some(task) = self.slices.front_mut() else { return };
        (task.attempt, task.failures) = (None, task.failures + 1);
        task.not_before = Instant::now() + backoff(task.failures);
        let index = task.index;
        tracing::warn!(
            table = self.entries[index].name.to_string(),
            reason,
            "retrying the copy of a range"
        );
        if task.failures >= COMMAND_ATTEMPTS {
            self.rebuild(index, format!("a range of it could not be copied: {reason}"));
            self.entries[index].doubt();
        }
    }

    async fn land_slice(
        &mut self,
        index: usize,
        copied: Copied,
        spool: Spool,
    ) -> Result<(), Error> {
        self.refresh(&[index]).await?;
        self.open_writer(index).await;
        let Some(mirror) =
            self.entries[index].mirror_mut().filter(|mirror| mirror.writer.is_some())
        else {
            return Ok(());
        };
        let unchanged = Verdict::InPlace { added: Vec::new(), removed: Default::default() };
        let fits = compare(&copied.table.definition, &mirror.definition, mirror.mode())
            == unchanged
            && copied.shape.schema == mirror.shape.schema;
        let (Staged::Slice(slice), true) = (copied.staged, fits) else {
            self.slice_failed("the table was altered meanwhile".into());
            return Ok(());
        };
        mirror.changes.push(Changes::replacing(mirror.shape.schema.clone(), slice));
        mirror.layouts.clear();
        mirror.dirty = true;
        // An `append` table loses no row to the copy, so it needs none again.
        if mirror.mode().is_mirror() {
            (mirror.is_replaying, mirror.position) = (true, copied.snapshot.lsn);
            self.replay_spool(index, spool, &[]).await?;
        }
        self.entries[index].mirror_mut().into_iter().for_each(|mirror| mirror.is_replaying = false);
        self.close_batch().await?;
        self.await_flush().await?;
        let entry = &self.entries[index];
        if entry.mirror().is_some_and(|mirror| mirror.stalled().is_none()) {
            tracing::info!(
                table = entry.name.to_string(),
                version = entry.version,
                "copied a range"
            );
            self.finish_slice().await?;
        }
        Ok(())
    }

    async fn finish_slice(&mut self) -> Result<(), Error> {
        if let Some(task) = self.slices.pop_front() {
            self.pipeline.state.delete_request(task.request).await?;
        }
        self.wants_cut = true;
        Ok(())
    }
}
