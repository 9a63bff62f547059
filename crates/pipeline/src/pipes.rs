//! Joins the pipes to a pipeline: its commands, its service and its metrics.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use waldelta_model::{Lsn, Target};
use waldelta_pipes::{Ask, Outcome, PipeSettings, Pipes};
pub use waldelta_pipes::{
    CsvOptions, Declared, FilesInput, Format, Hasher, IngestSettings, Input, KafkaInput,
    NewColumns, OnChange, Pipe, PipeState, PipeStatus, Start,
};
use waldelta_replication::Context;
use waldelta_replication::selection::Pattern;
use waldelta_state::StateStore;

use crate::commands::problem;
use crate::metrics::{Page, count, flag};
use crate::{
    ColumnRange, Error, Finding, Level, Maintained, Maintenance, MaintenanceReport, Pipeline,
};

fn convert(error: waldelta_pipes::Error) -> Error {
    match error {
        waldelta_pipes::Error::Interrupted => Error::Interrupted,
        waldelta_pipes::Error::Storage(error) => error.into(),
        waldelta_pipes::Error::State(error) => error.into(),
        _ if error.may_pass() => {
            Error::Stalled { table: "a pipe".into(), reason: error.to_string() }
        }
        _ => Error::InvalidSelection(error.to_string()),
    }
}

/// A pipeline's pipes.
pub struct PipeSet {
    pipes: Pipes,
    name: String,
    state: Arc<StateStore>,
    /// False without `--config`. Commands then go by the pipes that the service last had, and cannot stand in for it.
    is_configured: bool,
}

/// The pipes that a command's names stand for.
pub(crate) struct Chosen {
    pub(crate) targets: Vec<Target>,
    /// The names of other tables, of which none stand for all. None if the names leave no other tables.
    pub(crate) others: Option<Vec<String>>,
}

impl PipeSet {
    /// Takes these pipes, or with None those that the service last had. It opens no connection.
    pub(crate) fn new(
        own: &Context,
        ingest: IngestSettings,
        pipes: Option<Vec<Pipe>>,
    ) -> Result<Self, Error> {
        // A context of its own shares no connection with replication.
        let is_busy = pipes.as_ref().is_some_and(|all| !all.is_empty());
        let Context { settings, lake, state, .. } =
            if is_busy { Context::open((*own.settings).clone())? } else { own.clone() };
        let (name, cache_dir, shard) =
            (settings.name.clone(), settings.cache_dir.clone(), settings.selection.shard);
        let (retention, interval) = (settings.retention(), settings.interval);
        let settings = PipeSettings {
            name: name.clone(),
            lake,
            state: state.clone(),
            cache_dir,
            retention,
            interval,
            shard,
            ingest,
        };
        let own = Self { pipes: Pipes::new(settings), name, state, is_configured: pipes.is_some() };
        own.define(pipes.unwrap_or_default());
        Ok(own)
    }

    /// A running service goes on with these.
    pub fn define(&self, pipes: Vec<Pipe>) {
        self.pipes.define(pipes);
    }

    pub fn is_empty(&self) -> bool {
        self.pipes.all().is_empty()
    }

    /// The folders of all shards' pipes, and of their rejected records.
    #[cfg(feature = "dynamic-tables")]
    pub(crate) fn folders(&self) -> BTreeSet<Target> {
        self.pipes.all().iter().flat_map(|pipe| [pipe.target(), pipe.rejected_target()]).collect()
    }

