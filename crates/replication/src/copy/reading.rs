//! Reads a table at one snapshot into files, and records each few seconds' worth of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Oid, Stamp};
use waldelta_wal_reader::{
    Extent, Progress as Meter, RowReader, Snapshot, SourceError, Table, Task,
};
use waldelta_writer::FolderListing;

use super::assembling::{Read, by_leaf, lose, touched_keys};
use super::encoder::Encoder;
use super::progress::{Progress, Saving};
use super::record::{Content, Piece, Record, Visit, journal_key};
use super::{CopyRequest, Scope};
use crate::error::Error;
use crate::runtime::blocking;
use crate::transform::Shape;

/// A piece lasts an eighth of the time so far, within these bounds. A crash loses the pieces under way.
const PIECE_TIMES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(15)];
/// With fewer rows a file would be compacted at once, and with more it could outgrow one file.
const PIECE_ROWS: [u64; 2] = [1 << 19, (1 << 20) - (1 << 17)];
const KEYS_AT_ONCE: usize = 200_000;

/// Whether a piece that has read `rows` in `time` is to end. `share` is an eighth of the copy's time so far.
fn ends_piece(rows: u64, time: Duration, share: Duration, is_partitioned: bool) -> bool {
    let ([shortest, longest], [enough, most]) = (PIECE_TIMES, PIECE_ROWS);
    // Each piece makes a file in every one of the Delta table's partitions.
    if is_partitioned || time >= longest {
        return time >= longest;
    }
    let stays_small = (rows as f64) * longest.as_secs_f64() < (enough as f64) * time.as_secs_f64();
    rows >= most || rows >= enough && time >= share || stays_small && time >= share.max(shortest)
}

/// One snapshot's part of a copy.
pub(super) struct Reading<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) table: &'a Arc<Table>,
    pub(super) shape: &'a Shape,
    pub(super) request: &'a CopyRequest,
    pub(super) meter: &'a Arc<Meter>,
    /// When the snapshot is to be given up, if the copy can go on at another.
    pub(super) deadline: Option<Instant>,
}

