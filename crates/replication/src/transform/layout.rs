//! From a relation's tuples to its table's columns.

use foldhash::HashSet;
use waldelta_model::{Cell, ColumnDef, Mode, RowKey};
use waldelta_wal_reader::Table;
use waldelta_wal_reader::pgoutput::Relation;

use crate::fingerprint::same_text;

/// How one relation's tuples fit the table as the catalog last showed it.
pub(crate) struct Layout {
    pub(crate) width: usize,
    /// If so, the mark on an old tuple tells the root's identity and not what was sent.
    pub(crate) via_root: bool,
    /// For each of the table's columns, its place in the tuple. None if that is the same.
    places: Option<Vec<usize>>,
    /// The labels of each enum column, by its place in the tuple.
    enums: Vec<(usize, HashSet<Vec<u8>>)>,
}

impl Layout {
    /// A Relation message describes the table at the stream's position, which may be before columns
    /// were added. Any other difference means DDL of which the catalog no longer shows a trace.
    /// The catalog has no column order for a partition that `has_left` the table.
    pub(crate) fn new(
        relation: &Relation,
        table: &Table,
        has_left: bool,
        mode: Mode,
    ) -> Option<Layout> {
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
            _ if mode == Mode::Append => true,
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
            via_root: table.via_root,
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
