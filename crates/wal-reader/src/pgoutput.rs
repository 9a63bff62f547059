//! Decodes pgoutput's protocols 1 and 2, as "Logical Replication Message Formats" in Postgres's manual
//! defines them. Cells borrow from the message.

use waldelta_model::{Cell, Lsn, Oid, TableName};

use crate::SourceError;

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// `commit_start` is where the commit record starts, and `time` is in microseconds since 2000.
    Begin {
        commit_start: Lsn,
        time: i64,
        xid: u32,
    },
    Commit {
        end: Lsn,
    },
    Relation(Relation),
    Change(Change<'a>),
    Truncate(Vec<Oid>),
    /// From `pg_logical_emit_message`.
    Logical {
        transactional: bool,
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// Origin and Type, which say nothing about rows, and the Stream Abort that Postgres 18 can
    /// send without having streamed anything.
    Irrelevant,
}

/// What protocol 2 adds. A large transaction comes in *blocks* while it is open, between the other
/// transactions. Inside a block, each message but Origin has its subtransaction's id after its first byte.
#[derive(Debug, PartialEq, Eq)]
pub enum Streaming {
    Start {
        xid: u32,
        is_first: bool,
    },
    Stop,
    Commit(StreamedCommit),
    /// The whole transaction has been rolled back if both ids are the same.
    Abort {
        xid: u32,
        subtransaction: u32,
    },
}

/// `time` is in microseconds since 2000.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamedCommit {
    pub xid: u32,
    /// Of the commit record.
    pub start: Lsn,
    pub end: Lsn,
    pub time: i64,
}

/// The layout of the tuples that follow for this relation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: Oid,
    pub name: TableName,
    pub identity_is_full: bool,
    pub columns: Vec<RelationColumn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: Oid,
    pub in_identity: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Insert,
    Update,
    Delete,
}

/// A row change whose tuples are not yet parsed.
#[derive(Debug, PartialEq, Eq)]
pub struct Change<'a> {
    pub kind: ChangeKind,
    pub relation: Oid,
    tuples: &'a [u8],
}

const CUT_SHORT: SourceError = SourceError::Malformed("a pgoutput message is cut short");

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()? as usize;
        self.0.split_off(..length)
    }

    fn terminated(&mut self) -> Option<&'a [u8]> {
        let text = self.0.split_off(..memchr::memchr(0, self.0)?)?;
        self.byte().map(|_| text)
    }

    fn name(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(self.terminated()?).into_owned())
    }

    fn relation(&mut self) -> Option<Relation> {
        let (oid, name) = (self.u32()?, TableName { schema: self.name()?, table: self.name()? });
        let identity_is_full = self.byte()? == b'f';
        let count = u16::from_be_bytes(self.array()?);
        let column = |_| {
            let (flags, name, type_oid, _typmod) =
                (self.byte()?, self.name()?, self.u32()?, self.u32()?);
            Some(RelationColumn { name, type_oid, in_identity: flags & 1 == 1 })
        };
        Some(Relation {
            oid,
            name,
            identity_is_full,
            columns: (0..count).map(column).collect::<Option<_>>()?,
        })
    }

    fn tuple(&mut self, cells: &mut Vec<Cell<'a>>, width: usize) -> Option<()> {
        if usize::from(u16::from_be_bytes(self.array()?)) != width {
            return None;
        }
        for _ in 0..width {
            cells.push(match self.byte()? {
                b't' => Cell::Text(self.counted()?),
                b'n' => Cell::Null,
                b'u' => Cell::Unchanged,
                _ => return None,
            });
        }
        Some(())
    }

    fn change(&mut self, kind: ChangeKind) -> Option<Message<'a>> {
        Some(Message::Change(Change { kind, relation: self.u32()?, tuples: self.0 }))
    }

    fn streaming(&mut self, tag: u8) -> Option<Streaming> {
        Some(match tag {
            b'S' => Streaming::Start { xid: self.u32()?, is_first: self.byte()? == 1 },
            b'A' => Streaming::Abort { xid: self.u32()?, subtransaction: self.u32()? },
            b'c' => {
                let (xid, _flags) = (self.u32()?, self.byte()?);
                let (start, end, time) = (Lsn(self.u64()?), Lsn(self.u64()?), self.u64()? as i64);
                Streaming::Commit(StreamedCommit { xid, start, end, time })
            }
            _ => Streaming::Stop,
        })
    }

    fn message(&mut self, tag: u8) -> Option<Message<'a>> {
        Some(match tag {
            b'I' => self.change(ChangeKind::Insert)?,
            b'U' => self.change(ChangeKind::Update)?,
            b'D' => self.change(ChangeKind::Delete)?,
            b'B' => Message::Begin {
                commit_start: Lsn(self.u64()?),
                time: self.u64()? as i64,
                xid: self.u32()?,
            },
            b'C' => {
                let (_flags, _start, end, _time) =
                    (self.byte()?, self.u64()?, self.u64()?, self.u64()?);
                Message::Commit { end: Lsn(end) }
            }
            b'R' => Message::Relation(self.relation()?),
            b'T' => {
                let (count, _options) = (self.u32()?, self.byte()?);
                Message::Truncate((0..count).map(|_| self.u32()).collect::<Option<_>>()?)
            }
            b'M' => {
                let (flags, _lsn) = (self.byte()?, self.u64()?);
                Message::Logical {
                    transactional: flags & 1 == 1,
                    prefix: self.terminated()?,
                    content: self.counted()?,
                }
            }
            _ => Message::Irrelevant,
        })
    }
}

