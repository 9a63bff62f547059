//! Keeps pgoutput messages for a table that cannot take them yet.
//!
//! A spool is a sequence of blocks. The newest is in memory, and [one thread](disk) writes and reads the
//! others, so that the stream never waits for the disk. The file has no name, so it goes with the process
//! and nothing else can touch it. A spool is only a cache: a copy or the WAL has all that it has.

mod disk;
mod recent;
mod records;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use foldhash::HashSet;
use tokio::sync::oneshot;
use waldelta_model::{Lsn, Oid};

pub(crate) use self::disk::SpoolDisk;
use self::disk::{Block, SpoolFile};
pub(crate) use self::recent::RecentMessages;
pub(crate) use self::records::{Commit, Records};

const BLOCK_BYTES: usize = 1 << 16;
/// About as much as one read from the stream brings.
const BYTES_PER_READ: u64 = 1 << 20;

/// A place between two records: how many bytes were appended before it.
pub(crate) type Cursor = u64;

/// Records that are being read from the disk.
pub(crate) type Reading = oneshot::Receiver<io::Result<Records>>;

pub(crate) enum Read {
    /// The records up to the spool's end.
    Rest(Records),
    /// The records up to this cursor will come.
    Pending(Reading, Cursor),
}

pub(crate) struct Spool {
    disk: SpoolDisk,
    file: Arc<SpoolFile>,
    blocks: VecDeque<Block>,
    /// Where the first block starts, and where the last one ends.
    on_disk: std::ops::Range<Cursor>,
    tail: Records,
    /// The start of the commit record of the newest transaction in it.
    newest: Lsn,
    /// It takes no transaction that ends at or before this, since it has those or they are not needed.
    complete_to: Lsn,
    /// Relations whose current Relation message it has.
    described: HashSet<Oid>,
    /// Whether each block describes its own relations, so that the ones before it can be discarded.
    is_discardable: bool,
}

impl Spool {
    /// One for the transactions that end after `lsn`.
    pub(crate) fn after(disk: &SpoolDisk, lsn: Lsn) -> Self {
        Self {
            disk: disk.clone(),
            file: Arc::default(),
            blocks: VecDeque::new(),
            on_disk: 0..0,
            tail: Records::default(),
            newest: Lsn::default(),
            complete_to: lsn,
            described: HashSet::default(),
            is_discardable: false,
        }
    }

    /// One whose changes are needed only from a snapshot on. See [`Spool::discard_until`].
    pub(crate) fn for_copy(disk: &SpoolDisk) -> Self {
        let mut spool = Self::after(disk, Lsn::default());
        spool.is_discardable = true;
        spool
    }

    pub(crate) fn end(&self) -> Cursor {
        self.on_disk.end + self.tail.size() as u64
    }

    pub(crate) fn complete_to(&self) -> Lsn {
        self.complete_to
    }

    /// The relation's next change must come after its new Relation message.
    pub(crate) fn forget_relation(&mut self, relation: Oid) {
        self.described.remove(&relation);
    }

    /// `relations` are those that the message is about, each with its Relation message. The error is
    /// that of an earlier write.
    pub(crate) fn append<'r>(
        &mut self,
        commit: Commit,
        relations: impl IntoIterator<Item = (Oid, &'r [u8])>,
        message: &[u8],
    ) -> io::Result<()> {
        if self.complete_to.includes_commit_at(commit.start) {
            return Ok(());
        }
        let before = self.tail.size();
        for (oid, description) in relations {
            if self.described.insert(oid) {
                self.tail.push(commit, description);
            }
        }
        self.disk.count((self.tail.size() - before) as i64);
        self.append_parts(commit, &[message])
    }

    /// Appends one message, which needs no Relation message beside it.
    pub(crate) fn append_parts(&mut self, commit: Commit, message: &[&[u8]]) -> io::Result<()> {
        let before = self.tail.size();
        self.tail.push_parts(commit, message);
        self.newest = commit.start;
        self.disk.count((self.tail.size() - before) as i64);
        if self.tail.size() >= BLOCK_BYTES {
            self.end_block();
        }
        self.file.check()
    }

    fn end_block(&mut self) {
        let records = std::mem::take(&mut self.tail);
        if records.size() > 0 {
            let block =
                Block::after(self.blocks.back(), self.on_disk.end, records.size(), self.newest);
            self.on_disk.end += records.size() as u64;
            self.disk.write(&self.file, block, records);
            self.blocks.push_back(block);
        }
        if self.is_discardable {
            self.described.clear();
        }
    }

    /// The connection has ended at `position`. Drops the part that it has of any later transaction.
    pub(crate) fn rewind_to(&mut self, position: Lsn) {
        self.complete_to = self.complete_to.max(position);
        self.described.clear();
        if !self.complete_to.includes_commit_at(self.newest) {
            self.end_block();
            for block in
                self.blocks.iter_mut().rev().take_while(|block| block.newest == self.newest)
            {
                block.is_cut_short = true;
            }
        }
    }

