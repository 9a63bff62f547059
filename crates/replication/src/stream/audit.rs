//! Checks that what is read again ends with the transaction that the checkpoint ended with. If not,
//! the source was restored from a backup and has since written other WAL at the same positions.

use waldelta_model::Lsn;
use waldelta_state::Transaction;

use crate::error::Gap;

pub(super) struct Audit {
    until: Lsn,
    expected: Option<Transaction>,
    seen: Option<Transaction>,
}

impl Audit {
    /// The stream starts at `slot`, and the lake is at `checkpoint`, which ended with `last`. None if nothing
    /// is read again.
    pub(super) fn new(slot: Lsn, checkpoint: Lsn, last: Option<Transaction>) -> Option<Self> {
        let expected = last.filter(|last| !slot.includes_commit_at(last.commit_start));
        (slot < checkpoint).then_some(Self { until: checkpoint, expected, seen: None })
    }

    pub(super) fn note(&mut self, transaction: Transaction, has_work: bool) {
        // What Postgres 14 sends of an attached partition depends on where the connection started.
        if has_work || Some(transaction) == self.expected {
            self.seen = Some(transaction);
        }
    }

    /// Whether it is over, now that all transactions that end at or before `position` have been noted.
    pub(super) fn has_passed(&self, position: Lsn) -> Result<bool, Gap> {
        match self.until <= position {
            true if self.seen != self.expected => Err(Gap::Diverged(self.until)),
            is_over => Ok(is_over),
        }
    }
}
