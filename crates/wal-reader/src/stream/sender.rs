//! One connection to a WAL sender, which holds the slot for as long as it lasts.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use tokio::io::ReadHalf;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use waldelta_model::Lsn;

use super::feedback::{FEEDBACK_INTERVAL, Feedback};
use super::keepalive;
use super::subscription::{Subscription, Survey};
use crate::connection::{Frames, Socket, Wire, frames};
use crate::pace::Pace;
use crate::{Server, SourceError};

/// Where the server has none, a frozen writer would hold the slot for ever.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the server has to say whether a silent sender is busy.
const TELL_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct Sender {
    server: Server,
    pub(super) pid: i32,
    /// Its `wal_sender_timeout`.
    timeout: Duration,
    socket: ReadHalf<Socket>,
    incoming: Frames,
    pace: Pace,
    /// When the last pause began, and how long the next is to be.
    pause: (Instant, Option<Duration>),
    feedback: Feedback,
}

impl Sender {
    /// Takes the slot. The transactions that end at or before `from` are left out, as are the confirmed ones.
    pub(super) async fn start(
        mut wire: Wire,
        subscription: &Subscription,
        from: Lsn,
        survey: &Survey,
        confirmed: watch::Receiver<Lsn>,
    ) -> Result<Self, SourceError> {
        let mut timeout = survey.sender_timeout;
        if timeout.is_zero() {
            timeout = FALLBACK_TIMEOUT;
            wire.query(&format!("SET wal_sender_timeout = {}", timeout.as_millis())).await?;
        }
        let (pid, pace) = (wire.pid, Pace::new(wire.link));
        let (socket, incoming) = match wire.into_copy_both(&subscription.command(from)).await {
            Err(error) if error.code() == Some("55006") => return Err(SourceError::SlotInUse),
            started => started?,
        };
        let (socket, outgoing) = tokio::io::split(socket);
        let feedback = Feedback::start(outgoing, confirmed, FEEDBACK_INTERVAL.min(timeout / 4));
        let (server, pause) = (subscription.server.clone(), (Instant::now(), None));
        Ok(Self { server, pid, timeout, socket, incoming, pace, pause, feedback })
    }

    /// A server that is busy decoding looks at our messages at half its timeout.
    pub(super) fn longest_silence(&self) -> Duration {
        self.timeout + Duration::from_secs(5)
    }

    /// Cancelled once the connection is closing or has broken, even while nobody reads it.
    pub(super) fn ended(&self) -> CancellationToken {
        self.feedback.ended.clone()
    }

    /// The messages that arrive next.
    pub(super) async fn read(&mut self) -> Result<BytesMut, SourceError> {
        if let Some(pause) = self.pause.1 {
            self.pause.0 = Instant::now();
            tokio::time::sleep(pause).await;
        }
        let mut bytes = self.read_patiently().await?;
        self.pause.1 = self.pace.after_read(bytes.len(), self.pause.0.elapsed());
        let keepalives = frames(&mut bytes)
            .filter(|(tag, _)| *tag == b'd')
            .filter_map(|(_, body)| keepalive(body));
        if let Some((position, _)) = keepalives.filter(|&(_, wants_answer)| wants_answer).last() {
            self.feedback.ping(position);
        }
        Ok(bytes)
    }

    async fn read_within(&mut self, silence: Duration) -> Result<BytesMut, SourceError> {
        self.incoming.read(&mut self.socket, true, None, silence).await
    }

    /// Silence is an error unless the sender is busy.
    async fn read_patiently(&mut self) -> Result<BytesMut, SourceError> {
        loop {
            let silence = match self.read_within(self.longest_silence()).await {
                Err(silence @ SourceError::Silent(_)) => silence,
                read => return read,
            };
            if !is_busy(&self.server, self.pid).await {
                // It may have finished just now, with its messages on their way.
                return match self.read_within(FEEDBACK_INTERVAL).await {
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

    /// Sends the last confirmation, and discards what comes until the server has let go of the slot.
    /// Returns how the connection ended.
    pub(super) async fn hang_up(&mut self) -> SourceError {
        self.feedback.ended.cancel();
        loop {
            if let Err(error) = self.read_within(self.longest_silence()).await {
                return error;
            }
        }
    }
}

/// A sender says nothing while it passes over a large transaction that has nothing for us, such as
/// the rewrite of a table. Connecting again would only start it on the same WAL. One that waits for
/// WAL or for us would have answered, so its connection is dead.
async fn is_busy(server: &Server, pid: i32) -> bool {
    let query = "SELECT EXISTS (SELECT FROM pg_stat_activity a JOIN pg_replication_slots s ON s.active_pid = a.pid
                 WHERE a.pid = $1 AND coalesce(a.wait_event_type, '') NOT IN ('Client', 'Activity'))";
    let ask = async { server.sql().await?.value(query, &[&pid]).await };
    matches!(tokio::time::timeout(TELL_WITHIN, ask).await, Ok(Ok(true)))
}
