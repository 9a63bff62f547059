//! Gives a pipe's tables a thread of their own, so that records are parsed while earlier ones are written.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use waldelta_writer::catch_panic;

use super::{Standing, Tables};
use crate::error::{Error, Result, no_thread};

/// The most bytes of rows that wait to be written.
const WAITING_BYTES: usize = 48 << 20;
const TEND_EVERY: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce(&mut Tables) -> Result<()> + Send>;

/// Jobs are done in order. The first that fails ends the thread, and with it all that was not committed.
pub(crate) struct Loader {
    jobs: Option<mpsc::Sender<(Job, OwnedSemaphorePermit)>>,
    room: Arc<Semaphore>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Loader {
    /// `report` is called whenever the table may have changed.
    pub(crate) fn start(
        mut tables: Tables,
        report: impl Fn(Standing) + Send + 'static,
    ) -> Result<Self> {
        let ((jobs, waiting), runtime) = (mpsc::channel::<(Job, _)>(), Handle::current());
        let work = move || {
            let _runtime = runtime.enter();
            loop {
                report(tables.standing());
                match waiting.recv_timeout(TEND_EVERY) {
                    Ok((job, _room)) => job(&mut tables)?,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
                tables.tend()?;
            }
        };
        let thread = std::thread::Builder::new()
            .name("pipe-writer".into())
            .spawn(|| catch_panic(work))
            .map_err(no_thread)?;
        Ok(Self {
            jobs: Some(jobs),
            room: Semaphore::new(WAITING_BYTES).into(),
            thread: Some(thread),
        })
    }

    fn failure(&mut self) -> Error {
        self.jobs = None;
        self.thread
            .take()
            .and_then(|thread| thread.join().ok()?.err())
            .unwrap_or(Error::Interrupted)
    }

    pub(crate) fn check(&mut self) -> Result<()> {
        if self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
            Err(self.failure())
        } else {
            Ok(())
        }
    }

    /// Waits only for room, of which the job takes `bytes`.
    pub(crate) fn send(
        &mut self,
        bytes: usize,
        job: impl FnOnce(&mut Tables) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let room = Handle::current()
            .block_on(self.room.clone().acquire_many_owned(bytes.min(WAITING_BYTES) as u32));
        let sent = room
            .ok()
            .zip(self.jobs.as_ref())
            .and_then(|(room, jobs)| jobs.send((Box::new(job), room)).ok());
        sent.ok_or_else(|| self.failure())
    }

    pub(crate) fn call<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&mut Tables) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = mpsc::channel();
        self.send(0, move |tables| job(tables).map(|result| drop(answer.send(result))))?;
        answered.recv().map_err(|_| self.failure())
    }
}

impl Drop for Loader {
    /// A commit that is under way must have ended before the table is opened again.
    fn drop(&mut self) {
        self.failure();
    }
}
