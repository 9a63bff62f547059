//! Joins the dynamic tables to a pipeline: its cuts, its commands and its service.

mod commands;
mod requests;
mod status;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{OnceCell, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use waldelta_dynamic_tables::{
    self as sql, Engine, EngineSettings, Graph, Links, Records, Totals, Upcoming,
};
use waldelta_model::{DynamicTable, SqlLimits, Target, TargetLag};
use waldelta_replication::Context;
use waldelta_replication::selection::check_options;
use waldelta_state::Cut;

pub use self::commands::Explained;
pub use self::requests::Refreshed;
pub use self::status::{DynamicState, DynamicStatus};
use crate::{Error, Pipeline, Standing};

/// A table with a shorter lag needs a cut after every batch, and not only after each catalog poll.
const SHORT_LAG: Duration = Duration::from_secs(30);
const ANNOUNCE_EVERY: Duration = Duration::from_millis(100);
const ASK_SOURCE_WITHIN: Duration = Duration::from_secs(10);

fn convert(error: sql::Error) -> Error {
    let stalled = |reason| Error::Stalled { table: "the result of the SQL".into(), reason };
    match error {
        sql::Error::Interrupted => Error::Interrupted,
        // It names its table, which may be one that is only read.
        sql::Error::Writer(error) => {
            Arc::try_unwrap(error).map_or_else(|shared| stalled(shared.to_string()), Error::Writer)
        }
        _ if error.severity() == waldelta_model::Severity::Transient => stalled(error.to_string()),
        _ => Error::InvalidSelection(error.to_string()),
    }
}

/// A pipe's columns are not known before its records are.
fn reads_pipe(graph: &Graph, table: &DynamicTable, pipeline: &Pipeline) -> bool {
    !graph.inputs([&table.target]).is_disjoint(&pipeline.pipes.folders())
}

/// The target of a dynamic table that the service has had.
pub(crate) async fn recorded_target(
    pipeline: &Pipeline,
    name: &str,
) -> Result<Option<Target>, Error> {
    let records = Records::new(&pipeline.context.state).tables.all().await?.into_values();
    Ok(records
        .map(|record| record.definition)
        .find(|table| table.is_named(name))
        .map(|table| table.target))
}

/// The targets of those that the service last had, and whether each has been built.
pub(crate) async fn recorded_targets(pipeline: &Pipeline) -> Result<Vec<(Target, bool)>, Error> {
    let records = Records::new(&pipeline.context.state).tables.all().await?.into_values();
    Ok(records.map(|it| (it.definition.target, it.version.is_some())).collect())
}

/// A pipeline's dynamic tables. While it has none, it starts no thread and costs nothing.
pub struct DynamicTables {
    pipeline: Arc<Pipeline>,
    limits: SqlLimits,
    records: Records,
    engine: OnceCell<Engine>,
    graph: watch::Sender<Arc<Graph>>,
    totals: watch::Sender<Option<BTreeMap<Target, Totals>>>,
}

impl DynamicTables {
    /// It has no tables until they are defined.
    pub fn new(pipeline: Arc<Pipeline>, limits: SqlLimits) -> Self {
        let (records, (engine, graph, totals)) =
            (Records::new(&pipeline.context.state), Default::default());
        Self { pipeline, limits, records, engine, graph, totals }
    }

    async fn engine(&self) -> Result<&Engine, Error> {
        let open = || async {
            // A context of its own shares no connection with replication.
            let Context { settings, lake, state, .. } =
                Context::open((*self.pipeline.context.settings).clone())?;
            let (name, cache_dir, limits) =
                (settings.name.clone(), settings.cache_dir.clone(), self.limits);
            let stored = if settings.retention.is_none() { state.load_head().await? } else { None };
            let retention = stored.map_or(settings.retention(), |(_, checkpoint)| {
                Duration::from_millis(checkpoint.retention_ms)
            });
            Engine::open(EngineSettings { name, lake, state, cache_dir, retention, limits })
                .map_err(convert)
        };
        self.engine.get_or_try_init(open).await
    }

    fn graph(&self) -> Arc<Graph> {
        self.graph.borrow().clone()
    }

    pub fn is_empty(&self) -> bool {
        self.graph().tables().next().is_none()
    }

    /// The table that a name or a target stands for.
    pub fn find(&self, name: &str) -> Option<DynamicTable> {
        self.graph().find(name).cloned()
    }

    async fn parse(&self, tables: Vec<DynamicTable>) -> Result<Arc<Graph>, Error> {
        if tables.is_empty() {
            Ok(Arc::default())
        } else {
            self.engine().await?.graph(tables).await.map_err(convert)
        }
    }

    /// Takes these tables, or with None those that the service last had. Only their syntax and names are checked.
    pub async fn define(&self, tables: Option<Vec<DynamicTable>>) -> Result<(), Error> {
        let tables = match tables {
            Some(tables) => tables,
            None => self
                .records
                .tables
                .all()
                .await?
                .into_values()
                .map(|record| record.definition)
                .collect(),
        };
        self.graph.send_replace(self.parse(tables).await?);
        Ok(())
    }

    /// The tables that `pipeline` and its other shards replicate, as the source has them now. None if that
    /// does not answer.
    async fn upcoming(pipeline: &Pipeline) -> Option<Upcoming> {
        let mut settings = (*pipeline.context.settings).clone();
        settings.selection.shard = None;
        let context = &pipeline.context.with_settings(settings, false);
        let settings = &context.settings;
        let selected = async { check_options(context, &context.connect().await.ok()?).await.ok() };
        let selected = timeout(ASK_SOURCE_WITHIN, selected).await.ok()??.into_iter();
        let shaped = selected.filter_map(|it| {
            let table = it.table.ok()?;
            let schema = settings.shape(&table.definition, &it.wanted.options).ok()?.schema;
            Some((it.target, (schema, table.definition, table.semantics)))
        });
        Some(shaped.collect())
    }

