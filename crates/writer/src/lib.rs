//! Arrow changes and a position become a Delta commit.
//!
//! The writer knows where each key's row lies. An update appends the new row and marks the old one
//! in a deletion vector, so the cost of a commit follows the change and not the table. The usual
//! alternative, `MERGE`, scans and rewrites data files.
//!
//! The modules are layers. Each imports only from those before it in this list: `error`, `threads`,
//! `cache_budget`, `destination`, `rows`, `log`, `index`, `files`, `versions`, `schema`, `changes`, `feed`, `modes`,
//! `maintenance`, `verify`, `table`, `postgres`. Start reading at `table`. Only `postgres` knows how a source
//! encodes its values.
//!
//! Everything here blocks, and must run on a blocking thread of a Tokio runtime.

mod cache_budget;
mod changes;
mod destination;
mod error;
mod feed;
mod files;
mod former_names;
mod index;
mod log;
mod maintenance;
mod modes;
mod postgres;
mod rows;
mod schema;
mod table;
mod threads;
mod verify;
mod versions;

#[cfg(test)]
mod tests;

pub use cache_budget::{RowCache, size_of_folder};
pub use changes::{
    ArrowChanges, Assembly, CopyStamper, Counts, FolderListing, Operation, PartReplacement,
    RangeBackfill, SavedFile, StagedCopy,
};
pub use destination::{Activity, Destination, Lineage, Owner};
pub use error::{WriterError, catch_panic};
pub use feed::{ChangeLog, ExportError, ExportFormat, Extent, Sink, flattened};
pub use files::row_cache::sweep_row_cache;
pub use files::{FileWriter, StagedFile};
pub use former_names::*;
#[cfg(fuzzing)]
pub use index::check_damaged_run;
pub use log::{
    DESCRIPTION, Position, check_ownership, has_version, stored_mode, stored_position,
    write_checkpoint,
};
pub use maintenance::{Compacted, Compaction, Effort, Removal, RowsToDelete, TableView, Vacuum};
pub use postgres::{Changes, RowBuilder};
pub use rows::{Rows, TextFormat, arrow_schema, arrow_type};
pub use schema::{Migration, RebuildPlan, Reshaping};
pub use table::{CommittedCopy, Head, Preparation, TableWriter, committed_copy};
pub use verify::{Difference, DifferenceKind, KeySet, Sample, TableVersion, Tally};
pub use versions::{FileChange, LiveFile, Step, Version};
