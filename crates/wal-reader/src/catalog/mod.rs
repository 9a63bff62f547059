//! Reads what the source's catalog says of tables.

mod bounds;
mod definition;
mod merge;
mod parts;
mod rows;
mod signatures;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::Deserialize;
use waldelta_model::{Bound, Oid, Semantics, TableDef, TableName};

use self::definition::{Context, Tree};
pub use self::merge::{MERGED, merge};
use self::rows::{PublicationRow, RelationRow};
pub use self::signatures::{SharedSignature, Signature};
use self::types::Types;
use crate::{Delegation, Operations, Publications, SourceError, Sql};

const VISIBLE_WITHIN: Duration = Duration::from_secs(30);
/// Users' tables and views, to which a condition can be added.
const LISTED: &str = "FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid
    WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relpersistence <> 't'
    AND n.nspname <> 'information_schema'";

/// Narrows a listing down on the server. The caller decides which of the results really match.
pub enum NamePattern {
    Exact(TableName),
    /// For `LIKE` on `schema.table`.
    Like(String),
}

impl NamePattern {
    /// Makes text stand for itself in `LIKE`.
    pub fn escape(text: &str) -> String {
        text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_")
    }
}

/// Conditions for [`LISTED`], each with its parameter. Exact names have one of their own, which an index serves.
fn conditions(patterns: &[NamePattern]) -> impl Iterator<Item = (&'static str, Vec<&str>)> {
    let (mut tables, mut likes) = (Vec::new(), Vec::new());
    for pattern in patterns {
        match pattern {
            NamePattern::Exact(name) => tables.push(name.table.as_str()),
            NamePattern::Like(like) => likes.push(like.as_str()),
        }
    }
    let both = [
        ("c.relname = ANY ($1::text[]::name[])", tables),
        ("n.nspname || '.' || c.relname LIKE ANY ($1::text[])", likes),
    ];
    both.into_iter().filter(|(_, names)| !names.is_empty())
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Listed {
    pub oid: Oid,
    #[serde(flatten)]
    pub name: TableName,
    pub is_partition: bool,
    pub pages: u64,
    pub purpose: Purpose,
}

/// Whose table it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Application,
    /// It lies in a schema that an extension made for itself.
    InExtensionSchema,
    /// It belongs to an extension, and lies among the application's tables.
    OfExtension,
    /// A repack tool's copy or log of another table, whose columns that one's options may hide.
    Scratch,
}

/// Why a table cannot be replicated, with the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// It is not a kind of table that can be.
    Unsupported(String),
    /// The role lacks a privilege.
    Forbidden(String),
    /// It could be replicated, but the result would be wrong.
    Blocked(String),
}

impl Unfit {
    pub fn reason(&self) -> &str {
        let (Self::Unsupported(reason) | Self::Forbidden(reason) | Self::Blocked(reason)) = self;
        reason
    }
}

/// A table that can be replicated, as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub definition: TableDef,
    pub is_published: bool,
    /// Whether its partitions' changes arrive as its own.
    pub via_root: bool,
    /// What our own publication must list for it.
    pub to_publish: Vec<(Oid, TableName)>,
    /// What a copy reads: each leaf, or else the table as a whole.
    pub(crate) readable: BTreeMap<Oid, Readable>,
    /// SQL that narrows a copy down further.
    pub condition: Option<String>,
    /// For each relation under which its changes arrive, the replicated columns in that one's order.
    pub layouts: BTreeMap<Oid, Vec<String>>,
    /// Partitions that have been empty or in this table for all their life, and never rewritten.
    pub born_attached: BTreeSet<Oid>,
    /// Generated columns that the server does not publish.
    pub left_out: Vec<String>,
    /// One of the tables that inherit from it. Their rows are not its own.
    pub inheriting_table: Option<TableName>,
    pub semantics: Semantics,
    /// By leaf and by the table's own attribute number: what rows have that are older than a column, if that
    /// is not NULL.
    pub missing: BTreeMap<(Oid, i16), String>,
    /// For the table and each partition that has any, in their order.
    pub dropped: BTreeMap<Oid, Vec<DroppedColumn>>,
    pub bounds: BTreeMap<Oid, Bound>,
    /// The parts that cannot be replicated, and that `definition` lacks: their leaves, and why.
    pub left_out_parts: Vec<(Vec<Oid>, Unfit)>,
    /// Whether it is made of several tables, whose columns go by their names.
    pub is_merged: bool,
    /// The tables that it is made of, which are itself unless it is merged.
    pub members: Vec<(Oid, TableName)>,
    /// For a merged table's leaves: each `membership` that they had before they gained columns without a value.
    pub continued: BTreeMap<Oid, Vec<String>>,
}

