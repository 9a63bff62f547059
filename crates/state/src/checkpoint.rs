use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::{Lsn, Oid, Selection, Semantics, Shaping, TableDef, TableName, Target};
use waldelta_wal_reader::SystemIdentity;

use crate::Parts;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Marks the tables and publications that belong to this pipeline.
    pub pipeline: Uuid,
    /// The process that last took over.
    pub writer: Uuid,
    /// Counts gaps. LSNs of different epochs cannot be compared.
    pub epoch: u32,
    pub source: Source,
    /// Every covered target holds all transactions that end at or before this. None until the
    /// epoch's slot exists.
    pub lsn: Option<Lsn>,
    /// The last transaction before `lsn`. A replay that does not end with it is another history.
    pub last_transaction: Option<Transaction>,
    /// The newest LSN at which all targets, but for skipped and failed ones, equalled the source.
    pub cut: Option<Lsn>,
    /// When the newest copy's snapshot was taken, in microseconds since 1970. A copy brings changes
    /// that the stream never had, so no later cut may be dated before this.
    pub copied_at: i64,
    /// Set once the server has proved unable to decode the slot any further.
    pub undecodable: Option<String>,
    pub selection: Selection,
    pub retention_ms: u64,
    pub targets: BTreeMap<Target, TargetRecord>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unwritten: BTreeMap<Target, Unwritten>,
}

/// A target that is no longer written, though its table is still selected.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unwritten {
    pub name: TableName,
    /// The last one that was written.
    pub version: u64,
    /// With the way to have it written again.
    pub reason: String,
}

impl Checkpoint {
    /// A copy that has other targets.
    pub fn with_targets(&self, targets: BTreeMap<Target, TargetRecord>) -> Self {
        Self {
            source: self.source.clone(),
            undecodable: self.undecodable.clone(),
            selection: self.selection.clone(),
            unwritten: self.unwritten.clone(),
            targets,
            ..*self
        }
    }

    /// How far the slot may go.
    pub fn slot_limit(&self) -> Option<Lsn> {
        let holds = self.targets.values().filter_map(|record| record.retained.hold.as_ref());
        holds.map(|hold| hold.lsn).chain([self.lsn?]).min()
    }

