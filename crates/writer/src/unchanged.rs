//! Fills the cells that Postgres did not send, because they are out of line and did not change.
//!
//! Such a cell takes its value from the row's previous version, which is either an earlier new row
//! or a stored one. Stored values are read and written a few at a time: together they can be far
//! larger than the changes that name them.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::{
    Array, ArrayRef, BooleanArray, RecordBatch, StringArray, UInt32Array,
};
use deltalake::arrow::compute::{filter_record_batch, interleave, take};
use waldelta_model::{Column, TableSchema};

use crate::files::{Files, RowAddress};
use crate::fold::{Folded, Previous};
use crate::rows::rescued_to_json;
use crate::{Destination, Rows, WriterError, scan};

/// Where a cell's value is: in the new row with this number, or else in the stored row.
type Source = Option<u32>;

pub(crate) struct Survivors<'a> {
    pub(crate) schema: &'a TableSchema,
    pub(crate) rows: &'a Rows,
    pub(crate) folded: &'a Folded,
    pub(crate) unchanged: &'a [(u32, u32)],
    /// Where the rows in `folded.ended` were found.
    pub(crate) addresses: &'a [Option<RowAddress>],
}

impl Survivors<'_> {
    /// Passes the surviving rows, complete, to `consume`.
    pub(crate) fn complete(
        &self,
        destination: &Destination,
        files: &Files,
        mut consume: impl FnMut(&Rows) -> Result<(), WriterError>,
    ) -> Result<(), WriterError> {
        if self.unchanged.is_empty() {
            let survives = BooleanArray::from(self.folded.survives.clone());
            return consume(&Rows(filter_record_batch(&self.rows.0, &survives)?));
        }
        let sources = self.sources()?;
        let (mut whole, mut partial) = (Vec::new(), Vec::new());
        for (row, origin) in self.origins().into_iter().enumerate() {
            let needs_stored = sources.values().any(|column| column[row].is_none());
            match origin.filter(|_| needs_stored) {
                _ if !self.folded.survives[row] => {}
                Some(address) => partial.push((address, row as u32)),
                None if needs_stored => return Err(WriterError::ValueNotSent),
                None => whole.push(row as u32),
            }
        }
        consume(&self.assemble(&whole, &sources, None)?)?;

        partial.sort_unstable();
        let columns: Vec<Column> =
            sources.keys().map(|&c| self.schema.columns[c].clone()).collect();
        for group in partial.chunk_by(|a, b| a.0.file == b.0.file) {
            let (stored_rows, new_rows): (Vec<u32>, Vec<u32>) =
                group.iter().map(|(address, row)| (address.row, *row)).unzip();
            let (add, mut rest) = (&files.live[group[0].0.file as usize].add, &new_rows[..]);
            let miscount =
                || WriterError::damaged(format!("{} has other rows than it says", add.path));
            scan::read_file(destination, add, &columns, Some(&stored_rows), |stored| {
                let rows = rest.split_off(..stored.len()).ok_or_else(miscount)?;
                consume(&self.assemble(rows, &sources, Some(&stored))?)
            })?;
            if !rest.is_empty() {
                return Err(miscount());
            }
        }
        Ok(())
    }

    /// For each column that has an unchanged cell, the source of each new row's value.
    fn sources(&self) -> Result<BTreeMap<usize, Vec<Source>>, WriterError> {
        let mut sources = BTreeMap::new();
        for &(row, column) in self.unchanged {
            let own_values = || (0..self.rows.len() as u32).map(Some).collect::<Vec<Source>>();
            let column = sources.entry(column as usize).or_insert_with(own_values);
            column[row as usize] = match self.folded.previous[row as usize] {
                Previous::New(earlier) => column[earlier as usize],
                Previous::Stored(_) => None,
                Previous::None => return Err(WriterError::ValueNotSent),
            };
        }
        Ok(sources)
    }

    /// For each new row, the stored row from which it descends.
    fn origins(&self) -> Vec<Option<RowAddress>> {
        let mut origins = Vec::with_capacity(self.rows.len());
        for previous in &self.folded.previous {
            origins.push(match *previous {
                Previous::None => None,
                Previous::New(earlier) => origins[earlier as usize],
                Previous::Stored(position) => self.addresses[position as usize],
            });
        }
        origins
    }

    /// `stored` has the columns of `sources`, and one row for each of `rows`.
    fn assemble(
        &self,
        rows: &[u32],
        sources: &BTreeMap<usize, Vec<Source>>,
        stored: Option<&Rows>,
    ) -> Result<Rows, WriterError> {
        let indices = UInt32Array::from(rows.to_vec());
        let mut stored_columns = stored.iter().flat_map(|stored| stored.0.columns());
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (position, new) in self.rows.0.columns()[..self.schema.columns.len()].iter().enumerate()
        {
            let Some(sources) = sources.get(&position) else {
                columns.push(take(new, &indices, None)?);
                continue;
            };
            let arrays: [&dyn Array; 2] = [new, stored_columns.next().unwrap_or(new)];
            let pick = |(n, &row): (usize, &u32)| {
                sources[row as usize].map_or((1, n), |r| (0, r as usize))
            };
            columns
                .push(interleave(&arrays, &rows.iter().enumerate().map(pick).collect::<Vec<_>>())?);
        }
        // A value that was rescued brings its exact text along.
        let rescued = rows.iter().enumerate().map(|(n, &row)| {
            let mut rescued = self.rows.rescued(row as usize);
            for (&column, sources) in sources {
                let mut earlier = match sources[row as usize] {
                    Some(earlier) => self.rows.rescued(earlier as usize),
                    None => stored.map(|stored| stored.rescued(n)).unwrap_or_default(),
                };
                rescued.extend(earlier.remove_entry(&self.schema.columns[column].name));
            }
            rescued_to_json(&rescued)
        });
        columns.push(Arc::new(rescued.collect::<StringArray>()));
        Ok(Rows(RecordBatch::try_new(self.rows.0.schema(), columns)?))
    }
}
