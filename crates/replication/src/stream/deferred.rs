//! A transaction that is received whole before it is applied: in memory, or else in a spool.
//!
//! That is so for a [streamed](super::streamed) one. It is so for all while any target has `_lsn`, since that
//! is where a transaction ends, and only its last message says that.

use std::io;

use roaring::RoaringBitmap;
use waldelta_model::Lsn;

use super::streamed::Whole;
use crate::spool::{Commit, Cursor, Read, Records, Spool, SpoolDisk};

pub(super) struct Deferred {
    disk: SpoolDisk,
    most_in_memory: usize,
    /// The transaction's first messages, and later the ones that are being applied.
    records: Records,
    /// How far `records` has been applied.
    offset: usize,
    rest: Option<(Spool, Cursor)>,
    is_whole: bool,
    /// The subtransactions whose messages are to be left out.
    rolled_back: RoaringBitmap,
}

impl Deferred {
    pub(super) fn new(disk: SpoolDisk, most_in_memory: usize) -> Self {
        Self {
            disk,
            most_in_memory,
            records: Records::default(),
            offset: 0,
            rest: None,
            is_whole: false,
            rolled_back: RoaringBitmap::new(),
        }
    }

    /// Call between transactions.
    pub(super) fn adopt(&mut self, Whole { spool, rolled_back }: Whole) {
        (self.rest, self.rolled_back, self.is_whole) = (Some((spool, 0)), rolled_back, true);
    }

    /// Takes a record's `commit`.
    pub(super) fn is_rolled_back(&self, commit: Commit) -> bool {
        self.rolled_back.contains(commit.xid)
    }

    /// Whether the transaction has all come, and is being applied.
    pub(super) fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub(super) fn disk(&self) -> &SpoolDisk {
        &self.disk
    }

    pub(super) fn push(&mut self, commit: Commit, message: &[u8], is_last: bool) -> io::Result<()> {
        self.is_whole = is_last;
        if self.rest.is_none() && self.records.size() + message.len() <= self.most_in_memory {
            self.records.push(commit, message);
            return Ok(());
        }
        let (spool, _) =
            self.rest.get_or_insert_with(|| (Spool::after(&self.disk, Lsn::default()), 0));
        spool.append(commit, [], message)
    }

    /// The next messages, and the offset of the first. Give them back with [`Deferred::put_back`].
    pub(super) async fn take(&mut self) -> io::Result<(Records, usize)> {
        let Some((spool, cursor)) =
            self.rest.as_mut().filter(|_| self.offset == self.records.size())
        else {
            return Ok((std::mem::take(&mut self.records), self.offset));
        };
        let records = match spool.read(*cursor) {
            Read::Pending(reading, end) => {
                *cursor = end;
                reading.await.map_err(io::Error::other)??
            }
            Read::Rest(records) => {
                self.rest = None;
                records
            }
        };
        Ok((records, 0))
    }

    /// The messages before `offset` have been applied.
    pub(super) fn put_back(&mut self, records: Records, offset: usize) {
        (self.records, self.offset) = (records, offset);
        if offset == self.records.size() && offset > self.most_in_memory {
            (self.records, self.offset) = (Records::default(), 0);
        }
        if self.rest.is_none() && self.offset == self.records.size() {
            self.records.clear();
            self.rolled_back.clear();
            (self.offset, self.is_whole) = (0, false);
        }
    }
}
