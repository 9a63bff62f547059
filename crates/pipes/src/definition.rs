//! What the configuration says of a pipe. `docs/pipes.md` describes each key. No `Debug`: some hold secrets.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use waldelta_model::{TableName, TableOptions, Target};
use waldelta_storage::LakeSettings;

use crate::declared::Declared;

#[derive(Clone, PartialEq)]
pub struct Pipe {
    pub name: TableName,
    pub input: Input,
    pub format: Format,
    pub schema: BTreeMap<String, Declared>,
    pub new_columns: NewColumns,
    pub csv: CsvOptions,
    /// Empty for a pipe that appends.
    pub key: Vec<String>,
    pub order_by: Option<String>,
    pub source_columns: bool,
    pub options: TableOptions,
    /// Set if a column has the `hash` mask.
    pub hasher: Option<Hasher>,
}

type Hash = dyn Fn(&[u8]) -> [u8; 64] + Send + Sync;

/// The `hash` mask under one key.
#[derive(Clone)]
pub struct Hasher {
    /// As a hashed column's metadata has it.
    pub mask: String,
    pub hash: Arc<Hash>,
}

impl PartialEq for Hasher {
    fn eq(&self, other: &Self) -> bool {
        self.mask == other.mask
    }
}

#[derive(Clone, PartialEq)]
pub enum Input {
    Kafka(KafkaInput),
    Files(FilesInput),
    Http { token_file: PathBuf },
}

#[derive(Clone, PartialEq)]
pub struct KafkaInput {
    pub brokers: String,
    pub topic: String,
    pub start: Start,
    pub skips_gaps: bool,
    pub schema_registry: Option<String>,
    pub options: BTreeMap<String, String>,
}

/// Where a new table starts in each partition.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Earliest,
    Latest,
    Offset(i64),
    /// In milliseconds since 1970.
    Time(i64),
}

#[derive(Clone, PartialEq)]
pub struct FilesInput {
    pub url: String,
    pub options: BTreeMap<String, String>,
    pub instance_credentials: bool,
    pub pattern: String,
    pub interval: Duration,
    pub on_change: OnChange,
}

impl FilesInput {
    pub(crate) fn store(&self) -> LakeSettings {
        let Self { url, options, instance_credentials, .. } = self.clone();
        LakeSettings { url, options, instance_credentials }
    }
}

/// What becomes of a file that has other content than when it was loaded.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum OnChange {
    #[default]
    Stop,
    Replace,
    Append,
    Ignore,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Format {
    #[default]
    Json,
    Csv,
    Parquet,
    Avro,
    Debezium,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum NewColumns {
    #[default]
    Add,
    Rescue,
    Stop,
}

/// What is None is found out from each file.
#[derive(Clone, Default, PartialEq)]
pub struct CsvOptions {
    pub delimiter: Option<u8>,
    pub decimal: Option<char>,
    pub skip_rows: Option<usize>,
    pub date_format: Option<String>,
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// A cell with this text is NULL, as an empty one is.
    pub null: Option<String>,
}

pub(crate) fn rejected_name(pipe: &TableName) -> TableName {
    TableName { schema: pipe.schema.clone(), table: format!("{}_rejected", pipe.table) }
}

impl Pipe {
    pub fn target(&self) -> Target {
        Target::default_for(&self.name)
    }

    pub fn rejected_name(&self) -> TableName {
        rejected_name(&self.name)
    }

    pub fn rejected_target(&self) -> Target {
        Target::default_for(&self.rejected_name())
    }

    /// The error names a key whose value does not go with the others, and says why.
    pub fn check(&self) -> Result<(), (&'static str, &'static str)> {
        let shaping = &self.options.shaping;
        let registry = matches!(&self.input, Input::Kafka(it) if it.schema_registry.is_some());
        let (is_kafka, is_http) =
            (matches!(self.input, Input::Kafka(_)), matches!(self.input, Input::Http { .. }));
        let (format, is_keyed) = (self.format, !self.key.is_empty());
        let mut hidden = shaping.mask.keys().chain(&shaping.exclude_columns);
        let rules = [
            (
                is_kafka && cfg!(not(feature = "kafka")),
                "kafka",
                "this build has no Kafka client. Build it with the default features",
            ),
            (
                is_kafka && matches!(format, Format::Csv | Format::Parquet),
                "format",
                "a topic's records are \"json\", \"avro\" or \"debezium\"",
            ),
            (
                is_http && matches!(format, Format::Avro | Format::Parquet),
                "format",
                "requests are \"json\", \"csv\" or \"debezium\", or Arrow by their Content-Type",
            ),
            (
                is_kafka && registry != (format == Format::Avro),
                "kafka.schema_registry",
                "the format \"avro\" needs this, and no other takes it",
            ),
            (
                format == Format::Debezium && !is_keyed,
                "key",
                "the format \"debezium\" needs the columns of the source table's key",
            ),
            (self.order_by.is_some() && !is_keyed, "order_by", "it needs a `key`"),
            (
                shaping.dedupe.is_some() && is_keyed,
                "dedupe",
                "it is for a pipe that appends, and this one has a `key`",
            ),
            (
                hidden.any(|name| name.contains('.')),
                "mask",
                "masks and exclusions take whole columns. Name the part before the dot, or write `_` for a dot in a field's own name",
            ),
        ];
        rules
            .into_iter()
            .find(|rule| rule.0)
            .map_or(Ok(()), |(_, key, problem)| Err((key, problem)))
    }
}
