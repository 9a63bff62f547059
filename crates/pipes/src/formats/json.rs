//! JSON Lines, an array of objects, or objects that simply follow each other.
//!
//! Arrow's reader fails a whole batch for one bad value, and drops the fields that it does not know. So records
//! are cut apart here and parsed singly.

use std::io::Read;
use std::mem::take;
use std::ops::Range;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::debezium::Debezium;
use super::{CHUNK_BYTES, LONGEST_RECORD};
use crate::definition::Pipe;
use crate::error::{Error, Result};
use crate::shape::value::read_object;
use crate::shape::{CHUNK_RECORDS, Origin, Parcel, Records, Shaper};
use crate::step::Step;

const NOT_UTF8: &str = "it is not UTF-8. Save the JSON as UTF-8";

/// Makes one record of some bytes, or rejects them.
pub(crate) type Parser = for<'a> fn(&'a [u8], Origin, &Pipe, &mut Records<'a>);

fn parse_object<'a>(bytes: &'a [u8], origin: Origin, _: &Pipe, records: &mut Records<'a>) {
    let text = str::from_utf8(bytes).map_err(|_| NOT_UTF8.into());
    match text.and_then(|text| read_object(text, &mut records.fields)) {
        Ok(()) => records.end(origin, bytes, false),
        Err(reason) => records.reject(origin, bytes, reason),
    }
}

