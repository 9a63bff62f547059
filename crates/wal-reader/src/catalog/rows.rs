//! What the catalog queries return.

use std::collections::BTreeSet;

use serde::Deserialize;
use waldelta_model::{Oid, TableName};

#[derive(Deserialize)]
pub(super) struct PublicationRow {
    pub(super) oid: Oid,
    pub(super) xmin: u32,
    pub(super) all_tables: bool,
    pub(super) all_operations: bool,
    pub(super) inserts: bool,
    pub(super) via_root: bool,
    pub(super) generated_columns: bool,
}

#[derive(Deserialize)]
pub(super) struct Attribute {
    pub(super) attnum: i16,
    pub(super) name: String,
    pub(super) type_oid: Oid,
    pub(super) typmod: i32,
    pub(super) xmin: u32,
    pub(super) is_dropped: bool,
    pub(super) has_missing: bool,
    /// What rows that are older than the column have in it, if that is not NULL.
    pub(super) missing: Option<String>,
    /// Empty, "s" for stored or "v" for virtual.
    pub(super) generated: String,
    pub(super) is_collated: bool,
    pub(super) may_select: bool,
}

/// Only those that hold at every moment, for every row.
#[derive(Deserialize)]
pub(super) struct UniqueIndex {
    attnums: Vec<i16>,
    pub(super) is_identity: bool,
    /// The constraint, if this is the primary key's index.
    pub(super) primary_key: Option<Oid>,
}

#[derive(Deserialize)]
pub(super) struct PartitionKey {
    /// Zero stands for an expression.
    pub(super) attnums: Vec<i16>,
    classes: Vec<Oid>,
    collations: Vec<Oid>,
}

impl PartitionKey {
    /// Whether it has only Postgres's own operator classes and collations, under which equal values are alike.
    pub(super) fn is_plain(&self) -> bool {
        self.classes.iter().chain(&self.collations).all(|&oid| oid < 16384)
    }
}

/// A row of `pg_publication_rel`.
#[derive(Deserialize)]
pub(super) struct Listing {
    pub(super) oid: Oid,
    pub(super) has_filter: bool,
    pub(super) attnums: Option<Vec<i16>>,
}

#[derive(Deserialize)]
pub(super) struct RelationRow {
    pub(super) root: Oid,
    pub(super) oid: Oid,
    pub(super) parent: Oid,
    pub(super) attached: u32,
    #[serde(flatten)]
    pub(super) name: TableName,
    pub(super) kind: char,
    pub(super) is_logged: bool,
    pub(super) is_partition: bool,
    pub(super) relfilenode: Oid,
    pub(super) identity: char,
    pub(super) last_attnum: i16,
    pub(super) partition_key: Option<PartitionKey>,
    pub(super) bound: Option<String>,
    pub(super) is_owned: bool,
    pub(super) may_use_schema: bool,
    pub(super) may_select: bool,
    pub(super) may_select_ctid: bool,
    pub(super) hides_rows: bool,
    pub(super) is_of_extension: bool,
    pub(super) inheriting_table: Option<TableName>,
    pub(super) born_attached: bool,
    pub(super) attributes: Vec<Attribute>,
    pub(super) unique_indexes: Vec<UniqueIndex>,
    pub(super) listing: Option<Listing>,
    /// Set if the publication has the relation's schema. It changes when either leaves and returns.
    pub(super) schema_listing: Option<String>,
}

impl RelationRow {
    pub(super) fn columns(&self) -> impl Iterator<Item = &Attribute> {
        self.attributes.iter().filter(|attribute| !attribute.is_dropped)
    }

    pub(super) fn primary_key(&self) -> Option<&UniqueIndex> {
        self.unique_indexes.iter().find(|index| index.primary_key.is_some())
    }

    /// Whether rows that agree in these columns are never in different partitions of this relation.
    pub(super) fn is_divided_by(&self, names: &BTreeSet<&str>) -> bool {
        let is_named =
            |attnum: &i16| self.columns().any(|c| c.attnum == *attnum && names.contains(&*c.name));
        self.partition_key.iter().flat_map(|key| &key.attnums).all(is_named)
    }

    pub(super) fn has_unique_index(&self, names: &BTreeSet<&str>) -> bool {
        self.unique_indexes.iter().any(|index| self.names_in(index) == *names)
    }

    pub(super) fn names_in(&self, index: &UniqueIndex) -> BTreeSet<&str> {
        let indexed = self.columns().filter(|column| index.attnums.contains(&column.attnum));
        indexed.map(|column| column.name.as_str()).collect()
    }
}
