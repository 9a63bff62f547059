//! Copies tables at a snapshot, beside the stream. A copy outlives the stream's reconnections.
//!
//! A table is published, and marked out of date in the checkpoint. Then its changes start going to a
//! spool, and only then is the snapshot taken. So each transaction is in the snapshot or in the spool.
//! The copy, and the spooled transactions that end after its snapshot, go into one commit.
//!
//! A long copy is read at several snapshots, and is then brought to the last of them: see [`record`].

mod assembling;
mod cipher;
mod encoder;
mod jobs;
mod journal;
mod pace;
mod progress;
mod range;
mod reading;
mod rebuild;
mod record;
mod request;
mod snapshot;
mod table;
mod watching;

use std::collections::BTreeSet;
use std::sync::Arc;

use waldelta_model::{Oid, Stamp};
use waldelta_wal_reader::Table;
use waldelta_writer::{RangeBackfill, StagedCopy};

pub use self::encoder::decode_rows;
pub(crate) use self::jobs::{CopyJobs, Report, Room};
pub(crate) use self::journal::{Journal, SavedCopies};
pub(crate) use self::pace::Pace;
pub(crate) use self::progress::{JournalStore, Purpose, Replaced};
pub use self::range::range_of;
pub(crate) use self::rebuild::{CopySource, Rebuild};
pub(crate) use self::request::{CopyId, CopyRequest, Scope};
pub use self::snapshot::copy_server;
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
    /// Of these leaves.
    Parts(BTreeSet<Oid>, StagedCopy),
}
