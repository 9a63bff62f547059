//! Finds the rows that `keep` or `maintain --erase` removes. It needs no hold on the writer.

use std::collections::HashMap;
use std::sync::Arc;

use deltalake::arrow::array::{BooleanArray, Scalar};
use deltalake::arrow::compute::kernels::cmp::eq;
use roaring::RoaringBitmap;
use waldelta_model::{Column, ColumnType, Mode, Role, TableSchema, added};

use crate::files::{FileView, Files};
use crate::log::Ledger;
use crate::modes::changelog::{Order, Replay};
use crate::modes::history::open_rows;
use crate::values::{ColumnBuilder, Fit};
use crate::{Destination, FileWriter, Rows, WriterError, scan};

#[derive(Clone)]
pub enum Removal {
    /// What is not needed to know the table at this time or later, in microseconds since 1970.
    Expired { before: i64 },
    /// Rows with this text in this column of the source, unless the mode shows them to be current.
    /// If the source has dropped the column, those lose the value.
    Matching { column: String, value: String },
}

/// A table as it was at one moment.
pub struct Survey {
    pub(crate) destination: Destination,
    pub(crate) schema: Arc<TableSchema>,
    pub(crate) ledger: Ledger,
    pub(crate) files: Vec<FileView>,
}

pub struct Doomed {
    /// By a file's path, the rows that go, and those that only lose a value.
    rows: HashMap<String, [RoaringBitmap; 2]>,
    /// That value's column.
    name: String,
}

impl Doomed {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Returns how many rows lost a value.
    pub(crate) fn apply(
        self,
        destination: &Destination,
        schema: &TableSchema,
        files: &mut Files,
    ) -> Result<u64, WriterError> {
        let (mut output, mut count) = (FileWriter::new(destination, schema), 0);
        for file in &mut files.live {
            let Some([gone, blanked]) = self.rows.get(&file.add.path) else { continue };
            let rows = Vec::from_iter(blanked - &file.deleted);
            if !rows.is_empty() {
                let position = schema
                    .columns
                    .iter()
                    .position(|column| column.name == self.name)
                    .ok_or(WriterError::Abandoned)?;
                scan::read_file(destination, &file.add, &schema.columns, Some(&rows), |rows| {
                    output.write(&rows.without(position)?)
                })?;
            }
            count += rows.len() as u64;
            file.end(&(gone | blanked));
        }
        files.extend(output.finish()?);
        Ok(count)
    }
}

impl Survey {
    pub fn find(&self, removal: &Removal) -> Result<Doomed, WriterError> {
        let (mut blanked, mut name) = (Vec::new(), String::new());
        let gone = match removal {
            Removal::Expired { before } => self.expired(*before)?,
            Removal::Matching { column, value } => {
                let Some(column) =
                    self.schema.columns.iter().find(|stored| stored.source_name == *column)
                else {
                    return Ok(Doomed { rows: HashMap::new(), name });
                };
                let (found, past) = self.matching(column, value)?;
                if column.role == Role::Dropped {
                    (blanked, name) = (
                        found.iter().zip(&past).map(|(found, past)| found - past).collect(),
                        column.name.clone(),
                    );
                }
                past
            }
        };
        let blanked = blanked.into_iter().chain(std::iter::repeat(RoaringBitmap::new()));
        let live =
            self.files.iter().zip(gone.into_iter().zip(blanked)).map(|(file, (gone, blanked))| {
                (file.add.path.clone(), [gone - &file.deleted, blanked - &file.deleted])
            });
        Ok(Doomed {
            rows: live.filter(|(_, rows)| rows.iter().any(|rows| !rows.is_empty())).collect(),
            name,
        })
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

    /// The rows that have the value, and those of them that only the lake holds.
    fn matching(
        &self,
        column: &Column,
        value: &str,
    ) -> Result<(Vec<RoaringBitmap>, Vec<RoaringBitmap>), WriterError> {
        let mut builder = ColumnBuilder::new(&column.column_type);
        let (fit, wanted) = (builder.push(value.as_bytes()), Scalar::new(builder.finish()?));
        let mut found = self.select(std::slice::from_ref(column), |rows| match fit {
            Fit::Exact => Ok(eq(rows.0.column(0), &wanted)?),
            Fit::Lossy => Ok((0..rows.len())
                .map(|row| Some(rows.rescued(row).get(&column.name)? == value))
                .collect()),
        })?;
        let past = match self.schema.mode {
            Mode::Mirror | Mode::Append => found.clone(),
            Mode::History | Mode::SoftDelete => self.past_rows()?,
            Mode::Changelog => {
                let replay = self.replay()?;
                replay.widen(&mut found);
                replay.superseded(u128::MAX)
            }
        };
        let past = found.iter().zip(past).map(|(found, past)| found & past).collect();
        Ok((found, past))
    }
}
