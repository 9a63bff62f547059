//! The stream's messages since the checkpoint, as far as they fit into a little memory.
//!
//! A target that retains rows needs these again when it is rebuilt. Having Postgres send them again
//! would delay every other table.

use std::collections::VecDeque;

use foldhash::HashMap;
use waldelta_model::{Lsn, Oid};

use super::{BLOCK_BYTES, Commit, Records};

#[derive(Default)]
struct Block {
    records: Records,
    /// Where the commit record of the newest transaction in it starts: of all, and for each relation.
    newest: Lsn,
    newest_of: HashMap<Oid, Lsn>,
    /// The Relation messages among its records, which are kept when the block is dropped.
    relation_messages: Vec<(Oid, Vec<u8>)>,
}

pub(crate) struct RecentMessages {
    /// Oldest first.
    blocks: VecDeque<Block>,
    bytes: usize,
    most_bytes: usize,
    stream_start: Lsn,
    /// It has all of each transaction that ends after this.
    whole_from: Lsn,
    /// For each relation, the newest transaction of which a message has been dropped.
    dropped: HashMap<Oid, Lsn>,
    /// Each relation's last Relation message before the first block.
    relation_messages: HashMap<Oid, Vec<u8>>,
}

impl RecentMessages {
    pub(crate) fn new(stream_start: Lsn, most_bytes: usize) -> Self {
        let (blocks, bytes, dropped, relation_messages) = Default::default();
        let whole_from = stream_start;
        Self { blocks, bytes, most_bytes, stream_start, whole_from, dropped, relation_messages }
    }

    pub(crate) fn has_all_after(&self, lsn: Lsn) -> bool {
        self.whole_from <= lsn
    }

    /// As [`RecentMessages::has_all_after`], for the messages about one relation.
    pub(crate) fn has_all_of(&self, relation: Oid, lsn: Lsn) -> bool {
        self.stream_start <= lsn
            && self.dropped.get(&relation).is_none_or(|&newest| lsn.includes_commit_at(newest))
    }

    /// For a change or a TRUNCATE, which is about these relations.
    pub(crate) fn push(&mut self, commit: Commit, relations: &[Oid], message: &[u8]) {
        let newest = relations.iter().map(|&oid| (oid, commit.start));
        match self.keep(commit, message) {
            Some(block) => block.newest_of.extend(newest),
            None => self.dropped.extend(newest),
        }
    }

    pub(crate) fn push_relation(&mut self, commit: Commit, relation: Oid, message: &[u8]) {
        match self.keep(commit, message) {
            Some(block) => block.relation_messages.push((relation, message.to_vec())),
            None => drop(self.relation_messages.insert(relation, message.to_vec())),
        }
    }

    /// Returns the message's block. None means that it was not kept, and that no block is left.
    fn keep(&mut self, commit: Commit, message: &[u8]) -> Option<&mut Block> {
        while self.bytes + message.len() > self.most_bytes && self.drop_oldest() {}
        // Once a part of a transaction has gone, the rest is not worth its memory.
        if message.len() > self.most_bytes || self.whole_from.includes_commit_at(commit.start) {
            self.drop_until(Lsn(commit.start.0.saturating_add(1)));
            return None;
        }
        if self.blocks.back().is_none_or(|block| block.records.size() >= BLOCK_BYTES) {
            self.blocks.push_back(Block::default());
        }
        let block = self.blocks.back_mut()?;
        self.bytes -= block.records.size();
        block.records.push(commit, message);
        self.bytes += block.records.size();
        block.newest = commit.start;
        Some(block)
    }

    fn drop_oldest(&mut self) -> bool {
        let Some(block) = self.blocks.pop_front() else { return false };
        self.bytes -= block.records.size();
        self.whole_from = self.whole_from.max(Lsn(block.newest.0.saturating_add(1)));
        self.dropped.extend(block.newest_of);
        self.relation_messages.extend(block.relation_messages);
        true
    }

    /// The transactions that end at or before `lsn` are no longer needed.
    pub(crate) fn drop_until(&mut self, lsn: Lsn) {
        while self.blocks.front().is_some_and(|block| lsn.includes_commit_at(block.newest)) {
            self.drop_oldest();
        }
        self.whole_from = self.whole_from.max(lsn);
    }

    /// Each relation's Relation message, as it stands before the first message of [`RecentMessages::iter`].
    pub(crate) fn relation_messages(&self) -> HashMap<Oid, &[u8]> {
        self.relation_messages.iter().map(|(oid, message)| (*oid, &message[..])).collect()
    }

    /// It may start with transactions of which it no longer has all.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Commit, &[u8])> {
        self.blocks.iter().flat_map(|block| block.records.iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(lsn: u64) -> Commit {
        Commit { start: Lsn(lsn), ..Commit::default() }
    }

    fn push(recent: &mut RecentMessages, lsn: u64, count: usize) {
        (0..count).for_each(|_| recent.push(at(lsn), &[1], &[0; 1000]));
    }

    fn count(recent: &RecentMessages, lsn: u64) -> usize {
        recent.iter().filter(|(commit, _)| commit.start == Lsn(lsn)).count()
    }

    #[test]
    fn it_never_claims_a_transaction_of_which_it_has_dropped_a_part() {
        let mut recent = RecentMessages::new(Lsn(5), 500_000);
        assert!(recent.has_all_after(Lsn(5)) && !recent.has_all_after(Lsn(4)));
        push(&mut recent, 10, 300);
        push(&mut recent, 20, 300);
        assert!(!recent.has_all_after(Lsn(10)) && recent.has_all_after(Lsn(11)));
        assert_eq!(count(&recent, 20), 300);

        push(&mut recent, 30, 600);
        assert!(!recent.has_all_after(Lsn(30)) && recent.iter().next().is_none());
        recent.push(at(40), &[1], &[0; 500_001]);
        push(&mut recent, 50, 1);
        assert!(!recent.has_all_after(Lsn(40)) && recent.has_all_after(Lsn(41)));
        assert_eq!(count(&recent, 50), 1);
    }

    #[test]
    fn a_relation_lacks_nothing_when_only_the_messages_of_another_were_dropped() {
        let mut recent = RecentMessages::new(Lsn(5), 500_000);
        recent.push(at(10), &[2, 3], b"truncate");
        push(&mut recent, 20, 600);
        recent.push(at(20), &[3], b"after the overflow");
        recent.push(at(30), &[2], b"kept");
        let whole = |lsn| [1, 2, 3, 4].map(|oid| recent.has_all_of(oid, Lsn(lsn)));
        assert_eq!(whole(4), [false; 4]);
        assert_eq!(whole(10), [false, false, false, true]);
        assert_eq!(whole(15), [false, true, false, true]);
        assert_eq!(whole(25), [true; 4]);
    }

    #[test]
    fn a_relation_message_outlasts_its_block_until_a_later_one_is_dropped() {
        let mut recent = RecentMessages::new(Lsn(0), 500_000);
        recent.push_relation(at(10), 1, b"old");
        push(&mut recent, 10, 100);
        push(&mut recent, 20, 100);
        recent.push_relation(at(20), 1, b"new");
        recent.drop_until(Lsn(15));
        assert_eq!((recent.relation_messages()[&1], count(&recent, 20)), (&b"old"[..], 101));

        push(&mut recent, 30, 600);
        assert_eq!(recent.relation_messages()[&1], b"new");
        recent.push_relation(at(30), 1, b"newest");
        assert_eq!(recent.relation_messages()[&1], b"newest");
    }
}
