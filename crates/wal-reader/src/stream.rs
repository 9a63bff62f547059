//! The replication stream. One task reads and another answers, so the server hears from us however
//! long reading is held back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::{BufMut, BytesMut};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use waldelta_model::Lsn;

use crate::connection::{Frames, Socket, frames, server_error};
use crate::pace::Pace;
use crate::{Server, SourceError};

/// How far reading may run ahead of the consumer.
const READ_AHEAD_BYTES: usize = 16 << 20;
const FEEDBACK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the server has to say whether a silent sender is busy.
const TELL_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Event<'a> {
    /// One pgoutput message.
    Data(&'a [u8]),
    /// Between transactions: all that end at or before this have been sent.
    Keepalive(Lsn),
}

/// Messages that arrived together.
pub struct Chunk {
    bytes: BytesMut,
    _room: OwnedSemaphorePermit,
}

impl Chunk {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn events(&mut self) -> impl Iterator<Item = Result<Event<'_>, SourceError>> {
        frames(&mut self.bytes).filter_map(|(tag, body)| match (tag, &*body) {
            (b'd', [b'w', rest @ ..]) if rest.len() > 24 => Some(Ok(Event::Data(&rest[24..]))),
            (b'd', body) => {
                let malformed = SourceError::Malformed("it is neither WAL data nor a keepalive");
                Some(keepalive(body).map(|(lsn, _)| Event::Keepalive(lsn)).ok_or(malformed))
            }
            (b'E', body) => Some(Err(server_error(body))),
            (b'c' | b'C', _) => Some(Err(SourceError::Disconnected {
                reason: "the server ended the stream".into(),
            })),
            _ => None,
        })
    }
}

/// The server's position, and whether it wants an answer now.
fn keepalive(body: &[u8]) -> Option<(Lsn, bool)> {
    let (position, rest) = body.strip_prefix(b"k")?.split_first_chunk()?;
    Some((Lsn(u64::from_be_bytes(*position)), *rest.get(8)? == 1))
}

#[derive(Default)]
struct Ping {
    position: AtomicU64,
    asked: Notify,
}

/// The server's process at the other end of the stream.
pub(crate) struct Sender {
    pub(crate) server: Server,
    pub(crate) pid: i32,
    /// Its `wal_sender_timeout`.
    pub(crate) timeout: Duration,
}

impl Sender {
    /// A server that is busy decoding looks at our messages at half its timeout.
    fn longest_silence(&self) -> Duration {
        self.timeout + Duration::from_secs(5)
    }

    /// A sender says nothing while it passes over a large transaction that has nothing for us, such as
    /// the rewrite of a table. Connecting again would only start it on the same WAL. One that waits for
    /// WAL or for us would have answered, so its connection is dead.
    async fn is_busy(&self) -> bool {
        let query = "SELECT EXISTS (SELECT FROM pg_stat_activity a JOIN pg_replication_slots s ON s.active_pid = a.pid
                     WHERE a.pid = $1 AND coalesce(a.wait_event_type, '') NOT IN ('Client', 'Activity'))";
        let ask = async { self.server.sql().await?.value(query, &[&self.pid]).await };
        matches!(tokio::time::timeout(TELL_WITHIN, ask).await, Ok(Ok(true)))
    }

    /// The messages that arrive next. Silence is an error unless the sender is busy.
    async fn read(
        &self,
        socket: &mut ReadHalf<Socket>,
        incoming: &mut Frames,
    ) -> Result<BytesMut, SourceError> {
        loop {
            let silence = match incoming.read(socket, true, None, self.longest_silence()).await {
                Err(silence @ SourceError::Silent(_)) => silence,
                read => return read,
            };
            if !self.is_busy().await {
                // It may have finished just now, with its messages on their way.
                return match incoming.read(socket, true, None, FEEDBACK_INTERVAL).await {
                    Err(SourceError::Silent(_)) => Err(silence),
                    read => read,
                };
            }
            tracing::info!(
                pid = self.pid,
                "the WAL sender is silent, but busy decoding: waiting for it"
            );
        }
    }
}

pub struct Stream {
    /// How long a silence means that the connection is dead.
    pub silence: Duration,
    chunks: mpsc::UnboundedReceiver<Result<Chunk, SourceError>>,
    confirmed: watch::Sender<Lsn>,
    reader: AbortOnDropHandle<()>,
    answerer: AbortOnDropHandle<()>,
}

