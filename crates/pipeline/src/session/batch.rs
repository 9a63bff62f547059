//! Closes batches, writes them, and moves the checkpoint.
//!
//! A batch is whole transactions. One is written while the next is read. A transaction that
//! outgrows memory is *spilled*: staged in the writers, where no reader sees it before its commit.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::task::JoinError;
use tokio::time::Instant;
use waldelta_model::{Lsn, LsnRange, Mode, TableDef};
use waldelta_state::{Covered, Transaction};
use waldelta_writer::{Changes, Counts, Head, WriterError};

use super::Session;
use crate::entry::{Attempts, Entry};
use crate::mirror::SharedWriter;
use crate::{Error, blocking};

const TABLES_AT_ONCE: usize = 8;
/// With nothing to commit, the checkpoint still follows the stream, but no more often than this.
const SHORTEST_IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// More than the WAL that saving a small checkpoint in Postgres can cause, page images included.
const OWN_WAL_BYTES: u64 = 256 << 10;

pub(super) struct Batch {
    from: Lsn,
    last_closed: Instant,
    /// When its first change came.
    pub(super) opened: Option<Instant>,
    /// Of the changes that are in memory.
    pub(super) bytes: usize,
    /// Whether to close it at the first chance.
    pub(super) is_urgent: bool,
    has_spilled: bool,
    pub(super) has_transaction: bool,
    pub(super) has_requests: bool,
}

impl Batch {
    pub(super) fn new(from: Lsn) -> Self {
        Self {
            from,
            last_closed: Instant::now(),
            opened: None,
            bytes: 0,
            is_urgent: false,
            has_spilled: false,
            has_transaction: false,
            has_requests: false,
        }
    }

    pub(super) fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.opened.get_or_insert_with(Instant::now);
    }
}

/// Where a batch ends.
struct End {
    to: Lsn,
    last_transaction: Option<Transaction>,
    is_cut: bool,
}

struct Written {
    index: usize,
    writer: SharedWriter,
    definition: Arc<TableDef>,
    /// None after a spill.
    result: Result<Option<Committed>, WriterError>,
}

struct Committed {
    head: Head,
    needs_upkeep: bool,
    counts: Counts,
    took: Duration,
}

pub(super) struct Flushed {
    tables: Vec<Written>,
    /// None after a spill.
    end: Option<End>,
}

fn write(
    writer: &SharedWriter,
    changes: Vec<Changes>,
    range: Option<LsnRange>,
) -> Result<Option<Committed>, WriterError> {
    let (started, mut writer) = (Instant::now(), writer.lock());
    changes.into_iter().try_for_each(|changes| writer.stage(changes))?;
    let Some(range) = range else { return Ok(None) };
    let head = writer.commit(range)?;
    Ok(Some(Committed {
        head,
        needs_upkeep: writer.needs_upkeep(),
        counts: writer.take_counts(),
        took: started.elapsed(),
    }))
}

