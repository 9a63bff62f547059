//! What the catalog says of each part of a table: which rows it has, and how to read them.

use std::collections::BTreeMap;

use waldelta_model::{
    Bound, BoundValues, ColumnDef, ColumnType, Oid, Partition, RowKey, SOURCE_ATTNUM,
    SOURCE_COLUMN, Storage, TableDef, TableName,
};

use super::definition::{Tree, unsupported};
use super::rows::{Attribute, RelationRow};
use super::{DroppedColumn, Readable, Table, Unfit};

const TEXT: Oid = 25;

pub(super) fn dropped_columns(
    relation: &RelationRow,
    replicated: &[&Attribute],
) -> Option<(Oid, Vec<DroppedColumn>)> {
    let (mut dropped, mut place) = (Vec::new(), 0);
    for &Attribute { attnum, xmin, is_dropped, ref name, .. } in &relation.attributes {
        dropped.extend(is_dropped.then_some(DroppedColumn { attnum, place, xmin }));
        place += usize::from(replicated.iter().any(|column| column.name == *name));
    }
    (!dropped.is_empty()).then_some((relation.oid, dropped))
}

pub(super) fn missing_values(
    tree: &Tree<'_>,
    replicated: &[&Attribute],
) -> BTreeMap<(Oid, i16), String> {
    let mut all = BTreeMap::new();
    for (leaf, own) in tree.leaves().flat_map(|leaf| leaf.columns().map(|own| (leaf.oid, own))) {
        if let Some(value) = &own.missing {
            let column = replicated.iter().find(|column| column.name == own.name);
            all.extend(column.map(|column| ((leaf, column.attnum), value.clone())));
        }
    }
    all
}

pub(super) fn readable(tree: &Tree<'_>, row_filter: Option<Oid>) -> BTreeMap<Oid, Readable> {
    let (root, file) = (tree.root, |leaf: &RelationRow| (leaf.oid, leaf.relfilenode));
    let may_select = root.may_select || tree.is_delegated();
    let through = |from: &RelationRow, files| Readable {
        from: (from.oid, from.name.clone()),
        files,
        has_pages: may_select || root.may_select_ctid,
        row_filter,
    };
    if !may_select {
        return [(root.oid, through(root, tree.leaves().map(file).collect()))].into();
    }
    let is_open = |leaf: &RelationRow| leaf.may_select && leaf.may_use_schema && !leaf.hides_rows;
    tree.leaves()
        .map(|leaf| (leaf.oid, through(if is_open(leaf) { leaf } else { root }, vec![file(leaf)])))
        .collect()
}

pub(super) fn bounds(tree: &Tree<'_>, table: &TableDef) -> BTreeMap<Oid, Bound> {
    let key = |parent: &RelationRow| {
        let in_root = |attnum: &i16| {
            let own = parent.columns().find(|column| column.attnum == *attnum)?;
            Some(table.columns.iter().find(|column| column.name == own.name)?.attnum)
        };
        parent
            .partition_key
            .as_ref()
            .filter(|key| key.is_plain())?
            .attnums
            .iter()
            .map(in_root)
            .collect::<Option<Vec<_>>>()
    };
    let keys: BTreeMap<Oid, Vec<i16>> =
        tree.all.iter().filter_map(|it| Some((it.oid, key(it)?))).collect();
    let bound = |relation: &&RelationRow| {
        let key = keys.get(&relation.parent).cloned().unwrap_or_default();
        let values = match relation.bound.as_deref().and_then(super::bounds::parse) {
            Some(values) if values == BoundValues::Default || !key.is_empty() => values,
            _ => BoundValues::Unknown,
        };
        (relation.oid, Bound { parent: relation.parent, attached: relation.attached, key, values })
    };
    tree.all.iter().filter(|relation| relation.oid != tree.root.oid).map(bound).collect()
}

pub(super) fn source_column() -> ColumnDef {
    ColumnDef {
        attnum: SOURCE_ATTNUM,
        name: SOURCE_COLUMN.into(),
        type_oid: TEXT,
        typmod: -1,
        scalar_oid: TEXT,
        column_type: ColumnType::String,
        xmin: 0,
        has_missing: false,
        labels: None,
        inner_types: String::new(),
    }
}

/// Gives the rows of a leaf its label in `_source`. Under another label, or after `history` has changed, it
/// counts as a part that has left and come again.
pub(super) fn label(
    table: &mut Table,
    leaf: Partition,
    name: &TableName,
    history: &str,
) -> Partition {
    let (label, parent) = (name.to_string(), table.definition.oid);
    let attached = crc32fast::hash(format!("{label}/{history}").as_bytes());
    let values = BoundValues::List(vec![Some(label.clone())]);
    table.bounds.insert(leaf.oid, Bound { parent, attached, key: vec![SOURCE_ATTNUM], values });
    table.missing.insert((leaf.oid, SOURCE_ATTNUM), label);
    Partition { attached, ..leaf }
}

/// The same table with `_source` as its first column, and in its key.
pub(super) fn labelled(tree: &Tree<'_>, mut table: Table) -> Result<Table, Unfit> {
    let is_taken = table.definition.columns.iter().any(|column| column.name == SOURCE_COLUMN);
    if table.via_root || is_taken || !table.can_be_read_in_parts() {
        return unsupported(
            "its key is unique only within each partition, and its rows cannot be marked with theirs. Give the table \
             a primary key, or give each partition REPLICA IDENTITY FULL",
        );
    }
    let by_oid = BTreeMap::from_iter(tree.all.iter().map(|&relation| (relation.oid, relation)));
    let mut leaves = Vec::new();
    for leaf in table.definition.partitions().to_vec().into_iter().filter(|it| it.relfilenode != 0)
    {
        let upwards = std::iter::successors(by_oid.get(&leaf.oid), |it| by_oid.get(&it.parent));
        let history = format!("{:?}", Vec::from_iter(upwards.clone().map(|it| it.attached)));
        // The labelled table does not show what lies between its root and its leaves.
        if !upwards
            .take_while(|it| it.oid != tree.root.oid)
            .all(|it| table.born_attached.contains(&it.oid))
        {
            table.born_attached.remove(&leaf.oid);
        }
        let name = &by_oid[&leaf.oid].name;
        leaves.push(label(&mut table, leaf, name, &history));
    }
    let definition = &mut table.definition;
    definition.storage = Storage::Partitioned(leaves);
    definition.columns.insert(0, source_column());
    if let RowKey::Unique(key) = &mut definition.key {
        *key = std::iter::once(0).chain(key.iter().map(|position| position + 1)).collect();
    }
    Ok(table)
}
