//! Collects the cells that Postgres streams into a run of Arrow changes.

use std::sync::Arc;

use waldelta_model::{Cell, Mode, Stamp, TableSchema};

use super::row_builder::RowBuilder;
use crate::changes::{
    ArrowChanges, Counts, Operation, Outline, PartReplacement, RangeBackfill, StagedCopy,
};
use crate::error::WriterError;
use crate::rows::stray_name;
use crate::schema::Migration;

/// What keying, folding and probing take for each change, on top of its values.
const BYTES_PER_CHANGE: usize = 96;

/// One table's changes, in the order in which the source made them. Cells come in the order of the
/// schema's columns; those missing at the end are NULL.
pub struct Changes {
    /// The transaction whose changes are being added.
    pub stamp: Stamp,
    outline: Outline,
    new_rows: RowBuilder,
    old_keys: RowBuilder,
    /// Each old row. The change feed has them as long as the source has sent them all whole, and a
    /// changelog always.
    old_rows: Option<RowBuilder>,
    /// Whether a cell that nothing can fill was unchanged.
    incomplete: bool,
}

fn at<'a>(cells: &[Cell<'a>], column: usize) -> Cell<'a> {
    cells.get(column).copied().unwrap_or(Cell::Null)
}

impl Changes {
    pub fn new(schema: Arc<TableSchema>) -> Self {
        Self::outlined(Outline::new(schema))
    }

    fn outlined(outline: Outline) -> Self {
        let schema = &outline.schema;
        let key: Vec<_> = outline.key_columns.iter().map(|&c| schema.columns[c].clone()).collect();
        let has_old_rows =
            schema.mode == Mode::Changelog || schema.layout.change_feed && schema.is_plain();
        Self {
            stamp: Stamp::default(),
            new_rows: RowBuilder::new(&schema.columns),
            old_keys: RowBuilder::new(&key),
            old_rows: has_old_rows.then(|| RowBuilder::new(&schema.columns)),
            incomplete: false,
            outline,
        }
    }

    /// Changes that start by giving the table other columns.
    pub fn migrating(migration: Migration) -> Self {
        let outline = Outline::new(migration.wanted().clone());
        Self::outlined(Outline { migration: Some(migration), ..outline })
    }

    /// Changes that start by putting `backfill` in place of the rows in its range.
    pub fn replacing(schema: Arc<TableSchema>, backfill: RangeBackfill) -> Self {
        Self::outlined(Outline { backfill: Some(backfill), ..Outline::new(schema) })
    }

    /// Changes that start by putting a copy, which may be empty, in place of one part's rows.
    pub fn replacing_part(schema: Arc<TableSchema>, part: PartReplacement) -> Self {
        Self::outlined(Outline::replacing_part(schema, part))
    }

    /// Changes that start by bringing the table into line with `copy`.
    pub fn copying(schema: Arc<TableSchema>, copy: StagedCopy) -> Self {
        Self::outlined(Outline::copying(schema, copy))
    }

    /// Changes that the source made under another schema, in which these columns told rows apart. They
    /// are recorded as well as they can be.
    pub fn loose(schema: Arc<TableSchema>, key_columns: Vec<usize>, insert_replaces: bool) -> Self {
        Self::outlined(Outline {
            key_columns,
            is_loose: true,
            insert_replaces,
            ..Outline::new(schema)
        })
    }

    pub fn key_columns(&self) -> &[usize] {
        &self.outline.key_columns
    }

    /// Sets the values that the next new row has for no column. They go to its `_rescued`, under names
    /// in parentheses, which no column can have.
    pub fn set_strays(&mut self, strays: impl IntoIterator<Item = (String, String)>) {
        self.new_rows.strays =
            strays.into_iter().map(|(name, text)| (stray_name(&name), text)).collect();
    }

    /// Lets rows that are updated or deleted be absent from the table.
    pub fn tolerate_absent_rows(&mut self) {
        self.outline.lenient = true;
    }

    /// Call if the next old row has only its key.
    pub fn forgo_old_rows(&mut self) {
        if self.outline.schema.mode != Mode::Changelog {
            self.old_rows = None;
        }
    }

    /// A change could not be applied for lack of an unchanged value. Staging will fail.
    pub fn mark_incomplete(&mut self) {
        self.incomplete = true;
    }

    /// Whether a change since the last call could not be applied.
    pub fn take_incomplete(&mut self) -> bool {
        std::mem::take(&mut self.incomplete)
    }

    pub fn insert(&mut self, new: &[Cell<'_>]) {
        self.incomplete |= new.contains(&Cell::Unchanged);
        self.new_rows.push(|column| at(new, column));
        self.outline.push(Operation::Insert, self.stamp);
    }

    /// `old` is needed only if the key changed. Its NULLs outside the key mean "not sent".
    pub fn update(&mut self, old: Option<&[Cell<'_>]>, new: &[Cell<'_>]) {
        let row = self.new_rows.len() as u32;
        self.new_rows.push(|column| match (at(new, column), old.map(|old| at(old, column))) {
            (Cell::Unchanged, Some(sent @ Cell::Text(_))) => sent,
            (Cell::Unchanged, _) => {
                self.incomplete |= self.outline.key_columns.contains(&column);
                self.outline.unchanged.push((row, column as u32));
                Cell::Null
            }
            (cell, _) => cell,
        });
        if let Some(old) = old {
            self.push_old_key(old);
        }
        self.outline
            .push(if old.is_some() { Operation::Replace } else { Operation::Update }, self.stamp);
    }

    pub fn delete(&mut self, old: &[Cell<'_>]) {
        self.push_old_key(old);
        self.outline.push(Operation::Delete, self.stamp);
    }

    /// Forgets the changes so far. A table that records them needs a new `Changes` for this.
    pub fn truncate(&mut self) {
        let Outline { schema, key_columns, is_loose, insert_replaces, .. } = &self.outline;
        let counts = self.counts();
        *self = Self::outlined(Outline {
            key_columns: key_columns.clone(),
            truncate: Some(self.stamp),
            counts: Counts { truncates: counts.truncates + 1, ..counts },
            is_loose: *is_loose,
            insert_replaces: *insert_replaces,
            ..Outline::new(schema.clone())
        });
    }

    fn counts(&self) -> Counts {
        let counts = self.outline.counts;
        Counts { rescued_values: counts.rescued_values + self.new_rows.rescued_values(), ..counts }
    }

    /// The builders' buffers become the arrays, so no value is copied.
    pub(super) fn finish(mut self) -> Result<ArrowChanges, WriterError> {
        if self.incomplete {
            return Err(WriterError::ValueNotSent);
        }
        Ok(ArrowChanges {
            outline: Outline { counts: self.counts(), ..self.outline },
            new_rows: self.new_rows.finish()?,
            old_keys: self.old_keys.finish()?,
            old_rows: self.old_rows.as_mut().map(RowBuilder::finish).transpose()?,
        })
    }

    fn push_old_key(&mut self, old: &[Cell<'_>]) {
        if let Some(rows) = &mut self.old_rows {
            rows.push(|column| at(old, column));
        }
        self.old_keys.push(|position| {
            let cell = at(old, self.outline.key_columns[position]);
            self.incomplete |= cell == Cell::Unchanged;
            cell
        });
    }

    /// An estimate of the memory that holding and writing these changes takes.
    pub fn bytes(&self) -> usize {
        self.old_rows.as_ref().map_or(0, RowBuilder::bytes)
            + self.new_rows.bytes()
            + self.old_keys.bytes()
            + self.outline.operations.len() * BYTES_PER_CHANGE
    }
}
