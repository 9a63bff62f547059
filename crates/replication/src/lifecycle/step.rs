//! The transitions.

use std::sync::Arc;

use waldelta_model::{Mode, OnSchemaChange, TableDef};
use waldelta_state::{Consent, Covered, Hold, Retry};
use waldelta_wal_reader::Unfit;
use waldelta_writer::WriterError;

use super::{
    Attempts, Effect, Event, Facts, Lifecycle, Remedy, Rest, State, stopped_by_schema_change,
    would_discard_partitions,
};
use crate::fingerprint::{Verdict, compare};

/// Copies in a row that DDL may make obsolete, and that may give way to a lock, before the table fails.
const MOST_OBSOLETE_COPIES: u32 = 10;
const MOST_GIVING_WAY: u32 = 5;
/// Commits in a row that may fail before a finished copy is given up, in case its files are at fault.
const MOST_RETRIES_OF_ONE_COPY: u32 = 20;

/// An event that cannot happen in the present state changes nothing.
pub(crate) fn step(life: Lifecycle, event: Event, facts: Facts<'_>) -> (Lifecycle, Vec<Effect>) {
    let mut transition = Transition { life, facts, effects: Vec::new() };
    transition.on(event);
    (transition.life, transition.effects)
}

struct Transition<'a> {
    life: Lifecycle,
    facts: Facts<'a>,
    effects: Vec<Effect>,
}

