//! One worker's share of a table.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waldelta_model::Cell;

use super::split_row;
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
pub(super) struct Throttle {
    rate: u64,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub(super) fn new(rate: u64) -> Self {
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
    /// COPY statements that are still to run, last first.
    pub(super) statements: Vec<String>,
    pub(super) running: bool,
    pub(super) width: usize,
    pub(super) progress: Arc<Progress>,
    pub(super) throttle: Option<Arc<Throttle>>,
    pub(super) cancelled: CancellationToken,
}

impl RowReader {
    /// Passes the rows that have arrived to `row`. Returns false once there are no more.
    pub fn read(&mut self, mut row: impl FnMut(&[Cell<'_>])) -> Result<bool, SourceError> {
        if !self.running && self.statements.is_empty() {
            return Ok(false);
        }
        let cancelled = self.cancelled.clone();
        let received = Handle::current().block_on(cancelled.run_until_cancelled(self.receive()));
        let (mut bytes, mut cells) = (received.ok_or(SourceError::Cancelled)??, Vec::new());
        let mut count = 0;
        for (tag, body) in frames(&mut bytes) {
            match (tag, body) {
                (b'd', [line @ .., b'\n']) => {
                    split_row(line, &mut cells);
                    if cells.len() != self.width {
                        return Err(SourceError::Malformed(
                            "a copied row has the wrong number of columns",
                        ));
                    }
                    row(&cells);
                    count += 1;
                }
                (b'd', _) => return Err(SourceError::Malformed("a copied row is cut short")),
                (b'E', body) => return Err(server_error(body)),
                (b'Z', _) => {
                    self.running = false;
                    self.wire.finished();
                }
                _ => {}
            }
        }
        self.progress.rows.fetch_add(count, Relaxed);
        Ok(true)
    }

    async fn receive(&mut self) -> Result<bytes::BytesMut, SourceError> {
        if !self.running
            && let Some(statement) = self.statements.pop()
        {
            self.running = true;
            self.wire.start(&statement).await?;
        }
        let bytes = self.wire.receive_bulk().await?;
        if let Some(throttle) = &self.throttle {
            tokio::time::sleep_until(throttle.charge(bytes.len())).await;
        }
        Ok(bytes)
    }
}
