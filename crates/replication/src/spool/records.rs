//! Messages one after another in memory, each with the transaction that it is in.

use waldelta_model::{Lsn, Stamp};

const HEADER_WORDS: usize = 4;
pub(super) const TAG_BYTES: usize = 16;

/// Of the transaction that a message is in.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Commit {
    pub(crate) start: Lsn,
    pub(crate) xid: u32,
    /// Its LSN is known only if the transaction was received whole before it was applied.
    pub(crate) stamp: Stamp,
}

#[derive(Default)]
pub(crate) struct Records(pub(super) Vec<u8>);

impl Records {
    pub(crate) fn size(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// A message has at most 1 GiB.
    pub(crate) fn push(&mut self, commit: Commit, message: &[u8]) {
        self.push_parts(commit, &[message]);
    }

    pub(super) fn push_parts(&mut self, commit: Commit, parts: &[&[u8]]) {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        // Growing once more for the cipher's tag would copy a huge message.
        self.0.reserve(8 * HEADER_WORDS + length + TAG_BYTES);
        let xid_and_length = u64::from(commit.xid) << 32 | length as u64;
        let header: [u64; HEADER_WORDS] =
            [commit.start.0, commit.stamp.lsn.0, commit.stamp.time as u64, xid_and_length];
        self.0.extend_from_slice(header.map(u64::to_le_bytes).as_flattened());
        for part in parts {
            self.0.extend_from_slice(part);
        }
    }

    pub(super) fn starting_at(&self, offset: usize) -> Self {
        Self(self.0.get(offset..).unwrap_or_default().to_vec())
    }

    pub(crate) fn followed_by(mut self, mut more: Self) -> Self {
        self.0.append(&mut more.0);
        self
    }

    /// The record at `offset`, which moves on to the next.
    pub(crate) fn next(&self, offset: &mut usize) -> Option<(Commit, &[u8])> {
        let (header, rest) = self.0.get(*offset..)?.split_at_checked(8 * HEADER_WORDS)?;
        let word = |n: usize| u64::from_le_bytes(header.as_chunks().0[n]);
        let message = rest.get(..word(3) as u32 as usize)?;
        *offset += header.len() + message.len();
        let stamp = Stamp { lsn: Lsn(word(1)), time: word(2) as i64 };
        Some((Commit { start: Lsn(word(0)), xid: (word(3) >> 32) as u32, stamp }, message))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Commit, &[u8])> {
        let mut offset = 0;
        std::iter::from_fn(move || self.next(&mut offset))
    }
}
