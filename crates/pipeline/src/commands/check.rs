//! `check`: all that would go wrong in the next run, at once. It changes nothing in the source.

use std::collections::BTreeMap;
use std::io::Write;

use serde::Serialize;
use uuid::Uuid;
use waldelta_model::{Target, cause_and_fix};
use waldelta_state::{Ask, Checkpoint, Unwritten};
use waldelta_wal_reader::{Catalog, Finding, Level, Replication, Server, SourceError, Sql};

use super::next_step::{Cost, Pending, copy};
use crate::{Error, OnGap, Pipeline};
use waldelta_replication::Attempt;
use waldelta_replication::copy_server;
use waldelta_replication::selection::Selector;
use waldelta_replication::selection::advice;
use waldelta_replication::selection::check_folders;
use waldelta_replication::selection::departures;
use waldelta_replication::selection::still_in_lake;
use waldelta_replication::selection::{Problem, SelectedTable, describe_resolved, resolve};

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    /// Whether there is no error.
    pub ok: bool,
    pub findings: Vec<Finding>,
    /// Those of `changes` that cost a whole copy.
    pub rebuilds: Vec<Rebuild>,
    pub changes: Vec<PendingChange>,
}

#[derive(Debug, Serialize)]
pub struct PendingChange {
    pub name: String,
    pub target: Target,
    pub cost: Cost,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Rebuild {
    pub name: String,
    pub target: Target,
    pub reason: String,
}

impl CheckReport {
    pub(crate) fn add_change(&mut self, change: PendingChange) {
        if let PendingChange { name, target, cost: Cost::Copy, reason } = &change {
            self.rebuilds.push(Rebuild {
                name: name.clone(),
                target: target.clone(),
                reason: reason.clone(),
            });
        }
        self.changes.push(change);
    }
}

pub(crate) fn problem(subject: impl ToString, level: Level, text: impl ToString) -> Finding {
    let text = text.to_string();
    let (message, fix) = cause_and_fix(&text);
    Finding::problem(subject, level, message, fix.unwrap_or("Mend that, and check again"))
}

fn finding<T>(
    subject: &str,
    result: &Result<T, impl ToString>,
    otherwise: impl ToString,
) -> Finding {
    match result {
        Ok(_) => Finding::ok(subject, otherwise),
        Err(error) => problem(subject, Level::Error, error.to_string()),
    }
}

impl Pipeline {
    pub async fn check(&self) -> CheckReport {
        let mut report = CheckReport::default();
        let cache = &self.context.settings.cache_dir;
        let cached = self.context.settings.check_cache_space().and_then(|()| {
            let created =
                std::fs::create_dir_all(cache).and_then(|()| tempfile::tempfile_in(cache));
            let written = created.and_then(|mut file| file.write_all(b"probe"));
            written.map_err(|error| {
                format!("cannot write to {}: {error}. Change cache_dir", cache.display())
            })
        });
        let state =
            async { self.context.state.may_prepare().await.and(self.context.state.load().await) };
        let (server, lake, state) =
            tokio::join!(self.context.settings.source.primary(), self.context.lake.probe(), state);
        let checked = async {
            let server = server?;
            let checkpoint =
                state.as_ref().ok().map(|stored| stored.as_ref().map(|(_, checkpoint)| checkpoint));
            self.check_source(&server, checkpoint, lake.is_ok(), &mut report).await
        };
        let checked = checked.await;
        let subject = match &checked {
            Err(Error::Source(SourceError::TooOld { .. })) => "version",
            Err(Error::InvalidSelection(_)) => "tables",
            _ => "connection",
        };
        if self.has_source() {
            report
                .findings
                .insert(0, finding(subject, &checked, "it is direct, and to the primary"));
        }
        report.findings.extend([
            finding(
                "lake",
                &lake,
                format!(
                    "{} can be written, and refuses to overwrite a commit",
                    self.context.lake.location()
                ),
            ),
            finding("state", &state, "it can be read"),
            finding("cache", &cached, format!("{} can be written", cache.display())),
        ]);
        report.findings.extend(self.pipes.check().await);
        report.ok = report.findings.iter().all(|finding| finding.level < Level::Error);
        report
    }

