//! The way from a target's messages to its Delta table, for as long as one writer lasts.

use std::sync::Arc;

use waldelta_model::{Column, ColumnDef, Lsn, LsnRange, Mode, Role, TableDef, TableSchema};
use waldelta_writer::{Head, TableWriter};

use super::replay::Replay;
use super::streaming::StreamingTable;
use super::upcoming::Upcoming;
use super::writes::{CommitPlan, SharedWriter, Write};
use crate::fingerprint::ColumnChanges;
use crate::lifecycle::{BatchNumber, Progress};
use crate::transform::Shape;

/// Where the target's messages go.
pub(crate) enum Intake {
    /// The writer is opened on the first change, so that an idle table costs no request.
    Closed,
    /// To the spool, since only the writer knows which transactions the table has.
    Opening,
    /// To the spool, until the table has had all that is in it.
    Replaying(SharedWriter, Replay),
    /// To the spool, until a copy of some parts has ended.
    Paused(SharedWriter),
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
    pub(crate) upcoming: Option<Upcoming>,
    /// Whether its writer is to be opened though it has no changes, since a crash may have left it other columns.
    pub(crate) is_in_doubt: bool,
    /// The Delta table's columns once all that it has been given is staged. None until its writer is open.
    stored: Option<Arc<TableSchema>>,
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
            upcoming: None,
            is_in_doubt: false,
            stored: None,
            opened_at: None,
        }
    }

    pub(crate) fn writer(&self) -> Option<&SharedWriter> {
        match &self.intake {
            Intake::Replaying(writer, _) | Intake::Paused(writer) | Intake::Direct(writer) => {
                Some(writer)
            }
            Intake::Closed | Intake::Opening => None,
        }
    }

    pub(crate) fn is_direct(&self) -> bool {
        matches!(self.intake, Intake::Direct(_))
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        matches!(self.intake, Intake::Opening | Intake::Replaying(..) | Intake::Paused(_))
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

    /// Whether no version that it commits now is the source's table, since DDL is still to be followed.
    pub(crate) fn is_migrating(&self) -> bool {
        self.upcoming.is_some() || !self.table.parts().is_empty()
    }

    pub(crate) fn holds_commits(&self) -> bool {
        self.table.parts().holds_commits()
            || self.upcoming.as_ref().is_some_and(Upcoming::holds_commits)
    }

    /// Goes on with a definition that has the same columns, or more that are NULL in all stored rows.
    pub(crate) fn adopt(&mut self, definition: Arc<TableDef>, shape: Shape) {
        if self.table.shape().schema != shape.schema {
            self.progress.forget_versions();
            self.demand_commit();
        }
        (self.upcoming, self.is_in_doubt) = (None, matches!(self.intake, Intake::Closed));
        self.table.adopt(definition, shape);
    }

    pub(crate) fn expect(&mut self, upcoming: Upcoming) {
        self.progress.forget_versions();
        self.upcoming = Some(upcoming);
    }

    /// Takes the upcoming columns, if its writer is open. The error says why only a rebuild can.
    pub(crate) fn switch(&mut self) -> Result<(), String> {
        let Some(stored) = self.writer().and(self.stored.as_ref()) else { return Ok(()) };
        let Some(Upcoming { definition, shape, migration, .. }) = self.upcoming.take() else {
            return Ok(());
        };
        let is_wanted = |old: &Column| shape.schema.columns.iter().any(|new| new.name == old.name);
        if stored.mode == Mode::Append && stored.columns_that_are(Role::Dropped).any(is_wanted) {
            return Err("a new column continues a dropped one of its name".into());
        }
        let stored =
            self.stored.insert(migration.schema_after(stored).map_err(|error| error.to_string())?);
        let migrated = self.table.migrate(definition, shape, migration, stored);
        self.progress.forget_versions();
        self.demand_commit();
        migrated.ok_or_else(|| "a partition has left, and its rows can no longer be told".into())
    }

    /// For a writer that has a copy staged.
    pub(crate) fn note_stored(&mut self, stored: Arc<TableSchema>) {
        self.stored = Some(stored);
    }

    /// A table that `is_migrated` has other columns than the checkpoint says. With `keeps_dropped`, changes may
    /// come from before a column was dropped.
    pub(crate) fn opened(
        &mut self,
        writer: TableWriter,
        replay: Replay,
        is_migrated: bool,
        keeps_dropped: bool,
    ) -> Result<(), String> {
        (self.opened_at, self.is_in_doubt) = (writer.head(), false);
        if let Some(head) = self.opened_at {
            self.table.skip_to(head.position);
            self.table.change_parts(|parts, _, _| parts.note_opened(head.position));
        }
        let stored = self.stored.insert(writer.schema()).clone();
        self.intake = Intake::Replaying(SharedWriter::new(writer), replay);
        // The checkpoint does not say what the type of such a column was like when it was written.
        let is_unchecked = |column: &ColumnDef| {
            (column.labels.is_some() || !column.inner_types.is_empty())
                && column.attnum > self.table.definition().last_attnum
                && stored
                    .columns
                    .iter()
                    .any(|it| it.origin.is_some_and(|it| it.attnum == column.attnum))
        };
        if self.upcoming.as_ref().is_some_and(|it| it.definition.columns.iter().any(is_unchecked)) {
            return Err(
                "a column was added just before a crash, and its type may have been altered since"
                    .into(),
            );
        }
        if is_migrated {
            let (definition, shape) = (self.table.definition().clone(), self.table.shape().clone());
            self.upcoming
                .get_or_insert_with(|| Upcoming::new(definition, shape, &ColumnChanges::default()));
            return self.switch();
        }
        if keeps_dropped {
            self.table.keep_dropped_columns(&stored);
        }
        Ok(())
    }

    /// It has had all that is in its spool.
    pub(crate) fn caught_up(&mut self) {
        if let Some(writer) = self.writer() {
            self.intake = Intake::Direct(writer.clone());
        }
        self.table.forget_relations();
        self.has_spooled = false;
        // After a crash, the table may have had every spooled change already.
        if let Some(head) =
            self.opened_at.take().filter(|_| !self.table.is_dirty() && !self.is_migrating())
        {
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
        self.table.reach(end);
        // A copy, or a commit from before a crash, can be ahead of the stream.
        let range =
            LsnRange { from: self.progress.start_commit()?, to: end.max(self.table.position()) };
        self.is_urgent = false;
        let (definition, revision) = (self.table.definition().clone(), self.table.revision());
        self.write(Some(CommitPlan { batch, range, definition, revision }))
    }

    fn write(&mut self, commit: Option<CommitPlan>) -> Option<Write> {
        let writer = self.writer()?.clone();
        let (changes, bytes) = self.table.take_changes(commit.is_some());
        Some(Write { writer, changes, bytes, insert_replaces: self.insert_replaces, commit })
    }
}