impl Table {
    /// Whether a copy can read any page of any leaf by itself.
    pub fn can_be_read_in_parts(&self) -> bool {
        self.readable.values().all(|readable| readable.has_pages)
    }

    /// The relations that a copy reads one by one.
    pub fn leaves(&self) -> impl Iterator<Item = Oid> {
        self.readable.keys().copied()
    }
}

/// How a copy gets at the rows of one relation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Readable {
    /// The table to select from. It is the root if the role may not read the leaf itself.
    pub(crate) from: (Oid, TableName),
    /// The leaves that are read, each with its file.
    pub(crate) files: Vec<(Oid, Oid)>,
    /// False if the role has privileges only on some columns, and `ctid` is not among them.
    pub(crate) has_pages: bool,
    /// The `pg_publication_rel` row that has its row filter.
    pub(crate) row_filter: Option<Oid>,
}

/// What is left of a column in the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DroppedColumn {
    pub attnum: i16,
    /// How many of the relation's replicated columns come before it.
    pub place: usize,
    /// The transaction that dropped it.
    pub xmin: u32,
}

pub type Described = BTreeMap<Oid, Result<Table, Unfit>>;
pub type DescribedFor = BTreeMap<(Oid, Operations), Result<Table, Unfit>>;

#[derive(Clone, Copy)]
pub struct Catalog<'a> {
    pub sql: &'a Sql,
    pub publications: &'a Publications,
    /// Whether to leave privileges out of account, for a script that is to grant them.
    pub is_planning: bool,
}

impl<'a> Catalog<'a> {
    pub fn new(sql: &'a Sql, publications: &'a Publications) -> Self {
        Self { sql, publications, is_planning: false }
    }

    /// Users' tables and views with one of these names.
    pub async fn list(&self, patterns: &[NamePattern]) -> Result<Vec<Listed>, SourceError> {
        let mut listed: Vec<Listed> = Vec::new();
        for (condition, names) in conditions(patterns) {
            let query = format!("{} {LISTED} AND {condition}", include_str!("listing.sql"));
            listed.extend(self.sql.records(&query, &[&names]).await?);
        }
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        listed.dedup_by_key(|table| table.oid);
        Ok(listed)
    }

    /// Those of these tables that still exist.
    pub async fn list_by_oid(&self, oids: &[Oid]) -> Result<Vec<Listed>, SourceError> {
        let query = format!("{} {LISTED} AND c.oid = ANY ($1)", include_str!("listing.sql"));
        self.sql.records(&query, &[&oids]).await
    }

