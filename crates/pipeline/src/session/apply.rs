//! Routes the stream's messages to batches and spools.

use std::collections::VecDeque;
use std::sync::Arc;

use waldelta_model::{Cell, Lsn, Mode, Oid, RowKey, Stamp};
use waldelta_state::Transaction;
use waldelta_wal_reader::pgoutput::{self, Change, Message, Relation};
use waldelta_wal_reader::{Chunk, Event, SourceError};
use waldelta_writer::TableWriter;

use super::Session;
use super::slices::SliceTask;
use crate::entry::{Entry, State};
use crate::mapping::Layout;
use crate::mirror::{Mirror, SharedWriter};
use crate::shape::RowChange;
use crate::spool::{Commit, Spool};
use crate::{Error, Gap, MICROS_BEFORE_2000, blocking};

pub(super) struct KnownRelation {
    relation: Arc<Relation>,
    message: Vec<u8>,
}

/// Checks that a replay ends with the transaction that the checkpoint ended with. If it does not,
/// the source was restored from a backup and has since written other WAL at the same positions.
pub(super) struct Audit {
    until: Lsn,
    expected: Option<Transaction>,
    seen: Option<Transaction>,
}

impl Audit {
    pub(super) fn new(slot: Lsn, checkpoint: Lsn, last: Option<Transaction>) -> Option<Self> {
        let expected = last.filter(|last| !slot.includes_commit_at(last.commit_start));
        (slot < checkpoint).then_some(Self { until: checkpoint, expected, seen: None })
    }
}

/// Room for one change's cells, used again for the next.
#[derive(Default)]
pub(super) struct Tuples<'m> {
    old: Vec<Cell<'m>>,
    new: Vec<Cell<'m>>,
}

const OUT_OF_PLACE: SourceError =
    SourceError::Malformed("a message came out of its place in a transaction");

