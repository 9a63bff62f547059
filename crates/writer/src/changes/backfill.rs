//! Replaces the rows in a range of one column by a fresh copy of them.

use deltalake::arrow::array::{ArrayRef, BooleanArray, Scalar};
use deltalake::arrow::compute::kernels::cmp::{gt_eq, lt};
use deltalake::arrow::compute::{and, is_not_null};
use waldelta_model::{Column, TableSchema};

use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{Files, StagedFile, scan};
use crate::index::KeyDeriver;

/// A copy of the source's rows whose value in one column lies in a range.
#[derive(Clone)]
pub struct RangeBackfill {
    column: Column,
    /// Inclusive.
    from: Option<Scalar<ArrayRef>>,
    /// Exclusive.
    to: Option<Scalar<ArrayRef>>,
    /// The source's rows in the range.
    pub files: Vec<StagedFile>,
}

impl RangeBackfill {
    /// Each bound is one value of the column's type.
    pub(crate) fn between(column: &Column, from: Option<ArrayRef>, to: Option<ArrayRef>) -> Self {
        let (from, to) = (from.map(Scalar::new), to.map(Scalar::new));
        Self { column: column.clone(), from, to, files: Vec::new() }
    }

    fn contains(&self, values: &ArrayRef) -> Result<BooleanArray, WriterError> {
        let mut inside = is_not_null(values)?;
        if let Some(from) = &self.from {
            inside = and(&inside, &gt_eq(values, from)?)?;
        }
        if let Some(to) = &self.to {
            inside = and(&inside, &lt(values, to)?)?;
        }
        Ok(inside)
    }

    /// Deletes the stored rows in the range, and any with a key of the copy, since a wrong row may
    /// lie outside the range. A table that keeps rows which the source lost goes `by_key_only`.
    /// Returns the copy's files.
    pub(crate) fn clear_way(
        self,
        destination: &Destination,
        schema: &TableSchema,
        files: &mut Files,
        by_key_only: bool,
    ) -> Result<Vec<StagedFile>, WriterError> {
        files.load_vectors()?;
        for file in files.live.iter_mut().filter(|_| !by_key_only) {
            let column = std::slice::from_ref(&self.column);
            file.end(&scan::select(destination, &file.add, column, |rows| {
                self.contains(rows.0.column(0))
            })?);
        }
        let keys = KeyDeriver::new(schema, destination.owner.pipeline);
        for file in &self.files {
            let mut wanted = Vec::new();
            scan::read_file(destination, &file.add, &keys.columns, None, |rows| {
                keys.of_keys(&rows).map(|keys| wanted.extend(keys))
            })?;
            files.delete_if_present(&keys, &wanted)?;
        }
        Ok(self.files)
    }
}
