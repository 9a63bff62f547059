//! Makes one table of several, such as tenants' tables or a parent and those that inherit from it.
//!
//! It has every column that any of them has, by its name, and each row has its table's name in `_source`.
//! Each leaf's `membership` has a digest of its own table's columns, so DDL on one table concerns that part alone.

use std::collections::{BTreeMap, BTreeSet};

use waldelta_model::{
    ColumnDef, Oid, Partition, RowKey, SOURCE_COLUMN, Semantics, Storage, TableDef, TableName,
};

use super::parts::{label, source_column};
use super::{Table, Unfit};

/// The OID of every merged table.
pub const MERGED: Oid = 0;
const FIRST_USER_OID: Oid = 16384;
const MOST_COLUMNS: usize = 1600;

fn key_names(table: &TableDef) -> Option<BTreeSet<&str>> {
    let RowKey::Unique(key) = &table.key else { return None };
    Some(key.iter().map(|&position| &*table.columns[position].name).collect())
}

/// Whether the lake stores both alike, and they mean the same. Each tenant may have enums of its own.
fn is_alike(a: &ColumnDef, b: &ColumnDef) -> bool {
    let kind = |column: &ColumnDef| match column.scalar_oid {
        1043 => 25,
        oid => oid.min(FIRST_USER_OID),
    };
    a.column_type == b.column_type && kind(a) == kind(b)
}

/// Why `new` cannot join the tables so far, of which `first` has the key and `columns` each name's first table.
fn conflict(
    new: &Table,
    first: &TableDef,
    columns: &BTreeMap<&str, (&ColumnDef, &TableName)>,
) -> Option<String> {
    let (name, own) = (&new.definition.name, &new.definition.columns);
    if own.iter().any(|column| column.name == SOURCE_COLUMN) {
        return Some(format!(
            "{name} has a column {SOURCE_COLUMN}, or a key that is unique only in each partition. Leave it out with `exclude`"
        ));
    }
    if new.via_root || !new.can_be_read_in_parts() {
        return Some(format!(
            "{name} is published through its root, or the role may read only some of its columns. Mend that, or leave it out with `exclude`"
        ));
    }
    if key_names(&new.definition) != key_names(first) {
        return Some(format!(
            "{name} has another key than {}. Give both the same, or leave one out with `exclude`",
            first.name
        ));
    }
    if columns.len() + own.iter().filter(|it| !columns.contains_key(&*it.name)).count()
        > MOST_COLUMNS
    {
        return Some(format!(
            "with {name} it would have more than {MOST_COLUMNS} columns. Leave that out with `exclude`"
        ));
    }
    own.iter().find_map(|column| {
        let (_, other) = columns.get(&*column.name).filter(|(known, _)| !is_alike(known, column))?;
        Some(format!(
            "the column {:?} has another type in {name} than in {other}. Give both the same, or leave one out with `exclude`",
            column.name
        ))
    })
}

/// A digest of all that the stored values of the table's first `count` columns depend on, but for its files.
fn digest(member: &Table, count: usize) -> String {
    let table = &member.definition;
    let columns = table.columns[..count].iter().map(|it| {
        (it.attnum, &it.name, it.scalar_oid, &it.column_type, &it.labels, &it.inner_types)
    });
    let facts = serde_json::json!([
        Vec::from_iter(columns),
        table.dropped_columns,
        table.key,
        table.key_constraint,
        member.left_out
    ]);
    let facts = facts.to_string();
    format!("{:08x}-{}", crc32fast::hash(facts.as_bytes()), facts.len())
}

/// Adds a table's leaves.
fn add(merged: &mut Table, member: &Table, leaves: &mut Vec<Partition>) {
    let own = &member.definition;
    let is_valueless = |it: &&ColumnDef| !it.has_missing && it.inner_types.is_empty();
    let least = own.columns.len() - own.columns.iter().rev().take_while(is_valueless).count();
    let digests =
        Vec::from_iter((least..=own.columns.len()).rev().map(|count| digest(member, count)));
    let parts = match own.storage {
        Storage::Heap { relfilenode } => {
            vec![Partition { oid: own.oid, relfilenode, attached: 0, membership: String::new() }]
        }
        Storage::Partitioned(ref all) => all.clone(),
    };
    for leaf in parts.iter().filter(|it| it.relfilenode != 0) {
        let mut all =
            digests.iter().map(|digest| format!("{}/{}/{digest}", own.membership, leaf.membership));
        let membership = all.next().unwrap_or_default();
        merged.continued.insert(leaf.oid, all.collect());
        let upwards =
            std::iter::successors(member.bounds.get(&leaf.oid), |it| member.bounds.get(&it.parent));
        let history = format!("{:?}", Vec::from_iter(upwards.map(|it| it.attached)));
        leaves.push(label(merged, Partition { membership, ..leaf.clone() }, &own.name, &history));
    }
    merged.born_attached.extend(member.born_attached.iter().chain([&own.oid]));
    merged.members.extend_from_slice(&member.members);
    merged.is_published &= member.is_published;
    merged.to_publish.extend_from_slice(&member.to_publish);
    merged.readable.extend(member.readable.clone());
    merged.layouts.extend(member.layouts.clone());
    merged.left_out_parts.extend_from_slice(&member.left_out_parts);
    let collated = own.columns.iter().filter(|it| member.semantics.collated.contains(&it.attnum));
    let names = BTreeSet::from_iter(collated.map(|column| &column.name));
    merged.semantics.collated.extend(
        merged.definition.columns.iter().filter(|it| names.contains(&it.name)).map(|it| it.attnum),
    );
}

