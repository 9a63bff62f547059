use std::sync::Arc;

use waldelta_model::{Cell, TableSchema};

use crate::fold::Operation;
use crate::{RowBuilder, Slice};

/// What keying, folding and probing take for each change, on top of its values.
const BYTES_PER_CHANGE: usize = 96;

/// One table's changes, in the order in which the source made them. Cells come in the order of the
/// schema's columns; those missing at the end are NULL.
pub struct Changes {
    pub(crate) schema: Arc<TableSchema>,
    key_columns: Vec<usize>,
    /// Whether all earlier rows go before these changes apply.
    pub(crate) truncate: bool,
    pub(crate) operations: Vec<Operation>,
    pub(crate) new_rows: RowBuilder,
    pub(crate) old_keys: RowBuilder,
    /// For the change feed: the whole of each old row, as long as the source has sent them all.
    pub(crate) old_rows: Option<RowBuilder>,
    /// Whether a row that is updated or deleted may be absent, as under a filter.
    pub(crate) lenient: bool,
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
        let key: Vec<_> = key_columns.iter().map(|&c| schema.columns[c].clone()).collect();
        Self {
            key_columns,
            truncate: false,
            operations: Vec::new(),
            new_rows: RowBuilder::new(&schema.columns),
            old_keys: RowBuilder::new(&key),
            old_rows: schema.layout.change_feed.then(|| RowBuilder::new(&schema.columns)),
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

    /// Lets rows that are updated or deleted be absent from the table.
    pub fn tolerate_absent_rows(&mut self) {
        self.lenient = true;
    }

    /// Call if the next old row has only its key.
    pub fn forgo_old_rows(&mut self) {
        self.old_rows = None;
    }

    /// A change could not be applied for lack of an unchanged value. Staging will fail.
    pub fn mark_incomplete(&mut self) {
        self.incomplete = true;
    }

    pub fn insert(&mut self, new: &[Cell<'_>]) {
        self.incomplete |= new.contains(&Cell::Unchanged);
        self.new_rows.push(|column| at(new, column));
        self.operations.push(Operation::Insert);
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
        self.operations.push(if old.is_some() { Operation::Replace } else { Operation::Update });
    }

    pub fn delete(&mut self, old: &[Cell<'_>]) {
        self.push_old_key(old);
        self.operations.push(Operation::Delete);
    }

    pub fn truncate(&mut self) {
        *self = Self { truncate: true, ..Self::new(self.schema.clone()) };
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