    /// The tables that inherit from these, however indirectly. Partitions are not among them.
    pub async fn descendants(&self, parents: &[Oid]) -> Result<Vec<(Oid, TableName)>, SourceError> {
        let query = "WITH RECURSIVE heirs (oid) AS (SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY ($1)
                UNION SELECT inhrelid FROM heirs JOIN pg_inherits ON inhparent = heirs.oid)
            SELECT c.oid, n.nspname::text, c.relname::text FROM heirs JOIN pg_class c USING (oid)
            JOIN pg_namespace n ON n.oid = c.relnamespace WHERE NOT c.relispartition AND c.relpersistence <> 't'";
        let rows = self.sql.query(query, &[&parents]).await?;
        let named = |row: &tokio_postgres::Row| {
            Ok((row.try_get(0)?, TableName { schema: row.try_get(1)?, table: row.try_get(2)? }))
        };
        rows.iter().map(named).collect()
    }

    /// All partitions under a table, at any depth.
    pub async fn partitions_of(&self, table: Oid) -> Result<Vec<Oid>, SourceError> {
        let query = "WITH RECURSIVE parts (oid) AS (SELECT $1::oid UNION SELECT inhrelid FROM parts
                JOIN pg_inherits ON inhparent = parts.oid JOIN pg_class c ON c.oid = inhrelid AND c.relispartition)
            SELECT oid FROM parts WHERE oid <> $1";
        self.sql.query(query, &[&table]).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Each table for the operations that are wanted of it. Those that no longer exist are left out.
    pub async fn describe_each(
        &self,
        tables: impl IntoIterator<Item = (Oid, Operations)>,
    ) -> Result<DescribedFor, SourceError> {
        let (tables, mut described) = (BTreeSet::from_iter(tables), DescribedFor::new());
        for operations in Operations::BOTH {
            let oids = Vec::from_iter(
                tables.iter().filter(|table| table.1 == operations).map(|table| table.0),
            );
            if !oids.is_empty() {
                described.extend(
                    self.describe(&oids, operations)
                        .await?
                        .into_iter()
                        .map(|(oid, table)| ((oid, operations), table)),
                );
            }
        }
        Ok(described)
    }

    /// Tables that no longer exist are left out.
    pub async fn describe(
        &self,
        oids: &[Oid],
        operations: Operations,
    ) -> Result<Described, SourceError> {
        match (self.describe_together(oids, operations).await, oids) {
            (Err(error), &[oid]) if error.is_bad_encoding() => {
                let reason = format!(
                    "a name or enum label in it cannot be converted to UTF-8. Rename that. {error}"
                );
                Ok([(oid, Err(Unfit::Blocked(reason)))].into())
            }
            (Err(error), [_, _, ..]) if error.is_bad_encoding() => {
                let (first, second) = oids.split_at(oids.len() / 2);
                let mut described = Box::pin(self.describe(first, operations)).await?;
                described.extend(Box::pin(self.describe(second, operations)).await?);
                Ok(described)
            }
            (described, _) => described,
        }
    }

    async fn describe_together(
        &self,
        oids: &[Oid],
        operations: Operations,
    ) -> Result<Described, SourceError> {
        let version = self.sql.server.version;
        let query = "SELECT oid::int8, xmin::text::int8, puballtables AS all_tables, pubviaroot AS via_root,
                pubinsert AND pubupdate AND pubdelete AND pubtruncate AS all_operations, pubinsert AS inserts,
                coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) AS generated_columns
            FROM pg_publication p WHERE pubname = $1::text";
        let publication = self
            .sql
            .records::<PublicationRow>(query, &[&self.publications.name_for(operations)])
            .await?
            .pop();
        let publication_oid = publication.as_ref().map_or(0, |publication| publication.oid);
        let relations: Vec<RelationRow> =
            self.sql.records(&relations_query(version), &[&oids, &publication_oid]).await?;
        let used = relations.iter().flat_map(RelationRow::columns).map(|column| column.type_oid);
        let types = &Types::read(self.sql, used.collect()).await?;

        let (publication, role) = (publication.as_ref(), self.sql.server.user());
        let mut context = Context {
            publications: self.publications,
            operations,
            publication,
            types,
            version,
            role,
            is_planning: self.is_planning,
            delegated: BTreeSet::new(),
        };
        let families = || relations.chunk_by(|a, b| a.root == b.root);
        if !self.is_planning {
            let trees = families().filter_map(|all| Tree::new(&context, all));
            let unowned = Vec::from_iter(trees.flat_map(|tree| tree.unowned()).map(|it| it.oid));
            context.delegated =
                Delegation(self.publications).admitted(self.sql, &unowned, operations).await?;
        }
        let trees = families().filter_map(|all| Tree::new(&context, all));
        Ok(trees.map(|tree| (tree.root.oid, tree.define_what_fits())).collect())
    }

    /// Whether an enum label with one of these names has been renamed since the oldest change that the slot keeps.
    pub async fn were_renamed(&self, labels: &[&str], slot: &str) -> Result<bool, SourceError> {
        self.sql.value(include_str!("renamed_labels.sql"), &[&labels, &slot]).await
    }

    /// Whether none of these partitions has ever held a row that it no longer shows, or holds one now.
    pub async fn are_pristine(&self, partitions: &[Oid]) -> Result<bool, SourceError> {
        self.all_are("relkind = 'p' OR relfilenode = oid AND pg_relation_size(oid) = 0", partitions)
            .await
    }

    pub async fn are_empty(&self, leaves: &[Oid]) -> Result<bool, SourceError> {
        self.all_are("pg_relation_size(oid) = 0", leaves).await
    }

    /// False if one is locked, since the caller must not wait for that.
    async fn all_are(&self, condition: &str, relations: &[Oid]) -> Result<bool, SourceError> {
        let query = format!(
            "SELECT CASE WHEN set_config('lock_timeout', '50ms', true) IS NOT NULL THEN
                (SELECT coalesce(bool_and({condition}), false) FROM pg_class WHERE oid = ANY ($1)) END"
        );
        match self.sql.value(&query, &[&relations]).await {
            Err(error) if error.code() == Some("55P03") => Ok(false),
            answer => answer,
        }
    }

    /// A commit reaches the stream a moment before queries see it, and under synchronous
    /// replication much longer before. Call this before asking the catalog about its DDL.
    pub async fn await_visible(&self, xids: &[u32]) -> Result<(), SourceError> {
        let started = Instant::now();
        while !xids.is_empty() {
            let snapshot: String =
                self.sql.value("SELECT pg_current_snapshot()::text", &[]).await?;
            if xids.iter().all(|&xid| is_visible(xid, &snapshot)) {
                break;
            }
            if started.elapsed() > VISIBLE_WITHIN {
                return Err(SourceError::Silent(VISIBLE_WITHIN));
            }
            tokio::time::sleep(
                started.elapsed().clamp(Duration::from_millis(1), Duration::from_millis(200)),
            )
            .await;
        }
        Ok(())
    }
}

