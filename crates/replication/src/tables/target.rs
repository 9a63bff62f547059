//! One target: its life cycle, and what each state of that needs.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;
use waldelta_model::{BoundValues, Lsn, Oid, Partition, Semantics, Storage, TableDef, Target};
use waldelta_state::{
    CopyProgress, Earlier, Hidden, Hold, Lapse, Leaving, Parts, Retained, Status, TargetRecord,
    Unread,
};
use waldelta_wal_reader::{MERGED, Operations, Table};
use waldelta_writer::Destination;

use super::contents::Contents;
use super::feed::{Feed, Intake};
use super::replay::Replay;
use crate::copy::{Copied, CopiedRows, CopyId, CopyRequest, Journal, Pace, Scope};
use crate::error::backoff;
use crate::fingerprint::{column, partition};
use crate::lifecycle::{Effect, Event, Facts, Lifecycle, Rest, State, VANISHED, step};
use crate::monitor::Counters;
use crate::selection::Wanted;
use crate::spool::{Spool, SpoolDisk};

/// After so many faults in a row, none of which came after any progress, a copy starts from nothing.
const MOST_FAULTS_OF_ONE_COPY: u32 = 10;

/// A copy of the target, or of a range of it. Dropping it cancels the copy.
pub(crate) struct CopyAttempt {
    pub(crate) id: Uuid,
    /// The table as it was when spooling began.
    pub(crate) table: Arc<Table>,
    /// None while it runs. Only the copy of a range or of parts keeps its failure here.
    pub(crate) result: Option<Result<Box<Copied>, String>>,
    /// Whether the next attempt has less to do than this one had.
    pub(crate) has_advanced: bool,
    pub(crate) pace: Arc<Pace>,
    _cancel: DropGuard,
}

impl CopyAttempt {
    pub(crate) fn copied(&self) -> Option<&Copied> {
        self.result.as_ref()?.as_deref().ok()
    }

    /// Whether some writer has had it, and may have committed it.
    pub(crate) fn was_staged(&self) -> bool {
        matches!(self.copied(), Some(Copied { rows: CopiedRows::Table(it), .. }) if it.was_staged())
    }
}

pub(crate) struct TargetTable {
    pub(crate) target: Target,
    pub(crate) destination: Destination,
    pub(crate) source: Wanted,
    /// The source table as the catalog last showed it, if it can be replicated.
    pub(crate) described: Option<Arc<Table>>,
    pub(crate) hidden: Option<Hidden>,
    pub(crate) semantics: Semantics,
    pub(crate) earlier: Option<Earlier>,
    pub(crate) parts: Parts,
    pub(crate) copied: Option<CopyProgress>,
    /// Attached partitions, and an LSN by which they were. Only Postgres 14 needs it.
    pub(crate) attached_by: Option<(Vec<Partition>, Lsn)>,
    pub(crate) contents: Contents,
    pub(crate) copy: Option<CopyAttempt>,
    /// Lets its copy go on from where an earlier attempt has left off.
    pub(crate) journal: Option<Box<Journal>>,
    /// If there is one, it gets each of the target's messages.
    pub(crate) spool: Option<Spool>,
    pub(crate) feed: Option<Box<Feed>>,
    life: Lifecycle,
    not_before: Instant,
    pub(super) generation: u64,
}

impl TargetTable {
    pub(crate) fn new(target: Target, destination: Destination, source: Wanted) -> Self {
        Self {
            target,
            destination,
            source,
            described: None,
            hidden: None,
            semantics: Semantics::default(),
            earlier: None,
            parts: Parts::default(),
            copied: None,
            attached_by: None,
            contents: Contents::default(),
            copy: None,
            journal: None,
            spool: None,
            feed: None,
            life: Lifecycle::default(),
            not_before: Instant::now(),
            generation: 0,
        }
    }

