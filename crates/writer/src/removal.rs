//! Finds the rows that `keep` or `maintain --erase` removes. It needs no hold on the writer.

use std::collections::HashMap;
use std::sync::Arc;

use deltalake::arrow::array::{AsArray, BooleanArray, Scalar};
use deltalake::arrow::compute::kernels::cmp::eq;
use roaring::RoaringBitmap;
use waldelta_model::{Column, ColumnType, Mode, Role, TableSchema, added};

use crate::files::{FileView, Files};
use crate::log::Ledger;
use crate::modes::changelog::{Order, Replay};
use crate::modes::history::open_rows;
use crate::rows::stray_name;
use crate::values::{ColumnBuilder, Fit};
use crate::{Destination, FileWriter, Rows, WriterError, scan};

#[derive(Clone)]
pub enum Removal {
    /// What is not needed to know the table at this time or later, in microseconds since 1970.
    Expired { before: i64 },
    /// Rows with this text in this column of the source. Unless `is_gone`, those that the mode shows to be
    /// current stay, and lose the value if only the lake has it.
    Matching { column: String, value: String, is_gone: bool },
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
    column: Option<Column>,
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
            if let Some(column) = self.column.as_ref().filter(|_| !rows.is_empty()) {
                let (dropped, stray) = (
                    (column.role == Role::Dropped).then_some(&*column.name),
                    stray_name(&column.source_name),
                );
                scan::read_file(destination, &file.add, &schema.columns, Some(&rows), |rows| {
                    output.write(&rows.without(dropped, &stray)?)
                })?;
            }
            count += rows.len() as u64;
            file.end(&(gone | blanked));
        }
        files.extend(output.finish()?);
        Ok(count)
    }
}

fn rescued_as(rows: &Rows, name: &str, value: &str) -> BooleanArray {
    (0..rows.len()).map(|row| Some(rows.rescued(row).get(name)? == value)).collect()
}

impl Survey {
    pub fn find(&self, removal: &Removal) -> Result<Doomed, WriterError> {
        let (gone, blanked, column) = match removal {
            Removal::Expired { before } => (self.expired(*before)?, Vec::new(), None),
            Removal::Matching { column, value, is_gone } => {
                match self.schema.columns.iter().find(|stored| stored.source_name == *column) {
                    Some(column) => {
                        let (gone, blanked) = self.matching(column, value, *is_gone)?;
                        (gone, blanked, Some(column.clone()))
                    }
                    None => Default::default(),
                }
            }
        };
        let blanked = blanked.into_iter().chain(std::iter::repeat(RoaringBitmap::new()));
        let live =
            self.files.iter().zip(gone.into_iter().zip(blanked)).map(|(file, (gone, blanked))| {
                (file.add.path.clone(), [gone - &file.deleted, blanked - &file.deleted])
            });
        Ok(Doomed {
            rows: live.filter(|(_, rows)| rows.iter().any(|rows| !rows.is_empty())).collect(),
            column,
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

    /// By file, the rows in which the column itself has the value.
    fn having(&self, column: &Column, value: &str) -> Result<Vec<RoaringBitmap>, WriterError> {
        let mut builder = ColumnBuilder::new(&column.column_type);
        let (fit, wanted) = (builder.push(value.as_bytes()), Scalar::new(builder.finish()?));

        let is_value = |text: &str| text.trim_end_matches(' ') == value.trim_end_matches(' ');
        self.select(std::slice::from_ref(column), |rows| {
            match (fit, rows.0.column(0).as_string_opt::<i32>()) {
                (Fit::Exact, Some(texts)) if column.ignores_padding() => {
                    Ok(BooleanArray::from_unary(texts, is_value))
                }
                (Fit::Exact, _) => Ok(eq(rows.0.column(0), &wanted)?),
                (Fit::Lossy, _) => Ok(rescued_as(rows, &column.name, value)),
            }
        })
    }

    /// By file, the rows that go for having the value, and those that only lose it.
    fn matching(
        &self,
        column: &Column,
        value: &str,
        is_gone: bool,
    ) -> Result<(Vec<RoaringBitmap>, Vec<RoaringBitmap>), WriterError> {
        let stray = stray_name(&column.source_name);
        let strays =
            self.select(std::slice::from_ref(column), |rows| Ok(rescued_as(rows, &stray, value)))?;
        let own = self.having(column, value)?;
        let found = Vec::from_iter(own.iter().zip(&strays).map(|(own, strays)| own | strays));
        // The source's answer is about the column as it is, so it does not speak for a stray value.
        let mut gone = if is_gone { own } else { vec![RoaringBitmap::new(); found.len()] };
        let mut chosen = found.clone();
        let past = match self.schema.mode {
            Mode::Mirror | Mode::Append | Mode::History | Mode::SoftDelete => self.past_rows()?,
            Mode::Changelog => {
                let replay = self.replay()?;
                replay.widen(&mut gone, true);
                replay.widen(&mut chosen, false);
                replay.superseded(u128::MAX)
            }
        };
        gone.iter_mut()
            .zip(chosen)
            .zip(past)
            .for_each(|((gone, chosen), past)| *gone |= chosen & past);
        let blanked = if column.role == Role::Dropped { found } else { strays };
        let blanked =
            blanked.into_iter().zip(&gone).map(|(blanked, gone)| blanked - gone).collect();
        Ok((gone, blanked))
    }
}
