//! One worker's share of a table.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Cell, Oid, Storage};

use super::access::Access;
use super::share::{Share, Task};
use super::{split_binary_row, split_row};
use crate::connection::{Wire, frames, server_error};
use crate::{SourceError, Table};

/// How far reading a table has come.
#[derive(Debug, Default)]
pub struct Progress {
    pub rows: AtomicU64,
    /// The planner's estimate. Zero until reading starts.
    pub expected_rows: AtomicU64,
}

/// Keeps all workers together to a number of bytes a second.
pub struct Throttle {
    rate: u64,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(rate: u64) -> Self {
        Self { rate: rate.max(1), free_at: Mutex::new(Instant::now()) }
    }

    pub(super) fn rate(&self) -> u64 {
        self.rate
    }

    /// When the next read may start, after one of `bytes`.
    fn charge(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
        *free_at =
            Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.rate as f64);
        *free_at
    }
}

/// How long a statement is to take. DDL on a partitioned table is routine, so its locks are given up after each.
pub(super) fn statement_time(table: &Table) -> Duration {
    Duration::from_millis(if has_brief_locks(table) { 100 } else { 1000 })
}

pub(super) fn has_brief_locks(table: &Table) -> bool {
    matches!(table.definition.storage, Storage::Partitioned(_)) && table.can_be_read_in_parts()
}

/// A statement whose rows are arriving.
struct Running {
    pages: Option<(Oid, Range<u64>)>,
    started: Instant,
    rows: u64,
}

/// Use it on a blocking thread.
pub struct RowReader {
    wire: Wire,
    table: Arc<Table>,
    share: Share,
    access: Option<Access>,
    running: Option<Running>,
    /// Since the last pause.
    read_pages: Vec<(Oid, Range<u64>)>,
    rows: u64,
    pause_when: Option<Box<dyn Fn(u64) -> bool + Send>>,
    progress: Arc<Progress>,
    throttle: Option<Arc<Throttle>>,
    cancelled: CancellationToken,
}

const WRONG_WIDTH: SourceError =
    SourceError::Malformed("a copied row has the wrong number of columns");
const CUT_SHORT: SourceError = SourceError::Malformed("a copied row is cut short");

impl RowReader {
    pub(super) fn new(
        wire: Wire,
        table: Arc<Table>,
        share: Share,
        progress: Arc<Progress>,
        throttle: Option<Arc<Throttle>>,
        cancelled: CancellationToken,
    ) -> Self {
        let (access, running, read_pages, rows, pause_when) = Default::default();
        Self {
            wire,
            table,
            share,
            access,
            running,
            read_pages,
            rows,
            pause_when,
            progress,
            throttle,
            cancelled,
        }
    }

    pub(super) fn into_wire(self) -> Wire {
        self.wire
    }

    /// Has reading end early, between two statements, once `is_enough` says so of the rows read from now on.
    pub fn pause_when(&mut self, is_enough: impl Fn(u64) -> bool + Send + 'static) {
        self.pause_when = Some(Box::new(is_enough));
        self.rows = 0;
    }

    /// Whether there are rows left after a pause.
    pub fn has_more(&self) -> bool {
        !self.share.is_empty()
    }

