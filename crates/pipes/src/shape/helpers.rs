//! Shapes the chunks of one input on several threads, with the result that a single thread would have.
//!
//! A chunk can add a column, or teach its format something, and every later chunk depends on that. So a helper works
//! on a copy of what is known. Its rows count only if the chunk has changed nothing, and no earlier one has since the
//! copy was made. Otherwise the pipe's own thread shapes the chunk again when its turn comes.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use waldelta_writer::catch_panic;

use super::{Columns, Parcel, Shaper};
use crate::definition::Pipe;
use crate::error::{Error, Result, no_thread};
use crate::step::Step;

/// More would only wait for the thread that writes.
const HELPERS: usize = 2;
const MOST_AHEAD: usize = 2 * HELPERS;
/// A helper holds a chunk's rows until its turn, so it leaves one with more than this to the pipe's own thread.
const MOST_ROW_BYTES: usize = 8 << 20;

struct Job<C, S> {
    chunk: C,
    columns: Columns,
    learnt: S,
}

impl<C, S: PartialEq> Job<C, S> {
    fn has_assumed(&self, columns: &Columns, learnt: &S) -> bool {
        self.columns.all() == columns.all() && self.learnt == *learnt
    }
}

/// A job is skipped once nobody waits for it. One whose rows cannot count gets no answer.
type Order<C, S> = (Weak<Job<C, S>>, Sender<Vec<Step>>);

type Shape<'a, C, S> = dyn Fn(&C, &mut S, &mut Shaper<'_>) -> Result<()> + Sync + 'a;

/// What all chunks of the input have in common.
struct Task<'a, C, S> {
    pipe: &'a Pipe,
    parcel: Parcel<'a>,
    deletes: bool,
    shape: &'a Shape<'a, C, S>,
}

impl<C, S: Clone + PartialEq> Task<'_, C, S> {
    fn run(
        &self,
        chunk: &C,
        columns: &mut Columns,
        learnt: &mut S,
        emit: &mut dyn FnMut(Step) -> Result<()>,
    ) -> Result<()> {
        let Self { pipe, parcel, deletes, shape } = *self;
        shape(chunk, learnt, &mut Shaper { pipe, columns, parcel, deletes, emit })
    }

    /// Returns whether a helper could have held the rows.
    fn run_in_turn(&self, chunk: &C, learnt: &mut S, shaper: &mut Shaper<'_>) -> Result<bool> {
        let mut bytes = 0;
        self.run(chunk, shaper.columns, learnt, &mut |step| {
            bytes += step.bytes();
            (shaper.emit)(step)
        })?;
        Ok(bytes <= MOST_ROW_BYTES)
    }

    /// Even a failure is left to the pipe's own thread, which meets it again unless an earlier chunk prevents it.
    fn run_ahead(&self, job: &Job<C, S>) -> Option<Vec<Step>> {
        let (mut columns, mut learnt) = (job.columns.clone(), job.learnt.clone());
        let (mut steps, mut room) = (Vec::new(), MOST_ROW_BYTES);
        let hold = &mut |step: Step| {
            room = room.checked_sub(step.bytes()).ok_or(Error::Interrupted)?;
            steps.push(step);
            Ok(())
        };
        catch_panic(|| self.run(&job.chunk, &mut columns, &mut learnt, hold)).ok()?;
        job.has_assumed(&columns, &learnt).then_some(steps)
    }

    fn help(&self, orders: &Mutex<Receiver<Order<C, S>>>) {
        for (job, answer) in std::iter::from_fn(|| orders.lock().ok()?.recv().ok()) {
            if let Some(steps) = job.upgrade().and_then(|job| self.run_ahead(&job)) {
                let _ = answer.send(steps);
            }
        }
    }
}

/// Passes on all chunks that `next` gives, in their order. `learnt` is whatever `shape` carries from one to the next.
pub(crate) fn shape_chunks<C: Send + Sync, S: Clone + PartialEq + Send + Sync>(
    shaper: &mut Shaper<'_>,
    learnt: &mut S,
    mut next: impl FnMut() -> Result<Option<C>>,
    shape: impl Fn(&C, &mut S, &mut Shaper<'_>) -> Result<()> + Sync,
) -> Result<()> {
    let task =
        Task { pipe: shaper.pipe, parcel: shaper.parcel, deletes: shaper.deletes, shape: &shape };
    let (sender, orders) = mpsc::channel();
    let orders = Mutex::new(orders);
    thread::scope(|scope| {
        // The helpers end when this is dropped.
        let sender = sender;
        let mut ahead = VecDeque::<(Arc<Job<C, S>>, Receiver<Vec<Step>>)>::new();
        let mut chunks = std::iter::from_fn(|| next().transpose()).fuse().peekable();
        // While the table lacks its columns, the next chunk is sure to change them.
        let (mut is_worth_sharing, mut helpers) = (shaper.columns.schema().is_ok(), 0);
        loop {
            let chunk = chunks.next().transpose();
            // An input of one chunk starts no thread.
            let is_shared = is_worth_sharing
                && matches!(chunk, Ok(Some(_)))
                && (!ahead.is_empty() || chunks.peek().is_some());
            let due = ahead.len().saturating_sub(if is_shared { MOST_AHEAD - 1 } else { 0 });
            for (job, answer) in ahead.drain(..due) {
                match job.has_assumed(shaper.columns, learnt).then(|| answer.recv()) {
                    Some(Ok(steps)) => steps.into_iter().try_for_each(&mut *shaper.emit)?,
                    _ => is_worth_sharing = task.run_in_turn(&job.chunk, learnt, shaper)?,
                }
            }
            let Some(chunk) = chunk? else { return Ok(()) };
            if !is_shared {
                is_worth_sharing = task.run_in_turn(&chunk, learnt, shaper)?;
                continue;
            }
            if helpers < HELPERS {
                let helper = thread::Builder::new().name("pipe-helper".into());
                helper.spawn_scoped(scope, || task.help(&orders)).map_err(no_thread)?;
                helpers += 1;
            }
            let job =
                Arc::new(Job { chunk, columns: shaper.columns.clone(), learnt: learnt.clone() });
            let (answer, answered) = mpsc::channel();
            let _ = sender.send((Arc::downgrade(&job), answer));
            ahead.push_back((job, answered));
        }
    })
}