    /// The same target, as the checkpoint has it.
    pub(crate) fn restored(self, record: &TargetRecord) -> Self {
        let (contents, life) = (Contents::stored(record), Lifecycle::stored(record));
        let (hidden, semantics) = (record.hidden.clone(), record.semantics.clone());
        let (earlier, parts) = (record.earlier.clone(), record.parts.clone());
        Self { hidden, semantics, earlier, parts, copied: record.copied, contents, life, ..self }
    }

    pub(crate) fn life(&self) -> &Lifecycle {
        &self.life
    }

    pub(crate) fn state(&self) -> &State {
        self.life.state()
    }

    /// When its next attempt at a copy, or at committing one, may start.
    pub(crate) fn not_before(&self) -> Instant {
        self.not_before
    }

    /// Takes one step of the life cycle, carries out its effects, and drops what is then of no use.
    pub(super) fn step(&mut self, event: Event, checkpoint: Lsn, counters: &Counters) {
        let (had_feed, had_copy) = (self.state().takes_changes(), self.state().has_copy());
        let facts = Facts {
            options: &self.source.options,
            is_named: self.source.is_named,
            is_in_lake: self.contents.version.is_some(),
            checkpoint,
        };
        let has_failed_to_write = matches!(event, Event::WriteFailed(..));
        let effects;
        (self.life, effects) = step(std::mem::take(&mut self.life), event, facts);
        for effect in effects {
            self.carry_out(effect, counters);
        }
        let state = self.life.state();
        let has_lost_feed = had_feed && !state.takes_changes();
        let has_ended_copy = had_copy && !state.has_copy();
        if has_lost_feed || has_ended_copy && !state.is_up_to_date() {
            (self.feed, self.generation) = (None, self.generation + 1);
        }
        let keeps_spool = match state {
            // The changes from the retained WAL are as good for the next copy, unless a replay has narrowed them.
            State::Waiting { .. } => {
                let was_staged = self.copy.as_ref().is_some_and(CopyAttempt::was_staged);
                self.life.retained_wal().is_some() && !had_feed && !was_staged
            }
            _ => state.has_copy() || state.takes_changes() && !has_ended_copy,
        };
        if !keeps_spool {
            self.spool = None;
        }
        if !state.has_copy() && (has_lost_feed || has_ended_copy) {
            self.copy = None;
        }
        // The files that a copy has recorded may be what keeps it from succeeding.
        let is_suspect =
            has_failed_to_write || self.life.attempts().faults >= MOST_FAULTS_OF_ONE_COPY;
        let lacks_parts = state.is_up_to_date() && !self.parts.unread.is_empty();
        let is_over = |journal: &mut Box<Journal>| match journal.is_partial() {
            true => !lacks_parts || is_suspect,
            false => state.copy_reason().is_none() || is_suspect && !state.has_copy(),
        };
        if let Some(journal) = self.journal.take_if(is_over) {
            journal.discard();
            self.copied = None;
        }
    }

    fn carry_out(&mut self, effect: Effect, counters: &Counters) {
        let table = self.source.name.to_string();
        if matches!(effect, Effect::Retrying(_) | Effect::Stalling(_)) {
            counters.retries.fetch_add(1, Relaxed);
        }
        match effect {
            Effect::Rebuilding(reason) => tracing::info!(table, reason, "rebuilding"),
            Effect::Retrying(reason) => tracing::warn!(table, reason, "retrying a copy"),
            Effect::GivingWay(reason) => tracing::warn!(table, reason = %reason, "giving way"),
            Effect::Stalling(reason) => {
                tracing::warn!(table, reason = %reason, "retrying a table; the slot keeps the WAL meanwhile")
            }
            Effect::Skipping(reason) => tracing::warn!(table, reason, "table skipped"),
            Effect::Failing(reason) => tracing::error!(table, reason, "table failed"),
            Effect::Pause(0) => self.not_before = Instant::now(),
            Effect::Pause(failures) => self.not_before = Instant::now() + backoff(failures),
            Effect::ForgetHiddenColumns => self.hidden = None,
        }
    }

