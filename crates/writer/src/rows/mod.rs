//! This module is the form that rows have in memory: Arrow record batches with a table's columns.
//!
//! Each batch ends in a `_rescued` column, whether or not the table has one. For each row, that
//! column holds a JSON object with the exact text of the values that their own columns cannot hold.

mod arrow;
mod encoder;
mod nested;
mod stamps;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, StringArray, UInt32Array,
    new_null_array,
};
use deltalake::arrow::compute::{cast, filter_record_batch, take};
use deltalake::arrow::datatypes::{DataType, Date32Type, Field, Schema, SchemaRef, TimeUnit};
use waldelta_model::{Column, ColumnType, RESCUED};

pub(crate) use self::encoder::RowEncoder;
pub(crate) use self::nested::cast_by_name;
pub use self::text::TextFormat;
use crate::error::WriterError;

/// One row's `_rescued`: exact texts by column name.
pub(crate) type Rescued = BTreeMap<String, String>;

/// The type in which the writer takes a column's values.
pub fn arrow_type(column_type: &ColumnType) -> DataType {
    match column_type {
        ColumnType::Boolean => DataType::Boolean,
        ColumnType::Short => DataType::Int16,
        ColumnType::Integer => DataType::Int32,
        ColumnType::Long => DataType::Int64,
        ColumnType::Float => DataType::Float32,
        ColumnType::Double => DataType::Float64,
        ColumnType::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
        ColumnType::Money { scale } => DataType::Decimal128(19, *scale as i8),
        ColumnType::Date => DataType::Date32,
        ColumnType::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        ColumnType::TimestampNtz => DataType::Timestamp(TimeUnit::Microsecond, None),
        ColumnType::Binary => DataType::Binary,
        ColumnType::String | ColumnType::NonEmptyString => DataType::Utf8,
        ColumnType::Array { element, .. } => {
            DataType::List(Arc::new(Field::new("element", arrow_type(element), true)))
        }
        ColumnType::Struct(fields) => DataType::Struct(
            fields.iter().map(|(name, it)| Field::new(name, arrow_type(it), true)).collect(),
        ),
    }
}

/// These columns, and then `_rescued`.
pub fn arrow_schema(columns: &[Column]) -> SchemaRef {
    let fields = columns.iter().map(|c| Field::new(&c.name, arrow_type(&c.column_type), true));
    let rescued = Field::new(RESCUED, DataType::Utf8, true);
    Arc::new(Schema::new(fields.chain([rescued]).collect::<Vec<_>>()))
}

/// The name in `_rescued` of a value that was sent for `name`, and has no column.
pub(crate) fn stray_name(name: &str) -> String {
    format!("({name})")
}

pub(crate) fn rescued_to_json(rescued: &Rescued) -> Option<String> {
    serde_json::to_string(rescued).ok().filter(|_| !rescued.is_empty())
}

/// About the size of the largest value.
pub(crate) fn widest(column: &ArrayRef) -> usize {
    let data = column.to_data();
    let element = data
        .child_data()
        .first()
        .map_or(1, |all| all.get_slice_memory_size().unwrap_or(0) / all.len().max(1) + 1);
    match data.data_type() {
        DataType::Utf8 | DataType::Binary | DataType::List(_) => {
            let offsets = &data.buffer::<i32>(0)[..=data.len()];
            offsets.windows(2).map(|ends| (ends[1] - ends[0]) as usize).max().unwrap_or(0) * element
        }
        DataType::Struct(_) => column.as_struct().columns().iter().map(widest).sum(),
        _ => 0,
    }
}

/// A record batch with some of a table's columns, and then `_rescued`.
#[derive(Clone)]
pub struct Rows(pub(crate) RecordBatch);

impl Rows {
    /// Rows in which every value is NULL.
    pub(crate) fn nulls(columns: &[Column], count: usize) -> Result<Self, WriterError> {
        let schema = arrow_schema(columns);
        let nulls = schema.fields().iter().map(|field| new_null_array(field.data_type(), count));
        Ok(Self(RecordBatch::try_new(schema.clone(), nulls.collect())?))
    }

    pub fn len(&self) -> usize {
        self.0.num_rows()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn rescued_column(&self) -> Option<&StringArray> {
        self.0.columns().last()?.as_string_opt()
    }

    pub(crate) fn has_rescued(&self) -> bool {
        self.rescued_column().is_some_and(|column| column.null_count() < column.len())
    }

    pub(crate) fn rescued(&self, row: usize) -> Rescued {
        self.rescued_column()
            .filter(|column| column.is_valid(row))
            .and_then(|column| serde_json::from_str(column.value(row)).ok())
            .unwrap_or_default()
    }

    /// A column of times, of dates or of longs, as numbers. Times and dates are in microseconds.
    pub(crate) fn numbers(&self, name: &str) -> Result<Int64Array, WriterError> {
        let column = self.0.column(self.0.schema_ref().index_of(name)?);
        Ok(match column.as_primitive_opt::<Date32Type>() {
            Some(days) => days.unary(|days| i64::from(days).saturating_mul(86_400_000_000)),
            None => cast(column, &DataType::Int64)?.as_primitive().clone(),
        })
    }

    /// The same rows, with no value in `column`, and none rescued as `stray`.
    pub(crate) fn without(&self, column: Option<&str>, stray: &str) -> Result<Rows, WriterError> {
        let mut columns = self.0.columns().to_vec();
        if let Some(name) = column {
            let position = self.0.schema_ref().index_of(name)?;
            columns[position] = new_null_array(columns[position].data_type(), self.len());
        }
        let others = |row| {
            let mut rescued = self.rescued(row);
            rescued.retain(|name, _| Some(&**name) != column && name != stray);
            rescued_to_json(&rescued)
        };
        columns[self.0.num_columns() - 1] =
            Arc::new((0..self.len()).map(others).collect::<StringArray>());
        Ok(Rows(RecordBatch::try_new(self.0.schema(), columns)?))
    }

    /// The same rows, with the one `value` in the column at `position`, but for those in `except`. `exact` is
    /// its text, if that must be rescued.
    pub(crate) fn filled(
        &self,
        position: usize,
        value: &ArrayRef,
        exact: Option<&str>,
        except: &BooleanArray,
    ) -> Result<Rows, WriterError> {
        let mut columns = self.0.columns().to_vec();
        let picks = UInt32Array::from_iter(except.values().iter().map(|is| (!is).then_some(0)));
        columns[position] = take(value, &picks, None)?;
        if let Some(text) = exact {
            let entry = (self.0.schema_ref().field(position).name().clone(), text.to_owned());
            let rescued = |row| {
                let mut rescued = self.rescued(row);
                rescued.extend(picks.is_valid(row).then(|| entry.clone()));
                rescued_to_json(&rescued)
            };
            columns[self.0.num_columns() - 1] =
                Arc::new((0..self.len()).map(rescued).collect::<StringArray>());
        }
        Ok(Rows(RecordBatch::try_new(self.0.schema(), columns)?))
    }

    pub(crate) fn filter(&self, is_kept: impl Into<BooleanArray>) -> Result<Rows, WriterError> {
        Ok(Rows(filter_record_batch(&self.0, &is_kept.into())?))
    }

    pub(crate) fn bytes(&self) -> usize {
        let size = |column: &Arc<dyn Array>| column.to_data().get_slice_memory_size().unwrap_or(0);
        self.0.columns().iter().map(size).sum()
    }
}
