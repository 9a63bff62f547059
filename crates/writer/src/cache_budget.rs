//! How much disk and time the row cache may take, over all tables of a process.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use waldelta_storage::free_bytes;

const COUNT_EVERY: Duration = Duration::from_secs(10);
/// A data file gets an entry at its next miss after this many.
const MISSES_TO_BEAR: u32 = 2;
const MOST_MISSED_FILES: usize = 10_000;
/// After making an entry from the lake, so many times as long passes before the next.
const REST: u32 = 4;
/// A file that does not fit would otherwise be read again and again for nothing.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(600);

/// Keeps rows that updates read back on local disk. By default it keeps none.
#[derive(Default)]
pub struct RowCache {
    limit: AtomicU64,
    /// At least what the entries take, and when they were last counted.
    used: Mutex<Option<(u64, Instant)>>,
    misses: Mutex<Misses>,
}

#[derive(Default)]
struct Misses {
    /// How often each data file was missed, and from when that counts.
    by_file: HashMap<String, (u32, Instant)>,
    not_before: Option<Instant>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The bytes of all files under `path`.
#[doc(hidden)]
pub fn size_of_folder(path: &Path) -> u64 {
    let size = |entry: std::fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() { size_of_folder(&entry.path()) } else { metadata.len() })
    };
    std::fs::read_dir(path).into_iter().flatten().flatten().filter_map(size).sum()
}

/// The index and the spools need the disk more, so as much as the entries take stays free.
fn fits(used: u64, more: u64, limit: u64, free: Option<u64>) -> bool {
    used + more <= limit && free.is_none_or(|free| used + 2 * more <= free)
}

impl RowCache {
    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Relaxed);
    }

    pub(crate) fn is_on(&self) -> bool {
        self.limit.load(Relaxed) > 0
    }

    /// Takes room for `bytes` more in `folder`, which has all entries, if there is any. Entries that have
    /// gone are noticed when the room runs out.
    pub(crate) fn take(&self, folder: &Path, bytes: u64) -> bool {
        let (limit, free, mut known) =
            (self.limit.load(Relaxed), free_bytes(folder), lock(&self.used));
        known.take_if(|(used, at)| !fits(*used, bytes, limit, free) && at.elapsed() > COUNT_EVERY);
        let (used, _) = known.get_or_insert_with(|| (size_of_folder(folder), Instant::now()));
        let has_room = fits(*used, bytes, limit, free);
        *used += if has_room { bytes } else { 0 };
        has_room
    }

    /// For an entry that was given up.
    pub(crate) fn give_back(&self, bytes: u64) {
        if let Some((used, _)) = &mut *lock(&self.used) {
            *used = used.saturating_sub(bytes);
        }
    }

    /// Notes that rows of this data file were wanted in vain, and runs `fill` if it is now worth an entry.
    /// That returns whether it made one.
    pub(crate) fn note_miss(&self, data_file: &str, fill: impl FnOnce() -> bool) {
        let (started, mut misses) = (Instant::now(), lock(&self.misses));
        if misses.by_file.len() >= MOST_MISSED_FILES {
            misses.by_file.clear();
        }
        let is_rested = misses.not_before.is_none_or(|at| at <= started);
        let (count, since) = misses.by_file.entry(data_file.into()).or_insert((0, started));
        *count = count.saturating_add(u32::from(*since <= started));
        if *count > MISSES_TO_BEAR && is_rested {
            misses.by_file.remove(data_file);
            misses.not_before = Some(started + COUNT_EVERY);
            drop(misses);
            let (has_entry, mut misses) = (fill(), lock(&self.misses));
            misses.not_before = Some(Instant::now() + REST * started.elapsed());
            if !has_entry {
                misses.by_file.insert(data_file.into(), (0, started + REST_AFTER_FAILURE));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_stay_within_the_limit_and_half_of_the_room() {
        assert!(fits(60, 40, 100, None) && fits(60, 40, 100, Some(140)));
        assert!(!fits(60, 41, 100, None) && !fits(60, 40, 100, Some(139)));
    }

    #[test]
    fn a_file_is_tried_at_its_third_miss_and_then_left_alone_if_it_does_not_fit() {
        let (cache, mut filled) = (RowCache::default(), Vec::new());
        for (turn, file) in ["a", "b", "a", "a", "a", "a", "a"].into_iter().enumerate() {
            cache.note_miss(file, || {
                filled.push(turn);
                false
            });
        }
        assert_eq!(filled, [3]);
    }
}
