//! Records changes that the source made before DDL which the catalog already shows.
//!
//! A mirror drops those, since its copy has their outcome. A target that retains rows must have each
//! of them. The stream names columns as they then were and has no attribute numbers, so they are
//! followed from the definition that the target last had, one Relation message after another.

use std::sync::Arc;

use foldhash::HashMap;
use waldelta_model::{
    Cell, ColumnDef, Mode, Oid, Origin, Role, Shaping, Stamp, TableDef, TableSchema,
};
use waldelta_state::Covered;
use waldelta_wal_reader::SourceError;
use waldelta_wal_reader::pgoutput::{Change, ChangeKind, Relation};
use waldelta_writer::Changes;

use crate::shape::{RowChange, Shape};

/// Where a sent value goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Slot {
    /// A position among the table's present columns, followed by the target's dropped ones.
    Column(usize),
    /// The column came and went between two looks at the catalog.
    Rescued,
    Nowhere,
}

#[derive(Clone)]
struct Sent {
    name: String,
    type_oid: Oid,
    slot: Slot,
}

pub(crate) struct Backlog {
    shape: Shape,
    /// The columns as the target last had them, and as they are now.
    before: Vec<Sent>,
    now: Vec<Sent>,
    /// For a column of which nothing is known: it may be a hidden one under a passing name.
    unknown: Slot,
    /// The slots of the key's columns.
    key: Vec<usize>,
    /// What each relation's last message had.
    relations: HashMap<Oid, Vec<Sent>>,
    tables: [Oid; 2],
}

fn has_names(columns: &[Sent], relation: &Relation) -> bool {
    relation.columns.iter().map(|column| &column.name).eq(columns.iter().map(|column| &column.name))
}

/// The columns of `relation`, of which `previous` is the last that is known.
fn follow(relation: &Relation, previous: &[Sent], now: &[Sent], unknown: Slot) -> Vec<Sent> {
    if has_names(now, relation) {
        return now.to_vec();
    }
    let named = |among: &[Sent], name: &str| {
        among.iter().find(|column| column.name == name).map(|column| column.slot)
    };
    let mut slots: Vec<_> =
        relation.columns.iter().map(|column| named(previous, &column.name)).collect();
    for (position, column) in relation.columns.iter().enumerate() {
        let was_renamed = |earlier: &&Sent| {
            previous.len() == slots.len()
                && earlier.type_oid == column.type_oid
                && relation.columns.iter().all(|c| c.name != earlier.name)
        };
        let present = named(now, &column.name).filter(|slot| !slots.contains(&Some(*slot)));
        slots[position] = slots[position]
            .or(present)
            .or(previous.get(position).filter(was_renamed).map(|earlier| earlier.slot));
    }
    let sent = relation.columns.iter().zip(slots);
    sent.map(|(column, slot)| Sent {
        name: column.name.clone(),
        type_oid: column.type_oid,
        slot: slot.unwrap_or(unknown),
    })
    .collect()
}

impl Backlog {
    /// `shape` and `shaping` are those of `now`, and `stored` is the target's whole schema.
    pub(crate) fn new(
        covered: &Covered,
        now: &TableDef,
        shaping: &Shaping,
        shape: &Shape,
        stored: Arc<TableSchema>,
    ) -> Self {
        let (before, width) = (&covered.definition, now.columns.len());
        let same = |old: &ColumnDef| {
            now.columns.iter().position(|new| before.oid == now.oid && new.attnum == old.attnum)
        };
        let slot = |old: &ColumnDef| {
            let origin = Some(Origin { table: before.oid, attnum: old.attnum });
            let dropped = stored
                .columns_that_are(Role::Dropped)
                .position(|column| column.origin == origin)
                .map(|n| width + n);
            let namesake =
                now.columns.iter().position(|new| new.name == old.name).filter(|&position| {
                    before.columns.iter().all(|other| same(other) != Some(position))
                        && (shaping.hides(&old.name) || !covered.shaping.hides(&old.name))
                });
            same(old).or(dropped).or(namesake).map_or(Slot::Nowhere, Slot::Column)
        };
        let sent = |column: &ColumnDef, slot| Sent {
            name: column.name.clone(),
            type_oid: column.type_oid,
            slot,
        };
        let in_table = |column: usize| {
            now.columns.iter().position(|c| c.name == stored.columns[column].source_name)
        };
        Self {
            before: before.columns.iter().map(|column| sent(column, slot(column))).collect(),
            now: now
                .columns
                .iter()
                .zip(0..)
                .map(|(column, n)| sent(column, Slot::Column(n)))
                .collect(),
            unknown: if shaping.hides_any() || covered.shaping.hides_any() {
                Slot::Nowhere
            } else {
                Slot::Rescued
            },
            key: stored.key_columns().into_iter().filter_map(in_table).collect(),
            relations: HashMap::default(),
            tables: [before.oid, now.oid],
            shape: shape.with_dropped(stored, width),
        }
    }

