//! What the reader and its consumer tell each other at the end of a read in bulk.
//!
//! The next WAL sender must pass over all that was read in bulk. That is cheap only for WAL that has been
//! confirmed, so the reader waits a moment for the consumer to commit what it has got.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use waldelta_model::Lsn;

/// From when the consumer has taken it all. A table that retains WAL would keep us waiting for ever.
const CONFIRM_WITHIN: Duration = Duration::from_secs(2);
/// A command that has waited for the backlog stops within this time, and needs no further sender.
const STOP_WITHIN: Duration = Duration::from_millis(100);
const NOTHING: u64 = u64::MAX;

pub(super) struct Handover {
    pub(super) confirmed: watch::Receiver<Lsn>,
    awaited: AtomicU64,
    taken: Notify,
    pub(super) has_failed: AtomicBool,
}

impl Handover {
    pub(super) fn new(confirmed: watch::Receiver<Lsn>) -> Self {
        Self { confirmed, awaited: NOTHING.into(), taken: Notify::new(), has_failed: false.into() }
    }

    /// Returns true if `position` is the first to reach the awaited one.
    pub(super) fn note_taken(&self, position: Lsn) -> bool {
        let reach = |awaited| (awaited <= position.0).then_some(NOTHING);
        let has_reached = self.awaited.fetch_update(Relaxed, Relaxed, reach).is_ok();
        if has_reached {
            self.taken.notify_one();
        }
        has_reached
    }

    /// Call before the consumer is told of `position`, and await the result afterwards.
    pub(super) fn expect(&self, position: Lsn) -> impl Future<Output = ()> {
        self.awaited.store(position.0, Relaxed);
        async move {
            self.taken.notified().await;
            let mut confirmed = self.confirmed.clone();
            let reached = async { confirmed.wait_for(|it| *it >= position).await.is_ok() };
            let _ = tokio::time::timeout(CONFIRM_WITHIN, reached).await;
            tokio::time::sleep(STOP_WITHIN).await;
        }
    }
}
