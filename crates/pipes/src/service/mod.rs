//! This module runs a pipeline's pipes, in whichever process has their lease. A command files a request in the
//! state, and does the work itself only if no service does.

mod records;
mod setup;
mod supervisor;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waldelta_model::{TableName, Target};
use waldelta_state::{Lease, Tenure};
use waldelta_writer::{Destination, Lineage, Owner};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

pub use self::records::{Ask, Outcome, PipeState};
use self::records::{LEASES, Record, Records, Request};
pub use self::setup::PipeSettings;
use self::setup::Setup;
use self::supervisor::Supervisor;
use self::worker::Report;
pub use self::worker::Totals;
use crate::definition::{Input, Pipe, rejected_name};
use crate::error::{Error, Result};
use crate::http::{Inbox, Listener};
use crate::table::Site;

const TRY_FOR_LEASE_EVERY: Duration = Duration::from_millis(500);
const ROW_GROUP_BYTES: usize = 32 << 20;

#[derive(Serialize)]
pub struct PipeStatus {
    pub name: String,
    pub target: Target,
    pub location: String,
    pub state: PipeState,
    pub reason: Option<String>,
    pub version: Option<u64>,
    pub rows: Option<u64>,
    /// The rows of its rejected table.
    pub rejected: u64,
    /// How many records, files or requests are waiting.
    pub lag: Option<u64>,
    #[serde(skip)]
    pub table: TableName,
    /// Only in the process that loads it.
    #[serde(skip)]
    pub totals: Option<Totals>,
}

impl PipeStatus {
    pub fn rejected_table(&self) -> TableName {
        rejected_name(&self.table)
    }
}

/// A pipeline's pipes. While it has none, it starts no thread and costs nothing.
pub struct Pipes {
    settings: Arc<PipeSettings>,
    owner: Arc<Owner>,
    records: Records,
    /// Of all shards.
    definitions: watch::Sender<Vec<Arc<Pipe>>>,
    inboxes: watch::Sender<BTreeMap<String, Arc<Inbox>>>,
    /// None unless this process has the lease.
    reports: watch::Sender<Option<BTreeMap<Target, Report>>>,
}

impl Pipes {
    /// Opens no connection.
    pub fn new(settings: PipeSettings) -> Self {
        let PipeSettings { name, lake, cache_dir, retention, .. } = &settings;
        let owner = Owner {
            // It follows from the name, so that pipes need no checkpoint, and nothing else takes their folders.
            pipeline: Uuid::from_u128(xxh3_128(format!("pipes of {name}").as_bytes())),
            name: name.clone(),
            lineage: Lineage::default(),
            forked_at: None,
            cache_dir: cache_dir.join(format!(
                "pipes-{:016x}",
                xxh3_64(format!("{} {name}", lake.location()).as_bytes())
            )),
            retention: *retention,
            row_group_bytes: ROW_GROUP_BYTES,
            activity: Arc::default(),
        };
        let (records, (definitions, inboxes, reports)) =
            (Records::new(&settings.state), Default::default());
        Self {
            settings: settings.into(),
            owner: owner.into(),
            records,
            definitions,
            inboxes,
            reports,
        }
    }

    /// Those that have not changed go on undisturbed.
    pub fn define(&self, pipes: Vec<Pipe>) {
        let (before, old_inboxes) = (self.all(), self.inboxes.borrow().clone());
        let mut inboxes = BTreeMap::new();
        for pipe in pipes.iter().filter(|pipe| self.is_own(pipe)) {
            let (name, Input::Http { token_file }) = (pipe.name.to_string(), &pipe.input) else {
                continue;
            };
            let known =
                old_inboxes.get(&name).filter(|_| before.iter().any(|old| **old == *pipe)).cloned();
            let inbox = known.unwrap_or_else(|| {
                Inbox::new(token_file.clone(), pipe.format, self.settings.ingest.max_request).into()
            });
            inboxes.extend([
                (name.trim_start_matches("public.").to_owned(), inbox.clone()),
                (name, inbox),
            ]);
        }
        self.inboxes.send_replace(inboxes);
        self.definitions.send_replace(pipes.into_iter().map(Arc::new).collect());
    }

