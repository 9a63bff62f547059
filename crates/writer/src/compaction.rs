//! Size-tiered compaction, beside a writer that goes on committing.
//!
//! The outputs hold the inputs' live rows in order. So a row that is deleted while the compaction
//! runs has a new address that follows from counting, and is deleted there too.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use roaring::RoaringBitmap;
use waldelta_model::TableSchema;

use crate::data_file::{FILE_BYTES, FILE_ROWS};
use crate::files::Files;
use crate::log::Add;
use crate::{Destination, FileWriter, StagedFile, WriterError, scan};

/// Files in a tier before it is merged, and the ratio of one tier's sizes to the next's.
const FAN_IN: usize = 8;
const FIRST_TIER_BYTES: u64 = 256 << 10;
/// A tiny file with fewer rows is not rewritten for its deleted ones alone.
const FEW_ROWS: u64 = 2048;
/// The most live bytes that one routine compaction rewrites.
const ROUTINE_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// What keeps the number of files bounded at a small cost for each row.
    Routine,
    /// All small files.
    Thorough,
    /// Also every file that holds a deleted row.
    Purge,
}

#[derive(Clone, Copy)]
struct Size {
    bytes: u64,
    rows: u64,
    live_rows: u64,
}

impl Size {
    fn live_bytes(self) -> u64 {
        (u128::from(self.bytes) * u128::from(self.live_rows) / u128::from(self.rows.max(1))) as u64
    }

    /// None for a file that is large enough.
    fn tier(self) -> Option<u32> {
        let small =
            self.live_rows < FILE_ROWS as u64 / 2 && self.live_bytes() < FILE_BYTES as u64 / 2;
        let above_first = (self.live_bytes() / FIRST_TIER_BYTES).checked_ilog(FAN_IN as u64);
        small.then(|| above_first.map_or(0, |tiers| tiers + 1))
    }
}

/// Positions of the files to rewrite.
fn choose(files: &[Size], effort: Effort) -> Vec<usize> {
    let mut tiers: BTreeMap<Option<u32>, usize> = BTreeMap::new();
    files.iter().for_each(|file| *tiers.entry(file.tier()).or_default() += 1);
    let small = files.len() - tiers.get(&None).unwrap_or(&0);
    let wanted = |file: Size| {
        let mostly_deleted = file.live_rows * 2 < file.rows;
        match effort {
            Effort::Routine => {
                mostly_deleted && (file.bytes >= FIRST_TIER_BYTES || file.rows >= FEW_ROWS)
                    || file.tier().is_some() && tiers[&file.tier()] >= FAN_IN
            }
            Effort::Purge if file.live_rows < file.rows => true,
            Effort::Thorough | Effort::Purge => {
                mostly_deleted || file.tier().is_some() && small > 1
            }
        }
    };
    let mut room = if effort == Effort::Routine { ROUTINE_BYTES } else { u64::MAX };
    let fits = |&position: &usize| {
        let had_room = room > 0;
        room = room.saturating_sub(files[position].live_bytes());
        had_room
    };
    (0..files.len()).filter(|&position| wanted(files[position])).take_while(fits).collect()
}

struct Input {
    add: Add,
    rows: u32,
    /// When the compaction was planned.
    deleted: RoaringBitmap,
}

pub struct Compaction {
    destination: Destination,
    schema: Arc<TableSchema>,
    inputs: Vec<Input>,
}

pub struct Compacted {
    inputs: Vec<Input>,
    outputs: Vec<StagedFile>,
}

impl Compaction {
    pub(crate) fn choose(files: &Files, effort: Effort) -> Vec<usize> {
        let sizes = files.live.iter().map(|file| Size {
            bytes: file.add.size,
            rows: file.rows.into(),
            live_rows: file.live_rows(),
        });
        choose(&sizes.collect::<Vec<_>>(), effort)
    }

