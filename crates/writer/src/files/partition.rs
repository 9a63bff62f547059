//! Splits rows by their partition values.
//!
//! Those values are only in the log, not in folder names, which the protocol allows. So no value can
//! make a path too long, or be read back as another.

use std::sync::Arc;

use chrono::{DateTime, Datelike};
use deltalake::arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, RecordBatch, StringArray, UInt32Array,
};
use deltalake::arrow::compute::take_record_batch;
use deltalake::arrow::datatypes::{Date32Type, TimestampMicrosecondType};
use deltalake::arrow::util::display::array_value_to_string;
use foldhash::HashMap;
use waldelta_model::{Partitioning, TimeUnit};

use crate::error::WriterError;
use crate::log::PartitionValues;
use crate::rows::{RowEncoder, Rows};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

/// The start of each value's year, month, day or hour, in seconds since 1970.
fn truncate(column: &dyn Array, unit: TimeUnit) -> Int64Array {
    let start = |seconds: i64| {
        let day = || DateTime::from_timestamp(seconds, 0).unwrap_or_default();
        let (step, days_back) = match unit {
            TimeUnit::Hour => (HOUR, 0),
            TimeUnit::Day => (DAY, 0),
            TimeUnit::Month => (DAY, day().day0()),
            TimeUnit::Year => (DAY, day().ordinal0()),
        };
        seconds - seconds.rem_euclid(step) - i64::from(days_back) * DAY
    };
    match column.as_primitive_opt::<Date32Type>() {
        Some(days) => days.unary(|days| start(i64::from(days) * DAY)),
        None => column
            .as_primitive::<TimestampMicrosecondType>()
            .unary(|micros| start(micros.div_euclid(1_000_000))),
    }
}

fn value(
    column: &ArrayRef,
    unit: Option<TimeUnit>,
    row: usize,
) -> Result<Option<String>, WriterError> {
    let format = match unit {
        _ if column.is_null(row) => return Ok(None),
        None => return Ok(Some(array_value_to_string(column, row)?)),
        Some(TimeUnit::Year) => "%-Y",
        Some(TimeUnit::Month) => "%Y-%m",
        Some(TimeUnit::Day) => "%Y-%m-%d",
        Some(TimeUnit::Hour) => "%Y-%m-%d-%H",
    };
    let seconds = column.as_any().downcast_ref::<Int64Array>().map(|starts| starts.value(row));
    Ok(seconds
        .and_then(|seconds| DateTime::from_timestamp(seconds, 0))
        .map(|start| start.format(format).to_string()))
}

/// Each partition's rows keep their order.
pub(crate) fn split(
    rows: &Rows,
    partition_by: &[Partitioning],
) -> Result<Vec<(PartitionValues, Rows)>, WriterError> {
    let column =
        |partitioning: &Partitioning| match (rows.0.column(partitioning.column), partitioning.unit)
        {
            (column, Some(unit)) => Arc::new(truncate(column, unit)) as ArrayRef,
            (column, None) => column.clone(),
        };
    let nothing_rescued = Arc::new(StringArray::new_null(rows.len())) as ArrayRef;
    let columns =
        partition_by.iter().map(column).chain([nothing_rescued]).map(|column| ("", column));
    let values = Rows(RecordBatch::try_from_iter(columns)?);

    let (encoder, mut bytes) = (RowEncoder::new(&values), Vec::new());
    let mut groups = HashMap::<Vec<u8>, Vec<u32>>::default();
    for row in 0..rows.len() {
        let encoded = encoder.encode(row, 0..partition_by.len(), &mut bytes);
        match groups.get_mut(encoded) {
            Some(group) => group.push(row as u32),
            None => drop(groups.insert(encoded.to_vec(), vec![row as u32])),
        }
    }
    let partition = |group: Vec<u32>| {
        let named = |(partitioning, column): (&Partitioning, &ArrayRef)| {
            Ok((partitioning.name.clone(), value(column, partitioning.unit, group[0] as usize)?))
        };
        let partition = partition_by
            .iter()
            .zip(values.0.columns())
            .map(named)
            .collect::<Result<_, WriterError>>()?;
        Ok((partition, Rows(take_record_batch(&rows.0, &UInt32Array::from(group))?)))
    };
    groups.into_values().map(partition).collect()
}