/// `snapshot` is `xmin:xmax:running,…`, with epochs, which the stream's xids lack.
fn is_visible(xid: u32, snapshot: &str) -> bool {
    let mut ids = snapshot
        .split([':', ','])
        .skip(1)
        .filter_map(|id| id.parse::<u64>().ok())
        .map(|id| id as u32);
    let has_ended = ids.next().is_some_and(|xmax| (xid.wrapping_sub(xmax) as i32) < 0);
    has_ended && ids.all(|running| running != xid)
}

fn relations_query(version: u32) -> String {
    let schema_listing = "(SELECT s.oid || '.' || (SELECT max(d.xmin::text) FROM pg_depend d
            WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.refclassid = 'pg_namespace'::regclass)
        FROM pg_publication_namespace s WHERE s.pnnspid = n.oid AND s.pnpubid = $2)";
    let (has_filter, column_list, schema_listing) = match version {
        ..15 => ("false", "NULL", "NULL"),
        _ => ("r.prqual IS NOT NULL", "r.prattrs::int2[]", schema_listing),
    };
    include_str!("relations.sql")
        .replace("{has_filter}", has_filter)
        .replace("{column_list}", column_list)
        .replace("{schema_listing}", schema_listing)
}

#[cfg(test)]
mod tests {
    use super::is_visible;

    #[test]
    fn a_transaction_is_visible_once_it_is_below_xmax_and_not_running() {
        assert!(is_visible(11, "10:20:10,14"));
        assert!(!is_visible(14, "10:20:10,14"));
        assert!(!is_visible(20, "20:20:"));
        assert!(is_visible(u32::MAX, "4294967300:4294967300:"));
    }
}
