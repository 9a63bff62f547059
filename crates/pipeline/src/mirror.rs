//! A target while it streams.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use waldelta_model::{Lsn, Mode, Oid, Stamp, TableDef};
use waldelta_state::Covered;
use waldelta_wal_reader::SourceError;
use waldelta_wal_reader::pgoutput::{Change, ChangeKind, Relation};
use waldelta_writer::{Changes, StagedCopy, TableWriter};

use crate::backlog::Backlog;
use crate::entry::State;
use crate::mapping::Layout;
use crate::shape::Shape;
use crate::spool::Commit;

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

/// The transactions up to some LSN are a backlog, and this comes after them.
pub(crate) enum AfterBacklog {
    Copy(StagedCopy),
    /// The table has gone, or can no longer be replicated.
    Leave(Lsn, State),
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
    /// Oldest first. A new column starts a new one.
    pub(crate) changes: Vec<Changes>,
    /// Whether the open batch must commit it.
    pub(crate) dirty: bool,
    pub(crate) needs_upkeep: bool,
    /// Whether the changes that now come may have been applied before.
    pub(crate) is_replaying: bool,
    pub(crate) backlog: Option<(Backlog, AfterBacklog)>,
}

impl Mirror {
    pub(crate) fn new(definition: Arc<TableDef>, shape: Shape, position: Lsn) -> Box<Self> {
        Box::new(Self {
            definition,
            shape,
            is_replaying: false,
            backlog: None,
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

    pub(crate) fn mode(&self) -> Mode {
        self.shape.schema.mode
    }

    /// Whether it is having its last changes recorded.
    pub(crate) fn is_leaving(&self) -> bool {
        matches!(self.backlog, Some((_, AfterBacklog::Leave(..))))
    }

    pub(crate) fn ignores(&self, kind: ChangeKind) -> bool {
        kind != ChangeKind::Insert && self.mode() == Mode::Append
    }

    /// Call for each Relation message.
    pub(crate) fn describe(&mut self, relation: &Relation) {
        self.layouts.remove(&relation.oid);
        self.backlog.iter_mut().for_each(|(backlog, _)| backlog.describe(relation));
    }

    pub(crate) fn start_changes(&mut self) {
        self.changes.push(match &self.backlog {
            Some((backlog, _)) => backlog.new_changes(),
            None => Changes::new(self.shape.schema.clone()),
        });
    }

    pub(crate) fn truncate(&mut self, stamp: Stamp) {
        if self.mode().retains() {
            self.start_changes();
        }
        let changes = self.open_changes().0;
        changes.stamp = stamp;
        changes.truncate();
    }

    /// Returns the memory that the change took.
    pub(crate) fn apply_to_backlog(
        &mut self,
        relation: &Relation,
        change: &Change<'_>,
        commit: Commit,
    ) -> Result<usize, SourceError> {
        self.dirty = true;
        self.backlog.as_mut().map_or(Ok(0), |(backlog, _)| {
            backlog.apply(relation, change, commit, &mut self.changes)
        })
    }

    /// Stages the copy, if it waits for the end of a backlog.
    pub(crate) fn take_copy(&mut self) {
        if let Some((_, AfterBacklog::Copy(copy))) =
            self.backlog.take_if(|(_, after)| matches!(after, AfterBacklog::Copy(_)))
        {
            self.position = self.position.max(copy.snapshot.lsn);
            self.changes.push(Changes::copying(self.shape.schema.clone(), copy));
            self.dirty = true;
        }
    }

    pub(crate) fn open_changes(&mut self) -> (&mut Changes, &Shape) {
        if self.changes.is_empty() {
            self.start_changes();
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
            self.start_changes();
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
