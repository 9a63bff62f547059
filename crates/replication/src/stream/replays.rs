//! Opens writers, and gives tables what is in their spools, a little on each turn of the loop.

use std::sync::Arc;
use std::time::Duration;

use waldelta_model::Lsn;
use waldelta_wal_reader::SourceError;
use waldelta_wal_reader::pgoutput::{self, Message};
use waldelta_writer::TableWriter;

use super::apply::{apply_slowly, lose_spool, truncate};
use super::batcher::Batcher;
use crate::catalog::Inspector;
use crate::error::Error;
use crate::lifecycle::{Event, State};
use crate::settings::Settings;
use crate::spool::{Records, SpoolDisk};
use crate::tables::{
    Group, Intake, Outcome, Pool, Replay, StreamingTable, TableId, Tables, TargetTable, Tuples,
    Writes,
};

/// Each has up to a quarter of a batch's memory. Others take their turn when one has ended.
const LONG_REPLAYS_AT_ONCE: usize = 4;
const SHORT_REPLAY_BYTES: u64 = 1 << 18;
/// With more tables whose spools are growing, the stream pauses.
const MOST_TABLES_CATCHING_UP: usize = 256;
/// A copy waits this long for others, so that small tables are committed in groups.
const GATHER_COPIES_FOR: Duration = Duration::from_millis(250);

fn replay_of(table: &mut TargetTable) -> Option<(&mut StreamingTable, &mut Replay)> {
    let feed = table.feed.as_deref_mut()?;
    match &mut feed.intake {
        Intake::Replaying(_, replay) => Some((&mut feed.table, replay)),
        _ => None,
    }
}

/// Starts opening the writers that are needed. With `announces`, each also commits the table's properties
/// if they are out of date.
pub(super) fn open_writers(
    tables: &mut Tables,
    writes: &mut Writes,
    disk: &SpoolDisk,
    announces: bool,
) {
    let is_closed = |table: &TargetTable| {
        matches!(table.feed.as_deref().map(|it| &it.intake), Some(Intake::Closed))
    };
    for id in Vec::from_iter(
        tables.each_in(Group::Urgent).filter(|(_, it)| is_closed(it)).map(|(id, _)| id),
    ) {
        tables.update(id, |table| table.open(disk));
    }
    for (id, table) in tables.each_in(Group::CatchingUp).take(MOST_TABLES_CATCHING_UP) {
        let Some(feed) = table.feed.as_ref().filter(|it| matches!(it.intake, Intake::Opening))
        else {
            continue;
        };
        if !writes.is_busy(id) {
            let (destination, schema) =
                (table.destination.clone(), feed.table.shape().schema.clone());
            let version = table.contents.version.unwrap_or(0);
            writes.run(tables.generation(id), Pool::Openings, move || {
                let (mut writer, is_migrated) =
                    TableWriter::resume_migrated(&destination, schema, version)?;
                if announces {
                    writer.refresh_properties()?;
                }
                Ok(Outcome::Opened(writer.into(), is_migrated))
            });
        }
    }
}

/// Whether the stream must pause, so that the tables that are catching up can.
pub(super) fn must_pause_stream(tables: &Tables) -> bool {
    let is_losing = |table: &TargetTable| matches!(table.feed.as_deref().map(|it| &it.intake), Some(Intake::Replaying(_, replay)) if replay.is_losing());
    tables.group(Group::CatchingUp).len() >= MOST_TABLES_CATCHING_UP
        || tables.each_in(Group::CatchingUp).any(|(_, table)| is_losing(table))
}

pub(super) struct Replayer<'a> {
    pub(super) settings: &'a Settings,
    pub(super) tables: &'a mut Tables,
    pub(super) writes: &'a mut Writes,
    pub(super) inspector: &'a mut Inspector,
    pub(super) batcher: &'a mut Batcher,
}

/// How a turn of the replays has ended.
#[derive(Default)]
pub(super) struct Turn {
    /// Whether the next turn has something to do, though no job or read has ended.
    pub(super) has_more: bool,
    /// Whether some copy is now ready to be committed.
    pub(super) has_caught_up: bool,
}

