//! `append`, and its `dedupe`.
//!
//! The window's state is the table itself, and a watermark that is committed with it. Each row is
//! judged by the rows before it alone, so the result does not depend on where batches end. Only
//! files that reach into the window are looked up.

use std::collections::{BTreeSet, HashMap};

use deltalake::arrow::array::Array;
use roaring::RoaringBitmap;
use waldelta_model::{Column, Stamp, TableSchema, Window};

use super::Stager;
use super::lookup::{Describe, Lookup, RankedRow};
use crate::error::WriterError;
use crate::files::{FileWriter, statistics};
use crate::index::{Key, KeyDeriver};
use crate::log::Add;
use crate::rows::Rows;

/// Ranks rows by their event time.
struct Events {
    keys: KeyDeriver,
    time: Column,
}

fn rank(time: i64) -> u128 {
    (i128::from(time) - i128::from(i64::MIN)) as u128
}

fn time_of(entry: &RankedRow) -> i64 {
    (entry.rank as i128 + i128::from(i64::MIN)) as i64
}

impl Events {
    /// None for a key with a NULL in it, which equals no other.
    fn keys(&self, keys: &Rows) -> Result<Vec<Option<Key>>, WriterError> {
        let columns = &keys.0.columns()[..self.keys.columns.len()];
        let has = |row: usize, column: usize| {
            columns[column].is_valid(row)
                || keys.rescued(row).contains_key(&self.keys.columns[column].name)
        };
        let whole = |(row, key)| (0..columns.len()).all(|column| has(row, column)).then_some(key);
        Ok(self.keys.of_keys(keys)?.into_iter().enumerate().map(whole).collect())
    }
}

impl Describe for Events {
    fn columns(&self) -> Vec<Column> {
        let time = Some(&self.time).filter(|time| !self.keys.columns.contains(time));
        self.keys.columns.iter().chain(time).cloned().collect()
    }

    fn entries(&self, rows: &Rows) -> Result<Vec<Option<RankedRow>>, WriterError> {
        let times = rows.numbers(&self.time.name)?;
        Ok(self
            .keys(rows)?
            .into_iter()
            .zip(&times)
            .map(|(key, time)| Some(RankedRow::new(key?, rank(time?))))
            .collect())
    }
}

impl Stager<'_> {
    fn events(&self, window: &Window) -> Events {
        let keys =
            KeyDeriver::over(self.stored, window.key.clone(), self.destination.owner.pipeline);
        Events { keys, time: self.stored.columns[window.time].clone() }
    }

    pub(super) fn append(
        &mut self,
        schema: &TableSchema,
        mut rows: Rows,
        stamps: &[Stamp],
    ) -> Result<(), WriterError> {
        if let Some(window) = &schema.window {
            rows = rows.filter(self.dedupe(window, &rows, stamps)?)?;
        }
        let mut output = FileWriter::new(self.destination, schema);
        output.write(&rows)?;
        self.files.extend(output.finish()?);
        Ok(())
    }

    /// Which rows to keep.
    fn dedupe(
        &mut self,
        window: &Window,
        rows: &Rows,
        stamps: &[Stamp],
    ) -> Result<Vec<bool>, WriterError> {
        let events = self.events(window);
        let positions: Vec<_> =
            window.key.iter().copied().chain([rows.0.num_columns() - 1]).collect();
        let (keys, times) =
            (events.keys(&Rows(rows.0.project(&positions)?))?, rows.numbers(&events.time.name)?);
        let mut newest =
            self.newest_stored(window, &events, &Vec::from_iter(keys.iter().copied().flatten()))?;
        let judge = |((key, time), stamp): ((Option<Key>, Option<i64>), &Stamp)| {
            // One row from the far future must not close the window on all the others.
            self.properties.watermark =
                self.properties.watermark.max(time.map(|time| time.min(stamp.time)));
            let start = self.properties.window_start(window);
            let Some(time) = time.filter(|&time| time >= start) else {
                self.properties.late_rows += 1;
                return true;
            };
            let Some(key) = key else { return true };
            let is_first = newest.get(&key).is_none_or(|&kept| kept < start);
            newest.extend(is_first.then_some((key, time)));
            is_first
        };
        Ok(keys.into_iter().zip(&times).zip(stamps).map(judge).collect())
    }

    /// The newest time of each key that may have a stored row inside the window.
    fn newest_stored(
        &mut self,
        window: &Window,
        events: &Events,
        keys: &[Key],
    ) -> Result<foldhash::HashMap<Key, i64>, WriterError> {
        self.files.load_vectors()?;
        let mut known = std::mem::take(&mut self.lookups.latest);
        let latest = |(add, _): (&Add, u32)| {
            known.remove_entry(&add.path).unwrap_or_else(|| {
                let latest = add
                    .stats
                    .as_ref()
                    .and_then(|stats| statistics::latest(stats, &events.time.name));
                (add.path.clone(), latest.unwrap_or(i64::MAX))
            })
        };
        let (latest, start): (HashMap<_, _>, _) =
            (self.files.numbered().map(latest).collect(), self.properties.window_start(window));
        let inside = self.files.numbered().filter(|(add, _)| latest[&add.path] >= start);
        let found = self
            .lookups
            .lookup
            .open(self.destination, inside, events)?
            .newest(keys, |entry| entry.is_live_in(self.files));
        self.lookups.latest = latest;
        Ok(found.iter().flatten().map(|entry| (entry.key, time_of(entry))).collect())
    }

    /// Drops the rows of a copy, which is the files from `first` on, that repeat an earlier one. A
    /// copy has no order in time, so each row is the middle of a window of its own.
    pub(super) fn dedupe_copy(&mut self, window: &Window, first: usize) -> Result<(), WriterError> {
        let (mut lookup, mut repeats) =
            (Lookup::default(), vec![RoaringBitmap::new(); self.files.live.len()]);
        lookup.open(self.destination, self.files.numbered(), &self.events(window))?;
        let mut newest = None;
        lookup.for_each_key(
            |entry| entry.is_live_in(self.files),
            |entries| {
                newest = newest.max(entries.last().map(time_of));
                entries.sort_unstable_by_key(|entry| (entry.file, entry.row));
                let mut kept = BTreeSet::new();
                for entry in entries.iter().filter(|_| entries.len() > 1) {
                    let time = time_of(entry);
                    let near =
                        time.saturating_sub(window.lookback)..=time.saturating_add(window.lookback);
                    match entry.file as usize >= first && kept.range(near).next().is_some() {
                        true => repeats[entry.file as usize].insert(entry.row),
                        false => kept.insert(time),
                    };
                }
            },
        );
        self.properties.watermark =
            self.properties.watermark.max(newest.map(|time| time.min(self.properties.copied_at)));
        self.files.live.iter_mut().zip(&repeats).for_each(|(file, rows)| file.end(rows));
        Ok(())
    }
}
