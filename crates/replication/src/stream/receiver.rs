//! Reads the stream's messages, and passes each change on to the targets that it is for.
//!
//! It stops wherever the loop may have something to do, and goes on from there on the next call.

use std::sync::Arc;

use foldhash::HashMap;
use waldelta_model::{Lsn, Oid, Stamp};
use waldelta_state::Transaction;
use waldelta_wal_reader::pgoutput::{self, Change, ChangeKind, Message, Relation, StreamedCommit};
use waldelta_wal_reader::{Chunk, Event, SourceError, Sql};

use super::apply::{apply_slowly, lose_spool, truncate};
use super::audit::Audit;
use super::batcher::Batcher;
use super::deferred::Deferred;
use super::streamed::{Doubt, Step, Streamed};
use crate::catalog::{Inspector, check_leaf, look_for_lost_partition, look_for_partitions};
use crate::context::{Context, Marker};
use crate::error::Error;
use crate::runtime::MICROS_BEFORE_2000;
use crate::settings::Settings;
use crate::spool::{Commit, RecentMessages, SpoolDisk};
use crate::tables::{Intake, TableId, Tables, TargetTable, Tuples};

const OUT_OF_PLACE: SourceError =
    SourceError::Malformed("a message came out of its place in a transaction");

struct KnownRelation {
    relation: Arc<Relation>,
    message: Vec<u8>,
}

/// The transaction that is arriving.
#[derive(Clone, Copy)]
struct Arriving {
    transaction: Transaction,
    commit: Commit,
    has_work: bool,
    /// The relation of the last message, if that was a Relation message.
    last_described: Option<Oid>,
}

/// Where the messages go.
pub(super) struct Sinks<'a> {
    pub(super) context: &'a Context,
    pub(super) sql: &'a Sql,
    pub(super) tables: &'a mut Tables,
    pub(super) inspector: &'a mut Inspector,
    pub(super) batcher: &'a mut Batcher,
    pub(super) disk: &'a SpoolDisk,
    /// The LSN at which `verify` wants a batch to end. Until one has, no later transaction is taken.
    pub(super) next_pin: Option<Lsn>,
}

/// What is to happen after a message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    GoOn,
    Stop,
    /// The message has not been taken, and is to come again.
    StopBefore,
}

pub(super) struct Receiver {
    /// All transactions that end at or before this have been received.
    position: Lsn,
    last_transaction: Option<Transaction>,
    arriving: Option<Arriving>,
    relations: HashMap<Oid, KnownRelation>,
    audit: Option<Audit>,
    streamed: Streamed,
    deferred: Deferred,
    /// Whether some target needs a transaction's end before its changes.
    defers_all: bool,
    /// Set if some target may retain WAL.
    recent: Option<RecentMessages>,
    /// A chunk, and how many of its events have been taken.
    unread: Option<(Chunk, usize)>,
    /// Whether to stop after the next commit, since the loop's last turn came in the midst of a transaction.
    owes_a_turn: bool,
    markers: Vec<Marker>,
    is_undecodable: bool,
    /// Once it is set, nothing more is taken.
    doubt: Option<Doubt>,
}

impl Receiver {
    /// The stream starts at `slot`, and the lake is at `checkpoint`, which ended with `last`.
    pub(super) fn new(
        slot: Lsn,
        checkpoint: Lsn,
        last: Option<Transaction>,
        settings: &Settings,
    ) -> Self {
        let shapings = || settings.selection.rules.iter().map(|rule| &rule.options.shaping);
        let disk = SpoolDisk::new(settings.cache_dir.clone());
        let recent = shapings()
            .any(|it| it.mode.retains())
            .then(|| RecentMessages::new(slot, settings.batch_bytes() / 4));
        Self {
            position: checkpoint,
            last_transaction: last,
            arriving: None,
            relations: HashMap::default(),
            audit: Audit::new(slot, checkpoint, last),
            streamed: Streamed::new(disk.clone(), settings.max_spool),
            deferred: Deferred::new(disk, settings.row_group_bytes() / 4),
            defers_all: shapings().any(|it| it.has_lsn()),
            recent,
            unread: None,
            owes_a_turn: false,
            markers: Vec::new(),
            is_undecodable: false,
            doubt: None,
        }
    }

