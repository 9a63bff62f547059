//! One hold on the slot: the main loop, and the state that its parts share.
//!
//! ```text
//! stream ─► apply ─► open batch ─► flush: one Delta commit per table ─► checkpoint ─► confirm
//!              └───► spools ◄─ copies          refresh: the catalog      upkeep, requests
//! ```
//!
//! The loop alone changes this state. Flushes, copies and upkeep run beside it, and report back.

mod apply;
mod attached;
mod batch;
mod copies;
mod cuts;
mod deferred;
mod faults;
mod holds;
mod publish;
mod refresh;
mod requests;
mod restore;
mod slices;
mod upkeep;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waldelta_model::{Lsn, Oid, Target};
use waldelta_state::{Checkpoint, Request, Revision, Transaction};
use waldelta_wal_reader::{Publications, Server, Sql, Stream};
use waldelta_writer::Owner;

use self::apply::{Audit, KnownRelation};
use self::batch::{Batch, Flushed};
use self::deferred::Deferred;
use self::upkeep::Upkeep;
use crate::acquire::Acquired;
use crate::copy::CopyJob;
use crate::entry::{Entry, State};
use crate::selection::Selector;
use crate::service::Role;
use crate::spool::Commit;
use crate::{Error, Gap, Pipeline};

pub(crate) use self::requests::{MARKER_PREFIX, Marker, PIN_PATIENCE};

/// How long a stop waits for the rest of the transaction that is arriving.
const FINISH_TRANSACTION_WITHIN: Duration = Duration::from_secs(2);

pub(crate) enum Ending {
    Stopped,
    /// A stalled table is due for another try, or a copy needs a new connection.
    Replay,
}

/// What outlives a session.
#[derive(Default)]
pub(crate) struct Carried {
    /// In a row, without the checkpoint moving.
    pub(crate) failures: u32,
    pub(crate) copy: Option<CopyJob>,
    /// The targets that were waiting for a copy or in one.
    unfinished: BTreeMap<Target, Entry>,
    /// The epoch and timeline for which those hold.
    history: Option<(u32, u32)>,
}

pub(crate) struct Session<'a> {
    pipeline: &'a Pipeline,
    role: Role,
    carried: &'a mut Carried,
    server: Server,
    sql: Sql,
    stream: Stream,
    publications: Publications,
    selector: Selector,
    owner: Arc<Owner>,

    /// As it will next be saved, but for its targets.
    checkpoint: Checkpoint,
    revision: Revision,
    checkpoint_bytes: usize,
    /// Whether the saved checkpoint is out of date.
    unsaved: bool,

    /// Never shrinks, so that positions in it can stand for entries.
    entries: Vec<Entry>,
    by_target: BTreeMap<Target, usize>,
    /// The entries that each relation feeds.
    routes: HashMap<Oid, Vec<usize>>,
    relations: HashMap<Oid, KnownRelation>,
    /// Relations whose changes were dropped because no entry had them.
    unrouted: HashSet<Oid>,
    /// Transactions that may have held DDL, and that queries may not see yet.
    unseen_xids: Vec<u32>,

    stream_start: Lsn,
    /// All transactions that end at or before this have been received.
    position: Lsn,
    last_transaction: Option<Transaction>,
    /// The one that is arriving, and whether it has had anything in it.
    transaction: Option<(Transaction, bool)>,
    /// Its commit, as far as that is known.
    commit: Commit,
    /// Set if some target needs a transaction's end before its changes.
    deferred: Option<Deferred>,
    /// The relation of the last message, if that was a Relation message.
    last_described: Option<Oid>,
    /// Whether the server has proved unable to decode the slot.
    is_undecodable: bool,
    /// An upper bound on the size of the spools.
    spooled: u64,
    audit: Option<Audit>,
    batch: Batch,
    flush: JoinSet<Flushed>,
    upkeep: Upkeep,

    wants_cut: bool,
    cuts: cuts::Cuts,
    /// Only the first is under way.
    slices: VecDeque<slices::SliceTask>,
    pins: Vec<(Lsn, Request)>,
    requests_due: Instant,
    /// Requests that are being carried out.
    taken_requests: HashSet<Uuid>,
    refresh_due: Instant,
    publish_again_at: HashMap<Oid, Instant>,
    /// For each table that was published on this connection: a position before which none of its changes were sent.
    published_at: HashMap<Oid, Lsn>,
    /// When, and past which position, to replay for the stalled tables.
    replay: Option<(Instant, Option<Lsn>)>,
    warned: HashSet<String>,
}

impl<'a> Session<'a> {
    pub(crate) async fn run(
        pipeline: &'a Pipeline,
        role: Role,
        acquired: Acquired,
        carried: &'a mut Carried,
        stop: &CancellationToken,
    ) -> Result<Ending, Error> {
        let mut session = Self::new(pipeline, role, acquired, carried);
        let mut ending = session.replicate(stop).await;
        if let Err(Error::Source(error)) = &ending
            && session.is_undecodable
        {
            let reason = error.to_string();
            session.checkpoint.undecodable = Some(reason.clone());
            ending = session.save().await.and(Err(Error::Gap(Gap::Undecodable(reason))));
        }
        session.end(ending.is_ok()).await;
        ending
    }

