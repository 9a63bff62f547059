//! The task that reads the stream: from the WAL sender, and in bulk while that is far behind.
//!
//! During a read in bulk the sender stays connected and unread. It keeps the slot, and takes confirmations.
//! If the call fails before its first message, the sender simply goes on. After a call it would send all that
//! again, so another takes its place. The slot is free for a moment between the two. A process that takes it
//! then is the new writer, as after any reconnection, and this stream fails.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use tokio::sync::{Semaphore, mpsc};
use waldelta_model::Lsn;

use super::Chunk;
use super::bulk::{Allowance, Bulk};
use super::handover::Handover;
use super::progress::{Inside, Progress};
use super::sender::Sender;
use super::splice::seam;
use super::subscription::{Subscription, Survey};
use crate::SourceError;

/// How far reading may run ahead of the consumer.
const READ_AHEAD_BYTES: usize = 16 << 20;
const LOOK_EVERY: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);

type Chunks = mpsc::UnboundedReceiver<Result<Chunk, SourceError>>;

/// The way to the consumer.
struct Outlet {
    chunks: mpsc::UnboundedSender<Result<Chunk, SourceError>>,
    room: Arc<Semaphore>,
    progress: Progress,
}

impl Outlet {
    /// For frames that `progress` has followed.
    async fn send(&self, bytes: BytesMut) -> Result<(), SourceError> {
        let closed = || SourceError::Disconnected { reason: "the stream was closed".into() };
        let permit = self.room.clone().acquire_many_owned(bytes.len().min(READ_AHEAD_BYTES) as u32);
        let chunk = Chunk { bytes, _room: permit.await.map_err(|_| closed())? };
        self.chunks.send(Ok(chunk)).map_err(|_| closed())
    }

    async fn pass(&mut self, mut bytes: BytesMut) -> Result<(), SourceError> {
        self.progress.follow(&mut bytes, false);
        self.send(bytes).await
    }

    /// Takes back the open transactions, and moves on to `position`.
    async fn pass_seam(&mut self, position: Lsn) -> Result<(), SourceError> {
        self.pass(seam(&self.progress, position)).await
    }
}

/// Says when to ask the server how far behind the stream is, which takes a connection.
struct Lookout {
    allowance: Allowance,
    /// Since the last look. A backlog of WAL that has nothing for us is no quicker in bulk.
    bytes: u64,
    /// Whether the sender started with a backlog, and there has been no look since.
    has_started_behind: bool,
    not_before: Instant,
    /// The end of the last call. If that failed, the same call would fail again.
    tried_until: Lsn,
}

impl Lookout {
    fn new(allowance: Allowance, backlog: u64) -> Self {
        let has_started_behind = backlog >= allowance.least_backlog();
        let (not_before, tried_until) = (Instant::now(), Lsn::default());
        Self { allowance, bytes: 0, has_started_behind, not_before, tried_until }
    }

    fn is_due(&self, progress: &Progress) -> bool {
        self.bytes >= self.allowance.least_backlog() / 256
            && (self.has_started_behind || progress.is_strained)
            && self.tried_until <= progress.position
            && self.not_before <= Instant::now()
    }

    fn rest(&mut self, pause: Duration) {
        (self.bytes, self.has_started_behind, self.not_before) = (0, false, Instant::now() + pause);
    }
}

pub(super) struct Reader {
    sender: Sender,
    subscription: Arc<Subscription>,
    outlet: Outlet,
    /// None if nothing is read in bulk.
    lookout: Option<Lookout>,
    handover: Arc<Handover>,
    bulk_bytes: Arc<AtomicU64>,
}

impl Reader {
    pub(super) fn new(
        sender: Sender,
        subscription: Subscription,
        survey: &Survey,
        handover: Arc<Handover>,
        bulk_bytes: Arc<AtomicU64>,
    ) -> (Self, Chunks) {
        let (chunks, receiver) = mpsc::unbounded_channel();
        let progress = Progress { position: survey.confirmed, ..Progress::default() };
        let outlet = Outlet { chunks, room: Semaphore::new(READ_AHEAD_BYTES).into(), progress };
        let allowance = survey.allowance.filter(|_| subscription.has_shortcuts);
        let backlog = survey.flushed.bytes_since(survey.confirmed);
        let lookout = allowance.map(|allowance| Lookout::new(allowance, backlog));
        let subscription = subscription.into();
        (Self { sender, subscription, outlet, lookout, handover, bulk_bytes }, receiver)
    }