    pub(crate) fn new(
        destination: &Destination,
        schema: Arc<TableSchema>,
        files: &Files,
        chosen: &[usize],
    ) -> Self {
        let inputs = chosen.iter().map(|&position| &files.live[position]);
        let inputs =
            inputs.map(|f| Input { add: f.add.clone(), rows: f.rows, deleted: f.deleted.clone() });
        Self { destination: destination.clone(), schema, inputs: inputs.collect() }
    }

    /// Writes the new files. It gives up with [`WriterError::Abandoned`] once `cancelled` says so.
    pub fn run(self, cancelled: impl Fn() -> bool) -> Result<Compacted, WriterError> {
        let mut output = FileWriter::new(&self.destination, &self.schema);
        for Input { add, rows, deleted } in &self.inputs {
            let mut seen = deleted.len();
            scan::read_live_rows(&self.destination, add, deleted, &self.schema.columns, |live| {
                seen += live.len() as u64;
                if cancelled() { Err(WriterError::Abandoned) } else { output.write(&live) }
            })?;
            if seen != u64::from(*rows) {
                return Err(WriterError::damaged(format!(
                    "{} has other rows than the log says",
                    add.path
                )));
            }
        }
        Ok(Compacted { inputs: self.inputs, outputs: output.finish()? })
    }
}

impl Compacted {
    /// Returns the numbers of files that went and came, or None if no input is left to replace.
    pub(crate) fn swap_into(self, files: &mut Files) -> Option<(usize, usize)> {
        let now: HashMap<&str, &RoaringBitmap> =
            files.live.iter().map(|file| (file.add.path.as_str(), &file.deleted)).collect();
        self.inputs.iter().find(|input| now.contains_key(input.add.path.as_str()))?;

        let mut vectors = vec![RoaringBitmap::new(); self.outputs.len()];
        let (mut output, mut output_start, mut input_start) = (0, 0u64, 0u64);
        for input in &self.inputs {
            let deleted_since = match now.get(input.add.path.as_str()) {
                Some(&deleted) => deleted - &input.deleted,
                None => (0..input.rows).collect::<RoaringBitmap>() - &input.deleted,
            };
            for row in deleted_since {
                let place = input_start + u64::from(row) - input.deleted.rank(row);
                while place >= output_start + u64::from(self.outputs[output].rows) {
                    output_start += u64::from(self.outputs[output].rows);
                    output += 1;
                }
                vectors[output].insert((place - output_start) as u32);
            }
            input_start += u64::from(input.rows) - input.deleted.len();
        }

        let counts = (self.inputs.len(), self.outputs.len());
        let replaced: HashSet<_> = self.inputs.iter().map(|input| &input.add.path).collect();
        files.remove_where(|file| replaced.contains(&file.add.path));
        self.outputs.into_iter().zip(vectors).for_each(|(file, deleted)| files.add(file, deleted));
        Some(counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_effort_chooses_its_files() {
        let file = |kib: u64, rows, live_rows| Size { bytes: kib << 10, rows, live_rows };
        let (tiny, medium) = (file(2, 10, 10), file(4000, 50_000, 50_000));
        let (full, dented) = (file(90_000, 1 << 20, 1 << 20), file(90_000, 1 << 20, 1_000_000));
        let hollow = file(90_000, 1 << 20, 400_000);
        let cases = [
            (vec![tiny; 7], Effort::Routine, vec![]),
            ([vec![full, medium], vec![tiny; 8]].concat(), Effort::Routine, (2..10).collect()),
            (vec![full; 20], Effort::Routine, vec![]),
            (vec![dented, hollow], Effort::Routine, vec![1]),
            (vec![dented, medium, tiny], Effort::Thorough, vec![1, 2]),
            (vec![full, tiny], Effort::Thorough, vec![]),
            (vec![full, dented], Effort::Purge, vec![1]),
        ];
        for (files, effort, expected) in cases {
            assert_eq!(choose(&files, effort), expected, "{effort:?}");
        }
    }
}
