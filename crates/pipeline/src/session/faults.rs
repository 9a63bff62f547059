//! What happens to one table when something goes wrong with it, while the others go on.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use waldelta_model::OnSchemaChange;
use waldelta_state::Retry;
use waldelta_writer::WriterError;

use super::Session;
use crate::Error;
use crate::entry::{State, stopped_by_schema_change};
use crate::error::{Remedy, backoff, remedy};
use crate::service::{COMMAND_ATTEMPTS, Role};

/// Copies in a row that DDL may make obsolete before the table fails.
pub(super) const MOST_OBSOLETE_COPIES: u32 = 10;

impl Session<'_> {
    pub(super) fn rebuild(&mut self, index: usize, reason: String) {
        let entry = &mut self.entries[index];
        if !entry.is_covered() && !matches!(entry.state, State::Waiting { .. }) {
            entry.attempts.all += 1;
            entry.attempts.obsolete += 1;
        }
        if entry.attempts.obsolete >= MOST_OBSOLETE_COPIES {
            let reason = format!(
                "{MOST_OBSOLETE_COPIES} copies in a row were obsolete before they landed, the last because {reason}. \
                 Run `waldelta resync` when the table is not being altered"
            );
            entry.fail(reason, Retry::OnRestart);
        } else {
            entry.rebuild(reason);
        }
        self.wants_cut = true;
        self.entries_changed();
    }

    pub(super) fn fail(&mut self, index: usize, reason: String, retry: Retry) {
        self.entries[index].fail(reason, retry);
        self.entries_changed();
    }

    /// For DDL that needs a rebuild.
    pub(super) fn schema_changed(&mut self, index: usize, reason: String) {
        let entry = &self.entries[index];
        if entry.options.on_schema_change == OnSchemaChange::Stop && entry.is_covered() {
            return self.fail(
                index,
                stopped_by_schema_change(&reason),
                Retry::WhenRebuildsAreAllowed,
            );
        }
        self.rebuild(index, reason);
    }

    pub(super) fn table_fault(&mut self, index: usize, error: &WriterError) {
        match remedy(error) {
            Remedy::Rebuild if self.entries[index].has_ended => {
                self.fail(index, error.to_string(), Retry::Never)
            }
            Remedy::Rebuild => self.rebuild(index, error.to_string()),
            Remedy::Fail(retry) => self.fail(index, error.to_string(), retry),
            Remedy::Replay if self.entries[index].is_covered() => self.stall(index, error),
            Remedy::Replay => self.copy_again(index, error.to_string()),
        }
    }

    /// For a fault that is neither the table's nor lasting, in a table that the slot does not hold.
    pub(super) fn copy_again(&mut self, index: usize, reason: String) {
        let entry = &mut self.entries[index];
        entry.attempts.all += 1;
        self.pipeline.monitor.counters.retries.fetch_add(1, Relaxed);
        tracing::warn!(table = entry.name.to_string(), reason, "retrying a copy");
        entry.rebuild(reason);
        self.entries_changed();
    }

    /// Drops the table's changes from here on, and holds the checkpoint where it is until a replay.
    fn stall(&mut self, index: usize, error: &WriterError) {
        let entry = &mut self.entries[index];
        let table = entry.name.to_string();
        let Some(mirror) = entry.mirror_mut() else { return };
        (mirror.writer, mirror.dirty, mirror.needs_upkeep) = (None, false, false);
        mirror.changes.clear();
        mirror.layouts.clear();
        mirror.covered.iter_mut().for_each(|covered| covered.stalled = Some(error.to_string()));
        if self.replay.is_none() {
            self.carried.failures += 1;
            self.replay = Some((Instant::now() + backoff(self.carried.failures), None));
        }
        self.pipeline.monitor.counters.retries.fetch_add(1, Relaxed);
        tracing::warn!(table, reason = %error, "retrying a table; the slot keeps the WAL meanwhile");
        self.unsaved = true;
    }

    /// Whether to end the session, so that the next one gives the stalled tables their changes again.
    /// The others first get all that there is now, or a long backlog would starve them.
    pub(super) async fn replay_is_due(&mut self) -> Result<bool, Error> {
        let Some((_, after)) = self.replay.as_mut().filter(|(at, _)| *at <= Instant::now()) else {
            return Ok(false);
        };
        if !self
            .entries
            .iter()
            .any(|entry| entry.mirror().is_some_and(|mirror| mirror.stalled().is_some()))
        {
            self.replay = None;
            return Ok(false);
        }
        if after.is_none() {
            *after = Some(self.sql.emit_message(super::MARKER_PREFIX, "").await?);
        }
        Ok(*after <= Some(self.position))
    }

    /// A command must come to an end, where the service would try for ever.
    pub(super) fn check_patience(&self) -> Result<(), Error> {
        let exhausted = |entry: &crate::entry::Entry| match &entry.state {
            State::Waiting { reason, .. }
                if entry.attempts.all - entry.attempts.obsolete - entry.attempts.gave_way
                    >= COMMAND_ATTEMPTS =>
            {
                Some(reason.clone())
            }
            State::Streaming(mirror) if self.carried.failures >= COMMAND_ATTEMPTS => {
                mirror.stalled().map(str::to_owned)
            }
            _ => None,
        };
        let stalled = |entry| {
            Some(Error::Stalled { reason: exhausted(entry)?, table: entry.name.to_string() })
        };
        self.entries
            .iter()
            .filter(|_| self.role == Role::StandIn)
            .find_map(stalled)
            .map_or(Ok(()), Err)
    }

    /// Past `max_retained_wal`, a table that keeps failing stops holding the slot.
    pub(super) async fn let_go_of_stalled(&mut self) -> Result<(), Error> {
        if self.replay.is_none() || self.carried.failures < 2 {
            return Ok(());
        }
        let slot = self.sql.slot(&self.pipeline.settings.name).await?;
        let held =
            self.sql.flushed_lsn().await?.bytes_since(self.checkpoint.lsn.unwrap_or_default());
        let retained = slot.and_then(|slot| slot.retained_bytes).unwrap_or(held);
        if self.pipeline.settings.max_retained_wal.is_none_or(|most| held <= most) {
            self.warn_once(format!(
                "the slot retains {} MiB of WAL while a table is stalled",
                retained >> 20
            ));
            return Ok(());
        }
        for index in 0..self.entries.len() {
            let entry = &mut self.entries[index];
            if let Some(reason) =
                entry.mirror().and_then(|mirror| mirror.stalled()).map(str::to_owned)
            {
                tracing::warn!(
                    table = entry.name.to_string(),
                    retained,
                    "letting go of the slot for a table that keeps failing"
                );
                self.rebuild(
                    index,
                    format!("it let go of the slot past max_retained_wal, failing with: {reason}"),
                );
                self.entries[index].let_go();
                self.batch.is_urgent = true;
            }
        }
        Ok(())
    }
}
