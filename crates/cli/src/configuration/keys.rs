//! Every key of the configuration. A struct is a section, and a field is a key.
//!
//! The names of the environment's variables and the advice for an unknown key are derived from these
//! structs, and a test compares them with `docs/configuration.md`.

use std::collections::BTreeMap;

use serde::Deserialize;
use waldelta_model::{
    Mask, Mode, NewTables, OnPartitionDrop, OnSchemaChange, RefreshMode, TypeOverride,
};
use waldelta_pipeline::OnGap;
use waldelta_pipeline::pipes::{Declared, Format, NewColumns, OnChange};

use super::values::{
    Interval, Lag, Listen, LogLevel, MIB, Names, NonEmpty, NumericType, OneOf, Rate, Share, Size,
    SkipsGaps, SlotName, Workers,
};
use crate::arguments::LogFormat;

/// The keys before any section, and the sections.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Root {
    pub(super) name: Option<SlotName>,
    pub(super) cache_dir: Option<NonEmpty>,
    pub(super) exclude: Names,
    pub(super) new_tables: OneOf<NewTables>,
    pub(super) mask_key_file: Option<String>,
    pub(super) shard: Option<Share>,
    pub(super) source: Source,
    pub(super) lake: Lake,
    pub(super) state: State,
    pub(super) batch: Batch,
    pub(super) copy: Copying,
    pub(super) http: Http,
    pub(super) health: Health,
    pub(super) verify: Verify,
    pub(super) log: Log,
    pub(super) defaults: Table,
    pub(super) tables: Vec<Table>,
    pub(super) sql: Sql,
    pub(super) dynamic_tables: Vec<DynamicTable>,
    pub(super) ingest: Ingest,
    pub(super) pipes: Vec<Pipe>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Sql {
    pub(super) memory: Option<Size<{ 16 * MIB }>>,
    pub(super) cache: Option<Size>,
    pub(super) timeout: Option<Interval<1>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct DynamicTable {
    pub(super) name: Option<String>,
    pub(super) sql: Option<String>,
    pub(super) sql_file: Option<NonEmpty>,
    pub(super) target_lag: Option<Lag>,
    pub(super) refresh: OneOf<RefreshMode>,
    pub(super) partition_by: Names,
    pub(super) cluster_by: Names,
    pub(super) change_feed: bool,
    pub(super) deletion_vectors: Option<bool>,
    pub(super) paused: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Source {
    pub(super) url: Option<String>,
    pub(super) password_file: Option<NonEmpty>,
    pub(super) publication: Option<NonEmpty>,
    pub(super) copy_url: Option<String>,
    pub(super) on_gap: OneOf<OnGap>,
    pub(super) max_retained_wal: Option<Size>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Lake {
    pub(super) url: Option<NonEmpty>,
    pub(super) options: BTreeMap<String, String>,
    pub(super) retention: Option<Interval>,
    pub(super) instance_credentials: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct State {
    pub(super) url: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Batch {
    pub(super) interval: Option<Interval>,
    pub(super) memory: Option<Size<MIB>>,
    pub(super) cache: Option<Size<0>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Copying {
    pub(super) workers: Option<Workers>,
    pub(super) max_rate: Option<Rate>,
    pub(super) max_spool: Option<Size>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Http {
    pub(super) listen: Option<Listen>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Health {
    pub(super) timeout: Option<Interval<3>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Verify {
    pub(super) interval: Option<Interval<1>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Log {
    pub(super) format: Option<OneOf<LogFormat>>,
    pub(super) level: Option<OneOf<LogLevel>>,
}

/// An entry of `[[tables]]`, or `[defaults]`, which takes all but `name` and `target`.
///
/// `keep` and the values of `dedupe` stay text here, because they are ignored, whatever they say,
/// in a mode that has no use for them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Table {
    pub(super) name: Option<String>,
    pub(super) target: Option<String>,
    pub(super) types: BTreeMap<String, TypeOverride>,
    pub(super) numeric: Option<NumericType>,
    pub(super) on_schema_change: Option<OneOf<OnSchemaChange>>,
    pub(super) on_partition_drop: Option<OneOf<OnPartitionDrop>>,
    pub(super) columns: Option<Names>,
    pub(super) exclude_columns: Option<Names>,
    pub(super) mask: BTreeMap<String, OneOf<Mask>>,
    pub(super) filter: Option<NonEmpty>,
    pub(super) partition_by: Option<Names>,
    pub(super) cluster_by: Option<Names>,
    pub(super) deletion_vectors: Option<bool>,
    pub(super) change_feed: Option<bool>,
    pub(super) mode: Option<OneOf<Mode>>,
    pub(super) soft_delete: Option<bool>,
    pub(super) sync_columns: Option<bool>,
    pub(super) keep: Option<String>,
    pub(super) dedupe: Option<Dedupe>,
    pub(super) paused: Option<bool>,
    pub(super) merge: Option<bool>,
    pub(super) children: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Dedupe {
    pub(super) key: Names,
    pub(super) time: Option<String>,
    pub(super) lookback: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Ingest {
    pub(super) listen: Option<Listen>,
    pub(super) tls_cert_file: Option<NonEmpty>,
    pub(super) tls_key_file: Option<NonEmpty>,
    pub(super) max_request: Option<Size<1024>>,
    pub(super) interval: Option<Interval>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Pipe {
    pub(super) name: Option<String>,
    pub(super) kafka: Option<Kafka>,
    pub(super) files: Option<Files>,
    pub(super) http: Option<Requests>,
    pub(super) format: OneOf<Format>,
    pub(super) schema: BTreeMap<String, Declared>,
    pub(super) new_columns: OneOf<NewColumns>,
    pub(super) csv: Csv,
    pub(super) key: Names,
    pub(super) order_by: Option<NonEmpty>,
    pub(super) source_columns: bool,
    pub(super) dedupe: Option<Dedupe>,
    pub(super) columns: Option<Names>,
    pub(super) exclude_columns: Option<Names>,
    pub(super) mask: BTreeMap<String, OneOf<Mask>>,
    pub(super) partition_by: Option<Names>,
    pub(super) cluster_by: Option<Names>,
    pub(super) deletion_vectors: Option<bool>,
    pub(super) change_feed: Option<bool>,
    pub(super) paused: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Kafka {
    pub(super) brokers: Names,
    pub(super) topic: Option<NonEmpty>,
    pub(super) start: Option<NonEmpty>,
    pub(super) on_gap: OneOf<SkipsGaps>,
    pub(super) schema_registry: Option<NonEmpty>,
    pub(super) options: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Files {
    pub(super) url: Option<NonEmpty>,
    pub(super) pattern: Option<NonEmpty>,
    pub(super) interval: Option<Interval>,
    pub(super) on_change: OneOf<OnChange>,
    pub(super) options: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Requests {
    pub(super) token_file: Option<NonEmpty>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Csv {
    pub(super) delimiter: Option<String>,
    pub(super) decimal: Option<String>,
    pub(super) skip_rows: Option<NonEmpty>,
    pub(super) date_format: Option<NonEmpty>,
    pub(super) encoding: Option<NonEmpty>,
    pub(super) null: Option<String>,
}
