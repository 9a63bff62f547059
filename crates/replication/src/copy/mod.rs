//! Copies tables at a snapshot, beside the stream. A copy outlives the stream's reconnections.
//!
//! A table is published, and marked out of date in the checkpoint. Then its changes start going to a
//! spool, and only then is the snapshot taken. So each transaction is in the snapshot or in the spool.
//! The copy, and the spooled transactions that end after its snapshot, go into one commit.

mod jobs;
mod range;
mod rebuild;
mod request;
mod snapshot;
mod table;

use std::sync::Arc;

use waldelta_model::Stamp;
use waldelta_wal_reader::Table;
use waldelta_writer::RangeBackfill;

pub(crate) use self::jobs::{CopyJobs, Report, Room};
pub use self::range::range_of;
pub(crate) use self::rebuild::{CopySource, Rebuild};
pub(crate) use self::request::{CopyId, CopyRequest};
pub use self::snapshot::copy_server;
pub use self::table::decode_rows;
use crate::transform::Shape;

/// A finished copy. It is kept until it has been committed, so that it can be staged again.
#[derive(Clone)]
pub(crate) struct Copied {
    pub(crate) snapshot: Stamp,
    /// As it was at the snapshot.
    pub(crate) table: Arc<Table>,
    pub(crate) shape: Shape,
    pub(crate) rows: CopiedRows,
}

#[derive(Clone)]
pub(crate) enum CopiedRows {
    Table(Rebuild),
    Range(RangeBackfill),
}
