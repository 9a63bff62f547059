//! The way from a target's messages to its Delta table, for as long as one writer lasts.

use waldelta_model::{Lsn, LsnRange};
use waldelta_writer::{Head, TableWriter};

use super::replay::Replay;
use super::streaming::StreamingTable;
use super::writes::{CommitPlan, SharedWriter, Write};
use crate::lifecycle::{BatchNumber, Progress};

/// Where the target's messages go.
pub(crate) enum Intake {
    /// The writer is opened on the first change, so that an idle table costs no request.
    Closed,
    /// To the spool, since only the writer knows which transactions the table has.
    Opening,
    /// To the spool, until the table has had all that is in it.
    Replaying(SharedWriter, Replay),
    Direct(SharedWriter),
}

pub(crate) struct Feed {
    pub(crate) table: StreamingTable,
    pub(crate) progress: Progress,
    pub(crate) intake: Intake,
    /// Whether the spool has changes that the checkpoint must wait for.
    pub(crate) has_spooled: bool,
    /// Whether its next commit must not wait for `batch.interval`.
    pub(crate) is_urgent: bool,
    /// Whether an insert replaces any row with its key, since the lake has rows of kept partitions.
    pub(crate) insert_replaces: bool,
    pub(crate) needs_maintenance: bool,
    /// What the writer found when it was opened.
    opened_at: Option<Head>,
}

impl Feed {
    pub(crate) fn new(table: StreamingTable, progress: Progress, intake: Intake) -> Self {
        Self {
            table,
            progress,
            intake,
            has_spooled: false,
            is_urgent: false,
            insert_replaces: false,
            needs_maintenance: false,
            opened_at: None,
        }
    }

    pub(crate) fn writer(&self) -> Option<&SharedWriter> {
        match &self.intake {
            Intake::Replaying(writer, _) | Intake::Direct(writer) => Some(writer),
            Intake::Closed | Intake::Opening => None,
        }
    }

    pub(crate) fn is_direct(&self) -> bool {
        matches!(self.intake, Intake::Direct(_))
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        matches!(self.intake, Intake::Opening | Intake::Replaying(..))
    }

    /// Whether a batch that closed now would have something for it.
    pub(crate) fn has_changes(&self) -> bool {
        self.table.is_dirty() || self.has_spooled
    }

    /// Has the next batch commit it, soon, whether or not it has changes.
    pub(crate) fn demand_commit(&mut self) {
        self.table.mark_dirty();
        self.is_urgent = true;
    }

    pub(crate) fn opened(&mut self, writer: TableWriter, replay: Replay) {
        self.opened_at = writer.head();
        if let Some(head) = self.opened_at {
            self.table.skip_to(head.position);
        }
        self.intake = Intake::Replaying(SharedWriter::new(writer), replay);
    }

    /// It has had all that is in its spool.
    pub(crate) fn caught_up(&mut self) {
        if let Some(writer) = self.writer() {
            self.intake = Intake::Direct(writer.clone());
        }
        self.table.forget_relations();
        self.has_spooled = false;
        // After a crash, the table may have had every spooled change already.
        if let Some(head) = self.opened_at.take().filter(|_| !self.table.is_dirty()) {
            self.progress = Progress::at(head.version, head.position);
        }
        self.is_urgent |= self.progress.has_due_commit();
    }

    /// Closes its writer, unless that has something to do.
    pub(crate) fn close_if_idle(&mut self) {
        let is_busy =
            self.has_changes() || self.needs_maintenance || self.progress.oldest_debt().is_some();
        if self.is_direct() && !is_busy {
            self.intake = Intake::Closed;
            self.table.forget_relations();
        }
    }

    /// Hands its changes over, to be staged where no reader sees them.
    pub(crate) fn stage(&mut self) -> Option<Write> {
        self.write(None)
    }

    /// Hands its changes over, to be committed as the table at the end of a batch that it owes.
    pub(crate) fn commit(&mut self, batch: BatchNumber, end: Lsn) -> Option<Write> {
        self.writer()?;
        // A copy, or a commit from before a crash, can be ahead of the stream.
        let range =
            LsnRange { from: self.progress.start_commit()?, to: end.max(self.table.position()) };
        self.is_urgent = false;
        self.write(Some(CommitPlan { batch, range, definition: self.table.definition().clone() }))
    }

    fn write(&mut self, commit: Option<CommitPlan>) -> Option<Write> {
        let writer = self.writer()?.clone();
        let (changes, bytes) = self.table.take_changes(commit.is_some());
        Some(Write { writer, changes, bytes, insert_replaces: self.insert_replaces, commit })
    }
}