    pub(super) async fn run(mut self) {
        let Err(error) = self.read().await;
        let _ = self.outlet.chunks.send(Err(error));
    }

    async fn read(&mut self) -> Result<Infallible, SourceError> {
        loop {
            let mut bytes = self.sender.read().await?;
            if let Some(lookout) = &mut self.lookout {
                lookout.bytes += bytes.len() as u64;
                if lookout.is_due(&self.outlet.progress) {
                    let length = self.outlet.progress.follow(&mut bytes, true);
                    self.outlet.send(bytes.split_to(length)).await?;
                    if self.outlet.progress.inside != Inside::Transaction && self.try_bulk().await?
                    {
                        continue;
                    }
                }
            }
            self.outlet.pass(bytes).await?;
        }
    }

    /// Reads the backlog in bulk, if there is one. Returns whether it has, and so has a new sender.
    async fn try_bulk(&mut self) -> Result<bool, SourceError> {
        let (subscription, ended) = (self.subscription.clone(), self.sender.ended());
        let Some(read) = ended.run_until_cancelled(self.read_backlog(&subscription)).await else {
            return Err(self.sender.hang_up().await);
        };
        let replaced = match read {
            Ok(None) => return Ok(false),
            Ok(Some(bulk)) => self.replace_sender(bulk).await,
            Err(error) => Err(error),
        };
        self.handover.has_failed.store(replaced.is_err(), Relaxed);
        replaced.map(|()| true)
    }

    async fn replace_sender(&mut self, mut bulk: Bulk<'_>) -> Result<(), SourceError> {
        let (subscription, position) = (&*self.subscription, self.outlet.progress.position);
        // Connecting first keeps the slot free for less time, but takes one more of the server's senders.
        let early = subscription.server.wire(true).await;
        self.sender.hang_up().await;
        let mut wire = match early {
            Ok(wire) => wire,
            Err(_) => subscription.server.wire(true).await?,
        };
        let survey = subscription.survey(&mut wire).await?;
        subscription.skip_confirmed_wal(&survey).await;
        let confirmed = self.handover.confirmed.clone();
        self.sender = Sender::start(wire, subscription, position, &survey, confirmed).await?;
        bulk.check_holder(self.sender.pid, position).await?;
        bulk.close().await;
        if let Some(lookout) = &mut self.lookout {
            *lookout = Lookout::new(lookout.allowance, survey.flushed.bytes_since(position));
        }
        Ok(())
    }

    /// None if the sender is to go on, since nothing else has been passed to the consumer.
    async fn read_backlog<'a>(
        &mut self,
        subscription: &'a Subscription,
    ) -> Result<Option<Bulk<'a>>, SourceError> {
        let Self { sender, outlet, lookout: Some(lookout), handover, .. } = self else {
            return Ok(None);
        };
        let (from, started) = (outlet.progress.position, Instant::now());
        let (allowance, holder, patience) =
            (lookout.allowance, sender.pid, sender.longest_silence());
        let first = async {
            let mut bulk = Bulk::connect(subscription, allowance, holder, patience).await?;
            let Some(until) = bulk.plan(&outlet.progress).await? else {
                bulk.close().await;
                return Ok(None);
            };
            lookout.tried_until = until;
            let mut splice = bulk.start(from, until).await?;
            let frames =
                bulk.next(&mut splice).await.inspect_err(|_| lookout.allowance.note_failure())?;
            Ok::<_, SourceError>(Some((bulk, splice, frames, until)))
        };
        let (mut bulk, mut splice, mut frames, until) = match first.await {
            Ok(Some(first)) => first,
            Ok(None) => {
                lookout.rest(LOOK_EVERY);
                return Ok(None);
            }
            Err(error) => {
                tracing::info!(reason = %error, "cannot read the backlog in bulk: streaming it");
                lookout.rest(PAUSE_AFTER_FAILURE);
                return Ok(None);
            }
        };
        outlet.pass_seam(from).await?;
        while let Some(some) = frames {
            outlet.pass(some).await?;
            frames = bulk.next(&mut splice).await?;
        }
        self.bulk_bytes.fetch_add(bulk.bytes, Relaxed);
        let (bytes, seconds) = (bulk.bytes, started.elapsed().as_secs_f64());
        tracing::info!(%from, %until, bytes, seconds, "read a backlog in bulk");
        let confirmation = handover.expect(until.max(outlet.progress.position));
        outlet.pass_seam(until).await?;
        confirmation.await;
        Ok(Some(bulk))
    }
}
