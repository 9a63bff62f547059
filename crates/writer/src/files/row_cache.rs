//! Local copies of data files' rows, each of which can be read by itself.
//!
//! The change feed and `history` need the old row of each update, and an update may lack a TOAST value. Parquet
//! would decode a page of every column for each such row, and so the whole table for a few scattered ones.
//!
//! ```text
//! record, … │ where each record starts, and the last ends │ the columns, as JSON │ rows │ bytes of JSON
//! ```
//!
//! Numbers have four bytes. A record is a check and a row in Arrow's row format. An entry is never synced, so
//! the check covers the row, its number, the columns, the data file's name and the format. Whatever fails it is
//! read from the lake, and nothing that goes wrong here is an error.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use deltalake::arrow::ARROW_VERSION;
use deltalake::arrow::array::RecordBatch;
use deltalake::arrow::datatypes::SchemaRef;
use deltalake::arrow::row::{RowConverter, SortField};
use waldelta_model::{Column, ColumnType, Target};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use super::scan;
use crate::destination::{Destination, Owner};
use crate::error::WriterError;
use crate::log::Add;
use crate::rows::{Rows, arrow_schema, widest};

const FORMAT: u32 = 1;
/// A file with larger rows gets no entry. Their pages hold little else, and encoding them would take memory.
const LARGEST_ROW: usize = 16 << 20;
/// Reading over a gap of this size costs less than another system call.
const SMALL_GAP: u64 = 4 << 10;
const READ_BYTES: u64 = 256 << 10;
const BATCH_BYTES: u64 = 4 << 20;
const BATCH_ROWS: usize = 8192;

pub(super) fn entry_path(destination: &Destination, data_file: &str) -> PathBuf {
    destination.cached_rows.join(format!("{:032x}.rows", xxh3_128(data_file.as_bytes())))
}

/// Deletes the entries of all of a pipeline's targets but these. No writer would ever sweep them.
pub fn sweep_row_cache(owner: &Owner, kept: &[Target]) {
    let top = owner.row_cache_folder();
    let kept: HashSet<_> = kept.iter().map(|target| top.join(target.as_str())).collect();
    let mut folders = vec![top];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            } else if !kept.contains(&folder) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// How one entry's rows are encoded.
struct Codec {
    schema: SchemaRef,
    converter: RowConverter,
    salt: u64,
}

impl Codec {
    /// Also returns the columns, if `description` is one.
    fn new(data_file: &str, description: &[u8]) -> Option<(Self, Vec<Column>)> {
        let described: Vec<(String, ColumnType)> = serde_json::from_slice(description).ok()?;
        let columns =
            Vec::from_iter(described.into_iter().map(|(name, it)| Column::new(&name, it)));
        let schema = arrow_schema(&columns);
        let fields = schema.fields().iter().map(|field| SortField::new(field.data_type().clone()));
        let converter = RowConverter::new(fields.collect()).ok()?;
        let name = xxh3_64(format!("{FORMAT} {ARROW_VERSION} {data_file}").as_bytes());
        Some((Self { schema, converter, salt: xxh3_64_with_seed(description, name) }, columns))
    }

    fn check(&self, number: u32, row: &[u8]) -> [u8; 4] {
        (xxh3_64_with_seed(row, self.salt ^ u64::from(number)) as u32).to_le_bytes()
    }
}

/// An entry that is being written. It is deleted unless it is finished.
pub(super) struct NewEntry {
    destination: Destination,
    file: File,
    unfinished: Option<PathBuf>,
    codec: Codec,
    description: Vec<u8>,
    offsets: Vec<[u8; 4]>,
    length: u32,
}

impl NewEntry {
    pub(super) fn new(
        destination: &Destination,
        data_file: &str,
        columns: &[Column],
    ) -> Option<Self> {
        let (cache, path) = (destination.row_cache()?, entry_path(destination, data_file));
        cache.take(&destination.owner.row_cache_folder(), 1).then_some(())?;
        let described = Vec::from_iter(columns.iter().map(|it| (&it.name, &it.column_type)));
        let description = serde_json::to_vec(&described).ok()?;
        let (codec, _) = Codec::new(data_file, &description)?;
        fs::create_dir_all(&destination.cached_rows).ok()?;
        let (file, destination) = (File::create(&path).ok()?, destination.clone());
        let (unfinished, offsets) = (Some(path), vec![[0; 4]]);
        Some(Self { destination, file, unfinished, codec, description, offsets, length: 0 })
    }

    /// None if the entry cannot be had.
    pub(super) fn push(&mut self, rows: &Rows) -> Option<()> {
        let largest: usize = rows.0.columns().iter().map(widest).sum();
        let fits = *rows.0.schema_ref() == self.codec.schema && largest <= LARGEST_ROW;
        let encoded = fits.then(|| self.codec.converter.convert_columns(rows.0.columns()))?.ok()?;
        let mut records = Vec::with_capacity(encoded.size());
        for row in &encoded {
            records.extend(self.codec.check(self.offsets.len() as u32 - 1, row.data()));
            records.extend_from_slice(row.data());
            self.offsets.push(self.length.checked_add(records.len() as u32)?.to_le_bytes());
        }
        let (folder, bytes) =
            (self.destination.owner.row_cache_folder(), records.len() + 4 * rows.len());
        self.destination.row_cache()?.take(&folder, bytes as u64).then_some(())?;
        self.length += records.len() as u32;
        self.file.write_all(&records).ok()
    }

