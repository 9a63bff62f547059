//! Finds all of a key's rows, in order, in tables that have no key index or need another one.
//!
//! As in the index, each data file has a sorted run. These are built from the file on first need and
//! have no name, so they go with the process and cannot be damaged.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use waldelta_model::Column;

use crate::destination::{Activity, Destination};
use crate::error::WriterError;
use crate::files::{Files, scan};
use crate::index::{Key, KeyDeriver, gallop, map, sorted};
use crate::log::Add;
use crate::rows::Rows;

const ENTRY_BYTES: usize = 37;
/// A run with no more entries stays on the heap.
const FEW_ENTRIES: usize = 1024;

/// An entry of a lookup: where a stored row lies, its key, and its rank among the rows with that key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RankedRow {
    pub(crate) key: Key,
    /// Orders one key's entries.
    pub(crate) rank: u128,
    /// Which of the files that the lookup was opened for.
    pub(crate) file: u32,
    pub(crate) row: u32,
    pub(crate) is_delete: bool,
}

impl RankedRow {
    pub(crate) fn new(key: Key, rank: u128) -> Self {
        Self { key, rank, file: 0, row: 0, is_delete: false }
    }

    /// For a lookup that was opened for [`Files::numbered`].
    pub(crate) fn is_live_in(&self, files: &Files) -> bool {
        !files.live[self.file as usize].deleted.contains(self.row)
    }

    fn to_bytes(self) -> [u8; ENTRY_BYTES] {
        let mut bytes = [self.is_delete.into(); ENTRY_BYTES];
        bytes[..8].copy_from_slice(&self.key.high.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.key.low.to_le_bytes());
        bytes[16..32].copy_from_slice(&self.rank.to_le_bytes());
        bytes[32..36].copy_from_slice(&self.row.to_le_bytes());
        bytes
    }
}

/// How rows become entries.
pub(crate) trait Describe {
    fn columns(&self) -> Vec<Column>;
    /// One for each row, or None for a row that is of no interest.
    fn entries(&self, rows: &Rows) -> Result<Vec<Option<RankedRow>>, WriterError>;
}

struct SortedRun {
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    activity: Arc<Activity>,
}

impl SortedRun {
    fn build(
        destination: &Destination,
        add: &Add,
        describe: &impl Describe,
    ) -> Result<Self, WriterError> {
        let (mut entries, mut numbers) = (Vec::new(), 0..);
        scan::read_file(destination, add, &describe.columns(), None, |rows| {
            let numbered = describe.entries(&rows)?.into_iter().zip(&mut numbers);
            entries.extend(numbered.filter_map(|(entry, row)| Some(RankedRow { row, ..entry? })));
            Ok(())
        })?;
        entries.sort_unstable();
        let on_disk = || {
            std::fs::create_dir_all(&destination.cache)?;
            let mut file =
                BufWriter::with_capacity(1 << 18, tempfile::tempfile_in(&destination.cache)?);
            entries.iter().try_for_each(|entry| file.write_all(&entry.to_bytes()))?;
            map(&file.into_inner()?)
        };
        let bytes: Box<dyn AsRef<[u8]> + Send + Sync> = match entries.len() {
            ..=FEW_ENTRIES => {
                Box::new(Vec::from_iter(entries.iter().flat_map(|entry| entry.to_bytes())))
            }
            _ => Box::new(on_disk().map_err(|error| destination.cache_error(&error))?),
        };
        let activity = destination.owner.activity.clone();
        activity.lookup_bytes.fetch_add((entries.len() * ENTRY_BYTES) as u64, Relaxed);
        Ok(Self { bytes, activity })
    }

    fn entries(&self) -> &[[u8; ENTRY_BYTES]] {
        (*self.bytes).as_ref().as_chunks().0
    }
}

impl Drop for SortedRun {
    fn drop(&mut self) {
        self.activity.lookup_bytes.fetch_sub(size_of_val(self.entries()) as u64, Relaxed);
    }
}

fn field<const N: usize>(entry: &[u8; ENTRY_BYTES], start: usize) -> [u8; N] {
    std::array::from_fn(|byte| entry[start + byte])
}

fn key_of(entry: &[u8; ENTRY_BYTES]) -> Key {
    Key { high: u64::from_le_bytes(field(entry, 0)), low: u64::from_le_bytes(field(entry, 8)) }
}

