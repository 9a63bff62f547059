//! This module computes a whole query with DataFusion, on all cores, spilling to disk where it must.

mod expression;
mod lowering;
mod memory;
mod scan;
mod turns;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waldelta_writer::{Version, WriterError};

pub(crate) use self::lowering::GIVEN;
use self::lowering::Lowering;
use self::memory::SharedMemory;
use self::scan::Sizing;
use self::turns::{Turn, Turns};
use crate::error::{Error, Result};
use crate::plan::{Input, Rel, SortKey};
use crate::values::{Batch, Var};

/// A query of no more rows does not wait for its turn.
const FEW_ROWS: u64 = 100_000;
/// A sort merges no more of its spilled files at once. With no bound, it would take all the memory for that.
const FILES_MERGED_AT_ONCE: usize = 8;

/// The tables' versions, and the time, at which a query is answered.
#[derive(Clone, Default)]
pub(crate) struct Moment {
    pub(crate) versions: BTreeMap<Input, Arc<Version>>,
    /// Microseconds since 1970.
    pub(crate) now: i64,
}

impl Moment {
    pub(crate) fn version(&self, input: &Input) -> Result<&Arc<Version>> {
        self.versions.get(input).ok_or_else(|| Error::Engine(format!("{input:?} is not open")))
    }
}

/// Bounds one refresh or query in time, and counts what it reads.
#[derive(Clone)]
pub(crate) struct Effort {
    deadline: Instant,
    timeout: Duration,
    stop: CancellationToken,
    pub(crate) rows_read: Arc<AtomicU64>,
}

impl Effort {
    pub(crate) fn new(
        timeout: Duration,
        stop: CancellationToken,
        rows_read: Arc<AtomicU64>,
    ) -> Self {
        rows_read.store(0, Relaxed);
        Self {
            deadline: Instant::now() + timeout.min(Duration::from_secs(1 << 30)),
            timeout,
            stop,
            rows_read,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        match () {
            _ if self.stop.is_cancelled() => Err(Error::Interrupted),
            _ if Instant::now() >= self.deadline => Err(Error::Timeout(self.timeout)),
            _ => Ok(()),
        }
    }

    fn block_on<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.check()?;
        let bounded = self.stop.run_until_cancelled(tokio::time::timeout_at(self.deadline, work));
        let result = Handle::current().block_on(bounded).ok_or(Error::Interrupted)?;
        result.unwrap_or(Err(Error::Timeout(self.timeout)))
    }
}

/// Hash joins are quicker, and only sorted ones can spill.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Joins {
    Hashed,
    Sorted,
}

pub(crate) struct Request<'a> {
    pub(crate) rel: &'a Rel,
    pub(crate) order: &'a [SortKey],
    pub(crate) moment: &'a Moment,
    pub(crate) joins: Joins,
    /// The rows of the work table [`GIVEN`].
    pub(crate) given: Option<Batch>,
}

/// Holds the memory that all queries share.
pub(crate) struct Executor {
    runtime: Arc<RuntimeEnv>,
    cores: usize,
    memory: usize,
    spill_directory: PathBuf,
    turns: Turns,
}

fn runtime(memory: Arc<dyn MemoryPool>, spill_directory: &Path) -> Result<Arc<RuntimeEnv>> {
    let builder = RuntimeEnvBuilder::new()
        .with_memory_pool(memory)
        .with_temp_file_path(spill_directory)
        .with_max_temp_directory_size(u64::MAX)
        .with_max_spill_merge_fan_in(FILES_MERGED_AT_ONCE);
    Ok(builder.build_arc()?)
}

impl Executor {
    pub(crate) fn new(memory: usize, spill_directory: PathBuf) -> Result<Self> {
        let unusable =
            |reason: String| WriterError::Cache { path: spill_directory.clone(), reason };
        std::fs::create_dir_all(&spill_directory).map_err(|error| unusable(error.to_string()))?;
        let runtime = runtime(Arc::new(SharedMemory::new(memory)), &spill_directory)?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            runtime,
            cores: cores.min(memory >> 26).max(1),
            memory,
            spill_directory,
            turns: Turns::default(),
        })
    }

    pub(crate) fn reserve(&self) -> MemoryReservation {
        MemoryConsumer::new("incremental refresh").register(&self.runtime.memory_pool)
    }

    /// Call on a blocking thread.
    pub(crate) fn run(&self, request: Request<'_>, effort: &Effort) -> Result<Batches> {
        let rows = request
            .rel
            .scans()
            .map(|scan| request.moment.version(&scan.input).map_or(0, |version| version.rows()));
        let turn = if rows.sum::<u64>() > FEW_ROWS { Some(self.turns.take(effort)?) } else { None };
        let partitions = match request.joins {
            // DataFusion plans no sorted join for a single partition.
            Joins::Sorted => self.cores.max(2),
            Joins::Hashed if request.given.is_some() => 1,
            Joins::Hashed => self.cores,
        };
        let mut config = SessionConfig::new()
            .with_target_partitions(partitions)
            .with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.optimizer.prefer_hash_join = request.joins == Joins::Hashed;
        options.optimizer.enable_dynamic_filter_pushdown = false;
        options.optimizer.enable_join_dynamic_filter_pushdown = false;
        options.optimizer.enable_topk_dynamic_filter_pushdown = false;
        options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
        options.execution.skip_physical_aggregate_schema_check = true;
        // A sort asks for this at its first row, and fails if other sorts have filled the memory by then.
        options.execution.sort_spill_reservation_bytes = 0;
        let batch_rows = (self.memory >> 15).clamp(256, 8192);
        config = config.with_batch_size(batch_rows);
        let mut runtime = self.runtime.clone();
        // Somebody may have emptied the cache, with the folder for spills.
        if !self.spill_directory.exists() && std::fs::create_dir_all(&self.spill_directory).is_ok()
            || !runtime.disk_manager.temp_dir_paths().iter().all(|it| it.exists())
        {
            runtime = self::runtime(runtime.memory_pool.clone(), &self.spill_directory)?;
        }
        let state =
            SessionStateBuilder::new().with_config(config).with_runtime_env(runtime).build();
        let sizing = Sizing { partitions, batch_bytes: (self.memory / 64 / partitions).max(1) };
        let plan = Lowering::new(&request, effort, sizing).sorted(request.rel, request.order)?;
        let stream = effort.block_on(async {
            let plan =
                DefaultPhysicalPlanner::default().create_physical_plan(&plan, &state).await?;
            Ok(execute_stream(plan, state.task_ctx())?)
        })?;
        Ok(Batches {
            stream,
            vars: request.rel.columns(),
            effort: effort.clone(),
            turn,
            is_last_resort: request.joins == Joins::Sorted,
        })
    }
}

/// A query's result, as it is computed.
pub(crate) struct Batches {
    stream: SendableRecordBatchStream,
    vars: Vec<Var>,
    effort: Effort,
    turn: Option<Turn>,
    is_last_resort: bool,
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.effort.block_on(async { Ok(self.stream.try_next().await?) }).transpose()?;
        let next = next.map_err(|error| match error {
            Error::Memory
                if self.is_last_resort && self.turn.as_ref().is_some_and(Turn::has_company) =>
            {
                Error::Waiting(
                    "other refreshes hold the memory that it needs. Raising sql.memory would help"
                        .into(),
                )
            }
            other => other,
        });
        Some(next.map(|batch| Batch::of(&self.vars, batch.columns().to_vec(), batch.num_rows())))
    }
}
