//! One pipe's thread. It shares nothing with other pipes that could make it wait.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{mpsc::UnboundedSender, oneshot};
use waldelta_writer::{Effort, catch_panic};

use super::records::{Ask, Outcome, PipeState, Record};
use super::setup::Setup;
use crate::error::{Error, Result, no_thread};
use crate::source::{Counts, Intake, Source, TURN};
use crate::table::{Standing, Tables};

/// How long an order bears with faults that may pass.
const PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// What this process has done for one pipe.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub records: u64,
    pub rescued: u64,
    pub failures: u64,
}

pub(super) struct Order {
    pub(super) answer_id: String,
    pub(super) ask: Ask,
}

/// What a worker lets others see.
#[derive(Clone)]
pub(super) struct Report(Arc<Mutex<(Record, Totals)>>);

impl Report {
    pub(super) fn get(&self) -> MutexGuard<'_, (Record, Totals)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note_standing(&self, Standing { head, rejected }: Standing) {
        let record = &mut self.get().0;
        record.rejected = rejected;
        if let Some(head) = head {
            (record.version, record.rows) = (Some(head.version), Some(head.rows));
        }
    }

    fn note_state(&self, state: PipeState, reason: Option<String>) {
        let record = &mut self.get().0;
        (record.state, record.reason) = (state, reason);
    }
}

pub(super) struct Running {
    pub(super) setup: Setup,
    pub(super) report: Report,
    pub(super) orders: mpsc::Sender<Order>,
    /// Fails once the thread has ended.
    pub(super) ended: oneshot::Receiver<()>,
}

struct Worker {
    setup: Setup,
    report: Report,
    orders: Receiver<Order>,
    answers: UnboundedSender<(String, Outcome)>,
    /// Set if it does nothing but what it is ordered to.
    is_idle: bool,
    order: Option<Order>,
    /// Since when attempts have failed.
    failing: Option<Instant>,
}

pub(super) fn start(
    setup: Setup,
    record: Record,
    answers: UnboundedSender<(String, Outcome)>,
    is_standing_in: bool,
) -> Result<Running> {
    let (report, runtime) =
        (Report(Arc::new((record, Totals::default()).into())), Handle::current());
    let ((orders, waiting), (end, ended)) = (mpsc::channel(), oneshot::channel());
    let is_idle = is_standing_in || setup.pipe.options.paused;
    if setup.pipe.options.paused {
        report.note_state(PipeState::Paused, None);
    }
    let worker = Worker {
        setup: setup.clone(),
        report: report.clone(),
        orders: waiting,
        answers,
        is_idle,
        order: None,
        failing: None,
    };
    let work = move || {
        let (_end, _runtime) = (end, runtime.enter());
        worker.run();
    };
    std::thread::Builder::new().name("pipe".into()).spawn(work).map_err(no_thread)?;
    Ok(Running { setup, report, orders, ended })
}

impl Worker {
    fn run(mut self) {
        let mut not_before = Instant::now();
        while !self.setup.stop.is_cancelled() {
            if self.is_idle && self.order.is_none() || Instant::now() < not_before {
                match self.order {
                    Some(_) => std::thread::sleep(TURN),
                    None => self.take_order(TURN),
                }
                not_before = if self.order.is_some() && self.failing.is_none() {
                    Instant::now()
                } else {
                    not_before
                };
                continue;
            }
            match catch_panic(|| self.attempt()) {
                // A file has changed or failed midway, or the pipe is stopping.
                Err(Error::Interrupted) => not_before = Instant::now() + TURN,
                Ok(()) => {}
                Err(error) => not_before = Instant::now() + self.note_failure(&error),
            }
        }
    }

    fn take_order(&mut self, patience: Duration) {
        if self.order.is_none()
            && let Ok(order) = self.orders.recv_timeout(patience)
        {
            (self.order, self.failing) = (Some(order), None);
            self.setup.held.clear();
        }
    }

    fn answer(&mut self, outcome: Outcome) {
        if let Some(order) = self.order.take() {
            let _ = self.answers.send((order.answer_id, outcome));
        }
    }

