//! A data file that is put together from column chunks, which are copied from other files as they are encoded.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use deltalake::arrow::datatypes::{Field, Schema};
use deltalake::parquet::arrow::arrow_writer::ArrowRowGroupWriterFactory;
use deltalake::parquet::column::writer::ColumnCloseResult;
use deltalake::parquet::errors::{ParquetError, Result as ParquetResult};
use deltalake::parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use deltalake::parquet::file::reader::{ChunkReader, Length};
use deltalake::parquet::file::writer::SerializedFileWriter;
use deltalake::parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};
use waldelta_model::{Column, TableSchema};
use waldelta_storage::Upload;

use super::StagedFile;
use super::new_file::{FileKind, NewFile, time_column};
use super::parquet::data_file_properties;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::{self, Add, PartitionValues};
use crate::rows::arrow_type;
use crate::threads::block_on;

/// One column chunk. It reads as the old file would, up to the chunk's end.
pub(super) struct Chunk {
    offset: u64,
    bytes: Bytes,
}

impl Length for Chunk {
    fn len(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl ChunkReader for Chunk {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        let from = start.checked_sub(self.offset).filter(|_| start + length as u64 <= self.len());
        let from = from.ok_or_else(|| ParquetError::EOF("a column chunk is cut short".into()))?;
        Ok(self.bytes.slice(from as usize..from as usize + length))
    }
}

pub(super) fn fetch_chunks(
    destination: &Destination,
    old: &Add,
    group: &RowGroupMetaData,
    leaves: impl Iterator<Item = usize>,
) -> Result<Vec<Chunk>, WriterError> {
    let range = |leaf| {
        let (start, length) = group.column(leaf).byte_range();
        start..start + length
    };
    let ranges = Vec::from_iter(leaves.map(range));
    let chunks = block_on(destination.folder.get_ranges(&log::stored_name(&old.path), &ranges))?;
    Ok(ranges
        .iter()
        .zip(chunks)
        .map(|(range, bytes)| Chunk { offset: range.start, bytes })
        .collect())
}

pub(super) fn is_encoded_alike(old: &ColumnDescriptor, new: &ColumnDescriptor) -> bool {
    let facts = |it: &ColumnDescriptor| {
        (it.physical_type(), it.type_length(), it.max_def_level(), it.max_rep_level())
    };
    facts(old) == facts(new) && old.logical_type_ref() == new.logical_type_ref()
}

/// The metadata with which the old file's chunk is copied into the column `to`. None if the file has no offset index.
pub(super) fn describe_chunk(
    footer: &ParquetMetaData,
    [group, leaf]: [usize; 2],
    to: ColumnDescPtr,
) -> Option<ColumnCloseResult> {
    let old = footer.row_group(group).column(leaf);
    let mut chunk = ColumnChunkMetaData::builder(to)
        .set_compression(old.compression())
        .set_encodings_mask(*old.encodings_mask())
        .set_total_compressed_size(old.compressed_size())
        .set_total_uncompressed_size(old.uncompressed_size())
        .set_num_values(old.num_values())
        .set_data_page_offset(old.data_page_offset())
        .set_dictionary_page_offset(old.dictionary_page_offset());
    if let Some(statistics) = old.statistics() {
        chunk = chunk.set_statistics(statistics.clone());
    }
    if let Some(encodings) = old.page_encoding_stats() {
        chunk = chunk.set_page_encoding_stats(encodings.clone());
    }
    Some(ColumnCloseResult {
        bytes_written: old.compressed_size() as u64,
        rows_written: footer.row_group(group).num_rows() as u64,
        metadata: chunk.build().ok()?,
        bloom_filter: None,
        column_index: None,
        offset_index: Some(footer.offset_index()?.get(group)?.get(leaf)?.clone()),
    })
}

/// The value of a partition column is in the log, and not in the file.
pub(super) fn is_stored(column: &Column, partition: &PartitionValues) -> bool {
    !partition.contains_key(&column.name)
}

/// The columns that a file of this partition has, if it has no rescued value.
pub(super) fn stored_fields(schema: &TableSchema, partition: &PartitionValues) -> Schema {
    let stored = schema.columns.iter().filter(|column| is_stored(column, partition));
    Schema::new(Vec::from_iter(
        stored.map(|column| Field::new(&column.name, arrow_type(&column.column_type), true)),
    ))
}

pub(super) struct SplicedFile {
    pub(super) parquet: SerializedFileWriter<Upload>,
    /// For the columns that are not copied.
    pub(super) encoders: ArrowRowGroupWriterFactory,
    pub(super) file: NewFile,
}

impl SplicedFile {
    pub(super) fn new(
        destination: &Destination,
        schema: &TableSchema,
        partition: &PartitionValues,
        kind: FileKind,
    ) -> Result<Self, WriterError> {
        let fields = Arc::new(stored_fields(schema, partition));
        let properties = data_file_properties(&fields, None, &[]);
        let (file, parquet) = NewFile::create(destination, kind, partition, fields, properties)?;
        let (parquet, encoders) = parquet.into_serialized_writer()?;
        Ok(Self { parquet, encoders, file })
    }

    pub(super) fn rows(&self) -> usize {
        self.parquet.flushed_row_groups().iter().map(|group| group.num_rows() as usize).sum()
    }

    /// The file has no run of the key index.
    pub(super) fn close(mut self, schema: &TableSchema) -> Result<StagedFile, WriterError> {
        let footer = self.parquet.finish()?;
        self.file.stage(self.parquet.inner_mut(), &footer, time_column(schema))
    }
}