    /// The pipes' part of the service, until `stop` is cancelled.
    pub async fn run(&self, stop: &CancellationToken) -> Result<(), Error> {
        let listener = self.pipes.listen().await.map_err(convert)?;
        let serve = async {
            match listener {
                Some(listener) => listener.serve().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            result = self.pipes.run(stop) => result.map_err(convert),
            never = serve => match never {},
        }
    }

    pub async fn status(&self) -> Result<Vec<PipeStatus>, Error> {
        self.pipes.status().await.map_err(convert)
    }

    /// The pipes that a command can reach.
    async fn known(&self) -> Result<Vec<PipeStatus>, Error> {
        if self.is_configured && self.is_empty() {
            return Ok(Vec::new());
        }
        let (mut all, own) = (self.status().await?, self.pipes.own());
        for status in &mut all {
            match own.iter().find(|pipe| pipe.name == status.table) {
                Some(pipe) if pipe.options.paused => status.state = PipeState::Paused,
                Some(_) => status.state = PipeState::Loading,
                None => {}
            }
        }
        all.retain(|status| {
            !self.is_configured || own.iter().any(|pipe| pipe.name == status.table)
        });
        Ok(all)
    }

    async fn replicates(&self, pattern: &Pattern) -> Result<bool, Error> {
        Ok(self
            .state
            .load()
            .await?
            .is_some_and(|(_, it)| it.targets.values().any(|record| pattern.matches(&record.name))))
    }

    /// With no names, all that pass the test. A glob may stand for replicated tables as well.
    async fn choose(
        &self,
        names: &[String],
        by_default: impl Fn(&PipeStatus) -> bool,
    ) -> Result<Chosen, Error> {
        let (all, mut targets, mut others) = (self.known().await?, BTreeSet::new(), Vec::new());
        for name in names {
            let pattern = Pattern::new(name);
            let is_meant = |it: &&PipeStatus| {
                it.target.as_str() == name
                    || pattern.matches(&it.table) && (!pattern.is_glob() || by_default(it))
            };
            let own = Vec::from_iter(all.iter().filter(is_meant).map(|it| it.target.clone()));
            others.extend(
                (own.is_empty() || pattern.is_glob() && self.replicates(&pattern).await?)
                    .then(|| name.clone()),
            );
            targets.extend(own);
        }
        targets.extend(
            all.iter().filter(|it| names.is_empty() && by_default(it)).map(|it| it.target.clone()),
        );
        Ok(Chosen {
            targets: targets.into_iter().collect(),
            others: Some(others).filter(|it| names.is_empty() || !it.is_empty()),
        })
    }

    async fn outcomes(
        &self,
        targets: &[Target],
        ask: Ask,
        stands_in: bool,
        stop: &CancellationToken,
    ) -> Result<Vec<Outcome>, Error> {
        let is_stopped =
            |it: &PipeStatus| targets.contains(&it.target) && it.state == PipeState::Stopped;
        if stands_in
            && !self.is_configured
            && !targets.is_empty()
            && self.status().await?.iter().any(is_stopped)
        {
            return Err(Error::InvalidSelection(
                "no service runs the pipes, so this needs their --config".into(),
            ));
        }
        self.pipes.ask(targets, ask, stands_in && self.is_configured, stop).await.map_err(convert)
    }

    async fn ask(
        &self,
        targets: &[Target],
        ask: Ask,
        stands_in: bool,
        stop: &CancellationToken,
    ) -> Result<Vec<Outcome>, Error> {
        let outcomes = self.outcomes(targets, ask, stands_in, stop).await?;
        let failures = targets
            .iter()
            .zip(&outcomes)
            .filter_map(|(target, it)| Some((target.to_string(), it.failure.clone()?)));
        match Vec::from_iter(failures) {
            failures if failures.is_empty() => Ok(outcomes),
            failures if outcomes.iter().any(|it| it.failure.is_some() && !it.may_pass) => {
                Err(Error::TablesFailed(failures))
            }
            mut failures => Err(failures
                .pop()
                .map_or(Error::Interrupted, |(table, reason)| Error::Stalled { table, reason })),
        }
    }

    /// Loads all that the sources of these pipes have now. With None, of all that are not paused.
    pub async fn catch_up(
        &self,
        among: Option<&BTreeSet<Target>>,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let is_wanted = |it: &PipeStatus| {
            it.state != PipeState::Paused && among.is_none_or(|all| all.contains(&it.target))
        };
        if self.is_configured {
            self.ask(&self.choose(&[], is_wanted).await?.targets, Ask::CatchUp, true, stop)
                .await
                .map(drop)
        } else {
            Ok(())
        }
    }

    /// Waits until the service has loaded what the pipes among `names` and `also` have now. Returns the other names.
    /// With None it waits for all that are not paused.
    pub(crate) async fn wait(
        &self,
        names: Option<&[String]>,
        also: &BTreeSet<Target>,
        timeout: Option<Duration>,
    ) -> Result<Option<Vec<String>>, Error> {
        let Chosen { mut targets, others } = match names {
            Some([]) => Chosen { targets: Vec::new(), others: None },
            _ => self.choose(names.unwrap_or_default(), |it| it.state != PipeState::Paused).await?,
        };
        let known = if names.is_none() { Vec::new() } else { self.known().await? };
        if let Some(paused) =
            known.iter().find(|it| it.state == PipeState::Paused && targets.contains(&it.target))
        {
            return Err(Error::TablesFailed(vec![(paused.name.clone(), "it is paused".into())]));
        }
        let read = known
            .into_iter()
            .filter(|it| it.state != PipeState::Paused && also.contains(&it.target))
            .map(|it| it.target);
        targets.extend(Vec::from_iter(read.filter(|it| !targets.contains(it))));
        let limit = CancellationToken::new();
        let watchdog = async {
            tokio::time::sleep(timeout.unwrap_or(Duration::MAX)).await;
            limit.cancel();
            std::future::pending().await
        };
        let answer = tokio::select! {
            answer = self.ask(&targets, Ask::CatchUp, false, &limit) => answer,
            never = watchdog => never,
        };
        match (answer, timeout) {
            (Err(Error::Interrupted), Some(after)) => {
                let is_stopped =
                    self.status().await?.iter().any(|it| it.state == PipeState::Stopped);
                let hint = if is_stopped { ", and `waldelta run` is not running" } else { "" };
                Err(Error::TimedOut { lsn: Lsn::default(), after, hint })
            }
            (answer, _) => answer.map(|_| others),
        }
    }

    /// Loads the named pipes afresh, and returns when that is done. Also returns the names that are no pipes'.
    pub async fn resync(
        &self,
        names: &[String],
        range: Option<ColumnRange>,
        may_discard: bool,
        stop: &CancellationToken,
    ) -> Result<(Vec<Target>, Vec<String>), Error> {
        let Chosen { targets, others } = self.choose(names, |_| false).await?;
        self.ask(&targets, Ask::Resync { range, may_discard }, true, stop).await?;
        Ok((targets, others.unwrap_or_default()))
    }

    /// Returns the names of the other tables that were asked for, if any were.
    pub(crate) async fn maintain(
        &self,
        asked: &Maintenance,
        report: &mut MaintenanceReport,
        stop: &CancellationToken,
    ) -> Result<Option<Vec<String>>, Error> {
        let Chosen { targets, others } = self.choose(&asked.tables, |_| true).await?;
        let ask = Ask::Maintain { purge: asked.purge, erase: asked.erase.clone() };
        let outcomes = self.outcomes(&targets, ask, true, stop).await?;
        for (target, Outcome { failure, may_pass, erased, files_deleted }) in
            targets.into_iter().zip(outcomes)
        {
            report.knows_column |= erased.is_some();
            match failure {
                Some(reason) => report.fail(&target, &reason, may_pass),
                None => report.add(Maintained {
                    target,
                    files_deleted,
                    rows_removed: erased.unwrap_or(0),
                }),
            }
        }
        Ok(others)
    }

    pub(crate) fn mark(&self) -> uuid::Uuid {
        self.pipes.mark()
    }

    /// Deletes what a pipe that had this target kept outside its folder. Returns how many files that were.
    pub(crate) async fn delete_traces(&self, target: &Target) -> Result<usize, Error> {
        self.pipes.delete_traces(target).await.map_err(convert)
    }

    /// The target of the pipe with exactly this name.
    pub(crate) async fn find(&self, name: &str) -> Result<Option<Target>, Error> {
        Ok(self.choose(&[name.into()], |_| false).await?.targets.pop())
    }

    pub(crate) fn destination(&self, target: &Target) -> waldelta_writer::Destination {
        self.pipes.destination(target)
    }

    pub(crate) async fn check(&self) -> Vec<Finding> {
        let check = async |pipe: Arc<Pipe>| match self.pipes.check(pipe.clone()).await {
            Ok(message) => Finding::ok(&pipe.name, message),
            Err(error) => problem(&pipe.name, Level::Error, error),
        };
        futures::future::join_all(self.pipes.own().into_iter().map(check)).await
    }

    /// In Prometheus's text format. Only the process that loads a pipe reports it.
    pub fn metrics(&self, pipes: &[PipeStatus]) -> String {
        use PipeState::{Failed, Loading, Paused, Stalled};
        let mut page = Page::new(&self.name);
        let is_writer = flag(self.pipes.is_writer()).filter(|_| !self.is_empty());
        page.put("pipes_writer", "Whether this process loads pipes", &[], is_writer);
        for (pipe, totals) in pipes.iter().filter_map(|pipe| Some((pipe, pipe.totals?))) {
            let own = [("pipe", &*pipe.name), ("target", pipe.target.as_str())];
            for (state, name) in
                [(Loading, "loading"), (Stalled, "stalled"), (Failed, "failed"), (Paused, "paused")]
            {
                page.put(
                    "pipe_state",
                    "1 for the state that a pipe is in",
                    &[own[0], own[1], ("state", name)],
                    flag(pipe.state == state),
                );
            }
            for (name, help, value) in [
                ("pipe_rows", "Rows in a pipe's table", pipe.rows),
                ("pipe_lag", "Records, files or requests that wait to be loaded", pipe.lag),
                ("pipe_rejected_rows", "Records in a pipe's rejected table", Some(pipe.rejected)),
                ("pipe_records_total", "Records that were read into rows", Some(totals.records)),
                ("pipe_rescued_rows_total", "Rows with a value in _rescued", Some(totals.rescued)),
                ("pipe_failures_total", "Failed attempts to load a pipe", Some(totals.failures)),
            ] {
                page.put(name, help, &own, value.and_then(count));
            }
        }
        page.into_text()
    }
}

impl Pipeline {
    /// Gives it these pipes, or with None those that its service last had. Without this it has none.
    pub fn with_pipes(
        self,
        ingest: IngestSettings,
        pipes: Option<Vec<Pipe>>,
    ) -> Result<Self, Error> {
        Ok(Self { pipes: PipeSet::new(&self.context, ingest, pipes)?.into(), ..self })
    }

    pub fn pipes(&self) -> &PipeSet {
        &self.pipes
    }

    /// False for a pipeline that has only pipes.
    pub fn has_source(&self) -> bool {
        !self.context.settings.source.is_absent()
    }
}
