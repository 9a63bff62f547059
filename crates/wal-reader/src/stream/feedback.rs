//! The task that answers a WAL sender.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::BufMut;
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use waldelta_model::Lsn;

use crate::connection::Socket;

pub(super) const FEEDBACK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Ping {
    position: AtomicU64,
    asked: Notify,
}

pub(super) struct Feedback {
    ping: Arc<Ping>,
    /// Cancelling it says goodbye to the server. The task cancels it too, when it ends for another reason.
    pub(super) ended: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl Feedback {
    /// It also says goodbye once nobody can confirm any more.
    pub(super) fn start(
        socket: WriteHalf<Socket>,
        confirmed: watch::Receiver<Lsn>,
        interval: Duration,
    ) -> Self {
        let (ping, ended) = (Arc::new(Ping::default()), CancellationToken::new());
        let task = tokio::spawn(answer(socket, confirmed, ping.clone(), ended.clone(), interval));
        Self { ping, ended, _task: AbortOnDropHandle::new(task) }
    }

    /// The server, which is at `position`, wants an answer now.
    pub(super) fn ping(&self, position: Lsn) {
        self.ping.position.store(position.0, Relaxed);
        self.ping.asked.notify_one();
    }
}

fn status_update(received: Lsn, flushed: Lsn, wants_answer: bool) -> Vec<u8> {
    let mut message = b"d\0\0\0\x26r".to_vec();
    let since_2000 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
        - 946_684_800_000_000;
    for word in [received.0, flushed.0, flushed.0, since_2000 as u64] {
        message.put_u64(word);
    }
    message.put_u8(wants_answer.into());
    message
}

/// A failed write ends this task quietly: the reader meets the same fault and reports it.
async fn answer(
    mut socket: WriteHalf<Socket>,
    mut confirmed: watch::Receiver<Lsn>,
    ping: Arc<Ping>,
    ended: CancellationToken,
    interval: Duration,
) {
    let _on_exit = ended.drop_guard_ref();
    let mut timer = tokio::time::interval(interval);
    timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let (wants_answer, is_last) = tokio::select! {
            // Asking for an answer is how we tell an idle server from a dead connection.
            _ = timer.tick() => (Some(true), false),
            changed = confirmed.changed() => (Some(false), changed.is_err()),
            () = ended.cancelled() => (Some(false), true),
            () = ping.asked.notified() => (None, false),
        };
        let position = *confirmed.borrow();
        let message = match wants_answer {
            Some(wants_answer) => status_update(position, position, wants_answer),
            // A server that shuts down waits until we have caught up. With no flush position it
            // goes by what we have received, and the slot stays where it is.
            None => status_update(Lsn(ping.position.load(Relaxed)), Lsn(0), false),
        };
        let terminate: &[u8] = if is_last { b"X\0\0\0\x04" } else { b"" };
        let sent = socket.write_all(&[&message[..], terminate].concat()).await;
        if sent.and(socket.flush().await).is_err() || is_last {
            return;
        }
    }
}
