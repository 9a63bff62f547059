//! Earlier names of things that have been renamed. New code should not use them.

use crate::error::WriterError;
use crate::table::TableWriter;

pub use crate::changes::RangeBackfill as Slice;
pub use crate::maintenance::{RowsToDelete as Doomed, TableView as Survey};
pub use crate::schema::RebuildPlan as Prospect;
pub use crate::table::{CommittedCopy as LandedCopy, committed_copy as landed_copy};

impl TableWriter {
    /// See [`TableWriter::needs_maintenance`].
    pub fn needs_upkeep(&self) -> bool {
        self.needs_maintenance()
    }

    /// See [`TableWriter::view`].
    pub fn survey(&mut self) -> Result<Survey, WriterError> {
        self.view()
    }
}