fn decode(entry: &[u8; ENTRY_BYTES], file: u32) -> RankedRow {
    let (rank, row) = (u128::from_le_bytes(field(entry, 16)), u32::from_le_bytes(field(entry, 32)));
    RankedRow { key: key_of(entry), rank, file, row, is_delete: entry[36] != 0 }
}

/// The sorted runs of some files. Deleted rows are in them too, so the caller must leave those out.
#[derive(Default)]
pub(crate) struct Lookup {
    /// By the data file's path, each with the file's number.
    runs: HashMap<String, (u32, SortedRun)>,
}

impl Lookup {
    /// From now on it has these files, under these numbers, and no others. `describe` must not change.
    pub(crate) fn open<'a>(
        &mut self,
        destination: &Destination,
        files: impl IntoIterator<Item = (&'a Add, u32)>,
        describe: &impl Describe,
    ) -> Result<&Self, WriterError> {
        let mut known = std::mem::take(&mut self.runs);
        for (add, number) in files {
            let (path, run) = match known.remove_entry(&add.path) {
                Some((path, (_, run))) => (path, run),
                None => (add.path.clone(), SortedRun::build(destination, add, describe)?),
            };
            self.runs.insert(path, (number, run));
        }
        Ok(self)
    }

    /// For each key, its entry of the highest rank among those that `counts`.
    pub(crate) fn newest(
        &self,
        wanted: &[Key],
        counts: impl Fn(&RankedRow) -> bool,
    ) -> Vec<Option<RankedRow>> {
        let ((order, keys), mut newest) = (sorted(wanted), vec![None; wanted.len()]);
        for (file, run) in self.runs.values() {
            let (entries, mut next, mut start) = (run.entries(), 0, 0);
            while next < keys.len() && start < entries.len() {
                let (key, here) = (keys[next], key_of(&entries[start]));
                if key < here {
                    next = gallop(next, keys.len(), |at| keys[at] < here);
                } else if here < key {
                    start = gallop(start, entries.len(), |at| key_of(&entries[at]) < key);
                } else {
                    let end = gallop(start, entries.len(), |at| key_of(&entries[at]) == key);
                    let last = entries[start..end]
                        .iter()
                        .rev()
                        .map(|entry| decode(entry, *file))
                        .find(&counts);
                    let known = &mut newest[order[next] as usize];
                    (*known, next) = (last.max(*known), next + 1);
                }
            }
        }
        newest
    }

    /// All entries, by key and then by rank.
    pub(crate) fn merged(&self) -> impl Iterator<Item = RankedRow> {
        let runs: Vec<_> = self.runs.values().collect();
        let at = move |run: usize, position: usize| {
            let (file, sorted) = runs[run];
            sorted.activity.steps.fetch_add(u64::from(position.is_multiple_of(4096)), Relaxed);
            Some(Reverse((decode(sorted.entries().get(position)?, *file), run, position)))
        };
        let mut heads: BinaryHeap<_> = (0..self.runs.len()).filter_map(|run| at(run, 0)).collect();
        std::iter::from_fn(move || {
            let Reverse((entry, run, position)) = heads.pop()?;
            heads.extend(at(run, position + 1));
            Some(entry)
        })
    }

    /// Calls `visit` with each key's entries among those that `counts`.
    pub(crate) fn for_each_key(
        &self,
        counts: impl Fn(&RankedRow) -> bool,
        mut visit: impl FnMut(&mut [RankedRow]),
    ) {
        let (mut all, mut group) = (self.merged().filter(counts).peekable(), Vec::new());
        while let Some(entry) = all.next() {
            group.push(entry);
            if all.peek().is_none_or(|next| next.key != entry.key) {
                visit(&mut group);
                group.clear();
            }
        }
    }
}

/// Gives each row its key, and all the same rank.
impl Describe for KeyDeriver {
    fn columns(&self) -> Vec<Column> {
        self.columns_to_read()
    }

    fn entries(&self, rows: &Rows) -> Result<Vec<Option<RankedRow>>, WriterError> {
        Ok(self.of_keys(rows)?.into_iter().map(|key| Some(RankedRow::new(key, 0))).collect())
    }
}