    pub fn all(&self) -> Vec<Arc<Pipe>> {
        self.definitions.borrow().clone()
    }

    fn is_own(&self, pipe: &Pipe) -> bool {
        self.settings.shard.is_none_or(|shard| shard.has(&pipe.name))
    }

    /// Those of this shard.
    pub fn own(&self) -> Vec<Arc<Pipe>> {
        self.all().into_iter().filter(|pipe| self.is_own(pipe)).collect()
    }

    fn setup(&self, pipe: Arc<Pipe>, tenure: Tenure) -> Setup {
        let site = Site { lake: self.settings.lake.clone(), owner: self.owner.clone(), tenure };
        let inbox = self.inboxes.borrow().get(&pipe.name.to_string()).cloned();
        Setup {
            pipe,
            settings: self.settings.clone(),
            site,
            inbox,
            held: Default::default(),
            stop: CancellationToken::new(),
        }
    }

    /// The `waldelta.pipeline` of their tables.
    pub fn mark(&self) -> Uuid {
        self.owner.pipeline
    }

    /// For reading a pipe's table.
    pub fn destination(&self, target: &Target) -> Destination {
        Destination::new(self.owner.clone(), &self.settings.lake, target)
    }

    /// Deletes the cache and the record of loaded files of a pipe that is gone. Returns how many files that record had.
    pub async fn delete_traces(&self, target: &Target) -> Result<usize> {
        self.destination(target).delete_cache();
        Ok(self.settings.ledger(target).delete_all().await?)
    }

    /// None if `ingest.listen` is not set.
    pub async fn listen(&self) -> Result<Option<Listener>> {
        Listener::bind(&self.settings.ingest, self.inboxes.subscribe()).await
    }

    /// Loads the pipes, or stands by while another process does, until `stop` is cancelled.
    pub async fn run(&self, stop: &CancellationToken) -> Result<()> {
        let is_needed = async {
            // The records of pipes that are no longer defined must go.
            if self.all().is_empty()
                && !self.records.pipes.all().await.is_ok_and(|all| !all.is_empty())
            {
                let _ = self.definitions.subscribe().wait_for(|all| !all.is_empty()).await;
            }
        };
        stop.run_until_cancelled(is_needed).await;
        self.hold(false, stop).await
    }

    async fn hold(&self, is_standing_in: bool, stop: &CancellationToken) -> Result<()> {
        let PipeSettings { state, shard, lake, .. } = &*self.settings;
        let (mut lease, mut said) = (
            Lease::new(state.clone(), LEASES, self.owner.cache_dir.clone(), *shard),
            String::new(),
        );
        while !stop.is_cancelled() {
            let mut supervisor = Supervisor::new(self, is_standing_in);
            let serve = async {
                if !lease.take().await? {
                    return Ok(());
                }
                lake.probe().await?;
                supervisor.serve(&mut lease).await
            };
            let result = stop.run_until_cancelled(serve).await;
            supervisor.stop().await;
            let news = match result {
                Some(Err(error)) if is_standing_in => {
                    lease.release().await;
                    return Err(error);
                }
                Some(Err(error)) => format!("cannot load the pipes, since {error}; trying again"),
                Some(Ok(())) if !is_standing_in => {
                    "another process loads the pipes; standing by".into()
                }
                _ => said.clone(),
            };
            if news != said {
                match news.starts_with("cannot") {
                    true => tracing::warn!("{news}"),
                    false => tracing::info!("{news}"),
                }
                said = news;
            }
            stop.run_until_cancelled(sleep(TRY_FOR_LEASE_EVERY)).await;
        }
        lease.release().await;
        Ok(())
    }