    /// Starts spooling, and says what a copy of it, or of a range of it, needs to know.
    pub(crate) fn start_copy(&mut self, scope: Scope, disk: &SpoolDisk) -> Option<CopyRequest> {
        let (table, id, cancelled) =
            (self.described.clone()?, Uuid::new_v4(), CancellationToken::new());
        let (planned, hold, pace) = (table.clone(), self.retained_wal(), Arc::<Pace>::default());
        self.spool.get_or_insert_with(|| Spool::for_copy(disk));
        self.copy = Some(CopyAttempt {
            id,
            table,
            result: None,
            has_advanced: false,
            pace: pace.clone(),
            _cancel: cancelled.clone().drop_guard(),
        });
        let retained = hold.as_ref().map(|hold| &hold.covered.definition);
        Some(CopyRequest {
            id: CopyId { target: self.target.clone(), attempt: id },
            source: self.source.clone(),
            hidden: self.hidden.clone(),
            last_covered: retained.or(self.life.last_covered()).cloned(),
            hold,
            consent: self.life.consent(),
            scope,
            planned,
            meter: pace,
            progress: None,
            destination: self.destination.clone(),
            cancelled,
        })
    }

    /// Its retained WAL, with the table as it was where that begins. The checkpoint's record may be ahead of that.
    pub(crate) fn retained_wal(&self) -> Option<Hold> {
        let mut hold = self.life.retained_wal()?.clone();
        if let Some(Earlier { definition, .. }) =
            self.earlier.as_ref().filter(|it| it.until > hold.lsn)
        {
            let storage = hold.covered.definition.storage.clone();
            hold.covered.definition = TableDef { storage, ..(**definition).clone() }.into();
        }
        hold.may_lack_rows |= !self.parts.unread.is_empty();
        Some(hold)
    }

    /// Records the bounds that the options do not hide. `table` must have the partitions that the target has.
    pub(crate) fn note_bounds(&mut self, table: &Table) {
        let shaping = &self.source.options.shaping;
        let is_hidden = |&attnum: &i16| {
            column(&table.definition, attnum).is_none_or(|it| shaping.hides(&it.name))
        };
        let kept = self.life.kept_partitions();
        self.parts.bounds.retain(|oid, bound| kept.contains_key(oid) && bound.label().is_some());
        self.parts.bounds.extend(table.bounds.clone());
        for bound in self.parts.bounds.values_mut().filter(|it| {
            it.values != BoundValues::Default
                && it.label().is_none()
                && it.key.iter().any(is_hidden)
        }) {
            bound.values = BoundValues::Unknown;
        }
    }

    pub(crate) fn add_leaving(&mut self, mut leaving: Leaving) {
        let unread = self.parts.unread.extract_if(.., |oid, _| leaving.relations.contains(oid));
        let never_read = unread.filter(|(_, unread)| *unread == Unread::New).map(|(oid, _)| oid);
        leaving.passed_over = never_read.collect();
        if let Some(feed) = &mut self.feed {
            leaving.passed_over.retain(|&oid| feed.table.parts().passes_over(oid));
            feed.table.change_parts(|parts, table, shape| {
                parts.add_leaving(leaving.clone(), table, shape)
            });
            feed.progress.forget_versions();
        }
        self.parts.leaving.push(leaving);
    }

    pub(crate) fn add_unread(&mut self, leaves: BTreeMap<Oid, Unread>) {
        let Some(feed) = self.feed.as_mut().filter(|_| !leaves.is_empty()) else { return };
        for (leaf, unread) in leaves {
            feed.table.change_parts(|parts, _, _| parts.add_unread(leaf, unread));
            let known = self.parts.unread.entry(leaf).or_insert(unread);
            *known = unread.max(*known);
        }
        feed.progress.forget_versions();
        feed.demand_commit();
    }

