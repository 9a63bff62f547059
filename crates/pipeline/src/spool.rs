//! A table's pgoutput messages, kept while the table is copied.
//!
//! The file has no name, so it goes with the process and nothing else can touch it. Losing it costs
//! only the copy. Each record is its transaction's [`Commit`], a number, a length, and the message.
//! Messages have the text of masked columns, so they are encrypted under a key that is only in memory.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use foldhash::HashSet;
use waldelta_model::{Lsn, Oid, Stamp};

/// Of the transaction that a message is in.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Commit {
    pub(crate) start: Lsn,
    pub(crate) xid: u32,
    /// Its LSN is known only if the transaction was received whole before it was applied.
    pub(crate) stamp: Stamp,
}

#[derive(Default)]
pub(crate) struct Spool {
    /// Created on first need.
    file: Option<(BufWriter<File>, LessSafeKey)>,
    /// Counts messages, those that were taken back too, so that no nonce is used twice.
    appended: u64,
    sealed: Vec<u8>,
    length: u64,
    /// The newest transaction's commit start, and where its records begin.
    newest: (Lsn, u64),
    /// From earlier connections, it has all transactions that end at or before this.
    pub(crate) complete_to: Lsn,
    /// Relations whose current Relation message it has.
    pub(crate) described: HashSet<Oid>,
}

impl Spool {
    /// One for the transactions that end after `lsn`.
    pub(crate) fn after(lsn: Lsn) -> Self {
        Self { complete_to: lsn, ..Self::default() }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.length
    }

    pub(crate) fn append(
        &mut self,
        directory: &Path,
        commit: Commit,
        message: &[u8],
    ) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                std::fs::create_dir_all(directory)?;
                let mut secret = [0; 16];
                let key = aws_lc_rs::rand::fill(&mut secret)
                    .and_then(|()| UnboundKey::new(&AES_128_GCM, &secret));
                let file = BufWriter::with_capacity(1 << 16, tempfile::tempfile_in(directory)?);
                (file, LessSafeKey::new(key.map_err(io::Error::other)?))
            }
        };
        let (file, key) = self.file.insert(file);
        if self.newest.0 != commit.start {
            self.newest = (commit.start, self.length);
        }
        self.appended += 1;
        message.clone_into(&mut self.sealed);
        let header =
            [commit.start.0, commit.stamp.lsn.0, commit.stamp.time as u64, commit.xid.into()]
                .map(u64::to_le_bytes);
        let (header, number) = (header.as_flattened(), self.appended.to_le_bytes());
        key.seal_in_place_append_tag(nonce(number), Aad::from(header), &mut self.sealed)
            .map_err(io::Error::other)?;
        for part in [header, &number, &(self.sealed.len() as u32).to_le_bytes(), &self.sealed] {
            file.write_all(part)?;
            self.length += part.len() as u64;
        }
        Ok(())
    }

    /// The connection has ended at `position`. Drops the part that it has of any later transaction.
    pub(crate) fn rewind_to(&mut self, position: Lsn) -> io::Result<()> {
        self.complete_to = self.complete_to.max(position);
        self.described.clear();
        if let Some((file, _)) =
            self.file.as_mut().filter(|_| !self.complete_to.includes_commit_at(self.newest.0))
        {
            self.length = file.seek(SeekFrom::Start(self.newest.1))?;
        }
        Ok(())
    }

    pub(crate) fn into_reader(self) -> io::Result<SpoolReader> {
        let Some((file, key)) = self.file else { return Ok(SpoolReader(None)) };
        let mut file = file.into_inner()?;
        file.rewind()?;
        Ok(SpoolReader(Some((BufReader::with_capacity(1 << 18, file).take(self.length), key))))
    }
}

pub(crate) struct SpoolReader(Option<(io::Take<BufReader<File>>, LessSafeKey)>);

fn nonce(number: [u8; 8]) -> Nonce {
    Nonce::assume_unique_for_key(std::array::from_fn(|byte| number.get(byte).copied().unwrap_or(0)))
}

impl SpoolReader {
    /// Puts the next message into `message`.
    pub(crate) fn next(&mut self, message: &mut Vec<u8>) -> io::Result<Option<Commit>> {
        let Some((file, key)) = self.0.as_mut().filter(|(file, _)| file.limit() > 0) else {
            return Ok(None);
        };
        let (mut header, mut number, mut length) = ([[0; 8]; 4], [0; 8], [0; 4]);
        file.read_exact(header.as_flattened_mut())?;
        file.read_exact(&mut number)?;
        file.read_exact(&mut length)?;
        message.resize(u32::from_le_bytes(length) as usize, 0);
        file.read_exact(message)?;
        let opened = key
            .open_in_place(nonce(number), Aad::from(header.as_flattened()), message)
            .map_err(io::Error::other)?
            .len();
        message.truncate(opened);
        let [start, end, time, xid] = header.map(u64::from_le_bytes);
        Ok(Some(Commit {
            start: Lsn(start),
            xid: xid as u32,
            stamp: Stamp { lsn: Lsn(end), time: time as i64 },
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_that_a_reconnection_cut_short_is_kept_once() {
        let (directory, mut spool) = (tempfile::tempdir().unwrap(), Spool::default());
        let append = |spool: &mut Spool, lsn, message: &str| {
            spool
                .append(
                    directory.path(),
                    Commit { start: Lsn(lsn), ..Commit::default() },
                    message.as_bytes(),
                )
                .unwrap()
        };
        append(&mut spool, 10, "whole");
        append(&mut spool, 20, "first, and longer than what follows");
        spool.rewind_to(Lsn(20)).unwrap();
        append(&mut spool, 20, "again");
        spool.rewind_to(Lsn(30)).unwrap();

        let (mut reader, mut message, mut found) =
            (spool.into_reader().unwrap(), Vec::new(), Vec::new());
        while let Some(commit) = reader.next(&mut message).unwrap() {
            found.push((commit.start.0, String::from_utf8(message.clone()).unwrap()));
        }
        assert_eq!(found, [(10, "whole".into()), (20, "again".into())]);
    }
}
