//! A copy of a source, as files that a writer can stage.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use deltalake::arrow::array::{Int64Array, StringArray};
use waldelta_model::{Stamp, TableSchema, added};

use crate::error::WriterError;
use crate::files::StagedFile;
use crate::rows::Rows;

/// A source table's rows at one snapshot. A clone shares the files, so that a fresh writer can stage
/// them again after a commit failed.
#[derive(Clone)]
pub struct StagedCopy {
    pub files: Vec<StagedFile>,
    pub snapshot: Stamp,
    pub rescued_values: u64,
}

/// Fills the columns that the mode adds to a copy's rows. The copy's workers share one.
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

    /// For a copy that goes on from an earlier stamper's [`CopyStamper::next_seq`].
    pub fn starting_at(self, next_seq: i64) -> Self {
        Self { next_seq: AtomicI64::new(next_seq.max(1)), ..self }
    }

    pub fn next_seq(&self) -> i64 {
        self.next_seq.load(Relaxed)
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
