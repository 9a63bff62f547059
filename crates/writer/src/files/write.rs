//! Writes rows as Parquet files, each with its run of the key index.

use std::sync::atomic::Ordering::Relaxed;

use waldelta_model::TableSchema;

use super::new_file::FileKind;
use super::open_file::{OpenFile, Recipe};
use super::spread::{Share, Spread};
use super::staged::StagedFile;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::PartitionValues;
use crate::rows::{Rows, widest};

/// Bounds the memory that sorting a file's keys takes, and the size of its deletion vector.
pub(crate) const FILE_ROWS: usize = 1 << 20;
pub(crate) const FILE_BYTES: usize = 128 << 20;
/// The most files that are open at once. Each holds a part of an upload, and its keys, in memory.
const OPEN_FILES: usize = 4;
/// Rows go to the encoder in slices of about this size, so that wide rows make no huge pages.
const SLICE_BYTES: usize = 1 << 20;
/// A value of this size is written in the way that takes least memory, and gets a file with few other rows.
const HUGE_VALUE: usize = 32 << 20;
/// With more partitions than this in view at once, each of a copy's workers would make a tiny file for each.
const MANY_PARTITIONS: usize = 256;
const TOO_MANY_PARTITIONS: usize = 1000;

/// Writes rows, starting a new file whenever one is full. Each partition's rows keep their order.
pub struct FileWriter {
    files: OpenFiles,
    /// None if rows are not split by partition, or no longer.
    spread: Option<Spread>,
    /// Whether it may leave the rows of many partitions in *mixed* files, which are split once they are staged.
    may_mix: bool,
}

impl FileWriter {
    /// For the rows of a copy. `dedupe` needs those in their order, so under that option all files are mixed.
    pub fn for_copy(destination: &Destination, schema: &TableSchema) -> Self {
        let mut writer = Self { may_mix: true, ..Self::new(destination, schema) };
        writer.spread.take_if(|_| schema.window.is_some());
        writer
    }

    pub(crate) fn new(destination: &Destination, schema: &TableSchema) -> Self {
        Self::of_kind(destination, schema, FileKind::Plain)
    }

    pub(crate) fn of_kind(destination: &Destination, schema: &TableSchema, kind: FileKind) -> Self {
        let (recipe, partition_by) =
            (Recipe::new(destination, schema, kind), &schema.layout.partition_by);
        Self {
            files: OpenFiles { recipe, open: Vec::new(), finished: Vec::new() },
            spread: (!partition_by.is_empty()).then(|| Spread::new(destination, partition_by)),
            may_mix: false,
        }
    }

    pub fn write(&mut self, rows: &Rows) -> Result<(), WriterError> {
        let Self { files, spread: Some(spread), may_mix } = self else {
            return self.files.write(&PartitionValues::new(), rows);
        };
        let mut shares = spread.push(rows)?;
        if *may_mix && shares.len() > MANY_PARTITIONS {
            shares.append(&mut spread.split_waiting()?);
            files.write_mixed(&shares)?;
            files.drain(spread, Vec::new())?;
            self.spread = None;
            return Ok(());
        }
        let total: usize = shares.iter().map(|(_, rows)| rows.len()).sum();
        for (partition, rows) in shares {
            let has_room = files.open.len() < OPEN_FILES || files.is_open(&partition);
            if has_room || rows.len() * OPEN_FILES >= total {
                files.write_after_aside(spread, &partition, &rows)?;
            } else {
                spread.set_aside(partition, &rows)?;
            }
        }
        if spread.is_full() { files.drain(spread, Vec::new()) } else { Ok(()) }
    }

    /// Each partition's files are in the order of their rows.
    pub fn finish(self) -> Result<Vec<StagedFile>, WriterError> {
        let Self { mut files, spread, may_mix } = self;
        if let Some(mut spread) = spread {
            let mut last = spread.split_waiting()?;
            if may_mix && last.len() > MANY_PARTITIONS {
                files.write_mixed(&std::mem::take(&mut last))?;
            }
            // Those that have an open file go first, or the others would close it.
            last.sort_by_key(|(partition, _)| !files.is_open(partition));
            files.drain(&mut spread, last)?;
        }
        for file in files.open {
            files.finished.push(file.close(&files.recipe)?);
        }
        warn_of_partitions(&files.recipe.destination, &files.finished);
        Ok(files.finished)
    }
}

