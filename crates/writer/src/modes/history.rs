//! `history` and `soft_delete`: a row that ends is written again, with the time at which it did.
//!
//! Such a *closed* row is indexed under another key than a current one, so changes never find it.

use std::sync::Arc;

use deltalake::arrow::array::Int64Array;
use deltalake::arrow::compute::is_null;
use foldhash::HashMap;
use roaring::RoaringBitmap;
use waldelta_model::{Column, ColumnType, Mode, RowKey, Stamp, TableSchema, added};

use super::{Folding, Stager};
use crate::changes::{Previous, Step};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{DataFile, FileWriter, RowAddress, row_cache, scan};
use crate::index::Key;
use crate::log::Add;
use crate::rows::Rows;

/// The rows of a file that are not closed. Deleted ones are among them.
pub(crate) fn open_rows(
    destination: &Destination,
    add: &Add,
    closing_column: &str,
) -> Result<RoaringBitmap, WriterError> {
    let column = Column::new(closing_column, ColumnType::Timestamp);
    scan::select(destination, add, &[column], |rows| Ok(is_null(rows.0.column(0))?))
}

/// Marks the rows that have an end. Returns which were never committed: a history leaves out a
/// version that its own transaction ended.
fn mark(
    schema: &TableSchema,
    rows: &mut Rows,
    ends: &[Option<Stamp>],
) -> Result<Vec<bool>, WriterError> {
    let ends = || ends.iter().copied();
    if schema.mode == Mode::SoftDelete {
        rows.set(schema, added::DELETED_AT, || {
            Arc::new(Int64Array::from_iter(ends().map(|end| Some(end?.time))))
        })?;
        if let Ok((lsns, times)) =
            rows.numbers(added::LSN).and_then(|lsns| Ok((lsns, rows.numbers(added::COMMITTED_AT)?)))
        {
            let made = |row| Stamp {
                lsn: waldelta_model::Lsn(lsns.value(row) as u64),
                time: times.value(row),
            };
            let stamps: Vec<Stamp> =
                ends().enumerate().map(|(row, end)| end.unwrap_or_else(|| made(row))).collect();
            rows.stamp(schema, |row| stamps[row])?;
        }
        return Ok(vec![false; rows.len()]);
    }
    let (lsns, starts) = (rows.numbers(added::LSN)?, rows.numbers(added::VALID_FROM)?);
    // The source's clock can step back.
    let times = ends().zip(starts.values()).map(|(end, &start)| Some(end?.time.max(start)));
    rows.set(schema, added::VALID_TO, || Arc::new(Int64Array::from_iter(times)))?;
    Ok(ends()
        .zip(lsns.values())
        .map(|(end, &lsn)| end.is_some_and(|end| end.lsn.0 == lsn as u64))
        .collect())
}

impl Folding {
    /// For each operation, whether the row that it ends is kept as a closed one.
    fn closes(&self, steps: &[Step]) -> Vec<bool> {
        let schema = &self.changes.schema;
        if schema.mode == Mode::History || schema.key == RowKey::WholeRow {
            return steps
                .iter()
                .map(|step| schema.mode == Mode::History || step.new.is_none())
                .collect();
        }
        let made = steps
            .iter()
            .enumerate()
            .filter_map(|(number, step)| Some((self.new_keys[step.new?], number)));
        let last_made: HashMap<Key, usize> = made.collect();
        let stays_gone = |(number, step): (usize, &Step)| {
            step.old.is_some_and(|old| {
                last_made.get(&self.old_keys[old]).is_none_or(|&made| made < number)
            })
        };
        steps.iter().enumerate().map(stays_gone).collect()
    }

    /// Marks the new rows that a later change closes. Returns the stored rows that are to be closed, by their
    /// positions among the ended keys.
    fn close_new_rows(&mut self) -> Result<Vec<(u32, Stamp)>, WriterError> {
        let steps = self.folded.steps(&self.changes.operations);
        let (mut ends, mut stored) = (vec![None; self.rows.len()], Vec::new());
        for ((step, closes), &stamp) in steps.iter().zip(self.closes(&steps)).zip(&self.stamps) {
            match step.ends {
                Previous::New(row) if closes => ends[row as usize] = Some(stamp),
                Previous::Stored(position) if closes => stored.push((position, stamp)),
                _ => {}
            }
        }
        let uncommitted = mark(&self.changes.schema, &mut self.rows, &ends)?;
        for ((survives, end), uncommitted) in
            self.folded.survives.iter_mut().zip(&ends).zip(uncommitted)
        {
            *survives |= end.is_some() && !uncommitted;
        }
        Ok(stored)
    }
}