    /// `stored` is None if the state cannot be read, so that nobody knows what is ours.
    async fn check_source(
        &self,
        server: &Server,
        stored: Option<Option<&Checkpoint>>,
        has_lake: bool,
        report: &mut CheckReport,
    ) -> Result<(), Error> {
        let (sql, publications) = (server.sql().await?, self.context.settings.publications());
        report.findings.extend(sql.diagnose(&self.context.settings.name).await?);
        let may_replicate = report.findings.iter().all(|finding| finding.level < Level::Error);
        if may_replicate && self.context.settings.copy_source.is_some() {
            let usable = copy_server(&self.context.settings, server).await;
            report.findings.push(finding("copy_url", &usable, "copies can be taken from it"));
        }
        let mut replication = match may_replicate {
            true => Some(Replication::connect(server).await?),
            false => None,
        };
        let timeline = match &mut replication {
            Some(replication) => replication.timeline().await?,
            None => 0,
        };
        let attempt = Attempt::new(&self.context, &sql, timeline).await?;
        let checkpoint = stored
            .flatten()
            .cloned()
            .unwrap_or_else(|| attempt.new_epoch(Uuid::new_v4(), 0, BTreeMap::new()));
        let mut asked: BTreeMap<Target, String> = BTreeMap::new();
        if let Some(stored) = stored {
            let usable = publications.check(&sql, &checkpoint.pipeline.to_string()).await;
            report.findings.push(finding("publication", &usable, "it exists, or can be created"));
            let requests: Vec<Ask> = self
                .context
                .state
                .requests()
                .await?
                .into_iter()
                .map(|request| request.ask)
                .collect();
            let (slot, mut all) =
                self.check_slot(&attempt, &sql, replication.as_mut(), stored, &requests).await?;
            report.findings.push(slot);
            for ask in requests {
                match ask {
                    Ask::Resync { targets, .. } | Ask::Discard { targets } => asked.extend(
                        targets.into_iter().map(|target| (target, "resync was asked for".into())),
                    ),
                    Ask::ResyncAll => all = all.or(Some("resync was asked for".into())),
                    _ => {}
                }
            }
            let others = checkpoint.targets.iter().filter(|(_, record)| !record.has_kept_rows());
            asked.extend(others.filter_map(|(target, _)| Some((target.clone(), all.clone()?))));
        }
        if let Some(replication) = replication {
            replication.close().await;
        }

        attempt.check_shard(&checkpoint)?;
        let (catalog, mut selector) =
            (Catalog::new(&sql, &publications), Selector::new(&self.context.settings.selection));
        selector.keep_targets_for(checkpoint.targets.values().map(|record| &record.name));
        let resolved = resolve(&selector, catalog).await?;
        let departed = departures(&checkpoint, &selector, &resolved).into_iter();
        let departed = departed.map(|departure| (departure.target, departure.record));
        for Unwritten { name, reason, .. } in
            still_in_lake(&self.context, &checkpoint, departed).await.into_values()
        {
            report.findings.push(problem(name, Level::Warning, reason));
        }
        let tables =
            describe_resolved(&self.context.settings, catalog, resolved, Some(&checkpoint)).await?;
        let targets = tables
            .iter()
            .filter(|_| has_lake && stored.is_some())
            .map(|table| table.target.clone());
        let mut folders =
            check_folders(&self.context, &checkpoint, targets.collect()).await.into_iter();
        for SelectedTable { target, wanted, table } in tables {
            let (name, record) = (
                wanted.name.to_string(),
                checkpoint.targets.get(&target).filter(|record| record.version.is_some()),
            );
            let step = match (&table, folders.next()) {
                (Err(Problem::Skipped(reason)), _) => Err((Level::Warning, reason.clone())),
                // Only the very first run refuses to start over such a table.
                (Err(Problem::Refused(reason)), _)
                    if !wanted.is_named && record.is_none() && matches!(stored, Some(Some(_))) =>
                {
                    Err((Level::Warning, reason.clone()))
                }
                (Err(problem), _) => Err((Level::Error, problem.reason().to_owned())),
                (_, Some(Err(error))) => Err((Level::Error, error.to_string())),
                (Ok(table), _) => {
                    let (settings, version) = (&self.context.settings, server.version);
                    let pending = record.map(|record| Pending {
                        settings,
                        version,
                        record,
                        wanted: &wanted,
                        table,
                    });
                    let step =
                        asked.remove(&target).map(copy).or_else(|| Some(pending?.next_step()));
                    step.unwrap_or(Ok(None)).map_err(|reason| (Level::Error, reason))
                }
            };
            let warnings =
                table.iter().flat_map(|table| advice::all(table, &wanted.options.shaping));
            let mut findings =
                Vec::from_iter(warnings.map(|text| problem(&name, Level::Warning, text)));
            let left_out = table.iter().flat_map(|table| &table.left_out_parts);
            findings
                .extend(left_out.map(|(_, unfit)| problem(&name, Level::Error, unfit.reason())));
            match &step {
                Ok(_) if !findings.is_empty() => {}
                Ok(_) => {
                    findings.push(Finding::ok(&name, format!("it can be replicated to {target}")))
                }
                Err((level, reason)) => findings.push(problem(&name, *level, reason)),
            }
            report.findings.extend(findings);
            if let Ok(Some((cost, reason))) = step {
                report.add_change(PendingChange { name, target, cost, reason });
            }
        }
        Ok(())
    }

    /// Also returns the gap that the next run would cross, if any.
    async fn check_slot(
        &self,
        attempt: &Attempt<'_>,
        sql: &Sql,
        replication: Option<&mut Replication>,
        checkpoint: Option<&Checkpoint>,
        requests: &[Ask],
    ) -> Result<(Finding, Option<String>), Error> {
        let slot = sql.slot(&self.context.settings.name).await?;
        let id = checkpoint.map_or_else(Uuid::new_v4, |checkpoint| checkpoint.pipeline);
        if let Err(error) = attempt.check_ownership(slot.as_ref(), checkpoint, id).await {
            return Ok((problem("slot", Level::Error, error), None));
        }
        // A running service has proved the slot, and moves it as we look.
        let gap = match checkpoint
            .zip(replication)
            .filter(|_| slot.as_ref().is_none_or(|slot| !slot.active))
        {
            Some((checkpoint, replication)) => {
                attempt.find_gap(checkpoint, slot.as_ref(), replication).await?
            }
            None => None,
        };
        Ok(match gap {
            None if slot.is_some() => (Finding::ok("slot", "it is this pipeline's"), None),
            None => (Finding::ok("slot", "it will be created"), None),
            Some(gap)
                if self.context.settings.on_gap == OnGap::Resync
                    || requests.contains(&Ask::ResyncAll) =>
            {
                (
                    Finding::problem(
                        "slot",
                        Level::Warning,
                        &gap,
                        "The next run copies all tables afresh",
                    ),
                    Some(gap.to_string()),
                )
            }
            Some(gap) => (problem("slot", Level::Error, Error::Gap(gap)), None),
        })
    }
}
