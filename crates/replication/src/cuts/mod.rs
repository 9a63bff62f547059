//! Cuts: one version of each of a set of tables, all of them the source's at the end of one batch.
//!
//! Each table knows which of its versions was right at which batch, so any batch gives a cut of the tables
//! that have committed it. DDL can change rows without a word in the stream, so the cut counts only once a
//! catalog poll that started after the batch has left those tables as they were. Until then it is a
//! *candidate*. A cut is *complete* if it has every table that is replicated, and else *partial*.

mod recorder;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Cut, CutId, Request};

pub(crate) use self::recorder::Recorder;
use crate::catalog::PollNumber;
use crate::lifecycle::BatchNumber;
use crate::tables::{Group, TableId, Tables};

/// A table that takes longer to commit a batch is left out of a partial cut.
const WAIT_FOR_SLOW_TABLES: Duration = Duration::from_millis(250);
/// A partial cut that somebody waits for is looked at again after twice as long, and so on up to this.
const LONGEST_WAIT: Duration = Duration::from_secs(64);

/// Why a batch is to become a cut.
#[derive(Debug)]
pub(crate) enum Purpose {
    /// So that `cut --at` finds one. Any batch may, if a poll follows it.
    Record,
    /// Somebody waits for a complete cut.
    Complete,
    /// Somebody waits for a cut of some tables. These are not to be in it.
    Partial(BTreeSet<TableId>),
    /// `verify` waits for the versions at its snapshot.
    Pin(Request),
}

#[derive(Debug)]
struct Candidate {
    batch: BatchNumber,
    id: CutId,
    purpose: Purpose,
    /// Whether every table that had changes was given a commit for this very batch.
    is_exact: bool,
    /// The first poll that starts after it.
    poll: PollNumber,
    /// When to make do with the tables that have committed. None once that has been done.
    patience_ends: Option<Instant>,
    /// How long the wait for `patience_ends` is.
    patience: Duration,
    /// How many tables its last verdict had.
    announced: Option<usize>,
}

/// What has become of a candidate.
pub(crate) enum Verdict {
    Complete { cut: Cut, is_awaited: bool },
    Partial { cut: Cut, is_awaited: bool },
    Pinned(Request, BTreeMap<Target, u64>),
}

#[derive(Default)]
pub(crate) struct Cuts {
    /// The batch that the next poll will confirm.
    next: Option<Candidate>,
    /// Oldest first.
    pending: VecDeque<Candidate>,
    newest_batch: BatchNumber,
    wants_complete: bool,
    wants_partial: bool,
}

impl Cuts {
    /// Asks for a complete cut, as soon as there can be one.
    pub(crate) fn want_complete(&mut self) {
        self.wants_complete = true;
    }

    /// Asks for a cut of whichever tables can be in one now.
    pub(crate) fn want_partial(&mut self) {
        self.wants_partial = true;
    }

    pub(crate) fn is_partial_wanted(&self) -> bool {
        self.wants_partial
    }

    /// Whether a complete cut is wanted, and no batch is on its way to becoming one.
    pub(crate) fn is_complete_wanted(&self) -> bool {
        self.wants_complete
            && !self.pending.iter().any(|it| matches!(it.purpose, Purpose::Complete))
    }

    /// Whether the batch that the next poll confirms can give a complete cut.
    pub(crate) fn has_exact_candidate(&self) -> bool {
        self.next.as_ref().is_some_and(|next| next.is_exact)
    }

    /// No candidate is older than this.
    pub(crate) fn horizon(&self) -> BatchNumber {
        self.pending.iter().chain(&self.next).map(|it| it.batch).min().unwrap_or(self.newest_batch)
    }

    /// `poll` is the next one to start. Unless the purpose is to record, the caller must have it start soon.
    pub(crate) fn note_batch(
        &mut self,
        batch: BatchNumber,
        id: CutId,
        is_exact: bool,
        purpose: Purpose,
        poll: PollNumber,
    ) {
        self.newest_batch = batch;
        let (patience, announced) = (WAIT_FOR_SLOW_TABLES, None);
        let patience_ends = Some(Instant::now() + patience);
        let candidate =
            Candidate { batch, id, purpose, is_exact, poll, patience_ends, patience, announced };
        match candidate.purpose {
            Purpose::Record if !is_exact && self.has_exact_candidate() => return,
            Purpose::Record => return self.next = Some(candidate),
            Purpose::Complete => self.wants_complete = false,
            Purpose::Partial(_) => self.wants_partial = false,
            Purpose::Pin(_) => {}
        }
        // An older batch must not be recorded after this one.
        self.next = None;
        self.pending.push_back(candidate);
    }

