//! Replaces the rows in a range of one column by a fresh copy of them.

use deltalake::arrow::array::{ArrayRef, BooleanArray, Scalar};
use deltalake::arrow::compute::kernels::cmp::{gt_eq, lt};
use deltalake::arrow::compute::{and, is_not_null};
use waldelta_model::{Column, TableSchema};

use crate::files::Files;
use crate::key::KeyDeriver;
use crate::values::{ColumnBuilder, Fit};
use crate::{Destination, StagedFile, WriterError, scan};

#[derive(Clone)]
pub struct Slice {
    column: Column,
    /// Inclusive.
    from: Option<Scalar<ArrayRef>>,
    /// Exclusive.
    to: Option<Scalar<ArrayRef>>,
    /// The source's rows in the range.
    pub files: Vec<StagedFile>,
}

impl Slice {
    /// The bounds are in Postgres's text. None if the column's type cannot hold one exactly.
    pub fn new(column: &Column, from: Option<&str>, to: Option<&str>) -> Option<Self> {
        let bound = |text: Option<&str>| {
            let (mut builder, Some(text)) = (ColumnBuilder::new(&column.column_type), text) else {
                return Some(None);
            };
            let fit = builder.push(text.as_bytes());
            builder
                .finish()
                .ok()
                .filter(|_| fit == Fit::Exact)
                .map(|value| Some(Scalar::new(value)))
        };
        Some(Self { column: column.clone(), from: bound(from)?, to: bound(to)?, files: Vec::new() })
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
