//! Builds Arrow rows from Postgres's cells or binary values, one row at a time.

use deltalake::arrow::array::RecordBatch;
use deltalake::arrow::datatypes::SchemaRef;
use waldelta_model::{Binary, Cell, Column, ColumnType};

use super::values::{ColumnBuilder, Fit, binary};
use crate::error::WriterError;
use crate::rows::{Rescued, Rows, arrow_schema, rescued_to_json};

/// Collects rows. The text of a value that its column cannot hold exactly goes to `_rescued`.
pub struct RowBuilder {
    schema: SchemaRef,
    columns: Vec<ColumnBuilder>,
    rescued: ColumnBuilder,
    /// A column with a value that cannot be stored, and why.
    invalid: Option<(usize, &'static str)>,
    rows: usize,
    bytes: usize,
    /// Goes into the next row's `_rescued`.
    pub(super) strays: Rescued,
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

    pub(super) fn len(&self) -> usize {
        self.rows
    }

    /// How many values have gone to `_rescued` since the builder was made.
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
