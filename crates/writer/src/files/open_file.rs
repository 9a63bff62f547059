//! One Parquet file while it is written, with its run of the key index and its entry in the row cache.

use std::sync::Arc;

use deltalake::arrow::datatypes::SchemaRef;
use deltalake::parquet::arrow::ArrowWriter;
use waldelta_model::{Column, RowKey, TableSchema};
use waldelta_storage::Upload;

use super::new_file::{FileKind, NewFile, time_column};
use super::parquet::data_file_properties;
use super::row_cache::NewEntry;
use super::staged::StagedFile;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::index::{Key, KeyDeriver, Run};
use crate::log::PartitionValues;
use crate::rows::Rows;

/// What all the files of one writer have in common.
pub(super) struct Recipe {
    pub(super) destination: Destination,
    kind: FileKind,
    /// None if the files need no runs.
    keys: Option<KeyDeriver>,
    time_column: Option<String>,
    unique_column: Option<String>,
    is_partitioned: bool,
    /// The positions of the columns whose values are a file's partition values, and so not in it.
    partition_columns: Vec<usize>,
    /// Set if each update reads the old row back, so that the files are worth entries in the row cache.
    cached_columns: Option<Vec<Column>>,
}

impl Recipe {
    pub(super) fn new(destination: &Destination, schema: &TableSchema, kind: FileKind) -> Self {
        let name = |column: usize| schema.columns[column].name.clone();
        let has_updates = kind != FileKind::Changes && !schema.mode.only_grows();
        let reads_back = schema.layout.change_feed || schema.mode.closing_column().is_some();
        let by_value = schema.layout.partition_by.iter().filter(|it| it.unit.is_none());
        Self {
            destination: destination.clone(),
            kind,
            keys: has_updates.then(|| KeyDeriver::new(schema, destination.owner.pipeline)),
            time_column: time_column(schema).map(String::from),
            unique_column: match &schema.key {
                RowKey::Unique(columns) if columns.len() == 1 => Some(name(columns[0])),
                _ => None,
            },
            is_partitioned: !schema.layout.partition_by.is_empty(),
            partition_columns: by_value.map(|it| it.column).collect(),
            cached_columns: (has_updates && reads_back).then(|| schema.columns.clone()),
        }
    }
}

pub(super) struct OpenFile {
    parquet: ArrowWriter<Upload>,
    /// The positions of the columns that the file has.
    stored: Vec<usize>,
    has_rescued: bool,
    rows: usize,
    keys: Vec<Key>,
    entry: Option<NewEntry>,
    row_group_bytes: usize,
    file: NewFile,
}

impl OpenFile {
    /// For rows like these. `huge` names the columns in which they have a huge value.
    pub(super) fn new(
        recipe: &Recipe,
        partition: &PartitionValues,
        rows: &Rows,
        huge: &[String],
    ) -> Result<Self, WriterError> {
        let (destination, has_rescued) = (&recipe.destination, rows.has_rescued());
        let is_stored =
            |column: &usize| partition.is_empty() || !recipe.partition_columns.contains(column);
        let stored: Vec<_> =
            (0..rows.0.num_columns() - usize::from(!has_rescued)).filter(is_stored).collect();
        let schema = SchemaRef::new(rows.0.schema().project(&stored)?);
        let kind = match (recipe.kind, huge) {
            (FileKind::Huge, []) => FileKind::Plain,
            (kind @ FileKind::Changes, _) | (kind, []) => kind,
            _ => FileKind::Huge,
        };
        let properties = data_file_properties(&schema, recipe.unique_column.as_ref(), huge);
        let (file, parquet) = NewFile::create(destination, kind, partition, schema, properties)?;
        let is_mixed = recipe.is_partitioned && partition.is_empty();
        let columns = recipe.cached_columns.as_deref().filter(|_| !is_mixed);
        Ok(Self {
            parquet,
            stored,
            has_rescued,
            rows: 0,
            keys: Vec::new(),
            entry: columns.and_then(|it| NewEntry::new(destination, file.name(), it)),
            row_group_bytes: 0,
            file,
        })
    }

    pub(super) fn partition(&self) -> &PartitionValues {
        &self.file.partition
    }

    /// Some readers refuse a file with a column that the table lacks, so a file has `_rescued` only if it needs it.
    pub(super) fn takes(&self, rows: &Rows) -> bool {
        self.has_rescued || !rows.has_rescued()
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn bytes(&self) -> usize {
        self.parquet.bytes_written()
    }

    /// Each row takes about `row_bytes`, and a row group ends at `most_bytes`.
    pub(super) fn write(
        &mut self,
        recipe: &Recipe,
        rows: &Rows,
        row_bytes: usize,
        most_bytes: usize,
    ) -> Result<(), WriterError> {
        if let Some(keys) = &recipe.keys {
            self.keys.extend(keys.of_rows(rows)?);
        }
        self.entry.take_if(|entry| entry.push(rows).is_none());
        recipe.destination.note_progress();
        self.parquet.write(&rows.0.project(&self.stored)?)?;
        self.rows += rows.len();
        self.row_group_bytes += rows.len() * row_bytes;
        if self.row_group_bytes >= most_bytes {
            self.parquet.flush()?;
            self.row_group_bytes = 0;
        }
        Ok(())
    }

    pub(super) fn close(mut self, recipe: &Recipe) -> Result<StagedFile, WriterError> {
        let (footer, time_column) = (self.parquet.finish()?, recipe.time_column.as_deref());
        let staged = self.file.stage(self.parquet.inner_mut(), &footer, time_column)?;
        let run = recipe
            .keys
            .as_ref()
            .map(|keys| Run::create(&recipe.destination, &staged.add.path, keys, &self.keys));
        if let Some(entry) = self.entry {
            entry.finish();
        }
        Ok(StagedFile {
            run: run.transpose()?.map(Arc::new),
            has_rescued: self.has_rescued,
            ..staged
        })
    }
}
