//! A pipeline as a long-running service: reloads, scheduled verification, health and metrics.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use waldelta_replication::selection::check_options;
use waldelta_state::{Checkpoint, Status};
use waldelta_writer::size_of_folder;

use crate::commands::{Records, SourceStatus};
use crate::{Error, Pipeline, Settings, Standing, StatusReport, metrics};
use waldelta_replication::runtime::now_millis;
use waldelta_replication::{Replicator, Role};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A scrape gets what was last known of a source or a store that takes longer.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
const VERIFY_AGAIN_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ServiceSettings {
    /// How long the main loop may make no progress.
    pub health_timeout: Duration,
    pub verify_interval: Option<Duration>,
    /// Whether metrics and status will be asked for, which takes one more connection to the source.
    pub is_watched: bool,
}

/// What scrapes share, so that many cost no more than one.
#[derive(Default)]
struct Fetched {
    at: Option<Instant>,
    records: Records,
    /// Only while another process is the writer.
    checkpoint: Option<Checkpoint>,
    index_bytes: u64,
}

pub struct Service {
    settings: ServiceSettings,
    /// With the tables of the last reload.
    wanted: watch::Sender<Arc<Pipeline>>,
    /// The one that runs.
    running: watch::Sender<Arc<Pipeline>>,
    fetched: Mutex<Fetched>,
    /// None while the source cannot be reached.
    source: watch::Sender<Option<SourceStatus>>,
    has_refused_reload: AtomicBool,
}

impl Service {
    pub fn new(pipeline: Arc<Pipeline>, settings: ServiceSettings) -> Self {
        Self {
            settings,
            wanted: watch::Sender::new(pipeline.clone()),
            running: watch::Sender::new(pipeline),
            fetched: Mutex::default(),
            source: watch::Sender::new(None),
            has_refused_reload: AtomicBool::new(false),
        }
    }

    fn pipeline(&self) -> Arc<Pipeline> {
        self.running.borrow().clone()
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.pipeline().context.monitor.standing.subscribe()
    }

    pub fn is_healthy(&self) -> bool {
        self.pipeline().context.monitor.idle_for() < self.settings.health_timeout
    }

    /// Replicates until `stop` is cancelled, or until an error that trying again cannot mend.
    pub async fn run(&self, stop: &CancellationToken) -> Result<(), Error> {
        let mut replicator = Replicator::new(&self.pipeline().context, Role::Service);
        let result = tokio::select! {
            result = self.replicate(&mut replicator, stop) => result,
            never = self.watch_source() => match never {},
            never = self.watch_progress() => match never {},
        };
        replicator.stop().await;
        result
    }

    async fn replicate(
        &self,
        replicator: &mut Replicator,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let mut wanted = self.wanted.subscribe();
        loop {
            let (pipeline, end) = (wanted.borrow_and_update().clone(), stop.child_token());
            self.running.send_replace(pipeline.clone());
            let until_reloaded = async {
                tokio::select! {
                    _ = wanted.changed() => end.cancel(),
                    never = self.verify_on_schedule(&pipeline) => match never {},
                }
                std::future::pending().await
            };
            let result = tokio::select! {
                result = replicator.run(&pipeline.context, &end) => result,
                never = until_reloaded => never,
            };
            if stop.is_cancelled()
                || !end.is_cancelled()
                || result.as_ref().is_err_and(|error| !error.may_pass())
            {
                return result;
            }
        }
    }

    /// Goes on with the tables and options of `settings`, unless they do not fit the source. Once it
    /// returns, nothing more is done under the old ones.
    pub async fn reload(&self, settings: Settings) -> Result<(), Error> {
        let (old, Settings { mut selection, mask_key, .. }) = (self.pipeline(), settings);
        selection.shard = old.context.settings.selection.shard;
        if selection == old.context.settings.selection {
            return Ok(());
        }
        let settings = Settings { selection, mask_key, ..(*old.context.settings).clone() };
        let new = Arc::new(old.with_settings(settings, false));
        check_options(&new.context, &new.context.connect().await?).await?;
        self.wanted.send_replace(new.clone());
        let _ = self.running.subscribe().wait_for(|running| Arc::ptr_eq(running, &new)).await;
        Ok(())
    }

    /// For a process that does not replicate. To the slot it is a standby, and it is healthy while it runs.
    pub async fn stand_aside(&self) -> Infallible {
        let monitor = self.pipeline().context.monitor.clone();
        monitor.standing.send_replace(Standing::Standby);
        loop {
            monitor.activity.steps.fetch_add(1, Relaxed);
            sleep(LOOK_EVERY).await;
        }
    }

    pub fn note_reload(&self, succeeded: bool) {
        self.has_refused_reload.store(!succeeded, Relaxed);
    }

    async fn watch_progress(&self) -> Infallible {
        loop {
            self.pipeline().context.monitor.idle_for();
            sleep(LOOK_EVERY / 2).await;
        }
    }

