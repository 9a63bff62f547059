//! Carries out the operators' requests for rebuilds, range backfills, maintenance and `forget`.

use uuid::Uuid;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Ask, Request};

use super::commits::Commits;
use super::deletions::Deletions;
use super::ranges::{Backfills, Moment, Need};
use super::requests::Requests;
use crate::catalog::Inspector;
use crate::context::{Context, Source};
use crate::copy::{CopyJobs, Room};
use crate::error::Error;
use crate::lifecycle::{Event, Rest, State};
use crate::maintenance::Maintenance;
use crate::spool::SpoolDisk;
use crate::tables::{Tables, TargetTable};

/// The parts that a request can concern.
pub(super) struct Desk<'a, 'c> {
    pub(super) context: &'a Context,
    pub(super) source: &'a Source,
    pub(super) tables: &'a mut Tables,
    pub(super) inspector: &'a mut Inspector,
    pub(super) commits: &'a mut Commits<'c>,
    pub(super) backfills: &'a mut Backfills,
    pub(super) deletions: &'a mut Deletions,
    pub(super) maintenance: &'a mut Maintenance,
    pub(super) copies: &'a mut CopyJobs,
    pub(super) disk: &'a SpoolDisk,
}

impl Desk<'_, '_> {
    /// Returns whether there may be more to do at once. Call between transactions.
    pub(super) async fn take_turn(
        mut self,
        requests: &mut Requests,
        position: Lsn,
    ) -> Result<bool, Error> {
        let mut done = self.deletions.take_served();
        for request in requests.take(self.context, position).await? {
            let id = request.id;
            done.extend(self.serve(request).await?.then_some(id));
        }
        let Self { context, source, tables, inspector, commits, backfills, copies, disk, .. } =
            self;
        let has_room_for_copy = copies.room() == Some(Room::Main);
        let now = Moment { position, open_batch: commits.batcher().number(), has_room_for_copy };
        let need = backfills.advance(now, tables, inspector, disk).await?;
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
    async fn serve(&mut self, request: Request) -> Result<bool, Error> {
        let Self { tables, inspector, commits, backfills, maintenance, .. } = self;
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
                backfills.add(request.id, id, range.clone());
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
                return self.forget(request.id, target, *deletes_data).await;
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
    async fn forget(
        &mut self,
        request: Uuid,
        target: &Target,
        deletes_data: bool,
    ) -> Result<bool, Error> {
        let Self { context, tables, commits, deletions, .. } = self;
        commits.checkpointer().forget_unwritten(target);
        let Some(id) = tables.find(target).filter(|&id| tables[id].can_be_forgotten()) else {
            return Ok(true);
        };
        if deletes_data {
            tables.step(id, Event::RowsGivenUp);
            commits.save(tables).await?;
            deletions.start(request, id, context.lake.child(target.as_str()));
        } else {
            tables.update(id, |table| table.contents = Default::default());
        }
        Ok(!deletes_data)
    }
}
