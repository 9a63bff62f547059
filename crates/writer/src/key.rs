//! The one way from a stored row to its key.
//!
//! Keys come from Arrow values and `_rescued`, never from Postgres's text. So a row has the same
//! key whether it has just arrived, is named by a delete, or is read back to rebuild the index.

use deltalake::arrow::array::{Array, ArrayData, AsArray};
use deltalake::arrow::datatypes::{DataType, Int16Type, Int32Type, Int64Type};
use siphasher::sip128::SipHasher13;
use uuid::Uuid;
use waldelta_model::{Column, ColumnType, RowKey, TableSchema};

use crate::{Rows, WriterError};

/// An integer key itself, in `high`, so that files of neighbouring keys are passed over quickly.
/// Any other key is a 128-bit hash under a secret, so that colliding rows cannot be crafted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub(crate) high: u64,
    pub(crate) low: u64,
}

impl Key {
    /// The key of a closed version or a tombstone, which changes to the row must not find.
    pub(crate) fn closed(self) -> Self {
        Self { low: !self.low, ..self }
    }
}

#[derive(Clone)]
pub(crate) struct KeyDeriver {
    positions: Vec<usize>,
    /// The column that marks closed rows, and its position.
    closing: Option<(usize, Column)>,
    pub(crate) columns: Vec<Column>,
    pub(crate) is_integer: bool,
    /// The same for two derivers that give each stored row the same key.
    pub(crate) signature: String,
    hasher: SipHasher13,
}

impl KeyDeriver {
    pub(crate) fn new(schema: &TableSchema, secret: Uuid) -> Self {
        use ColumnType::{Integer, Long, Short};
        let mut keys = Self::over(schema, schema.key_columns(), secret);
        // Rows that were retained under another key may have NULL in this one.
        if schema.mode.is_mirror() {
            keys.is_integer = schema.key != RowKey::WholeRow
                && matches!(
                    &keys.columns[..],
                    [Column { column_type: Short | Integer | Long, .. }]
                );
            keys.signature = match &schema.key {
                RowKey::Unique(positions) => format!("{secret} {positions:?}"),
                RowKey::WholeRow => secret.to_string(),
            };
        }
        keys
    }

    /// Hashes of these columns.
    pub(crate) fn over(schema: &TableSchema, positions: Vec<usize>, secret: Uuid) -> Self {
        let columns: Vec<Column> = positions.iter().map(|&c| schema.columns[c].clone()).collect();
        let closing = (schema.columns.iter().cloned().enumerate())
            .find(|(_, column)| Some(&*column.name) == schema.mode.closing_column());
        let signature = format!("{secret} {:?}", Vec::from_iter(columns.iter().map(|c| &c.name)));
        let hasher = SipHasher13::new_with_key(secret.as_bytes());
        Self { positions, closing, columns, is_integer: false, signature, hasher }
    }

    /// What [`KeyDeriver::of_keys`] needs of a stored row.
    pub(crate) fn columns_to_read(&self) -> Vec<Column> {
        self.columns.iter().chain(self.closing.iter().map(|(_, column)| column)).cloned().collect()
    }

    /// For rows with all of the table's columns.
    pub(crate) fn of_rows(&self, rows: &Rows) -> Result<Vec<Key>, WriterError> {
        let positions = self
            .positions
            .iter()
            .copied()
            .chain(self.closing.as_ref().map(|&(position, _)| position))
            .chain([rows.0.num_columns() - 1]);
        self.of_keys(&Rows(rows.0.project(&positions.collect::<Vec<_>>())?))
    }

    /// For rows that start with the key's columns.
    pub(crate) fn of_keys(&self, keys: &Rows) -> Result<Vec<Key>, WriterError> {
        if self.is_integer {
            return integer_keys(keys.0.column(0));
        }
        let (encoder, mut bytes) = (RowEncoder::new(keys), Vec::new());
        let closing =
            self.closing.as_ref().and_then(|(_, column)| keys.0.column_by_name(&column.name));
        let hash = |row| {
            let hash = self.hasher.hash(encoder.encode(row, 0..self.columns.len(), &mut bytes));
            let key = Key { high: hash.h1, low: hash.h2 };
            if closing.is_some_and(|closing| closing.is_valid(row)) { key.closed() } else { key }
        };
        Ok((0..keys.len()).map(hash).collect())
    }
}

fn integer_keys(column: &dyn Array) -> Result<Vec<Key>, WriterError> {
    fn keys<T: Copy + Into<i64>>(values: &[T]) -> Vec<Key> {
        values.iter().map(|&value| Key { high: value.into() as u64 ^ 1 << 63, low: 0 }).collect()
    }
    if column.null_count() > 0 {
        return Err(WriterError::Altered { reason: "a row has no key".into() });
    }
    Ok(match column.data_type() {
        DataType::Int16 => keys(column.as_primitive::<Int16Type>().values()),
        DataType::Int32 => keys(column.as_primitive::<Int32Type>().values()),
        _ => keys(column.as_primitive::<Int64Type>().values()),
    })
}

/// Gives rows a byte form that is equal only for equal values. NULLs leave no trace in it, so
/// adding a column changes no stored row's form.
pub(crate) struct RowEncoder<'a> {
    rows: &'a Rows,
    has_rescued: bool,
    columns: Vec<ArrayData>,
}

impl<'a> RowEncoder<'a> {
    pub(crate) fn new(rows: &'a Rows) -> Self {
        let columns = rows.0.columns().iter().map(|column| column.to_data()).collect();
        Self { rows, has_rescued: rows.has_rescued(), columns }
    }

    pub(crate) fn encode<'b>(
        &self,
        row: usize,
        columns: std::ops::Range<usize>,
        out: &'b mut Vec<u8>,
    ) -> &'b [u8] {
        out.clear();
        let rescued = self.has_rescued.then(|| self.rows.rescued(row));
        for column in columns {
            let tag = column as u16 * 2;
            if self.columns[column].is_valid(row) {
                out.extend_from_slice(&tag.to_le_bytes());
                encode_value(&self.columns[column], row, out);
            }
            let name = || self.rows.0.schema_ref().field(column).name();
            if let Some(text) = rescued.as_ref().and_then(|rescued| rescued.get(name())) {
                out.extend_from_slice(&(tag + 1).to_le_bytes());
                encode_bytes(text.as_bytes(), out);
            }
        }
        out
    }
}

fn encode_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes);
}

fn encode_value(array: &ArrayData, row: usize, out: &mut Vec<u8>) {
    let span = || {
        let offsets = array.buffer::<i32>(0);
        offsets[row] as usize..offsets[row + 1] as usize
    };
    let at = array.offset() + row;
    match array.data_type() {
        DataType::Boolean => out.push(array.buffers()[0][at / 8] >> (at % 8) & 1),
        DataType::Utf8 | DataType::Binary => encode_bytes(&array.buffers()[1][span()], out),
        DataType::List(_) => {
            let elements = &array.child_data()[0];
            out.extend_from_slice(&(span().len() as u32).to_le_bytes());
            for element in span() {
                out.push(elements.is_valid(element).into());
                if elements.is_valid(element) {
                    encode_value(elements, element, out);
                }
            }
        }
        fixed => {
            let width = fixed.primitive_width().unwrap_or(0);
            out.extend_from_slice(&array.buffers()[0][at * width..][..width]);
        }
    }
}
