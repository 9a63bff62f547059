//! Has tables refreshed at a cut: by the running service, or else by this process for as long as that takes.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waldelta_dynamic_tables::{Answer, Outcome, Request, Upkeep};
use waldelta_model::{DynamicTable, Lsn, Target, TargetLag};
use waldelta_state::{Cut, CutId};

use super::{DynamicTables, convert};
use crate::{CutReport, Error, Maintained, Maintenance, MaintenanceReport, Moment};

#[derive(Serialize)]
pub struct Refreshed {
    pub name: String,
    pub target: Target,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// What a request asks besides its tables and its cut.
#[derive(Clone, Copy, Default)]
pub(super) struct Manner {
    pub(super) is_full: bool,
    pub(super) upkeep: Upkeep,
    /// Set if the command waits for a service, and does not do the work itself.
    pub(super) only_waits: bool,
}

pub(super) fn micros(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}

impl DynamicTables {
    /// This shard's tables that `names` stand for. With no names, those that can be refreshed and that pass the test.
    pub(super) fn choose(
        &self,
        names: &[String],
        by_default: impl Fn(&DynamicTable) -> bool,
    ) -> Result<Vec<DynamicTable>, Error> {
        let graph = self.graph().share(self.pipeline.context.settings.selection.shard);
        let unknown = |name| {
            Error::InvalidSelection(format!(
                "no dynamic table is named {name:?}. `waldelta explain` lists them"
            ))
        };
        let named = names
            .iter()
            .map(|name| graph.find(name).cloned().ok_or_else(|| unknown(name)))
            .collect::<Result<Vec<_>, _>>()?;
        let is_chosen = |table: &&DynamicTable| match names {
            [] => by_default(table) && graph.paused_by(&table.target).is_none(),
            _ => named.contains(table),
        };
        Ok(graph.tables().filter(is_chosen).cloned().collect())
    }

    pub(super) fn automatic(&self, names: &[String]) -> Result<Vec<DynamicTable>, Error> {
        self.choose(names, |table| table.lag != TargetLag::Manual)
    }

    /// The targets of this pipeline that these tables come from.
    pub(super) async fn replicated_inputs(
        &self,
        tables: &[DynamicTable],
    ) -> Result<Vec<String>, Error> {
        let (inputs, stored) = (
            self.graph().inputs(tables.iter().map(|table| &table.target)),
            self.pipeline.context.state.load().await?,
        );
        let own = stored.into_iter().flat_map(|(_, checkpoint)| checkpoint.targets.into_keys());
        Ok(own.filter(|target| inputs.contains(target)).map(|target| target.to_string()).collect())
    }

    pub(super) async fn as_cut(&self, report: &CutReport) -> Result<Cut, Error> {
        let epoch = self
            .pipeline
            .context
            .state
            .load_head()
            .await?
            .map_or(0, |(_, checkpoint)| checkpoint.epoch);
        Ok(Cut {
            id: CutId { epoch, lsn: report.lsn, time: micros(report.time) },
            versions: report.tables.clone(),
        })
    }

    /// A cut of all that is committed now, of the tables' inputs. One that has failed leaves out only its dependants.
    pub(super) async fn present_cut(
        &self,
        tables: &[DynamicTable],
        stop: &CancellationToken,
    ) -> Result<Option<Cut>, Error> {
        match self.replicated_inputs(tables).await? {
            inputs if inputs.is_empty() => Ok(None),
            inputs => match self.pipeline.cut_of(&inputs, Moment::Now, stop).await {
                Ok(report) => Ok(Some(self.as_cut(&report).await?)),
                Err(Error::TablesFailed(_)) => {
                    let pipeline = self.pipeline.as_last_run().await?;
                    pipeline.with_writer(stop, pipeline.await_cut(None, None)).await?;
                    pipeline.newest_cut(None).await
                }
                Err(error) => Err(error),
            },
        }
    }