    /// Returns how long to pause.
    fn note_failure(&mut self, error: &Error) -> Duration {
        let (failing, reason) =
            (self.failing.get_or_insert_with(Instant::now).elapsed(), error.to_string());
        let is_resync = matches!(self.order, Some(Order { ask: Ask::Resync { .. }, .. }));
        if !is_resync {
            if self.report.get().0.reason.as_ref() != Some(&reason) {
                match error.may_pass() {
                    true => {
                        tracing::warn!(pipe = %self.setup.pipe.name, reason, "a pipe is stalled; trying again")
                    }
                    false => {
                        tracing::error!(pipe = %self.setup.pipe.name, reason, "a pipe has failed")
                    }
                }
            }
            self.report.get().1.failures += 1;
            self.report.note_state(
                if error.may_pass() { PipeState::Stalled } else { PipeState::Failed },
                Some(reason.clone()),
            );
        }
        if !error.may_pass() || failing > PATIENCE {
            self.answer(Outcome::failed(reason, error.may_pass()));
        }
        if error.may_pass() || is_resync {
            (failing / 4).clamp(2 * TURN, LONGEST_PAUSE)
        } else {
            LONGEST_PAUSE
        }
    }

    fn note_progress(&mut self, source: &dyn Source, intake: &mut Intake) {
        let (Counts { records, rescued }, problem) =
            (std::mem::take(&mut intake.outlet.counts), source.problem());
        let (record, totals) = &mut *self.report.get();
        (totals.records, totals.rescued) = (totals.records + records, totals.rescued + rescued);
        (record.state, record.reason, record.lag) = (
            if problem.is_some() { PipeState::Failed } else { PipeState::Loading },
            problem,
            source.lag(),
        );
    }

    /// Ends when there is no more to do with these tables as they are open.
    fn attempt(&mut self) -> Result<()> {
        let mut has_resynced = false;
        if let Some(Order { ask: Ask::Resync { range, may_discard }, .. }) = &self.order {
            self.report.note_standing(self.setup.resync(range.as_ref(), *may_discard)?);
            has_resynced = true;
        }
        let (tables, report, started) = (self.setup.tables()?, self.report.clone(), Instant::now());
        let position = tables.0.position().clone();
        report.note_standing(tables.0.standing());
        let mut intake =
            self.setup.intake(tables, move |standing| report.note_standing(standing))?;
        if has_resynced {
            self.report.note_state(
                if self.setup.pipe.options.paused { PipeState::Paused } else { PipeState::Loading },
                None,
            );
            self.answer(Outcome::default());
        }
        let mut opened = None::<Box<dyn Source>>;
        while !self.setup.stop.is_cancelled() && (self.order.is_some() || !self.is_idle) {
            intake.outlet.loader.check()?;
            let ask = self.order.as_ref().map(|order| order.ask.clone());
            if let Some(ask @ (Ask::Resync { .. } | Ask::Maintain { .. })) = ask {
                opened.as_mut().map_or(Ok(()), |source| source.flush(&mut intake))?;
                let Ask::Maintain { purge, erase } = ask else { return Ok(()) };
                let outcome = maintain(&mut intake, purge, erase)?;
                self.finish_order(&mut intake, outcome)?;
                continue;
            }
            let source = match &mut opened {
                Some(source) => source,
                None => opened.insert(self.setup.source(&position, false)?),
            };
            if ask.is_some() { source.catch_up(&mut intake) } else { source.turn(&mut intake) }?;
            self.note_progress(&**source, &mut intake);
            if ask.is_some() {
                let outcome = source.problem().map(|problem| Outcome::failed(problem, false));
                self.finish_order(&mut intake, outcome.unwrap_or_default())?;
            }
            self.failing = self.failing.filter(|_| started.elapsed() < LONGEST_PAUSE);
            self.take_order(Duration::ZERO);
        }
        opened.map_or(Ok(()), |mut source| source.flush(&mut intake))
    }

    fn finish_order(&mut self, intake: &mut Intake, outcome: Outcome) -> Result<()> {
        let is_idle = self.is_idle;
        let standing = intake.outlet.loader.call(move |tables| {
            if is_idle { tables.settle() } else { Ok(()) }.map(|()| tables.standing())
        })?;
        self.report.note_standing(standing);
        self.answer(outcome);
        Ok(())
    }
}

fn maintain(intake: &mut Intake, purge: bool, erase: Option<(String, String)>) -> Result<Outcome> {
    let pipe = intake.pipe.clone();
    intake.outlet.loader.call(move |tables: &mut Tables| {
        let erased = erase
            .as_ref()
            .map_or(Ok(None), |(column, value)| tables.erase(&pipe, column, value))?;
        let files_deleted = tables.maintain(if purge || erase.is_some() {
            Effort::Purge
        } else {
            Effort::Thorough
        })?;
        Ok(Outcome { erased, files_deleted, ..Outcome::default() })
    })
}
