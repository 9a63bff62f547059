//! What the writer has counted since the process started.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prometheus::{Histogram, HistogramOpts};
use waldelta_model::Target;
use waldelta_writer::Counts;

const COMMIT_BUCKETS: [f64; 12] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0];

#[derive(Clone, Copy, Default)]
pub struct TableCounters {
    pub counts: Counts,
    pub rebuilds: u64,
}

pub struct Counters {
    pub retries: AtomicU64,
    pub replays: AtomicU64,
    pub verify_failures: AtomicU64,
    pub bulk_bytes: Arc<AtomicU64>,
    tables: Mutex<BTreeMap<Target, TableCounters>>,
    pub commits: Option<Histogram>,
}

impl Default for Counters {
    fn default() -> Self {
        let commits = HistogramOpts::new(
            "waldelta_commit_duration_seconds",
            "Time to write one table's share of a batch",
        );
        let commits = Histogram::with_opts(commits.buckets(COMMIT_BUCKETS.into())).ok();
        Self {
            retries: 0.into(),
            replays: 0.into(),
            verify_failures: 0.into(),
            bulk_bytes: Arc::default(),
            tables: Mutex::default(),
            commits,
        }
    }
}

impl Counters {
    pub fn tables(&self) -> MutexGuard<'_, BTreeMap<Target, TableCounters>> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn note_commit(
        &self,
        target: &Target,
        counts: Counts,
        took: Duration,
        is_rebuild: bool,
    ) {
        if let Some(commits) = &self.commits {
            commits.observe(took.as_secs_f64());
        }
        let mut tables = self.tables();
        let table = tables.entry(target.clone()).or_default();
        table.counts += counts;
        table.rebuilds += u64::from(is_rebuild);
    }
}
