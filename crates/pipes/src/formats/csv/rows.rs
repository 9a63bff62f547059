//! Cuts a file into its header and chunks of rows.

use std::borrow::Cow;
use std::io::{self, Read};
use std::ops::Range;

use csv::ByteRecord;

use super::dialect;
use crate::error::{Error, Result};
use crate::formats::{CHUNK_BYTES, LONGEST_RECORD};
use crate::shape::{CHUNK_RECORDS, Origin};

/// Keeps what has been read, so that a rejected row has its own bytes.
struct Recorder<R> {
    input: R,
    bytes: Vec<u8>,
    /// The position of the first of `bytes`.
    start: u64,
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.len() > LONGEST_RECORD + 2 * CHUNK_BYTES {
            let problem = "it has a row of over 16 MiB, or a quote that is never closed";
            return Err(io::Error::other(Error::TooLarge(problem.into())));
        }
        let length = self.input.read(buffer)?;
        self.bytes.extend_from_slice(&buffer[..length]);
        Ok(length)
    }
}

fn without_line_ends(mut row: &[u8]) -> &[u8] {
    while let [b'\r' | b'\n', rest @ ..] | [rest @ .., b'\r' | b'\n'] = row {
        row = rest;
    }
    row
}

/// Whether each quoted cell ends at its closing quote. The parser would drop stray quotes, or join rows between them.
fn has_sound_quotes(mut row: &[u8], delimiter: u8) -> bool {
    while !row.is_empty() {
        if row[0] == b'"' {
            // Two quotes in a row stand for one, and read like the end of one part and the start of the next.
            while let [b'"', rest @ ..] = row {
                let Some(end) = memchr::memchr(b'"', rest) else { return false };
                row = &rest[end + 1..];
            }
            if row.first().is_some_and(|&next| next != delimiter) {
                return false;
            }
        }
        row = memchr::memchr(delimiter, row).map_or(&[], |at| &row[at + 1..]);
    }
    true
}

/// The text of all a row's cells, or why they cannot be trusted.
fn text_of<'a>(
    row: &'a ByteRecord,
    bytes: &[u8],
    (delimiter, width): (u8, usize),
) -> Result<&'a str, Cow<'static, str>> {
    let is_utf8 = |text: &&str| {
        text.is_ascii()
            || (0..row.len())
                .all(|at| row.range(at).is_some_and(|it| text.is_char_boundary(it.start)))
    };
    let text = str::from_utf8(row.as_slice()).ok().filter(is_utf8);
    let text = text.ok_or(
        "it is not UTF-8. Save the file as UTF-8, or set csv.encoding, such as to \"windows-1252\"",
    )?;
    if memchr::memchr(b'"', bytes).is_some() && !has_sound_quotes(bytes, delimiter) {
        return Err("it has a quote that is never closed, or text after a closing quote".into());
    }
    if row.len() < width || row.iter().skip(width).any(|cell| !cell.trim_ascii().is_empty()) {
        return Err(format!("it has {} cells, and the header has {width}", row.len()).into());
    }
    Ok(text)
}

fn failure(error: csv::Error) -> Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        _ => Error::Unreadable("it is not CSV".into()),
    }
}

pub(super) struct Row {
    pub(super) origin: Origin,
    bytes: Range<usize>,
    /// The number of its first cell, or why it has none.
    pub(super) first_cell: Result<usize, Cow<'static, str>>,
}

/// Some rows that follow each other. Each that has cells has as many as the header.
pub(super) struct Chunk {
    pub(super) rows: Vec<Row>,
    /// As the file has them.
    bytes: Vec<u8>,
    text: String,
    /// Where each cell starts in `text`, and where the last one ends.
    bounds: Vec<usize>,
}

impl Chunk {
    pub(super) fn bytes_of(&self, row: &Row) -> &[u8] {
        without_line_ends(&self.bytes[row.bytes.clone()])
    }

