use std::sync::Arc;

use waldelta_model::{Cell, Mode, Stamp, TableSchema};

use crate::fold::Operation;
use crate::rows::stray_name;
use crate::{RowBuilder, Slice, StagedFile};

/// What keying, folding and probing take for each change, on top of its values.
const BYTES_PER_CHANGE: usize = 96;

/// A source table's rows at one snapshot. A clone shares the files, so that a fresh writer can stage
/// them again after a commit failed.
#[derive(Clone)]
pub struct StagedCopy {
    pub files: Vec<StagedFile>,
    pub snapshot: Stamp,
    pub rescued_values: u64,
}

/// How many rows came by each operation, and how many of their values were rescued.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub copied: u64,
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    pub truncates: u64,
    pub rescued_values: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.copied += more.copied;
        self.inserted += more.inserted;
        self.updated += more.updated;
        self.deleted += more.deleted;
        self.truncates += more.truncates;
        self.rescued_values += more.rescued_values;
    }
}

/// One table's changes, in the order in which the source made them. Cells come in the order of the
/// schema's columns; those missing at the end are NULL.
pub struct Changes {
    pub(crate) schema: Arc<TableSchema>,
    /// The schema's, unless these changes were made under another key.
    key_columns: Vec<usize>,
    /// Set if the source was emptied before these changes.
    pub(crate) truncate: Option<Stamp>,
    pub(crate) operations: Vec<Operation>,
    /// Of the transaction whose changes are being added.
    pub stamp: Stamp,
    /// For each operation, unless the table has no use for them.
    pub(crate) stamps: Option<Vec<Stamp>>,
    counts: Counts,
    pub(crate) new_rows: RowBuilder,
    pub(crate) old_keys: RowBuilder,
    /// Each old row. The change feed has them as long as the source has sent them all whole, and a
    /// changelog always.
    pub(crate) old_rows: Option<RowBuilder>,
    /// Whether a row that is updated or deleted may be absent, as under a filter.
    pub(crate) lenient: bool,
    /// Whether these were made under another schema, so that rows and values may not be found.
    pub(crate) is_loose: bool,
    /// Whether the table may still have a row with an inserted key.
    pub(crate) insert_replaces: bool,
    /// What the source held before these changes.
    pub(crate) copy: Option<StagedCopy>,
    /// Swapped in before these changes apply.
    pub(crate) slice: Option<Slice>,
    /// Row and column of each cell in `new_rows` that its row's previous version must fill.
    pub(crate) unchanged: Vec<(u32, u32)>,
    /// Whether a cell that nothing can fill was unchanged.
    pub(crate) incomplete: bool,
}

fn at<'a>(cells: &[Cell<'a>], column: usize) -> Cell<'a> {
    cells.get(column).copied().unwrap_or(Cell::Null)
}

impl Changes {
    pub fn new(schema: Arc<TableSchema>) -> Self {
        let key_columns = schema.key_columns();
        Self::keyed_by(schema, key_columns)
    }

    fn keyed_by(schema: Arc<TableSchema>, key_columns: Vec<usize>) -> Self {
        let key: Vec<_> = key_columns.iter().map(|&c| schema.columns[c].clone()).collect();
        let has_stamps =
            schema.window.is_some() || schema.source_columns().len() < schema.columns.len();
        let has_old_rows =
            schema.mode == Mode::Changelog || schema.layout.change_feed && schema.is_plain();
        Self {
            key_columns,
            truncate: None,
            stamp: Stamp::default(),
            stamps: has_stamps.then(Vec::new),
            counts: Counts::default(),
            is_loose: false,
            insert_replaces: false,
            copy: None,
            operations: Vec::new(),
            new_rows: RowBuilder::new(&schema.columns),
            old_keys: RowBuilder::new(&key),
            old_rows: has_old_rows.then(|| RowBuilder::new(&schema.columns)),
            lenient: false,
            slice: None,
            unchanged: Vec::new(),
            incomplete: false,
            schema,
        }
    }

    /// Changes that start by putting `slice` in place of the rows in its range.
    pub fn replacing(schema: Arc<TableSchema>, slice: Slice) -> Self {
        Self { slice: Some(slice), ..Self::new(schema) }
    }

