//! Which tables are replicated, and how. The checkpoint stores these as the writer last had them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{ColumnDef, Mode, TableDef, TableName, Target, TimeUnit};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// Never empty: "all tables" is the rule `*.*`.
    pub rules: Vec<TableRule>,
    pub exclude: Vec<String>,
    pub new_tables: NewTables,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
}

/// One pipeline's share of the tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// From 1 to `count`.
    pub number: u32,
    pub count: u32,
}

impl Shard {
    /// Folders belong to pipelines, so this must give the same answer in every release.
    pub fn has(self, name: &TableName) -> bool {
        // A CRC is linear: by its low bits, names that differ in one digit would fall together.
        let hash = crc32fast::hash(name.to_string().as_bytes()).wrapping_mul(0x9e37_79b1);
        (u64::from(hash) * u64::from(self.count)) >> 32 == u64::from(self.number) - 1
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableRule {
    /// A table's name, or a glob.
    pub name: String,
    pub target: Option<Target>,
    pub options: TableOptions,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableOptions {
    pub shaping: Shaping,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_by: Vec<String>,
    pub on_schema_change: OnSchemaChange,
    pub on_partition_drop: OnPartitionDrop,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
}

impl TableOptions {
    /// Whether a partition's rows stay when it leaves its table.
    pub fn keeps_partitions(&self) -> bool {
        self.on_partition_drop == OnPartitionDrop::Keep || self.shaping.mode == Mode::Append
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NewTables {
    #[default]
    Add,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnSchemaChange {
    #[default]
    Rebuild,
    Stop,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnPartitionDrop {
    #[default]
    Delete,
    Keep,
}

/// The options that decide what is stored. A change to any of them rebuilds the target.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Shaping {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub types: BTreeMap<String, TypeOverride>,
    /// The type of `numeric` columns that have no declared precision, unless `types` names them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numeric: Option<TypeOverride>,
    /// Empty for all.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub columns: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub exclude_columns: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub mask: BTreeMap<String, Mask>,
    /// Tells one key of the `hash` mask from another, and does not reveal it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partition_by: Vec<PartitionBy>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub copy_on_write: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub change_feed: bool,
    #[serde(skip_serializing_if = "Mode::is_mirror")]
    pub mode: Mode,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sync_columns: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dedupe: Option<Dedupe>,
    /// Whether all the tables that a rule sends to one target feed it together.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub merge: bool,
    /// Whether the rows of inheriting tables count as their parent's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub children: bool,
    /// A rule's target, if that has `{schema}` or `{table}` in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_template: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dedupe {
    pub key: Vec<String>,
    pub time: String,
    pub lookback_ms: u64,
}

impl Shaping {
    /// Whether both store this table alike. `numeric` is mostly set for all tables at once, and must
    /// not rebuild those that it does not concern.
    pub fn is_same_for(&self, other: &Shaping, table: &TableDef) -> bool {
        let is_concerned = |column: &ColumnDef| {
            column.is_numeric_without_precision()
                && !self.types.contains_key(&column.name)
                && !self.leaves_out(&column.name)
        };
        let numeric = |shaping: &Shaping| shaping.numeric.unwrap_or(TypeOverride::String);
        *self
            == Shaping {
                numeric: self.numeric,
                target_template: self.target_template.clone(),
                ..other.clone()
            }
            && (numeric(self) == numeric(other) || !table.columns.iter().any(is_concerned))
    }

    /// Whether it has an option that a release with only checkpoint format 2 would pass over.
    pub fn needs_format_3(&self) -> bool {
        self.numeric.is_some() || self.merge || self.children || self.target_template.is_some()
    }

    /// Whether rows carry their transaction's LSN.
    pub fn has_lsn(&self) -> bool {
        self.sync_columns || matches!(self.mode, Mode::Changelog | Mode::History)
    }

    pub fn hides_any(&self) -> bool {
        !(self.columns.is_empty() && self.exclude_columns.is_empty() && self.mask.is_empty())
    }

    pub fn leaves_out(&self, column: &str) -> bool {
        self.exclude_columns.contains(column)
            || !self.columns.is_empty() && !self.columns.contains(column)
    }

    /// Whether the column's text must reach no file.
    pub fn hides(&self, column: &str) -> bool {
        self.leaves_out(column) || self.mask.contains_key(column)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    Hash,
    Null,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionBy {
    pub column: String,
    pub unit: Option<TimeUnit>,
}

impl PartitionBy {
    /// A column's name, or one inside `year()`, `month()`, `day()` or `hour()`.
    pub fn parse(text: &str) -> Self {
        use TimeUnit::*;
        let call = text.trim().strip_suffix(')').and_then(|call| call.split_once('('));
        let derived = call.and_then(|(function, column)| {
            let is_named =
                |unit: &TimeUnit| format!("{unit:?}").eq_ignore_ascii_case(function.trim());
            Some(Self {
                column: column.trim().into(),
                unit: Some([Year, Month, Day, Hour].into_iter().find(is_named)?),
            })
        });
        derived.unwrap_or_else(|| Self { column: text.into(), unit: None })
    }
}

/// A Delta type that the `types` option asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum TypeOverride {
    String,
    Long,
    Double,
    Decimal { precision: u8, scale: u8 },
    Timestamp,
}

impl TryFrom<String> for TypeOverride {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let decimal = |name: &str| {
            let arguments = name.strip_prefix("decimal(")?.strip_suffix(')')?;
            let (precision, scale) = arguments.split_once(',').unwrap_or((arguments, "0"));
            let (precision, scale) = (precision.parse().ok()?, scale.parse().ok()?);
            ((1..=38).contains(&precision) && scale <= precision)
                .then_some(TypeOverride::Decimal { precision, scale })
        };
        match text.to_lowercase().replace(' ', "").as_str() {
            "string" => Ok(TypeOverride::String),
            "long" => Ok(TypeOverride::Long),
            "double" => Ok(TypeOverride::Double),
            "timestamp" => Ok(TypeOverride::Timestamp),
            other => decimal(other).ok_or_else(|| {
                format!(
                    "{text:?} is not a type that `types` can give: use string, long, double, \
                     timestamp, or decimal(p,s) with 0 <= s <= p <= 38"
                )
            }),
        }
    }
}

impl From<TypeOverride> for String {
    fn from(wanted: TypeOverride) -> String {
        match wanted {
            TypeOverride::String => "string".into(),
            TypeOverride::Long => "long".into(),
            TypeOverride::Double => "double".into(),
            TypeOverride::Timestamp => "timestamp".into(),
            TypeOverride::Decimal { precision, scale } => format!("decimal({precision},{scale})"),
        }
    }
}
