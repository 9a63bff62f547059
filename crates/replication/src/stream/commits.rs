//! Makes the stream's changes durable, in order: each table's commit, the cuts, and the checkpoint.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::Lsn;
use waldelta_state::{Answer, Request, Transaction};

use super::batcher::Batcher;
use super::checkpointer::{Checkpointer, Urgency};
use super::closing::{self, Closing};
use crate::catalog::{CatalogWatch, Inspector, PollNumber};
use crate::context::Context;
use crate::cuts::{Cuts, Purpose, Recorder, Verdict, cut_id};
use crate::error::Error;
use crate::runtime::MICROS_BEFORE_2000;
use crate::tables::{Group, TableId, Tables, Writes};

/// A point between two transactions, at which a batch can close, and the parts that closing one needs.
pub(super) struct Boundary<'a> {
    pub(super) position: Lsn,
    pub(super) last_transaction: Option<Transaction>,
    pub(super) tables: &'a mut Tables,
    pub(super) writes: &'a mut Writes,
    pub(super) inspector: &'a mut Inspector,
    pub(super) catalog: &'a mut CatalogWatch,
}

pub(super) struct Commits<'a> {
    context: &'a Context,
    batcher: Batcher,
    checkpointer: Checkpointer,
    cuts: Cuts,
    recorder: Recorder,
    /// How far the slot may go, by the saved checkpoint.
    slot_limit: Lsn,
}

/// What [`Commits::settle`] has brought about.
pub(super) struct Settled {
    pub(super) has_advanced: bool,
    /// Whether a batch failed to become the complete cut that is wanted, so that another is to close.
    pub(super) needs_batch: bool,
    pub(super) pins: Vec<(Request, Answer)>,
}

impl<'a> Commits<'a> {
    pub(super) fn new(context: &'a Context, checkpointer: Checkpointer) -> Self {
        let settings = &context.settings;
        let batcher =
            Batcher::new(checkpointer.saved_lsn(), settings.interval, settings.batch_bytes());
        let (cuts, recorder, slot_limit) = Default::default();
        Self { context, batcher, checkpointer, cuts, recorder, slot_limit }
    }

    pub(super) fn batcher(&mut self) -> &mut Batcher {
        &mut self.batcher
    }

    pub(super) fn checkpointer(&mut self) -> &mut Checkpointer {
        &mut self.checkpointer
    }

    pub(super) fn cuts(&mut self) -> &mut Cuts {
        &mut self.cuts
    }

    pub(super) fn slot_limit(&self) -> Lsn {
        self.slot_limit
    }

    pub(super) fn close_soon(&mut self) {
        self.batcher.close_within(Duration::ZERO);
    }

    fn batch_deadline(&self, position: Lsn, tables: &Tables, writes: &Writes) -> Option<Instant> {
        let (own_wal, is_urgent) =
            (self.checkpointer.own_wal(self.context), closing::is_urgent(tables, writes));
        self.batcher.deadline(position, own_wal, is_urgent, writes.is_writing_batches())
    }

    fn save_deadline(&self, tables: &Tables) -> Option<Instant> {
        self.checkpointer.deadline(
            tables,
            self.context.settings.interval,
            self.cuts.is_expected_until(),
        )
    }

    pub(super) fn deadlines(
        &self,
        position: Lsn,
        tables: &Tables,
        writes: &Writes,
    ) -> [Option<Instant>; 3] {
        [
            self.batch_deadline(position, tables, writes),
            self.save_deadline(tables),
            self.cuts.deadline(),
        ]
    }

    /// Call in the midst of a transaction.
    pub(super) fn spill_if_full(&mut self, tables: &mut Tables, writes: &mut Writes) {
        if self.batcher.is_full() && self.batcher.can_hand_over(writes.bytes()) {
            closing::spill(tables, writes);
            self.batcher.note_spill();
        }
    }

    /// Whether a batch for `verify` can close. The stream stands still for it, so a table that is catching
    /// up will soon be there.
    pub(super) fn can_pin(tables: &Tables) -> bool {
        tables.each_in(Group::CatchingUp).all(|(_, table)| !table.state().is_up_to_date())
    }

