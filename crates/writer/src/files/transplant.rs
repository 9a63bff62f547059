//! Writes a data file again with other columns, and decodes none that it keeps.
//!
//! A kept column's encoded chunks are copied as they are, under the new name. The rows keep their numbers,
//! so the old file's deletion vector holds for the new one.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::{Buf, Bytes};
use deltalake::arrow::array::{ArrayRef, UInt32Array};
use deltalake::arrow::compute::take;
use deltalake::arrow::datatypes::{Field, Schema};
use deltalake::parquet::arrow::ArrowWriter;
use deltalake::parquet::arrow::arrow_writer::{
    ArrowColumnWriter, ArrowWriterOptions, compute_leaves,
};
use deltalake::parquet::column::writer::ColumnCloseResult;
use deltalake::parquet::errors::{ParquetError, Result as ParquetResult};
use deltalake::parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use deltalake::parquet::file::reader::{ChunkReader, Length};
use deltalake::parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};
use roaring::RoaringBitmap;
use uuid::Uuid;
use waldelta_model::{RESCUED, TableSchema};

use super::open_file::FileKind;
use super::parquet::data_file_properties;
use super::{StagedFile, scan, statistics};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::{self, Add, millis};
use crate::rows::arrow_type;
use crate::threads::block_on;

/// A constant is encoded in slices of about this size.
const SLICE_BYTES: usize = 1 << 20;

/// Where a column of the new file has its values from.
#[derive(Clone)]
pub(crate) enum Donor {
    /// The old file's column of this name. NULL if it has none.
    Column(String),
    /// The one value of the array, but NULL in these rows.
    Constant(ArrayRef, RoaringBitmap),
}

/// One column chunk, at its place in the old file.
struct Chunk(u64, Bytes);

impl Length for Chunk {
    fn len(&self) -> u64 {
        self.0 + self.1.len() as u64
    }
}

impl ChunkReader for Chunk {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        let from = start.checked_sub(self.0).filter(|_| start + length as u64 <= self.len());
        let from = from.ok_or_else(|| ParquetError::EOF("a column chunk is cut short".into()))?;
        Ok(self.1.slice(from as usize..from as usize + length))
    }
}

fn is_encoded_alike(old: &ColumnDescriptor, new: &ColumnDescriptor) -> bool {
    let facts = |it: &ColumnDescriptor| {
        (it.physical_type(), it.type_length(), it.max_def_level(), it.max_rep_level())
    };
    facts(old) == facts(new) && old.logical_type_ref() == new.logical_type_ref()
}

/// What appending the old file's chunk needs to know. None if the file has no offset index.
fn renamed(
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
    Some(ColumnCloseResult {
        bytes_written: old.compressed_size() as u64,
        rows_written: footer.row_group(group).num_rows() as u64,
        metadata: chunk.build().ok()?,
        bloom_filter: None,
        column_index: None,
        offset_index: Some(footer.offset_index()?.get(group)?.get(leaf)?.clone()),
    })
}

fn encode(
    writer: &mut ArrowColumnWriter,
    field: &Field,
    donor: &Donor,
    rows: std::ops::Range<u32>,
) -> Result<(), WriterError> {
    let bytes = match donor {
        Donor::Constant(value, _) => value.to_data().get_slice_memory_size()?,
        Donor::Column(_) => 0,
    };
    let step = SLICE_BYTES / (bytes + 8) + 1;
    for start in rows.clone().step_by(step) {
        let slice = start..rows.end.min(start.saturating_add(step as u32));
        let values = match donor {
            Donor::Column(_) => {
                deltalake::arrow::array::new_null_array(field.data_type(), slice.len())
            }
            Donor::Constant(value, nulls) if nulls.is_empty() => {
                take(value, &UInt32Array::from_value(0, slice.len()), None)?
            }
            Donor::Constant(value, nulls) => {
                let picks = slice.map(|row| (!nulls.contains(row)).then_some(0));
                take(value, &UInt32Array::from_iter(picks), None)?
            }
        };
        for leaf in compute_leaves(field, &values)? {
            writer.write(&leaf)?;
        }
    }
    Ok(())
}