    pub(super) async fn request(
        &self,
        tables: &[DynamicTable],
        cut: Option<Cut>,
        manner: Manner,
        stop: &CancellationToken,
    ) -> Result<Answer, Error> {
        let Manner { is_full, upkeep, only_waits } = manner;
        if tables.is_empty() {
            return Ok(Answer::default());
        }
        let request = Request {
            id: Uuid::new_v4(),
            made_at: micros(SystemTime::now()),
            tables: tables.into(),
            cut,
            is_full,
            upkeep,
        };
        let (id, done) = (request.id.to_string(), stop.child_token());
        self.pipeline.context.state.prepare().await?;
        self.records.requests.put(&id, &request).await?;
        let look = || async {
            let own = self
                .records
                .answers
                .all()
                .await?
                .into_iter()
                .filter(|(name, _)| name.starts_with(&id));
            let (ids, answers): (Vec<_>, Vec<Answer>) = own.unzip();
            let cut = answers.iter().find_map(|answer| answer.cut.clone());
            let answer = Answer {
                cut,
                tables: answers.into_iter().flat_map(|answer| answer.tables).collect(),
            };
            Ok(tables
                .iter()
                .all(|table| answer.tables.contains_key(&table.target))
                .then_some((ids, answer)))
        };
        let answered = async {
            let answered = done.run_until_cancelled(self.pipeline.poll(look)).await;
            done.cancel();
            answered
        };
        let stand_in = async {
            let run = async {
                self.engine()
                    .await?
                    .run(self.links(watch::channel(None).1, true), done.clone())
                    .await
                    .map_err(convert)
            };
            if only_waits { Ok(()) } else { run.await.inspect_err(|_| done.cancel()) }
        };
        let (answered, stood_in) = tokio::join!(answered, stand_in);
        self.records.requests.delete(&[id]).await?;
        let (ids, answer) =
            answered.ok_or_else(|| stood_in.err().unwrap_or(Error::Interrupted))??;
        self.records.answers.delete(&ids).await?;
        Ok(answer)
    }

    pub(super) fn outcomes(
        tables: Vec<DynamicTable>,
        mut answer: Answer,
    ) -> Result<Vec<Refreshed>, Error> {
        let (mut done, mut failed) = (Vec::new(), Vec::new());
        for DynamicTable { name, target, .. } in tables {
            match answer.tables.remove(&target) {
                Some(Ok(outcome)) => done.push(Refreshed { name, target, outcome }),
                Some(Err(reason)) => failed.push((name, reason)),
                None => {}
            }
        }
        if failed.is_empty() { Ok(done) } else { Err(Error::TablesFailed(failed)) }
    }

    /// Brings these tables, and what they depend on, up to all that is committed now. With no names, all tables.
    pub async fn refresh(
        &self,
        names: &[String],
        is_full: bool,
        stop: &CancellationToken,
    ) -> Result<Vec<Refreshed>, Error> {
        let tables = self.choose(names, |_| true)?;
        let inputs = self.graph().inputs(tables.iter().map(|table| &table.target));
        self.pipeline.pipes.catch_up(Some(&inputs), stop).await?;
        let cut = self.present_cut(&tables, stop).await?;
        let answer =
            self.request(&tables, cut, Manner { is_full, ..Manner::default() }, stop).await?;
        Self::outcomes(tables, answer)
    }

    /// For `run --once`: brings the tables that are not manual to the newest recorded cut.
    pub async fn catch_up(&self, stop: &CancellationToken) -> Result<(), Error> {
        let (tables, inputs) =
            (self.automatic(&[])?, self.replicated_inputs(&self.automatic(&[])?).await?);
        let cut = match self.pipeline.cut_of(&inputs, Moment::Lsn(Lsn(u64::MAX)), stop).await {
            Ok(report) if !inputs.is_empty() => Some(self.as_cut(&report).await?),
            _ => self.pipeline.newest_cut(None).await?,
        };
        let answer = self.request(&tables, cut, Manner::default(), stop).await?;
        Self::outcomes(tables, answer).map(drop)
    }

