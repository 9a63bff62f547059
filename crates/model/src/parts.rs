//! Which rows of a table belong to which of its parts.

use serde::{Deserialize, Serialize};

use crate::Oid;

/// The column that names a row's part, in a table whose key is unique only within each part.
pub const SOURCE_COLUMN: &str = "_source";
/// No column of Postgres's has this number.
pub const SOURCE_ATTNUM: i16 = 0;

/// Which of its parent's rows a partition has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bound {
    pub parent: Oid,
    /// As in [`crate::Partition`].
    pub attached: u32,
    /// The parent's partition key, by the root's attribute numbers.
    pub key: Vec<i16>,
    pub values: BoundValues,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BoundValues {
    /// From the first, and up to but without the second.
    Range(Vec<Limit>, Vec<Limit>),
    /// None is NULL.
    List(Vec<Option<String>>),
    Default,
    /// Only the source can tell, as with a hash, an expression or an operator class.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Least,
    Value(String),
    Greatest,
}

/// A condition on a row that is never NULL. Columns go by their attribute numbers, and values are Postgres's text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Region {
    All(Vec<Region>),
    Any(Vec<Region>),
    Not(Box<Region>),
    /// False for NULL.
    AtLeast(i16, String),
    /// None is NULL.
    Among(i16, Vec<Option<String>>),
}

impl Bound {
    /// The `_source` of its rows, in a table that has that column.
    pub fn label(&self) -> Option<&str> {
        match (&self.key[..], &self.values) {
            ([SOURCE_ATTNUM], BoundValues::List(labels)) => labels.first()?.as_deref(),
            _ => None,
        }
    }
}

impl Region {
    /// The `_source` of all its rows, if it is the region of a part that has one.
    pub fn label(&self) -> Option<&str> {
        match self {
            Self::All(all) => all.first()?.label(),
            Self::Among(SOURCE_ATTNUM, labels) => labels.first()?.as_deref(),
            _ => None,
        }
    }
}
