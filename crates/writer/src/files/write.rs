//! Writes rows as Parquet files, each with its run of the key index.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use deltalake::arrow::datatypes::SchemaRef;
use deltalake::parquet::arrow::ArrowWriter;
use deltalake::parquet::arrow::arrow_writer::ArrowWriterOptions;
use uuid::Uuid;
use waldelta_model::{Partitioning, RowKey, TableSchema};
use waldelta_storage::Upload;

use super::parquet::data_file_properties;
use super::staged::StagedFile;
use super::{partition, statistics};
use crate::destination::{Destination, Reservation};
use crate::error::WriterError;
use crate::index::{Key, KeyDeriver, Run};
use crate::log::{Add, CHANGE_FOLDER, PartitionValues, millis};
use crate::rows::Rows;

/// Bounds the memory that sorting a file's keys takes, and the size of its deletion vector.
pub(crate) const FILE_ROWS: usize = 1 << 20;
pub(crate) const FILE_BYTES: usize = 128 << 20;
/// The most files that are open at once. Each holds a part of an upload, and its keys, in memory.
const OPEN_FILES: usize = 4;
/// Rows go to the encoder in slices of about this size, so that wide rows make no huge pages.
const SLICE_BYTES: usize = 1 << 20;

/// What a file's name says of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Plain,
    /// Sorted by `cluster_by`.
    Sorted,
    /// Sorted, and as large as sorted files get.
    FullySorted,
    Changes,
}

impl FileKind {
    pub(super) fn prefix(self) -> String {
        match self {
            Self::Plain => "wd-".into(),
            Self::Sorted => "wd-sorted-".into(),
            Self::FullySorted => "wd-full-".into(),
            Self::Changes => format!("{CHANGE_FOLDER}/wd-"),
        }
    }

    pub(crate) fn of(add: &Add) -> Self {
        let named = [Self::Sorted, Self::FullySorted]
            .into_iter()
            .find(|kind| add.path.starts_with(&kind.prefix()));
        named.unwrap_or(Self::Plain)
    }
}

struct OpenFile {
    partition: PartitionValues,
    parquet: ArrowWriter<Upload>,
    schema: SchemaRef,
    /// The positions of the columns that the file has.
    stored: Vec<usize>,
    has_rescued: bool,
    rows: usize,
    keys: Vec<Key>,
    row_group_bytes: usize,
    reservation: Reservation,
}

/// Writes rows, starting a new file whenever one is full. Each partition's rows keep their order.
pub struct FileWriter {
    destination: Destination,
    kind: FileKind,
    /// None if the files need no runs.
    keys: Option<KeyDeriver>,
    /// The time column of `dedupe`, which gets statistics even if it is not among the first columns.
    time_column: Option<String>,
    unique_column: Option<String>,
    partition_by: Vec<Partitioning>,
    /// Rows that wait for more of their partition, so that files are not tiny, and their bytes.
    waiting: BTreeMap<PartitionValues, (Vec<Rows>, usize)>,
    waiting_bytes: usize,
    /// Least recently used first.
    open: Vec<OpenFile>,
    finished: Vec<StagedFile>,
}

impl FileWriter {
    /// For the rows of a copy. `dedupe` needs those in their order, so under that option they are
    /// partitioned only once the copy is staged.
    pub fn for_copy(destination: &Destination, schema: &TableSchema) -> Self {
        let mut writer = Self::new(destination, schema);
        writer.partition_by.retain(|_| schema.window.is_none());
        writer
    }

    pub(crate) fn new(destination: &Destination, schema: &TableSchema) -> Self {
        Self::of_kind(destination, schema, FileKind::Plain)
    }

    pub(crate) fn of_kind(destination: &Destination, schema: &TableSchema, kind: FileKind) -> Self {
        let unique_column = match &schema.key {
            RowKey::Unique(columns) if columns.len() == 1 => {
                Some(schema.columns[columns[0]].name.clone())
            }
            _ => None,
        };
        Self {
            destination: destination.clone(),
            kind,
            keys: (kind != FileKind::Changes && !schema.mode.only_grows())
                .then(|| KeyDeriver::new(schema, destination.owner.pipeline)),
            time_column: schema
                .window
                .as_ref()
                .map(|window| schema.columns[window.time].name.clone()),
            unique_column,
            partition_by: schema.layout.partition_by.clone(),
            waiting: BTreeMap::new(),
            waiting_bytes: 0,
            open: Vec::new(),
            finished: Vec::new(),
        }
    }

