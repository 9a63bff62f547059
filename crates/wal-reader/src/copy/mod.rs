//! Reads tables as they were at one LSN, in parallel ranges of pages.
//!
//! The snapshot comes from a temporary slot, which is what ties it to an LSN. It is handed on to a
//! plain transaction at once, so that the slot holds back no WAL while tables are read.

mod binary;
mod reader;
mod text;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use binary::split_binary_row;
use futures::future::try_join_all;
pub use reader::{Progress, RowReader, Throttle};
pub use text::split_row;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Lsn, Storage, TableDef, quote_identifier, quote_literal};

use crate::connection::Wire;
use crate::{Replication, Server, SourceError, Sql, Table};

const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
/// A table gets another worker for each this many bytes.
const BYTES_PER_WORKER: u64 = 16 << 20;
/// Keeps each statement short enough that silence means a dead connection.
const PAGES_PER_STATEMENT: u64 = 1 << 16;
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

/// A worker's connection, which holds a lock on the table.
struct Locked {
    wire: Wire,
    /// Of the longest partition.
    pages: u64,
    bytes: u64,
    /// An estimate.
    rows: u64,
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

    /// Runs `work` on blocking threads, each with a share of the table's rows, and returns the
    /// results in the table's order. It gives way as soon as its lock makes another process wait:
    /// all the application's queries would queue behind that one.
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
        let _first_worker = self.free_workers.acquire().await;
        let pids = Mutex::new(Vec::new());
        let blocked_pid = tokio::select! {
            read = self.read_in_parallel(table, progress, &pids, Arc::new(work)) => return read,
            waiter = self.waiter(&pids) => waiter?,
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
        progress: &Arc<Progress>,
        pids: &Mutex<Vec<i32>>,
        work: Arc<impl Fn(&mut RowReader) -> Result<T, E> + Send + Sync + 'static>,
    ) -> Result<Vec<T>, E>
    where
        T: Send + 'static,
        E: From<SourceError> + Send + 'static,
    {
        let Locked { mut wire, pages, bytes, rows } = self.lock(&table.definition, pids).await?;
        progress.expected_rows.fetch_add(rows.max(1), Relaxed);
        let select = select(&mut wire, table).await?;
        let most = if table.may_select_ctid { self.workers as u64 } else { 1 };
        let wanted = (bytes / BYTES_PER_WORKER).min(pages).min(most);
        let more: Vec<_> =
            (1..wanted).map_while(|_| self.free_workers.try_acquire().ok()).collect();
        let others = try_join_all(more.iter().map(|_| self.lock(&table.definition, pids))).await?;
        let wires = std::iter::once(wire).chain(others.into_iter().map(|locked| locked.wire));

        let (cancelled, workers) = (CancellationToken::new(), more.len() as u64 + 1);
        let _stop_workers = cancelled.drop_guard_ref();
        let shares = wires.zip(0..).map(|(wire, worker)| {
            let mut reader = RowReader {
                wire,
                statements: match table.may_select_ctid {
                    true => statements(
                        &select,
                        pages * worker / workers..pages * (worker + 1) / workers,
                    ),
                    false => vec![select.clone()],
                },
                running: false,
                progress: progress.clone(),
                width: table.definition.columns.len(),
                throttle: self.throttle.clone(),
                cancelled: cancelled.clone(),
            };
            let work = work.clone();
            async move {
                let joined = tokio::task::spawn_blocking(move || {
                    work(&mut reader).map(|result| (result, reader))
                });
                let (result, RowReader { mut wire, .. }) =
                    joined.await.map_err(|_| SourceError::Cancelled)??;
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

    /// TRUNCATE and rewriting ALTERs are not MVCC-safe: afterwards the snapshot finds the table
    /// empty. So once an empty query has locked it, its files must still be the snapshot's.
    async fn lock(&self, table: &TableDef, pids: &Mutex<Vec<i32>>) -> Result<Locked, SourceError> {
        let mut wire = self.connect().await?;
        locked(pids).push(wire.pid);
        let files: Vec<String> = match &table.storage {
            Storage::Heap { relfilenode } => vec![format!("({}, {relfilenode})", table.oid)],
            Storage::Partitioned(all) => {
                all.iter().map(|p| format!("({}, {})", p.oid, p.relfilenode)).collect()
            }
        };
        let check = format!(
            "SELECT FROM {} LIMIT 0;
             SELECT {}::regclass::oid = {} AND bool_and(coalesce(pg_relation_filenode(rel::oid), 0) = file::oid),
                 coalesce(max(pg_relation_size(rel::oid)), 0) / current_setting('block_size')::int,
                 coalesce(sum(pg_table_size(rel::oid)), 0),
                 coalesce(sum(pg_relation_size(rel::oid) / current_setting('block_size')::int
                     * coalesce((SELECT reltuples / relpages FROM pg_class WHERE oid = rel::oid AND relpages > 0), 50)), 0)::int8
             FROM (VALUES {}) files (rel, file)",
            from(table),
            quote_literal(&table.name.to_sql()),
            table.oid,
            [files, vec!["(0, 0)".into()]].concat().join(","),
        );
        let [unchanged, pages, bytes, rows] =
            wire.query_row(&check).await.map_err(|error| match error.code() {
                Some("42P01" | "3F000") => SourceError::TableChanged,
                _ => error,
            })?;
        match (unchanged.as_str(), pages.parse(), bytes.parse()) {
            ("t", Ok(pages), Ok(bytes)) => {
                Ok(Locked { wire, pages, bytes, rows: rows.parse().unwrap_or(0) })
            }
            _ => Err(SourceError::TableChanged),
        }
    }

    /// Returns a process that waits for a lock of one of `pids`, once there is one.
    async fn waiter(&self, pids: &Mutex<Vec<i32>>) -> Result<i32, SourceError> {
        let query = "SELECT pid FROM pg_locks WHERE CASE WHEN NOT granted AND locktype = 'relation'
                     THEN pid <> ALL ($1) AND pg_blocking_pids(pid) && $1 ELSE false END";
        loop {
            tokio::time::sleep(LOOK_FOR_WAITERS).await;
            let ours = locked(pids).clone();
            if let Some(pid) = self.sql.values(query, &[&ours]).await?.pop() {
                return Ok(pid);
            }
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn from(table: &TableDef) -> String {
    let only = if matches!(table.storage, Storage::Heap { .. }) { "ONLY " } else { "" };
    format!("{only}{}", table.name.to_sql())
}

/// The query for the published rows and columns, ending in a condition.
async fn select(wire: &mut Wire, table: &Table) -> Result<String, SourceError> {
    let [filter] = match table.row_filter {
        Some(listing) => {
            let query = format!(
                "SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel WHERE oid = {listing}"
            );
            wire.query_row(&query).await?
        }
        None => ["true".into()],
    };
    let condition = table.condition.as_deref().unwrap_or("true");
    let columns: Vec<_> =
        table.definition.columns.iter().map(|column| quote_identifier(&column.name)).collect();
    Ok(format!(
        "SELECT {} FROM {} WHERE ({filter}) AND ({condition})",
        columns.join(", "),
        from(&table.definition)
    ))
}

/// Last first. Pages added after the table was locked hold no row that the snapshot sees.
fn statements(select: &str, pages: std::ops::Range<u64>) -> Vec<String> {
    let copy = |start: u64| {
        let end = pages.end.min(start + PAGES_PER_STATEMENT);
        format!("{select} AND ctid >= '({start},0)' AND ctid < '({end},0)'")
    };
    let mut all: Vec<_> = pages.clone().step_by(PAGES_PER_STATEMENT as usize).map(copy).collect();
    all.reverse();
    all
}