    pub(super) fn position(&self) -> Lsn {
        self.position
    }

    pub(super) fn last_transaction(&self) -> Option<Transaction> {
        self.last_transaction
    }

    pub(super) fn is_in_transaction(&self) -> bool {
        self.arriving.is_some()
    }

    /// Whether it is reading what the checkpoint has already, and has yet to prove that it is the same.
    pub(super) fn is_auditing(&self) -> bool {
        self.audit.is_some()
    }

    /// Whether it has had exactly the transactions that end at or before its position.
    pub(super) fn is_at_boundary(&self) -> bool {
        !self.is_in_transaction() && !self.is_auditing()
    }

    /// Whether the server has proved unable to decode the slot.
    pub(super) fn is_undecodable(&self) -> bool {
        self.is_undecodable
    }

    /// Why the stream must be read again without streamed transactions, if it must.
    pub(super) fn doubt(&self) -> Option<&Doubt> {
        self.doubt.as_ref()
    }

    pub(super) fn has_unread(&self) -> bool {
        self.unread.is_some() || self.deferred.is_whole()
    }

    /// Those of the transactions that have ended since the last call.
    pub(super) fn take_markers(&mut self) -> Vec<Marker> {
        if self.is_in_transaction() { Vec::new() } else { std::mem::take(&mut self.markers) }
    }

    pub(super) fn recent(&mut self) -> Option<&mut RecentMessages> {
        self.recent.as_mut()
    }

    pub(super) fn spooled_bytes(&self) -> u64 {
        self.deferred.disk().bytes()
    }

    /// The disk of streamed and deferred transactions, if it is slower than the stream.
    pub(super) fn slow_disk(&self) -> Option<SpoolDisk> {
        Some(self.deferred.disk()).filter(|disk| disk.is_behind()).cloned()
    }

    /// Takes messages from what is unread, or else from `chunk`.
    pub(super) async fn receive(
        &mut self,
        chunk: Option<Chunk>,
        sinks: &mut Sinks<'_>,
    ) -> Result<(), Error> {
        self.owes_a_turn = self.is_in_transaction();
        if self.apply_deferred(sinks).await? != Flow::GoOn {
            return Ok(());
        }
        let Some((mut chunk, mut taken)) = self.unread.take().or(chunk.map(|chunk| (chunk, 0)))
        else {
            return Ok(());
        };
        let (mut tuples, mut flow) = (Tuples::default(), Flow::GoOn);
        for event in chunk.events().skip(taken) {
            // These errors lie in the WAL, and will come again at every attempt. 42704 means that a
            // publication did not exist at that point.
            let event = event.inspect_err(|e| {
                self.is_undecodable = e.is_bad_encoding() || e.code() == Some("42704")
            })?;
            flow = match event {
                Event::Data(bytes) if self.defers_all && self.is_in_transaction() => {
                    match self.defer(bytes, sinks.context)? {
                        true => Box::pin(self.apply_deferred(sinks)).await?,
                        false => Flow::GoOn,
                    }
                }
                Event::Data(bytes) => match self.streamed.offer(bytes)? {
                    None => self.on_data(bytes, &mut tuples, sinks).await?,
                    Some(Step::GoOn) => Flow::GoOn,
                    Some(Step::Commit(commit)) => Box::pin(self.on_streamed(commit, sinks)).await?,
                    Some(Step::Doubt(doubt)) => self.give_up(doubt),
                },
                Event::Keepalive(_) if self.is_in_transaction() || self.streamed.is_in_block() => {
                    Flow::GoOn
                }
                Event::Keepalive(position) => self.on_keepalive(position, sinks)?,
            };
            taken += usize::from(flow != Flow::StopBefore);
            if flow != Flow::GoOn {
                break;
            }
        }
        drop(tuples);
        self.unread = (flow != Flow::GoOn).then_some((chunk, taken));
        Ok(())
    }

    fn give_up(&mut self, doubt: Doubt) -> Flow {
        self.doubt = Some(doubt);
        Flow::Stop
    }

