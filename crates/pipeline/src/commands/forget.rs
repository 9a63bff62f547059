//! `forget`: drops the record of a target that is no longer written, and perhaps its files.

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use waldelta_model::Target;
use waldelta_replication::selection::Pattern;
use waldelta_replication::{Marker, VANISHED};
use waldelta_state::{Ask, Checkpoint, Status, TargetRecord, UnwrittenTargets};
use waldelta_writer::Destination;

use super::inventory::{Inventory, inner_tables};
use crate::{Error, Pipeline};

#[derive(Debug, Serialize)]
pub struct Forgotten {
    pub target: Target,
    pub location: String,
    pub files_deleted: usize,
}

/// Whether its table has left the source, and the lake has all of its changes.
pub(super) fn has_vanished(record: &TargetRecord) -> bool {
    matches!(&record.status, Status::Skipped { reason } if reason == VANISHED)
        && record.retained.hold.is_none()
}

fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::InvalidSelection(reason))
}

impl Pipeline {
    /// Changes nothing, and counts the files that could be deleted. `name` is a target, or the name of a table that has only one to forget.
    pub async fn plan_forget(&self, name: &str) -> Result<Forgotten, Error> {
        let checkpoint = self.context.state.load().await?.map(|(_, checkpoint)| checkpoint);
        let target = self.check_forget(name, checkpoint.as_ref()).await?;
        let folder = self.context.lake.child(target.as_str());
        let files = folder.list_deep().await?;
        if let Some(inner) = inner_tables(&files).next() {
            return refuse(format!(
                "{target} has another table inside it, at {inner}. Move or delete that first"
            ));
        }
        Ok(Forgotten { target, location: folder.location().into(), files_deleted: files.len() })
    }

    async fn check_forget(
        &self,
        name: &str,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Target, Error> {
        let inventory = Inventory::read(self, checkpoint).await?;
        let unwritten = Inventory::unwritten(self, checkpoint).await?;
        let records = || checkpoint.iter().flat_map(|it| &it.targets);
        let vanished =
            records().filter(|(_, it)| has_vanished(it)).map(|(target, it)| (target, &it.name));
        let listed =
            Vec::from_iter(unwritten.iter().map(|(target, it)| (target, &it.name)).chain(vanished));

        let pattern = Pattern::new(name);
        let is_meant = |table| !pattern.is_glob() && pattern.matches(table);
        let named = Vec::from_iter(listed.iter().filter(|(_, table)| is_meant(table)));
        let selected = records().find(|(_, it)| is_meant(&it.name)).map(|(target, _)| target);
        let target = match (&named[..], selected, Target::try_from(name.to_owned())) {
            (_, _, Ok(target)) if listed.iter().any(|(own, _)| **own == target) => target,
            ([(target, _)], ..) => (*target).clone(),
            ([], Some(target), _) => target.clone(),
            ([], _, target) => target.map_err(Error::InvalidSelection)?,
            _ => return refuse(format!("{name:?} has several such targets. Name one of them")),
        };
        let is_listed = listed.iter().any(|(own, _)| **own == target);
        let is_in_the_way = |own: &&Target| {
            **own == target && !is_listed
                || own.ancestors().any(|folder| folder == target)
                || target.ancestors().any(|folder| folder == **own)
        };
        if let Some(own) = inventory.known().into_iter().find(is_in_the_way) {
            return refuse(format!(
                "{own} is still in the configuration that the service last ran with. Take it out or add its table \
                 to `exclude`, and reload the service or run `waldelta run --once`"
            ));
        }
        match inventory.open(&target).await? {
            Some(table) if inventory.is_own(&table) => Ok(target),
            None if is_listed => Ok(target),
            Some(_) => {
                refuse(format!("{target} was not written by this pipeline, so it is left alone"))
            }
            None => refuse(format!(
                "the lake has no table at {target}. `waldelta status --problems` lists the targets that are no longer written"
            )),
        }
    }

    pub async fn forget(
        &self,
        mut plan: Forgotten,
        deletes_data: bool,
        stop: &CancellationToken,
    ) -> Result<Forgotten, Error> {
        let (target, state) = (&plan.target, &self.context.state);
        let load = async || Ok::<_, Error>(state.load().await?.map(|(_, checkpoint)| checkpoint));
        let has =
            |it: &Checkpoint| it.targets.contains_key(target) || it.unwritten.contains_key(target);
        let before = load().await?;
        let was_dropped = before.as_ref().is_some_and(|it| it.targets.contains_key(target));
        if before.as_ref().is_some_and(has) {
            let pipeline = self.as_last_run().await?;
            let command = async {
                let id =
                    pipeline.file(Ask::Forget { target: target.clone(), deletes_data }).await?.id;
                pipeline.mark(&pipeline.context.connect().await?, Marker::Requests).await?;
                let is_done = || async {
                    Ok(state.requests().await?.iter().all(|it| it.id != id).then_some(()))
                };
                pipeline.poll(is_done).await
            };
            pipeline.with_writer(stop, command).await?;
        }
        let (checkpoint, folder) = (load().await?, self.context.lake.child(target.as_str()));
        if checkpoint.as_ref().and_then(|it| it.targets.get(target)).is_some_and(has_vanished) {
            let reason =
                "some of its files are left. The writer's log says why. Run the command again"
                    .into();
            return Err(Error::Stalled { table: target.to_string(), reason });
        }
        // It may have come back while the operator was being asked.
        if Inventory::read(self, checkpoint.as_ref()).await?.known().contains(target) {
            return refuse(format!("{target} is being written again, so it is not forgotten"));
        }
        if deletes_data {
            if !was_dropped {
                folder.delete_all().await?;
            }
            plan.files_deleted += self.pipes.delete_traces(target).await?;
            if let Some(checkpoint) = &checkpoint {
                Destination::new(self.context.owner(checkpoint), &self.context.lake, target)
                    .delete_cache();
            }
        }
        UnwrittenTargets::of(state).remove(target).await?;
        Ok(Forgotten { files_deleted: if deletes_data { plan.files_deleted } else { 0 }, ..plan })
    }
}
