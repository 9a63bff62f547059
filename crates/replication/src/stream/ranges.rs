//! Range backfills, for `resync --range`: one range of a table is copied afresh while the table streams on.
//!
//! The table's changes are applied as ever, and spooled as well. Once the copy is done and the stream
//! has passed its snapshot, the copy takes the place of the range, and the spooled transactions after
//! the snapshot are applied once more, by key. All that goes into one commit. Until then the table is
//! up to date as it was, so a crash costs only the backfill, whose request is still filed.

use std::collections::{BTreeSet, VecDeque};

use tokio::time::Instant;
use uuid::Uuid;
use waldelta_model::Lsn;
use waldelta_state::ColumnRange;

use crate::catalog::Inspector;
use crate::copy::{Copied, CopiedRows, CopyRequest, Scope};
use crate::error::{COMMAND_ATTEMPTS, Error, backoff};
use crate::fingerprint::{Verdict, compare};
use crate::lifecycle::{BatchNumber, Event, State};
use crate::spool::SpoolDisk;
use crate::tables::{Intake, Replay, StreamingTable, TableId, Tables, TargetTable};

#[derive(Clone, Copy)]
enum Stage {
    Waiting {
        not_before: Instant,
    },
    Copying,
    Replaying,
    /// This batch commits it.
    Committing(BatchNumber),
}

struct Backfill {
    request: Uuid,
    table: TableId,
    range: ColumnRange,
    failures: u32,
    stage: Stage,
}

/// What the loop is to do for a backfill.
pub(super) enum Need {
    StartCopy(Box<CopyRequest>),
    CloseBatch,
    /// Its table has a spool to replay, or is to be rebuilt.
    Turn,
    /// It is done, or a rebuild will do it. The request can go once the checkpoint has been saved.
    DeleteRequest(Uuid),
}

/// Where the loop stands. It is between two transactions.
pub(super) struct Moment {
    pub(super) position: Lsn,
    pub(super) open_batch: BatchNumber,
    pub(super) has_room_for_copy: bool,
}

/// Only the first is under way.
#[derive(Default)]
pub(super) struct Backfills(VecDeque<Backfill>);

fn fits(copied: &Copied, streaming: &StreamingTable) -> bool {
    let unchanged = Verdict::InPlace { added: Vec::new(), removed: BTreeSet::new() };
    compare(&copied.table.definition, streaming.definition(), streaming.mode()) == unchanged
        && copied.shape.schema == streaming.shape().schema
}

/// Puts the copied range in place, and has the spool replayed. The error says why that cannot be.
fn start_replay(table: &mut TargetTable, position: Lsn) -> Result<(), String> {
    let altered = || "the table was altered meanwhile".to_owned();
    let copied = table.copy.take().and_then(|copy| copy.result).ok_or_else(altered)??;
    let (feed, spool) = table.feed.as_mut().zip(table.spool.as_ref()).ok_or_else(altered)?;
    let (true, Some(writer), CopiedRows::Range(backfill)) =
        (fits(&copied, &feed.table), feed.writer(), copied.rows)
    else {
        return Err(altered());
    };
    feed.intake = Intake::Replaying(writer.clone(), Replay::new(spool.end(), Vec::new()));
    feed.table.forget_relations();
    feed.table.replace_range(backfill, copied.snapshot.lsn, position);
    Ok(())
}

impl Backfills {
    pub(super) fn add(&mut self, request: Uuid, table: TableId, range: ColumnRange) {
        let stage = Stage::Waiting { not_before: Instant::now() };
        self.0.push_back(Backfill { request, table, range, failures: 0, stage });
    }

    pub(super) fn tables(&self) -> BTreeSet<TableId> {
        self.0.iter().map(|backfill| backfill.table).collect()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.0.front()?.stage {
            Stage::Waiting { not_before } => Some(not_before),
            _ => None,
        }
    }

    /// Takes the oldest one step further.
    pub(super) async fn advance(
        &mut self,
        now: Moment,
        tables: &mut Tables,
        inspector: &mut Inspector,
        disk: &SpoolDisk,
    ) -> Result<Option<Need>, Error> {
        let Some(backfill) = self.0.front_mut() else { return Ok(None) };
        let (id, table) = (backfill.table, &tables[backfill.table]);
        if !table.state().is_up_to_date() {
            // A rebuild will copy the range too.
            tables.step(id, Event::Doubted);
            return Ok(self.0.pop_front().map(|backfill| Need::DeleteRequest(backfill.request)));
        }
        let (State::Streaming(_), Some(feed)) = (table.state(), &table.feed) else {
            return Ok(None);
        };
        // Its spool, and any copy, are then those of a migration.
        if feed.is_migrating() || matches!(backfill.stage, Stage::Copying) && !feed.is_direct() {
            return Ok(None);
        }
        match (backfill.stage, table.copy.as_ref().and_then(|copy| copy.result.as_ref())) {
            (Stage::Waiting { .. }, _) if !feed.is_direct() => {
                tables.update(id, |table| table.open(disk))
            }
            (Stage::Waiting { not_before }, _)
                if now.has_room_for_copy && not_before <= Instant::now() =>
            {
                backfill.stage = Stage::Copying;
                let request = tables.update(id, |table| {
                    table.start_copy(Scope::Range(backfill.range.clone()), disk)
                });
                return Ok(request.map(|request| Need::StartCopy(request.into())));
            }
            (Stage::Copying, Some(Ok(copied)))
                if copied.snapshot.lsn.max(feed.table.position()) > now.position => {}
            (Stage::Copying, None) if table.copy.is_some() => {}
            (Stage::Copying, _) => {
                inspector.inspect(tables, &[id]).await?;
                if tables[id].feed.as_ref().is_some_and(|feed| !feed.is_migrating()) {
                    match tables.update(id, |table| start_replay(table, now.position)) {
                        Ok(()) => backfill.stage = Stage::Replaying,
                        Err(reason) => backfill.fail(tables, reason),
                    }
                }
                return Ok(Some(Need::Turn));
            }
            (Stage::Replaying, _) if feed.is_direct() => {
                backfill.stage = Stage::Committing(now.open_batch);
                return Ok(Some(Need::CloseBatch));
            }
            (Stage::Committing(batch), _)
                if batch < now.open_batch
                    && feed.progress.oldest_debt().is_none_or(|debt| debt > batch) =>
            {
                tracing::info!(
                    table = table.source.name.to_string(),
                    version = table.contents.version,
                    "copied a range"
                );
                return Ok(self
                    .0
                    .pop_front()
                    .map(|backfill| Need::DeleteRequest(backfill.request)));
            }
            _ => {}
        }
        Ok(None)
    }
}

impl Backfill {
    /// What cannot be copied as a range is rebuilt whole.
    fn fail(&mut self, tables: &mut Tables, reason: String) {
        self.failures += 1;
        self.stage = Stage::Waiting { not_before: Instant::now() + backoff(self.failures) };
        tables.update(self.table, |table| (table.copy, table.spool) = (None, None));
        tracing::warn!(
            table = tables[self.table].source.name.to_string(),
            reason,
            "retrying the copy of a range"
        );
        if self.failures >= COMMAND_ATTEMPTS {
            tables.step(
                self.table,
                Event::NeedsRebuild(format!("a range of it could not be copied: {reason}")),
            );
            tables.step(self.table, Event::Doubted);
        }
    }
}
