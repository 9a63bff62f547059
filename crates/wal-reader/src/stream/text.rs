//! Turns the binary values of a read in bulk into the text that the WAL sender would have sent.
//!
//! Printing values is much of what decoding costs the source, and we do it faster. Masks, filters and spools
//! go by the text, so they cannot tell which way a row came.

use std::collections::{BTreeMap, BTreeSet};

use bytes::BufMut;
use waldelta_model::{Binary, Oid};

use crate::SourceError;
use crate::pgoutput::{self, Message, Streaming};

/// The form of a type whose text we can print exactly. Postgres picks a float's digits by rules of its own.
pub(super) fn printable(type_oid: Oid) -> Option<Binary> {
    Binary::of_type(type_oid).filter(|form| *form != Binary::Float)
}

/// Stands for the transactions that are not streamed.
const OUTSIDE: u32 = 0;

struct Layout {
    /// Later Relation messages have higher numbers.
    number: u64,
    forms: Vec<Option<Binary>>,
}

#[derive(Default)]
pub(super) struct Printer {
    enums: BTreeSet<Oid>,
    /// By transaction and relation. A streamed transaction has its own Relation messages until it commits.
    layouts: BTreeMap<(u32, Oid), Layout>,
    described: u64,
    /// The streamed transaction whose block is arriving.
    block: Option<u32>,
}

impl Printer {
    pub(super) fn new(enums: BTreeSet<Oid>) -> Self {
        Self { enums, ..Self::default() }
    }

    /// Call for every message, printed or not.
    pub(super) fn follow(&mut self, message: &[u8]) -> Result<(), SourceError> {
        match Streaming::decode(message)? {
            Some(Streaming::Start { xid, .. }) => self.block = Some(xid),
            Some(Streaming::Stop) => self.block = None,
            Some(Streaming::Commit(commit)) => {
                for ((_, oid), layout) in self.forget(commit.xid) {
                    if self.layouts.get(&(OUTSIDE, oid)).is_none_or(|it| it.number < layout.number)
                    {
                        self.layouts.insert((OUTSIDE, oid), layout);
                    }
                }
            }
            Some(Streaming::Abort { xid, subtransaction }) if xid == subtransaction => {
                self.forget(xid);
            }
            None if message.first() == Some(&b'R') => self.describe(message)?,
            _ => {}
        }
        Ok(())
    }

    fn forget(&mut self, xid: u32) -> Vec<((u32, Oid), Layout)> {
        self.layouts.extract_if((xid, 0)..=(xid, Oid::MAX), |_, _| true).collect()
    }

    /// Where a message's own fields start.
    fn head_bytes(&self) -> usize {
        if self.block.is_some() { 5 } else { 1 }
    }

    fn describe(&mut self, message: &[u8]) -> Result<(), SourceError> {
        let plain = [b"R", message.get(self.head_bytes()..).unwrap_or_default()].concat();
        if let Message::Relation(relation) = pgoutput::decode(&plain)? {
            let form = |oid| self.enums.contains(&oid).then_some(Binary::Text).or(printable(oid));
            let forms = relation.columns.iter().map(|column| form(column.type_oid)).collect();
            self.described += 1;
            let key = (self.block.unwrap_or(OUTSIDE), relation.oid);
            self.layouts.insert(key, Layout { number: self.described, forms });
        }
        Ok(())
    }

    /// Appends the message, with text for its values. It fails for a type that the tables no longer had when
    /// the read began.
    pub(super) fn print(&self, message: &[u8], out: &mut Vec<u8>) -> Result<(), SourceError> {
        if !matches!(message.first(), Some(b'I' | b'U' | b'D')) {
            out.extend_from_slice(message);
            return Ok(());
        }
        self.print_change(message, out).ok_or_else(|| SourceError::Disconnected {
            reason: "a backlog has values that can only be read as text".into(),
        })
    }

    fn print_change(&self, message: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let (head, mut rest) = message.split_at_checked(self.head_bytes() + 4)?;
        let oid = Oid::from_be_bytes(*head.last_chunk()?);
        let forms = &self.layouts.get(&(self.block.unwrap_or(OUTSIDE), oid))?.forms;
        out.extend_from_slice(head);
        while !rest.is_empty() {
            let tuple = rest.split_off(..3)?;
            if usize::from(u16::from_be_bytes(*tuple.last_chunk()?)) != forms.len() {
                return None;
            }
            out.extend_from_slice(tuple);
            for form in forms {
                print_cell(*form, &mut rest, out)?;
            }
        }
        Some(())
    }
}

#[inline]
fn print_cell(form: Option<Binary>, rest: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    let form = match *rest.split_off_first()? {
        b'b' => form?,
        b't' => Binary::Text,
        empty => {
            out.push(empty);
            return Some(());
        }
    };
    let length = u32::from_be_bytes(*rest.split_off(..4)?.first_chunk()?);
    out.put_slice(b"t\0\0\0\0");
    let start = out.len();
    form.print(rest.split_off(..length as usize)?, out)?;
    let length = u32::try_from(out.len() - start).ok()?;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &[u8] = b"S\0\0\0\x07\x01";

    /// `xid` is empty outside a block.
    fn relation(xid: &[u8], type_oid: u8) -> Vec<u8> {
        [b"R", xid, b"\0\0\0\x09s\0t\0d\0\x01\x01v\0\0\0\0", &[type_oid], &[0; 4]].concat()
    }

    fn printed(printer: &Printer, xid: &[u8]) -> Option<String> {
        let mut out = Vec::new();
        let update = [b"U", xid, b"\0\0\0\x09K\0\x01nN\0\x01b\0\0\0\x020A"].concat();
        printer.print(&update, &mut out).ok()?;
        Some(String::from_utf8(out.split_off(xid.len() + 17)).unwrap())
    }

    #[test]
    fn a_streamed_transaction_has_its_own_types_until_it_commits() {
        let (xid, commit) = (b"\0\0\0\x07", [&b"c\0\0\0\x07"[..], &[0; 25]].concat());
        for (end, expected) in [(&commit[..], "\\x3041"), (b"A\0\0\0\x07\0\0\0\x07", "12353")] {
            let mut printer = Printer::default();
            for message in [&relation(b"", 21), START, &relation(xid, 17)] {
                printer.follow(message).unwrap();
            }
            assert_eq!(printed(&printer, xid).unwrap(), "\\x3041");
            printer.follow(b"E").unwrap();
            assert_eq!(printed(&printer, b"").unwrap(), "12353");
            printer.follow(end).unwrap();
            assert_eq!(printed(&printer, b"").unwrap(), expected);
        }
    }

    #[test]
    fn a_value_of_an_unknown_type_is_refused() {
        let mut printer = Printer::new([99].into());
        assert_eq!(printed(&printer, b""), None);
        for (type_oid, expected) in [(99, Some("0A")), (98, None)] {
            printer.follow(&relation(b"", type_oid)).unwrap();
            assert_eq!(printed(&printer, b"").as_deref(), expected);
        }
    }
}
