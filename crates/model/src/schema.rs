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
    /// For partition columns: Delta reads an empty partition value as NULL.
    NonEmptyString,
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
    /// Opaque. It differs between two columns that hide the same value differently.
    pub mask: Option<String>,
}

impl Column {
    /// One that is not the source's, or has the source's name and values.
    pub fn new(name: &str, column_type: ColumnType) -> Self {
        Self { name: name.into(), source_name: name.into(), column_type, mask: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeUnit {
    Year,
    Month,
    Day,
    Hour,
}

/// One partition column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partitioning {
    pub name: String,
    /// The position of the column that it is, or is derived from.
    pub column: usize,
    pub unit: Option<TimeUnit>,
}

/// How rows are laid out in files, and what else a commit writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableLayout {
    pub partition_by: Vec<Partitioning>,
    /// Positions of the columns by which compaction sorts.
    pub cluster_by: Vec<usize>,
    /// Rewrite files instead of using deletion vectors.
    pub copy_on_write: bool,
    pub change_feed: bool,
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
    pub layout: TableLayout,
}

impl TableSchema {
    /// The partition columns that the table has besides `columns`.
    pub fn derived_columns(&self) -> impl Iterator<Item = Column> {
        self.layout.partition_by.iter().filter_map(|partitioning| {
            let column_type = match partitioning.unit? {
                TimeUnit::Year => ColumnType::Integer,
                TimeUnit::Day => ColumnType::Date,
                TimeUnit::Month | TimeUnit::Hour => ColumnType::String,
            };
            Some(Column::new(&partitioning.name, column_type))
        })
    }

    /// Positions of the columns that make up the key.
    pub fn key_columns(&self) -> Vec<usize> {
        match &self.key {
            RowKey::Unique(positions) => positions.clone(),
            RowKey::WholeRow => (0..self.columns.len()).collect(),
        }
    }
}
