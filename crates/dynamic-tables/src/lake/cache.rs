//! The column cache: for each data file, its columns and indexes as uncompressed Arrow.
//!
//! A data file never changes, so an entry serves every version, and is never out of date. Entries of large
//! files are mapped from disk, and those of small files are kept in memory. Both are dropped by their last
//! use. A file here is not synced, so it ends in a checksum, and one that fails it is made again.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::compute::{interleave, take};
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::StreamWriter;
use memmap2::Mmap;
use tempfile::NamedTempFile;
use waldelta_writer::WriterError;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::error::{Error, Result};

/// Part of every entry's name, so that another format's entries are never found.
const FORMAT: u32 = 1;
/// An entry that has grown past this goes to disk.
const LARGEST_IN_MEMORY: usize = 256 << 10;
const MEMORY_BYTES: u64 = 64 << 20;
/// Each mapping takes one of the few that a process may have.
const MOST_MAPPED: usize = 16_000;
/// An unfinished file of this age was left by a process that has ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// Some columns of one file's rows.
pub(super) struct Entry {
    pub(super) chunks: Vec<RecordBatch>,
    /// The number of each chunk's first row.
    starts: Vec<u32>,
}

impl Entry {
    fn new(chunks: Vec<RecordBatch>) -> Self {
        let starts = chunks
            .iter()
            .scan(0, |next, chunk| Some(std::mem::replace(next, *next + chunk.num_rows() as u32)));
        Self { starts: starts.collect(), chunks }
    }

    /// These rows of its first column.
    pub(super) fn take(&self, rows: &[u32]) -> Result<ArrayRef> {
        if let [chunk] = &self.chunks[..] {
            return Ok(take(chunk.column(0), &UInt32Array::from(rows.to_vec()), None)?);
        }
        let place = |&row: &u32| {
            let chunk = self.starts.partition_point(|&start| start <= row) - 1;
            (chunk, (row - self.starts[chunk]) as usize)
        };
        let arrays =
            Vec::from_iter(self.chunks.iter().map(|chunk| chunk.column(0).as_ref() as &dyn Array));
        Ok(interleave(&arrays, &Vec::from_iter(rows.iter().map(place)))?)
    }
}

struct Slot {
    /// None for a file that is not mapped at present.
    entry: Option<Arc<Entry>>,
    bytes: u64,
    is_on_disk: bool,
    used: u64,
}

#[derive(Default)]
struct Slots {
    by_path: HashMap<PathBuf, Slot>,
    clock: u64,
    /// In memory, and on disk.
    bytes: [u64; 2],
    mapped: usize,
}

impl Slots {
    fn remove(&mut self, path: &Path) {
        let Some(slot) = self.by_path.remove(path) else { return };
        self.bytes[usize::from(slot.is_on_disk)] -= slot.bytes;
        self.mapped -= usize::from(slot.is_on_disk && slot.entry.is_some());
    }

    fn insert(&mut self, path: PathBuf, entry: Option<Arc<Entry>>, bytes: u64, is_on_disk: bool) {
        self.remove(&path);
        self.clock += 1;
        self.bytes[usize::from(is_on_disk)] += bytes;
        self.mapped += usize::from(is_on_disk && entry.is_some());
        self.by_path.insert(path, Slot { entry, bytes, is_on_disk, used: self.clock });
    }

    /// Makes a tenth more room than is needed, so that the next entries need not sort all again.
    fn evict(&mut self, is_on_disk: bool, limit: u64) {
        let is_over = |slots: &Self, share: u64| {
            slots.bytes[usize::from(is_on_disk)] > limit / 10 * share
                || is_on_disk && slots.mapped > MOST_MAPPED / 10 * share as usize
        };
        if !is_over(self, 10) {
            return;
        }
        let own = self.by_path.iter().filter(|(_, slot)| slot.is_on_disk == is_on_disk);
        let mut oldest = Vec::from_iter(own.map(|(path, slot)| (slot.used, path.clone())));
        oldest.sort_unstable();
        for (_, path) in oldest {
            if !is_over(self, 9) {
                break;
            }
            self.remove(&path);
            // Whoever has it mapped goes on reading it.
            let _ = is_on_disk.then(|| fs::remove_file(&path));
        }
    }
}

pub(crate) struct Cache {
    directory: PathBuf,
    disk_bytes: u64,
    slots: Mutex<Slots>,
}

#[expect(
    unsafe_code,
    reason = "the file is private to the cache, and its length is checked before each use"
)]
fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: an entry is never written to once it has its name.
    unsafe { Mmap::map(file) }.map(Bytes::from_owner)
}

fn decode(bytes: Bytes) -> Option<Entry> {
    let (mut buffer, mut decoder, mut chunks) =
        (Buffer::from(bytes), StreamDecoder::new(), Vec::new());
    while !buffer.is_empty() {
        chunks.extend(decoder.decode(&mut buffer).ok()?);
    }
    Some(Entry::new(chunks))
}

