//! Plans maintenance from the writer's state, and commits its results.

use std::collections::HashSet;

use super::{Head, TableWriter};
use crate::error::WriterError;
use crate::log::{CommitKind, FeedState};
use crate::maintenance::{
    Compacted, Compaction, Effort, RowsToDelete, TableView, has_file_after_last_commit,
};

const COMMITS_PER_CHECKPOINT: u64 = 25;

impl TableWriter {
    /// Adds an empty commit where an erased value could otherwise outlast a purge, which keeps the newest
    /// commit and all files that are newer. A commit names the partition values of the files that it removes,
    /// and a newer file may be of a compaction or a batch that was given up. Call while the writer is clean.
    pub fn cover_last_commit(&mut self) -> Result<(), WriterError> {
        let is_partitioned = !self.schema.layout.partition_by.is_empty();
        if self.head().is_none()
            || !(is_partitioned || has_file_after_last_commit(&self.destination)?)
        {
            return Ok(());
        }
        self.attempt(|writer| writer.commit_in_place(CommitKind::Compact).map(drop))
    }

    /// Commits the table's properties, if they are not those that its next commit would give it. It does
    /// nothing while changes are staged, since their commit is that next one.
    pub fn refresh_properties(&mut self) -> Result<(), WriterError> {
        let Some((_, committed)) = &self.committed else {
            return Ok(());
        };
        let mut wanted = committed.clone();
        wanted.advertise(self.destination.owner.retention);
        let is_current = wanted == *committed && committed.feed_state() != FeedState::Interrupted;
        if is_current || self.has_staged {
            return Ok(());
        }
        self.attempt(|writer| writer.commit_in_place(CommitKind::Batch).map(drop))
    }

    /// The table as it is now, for work beside the writer. Call while the writer is clean.
    pub fn view(&mut self) -> Result<TableView, WriterError> {
        let (destination, schema, properties) =
            (self.destination.clone(), self.schema(), self.properties.clone());
        Ok(TableView { destination, schema, properties, files: self.files.views()? })
    }

    /// Commits the removal of rows that were found in a view. Call while the writer is clean, and no
    /// compaction has been finished since the view was taken. Returns how many went, or lost a value.
    pub fn remove(&mut self, to_delete: RowsToDelete) -> Result<u64, WriterError> {
        let Some(Head { rows, .. }) = self.head().filter(|_| !to_delete.is_empty()) else {
            return Ok(0);
        };
        self.attempt(|writer| {
            let blanked =
                to_delete.apply(&writer.destination, &writer.schema, &mut writer.files)?;
            Ok(blanked + rows - writer.commit_in_place(CommitKind::Batch)?.rows)
        })
    }

    /// The version for which a Delta checkpoint should now be written, if any. Each is given once.
    pub fn take_checkpoint_due(&mut self) -> Option<u64> {
        let version = self.head()?.version;
        (version >= self.checkpointed + COMMITS_PER_CHECKPOINT).then(|| {
            self.checkpointed = version;
            version
        })
    }

    /// Whether a Delta checkpoint or a routine compaction is due.
    pub fn needs_maintenance(&self) -> bool {
        let version = self.head().map_or(0, |head| head.version);
        version >= self.checkpointed + COMMITS_PER_CHECKPOINT
            || !self.worth_compacting(Effort::Routine).is_empty()
    }

    fn worth_compacting(&self, effort: Effort) -> Vec<Vec<usize>> {
        match self.is_clean() && !self.columns_changed {
            true => Compaction::choose(&self.destination, &self.schema, &self.files, effort),
            false => Vec::new(),
        }
    }

    /// The files worth rewriting now, if any. Run the result without holding the writer, and bring
    /// it back to [`TableWriter::finish_compaction`] before planning again.
    pub fn plan_compaction(&mut self, effort: Effort) -> Result<Option<Compaction>, WriterError> {
        if effort == Effort::Purge && self.is_clean() {
            self.files.sweep_cache();
        }
        let compaction = self.compaction_of(self.worth_compacting(effort))?;
        // Joining some files and encoding others is cheap, but does not give the fewest files.
        Ok(compaction.map(|it| if effort == Effort::Routine { it.joining() } else { it }))
    }

    /// As [`TableWriter::plan_compaction`], for writing some of these files again, each by itself. It
    /// takes the chosen ones out of `paths`. Call while the writer is clean.
    pub fn plan_rewrite(
        &mut self,
        paths: &mut HashSet<String>,
    ) -> Result<Option<Compaction>, WriterError> {
        if self.columns_changed {
            return Ok(None);
        }
        self.compaction_of(Compaction::choose_among(&self.files, paths))
    }

    fn compaction_of(
        &mut self,
        chosen: Vec<Vec<usize>>,
    ) -> Result<Option<Compaction>, WriterError> {
        if chosen.is_empty() {
            return Ok(None);
        }
        self.files.load_vectors()?;
        Ok(Some(Compaction::new(&self.destination, self.schema.clone(), &self.files, &chosen)))
    }

    /// Commits a compaction: now, or else right after the changes that are staged.
    pub fn finish_compaction(&mut self, compacted: Compacted) -> Result<Option<Head>, WriterError> {
        if self.head().is_none() || self.has_staged {
            self.waiting_compaction = Some(compacted);
            return Ok(None);
        }
        self.attempt(|writer| {
            let Some((inputs, outputs)) = compacted.swap_into(&mut writer.files) else {
                return Ok(None);
            };
            let head = writer.commit_in_place(CommitKind::Compact)?;
            let table = writer.destination.folder.location();
            tracing::info!(table, inputs, outputs, version = head.version, "compacted");
            Ok(Some(head))
        })
    }
}
