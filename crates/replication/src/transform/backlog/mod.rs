//! Records changes that the source made before DDL which the catalog already shows.
//!
//! A mirror drops those, since its copy has their outcome. A target that retains rows must have each
//! of them, in its new columns. Where that cannot be done exactly, the backlog says so.

mod columns;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use waldelta_model::{
    Bound, Cell, ColumnDef, ColumnType, Mode, Oid, Role, RowKey, SOURCE_ATTNUM, Shaping, TableDef,
    TableSchema,
};
use waldelta_state::{Covered, Parts};
use waldelta_wal_reader::SourceError;
use waldelta_wal_reader::pgoutput::{Change, ChangeKind, Relation};
use waldelta_writer::Changes;

use self::columns::{Candidate, Slot, align, by_name, leeway, names_agree};
use super::shape::{RowChange, Shape, origin};
use crate::fingerprint::may_be_rewritten;
use crate::spool::Commit;

const OTHER_KEY: &str = "rows were changed under a key that the target no longer has, and their earlier versions could not be found";
const UNDECIDED: &str = "a change came without a value that it needed. Identity FULL prevents that";
const AMBIGUOUS: &str =
    "columns were dropped and added under names that leave open which of them a change meant";
const SUCCEEDED: &str = "a column took another's name, and without a key it is open which earlier versions its changes ended";
const PARTLY_TRUNCATED: &str =
    "some partitions were truncated, and their rows were ended only by the next copy";

/// In a Postgres table, dropped ones included.
const MOST_COLUMNS: usize = 1600;

/// What one Relation message comes to.
struct Reading {
    slots: Vec<Slot>,
    /// The target's columns by which its changes say which row they are of. None if it lacks them.
    key: Option<Vec<usize>>,
    /// The positions of a column and of the one that later took its name, where both are sent.
    successions: Vec<(usize, usize)>,
    /// Whether another reading is as likely.
    is_ambiguous: bool,
}

pub(crate) struct Backlog {
    shape: Shape,
    before: Arc<TableDef>,
    now: Arc<TableDef>,
    /// In the order of their attribute numbers.
    candidates: Vec<Candidate>,
    /// For a column of which nothing is known: it may be a hidden one under a passing name.
    unknown: Slot,
    /// The slots of the columns that are masked or left out.
    hidden: Vec<Slot>,
    has_same_key: bool,
    is_rewritten: bool,
    readings: HashMap<Oid, Reading>,
    /// The partitions that may have rows.
    leaves: BTreeSet<Oid>,
    /// Where another table has taken the name: the one of the two that does not have it at this point.
    nameless: BTreeSet<Oid>,
    /// Each leaf's `_source`, if the table has that column.
    labels: HashMap<Oid, String>,
    /// Why the record may not be exact.
    pub(crate) doubts: BTreeSet<&'static str>,
}

fn candidates(
    covered: &Covered,
    now: &TableDef,
    shaping: &Shaping,
    stored: &TableSchema,
    unknown: Slot,
) -> Vec<Candidate> {
    let (before, is_same_table) = (&covered.definition, covered.definition.oid == now.oid);
    let same = |old: &ColumnDef| {
        now.columns.iter().position(|new| is_same_table && new.attnum == old.attnum)
    };
    let known = |column: &ColumnDef| (column.name.clone(), column.type_oid);
    let old = before.columns.iter().map(|old| {
        let origin = Some(origin(before, old));
        let dropped =
            stored.columns_that_are(Role::Dropped).position(|column| column.origin == origin);
        let namesake =
            now.columns.iter().position(|new| new.name == old.name).filter(|&position| {
                before.columns.iter().all(|other| same(other) != Some(position))
                    && (shaping.hides(&old.name) || !covered.shaping.hides(&old.name))
            });
        let slot = same(old)
            .or(dropped.map(|n| now.columns.len() + n))
            .or(namesake)
            .map_or(Slot::Nowhere, Slot::Column);
        let lasts = same(old).map(|position| known(&now.columns[position]));
        (
            old.attnum,
            Candidate { before: Some(known(old)), is_lasting: lasts.is_some(), now: lasts, slot },
        )
    });
    let new = now
        .columns
        .iter()
        .enumerate()
        .filter(|(position, _)| before.columns.iter().all(|old| same(old) != Some(*position)));
    let new = new.map(|(position, new)| {
        (
            new.attnum,
            Candidate {
                before: None,
                now: Some(known(new)),
                is_lasting: new.attnum > before.last_attnum,
                slot: Slot::Column(position),
            },
        )
    });
    let passing = (before.last_attnum + 1..=now.last_attnum)
        .filter(|&attnum| now.columns.iter().all(|new| new.attnum != attnum));
    let passing = passing.map(|attnum| (attnum, Candidate::passing(unknown)));
    let mut all: Vec<_> =
        old.chain(new).chain(passing).filter(|(attnum, _)| *attnum != SOURCE_ATTNUM).collect();
    all.sort_by_key(|&(attnum, _)| attnum);
    all.into_iter().map(|(_, candidate)| candidate).collect()
}

