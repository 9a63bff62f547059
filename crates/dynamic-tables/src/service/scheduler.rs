//! The loop of the process that has the lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use waldelta_model::Target;
use waldelta_state::{Lease, Unwritten, UnwrittenTargets};

use super::cuts::Cuts;
use super::inputs::Inputs;
use super::jobs::{Ended, Jobs};
use super::requests::Requests;
use super::rounds::Rounds;
use super::tracker::Tracker;
use super::{Condition, Links, Record, Records};
use crate::engine::{Shared, now_micros};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::refresh::{RefreshKind, sweep};

/// The records are written, and another process's cuts read, this often at most.
const TICK: Duration = Duration::from_millis(500);
/// A command is waiting for each open request.
const TICK_WITH_REQUESTS: Duration = Duration::from_millis(10);
/// While this process replicates, it hears of requests, and looks for them only in case it did not.
const RARELY: Duration = Duration::from_secs(5);
const LIST_CUTS_EVERY: Duration = Duration::from_secs(10);

/// Writes the tables' records when they have changed.
struct Publisher {
    records: Records,
    stored: BTreeMap<String, Record>,
    next: Instant,
}

impl Publisher {
    async fn publish(&mut self, trackers: &BTreeMap<Target, Tracker>) -> Result<()> {
        let all =
            trackers.iter().map(|(target, tracker)| (target.record_id(), tracker.record.clone()));
        let changed =
            Vec::from_iter(all.filter(|(id, record)| self.stored.get(id) != Some(record)));
        try_join_all(changed.iter().map(|(id, record)| self.records.tables.put(id, record)))
            .await?;
        if !changed.is_empty() {
            self.next = Instant::now() + TICK;
        }
        self.stored.extend(changed);
        Ok(())
    }

    /// Deletes the records and the hidden tables of tables that are no longer defined.
    async fn forget_others(&mut self, shared: &Arc<Shared>, all: &Graph) -> Result<()> {
        let is_gone =
            |record: &Record| all.tables().all(|table| table.target != record.definition.target);
        for (id, record) in self.stored.clone().into_iter().filter(|(_, record)| is_gone(record)) {
            if let Some(version) = record.version {
                let target = record.definition.target.clone();
                let name = waldelta_model::TableName::from_dotted(&record.definition.name);
                let unwritten = Unwritten::removed("dynamic table", &target, name, version);
                UnwrittenTargets::of(&shared.state).add(target, unwritten).await?;
            }
            let shared = shared.clone();
            tokio::task::spawn_blocking(move || sweep(&shared, &record.definition.target, &[]))
                .await??;
            self.records.tables.delete(std::slice::from_ref(&id)).await?;
            self.stored.remove(&id);
        }
        Ok(())
    }
}

pub(super) struct Scheduler<'a> {
    shared: &'a Arc<Shared>,
    links: &'a mut Links,
    all_tables: Arc<Graph>,
    /// Those of this shard.
    own_tables: Graph,
    trackers: BTreeMap<Target, Tracker>,
    inputs: Inputs,
    cuts: Cuts,
    /// When to read another process's newest cut.
    next_cut_read: Instant,
    /// When to list the recorded cuts.
    next_cut_listing: Instant,
    jobs: Jobs,
    ended: UnboundedReceiver<Ended>,
    requests: Requests,
    publisher: Publisher,
}

impl<'a> Scheduler<'a> {
    /// Ends when `stop` is cancelled, or the lease is lost.
    pub(super) async fn run(
        shared: &'a Arc<Shared>,
        links: &'a mut Links,
        lease: &mut Lease,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (records, now) = (Records::new(&shared.state), Instant::now());
        let publisher = Publisher { stored: records.tables.all().await?, records, next: now };
        let (jobs, ended) = Jobs::new(shared.clone(), lease.tenure.clone(), !links.is_standing_in);
        let (all_tables, own_tables, trackers, inputs, cuts) = Default::default();
        let requests = Requests::new();
        let mut own = Self {
            shared,
            links,
            all_tables,
            own_tables,
            trackers,
            inputs,
            cuts,
            next_cut_read: now,
            next_cut_listing: now,
            jobs,
            ended,
            requests,
            publisher,
        };
        let result = stop.run_until_cancelled(own.serve(lease)).await;
        own.jobs
            .end(
                own.links.is_standing_in
                    && own.trackers.values().all(|tracker| tracker.pending == 0),
            )
            .await;
        own.collect();
        match result {
            Some(result) => result,
            None => tokio::time::timeout(RARELY, own.publisher.publish(&own.trackers))
                .await
                .unwrap_or(Ok(())),
        }
    }

