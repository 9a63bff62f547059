//! A data file as it was at one moment, for work that goes on beside the writer.

use roaring::RoaringBitmap;
use waldelta_model::Column;

use super::scan;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::Add;
use crate::rows::Rows;

#[derive(Clone)]
pub(crate) struct FileView {
    pub(crate) add: Add,
    pub(crate) rows: u32,
    pub(crate) deleted: RoaringBitmap,
}

impl FileView {
    pub(crate) fn live(&self) -> RoaringBitmap {
        let mut all = RoaringBitmap::new();
        all.insert_range(0..self.rows);
        all - &self.deleted
    }

    /// Reads the live rows of a file that they will replace, so a row too few or too many is an error.
    pub(crate) fn read_live(
        &self,
        destination: &Destination,
        columns: &[Column],
        mut consume: impl FnMut(Rows) -> Result<(), WriterError>,
    ) -> Result<(), WriterError> {
        let mut seen = self.deleted.len();
        scan::read_live_rows(destination, &self.add, &self.deleted, columns, |rows| {
            seen += rows.len() as u64;
            consume(rows)
        })?;
        if seen == u64::from(self.rows) { Ok(()) } else { Err(self.add.miscount()) }
    }
}
