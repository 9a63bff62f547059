//! Reads what the source's catalog says of tables.

mod definition;
mod rows;
mod signatures;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::Deserialize;
use waldelta_model::{Oid, Semantics, TableDef, TableName};

use self::definition::{Context, Tree};
use self::rows::{PublicationRow, RelationRow};
pub use self::signatures::{SharedSignature, Signature};
use self::types::Types;
use crate::{Operations, Publications, SourceError, Sql};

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

/// A table that can be replicated, as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub definition: TableDef,
    pub is_published: bool,
    /// Whether its partitions' changes arrive as its own.
    pub via_root: bool,
    /// What our own publication must list for it.
    pub to_publish: Vec<(Oid, TableName)>,
    /// False if the role has privileges only on columns. The table cannot then be read in ranges.
    pub(crate) may_select_ctid: bool,
    /// The `pg_publication_rel` row that has its row filter.
    pub(crate) row_filter: Option<Oid>,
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
        let context = &Context {
            publications: self.publications,
            operations,
            publication,
            types,
            version,
            role,
            is_planning: self.is_planning,
        };
        let define = |all: &[RelationRow]| {
            let root = all.iter().find(|relation| relation.oid == relation.root)?;
            Some((root.oid, Tree { context, root, all }.define()))
        };
        Ok(relations.chunk_by(|a, b| a.root == b.root).filter_map(define).collect())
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