impl Backlog {
    /// `shape` and `shaping` are those of `now`, and `stored` is the target's whole schema.
    pub(crate) fn new(
        covered: &Covered,
        now: Arc<TableDef>,
        shaping: &Shaping,
        shape: &Shape,
        stored: Arc<TableSchema>,
    ) -> Self {
        let before = covered.definition.clone();
        let unknown = if shaping.hides_any() || covered.shaping.hides_any() {
            Slot::Nowhere
        } else {
            Slot::Rescued
        };
        let candidates = candidates(covered, &now, shaping, &stored, unknown);
        let old_slot = |column: &usize| {
            if before.columns[*column].attnum == SOURCE_ATTNUM {
                return Slot::Column(0);
            }
            let name = &before.columns[*column].name;
            candidates
                .iter()
                .find(|known| known.before.as_ref().is_some_and(|(old, _)| old == name))
                .map_or(Slot::Nowhere, |known| known.slot)
        };
        let has_same_key = matches!((&before.key, &now.key), (RowKey::Unique(old), RowKey::Unique(new)) if old.iter().map(old_slot).eq(new.iter().copied().map(Slot::Column)));
        let was_hidden = |known: &&Candidate| {
            known.now.is_none()
                && known.before.as_ref().is_some_and(|(name, _)| covered.shaping.hides(name))
        };
        Self {
            shape: shape.with_dropped(stored, now.columns.len()),
            hidden: (0..now.columns.len())
                .filter(|&n| shaping.hides(&now.columns[n].name))
                .map(Slot::Column)
                .chain(candidates.iter().filter(was_hidden).map(|known| known.slot))
                .chain([Slot::Nowhere])
                .collect(),
            leaves: before
                .partitions()
                .iter()
                .filter(|partition| partition.relfilenode != 0)
                .map(|leaf| leaf.oid)
                .collect(),
            nameless: now
                .relations()
                .filter(|_| before.oid != now.oid)
                .filter(|oid| before.relations().all(|old| old != *oid))
                .collect(),
            readings: HashMap::default(),
            labels: HashMap::default(),
            doubts: BTreeSet::new(),
            is_rewritten: may_be_rewritten(&before, &now),
            candidates,
            unknown,
            has_same_key,
            before,
            now,
        }
    }

    /// For a table that has gone, so that nothing tells which of its columns were dropped, or how many added.
    pub(crate) fn of_leaving(covered: &Covered, shape: &Shape) -> Self {
        let mut backlog = Self::new(
            covered,
            covered.definition.clone(),
            &covered.shaping,
            shape,
            shape.schema.clone(),
        );
        backlog.candidates.iter_mut().for_each(|known| known.is_lasting = false);
        backlog.candidates.resize_with(MOST_COLUMNS, || Candidate::passing(backlog.unknown));
        backlog
    }

    /// `parts` are those that the target had, and `bounds` those that the table has now.
    pub(crate) fn with_labels(mut self, parts: &Parts, bounds: &BTreeMap<Oid, Bound>) -> Self {
        let present = bounds.iter().filter_map(|(&oid, bound)| Some((oid, bound.label()?)));
        self.labels.extend(parts.labels().chain(present).map(|(oid, label)| (oid, label.into())));
        self
    }