    async fn serve(&mut self, lease: &mut Lease) -> Result<()> {
        let mut has_failed = false;
        loop {
            let turn = async {
                let is_held = lease.take().await?;
                Ok::<_, Error>(if is_held { Some(self.turn(&lease.id()).await?) } else { None })
            };
            let next = match turn.await {
                Ok(None) => return Ok(()),
                Ok(Some(next)) => {
                    has_failed = false;
                    next
                }
                // Jobs that are running go on through a short outage of the state.
                Err(error) if lease.tenure.holds() && !self.links.is_standing_in => {
                    if !std::mem::replace(&mut has_failed, true) {
                        tracing::warn!(reason = %error, "cannot schedule dynamic tables; trying again");
                    }
                    Instant::now() + TICK
                }
                Err(error) => return Err(error),
            };
            let (mut graph, mut cuts) = (self.links.graph.clone(), self.links.cuts.clone());
            tokio::select! {
                Some(ended) = self.ended.recv() => self.note_end(ended),
                Ok(()) = graph.changed(), if !has_failed => {}
                Ok(()) = cuts.changed(), if !has_failed => {}
                Ok(()) = self.links.nudges.changed() => self.requests.nudge(),
                () = sleep_until(next) => {}
            }
        }
    }

    fn note_end(&mut self, Ended { order, result }: Ended) {
        let Some(tracker) = self.trackers.get_mut(order.node.target()) else { return };
        let (table, before) = (&order.node.definition.name, tracker.record.condition.clone());
        if !order.node.definition.is_same_table(&tracker.record.definition) {
            return tracker.pending = tracker.pending.saturating_sub(1);
        }
        tracker.note_end(&result, order.origins.clone(), order.now, now_micros());
        let report = result.ok().and_then(|done| done.report);
        let is_repair = order.is_full && report.as_ref().is_some_and(|it| it.rows_changed > 0);
        match (&tracker.record.condition, report) {
            (Condition::Failed(reason), _) if before != tracker.record.condition => {
                tracing::error!(table, reason, "a dynamic table has failed")
            }
            (_, Some(it)) if it.kind == RefreshKind::Full => {
                tracing::info!(
                    table,
                    reason = it.reason,
                    rows_read = it.rows_read,
                    rows_changed = it.rows_changed,
                    seconds = it.seconds,
                    "refreshed in full"
                );
            }
            (_, Some(it)) => tracing::debug!(
                table,
                rows_read = it.rows_read,
                rows_changed = it.rows_changed,
                seconds = it.seconds,
                "refreshed"
            ),
            _ => {}
        }
        if is_repair {
            self.note_repair(order.node.target());
        }
    }

    fn collect(&mut self) {
        while let Ok(ended) = self.ended.try_recv() {
            self.note_end(ended);
        }
    }

    /// A repair changes a table while the replicated tables stay as they are, which its readers would miss.
    fn note_repair(&mut self, repaired: &Target) {
        for (target, tracker) in self.trackers.iter_mut().filter(|(target, _)| *target != repaired)
        {
            if self.own_tables.ancestors(target).any(|it| it.target == *repaired) {
                tracker.start_over();
            }
        }
    }

