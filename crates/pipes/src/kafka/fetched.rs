//! Some of a topic's messages as they came, and the offsets that follow them.

use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::Message;

use super::client::{Client, Offsets};
use crate::error::Result;
use crate::formats::CHUNK_BYTES;
use crate::shape::{CHUNK_RECORDS, Origin};
use crate::source::TURN;

pub(super) struct Received {
    pub(super) origin: Origin,
    /// Of the value, or else of a tombstone's key.
    pub(super) bytes: Range<usize>,
    pub(super) is_tombstone: bool,
}

#[derive(Default)]
pub(super) struct Fetched {
    pub(super) bytes: Vec<u8>,
    pub(super) all: Vec<Received>,
    /// For each partition that is being read.
    pub(super) next: Offsets,
}

impl Fetched {
    fn push(&mut self, message: &impl Message) {
        let (start, value) = (self.bytes.len(), message.payload());
        self.bytes.extend_from_slice(value.or_else(|| message.key()).unwrap_or_default());
        let origin = Origin { partition: message.partition(), offset: message.offset(), row: 0 };
        self.all.push(Received {
            origin,
            bytes: start..self.bytes.len(),
            is_tombstone: value.is_none(),
        });
    }

    /// The messages that follow these, without those at or past `limits`.
    pub(super) fn following(&self, client: &Client, limits: Option<&Offsets>) -> Result<Self> {
        let mut own = Self { next: self.next.clone(), ..Self::default() };
        let limit =
            |partition| limits.and_then(|all| all.get(&partition).copied()).unwrap_or(i64::MAX);
        let deadline = Instant::now() + TURN;
        while own.bytes.len() < CHUNK_BYTES && own.all.len() < CHUNK_RECORDS {
            // Reading the clock costs as much as taking a message that is there.
            let waited = || client.poll(deadline.saturating_duration_since(Instant::now()));
            let Some(message) = client
                .poll(Duration::ZERO)
                .transpose()
                .or_else(|| waited().transpose())
                .transpose()?
            else {
                break;
            };
            let (partition, offset) = (message.partition(), message.offset());
            if let Some(next) = own
                .next
                .get_mut(&partition)
                .filter(|next| (**next..limit(partition)).contains(&offset))
            {
                *next = offset + 1;
                own.push(&message);
            }
        }
        for (partition, position) in client.positions() {
            own.next
                .entry(partition)
                .and_modify(|next| *next = position.min(limit(partition)).max(*next));
        }
        Ok(own)
    }
}