impl Session<'_> {
    /// When the open batch, or else the mere advance of the stream, is due.
    pub(super) fn batch_deadline(&self) -> Option<Instant> {
        let settings = &self.pipeline.settings;
        // State in the source's own cluster writes WAL, which must not call for yet another save.
        let own_wal = if settings.state.is_some() {
            OWN_WAL_BYTES + 4 * self.checkpoint_bytes as u64
        } else {
            0
        };
        let idle = (self.position.bytes_since(self.batch.from) > own_wal)
            .then(|| self.batch.last_closed + settings.interval.max(SHORTEST_IDLE_INTERVAL));
        self.batch.opened.map(|opened| opened + settings.interval).or(idle)
    }

    fn could_cut(&self) -> bool {
        self.wants_cut
            && self.slices.is_empty()
            && self.entries.iter().all(|entry| entry.is_settled_at(self.position))
    }

    /// Asked after each transaction, so it is cheap.
    pub(super) fn batch_cannot_wait(&self) -> bool {
        // Closing a little before memory is full spares small transactions a spill.
        let is_full = self.batch.has_spilled
            || self.batch.bytes >= self.pipeline.settings.batch_bytes() / 8 * 7;
        is_full || self.batch.is_urgent && self.flush.is_empty()
    }

    /// Call between transactions.
    pub(super) async fn close_batch_if_due(&mut self) -> Result<(), Error> {
        if self.batch_cannot_wait() || self.flush.is_empty() && self.could_cut() {
            self.close_batch().await?;
        }
        Ok(())
    }

    /// A busy stream is seldom between transactions when we look, so the next commit closes it.
    pub(super) fn note_deadline(&mut self) {
        self.batch.is_urgent |=
            self.batch_deadline().is_some_and(|deadline| deadline <= Instant::now());
    }

    /// Call between transactions. The catalog is read after the batch's last transaction, so DDL
    /// that changed rows without a message keeps the table's later changes from being committed.
    pub(super) async fn close_batch(&mut self) -> Result<(), Error> {
        self.await_flush().await?;
        let is_dirty = |entry: &Entry| entry.mirror().is_some_and(|mirror| mirror.dirty);
        let dirty = |entries: &[Entry]| {
            Vec::from_iter((0..entries.len()).filter(|&index| is_dirty(&entries[index])))
        };
        let mut is_cut = self.could_cut();
        if is_cut {
            self.refresh_all().await?;
        } else {
            self.refresh(&dirty(&self.entries)).await?;
        }
        // A table that only gains a column has had no change to open it.
        for index in dirty(&self.entries) {
            self.open_writer(index).await;
        }
        is_cut &= self.could_cut();
        self.wants_cut &= !is_cut;

        let range = LsnRange { from: self.batch.from, to: self.position };
        self.start_flush(Some((
            range,
            End { to: range.to, last_transaction: self.last_transaction, is_cut },
        )));
        self.batch = Batch::new(range.to);
        Ok(())
    }

    pub(super) async fn spill(&mut self) -> Result<(), Error> {
        self.await_flush().await?;
        self.start_flush(None);
        (self.batch.bytes, self.batch.has_spilled) = (0, true);
        Ok(())
    }

    fn start_flush(&mut self, end: Option<(LsnRange, End)>) {
        let (range, end) = end.unzip();
        let mut work = Vec::new();
        for (index, entry) in self.entries.iter_mut().enumerate() {
            let Some(mirror) = entry.mirror_mut().filter(|mirror| mirror.dirty) else { continue };
            let Some(writer) = mirror.writer.clone() else { continue };
            // A copy, or a commit from before a crash, can be ahead of the stream.
            let range = range.map(|range| LsnRange { to: range.to.max(mirror.position), ..range });
            mirror.dirty = range.is_none();
            let (changes, definition) =
                (std::mem::take(&mut mirror.changes), mirror.definition.clone());
            work.push(async move {
                let shared = writer.clone();
                let result = blocking(move || write(&shared, changes, range)).await;
                Written { index, writer, definition, result }
            });
        }
        self.flush.spawn(async {
            Flushed {
                tables: stream::iter(work).buffer_unordered(TABLES_AT_ONCE).collect().await,
                end,
            }
        });
    }

    pub(super) async fn await_flush(&mut self) -> Result<(), Error> {
        match self.flush.join_next().await {
            Some(flushed) => self.on_flushed(flushed).await,
            None => Ok(()),
        }
    }

    pub(super) async fn on_flushed(
        &mut self,
        flushed: Result<Flushed, JoinError>,
    ) -> Result<(), Error> {
        let Flushed { tables, end } = flushed.map_err(|_| WriterError::Abandoned)?;
        let all_written = tables.iter().all(|table| table.result.is_ok());
        tables.into_iter().for_each(|table| self.on_written(table));
        let Some(End { to, last_transaction, is_cut }) = end else { return Ok(()) };
        if self
            .entries
            .iter()
            .all(|entry| entry.mirror().is_none_or(|mirror| mirror.stalled().is_none()))
        {
            if self.checkpoint.lsn < Some(to) {
                self.carried.failures = 0;
            }
            (self.checkpoint.lsn, self.checkpoint.last_transaction) = (Some(to), last_transaction);
            self.entries.iter_mut().for_each(|entry| entry.note_checkpoint(to));
            self.propose_cut(to);
        }
        if is_cut && all_written && self.cuts.candidate.as_ref().is_some_and(|cut| cut.id.lsn == to)
        {
            self.record_cut().await?;
            self.checkpoint.cut = Some(to);
        } else {
            self.wants_cut |= is_cut;
        }
        self.save().await
    }

    fn on_written(&mut self, Written { index, writer, definition, result }: Written) {
        let entry = &mut self.entries[index];
        let is_current = entry
            .mirror()
            .and_then(|mirror| mirror.writer.as_ref())
            .is_some_and(|own| own.is(&writer));
        let Committed { head, needs_upkeep, counts, took } = match result {
            Ok(Some(committed)) => committed,
            Err(error) if is_current => return self.table_fault(index, &error),
            _ => return,
        };
        let is_copy = is_current && !entry.is_covered();
        self.pipeline.monitor.counters.note_commit(
            &entry.target,
            counts,
            took,
            is_copy && entry.version.is_some(),
        );
        if is_copy {
            // The log starts again if the folder was lost.
            entry.version = None;
            tracing::info!(
                table = entry.name.to_string(),
                rows = head.rows,
                version = head.version,
                "copied"
            );
            (entry.attempts, entry.retained.consent) = (Attempts::default(), None);
            if !matches!(entry.options.shaping.mode, Mode::Mirror | Mode::Append) {
                // The copy has ended the rows of the partitions that were kept.
                entry.kept_partitions.clear();
            }
        }
        if is_current {
            entry.let_go();
        }
        entry.note_commit(head, self.checkpoint.retention_ms);
        let shaping = entry.options.shaping.clone();
        if let Some(mirror) = entry.mirror_mut().filter(|_| is_current) {
            let has_all_columns = definition.columns.len() == mirror.definition.columns.len();
            let definition = if has_all_columns { mirror.definition.clone() } else { definition };
            mirror.covered = Some(Covered {
                definition,
                shaping,
                position: head.position,
                timeline: self.checkpoint.source.timeline,
                stalled: None,
            });
            mirror.needs_upkeep = needs_upkeep;
        }
    }
}