    /// Has its changes go to a new spool, and stay there. Call while it takes them from the stream.
    pub(crate) fn pause(&mut self, disk: &SpoolDisk) {
        if let Some(feed) = &mut self.feed
            && let Some(writer) = feed.writer()
        {
            feed.intake = Intake::Paused(writer.clone());
            feed.table.forget_relations();
            // That ends the copy of any range, which is tried again.
            (self.spool, self.copy) = (Some(Spool::after(disk, Lsn::default())), None);
        }
    }

    /// Ends a pause.
    pub(crate) fn replay_spool(&mut self) {
        if let Some((feed, spool)) = self.feed.as_mut().zip(self.spool.as_ref())
            && let Some(writer) = feed.writer()
        {
            feed.intake = Intake::Replaying(writer.clone(), Replay::new(spool.end(), Vec::new()));
        }
    }

    /// Keeps its changes out of memory while its writer has work that takes long.
    pub(crate) fn spool_while_staging(&mut self, disk: &SpoolDisk) {
        self.pause(disk);
        self.replay_spool();
    }

    /// Has its writer opened, if that is closed. Its changes go to a spool meanwhile.
    pub(crate) fn open(&mut self, disk: &SpoolDisk) {
        if let Some(feed) = self.feed.as_mut().filter(|feed| matches!(feed.intake, Intake::Closed))
        {
            feed.intake = Intake::Opening;
            self.spool = Some(Spool::after(disk, Lsn::default()));
        }
    }

    pub(crate) fn note_lapse(&mut self, lapse: Lapse) {
        self.contents.note_lapse(&self.source.name, lapse);
    }

    /// The source table that its rows are of, while it has any that count.
    pub(crate) fn definition(&self) -> Option<&Arc<TableDef>> {
        let streaming = self.feed.as_ref().map(|feed| feed.table.definition());
        streaming.or(self.state().covered().map(|covered| &covered.definition))
    }

    /// As [`TargetTable::definition`], once it has taken any columns that are coming.
    pub(crate) fn next_definition(&self) -> Option<&Arc<TableDef>> {
        let upcoming = self.feed.as_ref().and_then(|feed| feed.upcoming.as_ref());
        upcoming.map(|upcoming| &upcoming.definition).or(self.definition())
    }

    /// The source table as the catalog, or else its retained WAL, has it.
    pub(crate) fn last_seen(&self) -> Option<&TableDef> {
        let retained = self.life.retained_wal().map(|hold| &*hold.covered.definition);
        self.described.as_ref().map(|table| &table.definition).or(retained)
    }

    pub(super) fn is_partitioned(&self) -> bool {
        self.last_seen().is_some_and(|table| matches!(table.storage, Storage::Partitioned(_)))
    }

    /// Whether the relation is a partition that had left before this transaction.
    #[inline]
    pub(crate) fn had_left(&self, relation: Oid, commit_start: Lsn) -> bool {
        let left_by = self.life.kept_partitions().get(&relation);
        let has_left = |it: &Leaving| {
            it.relations.contains(&relation) && !it.by.includes_commit_at(commit_start)
        };
        left_by.is_some_and(|lsn| !lsn.includes_commit_at(commit_start))
            || self.parts.leaving.iter().any(has_left)
                && self.last_seen().is_none_or(|it| partition(it, relation).is_none())
    }

    /// Starts a new spool, which must get all its changes from its retained WAL on.
    pub(crate) fn spool_retained_changes(&mut self, disk: &SpoolDisk) {
        self.spool = self.life.retained_wal().map(|hold| Spool::after(disk, hold.lsn));
    }

    /// Whether it is to be copied, and has no spool yet with the changes from its retained WAL.
    pub(crate) fn lacks_retained_changes(&self) -> bool {
        self.life.retained_wal().is_some()
            && self.state().copy_reason().is_some()
            && self.spool.is_none()
    }

    /// The table that the lake's rows are of, or those of its copy.
    pub(crate) fn stored_definition(&self) -> Option<&TableDef> {
        let retained = self.life.retained_wal().map(|hold| &hold.covered.definition);
        self.definition().or(retained).or(self.life.last_covered()).map(Arc::as_ref)
    }

