//! One target's place in its life cycle.
//!
//! ```text
//! Waiting ──► Copying ──► Streaming        Skipped, Ignored, Failed
//!    ▲           │            │                      │
//!    └───────────┴────────────┴──────────────────────┘
//! ```
//!
//! Only a `Streaming` target whose copy is committed is *covered* by the checkpoint. The changes of
//! any other may be dropped, because its way back is through a copy at a later snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use waldelta_model::{Lsn, Oid, Partition, TableDef, TableName, TableOptions, Target};
use waldelta_state::{ColumnRange, Covered, Hidden, Retry, Status, TargetRecord};
use waldelta_wal_reader::Table;
use waldelta_writer::{Changes, Destination, Head, TableWriter};

use crate::copy::Order;
use crate::error::backoff;
use crate::mapping::Layout;
use crate::shape::Shape;
use crate::spool::Spool;

/// Batches and upkeep take turns at a table's writer. Lock it only on blocking threads.
#[derive(Clone)]
pub(crate) struct SharedWriter(Arc<Mutex<TableWriter>>);

impl SharedWriter {
    pub(crate) fn new(writer: TableWriter) -> Self {
        Self(Arc::new(Mutex::new(writer)))
    }

    /// A writer that a panic interrupted refuses further work by itself.
    pub(crate) fn lock(&self) -> MutexGuard<'_, TableWriter> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is(&self, other: &SharedWriter) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

pub(crate) struct Entry {
    pub(crate) target: Target,
    pub(crate) name: TableName,
    pub(crate) options: TableOptions,
    pub(crate) is_named: bool,
    pub(crate) destination: Destination,
    /// The source table at the last look, if it can be replicated.
    pub(crate) live: Option<Arc<Table>>,
    pub(crate) pages: u64,
    pub(crate) version: Option<u64>,
    pub(crate) rows: Option<u64>,
    pub(crate) vacuum_due: Option<u64>,
    pub(crate) kept_partitions: BTreeMap<Oid, Lsn>,
    pub(crate) hidden: Option<Hidden>,
    /// Attached partitions, and an LSN by which they were. Only Postgres 14 needs it.
    pub(crate) attached_by: Option<(Vec<Partition>, Lsn)>,
    pub(crate) state: State,
    pub(crate) attempts: Attempts,
}

/// Copies in a row that did not land.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attempts {
    pub(crate) all: u32,
    pub(crate) gave_way: u32,
    /// Overtaken by DDL.
    pub(crate) obsolete: u32,
}

pub(crate) enum State {
    Waiting { reason: String, not_before: Instant },
    Copying(Copying),
    Streaming(Box<Mirror>),
    Skipped { reason: String },
    Ignored,
    Failed { reason: String, retry: Retry },
}

pub(crate) struct Copying {
    pub(crate) reason: String,
    pub(crate) id: uuid::Uuid,
    /// The table as it was when spooling began.
    pub(crate) table: Arc<Table>,
    pub(crate) spool: Spool,
    pub(crate) _cancel: DropGuard,
}

pub(crate) struct Mirror {
    pub(crate) definition: Arc<TableDef>,
    pub(crate) shape: Shape,
    /// What the checkpoint may say. None until the copy is committed.
    pub(crate) covered: Option<Covered>,
    /// It holds, or has staged, every transaction that ends at or before this.
    pub(crate) position: Lsn,
    /// Opened on the first change, so that an idle table costs no request.
    pub(crate) writer: Option<SharedWriter>,
    pub(crate) layouts: HashMap<Oid, Layout>,
    /// Oldest first. There is more than one only if a column was added.
    pub(crate) changes: Vec<Changes>,
    /// Whether the open batch must commit it.
    pub(crate) dirty: bool,
    pub(crate) needs_upkeep: bool,
    /// Whether the changes that now come may have been applied before.
    pub(crate) is_replaying: bool,
}

impl Mirror {
    pub(crate) fn new(definition: Arc<TableDef>, shape: Shape, position: Lsn) -> Box<Self> {
        Box::new(Self {
            definition,
            shape,
            is_replaying: false,
            covered: None,
            position,
            writer: None,
            layouts: HashMap::default(),
            changes: Vec::new(),
            dirty: false,
            needs_upkeep: false,
        })
    }

    pub(crate) fn stalled(&self) -> Option<&str> {
        self.covered.as_ref()?.stalled.as_deref()
    }

    /// Whether the transaction is still to be applied.
    pub(crate) fn wants(&self, commit_start: Lsn) -> bool {
        !self.position.includes_commit_at(commit_start) && self.stalled().is_none()
    }

    pub(crate) fn open_changes(&mut self) -> (&mut Changes, &Shape) {
        if self.changes.is_empty() {
            self.changes.push(Changes::new(self.shape.schema.clone()));
        }
        self.dirty = true;
        let last = self.changes.len() - 1;
        if self.is_replaying {
            self.changes[last].tolerate_absent_rows();
            self.changes[last].forgo_old_rows();
        }
        (&mut self.changes[last], &self.shape)
    }