    /// Changes that start by bringing the table into line with `copy`.
    pub fn copying(schema: Arc<TableSchema>, copy: StagedCopy) -> Self {
        let copied = copy.files.iter().map(|file| u64::from(file.rows)).sum();
        let counts = Counts { copied, rescued_values: copy.rescued_values, ..Counts::default() };
        Self { copy: Some(copy), counts, ..Self::new(schema) }
    }

    /// Changes that the source made under another schema, in which these columns told rows apart. They
    /// are recorded as well as they can be.
    pub fn loose(schema: Arc<TableSchema>, key_columns: Vec<usize>, insert_replaces: bool) -> Self {
        Self { is_loose: true, insert_replaces, ..Self::keyed_by(schema, key_columns) }
    }

    pub fn key_columns(&self) -> &[usize] {
        &self.key_columns
    }

    pub(crate) fn has_other_key(&self) -> bool {
        self.key_columns != self.schema.key_columns()
    }

    /// Sets the values that the next new row has for no column. They go to its `_rescued`, under names
    /// in parentheses, which no column can have.
    pub fn set_strays(&mut self, strays: impl IntoIterator<Item = (String, String)>) {
        self.new_rows.strays =
            strays.into_iter().map(|(name, text)| (stray_name(&name), text)).collect();
    }

    pub(crate) fn counts(&self) -> Counts {
        Counts {
            rescued_values: self.counts.rescued_values + self.new_rows.rescued_values(),
            ..self.counts
        }
    }

    fn push_operation(&mut self, operation: Operation) {
        self.operations.push(operation);
        if let Some(stamps) = &mut self.stamps {
            stamps.push(self.stamp);
        }
        *match operation {
            Operation::Insert => &mut self.counts.inserted,
            Operation::Update | Operation::Replace => &mut self.counts.updated,
            Operation::Delete => &mut self.counts.deleted,
        } += 1;
    }

    /// Lets rows that are updated or deleted be absent from the table.
    pub fn tolerate_absent_rows(&mut self) {
        self.lenient = true;
    }

    /// Call if the next old row has only its key.
    pub fn forgo_old_rows(&mut self) {
        if self.schema.mode != Mode::Changelog {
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
        self.push_operation(Operation::Insert);
    }

    /// `old` is needed only if the key changed. Its NULLs outside the key mean "not sent".
    pub fn update(&mut self, old: Option<&[Cell<'_>]>, new: &[Cell<'_>]) {
        let row = self.new_rows.len() as u32;
        self.new_rows.push(|column| match (at(new, column), old.map(|old| at(old, column))) {
            (Cell::Unchanged, Some(sent @ Cell::Text(_))) => sent,
            (Cell::Unchanged, _) => {
                self.incomplete |= self.key_columns.contains(&column);
                self.unchanged.push((row, column as u32));
                Cell::Null
            }
            (cell, _) => cell,
        });
        if let Some(old) = old {
            self.push_old_key(old);
        }
        self.push_operation(if old.is_some() { Operation::Replace } else { Operation::Update });
    }

    pub fn delete(&mut self, old: &[Cell<'_>]) {
        self.push_old_key(old);
        self.push_operation(Operation::Delete);
    }

    /// Forgets the changes so far. A table that records them needs a new `Changes` for this.
    pub fn truncate(&mut self) {
        let counts = Counts { truncates: self.counts.truncates + 1, ..self.counts() };
        *self = Self {
            truncate: Some(self.stamp),
            counts,
            is_loose: self.is_loose,
            insert_replaces: self.insert_replaces,
            ..Self::keyed_by(self.schema.clone(), self.key_columns.clone())
        };
    }

    fn push_old_key(&mut self, old: &[Cell<'_>]) {
        self.old_rows.iter_mut().for_each(|rows| rows.push(|column| at(old, column)));
        self.old_keys.push(|position| {
            let cell = at(old, self.key_columns[position]);
            self.incomplete |= cell == Cell::Unchanged;
            cell
        });
    }

    /// An estimate of the memory that holding and writing these changes takes.
    pub fn bytes(&self) -> usize {
        self.old_rows.as_ref().map_or(0, RowBuilder::bytes)
            + self.new_rows.bytes()
            + self.old_keys.bytes()
            + self.operations.len() * BYTES_PER_CHANGE
    }
}