    async fn on_streamed(
        &mut self,
        commit: StreamedCommit,
        sinks: &mut Sinks<'_>,
    ) -> Result<Flow, Error> {
        let StreamedCommit { xid, start: commit_start, end, time } = commit;
        if self.on_begin(Transaction { commit_start, xid, time }, sinks)? == Flow::StopBefore {
            return Ok(Flow::StopBefore);
        }
        match self.streamed.commit(commit, sinks.sql).await? {
            Ok(whole) => self.deferred.adopt(whole),
            Err(doubt) => {
                self.arriving = None;
                return Ok(self.give_up(doubt));
            }
        }
        if let Some(arriving) = self.arriving.as_mut().filter(|_| self.defers_all) {
            arriving.commit.stamp.lsn = end;
        }
        self.apply_deferred(sinks).await
    }

    /// Returns whether the message was the transaction's last.
    fn defer(&mut self, message: &[u8], context: &Context) -> Result<bool, Error> {
        let arriving = self.arriving.as_mut().ok_or(OUT_OF_PLACE)?;
        let is_last = message.first() == Some(&b'C');
        if is_last && let Message::Commit { end } = pgoutput::decode(message)? {
            arriving.commit.stamp.lsn = end;
        }
        self.deferred
            .push(arriving.commit, message, is_last)
            .map_err(|error| context.settings.spool_error(error))?;
        Ok(is_last)
    }

    async fn apply_deferred(&mut self, sinks: &mut Sinks<'_>) -> Result<Flow, Error> {
        let mut flow = Flow::GoOn;
        while self.deferred.is_whole() && flow == Flow::GoOn {
            let taken = self.deferred.take().await;
            let (records, mut offset) = taken.map_err(|error| {
                let copy = std::io::Error::new(error.kind(), error.to_string());
                let failure = sinks.context.settings.spool_error(copy);
                self.doubt = Some(error.into());
                failure
            })?;
            let mut tuples = Tuples::default();
            while flow == Flow::GoOn
                && let Some((commit, message)) = records.next(&mut offset)
            {
                if !self.deferred.is_rolled_back(commit) {
                    flow = self.on_data(message, &mut tuples, sinks).await?;
                }
            }
            drop(tuples);
            self.deferred.put_back(records, offset);
            // A large transaction leaves the loop a turn after each part.
            flow = if self.deferred.is_whole() { Flow::Stop } else { flow };
        }
        Ok(flow)
    }

