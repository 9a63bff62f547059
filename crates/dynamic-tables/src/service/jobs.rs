//! Runs each table's refreshes one after another, each once those of its parents have ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared as SharedFuture};
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use waldelta_model::Target;

use super::tracker::Origins;
use crate::engine::Shared;
use crate::error::{Error, Result};
use crate::full::Effort;
use crate::graph::Node;
use crate::refresh::{Job, Refreshed, Refresher, Upkeep};
use crate::sql::Reference;
use waldelta_state::Tenure;

pub(super) type Pending = SharedFuture<BoxFuture<'static, Result<Refreshed>>>;

/// One table's part in a round.
pub(super) struct Order {
    pub(super) node: Arc<Node>,
    /// The inputs that are not dynamic, as in [`Job::inputs`].
    pub(super) inputs: Vec<(Vec<String>, Target, u64)>,
    pub(super) origins: Origins,
    pub(super) now: i64,
    pub(super) is_full: bool,
    pub(super) upkeep: Upkeep,
}

pub(super) struct Ended {
    pub(super) order: Arc<Order>,
    pub(super) result: Result<Refreshed>,
}

struct Queue {
    refresher: Arc<Mutex<Refresher>>,
    last: Option<Pending>,
    rows_read: Arc<AtomicU64>,
    /// Cancels the jobs that are queued.
    stop: CancellationToken,
}

pub(super) struct Jobs {
    shared: Arc<Shared>,
    queues: BTreeMap<Target, Queue>,
    tasks: TaskTracker,
    ended: mpsc::UnboundedSender<Ended>,
    tenure: Tenure,
    stop: CancellationToken,
    warms_cache: bool,
}

/// The job, once the parents' versions for its round are known.
async fn prepare(
    order: &Order,
    parents: Vec<(Vec<String>, Target, Pending)>,
    effort: impl FnOnce() -> Effort,
) -> Result<(Job, bool)> {
    let (mut inputs, mut origins, mut uses_time) = (order.inputs.clone(), BTreeMap::new(), false);
    for (name, target, pending) in parents {
        let parent = pending.await.map_err(|error| match error {
            Error::InputFailed(_) => error,
            _ if error.may_pass() => Error::Waiting(format!("it waits for {target}: {error}")),
            _ => Error::InputFailed(target.to_string()),
        })?;
        inputs.push((name, target, parent.version));
        origins.extend(parent.origins);
        uses_time |= parent.uses_time;
    }
    Ok((
        Job {
            node: order.node.clone(),
            inputs,
            origins,
            now: order.now,
            is_full: order.is_full,
            effort: effort(),
        },
        uses_time,
    ))
}

/// What a job does on its blocking thread.
struct Turn {
    refresher: OwnedMutexGuard<Refresher>,
    job: Job,
    upkeep: Upkeep,
    tenure: Tenure,
    warms_cache: bool,
}

impl Turn {
    /// Routine maintenance comes after `report`, and lets go of the refresher, so that no refresh waits for it.
    fn run(self, report: impl FnOnce(Result<Refreshed>)) {
        let Self { mut refresher, job, upkeep, tenure, warms_cache } = self;
        let (effort, is_writer) = (&job.effort, || tenure.holds());
        let warn = |error: Error| {
            if effort.check().is_ok() {
                let table = &job.node.definition.name;
                tracing::warn!(table, reason = %error, "maintenance of a dynamic table failed");
            }
        };
        let result = if upkeep == Upkeep::Routine {
            refresher.refresh(&job)
        } else {
            refresher.finish_chores(true).unwrap_or_else(warn);
            refresher.refresh(&job).and_then(|mut done| {
                refresher.maintain(upkeep, effort, &is_writer, &mut done).map(|()| done)
            })
        };
        let has_failed = result.is_err();
        report(result);
        if has_failed {
            return;
        }
        if warms_cache {
            refresher.warm(effort).unwrap_or_else(warn);
        }
        let lock = OwnedMutexGuard::mutex(&refresher).clone();
        // Planning commits what the last chores made. It also finds what fell due while they ran.
        while effort.check().is_ok()
            && let Ok(Some(chores)) = refresher.plan_chores(&is_writer).map_err(warn)
        {
            drop(refresher);
            chores.run(effort, &is_writer, &warn);
            refresher = lock.clone().blocking_lock_owned();
        }
    }
}

