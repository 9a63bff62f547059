//! Finds the rows that `keep` or `maintain --erase` removes.

use std::collections::HashMap;

use deltalake::arrow::array::{AsArray, BooleanArray, Scalar};
use deltalake::arrow::compute::kernels::cmp::eq;
use roaring::RoaringBitmap;
use waldelta_model::{Column, ColumnType, Mode, Role, TableSchema, added};

use super::view::TableView;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{FileWriter, Files, scan};
use crate::rows::{Rows, TextFormat, stray_name};

/// Says which rows to remove.
#[derive(Clone)]
pub enum Removal {
    /// What is not needed to know the table at this time or later, in microseconds since 1970.
    Expired { before: i64 },
    /// Rows with this text in this column of the source. `is_gone` says that the source has no such
    /// row any more. Otherwise the rows that the mode shows to be current stay, and lose the value only
    /// if it is in a dropped column or was rescued for no column.
    Matching { column: String, value: String, is_gone: bool },
}

/// The rows that a [`Removal`] applies to, for [`crate::TableWriter::remove`].
pub struct RowsToDelete {
    /// By a file's path, the rows that go, and those that only lose a value.
    rows: HashMap<String, [RoaringBitmap; 2]>,
    /// That value's column.
    column: Option<Column>,
}

impl RowsToDelete {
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

/// Tests which rows have the value in the column itself. It takes rows whose first column is that one.
pub(crate) fn has_value(
    column: &Column,
    value: &str,
    format: TextFormat,
) -> Result<impl Fn(&Rows) -> Result<BooleanArray, WriterError>, WriterError> {
    let (wanted, lossy) = (format.parse)(&column.column_type, &[Some(value.as_bytes())])?;
    let (wanted, is_exact) = (Scalar::new(wanted), lossy.is_empty());
    let is_value = move |text: &str| text.trim_end_matches(' ') == value.trim_end_matches(' ');
    Ok(move |rows: &Rows| match (is_exact, rows.0.column(0).as_string_opt::<i32>()) {
        (true, Some(texts)) if column.ignores_padding() => {
            Ok(BooleanArray::from_unary(texts, is_value))
        }
        (true, _) => Ok(eq(rows.0.column(0), &wanted)?),
        (false, _) => Ok(rescued_as(rows, &column.name, value)),
    })
}

impl TableView {
    /// Reads the files to find the rows. `format` reads the value of a [`Removal::Matching`].
    pub fn find_with(
        &self,
        removal: &Removal,
        format: TextFormat,
    ) -> Result<RowsToDelete, WriterError> {
        let (gone, blanked, column) = match removal {
            Removal::Expired { before } => (self.expired(*before)?, Vec::new(), None),
            Removal::Matching { column, value, is_gone } => {
                match self.schema.columns.iter().find(|stored| stored.source_name == *column) {
                    Some(column) => {
                        let (gone, blanked) = self.matching(column, value, *is_gone, format)?;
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
        Ok(RowsToDelete {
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

    /// By file, the rows that go for having the value, and those that only lose it.
    fn matching(
        &self,
        column: &Column,
        value: &str,
        is_gone: bool,
        format: TextFormat,
    ) -> Result<(Vec<RoaringBitmap>, Vec<RoaringBitmap>), WriterError> {
        let stray = stray_name(&column.source_name);
        let strays =
            self.select(std::slice::from_ref(column), |rows| Ok(rescued_as(rows, &stray, value)))?;
        let own = self.select(std::slice::from_ref(column), has_value(column, value, format)?)?;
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