impl Reading<'_> {
    fn stamp(&self) -> Stamp {
        Stamp { lsn: self.snapshot.lsn, time: self.snapshot.time }
    }

    async fn read_tasks(
        &self,
        tasks: Vec<Task>,
        extents: &[Extent],
        encoder: Arc<Encoder>,
        content: Content,
    ) -> Result<Piece, Error> {
        let work = move |reader: &mut RowReader| encoder.encode(reader);
        let (files, rescued): (Vec<_>, Vec<_>) = self
            .snapshot
            .read_tasks(self.table, tasks, extents, self.meter, work)
            .await?
            .into_iter()
            .unzip();
        Ok(Piece::new(
            self.snapshot.lsn,
            content,
            files.into_iter().flatten().collect(),
            rescued.iter().sum(),
        ))
    }

    /// Reads these leaves at this snapshot alone.
    pub(super) async fn at_once(&self, leaves: Vec<Oid>) -> Result<Read, Error> {
        let extents = self.snapshot.measure(self.table, leaves).await?;
        self.meter
            .expected_rows
            .store(extents.iter().map(|it| it.rows).sum::<u64>().max(1), Relaxed);
        let encoder = Encoder::new(self.request, self.table, self.shape, self.stamp(), 0);
        let piece = self
            .read_tasks(
                extents.iter().map(Extent::task).collect(),
                &extents,
                encoder,
                Content::Pages(Vec::new()),
            )
            .await?;
        Ok(Read { record: Record { pieces: vec![piece], ..Record::default() }, progress: None })
    }

    /// Goes on with these leaves from what `progress` has. None if the time is up, and another snapshot is to
    /// follow. `watched` is the table as the publication of all changes has it.
    pub(super) async fn resume(
        &self,
        leaves: Vec<Oid>,
        watched: Option<&Table>,
        progress: &Arc<Progress>,
    ) -> Result<Option<Read>, Error> {
        let (shaping, lsn) = (&self.request.source.options.shaping, self.snapshot.lsn);
        let key =
            watched.and_then(|it| journal_key(&it.definition, shaping, progress.is_encrypted()));
        let extents = self.snapshot.measure(self.table, leaves).await?;
        let visit = Visit {
            table: watched.unwrap_or(self.table),
            own: &self.table.definition,
            planned: &self.request.planned,
            extents: &extents,
            lsn,
            is_keyed: key.is_some(),
            sees_all: watched.is_some(),
            is_partial: matches!(self.request.scope, Scope::Parts(_)),
        };
        self.find_files(progress).await?;
        let revise = || {
            let manifest = &mut progress.state().manifest;
            let unread = if visit.is_keyed { &manifest.touched } else { &manifest.changed };
            manifest.record.revise(&visit, unread);
            (manifest.record.unread_pages(), manifest.record.spans_snapshots(lsn))
        };
        let (mut tasks, mut needs_journal) = revise();
        let (done, expected, next_seq) = {
            let record = &progress.state().manifest.record;
            (record.rows().0, record.rows().1, record.next_seq)
        };
        self.meter.rows.store(done, Relaxed);
        self.meter.expected_rows.store(expected.max(1), Relaxed);
        if done > 0 {
            tracing::info!(
                table = self.request.source.name.to_string(),
                rows = done,
                "resuming a copy"
            );
        }
        let encoder = Encoder::new(self.request, self.table, self.shape, self.stamp(), next_seq);
        // Without keys, what was touched is read again at this snapshot, however long that takes.
        let deadline = self.deadline.filter(|_| key.is_some());
        while !tasks.is_empty() || needs_journal {
            if key.is_some() || !needs_journal {
                self.read_pages(std::mem::take(&mut tasks), &extents, &encoder, progress, deadline)
                    .await?;
                let is_late = !progress.state().manifest.record.unread_pages().is_empty();
                if is_late {
                    return Ok(None);
                }
            }
            if needs_journal && !self.await_stream(progress).await {
                return Ok(None);
            }
            (tasks, needs_journal) = (if needs_journal { revise().0 } else { Vec::new() }, false);
        }
        let mut record = progress.state().manifest.record.clone();
        if record.spans_snapshots(lsn) {
            progress.save_keys().await?;
            if progress.state().saving == Saving::GivenUp {
                return Err(lose(progress));
            }
            if let Some(key) = key
                && !self.read_keys(&mut record, key, &encoder, progress).await?
            {
                return Ok(None);
            }
        }
        Ok(Some(Read { record, progress: Some(progress.clone()) }))
    }

    /// Takes over the files that an earlier process has written. A piece that has lost one is read again.
    async fn find_files(&self, progress: &Progress) -> Result<(), Error> {
        let is_found = |piece: &Piece| piece.files.len() == piece.saved.len();
        if progress.state().manifest.record.pieces.iter().all(is_found) {
            return Ok(());
        }
        let destination = self.request.destination.clone();
        let listing = blocking(move || FolderListing::of(&destination)).await?;
        let record = &mut progress.state().manifest.record;
        for piece in record.pieces.iter_mut().filter(|piece| !is_found(piece)) {
            piece.files = piece.saved.iter().filter_map(|file| listing.stage(file)).collect();
        }
        record.keep_pieces(is_found);
        Ok(())
    }

    async fn read_pages(
        &self,
        tasks: Vec<Task>,
        extents: &[Extent],
        encoder: &Arc<Encoder>,
        progress: &Arc<Progress>,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let (encoder, progress, cancelled, lsn) =
            (encoder.clone(), progress.clone(), self.request.cancelled.clone(), self.snapshot.lsn);
        let is_partitioned = !self.shape.schema.layout.partition_by.is_empty();
        let (started, is_resumed) =
            (Instant::now(), progress.state().manifest.record.spans_snapshots(lsn));
        let work = move |reader: &mut RowReader| {
            let is_late = || {
                deadline.is_some_and(|it| it <= Instant::now())
                    && progress.state().saving != Saving::GivenUp
            };
            while reader.has_more() && !is_late() {
                if is_resumed && progress.state().saving == Saving::GivenUp {
                    return Err(lose(&progress));
                }
                let (share, opened) = (started.elapsed() / 8, Instant::now());
                reader.pause_when(move |rows| {
                    ends_piece(rows, opened.elapsed(), share, is_partitioned)
                });
                let (files, rescued) = encoder.encode(reader)?;
                let piece =
                    Piece::new(lsn, Content::Pages(reader.take_read_pages()), files, rescued);
                let mut state = progress.state();
                // Another attempt may have begun, and must not get these pages twice.
                if cancelled.is_cancelled() || reader.is_cancelled() {
                    return Err(SourceError::Cancelled.into());
                }
                state.manifest.record.pieces.push(piece);
                state.manifest.record.next_seq = encoder.next_seq();
                drop(state);
                if reader.has_more() || is_resumed {
                    progress.save_soon();
                }
            }
            Ok::<_, Error>(())
        };
        self.snapshot.read_tasks(self.table, tasks, extents, self.meter, work).await.map(drop)
    }

    /// Returns whether the journal has come to the snapshot in time.
    async fn await_stream(&self, progress: &Progress) -> bool {
        let (mut position, lsn) = (progress.position.subscribe(), self.snapshot.lsn);
        let deadline = self.deadline.map(|it| it.max(Instant::now() + PIECE_TIMES[1]));
        let patience = deadline.map_or(Duration::MAX, |it| it - Instant::now());
        progress.state().is_awaited = true;
        let has_come =
            tokio::time::timeout(patience, position.wait_for(|&it| it >= lsn)).await.is_ok();
        progress.state().is_awaited = false;
        has_come
    }

    /// Reads the touched rows again. Returns whether that was all of them.
    async fn read_keys(
        &self,
        record: &mut Record,
        columns: Arc<[String]>,
        encoder: &Arc<Encoder>,
        progress: &Progress,
    ) -> Result<bool, Error> {
        let lsn = self.snapshot.lsn;
        let mut unread = progress.state().manifest.segments.clone();
        unread.retain(|segment| !record.has_read(segment.id));
        let mut unread = unread.into_iter().peekable();
        while let Some(first) = unread.next() {
            // A segment with later touches must be read again if there is a later snapshot.
            let (is_settled, mut count) = (first.newest < lsn, first.keys);
            let more = std::iter::from_fn(|| {
                unread.next_if(|it| {
                    (it.newest < lsn) == is_settled && {
                        count += it.keys;
                        count <= KEYS_AT_ONCE
                    }
                })
            });
            let segments =
                Vec::from_iter([first].into_iter().chain(more).map(|segment| segment.id));
            let keys = touched_keys(progress, record, &segments, lsn)
                .await?
                .ok_or_else(|| lose(progress))?;
            let (table, shape, leaves) = (
                self.table.clone(),
                self.shape.clone(),
                Vec::from_iter(record.leaves.keys().copied()),
            );
            let keys = blocking(move || Ok(by_leaf(keys, &table, &shape, &leaves))).await?;
            let task = |(leaf, keys): (Oid, BTreeSet<_>)| Task::Keys {
                leaf,
                columns: columns.clone(),
                keys: Vec::from_iter(keys),
            };
            let piece = self
                .read_tasks(
                    keys.into_iter().map(task).collect(),
                    &[],
                    encoder.clone(),
                    Content::Keys(segments),
                )
                .await?;
            let is_in_order = progress.state().manifest.record.pieces.len() == record.pieces.len();
            record.pieces.push(piece.clone());
            if is_settled && is_in_order {
                let own = &mut progress.state().manifest.record;
                own.pieces.push(piece);
                own.next_seq = encoder.next_seq();
            }
            progress.save_soon();
            if is_settled
                && unread.peek().is_some_and(|it| it.newest < lsn)
                && self.deadline.is_some_and(|it| it <= Instant::now())
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_ends_with_a_small_file_only_if_it_would_not_fill_one_in_time() {
        // Rows, seconds, the share in seconds, and whether it ends.
        let cases = [
            (1000, 1, 0, false),
            (1000, 2, 0, true),
            (1000, 2, 5, false),
            (300_000, 2, 0, false),
            (300_000, 9, 0, true),
            (600_000, 1, 0, true),
            (600_000, 4, 5, false),
            (950_000, 4, 5, true),
            (600_000, 15, 60, true),
        ];
        for (rows, time, share, expected) in cases {
            let [time, share] = [time, share].map(Duration::from_secs);
            assert_eq!(ends_piece(rows, time, share, false), expected, "{rows} {time:?} {share:?}");
            assert_eq!(ends_piece(rows, time, share, true), time >= PIECE_TIMES[1]);
        }
    }
}
