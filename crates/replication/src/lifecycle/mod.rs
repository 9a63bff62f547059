//! A target's life cycle, as one pure function: [`step`].
//!
//! ```text
//! Waiting ─► Copying ─► Copied ─► Replaying ─► Committing ─► Streaming ◄─► Stalled
//!    ▲                    ▲           │             │            │
//!    │                    └───────────┴─────────────┘            ▼
//!    │                       a failed write                   Resting ◄─► Draining
//!    └──────────────── from any state, for a rebuild ────────────┘
//! ```
//!
//! Any state can also lead to `Resting`.
//!
//! The checkpoint never claims changes that a target missed. It says that a target is up to date only
//! while that is `Streaming`, `Stalled` or `Draining`. In any other state the target's changes may be
//! discarded, because a copy at a later snapshot has their outcome.
//!
//! No copy brings back what a target that retains rows has missed. So such a target *retains the WAL*
//! from the checkpoint on, in the same step in which it stops being up to date. Its next commit, which
//! has all the changes since then, lets the WAL go again.

mod event;
#[cfg(test)]
mod model_test;
mod progress;
mod step;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use waldelta_model::{Lsn, Mode, Oid, TableDef};
use waldelta_state::{Consent, Covered, Hold, Retry, Status, TargetRecord};

pub(crate) use self::event::{Effect, Event, Facts, Remedy};
pub(crate) use self::progress::{BatchNumber, Progress};
pub(crate) use self::step::step;

pub const VANISHED: &str = "it no longer exists in the source; its data stays in the lake";

pub fn would_discard_partitions(reason: &str) -> String {
    format!(
        "it needs a rebuild ({reason}), which would discard the rows of the partitions that it kept. Save them if you \
         need them, and run `waldelta resync` on it"
    )
}

pub fn stopped_by_schema_change(reason: &str) -> String {
    format!("{reason}, and on_schema_change is \"stop\". Run `waldelta resync` to rebuild it")
}

/// In the first five, `reason` says why the target is being copied.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum State {
    /// It waits until its table is published, and for its turn to be copied.
    Waiting {
        reason: String,
    },
    /// Its rows are being read, and its changes go to a spool.
    Copying {
        reason: String,
    },
    /// Its rows are in files that no commit names. It comes back here if writing fails, so that the
    /// source is not read again.
    Copied {
        reason: String,
    },
    /// The copy and the spooled changes are being staged.
    Replaying {
        reason: String,
    },
    /// It has caught up, and takes its changes from the stream. The next batch commits the copy.
    Committing {
        reason: String,
    },
    Streaming(Covered),
    /// Writing to it has failed. The checkpoint stays where it is until the stream is read again.
    Stalled(Covered),
    /// Its table has gone, and its last changes are being recorded from the retained WAL.
    Draining {
        covered: Covered,
        until: Lsn,
        then: Rest,
    },
    Resting(Rest),
}

/// Why a target is not replicated.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Rest {
    Skipped {
        reason: String,
    },
    /// It appeared later, under `new_tables = "ignore"`.
    Ignored,
    Failed {
        reason: String,
        retry: Retry,
    },
}

impl State {
    /// The target as the checkpoint has it, if the checkpoint says that it is up to date.
    pub(crate) fn covered(&self) -> Option<&Covered> {
        match self {
            Self::Streaming(covered) | Self::Stalled(covered) | Self::Draining { covered, .. } => {
                Some(covered)
            }
            _ => None,
        }
    }

    pub(crate) fn is_up_to_date(&self) -> bool {
        self.covered().is_some()
    }

    /// Why it is being copied, if it is.
    pub(crate) fn copy_reason(&self) -> Option<&str> {
        match self {
            Self::Waiting { reason }
            | Self::Copying { reason }
            | Self::Copied { reason }
            | Self::Replaying { reason }
            | Self::Committing { reason } => Some(reason),
            _ => None,
        }
    }

    /// Whether it is being replicated, or about to be.
    pub(crate) fn is_active(&self) -> bool {
        !matches!(self, Self::Resting(_))
    }

    /// Whether a copy of it has begun, and is not yet committed.
    pub(crate) fn has_copy(&self) -> bool {
        self.copy_reason().is_some() && !matches!(self, Self::Waiting { .. })
    }

    /// Whether changes are applied to it, from the stream or from its spool.
    pub(crate) fn takes_changes(&self) -> bool {
        matches!(
            self,
            Self::Replaying { .. }
                | Self::Committing { .. }
                | Self::Streaming(_)
                | Self::Draining { .. }
        )
    }