    /// A release that knows only format 1 would let the slot pass a hold, or rebuild a history as a mirror.
    /// One that knows no format 3 would pass over `numeric`, and rebuild its columns as strings. It would
    /// also give NULL for a default to the changes from before a migration, and forget the parts that are pending.
    pub(crate) fn format(&self) -> u64 {
        let covered = self.targets.values().filter_map(TargetRecord::last_known);
        let wanted = self.selection.rules.iter().map(|rule| &rule.options.shaping);
        if wanted.chain(covered.map(|covered| &covered.shaping)).any(Shaping::needs_format_3)
            || self
                .targets
                .values()
                .any(|record| record.earlier.is_some() || record.parts.has_work())
        {
            return 3;
        }
        let retains = |record: &TargetRecord| {
            record.retained.hold.is_some()
                || matches!(record.status, Status::Failed { retry: Retry::WithMissingRows, .. })
                || matches!(&record.status, Status::Streaming(covered) if covered.shaping.mode.retains())
        };
        let is_new = self.targets.values().any(retains)
            || self.selection.rules.iter().any(|rule| rule.options.shaping.mode.retains());
        if is_new { 2 } else { 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub identity: SystemIdentity,
    pub timeline: u32,
    /// Where that timeline left the one that the checkpoint had before.
    pub forked_at: Option<Lsn>,
    /// None for the pipeline's own.
    pub publication: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub commit_start: Lsn,
    pub xid: u32,
    /// Microseconds since 2000.
    pub time: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetRecord {
    pub name: TableName,
    /// The Delta version, once there is one.
    pub version: Option<u64>,
    pub rows: Option<u64>,
    /// When that version was committed, in milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written_at: Option<u64>,
    /// As the table's newest commit counts them. None if there are none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rescued_values: Option<u64>,
    /// When, in milliseconds since 1970, vacuum may next find something to delete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vacuum_due: Option<u64>,
    /// Partitions that left the source table, and whose rows the lake kept, each with an LSN by
    /// which it had left.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub kept_partitions: BTreeMap<Oid, Lsn>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hidden: Option<Hidden>,
    /// Of a mirror that is not covered: its table as it last was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_covered: Option<Arc<TableDef>>,
    #[serde(default, skip_serializing_if = "Retained::is_empty")]
    pub retained: Retained,
    #[serde(default, skip_serializing_if = "Semantics::is_plain")]
    pub semantics: Semantics,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<Earlier>,
    #[serde(default, skip_serializing_if = "Parts::is_empty")]
    pub parts: Parts,
    /// Of a copy that has been under way for a while.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copied: Option<CopyProgress>,
    pub status: Status,
}

impl TargetRecord {
    /// The target as the checkpoint covers it, or as it was when it took its hold.
    pub fn last_known(&self) -> Option<&Covered> {
        match &self.status {
            Status::Streaming(covered) => Some(covered),
            _ => self.retained.hold.as_ref().map(|hold| &hold.covered),
        }
    }

    /// The table that the lake's rows are of, if that is known.
    pub fn stored_definition(&self) -> Option<&TableDef> {
        self.last_known()
            .map(|known| &known.definition)
            .or(self.last_covered.as_ref())
            .map(Arc::as_ref)
    }

    /// Whether it streams, and has rows of kept partitions that a rebuild would discard.
    pub fn has_kept_rows(&self) -> bool {
        !self.kept_partitions.is_empty()
            && matches!(&self.status, Status::Streaming(covered) if !covered.shaping.mode.retains())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyProgress {
    pub rows: u64,
    /// An estimate.
    pub expected_rows: u64,
    /// At the pace so far. None until there is one.
    pub seconds_left: Option<u64>,
}

/// The table as it was before DDL that the catalog shows, and that the stream may have yet to pass.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Earlier {
    pub definition: Arc<TableDef>,
    /// A transaction that ends after this has the table's present columns.
    pub until: Lsn,
}

/// What there is to know only of a target that retains what its source no longer has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retained {
    pub hold: Option<Hold>,
    /// It lasts until the next copy has landed.
    pub consent: Option<Consent>,
    /// The newest ones.
    pub lapses: Vec<Lapse>,
    /// How many older ones there were.
    pub earlier_lapses: u64,
    /// The `keep` that is in force.
    pub keep_ms: Option<u64>,
    /// When, in milliseconds since 1970, entries are next expired.
    pub expiry_due: u64,
    pub late_rows: Option<u64>,
}

impl Retained {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Keeps the WAL for a target that the checkpoint has gone on without.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    /// The target holds all transactions that end at or before this.
    pub lsn: Lsn,
    /// As it was last covered.
    pub covered: Covered,
    /// If not, the stream alone may bring it up to date.
    pub needs_copy: bool,
    /// Whether it may lack rows that the WAL from `lsn` on will not bring.
    pub may_lack_rows: bool,
}

/// What an operator has accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Consent {
    MissingRows,
    DiscardHistory,
}

/// A stretch in which changes may have gone unrecorded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lapse {
    pub until: Lsn,
    /// Of its end, in microseconds since 1970.
    pub time: i64,
    pub reason: String,
}

/// The columns that were masked or left out at the last look, by attribute number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hidden {
    pub table: Oid,
    pub columns: BTreeMap<i16, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "nearly every target is streaming")]
pub enum Status {
    /// The only status in which the target is up to date with the checkpoint's LSN.
    Streaming(Covered),
    Copying {
        reason: String,
    },
    Skipped {
        reason: String,
    },
    /// It appeared later, under `new_tables = "ignore"`.
    Ignored,
    Failed {
        reason: String,
        retry: Retry,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Covered {
    pub definition: Arc<TableDef>,
    pub shaping: Shaping,
    /// Of the recorded version. It can be past the checkpoint's LSN.
    pub position: Lsn,
    /// Of the recorded version. After a failover each table gets a commit on the new timeline, so
    /// that a writer that is still on the old one finds its next version taken.
    pub timeline: u32,
    /// Why writing to it fails at present. It then holds the checkpoint's LSN back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled: Option<String>,
}

/// What gets a failed table going again, besides `resync`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retry {
    /// The catalog showing that the cause is gone.
    WhenMended,
    OnRestart,
    /// Setting `on_schema_change = "rebuild"`.
    WhenRebuildsAreAllowed,
    /// Nothing, and `resync` gives [`Consent::MissingRows`].
    WithMissingRows,
    Never,
}
