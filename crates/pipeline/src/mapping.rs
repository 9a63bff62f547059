//! From a source table's columns to a target's.

use std::collections::BTreeMap;

use foldhash::HashSet;
use waldelta_model::{
    Cell, Column, ColumnDef, ColumnType, Oid, RowKey, TableDef, TableSchema, TypeOverride,
    column_names,
};
use waldelta_wal_reader::Table;
use waldelta_wal_reader::pgoutput::Relation;

use crate::schema_change::same_text;

const NUMERIC: Oid = 1700;

fn with_scalar(column_type: &ColumnType, scalar: ColumnType) -> ColumnType {
    match column_type {
        ColumnType::Array { element, delimiter } => ColumnType::Array {
            element: with_scalar(element, scalar).into(),
            delimiter: *delimiter,
        },
        _ => scalar,
    }
}

fn overridden(
    column: &ColumnDef,
    wanted: TypeOverride,
    is_key: bool,
) -> Result<ColumnType, String> {
    use ColumnType::{Integer, Long, Short, Timestamp, TimestampNtz};
    let natural = column.column_type.scalar();
    let is_integer = matches!(natural, Short | Integer | Long);
    let is_number = is_integer || column.scalar_oid == NUMERIC;
    let refused = |why: &str| {
        Err(format!("`types` cannot make column {:?} {}: {why}", column.name, String::from(wanted)))
    };
    let scalar = match wanted {
        TypeOverride::String => return Ok(ColumnType::String),
        TypeOverride::Timestamp if matches!(natural, Timestamp | TimestampNtz) => Timestamp,
        TypeOverride::Timestamp => return refused("it is not a timestamp"),
        _ if !is_number => return refused("it is neither an integer nor a numeric"),
        TypeOverride::Decimal { precision, scale } => ColumnType::Decimal { precision, scale },
        TypeOverride::Long if is_integer || !is_key => Long,
        TypeOverride::Double if !is_key => ColumnType::Double,
        TypeOverride::Long | TypeOverride::Double => {
            return refused("it is part of the key, which must stay exact");
        }
    };
    Ok(with_scalar(&column.column_type, scalar))
}

/// Overrides for columns that the table lacks are passed over.
pub(crate) fn table_schema(
    table: &TableDef,
    types: &BTreeMap<String, TypeOverride>,
) -> Result<TableSchema, String> {
    let names = column_names(table.columns.iter().map(|column| column.name.as_str()));
    let column = |(position, (source, name)): (usize, (&ColumnDef, String))| {
        let is_key = matches!(&table.key, RowKey::Unique(key) if key.contains(&position));
        let column_type = match types.get(&source.name) {
            Some(&wanted) => overridden(source, wanted, is_key)?,
            None => source.column_type.clone(),
        };
        Ok(Column { name, source_name: source.name.clone(), column_type })
    };
    let columns =
        table.columns.iter().zip(names).enumerate().map(column).collect::<Result<_, String>>()?;
    Ok(TableSchema { columns, key: table.key.clone() })
}

/// How one relation's tuples fit the table as the catalog last showed it.
pub(crate) struct Layout {
    pub(crate) width: usize,
    /// For each of the table's columns, its place in the tuple. None if that is the same.
    places: Option<Vec<usize>>,
    /// The labels of each enum column, by its place in the tuple.
    enums: Vec<(usize, HashSet<Vec<u8>>)>,
}

impl Layout {
    /// A Relation message describes the table at the stream's position, which may be before columns
    /// were added. Any other difference means DDL of which the catalog no longer shows a trace.
    /// The catalog has no column order for a partition that `has_left` the table.
    pub(crate) fn new(relation: &Relation, table: &Table, has_left: bool) -> Option<Layout> {
        let (definition, width) = (&table.definition, relation.columns.len());
        let names = relation.columns.iter().map(|column| &column.name);
        if !has_left && !names.eq(table.layouts.get(&relation.oid)?.get(..width)?) {
            return None;
        }
        let place = |column: &ColumnDef| {
            let place = relation.columns.iter().position(|sent| sent.name == column.name)?;
            same_text(relation.columns[place].type_oid, column.type_oid).then_some(place)
        };
        let places: Vec<usize> =
            definition.columns.get(..width)?.iter().map(place).collect::<Option<_>>()?;

        let identity = (0..width).filter(|&column| relation.columns[places[column]].in_identity);
        let identifies = match &definition.key {
            // The root's message has the root's identity, but the leaves' decide what is sent.
            _ if table.via_root => true,
            // Under FULL, only a constraint that has lasted shows that the key was unique.
            RowKey::Unique(_) if relation.identity_is_full => definition.key_constraint.is_some(),
            RowKey::Unique(key) => identity.eq(key.iter().copied()),
            RowKey::WholeRow => relation.identity_is_full,
        };
        let labels = |(column, &place): (&ColumnDef, &usize)| {
            Some((
                place,
                column
                    .labels
                    .as_ref()?
                    .iter()
                    .map(|label| label.label.clone().into_bytes())
                    .collect(),
            ))
        };
        let enums = definition.columns.iter().zip(&places).filter_map(labels).collect();
        identifies.then(|| Layout {
            width,
            enums,
            places: Some(places).filter(|places| !places.is_sorted()),
        })
    }

    /// False if the tuple has a label that was added or renamed since the catalog was read.
    pub(crate) fn knows_labels(&self, tuple: &[Cell<'_>]) -> bool {
        self.enums.iter().all(|(place, labels)| match tuple.get(*place) {
            Some(Cell::Text(label)) => labels.contains(*label),
            _ => true,
        })
    }

    /// Puts a tuple's cells in the table's order.
    pub(crate) fn arrange(&self, tuple: &mut Vec<Cell<'_>>) {
        if let Some(places) = self.places.as_ref().filter(|_| !tuple.is_empty()) {
            places.iter().for_each(|&place| tuple.push(tuple[place]));
            tuple.drain(..self.width);
        }
    }
}
