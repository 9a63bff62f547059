//! A table as it was at one moment, for work that goes on beside the writer.

use std::sync::Arc;

use roaring::RoaringBitmap;
use waldelta_model::{Mode, TableSchema};

use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::FileView;
use crate::log::TableProperties;
use crate::modes::{EntryOrder, Replay, open_rows};

/// A table's schema, files and deleted rows at one moment.
pub struct TableView {
    pub(crate) destination: Destination,
    pub(crate) schema: Arc<TableSchema>,
    pub(crate) properties: TableProperties,
    pub(crate) files: Vec<FileView>,
}

impl TableView {
    pub(super) fn order(&self) -> EntryOrder {
        EntryOrder::new(&self.destination, &self.schema, &self.properties)
    }

    pub(super) fn replay(&self) -> Result<Replay<'_>, WriterError> {
        Replay::open(&self.destination, &self.schema, &self.order(), &self.files)
    }

    /// By file, the rows that are not the source's current ones, as far as the table shows.
    pub(crate) fn past_rows(&self) -> Result<Vec<RoaringBitmap>, WriterError> {
        if self.schema.mode == Mode::Changelog {
            return Ok(self.replay()?.superseded(u128::MAX));
        }
        let closed = |file: &FileView| match self.schema.mode.closing_column() {
            Some(column) => Ok(file.live() - open_rows(&self.destination, &file.add, column)?),
            None => Ok(RoaringBitmap::new()),
        };
        self.files.iter().map(closed).collect()
    }
}