struct OpenFiles {
    recipe: Recipe,
    /// Least recently used first.
    open: Vec<OpenFile>,
    finished: Vec<StagedFile>,
}

impl OpenFiles {
    fn is_open(&self, partition: &PartitionValues) -> bool {
        self.open.iter().any(|file| file.partition() == partition)
    }

    fn write_mixed(&mut self, shares: &[Share]) -> Result<(), WriterError> {
        shares.iter().try_for_each(|(_, rows)| self.write(&PartitionValues::new(), rows))
    }

    fn write_after_aside(
        &mut self,
        spread: &mut Spread,
        partition: &PartitionValues,
        rows: &Rows,
    ) -> Result<(), WriterError> {
        spread.take(partition, |earlier| self.write(partition, earlier))?;
        self.write(partition, rows)
    }

    /// Writes all rows that were set aside, and `last` after them, one partition at a time.
    fn drain(&mut self, spread: &mut Spread, last: Vec<Share>) -> Result<(), WriterError> {
        for (partition, rows) in last {
            self.write_after_aside(spread, &partition, &rows)?;
        }
        for partition in spread.partitions_aside() {
            spread.take(&partition, |rows| self.write(&partition, rows))?;
        }
        Ok(())
    }

    fn write(&mut self, partition: &PartitionValues, rows: &Rows) -> Result<(), WriterError> {
        let (bytes, most) = (rows.bytes(), self.recipe.destination.owner.row_group_bytes);
        let row_bytes = bytes / rows.len().max(1) + 1;
        let (slice_rows, mut start) = ((SLICE_BYTES / row_bytes).max(1), 0);
        while start < rows.len() {
            let slice = Rows(rows.0.slice(start, slice_rows.min(rows.len() - start)));
            let huge = if bytes < HUGE_VALUE { Vec::new() } else { huge_columns(&slice) };
            let mut file = self.file_for(partition, rows, &huge)?;
            let slice = Rows(slice.0.slice(0, slice.len().min(FILE_ROWS - file.rows())));
            start += slice.len();
            file.write(&self.recipe, &slice, row_bytes, most / (self.open.len() + 1))?;
            if file.rows() >= FILE_ROWS || file.bytes() >= FILE_BYTES || !huge.is_empty() {
                self.finished.push(file.close(&self.recipe)?);
            } else {
                self.open.push(file);
            }
        }
        Ok(())
    }

    /// Takes the partition's file out of `open`, or starts one.
    fn file_for(
        &mut self,
        partition: &PartitionValues,
        rows: &Rows,
        huge: &[String],
    ) -> Result<OpenFile, WriterError> {
        let own = self.open.iter().position(|file| file.partition() == partition);
        if let Some(position) = own.or((self.open.len() >= OPEN_FILES).then_some(0)) {
            let file = self.open.remove(position);
            if own.is_some() && file.takes(rows) && huge.is_empty() {
                return Ok(file);
            }
            self.finished.push(file.close(&self.recipe)?);
        }
        OpenFile::new(&self.recipe, partition, rows, huge)
    }
}

fn huge_columns(rows: &Rows) -> Vec<String> {
    let named = rows.0.schema_ref().fields().iter().zip(rows.0.columns());
    named
        .filter(|(_, values)| widest(values) >= HUGE_VALUE)
        .map(|(it, _)| it.name().clone())
        .collect()
}

fn warn_of_partitions(destination: &Destination, files: &[StagedFile]) {
    let partitions =
        files.chunk_by(|a, b| a.add.partition_values == b.add.partition_values).count();
    if partitions > TOO_MANY_PARTITIONS && !destination.has_warned.swap(true, Relaxed) {
        tracing::warn!(
            table = destination.folder.location(),
            partitions,
            "partition_by makes a file for each of very many values, which slows commits and readers. \
             Choose a coarser one, or use cluster_by"
        );
    }
}