    pub(crate) fn note_poll(&mut self, poll: PollNumber) {
        self.pending.extend(self.next.take().map(|next| Candidate { poll, ..next }));
    }

    /// Until when a save of the checkpoint is to wait, so that it can have the cut that somebody waits for.
    pub(crate) fn is_expected_until(&self) -> Option<Instant> {
        self.pending.iter().find(|it| matches!(it.purpose, Purpose::Complete))?.patience_ends
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.pending.iter().filter_map(|candidate| candidate.patience_ends).min()
    }

    /// Judges the candidates that the polls up to `settled` have confirmed.
    pub(crate) fn judge(&mut self, tables: &Tables, settled: PollNumber) -> Vec<Verdict> {
        let (mut verdicts, now) = (Vec::new(), Instant::now());
        for mut candidate in std::mem::take(&mut self.pending) {
            let is_owed = tables.oldest_debt().is_some_and(|batch| batch <= candidate.batch);
            if candidate.poll > settled {
                self.pending.push_back(candidate);
            } else if !is_owed {
                let is_wanted = matches!(candidate.purpose, Purpose::Complete);
                let verdict = candidate.conclude(tables);
                self.wants_complete |=
                    is_wanted && !matches!(verdict, Some(Verdict::Complete { .. }));
                verdicts.extend(verdict);
            } else {
                if candidate.patience_ends.take_if(|end| *end <= now).is_some() {
                    verdicts.extend(candidate.make_do(tables, now));
                }
                // One at a time waits for the slow tables, since each keeps their old versions in mind.
                let goes_on = match candidate.purpose {
                    Purpose::Complete | Purpose::Pin(_) => true,
                    _ => {
                        candidate.patience_ends.is_some()
                            || candidate.is_exact && self.pending.is_empty()
                    }
                };
                self.pending.extend(goes_on.then_some(candidate));
            }
        }
        verdicts
    }
}

impl Candidate {
    /// The tables that are in it, and whether those are all that are replicated.
    fn versions(&self, tables: &Tables) -> (BTreeMap<Target, u64>, bool) {
        let mut is_complete = true;
        let versions = tables.iter().filter_map(|(id, table)| {
            let is_withheld =
                matches!(&self.purpose, Purpose::Partial(withheld) if withheld.contains(&id));
            let is_draining = tables.group(Group::Draining).contains(&id);
            let feed = table
                .feed
                .as_ref()
                .filter(|_| table.state().is_up_to_date() && !is_withheld && !is_draining);
            let version = feed.and_then(|feed| feed.progress.version_at(self.batch, self.id.lsn));
            is_complete &= version.is_some() || !table.state().is_active() && !is_draining;
            Some((table.target.clone(), version?))
        });
        (versions.collect(), is_complete)
    }

    fn partial(&self, versions: BTreeMap<Target, u64>) -> Option<Verdict> {
        let is_awaited = matches!(self.purpose, Purpose::Partial(_));
        let is_useful =
            is_awaited || !versions.is_empty() && matches!(self.purpose, Purpose::Record);
        is_useful.then_some(Verdict::Partial { cut: Cut { id: self.id, versions }, is_awaited })
    }

    /// The cut of the tables that have committed so far, if those are more than last time. Who waits may
    /// want just the table that is slow, which no newer batch would have any sooner.
    fn make_do(&mut self, tables: &Tables, now: Instant) -> Option<Verdict> {
        self.patience *= 2;
        if matches!(self.purpose, Purpose::Partial(_)) && self.patience <= LONGEST_WAIT {
            self.patience_ends = Some(now + self.patience);
        }
        let versions = self.versions(tables).0;
        let has_grown = self.announced.replace(versions.len()) < Some(versions.len());
        self.partial(versions).filter(|_| has_grown)
    }

    fn conclude(self, tables: &Tables) -> Option<Verdict> {
        let (versions, is_complete) = self.versions(tables);
        match self.purpose {
            Purpose::Pin(request) => Some(Verdict::Pinned(request, versions)),
            _ if is_complete => {
                let is_awaited = !matches!(self.purpose, Purpose::Record);
                Some(Verdict::Complete { cut: Cut { id: self.id, versions }, is_awaited })
            }
            _ => self.partial(versions),
        }
    }
}

/// A cut is dated by its last transaction, or by the newest copy, which brings changes that the stream never had.
pub(crate) fn cut_id(epoch: u32, lsn: Lsn, last_commit: Option<i64>, copied_at: i64) -> CutId {
    CutId { epoch, lsn, time: last_commit.unwrap_or(0).max(copied_at) }
}