impl Stager<'_> {
    pub(super) fn version(&mut self, mut folding: Folding) -> Result<(), WriterError> {
        let stored = folding.close_new_rows()?;
        let (written, (addresses, closed)) = self.writing_beside(&folding, |stager| {
            let addresses = stager.end_stored(&folding)?;
            let found =
                |&(position, end): &(u32, Stamp)| Some((addresses[position as usize]?, end));
            let closed = stager.close_stored(stored.iter().filter_map(found).collect())?;
            Ok((addresses, closed))
        })?;
        if !folding.changes.has_other_key() {
            self.remove_tombstones(&folding.new_keys)?;
        }
        match written {
            Some(files) => self.files.extend(files),
            None => self.write(&folding, &addresses, None)?,
        }
        self.files.extend(closed.finish()?);
        Ok(())
    }

    fn close_stored(&self, mut ends: Vec<(RowAddress, Stamp)>) -> Result<FileWriter, WriterError> {
        ends.sort_unstable_by_key(|&(address, _)| address);
        let mut closed = FileWriter::new(self.destination, self.stored);
        for group in ends.chunk_by(|a, b| a.0.file == b.0.file) {
            let rows: Vec<u32> = group.iter().map(|(address, _)| address.row).collect();
            let file = &self.files.live[group[0].0.file as usize];
            self.close(file, &rows, |n| group[n].1, &mut closed)?;
        }
        Ok(closed)
    }

    /// Under `soft_delete`, a key has one row.
    pub(super) fn remove_tombstones(&mut self, keys: &[Key]) -> Result<(), WriterError> {
        if self.stored.mode == Mode::SoftDelete && self.stored.key != RowKey::WholeRow {
            self.files.delete_if_present(
                &self.keys(),
                &Vec::from_iter(keys.iter().map(|key| key.closed())),
            )?;
        }
        Ok(())
    }

    /// Writes these rows again as closed ones. `end` takes a position in `rows`.
    fn close(
        &self,
        file: &DataFile,
        rows: &[u32],
        end: impl Fn(usize) -> Stamp,
        output: &mut FileWriter,
    ) -> Result<(), WriterError> {
        let mut positions = 0..rows.len();
        row_cache::read_rows(
            self.destination,
            &file.add,
            &self.stored.columns,
            &self.stored.columns,
            rows,
            |mut rows| {
                let ends: Vec<_> =
                    positions.by_ref().take(rows.len()).map(|n| Some(end(n))).collect();
                let uncommitted = mark(self.stored, &mut rows, &ends)?;
                output.write(&rows.filter(Vec::from_iter(
                    uncommitted.into_iter().map(|is| !(is && file.is_staged())),
                ))?)
            },
        )?;
        if positions.is_empty() { Ok(()) } else { Err(file.add.miscount()) }
    }

    /// Closes the open ones among these rows of the first files.
    pub(super) fn close_among(
        &mut self,
        chosen: Vec<RoaringBitmap>,
        end: Stamp,
    ) -> Result<(), WriterError> {
        let (mut closed, column) =
            (FileWriter::new(self.destination, self.stored), self.stored.mode.closing_column());
        for (number, chosen) in chosen.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty())
        {
            let file = &self.files.live[number];
            let rows = chosen & open_rows(self.destination, &file.add, column.unwrap_or_default())?;
            if !rows.is_empty() {
                self.close(file, &Vec::from_iter(&rows), |_| end, &mut closed)?;
                self.files.live[number].end(&rows);
            }
        }
        self.files.extend(closed.finish()?);
        Ok(())
    }

    pub(super) fn close_all(&mut self, end: Stamp) -> Result<(), WriterError> {
        let all = self.files.views()?.iter().map(|file| file.live()).collect();
        self.close_among(all, end)
    }
}
