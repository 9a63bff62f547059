//! Which tables are replicated, and how. The checkpoint stores these as the writer last had them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Target;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// Never empty: "all tables" is the rule `*.*`.
    pub rules: Vec<TableRule>,
    pub exclude: Vec<String>,
    pub new_tables: NewTables,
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
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub types: BTreeMap<String, TypeOverride>,
    pub on_schema_change: OnSchemaChange,
    pub on_partition_drop: OnPartitionDrop,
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
