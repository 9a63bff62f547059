//! Compaction, Delta checkpoints and vacuum for one table. Routine work runs beside the writer.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};
use waldelta_state::Tenure;
use waldelta_writer::{
    Compacted, Destination, Effort, TableWriter, Vacuum, WriterError, catch_panic, write_checkpoint,
};

use super::rows::RowWriter;
use crate::error::{Error, Result, no_thread};

const VACUUM_EVERY: Duration = Duration::from_secs(3600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// A compaction to commit, and how many files were deleted.
type Done = (Option<Compacted>, usize);

pub(super) struct Upkeep {
    tenure: Tenure,
    vacuum_every: Duration,
    vacuum_at: Instant,
    not_before: Instant,
    running: Option<(JoinHandle<Result<Done, WriterError>>, DropGuard)>,
}

impl Upkeep {
    pub(super) fn new(tenure: Tenure, retention: Duration) -> Self {
        let (vacuum_every, now) =
            ((retention / 2).clamp(Duration::from_secs(1), VACUUM_EVERY), Instant::now());
        Self { tenure, vacuum_every, vacuum_at: now, not_before: now, running: None }
    }

    fn start(
        &mut self,
        destination: &Destination,
        writer: &mut TableWriter,
        effort: Effort,
        compacts: bool,
        vacuums: bool,
    ) -> Result<()> {
        let compaction = if compacts { writer.plan_compaction(effort)? } else { None };
        let (checkpoint, head) = (writer.take_checkpoint_due(), writer.head().filter(|_| vacuums));
        let (destination, tenure, stop, runtime) =
            (destination.clone(), self.tenure.clone(), CancellationToken::new(), Handle::current());
        let guard = stop.clone().drop_guard();
        let work = move || {
            let (_runtime, is_cancelled) = (runtime.enter(), || stop.is_cancelled());
            checkpoint.map(|version| write_checkpoint(&destination, version)).transpose()?;
            let vacuum = head
                .map(|head| Vacuum::plan_with(&destination, effort, head.version, is_cancelled))
                .transpose()?;
            // If we are still the writer after the listing, it had no staged file of a successor.
            let deleted = vacuum
                .map(|it| if tenure.holds() { it.execute() } else { Err(WriterError::Abandoned) })
                .transpose()?;
            Ok((compaction.map(|it| it.run(is_cancelled)).transpose()?, deleted.unwrap_or(0)))
        };
        let thread =
            std::thread::Builder::new().name("pipe-upkeep".into()).spawn(|| catch_panic(work));
        self.running = Some((thread.map_err(no_thread)?, guard));
        Ok(())
    }

    /// Waits for the work that is running. Returns how many files it deleted.
    fn finish(&mut self, writer: &mut TableWriter) -> Result<usize> {
        let Some((thread, _guard)) = self.running.take() else { return Ok(0) };
        let (compacted, deleted) = thread.join().map_err(|_| Error::Interrupted)??;
        compacted.map(|it| writer.finish_compaction(it)).transpose()?;
        Ok(deleted)
    }

    /// Takes up what has been done, and starts what is due. Call between a commit and the next rows.
    pub(super) fn tend(&mut self, rows: &mut RowWriter) -> Result<()> {
        let (Some(writer), now) = (rows.writer.as_mut().filter(|it| it.is_clean()), Instant::now())
        else {
            return Ok(());
        };
        if self.running.as_ref().is_some_and(|(thread, _)| thread.is_finished()) {
            match self.finish(writer) {
                Err(error) if writer.is_abandoned() => return Err(error),
                Err(error) => {
                    tracing::warn!(reason = %error, "cannot maintain a pipe's table; trying again later");
                    self.not_before = now + PAUSE_AFTER_FAILURE;
                }
                Ok(_) => {}
            }
        }
        let vacuums = self.vacuum_at <= now;
        if self.running.is_none()
            && self.not_before <= now
            && (vacuums || writer.needs_maintenance())
        {
            self.vacuum_at = if vacuums { now + self.vacuum_every } else { self.vacuum_at };
            self.start(&rows.destination, writer, Effort::Routine, true, vacuums)?;
        }
        Ok(())
    }

    /// Lets the running work end, so that no file is being rewritten.
    pub(super) fn settle(&mut self, rows: &mut RowWriter) -> Result<()> {
        rows.writer.as_mut().map_or(Ok(()), |writer| self.finish(writer).map(drop))
    }

    /// Does it all now. Returns how many files it deleted.
    pub(super) fn run(&mut self, rows: &mut RowWriter, effort: Effort) -> Result<usize> {
        let Some(writer) = rows.writer.as_mut() else { return Ok(0) };
        self.finish(writer)?;
        self.start(&rows.destination, writer, effort, true, false)?;
        self.finish(writer)?;
        if effort == Effort::Purge {
            writer.cover_last_commit()?;
        }
        self.start(&rows.destination, writer, effort, false, true)?;
        self.finish(writer)
    }
}