pub fn decode(message: &[u8]) -> Result<Message<'_>, SourceError> {
    match message.split_first() {
        Some((tag, body)) if b"IUDBCRTMOYA".contains(tag) => {
            Reader(body).message(*tag).ok_or(CUT_SHORT)
        }
        _ => Err(SourceError::Malformed("it is not one of pgoutput's protocol 1")),
    }
}

impl Streaming {
    /// None for a message that protocol 1 has too.
    #[inline]
    pub fn decode(message: &[u8]) -> Result<Option<Self>, SourceError> {
        match message.split_first() {
            Some((tag @ (b'S' | b'E' | b'c' | b'A'), body)) => {
                Reader(body).streaming(*tag).map(Some).ok_or(CUT_SHORT)
            }
            _ => Ok(None),
        }
    }
}

impl StreamedCommit {
    /// The Commit message that protocol 1 has for it.
    pub fn as_plain(&self) -> Vec<u8> {
        let words = [self.start.0, self.end.0, self.time as u64].map(u64::to_be_bytes);
        [b"C\0", words.as_flattened()].concat()
    }
}

impl<'a> Change<'a> {
    /// Whether the old tuple has all columns, rather than the key's alone.
    pub fn has_whole_old_row(&self) -> bool {
        self.tuples.first() == Some(&b'O')
    }

    /// Parses the tuples, each of which must have `width` cells. One that was not sent is left empty.
    pub fn read(
        &self,
        width: usize,
        old: &mut Vec<Cell<'a>>,
        new: &mut Vec<Cell<'a>>,
    ) -> Result<(), SourceError> {
        old.clear();
        new.clear();
        let mut reader = Reader(self.tuples);
        let mut read = || {
            let has_old = matches!(reader.0.first()?, b'K' | b'O');
            if has_old {
                reader.byte()?;
                reader.tuple(old, width)?;
            }
            if self.kind != ChangeKind::Delete {
                reader.byte().filter(|&tag| tag == b'N')?;
                reader.tuple(new, width)?;
            }
            let expected =
                self.kind == ChangeKind::Update || has_old == (self.kind == ChangeKind::Delete);
            (expected && reader.0.is_empty()).then_some(())
        };
        read().ok_or(SourceError::Malformed("a row does not match its relation"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &[u8] = b"U\0\0\0\x09K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x0222u";
    const RELATION: &[u8] = b"R\0\0\0\x09s\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff";

    fn decode_whole(message: &[u8]) -> Result<(Vec<Cell<'_>>, Vec<Cell<'_>>), SourceError> {
        let (mut old, mut new) = (Vec::new(), Vec::new());
        if let Message::Change(change) = decode(message)? {
            change.read(2, &mut old, &mut new)?;
        }
        Ok((old, new))
    }

    #[test]
    fn an_update_has_its_old_key_and_its_unchanged_cells() {
        let expected =
            (vec![Cell::Text(b"1"), Cell::Null], vec![Cell::Text(b"22"), Cell::Unchanged]);
        assert_eq!(decode_whole(UPDATE).unwrap(), expected);
    }

    #[test]
    fn origin_type_and_a_stray_stream_abort_are_passed_over() {
        for message in
            [&b"O\0\0\0\0\0\0\0\x01pg_1\0"[..], b"Y\0\0\0\x01s\0t\0", b"A\0\0\0\x01\0\0\0\x02"]
        {
            assert_eq!(decode(message).unwrap(), Message::Irrelevant);
        }
    }

    #[test]
    fn every_truncation_of_a_message_is_an_error() {
        let (begin, commit) = ([b'B'; 21], [b'C'; 26]);
        let (truncate, logical) =
            (b"T\0\0\0\x01\0\0\0\0\x09", b"M\x01\0\0\0\0\0\0\0\x01p\0\0\0\0\x01c");
        for message in [UPDATE, RELATION, &begin, &commit, truncate, logical] {
            assert!(decode_whole(message).is_ok());
            for length in 0..message.len() {
                assert!(decode_whole(&message[..length]).is_err(), "{message:?} at {length}");
            }
        }
    }

    #[test]
    fn every_truncation_of_a_streaming_message_is_an_error() {
        for message in [&[b'S'; 6][..], &[b'A'; 9], &[b'c'; 30]] {
            assert!(matches!(Streaming::decode(message), Ok(Some(_))));
            for length in 1..message.len() {
                assert!(Streaming::decode(&message[..length]).is_err(), "{message:?} at {length}");
            }
        }
    }

    #[test]
    fn a_huge_count_is_refused_without_allocating_for_it() {
        assert!(decode(b"T\xff\xff\xff\xff\0").is_err());
    }
}