    pub(crate) fn stall_reason(&self) -> Option<&str> {
        self.covered()?.stalled.as_deref()
    }
}

/// Attempts in a row at a copy that did not end in a commit, by their cause.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Attempts {
    pub(crate) faults: u32,
    gave_way: u32,
    /// Overtaken by DDL.
    obsolete: u32,
}

impl Attempts {
    pub(crate) fn all(self) -> u32 {
        self.faults + self.gave_way + self.obsolete
    }
}

/// All that decides what becomes of a target. Only [`step`] changes it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lifecycle {
    state: State,
    retained_wal: Option<Hold>,
    consent: Option<Consent>,
    attempts: Attempts,
    /// What a mirror's rows were of when it was last up to date, unless an operator has given them up.
    last_covered: Option<Arc<TableDef>>,
    /// Partitions that have left the table while the lake kept their rows, and an LSN by which each had.
    kept_partitions: BTreeMap<Oid, Lsn>,
    /// Whether its table has gone or must not be published, so that no more changes will come.
    has_ended: bool,
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self {
            state: State::Waiting { reason: "it is new".into() },
            retained_wal: None,
            consent: None,
            attempts: Attempts::default(),
            last_covered: None,
            kept_partitions: BTreeMap::new(),
            has_ended: false,
        }
    }
}

impl Lifecycle {
    /// As the checkpoint has it. [`Event::Resumed`] decides how it goes on.
    pub(crate) fn stored(record: &TargetRecord) -> Self {
        let state = match record.status.clone() {
            Status::Streaming(covered) => State::Streaming(Covered { stalled: None, ..covered }),
            Status::Copying { reason } => State::Waiting { reason },
            Status::Skipped { reason } => State::Resting(Rest::Skipped { reason }),
            Status::Ignored => State::Resting(Rest::Ignored),
            Status::Failed { reason, retry } => State::Resting(Rest::Failed { reason, retry }),
        };
        Self {
            state,
            retained_wal: record.retained.hold.clone(),
            consent: record.retained.consent,
            last_covered: record.last_covered.clone(),
            kept_partitions: record.kept_partitions.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn status(&self) -> Status {
        match self.state.clone() {
            State::Waiting { reason }
            | State::Copying { reason }
            | State::Copied { reason }
            | State::Replaying { reason }
            | State::Committing { reason } => Status::Copying { reason },
            State::Streaming(covered)
            | State::Stalled(covered)
            | State::Draining { covered, .. } => Status::Streaming(covered),
            State::Resting(Rest::Skipped { reason }) => Status::Skipped { reason },
            State::Resting(Rest::Ignored) => Status::Ignored,
            State::Resting(Rest::Failed { reason, retry }) => Status::Failed { reason, retry },
        }
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    pub(crate) fn retained_wal(&self) -> Option<&Hold> {
        self.retained_wal.as_ref()
    }

    pub(crate) fn consent(&self) -> Option<Consent> {
        self.consent
    }

    pub(crate) fn attempts(&self) -> Attempts {
        self.attempts
    }

    pub(crate) fn last_covered(&self) -> Option<&Arc<TableDef>> {
        self.last_covered.as_ref()
    }

    pub(crate) fn kept_partitions(&self) -> &BTreeMap<Oid, Lsn> {
        &self.kept_partitions
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The mode that the lake has, if the target retains WAL.
    pub(crate) fn retained_mode(&self) -> Option<Mode> {
        self.retained_wal.as_ref().map(|hold| hold.covered.shaping.mode)
    }

    /// Whether it rests, and only the changes in its retained WAL are still to be recorded.
    pub(crate) fn can_drain(&self) -> bool {
        use Retry::{WhenMended, WhenRebuildsAreAllowed, WithMissingRows};
        let is_writable = matches!(
            self.state,
            State::Resting(
                Rest::Skipped { .. }
                    | Rest::Failed {
                        retry: WhenMended | WhenRebuildsAreAllowed | WithMissingRows,
                        ..
                    }
            )
        );
        self.has_ended && self.retained_wal.is_some() && is_writable
    }

    /// Whether it retains WAL, and nothing suggests that it will soon use it.
    pub(crate) fn is_stuck(&self) -> bool {
        self.retained_wal.is_some()
            && match self.state {
                State::Waiting { .. } | State::Copied { .. } => self.attempts.all() >= 2,
                _ => !self.state.is_active(),
            }
    }
}
