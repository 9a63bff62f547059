//! Fills in the columns that modes add.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use deltalake::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use deltalake::arrow::compute::cast;
use waldelta_model::{Role, Stamp, TableSchema, added};

use crate::{Rows, WriterError};

impl Rows {
    /// Does nothing unless the mode has added this column: a source's may have the same name.
    pub(crate) fn set(
        &mut self,
        schema: &TableSchema,
        name: &str,
        values: impl FnOnce() -> ArrayRef,
    ) -> Result<(), WriterError> {
        if let Some(position) =
            schema.columns.iter().position(|c| c.role == Role::Added && c.name == name)
        {
            let mut columns = self.0.columns().to_vec();
            columns[position] = cast(&values(), columns[position].data_type())?;
            self.0 = RecordBatch::try_new(self.0.schema(), columns)?;
        }
        Ok(())
    }

    /// Says by which transaction each row was made.
    pub(crate) fn stamp(
        &mut self,
        schema: &TableSchema,
        of_row: impl Fn(usize) -> Stamp,
    ) -> Result<(), WriterError> {
        let count = self.len();
        let numbers = |part: fn(Stamp) -> i64| {
            Arc::new(Int64Array::from_iter_values((0..count).map(|row| part(of_row(row)))))
                as ArrayRef
        };
        self.set(schema, added::LSN, || numbers(|stamp| stamp.lsn.0 as i64))?;
        self.set(schema, added::COMMITTED_AT, || numbers(|stamp| stamp.time))?;
        self.set(schema, added::VALID_FROM, || numbers(|stamp| stamp.time))
    }
}

/// Stamps a copy's rows. Its workers share one.
pub struct CopyStamper {
    schema: Arc<TableSchema>,
    snapshot: Stamp,
    /// Zero is the `truncate` that may come before a changelog's copy.
    next_seq: AtomicI64,
}

impl CopyStamper {
    pub fn new(schema: Arc<TableSchema>, snapshot: Stamp) -> Self {
        Self { schema, snapshot, next_seq: AtomicI64::new(1) }
    }

    pub fn stamp(&self, rows: &Rows) -> Result<Rows, WriterError> {
        let (mut rows, count) = (rows.clone(), rows.len());
        let first = self.next_seq.fetch_add(count as i64, Relaxed);
        rows.stamp(&self.schema, |_| self.snapshot)?;
        rows.set(&self.schema, added::SEQ, || {
            Arc::new(Int64Array::from_iter_values(first..first + count as i64))
        })?;
        rows.set(&self.schema, added::OP, || Arc::new(StringArray::from(vec!["copy"; count])))?;
        Ok(rows)
    }
}
