//! Keeps the large transactions that the server sends while they are still open, each in a spool.
//!
//! Nothing of such a transaction reaches a table before its commit. It is then applied like any other, without
//! the messages of the subtransactions that were rolled back. So the tables cannot tell that it was streamed.
//! Wherever that is in doubt, the stream is read again in protocol 1, and the server does this work itself.

use std::collections::BTreeMap;
use std::io;

use foldhash::HashMap;
use roaring::RoaringBitmap;
use waldelta_model::{Lsn, Oid};
use waldelta_wal_reader::pgoutput::{StreamedCommit, Streaming};
use waldelta_wal_reader::{SourceError, Sql};

use crate::spool::{Commit, Spool, SpoolDisk};

const OUT_OF_PLACE: SourceError =
    SourceError::Malformed("a message came out of its place in a streamed transaction");
const IDS_AT_ONCE: usize = 50_000;

/// Why a transaction is to be read again without streaming.
#[derive(Debug, thiserror::Error)]
pub(super) enum Doubt {
    #[error("the open transactions outgrow copy.max_spool")]
    TooLarge,
    #[error("its spool failed: {0}")]
    Spool(#[from] io::Error),
    #[error("a table was described anew while the transaction was open")]
    Redescribed,
    #[error("the server did not report a subtransaction that was rolled back")]
    UnreportedRollback,
}

pub(super) enum Step {
    GoOn,
    /// Call [`Streamed::commit`].
    Commit(StreamedCommit),
    Doubt(Doubt),
}

struct Open {
    /// Each record's `xid` is that of its subtransaction.
    spool: Spool,
    /// The subtransactions that have sent anything, and those that were rolled back.
    seen: RoaringBitmap,
    rolled_back: RoaringBitmap,
    /// The last Relation message for each relation, without its head.
    described: HashMap<Oid, Vec<u8>>,
    is_redescribed: bool,
}

/// A transaction's messages as protocol 1 has them, up to its Commit, among those that are to be left out.
pub(super) struct Whole {
    pub(super) spool: Spool,
    pub(super) rolled_back: RoaringBitmap,
}

pub(super) struct Streamed {
    disk: SpoolDisk,
    most_bytes: u64,
    open: BTreeMap<u32, Open>,
    /// The transaction whose block is arriving.
    block: Option<u32>,
}

impl Streamed {
    pub(super) fn new(disk: SpoolDisk, most_bytes: u64) -> Self {
        Self { disk, most_bytes, open: BTreeMap::new(), block: None }
    }

    pub(super) fn is_in_block(&self) -> bool {
        self.block.is_some()
    }

    /// None if the message is one of protocol 1. A commit can be offered again.
    #[inline]
    pub(super) fn offer(&mut self, message: &[u8]) -> Result<Option<Step>, SourceError> {
        match (Streaming::decode(message)?, self.block) {
            (None, None) => return Ok(None),
            (None, Some(xid)) => return self.keep(xid, message).map(Some),
            (Some(Streaming::Stop), Some(_)) => self.block = None,
            (Some(Streaming::Start { xid, is_first }), None) => self.start(xid, is_first)?,
            (Some(Streaming::Commit(commit)), None) => return Ok(Some(Step::Commit(commit))),
            (Some(Streaming::Abort { xid, subtransaction }), None) if xid == subtransaction => {
                self.open.remove(&xid);
            }
            // Postgres 18 can report one of which it has streamed nothing.
            (Some(Streaming::Abort { xid, subtransaction }), None) => {
                if let Some(open) = self.open.get_mut(&xid) {
                    open.rolled_back.insert(subtransaction);
                }
            }
            _ => return Err(OUT_OF_PLACE),
        }
        Ok(Some(Step::GoOn))
    }

    fn start(&mut self, xid: u32, is_first: bool) -> Result<(), SourceError> {
        if is_first == self.open.contains_key(&xid) {
            return Err(OUT_OF_PLACE);
        }
        self.open.entry(xid).or_insert_with(|| {
            let (seen, rolled_back, described, is_redescribed) = Default::default();
            let spool = Spool::after(&self.disk, Lsn::default());
            Open { spool, seen, rolled_back, described, is_redescribed }
        });
        self.block = Some(xid);
        Ok(())
    }