    /// Has each of these pipes do what is asked. With `stands_in`, this process does that unless another is running.
    pub async fn ask(
        &self,
        targets: &[Target],
        ask: Ask,
        stands_in: bool,
        stop: &CancellationToken,
    ) -> Result<Vec<Outcome>> {
        if targets.is_empty() {
            return Ok(Vec::new());
        }
        let request = Request {
            id: Uuid::new_v4(),
            made_at: chrono::Utc::now().timestamp(),
            targets: targets.into(),
            ask,
        };
        let (id, ids, done) = (
            request.id.to_string(),
            Vec::from_iter(targets.iter().map(|it| request.answer_id(it))),
            stop.child_token(),
        );
        self.settings.state.prepare().await?;
        self.records.requests.put(&id, &request).await?;
        let look = async {
            let (started, mut seen) = (Instant::now(), Instant::now());
            loop {
                match self.records.answers.all().await {
                    Ok(mut all) if ids.iter().all(|id| all.contains_key(id)) => {
                        return Ok(ids.iter().filter_map(|id| all.remove(id)).collect());
                    }
                    Ok(_) => seen = Instant::now(),
                    Err(error) if seen.elapsed() > Duration::from_secs(60) => {
                        return Err(Error::from(error));
                    }
                    Err(_) => {}
                }
                sleep(
                    (started.elapsed() / 100)
                        .clamp(Duration::from_millis(5), Duration::from_secs(1)),
                )
                .await;
            }
        };
        let answered = async {
            let _done = done.drop_guard_ref();
            done.run_until_cancelled(look).await
        };
        let stand_in = async {
            if stands_in {
                self.hold(true, &done).await.inspect_err(|_| done.cancel())
            } else {
                Ok(())
            }
        };
        let (answered, stood_in) = tokio::join!(answered, stand_in);
        self.records.requests.delete(&[id]).await?;
        self.records.answers.delete(&ids).await?;
        answered.unwrap_or_else(|| Err(stood_in.err().unwrap_or(Error::Interrupted)))
    }

    /// Says what a run would find in the pipe's source and table.
    pub async fn check(&self, pipe: Arc<Pipe>) -> Result<String> {
        let setup = self.setup(pipe, Tenure::default());
        tokio::task::spawn_blocking(move || setup.check()).await.map_err(|_| Error::Interrupted)?
    }

    /// Whether this process has the lease.
    pub fn is_writer(&self) -> bool {
        self.reports.borrow().is_some()
    }

    /// This shard's pipes, and any others that the state knows of. The process that loads them needs no state for that.
    pub async fn status(&self) -> Result<Vec<PipeStatus>> {
        let reports = self.reports.borrow().clone();
        let (mut all, is_held): (Vec<_>, _) = match reports {
            Some(reports) => (
                reports
                    .values()
                    .map(|it| it.get().clone())
                    .map(|(it, totals)| (it, Some(totals)))
                    .collect(),
                true,
            ),
            None => {
                let stored = self.records.pipes.all().await?;
                let is_held =
                    !stored.is_empty() && Lease::is_held(&self.settings.state, LEASES).await?;
                (stored.into_values().map(|it| (it, None)).collect(), is_held)
            }
        };
        for pipe in self.own() {
            if all.iter().all(|(record, _)| record.name != pipe.name) {
                all.push((Record::new(pipe.name.clone()), None));
            }
        }
        let status = |(Record { name, state, reason, version, rows, rejected, lag }, totals)| {
            let target = Target::default_for(&name);
            let location = self.settings.lake.child(target.as_str()).location().into();
            let state = if !is_held && matches!(state, PipeState::Loading | PipeState::Stalled) {
                PipeState::Stopped
            } else {
                state
            };
            PipeStatus {
                name: name.to_string(),
                target,
                location,
                state,
                reason,
                version,
                rows,
                rejected,
                lag,
                table: name,
                totals,
            }
        };
        Ok(all.into_iter().map(status).collect())
    }
}
