//! `maintain`. One table that cannot be reached keeps no other from being purged.

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use waldelta_model::Target;
use waldelta_replication::Marker;
use waldelta_replication::runtime::blocking;
use waldelta_state::{Answer, Ask, Checkpoint, Status, TargetRecord, Unwritten};
use waldelta_writer::{Destination, TableVersion, TextFormat, Version, WriterError};

use super::choose;
use super::coverage::{MaintenanceReport, StillHeld};
use super::erasure::{Eraser, Plan};
use super::forget::has_vanished;
use super::inventory::Inventory;
use crate::{Error, Pipeline};

pub struct Maintenance {
    /// Tables, globs or targets. None for all.
    pub tables: Vec<String>,
    pub purge: bool,
    pub discard_history: bool,
    /// A column, and a value as the source writes it.
    pub erase: Option<(String, String)>,
}

#[derive(Debug, Serialize)]
pub struct Maintained {
    pub target: Target,
    pub files_deleted: usize,
    /// Expired or erased.
    pub rows_removed: u64,
}

impl Maintenance {
    pub fn purges(&self) -> bool {
        self.purge || self.erase.is_some()
    }
}

fn unknown_column(column: &str) -> Error {
    Error::InvalidSelection(format!(
        "--erase names the column {column:?}, which none of these tables has. If they once had, --purge removes their old versions"
    ))
}

/// None if it has a writer, without which it cannot be purged.
fn why_idle(target: &Target, record: &TargetRecord) -> Option<String> {
    let state = match &record.status {
        Status::Streaming(_) => return None,
        _ if has_vanished(record) => {
            return Some(format!(
                "its table no longer exists in the source. {}",
                Unwritten::advice(target)
            ));
        }
        Status::Copying { .. } => "it is being copied",
        Status::Failed { .. } => "it has failed",
        Status::Skipped { .. } | Status::Ignored => "it is skipped or paused",
    };
    Some(format!("{state}. Run the command again once it is streaming"))
}

impl Pipeline {
    /// Expires, compacts and vacuums now. It fails if a purge of a replicated table or a pipe has failed, or an
    /// erasure could not reach one.
    pub async fn maintain(
        &self,
        asked: &Maintenance,
        stop: &CancellationToken,
    ) -> Result<Vec<Maintained>, Error> {
        let mut report = MaintenanceReport::default();
        self.maintain_into(asked, &mut report, stop).await?;
        match (report.failure, report.unreached.first().filter(|_| asked.erase.is_some())) {
            (Some(error), _) => Err(error),
            (_, Some(it)) => {
                Err(Error::InvalidSelection(format!("cannot purge {}: {}", it.target, it.reason)))
            }
            (None, None) => Ok(report.tables),
        }
    }

    /// Does what can be done, and reports the rest. With no tables named, a purge accounts for the whole lake.
    pub async fn maintain_and_report(
        &self,
        asked: &Maintenance,
        stop: &CancellationToken,
    ) -> Result<MaintenanceReport, Error> {
        let mut report = MaintenanceReport::default();
        if asked.purges() && asked.tables.is_empty() {
            let checkpoint = self.context.state.load().await?.map(|(_, checkpoint)| checkpoint);
            let inventory = Inventory::read(self, checkpoint.as_ref()).await?;
            let column = asked.erase.as_ref().map(|(column, _)| column.as_str());
            report = MaintenanceReport::of_lake(&inventory, column, asked.purge).await?;
        }
        self.maintain_into(asked, &mut report, stop).await.map(|()| report)
    }

    async fn maintain_into(
        &self,
        asked: &Maintenance,
        report: &mut MaintenanceReport,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let others = self.pipes.maintain(asked, report, stop).await?;
        let Some(tables) = others.filter(|names| self.has_source() || !names.is_empty()) else {
            let unknown =
                asked.erase.as_ref().filter(|_| !report.knows_column && report.failure.is_none());
            return unknown.map_or(Ok(()), |(column, _)| Err(unknown_column(column)));
        };
        let (asked, pipeline) = (
            Maintenance { tables, erase: asked.erase.clone(), ..*asked },
            self.as_last_run().await?,
        );
        pipeline.with_writer(stop, pipeline.maintain_replicated(&asked, report)).await
    }

