//! What a target records of its source table, and the columns that it adds for that.

use serde::{Deserialize, Serialize};

use crate::{Column, ColumnType, Lsn, Role};

/// The names of the columns that modes add.
pub mod added {
    pub const OP: &str = "_op";
    pub const LSN: &str = "_lsn";
    pub const SEQ: &str = "_seq";
    pub const COMMITTED_AT: &str = "_committed_at";
    pub const VALID_FROM: &str = "_valid_from";
    pub const VALID_TO: &str = "_valid_to";
    pub const DELETED_AT: &str = "_deleted_at";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Mirror,
    /// A mirror with `soft_delete`.
    SoftDelete,
    Append,
    Changelog,
    History,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mirror => "mirror",
            Self::SoftDelete => "soft_delete",
            Self::Append => "append",
            Self::Changelog => "changelog",
            Self::History => "history",
        }
    }

    pub fn is_mirror(&self) -> bool {
        *self == Self::Mirror
    }

    /// Whether it holds what the source no longer has, so that no copy can restore it.
    pub fn retains(self) -> bool {
        self != Self::Mirror
    }

    /// Whether changes never end a stored row. Such a table has no key index.
    pub fn only_grows(self) -> bool {
        matches!(self, Self::Append | Self::Changelog)
    }

    /// The column that is NULL in current rows, and only in those.
    pub fn closing_column(self) -> Option<&'static str> {
        match self {
            Self::History => Some(added::VALID_TO),
            Self::SoftDelete => Some(added::DELETED_AT),
            _ => None,
        }
    }

    pub fn added_columns(self, sync_columns: bool) -> Vec<Column> {
        use added::*;
        let own: &[&str] = match self {
            Self::Mirror | Self::Append => &[],
            Self::SoftDelete => &[DELETED_AT],
            Self::Changelog => &[OP, LSN, SEQ, COMMITTED_AT],
            Self::History => &[VALID_FROM, VALID_TO, LSN],
        };
        let column = |&name: &&str| {
            let column_type = match name {
                OP => ColumnType::String,
                LSN | SEQ => ColumnType::Long,
                _ => ColumnType::Timestamp,
            };
            Column { role: Role::Added, ..Column::new(name, column_type) }
        };
        own.iter().chain([LSN, COMMITTED_AT].iter().filter(|_| sync_columns)).map(column).collect()
    }
}

/// When a transaction committed, or a snapshot was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// Where the commit record ends.
    pub lsn: Lsn,
    /// Microseconds since 1970.
    pub time: i64,
}