    /// The slot of `_source`, if the table has that column.
    fn label_slot(&self) -> Option<Slot> {
        self.now.columns.first().filter(|it| it.attnum == SOURCE_ATTNUM).map(|_| Slot::Column(0))
    }

    pub(crate) fn new_changes(&self) -> Changes {
        self.changes_by(self.shape.schema.key_columns())
    }

    fn changes_by(&self, key: Vec<usize>) -> Changes {
        let insert_replaces = self.has_same_key && key == self.shape.schema.key_columns();
        Changes::loose(self.shape.schema.clone(), key, insert_replaces)
    }

    /// The slot's position in the target, if its values are there.
    fn stored(&self, slot: Slot) -> Option<usize> {
        let (Slot::Column(n), columns) = (slot, &self.shape.schema.columns) else { return None };
        let position = match self.now.columns.get(n) {
            Some(column) => self
                .shape
                .schema
                .source_columns()
                .iter()
                .position(|stored| stored.source_name == column.name)?,
            None => {
                columns.iter().position(|column| column.role == Role::Dropped)? + n
                    - self.now.columns.len()
            }
        };
        (columns[position].mask.as_deref() != Some("null")).then_some(position)
    }

    fn has_key_among(&self, slots: &[Slot]) -> bool {
        self.shape.schema.key_columns().into_iter().all(|column| {
            slots
                .iter()
                .copied()
                .chain(self.label_slot())
                .any(|slot| self.stored(slot) == Some(column))
        })
    }

    fn key(&self, relation: &Relation, slots: &[Slot]) -> Option<Vec<usize>> {
        let identity = slots
            .iter()
            .zip(&relation.columns)
            .filter(|(_, column)| column.in_identity)
            .map(|(&slot, _)| slot);
        // Stored rows lack the values that a newer column's default gave them.
        let is_older = |slot: &Slot| {
            self.candidates.iter().any(|known| known.before.is_some() && known.slot == *slot)
        };
        let mut key: Vec<usize> = match relation.identity_is_full {
            _ if self.has_same_key && self.has_key_among(slots)
                || self.shape.schema.mode == Mode::Append =>
            {
                self.shape.schema.key_columns()
            }
            true => identity.filter(is_older).filter_map(|slot| self.stored(slot)).collect(),
            false => identity.map(|slot| self.stored(slot)).collect::<Option<_>>()?,
        };
        key.extend(
            self.label_slot()
                .and_then(|slot| self.stored(slot))
                .filter(|it| !key.is_empty() && !key.contains(it)),
        );
        key.sort_unstable();
        Some(key).filter(|key| !key.is_empty())
    }

    /// Call for each Relation message.
    pub(crate) fn describe(&mut self, relation: &Relation) {
        self.readings.remove(&relation.oid);
        if self.before.oid != self.now.oid
            && [self.before.oid, self.now.oid].contains(&relation.oid)
        {
            match relation.name == self.before.name || relation.name == self.now.name {
                true => self.nameless.remove(&relation.oid),
                false => self.nameless.insert(relation.oid),
            };
        }
    }

    /// The next change of each relation comes after a Relation message that may be another.
    pub(crate) fn forget_relations(&mut self) {
        self.readings.clear();
    }

    /// Whether truncating these relations empties the table.
    pub(crate) fn is_emptied_by(&mut self, oids: &[Oid]) -> bool {
        let has = |oid: &Oid| oids.contains(oid) && !self.nameless.contains(oid);
        let is_emptied = [self.before.oid, self.now.oid].iter().any(has)
            || !self.leaves.is_empty() && self.leaves.iter().all(has);
        self.doubts
            .extend((!is_emptied && self.leaves.iter().any(has)).then_some(PARTLY_TRUNCATED));
        is_emptied
    }

