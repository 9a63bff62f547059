//! The SQL that locks one leaf of a table, and selects its rows.

use waldelta_model::{Oid, SOURCE_ATTNUM, quote_identifier, quote_literal};

use super::share::Task;
use crate::connection::Wire;
use crate::{SourceError, Table};

/// A leaf that a connection has locked, until it rolls back to its savepoint.
pub(super) struct Access {
    pub(super) leaf: Oid,
    /// It ends in a condition.
    select: String,
    has_pages: bool,
}

fn changed(error: SourceError) -> SourceError {
    match error.code() {
        Some("42P01" | "3F000") => SourceError::TableChanged,
        _ => error,
    }
}

/// A merged table's leaf may lack some columns, and no leaf has `_source`.
fn columns(table: &Table, leaf: Oid) -> String {
    let own = table.layouts.get(&leaf);
    let columns = table.definition.columns.iter().map(|column| {
        match table.missing.get(&(leaf, SOURCE_ATTNUM)) {
            Some(label) if column.attnum == SOURCE_ATTNUM => {
                format!("{}::text", quote_literal(label))
            }
            _ if own.is_some_and(|own| !own.contains(&column.name)) => "NULL".into(),
            _ => quote_identifier(&column.name),
        }
    });
    Vec::from_iter(columns).join(", ")
}

impl Access {
    /// Locks only the leaf, and the tables above it if it is read through its root.
    ///
    /// TRUNCATE and rewriting ALTERs are not MVCC-safe: afterwards the snapshot finds the table empty. Nor
    /// are names. So once it is locked, its file and its columns' names must still be the snapshot's.
    pub(super) async fn lock(
        wire: &mut Wire,
        table: &Table,
        leaf: Oid,
    ) -> Result<Self, SourceError> {
        let readable = table.readable.get(&leaf).ok_or(SourceError::TableChanged)?;
        let (from_oid, name) = (readable.from.0, readable.from.1.to_sql());
        let is_leaf = readable.files.iter().any(|&(oid, _)| oid == from_oid);
        let (from, mut condition) =
            (if is_leaf { format!("ONLY {name}") } else { name.clone() }, "true".to_owned());
        let mut facts = vec![format!("{}::regclass::oid = {from_oid}", quote_literal(&name))];
        if from_oid != leaf {
            // The planner leaves out the other partitions only for a condition on their key.
            let query = format!("SELECT coalesce(pg_get_partition_constraintdef({leaf}), 'false')");
            let [own] = wire.query_row(&query).await?;
            condition = format!("({own}) AND tableoid = {leaf}");
            facts.push(format!(
                "{from_oid} IN (SELECT relid::oid FROM pg_partition_ancestors({leaf}))"
            ));
        }
        let files = readable.files.iter().map(|(oid, file)| format!("({oid}, {file}), "));
        facts.push(format!(
            "(SELECT bool_and(coalesce(pg_relation_filenode(rel::oid), 0) = file::oid) FROM (VALUES {}(0, 0)) files (rel, file))",
            String::from_iter(files)
        ));
        facts.push(format!(
            "(SELECT bool_and(attname::text IS NOT DISTINCT FROM
                (pg_identify_object_as_address('pg_class'::regclass, attrelid, attnum)).object_names[3])
             FROM pg_attribute WHERE attrelid = {from_oid} AND attnum > 0 AND NOT attisdropped)"
        ));
        let filter = readable.row_filter.map_or("'true'".into(), |listing| {
            format!("(SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel WHERE oid = {listing})")
        });
        let check = format!(
            "SELECT FROM {from} WHERE {condition} LIMIT 0; SELECT coalesce({}, false), {filter}",
            facts.join(" AND ")
        );
        let [is_unchanged, filter] = wire.query_row(&check).await.map_err(changed)?;
        if is_unchanged != "t" {
            return Err(SourceError::TableChanged);
        }
        let (columns, narrowed) =
            (columns(table, leaf), table.condition.as_deref().unwrap_or("true"));
        let select = format!(
            "SELECT {columns} FROM {from} WHERE {condition} AND ({filter}) AND ({narrowed})"
        );
        Ok(Self { leaf, select, has_pages: readable.has_pages })
    }

    pub(super) async fn query(&self, wire: &mut Wire, task: &Task) -> Result<String, SourceError> {
        let (select, leaf) = (&self.select, self.leaf);
        let (columns, keys) = match task {
            Task::Pages { pages, .. } if self.has_pages => {
                return Ok(format!(
                    "{select} AND ctid >= '({},0)' AND ctid < '({},0)'",
                    pages.start, pages.end
                ));
            }
            Task::Pages { .. } => return Ok(select.clone()),
            Task::Keys { columns, keys, .. } => (columns, keys),
        };
        // Two texts can be one key, as 1.0 and 1.00 are. A row is read only for the text that it has.
        let (mut own, mut wanted, mut arrays, mut names) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut narrowed = select.clone();
        for (n, column) in columns.iter().enumerate() {
            let query = include_str!("key_type.sql")
                .replace("{leaf}", &leaf.to_string())
                .replace("{column}", &quote_literal(column));
            let ([base_type, operator], column) =
                (wire.query_row(&query).await?, quote_identifier(column));
            let texts = Vec::from_iter(keys.iter().map(|key| quote_literal(&key[n]))).join(",");
            if !operator.is_empty() {
                narrowed +=
                    &format!(" AND {column} {operator} ANY (ARRAY[{texts}]::{base_type}[])");
            } else if !base_type.is_empty() {
                own.push(column.clone());
                wanted.push(format!("k{n}::{base_type}"));
            }
            own.push(format!("concat({column}) COLLATE \"C\""));
            wanted.push(format!("k{n}"));
            arrays.push(format!("unnest(ARRAY[{texts}]::text[])"));
            names.push(format!("k{n}"));
        }
        let [own, wanted, arrays, names] =
            [own, wanted, arrays, names].map(|parts| parts.join(", "));
        Ok(format!(
            "{narrowed} AND ({own}) IN (SELECT {wanted} FROM ROWS FROM ({arrays}) keys ({names}))"
        ))
    }
}
