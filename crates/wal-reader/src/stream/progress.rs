//! Follows the frames that are passed on, so that the reader knows where it can change its source.

use std::collections::BTreeSet;

use waldelta_model::Lsn;

use super::{Event, event};
use crate::connection::frames;
use crate::pgoutput::{self, Message, Streaming};

/// A commit that is sent this many microseconds after it was made is part of a backlog.
const LATE: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Inside {
    #[default]
    Nothing,
    Transaction,
    /// Some changes of a streamed transaction.
    Block,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    /// The transactions that end at or before this have been passed on, and no later one.
    pub(super) position: Lsn,
    /// Where the newest change lies. In a streamed transaction that is past `position`.
    pub(super) decoded: Lsn,
    pub(super) inside: Inside,
    /// The streamed transactions that have begun and not ended.
    pub(super) open: BTreeSet<u32>,
    /// Whether the last transaction was late, or large enough to be streamed.
    pub(super) is_strained: bool,
}

impl Progress {
    /// Follows whole frames, and returns their length. With `until_boundary` it stops as soon as it is
    /// outside a transaction that cannot be taken back. What is malformed is left for the consumer to refuse.
    pub(super) fn follow(&mut self, bytes: &mut [u8], until_boundary: bool) -> usize {
        let mut length = 0;
        for (tag, body) in frames(bytes) {
            if until_boundary && self.inside != Inside::Transaction {
                break;
            }
            length += 5 + body.len();
            let word = |at: usize| Some(u64::from_be_bytes(*body.get(at..)?.first_chunk()?));
            match event(tag, body) {
                Some(Ok(Event::Data(message))) => {
                    self.decoded = self.decoded.max(Lsn(word(1).unwrap_or(0)));
                    self.follow_message(message, word(17).unwrap_or(0) as i64);
                }
                Some(Ok(Event::Keepalive(position))) if self.inside == Inside::Nothing => {
                    self.position = self.position.max(position);
                }
                _ => {}
            }
        }
        length
    }

    fn follow_message(&mut self, message: &[u8], sent_at: i64) {
        if matches!(message.first(), Some(b'B' | b'C')) {
            match pgoutput::decode(message) {
                Ok(Message::Begin { time, .. }) => {
                    self.inside = Inside::Transaction;
                    self.is_strained = sent_at.saturating_sub(time) > LATE;
                }
                Ok(Message::Commit { end }) => {
                    (self.inside, self.position) = (Inside::Nothing, self.position.max(end));
                }
                _ => {}
            }
        }
        match Streaming::decode(message) {
            Ok(Some(Streaming::Start { xid, .. })) => {
                self.open.insert(xid);
                (self.inside, self.is_strained) = (Inside::Block, true);
            }
            Ok(Some(Streaming::Stop)) => self.inside = Inside::Nothing,
            Ok(Some(Streaming::Commit(commit))) => {
                self.open.remove(&commit.xid);
                self.position = self.position.max(commit.end);
            }
            Ok(Some(Streaming::Abort { xid, subtransaction })) if xid == subtransaction => {
                self.open.remove(&xid);
            }
            _ => {}
        }
    }
}
