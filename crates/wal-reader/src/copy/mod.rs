//! Reads tables as they were at one LSN, in parallel ranges of pages.
//!
//! The snapshot comes from a temporary slot, which is what ties it to an LSN. It is handed on to a
//! plain transaction at once, so that the slot holds back no WAL while tables are read.

mod access;
mod binary;
mod reader;
mod share;
mod text;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use binary::split_binary_row;
use futures::future::try_join_all;
pub use reader::{Progress, RowReader, Throttle};
pub use share::Task;
pub use text::split_row;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Lsn, Oid, quote_literal};

use self::reader::{has_brief_locks, statement_time};
use self::share::Share;
use crate::connection::Wire;
use crate::{Replication, Server, SourceError, Sql, Table};

const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
/// A table gets another worker for each this many bytes.
const BYTES_PER_WORKER: u64 = 16 << 20;
const PAGE_BYTES: u64 = 8192;
/// What a first statement reads, unless the throttle calls for less.
const FIRST_STATEMENT_BYTES: u64 = 2 << 20;
const LOOK_FOR_WAITERS: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
pub struct CopyLimits {
    /// Connections that read at once, over all tables.
    pub workers: usize,
    pub bytes_per_second: Option<u64>,
}

pub struct Snapshot {
    /// The snapshot holds exactly the transactions that end at or before this.
    pub lsn: Lsn,
    /// By the source's clock, in microseconds since 1970. All that it holds was committed by then.
    pub time: i64,
    /// A transaction in the snapshot: catalog queries here see tables as they then were.
    pub sql: Sql,
    exported: String,
    workers: usize,
    free_workers: Semaphore,
    throttle: Option<Arc<Throttle>>,
    idle: Mutex<Vec<Wire>>,
}

/// How large a leaf is. Pages that are added after the snapshot hold no row that it sees.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub leaf: Oid,
    pub pages: u64,
    /// With its out-of-line values.
    pub bytes: u64,
    /// An estimate.
    pub rows: u64,
}

impl Extent {
    pub fn task(&self) -> Task {
        Task::Pages { leaf: self.leaf, pages: 0..self.pages }
    }
}

impl Snapshot {
    pub async fn take(server: &Server, limits: CopyLimits) -> Result<Snapshot, SourceError> {
        let throttle = limits.bytes_per_second.map(|rate| Throttle::new(rate).into());
        Self::take_with(server, limits.workers, throttle, &|_| {}).await
    }

    /// Snapshots can share a `throttle`. While this waits for open transactions, it keeps giving
    /// `not_before` an LSN that the snapshot will be later than.
    pub async fn take_with(
        server: &Server,
        workers: usize,
        throttle: Option<Arc<Throttle>>,
        not_before: &(dyn Fn(Lsn) + Sync),
    ) -> Result<Snapshot, SourceError> {
        let (sql, mut replication) = tokio::try_join!(server.sql(), Replication::connect(server))?;
        let (lsn, name) = replication.export_snapshot(&sql, not_before).await?;
        sql.run(&format!("{BEGIN}; SET TRANSACTION SNAPSHOT {}", quote_literal(&name))).await?;
        let exported = sql.value("SELECT pg_export_snapshot()", &[]).await?;
        let time = sql.clock().await?;
        replication.close().await;
        Ok(Snapshot {
            lsn,
            time,
            sql,
            exported,
            workers,
            free_workers: Semaphore::new(workers),
            throttle,
            idle: Mutex::default(),
        })
    }