    fn read(&self, relation: &Relation, xid: u32) -> Reading {
        let (all, sent) = (&self.candidates, &relation.columns);
        // A transaction that began after the last ALTER most likely saw the columns as they are now.
        let is_late =
            self.now.columns.iter().all(|column| xid.wrapping_sub(column.xmin) as i32 > 0);
        let reading = |latest: bool| -> Vec<Slot> {
            let in_order = align(sent, all, latest).filter(|positions| {
                self.before.oid == self.now.oid
                    && (relation.oid == self.now.oid || names_agree(relation, all, positions))
            });
            let latest = if self.before.oid == self.now.oid {
                latest
            } else {
                self.now.relations().any(|oid| oid == relation.oid)
            };
            let position = |(n, column)| {
                in_order
                    .as_ref()
                    .map_or_else(|| by_name(column, all, latest), |positions| Some(positions[n]))
            };
            sent.iter()
                .enumerate()
                .map(position)
                .map(|position| position.map_or(self.unknown, |n: usize| all[n].slot))
                .collect()
        };
        let choose = |((likely, other), column): (
            (Slot, Slot),
            &waldelta_wal_reader::pgoutput::RelationColumn,
        )| match likely {
            _ if likely != other
                && self.hidden.contains(&other)
                && !self.hidden.contains(&likely) =>
            {
                Slot::Nowhere
            }
            // Any digits would pass for an amount in cents.
            Slot::Column(n)
                if self.now.columns.get(n).is_some_and(|new| {
                    new.type_oid != column.type_oid
                        && matches!(new.column_type.scalar(), ColumnType::Money { .. })
                }) =>
            {
                self.unknown
            }
            _ => likely,
        };
        let (likely, other) = (reading(is_late), reading(!is_late));
        let mut is_ambiguous = likely != other;
        let mut slots: Vec<Slot> = likely.into_iter().zip(other).zip(sent).map(choose).collect();

        // Under a name that it had for a while, a hidden column must not pass for its neighbour.
        let open = leeway(sent, all)
            .filter(|_| relation.oid == self.now.oid && self.before.oid == self.now.oid);
        for ((slot, column), open) in slots.iter_mut().zip(sent).zip(open.into_iter().flatten()) {
            let is_hidden = |known: &Candidate| self.hidden.contains(&known.slot);
            let is_named = all[open.clone()]
                .iter()
                .any(|known| known.slot == *slot && known.has_name_of(column));
            if !is_named && !self.hidden.contains(slot) && all[open].iter().any(is_hidden) {
                (*slot, is_ambiguous) = (Slot::Nowhere, true);
            }
        }

        // A column and the one that later took its name may be sent together. The key, or else the older, has the slot.
        let (mut order, mut taken, mut successions) =
            (Vec::from_iter(0..slots.len()), BTreeMap::new(), Vec::new());
        order.sort_by_key(|&n| !sent[n].in_identity);
        for n in order {
            let Slot::Column(position) = slots[n] else { continue };
            let first = *taken.entry(position).or_insert(n);
            if first != n {
                slots[n] = self.unknown;
                successions.extend(
                    (relation.identity_is_full || !sent[first].in_identity).then_some((first, n)),
                );
            }
        }
        Reading { key: self.key(relation, &slots), slots, successions, is_ambiguous }
    }

    /// Whether stored rows may have another value in this column than the source had at a change. The
    /// column's `xmin` does not tell when: any later ALTER moves it.
    fn was_rewritten(&self, column: &ColumnDef) -> bool {
        let is_untouched = |old: &ColumnDef| (old.attnum, old.xmin) == (column.attnum, column.xmin);
        self.is_rewritten && !self.before.columns.iter().any(is_untouched)
    }

