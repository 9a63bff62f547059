//! This module writes and reads a table's Parquet files and deletion vectors, and keeps track of
//! which rows in them are live.
//!
//! [`FileWriter`] makes files that no commit names yet. [`Files`] holds those beside the committed
//! ones, marks the rows that changes end, and turns the difference into the actions of the next
//! commit.

pub(crate) mod deletion_vector;
mod join;
mod new_file;
mod open_file;
mod parquet;
mod partition;
pub(crate) mod row_cache;
pub(crate) mod scan;
mod set;
mod spliced;
mod spread;
mod staged;
pub(crate) mod statistics;
mod transplant;
mod view;
mod write;

pub(crate) use self::join::Joiner;
pub(crate) use self::new_file::FileKind;
pub(crate) use self::parquet::{has_calendar_key, portable_properties};
pub(crate) use self::set::{DataFile, Files, RowAddress};
pub use self::staged::StagedFile;
pub(crate) use self::transplant::{Donor, transplant};
pub(crate) use self::view::FileView;
pub use self::write::FileWriter;
pub(crate) use self::write::{FILE_BYTES, FILE_ROWS};