/// Each column keeps the number that it had in `previous`.
fn definition(name: &TableName, members: &[&Table], previous: Option<&TableDef>) -> TableDef {
    let (mut columns, mut seen) = (vec![source_column()], BTreeSet::new());
    let mut last_attnum = previous.map_or(0, |previous| previous.last_attnum);
    for own in
        members.iter().flat_map(|it| &it.definition.columns).filter(|it| seen.insert(&it.name))
    {
        let known =
            previous.and_then(|previous| previous.columns.iter().find(|it| it.name == own.name));
        columns.push(match known {
            Some(known) if is_alike(known, own) => known.clone(),
            _ => {
                last_attnum = last_attnum.saturating_add(i16::from(known.is_none()));
                let attnum = known.map_or(last_attnum, |known| known.attnum);
                ColumnDef {
                    attnum,
                    xmin: 0,
                    has_missing: false,
                    labels: None,
                    inner_types: String::new(),
                    ..own.clone()
                }
            }
        });
    }
    columns.sort_by_key(|column| column.attnum);
    let key = members.first().and_then(|first| key_names(&first.definition)).map_or(
        RowKey::WholeRow,
        |names| {
            RowKey::Unique(
                (0..columns.len())
                    .filter(|&n| n == 0 || names.contains(&*columns[n].name))
                    .collect(),
            )
        },
    );
    TableDef {
        oid: MERGED,
        name: name.clone(),
        dropped_columns: last_attnum - (columns.len() as i16 - 1),
        columns,
        last_attnum,
        key,
        key_constraint: members
            .iter()
            .all(|it| it.definition.key_constraint.is_some())
            .then_some(MERGED),
        storage: Storage::Partitioned(Vec::new()),
        membership: String::new(),
    }
}

