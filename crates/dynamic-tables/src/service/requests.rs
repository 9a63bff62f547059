//! The requests of commands, from the state until they are answered.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;
use uuid::Uuid;
use waldelta_model::Target;

use super::jobs::Pending;
use super::{Answer, Outcome, Records, Request};
use crate::engine::now_micros;
use crate::error::{Error, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// How long a request bears with faults that may pass.
const PATIENCE: Duration = Duration::from_secs(30);
/// An answered request of this age, in microseconds, belongs to a command that has ended.
const ABANDONED_AFTER: i64 = 86_400_000_000;

pub(super) struct Open {
    pub(super) request: Request,
    /// The tables that have been refused, and the cut of the others.
    pub(super) answer: Answer,
    /// None until its tables have joined a round.
    pub(super) jobs: Option<BTreeMap<Target, Pending>>,
    pub(super) not_before: Instant,
    first_fault: Option<Instant>,
}

impl Open {
    /// Whether to go on trying, after a fault that may pass.
    pub(super) fn bears_fault(&mut self) -> bool {
        let waited = self.first_fault.get_or_insert_with(Instant::now).elapsed();
        self.not_before = Instant::now() + (waited / 4).max(SHORTEST_PAUSE);
        waited < PATIENCE
    }

    /// Whether its answer is complete.
    fn conclude(&mut self) -> bool {
        let Some(jobs) = &self.jobs else { return false };
        let results =
            jobs.iter().map(|(target, job)| Some((target.clone(), job.clone().now_or_never()?)));
        let Some(results) = results.collect::<Option<Vec<_>>>() else { return false };
        if results.iter().any(|(_, result)| result.as_ref().is_err_and(Error::may_pass))
            && self.bears_fault()
        {
            self.jobs = None;
            return false;
        }
        for (target, result) in results {
            let outcome = result.map(|it| Outcome {
                version: it.version,
                rows: it.rows,
                refresh: it.report,
                files_deleted: it.files_deleted,
            });
            self.answer.tables.insert(target, outcome.map_err(|error| error.to_string()));
        }
        true
    }
}

pub(super) struct Requests {
    pub(super) open: Vec<Open>,
    seen: HashSet<Uuid>,
    /// Looks are frequent just after this, and grow rarer.
    nudged: Instant,
    pub(super) next_look: Instant,
}

impl Requests {
    pub(super) fn new() -> Self {
        Self {
            open: Vec::new(),
            seen: HashSet::new(),
            nudged: Instant::now(),
            next_look: Instant::now(),
        }
    }

    pub(super) fn nudge(&mut self) {
        (self.nudged, self.next_look) = (Instant::now(), Instant::now());
    }

    /// Returns how many are new.
    pub(super) async fn look(
        &mut self,
        records: &Records,
        longest_pause: Duration,
    ) -> Result<usize> {
        if Instant::now() < self.next_look {
            return Ok(0);
        }
        let (all, before) = (records.requests.all().await?, self.open.len());
        self.next_look =
            Instant::now() + (self.nudged.elapsed() / 3).clamp(SHORTEST_PAUSE, longest_pause);
        self.seen.retain(|id| all.values().any(|request| request.id == *id));
        for (id, request) in all {
            if request.made_at < now_micros() - ABANDONED_AFTER
                && self.open.iter().all(|it| it.request.id != request.id)
            {
                records.requests.delete(std::slice::from_ref(&id)).await?;
                records
                    .answers
                    .delete(&Vec::from_iter(
                        records.answers.all().await?.into_keys().filter(|it| it.starts_with(&id)),
                    ))
                    .await?;
            } else if self.seen.insert(request.id) {
                self.open.push(Open {
                    request,
                    answer: Answer::default(),
                    jobs: None,
                    not_before: Instant::now(),
                    first_fault: None,
                });
            }
        }
        Ok(self.open.len() - before)
    }

    pub(super) fn take_answered(&mut self) -> Vec<Open> {
        self.open.extract_if(.., Open::conclude).collect()
    }
}