impl Transition<'_> {
    fn on(&mut self, event: Event) {
        use State::*;
        match (event, self.life.state.clone()) {
            (
                Event::Resumed { is_restart, has_other_source, has_same_options, takes_new_tables },
                _,
            ) => self.resume(is_restart, has_other_source, has_same_options, takes_new_tables),
            (Event::Disconnected, Replaying { reason } | Committing { reason }) => {
                self.enter(Copied { reason })
            }
            (Event::Ignored, Waiting { .. }) => self.enter(Resting(Rest::Ignored)),

            (Event::Seen(definition), _) => self.seen(&definition),
            (Event::Unfit(unfit), _) => self.unfit(unfit),
            (Event::SchemaChanged(reason), state)
                if state.is_up_to_date() && self.stops_on_ddl() =>
            {
                self.fail(stopped_by_schema_change(&reason), Retry::WhenRebuildsAreAllowed)
            }
            (Event::SchemaChanged(reason) | Event::NeedsRebuild(reason), _) => {
                self.obsolete(reason)
            }
            (Event::Redefined(definition), _) => {
                self.amend(|covered| covered.definition = definition)
            }
            (Event::Repartitioned(storage), _) => self.amend(|covered| {
                if covered.definition.storage != storage {
                    Arc::make_mut(&mut covered.definition).storage = storage
                }
            }),
            (Event::PartitionsLeft(partitions, by), _) => {
                for oid in partitions {
                    self.life.kept_partitions.entry(oid).or_insert(by);
                }
            }
            (Event::PartitionsReturned(partitions), _) => {
                self.life.kept_partitions.retain(|oid, _| !partitions.contains(oid))
            }

            (Event::CopyStarted, Waiting { reason }) => self.enter(Copying { reason }),
            (Event::CopyAdvanced, Copying { .. }) => self.life.attempts = Attempts::default(),
            (Event::CopyYielded, Copying { reason }) => self.enter(Waiting { reason }),
            (Event::CopyRead, Copying { reason }) => self.enter(Copied { reason }),
            (Event::CopyStaged, Copied { reason }) => self.enter(Replaying { reason }),
            (Event::CaughtUp, Replaying { reason }) => self.enter(Committing { reason }),
            (Event::CopyGaveWay(reason), Copying { .. }) => self.give_way(reason),
            (Event::CopyLost(reason), state) if state.copy_reason().is_some() => {
                self.copy_again(reason)
            }

            (Event::Opened(position), _) => self.amend(|covered| covered.position = position),
            (Event::Committed(covered), Committing { .. }) => self.commit_copy(covered),
            (Event::Committed(covered), Streaming(_) | Draining { .. }) => {
                self.life.retained_wal = None;
                self.amend(|known| *known = covered);
            }
            (Event::WriteFailed(remedy, reason), state) if state.is_active() => {
                self.write_failed(remedy, reason)
            }
            // For `append`, a partition that has left matters only while its changes may still come.
            (Event::Checkpointed, Streaming(covered))
                if covered.shaping.mode == Mode::Append && self.life.retained_wal.is_none() =>
            {
                self.life.kept_partitions.retain(|_, left_by| *left_by > self.facts.checkpoint)
            }

            (Event::Doubted, state) => {
                if state.has_copy() && self.trusts_retained_wal() {
                    self.rebuild("it may lack rows that its copy did not look for".into());
                }
                self.doubt()
            }
            (Event::Failed(reason, retry), _) => self.fail(reason, retry),
            (Event::Resync { discards_history, is_named }, _) => {
                self.resync(discards_history, is_named)
            }
            (Event::RowsGivenUp, Resting(_)) if self.life.retained_wal.is_none() => {
                (self.life.consent, self.life.last_covered) = (Some(Consent::DiscardHistory), None);
                self.life.kept_partitions.clear();
            }
            (Event::WalReleased, state) if !state.is_up_to_date() => self.release_wal(),
            (Event::DrainStarted(until), Resting(then)) if self.life.can_drain() => {
                if let Some(covered) = self.life.retained_wal.as_ref().map(|it| it.covered.clone())
                {
                    self.enter(Draining { covered: self.resumed(covered), until, then });
                }
            }
            (Event::Drained, Draining { then, .. }) => {
                // It has all its changes, so it has no use for the WAL.
                (self.life.state, self.life.retained_wal) = (Resting(then), None);
            }
            _ => {}
        }
    }

    fn mode(&self) -> Mode {
        self.facts.options.shaping.mode
    }

    fn stops_on_ddl(&self) -> bool {
        self.facts.options.on_schema_change == OnSchemaChange::Stop
    }

    /// A target that stops being up to date retains the WAL, if no copy could make up for its changes.
    fn enter(&mut self, state: State) {
        let left = std::mem::replace(&mut self.life.state, state);
        let Some(covered) = left.covered().filter(|_| !self.life.state.is_up_to_date()) else {
            return;
        };
        if covered.shaping.mode.retains() {
            let (lsn, covered) = (self.facts.checkpoint, covered.clone());
            let hold = Hold { lsn, covered, needs_copy: false, may_lack_rows: false };
            self.life.retained_wal.get_or_insert(hold);
        } else {
            self.life.last_covered = Some(covered.definition.clone());
        }
    }

    fn amend(&mut self, change: impl FnOnce(&mut Covered)) {
        if let State::Streaming(covered) | State::Draining { covered, .. } = &mut self.life.state {
            change(covered);
        }
    }

    fn resumed(&self, covered: Covered) -> Covered {
        Covered { stalled: None, shaping: self.facts.options.shaping.clone(), ..covered }
    }

    fn fail(&mut self, reason: String, retry: Retry) {
        if !matches!(&self.life.state, State::Resting(Rest::Failed { reason: known, .. }) if *known == reason)
        {
            self.effects.push(Effect::Failing(reason.clone()));
        }
        self.enter(State::Resting(Rest::Failed { reason, retry }));
    }

    fn skip(&mut self, reason: String) {
        let skipped = State::Resting(Rest::Skipped { reason: reason.clone() });
        if self.life.state != skipped {
            self.effects.push(Effect::Skipping(reason));
        }
        self.enter(skipped);
    }

    /// Queues a copy, unless that would discard the rows of kept partitions.
    fn rebuild(&mut self, reason: String) {
        if !self.life.kept_partitions.is_empty() && !self.mode().retains() {
            return self.fail(would_discard_partitions(&reason), Retry::Never);
        }
        let attempts = self.life.attempts.all();
        if self.facts.is_in_lake || attempts > 0 {
            self.effects.push(Effect::Rebuilding(reason.clone()));
        }
        self.effects.push(Effect::Pause(attempts));
        self.enter(State::Waiting { reason });
        if let Some(hold) = &mut self.life.retained_wal {
            hold.needs_copy = true;
        }
    }

    /// The lake's rows, or those of the copy that is under way, are no longer right.
    fn obsolete(&mut self, reason: String) {
        self.life.attempts.obsolete += u32::from(self.life.state.has_copy());
        if self.life.attempts.obsolete < MOST_OBSOLETE_COPIES {
            return self.rebuild(reason);
        }
        let reason = format!(
            "{MOST_OBSOLETE_COPIES} copies in a row were obsolete before they landed, the last because {reason}. \
             Run `waldelta resync` when the table is not being altered"
        );
        self.fail(reason, Retry::OnRestart);
    }

    fn copy_again(&mut self, reason: String) {
        self.life.attempts.faults += 1;
        self.effects.push(Effect::Retrying(reason.clone()));
        self.rebuild(reason);
    }

    fn give_way(&mut self, reason: String) {
        self.life.attempts.gave_way += 1;
        self.effects.push(Effect::GivingWay(reason.clone()));
        if self.life.attempts.gave_way < MOST_GIVING_WAY {
            return self.rebuild(reason);
        }
        let reason = format!(
            "its copy gave way to a lock {MOST_GIVING_WAY} times in a row. Run `waldelta resync` when no DDL \
             runs on it, or copy from a standby with source.copy_url"
        );
        self.fail(reason, Retry::OnRestart);
    }

    fn commit_copy(&mut self, covered: Covered) {
        self.enter(State::Streaming(covered));
        let life = &mut self.life;
        (life.attempts, life.consent, life.retained_wal) = (Attempts::default(), None, None);
        if !matches!(self.facts.options.shaping.mode, Mode::Mirror | Mode::Append) {
            // The copy has ended the rows of the partitions that were kept.
            life.kept_partitions.clear();
        }
    }

    fn write_failed(&mut self, remedy: Remedy, reason: String) {
        let may_keep_copy =
            !(self.life.attempts.faults + 1).is_multiple_of(MOST_RETRIES_OF_ONE_COPY);
        match (remedy, self.life.state.clone()) {
            (Remedy::Rebuild, _) if self.life.has_ended => self.fail(reason, Retry::Never),
            (Remedy::Rebuild, _) => self.obsolete(reason),
            (Remedy::Fail(retry), _) => self.fail(reason, retry),
            (Remedy::Replay, State::Stalled(_)) => {}
            (Remedy::Replay, State::Streaming(covered) | State::Draining { covered, .. }) => {
                self.effects.push(Effect::Stalling(reason.clone()));
                self.enter(State::Stalled(Covered { stalled: Some(reason), ..covered }));
            }
            (
                Remedy::Replay,
                State::Copied { .. } | State::Replaying { .. } | State::Committing { .. },
            ) if may_keep_copy => {
                self.life.attempts.faults += 1;
                let pause = Effect::Pause(self.life.attempts.all());
                self.effects.extend([Effect::Retrying(reason.clone()), pause]);
                self.enter(State::Copied { reason });
            }
            (Remedy::Replay, _) => self.copy_again(reason),
        }
    }

    /// Whether its copy may read no rows, since it is an `append` target that is known to lack none.
    fn trusts_retained_wal(&self) -> bool {
        self.life.retained_mode() == Some(Mode::Append)
            && self.life.retained_wal.as_ref().is_some_and(|hold| !hold.may_lack_rows)
    }

    fn doubt(&mut self) {
        if let Some(hold) = &mut self.life.retained_wal {
            (hold.needs_copy, hold.may_lack_rows) = (true, true);
        }
    }

    /// A copy that counted on the retained WAL is of no use without it.
    fn release_wal(&mut self) {
        if self.life.retained_wal.take().is_some() && self.life.state.has_copy() {
            self.rebuild("it let go of the slot".into());
        }
    }

    fn has_refused_mode(&self) -> bool {
        self.life.retained_mode().is_some_and(|stored| stored != self.mode())
    }

    fn resync(&mut self, discards_history: bool, is_named: bool) {
        if self.has_refused_mode() && !discards_history {
            return;
        }
        let discards = is_named || discards_history;
        if !self.mode().retains() && !self.life.kept_partitions.is_empty() {
            if discards {
                self.life.kept_partitions.clear();
            } else if self.life.state.is_up_to_date() {
                return;
            }
        }
        if is_named {
            self.effects.push(Effect::ForgetHiddenColumns);
        }
        match self.life.state {
            _ if discards_history => self.life.consent = Some(Consent::DiscardHistory),
            State::Resting(Rest::Failed { retry: Retry::WithMissingRows, .. }) if is_named => {
                self.life.consent = Some(Consent::MissingRows)
            }
            _ => {}
        }
        self.life.attempts = Attempts::default();
        self.rebuild("resync was asked for".into());
        self.doubt();
        if discards {
            self.life.last_covered = None;
        }
        if discards_history {
            self.life.retained_wal = None;
        }
    }

    fn seen(&mut self, definition: &Arc<TableDef>) {
        self.life.has_ended = false;
        match &self.life.state {
            State::Resting(Rest::Failed { retry, .. }) if *retry != Retry::WhenMended => {}
            State::Resting(Rest::Ignored) => {}
            _ if self.facts.options.paused => self.skip("it is paused in the configuration".into()),
            State::Draining { .. } => self.rebuild("it can be replicated again".into()),
            State::Resting(_) => {
                let last = self.life.last_covered.as_ref().filter(|_| self.stops_on_ddl());
                match last.map(|last| compare(last, definition, self.mode())) {
                    Some(Verdict::Altered(reason)) => {
                        self.fail(stopped_by_schema_change(&reason), Retry::WhenRebuildsAreAllowed)
                    }
                    _ => self.rebuild("it can be replicated now".into()),
                }
            }
            _ => {}
        }
    }

    /// A target that waits for an operator, is ignored, or is draining stays as it is.
    fn unfit(&mut self, unfit: Unfit) {
        use Retry::{Never, WhenRebuildsAreAllowed, WithMissingRows};
        self.life.has_ended = matches!(unfit, Unfit::Unsupported(_));
        match (unfit, &self.life.state) {
            _ if self.has_refused_mode() => {}
            (_, State::Draining { .. } | State::Resting(Rest::Ignored)) => {}
            (
                _,
                State::Resting(Rest::Failed {
                    retry: Never | WithMissingRows | WhenRebuildsAreAllowed,
                    ..
                }),
            ) => {}
            (Unfit::Unsupported(reason), _) if !self.facts.is_named => self.skip(reason),
            // Nobody has asked for this very table, and no reader is left with stale rows.
            (Unfit::Forbidden(reason), _) if !self.facts.is_named && !self.facts.is_in_lake => {
                self.skip(reason)
            }
            (Unfit::Unsupported(reason) | Unfit::Forbidden(reason) | Unfit::Blocked(reason), _) => {
                self.fail(reason, Retry::WhenMended)
            }
        }
    }

    fn resume(
        &mut self,
        is_restart: bool,
        has_other_source: bool,
        has_same_options: bool,
        takes_new_tables: bool,
    ) {
        let covered = self.life.state.covered().cloned();
        let stored = self.life.retained_mode().or(covered.as_ref().map(|it| it.shaping.mode));
        if let Some(stored) = stored.filter(|&stored| stored.retains() && stored != self.mode()) {
            let error =
                WriterError::WouldDiscard { stored: stored.name(), wanted: self.mode().name() };
            return self.fail(error.to_string(), Retry::OnRestart);
        }
        if has_other_source {
            return self.rebuild("its target now has another source table".into());
        }
        // A target that needs no copy goes on from its retained WAL, and meets any lasting fault again.
        let hold = self.life.retained_wal.clone().filter(|hold| is_restart && !hold.needs_copy);
        match (covered.or(hold.map(|hold| hold.covered)), self.life.state.clone()) {
            (Some(_), _) if !has_same_options => self.rebuild("its options changed".into()),
            (Some(covered), _) => self.enter(State::Streaming(self.resumed(covered))),
            (_, State::Waiting { reason }) => self.rebuild(reason),
            (_, State::Resting(Rest::Failed { retry: Retry::OnRestart, .. })) if is_restart => {
                self.rebuild("it had failed".into())
            }
            (_, State::Resting(Rest::Failed { retry: Retry::WhenRebuildsAreAllowed, .. }))
                if !self.stops_on_ddl() =>
            {
                self.rebuild("its schema changed".into())
            }
            (_, State::Resting(Rest::Ignored)) if self.facts.is_named || takes_new_tables => {
                self.enter(Lifecycle::default().state)
            }
            _ => {}
        }
    }
}
