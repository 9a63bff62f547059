//! One data file's sorted run of (key, row number), as a mapped file in the cache directory.
//!
//! A run is a cache, and is never synced. Each entry carries a check of its key, row, position and
//! data file, tested whenever the entry is used. So damage cannot name a wrong row. It can hide a
//! row, which is why a key that is not found calls for [`Run::is_intact`].

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memmap2::{Mmap, UncheckedAdvice};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use super::key::{Key, KeyDeriver};
use super::search::{gallop, sorted_order};
use crate::destination::Destination;
use crate::error::WriterError;

/// The last byte is the format's version. A run with any other header is built again.
const MAGIC: [u8; 8] = *b"WDINDEX\x01";
const HEADER_BYTES: usize = 16;
const MANY_KEYS: usize = 1 << 14;
/// A smaller run is held in memory. A process may have only some 65,000 mappings.
const WORTH_MAPPING: usize = 8 << 10;

enum Content {
    Mapped(Mmap),
    Held(Vec<u8>),
}

impl std::ops::Deref for Content {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Held(bytes) => bytes,
        }
    }
}

pub(crate) struct Run {
    map: Content,
    path: PathBuf,
    layout: Layout,
    /// Stays set, since another holder of this run may then put a whole file at `path`.
    truncated: AtomicBool,
}

#[derive(Clone, Copy)]
struct Layout {
    entries: usize,
    /// Eight-byte words in a key.
    key_words: usize,
    salt: u64,
}

impl Layout {
    fn new(data_file: &str, entries: usize, keys: &KeyDeriver) -> Self {
        let salt = xxh3_64(format!("{data_file} {}", keys.signature).as_bytes());
        Self { entries, key_words: if keys.is_integer { 1 } else { 2 }, salt }
    }

    fn write(&self, row_keys: &[Key], out: &mut impl Write) -> io::Result<()> {
        let order = if row_keys.is_sorted() {
            (0..row_keys.len() as u32).collect()
        } else {
            sorted_order(row_keys)
        };
        out.write_all(&MAGIC)?;
        out.write_all(&self.salt.to_le_bytes())?;
        for key in order.iter().map(|&row| row_keys[row as usize]) {
            out.write_all(&key.high.to_le_bytes())?;
            if self.key_words == 2 {
                out.write_all(&key.low.to_le_bytes())?;
            }
        }
        for (position, &row) in order.iter().enumerate() {
            let check = self.check(position, row_keys[row as usize], row);
            out.write_all(&(u64::from(check) << 32 | u64::from(row)).to_le_bytes())?;
        }
        Ok(())
    }

    fn check(&self, position: usize, key: Key, row: u32) -> u32 {
        let words = [key.high, key.low, (position as u64) << 32 | u64::from(row)];
        xxh3_64_with_seed(words.map(u64::to_le_bytes).as_flattened(), self.salt) as u32
    }
}

pub(crate) fn run_path(destination: &Destination, data_file: &str) -> PathBuf {
    destination.cache.join(format!("{:032x}.idx", xxh3_128(data_file.as_bytes())))
}

#[allow(unsafe_code)]
pub(crate) fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: waldelta replaces runs by rename and never changes one in place. If something else
    // does, the bytes are only ever read as integers and checked before use.
    unsafe { Mmap::map(file) }
}

impl Run {
    fn new(map: Mmap, path: PathBuf, layout: Layout) -> Self {
        let map = if map.len() < WORTH_MAPPING {
            Content::Held(map.to_vec())
        } else {
            Content::Mapped(map)
        };
        Self { map, path, layout, truncated: AtomicBool::new(false) }
    }

    /// `row_keys` has the key of each of the data file's rows, deleted or not, in order.
    pub(crate) fn create(
        destination: &Destination,
        data_file: &str,
        keys: &KeyDeriver,
        row_keys: &[Key],
    ) -> Result<Run, WriterError> {
        let layout = Layout::new(data_file, row_keys.len(), keys);
        let path = run_path(destination, data_file);
        let write = || -> io::Result<Mmap> {
            fs::create_dir_all(&destination.cache)?;
            let file = tempfile::NamedTempFile::new_in(&destination.cache)?;
            let mut out = BufWriter::with_capacity(1 << 18, file.as_file());
            layout.write(row_keys, &mut out)?;
            out.flush()?;
            let mapped = map(file.as_file())?;
            drop(out);
            // If the cache was deleted meanwhile, the mapping still serves.
            let _ = file.persist(&path);
            Ok(mapped)
        };
        let map = write().or_else(|_| write()).map_err(|error| destination.cache_error(&error))?;
        Ok(Run::new(map, path, layout))
    }

    /// None if the run is missing, or is plainly not this data file's.
    pub(crate) fn open(
        destination: &Destination,
        data_file: &str,
        keys: &KeyDeriver,
        rows: usize,
    ) -> Option<Run> {
        let layout = Layout::new(data_file, rows, keys);
        let path = run_path(destination, data_file);
        let map = map(&File::open(&path).ok()?).ok()?;
        let length = rows.checked_mul(8 * (layout.key_words + 1))?.checked_add(HEADER_BYTES)?;
        let plausible =
            map.len() == length && map[..8] == MAGIC && map[8..16] == layout.salt.to_le_bytes();
        plausible.then_some(Run::new(map, path, layout))
    }

