//! Runs the work of the tables' writers: one job at a time for each table, and the tables side by side.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use waldelta_model::{LsnRange, TableDef};
use waldelta_writer::{Changes, Counts, Head, StagedCopy, TableWriter, WriterError};

use super::TableId;
use crate::lifecycle::BatchNumber;
use crate::runtime::blocking;

/// Batches and maintenance take turns at a table's writer. Lock it only on blocking threads.
#[derive(Clone)]
pub(crate) struct SharedWriter(Arc<Mutex<TableWriter>>);

impl SharedWriter {
    pub(crate) fn new(writer: TableWriter) -> Self {
        Self(Arc::new(Mutex::new(writer)))
    }

    /// A writer that a panic interrupted refuses further work by itself.
    pub(crate) fn lock(&self) -> MutexGuard<'_, TableWriter> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each kind of job has threads of its own, so that long ones do not keep the short ones waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pool {
    /// The batches of tables that are up to date.
    Batches,
    Openings,
    /// Copies and replays.
    Rebuilds,
}

const JOBS_IN_A_POOL: usize = 8;

pub(crate) enum Outcome {
    /// The flag is that of [`TableWriter::resume_migrated`].
    Opened(Box<TableWriter>, bool),
    /// See [`crate::copy::Rebuild::stage`].
    CopyStaged(Box<TableWriter>, Option<StagedCopy>),
    Staged,
    Committed(Committed),
}

/// Which batch a commit is for, and what the table then was.
pub(crate) struct CommitPlan {
    pub(crate) batch: BatchNumber,
    pub(crate) range: LsnRange,
    pub(crate) definition: Arc<TableDef>,
    /// See [`super::StreamingTable::revision`].
    pub(crate) revision: u64,
}

pub(crate) struct Committed {
    pub(crate) plan: CommitPlan,
    pub(crate) head: Head,
    pub(crate) needs_maintenance: bool,
    pub(crate) counts: Counts,
    pub(crate) took: Duration,
}

/// Changes on their way to a writer.
pub(crate) struct Write {
    pub(super) writer: SharedWriter,
    pub(super) changes: Vec<Changes>,
    pub(super) bytes: usize,
    pub(super) insert_replaces: bool,
    pub(super) commit: Option<CommitPlan>,
}

impl Write {
    fn run(self) -> Result<Outcome, WriterError> {
        let (started, mut writer) = (Instant::now(), self.writer.lock());
        if self.insert_replaces {
            writer.insert_replaces();
        }
        for changes in self.changes {
            writer.stage(changes)?;
        }
        let Some(plan) = self.commit else { return Ok(Outcome::Staged) };
        Ok(Outcome::Committed(Committed {
            head: writer.commit(plan.range)?,
            plan,
            needs_maintenance: writer.needs_maintenance(),
            counts: writer.take_counts(),
            took: started.elapsed(),
        }))
    }
}

/// A table as it was when a job was started for it. Once it has lost that writer, it has another generation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation {
    pub(crate) table: TableId,
    pub(super) number: u64,
}

pub(crate) struct Done {
    pub(crate) of: Generation,
    pub(crate) result: Result<Outcome, WriterError>,
}

/// Counts jobs in the order in which they were given.
pub(crate) type Ticket = u64;

type Work = Box<dyn FnOnce() -> Result<Outcome, WriterError> + Send>;

struct Job {
    ticket: Ticket,
    of: Generation,
    pool: Pool,
    /// The memory of its changes, if that counts towards the batches'.
    bytes: usize,
    /// None once it runs.
    work: Option<Work>,
}

pub(crate) struct Writes {
    /// For each table that has jobs: the one that runs, and then those that wait.
    lanes: HashMap<TableId, VecDeque<Job>>,
    running: JoinSet<Done>,
    pools: [Arc<Semaphore>; 3],
    next_ticket: Ticket,
    bytes: usize,
    batch_jobs: usize,
}