    /// As [`crate::Pipeline::wait_for`], and then until the dynamic tables among `names` hold the same. With no
    /// names, all that are not manual.
    pub async fn wait_for(
        &self,
        names: &[String],
        lsn: Option<Lsn>,
        timeout: Option<Duration>,
        stop: &CancellationToken,
    ) -> Result<Lsn, Error> {
        let (own, mut others): (Vec<_>, Vec<_>) =
            names.iter().cloned().partition(|name| self.find(name).is_some());
        if own.is_empty() && !names.is_empty() {
            return self.pipeline.wait_for(names, lsn, timeout).await;
        }
        let (started, tables) = (tokio::time::Instant::now(), self.automatic(&own)?);
        let inputs = self.replicated_inputs(&tables).await?;
        if !names.is_empty() {
            let read = self.graph().inputs(tables.iter().map(|table| &table.target));
            others =
                self.pipeline.pipes.wait(Some(&others), &read, timeout).await?.unwrap_or_default();
            others.extend(inputs);
        }
        let (reached, cut, replicated) = match &others[..] {
            [] if !names.is_empty() => (None, None, Ok(())),
            [] => {
                let reached = self.pipeline.wait(lsn, timeout).await;
                match reached {
                    Ok(_) | Err(Error::TablesFailed(_)) => (
                        reached.as_ref().ok().copied(),
                        self.pipeline.newest_cut(None).await?,
                        reached.map(drop),
                    ),
                    Err(error) => return Err(error),
                }
            }
            _ => self
                .pipeline
                .await_cut_of(&others, lsn, timeout)
                .await
                .map(|cut| (Some(cut.id.lsn), Some(cut), Ok(())))?,
        };
        let (lsn, limit) = (reached.unwrap_or_default(), stop.child_token());
        let request =
            self.request(&tables, cut, Manner { only_waits: true, ..Manner::default() }, &limit);
        let watchdog = async {
            tokio::time::sleep(
                timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started.elapsed())),
            )
            .await;
            limit.cancel();
            std::future::pending().await
        };
        let answer = tokio::select! {
            answer = request => answer,
            never = watchdog => never,
        };
        match (answer, timeout) {
            (Err(Error::Interrupted), Some(after)) if !stop.is_cancelled() => {
                Err(Error::TimedOut { lsn, after, hint: " in its dynamic tables" })
            }
            (answer, _) => replicated.and(Self::outcomes(tables, answer?)).map(|_| lsn),
        }
    }

    /// As [`crate::Pipeline::maintain_and_report`]. A purge reaches every dynamic table that comes, or once came, from the purged tables.
    pub async fn maintain(
        &self,
        asked: &Maintenance,
        stop: &CancellationToken,
    ) -> Result<MaintenanceReport, Error> {
        let (own, others): (Vec<_>, Vec<_>) =
            asked.tables.iter().cloned().partition(|name| self.find(name).is_some());
        let (is_all, purges) = (asked.tables.is_empty(), asked.purges());
        let mut report = match is_all || !others.is_empty() {
            true => {
                self.pipeline
                    .maintain_and_report(
                        &Maintenance { tables: others, erase: asked.erase.clone(), ..*asked },
                        stop,
                    )
                    .await?
            }
            false => MaintenanceReport::default(),
        };
        let (graph, built) = (
            self.graph().share(self.pipeline.context.settings.selection.shard),
            self.records.tables.all().await?,
        );
        let mut named = BTreeSet::from_iter(
            own.iter().filter_map(|name| graph.find(name)).map(|table| table.target.clone()),
        );
        if purges && !is_all && !self.is_empty() {
            named.extend(report.tables.iter().map(|it| it.target.clone()));
            let all = graph.tables().map(|table| table.target.clone()).collect();
            let readers = self.engine().await?.past_readers(all, named.clone()).await;
            named.extend(readers.map_err(convert)?);
        }
        let is_reached = |table: &&DynamicTable| {
            let ancestors = graph.ancestors(&table.target).map(|it| it.target.clone());
            let mut origins = ancestors.chain(graph.inputs([&table.target]));
            is_all
                || named.contains(&table.target)
                || purges && origins.any(|it| named.contains(&it))
        };
        let is_built = |table: &&DynamicTable| {
            built.values().any(|it| it.definition.target == table.target && it.version.is_some())
                || table.lag != TargetLag::Manual
        };
        let is_able = |table: &&DynamicTable| purges || graph.paused_by(&table.target).is_none();
        let tables = Vec::from_iter(
            graph.tables().filter(is_reached).filter(is_built).filter(is_able).cloned(),
        );
        let manner = Manner {
            upkeep: if purges { Upkeep::Purge } else { Upkeep::Thorough },
            ..Manner::default()
        };
        let answer =
            self.request(&tables, self.present_cut(&tables, stop).await?, manner, stop).await?;
        for (target, result) in answer.tables {
            match result {
                Ok(done) => report.add(Maintained {
                    target,
                    files_deleted: done.files_deleted,
                    rows_removed: 0,
                }),
                Err(reason) => report.fail(&target, &reason, false),
            }
        }
        Ok(report)
    }
}
