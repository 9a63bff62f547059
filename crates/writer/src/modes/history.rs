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
use crate::files::{DataFile, FileWriter, row_cache, scan};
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
}

impl Stager<'_> {
    pub(super) fn version(&mut self, mut folding: Folding) -> Result<(), WriterError> {
        let addresses = self.end_stored(&folding)?;
        let steps = folding.folded.steps(&folding.changes.operations);
        let (mut ends, mut stored) = (vec![None; folding.rows.len()], Vec::new());
        for ((step, closes), &stamp) in
            steps.iter().zip(folding.closes(&steps)).zip(&folding.stamps)
        {
            match step.ends {
                Previous::New(row) if closes => ends[row as usize] = Some(stamp),
                Previous::Stored(position) if closes => {
                    stored.extend(addresses[position as usize].map(|address| (address, stamp)))
                }
                _ => {}
            }
        }
        let uncommitted = mark(&folding.changes.schema, &mut folding.rows, &ends)?;
        for ((survives, end), uncommitted) in
            folding.folded.survives.iter_mut().zip(&ends).zip(uncommitted)
        {
            *survives |= end.is_some() && !uncommitted;
        }

        stored.sort_unstable_by_key(|&(address, _)| address);
        let mut closed = FileWriter::new(self.destination, self.stored);
        for group in stored.chunk_by(|a, b| a.0.file == b.0.file) {
            let rows: Vec<u32> = group.iter().map(|(address, _)| address.row).collect();
            self.close(
                &self.files.live[group[0].0.file as usize],
                &rows,
                |n| group[n].1,
                &mut closed,
            )?;
        }
        if !folding.changes.has_other_key() {
            self.remove_tombstones(&folding.new_keys)?;
        }
        self.write(&folding, &addresses, None)?;
        self.files.extend(closed.finish()?);
        Ok(())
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