/// Passes JSON records on to a shaper, some at a time.
pub(crate) enum Chunk<'a, 'd> {
    /// No record depends on another, so the shaper can share them out.
    Plain(Vec<(&'a [u8], Origin, Parser)>),
    Debezium(&'d mut Debezium, Records<'a>),
}

impl<'a, 'd> Chunk<'a, 'd> {
    pub(crate) fn new(debezium: Option<&'d mut Debezium>) -> Self {
        debezium.map_or(Self::Plain(Vec::new()), |it| Self::Debezium(it, Records::default()))
    }

    pub(crate) fn push(
        &mut self,
        bytes: &'a [u8],
        origin: Origin,
        shaper: &mut Shaper<'_>,
    ) -> Result<()> {
        let Self::Debezium(debezium, records) = self else {
            return self.push_with(parse_object, bytes, origin, shaper);
        };
        let text = str::from_utf8(bytes).map_err(|_| NOT_UTF8.into());
        match text.and_then(|text| debezium.read(text, origin, &shaper.pipe.key, records)) {
            Ok(true) => return self.flush(shaper).and_then(|()| (shaper.emit)(Step::Delete(None))),
            Ok(false) => {}
            Err(reason) => records.reject(origin, bytes, reason),
        }
        self.flush_if_full(shaper)
    }

    pub(crate) fn push_with(
        &mut self,
        parser: Parser,
        bytes: &'a [u8],
        origin: Origin,
        shaper: &mut Shaper<'_>,
    ) -> Result<()> {
        match self {
            Self::Plain(unparsed) => unparsed.push((bytes, origin, parser)),
            Self::Debezium(_, records) => parser(bytes, origin, shaper.pipe, records),
        }
        self.flush_if_full(shaper)
    }

    fn flush_if_full(&mut self, shaper: &mut Shaper<'_>) -> Result<()> {
        let count = match self {
            Self::Plain(unparsed) => unparsed.len(),
            Self::Debezium(_, records) => records.len(),
        };
        if count >= CHUNK_RECORDS { self.flush(shaper) } else { Ok(()) }
    }

    pub(crate) fn flush(&mut self, shaper: &mut Shaper<'_>) -> Result<()> {
        let pipe = shaper.pipe;
        match self {
            Self::Plain(unparsed) => shaper
                .parse(&take(unparsed), |&(bytes, origin, parser), records| {
                    parser(bytes, origin, pipe, records)
                }),
            Self::Debezium(_, records) => shaper.records(take(records)),
        }
    }
}

/// The length of the value at the start of `text`, by its brackets and quotes alone. None if it does not end.
fn value_length(text: &[u8]) -> Option<usize> {
    let (mut depth, mut is_quoted, mut bytes) = (0usize, false, text.iter().enumerate());
    while let Some((at, byte)) = bytes.next() {
        match (byte, is_quoted) {
            (b'\\', true) => drop(bytes.next()),
            (b'"', _) => is_quoted = !is_quoted,
            (b'\n', true) if depth > 0 => is_quoted = false,
            (b',' | b']', false) | (b'\n', _) if depth == 0 => return Some(at.max(1)),
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) if depth <= 1 => return Some(at + 1),
            (b'}' | b']', false) => depth -= 1,
            _ => {}
        }
    }
    None
}

/// Whether each line is a record. A broken one then costs no other.
fn has_lines(text: &[u8]) -> bool {
    let mut lines = text
        .trim_ascii_start()
        .split(|&byte| byte == b'\n')
        .filter(|it| !it.trim_ascii().is_empty());
    let first = lines.next().unwrap_or_default();
    let starts_validly =
        || IgnoredAny::deserialize(&mut serde_json::Deserializer::from_slice(text)).is_ok();
    match (first.first(), value_length(first)) {
        (Some(b'['), _) => false,
        (Some(b'{'), Some(length)) => !first[length..].contains(&b'{'),
        (Some(b'{'), None) => {
            lines.next().is_some_and(|it| it.starts_with(b"{")) && !starts_validly()
        }
        _ => true,
    }
}

/// The next record at or after `start`. Unless `is_all`, none is one that may go on past the text.
fn next_record(text: &[u8], start: usize, by_lines: bool, is_all: bool) -> Option<Range<usize>> {
    let is_between = |byte: &u8| {
        byte.is_ascii_whitespace() || *byte == b',' || !by_lines && b"[]".contains(byte)
    };
    let start = start + text[start..].iter().position(|byte| !is_between(byte))?;
    let length =
        if by_lines { memchr::memchr(b'\n', &text[start..]) } else { value_length(&text[start..]) };
    length.or(is_all.then_some(text.len() - start)).map(|length| start..start + length)
}

fn trimmed(record: &[u8]) -> &[u8] {
    let record = record.trim_ascii_end();
    record.strip_suffix(b"},").map_or(record, |_| &record[..record.len() - 1])
}

pub(super) fn read(mut input: impl Read, is_debezium: bool, shaper: &mut Shaper<'_>) -> Result<()> {
    let (mut text, mut by_lines, mut row) = (Vec::new(), None, 0);
    let (mut debezium, mut is_skipping) = (is_debezium.then(Debezium::default), false);
    loop {
        // A long record is looked through anew after each read, so those grow.
        let wanted = CHUNK_BYTES.max(text.len()).min(LONGEST_RECORD - text.len());
        let is_all = input.by_ref().take(wanted as u64).read_to_end(&mut text)? < wanted;
        if is_skipping {
            let end = memchr::memchr(b'\n', &text);
            is_skipping = end.is_none();
            text.drain(..end.unwrap_or(text.len()));
        }
        let (by_lines, mut done) = (*by_lines.get_or_insert_with(|| has_lines(&text)), 0);
        let mut chunk = Chunk::new(debezium.as_mut());
        while let Some(record) = next_record(&text, done, by_lines, is_all) {
            (row, done) = (row + 1, record.end);
            chunk.push(trimmed(&text[record]), Origin::row(row), shaper)?;
        }
        if text.len() - done >= LONGEST_RECORD {
            let problem = "is longer than 16 MiB, or has a bracket that is never closed";
            if !by_lines || matches!(shaper.parcel, Parcel::Request { .. }) {
                return Err(Error::TooLarge(format!("record {} {problem}", row + 1)));
            }
            let start = text[done..][..CHUNK_BYTES].trim_ascii_start();
            (row, done, is_skipping) = (row + 1, text.len(), true);
            let reject: Parser = |start, origin, _, records| {
                records.reject(
                    origin,
                    start,
                    "it is longer than 16 MiB. Only its start is kept here",
                )
            };
            chunk.push_with(reject, start, Origin::row(row), shaper)?;
        }
        chunk.flush(shaper)?;
        text.drain(..done);
        if is_all {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn records(text: &str) -> Vec<String> {
        let (bytes, mut done) = (text.as_bytes(), 0);
        let next = || {
            let record = next_record(bytes, done, has_lines(bytes), true)?;
            done = record.end;
            Some(String::from_utf8_lossy(trimmed(&bytes[record])).replace(char::is_whitespace, ""))
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn every_way_to_save_two_objects_gives_both() {
        let (one, two) = (r#"{"a":"}\"]"}"#, r#"{"a":[{}]}"#);
        let pretty = "{\n  \"a\": \"}\\\"]\"\n}\n{\n  \"a\": [\n    {}\n  ]\n}\n".to_owned();
        let saved = [
            format!("{one}\r\n\r\n{two}"),
            format!("{one},\n{two},\n"),
            format!("[{one},{two}]"),
            format!("[\n{one},\n{two},\n]\n"),
            format!("{one}{two}"),
            pretty,
        ];
        for text in saved {
            assert_eq!(records(&text), [one, two], "{text}");
        }
    }

    #[test]
    fn a_broken_line_costs_no_other() {
        assert_eq!(
            records("{\"a\": [\n{\"a\": 1}\nnonsense\n{}"),
            ["{\"a\":[", "{\"a\":1}", "nonsense", "{}"]
        );
        assert_eq!(records("{\"a\": [\n{}\n]}"), ["{\"a\":[{}]}"]);
        assert_eq!(records("[1,  \"x,y\", {}, }]"), ["1", "\"x,y\"", "{}", "}"]);
    }
}
