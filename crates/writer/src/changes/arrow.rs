//! Builds a run of changes from a source's own record batches.

use std::sync::Arc;

use deltalake::arrow::array::RecordBatch;
use deltalake::arrow::error::ArrowError;
use waldelta_model::{Mode, RowKey, Stamp, TableSchema};

use super::copy::StagedCopy;
use super::{ArrowChanges, Operation, Outline};
use crate::rows::{Rows, arrow_schema};

/// Refuses operations that the table cannot record, or that need other numbers of rows.
fn check_operations(outline: &Outline, new_rows: usize, old_rows: usize) -> Result<(), String> {
    let Outline { schema, operations, .. } = outline;
    let count = |kinds: &[Operation]| operations.iter().filter(|it| kinds.contains(it)).count();
    if schema.mode == Mode::Append && count(&[Operation::Insert]) < operations.len() {
        return Err("an append table takes only inserts".into());
    }
    if schema.key == RowKey::WholeRow && count(&[Operation::Update]) > 0 {
        return Err("a table without a key needs the old row, so use Replace for an update".into());
    }
    let new = operations.len() - count(&[Operation::Delete]);
    let old = count(&[Operation::Replace, Operation::Delete]);
    if (new, old) != (new_rows, old_rows) {
        return Err(format!(
            "the operations need {new} new and {old} old rows, but there are {new_rows} and {old_rows}"
        ));
    }
    Ok(())
}

impl ArrowChanges {
    /// `new_rows` has a row for each operation but a delete, as [`Rows::from_arrow`] describes. `old_rows`
    /// has one for each replace and each delete, and needs only the key's columns. A changelog records
    /// any others that it has.
    ///
    /// Each operation comes with its transaction, which matters only to `dedupe` and to the columns that
    /// modes add. A source without LSNs gives any number that grows from one transaction to the next.
    pub fn new(
        schema: Arc<TableSchema>,
        operations: impl IntoIterator<Item = (Operation, Stamp)>,
        new_rows: Option<&RecordBatch>,
        old_rows: Option<&RecordBatch>,
    ) -> Result<Self, ArrowError> {
        let mut outline = Outline::new(schema);
        for (operation, stamp) in operations {
            outline.push(operation, stamp);
        }
        Self::outlined(outline, new_rows, old_rows)
    }

    /// Changes that bring the table into line with `copy`.
    pub fn copying(schema: Arc<TableSchema>, copy: StagedCopy) -> Result<Self, ArrowError> {
        Self::outlined(Outline::copying(schema, copy), None, None)
    }

    fn outlined(
        mut outline: Outline,
        new_rows: Option<&RecordBatch>,
        old_rows: Option<&RecordBatch>,
    ) -> Result<Self, ArrowError> {
        let schema = &outline.schema;
        let no_rows = || Ok(Rows(RecordBatch::new_empty(arrow_schema(&schema.columns))));
        let new_rows = new_rows.map_or_else(no_rows, |batch| Rows::from_arrow(schema, batch))?;
        let old_rows = old_rows.map_or_else(no_rows, |batch| {
            Rows::from_arrow_having(schema, batch, schema.key_columns())
        })?;
        check_operations(&outline, new_rows.len(), old_rows.len())
            .map_err(ArrowError::InvalidArgumentError)?;

        let key_and_rescued = [&outline.key_columns[..], &[schema.columns.len()]].concat();
        let old_keys = Rows(old_rows.0.project(&key_and_rescued)?);
        // Nothing says that the old rows are whole, so a change feed reads them from the table.
        let old_rows = (schema.mode == Mode::Changelog).then_some(old_rows);
        if new_rows.has_rescued() {
            let counts = (0..new_rows.len()).map(|row| new_rows.rescued(row).len() as u64);
            outline.counts.rescued_values += counts.sum::<u64>();
        }
        Ok(Self { outline, new_rows, old_keys, old_rows })
    }

    /// Says that the source was emptied before these changes.
    pub fn after_truncate(mut self, stamp: Stamp) -> Self {
        self.outline.counts.truncates += 1;
        self.outline.truncate = Some(stamp);
        self
    }

    /// Has these cells, each a new row and a column, keep the value of the row that they replace. Where there is
    /// no such row they stay NULL, with a note in `_rescued`.
    pub fn leaving_unchanged(mut self, cells: Vec<(u32, u32)>) -> Self {
        self.outline.is_loose |= !cells.is_empty();
        self.outline.unchanged = cells;
        self
    }

    /// Lets rows that are updated or deleted be absent from the table. An update is then an upsert.
    pub fn tolerating_absent_rows(mut self) -> Self {
        self.outline.lenient = true;
        self
    }
}
