//! This module finds the row that has a key, without reading the table.
//!
//! Each data file has a sorted *run* of keys and row numbers in the cache directory. Keys are
//! derived from stored values, so a run that is lost or damaged can be built again from its data
//! file.

mod key;
mod run;
mod search;

pub(crate) use self::key::{Key, KeyDeriver};
#[cfg(fuzzing)]
pub use self::run::damage::check_damaged_run;
pub(crate) use self::run::{Offer, Run, map, run_path};
pub(crate) use self::search::{gallop, sorted};
