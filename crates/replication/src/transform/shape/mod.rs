//! A target's options, applied to one table: its Delta schema, and what becomes of each row.
//!
//! Copy, stream and `verify` all pass their rows through here, before any reaches a data file.

mod schema;

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_lc_rs::hmac;
use waldelta_model::{
    Binary, Cell, Column, ColumnDef, ColumnType, Mask, Role, Shaping, TableDef, TableOptions,
    TableSchema,
};
use waldelta_state::Covered;
use waldelta_wal_reader::MERGED;
use waldelta_wal_reader::pgoutput::ChangeKind;
use waldelta_writer::{Changes, Migration, Reshaping, TextFormat};

pub use self::schema::hidden_columns;
pub(crate) use self::schema::{by_default, is_key, now_hidden, origin};
use super::filter::Filter;
use crate::fingerprint::is_converted;

/// The secret of the `hash` mask.
#[derive(Clone)]
pub struct MaskKey(hmac::Key);

impl MaskKey {
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    #[doc(hidden)]
    pub fn hash(&self, text: &[u8]) -> [u8; 64] {
        let tag = hmac::sign(&self.0, text);
        std::array::from_fn(|digit| {
            b"0123456789abcdef"[usize::from(tag.as_ref()[digit / 2] >> (4 - digit % 2 * 4) & 15)]
        })
    }

    /// As a hashed column's metadata has it.
    #[doc(hidden)]
    pub fn mask(&self) -> String {
        format!("hash {}", self.name())
    }

    /// The key that encrypts the journals of copies. No text value has a zero byte, so this is no value's hash.
    pub(crate) fn for_journals(&self) -> Vec<u8> {
        hmac::sign(&self.0, b"\0journal").as_ref().to_vec()
    }

    /// Tells keys apart. No text value has a zero byte, so this is no value's hash.
    pub fn name(&self) -> String {
        String::from_utf8_lossy(&self.hash(b"\0")[..16]).into_owned()
    }
}

#[derive(Clone)]
pub struct Shape {
    pub schema: Arc<TableSchema>,
    filter: Option<Filter>,
    /// For each of the target's columns, the source's position and its mask. None if they are the same.
    sources: Option<Vec<(usize, Option<Mask>)>>,
    mask_key: Option<MaskKey>,
}

/// One row change, with cells in the order of the source table's columns.
pub(crate) struct RowChange<'a, 'c> {
    pub(crate) kind: ChangeKind,
    /// Empty if it was not sent.
    pub(crate) old: &'a [Cell<'c>],
    /// Whether `old` has more than the key.
    pub(crate) old_is_whole: bool,
    pub(crate) new: &'a mut [Cell<'c>],
}

impl Shape {
    /// The error says which option does not fit the table.
    pub(crate) fn new(
        table: &TableDef,
        options: &TableOptions,
        mask_key: Option<&MaskKey>,
    ) -> Result<Self, String> {
        let shaping = &options.shaping;
        let (schema, positions) = schema::schema(table, options)?;
        let filter =
            shaping.filter.as_ref().map(|text| Filter::parse(text, &table.columns)).transpose()?;
        let with_mask = |&position: &usize| {
            (position, shaping.mask.get(&table.columns[position].name).copied())
        };
        let hides_any = table.columns.iter().any(|column| shaping.hides(&column.name));
        let sources = hides_any.then(|| positions.iter().map(with_mask).collect());
        Ok(Self { schema: schema.into(), filter, sources, mask_key: mask_key.cloned() })
    }

    /// The same, for the source's columns alone.
    pub fn plain(&self) -> Self {
        Self { schema: self.schema.plain().into(), ..self.clone() }
    }

    /// The same, for rows of a table that is `width` wide, followed by the dropped columns of `stored`.
    pub(crate) fn with_dropped(&self, stored: Arc<TableSchema>, width: usize) -> Self {
        let own = self
            .sources
            .clone()
            .unwrap_or_else(|| (0..width).map(|source| (source, None)).collect());
        let added = stored.columns_that_are(Role::Added).map(|_| (usize::MAX, None));
        let own_hash = self.mask_key.as_ref().map(MaskKey::mask);
        let mask = |column: &Column| {
            column
                .mask
                .as_ref()
                .map(|_| if column.mask == own_hash { Mask::Hash } else { Mask::Null })
        };
        let dropped = (width..).zip(stored.columns_that_are(Role::Dropped).map(mask));
        Self {
            sources: Some(own.into_iter().chain(added).chain(dropped).collect()),
            schema: stored,
            ..self.clone()
        }
    }

    /// Gives a table this shape. `fills` has the source's text for each new column, which is masked here.
    pub(crate) fn migration(
        &self,
        table: &TableDef,
        fills: &BTreeMap<i16, Option<String>>,
    ) -> Migration {
        let text = |column: &ColumnDef| fills.get(&column.attnum)?.as_deref();
        let row = table
            .columns
            .iter()
            .map(|it| text(it).map_or(Cell::Null, |it| Cell::Text(it.as_bytes())));
        let fill = |(column, cell): (&Column, &Cell<'_>)| {
            let attnum =
                column.origin.map(|it| it.attnum).filter(|attnum| fills.contains_key(attnum))?;
            Some((attnum, if let Cell::Text(text) = cell { Some(text.to_vec()) } else { None }))
        };
        let columns = self.schema.source_columns().iter();
        let fills = self
            .project(&Vec::from_iter(row), |cells| columns.zip(cells).filter_map(fill).collect());
        let migration = Migration::new(self.schema.clone(), fills, TextFormat::POSTGRES);
        if table.oid == MERGED { migration.by_names() } else { migration }
    }

