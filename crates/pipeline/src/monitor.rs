//! What the writer lets the rest of its process see, without ever waiting for it.
//!
//! Lag is the age of the oldest commit that the lake lacks. That is known exactly once the commit
//! has arrived. Before that, it is bounded by the looks at the source's WAL that the stream has yet
//! to pass. An idle source has neither.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use waldelta_model::Lsn;
use waldelta_state::Checkpoint;
use waldelta_wal_reader::Progress;
use waldelta_writer::Activity;

use crate::commands::SourceStatus;
use crate::metrics::Counters;

/// WAL that is not for us is reported by keepalives, which may take this many microseconds.
const KEEPALIVE_DELAY: i64 = 3_000_000;
const MOST_MARKS: usize = 4096;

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

/// Times are the source's, in microseconds since 1970.
#[derive(Default)]
pub(crate) struct Lag {
    /// The first transaction of each batch that the checkpoint lacks.
    pending: VecDeque<(Lsn, i64)>,
    /// Looks at the source that the stream has not reached.
    ahead: VecDeque<(Lsn, i64)>,
    /// The newest look that it has.
    reached: Option<i64>,
    /// The source's clock, less ours.
    offset: i64,
    position: Lsn,
}

fn local_micros() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

impl Lag {
    pub(crate) fn note_pending(&mut self, end: Lsn, time: i64) {
        if self.pending.len() < MOST_MARKS
            && self.pending.back().is_none_or(|&(last, _)| last < end)
        {
            self.pending.push_back((end, time));
        }
    }

    /// `time` was read before `flushed`.
    pub(crate) fn note_source(&mut self, flushed: Lsn, time: i64) {
        self.offset = time - local_micros();
        if self.ahead.len() >= MOST_MARKS {
            self.ahead = self.ahead.iter().copied().step_by(2).collect();
        }
        self.ahead.push_back((flushed, time));
        self.note_position(self.position);
    }

    fn note_position(&mut self, position: Lsn) {
        self.position = position;
        while let Some((_, time)) = self.ahead.pop_front_if(|(lsn, _)| *lsn <= position) {
            self.reached = Some(time);
        }
    }

    /// The lake has all that was committed before this.
    pub(crate) fn watermark(&self) -> Option<i64> {
        self.pending.front().map(|&(_, time)| time).or(self.reached)
    }

    pub(crate) fn micros(&self) -> i64 {
        let now = local_micros() + self.offset;
        let unseen =
            self.ahead.front().map(|&(_, time)| now - time).filter(|&age| age > KEEPALIVE_DELAY);
        self.pending.front().map(|&(_, time)| now - time).max(unseen).unwrap_or(0).max(0)
    }
}

#[derive(Default)]
pub(crate) struct Seen {
    /// As this process last saved it.
    pub(crate) checkpoint: Option<Checkpoint>,
    pub(crate) checkpoint_bytes: usize,
    pub(crate) spool_bytes: u64,
    /// None while the source cannot be reached.
    pub(crate) source: Option<SourceStatus>,
    pub(crate) lag: Lag,
    pub(crate) reload_failed: bool,
    /// The count of steps when it was last seen to change.
    progress: Option<(u64, Instant)>,
    tasks: Vec<(String, Weak<Progress>)>,
}

pub(crate) struct Monitor {
    pub(crate) activity: Arc<Activity>,
    pub(crate) standing: watch::Sender<Standing>,
    pub(crate) counters: Counters,
    seen: Mutex<Seen>,
}

impl Monitor {
    pub(crate) fn new() -> Self {
        Self {
            activity: Arc::default(),
            standing: watch::Sender::new(Standing::Starting),
            counters: Counters::default(),
            seen: Mutex::default(),
        }
    }

    pub(crate) fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn stand(&self, standing: Standing) {
        self.standing.send_if_modified(|now| std::mem::replace(now, standing) != standing);
    }

    pub(crate) fn beat(&self) {
        self.activity.steps.fetch_add(1, Relaxed);
    }

    /// How long no step has been made. It is as exact as it is often asked.
    pub(crate) fn idle_for(&self) -> Duration {
        let (steps, mut seen) = (self.activity.steps.load(Relaxed), self.seen());
        seen.progress.take_if(|(known, _)| *known != steps);
        seen.progress.get_or_insert_with(|| (steps, Instant::now())).1.elapsed()
    }

    /// All transactions up to `position` have been received.
    pub(crate) fn note_turn(&self, position: Lsn) {
        self.beat();
        self.seen().lag.note_position(position);
    }

    pub(crate) fn note_saved(&self, checkpoint: &Checkpoint, bytes: usize) {
        let mut seen = self.seen();
        if seen.checkpoint.as_ref().is_some_and(|last| last.epoch != checkpoint.epoch) {
            seen.lag = Lag::default();
        }
        seen.lag.pending.retain(|&(end, _)| Some(end) > checkpoint.lsn);
        (seen.checkpoint, seen.checkpoint_bytes) = (Some(checkpoint.clone()), bytes);
    }

    /// The task lasts as long as the result.
    pub(crate) fn start_task(&self, label: String) -> Arc<Progress> {
        let (progress, mut seen) = (Arc::default(), self.seen());
        seen.tasks.retain(|(_, task)| task.strong_count() > 0);
        seen.tasks.push((label, Arc::downgrade(&progress)));
        progress
    }

    pub(crate) fn tasks(&self) -> Vec<Task> {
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
