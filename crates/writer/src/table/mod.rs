//! This module is the writer of one Delta table: it opens the table, stages changes and commits them.
//!
//! Changes are *staged*: their rows go into data files that no commit names, and the rows that they
//! end are marked in memory. A commit then makes all that is staged visible at once, together with
//! the position. One mechanism thus serves a batch, a huge transaction and a copy.
//!
//! After any error the writer's memory may be ahead of the log, so it refuses further work. The
//! caller opens a new one, which learns from the log what was committed.

mod commit;
mod committed_copy;
mod maintain;
mod migrate;
mod open;
mod records;
mod replace;
mod stage;

use std::collections::BTreeMap;
use std::sync::Arc;

use waldelta_model::{Lsn, RowKey, TableSchema};

pub use self::committed_copy::{CommittedCopy, committed_copy};
pub use self::migrate::Preparation;
use crate::changes::Counts;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::feed::{NowHidden, SentRows};
use crate::files::Files;
use crate::log::{Definition, Position, TableProperties};
use crate::maintenance::Compacted;
use crate::modes::{LookupCache, Sequence};

/// A table's newest commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub version: u64,
    /// The table holds exactly the transactions that end at or before this. It is zero if the
    /// table has no LSN among its inputs: see [`TableWriter::position`].
    pub position: Lsn,
    pub rows: u64,
    /// None without `dedupe`.
    pub late_rows: Option<u64>,
    /// How many values have gone to `_rescued` since the table's rows were last replaced by a copy,
    /// that copy's included. Some of their rows may be gone.
    pub rescued_values: u64,
}

/// What the commit of a copy must know.
struct Rebuild {
    /// For [`crate::committed_copy`].
    source: String,
    /// Whether the table's earlier rows stay.
    retains: bool,
    /// See [`TableWriter::hiding_columns`].
    hidden: Option<NowHidden>,
}

/// Stages changes to one table, and commits them.
pub struct TableWriter {
    destination: Destination,
    /// Includes the dropped columns, which only the table itself knows of.
    schema: Arc<TableSchema>,
    files: Files,
    properties: TableProperties,
    lookups: LookupCache,
    sequence: Sequence,
    /// See [`crate::schema::ReshapePlan::reformed`].
    reformed: Vec<usize>,

    /// What has been staged since [`TableWriter::take_counts`] was last called.
    counts: Counts,
    /// None until the table exists.
    committed: Option<(Head, Definition)>,
    /// As last committed.
    position: Position,
    /// The version of the newest Delta checkpoint that was written or asked for.
    checkpointed: u64,
    has_rescued: bool,
    /// Whether the next commit must write the schema again.
    columns_changed: bool,
    /// Whether a migration has replaced the committed files, which have the columns of the last commit.
    has_migrated_rows: bool,
    /// See [`TableWriter::insert_replaces`].
    upsert: bool,
    /// Set while a copy is staged.
    rebuild: Option<Rebuild>,
    has_staged: bool,
    /// What the last staged changes said of the rows that they ended.
    sent_rows: Option<SentRows>,
    waiting_compaction: Option<Compacted>,
    abandoned: bool,
    /// See [`TableWriter::set_property`].
    own_properties: BTreeMap<String, String>,
}

impl TableWriter {
    pub fn schema(&self) -> Arc<TableSchema> {
        self.schema.clone()
    }

    pub fn take_counts(&mut self) -> Counts {
        std::mem::take(&mut self.counts)
    }

    /// None until the first commit.
    pub fn head(&self) -> Option<Head> {
        self.committed.as_ref().map(|(head, _)| *head)
    }

    /// The offset of each input in the newest commit. Empty until the first commit.
    pub fn position(&self) -> &Position {
        &self.position
    }

    /// Whether nothing is staged and nothing has failed. No compaction is then waiting either.
    pub fn is_clean(&self) -> bool {
        !self.has_staged && !self.abandoned
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned
    }

    /// From now on an insert replaces any row with its key: the lake has rows that the source lost.
    pub fn insert_replaces(&mut self) {
        self.upsert = self.schema.key != RowKey::WholeRow;
    }

    /// Has the next commit give the table this property.
    pub fn set_property(&mut self, name: &str, value: String) {
        self.own_properties.insert(name.into(), value);
    }

    /// Runs `work`. If it fails or panics, the writer is abandoned.
    fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, WriterError>,
    ) -> Result<T, WriterError> {
        if std::mem::replace(&mut self.abandoned, true) {
            return Err(WriterError::Abandoned);
        }
        let result = work(self)?;
        self.abandoned = false;
        Ok(result)
    }
}