    /// It holds a lock on each leaf only for a moment.
    pub async fn measure(
        &self,
        table: &Table,
        leaves: Vec<Oid>,
    ) -> Result<Vec<Extent>, SourceError> {
        let readable = Vec::from_iter(
            leaves.into_iter().filter_map(|leaf| Some((leaf, table.readable.get(&leaf)?))),
        );
        let files = readable.iter().flat_map(|(leaf, it)| {
            it.files.iter().map(move |(oid, file)| format!("({leaf}, {oid}, {file}), "))
        });
        // A leaf that has another file since the snapshot may seem to have no page, and is then not even locked.
        let query = format!(
            "SELECT coalesce(string_agg(concat_ws(' ', leaf, pages, bytes, tuples, is_same), ' '), '') FROM (
                SELECT leaf, sum(pages) pages, sum(pg_table_size(rel::oid)) bytes, sum(pages * coalesce(
                    (SELECT reltuples / relpages FROM pg_class WHERE oid = rel::oid AND relpages > 0), 50))::int8 tuples,
                    bool_and(pg_relation_filenode(rel::oid) IS NOT DISTINCT FROM file::oid)::int is_same
                FROM (SELECT *, pg_relation_size(rel::oid) / current_setting('block_size')::int pages
                    FROM (VALUES {}(0, 0, 0)) files (leaf, rel, file) WHERE rel <> 0 OFFSET 0) sizes GROUP BY leaf) leaves",
            String::from_iter(files)
        );
        let _worker = self.free_workers.acquire().await;
        let mut wire = self.connect().await?;
        let [sizes] = wire.query_row(&query).await?;
        locked(&self.idle).push(wire);
        let numbers = Vec::from_iter(
            sizes.split_whitespace().filter_map(|number| number.parse::<u64>().ok()),
        );
        let extent = |&[leaf, pages, bytes, rows, is_same]: &[u64; 5]| {
            let (leaf, readable) =
                table.readable.get_key_value(&(leaf as Oid)).filter(|_| is_same == 1)?;
            Some(Extent {
                leaf: *leaf,
                pages: if readable.has_pages { pages } else { 1 },
                bytes,
                rows,
            })
        };
        let extents: Option<Vec<_>> = numbers.as_chunks().0.iter().map(extent).collect();
        let mut extents = extents
            .filter(|_| numbers.len() == readable.len() * 5)
            .ok_or(SourceError::TableChanged)?;
        extents.sort_by_key(|extent| extent.leaf);
        Ok(extents)
    }

    /// As [`Snapshot::read_tasks`], for all of the table.
    pub async fn read<T, E>(
        &self,
        table: &Table,
        progress: &Arc<Progress>,
        work: impl Fn(&mut RowReader) -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<Vec<T>, E>
    where
        T: Send + 'static,
        E: From<SourceError> + Send + 'static,
    {
        let extents = self.measure(table, table.leaves().collect()).await?;
        progress
            .expected_rows
            .fetch_add(extents.iter().map(|it| it.rows).sum::<u64>().max(1), Relaxed);
        self.read_tasks(table, extents.iter().map(Extent::task).collect(), &extents, progress, work)
            .await
    }

    /// Runs `work` on blocking threads, each with a share of the tasks, and returns the results in their
    /// order. It gives way once its lock makes another process wait: all the application's queries would
    /// queue behind that one.
    pub async fn read_tasks<T, E>(
        &self,
        table: &Table,
        tasks: Vec<Task>,
        extents: &[Extent],
        progress: &Arc<Progress>,
        work: impl Fn(&mut RowReader) -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<Vec<T>, E>
    where
        T: Send + 'static,
        E: From<SourceError> + Send + 'static,
    {
        let _first_worker = self.free_workers.acquire().await;
        let (pages, bytes) =
            extents.iter().fold((0, 0), |(pages, bytes), it| (pages + it.pages, bytes + it.bytes));
        let (size, page_bytes) =
            (tasks.iter().map(Task::size).sum::<u64>(), (bytes / pages.max(1)).max(PAGE_BYTES));
        let wanted = (size * page_bytes / BYTES_PER_WORKER).min(size).min(self.workers as u64);
        let more: Vec<_> =
            (1..wanted).map_while(|_| self.free_workers.try_acquire().ok()).collect();
        let workers = more.len() as u64 + 1;
        let throttled = self
            .throttle
            .as_ref()
            .map(|it| it.rate() as f64 * statement_time(table).as_secs_f64() / 2.0);
        let first =
            throttled.map_or(u64::MAX, |bytes| bytes as u64 / workers).min(FIRST_STATEMENT_BYTES);
        let (shares, pids) =
            (Share::divide(tasks, workers, first / page_bytes), Mutex::new(Vec::new()));
        let blocked_pid = tokio::select! {
            read = self.read_in_parallel(table, shares, progress, &pids, Arc::new(work)) => return read,
            waiter = self.waiter(&pids, has_brief_locks(table)) => waiter?,
        };
        // From outside, since a worker may be stuck writing to the lake.
        let ours = locked(&pids).clone();
        self.sql
            .query("SELECT pg_terminate_backend(pid) FROM unnest($1::int[]) pid", &[&ours])
            .await?;
        Err(SourceError::GaveWay { blocked_pid }.into())
    }

    async fn read_in_parallel<T, E>(
        &self,
        table: &Table,
        shares: Vec<Share>,
        progress: &Arc<Progress>,
        pids: &Mutex<Vec<i32>>,
        work: Arc<impl Fn(&mut RowReader) -> Result<T, E> + Send + Sync + 'static>,
    ) -> Result<Vec<T>, E>
    where
        T: Send + 'static,
        E: From<SourceError> + Send + 'static,
    {
        let wires = try_join_all(shares.iter().map(|_| self.connect())).await?;
        locked(pids).extend(wires.iter().map(|wire| wire.pid));
        let (cancelled, table) = (CancellationToken::new(), Arc::new(table.clone()));
        let _stop_workers = cancelled.drop_guard_ref();
        let shares = wires.into_iter().zip(shares).map(|(wire, share)| {
            let (progress, throttle) = (progress.clone(), self.throttle.clone());
            let mut reader =
                RowReader::new(wire, table.clone(), share, progress, throttle, cancelled.clone());
            let work = work.clone();
            async move {
                let joined = tokio::task::spawn_blocking(move || {
                    work(&mut reader).map(|result| (result, reader))
                });
                let (result, reader) = joined.await.map_err(|_| SourceError::Cancelled)??;
                let mut wire = reader.into_wire();
                locked(pids).retain(|&pid| pid != wire.pid);
                wire.query("ROLLBACK TO unlocked").await?;
                locked(&self.idle).push(wire);
                Ok::<T, E>(result)
            }
        });
        try_join_all(shares.collect::<Vec<_>>()).await
    }

    async fn connect(&self) -> Result<Wire, SourceError> {
        let idle = locked(&self.idle).pop();
        if let Some(wire) = idle {
            return Ok(wire);
        }
        let mut wire = self.sql.server.wire(false).await?;
        let settings = "SET enable_seqscan = off; SET enable_tidscan = on; SET max_parallel_workers_per_gather = 0;
                        SET lock_timeout = '10s'";
        wire.query(settings).await?;
        let snapshot = quote_literal(&self.exported);
        wire.query(&format!("{BEGIN}; SET TRANSACTION SNAPSHOT {snapshot}; SAVEPOINT unlocked"))
            .await?;
        Ok(wire)
    }

    /// Returns a process that waits for a lock of one of `pids`, once there is one. Where locks are brief, it
    /// must have waited for longer than one statement should take.
    async fn waiter(&self, pids: &Mutex<Vec<i32>>, are_brief: bool) -> Result<i32, SourceError> {
        let query = "SELECT pid FROM pg_locks WHERE CASE WHEN NOT granted AND locktype = 'relation'
                     THEN pid <> ALL ($1) AND pg_blocking_pids(pid) && $1 ELSE false END";
        let mut before = Vec::new();
        loop {
            tokio::time::sleep(LOOK_FOR_WAITERS).await;
            let ours = locked(pids).clone();
            let waiting: Vec<i32> = self.sql.values(query, &[&ours]).await?;
            if let Some(&pid) = waiting.iter().find(|pid| !are_brief || before.contains(*pid)) {
                return Ok(pid);
            }
            before = waiting;
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
