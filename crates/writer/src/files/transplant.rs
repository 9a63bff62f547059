//! Writes a data file again with other columns, and decodes none that it keeps.
//!
//! A kept column's encoded chunks are copied as they are, under the new name. The rows keep their numbers,
//! so the old file's deletion vector holds for the new one.

use deltalake::arrow::array::{ArrayRef, UInt32Array};
use deltalake::arrow::compute::take;
use deltalake::arrow::datatypes::Field;
use deltalake::parquet::arrow::arrow_writer::{ArrowColumnWriter, compute_leaves};
use deltalake::parquet::schema::types::ColumnDescPtr;
use roaring::RoaringBitmap;
use waldelta_model::{RESCUED, TableSchema};

use super::new_file::FileKind;
use super::spliced::{SplicedFile, describe_chunk, fetch_chunks, is_encoded_alike, is_stored};
use super::{StagedFile, scan};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::Add;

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
    let donors = Vec::from_iter(
        (schema.columns.iter().zip(donors))
            .filter(|(column, _)| is_stored(column, &old.partition_values))
            .map(|(_, donor)| donor),
    );
    let mut spliced =
        SplicedFile::new(destination, schema, &old.partition_values, FileKind::of(old))?;
    let SplicedFile { parquet, encoders, file } = &mut spliced;

    let new_leaves = parquet.schema_descr().columns().to_vec();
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
        let mut chunks =
            fetch_chunks(destination, old, group, kept.iter().flatten().copied())?.into_iter();
        let mut output = parquet.next_row_group()?;
        for (column, mut encoder) in encoders.create_column_writers(number)?.into_iter().enumerate()
        {
            let Some(leaf) = kept[column] else {
                encode(&mut encoder, file.fields.field(column), donors[column], rows.clone())?;
                encoder.close()?.append_to_row_group(&mut output)?;
                continue;
            };
            let renamed = describe_chunk(&footer, [number, leaf], new_leaves[column].clone());
            match chunks.next().zip(renamed) {
                Some((chunk, metadata)) => output.append_column(&chunk, metadata)?,
                None => return Ok(None),
            }
        }
        output.close()?;
        destination.note_progress();
    }
    spliced.close(schema).map(Some)
}
