//! One worker's share of a table.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waldelta_model::Cell;

use super::{split_binary_row, split_row};
use crate::SourceError;
use crate::connection::{Wire, frames, server_error};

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

    /// When the next read may start, after one of `bytes`.
    fn charge(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
        *free_at =
            Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.rate as f64);
        *free_at
    }
}

/// Use it on a blocking thread.
pub struct RowReader {
    pub(super) wire: Wire,
    /// Queries that are still to be copied, last first.
    pub(super) statements: Vec<String>,
    pub(super) running: bool,
    pub(super) width: usize,
    pub(super) progress: Arc<Progress>,
    pub(super) throttle: Option<Arc<Throttle>>,
    pub(super) cancelled: CancellationToken,
}

const WRONG_WIDTH: SourceError =
    SourceError::Malformed("a copied row has the wrong number of columns");
const CUT_SHORT: SourceError = SourceError::Malformed("a copied row is cut short");

impl RowReader {
    /// Passes the rows that have arrived to `row`. Returns false once there are no more.
    pub fn read(&mut self, mut row: impl FnMut(&[Cell<'_>])) -> Result<bool, SourceError> {
        let (Some(mut bytes), mut cells, width) = (self.receive("text")?, Vec::new(), self.width)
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
            (self.receive("binary")?, Vec::new(), self.width)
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
        let mut count = 0;
        for (tag, body) in frames(bytes) {
            match tag {
                b'd' => data(body).map(|()| count += 1)?,
                b'E' => return Err(server_error(body)),
                b'Z' => {
                    self.running = false;
                    self.wire.finished();
                }
                _ => {}
            }
        }
        self.progress.rows.fetch_add(count, Relaxed);
        Ok(true)
    }

    /// None once all has been read.
    fn receive(&mut self, format: &str) -> Result<Option<bytes::BytesMut>, SourceError> {
        let Self { wire, statements, running, throttle, cancelled, .. } = self;
        let receive = async {
            if !*running {
                let Some(query) = statements.pop() else { return Ok(None) };
                *running = true;
                wire.start(&format!("COPY ({query}) TO STDOUT (FORMAT {format})")).await?;
            }
            let bytes = wire.receive_bulk().await?;
            if let Some(throttle) = throttle {
                tokio::time::sleep_until(throttle.charge(bytes.len())).await;
            }
            Ok(Some(bytes))
        };
        Handle::current()
            .block_on(cancelled.run_until_cancelled(receive))
            .ok_or(SourceError::Cancelled)?
    }
}
