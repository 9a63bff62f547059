//! The one way from a stored row to its key.
//!
//! Keys come from Arrow values and `_rescued`, never from the source's text. So a row has the same
//! key whether it has just arrived, is named by a delete, or is read back to rebuild the index.

use deltalake::arrow::array::{Array, AsArray};
use deltalake::arrow::datatypes::{DataType, Int16Type, Int32Type, Int64Type};
use siphasher::sip128::SipHasher13;
use uuid::Uuid;
use waldelta_model::{Column, ColumnType, RowKey, TableSchema};

use crate::error::WriterError;
use crate::rows::{RowEncoder, Rows};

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

/// Works out rows' keys from some of their columns.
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
    /// Goes by the table's own key, as its index does.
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

    /// Goes by a hash of the columns at `positions`, whatever the table's key is.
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