impl Replayer<'_> {
    pub(super) async fn take_turn(&mut self) -> Result<Turn, Error> {
        let (mut turn, mut long) = (Turn::default(), 0);
        for id in Vec::from_iter(
            self.tables.group(Group::CatchingUp).iter().copied().take(MOST_TABLES_CATCHING_UP),
        ) {
            let table = &self.tables[id];
            let intake = table.feed.as_deref().map(|feed| &feed.intake);
            let (Some(Intake::Replaying(_, replay)), Some(spool)) = (intake, &table.spool) else {
                continue;
            };
            // A table that is up to date keeps the checkpoint waiting, so it never waits for its turn.
            if !table.state().is_up_to_date() && replay.bytes_left(spool) > SHORT_REPLAY_BYTES {
                long += 1;
                if long > LONG_REPLAYS_AT_ONCE {
                    continue;
                }
            }
            self.advance(id, &mut turn).await?;
        }
        Ok(turn)
    }

    /// Whether the table has so much for its writer that it must not read on.
    fn must_stage(&self, id: TableId) -> bool {
        let feed = self.tables[id].feed.as_ref();
        feed.is_some_and(|it| {
            it.table.has_bulk() || it.table.bytes() >= self.settings.batch_bytes() / 8
        })
    }

    async fn advance(&mut self, id: TableId, turn: &mut Turn) -> Result<(), Error> {
        if self.must_stage(id) {
            if self.writes.is_busy(id) {
                return Ok(());
            }
            if self.tables[id].feed.as_ref().is_some_and(|feed| !feed.table.has_bulk()) {
                self.end_pass(id);
            }
            if let Some(write) = self.tables.update_feed(id, |feed| feed.stage()).flatten() {
                self.writes.write_replayed(self.tables.generation(id), write);
            }
        }
        let records =
            self.tables.deliver(id, |table| match (table.feed.as_deref_mut(), &table.spool) {
                (
                    Some(crate::tables::Feed { intake: Intake::Replaying(_, replay), .. }),
                    Some(spool),
                ) => replay.take_records(spool),
                _ => Ok(None),
            });
        match records {
            Ok(Some(records)) => self.apply(id, &records).await?,
            Ok(None) => return Ok(()),
            Err(error) => {
                lose_spool(self.tables, id, &self.settings.spool_error(error));
                return Ok(());
            }
        }
        // The first pass has all that came before the snapshot.
        let is_at_end = self.tables.deliver(id, |table| {
            let end = table.spool.as_ref()?.end();
            let (streaming, replay) = replay_of(table)?;
            if replay.has_ended_pass() {
                streaming.end_backlog_by(Lsn(u64::MAX));
            }
            Some(replay.is_at(end) && !streaming.has_bulk())
        });
        match is_at_end {
            _ if self.writes.is_busy(id) => {}
            Some(true) => self.catch_up(id, turn),
            Some(false) if self.must_stage(id) => turn.has_more = true,
            Some(false) => self.end_pass(id),
            None => {}
        }
        Ok(())
    }

    /// Call while its writer is idle, so that a pass takes as long as writing its changes does.
    fn end_pass(&mut self, id: TableId) {
        self.tables.deliver(id, |table| {
            let end = table.spool.as_ref()?.end();
            replay_of(table)
                .filter(|(_, replay)| replay.has_ended_pass())
                .map(|(_, replay)| replay.start_pass(end))
        });
    }

    /// From now on the table takes its changes from the stream, maybe in the midst of a transaction.
    fn catch_up(&mut self, id: TableId, turn: &mut Turn) {
        let is_copy = matches!(self.tables[id].state(), State::Replaying { .. });
        let bytes = self.tables.update(id, |table| {
            let (feed, spool) = (table.feed.as_mut()?, table.spool.as_ref()?);
            // An earlier connection may have filled the spool further than this one has come.
            feed.table.skip_to(spool.complete_to());
            feed.caught_up();
            // A copy keeps its spool until it is committed, in case that has to be tried again.
            table.spool.take_if(|_| !is_copy);
            feed.table.is_dirty().then(|| feed.table.bytes())
        });
        if is_copy {
            self.tables.step(id, Event::CaughtUp);
            self.batcher.close_within(GATHER_COPIES_FOR);
            turn.has_caught_up = true;
        }
        if let Some(bytes) = bytes {
            self.batcher.add(bytes);
        }
        turn.has_more |= self.tables.group(Group::Migrating).contains(&id);
    }

    async fn apply(&mut self, id: TableId, records: &Records) -> Result<(), Error> {
        let mut tuples = Tuples::default();
        for (commit, message) in records.iter() {
            let message = pgoutput::decode(message)?;
            let unapplied = self.tables.deliver(id, |table| {
                let Some((streaming, replay)) = replay_of(table) else { return Ok(None) };
                streaming.end_backlog_by(commit.start);
                match &message {
                    Message::Relation(relation) => {
                        streaming.describe(relation);
                        replay.relations.insert(relation.oid, Arc::new(relation.clone()));
                    }
                    Message::Change(change)
                        if !streaming.has_backlog() && replay.gone.contains(&change.relation) => {}
                    Message::Change(change)
                        if streaming.takes(commit.start, Some(change.kind))
                            && streaming.try_apply(change, commit, &mut tuples)?.is_none() =>
                    {
                        let relation = replay.relations.get(&change.relation).cloned();
                        return relation
                            .map(Some)
                            .ok_or(SourceError::Malformed("a change has no relation"));
                    }
                    _ => {}
                }
                Ok(None)
            });
            match (&message, unapplied?) {
                (Message::Truncate(oids), _) => truncate(self.tables, id, commit, oids),
                (Message::Change(change), Some(relation)) => {
                    apply_slowly(self.tables, self.inspector, id, commit, &relation, change)
                        .await?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