    async fn watch_source(&self) -> Infallible {
        if !self.settings.is_watched {
            return std::future::pending().await;
        }
        let (pipeline, mut connection) = (self.pipeline(), None);
        loop {
            let look = async {
                let sql = match connection.take() {
                    Some(sql) => sql,
                    None => pipeline.context.connect().await?,
                };
                let seen = (sql.clock().await?, pipeline.source_status(&sql).await?);
                connection = Some(sql);
                Ok::<_, Error>(seen)
            };
            let found = timeout(4 * ANSWER_WITHIN, look).await.ok().and_then(Result::ok);
            if let Some((time, source)) = &found {
                pipeline.context.monitor.seen().lag.note_source(source.flushed, *time);
            }
            self.source.send_replace(found.map(|(_, source)| source));
            sleep(LOOK_EVERY).await;
        }
    }

    /// The results are in the state, so a restart neither skips a turn nor adds one.
    async fn verify_on_schedule(&self, pipeline: &Pipeline) -> Infallible {
        let Some(interval) = self.settings.verify_interval else {
            return std::future::pending().await;
        };
        loop {
            let _ = self.standing().wait_for(|standing| *standing == Standing::Writer).await;
            let pause = pipeline.verify_what_is_due(interval).await.unwrap_or_else(|error| {
                tracing::warn!(reason = %error, "a scheduled verify failed");
                pipeline.context.monitor.counters.verify_failures.fetch_add(1, Relaxed);
                interval.min(VERIFY_AGAIN_AFTER)
            });
            sleep(pause.max(LOOK_EVERY)).await;
        }
    }

    async fn fetch(&self) -> (StatusReport, u64) {
        let (pipeline, mut fetched) = (self.pipeline(), self.fetched.lock().await);
        let own = pipeline
            .context
            .monitor
            .seen()
            .checkpoint
            .clone()
            .filter(|_| *self.standing().borrow() != Standing::Standby);
        if fetched.at.is_none_or(|at| at.elapsed() > LOOK_EVERY) {
            let from_state = async {
                fetched.records = pipeline.records().await?;
                if own.is_none() {
                    fetched.checkpoint =
                        pipeline.context.state.load().await?.map(|(_, checkpoint)| checkpoint);
                }
                Ok::<_, Error>(())
            };
            let _ = timeout(ANSWER_WITHIN, from_state).await;
            if let Some(checkpoint) = own.as_ref().or(fetched.checkpoint.as_ref()) {
                let cache =
                    pipeline.context.settings.cache_dir.join(checkpoint.pipeline.to_string());
                fetched.index_bytes =
                    tokio::task::spawn_blocking(move || size_of_folder(&cache)).await.unwrap_or(0);
            }
            fetched.at = Some(Instant::now());
        }
        let source = self.source.borrow().clone();
        (
            pipeline.report(own.or_else(|| fetched.checkpoint.clone()), source, &fetched.records),
            fetched.index_bytes,
        )
    }

    pub async fn status(&self) -> StatusReport {
        self.fetch().await.0
    }

    /// In Prometheus's text format.
    pub async fn metrics(&self) -> String {
        let ((status, index_bytes), pipeline) = (self.fetch().await, self.pipeline());
        metrics::render(
            &pipeline.context.settings.name,
            &pipeline.context.monitor,
            &status,
            self.is_healthy(),
            !self.has_refused_reload.load(Relaxed),
            index_bytes,
        )
    }
}

impl Pipeline {
    /// Returns how long it is until the next table is due.
    async fn verify_what_is_due(&self, interval: Duration) -> Result<Duration, Error> {
        let (checkpoint, last) =
            (self.await_cut(None, None).await?, self.context.state.verifications().await?);
        let (mut next, mut failure) = (interval, None);
        for (target, _) in checkpoint
            .targets
            .iter()
            .filter(|(_, record)| matches!(record.status, Status::Streaming(_)))
        {
            let age = last
                .iter()
                .find(|last| last.target == *target)
                .map(|last| Duration::from_millis(now_millis().saturating_sub(last.time)));
            // Those that are nearly due go along, so that the tables stay in step.
            if let Some(age) = age.filter(|&age| age < interval / 10 * 9) {
                next = next.min(interval - age);
                continue;
            }
            // One snapshot for each table holds vacuum back less than one for all.
            match self.verify_tables(|_| Ok(vec![target.clone()])).await {
                Ok(report) if report.tables.iter().all(|table| table.equal) => {}
                Ok(_) => tracing::error!(
                    target = target.as_str(),
                    "the table differs from its source. `waldelta verify` shows how, and --repair mends it"
                ),
                // Each further table would stop the stream for nothing.
                Err(error @ Error::SlowSnapshot(_)) => return Err(error),
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(next), Err)
    }
}