    async fn maintain_replicated(
        &self,
        asked: &Maintenance,
        report: &mut MaintenanceReport,
    ) -> Result<(), Error> {
        let checkpoint = self.await_cut(None, None).await?;
        let is_wanted = |status: &Status| matches!(status, Status::Streaming(_)) || asked.purges();
        let mut targets = choose(&checkpoint, &asked.tables, is_wanted)?;
        let plans = match &asked.erase {
            Some(erase) => {
                self.plan_erasure(&checkpoint, &mut targets, erase, asked.purge, report).await?
            }
            None => Vec::new(),
        };
        targets.retain(|target| {
            let record = checkpoint.targets.get(target).filter(|_| asked.purges());
            let Some((record, reason)) = record.and_then(|it| Some((it, why_idle(target, it)?)))
            else {
                return true;
            };
            if record.version.is_some() || matches!(record.status, Status::Copying { .. }) {
                report.miss(target, reason);
            }
            false
        });

        let erase = plans.iter().map(|plan| plan.erasure.clone()).collect();
        let (purge, discard_history) = (asked.purges(), asked.discard_history);
        let request = self.file(Ask::Maintain { targets, purge, discard_history, erase }).await?;
        self.mark(&self.context.connect().await?, Marker::Requests).await?;
        let Answer::Maintained { results, rows_removed } = self.await_answer(request.id).await?
        else {
            return Ok(());
        };
        for (target, result) in results {
            let rows_removed = rows_removed.get(&target).copied().unwrap_or(0);
            match result {
                Ok(files_deleted) => report.add(Maintained { target, files_deleted, rows_removed }),
                Err(reason) => report.fail(&target, &reason, true),
            }
        }
        for Plan { erasure, column, forms } in plans {
            let destination = self.destination(&checkpoint, &erasure.target);
            let count = move || -> Result<u64, WriterError> {
                let table = TableVersion::open(&destination, None)?;
                forms.iter().map(|form| table.count(&column, form, TextFormat::POSTGRES)).sum()
            };
            if let rows @ 1.. = blocking(count).await? {
                report.still_held.push(StillHeld { target: erasure.target, rows });
            }
        }
        Ok(())
    }

    fn destination(&self, checkpoint: &Checkpoint, target: &Target) -> Destination {
        Destination::new(self.context.owner(checkpoint), &self.context.lake, target)
    }

    /// Unless it `purges_all`, it leaves in `targets` only those of the tables that have the column.
    async fn plan_erasure(
        &self,
        checkpoint: &Checkpoint,
        targets: &mut Vec<Target>,
        (column, value): &(String, String),
        purges_all: bool,
        report: &mut MaintenanceReport,
    ) -> Result<Vec<Plan>, Error> {
        let sql = self.context.connect().await?;
        let eraser = Eraser { sql: &sql, value, key: self.context.settings.mask_key.as_ref() };
        let (mut plans, mut concerned) = (Vec::new(), std::collections::BTreeSet::new());
        for (target, record) in targets.iter().filter_map(|it| checkpoint.targets.get_key_value(it))
        {
            let destination = self.destination(checkpoint, target);
            let read =
                move || Version::open(&destination, None)?.map(|it| it.columns()).transpose();
            let columns = match (blocking(read).await, &record.status) {
                (Ok(Some(columns)), _) => columns,
                (Err(error), Status::Streaming(_)) => return Err(error.into()),
                // Nothing says which columns its files have.
                (Err(_), _) | (_, Status::Copying { .. }) => {
                    concerned.insert(&record.name);
                    continue;
                }
                (Ok(None), _) => continue,
            };
            for stored in columns.into_iter().filter(|stored| stored.stands_for(column)) {
                concerned.insert(&record.name);
                if let Status::Streaming(covered) = &record.status {
                    plans.push(eraser.plan(target, record, covered, stored).await?);
                }
            }
        }
        if concerned.is_empty() && !report.knows_column {
            return Err(unknown_column(column));
        }
        // Old versions of a table's other targets may have the column, though they do not.
        let record = |target: &Target| checkpoint.targets.get(target);
        let is_spared = |target: &mut Target| {
            !purges_all && record(target).is_some_and(|it| !concerned.contains(&it.name))
        };
        let spared = targets
            .extract_if(.., is_spared)
            .filter(|it| record(it).is_some_and(|it| it.version.is_some()));
        report.without_column.extend(spared.map(|target| target.to_string()));
        Ok(plans)
    }
}