    async fn on_data<'m>(
        &mut self,
        bytes: &'m [u8],
        tuples: &mut Tuples<'m>,
        sinks: &mut Sinks<'_>,
    ) -> Result<Flow, Error> {
        match pgoutput::decode(bytes)? {
            Message::Change(change) => self.on_change(&change, bytes, tuples, sinks).await,
            Message::Begin { commit_start, time, xid } => {
                self.on_begin(Transaction { commit_start, xid, time }, sinks)
            }
            Message::Commit { end } => self.on_commit(end, sinks),
            Message::Relation(relation) => Box::pin(self.on_relation(relation, bytes, sinks)).await,
            Message::Truncate(oids) => self.on_truncate(&oids, bytes, sinks),
            // In a streamed transaction, another program's message may be one that was rolled back.
            Message::Logical { transactional: true, prefix, content }
                if Marker::is_ours(prefix) =>
            {
                self.begin_work()?;
                let marker = Marker::parse(&sinks.context.settings.name, prefix, content);
                self.markers.extend(marker.filter(|_| self.audit.is_none()));
                Ok(Flow::GoOn)
            }
            Message::Logical { .. } | Message::Irrelevant => Ok(Flow::GoOn),
        }
    }

    /// All transactions that end at or before `position` have been received, and no other. If that
    /// ends the audit or reaches the pin, the loop must have a turn before anything later is taken.
    fn must_stop_at(&mut self, position: Lsn, next_pin: Option<Lsn>) -> Result<bool, Error> {
        if let Some(audit) = &self.audit
            && audit.has_passed(position).map_err(Error::Gap)?
        {
            self.audit = None;
            // The markers of requests may have been among the transactions that were passed over.
            self.markers.push(Marker::Requests);
            return Ok(true);
        }
        let Some(pin) = next_pin.filter(|&pin| pin <= position) else { return Ok(false) };
        self.position = self.position.max(pin);
        Ok(true)
    }

    fn on_keepalive(&mut self, position: Lsn, sinks: &Sinks<'_>) -> Result<Flow, Error> {
        if self.must_stop_at(position, sinks.next_pin)? {
            return Ok(Flow::StopBefore);
        }
        self.position = self.position.max(position);
        Ok(Flow::GoOn)
    }

    fn on_begin(&mut self, transaction: Transaction, sinks: &Sinks<'_>) -> Result<Flow, Error> {
        if self.is_in_transaction() {
            return Err(OUT_OF_PLACE.into());
        }
        if self.must_stop_at(transaction.commit_start, sinks.next_pin)? {
            return Ok(Flow::StopBefore);
        }
        let stamp = Stamp {
            lsn: Lsn::default(),
            time: transaction.time.saturating_add(MICROS_BEFORE_2000),
        };
        let commit = Commit { start: transaction.commit_start, xid: transaction.xid, stamp };
        self.arriving =
            Some(Arriving { transaction, commit, has_work: false, last_described: None });
        Ok(Flow::GoOn)
    }

    fn on_commit(&mut self, end: Lsn, sinks: &mut Sinks<'_>) -> Result<Flow, Error> {
        let Arriving { transaction, commit, has_work, .. } =
            self.arriving.take().ok_or(OUT_OF_PLACE)?;
        if let Some(audit) = &mut self.audit {
            audit.note(transaction, has_work);
            return Ok(if self.must_stop_at(end, None)? { Flow::Stop } else { Flow::GoOn });
        }
        self.position = self.position.max(end);
        if sinks.batcher.note_transaction() {
            sinks.context.monitor.seen().lag.note_pending(end, commit.stamp.time);
        }
        if has_work {
            self.last_transaction = Some(transaction);
        }
        let stops = self.owes_a_turn || !self.markers.is_empty() || sinks.batcher.is_nearly_full();
        Ok(if stops { Flow::Stop } else { Flow::GoOn })
    }

    /// Returns the transaction as it was before this message.
    fn begin_work(&mut self) -> Result<Arriving, Error> {
        let arriving = self.arriving.as_mut().ok_or(OUT_OF_PLACE)?;
        Ok(std::mem::replace(
            arriving,
            Arriving { has_work: true, last_described: None, ..*arriving },
        ))
    }

    async fn on_relation(
        &mut self,
        relation: Relation,
        bytes: &[u8],
        sinks: &mut Sinks<'_>,
    ) -> Result<Flow, Error> {
        let (oid, relation) = (relation.oid, Arc::new(relation));
        let arriving = self.arriving.as_mut().ok_or(OUT_OF_PLACE)?;
        arriving.last_described = Some(oid);
        let (commit, Sinks { tables, inspector, .. }) = (arriving.commit, sinks);
        self.streamed.note_relation(oid, bytes);
        self.relations
            .insert(oid, KnownRelation { relation: relation.clone(), message: bytes.to_vec() });
        if let Some(recent) = &mut self.recent {
            recent.push_relation(commit, oid, bytes);
        }
        inspector.note_possible_ddl(commit.xid);
        if tables.fed_by(oid).is_empty() && self.audit.is_none() {
            look_for_partitions(inspector, tables).await?;
        }
        look_for_lost_partition(inspector, tables, &relation, commit).await?;
        for id in tables.fed_by(oid).to_vec() {
            tables.deliver(id, |table| {
                if let Some(feed) = table.feed.as_mut().filter(|feed| feed.is_direct()) {
                    feed.table.describe(&relation);
                }
                if let Some(spool) = &mut table.spool {
                    spool.forget_relation(oid);
                }
                if let Some(journal) = &mut table.journal {
                    journal.describe(&relation, commit.start);
                }
            });
        }
        Ok(Flow::GoOn)
    }

    async fn on_change<'m>(
        &mut self,
        change: &Change<'m>,
        bytes: &[u8],
        tuples: &mut Tuples<'m>,
        sinks: &mut Sinks<'_>,
    ) -> Result<Flow, Error> {
        let (Arriving { commit, last_described, .. }, oid) = (self.begin_work()?, change.relation);
        if let Some(recent) = &mut self.recent {
            recent.push(commit, &[oid], bytes);
        }
        // Where a root's name is used for its leaves, a leaf is described before its first change.
        if let Some(leaf) = last_described.filter(|&leaf| leaf != oid && self.audit.is_none()) {
            Box::pin(check_leaf(sinks.inspector, sinks.tables, [oid, leaf], commit.start)).await?;
        }
        // Applying to one target can change the routes, but never the order of those that remain.
        let mut next = sinks.tables.fed_by(oid).first_chunk().map(|&[first]| first);
        if next.is_none() && self.audit.is_none() {
            sinks.inspector.note_unrouted(oid);
        }
        while let Some(id) = next {
            if sinks.tables[id].journal.is_some() {
                let relation = &self.relations.get(&oid).ok_or(OUT_OF_PLACE)?.relation;
                let note = |table: &mut TargetTable| {
                    table.journal.as_mut().map(|it| it.note(relation, change, commit.start))
                };
                sinks.tables.deliver(id, note).transpose()?;
            }
            if !sinks.tables[id].had_left(oid, commit.start)
                && self.offer(id, commit, Some(change.kind), &[oid], bytes, sinks)
            {
                let apply = |table: &mut TargetTable| {
                    table.feed.as_mut().map(|it| it.table.try_apply(change, commit, tuples))
                };
                let bytes = match sinks.tables.deliver(id, apply).transpose()?.flatten() {
                    Some(bytes) => bytes,
                    None => {
                        let relation = &self.relations.get(&oid).ok_or(OUT_OF_PLACE)?.relation;
                        Box::pin(apply_slowly(
                            sinks.tables,
                            sinks.inspector,
                            id,
                            commit,
                            relation,
                            change,
                        ))
                        .await?
                    }
                };
                sinks.batcher.add(bytes);
            }
            next = sinks.tables.fed_by(oid).iter().copied().find(|&other| other > id);
        }
        Ok(if sinks.batcher.is_full() { Flow::Stop } else { Flow::GoOn })
    }

    fn on_truncate(
        &mut self,
        oids: &[Oid],
        bytes: &[u8],
        sinks: &mut Sinks<'_>,
    ) -> Result<Flow, Error> {
        let commit = self.begin_work()?.commit;
        if let Some(recent) = &mut self.recent {
            recent.push(commit, oids, bytes);
        }
        let mut ids =
            Vec::from_iter(oids.iter().flat_map(|&oid| sinks.tables.fed_by(oid)).copied());
        ids.sort_unstable();
        ids.dedup();
        for id in ids {
            if self.offer(id, commit, None, oids, bytes, sinks) {
                truncate(sinks.tables, id, commit, oids);
                sinks.batcher.add(0);
            }
        }
        Ok(Flow::GoOn)
    }

    /// Puts a message about these relations into the target's spool, if it has one or needs one. Returns
    /// whether the message is also to be applied to it now. `kind` is None for a TRUNCATE.
    #[inline]
    fn offer(
        &self,
        id: TableId,
        commit: Commit,
        kind: Option<ChangeKind>,
        oids: &[Oid],
        message: &[u8],
        sinks: &mut Sinks<'_>,
    ) -> bool {
        let table = &sinks.tables[id];
        // Only a target that retains WAL can lack a transaction that the checkpoint has.
        if self.audit.is_some() && table.life().retained_wal().is_none() {
            return false;
        }
        let intake = table
            .feed
            .as_ref()
            .filter(|feed| feed.table.takes(commit.start, kind))
            .map(|feed| &feed.intake);
        let (is_taken, is_direct) = (intake.is_some(), matches!(intake, Some(Intake::Direct(_))));
        if matches!(intake, Some(Intake::Closed)) {
            sinks.tables.update(id, |table| table.open(sinks.disk));
        }
        if sinks.tables[id].spool.is_none() {
            return is_direct;
        }
        let delays_checkpoint = is_taken && !is_direct && sinks.tables[id].state().is_up_to_date();
        let relations =
            oids.iter().filter_map(|&oid| Some((oid, &*self.relations.get(&oid)?.message)));
        let appended = sinks.tables.deliver(id, |table| {
            if let Some(feed) = &mut table.feed {
                feed.has_spooled |= delays_checkpoint;
            }
            table.spool.as_mut().map_or(Ok(()), |spool| spool.append(commit, relations, message))
        });
        if delays_checkpoint {
            sinks.batcher.add(0);
        }
        if let Err(error) = appended {
            lose_spool(sinks.tables, id, &sinks.context.settings.spool_error(error));
        }
        is_direct && sinks.tables[id].feed.is_some()
    }
}