    /// `backfilling` are the tables that have a range backfill to come. It is None while requests are unread,
    /// since no cut may then be made.
    pub(super) async fn close_if_due(
        &mut self,
        at: Boundary<'_>,
        backfilling: Option<BTreeSet<TableId>>,
    ) -> Result<(), Error> {
        let (tables, writes, is_full) = (&*at.tables, &*at.writes, self.batcher.is_nearly_full());
        if is_full && !self.batcher.can_hand_over(writes.bytes()) {
            return Ok(());
        }
        if backfilling.as_ref().is_some_and(BTreeSet::is_empty)
            && self.cuts.is_complete_wanted()
            && tables.are_settled_at(at.position)
            && closing::can_be_exact(tables, writes)
        {
            return self.close(at, Purpose::Complete, Closing::Exact).await;
        }
        let partial = backfilling.filter(|_| self.cuts.is_partial_wanted());
        let is_due = || {
            self.batch_deadline(at.position, tables, writes)
                .is_some_and(|due| due <= Instant::now())
        };
        if partial.is_none() && !is_full && !(is_due() && closing::is_worthwhile(tables, writes)) {
            return Ok(());
        }
        let wants_exact = partial.is_some() || !self.cuts.has_exact_candidate();
        let is_exact = is_full || wants_exact && closing::can_be_exact(tables, writes);
        let closing = if is_exact { Closing::Exact } else { Closing::Ordinary };
        self.close(at, partial.map_or(Purpose::Record, Purpose::Partial), closing).await
    }

    pub(super) async fn close(
        &mut self,
        at: Boundary<'_>,
        purpose: Purpose,
        closing: Closing,
    ) -> Result<(), Error> {
        let Boundary { position, last_transaction, tables, writes, inspector, catalog } = at;
        let committing = closing::committing(tables, writes, closing);
        inspector.inspect(tables, &committing).await?;
        // What a backlog could not record, for one, must be known before the commit that has it.
        if self.must_save_before_commits(tables) {
            self.save(tables).await?;
        }
        let is_full = self.batcher.is_nearly_full();
        let batch = self.batcher.close(position, last_transaction);
        let is_exact = closing::commit(tables, writes, batch, &committing);
        if is_full {
            closing::spill(tables, writes);
        }
        closing::carry_over(tables, &mut self.batcher);

        let is_followed =
            !committing.is_empty() && self.context.monitor.wants_every_cut.load(Relaxed);
        if is_followed || !matches!(purpose, Purpose::Record) {
            catalog.poll_soon();
        }
        let (checkpoint, last_commit) = (
            self.checkpointer.checkpoint(),
            last_transaction.map(|it| it.time + MICROS_BEFORE_2000),
        );
        let id = cut_id(checkpoint.epoch, position, last_commit, checkpoint.copied_at);
        self.cuts.note_batch(batch.number, id, is_exact, purpose, catalog.next_poll());
        Ok(())
    }

    pub(super) fn must_save_before_commits(&mut self, tables: &mut Tables) -> bool {
        self.checkpointer.collect(tables) >= Some(Urgency::BeforeNextCommit)
    }

    /// Moves the checkpoint past what has been committed, records the cuts that the polls up to `confirmed`
    /// have confirmed, and saves the checkpoint if that is due.
    pub(super) async fn settle(
        &mut self,
        tables: &mut Tables,
        confirmed: PollNumber,
    ) -> Result<Settled, Error> {
        let has_advanced =
            self.checkpointer.advance(self.batcher.take_committed(tables.oldest_debt()), tables);
        let (was_wanted, mut pins) = (self.cuts.is_complete_wanted(), Vec::new());
        for verdict in self.cuts.judge(tables, confirmed) {
            match verdict {
                Verdict::Complete { cut, is_awaited } => {
                    let lsn = cut.id.lsn;
                    self.context.monitor.note_cut(&cut, is_awaited);
                    self.recorder.record_complete(self.context, cut).await?;
                    if is_awaited {
                        self.checkpointer.note_cut(lsn);
                    }
                }
                Verdict::Partial { cut, is_awaited } => {
                    self.context.monitor.note_cut(&cut, is_awaited);
                    // Who waits looks up its tables in the checkpoint, which must have those that are new.
                    if is_awaited {
                        self.save(tables).await?;
                    }
                    self.recorder.record_partial(self.context, cut, is_awaited).await?
                }
                Verdict::Pinned(request, versions) => {
                    pins.push((request, Answer::Pinned { versions }))
                }
            }
        }
        self.checkpointer.collect(tables);
        if self.save_deadline(tables).is_some_and(|due| due <= Instant::now()) {
            self.save(tables).await?;
        }
        Ok(Settled {
            has_advanced,
            needs_batch: !was_wanted && self.cuts.is_complete_wanted(),
            pins,
        })
    }

    /// Saves the checkpoint, unless it is saved already. Only then may the slot follow it.
    pub(super) async fn save(&mut self, tables: &mut Tables) -> Result<(), Error> {
        if self.checkpointer.collect(tables).is_some() {
            self.slot_limit = self.checkpointer.save(self.context, tables).await?;
        }
        Ok(())
    }
}
