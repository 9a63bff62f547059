//! Fills the cells that the source did not send because they did not change, such as TOAST values.
//!
//! Such a cell takes its value from the row's previous version, which is either an earlier new row
//! or a stored one. Stored values are read and written a few at a time: together they can be far
//! larger than the changes that name them.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::{Array, ArrayRef, RecordBatch, StringArray, UInt32Array};
use deltalake::arrow::compute::{interleave, take};
use waldelta_model::{Column, TableSchema};

use crate::changes::{Folded, Previous};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{Files, RowAddress, row_cache};
use crate::rows::{Rows, rescued_to_json, widest};

/// Where a cell's value is: in the new row with this number, or else in the stored row.
type Source = Option<u32>;

/// The new rows that no later change in their run ends.
pub(crate) struct Survivors<'a> {
    pub(crate) schema: &'a TableSchema,
    pub(crate) rows: &'a Rows,
    pub(crate) folded: &'a Folded,
    pub(crate) unchanged: &'a [(u32, u32)],
    /// Where the rows in `folded.ended` were found.
    pub(crate) addresses: &'a [Option<RowAddress>],
    /// Whether a cell that nothing can fill may stay NULL, with a note in `_rescued`.
    pub(crate) is_loose: bool,
}

fn rows_at_a_time(widest: usize) -> usize {
    (32 << 20) / (widest + 1) + 1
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
            return consume(&self.rows.filter(self.folded.survives.clone())?);
        }
        let sources = self.sources()?;
        let (mut whole, mut partial) = (Vec::new(), Vec::new());
        for (row, origin) in self.origins().into_iter().enumerate() {
            let needs_stored = sources.values().any(|column| column[row].is_none());
            match origin.filter(|_| needs_stored) {
                _ if !self.folded.survives[row] => {}
                Some(address) => partial.push((address, row as u32)),
                None if needs_stored && !self.is_loose => return Err(WriterError::ValueNotSent),
                None => whole.push(row as u32),
            }
        }
        // Many versions of a row can repeat one large value.
        let widest_new: usize =
            sources.keys().map(|&column| widest(self.rows.0.column(column))).sum();
        for rows in whole.chunks(rows_at_a_time(widest_new)) {
            consume(&self.assemble(rows, &sources, None)?)?;
        }

        partial.sort_unstable();
        let columns: Vec<Column> =
            sources.keys().map(|&c| self.schema.columns[c].clone()).collect();
        for group in partial.chunk_by(|a, b| a.0.file == b.0.file) {
            let add = &files.live[group[0].0.file as usize].add;
            let mut descendants = group.chunk_by(|a, b| a.0 == b.0);
            let stored_rows: Vec<u32> = descendants.clone().map(|rows| rows[0].0.row).collect();
            row_cache::read_rows(
                destination,
                add,
                &self.schema.columns,
                &columns,
                &stored_rows,
                |stored| {
                    let numbered = (0..stored.len()).zip(&mut descendants);
                    let (origins, rows): (Vec<_>, Vec<_>) = numbered
                        .flat_map(|(n, rows)| rows.iter().map(move |&(_, row)| (n, row)))
                        .unzip();
                    let step = rows_at_a_time(
                        widest_new + stored.0.columns().iter().map(widest).sum::<usize>(),
                    );
                    rows.chunks(step).zip(origins.chunks(step)).try_for_each(|(rows, origins)| {
                        consume(&self.assemble(rows, &sources, Some((&stored, origins)))?)
                    })
                },
            )?;
            if descendants.next().is_some() {
                return Err(add.miscount());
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
                Previous::None if self.is_loose => None,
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

    /// `stored` has the columns of `sources`, and says which of its rows each of `rows` descends from.
    fn assemble(
        &self,
        rows: &[u32],
        sources: &BTreeMap<usize, Vec<Source>>,
        stored: Option<(&Rows, &[usize])>,
    ) -> Result<Rows, WriterError> {
        let indices = UInt32Array::from(rows.to_vec());
        let mut stored_columns = stored.iter().flat_map(|(stored, _)| stored.0.columns());
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (position, new) in self.rows.0.columns()[..self.schema.columns.len()].iter().enumerate()
        {
            let Some(sources) = sources.get(&position) else {
                columns.push(take(new, &indices, None)?);
                continue;
            };
            let arrays: [&dyn Array; 2] = [new, stored_columns.next().unwrap_or(new)];
            let pick = |(n, &row): (usize, &u32)| match sources[row as usize] {
                Some(earlier) => (0, earlier as usize),
                None => stored.map_or((0, row as usize), |(_, origins)| (1, origins[n])),
            };
            columns.push(match &Vec::from_iter(rows.iter().enumerate().map(pick))[..] {
                // A huge value comes alone, and is not worth a copy.
                &[(array, row)] => arrays[array].slice(row, 1),
                picks => interleave(&arrays, picks)?,
            });
        }
        // A value that was rescued brings its exact text along.
        let rescued = rows.iter().enumerate().map(|(n, &row)| {
            let mut rescued = self.rows.rescued(row as usize);
            for (&column, sources) in sources {
                let mut earlier = match sources[row as usize] {
                    Some(earlier) => self.rows.rescued(earlier as usize),
                    None => stored
                        .map(|(stored, origins)| stored.rescued(origins[n]))
                        .unwrap_or_default(),
                };
                if sources[row as usize].is_none() && stored.is_none() {
                    rescued.insert(
                        format!("({} was not sent)", self.schema.columns[column].name),
                        String::new(),
                    );
                }
                rescued.extend(earlier.remove_entry(&self.schema.columns[column].name));
            }
            rescued_to_json(&rescued)
        });
        columns.push(Arc::new(rescued.collect::<StringArray>()));
        Ok(Rows(RecordBatch::try_new(self.rows.0.schema(), columns)?))
    }
}
