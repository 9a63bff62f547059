//! Writes rows as Parquet files, each with its run of the key index.

use std::time::SystemTime;

use deltalake::arrow::datatypes::{DataType, Schema, SchemaRef};
use deltalake::parquet::arrow::ArrowWriter;
use deltalake::parquet::arrow::arrow_writer::ArrowWriterOptions;
use deltalake::parquet::basic::{Compression, ZstdLevel};
use deltalake::parquet::file::properties::{EnabledStatistics, WriterProperties};
use deltalake::parquet::schema::types::ColumnPath;
use uuid::Uuid;
use waldelta_model::{RowKey, TableSchema};
use waldelta_storage::Upload;

use crate::destination::Reservation;
use crate::index::Run;
use crate::key::{Key, KeyDeriver};
use crate::log::{Add, millis};
use crate::{Destination, Rows, WriterError, statistics};

/// Bounds the memory that sorting a file's keys takes, and the size of its deletion vector.
pub(crate) const FILE_ROWS: usize = 1 << 20;
pub(crate) const FILE_BYTES: usize = 128 << 20;
/// Rows go to the encoder in slices of about this size, so that wide rows make no huge pages.
const SLICE_BYTES: usize = 1 << 20;

pub(crate) fn is_data_file_name(name: &str) -> bool {
    name.starts_with("wd-") && name.ends_with(".parquet")
}

/// A durable data file that no commit names yet.
pub struct StagedFile {
    pub(crate) add: Add,
    pub(crate) rows: u32,
    pub(crate) run: Run,
    pub(crate) has_rescued: bool,
    pub(crate) reservation: Reservation,
}

struct OpenFile {
    parquet: ArrowWriter<Upload>,
    schema: SchemaRef,
    has_rescued: bool,
    keys: Vec<Key>,
    row_group_bytes: usize,
    reservation: Reservation,
}

/// Writes rows in order, starting a new file whenever one is full.
pub struct FileWriter {
    destination: Destination,
    keys: KeyDeriver,
    unique_column: Option<usize>,
    open: Option<OpenFile>,
    finished: Vec<StagedFile>,
}

fn properties(schema: &Schema, unique_column: Option<usize>) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_dictionary_page_size_limit(64 << 10)
        .set_data_page_size_limit(512 << 10);
    for (position, field) in schema.fields().iter().enumerate() {
        let (mut path, mut leaf) = (vec![field.name().clone()], field.data_type());
        while let DataType::List(element) = leaf {
            path.extend(["list".to_owned(), element.name().clone()]);
            leaf = element.data_type();
        }
        let path = ColumnPath::new(path);
        // Parquet's bounds leave NaN out, while SQL engines sort it last: they would hide rows.
        if leaf.is_floating() {
            properties =
                properties.set_column_statistics_enabled(path.clone(), EnabledStatistics::None);
        }
        let seldom_repeats = leaf.is_floating() || matches!(leaf, DataType::Timestamp(..));
        if seldom_repeats || unique_column == Some(position) {
            properties = properties.set_column_dictionary_enabled(path, false);
        }
    }
    properties.build()
}

impl FileWriter {
    pub fn new(destination: &Destination, schema: &TableSchema) -> Self {
        let unique_column = match &schema.key {
            RowKey::Unique(columns) if columns.len() == 1 => Some(columns[0]),
            _ => None,
        };
        let keys = KeyDeriver::new(schema, destination.owner.pipeline);
        Self { destination: destination.clone(), keys, unique_column, open: None, finished: vec![] }
    }

    pub fn write(&mut self, rows: &Rows) -> Result<(), WriterError> {
        let row_bytes = rows.bytes() / rows.len().max(1) + 1;
        let slice_rows = (SLICE_BYTES / row_bytes).max(1);
        let mut start = 0;
        while start < rows.len() {
            let room = FILE_ROWS - self.open.as_ref().map_or(0, |file| file.keys.len());
            let slice = Rows(rows.0.slice(start, slice_rows.min(room).min(rows.len() - start)));
            self.write_slice(&slice, slice.len() * row_bytes)?;
            start += slice.len();
        }
        Ok(())
    }

    fn write_slice(&mut self, rows: &Rows, bytes: usize) -> Result<(), WriterError> {
        // Some readers refuse a file with a column that the table lacks, so a file has `_rescued`
        // only if it needs it.
        if rows.has_rescued() && self.open.as_ref().is_some_and(|file| !file.has_rescued) {
            self.close_file()?;
        }
        let file = match self.open.take() {
            Some(file) => file,
            None => self.start_file(rows)?,
        };
        let file = self.open.insert(file);
        file.keys.extend(self.keys.of_rows(rows)?);
        file.parquet.write(&rows.0.project(&Vec::from_iter(0..file.schema.fields().len()))?)?;
        file.row_group_bytes += bytes;
        if file.row_group_bytes >= self.destination.owner.row_group_bytes {
            file.parquet.flush()?;
            file.row_group_bytes = 0;
        }
        if file.keys.len() >= FILE_ROWS || file.parquet.bytes_written() >= FILE_BYTES {
            self.close_file()?;
        }
        Ok(())
    }

    fn start_file(&self, first: &Rows) -> Result<OpenFile, WriterError> {
        let has_rescued = first.has_rescued();
        let width = first.0.num_columns() - usize::from(!has_rescued);
        let schema = SchemaRef::new(first.0.schema().project(&Vec::from_iter(0..width))?);
        let reservation = self.destination.reserve(format!("wd-{}.parquet", Uuid::new_v4()));
        let options = ArrowWriterOptions::new()
            .with_properties(properties(&schema, self.unique_column))
            .with_skip_arrow_metadata(true);
        let upload = self.destination.folder.upload(&reservation.name);
        let parquet = ArrowWriter::try_new_with_options(upload, schema.clone(), options)?;
        Ok(OpenFile { parquet, schema, has_rescued, keys: vec![], row_group_bytes: 0, reservation })
    }

    fn close_file(&mut self) -> Result<(), WriterError> {
        let Some(mut file) = self.open.take() else { return Ok(()) };
        let metadata = file.parquet.finish()?;
        let size = file.parquet.inner_mut().finish()?;
        let name = &file.reservation.name;
        let stats = statistics::of_file(&file.schema, &metadata);
        self.finished.push(StagedFile {
            add: Add::new(name.clone(), size, millis(SystemTime::now()), stats),
            rows: file.keys.len() as u32,
            run: Run::create(&self.destination, name, &self.keys, &file.keys)?,
            has_rescued: file.has_rescued,
            reservation: file.reservation,
        });
        Ok(())
    }

    /// The files, in the order of their rows.
    pub fn finish(mut self) -> Result<Vec<StagedFile>, WriterError> {
        self.close_file()?;
        Ok(self.finished)
    }
}
