//! Tells how far a running copy has come, and how long it will take.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use tokio::time::Instant;
use waldelta_state::CopyProgress;
use waldelta_wal_reader::Progress;

/// The loop and the copy's task share one.
#[derive(Default)]
pub(crate) struct Pace {
    meter: OnceLock<Weak<Progress>>,
    /// When it was first seen to be reading, and its rows then. A resumed copy starts with some.
    first: OnceLock<(Instant, u64)>,
}

impl Pace {
    pub(super) fn watch(&self, meter: &Arc<Progress>) {
        self.meter.get_or_init(|| Arc::downgrade(meter));
    }

    /// None until it has been seen to be reading twice.
    pub(crate) fn progress(&self) -> Option<CopyProgress> {
        let meter = self.meter.get()?.upgrade().filter(|it| it.expected_rows.load(Relaxed) > 0)?;
        let (now, rows) = (Instant::now(), meter.rows.load(Relaxed));
        let &(since, before) =
            Some(self.first.get_or_init(|| (now, rows))).filter(|it| it.0 < now)?;
        let expected_rows = meter.expected_rows.load(Relaxed).max(rows);
        let left = (now - since).as_secs_f64() * (expected_rows - rows) as f64
            / rows.saturating_sub(before) as f64;
        Some(CopyProgress {
            rows,
            expected_rows,
            seconds_left: left.is_finite().then(|| left.ceil() as u64),
        })
    }
}
