//! What the writer lets the rest of its process see, without ever waiting for it.

mod counters;
mod lag;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Checkpoint, Cut};
use waldelta_wal_reader::Progress;
use waldelta_writer::Activity;

pub use self::counters::{Counters, TableCounters};
pub use self::lag::Lag;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Starting,
    Writer,
    Standby,
    Retrying,
}

impl Standing {
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Writer | Self::Standby)
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// A table that is being read.
pub struct Task {
    pub label: String,
    pub rows: u64,
    pub expected_rows: u64,
}

/// Logs each warning once.
#[derive(Default)]
pub(crate) struct Warnings(HashSet<String>);

impl Warnings {
    pub(crate) fn warn(&mut self, warning: String) {
        if !self.0.contains(&warning) {
            tracing::warn!("{}", warning.replace(char::is_control, " "));
            self.0.insert(warning);
        }
    }
}

#[derive(Default)]
pub struct Seen {
    /// As this process last saved it.
    pub checkpoint: Option<Checkpoint>,
    pub checkpoint_bytes: usize,
    pub spool_bytes: u64,
    /// Published tables that make the application's UPDATEs fail, and cannot be unpublished.
    pub harmful_tables: usize,
    pub lag: Lag,
    /// The count of steps when it was last seen to change.
    progress: Option<(u64, Instant)>,
    tasks: Vec<(String, Weak<Progress>)>,
}

pub struct Monitor {
    pub activity: Arc<Activity>,
    pub standing: watch::Sender<Standing>,
    pub counters: Counters,
    /// The last one that was made, while somebody listens.
    pub newest_cut: watch::Sender<Option<Arc<Cut>>>,
    /// Marked after each cut that a command waited for.
    pub nudges: watch::Sender<()>,
    /// Has a catalog poll follow every batch, so that each becomes a cut at once.
    pub wants_every_cut: AtomicBool,
    seen: Mutex<Seen>,
}

impl Monitor {
    pub(crate) fn new() -> Self {
        Self {
            activity: Arc::default(),
            standing: watch::Sender::new(Standing::Starting),
            counters: Counters::default(),
            newest_cut: watch::Sender::default(),
            nudges: watch::Sender::default(),
            wants_every_cut: AtomicBool::new(false),
            seen: Mutex::default(),
        }
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn stand(&self, standing: Standing) {
        self.standing.send_if_modified(|now| std::mem::replace(now, standing) != standing);
    }

    pub(crate) fn note_cut(&self, cut: &Cut, is_awaited: bool) {
        if self.newest_cut.receiver_count() > 0 {
            self.newest_cut.send_replace(Some(cut.clone().into()));
        }
        if is_awaited {
            self.nudges.send_replace(());
        }
    }

    pub(crate) fn beat(&self) {
        self.activity.steps.fetch_add(1, Relaxed);
    }

    /// How long no step has been made. It is as exact as it is often asked.
    pub fn idle_for(&self) -> Duration {
        let (steps, mut seen) = (self.activity.steps.load(Relaxed), self.seen());
        seen.progress.take_if(|(known, _)| *known != steps);
        seen.progress.get_or_insert_with(|| (steps, Instant::now())).1.elapsed()
    }

    /// All transactions up to `position` have been received.
    pub(crate) fn note_turn(&self, position: Lsn, spool_bytes: u64) {
        self.beat();
        let mut seen = self.seen();
        seen.lag.note_position(position);
        seen.spool_bytes = spool_bytes;
    }

    /// `changed` are the targets that differ from the last call, if that is known.
    pub(crate) fn note_saved(
        &self,
        checkpoint: &Checkpoint,
        changed: Option<&BTreeSet<Target>>,
        bytes: usize,
    ) {
        let mut seen = self.seen();
        if seen.checkpoint.as_ref().is_some_and(|last| last.epoch != checkpoint.epoch) {
            seen.lag = Lag::default();
        }
        seen.lag.note_checkpoint(checkpoint.lsn);
        let targets = match seen.checkpoint.take().zip(changed) {
            Some((Checkpoint { mut targets, .. }, changed)) => {
                for target in changed {
                    match checkpoint.targets.get(target) {
                        Some(record) => targets.insert(target.clone(), record.clone()),
                        None => targets.remove(target),
                    };
                }
                targets
            }
            None => BTreeMap::clone(&checkpoint.targets),
        };
        (seen.checkpoint, seen.checkpoint_bytes) = (Some(checkpoint.with_targets(targets)), bytes);
    }

    /// The task lasts as long as the result.
    pub fn start_task(&self, label: String) -> Arc<Progress> {
        let (progress, mut seen) = (Arc::default(), self.seen());
        seen.tasks.retain(|(_, task)| task.strong_count() > 0);
        seen.tasks.push((label, Arc::downgrade(&progress)));
        progress
    }

    pub fn tasks(&self) -> Vec<Task> {
        let task = |(label, progress): &(String, Weak<Progress>)| {
            let progress = progress.upgrade()?;
            Some(Task {
                label: label.clone(),
                rows: progress.rows.load(Relaxed),
                expected_rows: progress.expected_rows.load(Relaxed),
            })
        };
        self.seen().tasks.iter().filter_map(task).filter(|task| task.expected_rows > 0).collect()
    }
}