    pub fn write(&mut self, rows: &Rows) -> Result<(), WriterError> {
        if self.partition_by.is_empty() {
            return self.write_to(&PartitionValues::new(), rows);
        }
        for (partition, rows) in partition::split(rows, &self.partition_by)? {
            let (waiting, bytes) =
                (self.waiting.entry(partition).or_default(), rows.0.get_array_memory_size());
            waiting.0.push(rows);
            waiting.1 += bytes;
            self.waiting_bytes += bytes;
        }
        while self.waiting_bytes > self.destination.owner.row_group_bytes {
            let largest = self.waiting.iter().max_by_key(|(_, (_, bytes))| *bytes);
            let Some(partition) = largest.map(|(partition, _)| partition.clone()) else { break };
            self.write_waiting(&partition)?;
        }
        Ok(())
    }

    fn write_waiting(&mut self, partition: &PartitionValues) -> Result<(), WriterError> {
        let (all, bytes) = self.waiting.remove(partition).unwrap_or_default();
        self.waiting_bytes -= bytes;
        all.iter().try_for_each(|rows| self.write_to(partition, rows))
    }

    fn write_to(&mut self, partition: &PartitionValues, rows: &Rows) -> Result<(), WriterError> {
        let row_bytes = rows.bytes() / rows.len().max(1) + 1;
        let (slice_rows, mut start) = ((SLICE_BYTES / row_bytes).max(1), 0);
        while start < rows.len() {
            let mut file = self.file_for(partition, rows)?;
            let slice = Rows(
                rows.0.slice(start, slice_rows.min(FILE_ROWS - file.rows).min(rows.len() - start)),
            );
            start += slice.len();
            if let Some(keys) = &self.keys {
                file.keys.extend(keys.of_rows(&slice)?);
            }
            self.destination.note_progress();
            file.parquet.write(&slice.0.project(&file.stored)?)?;
            file.rows += slice.len();
            file.row_group_bytes += slice.len() * row_bytes;
            if file.row_group_bytes * (self.open.len() + 1)
                >= self.destination.owner.row_group_bytes
            {
                file.parquet.flush()?;
                file.row_group_bytes = 0;
            }
            if file.rows >= FILE_ROWS || file.parquet.bytes_written() >= FILE_BYTES {
                self.close(file)?;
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
    ) -> Result<OpenFile, WriterError> {
        let (has_rescued, own) =
            (rows.has_rescued(), self.open.iter().position(|file| file.partition == *partition));
        if let Some(position) = own.or((self.open.len() >= OPEN_FILES).then_some(0)) {
            let file = self.open.remove(position);
            // Some readers refuse a file with a column that the table lacks, so a file has
            // `_rescued` only if it needs it.
            if own.is_some() && (file.has_rescued || !has_rescued) {
                return Ok(file);
            }
            self.close(file)?;
        }
        let is_stored = |&column: &usize| {
            self.partition_by.iter().all(|p| p.unit.is_some() || p.column != column)
        };
        let stored: Vec<_> =
            (0..rows.0.num_columns() - usize::from(!has_rescued)).filter(is_stored).collect();
        let schema = SchemaRef::new(rows.0.schema().project(&stored)?);
        let reservation =
            self.destination.reserve(format!("{}{}.parquet", self.kind.prefix(), Uuid::new_v4()));
        let options = ArrowWriterOptions::new()
            .with_properties(data_file_properties(&schema, self.unique_column.as_ref()))
            .with_skip_arrow_metadata(true);
        let upload = self.destination.folder.upload(&reservation.name);
        let (parquet, partition) = (
            ArrowWriter::try_new_with_options(upload, schema.clone(), options)?,
            partition.clone(),
        );
        Ok(OpenFile {
            partition,
            parquet,
            schema,
            stored,
            has_rescued,
            rows: 0,
            keys: vec![],
            row_group_bytes: 0,
            reservation,
        })
    }

    fn close(&mut self, mut file: OpenFile) -> Result<(), WriterError> {
        let metadata = file.parquet.finish()?;
        let size = file.parquet.inner_mut().finish()?;
        let name = &file.reservation.name;
        let stats = statistics::of_file(&file.schema, &metadata, self.time_column.as_deref());
        let mut add = Add::new(name.clone(), size, millis(SystemTime::now()), stats);
        add.partition_values = file.partition;
        let run =
            self.keys.as_ref().map(|keys| Run::create(&self.destination, name, keys, &file.keys));
        self.finished.push(StagedFile {
            run: run.transpose()?.map(Arc::new),
            has_rescued: file.has_rescued,
            ..StagedFile::new(add, file.rows as u32, file.reservation)
        });
        Ok(())
    }

    /// Each partition's files are in the order of their rows.
    pub fn finish(mut self) -> Result<Vec<StagedFile>, WriterError> {
        for partition in Vec::from_iter(self.waiting.keys().cloned()) {
            self.write_waiting(&partition)?;
        }
        for file in std::mem::take(&mut self.open) {
            self.close(file)?;
        }
        Ok(self.finished)
    }
}