    async fn reload(&mut self, all: Arc<Graph>) -> Result<()> {
        if !self.links.is_standing_in {
            self.publisher.forget_others(self.shared, &all).await?;
        }
        let (own, mut known) = (all.share(self.links.shard), std::mem::take(&mut self.trackers));
        let is_new = |table| self.own_tables.tables().all(|old| !old.is_same_table(table));
        for table in own.tables() {
            let is_affected =
                own.with_ancestors([&table.target]).iter().any(|node| is_new(&node.definition));
            let tracker = match known.remove(&table.target) {
                Some(mut tracker) => {
                    tracker.redefine(table);
                    if is_affected {
                        self.jobs.cancel(&table.target);
                        tracker.start_over();
                    }
                    tracker
                }
                None => Tracker::new(
                    table,
                    self.publisher.stored.get(&table.target.record_id()).cloned(),
                ),
            };
            self.trackers.insert(table.target.clone(), tracker);
        }
        known.keys().for_each(|target| self.jobs.remove(target));
        (self.all_tables, self.own_tables) = (all, own);
        self.inputs.expire();
        Ok(())
    }

    /// Returns whether this process replicates, and so hears of cuts and requests at once.
    async fn read_cuts(&mut self) -> Result<bool> {
        let own = self.links.cuts.borrow_and_update().clone();
        let (is_local, now) = (own.is_some(), Instant::now());
        if let Some(cut) = own {
            self.cuts.add(cut);
        }
        if !is_local && !self.links.is_standing_in && now >= self.next_cut_read {
            let announced = self.publisher.records.newest_cut.all().await?;
            announced.into_values().for_each(|cut| self.cuts.add(cut.into()));
            self.next_cut_read = now + TICK / 2;
            if now >= self.next_cut_listing {
                self.cuts.read(&self.shared.state).await?;
                self.next_cut_listing = now + LIST_CUTS_EVERY.max(now.elapsed() * 100);
            }
        }
        Ok(is_local)
    }

    /// Does what is due. Returns when the next turn is.
    async fn turn(&mut self, lease: &str) -> Result<Instant> {
        let all = self.links.graph.borrow_and_update().clone();
        if !Arc::ptr_eq(&all, &self.all_tables) {
            self.reload(all).await?;
        }
        let is_local = self.read_cuts().await?;
        if self.requests.look(&self.publisher.records, if is_local { RARELY } else { TICK }).await?
            > 0
        {
            self.requests
                .open
                .iter()
                .filter_map(|open| open.request.cut.clone())
                .for_each(|cut| self.cuts.add(cut.into()));
            self.inputs.expire();
        }
        let newest = self.cuts.newest().cloned();
        self.inputs
            .look(self.shared, &self.own_tables, |target| {
                newest.as_ref().is_some_and(|cut| cut.versions.contains_key(target))
            })
            .await?;
        let answered = self.requests.take_answered();
        self.collect();
        let Self { all_tables, own_tables, inputs, cuts, trackers, jobs, requests, .. } = self;
        let mut rounds =
            Rounds { graph: own_tables, inputs, cuts, trackers, jobs, now: now_micros() };
        for open in requests
            .open
            .iter_mut()
            .filter(|open| open.jobs.is_none() && open.not_before <= Instant::now())
        {
            rounds.start_request(open, all_tables);
        }
        let due = if self.links.is_standing_in { None } else { rounds.start_due() };
        for (target, tracker) in &mut self.trackers {
            if let Condition::Building { rows_read } = &mut tracker.record.condition {
                *rows_read = self.jobs.rows_read(target);
            }
        }
        self.links.totals.send_replace(Some(
            self.trackers.iter().map(|(target, it)| (target.clone(), it.totals)).collect(),
        ));
        if !answered.is_empty() || Instant::now() >= self.publisher.next {
            let published = self.publisher.publish(&self.trackers).await;
            let answers = answered.iter().map(|open| async {
                self.publisher
                    .records
                    .answers
                    .put(&format!("{}-{lease}", open.request.id), &open.answer)
                    .await
            });
            if let Err(error) = published.and(try_join_all(answers).await.map_err(Error::from)) {
                self.requests.open.extend(answered);
                return Err(error);
            }
        }
        let (now, is_idle) = (Instant::now(), self.requests.open.is_empty());
        let due = due.map(|due| {
            now + Duration::from_micros(
                (due - now_micros()).clamp(0, TICK.as_micros() as i64) as u64
            )
        });
        let pause = if !is_idle {
            TICK_WITH_REQUESTS
        } else if is_local {
            TICK
        } else {
            TICK / 2
        };
        Ok(due.into_iter().chain([self.requests.next_look]).fold(now + pause, Instant::min))
    }
}
