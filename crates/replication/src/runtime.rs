//! The clock, and threads for blocking work.

use waldelta_writer::{WriterError, catch_panic};

/// From Postgres's epoch to Unix's.
pub const MICROS_BEFORE_2000: i64 = 946_684_800_000_000;

pub fn now_millis() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// Runs the writer's blocking code off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, WriterError> + Send + 'static,
) -> Result<T, WriterError> {
    let ended = tokio::task::spawn_blocking(|| catch_panic(work)).await;
    ended.unwrap_or(Err(WriterError::Abandoned))
}
