//! CSV as people save it. What a file leaves in doubt is an error that names the option which settles it.
//!
//! The `csv` crate cuts the rows, as it does inside Arrow's reader. That reader itself would fail a whole batch
//! for one bad row.

mod dialect;
mod spelling;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::{self, Read};
use std::ops::Range;

use csv::ByteRecord;

use self::spelling::{Sample, Spelling};
use super::{CHUNK_BYTES, LONGEST_RECORD};
use crate::error::{Error, Result};
use crate::shape::value::Value;
use crate::shape::{CHUNK_RECORDS, Origin, Place, Shaper};

const SAMPLE_BYTES: u64 = 256 << 10;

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

struct Table {
    delimiter: u8,
    header: ByteRecord,
    names: Vec<String>,
    /// None until some cell has shown it.
    spellings: Vec<Option<Spelling>>,
    /// The decimal marks that its columns have shown.
    decimals: BTreeSet<char>,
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

/// A row's cells, or why it has none that can be trusted.
fn cells<'a>(
    row: &'a ByteRecord,
    bytes: &[u8],
    (delimiter, width): (u8, usize),
) -> Result<impl Iterator<Item = &'a str>, Cow<'static, str>> {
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
    Ok((0..width).map(move |at| &text[row.range(at).unwrap_or_default()]))
}

impl Table {
    /// `cells` has a row after a row.
    fn learn_spellings(&mut self, cells: &[&str], shaper: &Shaper<'_>) -> Result<()> {
        let (options, width, mut samples) = (&shaper.pipe.csv, self.names.len(), Vec::new());
        for (at, name) in
            self.names.iter().enumerate().filter(|&(at, _)| self.spellings[at].is_none())
        {
            let wanted = match shaper.columns.place(name) {
                Place::Column(position) => Some(&shaper.columns.all()[position].column_type),
                Place::New => None,
                Place::Nowhere | Place::Rescued => Some(&waldelta_model::ColumnType::String),
            };
            let own = cells
                .iter()
                .skip(at)
                .step_by(width)
                .copied()
                .filter(|it| !it.trim_ascii().is_empty());
            samples.push((at, Sample { name, cells: own.collect(), wanted }));
        }
        self.decimals.extend(samples.iter().filter_map(|(_, sample)| sample.decimal()));
        let agreed = self.decimals.first().copied().filter(|_| self.decimals.len() == 1);
        for (at, sample) in samples {
            self.spellings[at] =
                sample.spelling(self.delimiter, options, agreed).map_err(Error::Unreadable)?;
        }
        Ok(())
    }

    fn pass(
        &mut self,
        rows: &[(ByteRecord, Origin, Range<usize>)],
        bytes: &[u8],
        shaper: &mut Shaper<'_>,
    ) -> Result<()> {
        let (width, mut all, mut parsed) = (self.names.len(), Vec::new(), Vec::new());
        all.reserve(rows.iter().map(|it| it.0.len().min(width)).sum());
        let null = shaper.pipe.csv.null.as_deref();
        let is_header =
            |row: &ByteRecord| row.as_slice() == self.header.as_slice() && *row == self.header;
        for (row, origin, range) in rows.iter().filter(|it| !is_header(&it.0)) {
            let bytes = without_line_ends(&bytes[range.clone()]);
            let first_cell = cells(row, bytes, (self.delimiter, width)).map(|own| {
                all.extend(own.map(|cell| if Some(cell) == null { "" } else { cell }));
                all.len() - width
            });
            parsed.push((*origin, bytes, first_cell));
        }
        self.learn_spellings(&all, shaper)?;
        shaper.parse(&parsed, |(origin, bytes, first_cell), records| match first_cell {
            Ok(first) => {
                let cells = all[*first..].iter().zip(&self.names).zip(&self.spellings);
                let field = |((&cell, name), spelling)| (Cow::from(name), value_of(cell, spelling));
                records.fields.extend(cells.map(field));
                records.end(*origin, bytes, false);
            }
            Err(reason) => records.reject(*origin, *bytes, reason),
        })
    }
}

fn value_of<'a>(cell: &'a str, spelling: &Option<Spelling>) -> Value<'a> {
    match spelling {
        _ if cell.is_empty() => Value::json("null"),
        Some(spelling) if !spelling.leaves(cell) => match spelling.rewrite(cell) {
            Some(plain) => Value::Cell(plain.into()),
            // Read plainly, 1.5 among numbers with a decimal comma would pass for one of them.
            None if *spelling == Spelling::Number(',') => Value::Misspelt(cell),
            None => Value::Cell(cell.into()),
        },
        _ => Value::Cell(cell.into()),
    }
}

fn failure(error: csv::Error) -> Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        _ => Error::Unreadable("it is not CSV".into()),
    }
}

pub(super) fn read(mut input: impl Read, shaper: &mut Shaper<'_>) -> Result<()> {
    let (mut sample, options) = (Vec::new(), &shaper.pipe.csv);
    input.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
    let Some(dialect) = dialect::detect(&sample, options).map_err(Error::Unreadable)? else {
        return Ok(());
    };
    let recorder =
        Recorder { input: sample[dialect.start..].chain(input), bytes: Vec::new(), start: 0 };
    let (mut reader, mut header) =
        (dialect::reader(dialect.delimiter, recorder), ByteRecord::new());
    if !reader.read_byte_record(&mut header).map_err(failure)? || header.is_empty() {
        return Ok(());
    }
    let names = dialect::names(&header, options).map_err(Error::Unreadable)?;
    let mut table = Table {
        delimiter: dialect.delimiter,
        header,
        spellings: vec![None; names.len()],
        names,
        decimals: BTreeSet::new(),
    };
    let (mut rows, mut number, mut has_more) =
        (Vec::<(ByteRecord, Origin, Range<usize>)>::new(), 0, true);
    while has_more {
        let (mut count, start) = (0, reader.get_ref().start);
        let at = |reader: &csv::Reader<_>| (reader.position().byte() - start) as usize;
        while count < CHUNK_RECORDS && at(&reader) < CHUNK_BYTES {
            rows.resize_with(rows.len().max(count + 1), Default::default);
            let ((row, origin, range), from) = (&mut rows[count], at(&reader));
            has_more = reader.read_byte_record(row).map_err(failure)?;
            if !has_more {
                break;
            }
            if !row.as_slice().trim_ascii().is_empty() {
                (number, count) = (number + 1, count + 1);
                (*origin, *range) = (Origin::row(number), from..at(&reader));
            }
        }
        table.pass(&rows[..count], &reader.get_ref().bytes, shaper)?;
        // A buffer that a long row has grown is not kept.
        rows.retain(|row| row.0.as_slice().len() < 4096);
        let done = at(&reader);
        let recorder = reader.get_mut();
        recorder.bytes.drain(..done);
        recorder.start += done as u64;
    }
    Ok(())
}
