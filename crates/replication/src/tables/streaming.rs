//! A target while changes are applied to it.

use std::sync::Arc;

use waldelta_model::{
    Cell, Lsn, Mode, Oid, Origin, Role, RowKey, Stamp, Storage, TableDef, TableSchema,
};
use waldelta_state::Earlier;
use waldelta_wal_reader::pgoutput::{Change, ChangeKind, Relation};
use waldelta_wal_reader::{SourceError, Table};
use waldelta_writer::{Changes, Migration, RangeBackfill, StagedCopy};

use super::layouts::{Layouts, Target};
use super::parts::PendingParts;
use crate::spool::Commit;
use crate::transform::{Backlog, RowChange, Shape};

/// Room for one change's cells, used again for the next.
#[derive(Default)]
pub(crate) struct Tuples<'m> {
    old: Vec<Cell<'m>>,
    new: Vec<Cell<'m>>,
}

/// Changes that the source made under columns which the table no longer has.
struct EarlierChanges {
    backlog: Backlog,
    /// The copy at whose snapshot they end. None for a table that has gone.
    copy: Option<StagedCopy>,
}

/// Turns a table's pgoutput messages into changes for its writer.
pub(crate) struct StreamingTable {
    definition: Arc<TableDef>,
    shape: Shape,
    /// The same with the columns that the source has dropped, if changes from before that may come.
    with_dropped: Option<Shape>,
    /// Goes up whenever it is given other columns or parts.
    revision: u64,
    parts: PendingParts,
    /// It has been given every transaction that ends at or before this.
    position: Lsn,
    /// The transactions that end at or before this may have been applied before.
    repeats_until: Lsn,
    layouts: Layouts,
    earlier: Option<EarlierChanges>,
    /// Oldest first. A new column starts a new one.
    changes: Vec<Changes>,
    bytes: usize,
    /// Whether `changes` has a copy, a range, a part or a migration, which takes long to stage though it takes no memory.
    has_bulk: bool,
    /// Whether anything has been applied that no commit has been started for.
    is_dirty: bool,
}

impl StreamingTable {
    pub(crate) fn new(definition: Arc<TableDef>, shape: Shape, position: Lsn) -> Self {
        Self {
            definition,
            shape,
            position,
            repeats_until: Lsn::default(),
            with_dropped: None,
            revision: 0,
            parts: PendingParts::default(),
            layouts: Layouts::default(),
            earlier: None,
            changes: Vec::new(),
            bytes: 0,
            has_bulk: false,
            is_dirty: false,
        }
    }

    /// It records changes through `backlog` up to the snapshot of `copy`, or else for good.
    pub(crate) fn with_backlog(self, backlog: Backlog, copy: Option<StagedCopy>) -> Self {
        Self { earlier: Some(EarlierChanges { backlog, copy }), ..self }
    }

    pub(crate) fn definition(&self) -> &Arc<TableDef> {
        &self.definition
    }

    pub(crate) fn shape(&self) -> &Shape {
        &self.shape
    }

    pub(crate) fn mode(&self) -> Mode {
        self.shape.schema.mode
    }

    pub(crate) fn position(&self) -> Lsn {
        self.position
    }

