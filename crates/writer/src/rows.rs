//! Rows in Arrow form. In memory they always end in a `_rescued` column, needed or not.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::{
    Array, AsArray, BooleanArray, Int64Array, RecordBatch, StringArray, new_null_array,
};
use deltalake::arrow::compute::{cast, filter_record_batch};
use deltalake::arrow::datatypes::{DataType, Date32Type, Field, Schema, SchemaRef};
use waldelta_model::{Binary, Cell, Column, ColumnType, RESCUED};

use crate::WriterError;
use crate::values::{ColumnBuilder, Fit, arrow_type, binary};

/// Exact texts by column name.
pub(crate) type Rescued = BTreeMap<String, String>;

pub(crate) fn arrow_schema(columns: &[Column]) -> SchemaRef {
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

#[derive(Clone)]
pub struct Rows(pub(crate) RecordBatch);

impl Rows {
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

    pub(crate) fn filter(&self, is_kept: impl Into<BooleanArray>) -> Result<Rows, WriterError> {
        Ok(Rows(filter_record_batch(&self.0, &is_kept.into())?))
    }

    pub(crate) fn bytes(&self) -> usize {
        let size = |column: &Arc<dyn Array>| column.to_data().get_slice_memory_size().unwrap_or(0);
        self.0.columns().iter().map(size).sum()
    }
}

pub struct RowBuilder {
    schema: SchemaRef,
    columns: Vec<ColumnBuilder>,
    rescued: ColumnBuilder,
    /// A column with a value that cannot be stored, and why.
    invalid: Option<(usize, &'static str)>,
    rows: usize,
    bytes: usize,
    /// Goes into the next row's `_rescued`.
    pub(crate) strays: Rescued,
    rescued_values: u64,
}

impl RowBuilder {
    pub fn new(columns: &[Column]) -> Self {
        Self {
            schema: arrow_schema(columns),
            columns: columns.iter().map(|column| ColumnBuilder::new(&column.column_type)).collect(),
            rescued: ColumnBuilder::new(&ColumnType::String),
            invalid: None,
            rows: 0,
            bytes: 0,
            strays: Rescued::new(),
            rescued_values: 0,
        }
    }

    /// Appends the row whose cell in each column `cell` gives. An unchanged cell is left NULL.
    pub fn push<'a>(&mut self, mut cell: impl FnMut(usize) -> Cell<'a>) {
        for position in 0..self.columns.len() {
            match cell(position) {
                Cell::Text(text) => self.push_text(position, text),
                _ => self.columns[position].push_null(),
            }
        }
        self.end_row();
    }

    /// Appends a row of values in these binary forms. The columns must have the forms' own types,
    /// and any after them are left NULL. Returns false, with half a row appended, if a value is not in its form.
    pub fn push_binary(
        &mut self,
        forms: &[Binary],
        values: &[Option<&[u8]>],
        scratch: &mut Vec<u8>,
    ) -> bool {
        for position in 0..self.columns.len() {
            match values.get(position).copied().flatten().zip(forms.get(position)) {
                None => self.columns[position].push_null(),
                Some((bytes, _)) if self.columns[position].push_binary(bytes).is_some() => {
                    self.bytes += bytes.len()
                }
                Some((bytes, &form)) => match binary::text(form, bytes, scratch) {
                    Some(text) => self.push_text(position, text),
                    None => return false,
                },
            }
        }
        self.end_row();
        true
    }

    #[inline]
    fn push_text(&mut self, position: usize, text: &[u8]) {
        self.bytes += text.len();
        if self.columns[position].push(text) == Fit::Lossy {
            self.rescue(position, text);
        }
    }

    #[cold]
    fn rescue(&mut self, position: usize, text: &[u8]) {
        match String::from_utf8(text.to_vec()) {
            Ok(text) => drop(self.strays.insert(self.schema.field(position).name().clone(), text)),
            Err(_) => self.invalid = Some((position, "it is not UTF-8")),
        }
    }

    fn end_row(&mut self) {
        self.rescued_values += self.strays.len() as u64;
        if self.strays.is_empty() {
            self.rescued.push_null();
        } else if let Some(json) = rescued_to_json(&std::mem::take(&mut self.strays)) {
            self.bytes += json.len();
            self.rescued.push(json.as_bytes());
        }
        self.rows += 1;
        self.bytes += 8 * self.columns.len();
    }

    pub(crate) fn len(&self) -> usize {
        self.rows
    }

    /// Since it was made.
    pub fn rescued_values(&self) -> u64 {
        self.rescued_values
    }

    /// An estimate of the memory in use.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes the rows out, and leaves the builder empty.
    pub fn finish(&mut self) -> Result<Rows, WriterError> {
        let invalid = |position: usize, reason: &str| WriterError::InvalidValue {
            column: self.schema.field(position).name().clone(),
            reason: reason.to_owned(),
        };
        if let Some((position, reason)) = self.invalid.take() {
            return Err(invalid(position, reason));
        }
        (self.rows, self.bytes) = (0, 0);
        let builders = self.columns.iter_mut().chain([&mut self.rescued]).enumerate();
        let columns = builders.map(|(position, builder)| {
            builder.finish().map_err(|_| invalid(position, "it is not UTF-8, or is over 2 GiB"))
        });
        Ok(Rows(RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_, _>>()?)?))
    }
}
