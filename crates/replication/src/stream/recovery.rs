//! Targets that can get their changes only from an earlier point of the stream.
//!
//! A stalled target keeps the checkpoint where it is, and a target that retains WAL keeps the slot. Either
//! way the next connection sends its changes again, unless [memory has them](super::refill). This decides
//! when to connect again, and when a target has kept the source's WAL for too long.

use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::Lsn;
use waldelta_state::Lapse;

use crate::catalog::needs_later_stream;
use crate::context::{Marker, Source};
use crate::error::{COMMAND_ATTEMPTS, Error, backoff};
use crate::lifecycle::{BatchNumber, Event, State};
use crate::monitor::Warnings;
use crate::runtime::now_millis;
use crate::tables::{Group, TableId, Tables};

const WEIGH_WAL_EVERY: Duration = Duration::from_secs(2);

/// The next try for the stalled tables.
struct Retry {
    at: Instant,
    /// The others first get all that there is at that time, or a long backlog would starve them.
    after: Option<Lsn>,
}

#[derive(Default)]
pub(super) struct Recovery {
    retry: Option<Retry>,
    /// Draining targets whose last changes have all come, and the batch that commits those.
    drained: Vec<(TableId, BatchNumber)>,
    weighed: Option<Instant>,
    warnings: Warnings,
}

impl Recovery {
    pub(super) fn warn(&mut self, warning: &str) {
        self.warnings.warn(warning.into());
    }

    /// `failures` counts the connections in a row that did not move the checkpoint.
    pub(super) fn note_stalls(&mut self, tables: &Tables, failures: &mut u32) {
        if !tables.has_any(Group::Stalled) {
            self.retry = None;
        } else if self.retry.is_none() {
            *failures += 1;
            self.retry = Some(Retry { at: Instant::now() + backoff(*failures), after: None });
        }
    }

    pub(super) fn deadline(&self, tables: &Tables) -> Option<Instant> {
        let now = Instant::now();
        let lacking =
            tables.each_in(Group::RetainsWal).filter(|(_, table)| table.lacks_retained_changes());
        let retries = lacking
            .map(|(_, table)| table.not_before())
            .chain(self.retry.as_ref().map(|retry| retry.at));
        retries.filter(|&at| at > now).min()
    }

    /// Whether some target needs a new connection now. The stream is at `position`, and the stored
    /// checkpoint at `saved`.
    pub(super) async fn needs_connection(
        &mut self,
        source: &Source,
        tables: &mut Tables,
        position: Lsn,
        saved: Lsn,
    ) -> Result<bool, Error> {
        let now = Instant::now();
        let mut retaining = tables.each_in(Group::RetainsWal).map(|(_, table)| table);
        if retaining.any(|it| {
            it.lacks_retained_changes() && it.not_before() <= now || it.life().can_drain()
        }) {
            return Ok(true);
        }
        drop(retaining);
        if let Some(Retry { after, .. }) = self.retry.as_mut().filter(|retry| retry.at <= now) {
            if after.is_none() {
                *after = Some(source.mark(Marker::Nudge).await?);
            }
            if *after <= Some(position) {
                return Ok(true);
            }
        }
        needs_later_stream(source, tables, saved).await
    }

    /// Sets aside the draining targets whose last changes have been committed. Returns whether the open
    /// batch has the last changes of one, and is to close. Call between transactions.
    pub(super) fn end_drains(
        &mut self,
        tables: &mut Tables,
        position: Lsn,
        open_batch: BatchNumber,
    ) -> bool {
        let mut needs_batch = false;
        for id in tables.members(Group::Draining) {
            let (State::Draining { until, .. }, Some(feed)) =
                (tables[id].state(), &tables[id].feed)
            else {
                continue;
            };
            match self.drained.iter().find(|(drained, _)| *drained == id) {
                None if *until <= position => {
                    self.drained.push((id, open_batch));
                    needs_batch = true;
                }
                Some(&(_, batch))
                    if batch < open_batch
                        && feed.progress.oldest_debt().is_none_or(|it| it > batch) =>
                {
                    tables.step(id, Event::Drained)
                }
                _ => {}
            }
        }
        needs_batch
    }

    /// Past `most` bytes, a target that keeps failing, has failed or is paused stops keeping the WAL.
    /// Returns whether one has.
    pub(super) async fn limit_retained_wal(
        &mut self,
        source: &Source,
        tables: &mut Tables,
        most: Option<u64>,
        failures: u32,
    ) -> Result<bool, Error> {
        if self.weighed.is_some_and(|weighed| weighed.elapsed() < WEIGH_WAL_EVERY) {
            return Ok(false);
        }
        self.weighed = Some(Instant::now());
        let stalled = if failures >= 2 { tables.members(Group::Stalled) } else { Vec::new() };
        let stuck = tables.each_in(Group::RetainsWal).filter(|(_, table)| table.life().is_stuck());
        let stuck = Vec::from_iter(
            stuck.filter_map(|(id, table)| Some((id, table.life().retained_wal()?.lsn))),
        );
        if stalled.is_empty() && stuck.is_empty() {
            return Ok(false);
        }
        let (now, mut has_released) = (source.sql.flushed_lsn().await?, false);
        let is_too_old = |lsn: Lsn| most.is_some_and(|most| now.bytes_since(lsn) > most);
        if !stalled.is_empty() {
            let slot = source.sql.slot(&source.pipeline_name).await?;
            let retained = slot
                .and_then(|slot| slot.retained_bytes)
                .unwrap_or(now.bytes_since(tables.checkpoint()));
            has_released = is_too_old(tables.checkpoint());
            if !has_released {
                self.warnings.warn(format!(
                    "the slot retains {} MiB of WAL while a table is stalled",
                    retained >> 20
                ));
            }
            for id in stalled.into_iter().filter(|_| has_released) {
                let (table, reason) =
                    (tables[id].source.name.to_string(), tables[id].state().stall_reason());
                tracing::warn!(
                    table,
                    retained,
                    "letting go of the slot for a table that keeps failing"
                );
                let reason = format!(
                    "it let go of the slot past max_retained_wal, failing with: {}",
                    reason.unwrap_or_default()
                );
                tables.step(id, Event::NeedsRebuild(reason));
                tables.step(id, Event::WalReleased);
            }
        }
        for (id, lsn) in stuck {
            let table = tables[id].source.name.to_string();
            if !is_too_old(lsn) {
                self.warnings.warn(format!("{table} holds the slot, so the source keeps all WAL from {lsn} on. See source.max_retained_wal"));
                continue;
            }
            tracing::warn!(
                table,
                "letting go of the slot past max_retained_wal: changes will go unrecorded"
            );
            let reason = "it let go of the slot past max_retained_wal, and records nothing until it is rebuilt".into();
            tables.update(id, |table| {
                table.note_lapse(Lapse { until: now, time: now_millis() as i64 * 1000, reason })
            });
            tables.step(id, Event::WalReleased);
            has_released = true;
        }
        Ok(has_released)
    }
}

/// A command must come to an end, where the service would try for ever.
pub(super) fn check_patience(tables: &Tables, failures: u32) -> Result<(), Error> {
    let copies =
        tables.each_in(Group::Exhausted).map(|(_, table)| (table, table.state().copy_reason()));
    let stalled = tables.each_in(Group::Stalled).filter(|_| failures >= COMMAND_ATTEMPTS);
    match copies.chain(stalled.map(|(_, table)| (table, table.state().stall_reason()))).next() {
        Some((table, reason)) => Err(Error::Stalled {
            table: table.source.name.to_string(),
            reason: reason.unwrap_or_default().into(),
        }),
        None => Ok(()),
    }
}