    /// Returns the memory that the change took.
    pub(crate) fn apply(
        &mut self,
        relation: &Relation,
        change: &Change<'_>,
        commit: Commit,
        all: &mut Vec<Changes>,
    ) -> Result<usize, SourceError> {
        if self.nameless.contains(&relation.oid) {
            return Ok(0);
        }
        if !self.readings.contains_key(&relation.oid) {
            self.readings.insert(relation.oid, self.read(relation, commit.xid));
            self.leaves.extend(
                Some(relation.oid).filter(|oid| ![self.before.oid, self.now.oid].contains(oid)),
            );
        }
        let (Reading { slots, key, successions, is_ambiguous }, mut old, mut new) =
            (&self.readings[&relation.oid], Vec::new(), Vec::new());
        self.doubts.extend(is_ambiguous.then_some(AMBIGUOUS));
        // Rows that lack the key must not replace each other.
        let wanted = key.clone().unwrap_or_else(|| match self.has_same_key {
            true => (0..self.shape.schema.source_columns().len()).collect(),
            false => self.shape.schema.key_columns(),
        });
        if all.last().is_none_or(|changes| changes.key_columns() != wanted) {
            all.push(self.changes_by(wanted));
        }
        let last = all.len() - 1;
        let (before, changes) = (all[last].bytes(), &mut all[last]);
        change.read(slots.len(), &mut old, &mut new)?;
        let mut strays = Vec::new();
        for &(older, successor) in successions {
            // Its default would be in the old row, and not in the stored one.
            let is_open =
                !self.has_same_key && old.get(successor).is_some_and(|cell| *cell != Cell::Null);
            self.doubts.extend(is_open.then_some(SUCCEEDED));
            // Once the successor has a value, that is the column's.
            for tuple in [&mut old, &mut new]
                .into_iter()
                .filter(|tuple| tuple.get(successor).is_some_and(|cell| *cell != Cell::Null))
            {
                tuple.swap(older, successor);
            }
        }
        for (n, cell) in new.iter().enumerate() {
            let older = successions
                .iter()
                .find(|(_, successor)| *successor == n)
                .map(|&(older, _)| slots[older]);
            let column = match older.unwrap_or(slots[n]) {
                Slot::Column(position) => self.now.columns.get(position),
                _ => None,
            };
            match (slots[n], *cell, column) {
                (Slot::Rescued, Cell::Text(text), _) => {
                    let name = column.map_or(&relation.columns[n].name, |column| &column.name);
                    strays.push((name.clone(), String::from_utf8_lossy(text).into_owned()));
                }
                (Slot::Column(_), Cell::Unchanged, Some(column))
                    if !relation.columns[n].in_identity && self.was_rewritten(column) =>
                {
                    strays.push((format!("{} may be out of date", column.name), String::new()));
                }
                _ => {}
            }
        }
        changes.set_strays(strays);
        let width =
            self.now.columns.len() + self.shape.schema.columns_that_are(Role::Dropped).count();
        let label = self.label_slot().and(self.labels.get(&relation.oid));
        let [mut old, mut new] = [old, new].map(|tuple| {
            let mut row = vec![Cell::Null; if tuple.is_empty() { 0 } else { width }];
            if let Some((first, label)) = row.first_mut().zip(label) {
                *first = Cell::Text(label.as_bytes());
            }
            for (slot, cell) in slots.iter().zip(tuple) {
                if let Slot::Column(position) = *slot {
                    row[position] = cell;
                }
            }
            row
        });

        // By any other key, a change could end some other row, and take its values.
        let mut kind = change.kind;
        if key.is_none() && kind != ChangeKind::Insert {
            let is_logged = self.shape.schema.mode == Mode::Changelog;
            for (position, cell) in
                new.iter_mut().enumerate().filter(|(_, cell)| **cell == Cell::Unchanged)
            {
                *cell = old.get(position).copied().unwrap_or(Cell::Null);
                self.doubts.extend((*cell == Cell::Null).then_some(UNDECIDED));
            }
            if !is_logged {
                self.doubts.insert(OTHER_KEY);
                if kind == ChangeKind::Delete {
                    return Ok(0);
                }
                (kind, old) = (ChangeKind::Insert, Vec::new());
            }
        }
        changes.stamp = commit.stamp;
        self.shape.apply(
            RowChange { kind, old: &old, old_is_whole: change.has_whole_old_row(), new: &mut new },
            false,
            changes,
        );
        self.doubts.extend(changes.take_incomplete().then_some(UNDECIDED));
        Ok(changes.bytes() - before)
    }
}
