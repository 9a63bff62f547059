//! Carries out the operators' requests for rebuilds, range backfills, maintenance and `forget`.

use std::collections::BTreeSet;

use tokio::runtime::Handle;
use tokio::time::Instant;
use uuid::Uuid;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Ask, Request};

use super::commits::Commits;
use super::ranges::{Backfills, Moment, Need};
use super::requests::Requests;
use crate::catalog::Inspector;
use crate::context::{Context, Source};
use crate::copy::{CopyJobs, Room};
use crate::error::Error;
use crate::lifecycle::{Event, Rest, State};
use crate::maintenance::Maintenance;
use crate::spool::SpoolDisk;
use crate::tables::{Outcome, Pool, TableId, Tables, TargetTable, Ticket, Writes};

/// The parts that a request can concern.
pub(super) struct Desk<'a, 'c> {
    pub(super) context: &'a Context,
    pub(super) source: &'a Source,
    pub(super) tables: &'a mut Tables,
    pub(super) writes: &'a mut Writes,
    pub(super) inspector: &'a mut Inspector,
    pub(super) commits: &'a mut Commits<'c>,
    pub(super) maintenance: &'a mut Maintenance,
    pub(super) copies: &'a mut CopyJobs,
    pub(super) disk: &'a SpoolDisk,
}

/// A table's folder that is being deleted by its last job before the ticket.
struct Deletion {
    request: Uuid,
    table: TableId,
    ticket: Ticket,
}

/// The requests that take longer than a turn, but for maintenance, which answers its own.
#[derive(Default)]
pub(super) struct Operators {
    backfills: Backfills,
    deletions: Vec<Deletion>,
}

impl Operators {
    pub(super) fn backfilling(&self) -> BTreeSet<TableId> {
        self.backfills.tables()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.backfills.deadline()
    }

    /// Returns whether there may be more to do at once. Call between transactions.
    pub(super) async fn take_turn(
        &mut self,
        requests: &mut Requests,
        position: Lsn,
        mut desk: Desk<'_, '_>,
    ) -> Result<bool, Error> {
        let has_ended = |it: &mut Deletion| desk.writes.has_passed(it.table, it.ticket);
        let mut done =
            Vec::from_iter(self.deletions.extract_if(.., has_ended).map(|it| it.request));
        for request in requests.take(desk.context, position).await? {
            let id = request.id;
            done.extend(self.serve(request, &mut desk).await?.then_some(id));
        }
        let Desk { context, source, tables, inspector, commits, copies, disk, .. } = desk;
        let has_room_for_copy = copies.room() == Some(Room::Main);
        let now = Moment { position, open_batch: commits.batcher().number(), has_room_for_copy };
        let need = self.backfills.advance(now, tables, inspector, disk).await?;
        let has_more = need.is_some();
        match need {
            Some(Need::StartCopy(copy)) => {
                copies.start(Room::Main, context, source.server.clone(), vec![*copy])
            }
            Some(Need::CloseBatch) => commits.close_soon(),
            Some(Need::DeleteRequest(id)) => {
                commits.cuts().want_complete();
                done.push(id);
            }
            Some(Need::Turn) | None => {}
        }
        for id in done {
            commits.save(tables).await?;
            requests.finish(context, id).await?;
        }
        Ok(has_more)
    }

    /// Returns whether the request is done with, once the checkpoint has been saved. Otherwise the part that
    /// has taken it says when.
    async fn serve(&mut self, request: Request, desk: &mut Desk<'_, '_>) -> Result<bool, Error> {
        let Desk { tables, inspector, commits, maintenance, .. } = desk;
        let find = |targets: &[Target]| {
            Vec::from_iter(targets.iter().filter_map(|target| tables.find(target)))
        };
        let (ids, discards_history, is_named) = match &request.ask {
            Ask::Resync { targets, is_repair } => (find(targets), false, !is_repair),
            Ask::Discard { targets } => (find(targets), true, false),
            Ask::ResyncAll => {
                let is_passed_over = |it: &TargetTable| {
                    matches!(it.state(), State::Resting(Rest::Ignored | Rest::Skipped { .. }))
                };
                let others = tables.iter().filter(|(_, it)| !is_passed_over(it));
                (others.map(|(id, _)| id).collect(), false, false)
            }
            Ask::ResyncRange { target, range } => {
                let Some(id) = tables.find(target) else { return Ok(true) };
                self.backfills.add(request.id, id, range.clone());
                return Ok(false);
            }
            Ask::Maintain { targets, discard_history, .. } => {
                let ids = find(targets);
                for &id in ids.iter().filter(|_| *discard_history) {
                    tables
                        .update(id, |table| table.contents.keep_ms = table.source.options.keep_ms);
                }
                maintenance.order(request, ids, commits.batcher().number());
                commits.close_soon();
                return Ok(false);
            }
            Ask::Forget { target, deletes_data } => {
                return Ok(self.forget(request.id, target, *deletes_data, desk));
            }
            Ask::Pin { .. } => return Ok(false),
        };
        for &id in &ids {
            tables.step(id, Event::Resync { discards_history, is_named });
        }
        inspector.inspect(tables, &ids).await?;
        commits.cuts().want_complete();
        Ok(true)
    }

    /// Returns whether nothing is left to do.
    fn forget(
        &mut self,
        request: Uuid,
        target: &Target,
        deletes_data: bool,
        desk: &mut Desk<'_, '_>,
    ) -> bool {
        let Desk { context, tables, writes, commits, .. } = desk;
        commits.checkpointer().forget_unwritten(target);
        let Some(table) = tables.find(target).filter(|&id| tables[id].can_be_forgotten()) else {
            return true;
        };
        if !deletes_data {
            tables.update(table, TargetTable::forget_contents);
            return true;
        }
        // The table may come back at any time. No copy of it starts while it has a job.
        let (folder, target) = (context.lake.child(target.as_str()), target.clone());
        writes.run(tables.generation(table), Pool::Rebuilds, move || {
            if let Err(error) = Handle::current().block_on(folder.delete_all()) {
                tracing::warn!(target = target.as_str(), reason = %error, "cannot delete a table");
            }
            Ok(Outcome::Deleted)
        });
        self.deletions.push(Deletion { request, table, ticket: writes.ticket() });
        false
    }
}
