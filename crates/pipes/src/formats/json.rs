//! JSON Lines, an array of objects, or objects that simply follow each other.
//!
//! Arrow's reader fails a whole batch for one bad value, and drops the fields that it does not know. So records
//! are cut apart here and parsed singly.

use std::io::Read;
use std::iter::successors;
use std::ops::Range;

use bytes::{Buf, Bytes};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::feeder::Feeder;
use super::{CHUNK_BYTES, LONGEST_RECORD};
use crate::definition::{Format, Pipe};
use crate::error::{Error, Result};
use crate::shape::{CHUNK_RECORDS, Origin, Parcel, Records, Shaper, shape_chunks};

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

fn reject_overlong<'a>(start: &'a [u8], origin: Origin, _: &Pipe, records: &mut Records<'a>) {
    records.reject(origin, start, "it is longer than 16 MiB. Only its start is kept here");
}

/// Some records that follow each other.
struct Chunk {
    text: Bytes,
    records: Vec<Range<usize>>,
    first_row: u64,
    /// Whether it has only the start of one record.
    is_overlong: bool,
}

impl Chunk {
    fn pass(&self, format: Format, shaper: &mut Shaper<'_>) -> Result<()> {
        let mut feeder = Feeder::new(format);
        for (record, origin) in self.records.iter().zip((self.first_row..).map(Origin::row)) {
            let bytes = &self.text[record.clone()];
            match self.is_overlong {
                true => feeder.push_with(reject_overlong, bytes.trim_ascii_start(), origin, shaper),
                false => feeder.push(trimmed(bytes), origin, shaper),
            }?;
        }
        feeder.flush(shaper)
    }
}

struct Cutter<R> {
    input: R,
    /// What has been read, and not been cut off yet.
    text: Bytes,
    is_all: bool,
    by_lines: Option<bool>,
    /// Whether a line that is too long is rejected alone, and not with the whole input.
    may_skip: bool,
    is_skipping: bool,
    rows: u64,
}

impl<R: Read> Cutter<R> {
    fn read_more(&mut self) -> Result<()> {
        // A long record is looked through anew after each read, so those grow.
        let wanted = CHUNK_BYTES.max(self.text.len()).min(LONGEST_RECORD - self.text.len());
        let mut text = Vec::with_capacity(self.text.len() + wanted);
        text.extend_from_slice(&self.text);
        self.is_all = self.input.by_ref().take(wanted as u64).read_to_end(&mut text)? < wanted;
        self.text = text.into();
        if self.is_skipping {
            let end = memchr::memchr(b'\n', &self.text);
            self.is_skipping = end.is_none();
            self.text.advance(end.unwrap_or(self.text.len()));
        }
        self.by_lines.get_or_insert_with(|| has_lines(&self.text));
        Ok(())
    }

    fn cut(&mut self, length: usize, records: Vec<Range<usize>>) -> Chunk {
        let first_row = self.rows + 1;
        self.rows += records.len() as u64;
        Chunk { text: self.text.split_to(length), records, first_row, is_overlong: false }
    }

    fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            let by_lines = self.by_lines == Some(true);
            let from = |start| next_record(&self.text, start, by_lines, self.is_all);
            let records = successors(from(0), |last| from(last.end)).take(CHUNK_RECORDS);
            let records = Vec::from_iter(records);
            if let Some(last) = records.last() {
                return Ok(Some(self.cut(last.end, records)));
            }
            if self.is_all {
                return Ok(None);
            }
            if self.text.len() < LONGEST_RECORD {
                self.read_more()?;
            } else if by_lines && self.may_skip {
                self.is_skipping = true;
                let start = self.cut(self.text.len(), Vec::from_iter(Some(0..CHUNK_BYTES)));
                return Ok(Some(Chunk { is_overlong: true, ..start }));
            } else {
                return Err(Error::TooLarge(format!(
                    "record {} is longer than 16 MiB, or has a bracket that is never closed",
                    self.rows + 1
                )));
            }
        }
    }
}

pub(super) fn read(input: impl Read, format: Format, shaper: &mut Shaper<'_>) -> Result<()> {
    let mut cutter = Cutter {
        input,
        text: Bytes::new(),
        is_all: false,
        by_lines: None,
        may_skip: !matches!(shaper.parcel, Parcel::Request { .. }),
        is_skipping: false,
        rows: 0,
    };
    shape_chunks(shaper, &mut (), || cutter.next(), |chunk, (), shaper| chunk.pass(format, shaper))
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