impl Default for Writes {
    fn default() -> Self {
        Self {
            lanes: HashMap::default(),
            running: JoinSet::new(),
            pools: std::array::from_fn(|_| Semaphore::new(JOBS_IN_A_POOL).into()),
            next_ticket: 0,
            bytes: 0,
            batch_jobs: 0,
        }
    }
}

impl Writes {
    /// How many jobs the table has.
    pub(crate) fn depth(&self, table: TableId) -> usize {
        self.lanes.get(&table).map_or(0, VecDeque::len)
    }

    pub(crate) fn is_busy(&self, table: TableId) -> bool {
        self.lanes.contains_key(&table)
    }

    /// The memory of the batches' changes that are being written.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_writing_batches(&self) -> bool {
        self.batch_jobs > 0
    }

    /// Every job so far is before this.
    pub(crate) fn ticket(&self) -> Ticket {
        self.next_ticket
    }

    /// Whether the table's jobs before `ticket` have all been reported.
    pub(crate) fn has_passed(&self, table: TableId, ticket: Ticket) -> bool {
        self.lanes.get(&table).and_then(VecDeque::front).is_none_or(|job| job.ticket >= ticket)
    }

    /// Whether that is so for all tables.
    pub(crate) fn have_all_passed(&self, ticket: Ticket) -> bool {
        self.lanes.keys().all(|&table| self.has_passed(table, ticket))
    }

    /// For a table's share of a batch.
    pub(crate) fn write_batch(&mut self, of: Generation, pool: Pool, write: Write) {
        self.add(of, pool, write.bytes, Box::new(|| write.run()));
    }

    /// For changes from a spool, whose memory the replay itself limits.
    pub(crate) fn write_replayed(&mut self, of: Generation, write: Write) {
        self.run(of, Pool::Rebuilds, || write.run());
    }

    pub(crate) fn run(
        &mut self,
        of: Generation,
        pool: Pool,
        work: impl FnOnce() -> Result<Outcome, WriterError> + Send + 'static,
    ) {
        self.add(of, pool, 0, Box::new(work));
    }

    fn add(&mut self, of: Generation, pool: Pool, bytes: usize, work: Work) {
        let job = Job { ticket: self.next_ticket, of, pool, bytes, work: Some(work) };
        self.next_ticket += 1;
        self.bytes += bytes;
        self.batch_jobs += usize::from(pool == Pool::Batches);
        self.lanes.entry(of.table).or_default().push_back(job);
        self.start_first(of.table);
    }

    fn start_first(&mut self, table: TableId) {
        let Some(job) = self.lanes.get_mut(&table).and_then(VecDeque::front_mut) else {
            self.lanes.remove(&table);
            return;
        };
        if let Some(work) = job.work.take() {
            let (of, pool) = (job.of, self.pools[job.pool as usize].clone());
            self.running.spawn(async move {
                let result = match pool.acquire().await {
                    Ok(_thread) => blocking(work).await,
                    Err(_) => Err(WriterError::Abandoned),
                };
                Done { of, result }
            });
        }
    }

    fn finish(&mut self, done: Done) -> Done {
        if let Some(job) = self.lanes.get_mut(&done.of.table).and_then(VecDeque::pop_front) {
            self.bytes -= job.bytes;
            self.batch_jobs -= usize::from(job.pool == Pool::Batches);
        }
        self.start_first(done.of.table);
        done
    }

    /// None if no job is left. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<Done> {
        // A task is never aborted, and `blocking` turns a panic into its result.
        let done = self.running.join_next().await?.ok()?;
        Some(self.finish(done))
    }

    /// A job that has ended already, if there is one.
    pub(crate) fn try_next(&mut self) -> Option<Done> {
        let done = self.running.try_join_next()?.ok()?;
        Some(self.finish(done))
    }

    /// Waits for the jobs that run, and starts no other.
    pub(crate) async fn abandon(mut self) {
        for pool in &self.pools {
            pool.close();
        }
        while self.running.join_next().await.is_some() {}
    }
}
