//! One Parquet file while it is written, with its run of the key index and its entry in the row cache.

use std::sync::Arc;
use std::time::SystemTime;

use deltalake::arrow::datatypes::SchemaRef;
use deltalake::parquet::arrow::ArrowWriter;
use deltalake::parquet::arrow::arrow_writer::ArrowWriterOptions;
use uuid::Uuid;
use waldelta_model::{Column, RowKey, TableSchema};
use waldelta_storage::Upload;

use super::parquet::data_file_properties;
use super::row_cache::NewEntry;
use super::staged::StagedFile;
use super::statistics;
use crate::destination::{Destination, Reservation};
use crate::error::WriterError;
use crate::index::{Key, KeyDeriver, Run};
use crate::log::{Add, CHANGE_FOLDER, PartitionValues, millis};
use crate::rows::Rows;

/// What a file's name says of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Plain,
    /// Sorted by `cluster_by`.
    Sorted,
    /// Sorted, and as large as sorted files get.
    FullySorted,
    /// A huge value, and few other rows. Merging such files would only make them again.
    Huge,
    Changes,
}

impl FileKind {
    pub(super) fn prefix(self) -> String {
        match self {
            Self::Plain => "wd-".into(),
            Self::Sorted => "wd-sorted-".into(),
            Self::FullySorted => "wd-full-".into(),
            Self::Huge => "wd-huge-".into(),
            Self::Changes => format!("{CHANGE_FOLDER}/wd-"),
        }
    }

    pub(crate) fn of(add: &Add) -> Self {
        let named = [Self::Sorted, Self::FullySorted, Self::Huge]
            .into_iter()
            .find(|kind| add.path.starts_with(&kind.prefix()));
        named.unwrap_or(Self::Plain)
    }
}

/// What all the files of one writer have in common.
pub(super) struct Recipe {
    pub(super) destination: Destination,
    kind: FileKind,
    /// None if the files need no runs.
    keys: Option<KeyDeriver>,
    /// The time column of `dedupe`, which gets statistics even if it is not among the first columns.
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
            time_column: schema.window.as_ref().map(|window| name(window.time)),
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
    pub(super) partition: PartitionValues,
    parquet: ArrowWriter<Upload>,
    schema: SchemaRef,
    /// The positions of the columns that the file has.
    stored: Vec<usize>,
    has_rescued: bool,
    rows: usize,
    keys: Vec<Key>,
    entry: Option<NewEntry>,
    row_group_bytes: usize,
    reservation: Reservation,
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
        let reservation =
            destination.reserve(format!("{}{}.parquet", kind.prefix(), Uuid::new_v4()));
        let options = ArrowWriterOptions::new()
            .with_properties(data_file_properties(&schema, recipe.unique_column.as_ref(), huge))
            .with_skip_arrow_metadata(true);
        let upload = destination.folder.upload(&reservation.name);
        let is_mixed = recipe.is_partitioned && partition.is_empty();
        let columns = recipe.cached_columns.as_deref().filter(|_| !is_mixed);
        Ok(Self {
            partition: partition.clone(),
            parquet: ArrowWriter::try_new_with_options(upload, schema.clone(), options)?,
            schema,
            stored,
            has_rescued,
            rows: 0,
            keys: Vec::new(),
            entry: columns.and_then(|it| NewEntry::new(destination, &reservation.name, it)),
            row_group_bytes: 0,
            reservation,
        })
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
        let metadata = self.parquet.finish()?;
        let size = self.parquet.inner_mut().finish()?;
        let name = &self.reservation.name;
        let stats = statistics::of_file(&self.schema, &metadata, recipe.time_column.as_deref());
        let mut add = Add::new(name.clone(), size, millis(SystemTime::now()), stats);
        add.partition_values = self.partition;
        let run = recipe
            .keys
            .as_ref()
            .map(|keys| Run::create(&recipe.destination, name, keys, &self.keys));
        if let Some(entry) = self.entry {
            entry.finish();
        }
        Ok(StagedFile {
            run: run.transpose()?.map(Arc::new),
            has_rescued: self.has_rescued,
            ..StagedFile::new(add, self.rows as u32, self.reservation)
        })
    }
}
