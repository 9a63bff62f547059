//! One table's maintenance, on a blocking thread.

use std::cell::Cell;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waldelta_state::StateStore;
use waldelta_writer::{
    Compaction, Destination, Effort, Head, Removal, TableWriter, Vacuum, WriterError, catch_panic,
    write_checkpoint,
};

use crate::tables::SharedWriter;

pub(super) struct Job {
    pub(super) table: String,
    pub(super) destination: Destination,
    pub(super) writer: Option<SharedWriter>,
    pub(super) effort: Effort,
    pub(super) removals: Vec<Removal>,
    pub(super) rows_removed: Cell<u64>,
    /// The newest version known, if vacuum is due.
    pub(super) vacuum: Option<u64>,
    pub(super) cancelled: CancellationToken,
    pub(super) state: Arc<StateStore>,
    pub(super) instance: Uuid,
}

pub(super) struct Vacuumed {
    pub(super) files_deleted: usize,
    /// Whether more files will expire.
    pub(super) more_to_come: bool,
}

pub(super) struct Report {
    pub(super) result: Result<Option<Vacuumed>, WriterError>,
    /// The writer's head afterwards.
    pub(super) head: Option<Head>,
    pub(super) is_writer_broken: bool,
    pub(super) needs_more: bool,
    pub(super) rows_removed: u64,
}

impl Job {
    pub(super) fn report(self) -> Report {
        let result = catch_panic(|| self.run());
        let writer = self.writer.as_ref().map(SharedWriter::lock);
        Report {
            head: writer.as_ref().and_then(|writer| writer.head()),
            is_writer_broken: writer.as_ref().is_some_and(|writer| writer.is_abandoned()),
            needs_more: result.is_ok()
                && writer.as_ref().is_some_and(|writer| writer.needs_maintenance()),
            rows_removed: self.rows_removed.get(),
            result,
        }
    }

    fn run(&self) -> Result<Option<Vacuumed>, WriterError> {
        let mut keep = self.vacuum;
        if let Some(writer) = &self.writer {
            self.removals.iter().try_for_each(|removal| self.remove(writer, removal))?;
            self.compact(writer)?;
            if self.effort != Effort::Routine {
                self.mend_for_readers(writer)?;
            }
            if self.effort == Effort::Purge {
                self.when_clean(writer)?.cover_last_commit()?;
            }
            let due = writer.lock().take_checkpoint_due();
            due.map_or(Ok(()), |version| write_checkpoint(&self.destination, version))?;
            keep = keep.and(writer.lock().head().map(|head| head.version));
        }
        let Some(keep) = keep.filter(|_| !self.cancelled.is_cancelled()) else { return Ok(None) };
        let vacuum = Vacuum::plan_with(&self.destination, self.effort, keep, || {
            self.cancelled.is_cancelled()
        })?;
        // If we are still the writer after the listing, it had no staged file of a successor.
        let checkpoint = tokio::runtime::Handle::current().block_on(self.state.load_head());
        if !matches!(checkpoint, Ok(Some((_, checkpoint))) if checkpoint.writer == self.instance) {
            return Err(WriterError::Abandoned);
        }
        let more_to_come = vacuum.more_to_come;
        Ok(Some(Vacuumed { files_deleted: vacuum.execute()?, more_to_come }))
    }

    fn remove(&self, writer: &SharedWriter, removal: &Removal) -> Result<(), WriterError> {
        // Under copy-on-write a batch can move rows to another file meanwhile, so look until there are none.
        loop {
            let view = self.when_clean(writer)?.view()?;
            let found = view.find(removal)?;
            if found.is_empty() {
                return Ok(());
            }
            let rows = self.when_clean(writer)?.remove(found)?;
            self.rows_removed.update(|removed| removed + rows);
            tracing::info!(table = self.table, rows, "removed rows that only the lake held");
            if matches!(removal, Removal::Expired { .. }) {
                return Ok(());
            }
        }
    }

    fn compact(&self, writer: &SharedWriter) -> Result<(), WriterError> {
        let planned = self.when_clean(writer)?.plan_compaction(self.effort)?;
        self.carry_out(writer, planned)
    }

    /// Brings a table that an earlier release wrote to what every reader reads rightly. Each share of
    /// the files is a commit, so a job that is cut short keeps what it has done.
    fn mend_for_readers(&self, writer: &SharedWriter) -> Result<(), WriterError> {
        let view = self.when_clean(writer)?.view()?;
        let cancelled = &self.cancelled;
        let mut misread = view.misread_files(|| cancelled.is_cancelled())?;
        if !misread.is_empty() {
            let files = misread.len();
            tracing::info!(
                table = self.table,
                files,
                "rewriting files that some readers misread, or that have dropped columns"
            );
        }
        loop {
            let planned = self.when_clean(writer)?.plan_rewrite(&mut misread)?;
            if planned.is_none() {
                return self.when_clean(writer)?.refresh_properties();
            }
            self.carry_out(writer, planned)?;
        }
    }

    fn carry_out(
        &self,
        writer: &SharedWriter,
        planned: Option<Compaction>,
    ) -> Result<(), WriterError> {
        if let Some(compaction) = planned {
            let compacted = compaction.run(|| self.cancelled.is_cancelled())?;
            writer.lock().finish_compaction(compacted)?;
        }
        self.when_clean(writer).map(drop)
    }

    /// An operator's job waits until a large transaction has been committed. Routine compaction need not.
    fn when_clean<'w>(
        &self,
        shared: &'w SharedWriter,
    ) -> Result<MutexGuard<'w, TableWriter>, WriterError> {
        loop {
            let writer = shared.lock();
            if writer.is_clean() || self.effort == Effort::Routine && self.removals.is_empty() {
                return Ok(writer);
            }
            if writer.is_abandoned() || self.cancelled.is_cancelled() {
                return Err(WriterError::Abandoned);
            }
            drop(writer);
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
