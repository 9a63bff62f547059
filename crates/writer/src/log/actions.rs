//! The parts of the Delta protocol's "Actions" that waldelta writes or looks at.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use waldelta_model::Lsn;

use crate::destination::{Lineage, Owner};
use crate::error::WriterError;

/// A file at least this large and old is worth a tombstone that lasts.
const TOMBSTONE_BYTES: u64 = 8 << 20;
const TOMBSTONE_AGE: Duration = Duration::from_secs(3600);

pub(crate) fn millis(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Action {
    CommitInfo(CommitInfo),
    Protocol(Protocol),
    MetaData(Metadata),
    #[serde(rename_all = "camelCase")]
    Txn {
        app_id: String,
        version: i64,
    },
    Add(Add),
    Remove(Remove),
    Cdc(Cdc),
}

/// Says where a file's deletion vector is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    pub(crate) storage_type: String,
    pub(crate) path_or_inline_dv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) offset: Option<u32>,
    pub(crate) size_in_bytes: u32,
    pub(crate) cardinality: u64,
}

/// A file's partition values, by column name.
pub(crate) type PartitionValues = BTreeMap<String, Option<String>>;

/// A file of the change feed.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Cdc {
    path: String,
    partition_values: PartitionValues,
    size: u64,
    data_change: bool,
}

/// A data file. A `cdc` action that is read from a commit takes this form too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Add {
    /// A relative URI, exactly as the log has it.
    pub(crate) path: String,
    pub(crate) partition_values: PartitionValues,
    pub(crate) size: u64,
    modification_time: i64,
    pub(crate) data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stats: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) deletion_vector: Option<Descriptor>,
}

impl Add {
    pub(crate) fn new(path: String, size: u64, modified: i64, stats: Option<String>) -> Self {
        Self {
            path,
            partition_values: BTreeMap::new(),
            size,
            modification_time: modified,
            data_change: true,
            stats,
            deletion_vector: None,
        }
    }

    /// The error for a file that turns out to have too few or too many rows.
    pub(crate) fn miscount(&self) -> WriterError {
        WriterError::damaged(format!("{} has other rows than the log says", self.path))
    }

    pub(crate) fn into_cdc(self) -> Cdc {
        let Self { path, partition_values, size, .. } = self;
        Cdc { path, partition_values, size, data_change: false }
    }

    /// A remove without a timestamp expires at once, and so stays out of Delta checkpoints. With
    /// one for each small file and superseded deletion vector, a week of commits would make every
    /// checkpoint huge. Our vacuum does not need them.
    pub(crate) fn to_remove(&self, data_change: bool, file_leaves: bool) -> Remove {
        let now = SystemTime::now();
        // A lasting remove would carry an erased partition value into later checkpoints.
        let lasting = file_leaves
            && self.partition_values.is_empty()
            && (self.size >= TOMBSTONE_BYTES
                || self.modification_time < millis(now - TOMBSTONE_AGE));
        Remove {
            path: self.path.clone(),
            deletion_timestamp: lasting.then(|| millis(now)),
            data_change,
            extended_file_metadata: true,
            partition_values: Some(self.partition_values.clone()),
            size: self.size,
            deletion_vector: self.deletion_vector.clone(),
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Remove {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    deletion_timestamp: Option<i64>,
    data_change: bool,
    extended_file_metadata: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    partition_values: Option<PartitionValues>,
    size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    deletion_vector: Option<Descriptor>,
}

impl Remove {
    /// A rebuild leaves the partition values out, since it may be hiding the column that they came from.
    pub(crate) fn forget_partition_values(&mut self) {
        self.extended_file_metadata =
            self.partition_values.take_if(|values| !values.is_empty()).is_none();
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Protocol {
    pub(crate) min_reader_version: u32,
    pub(crate) min_writer_version: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) reader_features: Vec<String>,
    pub(crate) writer_features: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub(crate) id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) description: Option<String>,
    pub(crate) format: Value,
    pub(crate) schema_string: String,
    pub(crate) partition_columns: Vec<String>,
    pub(crate) configuration: BTreeMap<String, String>,
    pub(crate) created_time: Option<i64>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct CommitInfo {
    pub(crate) timestamp: i64,
    pub(crate) operation: String,
    pub(crate) operation_parameters: BTreeMap<String, Value>,
    pub(crate) engine_info: String,
    /// Makes the bytes of each attempt unique.
    pub(crate) txn_id: String,
    pub(crate) waldelta: Option<Provenance>,
}

impl CommitInfo {
    pub(crate) fn new(provenance: Provenance) -> Self {
        let operation = match provenance.kind {
            CommitKind::Copy => "WRITE",
            CommitKind::Batch => "STREAMING UPDATE",
            CommitKind::Compact => "OPTIMIZE",
        };
        Self {
            timestamp: millis(SystemTime::now()),
            operation: operation.into(),
            operation_parameters: Default::default(),
            engine_info: concat!("waldelta/", env!("CARGO_PKG_VERSION")).into(),
            txn_id: uuid::Uuid::new_v4().to_string(),
            waldelta: Some(provenance),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CommitKind {
    Copy,
    Batch,
    Compact,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// What a commit of ours holds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Provenance {
    pub(crate) kind: CommitKind,
    #[serde(flatten)]
    pub(crate) lineage: Lineage,
    pub(crate) from: Lsn,
    pub(crate) to: Lsn,
    pub(crate) rows: u64,
    /// All that `dedupe` has counted so far.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) late_rows: Option<u64>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) rescued_values: u64,
    /// For a copy: what was copied, in the caller's words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) source: Option<String>,
    /// Whether it replaces every file by one with other columns.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) migrated: bool,
}

impl Provenance {
    /// Whether the commit holds only transactions of the history that `owner` follows.
    pub(crate) fn is_in_history_of(&self, owner: &Owner) -> bool {
        let (own, other) = (owner.lineage, self.lineage);
        own == other || own.epoch == other.epoch && other < own && Some(self.to) <= owner.forked_at
    }
}

/// One line of a commit that any engine may have written.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LoggedAction {
    pub(crate) commit_info: Option<Value>,
    pub(crate) meta_data: Option<Metadata>,
    pub(crate) add: Option<Add>,
    pub(crate) remove: Option<LoggedRemove>,
    pub(crate) cdc: Option<Add>,
    pub(crate) txn: Option<LoggedTxn>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LoggedTxn {
    pub(crate) app_id: String,
    pub(crate) version: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LoggedRemove {
    #[serde(default)]
    pub(crate) path: String,
    pub(crate) data_change: bool,
}