    /// The transactions that end at or before `lsn` will never be read. Frees the blocks that have no others.
    /// It does nothing to a spool that was not made for a copy.
    pub(crate) fn discard_until(&mut self, lsn: Lsn) {
        if !self.is_discardable {
            return;
        }
        self.complete_to = self.complete_to.max(lsn);
        let before = self.end() - self.on_disk.start;
        while self.blocks.pop_front_if(|block| lsn.includes_commit_at(block.newest)).is_some() {}
        if lsn.includes_commit_at(self.newest) {
            self.on_disk.end = self.end();
            self.tail = Records::default();
            self.described.clear();
        }
        let start = self.blocks.front().map_or(self.on_disk.end, |block| block.start);
        if std::mem::replace(&mut self.on_disk.start, start) != start {
            match self.blocks.front() {
                Some(first) => self.disk.free_before(&self.file, *first),
                None => self.disk.close(std::mem::take(&mut self.file)),
            }
        }
        self.disk.count((self.end() - start) as i64 - before as i64);
    }

    /// Starts reading at `cursor`.
    pub(crate) fn read(&self, cursor: Cursor) -> Read {
        let cursor = cursor.max(self.on_disk.start);
        if cursor >= self.on_disk.end {
            return Read::Rest(self.tail.starting_at((cursor - self.on_disk.end) as usize));
        }
        let first = self.blocks.partition_point(|block| block.end() <= cursor);
        // A large block is read by itself, which spares a copy of it.
        let more =
            self.blocks.range(first + 1..).take_while(|it| it.end() <= cursor + BYTES_PER_READ);
        let blocks = Vec::from_iter(self.blocks.get(first).into_iter().chain(more).copied());
        let end = blocks.last().map_or(self.on_disk.end, Block::end);
        Read::Pending(self.disk.read(&self.file, blocks, cursor), end)
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.disk.count(-((self.end() - self.on_disk.start) as i64));
        if !self.blocks.is_empty() {
            self.disk.close(std::mem::take(&mut self.file));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Appends `count` messages of 1,000 bytes, which start with `text`.
    fn append(spool: &mut Spool, lsn: u64, text: &str, count: usize) {
        let commit = Commit { start: Lsn(lsn), ..Commit::default() };
        for _ in 0..count {
            spool
                .append(commit, [(1, &b"relation"[..])], format!("{text:1000}").as_bytes())
                .unwrap();
        }
    }

    /// How many messages of each text come in a row, from `cursor` on.
    async fn read(spool: &Spool, mut cursor: Cursor) -> Vec<(String, usize)> {
        let (mut texts, mut is_described) = (Vec::new(), cursor > 0);
        loop {
            let (records, next) = match spool.read(cursor) {
                Read::Rest(records) => (records, None),
                Read::Pending(reading, next) => (reading.await.unwrap().unwrap(), Some(next)),
            };
            for (_, message) in records.iter() {
                is_described |= message == b"relation";
                assert!(is_described);
                texts.extend(
                    (message != b"relation")
                        .then(|| str::from_utf8(message).unwrap().trim().to_owned()),
                );
            }
            let Some(next) = next else { break };
            cursor = next;
        }
        texts.chunk_by(|a, b| a == b).map(|run| (run[0].clone(), run.len())).collect()
    }

    fn spool() -> (Spool, SpoolDisk, tempfile::TempDir) {
        let directory = tempfile::tempdir().unwrap();
        let disk = SpoolDisk::new(directory.path().into());
        (Spool::for_copy(&disk), disk, directory)
    }

    #[tokio::test]
    async fn a_transaction_that_a_reconnection_cut_short_is_kept_once() {
        let (mut spool, _disk, _directory) = spool();
        append(&mut spool, 10, "whole", 100);
        append(&mut spool, 20, "cut short", 200);
        spool.rewind_to(Lsn(20));
        append(&mut spool, 10, "sent again", 1);
        append(&mut spool, 20, "second try", 3000);
        spool.rewind_to(Lsn(30));
        assert_eq!(read(&spool, 0).await, [("whole".into(), 100), ("second try".into(), 3000)]);
    }

    #[tokio::test]
    async fn reading_goes_on_where_the_tail_ended_after_that_went_to_disk() {
        let (mut spool, _disk, _directory) = spool();
        append(&mut spool, 10, "read", 3);
        let cursor = spool.end();
        append(&mut spool, 20, "unread", 500);
        assert_eq!(read(&spool, cursor).await, [("unread".into(), 500)]);
    }

    #[tokio::test]
    async fn what_a_snapshot_will_hold_is_freed_and_not_taken_again() {
        let (mut spool, disk, _directory) = spool();
        append(&mut spool, 10, "old", 1000);
        append(&mut spool, 20, "new", 100);
        spool.discard_until(Lsn(15));
        assert!(disk.bytes() < 200_000);
        assert_eq!(read(&spool, 0).await.last(), Some(&("new".into(), 100)));

        spool.discard_until(Lsn(40));
        append(&mut spool, 30, "late", 100);
        assert_eq!(disk.bytes(), 0);
        append(&mut spool, 40, "after", 100);
        assert_eq!(read(&spool, 0).await, [("after".into(), 100)]);
        drop(spool);
        assert_eq!(disk.bytes(), 0);
    }
}