    /// The memory that its changes take.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn has_bulk(&self) -> bool {
        self.has_bulk
    }

    pub(crate) fn has_backlog(&self) -> bool {
        self.earlier.is_some()
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub(crate) fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// It has the transactions that end at or before this already.
    pub(crate) fn skip_to(&mut self, position: Lsn) {
        self.position = self.position.max(position);
    }

    /// Whether the transaction is still to be applied.
    pub(crate) fn wants(&self, commit_start: Lsn) -> bool {
        !self.position.includes_commit_at(commit_start)
    }

    /// For a change of this kind, or with None for a TRUNCATE.
    pub(crate) fn takes(&self, commit_start: Lsn, kind: Option<ChangeKind>) -> bool {
        self.wants(commit_start)
            && (kind == Some(ChangeKind::Insert) || self.mode() != Mode::Append)
    }

    /// Call for each Relation message.
    pub(crate) fn describe(&mut self, relation: &Relation) {
        self.layouts.forget(relation.oid);
        if let Some(earlier) = &mut self.earlier {
            earlier.backlog.describe(relation);
        }
    }

    /// Call when the messages go from the stream to a spool or back, since each has its own Relation messages.
    pub(crate) fn forget_relations(&mut self) {
        self.layouts.forget_all();
        if let Some(earlier) = &mut self.earlier {
            earlier.backlog.forget_relations();
        }
    }

    /// Works out how the relation's tuples fit, if they do. Unless `table` `is_newer` than the message, that
    /// stays to be confirmed.
    pub(crate) fn learn(
        &mut self,
        relation: &Relation,
        commit: Commit,
        (table, earlier): (&Table, Option<&Earlier>),
        label: Option<&str>,
        is_newer: bool,
    ) {
        let dropped =
            self.with_dropped.iter().flat_map(|it| it.schema.columns_that_are(Role::Dropped));
        let is_own = |origin: &Origin| origin.table == self.definition.oid;
        let dropped = Vec::from_iter(
            dropped.map(|it| it.origin.filter(is_own).map_or(-1, |origin| origin.attnum)),
        );
        let earlier = earlier.filter(|earlier| earlier.until.includes_commit_at(commit.start));
        let target = Target {
            definition: &self.definition,
            dropped: &dropped,
            mode: self.shape.schema.mode,
            label,
        };
        self.layouts.learn(relation, (table, earlier), &target, is_newer);
    }

    pub(crate) fn layouts(&mut self) -> &mut Layouts {
        &mut self.layouts
    }

    /// Whether it may have changes of one of these relations that no commit has been started for.
    pub(crate) fn has_uncommitted_changes_of(&self, is_chosen: impl Fn(Oid) -> bool) -> bool {
        self.is_dirty && self.layouts.met().any(is_chosen)
    }

    fn start_changes(&mut self) {
        self.changes.push(match &self.earlier {
            Some(earlier) => earlier.backlog.new_changes(),
            None => Changes::new(self.with_dropped.as_ref().unwrap_or(&self.shape).schema.clone()),
        });
    }

    /// Adds changes that take long to stage. A TRUNCATE must not make it forget them.
    fn add_bulk(&mut self, changes: Changes) {
        self.changes.push(changes);
        self.start_changes();
        (self.is_dirty, self.has_bulk) = (true, true);
    }

    fn add_due_parts(&mut self) {
        for part in self.parts.take_due() {
            self.add_bulk(Changes::replacing_part(self.shape.schema.clone(), part));
        }
    }

    /// It has been given the transactions that end at or before `reached`, and no later one.
    pub(crate) fn reach(&mut self, reached: Lsn) {
        self.parts.reach(reached);
        self.add_due_parts();
    }

    pub(crate) fn parts(&self) -> &PendingParts {
        &self.parts
    }

    /// Changes what is pending of its parts. `change` is also given its definition and its shape.
    pub(crate) fn change_parts<T>(
        &mut self,
        change: impl FnOnce(&mut PendingParts, &TableDef, &Shape) -> T,
    ) -> T {
        self.revision += 1;
        let result = change(&mut self.parts, &self.definition, &self.shape);
        self.add_due_parts();
        result
    }

    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    /// The position of the changes that the next one is added to.
    fn open_changes(&mut self, commit_start: Lsn) -> usize {
        if self.changes.is_empty() {
            self.start_changes();
        }
        self.is_dirty = true;
        let last = self.changes.len() - 1;
        if self.repeats_until.includes_commit_at(commit_start) {
            self.changes[last].tolerate_absent_rows();
            self.changes[last].forgo_old_rows();
        }
        last
    }

    /// Returns the memory that the change took, or None if it does not fit what is known of the table.
    pub(crate) fn try_apply<'m>(
        &mut self,
        change: &Change<'m>,
        commit: Commit,
        Tuples { old, new }: &mut Tuples<'m>,
    ) -> Result<Option<usize>, SourceError> {
        if !self.parts.is_empty() {
            self.reach(commit.start);
            if self.parts.passes_over(change.relation) {
                return Ok(Some(0));
            }
        }
        let Some(layout) = self.layouts.get(change.relation) else { return Ok(None) };
        change.read(layout.width, old, new)?;
        if !layout.admits(new, commit) {
            return Ok(None);
        }
        let old_is_whole = change.has_whole_old_row() && !layout.via_root
            || self.shape.schema.key == RowKey::WholeRow;
        let kind = change.kind;
        if layout.is_plain() {
            return Ok(self.apply(
                change.relation,
                RowChange { kind, old, old_is_whole, new },
                commit,
            ));
        }
        let layout = layout.clone();
        let (old, new) = (&layout.arrange(old, old_is_whole), &mut layout.arrange(new, true));
        Ok(self.apply(change.relation, RowChange { kind, old, old_is_whole, new }, commit))
    }

    #[inline]
    fn apply(&mut self, relation: Oid, change: RowChange<'_, '_>, commit: Commit) -> Option<usize> {
        if !self.parts.is_empty() {
            let row = if change.new.is_empty() { change.old } else { &*change.new };
            self.parts.note_change(relation, row, commit.stamp).then(|| self.add_due_parts())?;
        }
        let last = self.open_changes(commit.start);
        let (before, changes) = (self.changes[last].bytes(), &mut self.changes[last]);
        changes.stamp = commit.stamp;
        let again = self.repeats_until.includes_commit_at(commit.start);
        self.with_dropped.as_ref().unwrap_or(&self.shape).apply(change, again, changes);
        // They shrink when they give up their old rows.
        let bytes = changes.bytes().saturating_sub(before);
        self.bytes += bytes;
        Some(bytes)
    }

    /// Returns the memory that the change took, or None if there is no backlog.
    pub(crate) fn apply_to_backlog(
        &mut self,
        relation: &Relation,
        change: &Change<'_>,
        commit: Commit,
    ) -> Result<Option<usize>, SourceError> {
        let Some(earlier) = &mut self.earlier else { return Ok(None) };
        let bytes = earlier.backlog.apply(relation, change, commit, &mut self.changes)?;
        (self.is_dirty, self.bytes) = (true, self.bytes + bytes);
        Ok(Some(bytes))
    }

    /// Empties the table if all of it is among `oids`. Returns false if only a copy can tell what is left.
    pub(crate) fn truncate(&mut self, oids: &[Oid], commit: Commit) -> bool {
        self.reach(commit.start);
        let is_emptied = match &mut self.earlier {
            Some(earlier) => earlier.backlog.is_emptied_by(oids),
            None => oids.contains(&self.definition.oid),
        };
        if !is_emptied {
            return self.earlier.is_some()
                || self.definition.relations().all(|oid| !oids.contains(&oid))
                    && !oids.iter().any(|&oid| self.parts.is_leaving(oid));
        }
        if self.mode().retains() {
            self.start_changes();
        }
        let last = self.open_changes(commit.start);
        self.changes[last].stamp = commit.stamp;
        self.changes[last].truncate();
        true
    }

    /// Why the backlog's record may not be exact, and the snapshot at which that ends, if there is one.
    pub(crate) fn take_doubts(&mut self) -> Vec<(&'static str, Option<Stamp>)> {
        let Some(EarlierChanges { backlog, copy }) = &mut self.earlier else { return Vec::new() };
        let snapshot = copy.as_ref().map(|copy| copy.snapshot);
        std::mem::take(&mut backlog.doubts).into_iter().map(|reason| (reason, snapshot)).collect()
    }

    /// Ends the backlog and adds its copy, if the snapshot is at or before `reached`.
    pub(crate) fn end_backlog_by(&mut self, reached: Lsn) {
        let has_ended =
            |it: &mut EarlierChanges| it.copy.as_ref().is_some_and(|it| it.snapshot.lsn <= reached);
        if let Some(EarlierChanges { copy: Some(copy), .. }) = self.earlier.take_if(has_ended) {
            self.skip_to(copy.snapshot.lsn);
            self.changes.push(Changes::copying(self.shape.schema.clone(), copy));
            (self.is_dirty, self.has_bulk) = (true, true);
        }
    }

    /// Puts a range that was copied at `snapshot` in place. The stream has come to `position`, so the
    /// transactions between the two must be applied once more.
    pub(crate) fn replace_range(&mut self, backfill: RangeBackfill, snapshot: Lsn, position: Lsn) {
        self.changes.push(Changes::replacing(self.shape.schema.clone(), backfill));
        (self.is_dirty, self.has_bulk) = (true, true);
        // An `append` table loses no row to the copy, so it needs none again.
        match self.mode().is_mirror() {
            true => (self.position, self.repeats_until) = (snapshot, position),
            false => self.skip_to(position),
        }
    }

    /// Goes on with a definition under which the stored rows are still right. It may have more columns.
    pub(crate) fn adopt(&mut self, definition: Arc<TableDef>, shape: Shape) {
        self.definition = definition;
        self.layouts.forget_all();
        if std::mem::replace(&mut self.shape, shape).schema != self.shape.schema {
            self.start_changes();
            (self.is_dirty, self.revision) = (true, self.revision + 1);
        }
    }

    pub(crate) fn repartition(&mut self, storage: &Storage) {
        if self.definition.storage != *storage {
            Arc::make_mut(&mut self.definition).storage = storage.clone();
            self.layouts.forget_all();
        }
    }

    /// Has the changes from before a column was dropped keep its values, if `stored` has such a column.
    pub(crate) fn keep_dropped_columns(&mut self, stored: &Arc<TableSchema>) {
        let has_any = stored.columns_that_are(Role::Dropped).next().is_some();
        self.with_dropped =
            has_any.then(|| self.shape.with_dropped(stored.clone(), self.definition.columns.len()));
        self.layouts.forget_all();
    }

    /// Goes on with other columns. The Delta table then has those of `stored`. None if the rows of a part that
    /// is leaving can no longer be told.
    pub(crate) fn migrate(
        &mut self,
        definition: Arc<TableDef>,
        shape: Shape,
        migration: Migration,
        stored: &Arc<TableSchema>,
    ) -> Option<()> {
        (self.definition, self.shape) = (definition, shape);
        self.keep_dropped_columns(stored);
        self.add_bulk(Changes::migrating(migration));
        self.change_parts(PendingParts::reshape)
    }

    /// The changes for the writer, and the memory that they take.
    pub(crate) fn take_changes(&mut self, will_commit: bool) -> (Vec<Changes>, usize) {
        (self.is_dirty, self.has_bulk) = (self.is_dirty && !will_commit, false);
        (std::mem::take(&mut self.changes), std::mem::take(&mut self.bytes))
    }
}
