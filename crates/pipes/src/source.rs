//! What the three kinds of source have in common.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use waldelta_writer::Position;

use crate::definition::Pipe;
use crate::error::{Error, Result};
use crate::shape::{Columns, Parcel, Shaper};
use crate::step::{Span, Step};
use crate::table::Loader;

/// A source's turn takes about this long when it has nothing to read.
pub(crate) const TURN: Duration = Duration::from_millis(50);

pub(crate) trait Source {
    /// Reads for a moment, and commits if that is due.
    fn turn(&mut self, intake: &mut Intake) -> Result<()>;

    /// Commits what has been read.
    fn flush(&mut self, intake: &mut Intake) -> Result<()>;

    /// Reads and commits all that is there now.
    fn catch_up(&mut self, intake: &mut Intake) -> Result<()>;

    /// Reads the source from its start, without a commit, and returns the offsets for one. `is_afresh` is for a
    /// table that is being replaced. Otherwise it reads only what the table has had.
    fn replay(&mut self, intake: &mut Intake, is_afresh: bool) -> Result<Position>;

    /// Why a replay may not bring back all that the table has had, if so.
    fn loss(&mut self, intake: &Intake) -> Result<Option<String>>;

    /// How many records, files or requests are waiting.
    fn lag(&self) -> Option<u64>;

    /// What needs an operator, though the rest is being loaded.
    fn problem(&self) -> Option<String> {
        None
    }
}

/// What this process has passed to a pipe's tables. After a failure, records are read and counted again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) records: u64,
    pub(crate) rescued: u64,
}

/// A source's way to its table.
pub(crate) struct Intake {
    pub(crate) pipe: Arc<Pipe>,
    pub(crate) columns: Columns,
    pub(crate) outlet: Outlet,
}

pub(crate) struct Outlet {
    pub(crate) loader: Loader,
    pub(crate) stop: CancellationToken,
    /// Set during a backfill, which takes no other rows.
    pub(crate) only: Option<Span>,
    pub(crate) counts: Counts,
    /// How many steps have been sent.
    pub(crate) steps: u64,
}

impl Outlet {
    pub(crate) fn send(&mut self, mut step: Step) -> Result<()> {
        if let Some(span) = &self.only {
            step = match step {
                Step::Rows(batch) => {
                    let inside = Vec::from_iter(span.contains(&batch.rows)?.values());
                    Step::Rows(batch.filter(&inside)?)
                }
                Step::Delete(None) => Step::Delete(Some(span.clone())),
                other => other,
            };
        }
        if let Step::Rows(batch) = &step {
            let (rows, rescued) = (batch.rows.num_rows(), batch.rows.columns().last());
            self.counts.records += rows as u64;
            self.counts.rescued += rescued.map_or(0, |column| rows - column.null_count()) as u64;
        }
        self.steps += 1;
        self.loader.send(step.bytes(), |tables| tables.push(step))
    }
}

impl Intake {
    /// Has `read` pass the records of one parcel to the tables.
    pub(crate) fn read<T>(
        &mut self,
        parcel: Parcel<'_>,
        read: impl FnOnce(&mut Shaper<'_>) -> Result<T>,
    ) -> Result<T> {
        let Self { pipe, columns, outlet } = self;
        let emit = &mut |step| {
            if outlet.stop.is_cancelled() { Err(Error::Interrupted) } else { outlet.send(step) }
        };
        read(&mut Shaper { pipe, columns, parcel, deletes: false, emit })
    }

    /// Returns once all that has been sent is in the lake.
    pub(crate) fn commit(&mut self, offsets: Position) -> Result<()> {
        self.outlet.loader.call(move |tables| tables.commit(&offsets))
    }

    pub(crate) fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        wait(&self.outlet.stop, work)
    }
}

/// Runs `work` on this blocking thread, unless the pipe is stopped first.
pub(crate) fn wait<T>(stop: &CancellationToken, work: impl Future<Output = T>) -> Result<T> {
    Handle::current().block_on(stop.run_until_cancelled(work)).ok_or(Error::Interrupted)
}
