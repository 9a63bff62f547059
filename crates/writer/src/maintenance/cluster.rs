//! Sorts files' rows by `cluster_by` in bounded memory. The sort columns alone give each row its
//! place, and then each output file's rows are fetched from the inputs.

use deltalake::arrow::array::{RecordBatch, UInt32Array};
use deltalake::arrow::compute::{
    SortColumn, concat_batches, lexsort_to_indices, take_record_batch,
};
use waldelta_model::{Column, TableSchema};

use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{FILE_ROWS, FileKind, FileView, FileWriter, StagedFile, scan};
use crate::rows::{Rows, arrow_schema};

/// Inputs are sorted in groups of about this many rows, which bounds the memory for their places.
pub(crate) const SORTED_TOGETHER: u64 = 4 << 20;
const SAMPLED_ROWS: usize = 256;

/// `columns` of the live rows whose number among all live rows passes `is_wanted`.
fn fetch(
    destination: &Destination,
    inputs: &[FileView],
    columns: &[Column],
    is_wanted: impl Fn(usize) -> bool,
    go_on: &impl Fn() -> Result<(), WriterError>,
) -> Result<RecordBatch, WriterError> {
    let (mut batches, mut numbers, mut expected) = (Vec::new(), 0.., 0);
    for input in inputs {
        let numbered = input.live().into_iter().zip(&mut numbers);
        let rows: Vec<u32> =
            numbered.filter(|&(_, number)| is_wanted(number)).map(|(row, _)| row).collect();
        expected += rows.len();
        if !rows.is_empty() {
            scan::read_file(destination, &input.add, columns, Some(&rows), |rows| {
                go_on().map(|()| batches.push(rows.0))
            })?;
        }
    }
    let all = concat_batches(&arrow_schema(columns), &batches)?;
    (all.num_rows() == expected)
        .then_some(all)
        .ok_or_else(|| WriterError::damaged("a file has other rows than the log says"))
}

/// Returns the files, and the place among their rows of each live row of the inputs.
pub(crate) fn sort(
    destination: &Destination,
    schema: &TableSchema,
    inputs: &[FileView],
    go_on: &impl Fn() -> Result<(), WriterError>,
) -> Result<(Vec<StagedFile>, Vec<u32>), WriterError> {
    let by: Vec<Column> =
        schema.layout.cluster_by.iter().map(|&column| schema.columns[column].clone()).collect();
    let order = {
        let values = fetch(destination, inputs, &by, |_| true, go_on)?;
        let columns = values.columns()[..by.len()]
            .iter()
            .map(|values| SortColumn { values: values.clone(), options: None });
        lexsort_to_indices(&columns.collect::<Vec<_>>(), None)?
    };
    let mut places = vec![0u32; order.len()];
    order.values().iter().zip(0..).for_each(|(&number, place)| places[number as usize] = place);

    let step = (places.len() / SAMPLED_ROWS).max(1);
    let (mut sampled, mut bytes) = (0, 0);
    for input in inputs {
        let rows: Vec<u32> = input.live().into_iter().step_by(step).collect();
        scan::read_file(destination, &input.add, &schema.columns, Some(&rows), |rows| {
            (sampled, bytes) = (sampled + rows.len(), bytes + rows.bytes());
            Ok(())
        })?;
    }
    let file_rows =
        (2 * destination.owner.row_group_bytes / (bytes / sampled.max(1) + 1)).clamp(1, FILE_ROWS);

    let mut outputs = Vec::new();
    for start in (0..places.len()).step_by(file_rows) {
        let wanted = start as u32..places.len().min(start + file_rows) as u32;
        let rows = fetch(
            destination,
            inputs,
            &schema.columns,
            |number| wanted.contains(&places[number]),
            go_on,
        )?;
        let mut sorted = vec![0u32; wanted.len()];
        let fetched = places.iter().filter(|place| wanted.contains(place));
        fetched.zip(0..).for_each(|(place, row)| sorted[(place - wanted.start) as usize] = row);

        let kind =
            if wanted.len() * 2 >= file_rows { FileKind::FullySorted } else { FileKind::Sorted };
        let mut output = FileWriter::of_kind(destination, schema, kind);
        for piece in sorted.chunks(file_rows.div_ceil(16)) {
            output.write(&Rows(take_record_batch(&rows, &UInt32Array::from(piece.to_vec()))?))?;
        }
        outputs.extend(output.finish()?);
    }
    Ok((outputs, places))
}