    pub(crate) fn new_changes(&self) -> Changes {
        let mut changes = Changes::new(self.shape.schema.clone());
        changes.loosen();
        changes
    }

    /// Whether truncating these relations empties the table.
    pub(crate) fn is_among(&self, oids: &[Oid]) -> bool {
        self.tables.iter().any(|table| oids.contains(table))
    }

    pub(crate) fn apply(
        &mut self,
        relation: &Relation,
        change: &Change<'_>,
        stamp: Stamp,
        changes: &mut Changes,
    ) -> Result<(), SourceError> {
        let sent = self.relations.entry(relation.oid).or_insert_with(|| self.before.clone());
        if !has_names(sent, relation) {
            *sent = follow(relation, sent, &self.now, self.unknown);
        }
        let (mut old, mut new) = (Vec::new(), Vec::new());
        change.read(sent.len(), &mut old, &mut new)?;
        let stray = |(column, cell): (&Sent, &Cell<'_>)| match cell {
            Cell::Text(text) if column.slot == Slot::Rescued => {
                Some((column.name.clone(), String::from_utf8_lossy(text).into_owned()))
            }
            _ => None,
        };
        changes.set_strays(sent.iter().zip(&new).filter_map(stray));
        let width = self.now.len() + self.shape.schema.columns_that_are(Role::Dropped).count();
        let [old, mut new] = [old, new].map(|tuple| {
            let mut row = vec![Cell::Null; if tuple.is_empty() { 0 } else { width }];
            for (column, cell) in sent.iter().zip(tuple) {
                if let Slot::Column(position) = column.slot {
                    row[position] = cell;
                }
            }
            row
        });

        // Without a column of its key, a change would end whichever row has NULL there. A table
        // without a key goes by all its columns, and rightly has NULL in those that are newer.
        let schema = &self.shape.schema;
        let can_end = schema.mode == Mode::Changelog
            || schema.key == waldelta_model::RowKey::WholeRow
            || self
                .key
                .iter()
                .all(|&key| sent.iter().any(|column| column.slot == Slot::Column(key)));
        let (kind, old) = match change.kind {
            kind if can_end => (kind, &old[..]),
            ChangeKind::Delete => return Ok(()),
            _ => (ChangeKind::Insert, &[][..]),
        };
        changes.stamp = stamp;
        self.shape.apply(
            RowChange { kind, old, old_is_whole: change.has_whole_old_row(), new: &mut new },
            false,
            changes,
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use waldelta_model::TableName;
    use waldelta_wal_reader::pgoutput::RelationColumn;

    use super::{Slot::*, *};

    #[test]
    fn columns_are_followed_through_names_that_the_catalog_no_longer_has() {
        let known = |names: &str| {
            Vec::from_iter(names.split(' ').zip(0..).map(|(name, n)| Sent {
                name: name.into(),
                type_oid: 25,
                slot: Column(n),
            }))
        };
        let (mut previous, now) = (known("id a b"), known("id c b d"));
        let steps = [
            ("id passing b", vec![Column(0), Column(1), Column(2)]),
            ("id passing b brief", vec![Column(0), Column(1), Column(2), Rescued]),
            ("id c b brief d", vec![Column(0), Column(1), Column(2), Rescued, Column(3)]),
            ("id c b d", vec![Column(0), Column(1), Column(2), Column(3)]),
        ];
        for (names, slots) in steps {
            let column =
                |name: &str| RelationColumn { name: name.into(), type_oid: 25, in_identity: false };
            let name = TableName { schema: "s".into(), table: "t".into() };
            let relation = Relation {
                oid: 1,
                name,
                identity_is_full: false,
                columns: names.split(' ').map(column).collect(),
            };
            previous = follow(&relation, &previous, &now, Rescued);
            assert_eq!(Vec::from_iter(previous.iter().map(|column| column.slot)), slots, "{names}");
        }
    }
}
