//! Size-tiered compaction, beside a writer that goes on committing.
//!
//! The outputs hold the inputs' live rows in order, or in an order that is noted. So a row that is
//! deleted while the compaction runs has a new address that follows from counting, and is deleted
//! there too.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use roaring::RoaringBitmap;
use waldelta_model::TableSchema;

use super::cluster;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{
    FILE_BYTES, FILE_ROWS, FileKind, FileView, FileWriter, Files, Joiner, StagedFile,
};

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
    kind: FileKind,
    /// What its deletion vectors have cost so far.
    vector_bytes: u64,
}

impl Size {
    fn live_bytes(self) -> u64 {
        (u128::from(self.bytes) * u128::from(self.live_rows) / u128::from(self.rows.max(1))) as u64
    }

    /// Each commit that deletes from a file writes its whole vector again. Rewriting the file once those have
    /// cost half as much as that does keeps the mean near the square root of the file's size.
    fn has_costly_vectors(self) -> bool {
        self.vector_bytes >= (self.live_bytes() / 2).max(FIRST_TIER_BYTES)
    }

    /// None for a file that was written large enough. Deletions do not make it small, or the first few
    /// changes would rewrite every file that is just over the limit.
    fn tier(self) -> Option<u32> {
        let small = !matches!(self.kind, FileKind::FullySorted | FileKind::Huge)
            && self.rows < FILE_ROWS as u64 / 2
            && self.bytes < FILE_BYTES as u64 / 2;
        let above_first = (self.live_bytes() / FIRST_TIER_BYTES).checked_ilog(FAN_IN as u64);
        small.then(|| above_first.map_or(0, |tiers| tiers + 1))
    }
}

