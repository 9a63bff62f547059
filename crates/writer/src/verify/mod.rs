//! This module reads one version of a table, and compares its rows with the source's. It writes
//! nothing.

mod compare;
mod version;

pub use self::compare::{Difference, DifferenceKind, Sample, Tally};
pub use self::version::{KeySet, TableVersion};