    pub(super) fn finish(mut self) {
        let counts =
            [self.offsets.len() - 1, self.description.len()].map(|n| (n as u32).to_le_bytes());
        let tail = [self.offsets.as_flattened(), &self.description, counts.as_flattened()];
        if tail.iter().all(|part| self.file.write_all(part).is_ok()) {
            self.unfinished = None;
        }
    }
}

impl Drop for NewEntry {
    fn drop(&mut self) {
        if let Some((path, cache)) = self.unfinished.as_ref().zip(self.destination.row_cache()) {
            cache.give_back(self.length.into());
            let _ = fs::remove_file(path);
        }
    }
}

struct Entry {
    file: File,
    codec: Codec,
    /// Where the records end, and their offsets start.
    records_end: u64,
}

/// Passes on the bytes of each of these sorted ranges, with one read for those that lie close together.
fn gather(
    file: &File,
    ranges: &[Range<u64>],
    mut take: impl FnMut(&[u8]) -> Option<()>,
) -> Option<()> {
    let (mut rest, mut bytes) = (ranges, Vec::new());
    while let Some(first) = rest.first() {
        let is_close = |pair: &[Range<u64>]| {
            (pair[0].start..=pair[0].end + SMALL_GAP).contains(&pair[1].start)
                && (pair[0].end..=first.start + READ_BYTES).contains(&pair[1].end)
        };
        let group = rest.split_off(..=rest.windows(2).take_while(|pair| is_close(pair)).count())?;
        let length = (group.last()?.end - first.start) as usize;
        bytes.resize(bytes.len().max(length), 0);
        file.read_exact_at(&mut bytes[..length], first.start).ok()?;
        for range in group {
            take(&bytes[(range.start - first.start) as usize..(range.end - first.start) as usize])?;
        }
    }
    Some(())
}

fn two_numbers(bytes: &[u8]) -> Option<[u64; 2]> {
    let pair: [[u8; 4]; 2] = bytes.as_chunks().0.try_into().ok()?;
    Some(pair.map(|number| u32::from_le_bytes(number).into()))
}

impl Entry {
    /// None unless there is one with these columns.
    fn open(destination: &Destination, data_file: &str, wanted: &[Column]) -> Option<Self> {
        let (file, mut counts) = (File::open(entry_path(destination, data_file)).ok()?, [0; 8]);
        let end = file.metadata().ok()?.len().checked_sub(8)?;
        file.read_exact_at(&mut counts, end).ok()?;
        let [rows, length] = two_numbers(&counts).filter(|[_, length]| *length <= READ_BYTES)?;
        let (start, mut description) = (end.checked_sub(length)?, vec![0; length as usize]);
        file.read_exact_at(&mut description, start).ok()?;
        let (codec, columns) = Codec::new(data_file, &description)?;
        let has = |it: &Column| {
            columns.iter().any(|own| own.name == it.name && own.column_type == it.column_type)
        };
        let records_end = start.checked_sub(4 * (rows + 1))?;
        wanted.iter().all(has).then_some(Self { file, codec, records_end })
    }

    /// Some of the first of these sorted rows. None if the entry is damaged.
    fn read(&self, rows: &[u32]) -> Option<RecordBatch> {
        let place = |&row: &u32| self.records_end + 4 * u64::from(row);
        let places = Vec::from_iter(rows.iter().take(BATCH_ROWS).map(place).map(|at| at..at + 8));
        let (mut records, mut total) = (Vec::new(), 0);
        gather(&self.file, &places, |bytes| {
            let [start, end] = two_numbers(bytes)?;
            let length = end.checked_sub(start).filter(|&it| it <= 4 * LARGEST_ROW as u64)?;
            records.extend((total < BATCH_BYTES).then_some(start..end));
            total += length;
            Some(())
        })?;
        let (converter, mut numbers) = (&self.codec.converter, rows.iter());
        let (parser, mut checked) = (converter.parser(), converter.empty_rows(records.len(), 0));
        gather(&self.file, &records, |record| {
            let (check, row) = record.split_first_chunk()?;
            (*check == self.codec.check(*numbers.next()?, row))
                .then(|| checked.push(parser.parse(row)))
        })?;
        RecordBatch::try_new(self.codec.schema.clone(), converter.convert_rows(&checked).ok()?).ok()
    }
}

/// Makes the entry for a file that is in the lake. Returns whether it could.
fn fill(destination: &Destination, add: &Add, columns: &[Column]) -> bool {
    let Some(mut entry) = NewEntry::new(destination, &add.path, columns) else { return false };
    let push = |rows| entry.push(&rows).ok_or(WriterError::Abandoned);
    let is_whole = scan::read_file(destination, add, columns, None, push).is_ok();
    if is_whole {
        entry.finish();
    }
    is_whole
}

/// As [`scan::read_file`] for these sorted rows. A new entry gets `all` columns, among which are the `wanted`.
pub(crate) fn read_rows(
    destination: &Destination,
    add: &Add,
    all: &[Column],
    wanted: &[Column],
    mut rows: &[u32],
    mut consume: impl FnMut(Rows) -> Result<(), WriterError>,
) -> Result<(), WriterError> {
    if let Some(cache) = destination.row_cache() {
        let (entry, schema) = (Entry::open(destination, &add.path, wanted), arrow_schema(wanted));
        while let Some(batch) =
            entry.as_ref().filter(|_| !rows.is_empty()).and_then(|it| it.read(rows))
        {
            rows = &rows[batch.num_rows()..];
            destination.note_progress();
            consume(scan::conform(&batch, add, &schema)?)?;
        }
        if rows.is_empty() {
            return Ok(());
        }
        cache.note_miss(&add.path, || fill(destination, add, all));
    }
    scan::read_file(destination, add, wanted, Some(rows), consume)
}
