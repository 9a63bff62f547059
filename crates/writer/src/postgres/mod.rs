//! This module is the adapter for Postgres: it turns Postgres's text and binary values into Arrow.
//!
//! It stands in front of the writer, and no other module imports it. The methods below are the
//! writer's entry points with Postgres's formats filled in.

mod changes;
mod row_builder;
mod values;

use std::sync::Arc;

use waldelta_model::{Column, TableSchema};

pub use self::changes::Changes;
pub use self::row_builder::RowBuilder;
use crate::changes::RangeBackfill;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::maintenance::{Removal, RowsToDelete, TableView};
use crate::rows::TextFormat;
use crate::schema::Reshaping;
use crate::table::TableWriter;

impl TextFormat {
    /// The text of Postgres's output functions, in ISO date style and UTC.
    pub const POSTGRES: Self = Self { parse: values::parse, print: values::text::write };
}

impl TableWriter {
    /// As [`TableWriter::open_for_copy`]. [`Changes::copying`] brings the copy.
    pub fn rebuild(
        destination: &Destination,
        schema: Arc<TableSchema>,
        retained: Option<Reshaping>,
        source: String,
    ) -> Result<Self, WriterError> {
        let retained = retained.map(|reshaping| (reshaping, TextFormat::POSTGRES));
        Self::open_for_copy(destination, schema, retained, source)
    }

    /// As [`TableWriter::stage_arrow`], for changes that were collected from cells.
    pub fn stage(&mut self, changes: Changes) -> Result<(), WriterError> {
        self.stage_built(|| changes.finish())
    }
}

impl TableView {
    /// As [`TableView::find_with`], for a value in Postgres's text.
    pub fn find(&self, removal: &Removal) -> Result<RowsToDelete, WriterError> {
        self.find_with(removal, TextFormat::POSTGRES)
    }
}

impl RangeBackfill {
    /// The bounds are in Postgres's text. None if the column's type cannot hold one exactly.
    pub fn new(column: &Column, from: Option<&str>, to: Option<&str>) -> Option<Self> {
        let bound = |text: Option<&str>| {
            let Some(text) = text else { return Some(None) };
            let (value, lossy) =
                values::parse(&column.column_type, &[Some(text.as_bytes())]).ok()?;
            lossy.is_empty().then_some(Some(value))
        };
        Some(Self::between(column, bound(from)?, bound(to)?))
    }
}
