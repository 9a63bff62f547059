//! This module is what a source hands to the writer: a run of changes to one table, in Arrow.
//!
//! A run is a list of operations, the new rows that they bring, and the keys of the rows that they
//! end. It can begin with a truncate, a copy of the whole source, or a copy of one range. Nothing
//! here knows how a source encodes its values.

mod arrow;
mod assembly;
mod backfill;
mod copy;
mod counts;
mod fold;
mod part;

use std::sync::Arc;

use waldelta_model::{Stamp, TableSchema};

pub use self::assembly::{Assembly, FolderListing, SavedFile};
pub use self::backfill::RangeBackfill;
pub use self::copy::{CopyStamper, StagedCopy};
pub use self::counts::Counts;
pub(crate) use self::fold::{Folded, Previous, Step, fold};
pub use self::part::PartReplacement;
use crate::rows::Rows;
use crate::schema::Migration;

/// One change. Each takes the next of the new rows, the next of the old keys, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Takes the next new row.
    Insert,
    /// Takes the next new row, and ends the row with the same key.
    Update,
    /// Takes the next new row, and ends the row with the next old key.
    Replace,
    /// Ends the row with the next old key.
    Delete,
}

/// One table's changes, in the order in which the source made them.
pub struct ArrowChanges {
    pub(crate) outline: Outline,
    /// A row for each operation but a delete.
    pub(crate) new_rows: Rows,
    /// The key's columns, for each replace and each delete.
    pub(crate) old_keys: Rows,
    /// The same rows with all columns. A changelog always has them. A mirror has them only if they are
    /// whole, and its change feed then need not read them from the table.
    pub(crate) old_rows: Option<Rows>,
}

/// All that a run of changes says besides its values.
pub(crate) struct Outline {
    pub(crate) schema: Arc<TableSchema>,
    /// The schema's key, unless these changes were made under another one.
    pub(crate) key_columns: Vec<usize>,
    /// Gives the table these changes' columns before they apply.
    pub(crate) migration: Option<Migration>,
    /// Set if the source was emptied before these changes.
    pub(crate) truncate: Option<Stamp>,
    /// Replaces a range of rows before these changes apply.
    pub(crate) backfill: Option<RangeBackfill>,
    /// Replaces one part's rows before these changes apply.
    pub(crate) part: Option<PartReplacement>,
    /// What the source held before these changes.
    pub(crate) copy: Option<StagedCopy>,
    pub(crate) operations: Vec<Operation>,
    /// The transaction of each operation, unless the table has no use for that.
    pub(crate) stamps: Option<Vec<Stamp>>,
    /// Row and column of each cell in the new rows that its row's previous version must fill.
    pub(crate) unchanged: Vec<(u32, u32)>,
    pub(crate) counts: Counts,
    /// Whether a row that is updated or deleted may be absent, as under a filter.
    pub(crate) lenient: bool,
    /// Whether these were made under another schema, so that rows and values may not be found.
    pub(crate) is_loose: bool,
    /// Whether the table may still have a row with an inserted key.
    pub(crate) insert_replaces: bool,
}

impl Outline {
    pub(crate) fn new(schema: Arc<TableSchema>) -> Self {
        let has_stamps =
            schema.window.is_some() || schema.source_columns().len() < schema.columns.len();
        Self {
            key_columns: schema.key_columns(),
            migration: None,
            truncate: None,
            backfill: None,
            part: None,
            copy: None,
            operations: Vec::new(),
            stamps: has_stamps.then(Vec::new),
            unchanged: Vec::new(),
            counts: Counts::default(),
            lenient: false,
            is_loose: false,
            insert_replaces: false,
            schema,
        }
    }

    pub(crate) fn copying(schema: Arc<TableSchema>, copy: StagedCopy) -> Self {
        let copied = copy.files.iter().map(|file| u64::from(file.rows) - file.deleted.len()).sum();
        let counts = Counts { copied, rescued_values: copy.rescued_values, ..Counts::default() };
        Self { copy: Some(copy), counts, ..Self::new(schema) }
    }

    pub(crate) fn replacing_part(schema: Arc<TableSchema>, part: PartReplacement) -> Self {
        let counted = Self::copying(schema, part.copy.clone());
        Self { copy: None, part: Some(part), ..counted }
    }

    pub(crate) fn has_other_key(&self) -> bool {
        self.key_columns != self.schema.key_columns()
    }

    pub(crate) fn push(&mut self, operation: Operation, stamp: Stamp) {
        self.operations.push(operation);
        if let Some(stamps) = &mut self.stamps {
            stamps.push(stamp);
        }
        match operation {
            Operation::Insert => self.counts.inserted += 1,
            Operation::Update | Operation::Replace => self.counts.updated += 1,
            Operation::Delete => self.counts.deleted += 1,
        }
    }
}