/// Positions of the files to rewrite, among those of one partition. With `cluster_by`, a routine
/// compaction sorts once `sort_at` bytes are unsorted.
fn choose(files: &[Size], effort: Effort, sort_at: Option<u64>) -> Vec<usize> {
    let unsorted =
        files.iter().filter(|file| file.kind == FileKind::Plain).map(|file| file.live_bytes());
    let sorts =
        sort_at.is_some_and(|bytes| effort != Effort::Routine || unsorted.sum::<u64>() >= bytes);
    let mut tiers: BTreeMap<Option<u32>, usize> = BTreeMap::new();
    files.iter().for_each(|file| *tiers.entry(file.tier()).or_default() += 1);
    let small = files.len() - tiers.get(&None).unwrap_or(&0);
    let wanted = |file: Size| {
        let mostly_deleted = file.live_rows * 2 < file.rows;
        match effort {
            _ if sorts && file.kind == FileKind::Plain => true,
            _ if file.has_costly_vectors() => true,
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
    (0..files.len()).filter(|&position| wanted(files[position])).collect()
}

pub struct Compaction {
    destination: Destination,
    schema: Arc<TableSchema>,
    /// Files that are merged together. They share a partition.
    groups: Vec<Vec<FileView>>,
    /// Whether large row groups are copied as they are.
    joins: bool,
}

struct Merged {
    inputs: Vec<FileView>,
    outputs: Vec<StagedFile>,
    /// After sorting: where among the outputs' rows each of the inputs' live rows went.
    places: Option<Vec<u32>>,
}

pub struct Compacted(Vec<Merged>);

impl Compaction {
    /// The files worth rewriting, as positions in `files`. Each group is merged by itself.
    pub(crate) fn choose(
        destination: &Destination,
        schema: &TableSchema,
        files: &Files,
        effort: Effort,
    ) -> Vec<Vec<usize>> {
        let size = |&position: &usize| {
            let file = &files.live[position];
            Size {
                bytes: file.add.size,
                rows: file.rows.into(),
                live_rows: file.live_rows(),
                kind: FileKind::of(&file.add),
                vector_bytes: file.vector_bytes,
            }
        };
        let mut partitions: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (position, file) in files.live.iter().enumerate() {
            partitions.entry(&file.add.partition_values).or_default().push(position);
        }
        let sorts = !schema.layout.cluster_by.is_empty();
        let sort_at = sorts.then_some(destination.owner.row_group_bytes as u64 / 2);
        let mut room = if effort == Effort::Routine { ROUTINE_BYTES } else { u64::MAX };
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for positions in partitions.values() {
            let (sizes, mut group_rows) = (Vec::from_iter(positions.iter().map(size)), None);
            for chosen in choose(&sizes, effort, sort_at) {
                if room == 0 {
                    return groups;
                }
                room = room.saturating_sub(sizes[chosen].live_bytes());
                if group_rows.is_none_or(|rows| sorts && rows >= cluster::SORTED_TOGETHER) {
                    groups.push(Vec::new());
                    group_rows = None;
                }
                *group_rows.get_or_insert(0) += sizes[chosen].live_rows;
                if let Some(group) = groups.last_mut() {
                    group.push(positions[chosen]);
                }
            }
        }
        groups
    }

    /// One group for each of these files, up to the size of a routine compaction.
    pub(crate) fn choose_among(files: &Files, paths: &mut HashSet<String>) -> Vec<Vec<usize>> {
        let (mut room, mut groups) = (ROUTINE_BYTES, Vec::new());
        for (position, file) in files.live.iter().enumerate() {
            if room > 0 && paths.remove(&file.add.path) {
                room = room.saturating_sub(file.add.size);
                groups.push(vec![position]);
            }
        }
        groups
    }

    pub(crate) fn new(
        destination: &Destination,
        schema: Arc<TableSchema>,
        files: &Files,
        chosen: &[Vec<usize>],
    ) -> Self {
        let input = |&position: &usize| files.live[position].view();
        let groups = chosen.iter().map(|group| group.iter().map(input).collect()).collect();
        Self { destination: destination.remembering(), schema, groups, joins: false }
    }

    /// Lets it copy large row groups, if the table has no key index and no `cluster_by`.
    pub(crate) fn joining(self) -> Self {
        let joins = self.schema.mode.only_grows() && self.schema.layout.cluster_by.is_empty();
        Self { joins, ..self }
    }

    /// Writes the new files. It gives up with [`WriterError::Abandoned`] once `cancelled` says so.
    pub fn run(mut self, cancelled: impl Fn() -> bool) -> Result<Compacted, WriterError> {
        let go_on = || if cancelled() { Err(WriterError::Abandoned) } else { Ok(()) };
        let mut all = Vec::new();
        for mut inputs in std::mem::take(&mut self.groups) {
            if self.joins && inputs.iter().filter(|it| Joiner::may_take(it)).count() > 1 {
                all.push(self.join(&mut inputs, &go_on)?);
            }
            all.push(self.merge(inputs, &go_on)?);
        }
        Ok(Compacted(all))
    }

    /// Joins the files that it can, and leaves the rest in `inputs`.
    fn join(
        &self,
        inputs: &mut Vec<FileView>,
        go_on: &impl Fn() -> Result<(), WriterError>,
    ) -> Result<Merged, WriterError> {
        let (mut joiner, mut joined) = (Joiner::new(&self.destination, &self.schema), Vec::new());
        for input in std::mem::take(inputs) {
            go_on()?;
            if joiner.take(&input)? { joined.push(input) } else { inputs.push(input) }
        }
        Ok(Merged { inputs: joined, outputs: joiner.finish()?, places: None })
    }

    fn merge(
        &self,
        inputs: Vec<FileView>,
        go_on: &impl Fn() -> Result<(), WriterError>,
    ) -> Result<Merged, WriterError> {
        let (destination, schema) = (&self.destination, &*self.schema);

        let (outputs, places) = if schema.layout.cluster_by.is_empty() {
            let mut output = FileWriter::new(destination, schema);
            for input in &inputs {
                input.read_live(destination, &schema.columns, |rows| {
                    go_on().and_then(|()| output.write(&rows))
                })?;
            }
            (output.finish()?, None)
        } else {
            cluster::sort(destination, schema, &inputs, go_on)
                .map(|(outputs, places)| (outputs, Some(places)))?
        };
        // Counting finds rows only if they all stayed in one partition.
        if let Some(stray) =
            outputs.iter().find(|file| file.add.partition_values != outputs[0].add.partition_values)
        {
            return Err(stray.add.miscount());
        }
        Ok(Merged { inputs, outputs, places })
    }
}

impl Merged {
    /// The outputs' rows that have been deleted since the plan. None if no input is left to replace.
    fn deleted_since(&self, now: &HashMap<&str, &RoaringBitmap>) -> Option<Vec<RoaringBitmap>> {
        self.inputs.iter().find(|input| now.contains_key(input.add.path.as_str()))?;
        let start = |next: &mut u64, file: &StagedFile| {
            Some(std::mem::replace(next, *next + u64::from(file.rows)))
        };
        let starts: Vec<u64> = self.outputs.iter().scan(0, start).collect();
        let (mut vectors, mut input_start) = (vec![RoaringBitmap::new(); self.outputs.len()], 0u64);
        for input in &self.inputs {
            let deleted = now
                .get(input.add.path.as_str())
                .map_or_else(|| input.live(), |&now| now - &input.deleted);
            for row in deleted {
                let counted = input_start + u64::from(row) - input.deleted.rank(row);
                let place =
                    self.places.as_ref().map_or(counted, |places| places[counted as usize].into());
                let output = starts.partition_point(|&start| start <= place) - 1;
                vectors[output].insert((place - starts[output]) as u32);
            }
            input_start += u64::from(input.rows) - input.deleted.len();
        }
        Some(vectors)
    }
}

impl Compacted {
    /// Returns the numbers of files that went and came, or None if no input is left to replace.
    pub(crate) fn swap_into(self, files: &mut Files) -> Option<(usize, usize)> {
        let now = files.live.iter().map(|file| (file.add.path.as_str(), &file.deleted)).collect();
        let (mut replaced, mut added) = (HashSet::new(), Vec::new());
        for merged in self.0 {
            let Some(vectors) = merged.deleted_since(&now) else { continue };
            replaced.extend(merged.inputs.into_iter().map(|input| input.add.path));
            added.extend(merged.outputs.into_iter().zip(vectors));
        }
        let counts = (replaced.len(), added.len());
        files.remove_where(|file| replaced.contains(&file.add.path));
        files.extend(
            added.into_iter().map(|(file, deleted)| StagedFile { deleted, ..file }).collect(),
        );
        (counts.0 > 0).then_some(counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_effort_chooses_its_files() {
        let file = |kib: u64, rows, live_rows| Size {
            bytes: kib << 10,
            rows,
            live_rows,
            kind: FileKind::Plain,
            vector_bytes: 0,
        };
        let (tiny, medium) = (file(2, 10, 10), file(4000, 50_000, 50_000));
        let (full, dented) = (file(90_000, 1 << 20, 1 << 20), file(90_000, 1 << 20, 1_000_000));
        let hollow = file(90_000, 1 << 20, 400_000);
        let worn = |file, kib: u64| Size { vector_bytes: kib << 10, ..file };
        let cases = [
            (vec![tiny; 7], Effort::Routine, vec![]),
            ([vec![full, medium], vec![tiny; 8]].concat(), Effort::Routine, (2..10).collect()),
            (vec![full; 20], Effort::Routine, vec![]),
            (vec![file(24_000, 1 << 19, 490_000); 20], Effort::Routine, vec![]),
            (vec![file(64 << 10, 50_000, 49_000); 20], Effort::Routine, vec![]),
            (
                vec![worn(dented, 40_000), worn(dented, 45_000), worn(tiny, 100)],
                Effort::Routine,
                vec![1],
            ),
            (
                vec![Size { kind: FileKind::Huge, ..file(33 << 10, 1, 1) }; 8],
                Effort::Routine,
                vec![],
            ),
            (vec![dented, hollow], Effort::Routine, vec![1]),
            (vec![dented, medium, tiny], Effort::Thorough, vec![1, 2]),
            (vec![full, tiny], Effort::Thorough, vec![]),
            (vec![full, dented], Effort::Purge, vec![1]),
        ];
        for (files, effort, expected) in cases {
            assert_eq!(choose(&files, effort, None), expected, "{effort:?}");
        }
    }
}