    /// Those of the row that starts with this one, and then those of later rows.
    pub(super) fn cells_from(&self, first: usize) -> impl Iterator<Item = &str> {
        self.bounds[first..].windows(2).map(|it| &self.text[it[0]..it[1]])
    }

    pub(super) fn column(&self, at: usize, width: usize) -> impl Iterator<Item = &str> {
        let bounds = self.bounds[at.min(self.bounds.len())..].windows(2).step_by(width);
        bounds.map(|it| &self.text[it[0]..it[1]])
    }

    /// An empty one, with room for as many rows, bytes and cells.
    fn with_room((rows, bytes, cells): (usize, usize, usize)) -> Self {
        let mut bounds = Vec::with_capacity(cells + 1);
        bounds.push(0);
        let (rows, text) = (Vec::with_capacity(rows), String::with_capacity(bytes));
        Self { rows, bytes: Vec::new(), text, bounds }
    }

    /// Returns the number of the first.
    fn push_cells(&mut self, row: &ByteRecord, text: &str, width: usize) -> usize {
        let (first, start) = (self.bounds.len() - 1, self.text.len());
        self.bounds.extend((0..width).map(|at| start + row.range(at).unwrap_or_default().end));
        self.text.push_str(&text[..self.bounds[first + width] - start]);
        first
    }
}

pub(super) struct Cutter<R> {
    reader: csv::Reader<Recorder<R>>,
    delimiter: u8,
    pub(super) header: ByteRecord,
    rows: u64,
    /// The rows, bytes and cells of the last chunk. The next is likely to have as many.
    usual: (usize, usize, usize),
}

impl<R: Read> Cutter<R> {
    /// None if the input has no header.
    pub(super) fn open(input: R, delimiter: u8) -> Result<Option<Self>> {
        let recorder = Recorder { input, bytes: Vec::new(), start: 0 };
        let (mut reader, mut header) = (dialect::reader(delimiter, recorder), ByteRecord::new());
        let has_header =
            reader.read_byte_record(&mut header).map_err(failure)? && !header.is_empty();
        Ok(has_header.then_some(Self { reader, delimiter, header, rows: 0, usual: (0, 0, 0) }))
    }

    /// How many of the recorded bytes have been parsed.
    fn parsed(&self) -> usize {
        (self.reader.position().byte() - self.reader.get_ref().start) as usize
    }

    pub(super) fn next(&mut self) -> Result<Option<Chunk>> {
        let width = self.header.len();
        let (mut chunk, mut row) = (Chunk::with_room(self.usual), ByteRecord::new());
        while chunk.rows.len() < CHUNK_RECORDS && self.parsed() < CHUNK_BYTES {
            let start = self.parsed();
            if !self.reader.read_byte_record(&mut row).map_err(failure)? {
                break;
            }
            if row.as_slice().trim_ascii().is_empty() {
                continue;
            }
            self.rows += 1;
            if row.as_slice() == self.header.as_slice() && row == self.header {
                continue;
            }
            let bytes = start..self.parsed();
            let own = without_line_ends(&self.reader.get_ref().bytes[bytes.clone()]);
            let text = text_of(&row, own, (self.delimiter, width));
            let first_cell = text.map(|text| chunk.push_cells(&row, text, width));
            chunk.rows.push(Row { origin: Origin::row(self.rows), bytes, first_cell });
        }
        let (parsed, recorder) = (self.parsed(), self.reader.get_mut());
        let mut unparsed = Vec::with_capacity(recorder.bytes.capacity().min(2 * CHUNK_BYTES));
        unparsed.extend_from_slice(&recorder.bytes[parsed..]);
        chunk.bytes = std::mem::replace(&mut recorder.bytes, unparsed);
        recorder.start += parsed as u64;
        self.usual = (chunk.rows.len(), chunk.bytes.len().min(2 * CHUNK_BYTES), chunk.bounds.len());
        Ok((parsed > 0).then_some(chunk))
    }
}
