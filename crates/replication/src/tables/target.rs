//! One target: its life cycle, and what each state of that needs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;
use waldelta_model::{Lsn, Oid, Partition, Semantics, Storage, TableDef, Target};
use waldelta_state::{ColumnRange, Hidden, Lapse, Retained, Status, TargetRecord};
use waldelta_wal_reader::{Operations, Table};
use waldelta_writer::Destination;

use super::contents::Contents;
use super::feed::{Feed, Intake};
use crate::copy::{Copied, CopiedRows, CopyId, CopyRequest};
use crate::error::backoff;
use crate::lifecycle::{Effect, Event, Facts, Lifecycle, Rest, State, VANISHED, step};
use crate::monitor::Counters;
use crate::selection::Wanted;
use crate::spool::{Spool, SpoolDisk};

/// A copy of the target, or of a range of it. Dropping it cancels the copy.
pub(crate) struct CopyAttempt {
    pub(crate) id: Uuid,
    /// The table as it was when spooling began.
    pub(crate) table: Arc<Table>,
    /// None while it runs. Only the copy of a range keeps its failure here.
    pub(crate) result: Option<Result<Box<Copied>, String>>,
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
    /// Attached partitions, and an LSN by which they were. Only Postgres 14 needs it.
    pub(crate) attached_by: Option<(Vec<Partition>, Lsn)>,
    pub(crate) contents: Contents,
    pub(crate) copy: Option<CopyAttempt>,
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
            attached_by: None,
            contents: Contents::default(),
            copy: None,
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
        Self { hidden, semantics, contents, life, ..self }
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
    pub(crate) fn start_copy(
        &mut self,
        range: Option<ColumnRange>,
        disk: &SpoolDisk,
    ) -> Option<CopyRequest> {
        let (table, id, cancelled) =
            (self.described.clone()?, Uuid::new_v4(), CancellationToken::new());
        let (oid, hold) = (table.definition.oid, self.life.retained_wal().cloned());
        self.spool.get_or_insert_with(|| Spool::for_copy(disk));
        self.copy =
            Some(CopyAttempt { id, table, result: None, _cancel: cancelled.clone().drop_guard() });
        let retained = hold.as_ref().map(|hold| &hold.covered.definition);
        Some(CopyRequest {
            id: CopyId { target: self.target.clone(), attempt: id },
            oid,
            name: self.source.name.clone(),
            options: self.source.options.clone(),
            hidden: self.hidden.clone(),
            last_covered: retained.or(self.life.last_covered()).cloned(),
            hold,
            consent: self.life.consent(),
            range,
            destination: self.destination.clone(),
            cancelled,
        })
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

    /// The source table as the catalog, or else its retained WAL, has it.
    pub(crate) fn last_seen(&self) -> Option<&TableDef> {
        let retained = self.life.retained_wal().map(|hold| &*hold.covered.definition);
        self.described.as_ref().map(|table| &table.definition).or(retained)
    }

    pub(super) fn is_partitioned(&self) -> bool {
        self.last_seen().is_some_and(|table| matches!(table.storage, Storage::Partitioned(_)))
    }

    /// Whether the relation is a kept partition that had left before this transaction.
    #[inline]
    pub(crate) fn had_left(&self, relation: Oid, commit_start: Lsn) -> bool {
        let left_by = self.life.kept_partitions().get(&relation);
        left_by.is_some_and(|lsn| !lsn.includes_commit_at(commit_start))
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

    /// Those that the catalog is to be asked about. A target that refused a new mode still has its old one.
    pub(crate) fn operations(&self) -> Operations {
        Operations::of(self.life.retained_mode().unwrap_or(self.source.options.shaping.mode))
    }

    /// The relations whose changes are its own.
    pub(super) fn relations(&self) -> BTreeSet<Oid> {
        let mut tables: Vec<&TableDef> = Vec::from_iter(self.definition().map(|table| &**table));
        if tables.is_empty() {
            if !self.state().has_copy() && self.spool.is_none() {
                return BTreeSet::new();
            }
            let copied = self.copy.as_ref().map(|copy| &copy.table);
            tables.extend(self.described.iter().chain(copied).map(|table| &table.definition));
        }
        if !self.state().is_up_to_date() && !matches!(self.state(), State::Committing { .. }) {
            tables.extend(self.life.retained_wal().map(|hold| &*hold.covered.definition));
        }
        let kept = self.life.kept_partitions().keys().copied();
        tables.into_iter().flat_map(TableDef::relations).chain(kept).collect()
    }

    /// None for a table that vanished before it was ever copied, which leaves no trace.
    pub(crate) fn record(&self) -> Option<TargetRecord> {
        let has_vanished =
            matches!(self.state(), State::Resting(Rest::Skipped { reason }) if reason == VANISHED);
        (self.contents.version.is_some() || !has_vanished)
            .then(|| self.record_as(self.life.status()))
    }

    pub(crate) fn record_as(&self, status: Status) -> TargetRecord {
        let (life, contents) = (&self.life, &self.contents);
        TargetRecord {
            name: self.source.name.clone(),
            version: contents.version,
            rows: contents.rows,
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
            status,
        }
    }
}
