//! Routine maintenance of a dynamic table and its hidden tables, which runs while later refreshes commit.
//!
//! It is planned from the writers and done without them, and its compactions are then brought back. Only one
//! lot of chores runs at a time.

use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use waldelta_writer::{Compacted, Compaction, Effort as Thoroughness, WriterError};

use super::stage_table::StageTable;
use super::upkeep::Tidying;
use crate::error::{Error, Result};
use crate::full::Effort;

const VACUUM_EVERY: Duration = Duration::from_secs(3600);

/// Something that is of use only while one stage's writer stays open.
struct ForWriter<T> {
    stage: usize,
    closed: CancellationToken,
    what: T,
}

type Outcomes = Vec<ForWriter<Result<Compacted, WriterError>>>;

pub(crate) struct Chores {
    planned: Vec<ForWriter<(Tidying, Option<Compaction>)>>,
    outcomes: Sender<Outcomes>,
}

impl Chores {
    /// Call without holding the refresher, which may be waiting for the outcome. A checkpoint or a vacuum that
    /// fails goes to `warn`, and holds no compaction up.
    pub(crate) fn run(self, effort: &Effort, is_writer: &dyn Fn() -> bool, warn: &dyn Fn(Error)) {
        let mut outcomes = Vec::new();
        for ForWriter { stage, closed, what: (tidying, compaction) } in self.planned {
            let is_cancelled = || closed.is_cancelled() || effort.check().is_err();
            match tidying.run(Thoroughness::Routine, &is_cancelled, is_writer) {
                Ok(_) | Err(WriterError::Abandoned) => {}
                Err(error) => warn(error.into()),
            }
            if let Some(what) = compaction.map(|it| it.run(is_cancelled)) {
                outcomes.push(ForWriter { stage, closed, what });
            }
        }
        let _ = self.outcomes.send(outcomes);
    }
}

/// Knows which chores are due, and whether some are running.
#[derive(Default)]
pub(super) struct Routine {
    /// When the last vacuum ended. None before the first, and while one runs.
    vacuumed: Option<Instant>,
    running: Option<Receiver<Outcomes>>,
}

impl Routine {
    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Call while none are running.
    pub(super) fn plan(
        &mut self,
        tables: &mut [StageTable],
        retention: Duration,
    ) -> Result<Option<Chores>> {
        let period = (retention / 2).clamp(Duration::from_secs(1), VACUUM_EVERY);
        let vacuums = self.vacuumed.is_none_or(|last| last.elapsed() > period);
        let mut planned = Vec::new();
        for (stage, table) in tables.iter_mut().enumerate() {
            let (destination, closed) = (table.source.destination.clone(), table.closed());
            let writer = table.writer().filter(|it| vacuums || it.needs_maintenance());
            let Some((writer, closed)) = writer.zip(closed) else { continue };
            let tidying = Tidying::plan(destination, writer, vacuums);
            let compaction =
                writer.plan_compaction(Thoroughness::Routine).inspect_err(|_| table.close())?;
            planned.push(ForWriter { stage, closed, what: (tidying, compaction) });
        }
        if planned.is_empty() {
            return Ok(None);
        }
        let (outcomes, receiver) = channel();
        (self.running, self.vacuumed) = (Some(receiver), self.vacuumed.filter(|_| !vacuums));
        Ok(Some(Chores { planned, outcomes }))
    }

    /// Commits the compactions of chores that have ended. With `waits`, it lets running ones end first.
    pub(super) fn finish(&mut self, tables: &mut [StageTable], waits: bool) -> Result<()> {
        let outcomes = match self.running.as_ref().map(|it| (it.try_recv(), it)) {
            Some((Ok(outcomes), _)) => outcomes,
            Some((Err(_), running)) if waits => running.recv().unwrap_or_default(),
            Some((Err(TryRecvError::Disconnected), _)) => Vec::new(),
            Some((Err(TryRecvError::Empty), _)) | None => return Ok(()),
        };
        (self.running, self.vacuumed) = (None, self.vacuumed.or(Some(Instant::now())));
        let mut failure = None;
        for outcome in outcomes.into_iter().filter(|it| !it.closed.is_cancelled()) {
            let table = &mut tables[outcome.stage];
            let result = match (outcome.what, table.writer()) {
                (Ok(compacted), Some(writer)) => writer.finish_compaction(compacted).err(),
                (Ok(_) | Err(WriterError::Abandoned), _) => None,
                (Err(error), _) => Some(error),
            };
            failure = result.inspect(|_| table.close()).or(failure);
        }
        failure.map_or(Ok(()), |error| Err(error.into()))
    }
}
