//! The loop of the process that has the lease: it starts and stops workers, and passes requests and answers on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep, timeout};
use waldelta_model::Target;
use waldelta_state::{Lease, Unwritten, UnwrittenTargets};

use super::Pipes;
use super::records::{Outcome, Record};
use super::worker::{self, Order, Running};
use crate::definition::rejected_name;
use crate::error::Result;

const TICK: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const STOP_WITHIN: Duration = Duration::from_secs(10);
/// A request of this age, in seconds, is taken for that of a command that has ended.
const ABANDONED_AFTER: i64 = 86_400;

/// An outcome, and the id under which a command looks for it.
type Answer = (String, Outcome);

pub(super) struct Supervisor<'a> {
    pipes: &'a Pipes,
    is_standing_in: bool,
    workers: BTreeMap<Target, Running>,
    /// As the state has them. None until they have been read.
    published: Option<BTreeMap<String, Record>>,
    /// The ids of the answers that have been ordered.
    ordered: BTreeSet<String>,
    answers: (UnboundedSender<Answer>, UnboundedReceiver<Answer>),
    unwritten: Vec<Answer>,
    look_at: Instant,
}

impl<'a> Supervisor<'a> {
    pub(super) fn new(pipes: &'a Pipes, is_standing_in: bool) -> Self {
        let (workers, published, ordered, unwritten) = Default::default();
        Self {
            pipes,
            is_standing_in,
            workers,
            published,
            ordered,
            answers: unbounded_channel(),
            unwritten,
            look_at: Instant::now(),
        }
    }

    /// Ends when the lease is lost. Workers go on through an outage of the state for as long as the lease lasts.
    pub(super) async fn serve(&mut self, lease: &mut Lease) -> Result<()> {
        loop {
            let turn = async {
                let is_held = lease.take().await?;
                if is_held { self.turn(lease).await.map(|()| true) } else { Ok(false) }
            };
            match turn.await {
                Ok(false) => return Ok(()),
                Err(error) if self.is_standing_in || !lease.tenure.holds() => return Err(error),
                Err(error) => tracing::debug!(%error, "cannot reach the state of the pipes"),
                Ok(true) => {}
            }
            tokio::select! {
                answer = self.answers.1.recv() => self.unwritten.extend(answer),
                () = sleep(TICK) => {}
            }
        }
    }

    async fn turn(&mut self, lease: &Lease) -> Result<()> {
        if self.published.is_none() {
            self.published = Some(self.pipes.records.pipes.all().await?);
        }
        self.follow_definitions(lease)?;
        if self.look_at <= Instant::now() {
            self.look().await?;
        } else if self.unwritten.is_empty() {
            return Ok(());
        }
        self.publish().await?;
        while let Some((id, outcome)) = self.unwritten.last() {
            self.pipes.records.answers.put(id, outcome).await?;
            self.unwritten.pop();
        }
        Ok(())
    }

    /// A pipe that has changed starts again once its old thread has ended.
    fn follow_definitions(&mut self, lease: &Lease) -> Result<()> {
        let own = self.pipes.own();
        let mut ended = Vec::new();
        self.workers.retain(|target, worker| {
            if !own.contains(&worker.setup.pipe) {
                worker.setup.stop.cancel();
            }
            let is_running =
                worker.ended.try_recv() == Err(tokio::sync::oneshot::error::TryRecvError::Empty);
            ended.extend((!is_running).then(|| target.record_id()));
            is_running
        });
        self.ordered.retain(|id| !ended.iter().any(|target| id.ends_with(target)));
        for pipe in own {
            if let std::collections::btree_map::Entry::Vacant(entry) =
                self.workers.entry(pipe.target())
            {
                let known = self
                    .published
                    .as_ref()
                    .and_then(|all| all.get(&pipe.target().record_id()).cloned());
                let (record, setup) = (
                    known.unwrap_or(Record::new(pipe.name.clone())),
                    self.pipes.setup(pipe, lease.tenure.clone()),
                );
                entry.insert(worker::start(
                    setup,
                    record,
                    self.answers.0.clone(),
                    self.is_standing_in,
                )?);
            }
        }
        self.pipes.reports.send_replace(Some(
            self.workers.iter().map(|(target, it)| (target.clone(), it.report.clone())).collect(),
        ));
        Ok(())
    }

