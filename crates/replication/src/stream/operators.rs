//! Carries out the operators' requests for rebuilds, range backfills and maintenance.

use waldelta_model::Target;
use waldelta_state::{Ask, Request};
use waldelta_storage::Folder;

use super::commits::Commits;
use super::ranges::Backfills;
use crate::catalog::Inspector;
use crate::error::Error;
use crate::lifecycle::{Event, Rest, State};
use crate::maintenance::Maintenance;
use crate::tables::{Tables, TargetTable};

/// The parts that a request can concern.
pub(super) struct Desk<'a, 'c> {
    pub(super) lake: &'a Folder,
    pub(super) tables: &'a mut Tables,
    pub(super) inspector: &'a mut Inspector,
    pub(super) commits: &'a mut Commits<'c>,
    pub(super) backfills: &'a mut Backfills,
    pub(super) maintenance: &'a mut Maintenance,
}

/// Returns whether the request is done with, once the checkpoint has been saved. Otherwise the part that
/// has taken it says when.
pub(super) async fn serve(request: Request, desk: Desk<'_, '_>) -> Result<bool, Error> {
    let Desk { lake, tables, inspector, commits, backfills, maintenance } = desk;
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
            (
                tables.iter().filter(|(_, it)| !is_passed_over(it)).map(|(id, _)| id).collect(),
                false,
                false,
            )
        }
        Ask::ResyncRange { target, range } => {
            let Some(id) = tables.find(target) else { return Ok(true) };
            backfills.add(request.id, id, range.clone());
            return Ok(false);
        }
        Ask::Maintain { targets, discard_history, .. } => {
            let ids = find(targets);
            for &id in ids.iter().filter(|_| *discard_history) {
                tables.update(id, |table| table.contents.keep_ms = table.source.options.keep_ms);
            }
            maintenance.order(request, ids, commits.batcher().number());
            commits.close_soon();
            return Ok(false);
        }
        Ask::Forget { target, deletes_data } => {
            commits.checkpointer().forget_unwritten(target);
            if let Some(id) = tables.find(target).filter(|&id| tables[id].can_be_forgotten()) {
                // The table may come back at any time. No copy of it can start while this waits.
                if *deletes_data && let Err(error) = lake.child(target.as_str()).delete_all().await
                {
                    tracing::warn!(target = target.as_str(), reason = %error, "cannot delete a table");
                }
                tables.update(id, |table| table.contents = Default::default());
            }
            return Ok(true);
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