/// `donors` has one for each of the schema's columns. None if the file has rescued values, which go by
/// their columns' names, or is encoded otherwise than we would. The new file has no run.
pub(crate) fn transplant(
    destination: &Destination,
    old: &Add,
    schema: &TableSchema,
    donors: &[Donor],
) -> Result<Option<StagedFile>, WriterError> {
    let footer = scan::footer_with_offsets(destination, old)?;
    let leaves = footer.file_metadata().schema_descr().columns();
    let leaf_of = |name: &str| leaves.iter().position(|leaf| leaf.path().parts()[0] == name);
    let is_in_file = |name: &String| !old.partition_values.contains_key(name);
    let (fields, donors): (Vec<_>, Vec<_>) = (schema.columns.iter().zip(donors))
        .filter(|(column, _)| is_in_file(&column.name))
        .map(|(column, donor)| {
            (Field::new(&column.name, arrow_type(&column.column_type), true), donor)
        })
        .unzip();
    let fields = Arc::new(Schema::new(fields));
    let reservation =
        destination.reserve(format!("{}{}.parquet", FileKind::of(old).prefix(), Uuid::new_v4()));
    let options = ArrowWriterOptions::new()
        .with_properties(data_file_properties(&fields, None, &[]))
        .with_skip_arrow_metadata(true);
    let upload = destination.folder.upload(&reservation.name);
    let (mut file, encoders) = ArrowWriter::try_new_with_options(upload, fields.clone(), options)?
        .into_serialized_writer()?;

    let new_leaves = file.schema_descr().columns().to_vec();
    let kept = Vec::from_iter(donors.iter().map(|donor| match donor {
        Donor::Column(name) => leaf_of(name),
        Donor::Constant(..) => None,
    }));
    let fits = |(leaf, new): (&Option<usize>, &ColumnDescPtr)| {
        leaf.is_none_or(|leaf| is_encoded_alike(&leaves[leaf], new))
    };
    if leaf_of(RESCUED).is_some() || !kept.iter().zip(&new_leaves).all(fits) {
        return Ok(None);
    }
    let mut rows = 0..0;
    for (number, group) in footer.row_groups().iter().enumerate() {
        rows = rows.end..rows.end + group.num_rows() as u32;
        let range = |&leaf: &usize| {
            let (start, length) = group.column(leaf).byte_range();
            start..start + length
        };
        let ranges = Vec::from_iter(kept.iter().flatten().map(range));
        let chunks =
            block_on(destination.folder.get_ranges(&log::stored_name(&old.path), &ranges))?;
        let mut chunks = ranges.iter().zip(chunks).map(|(range, bytes)| Chunk(range.start, bytes));
        let mut output = file.next_row_group()?;
        for (column, mut encoder) in encoders.create_column_writers(number)?.into_iter().enumerate()
        {
            let Some(leaf) = kept[column] else {
                encode(&mut encoder, fields.field(column), donors[column], rows.clone())?;
                encoder.close()?.append_to_row_group(&mut output)?;
                continue;
            };
            match chunks.next().zip(renamed(&footer, [number, leaf], new_leaves[column].clone())) {
                Some((chunk, metadata)) => output.append_column(&chunk, metadata)?,
                None => return Ok(None),
            }
        }
        output.close()?;
        destination.note_progress();
    }
    let metadata = file.finish()?;
    let time_column = schema.window.as_ref().map(|window| &*schema.columns[window.time].name);
    let stats = statistics::of_file(&fields, &metadata, time_column);
    let size = file.inner_mut().finish()?;
    let mut add = Add::new(reservation.name.clone(), size, millis(SystemTime::now()), stats);
    add.partition_values = old.partition_values.clone();
    Ok(Some(StagedFile::new(add, rows.end, reservation)))
}
