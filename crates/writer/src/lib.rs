//! Row changes become Delta commits.
//!
//! The writer knows where each key's row lies. An update appends the new row and marks the old one
//! in a deletion vector, so the cost of a commit follows the change and not the table. The usual
//! alternative, `MERGE`, scans and rewrites data files.
//!
//! Everything here blocks, and must run on a blocking thread of a Tokio runtime.

mod changes;
mod cluster;
mod compaction;
mod compare;
mod data_file;
mod deletion_vector;
mod destination;
mod error;
mod export;
mod feed;
mod files;
mod fold;
mod index;
mod key;
mod log;
mod partition;
mod rows;
mod scan;
mod sink;
mod slice;
mod statistics;
mod table;
mod unchanged;
mod vacuum;
mod values;

#[cfg(test)]
mod tests;

pub use changes::Changes;
pub use compaction::{Compacted, Compaction, Effort};
pub use compare::{Difference, DifferenceKind, Sample, Tally};
pub use data_file::{FileWriter, StagedFile};
pub use destination::{Destination, Lineage, Owner};
pub use error::WriterError;
pub use export::{ChangeLog, ExportError, Extent};
#[cfg(fuzzing)]
pub use index::damage::check_damaged_run;
pub use log::{
    LandedCopy, check_ownership, has_version, landed_copy, stored_position, write_checkpoint,
};
pub use rows::{RowBuilder, Rows};
pub use scan::TableVersion;
pub use sink::ExportFormat;
pub use slice::Slice;
pub use table::{Head, TableWriter};
pub use vacuum::Vacuum;

fn block_on<F: Future>(future: F) -> F::Output {
    tokio::runtime::Handle::current().block_on(future)
}