impl Session<'_> {
    pub(super) async fn on_chunk(&mut self, mut chunk: Chunk) -> Result<(), Error> {
        let mut tuples = Tuples::default();
        for event in chunk.events() {
            // These errors lie in the WAL, and will come again at every attempt.
            let event = event.inspect_err(|e| {
                self.is_undecodable = e.is_bad_encoding() || e.code() == Some("42704")
            })?;
            match event {
                Event::Data(bytes) if self.deferred.is_some() && self.transaction.is_some() => {
                    self.defer(bytes).await?
                }
                Event::Data(bytes) => self.on_data(bytes, &mut tuples).await?,
                Event::Keepalive(position) if self.transaction.is_none() => {
                    Box::pin(self.reach(position)).await?;
                    self.position = self.position.max(position);
                }
                Event::Keepalive(_) => {}
            }
        }
        Ok(())
    }

    pub(super) async fn on_data<'m>(
        &mut self,
        bytes: &'m [u8],
        tuples: &mut Tuples<'m>,
    ) -> Result<(), Error> {
        match pgoutput::decode(bytes)? {
            Message::Change(change) => self.on_change(&change, bytes, tuples).await,
            other => Box::pin(self.on_message(other, bytes)).await,
        }
    }

    /// All transactions that end at or before `position` have been received, and no other.
    async fn reach(&mut self, position: Lsn) -> Result<(), Error> {
        if let Some(audit) = self.audit.take_if(|audit| audit.until <= position) {
            if audit.seen != audit.expected {
                let gap = Gap::Diverged(audit.until);
                self.audit = Some(audit);
                return Err(Error::Gap(gap));
            }
            self.stream.confirm(self.checkpoint.slot_limit().unwrap_or_default());
            self.take_requests().await?;
        }
        self.answer_pins(position).await
    }

    async fn on_message(&mut self, message: Message<'_>, bytes: &[u8]) -> Result<(), Error> {
        match message {
            Message::Begin { .. } if self.transaction.is_some() => return Err(OUT_OF_PLACE.into()),
            Message::Begin { commit_start, time, xid } => {
                if self.audit.is_some() || !self.pins.is_empty() {
                    Box::pin(self.reach(commit_start)).await?;
                }
                self.transaction = Some((Transaction { commit_start, xid, time }, false));
                let stamp =
                    Stamp { lsn: Lsn::default(), time: time.saturating_add(MICROS_BEFORE_2000) };
                self.commit = Commit { start: commit_start, xid, stamp };
            }
            Message::Commit { end } => self.on_commit(end).await?,
            Message::Relation(relation) => Box::pin(self.on_relation(relation, bytes)).await?,
            Message::Truncate(oids) => Box::pin(self.on_truncate(&oids, bytes)).await?,
            Message::Logical { transactional: true, prefix, content } => {
                self.begin_work()?;
                self.on_marker(prefix, content);
            }
            Message::Change(_) | Message::Logical { .. } | Message::Irrelevant => {}
        }
        Ok(())
    }

    async fn on_commit(&mut self, end: Lsn) -> Result<(), Error> {
        let (transaction, had_work) = self.transaction.take().ok_or(OUT_OF_PLACE)?;
        self.last_described = None;
        if let Some(audit) = &mut self.audit {
            // What Postgres 14 sends of an attached partition depends on where the connection started.
            audit.seen = Some(transaction)
                .filter(|&seen| had_work || Some(seen) == audit.expected)
                .or(audit.seen);
            return Box::pin(self.reach(end)).await;
        }
        self.position = self.position.max(end);
        if self.batch.opened.is_some() && !std::mem::replace(&mut self.batch.has_transaction, true)
        {
            self.pipeline.monitor.seen().lag.note_pending(end, self.commit.stamp.time);
        }
        self.last_transaction = Some(transaction).filter(|_| had_work).or(self.last_transaction);
        if std::mem::take(&mut self.batch.has_requests) {
            Box::pin(self.take_requests()).await?;
        }
        if self.batch_cannot_wait() {
            Box::pin(self.close_batch()).await?;
        }
        Ok(())
    }

    fn begin_work(&mut self) -> Result<Commit, Error> {
        self.transaction.as_mut().ok_or(OUT_OF_PLACE)?.1 = true;
        Ok(self.commit)
    }

    /// Whether the checkpoint has the arriving transaction already, and speaks for this entry.
    fn has_passed(&self, index: usize) -> bool {
        self.audit.is_some() && self.entries[index].retained.hold.is_none()
    }

    async fn on_relation(&mut self, relation: Relation, bytes: &[u8]) -> Result<(), Error> {
        let (oid, (transaction, _)) = (relation.oid, self.transaction.ok_or(OUT_OF_PLACE)?);
        let relation = Arc::new(relation);
        self.relations
            .insert(oid, KnownRelation { relation: relation.clone(), message: bytes.to_vec() });
        if self.unseen_xids.last() != Some(&transaction.xid) {
            self.unseen_xids.push(transaction.xid);
        }
        if !self.routes.contains_key(&oid) && self.audit.is_none() {
            self.look_for_partitions().await?;
        }
        self.look_for_lost_partition(&relation).await?;
        for &index in self.routes.get(&oid).into_iter().flatten() {
            self.entries[index]
                .mirror_mut()
                .into_iter()
                .for_each(|mirror| mirror.describe(&relation));
            spool_of(&mut self.entries, &mut self.slices, index)
                .map(|spool| spool.described.remove(&oid));
        }
        self.last_described = Some(oid);
        Ok(())
    }

    async fn on_change<'m>(
        &mut self,
        change: &Change<'m>,
        bytes: &[u8],
        tuples: &mut Tuples<'m>,
    ) -> Result<(), Error> {
        let described = self.last_described.take();
        let commit @ Commit { start: commit_start, .. } = self.begin_work()?;
        // Where a root's name is used for its leaves, a leaf is described before its first change.
        if let Some(leaf) = described.filter(|&oid| oid != change.relation && self.audit.is_none())
        {
            Box::pin(self.check_leaf(change.relation, leaf, commit_start)).await?;
        }
        // Applying to one entry can change the routes, but never the order of those that remain.
        let mut next = 0;
        while let Some(index) = self.next_route(change.relation, next) {
            next = index + 1;
            let left_by = self.entries[index].kept_partitions.get(&change.relation);
            if self.has_passed(index)
                || left_by.is_some_and(|lsn| !lsn.includes_commit_at(commit_start))
            {
                continue;
            }
            self.spool(index, commit, &[change.relation], bytes);
            match &mut self.entries[index].state {
                State::Streaming(mirror)
                    if !mirror.wants(commit_start) || mirror.ignores(change.kind) => {}
                State::Streaming(mirror) => {
                    match try_apply(mirror, change, commit.stamp, tuples)? {
                        Some(bytes) => self.batch.add(bytes),
                        None => {
                            let relation = self
                                .relations
                                .get(&change.relation)
                                .ok_or(OUT_OF_PLACE)?
                                .relation
                                .clone();
                            Box::pin(self.apply_slowly(index, commit, &relation, change)).await?;
                        }
                    }
                }
                _ => {}
            }
        }
        if self.batch.bytes >= self.pipeline.settings.batch_bytes() {
            Box::pin(self.spill()).await?;
        }
        Ok(())
    }

    fn next_route(&mut self, relation: Oid, from: usize) -> Option<usize> {
        let Some(indexes) = self.routes.get(&relation) else {
            self.unrouted.extend(self.audit.is_none().then_some(relation));
            return None;
        };
        indexes.iter().copied().find(|&index| index >= from)
    }

    async fn on_truncate(&mut self, oids: &[Oid], bytes: &[u8]) -> Result<(), Error> {
        self.last_described = None;
        let commit = self.begin_work()?;
        let mut indexes: Vec<usize> =
            oids.iter().filter_map(|oid| self.routes.get(oid)).flatten().copied().collect();
        indexes.sort_unstable();
        indexes.dedup();
        indexes.retain(|&index| !self.has_passed(index));
        for index in indexes {
            self.spool(index, commit, oids, bytes);
            self.truncate(index, commit, oids).await;
        }
        Ok(())
    }

    /// Empties the table if all of it is among `oids`. Of a partitioned one we cannot tell that.
    pub(super) async fn truncate(&mut self, index: usize, commit: Commit, oids: &[Oid]) {
        self.open_writer_for(index, commit.start).await;
        let is_affected =
            |mirror: &&mut Mirror| mirror.wants(commit.start) && mirror.mode() != Mode::Append;
        let Some(mirror) = self.entries[index].mirror_mut().filter(is_affected) else { return };
        let is_emptied = match &mut mirror.backlog {
            Some((backlog, _)) => backlog.is_emptied_by(oids),
            None => oids.contains(&mirror.definition.oid),
        };
        if is_emptied {
            mirror.truncate(commit.stamp);
            self.batch.add(0);
        } else if mirror.backlog.is_none()
            && mirror.definition.relations().any(|oid| oids.contains(&oid))
        {
            self.rebuild(index, "a partition was truncated".into());
        }
        self.note_doubts(index);
    }

    fn spool(&mut self, index: usize, commit: Commit, relations: &[Oid], message: &[u8]) {
        let Some(spool) = spool_of(&mut self.entries, &mut self.slices, index) else { return };
        let directory = &self.pipeline.settings.cache_dir;
        if spool.complete_to.includes_commit_at(commit.start) {
            return;
        }
        let before = spool.bytes();
        let appended = relations
            .iter()
            .filter_map(|oid| Some((oid, self.relations.get(oid)?)))
            .try_for_each(|(&oid, known)| match spool.described.insert(oid) {
                true => spool.append(directory, commit, &known.message),
                false => Ok(()),
            });
        let appended = appended.and_then(|()| spool.append(directory, commit, message));
        self.spooled += spool.bytes() - before;
        if let Err(error) = appended {
            let error = self.pipeline.settings.spool_error(error);
            if self.entries[index].is_covered() {
                self.slice_failed(error.to_string())
            } else {
                self.entries[index].backlog = None;
                self.copy_failed(index, &error)
            }
        }
    }

    /// Opens the writer if the transaction may be new to the table. Only then is its position known.
    async fn open_writer_for(&mut self, index: usize, commit_start: Lsn) {
        if self.entries[index].mirror().is_some_and(|mirror| mirror.wants(commit_start)) {
            self.open_writer(index).await;
        }
    }

    pub(super) async fn open_writer(&mut self, index: usize) {
        let entry = &self.entries[index];
        let is_closed = |mirror: &&Mirror| mirror.writer.is_none() && mirror.stalled().is_none();
        let Some(mirror) = entry.mirror().filter(is_closed) else { return };
        let (destination, schema, version) =
            (entry.destination.clone(), mirror.shape.schema.clone(), entry.version.unwrap_or(0));
        let mut writer =
            match blocking(move || TableWriter::resume(&destination, schema, version)).await {
                Ok(writer) => writer,
                Err(error) => return self.table_fault(index, &error),
            };
        let entry = &mut self.entries[index];
        if !entry.kept_partitions.is_empty() {
            writer.insert_replaces();
        }
        let (head, version) = (writer.head(), entry.version);
        head.inspect(|&head| entry.note_commit(head, self.checkpoint.retention_ms));
        self.unsaved |= entry.version != version;
        if let Some((mirror, head)) = entry.mirror_mut().zip(head) {
            mirror.position = mirror.position.max(head.position);
            mirror.covered.iter_mut().for_each(|covered| covered.position = head.position);
            mirror.writer = Some(SharedWriter::new(writer));
        }
    }

    /// For a change that needs the writer opened, or the catalog consulted, first.
    pub(super) async fn apply_slowly(
        &mut self,
        index: usize,
        commit @ Commit { start: commit_start, stamp, .. }: Commit,
        relation: &Relation,
        change: &Change<'_>,
    ) -> Result<(), Error> {
        self.open_writer_for(index, commit_start).await;
        for is_current in [false, true] {
            if is_current {
                self.refresh(&[index]).await?;
            }
            let entry = &mut self.entries[index];
            let (live, is_kept) =
                (entry.live.clone(), entry.kept_partitions.contains_key(&relation.oid));
            let Some(mirror) = entry.mirror_mut().filter(|mirror| mirror.wants(commit_start))
            else {
                return Ok(());
            };
            if mirror.backlog.is_some() {
                self.batch.add(mirror.apply_to_backlog(relation, change, commit)?);
                self.note_doubts(index);
                return Ok(());
            }
            let layout = live.and_then(|live| Layout::new(relation, &live, is_kept, mirror.mode()));
            mirror.layouts.extend(layout.map(|layout| (relation.oid, layout)));
            if let Some(bytes) = try_apply(mirror, change, stamp, &mut Tuples::default())? {
                self.batch.add(bytes);
                return Ok(());
            }
        }
        self.schema_changed(
            index,
            "its columns, key or enum labels were different for a while".into(),
        );
        Ok(())
    }
}

