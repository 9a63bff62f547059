//! Replication connections and slots.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use waldelta_model::{Lsn, Oid, quote_identifier};

use crate::connection::{Wire, parse};
use crate::stream::Subscription;
use crate::{Server, SourceError, Sql, Stream};

const LOOK_FOR_BLOCKERS: Duration = Duration::from_millis(100);
/// A shorter wait for transactions is not worth a line in the log.
const REPORT_BLOCKERS_AFTER: Duration = Duration::from_secs(1);
const FOREVER: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Debug, Deserialize)]
pub struct Slot {
    pub plugin: Option<String>,
    pub database: Option<String>,
    pub in_this_database: bool,
    pub active: bool,
    pub temporary: bool,
    /// None while the slot is being created.
    pub confirmed: Option<Lsn>,
    /// Why the slot can no longer be read, if so.
    pub invalidated: Option<String>,
    pub retained_bytes: Option<u64>,
    /// How much more WAL may be written before the server gives the slot up. None if there is no limit.
    pub room_bytes: Option<u64>,
}

/// Which database of which cluster. A standby or a restored backup has its origin's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SystemIdentity {
    pub system_id: String,
    pub database_oid: Oid,
}

/// An SQL condition: one of the transactions in `xids`, an array of 32-bit ids, has this status. One that the
/// server has forgotten counts as aborted.
pub(crate) fn with_status(xids: &str, status: &str) -> String {
    format!(
        "EXISTS (SELECT FROM unnest({xids}::int8[]) xid, CAST(pg_snapshot_xmax(pg_current_snapshot())::text AS int8) near
                 WHERE coalesce(pg_xact_status((near + ((xid - near) << 32 >> 32))::text::xid8), 'aborted') = '{status}')"
    )
}

impl Sql {
    pub async fn identity(&self) -> Result<SystemIdentity, SourceError> {
        let query = "SELECT system_identifier::text AS system_id, oid::int8 AS database_oid
                     FROM pg_control_system(), pg_database WHERE datname = current_database()";
        self.records(query, &[]).await?.pop().ok_or(SourceError::Malformed("a result has no row"))
    }

    /// Has the primary write the record that creating a slot on a standby waits for. Without the
    /// privilege for that, the wait is up to 15 seconds.
    pub async fn hasten_standby_slot(&self) {
        let _ = self.run("SELECT pg_log_standby_snapshot()").await;
    }

    pub async fn slot(&self, name: &str) -> Result<Option<Slot>, SourceError> {
        let query = "SELECT plugin, database, database IS NOT DISTINCT FROM current_database() AS in_this_database,
                active, temporary, confirmed_flush_lsn AS confirmed,
                coalesce(to_jsonb(s) ->> 'invalidation_reason', CASE wal_status WHEN 'lost' THEN 'wal_removed' END)
                    AS invalidated,
                (pg_current_wal_lsn() - restart_lsn)::int8 AS retained_bytes,
                CASE WHEN safe_wal_size < 0 THEN 0 ELSE safe_wal_size END AS room_bytes
            FROM pg_replication_slots s WHERE slot_name = $1::text";
        Ok(self.records(query, &[&name]).await?.pop())
    }

    pub async fn drop_slot(&self, name: &str) -> Result<(), SourceError> {
        match self.query("SELECT pg_drop_replication_slot($1::text)::text", &[&name]).await {
            Err(error) if error.code() == Some("55006") => Err(SourceError::SlotInUse),
            dropped => dropped.map(drop),
        }
    }

    /// Whether any of these transactions or subtransactions has been rolled back.
    pub async fn is_any_aborted(&self, xids: &[i64]) -> Result<bool, SourceError> {
        self.value(&format!("SELECT {}", with_status("$1", "aborted")), &[&xids]).await
    }

    /// In microseconds since 1970.
    pub async fn clock(&self) -> Result<i64, SourceError> {
        self.value("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::int8", &[]).await
    }

    /// How far the WAL is flushed.
    pub async fn flushed_lsn(&self) -> Result<Lsn, SourceError> {
        parse(&self.value::<String>("SELECT pg_current_wal_flush_lsn()::text", &[]).await?)
    }

    /// Every commit so far, even an asynchronous one, ends at or before this.
    pub async fn inserted_lsn(&self) -> Result<Lsn, SourceError> {
        parse(&self.value::<String>("SELECT pg_current_wal_insert_lsn()::text", &[]).await?)
    }

    /// Commits a message into the stream. Whatever was committed before ends at or before the result.
    pub async fn emit_message(&self, prefix: &str, content: &str) -> Result<Lsn, SourceError> {
        let query = "SELECT pg_logical_emit_message(true, $1::text, $2::text)::text";
        parse(&self.value::<String>(query, &[&prefix, &content]).await?)
    }
}

impl Server {
    pub async fn timeline(&self) -> Result<u32, SourceError> {
        let mut replication = Replication::connect(self).await?;
        let timeline = replication.timeline().await;
        replication.close().await;
        timeline
    }
}

/// A replication connection that does not stream yet.
pub struct Replication {
    wire: Wire,
    server: Server,
}

impl Replication {
    pub async fn connect(server: &Server) -> Result<Self, SourceError> {
        let wire = server.wire(true).await.map_err(|error| match error.code() {
            Some("42501") => SourceError::Misconfigured {
                problem: format!("the role {} may not replicate", server.user()),
                fix: format!(
                    "Run: ALTER ROLE {} REPLICATION; (on RDS, grant it rds_replication)",
                    quote_identifier(server.user())
                ),
            },
            _ => error,
        })?;
        Ok(Self { wire, server: server.clone() })
    }

