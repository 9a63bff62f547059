//! This module keeps a table small and quick to read: it merges files, deletes those that no
//! version needs, and finds the rows that must expire or be erased.
//!
//! The slow part of each job works on a view of the files, beside a writer that goes on committing.
//! Only its result is brought back to the writer.

mod cluster;
mod compaction;
mod misread;
mod removal;
mod vacuum;
mod view;

pub use self::compaction::{Compacted, Compaction, Effort};
pub(crate) use self::removal::has_value;
pub use self::removal::{Removal, RowsToDelete};
pub use self::vacuum::Vacuum;
pub(crate) use self::vacuum::has_file_after_last_commit;
pub use self::view::TableView;