    /// The definition whose columns keep their numbers, if it is a merged table.
    pub(crate) fn numbering(&self) -> Option<&TableDef> {
        let described = self.described.as_ref().map(|table| &table.definition);
        described.or(self.next_definition().map(Arc::as_ref)).or(self.stored_definition())
    }

    /// Its source, in the mode that it is published for.
    pub(crate) fn published_source(&self) -> Cow<'_, Wanted> {
        let mut source = Cow::Borrowed(&self.source);
        if let Some(mode) =
            self.life.retained_mode().filter(|&mode| mode != source.options.shaping.mode)
        {
            source.to_mut().options.shaping.mode = mode;
        }
        source
    }

    /// Those that the catalog is to be asked about. A target that refused a new mode still has its old one.
    pub(crate) fn operations(&self) -> Operations {
        Operations::of(self.life.retained_mode().unwrap_or(self.source.options.shaping.mode))
    }

    /// The relations whose changes are its own.
    pub(super) fn relations(&self) -> BTreeSet<Oid> {
        let mut tables: Vec<&TableDef> = Vec::from_iter(self.definition().map(|table| &**table));
        if tables.is_empty() {
            if !self.state().has_copy() && self.spool.is_none() && self.journal.is_none() {
                return BTreeSet::new();
            }
            let copied = self.copy.as_ref().map(|copy| &copy.table);
            tables.extend(self.described.iter().chain(copied).map(|table| &table.definition));
        }
        if !self.state().is_up_to_date() && !matches!(self.state(), State::Committing { .. }) {
            tables.extend(self.life.retained_wal().map(|hold| &*hold.covered.definition));
        }
        let kept = self.life.kept_partitions().keys().copied();
        // A mirror's copy has the outcome of whatever the partitions that are leaving have been sent.
        let needs_leaving = self.state().is_up_to_date()
            || self.life.retained_wal().is_some()
                && !matches!(self.state(), State::Committing { .. });
        let leaving = self
            .parts
            .leaving
            .iter()
            .filter(|_| needs_leaving)
            .flat_map(|it| it.relations.iter().copied());
        tables
            .into_iter()
            .flat_map(TableDef::relations)
            .chain(kept)
            .chain(leaving)
            .filter(|&oid| oid != MERGED)
            .collect()
    }

    fn has_vanished(&self) -> bool {
        matches!(self.state(), State::Resting(Rest::Skipped { reason }) if reason == VANISHED)
    }

    pub(crate) fn can_be_forgotten(&self) -> bool {
        self.has_vanished() && self.life.retained_wal().is_none()
    }

    /// None for a table that vanished before it was ever copied, which leaves no trace.
    pub(crate) fn record(&self) -> Option<TargetRecord> {
        (self.contents.version.is_some() || !self.has_vanished())
            .then(|| self.record_as(self.life.status()))
    }

    pub(crate) fn record_as(&self, status: Status) -> TargetRecord {
        let (life, contents) = (&self.life, &self.contents);
        TargetRecord {
            name: self.source.name.clone(),
            version: contents.version,
            rows: contents.rows,
            written_at: None,
            rescued_values: contents.rescued_values,
            vacuum_due: contents.vacuum_due,
            kept_partitions: life.kept_partitions().clone(),
            hidden: self.hidden.clone(),
            last_covered: life.last_covered().filter(|_| !life.state().is_up_to_date()).cloned(),
            retained: Retained {
                hold: life.retained_wal().cloned(),
                consent: life.consent(),
                lapses: contents.lapses.clone(),
                earlier_lapses: contents.earlier_lapses,
                keep_ms: contents.keep_ms,
                expiry_due: contents.expiry_due,
                late_rows: contents.late_rows,
            },
            semantics: self.semantics.clone(),
            earlier: self.earlier.clone(),
            parts: self.parts.clone(),
            copied: self.copied,
            status,
        }
    }
}
