//! Takes a topic's messages from the client, a chunk at a time, and keeps the offsets that follow them.

use std::ops::Range;
use std::time::Instant;

use super::client::{Client, Offsets};
use super::queue::Message;
use crate::error::Result;
use crate::formats::CHUNK_BYTES;
use crate::shape::{CHUNK_RECORDS, Origin};
use crate::source::TURN;

const MOST_AT_ONCE: usize = 128;

pub(super) struct Received {
    pub(super) origin: Origin,
    /// Of the value, or else of a tombstone's key.
    bytes: Range<usize>,
    pub(super) is_tombstone: bool,
}

pub(super) struct Fetched {
    bytes: Vec<u8>,
    pub(super) all: Vec<Received>,
}

impl Fetched {
    pub(super) fn bytes_of(&self, message: &Received) -> &[u8] {
        &self.bytes[message.bytes.clone()]
    }

    fn push(&mut self, message: &Message<'_>) {
        let (start, value) = (self.bytes.len(), message.value());
        self.bytes.extend_from_slice(value.or_else(|| message.key()).unwrap_or_default());
        let origin = Origin { partition: message.partition(), offset: message.offset(), row: 0 };
        self.all.push(Received {
            origin,
            bytes: start..self.bytes.len(),
            is_tombstone: value.is_none(),
        });
    }

    /// How many more messages like these it has room for. It trusts no more than it has seen, since one may be huge.
    fn room(&self) -> usize {
        let (count, bytes) = (self.all.len(), self.bytes.len());
        let like_these = CHUNK_BYTES.saturating_sub(bytes) * count / bytes.max(1);
        like_these.min(count).clamp(1, MOST_AT_ONCE).min(CHUNK_RECORDS - count)
    }

    fn is_full(&self) -> bool {
        self.bytes.len() >= CHUNK_BYTES || self.all.len() >= CHUNK_RECORDS
    }
}

/// One stretch of reading, which ends when messages are scarce or its time is up.
pub(super) struct Fetcher<'a> {
    client: &'a Client,
    /// For each partition that is being read.
    next: Offsets,
    /// It takes no message at or past these.
    limits: Option<&'a Offsets>,
    /// None once it has ended.
    until: Option<Instant>,
    /// The room that a chunk is likely to need.
    usual_bytes: usize,
}

impl<'a> Fetcher<'a> {
    pub(super) fn new(
        client: &'a Client,
        next: Offsets,
        limits: Option<&'a Offsets>,
        until: Instant,
    ) -> Self {
        Self { client, next, limits, until: Some(until), usual_bytes: 0 }
    }

    fn limit(&self, partition: i32) -> i64 {
        self.limits.and_then(|all| all.get(&partition).copied()).unwrap_or(i64::MAX)
    }

    pub(super) fn fetch(&mut self) -> Result<Option<Fetched>> {
        let Some(until) = self.until else { return Ok(None) };
        let (client, deadline) = (self.client, Instant::now() + TURN);
        let mut own = Fetched { bytes: Vec::with_capacity(self.usual_bytes), all: Vec::new() };
        client.check()?;
        while !own.is_full() {
            let wanted = own.room();
            let messages =
                client.take(wanted, deadline.saturating_duration_since(Instant::now()))?;
            for run in messages.chunk_by(|one, two| one.partition() == two.partition()) {
                let limit = self.limit(run[0].partition());
                let Some(next) = self.next.get_mut(&run[0].partition()) else { continue };
                for message in run {
                    if (*next..limit).contains(&message.offset()) {
                        *next = message.offset() + 1;
                        own.push(message);
                    }
                }
            }
            if messages.len() < wanted {
                break;
            }
        }
        self.usual_bytes = own.bytes.capacity().min(2 * CHUNK_BYTES);
        self.until = Some(until).filter(|&it| own.is_full() && Instant::now() < it);
        Ok(Some(own))
    }

    /// The offsets that follow all that it has taken.
    pub(super) fn finish(mut self) -> Offsets {
        for (partition, position) in self.client.positions() {
            let position = position.min(self.limit(partition));
            self.next.entry(partition).and_modify(|next| *next = position.max(*next));
        }
        self.next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_asks_for_no_more_messages_than_it_has_seen_or_has_room_for() {
        let room = |count: usize, each: usize| {
            let message =
                |_| Received { origin: Origin::default(), bytes: 0..0, is_tombstone: false };
            Fetched { bytes: vec![0; count * each], all: (0..count).map(message).collect() }.room()
        };
        assert_eq!([room(0, 0), room(8, 0), room(1000, 100), room(4090, 100)], [1, 8, 128, 6]);
        assert_eq!([room(1, 900_000), room(8, 100_000)], [1, 2]);
    }
}
