//! A source table as the catalog describes it. The checkpoint stores this as the table's
//! fingerprint, so it holds whatever can show that rows changed without the stream saying so.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{ColumnType, RowKey, TableName};

pub type Oid = u32;

const NUMERIC: Oid = 1700;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDef {
    pub oid: Oid,
    pub name: TableName,
    /// The replicated columns, in attribute order.
    pub columns: Vec<ColumnDef>,
    /// The highest attribute number ever given out, dropped columns included.
    pub last_attnum: i16,
    pub dropped_columns: i16,
    pub key: RowKey,
    /// The primary key constraint behind `key`. Another one may have let duplicates in between.
    pub key_constraint: Option<Oid>,
    pub storage: Storage,
    /// Opaque. It differs once the table has left the publication, for however short a time.
    pub membership: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnDef {
    pub attnum: i16,
    pub name: String,
    pub type_oid: Oid,
    pub typmod: i32,
    /// The type under any domains and arrays.
    pub scalar_oid: Oid,
    pub column_type: ColumnType,
    /// `xmin` of the `pg_attribute` row, which every ALTER of the column changes.
    pub xmin: u32,
    /// Whether rows older than the column read as a default rather than as NULL.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_missing: bool,
    /// The labels, if the column is an enum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Vec<EnumLabel>>,
    /// Opaque. It covers composites and enums inside the type, whose changes alter stored values' text.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub inner_types: String,
}

impl ColumnDef {
    pub fn is_numeric(&self) -> bool {
        self.scalar_oid == NUMERIC
    }

    /// Whether its values are numbers that no Delta decimal can hold all of.
    pub fn is_numeric_as_text(&self) -> bool {
        self.is_numeric() && *self.column_type.scalar() == ColumnType::String
    }

    pub fn is_numeric_without_precision(&self) -> bool {
        self.is_numeric_as_text() && self.typmod < 0
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnumLabel {
    pub label: String,
    pub xmin: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    Heap {
        relfilenode: Oid,
    },
    /// Every descendant, whether a leaf or itself partitioned.
    Partitioned(Vec<Partition>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub oid: Oid,
    /// Zero unless it is a leaf.
    pub relfilenode: Oid,
    /// `xmin` of the `pg_inherits` row, which each ATTACH renews.
    pub attached: u32,
    /// Opaque, and empty where the partition is published through an ancestor.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub membership: String,
}

/// What changes the answer of a query on a table, though it changes no row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Semantics {
    /// The attribute numbers of the columns under whose collation different texts can be equal.
    pub collated: BTreeSet<i16>,
    /// Whether tables inherit from it, whose rows the lake does not have as its own.
    pub has_children: bool,
}

impl Semantics {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}

impl TableDef {
    pub fn partitions(&self) -> &[Partition] {
        match &self.storage {
            Storage::Heap { .. } => &[],
            Storage::Partitioned(partitions) => partitions,
        }
    }

    /// The table and its partitions: all the OIDs under which its changes can arrive.
    pub fn relations(&self) -> impl Iterator<Item = Oid> {
        std::iter::once(self.oid).chain(self.partitions().iter().map(|partition| partition.oid))
    }
}