    /// Refuses new or changed SQL that does not fit the tables of `pipeline`. A table that has run before fails
    /// by itself if it no longer fits, so that it cannot keep replication from starting.
    pub async fn validate(
        &self,
        tables: Vec<DynamicTable>,
        pipeline: &Pipeline,
    ) -> Result<Validated, Error> {
        let graph = self.parse(tables).await?;
        if graph.tables().next().is_none() {
            return Ok(Validated(graph));
        }
        let Ok(known) = self.records.tables.all().await else { return Ok(Validated(graph)) };
        let is_new = |table: &DynamicTable| {
            known.values().all(|it| {
                !it.definition.is_same_table(table) || it.definition.refresh != table.refresh
            })
        };
        if graph.tables().any(is_new)
            && let Some(upcoming) = Self::upcoming(pipeline).await
        {
            let plans =
                self.engine().await?.explain(graph.clone(), upcoming).await.map_err(convert)?;
            for (table, plan) in
                graph.tables().zip(plans).filter(|(it, _)| !reads_pipe(&graph, it, pipeline))
            {
                if let Some(sql::Error::Sql(message)) = plan.err().filter(|_| is_new(table)) {
                    return Err(Error::InvalidSelection(format!(
                        "dynamic table {}: {message}",
                        table.name
                    )));
                }
            }
        }
        Ok(Validated(graph))
    }

    /// A running service goes on with these.
    pub fn adopt(&self, Validated(graph): Validated) {
        let is_hasty = |table: &DynamicTable| {
            matches!(table.lag, TargetLag::Within(lag) if lag < SHORT_LAG) && !table.options.paused
        };
        self.pipeline.context.monitor.wants_every_cut.store(graph.tables().any(is_hasty), Relaxed);
        self.graph.send_replace(graph);
    }

    fn links(&self, cuts: watch::Receiver<Option<Arc<Cut>>>, is_standing_in: bool) -> Links {
        let context = &self.pipeline.context;
        let (graph, totals, shard) =
            (self.graph.subscribe(), self.totals.clone(), context.settings.selection.shard);
        Links {
            graph,
            shard,
            cuts,
            nudges: context.monitor.nudges.subscribe(),
            totals,
            is_standing_in,
        }
    }

    /// Passes on the cuts of this process's replication, for as long as it holds the slot.
    async fn follow_cuts(&self, own: &watch::Sender<Option<Arc<Cut>>>) -> Infallible {
        let monitor = &self.pipeline.context.monitor;
        let (mut cuts, mut standing) =
            (monitor.newest_cut.subscribe(), monitor.standing.subscribe());
        loop {
            let is_writer = *standing.borrow_and_update() == Standing::Writer;
            own.send_replace(cuts.borrow_and_update().clone().filter(|_| is_writer));
            tokio::select! {
                _ = cuts.changed() => {}
                _ = standing.changed() => {}
            }
        }
    }

    /// Tells other processes of each cut, unless this one refreshes all tables itself.
    async fn announce_cuts(&self, mut cuts: watch::Receiver<Option<Arc<Cut>>>) -> Infallible {
        loop {
            let _ = cuts.changed().await;
            let refreshes_all = self.totals.borrow().is_some()
                && self.pipeline.context.settings.selection.shard.is_none();
            let cut =
                cuts.borrow_and_update().clone().filter(|_| !refreshes_all && !self.is_empty());
            if let Some(cut) = cut {
                let _ = self
                    .records
                    .announce(&cut)
                    .await
                    .inspect_err(|error| tracing::debug!(%error, "cannot announce a cut"));
                sleep(ANNOUNCE_EVERY).await;
            }
        }
    }

    /// The dynamic tables' part of the service, until `stop` is cancelled. Without `refreshes`, it only lets
    /// other processes know of this one's cuts.
    pub async fn run(&self, refreshes: bool, stop: &CancellationToken) -> Result<(), Error> {
        let is_needed = async {
            // The records of tables that are no longer defined must go.
            if self.is_empty() && !self.records.tables.all().await.is_ok_and(|all| !all.is_empty())
            {
                let _ =
                    self.graph.subscribe().wait_for(|graph| graph.tables().next().is_some()).await;
            }
        };
        if stop.run_until_cancelled(is_needed).await.is_none() {
            return Ok(());
        }
        let (own, cuts) = watch::channel(None);
        let refresh = async {
            while refreshes && !stop.is_cancelled() {
                let result = async {
                    self.engine()
                        .await?
                        .run(self.links(cuts.clone(), false), stop.clone())
                        .await
                        .map_err(convert)
                };
                if let Err(error) = result.await {
                    tracing::error!(reason = %error, "cannot refresh dynamic tables; trying again");
                    stop.run_until_cancelled(sleep(Duration::from_secs(5))).await;
                }
            }
            stop.cancelled().await;
        };
        tokio::select! {
            () = refresh => Ok(()),
            never = self.follow_cuts(&own) => match never {},
            never = self.announce_cuts(cuts.clone()) => match never {},
        }
    }
}

/// Definitions that [`DynamicTables::validate`] has passed.
pub struct Validated(Arc<Graph>);
