//! New columns that a streaming target is about to take.
//!
//! Where every file must be written again for them, and the old columns can hold the table's changes
//! meanwhile, that is done beside the writer. The target takes the new columns once the files are ready, or
//! at the first change that needs them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use waldelta_model::TableDef;
use waldelta_writer::Migration;

use crate::fingerprint::ColumnChanges;
use crate::transform::Shape;

/// A rewrite that ends this soon gets no commit under the old columns before it.
const QUICK: Duration = Duration::from_secs(1);

pub(crate) enum Readiness {
    /// Its files are to be written beside the writer.
    Unprepared,
    Preparing {
        _cancel: DropGuard,
    },
    Ready,
}

pub(crate) struct Upcoming {
    pub(crate) definition: Arc<TableDef>,
    pub(crate) shape: Shape,
    pub(crate) migration: Migration,
    pub(crate) readiness: Readiness,
    seen: Instant,
}

impl Upcoming {
    pub(crate) fn new(definition: Arc<TableDef>, shape: Shape, changes: &ColumnChanges) -> Self {
        let migration = shape.migration(&definition, &changes.fills);
        let readiness = if changes.rewrites && changes.can_wait {
            Readiness::Unprepared
        } else {
            Readiness::Ready
        };
        Self { definition, shape, migration, readiness, seen: Instant::now() }
    }

    /// The token is cancelled once the files are of no use.
    pub(crate) fn start_preparing(&mut self) -> CancellationToken {
        let cancelled = CancellationToken::new();
        self.readiness = Readiness::Preparing { _cancel: cancelled.clone().drop_guard() };
        cancelled
    }

    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.readiness, Readiness::Ready)
    }

    pub(crate) fn holds_commits(&self) -> bool {
        self.is_ready() || self.seen.elapsed() < QUICK
    }
}
