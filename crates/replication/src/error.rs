use std::time::Duration;

use waldelta_model::{Lsn, Severity};
use waldelta_state::StateError;
use waldelta_storage::StorageError;
use waldelta_wal_reader::SourceError;
use waldelta_writer::{ExportError, WriterError};

/// Why the stream cannot be continued from the checkpoint.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Gap {
    #[error(
        "the source is another cluster or database than the one that this lake was copied from"
    )]
    OtherSource,
    #[error("source.publication has changed")]
    OtherPublication,
    #[error("the replication slot has been dropped")]
    SlotMissing,
    #[error("the replication slot has been invalidated ({0})")]
    SlotInvalidated(String),
    #[error(
        "the replication slot is at {slot}, past the lake's {lake}: it was advanced or recreated"
    )]
    SlotAhead { slot: Lsn, lake: Lsn },
    #[error(
        "the source's history has diverged from the lake's at or before {0}, as after a restore or a failover that lost commits"
    )]
    Diverged(Lsn),
    #[error("Postgres cannot decode the slot any further: {0}")]
    Undecodable(String),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    State(#[from] StateError),
    #[error(transparent)]
    Writer(#[from] WriterError),
    #[error(
        "{0}. Changes may be missing from the lake. If the source is the right one, run `waldelta resync --all` and \
         start again to copy all tables afresh, or set source.on_gap = \"resync\""
    )]
    Gap(Gap),
    #[error(
        "the replication slot {name:?} exists and belongs to {owner}. Give this pipeline another `name`, or drop the \
         slot if nothing uses it"
    )]
    ForeignSlot { name: String, owner: String },
    #[error("source.copy_url is not usable: {0}")]
    WrongCopySource(&'static str),
    #[error("{0}")]
    InvalidSelection(String),
    #[error("the service's tables or options have changed since this command began. Run it again")]
    Reconfigured,
    #[error(
        "a snapshot took over {} s, since it waits for the source's open transactions, and the stream cannot stand still \
         for longer. The log names their processes. Run `verify` when they are shorter", .0.as_secs()
    )]
    SlowSnapshot(Duration),
    #[error("cannot start:{}", bullets(.0))]
    TablesRefused(Vec<(String, String)>),
    #[error("some tables have failed and need an operator:{}", bullets(.0))]
    TablesFailed(Vec<(String, String)>),
    #[error("{table} cannot be written: {reason}")]
    Stalled { table: String, reason: String },
    #[error("cannot spool in {directory}: {error}. Free some space, or change cache_dir")]
    Spool { directory: String, error: std::io::Error },
    #[error(
        "this lake has no pipeline named {0:?} yet. Check --lake and `name`, or run `waldelta run`"
    )]
    NeverRun(String),
    #[error("timed out after {} s: the lake is not yet at {}{hint}", .after.as_secs_f64(), goal(*.lsn))]
    TimedOut { lsn: Lsn, after: Duration, hint: &'static str },
    #[error("could not compare {table}: {reason}")]
    NotVerified { table: String, reason: String },
    #[error(transparent)]
    Export(#[from] ExportError),
    #[error(
        "there is no cut at or before that moment whose versions still exist. Cuts last for lake.retention, or until a purge"
    )]
    NoCut,
    #[error(
        "it may lack rows, and not all its rows have a key by which to tell which. Run `waldelta resync` on it \
         to go on as it is, or first give it a primary key or `dedupe` on columns that it has always had, or add \
         --discard-history to replace it by a fresh copy"
    )]
    AppendWithoutKey,
    #[error("the pipeline is running. Stop it first")]
    StillRunning,
    #[error("interrupted")]
    Interrupted,
}

/// Pipes have no LSN.
fn goal(lsn: Lsn) -> String {
    if lsn == Lsn::default() { "the end of its pipes' sources".into() } else { lsn.to_string() }
}

fn bullets(tables: &[(String, String)]) -> String {
    tables.iter().map(|(table, reason)| format!("\n  {}: {reason}", table.escape_debug())).collect()
}

impl Error {
    pub fn severity(&self) -> Severity {
        match self {
            Self::Source(error) | Self::State(StateError::Postgres(error)) => error.severity(),
            Self::Storage(error) | Self::State(StateError::Storage(error))
                if error.is_misconfiguration() =>
            {
                Severity::Usage
            }
            Self::Export(ExportError::NoFeed(_) | ExportError::ColumnsChanged(_))
            | Self::InvalidSelection(_)
            | Self::Reconfigured
            | Self::NeverRun(_)
            | Self::WrongCopySource(_) => Severity::Usage,
            Self::State(StateError::Damaged { .. } | StateError::Newer { .. })
            | Self::Gap(_)
            | Self::NoCut
            | Self::StillRunning
            | Self::AppendWithoutKey
            | Self::Export(ExportError::Removed(_))
            | Self::ForeignSlot { .. }
            | Self::TablesRefused(_)
            | Self::TablesFailed(_) => Severity::Operator,
            _ => Severity::Transient,
        }
    }

    /// Whether a service that has been working should try again. A refused login or a standby is
    /// then most likely a rotation or a failover in progress.
    #[doc(hidden)]
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Source(error) | Self::State(StateError::Postgres(error))
                if error.is_at_login() =>
            {
                true
            }
            _ => self.severity() == Severity::Transient,
        }
    }
}

/// A command that acts as the writer gives up after this many failures in a row.
pub(crate) const COMMAND_ATTEMPTS: u32 = 5;

/// The wait before the next attempt, after this many failures in a row.
pub(crate) fn backoff(failures: u32) -> Duration {
    (Duration::from_millis(100) * 2u32.pow(failures.min(9))).min(Duration::from_secs(30))
}