impl Stream {
    pub(crate) fn new(socket: Socket, buffered: Frames, peer: Sender, pace: Pace) -> Self {
        let (incoming, outgoing) = tokio::io::split(socket);
        let (sender, chunks) = mpsc::unbounded_channel();
        let (confirmed, confirmations) = watch::channel(Lsn::default());
        let ping = Arc::new(Ping::default());
        let interval = FEEDBACK_INTERVAL.min(peer.timeout / 4);
        let answerer = tokio::spawn(answer(outgoing, confirmations, ping.clone(), interval));
        let silence = peer.longest_silence();
        let reader = tokio::spawn(async move {
            if let Err(error) = read(incoming, buffered, &sender, &ping, &peer, pace).await {
                let _ = sender.send(Err(error));
            }
        });
        Self {
            silence,
            chunks,
            confirmed,
            reader: AbortOnDropHandle::new(reader),
            answerer: AbortOnDropHandle::new(answerer),
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Chunk, SourceError> {
        let ended = || Err(SourceError::Disconnected { reason: "the stream has ended".into() });
        self.chunks.recv().await.unwrap_or_else(ended)
    }

    /// Lets the server discard the WAL up to `position`, for good.
    pub fn confirm(&self, position: Lsn) {
        self.confirmed.send_if_modified(|known| std::mem::replace(known, position) != position);
    }

    /// Sends the last confirmation, and gives the server a moment to take it and free the slot.
    pub async fn close(self) {
        let Self { mut chunks, confirmed, reader: _reader, answerer, .. } = self;
        drop(confirmed);
        let closed = async {
            let _ = answerer.await;
            while let Some(Ok(_)) = chunks.recv().await {}
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), closed).await;
    }
}

async fn read(
    mut socket: ReadHalf<Socket>,
    mut incoming: Frames,
    chunks: &mpsc::UnboundedSender<Result<Chunk, SourceError>>,
    ping: &Ping,
    peer: &Sender,
    mut pace: Pace,
) -> Result<(), SourceError> {
    let mut paused = Instant::now();
    let room = Arc::new(Semaphore::new(READ_AHEAD_BYTES));
    loop {
        let mut bytes = peer.read(&mut socket, &mut incoming).await?;
        let keepalives = frames(&mut bytes)
            .filter(|(tag, _)| *tag == b'd')
            .filter_map(|(_, body)| keepalive(body));
        if let Some((position, _)) = keepalives.filter(|&(_, wants_answer)| wants_answer).last() {
            ping.position.store(position.0, Relaxed);
            ping.asked.notify_one();
        }
        let length = bytes.len();
        let Ok(permit) = room.clone().acquire_many_owned(length.min(READ_AHEAD_BYTES) as u32).await
        else {
            return Ok(());
        };
        if chunks.send(Ok(Chunk { bytes, _room: permit })).is_err() {
            return Ok(());
        }
        if let Some(pause) = pace.after_read(length, paused.elapsed()) {
            paused = Instant::now();
            tokio::time::sleep(pause).await;
        }
    }
}

fn status_update(received: Lsn, flushed: Lsn, wants_answer: bool) -> Vec<u8> {
    let mut message = b"d\0\0\0\x26r".to_vec();
    let since_2000 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
        - 946_684_800_000_000;
    [received.0, flushed.0, flushed.0, since_2000 as u64]
        .into_iter()
        .for_each(|word| message.put_u64(word));
    message.put_u8(wants_answer.into());
    message
}

/// A failed write ends this task quietly: the reader meets the same fault and reports it.
async fn answer(
    mut socket: WriteHalf<Socket>,
    mut confirmed: watch::Receiver<Lsn>,
    ping: Arc<Ping>,
    interval: Duration,
) {
    let mut timer = tokio::time::interval(interval);
    timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let mut closing = false;
        let message = tokio::select! {
            // Asking for an answer is how we tell an idle server from a dead connection.
            _ = timer.tick() => {
                let position = *confirmed.borrow();
                status_update(position, position, true)
            }
            changed = confirmed.changed() => {
                closing = changed.is_err();
                let position = *confirmed.borrow();
                status_update(position, position, false)
            }
            // A server that shuts down waits until we have caught up. With no flush position it
            // goes by what we have received, and the slot stays where it is.
            () = ping.asked.notified() => status_update(Lsn(ping.position.load(Relaxed)), Lsn(0), false),
        };
        let terminate: &[u8] = if closing { b"X\0\0\0\x04" } else { b"" };
        let sent = socket.write_all(&[&message[..], terminate].concat()).await;
        if sent.and(socket.flush().await).is_err() || closing {
            return;
        }
    }
}