    /// Reading past the end of a mapped file would kill the process. A deleted file stays readable.
    pub(crate) fn was_truncated(&self) -> bool {
        if matches!(self.map, Content::Mapped(_))
            && fs::metadata(&self.path).is_ok_and(|file| file.len() < self.map.len() as u64)
        {
            self.truncated.store(true, Relaxed);
        }
        self.truncated.load(Relaxed)
    }

    fn word(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.map[HEADER_BYTES..].as_chunks().0[index])
    }

    fn key(&self, position: usize) -> Key {
        match self.layout.key_words {
            1 => Key { high: self.word(position), low: 0 },
            _ => Key { high: self.word(2 * position), low: self.word(2 * position + 1) },
        }
    }

    /// None if the entry is damaged.
    fn row(&self, position: usize, key: Key) -> Option<u32> {
        let word = self.word(self.layout.entries * self.layout.key_words + position);
        let (check, row) = ((word >> 32) as u32, word as u32);
        (check == self.layout.check(position, key, row)).then_some(row)
    }

    pub(crate) fn is_intact(&self) -> bool {
        (0..self.layout.entries).all(|position| self.row(position, self.key(position)).is_some())
    }

    /// Call after a probe. Many scattered keys touch every page of every run, and resident memory would then grow
    /// with the table. The pages stay in the system's cache.
    #[allow(unsafe_code)]
    pub(crate) fn release_after(&self, probed_keys: usize) {
        if let Content::Mapped(map) = &self.map
            && probed_keys >= MANY_KEYS
        {
            // SAFETY: the mapping is of a file and is only read, so its pages come back as they were.
            let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    /// Offers the rows that have each of the sorted `wanted` keys to `accept`, with the key's
    /// position, until it answers [`Offer::Taken`] or [`Offer::NotNeeded`].
    pub(crate) fn probe(&self, wanted: &[Key], mut accept: impl FnMut(usize, u32) -> Offer) {
        let (mut next, mut position) = (0, 0);
        while next < wanted.len() && position < self.layout.entries {
            let (key, here) = (wanted[next], self.key(position));
            if key < here {
                next = gallop(next, wanted.len(), |at| wanted[at] < here);
            } else if here < key {
                position = gallop(position, self.layout.entries, |at| self.key(at) < key);
            } else {
                match self.row(position, key).map_or(Offer::Declined, |row| accept(next, row)) {
                    Offer::Taken => (next, position) = (next + 1, position + 1),
                    Offer::Declined => position += 1,
                    Offer::NotNeeded => next += 1,
                }
            }
        }
    }
}

/// What the caller of [`Run::probe`] makes of a row.
pub(crate) enum Offer {
    Taken,
    /// The row is deleted already.
    Declined,
    /// The key has found its row elsewhere.
    NotNeeded,
}

#[cfg(any(test, fuzzing))]
pub(crate) mod damage {
    use super::*;

    /// Builds a run from the first half of `input` and flips bits in it by the second. Whatever the
    /// damage, a probe must end, must name no wrong row, and may miss one only if the run is not intact.
    #[allow(clippy::unwrap_used, unreachable_pub)]
    pub fn check_damaged_run(input: &[u8]) {
        let (keys, flips) = input.split_at(input.len() / 2);
        let key_words = 1 + keys.len() % 2;
        let key = |&byte: &u8| Key {
            high: u64::from(byte / 4),
            low: u64::from(byte % 4) * (key_words as u64 - 1),
        };
        let keys: Vec<Key> = keys.iter().map(key).collect();
        let (layout, mut bytes) = (Layout { entries: keys.len(), key_words, salt: 1 }, Vec::new());
        layout.write(&keys, &mut bytes).unwrap();
        for &[low, high, mask] in flips.as_chunks().0 {
            let position = usize::from(u16::from_le_bytes([low, high])) % bytes.len();
            bytes[position] ^= mask;
        }
        let mut map = memmap2::MmapMut::map_anon(bytes.len()).unwrap();
        map.copy_from_slice(&bytes);
        let run = Run::new(map.make_read_only().unwrap(), PathBuf::new(), layout);

        let (mut wanted, mut found) = (keys.clone(), std::collections::BTreeSet::new());
        wanted.sort();
        run.probe(&wanted, |position, row| {
            assert_eq!(keys.get(row as usize), Some(&wanted[position]));
            assert!(found.insert(row));
            Offer::Taken
        });
        assert!(found.len() == keys.len() || !run.is_intact());
    }

    #[test]
    fn damage_can_hide_a_row_but_never_names_a_wrong_one() {
        for seed in 0..2000u64 {
            let byte = |n: u64| xxh3_64_with_seed(&n.to_le_bytes(), seed) as u8;
            check_damaged_run(&Vec::from_iter((0..seed % 90).map(byte)));
        }
    }
}