    /// Goes on with a definition under which the stored rows are still right.
    pub(crate) fn adopt(&mut self, definition: &TableDef, shape: Shape) {
        self.definition = Arc::new(definition.clone());
        self.layouts.clear();
        if std::mem::replace(&mut self.shape, shape).schema != self.shape.schema {
            self.changes.push(Changes::new(self.shape.schema.clone()));
            self.dirty = true;
        }
        // A definition with a new column waits for the next commit, which adds the column.
        match &mut self.covered {
            Some(covered) if covered.definition.columns.len() == definition.columns.len() => {
                covered.definition = self.definition.clone()
            }
            _ => self.dirty = true,
        }
    }
}

impl Entry {
    pub(crate) fn mirror(&self) -> Option<&Mirror> {
        match &self.state {
            State::Streaming(mirror) => Some(mirror),
            _ => None,
        }
    }

    pub(crate) fn mirror_mut(&mut self) -> Option<&mut Mirror> {
        match &mut self.state {
            State::Streaming(mirror) => Some(mirror),
            _ => None,
        }
    }

    pub(crate) fn is_covered(&self) -> bool {
        self.mirror().is_some_and(|mirror| mirror.covered.is_some())
    }

    /// Whether it is being replicated, or about to be.
    pub(crate) fn is_active(&self) -> bool {
        matches!(self.state, State::Waiting { .. } | State::Copying(_) | State::Streaming(_))
    }

    /// Whether it needs no more work to be the source at `position`.
    pub(crate) fn is_settled_at(&self, position: Lsn) -> bool {
        match &self.state {
            State::Streaming(mirror) => mirror.position <= position && mirror.stalled().is_none(),
            _ => !self.is_active(),
        }
    }

    /// The relations whose changes are its own.
    pub(crate) fn relations(&self) -> Vec<Oid> {
        let own: Vec<Oid> = match &self.state {
            State::Streaming(mirror) => mirror.definition.relations().collect(),
            State::Copying(copying) => {
                let tables = self.live.iter().chain([&copying.table]);
                tables.flat_map(|table| table.definition.relations()).collect()
            }
            _ => return Vec::new(),
        };
        own.into_iter()
            .chain(self.kept_partitions.keys().copied())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// What a copy of it, or of a range of it, needs to know.
    pub(crate) fn order(
        &self,
        id: uuid::Uuid,
        oid: Oid,
        range: Option<ColumnRange>,
        cancelled: CancellationToken,
    ) -> Order {
        let Self { name, options, hidden, destination, .. } = self;
        let (name, options, hidden, destination) =
            (name.clone(), options.clone(), hidden.clone(), destination.clone());
        Order { id, oid, name, options, hidden, range, destination, cancelled }
    }

    pub(crate) fn note_commit(&mut self, head: Head, retention_ms: u64) {
        if self.version < Some(head.version) {
            (self.version, self.rows) = (Some(head.version), Some(head.rows));
            self.vacuum_due.get_or_insert(crate::now_millis().saturating_add(retention_ms));
        }
    }

    /// Queues a copy, unless that would discard the rows of kept partitions.
    pub(crate) fn rebuild(&mut self, reason: String) {
        if !self.kept_partitions.is_empty() {
            let reason = format!(
                "it needs a rebuild ({reason}), which would discard the rows of the partitions that it kept. Save \
                 them if you need them, and run `waldelta resync`"
            );
            return self.fail(reason, Retry::Never);
        }
        if self.version.is_some() || self.attempts.all > 0 {
            tracing::info!(table = self.name.to_string(), reason, "rebuilding");
        }
        let pause =
            if self.attempts.all > 0 { backoff(self.attempts.all) } else { Default::default() };
        self.state = State::Waiting { reason, not_before: Instant::now() + pause };
    }

    /// An operator's rebuild, which overrides every reason to hold back.
    pub(crate) fn resync(&mut self) {
        self.kept_partitions.clear();
        self.hidden = None;
        self.attempts = Attempts::default();
        self.rebuild("resync was asked for".into());
    }

    pub(crate) fn fail(&mut self, reason: String, retry: Retry) {
        if !matches!(&self.state, State::Failed { reason: known, .. } if *known == reason) {
            tracing::error!(table = self.name.to_string(), reason, "table failed");
        }
        self.state = State::Failed { reason, retry };
    }

    pub(crate) fn skip(&mut self, reason: String) {
        if !matches!(&self.state, State::Skipped { reason: known } if *known == reason) {
            tracing::warn!(table = self.name.to_string(), reason, "table skipped");
        }
        self.state = State::Skipped { reason };
    }

    pub(crate) fn record(&self) -> TargetRecord {
        let status = match &self.state {
            State::Streaming(mirror) => match mirror.covered.clone() {
                Some(covered) => Status::Streaming(covered),
                None => Status::Copying { reason: "its copy is about to be committed".into() },
            },
            State::Waiting { reason, .. } | State::Copying(Copying { reason, .. }) => {
                Status::Copying { reason: reason.clone() }
            }
            State::Skipped { reason } => Status::Skipped { reason: reason.clone() },
            State::Ignored => Status::Ignored,
            State::Failed { reason, retry } => {
                Status::Failed { reason: reason.clone(), retry: *retry }
            }
        };
        let Self { name, version, rows, vacuum_due, kept_partitions, .. } = self;
        let (name, kept_partitions) = (name.clone(), kept_partitions.clone());
        TargetRecord {
            name,
            version: *version,
            rows: *rows,
            vacuum_due: *vacuum_due,
            kept_partitions,
            hidden: self.hidden.clone(),
            status,
        }
    }
}