impl Jobs {
    pub(super) fn new(
        shared: Arc<Shared>,
        tenure: Tenure,
        warms_cache: bool,
    ) -> (Self, mpsc::UnboundedReceiver<Ended>) {
        let ((ended, receiver), stop) = (mpsc::unbounded_channel(), CancellationToken::new());
        (
            Self {
                shared,
                queues: BTreeMap::new(),
                tasks: TaskTracker::new(),
                ended,
                tenure,
                stop,
                warms_cache,
            },
            receiver,
        )
    }

    pub(super) fn last(&self, target: &Target) -> Option<Pending> {
        self.queues.get(target)?.last.clone()
    }

    pub(super) fn rows_read(&self, target: &Target) -> u64 {
        self.queues.get(target).map_or(0, |queue| queue.rows_read.load(Relaxed))
    }

    pub(super) fn cancel(&mut self, target: &Target) {
        if let Some(queue) = self.queues.get_mut(target) {
            std::mem::replace(&mut queue.stop, self.stop.child_token()).cancel();
        }
    }

    /// For a table that is no longer defined. Its open writers go with its last job.
    pub(super) fn remove(&mut self, target: &Target) {
        if let Some(queue) = self.queues.remove(target) {
            queue.stop.cancel();
        }
    }

    /// The last job of each parent must be the one for the same round.
    pub(super) fn push(&mut self, order: Order) {
        let parent = |(reference, target): &(Reference, Target)| {
            Some((reference.parts.clone(), target.clone(), self.last(target)?))
        };
        let parents = Vec::from_iter(order.node.parents.iter().filter_map(parent));
        let (order, target) = (Arc::new(order), |order: &Order| order.node.target().clone());
        let queue = self.queues.entry(target(&order)).or_insert_with(|| Queue {
            refresher: Arc::new(Refresher::new(self.shared.clone(), target(&order)).into()),
            last: None,
            rows_read: Arc::default(),
            stop: self.stop.child_token(),
        });
        let (sender, receiver) = oneshot::channel();
        let previous = queue.last.replace(
            receiver.map(|result| result.unwrap_or(Err(Error::Interrupted))).boxed().shared(),
        );
        let (refresher, rows_read, stop) =
            (queue.refresher.clone(), queue.rows_read.clone(), queue.stop.clone());
        let (timeout, ended, tenure, warms_cache) =
            (self.shared.limits.timeout, self.ended.clone(), self.tenure.clone(), self.warms_cache);
        self.tasks.spawn(async move {
            futures::future::OptionFuture::from(previous).await;
            let (done, result) = oneshot::channel();
            let mut turn = None;
            let result = async {
                let (job, uses_time) =
                    prepare(&order, parents, || Effort::new(timeout, stop, rows_read)).await?;
                let own = Turn {
                    refresher: refresher.lock_owned().await,
                    job,
                    upkeep: order.upkeep,
                    tenure,
                    warms_cache,
                };
                let turn = turn.insert(tokio::task::spawn_blocking(move || {
                    own.run(|result| drop(done.send(result)))
                }));
                let refreshed: Refreshed = match result.await {
                    Ok(result) => result?,
                    Err(_) => {
                        return Err(turn.await.map_or_else(Error::from, |()| Error::Interrupted));
                    }
                };
                Ok(Refreshed { uses_time: refreshed.uses_time || uses_time, ..refreshed })
            };
            let result = result.await;
            let _ = ended.send(Ended { order, result: result.clone() });
            let _ = sender.send(result);
            if let Some(turn) = turn.filter(|turn| !turn.is_finished()) {
                let _ = turn.await;
            }
        });
    }

    /// Waits until no job runs. Unless `lets_finish`, they are cancelled first.
    pub(super) async fn end(&self, lets_finish: bool) {
        if !lets_finish {
            self.stop.cancel();
        }
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}
