//! Fills in the columns that modes add.

use std::sync::Arc;

use deltalake::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use deltalake::arrow::compute::cast;
use waldelta_model::{Role, Stamp, TableSchema, added};

use super::Rows;
use crate::error::WriterError;

impl Rows {
    /// Fills the added column `name`. It does nothing if the mode has not added that column, since a
    /// column of the source may have the same name.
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
