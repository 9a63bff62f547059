use serde::{Deserialize, Serialize};

/// The column that holds the exact text of values which their own column cannot hold.
pub const RESCUED: &str = "_rescued";

/// How a column's text is read, which also fixes its Delta type.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    Boolean,
    Short,
    Integer,
    Long,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// Digits in the database's currency format, of which `scale` are the fraction.
    Money {
        scale: u8,
    },
    Date,
    Timestamp,
    TimestampNtz,
    Binary,
    String,
    Array {
        element: Box<ColumnType>,
        delimiter: u8,
    },
}

impl ColumnType {
    /// The type of an array's innermost elements, or the type itself.
    pub fn scalar(&self) -> &ColumnType {
        match self {
            ColumnType::Array { element, .. } => element.scalar(),
            scalar => scalar,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    /// The name in Delta.
    pub name: String,
    pub source_name: String,
    pub column_type: ColumnType,
}

/// What tells a table's rows apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowKey {
    /// Positions of columns that are unique together, and never NULL.
    Unique(Vec<usize>),
    /// All columns. Equal rows may exist, and are interchangeable.
    WholeRow,
}

/// The shape of a target's rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableSchema {
    pub columns: Vec<Column>,
    pub key: RowKey,
}

impl TableSchema {
    /// Positions of the columns that make up the key.
    pub fn key_columns(&self) -> Vec<usize> {
        match &self.key {
            RowKey::Unique(positions) => positions.clone(),
            RowKey::WholeRow => (0..self.columns.len()).collect(),
        }
    }
}