/// The spool that an entry's changes go to, while all or a range of it is copied.
pub(super) fn spool_of<'s>(
    entries: &'s mut [Entry],
    slices: &'s mut VecDeque<SliceTask>,
    index: usize,
) -> Option<&'s mut Spool> {
    let Entry { state, retained, backlog, .. } = &mut entries[index];
    match state {
        State::Waiting { .. } | State::Copying(_) if retained.hold.is_some() => backlog.as_mut(),
        State::Copying(copying) => Some(&mut copying.spool),
        _ => Some(
            &mut slices.front_mut().filter(|task| task.index == index)?.attempt.as_mut()?.spool,
        ),
    }
}

/// Returns the memory that the change took, or None if it does not fit what is known of the table.
pub(super) fn try_apply<'m>(
    mirror: &mut Mirror,
    change: &Change<'m>,
    stamp: Stamp,
    tuples: &mut Tuples<'m>,
) -> Result<Option<usize>, Error> {
    let (Some(layout), Tuples { old, new }) = (mirror.layouts.get(&change.relation), tuples) else {
        return Ok(None);
    };
    change.read(layout.width, old, new)?;
    if !layout.knows_labels(new) {
        return Ok(None);
    }
    layout.arrange(old);
    layout.arrange(new);
    let (again, is_marked_whole) =
        (mirror.is_replaying, change.has_whole_old_row() && !layout.via_root);
    let (changes, shape) = mirror.open_changes();
    let (before, old_is_whole) =
        (changes.bytes(), is_marked_whole || shape.schema.key == RowKey::WholeRow);
    changes.stamp = stamp;
    shape.apply(RowChange { kind: change.kind, old, old_is_whole, new }, again, changes);
    Ok(Some(changes.bytes() - before))
}
