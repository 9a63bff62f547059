//! Says when a batch is due, and remembers the closed ones until the checkpoint has passed them.
//!
//! A batch is whole transactions. A transaction that outgrows memory is *spilled*: staged in the writers,
//! where no reader sees it before its commit.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::Lsn;
use waldelta_state::Transaction;

use crate::lifecycle::BatchNumber;

/// With nothing to commit, the checkpoint still follows the stream, but no more often than this.
const SHORTEST_IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// While it has little WAL to free, it waits this many intervals, within the bound.
const IDLE_INTERVALS: u32 = 12;
const LONGEST_IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// The source frees WAL in segments of 16 MiB, and only at its own checkpoints.
const LITTLE_WAL: u64 = 64 << 20;
/// How long a batch waits for the commits of the one before. It then closes without the tables that are slow.
const WAIT_FOR_COMMITS: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ClosedBatch {
    pub(super) number: BatchNumber,
    pub(super) from: Lsn,
    pub(super) to: Lsn,
    pub(super) last_transaction: Option<Transaction>,
}

pub(super) struct Batcher {
    interval: Duration,
    most_bytes: usize,
    /// Of the open batch.
    number: BatchNumber,
    from: Lsn,
    last_closed: Instant,
    /// None while it has no changes.
    due: Option<Instant>,
    /// Of the changes that are in memory, and that no writer has yet.
    bytes: usize,
    has_spilled: bool,
    has_transaction: bool,
    /// Oldest first.
    closed: VecDeque<ClosedBatch>,
}

impl Batcher {
    pub(super) fn new(from: Lsn, interval: Duration, most_bytes: usize) -> Self {
        Self {
            interval,
            most_bytes,
            number: 1,
            from,
            last_closed: Instant::now(),
            due: None,
            bytes: 0,
            has_spilled: false,
            has_transaction: false,
            closed: VecDeque::new(),
        }
    }

    /// The number of the open batch.
    pub(super) fn number(&self) -> BatchNumber {
        self.number
    }

    #[inline]
    pub(super) fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.due.get_or_insert_with(|| Instant::now() + self.interval);
    }

    /// Has the open batch close no later than after `delay`.
    pub(super) fn close_within(&mut self, delay: Duration) {
        let latest = Instant::now() + delay.min(self.interval);
        self.due = Some(self.due.map_or(latest, |due| due.min(latest)));
    }

    /// A transaction has ended. Returns whether it is the first with which the lake falls behind.
    pub(super) fn note_transaction(&mut self) -> bool {
        self.due.is_some() && !std::mem::replace(&mut self.has_transaction, true)
    }

    /// Whether it must be spilled before it takes another change.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= self.most_bytes
    }

    /// Whether it must close before it takes another transaction. Closing a little early spares small
    /// transactions a spill.
    pub(super) fn is_nearly_full(&self) -> bool {
        self.has_spilled || self.bytes >= self.most_bytes / 8 * 7
    }

    /// Whether memory allows handing a full batch to the writers, while they still have `writing` bytes.
    pub(super) fn can_hand_over(&self, writing: usize) -> bool {
        writing <= self.most_bytes / 4
    }

    /// When the open batch, or else the mere advance of the stream to `position`, is due. An advance of no
    /// more than `own_wal` may be our own doing. `is_writing` says whether commits are under way.
    pub(super) fn deadline(
        &self,
        position: Lsn,
        own_wal: u64,
        is_urgent: bool,
        is_writing: bool,
    ) -> Option<Instant> {
        let advance = position.bytes_since(self.from);
        let pause = match advance {
            LITTLE_WAL.. => SHORTEST_IDLE_INTERVAL,
            _ => (self.interval.saturating_mul(IDLE_INTERVALS))
                .clamp(SHORTEST_IDLE_INTERVAL, LONGEST_IDLE_INTERVAL),
        };
        let idle = (advance > own_wal).then(|| self.last_closed + self.interval.max(pause));
        let due = if is_urgent { self.last_closed } else { self.due.or(idle)? };
        Some(if is_writing { due.max(self.last_closed + WAIT_FOR_COMMITS) } else { due })
    }

    /// The open batch's changes have gone to the writers, in the midst of a transaction.
    pub(super) fn note_spill(&mut self) {
        (self.bytes, self.has_spilled) = (0, true);
    }

    /// Changes that were left out of the batch must then be given to [`Batcher::carry_over`].
    pub(super) fn close(&mut self, to: Lsn, last_transaction: Option<Transaction>) -> ClosedBatch {
        let batch = ClosedBatch { number: self.number, from: self.from, to, last_transaction };
        let mut closed = std::mem::take(&mut self.closed);
        closed.push_back(batch);
        *self = Self {
            number: self.number + 1,
            closed,
            ..Self::new(to, self.interval, self.most_bytes)
        };
        batch
    }

    /// Counts the memory of changes that stay behind, since their table is busy.
    pub(super) fn carry_over(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    /// The newest batch that no table owes, nor any before it, if that is another than the last time.
    pub(super) fn take_committed(
        &mut self,
        oldest_debt: Option<BatchNumber>,
    ) -> Option<ClosedBatch> {
        let is_committed =
            |batch: &mut ClosedBatch| oldest_debt.is_none_or(|debt| batch.number < debt);
        std::iter::from_fn(|| self.closed.pop_front_if(is_committed)).last()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(5);

    #[test]
    fn a_batch_waits_for_its_interval_and_briefly_for_slow_commits() {
        let mut batcher = Batcher::new(Lsn(100), INTERVAL, 800);
        let start = batcher.last_closed;
        assert_eq!(batcher.deadline(Lsn(110), 10, false, false), None);
        assert_eq!(batcher.deadline(Lsn(111), 10, false, false), Some(start + 12 * INTERVAL));
        assert_eq!(
            batcher.deadline(Lsn(100 + LITTLE_WAL), 10, false, false),
            Some(start + INTERVAL)
        );
        assert_eq!(batcher.deadline(Lsn(100), 10, true, false), Some(start));
        assert_eq!(batcher.deadline(Lsn(100), 10, true, true), Some(start + WAIT_FOR_COMMITS));
        batcher.add(699);
        assert!(batcher.deadline(Lsn(100), 10, false, true) >= Some(start + INTERVAL));
        assert!(!batcher.is_nearly_full());
        batcher.add(1);
        assert!(batcher.is_nearly_full() && !batcher.is_full());
    }

    #[test]
    fn the_checkpoint_gets_no_batch_that_is_owed_or_follows_one() {
        let mut batcher = Batcher::new(Lsn(0), INTERVAL, 800);
        let batches = [10, 20, 30].map(|to| batcher.close(Lsn(to), None));
        assert_eq!((batches[1].from, batches[1].number), (Lsn(10), 2));
        assert_eq!(batcher.take_committed(Some(1)), None);
        assert_eq!(batcher.take_committed(Some(3)), Some(batches[1]));
        assert_eq!(batcher.take_committed(Some(3)), None);
        assert_eq!(batcher.take_committed(None), Some(batches[2]));
    }
}