/// `previous` is the table as the lake has it. Of two tables that conflict, one that it lacks is left out.
pub fn merge<'a>(
    name: &TableName,
    members: impl IntoIterator<Item = (Oid, &'a TableName, &'a Result<Table, Unfit>)>,
    previous: Option<&TableDef>,
) -> Result<Table, Unfit> {
    let known = BTreeSet::from_iter(previous.into_iter().flat_map(TableDef::relations));
    let mut members = Vec::from_iter(members);
    members.sort_by_key(|&(_, name, table)| {
        (!table.iter().flat_map(Table::leaves).any(|it| known.contains(&it)), name)
    });
    let (mut fit, mut left_out_parts, mut columns) =
        (Vec::<&Table>::new(), Vec::new(), BTreeMap::new());
    for (oid, name, table) in members {
        let said = |reason: &String| format!("{name} cannot be replicated: {reason}");
        match table {
            Err(Unfit::Unsupported(reason)) => {
                left_out_parts.push((vec![oid], Unfit::Unsupported(said(reason))))
            }
            Err(Unfit::Forbidden(reason)) => {
                left_out_parts.push((vec![oid], Unfit::Forbidden(said(reason))))
            }
            Err(Unfit::Blocked(reason)) => {
                left_out_parts.push((vec![oid], Unfit::Blocked(said(reason))))
            }
            Ok(table) => match conflict(table, &fit.first().unwrap_or(&table).definition, &columns)
            {
                Some(reason) => {
                    left_out_parts.push((table.leaves().collect(), Unfit::Blocked(reason)))
                }
                None => {
                    for column in &table.definition.columns {
                        columns.entry(&*column.name).or_insert((column, name));
                    }
                    fit.push(table);
                }
            },
        }
    }
    if fit.is_empty() {
        let nothing =
            || Unfit::Unsupported("no table matches it; any data stays in the lake".into());
        return Err(left_out_parts.pop().map_or_else(nothing, |(_, unfit)| unfit));
    }
    let mut merged = Table {
        definition: definition(name, &fit, previous),
        is_published: true,
        via_root: false,
        to_publish: Vec::new(),
        readable: BTreeMap::new(),
        condition: None,
        layouts: BTreeMap::new(),
        born_attached: BTreeSet::new(),
        left_out: Vec::from_iter(BTreeSet::from_iter(
            fit.iter().flat_map(|it| it.left_out.clone()),
        )),
        inheriting_table: None,
        semantics: Semantics::default(),
        missing: BTreeMap::new(),
        dropped: BTreeMap::new(),
        bounds: BTreeMap::new(),
        left_out_parts,
        is_merged: true,
        members: Vec::new(),
        continued: BTreeMap::new(),
    };
    let mut leaves = Vec::new();
    for member in fit {
        add(&mut merged, member, &mut leaves);
    }
    leaves.sort_by_key(|leaf| leaf.oid);
    merged.definition.storage = Storage::Partitioned(leaves);
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use waldelta_model::ColumnType;

    use super::super::Readable;
    use super::*;

    fn named(schema: &str) -> TableName {
        TableName { schema: schema.into(), table: "orders".into() }
    }

    /// Its key is the first column. A column is an `integer`, or `text` if its name ends in `$`.
    fn tenant(oid: Oid, schema: &str, columns: &str) -> Table {
        let column = |(name, attnum): (&str, i16)| {
            let text = ColumnDef { attnum, name: name.replace('$', ""), ..source_column() };
            match name.ends_with('$') {
                true => text,
                false => ColumnDef {
                    type_oid: 23,
                    scalar_oid: 23,
                    column_type: ColumnType::Integer,
                    ..text
                },
            }
        };
        let columns = Vec::from_iter(columns.split(' ').zip(1..).map(column));
        let readable = Readable {
            from: (oid, named(schema)),
            files: vec![(oid, oid)],
            has_pages: true,
            row_filter: None,
        };
        Table {
            definition: TableDef {
                oid,
                name: named(schema),
                last_attnum: columns.len() as i16,
                columns,
                dropped_columns: 0,
                key: RowKey::Unique(vec![0]),
                key_constraint: Some(oid),
                storage: Storage::Heap { relfilenode: oid },
                membership: String::new(),
            },
            is_published: true,
            via_root: false,
            to_publish: Vec::new(),
            readable: BTreeMap::from([(oid, readable)]),
            condition: None,
            layouts: BTreeMap::new(),
            born_attached: BTreeSet::new(),
            left_out: Vec::new(),
            inheriting_table: None,
            semantics: Semantics::default(),
            missing: BTreeMap::new(),
            dropped: BTreeMap::new(),
            bounds: BTreeMap::new(),
            left_out_parts: Vec::new(),
            is_merged: false,
            members: vec![(oid, named(schema))],
            continued: BTreeMap::new(),
        }
    }

    fn merged(tenants: &[&Table], previous: Option<&Table>) -> Table {
        let found = Vec::from_iter(tenants.iter().map(|&it| (&it.definition, Ok(it.clone()))));
        let members = found.iter().map(|(own, table)| (own.oid, &own.name, table));
        merge(&named("all"), members, previous.map(|it| &it.definition)).unwrap()
    }

    fn numbers(table: &Table) -> Vec<(i16, &str)> {
        table.definition.columns[1..].iter().map(|it| (it.attnum, &*it.name)).collect()
    }

    #[test]
    fn columns_keep_their_numbers_while_tenants_come_and_go() {
        let (a, b) = (tenant(10, "a", "id note$"), tenant(11, "b", "id total"));
        let first = merged(&[&b], None);
        assert_eq!(numbers(&first), [(1, "id"), (2, "total")]);

        let both = merged(&[&a, &b], Some(&first));
        assert_eq!(numbers(&both), [(1, "id"), (2, "total"), (3, "note")]);
        assert_eq!(both.definition.key, RowKey::Unique(vec![0, 1]));

        let last = merged(&[&a], Some(&both));
        assert_eq!(numbers(&last), [(1, "id"), (3, "note")]);
        assert_eq!(numbers(&merged(&[&a, &b], Some(&last)))[2], (4, "total"));
    }

    #[test]
    fn of_two_that_conflict_the_one_in_the_lake_stays_and_both_are_named() {
        let known = tenant(11, "b", "id total");
        let previous = merged(&[&known], None);
        for (columns, cause) in [("id total$", "another type"), ("total id", "another key")] {
            let table = merged(&[&tenant(10, "a", columns), &known], Some(&previous));
            assert_eq!(table.members, known.members);
            let [(leaves, unfit)] = &table.left_out_parts[..] else { panic!("one is left out") };
            assert_eq!(leaves, &[10]);
            for part in [cause, "a.orders", "b.orders"] {
                assert!(unfit.reason().contains(part), "{unfit:?} lacks {part}");
            }
        }
    }

    #[test]
    fn a_part_continues_only_after_gaining_columns_that_have_no_value() {
        let before = merged(&[&tenant(10, "a", "id total")], None);
        let membership = &before.definition.partitions()[0].membership;
        let continues =
            |now: &Table| merged(&[now], Some(&before)).continued[&10].contains(membership);

        let mut wider = tenant(10, "a", "id total note$");
        assert!(continues(&wider));
        wider.definition.columns[2].has_missing = true;
        assert!(!continues(&wider));
        assert!(!continues(&tenant(10, "a", "id amount note$")));
    }
}