    fn keep(&mut self, xid: u32, message: &[u8]) -> Result<Step, SourceError> {
        let open = self.open.get_mut(&xid).ok_or(OUT_OF_PLACE)?;
        let (tag, rest) = message.split_at_checked(1).ok_or(OUT_OF_PLACE)?;
        if tag == b"O" {
            return Ok(Step::GoOn);
        }
        let (owner, fields) = rest.split_first_chunk().ok_or(OUT_OF_PLACE)?;
        let owner = u32::from_be_bytes(*owner);
        if owner != xid {
            open.seen.insert(owner);
        }
        if let (b"R", Some(oid)) = (tag, fields.first_chunk()) {
            open.described.insert(Oid::from_be_bytes(*oid), fields.to_vec());
        }
        let commit = Commit { xid: owner, ..Commit::default() };
        Ok(match open.spool.append_parts(commit, &[tag, fields]) {
            Err(error) => Step::Doubt(error.into()),
            Ok(()) if self.disk.bytes() > self.most_bytes => Step::Doubt(Doubt::TooLarge),
            Ok(()) => Step::GoOn,
        })
    }

    /// Call for each Relation message that is applied. The server takes its newest one for known, so an open
    /// transaction must not bring back another when it commits.
    pub(super) fn note_relation(&mut self, oid: Oid, message: &[u8]) {
        for open in self.open.values_mut() {
            let differs = |fields: &Vec<u8>| Some(&fields[..]) != message.get(1..);
            open.is_redescribed |= open.described.get(&oid).is_some_and(differs);
        }
    }

    /// A server that has first spilled a subtransaction to its disk, and then streamed it, can forget to report
    /// its rollback. So the commit log is asked about each subtransaction that is to be applied.
    pub(super) async fn commit(
        &mut self,
        commit: StreamedCommit,
        sql: &Sql,
    ) -> Result<Result<Whole, Doubt>, SourceError> {
        let Open { mut spool, seen, rolled_back, is_redescribed, .. } =
            self.open.remove(&commit.xid).ok_or(OUT_OF_PLACE)?;
        if is_redescribed {
            return Ok(Err(Doubt::Redescribed));
        }
        let mut kept = (seen - &rolled_back).into_iter().map(i64::from).peekable();
        while kept.peek().is_some() {
            if sql.is_any_aborted(&Vec::from_iter(kept.by_ref().take(IDS_AT_ONCE))).await? {
                return Ok(Err(Doubt::UnreportedRollback));
            }
        }
        let last = Commit { xid: commit.xid, ..Commit::default() };
        let appended = spool.append_parts(last, &[&commit.as_plain()]);
        Ok(appended.map(|()| Whole { spool, rolled_back }).map_err(Doubt::from))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &[u8] = b"S\0\0\0\x07\x01";
    const LATER: &[u8] = b"S\0\0\0\x07\x00";
    const RELATION: &[u8] = b"R\0\0\0\x08\0\0\0\x09old";

    fn after(messages: &[&[u8]]) -> Result<Streamed, SourceError> {
        let mut streamed = Streamed::new(SpoolDisk::new("unused".into()), 100);
        for message in messages {
            assert!(matches!(streamed.offer(message)?, Some(Step::GoOn)));
        }
        Ok(streamed)
    }

    #[test]
    fn a_block_must_continue_a_transaction_or_be_its_first() {
        let abort: &[u8] = b"A\0\0\0\x07\0\0\0\x07";
        assert!(after(&[abort, FIRST, b"E", LATER, b"E", abort, FIRST]).is_ok());
        for wrong in [&[LATER][..], &[FIRST, b"E", FIRST], &[b"E"], &[FIRST, abort], &[FIRST, b"I"]]
        {
            assert!(after(wrong).is_err(), "{wrong:?}");
        }
    }

    #[test]
    fn an_abort_frees_the_spool_and_too_much_is_refused() {
        let streamed = after(&[FIRST, RELATION, b"E", b"A\0\0\0\x07\0\0\0\x07"]).unwrap();
        assert_eq!(streamed.disk.bytes(), 0);
        let step = after(&[FIRST, RELATION, RELATION]).unwrap().offer(RELATION).unwrap();
        assert!(matches!(step, Some(Step::Doubt(Doubt::TooLarge))));
    }

    #[test]
    fn only_another_description_of_its_own_relation_puts_it_in_doubt() {
        let cases: [(Oid, &[u8], bool); 3] = [
            (9, b"R\0\0\0\x09old", false),
            (5, b"R\0\0\0\x05new", false),
            (9, b"R\0\0\0\x09new", true),
        ];
        for (oid, message, expected) in cases {
            let mut streamed = after(&[FIRST, RELATION, b"E"]).unwrap();
            streamed.note_relation(oid, message);
            assert_eq!(streamed.open[&7].is_redescribed, expected);
        }
    }
}