    async fn look(&mut self) -> Result<()> {
        let records = &self.pipes.records;
        let requests = records.requests.all().await?;
        self.look_at = Instant::now() + LOOK_EVERY;
        self.ordered.retain(|id| requests.keys().any(|request| id.starts_with(request)));
        for (id, request) in requests {
            let mut new = Vec::from_iter(
                request.targets.iter().filter(|it| !self.ordered.contains(&request.answer_id(it))),
            );
            if request.made_at < chrono::Utc::now().timestamp() - ABANDONED_AFTER {
                records.requests.delete(&[id]).await?;
                records
                    .answers
                    .delete(&Vec::from_iter(request.targets.iter().map(|it| request.answer_id(it))))
                    .await?;
                continue;
            }
            if !new.is_empty() {
                let answered = records.answers.all().await?;
                new.retain(|target| !answered.contains_key(&request.answer_id(target)));
            }
            for target in new {
                let answer_id = request.answer_id(target);
                match self.workers.get(target) {
                    Some(worker) => drop(
                        worker
                            .orders
                            .send(Order { answer_id: answer_id.clone(), ask: request.ask.clone() }),
                    ),
                    None if self.is_standing_in
                        || self.pipes.all().iter().any(|it| it.target() == *target) =>
                    {
                        continue;
                    }
                    None => self.unwritten.push((
                        answer_id.clone(),
                        Outcome::failed(
                            "the running service has no such pipe. Send it SIGHUP",
                            false,
                        ),
                    )),
                }
                self.ordered.insert(answer_id);
            }
        }
        Ok(())
    }

    async fn publish(&mut self) -> Result<()> {
        let (shelf, Some(published)) = (&self.pipes.records.pipes, &mut self.published) else {
            return Ok(());
        };
        for (target, worker) in &self.workers {
            let (id, record) = (target.record_id(), worker.report.get().0.clone());
            if published.get(&id) != Some(&record) {
                shelf.put(&id, &record).await?;
                published.insert(id, record);
            }
        }
        let all = self.pipes.all();
        let is_gone = |(_, record): &(&String, &Record)| {
            !self.is_standing_in && all.iter().all(|pipe| pipe.name != record.name)
        };
        let gone = Vec::from_iter(published.iter().filter(is_gone).map(|(id, _)| id.clone()));
        let unwritten = UnwrittenTargets::of(&self.pipes.settings.state);
        for Record { name, version, rejected, .. } in gone.iter().filter_map(|id| published.get(id))
        {
            let rejected = (rejected_name(name), (*rejected > 0).then_some(0));
            for (name, version) in [(name.clone(), *version), rejected] {
                let (target, Some(version)) = (Target::default_for(&name), version) else {
                    continue;
                };
                unwritten
                    .add(target.clone(), Unwritten::removed("pipe", &target, name, version))
                    .await?;
            }
        }
        shelf.delete(&gone).await?;

        published.retain(|id, _| !gone.contains(id));
        Ok(())
    }

    /// A worker that does not end in time can commit nothing wrong, since each commit is put-if-absent.
    pub(super) async fn stop(mut self) {
        self.workers.values().for_each(|worker| worker.setup.stop.cancel());
        let end = async {
            futures::future::join_all(self.workers.values_mut().map(|worker| &mut worker.ended))
                .await;
            self.publish().await
        };
        let _ = timeout(STOP_WITHIN, end).await;
        self.pipes.reports.send_replace(None);
    }
}
