//! The replication stream. One task reads and another answers, so the server hears from us however
//! long reading is held back.
//!
//! ```text
//! WAL sender ──────────────────────────────┐
//!                                          ├─ reader ─► chunks
//! a temporary copy of the slot ─ splice ───┘
//! ```
//!
//! A stream with *shortcuts* asks for large transactions while they are still open, and reads a large
//! backlog in [`bulk`]. Its consumer gets each transaction once and in order, whichever way that came.

mod bulk;
mod feedback;
mod handover;
mod progress;
mod reader;
mod sender;
mod splice;
mod subscription;
mod text;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::BytesMut;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use waldelta_model::Lsn;

pub(crate) use self::bulk::{Allowance, MOST_TEMPORARY_BYTES};
use self::handover::Handover;
use self::reader::Reader;
use self::sender::Sender;
pub(crate) use self::subscription::Subscription;
use crate::SourceError;
use crate::connection::{Wire, frames, server_error};

/// What comes before the message in a frame of WAL data: two positions, and the time at which it was sent.
const DATA_HEADER_BYTES: usize = 24;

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
        frames(&mut self.bytes).filter_map(|(tag, body)| event(tag, body))
    }
}

fn event(tag: u8, body: &[u8]) -> Option<Result<Event<'_>, SourceError>> {
    match (tag, body) {
        (b'd', [b'w', rest @ ..]) if rest.len() > DATA_HEADER_BYTES => {
            Some(Ok(Event::Data(&rest[DATA_HEADER_BYTES..])))
        }
        (b'd', body) => {
            let malformed = SourceError::Malformed("it is neither WAL data nor a keepalive");
            Some(keepalive(body).map(|(lsn, _)| Event::Keepalive(lsn)).ok_or(malformed))
        }
        (b'E', body) => Some(Err(server_error(body))),
        (b'c' | b'C', _) => {
            Some(Err(SourceError::Disconnected { reason: "the server ended the stream".into() }))
        }
        _ => None,
    }
}

/// The server's position, and whether it wants an answer now.
fn keepalive(body: &[u8]) -> Option<(Lsn, bool)> {
    let (position, rest) = body.strip_prefix(b"k")?.split_first_chunk()?;
    Some((Lsn(u64::from_be_bytes(*position)), *rest.get(8)? == 1))
}

pub struct Stream {
    /// How long a silence means that the connection is dead.
    pub silence: Duration,
    chunks: mpsc::UnboundedReceiver<Result<Chunk, SourceError>>,
    confirmed: watch::Sender<Lsn>,
    handover: Arc<Handover>,
    _reader: AbortOnDropHandle<()>,
}

impl Stream {
    /// With `bulk_bytes` it takes the shortcuts that the server allows, and counts there what it reads in bulk.
    pub(crate) async fn start(
        mut wire: Wire,
        mut subscription: Subscription,
        bulk_bytes: Option<Arc<AtomicU64>>,
    ) -> Result<Self, SourceError> {
        let survey = subscription.survey(&mut wire).await?;
        subscription.has_shortcuts = bulk_bytes.is_some() && survey.is_mended;
        subscription.skip_confirmed_wal(&survey).await;
        let (confirmed, confirmations) = watch::channel(Lsn::default());
        let sender =
            Sender::start(wire, &subscription, Lsn::default(), &survey, confirmations.clone());
        let sender = sender.await?;
        let (silence, handover) =
            (sender.longest_silence(), Arc::new(Handover::new(confirmations)));
        let bulk_bytes = bulk_bytes.unwrap_or_default();
        let (reader, chunks) =
            Reader::new(sender, subscription, &survey, handover.clone(), bulk_bytes);
        let _reader = AbortOnDropHandle::new(tokio::spawn(reader.run()));
        Ok(Self { silence, chunks, confirmed, handover, _reader })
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

    /// Tells it how far its messages have been taken. Returns true, once for each read in bulk, if it now
    /// waits a moment for that position to be confirmed.
    pub fn awaits_confirmation(&self, taken: Lsn) -> bool {
        self.handover.note_taken(taken)
    }

    /// Whether it has failed in the midst of a read in bulk, or in going on after one. The next had better do without shortcuts.
    pub fn has_failed_in_bulk(&self) -> bool {
        self.handover.has_failed.load(Relaxed)
    }

    /// Sends the last confirmation, and gives the server a moment to take it and free the slot.
    pub async fn close(self) {
        let Self { mut chunks, confirmed, _reader, .. } = self;
        drop(confirmed);
        let closed = async { while let Some(Ok(_)) = chunks.recv().await {} };
        let _ = tokio::time::timeout(Duration::from_secs(2), closed).await;
    }
}