    async fn replicate(&mut self, stop: &CancellationToken) -> Result<Ending, Error> {
        self.restore().await?;
        let mut stop_by = None;
        loop {
            self.attend().await?;
            let between_transactions = self.transaction.is_none();
            if stop_by.is_some_and(|deadline| between_transactions || deadline <= Instant::now()) {
                return self.finish().await.map(|()| Ending::Stopped);
            }
            if between_transactions
                && (self.needs_backlog()
                    || self.replay_is_due().await?
                    || self.new_stream_is_due().await?)
            {
                return self.finish().await.map(|()| Ending::Replay);
            }
            let (wake, reading) = (
                self.next_deadline().min(stop_by.unwrap_or(self.refresh_due)),
                !self.spool_is_full(),
            );
            tokio::select! {
                biased;
                () = stop.cancelled(), if stop_by.is_none() => stop_by = Some(Instant::now() + FINISH_TRANSACTION_WITHIN),
                Some(flushed) = self.flush.join_next() => self.on_flushed(flushed).await?,
                Some(done) = self.upkeep.jobs.join_next() => self.on_upkeep(done).await?,
                outcome = copies::next_outcome(&mut self.carried.copy) => self.on_copy(outcome).await?,
                chunk = self.stream.next(), if reading => self.on_chunk(chunk?).await?,
                () = tokio::time::sleep_until(wake) => {}
            }
        }
    }

    /// Does whatever is due.
    async fn attend(&mut self) -> Result<(), Error> {
        self.pipeline.monitor.note_turn(self.position);
        if self.refresh_due <= Instant::now() {
            self.measure_spools();
            self.refresh_all().await?;
            self.let_go_of_stalled().await?;
            self.let_go_of_held().await?;
        }
        self.note_deadline();
        if self.transaction.is_none() && self.audit.is_none() {
            if self.requests_due <= Instant::now() {
                self.take_requests().await?;
            }
            self.advance_slice().await?;
            self.end_backlogs().await?;
            self.close_batch_if_due().await?;
        }
        if self.unsaved && self.flush.is_empty() {
            self.save().await?;
        }
        self.start_copies();
        self.start_upkeep().await;
        self.check_patience()
    }

    fn next_deadline(&self) -> Instant {
        let now = Instant::now();
        let deadlines = [self.batch_deadline(), self.next_copy(), self.replay.map(|(at, _)| at)];
        // One that has passed is waiting for something else, which will wake us.
        deadlines.into_iter().flatten().filter(|&at| at > now).fold(self.refresh_due, Instant::min)
    }

    /// Commits what can be committed.
    async fn finish(&mut self) -> Result<(), Error> {
        if self.transaction.is_none() && self.audit.is_none() && self.batch.opened.is_some() {
            self.close_batch().await?;
        }
        self.await_flush().await?;
        while let Some(done) = self.upkeep.stop_and_join().await {
            self.on_upkeep(done).await?;
        }
        if self.unsaved { self.save().await } else { Ok(()) }
    }

    /// Leaves nothing running but the copy, and hands that on.
    async fn end(mut self, is_healthy: bool) {
        while self.flush.join_next().await.is_some() {}
        while self.upkeep.stop_and_join().await.is_some() {}
        for mut entry in self.entries {
            let keep = match &mut entry.state {
                State::Copying(copying) => copying.spool.rewind_to(self.position).is_ok(),
                State::Waiting { .. } => true,
                _ => false,
            };
            if keep {
                entry.backlog = None;
                self.carried.unfinished.insert(entry.target.clone(), entry);
            }
        }
        if is_healthy {
            self.stream.close().await;
        }
    }

    /// Call after any change of an entry's state.
    fn entries_changed(&mut self) {
        self.unsaved = true;
        self.reroute();
    }

    /// The same, for a change that the checkpoint does not show.
    fn reroute(&mut self) {
        self.cuts.candidate = None;
        self.routes.clear();
        for (index, entry) in self.entries.iter().enumerate() {
            entry
                .relations()
                .into_iter()
                .for_each(|oid| self.routes.entry(oid).or_default().push(index));
        }
    }

    /// Saves the checkpoint, and only then lets the slot follow it.
    async fn save(&mut self) -> Result<(), Error> {
        // A table that vanished before it was ever copied leaves no trace.
        let matters = |entry: &&Entry| {
            entry.version.is_some()
                || !matches!(&entry.state, State::Skipped { reason } if reason == refresh::VANISHED)
        };
        self.checkpoint.targets = self
            .entries
            .iter()
            .filter(matters)
            .map(|entry| (entry.target.clone(), entry.record()))
            .collect();
        (self.revision, self.checkpoint_bytes) =
            self.pipeline.state.save(self.revision, &self.checkpoint).await?;
        self.unsaved = false;
        self.pipeline.monitor.note_saved(&self.checkpoint, self.checkpoint_bytes);
        if let Some(lsn) = self.checkpoint.slot_limit().filter(|_| self.audit.is_none()) {
            self.stream.confirm(lsn);
        }
        self.pipeline.state_changed.send_replace(());
        Ok(())
    }

    /// Logs a warning once in a session.
    fn warn_once(&mut self, warning: String) {
        if self.warned.insert(warning.clone()) {
            tracing::warn!("{}", warning.replace(char::is_control, " "));
        }
    }
}
