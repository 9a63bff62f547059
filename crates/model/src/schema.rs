use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Mode, Oid};

/// The column that holds the exact text of values which their own column cannot hold.
pub const RESCUED: &str = "_rescued";

/// The property of a pipe's table that lists its string columns which hold JSON.
pub const PIPE_JSON_PROPERTY: &str = "waldelta.pipe.json";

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
    /// Named fields, of which there is at least one. Only pipes have these.
    Struct(Vec<(String, ColumnType)>),
}

impl ColumnType {
    /// The type of an array's innermost elements, or the type itself.
    pub fn scalar(&self) -> &ColumnType {
        match self {
            ColumnType::Array { element, .. } => element.scalar(),
            scalar => scalar,
        }
    }

    /// The types of all the single values that it is made of.
    pub fn leaves(&self) -> Vec<&ColumnType> {
        match self.scalar() {
            ColumnType::Struct(fields) => fields.iter().flat_map(|(_, it)| it.leaves()).collect(),
            scalar => vec![scalar],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    /// The name in Delta.
    pub name: String,
    pub source_name: String,
    /// Of a dropped column: the source's name for it, if another column has taken that.
    pub former_name: Option<String>,
    pub column_type: ColumnType,
    /// Opaque. It differs between two columns that hide the same value differently.
    pub mask: Option<String>,
    pub role: Role,
    pub origin: Option<Origin>,
    /// How retained rows may have the column, other than as it is now. Only the writer knows this.
    pub earlier_forms: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Source,
    /// By the mode.
    Added,
    /// The source no longer has it, and older rows still do.
    Dropped,
}

/// Tells a source column from all others, whatever it is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub table: Oid,
    pub attnum: i16,
}

impl Column {
    /// Among `earlier_forms`, which otherwise are masks: rows lack the value.
    pub const ABSENT: &str = "absent";
    /// Rows have the hash of another text than the source's.
    pub const OTHER_TEXT: &str = "other text";
    /// Rows have what the source had before a change of type that may have changed every value.
    pub const OTHER_VALUES: &str = "other values";

    /// Whether this is the source's column `name`, or an earlier one whose name that has taken.
    pub fn stands_for(&self, name: &str) -> bool {
        self.source_name == name || self.former_name.as_deref() == Some(name)
    }

    /// Whether rows may have a text with other trailing spaces: a retype from or to `char` pads or trims.
    pub fn ignores_padding(&self) -> bool {
        matches!(self.column_type, ColumnType::String | ColumnType::NonEmptyString)
            && self.earlier_forms.contains(Self::OTHER_VALUES)
    }

    /// One that is not the source's, or has the source's name and values.
    pub fn new(name: &str, column_type: ColumnType) -> Self {
        Self {
            name: name.into(),
            source_name: name.into(),
            former_name: None,
            column_type,
            mask: None,
            role: Role::Source,
            origin: None,
            earlier_forms: BTreeSet::new(),
        }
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

/// What `dedupe` goes by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    /// Positions of columns.
    pub key: Vec<usize>,
    pub time: usize,
    /// Microseconds.
    pub lookback: i64,
}

/// The shape of a target's rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableSchema {
    /// The source's, then the added ones, then the dropped ones.
    pub columns: Vec<Column>,
    pub key: RowKey,
    pub layout: TableLayout,
    pub mode: Mode,
    pub window: Option<Window>,
}

impl TableSchema {
    pub fn source_columns(&self) -> &[Column] {
        &self.columns[..self.columns.partition_point(|column| column.role == Role::Source)]
    }

    /// Positions of the source's columns that all retained rows have as the source does.
    pub fn steady_columns(&self) -> Vec<usize> {
        (0..self.source_columns().len())
            .filter(|&column| self.columns[column].earlier_forms.is_empty())
            .collect()
    }

    /// Whether there is a key, and all retained rows have it as the source does.
    pub fn has_steady_key(&self) -> bool {
        matches!(&self.key, RowKey::Unique(key) if key.iter().all(|&column| self.columns[column].earlier_forms.is_empty()))
    }

    pub fn columns_that_are(&self, role: Role) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(move |column| column.role == role)
    }

    /// Whether it has nothing but the source's current rows and columns.
    pub fn is_plain(&self) -> bool {
        self.mode.is_mirror() && self.source_columns().len() == self.columns.len()
    }

    /// The schema of the source's rows alone.
    pub fn plain(&self) -> Self {
        let (columns, key) = (self.source_columns().to_vec(), self.key.clone());
        Self { columns, key, layout: TableLayout::default(), mode: Mode::Mirror, window: None }
    }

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
            RowKey::WholeRow => (0..self.source_columns().len()).collect(),
        }
    }
}