    /// What rewriting retained rows must know.
    pub(crate) fn reshaping(
        &self,
        table: &TableDef,
        shaping: &Shaping,
        before: Option<&Covered>,
    ) -> Reshaping {
        let left_out = table.columns.iter().filter(|column| shaping.leaves_out(&column.name));
        let is_converted = |column: &&ColumnDef| {
            before.is_some_and(|before| is_converted(&before.definition, table, column))
        };
        Reshaping {
            converted: table
                .columns
                .iter()
                .filter(is_converted)
                .map(|column| column.name.clone())
                .collect(),
            hides_any: shaping.hides_any(),
            is_newly_listed: !shaping.columns.is_empty()
                && before.is_some_and(|before| before.shaping.columns.is_empty()),
            own_types: table
                .columns
                .iter()
                .map(|column| (column.name.clone(), column.column_type.clone()))
                .collect(),
            left_out: left_out.map(|column| (origin(table, column), column.name.clone())).collect(),
            hash: self.mask_key.clone().map(|key| Box::new(move |text: &[u8]| key.hash(text)) as _),
        }
    }

    /// The columns' binary forms, if all have one and no option needs their text.
    pub(crate) fn binary_forms(&self, table: &TableDef) -> Option<Vec<Binary>> {
        let form = |(source, stored): (&ColumnDef, &Column)| {
            Binary::of(source).filter(|_| {
                stored.column_type == source.column_type
                    || stored.column_type == ColumnType::NonEmptyString
                        && source.column_type == ColumnType::String
            })
        };
        let forms: Option<_> = table.columns.iter().zip(&self.schema.columns).map(form).collect();
        forms.filter(|_| self.filter.is_none() && self.sources.is_none())
    }

    /// For a row that has all its values.
    pub(crate) fn admits(&self, row: &[Cell<'_>]) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.admits(row) == Some(true))
    }

    /// Calls `with` on the row as the target has it.
    pub(crate) fn project<T>(&self, row: &[Cell<'_>], with: impl FnOnce(&[Cell<'_>]) -> T) -> T {
        let Some(sources) = self.sources.as_ref().filter(|_| !row.is_empty()) else {
            return with(row);
        };
        let cell = |source: usize| row.get(source).copied().unwrap_or(Cell::Null);
        let hash =
            |&(source, mask): &(usize, Option<Mask>)| match (mask, cell(source), &self.mask_key) {
                (Some(Mask::Hash), Cell::Text(text), Some(key)) => Some(key.hash(text)),
                _ => None,
            };
        let hashes: Vec<_> = sources.iter().map(hash).collect();
        let masked = sources.iter().zip(&hashes).map(|(&(source, mask), hash)| {
            match (mask, cell(source), hash) {
                (_, _, Some(hash)) => Cell::Text(hash),
                (None, cell, _) | (Some(Mask::Hash), cell @ Cell::Unchanged, _) => cell,
                (Some(_), ..) => Cell::Null,
            }
        });
        with(&masked.collect::<Vec<_>>())
    }

    /// With `again`, the table may have had this change and later ones already.
    pub(crate) fn apply(&self, change: RowChange<'_, '_>, again: bool, changes: &mut Changes) {
        let RowChange { kind, old, old_is_whole, new } = change;
        let (mut had_old, mut has_new) = (kind != ChangeKind::Insert, kind != ChangeKind::Delete);
        if self.filter.is_some() || again {
            for (cell, sent) in new
                .iter_mut()
                .zip(old)
                .filter(|(cell, sent)| **cell == Cell::Unchanged && **sent != Cell::Null)
            {
                *cell = *sent;
            }
        }
        if let Some(filter) = &self.filter {
            match filter.admits(new).filter(|_| has_new) {
                None if has_new => return changes.mark_incomplete(),
                admitted => has_new = admitted == Some(true),
            }
            if had_old && old_is_whole {
                had_old = self.admits(old);
            } else if had_old {
                changes.tolerate_absent_rows();
            }
        }
        if had_old && !old_is_whole {
            changes.forgo_old_rows();
        }
        self.project(old, |old| {
            self.project(new, |new| {
                let old = Some(old).filter(|old| !old.is_empty());
                match (had_old, has_new) {
                    (false, false) => {}
                    (true, false) => match old {
                        Some(old) => changes.delete(old),
                        None => changes.delete(&key_alone(new, changes.key_columns())),
                    },
                    (_, true) if again => self.upsert(old.filter(|_| had_old), new, changes),
                    (true, true) => changes.update(old, new),
                    (false, true) => changes.insert(new),
                }
            });
        });
    }

    /// Unchanged values can be taken from the stored row only if the key stayed: another row may
    /// have had the old key since.
    fn upsert(&self, old: Option<&[Cell<'_>]>, new: &[Cell<'_>], changes: &mut Changes) {
        let moved = |old: &&[Cell<'_>]| {
            self.schema.key_columns().iter().any(|&column| old.get(column) != new.get(column))
        };
        if let Some(old) = old.filter(moved) {
            changes.delete(old);
            if new.contains(&Cell::Unchanged) {
                changes.mark_incomplete();
            }
        }
        changes.update(None, new);
    }
}

/// A changelog must not show the values with which a row left the filter.
fn key_alone<'c>(row: &[Cell<'c>], key: &[usize]) -> Vec<Cell<'c>> {
    row.iter()
        .enumerate()
        .map(|(column, &cell)| if key.contains(&column) { cell } else { Cell::Null })
        .collect()
}
