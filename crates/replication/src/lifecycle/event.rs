//! What goes into a step of the life cycle, and what comes out.

use std::sync::Arc;

use waldelta_model::{Lsn, Oid, Storage, TableDef, TableOptions};
use waldelta_state::{Covered, Retry};
use waldelta_wal_reader::Unfit;
use waldelta_writer::WriterError;

/// What a step may know, besides the life cycle itself.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) options: &'a TableOptions,
    /// Whether the configuration names the table exactly.
    pub(crate) is_named: bool,
    /// Whether the Delta table has been written.
    pub(crate) is_in_lake: bool,
    /// Every target that is up to date has all transactions that end at or before this.
    pub(crate) checkpoint: Lsn,
}

/// What a fault in writing one table calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// Give the same changes to a writer that is opened anew.
    Replay,
    Rebuild,
    Fail(Retry),
}

impl Remedy {
    pub(crate) fn of(error: &WriterError) -> Self {
        use WriterError::*;
        match error {
            Storage(_) | Cache { .. } | Conflict { .. } | LogUnreadable { .. } | Abandoned => {
                Self::Replay
            }
            RowsNotFound { .. } | ValueNotSent | Altered { .. } | Damaged { .. } => Self::Rebuild,
            ForeignWrite { .. } => Self::Fail(Retry::Never),
            WouldDiscard { .. }
            | ForeignFolder { .. }
            | Unsupported { .. }
            | NewerFormat { .. }
            | Panicked { .. }
            | InvalidValue { .. } => Self::Fail(Retry::OnRestart),
        }
    }
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "an event is passed on at once, and never stored")]
pub(crate) enum Event {
    /// A connection starts, and has taken the target from the checkpoint.
    Resumed {
        /// Whether another process, or another configuration, wrote the checkpoint.
        is_restart: bool,
        has_other_source: bool,
        /// Whether the options that shaped the Delta table are still the configured ones.
        has_same_options: bool,
        /// Whether `new_tables` has tables that appear later replicated.
        takes_new_tables: bool,
    },
    /// The connection has ended. A copy outlives it, but nothing that was staged does.
    Disconnected,
    /// The table appeared later, under `new_tables = "ignore"`.
    Ignored,

    /// The catalog shows a table that can be replicated.
    Seen(Arc<TableDef>),
    Unfit(Unfit),
    /// DDL may have changed stored rows.
    SchemaChanged(String),
    /// DDL has changed no stored row, and added no column.
    Redefined(Arc<TableDef>),
    /// The table has other partitions or files, and what that means for its rows is on record.
    Repartitioned(Storage),
    /// These partitions had left by this LSN, and the lake keeps their rows.
    PartitionsLeft(Vec<Oid>, Lsn),
    PartitionsReturned(Vec<Oid>),

    CopyStarted,
    /// The copy has recorded some progress, so its earlier failures no longer count.
    CopyAdvanced,
    /// The copy has given up its snapshot, and is to go on at another.
    CopyYielded,
    CopyRead,
    CopyStaged,
    CaughtUp,
    /// The copy held a lock that the application was waiting for.
    CopyGaveWay(String),
    /// A fault that is neither the table's nor lasting has cost the copy.
    CopyLost(String),

    /// Its writer was opened, and found the Delta table at this position.
    Opened(Lsn),
    Committed(Covered),
    WriteFailed(Remedy, String),
    /// The checkpoint has moved.
    Checkpointed,

    NeedsRebuild(String),
    /// The target may lack rows that the retained WAL will not bring.
    Doubted,
    Failed(String, Retry),
    /// An operator asks for a rebuild. Only one that `is_named` may discard kept partitions, or show
    /// a hidden column.
    Resync {
        discards_history: bool,
        is_named: bool,
    },
    /// An operator has the files of a dropped table deleted. If it comes back, its copy builds on none of them.
    RowsGivenUp,
    /// The target stops retaining WAL. Its next copy records what that cost.
    WalReleased,
    /// The stream has been reconnected for the last changes of a table that has gone. They end by this LSN.
    DrainStarted(Lsn),
    Drained,
}

impl Event {
    pub(crate) fn write_failed(error: &WriterError) -> Self {
        Self::WriteFailed(Remedy::of(error), error.to_string())
    }
}

/// What a step asks of its caller, besides dropping what the new state has no use for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Rebuilding(String),
    Retrying(String),
    GivingWay(String),
    Stalling(String),
    Skipping(String),
    Failing(String),
    /// Its next attempt waits for as long as this many failures in a row call for.
    Pause(u32),
    /// An operator has accepted that columns which were hidden may show.
    ForgetHiddenColumns,
}