    /// Whether nobody waits for its result any more.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.is_cancelled()
    }

    /// The pages whose rows have all been passed on since the last call.
    pub fn take_read_pages(&mut self) -> Vec<(Oid, Range<u64>)> {
        std::mem::take(&mut self.read_pages)
    }

    /// Passes the rows that have arrived to `row`. Returns false once there are no more.
    pub fn read(&mut self, mut row: impl FnMut(&[Cell<'_>])) -> Result<bool, SourceError> {
        let (Some(mut bytes), mut cells, width) =
            (self.receive("text")?, Vec::new(), self.table.definition.columns.len())
        else {
            return Ok(false);
        };
        self.split(&mut bytes, |message| {
            let [line @ .., b'\n'] = message else { return Err(CUT_SHORT) };
            split_row(line, &mut cells);
            (cells.len() == width).then(|| row(&cells)).ok_or(WRONG_WIDTH)
        })
    }

    /// As [`RowReader::read`], for values in their binary forms. A reader takes only one of the two.
    pub fn read_binary(
        &mut self,
        mut row: impl FnMut(&[Option<&[u8]>]),
    ) -> Result<bool, SourceError> {
        let (Some(mut bytes), mut values, width) =
            (self.receive("binary")?, Vec::new(), self.table.definition.columns.len())
        else {
            return Ok(false);
        };
        self.split(&mut bytes, |message| {
            match split_binary_row(message, &mut values).map(|()| values.len()) {
                None => Err(CUT_SHORT),
                Some(0) => Ok(()),
                Some(count) => (count == width).then(|| row(&values)).ok_or(WRONG_WIDTH),
            }
        })
    }

    fn split<'b>(
        &mut self,
        bytes: &'b mut [u8],
        mut data: impl FnMut(&'b mut [u8]) -> Result<(), SourceError>,
    ) -> Result<bool, SourceError> {
        let (mut count, mut has_ended) = (0, false);
        for (tag, body) in frames(bytes) {
            match tag {
                b'd' => data(body).map(|()| count += 1)?,
                b'E' => return Err(server_error(body)),
                b'Z' => has_ended = true,
                _ => {}
            }
        }
        self.progress.rows.fetch_add(count, Relaxed);
        self.rows += count;
        if let Some(running) = &mut self.running {
            running.rows += count;
        }
        if let Some(running) = self.running.take_if(|_| has_ended) {
            self.wire.finished();
            self.note_end(running);
        }
        Ok(true)
    }

    fn note_end(&mut self, Running { pages, started, rows }: Running) {
        let Some((leaf, pages)) = pages else { return };
        self.share.note_pace(
            pages.end - pages.start,
            rows,
            started.elapsed(),
            statement_time(&self.table),
        );
        match self.read_pages.last_mut() {
            Some((last, before)) if (*last, before.end) == (leaf, pages.start) => {
                before.end = pages.end
            }
            _ => self.read_pages.push((leaf, pages)),
        }
    }

    /// Returns false if there is nothing more to read for now.
    async fn start_statement(&mut self, format: &str) -> Result<bool, SourceError> {
        let is_enough =
            !self.read_pages.is_empty() && self.pause_when.as_ref().is_some_and(|it| it(self.rows));
        let Some(task) = (if is_enough { None } else { self.share.next_statement() }) else {
            return Ok(false);
        };
        let (started, is_brief) = (Instant::now(), has_brief_locks(&self.table));
        let access = match self.access.take().filter(|access| access.leaf == task.leaf()) {
            Some(access) => access,
            None => Access::lock(&mut self.wire, &self.table, task.leaf()).await?,
        };
        let (query, unlock) = (
            access.query(&mut self.wire, &task).await?,
            if is_brief { "; ROLLBACK TO unlocked" } else { "" },
        );
        self.wire.start(&format!("COPY ({query}) TO STDOUT (FORMAT {format}){unlock}")).await?;
        let pages = if let Task::Pages { leaf, pages } = task { Some((leaf, pages)) } else { None };
        (self.access, self.running) =
            ((!is_brief).then_some(access), Some(Running { pages, started, rows: 0 }));
        Ok(true)
    }

    /// None once all has been read.
    fn receive(&mut self, format: &str) -> Result<Option<bytes::BytesMut>, SourceError> {
        let cancelled = self.cancelled.clone();
        let receive = async {
            if self.running.is_none() && !self.start_statement(format).await? {
                return Ok(None);
            }
            let bytes = self.wire.receive_bulk().await?;
            if let Some(throttle) = &self.throttle {
                tokio::time::sleep_until(throttle.charge(bytes.len())).await;
            }
            Ok(Some(bytes))
        };
        Handle::current()
            .block_on(cancelled.run_until_cancelled(receive))
            .ok_or(SourceError::Cancelled)?
    }
}
