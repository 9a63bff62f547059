//! This module brings one dynamic table to given versions of its inputs, stage by stage.
//!
//! Each stage's commit records the input versions that it stands for, so a crash between two stages loses
//! nothing and repeats nothing. Readers see only the last stage, which commits once.

mod chores;
mod compiled;
mod offsets;
mod refresher;
mod stage_table;
#[cfg(test)]
mod tests;
mod upkeep;

use serde::{Deserialize, Serialize};

pub(crate) use self::compiled::{Compiled, FIRST_SCALE, SCALE_PROPERTY, Tables, with_enough_scale};
pub(crate) use self::offsets::{TIME, offset_name, tables_ever_read, target_of};
pub(crate) use self::refresher::{Job, Refreshed, Refresher};
pub use self::upkeep::Upkeep;
pub(crate) use self::upkeep::sweep;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefreshKind {
    Incremental,
    Full,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefreshReport {
    pub kind: RefreshKind,
    pub reason: String,
    pub seconds: f64,
    pub rows_read: u64,
    /// Inserted and deleted. A row that changed counts as one of each.
    pub rows_changed: u64,
}
