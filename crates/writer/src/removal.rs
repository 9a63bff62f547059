//! Finds the rows that `keep` or `maintain --erase` removes. It needs no hold on the writer.

use std::sync::Arc;

use deltalake::arrow::array::{BooleanArray, Scalar};
use deltalake::arrow::compute::kernels::cmp::eq;
use roaring::RoaringBitmap;
use waldelta_model::{Column, ColumnType, Mode, TableSchema, added};

use crate::files::FileView;
use crate::log::Ledger;
use crate::modes::changelog::{Order, Replay};
use crate::modes::history::open_rows;
use crate::values::{ColumnBuilder, Fit};
use crate::{Destination, Rows, WriterError, scan};

#[derive(Clone)]
pub enum Removal {
    /// What is not needed to know the table at this time or later, in microseconds since 1970.
    Expired { before: i64 },
    /// Rows with this text in this column of the source, unless the mode shows them to be current.
    Matching { column: String, value: String },
}

/// A table as it was at one moment.
pub struct Survey {
    pub(crate) destination: Destination,
    pub(crate) schema: Arc<TableSchema>,
    pub(crate) ledger: Ledger,
    pub(crate) files: Vec<FileView>,
}

/// Rows by their file's path.
pub struct Doomed(pub(crate) Vec<(String, RoaringBitmap)>);

impl Doomed {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Survey {
    pub fn find(&self, removal: &Removal) -> Result<Doomed, WriterError> {
        let found = match removal {
            Removal::Expired { before } => self.expired(*before)?,
            Removal::Matching { column, value } => self.matching(column, value)?,
        };
        let live = self
            .files
            .iter()
            .zip(found)
            .map(|(file, rows)| (file.add.path.clone(), rows - &file.deleted));
        Ok(Doomed(live.filter(|(_, rows)| !rows.is_empty()).collect()))
    }

    fn select(
        &self,
        columns: &[Column],
        test: impl Fn(&Rows) -> Result<BooleanArray, WriterError>,
    ) -> Result<Vec<RoaringBitmap>, WriterError> {
        self.files
            .iter()
            .map(|file| scan::select(&self.destination, &file.add, columns, &test))
            .collect()
    }

    fn order(&self) -> Order {
        Order::new(&self.destination, &self.schema, &self.ledger)
    }

    fn replay(&self) -> Result<Replay<'_>, WriterError> {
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

    fn expired(&self, before: i64) -> Result<Vec<RoaringBitmap>, WriterError> {
        if self.schema.mode == Mode::History {
            return self.select(&[Column::new(added::VALID_TO, ColumnType::Timestamp)], |rows| {
                Ok(BooleanArray::from_unary(&rows.numbers(added::VALID_TO)?, |time| time < before))
            });
        }
        // Commit times are not quite in order, and only a beginning of the log can go.
        let (order, mut until, mut any_old) = (self.order(), u128::MAX, false);
        let columns = [
            Column::new(added::LSN, ColumnType::Long),
            Column::new(added::COMMITTED_AT, ColumnType::Timestamp),
        ];
        for file in self.files.iter().filter(|_| self.schema.mode == Mode::Changelog) {
            scan::read_file(&self.destination, &file.add, &columns, None, |rows| {
                for (&lsn, &time) in rows
                    .numbers(added::LSN)?
                    .values()
                    .iter()
                    .zip(rows.numbers(added::COMMITTED_AT)?.values())
                {
                    match time < before {
                        true => any_old = true,
                        false => until = until.min(order.rank(lsn, time)),
                    }
                }
                Ok(())
            })?;
        }
        Ok(if any_old { self.replay()?.superseded(until) } else { Vec::new() })
    }

    fn matching(&self, name: &str, value: &str) -> Result<Vec<RoaringBitmap>, WriterError> {
        let Some(column) = self.schema.columns.iter().find(|column| column.source_name == name)
        else {
            return Ok(Vec::new());
        };
        let mut builder = ColumnBuilder::new(&column.column_type);
        let (fit, wanted) = (builder.push(value.as_bytes()), Scalar::new(builder.finish()?));
        let mut found = self.select(std::slice::from_ref(column), |rows| match fit {
            Fit::Exact => Ok(eq(rows.0.column(0), &wanted)?),
            Fit::Lossy => Ok((0..rows.len())
                .map(|row| Some(rows.rescued(row).get(&column.name)? == value))
                .collect()),
        })?;
        let past = match self.schema.mode {
            Mode::Mirror | Mode::Append => return Ok(found),
            Mode::History | Mode::SoftDelete => self.past_rows()?,
            Mode::Changelog => {
                let replay = self.replay()?;
                replay.widen(&mut found);
                replay.superseded(u128::MAX)
            }
        };
        Ok(found.into_iter().zip(past).map(|(found, past)| found & past).collect())
    }
}
