//! What the configuration says of a dynamic table.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{TableOptions, Target};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DynamicTable {
    /// As SQL knows it.
    pub name: String,
    pub target: Target,
    pub sql: String,
    pub lag: TargetLag,
    pub refresh: RefreshMode,
    /// Only the layout and `paused` apply.
    pub options: TableOptions,
}

impl DynamicTable {
    /// Whether this is its name or its target.
    pub fn is_named(&self, name: &str) -> bool {
        [&*self.name, self.target.as_str(), self.name.trim_start_matches("public.")].contains(&name)
    }

    /// Whether both stand for the same rows in the same files, however they are refreshed.
    pub fn is_same_table(&self, other: &Self) -> bool {
        (&self.target, &self.sql, &self.options.shaping)
            == (&other.target, &other.sql, &other.options.shaping)
    }
}

/// How stale a dynamic table may get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TargetLag {
    Within(Duration),
    /// It is refreshed when a table that depends on it is.
    Downstream,
    /// As `Downstream`, and `wait` and `run --once` pass it over.
    Manual,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefreshMode {
    #[default]
    Auto,
    Incremental,
    Full,
}

/// The section `[sql]`.
#[derive(Clone, Copy, Debug)]
pub struct SqlLimits {
    pub memory: usize,
    pub cache: u64,
    pub timeout: Duration,
}