    pub async fn timeline(&mut self) -> Result<u32, SourceError> {
        let [_system_id, timeline, _flushed, _database] =
            self.wire.query_row("IDENTIFY_SYSTEM").await?;
        parse(&timeline)
    }

    /// Where the history of timeline `current` leaves `earlier`. None if it was never on it.
    pub async fn fork_point(
        &mut self,
        earlier: u32,
        current: u32,
    ) -> Result<Option<Lsn>, SourceError> {
        if current <= earlier {
            return Ok(None);
        }
        let [_file, history] = self.wire.query_row(&format!("TIMELINE_HISTORY {current}")).await?;
        let mut lines = history.lines().filter_map(|line| line.split_once('\t'));
        let line = lines.find(|(timeline, _)| timeline.trim().parse() == Ok(earlier));
        line.map(|(_, rest)| parse(rest.split('\t').next().unwrap_or_default())).transpose()
    }

    /// Creates the pipeline's slot, and returns its position.
    pub async fn create_slot(&mut self, name: &str, watcher: &Sql) -> Result<Lsn, SourceError> {
        let options = if self.server.version >= 17 {
            "(SNAPSHOT 'nothing', FAILOVER true)"
        } else {
            "NOEXPORT_SNAPSHOT"
        };
        Ok(self.create(name, &format!("LOGICAL pgoutput {options}"), watcher, &|_| {}).await?.0)
    }

    /// A snapshot that holds exactly the transactions that end at or before the LSN. It can be
    /// imported, and its temporary slot lives, until this connection is next used or closed.
    pub(crate) async fn export_snapshot(
        &mut self,
        watcher: &Sql,
        not_before: &(dyn Fn(Lsn) + Sync),
    ) -> Result<(Lsn, String), SourceError> {
        let name = format!("waldelta_snapshot_{}", uuid::Uuid::new_v4().simple());
        self.create(&name, "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT", watcher, not_before).await
    }

    async fn create(
        &mut self,
        name: &str,
        kind: &str,
        watcher: &Sql,
        not_before: &(dyn Fn(Lsn) + Sync),
    ) -> Result<(Lsn, String), SourceError> {
        let (pid, command) =
            (self.wire.pid, format!("CREATE_REPLICATION_SLOT {} {kind}", quote_identifier(name)));
        // Another copy or `verify` has the last slot only for a while.
        let is_taken = "SELECT count(*) >= current_setting('max_replication_slots')::int AND count(*) FILTER (WHERE temporary) > 0
                        FROM pg_replication_slots";
        if watcher.value(is_taken, &[]).await? {
            tracing::info!("waiting for a temporary replication slot to become free");
            while watcher.value(is_taken, &[]).await? {
                if !self.server.is_standby {
                    not_before(watcher.flushed_lsn().await?);
                }
                tokio::time::sleep(LOOK_FOR_BLOCKERS).await;
            }
        }
        let patience = std::mem::replace(&mut self.wire.patience, FOREVER);
        let created = tokio::select! {
            created = self.wire.query_row(&command) => created,
            Err(error) = report_blockers(watcher, pid, not_before) => Err(error),
        };
        self.wire.patience = patience;
        let [_name, position, snapshot, _plugin] = created.map_err(|error| match error.code() {
            Some("42710") => SourceError::SlotInUse,
            Some("53400") => SourceError::Misconfigured {
                problem: "the server has no free replication slot; waldelta needs one, and another while it copies".into(),
                fix: "Raise max_replication_slots, or drop a slot that is not used".into(),
            },
            _ => error,
        })?;
        Ok((parse(&position)?, snapshot))
    }

    /// Takes the slot, and streams from its confirmed position, in protocol 1.
    pub async fn start(self, slot: &str, publications: &[String]) -> Result<Stream, SourceError> {
        Stream::start(self.wire, Subscription::new(self.server, slot, publications), None).await
    }

    /// As [`Replication::start`], but large transactions may be [streamed](crate::pgoutput::Streaming), and
    /// a large backlog may be read in bulk, which adds to `bulk_bytes`. The consumer must call
    /// [`Stream::awaits_confirmation`] whenever its position has moved.
    pub async fn start_with_shortcuts(
        self,
        slot: &str,
        publications: &[String],
        bulk_bytes: Arc<AtomicU64>,
    ) -> Result<Stream, SourceError> {
        let subscription = Subscription::new(self.server, slot, publications);
        Stream::start(self.wire, subscription, Some(bulk_bytes)).await
    }

    pub async fn close(self) {
        self.wire.close().await;
    }
}

/// Creating a slot waits for the transactions that are open. This says which, until it is dropped.
/// The slot starts after they end, and so after any LSN that was read while it was still waiting.
async fn report_blockers(
    sql: &Sql,
    pid: i32,
    not_before: &(dyn Fn(Lsn) + Sync),
) -> Result<std::convert::Infallible, SourceError> {
    let (mut reported, mut report_at) = (Vec::new(), Instant::now() + REPORT_BLOCKERS_AFTER);
    loop {
        tokio::time::sleep(LOOK_FOR_BLOCKERS).await;
        let flushed = if sql.server.is_standby { None } else { Some(sql.flushed_lsn().await?) };
        let pids: Vec<i32> = sql.value("SELECT pg_blocking_pids($1)", &[&pid]).await?;
        if pids.is_empty() {
            continue;
        }
        if let Some(flushed) = flushed {
            not_before(flushed);
        }
        if pids != reported && report_at <= Instant::now() {
            tracing::warn!(
                ?pids,
                "creating a slot is waiting for transactions to end (pid 0 is a prepared one)"
            );
            (reported, report_at) = (pids, Instant::now() + REPORT_BLOCKERS_AFTER);
        }
    }
}