impl Cache {
    /// `disk_bytes` is the limit.
    pub(crate) fn open(directory: PathBuf, disk_bytes: u64) -> Self {
        let list = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
        let files = list(&directory).flat_map(|table| list(&table.path()));
        let mut files =
            Vec::from_iter(files.filter_map(|file| Some((file.metadata().ok()?, file.path()))));
        files.sort_by_key(|(metadata, _)| metadata.modified().ok());
        let mut slots = Slots::default();
        for (metadata, path) in files {
            match path.extension() {
                Some(_) => slots.insert(path, None, metadata.len(), true),
                None if metadata
                    .modified()
                    .is_ok_and(|time| time + ABANDONED_AFTER < SystemTime::now()) =>
                {
                    drop(fs::remove_file(path))
                }
                None => {}
            }
        }
        slots.evict(true, disk_bytes);
        Self { directory, disk_bytes, slots: slots.into() }
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        self.slots().bytes[1]
    }

    /// Where the entry lies that `what` describes.
    pub(super) fn path(&self, table_id: &str, what: &str) -> PathBuf {
        let name = xxh3_128(format!("{FORMAT} {what}").as_bytes());
        self.directory.join(format!("{:016x}/{name:032x}.arrow", xxh3_64(table_id.as_bytes())))
    }

    pub(super) fn get(&self, path: &Path) -> Option<Arc<Entry>> {
        let (entry, bytes, is_on_disk) = {
            let slots = &mut *self.slots();
            let slot = slots.by_path.get_mut(path)?;
            slots.clock += 1;
            slot.used = slots.clock;
            (slot.entry.clone(), slot.bytes, slot.is_on_disk)
        };
        // Reading past the end of a mapped file would kill the process. A deleted file stays readable.
        if entry.is_some()
            && !(is_on_disk && fs::metadata(path).is_ok_and(|file| file.len() < bytes))
        {
            return entry;
        }
        let all = map(&File::open(path).ok()?).ok()?;
        let (body, checksum) = all.split_last_chunk()?;
        let entry = Arc::new(
            decode(all.slice(..body.len()))
                .filter(|_| xxh3_64(body) == u64::from_le_bytes(*checksum))?,
        );
        self.slots().insert(path.into(), Some(entry.clone()), all.len() as u64, true);
        Some(entry)
    }

    pub(super) fn create(&self, path: PathBuf) -> NewEntry<'_> {
        NewEntry { cache: self, path, chunks: Vec::new(), bytes: 0, file: None }
    }

    /// Drops every entry, for a purge.
    pub(crate) fn clear(&self) -> Result<()> {
        *self.slots() = Slots::default();
        match fs::remove_dir_all(&self.directory) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(self.error(&error)),
            _ => Ok(()),
        }
    }

    fn error(&self, error: &dyn std::error::Error) -> Error {
        WriterError::Cache { path: self.directory.clone(), reason: error.to_string() }.into()
    }
}

/// An entry that is being written.
pub(super) struct NewEntry<'a> {
    cache: &'a Cache,
    path: PathBuf,
    chunks: Vec<RecordBatch>,
    bytes: usize,
    file: Option<StreamWriter<BufWriter<NamedTempFile>>>,
}

type Written<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

impl NewEntry<'_> {
    pub(super) fn push(&mut self, chunk: RecordBatch) -> Result<()> {
        self.bytes += chunk.get_array_memory_size();
        self.chunks.push(chunk);
        if self.bytes > LARGEST_IN_MEMORY {
            self.spill().map_err(|error| self.cache.error(&*error))
        } else {
            Ok(())
        }
    }

    fn spill(&mut self) -> Written {
        for chunk in self.chunks.drain(..) {
            let file = match &mut self.file {
                Some(file) => file,
                None => {
                    let directory = self.path.parent().unwrap_or(&self.path);
                    fs::create_dir_all(directory)?;
                    let file = BufWriter::with_capacity(1 << 16, NamedTempFile::new_in(directory)?);
                    self.file.insert(StreamWriter::try_new(file, chunk.schema_ref())?)
                }
            };
            file.write(&chunk)?;
        }
        Ok(())
    }

    fn persist(file: StreamWriter<BufWriter<NamedTempFile>>, path: &Path) -> Written<(Entry, u64)> {
        let mut file = file.into_inner()?.into_inner()?;
        let body = map(file.as_file())?;
        file.write_all(&xxh3_64(&body).to_le_bytes())?;
        // If the cache was deleted meanwhile, the mapping still serves.
        let _ = file.persist(path);
        let bytes = body.len() as u64 + 8;
        Ok((decode(body).ok_or("an entry cannot be read back")?, bytes))
    }

    pub(super) fn finish(self) -> Result<Arc<Entry>> {
        let is_on_disk = self.file.is_some();
        let (entry, bytes) = match self.file {
            Some(file) => {
                Self::persist(file, &self.path).map_err(|error| self.cache.error(&*error))?
            }
            None => (Entry::new(self.chunks), self.bytes as u64 + 1024),
        };
        let (entry, mut slots) = (Arc::new(entry), self.cache.slots());
        slots.insert(self.path, Some(entry.clone()), bytes, is_on_disk);
        slots.evict(is_on_disk, if is_on_disk { self.cache.disk_bytes } else { MEMORY_BYTES });
        Ok(entry)
    }
}
