//! A pipe starts its own threads, so that it never waits for another pipe's work.

use std::panic::resume_unwind;
use std::thread;

use crate::error::{Error, Result};

pub(crate) fn no_thread(error: std::io::Error) -> Error {
    Error::Unavailable(format!("cannot start a thread: {error}"))
}

/// Runs `own` on this thread, and `other` on a new one meanwhile.
pub(crate) fn side_by_side<A, B: Send>(
    own: impl FnOnce() -> A,
    other: impl FnOnce() -> B + Send,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let other = thread::Builder::new().spawn_scoped(scope, other).map_err(no_thread)?;
        Ok((own(), other.join().unwrap_or_else(|panic| resume_unwind(panic))))
    })
}
