//! The record of which files a table has loaded: 32 bytes for each, in a few sorted segments.
//!
//! Before a commit, a new segment is written with the files that are new, and with the ids of the other segments.
//! The commit has the new segment's id as an offset, which makes the record atomic with the rows. A segment takes in
//! those before it that are not much larger, so there are at most about twenty.
//!
//! A segment is `WDFL`, its format and the number of ids as 32-bit integers, the ids, the entries, and a CRC-32 of all
//! that. All numbers are little-endian.

use std::collections::BTreeMap;

use waldelta_storage::Folder;

use crate::error::{Error, Result};

const MAGIC: &[u8; 4] = b"WDFL";
const FORMAT: u32 = 1;
const MOST_FILES: usize = 5_000_000;
/// An id is a count in its upper bits. The lower ones are random, so that two writers never share one.
const RANDOM_BITS: u32 = 24;

/// One version of a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Loaded {
    /// A hash of what a listing says of it.
    pub(super) tag: u64,
    /// A hash of its bytes.
    pub(super) content: u64,
}

/// A hash of the file's URL, and its version.
type Entry = (u128, Loaded);

struct Segment {
    id: u64,
    entries: Vec<Entry>,
}

fn encode(others: &[u64], entries: &[Entry]) -> Vec<u8> {
    let mut bytes = [*MAGIC, FORMAT.to_le_bytes(), (others.len() as u32).to_le_bytes()].concat();
    bytes.reserve_exact(others.len() * 8 + entries.len() * 32 + 4);
    bytes.extend(others.iter().flat_map(|id| id.to_le_bytes()));
    for (name, Loaded { tag, content }) in entries {
        bytes.extend(
            name.to_le_bytes().into_iter().chain(tag.to_le_bytes()).chain(content.to_le_bytes()),
        );
    }
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Result<(Vec<u64>, Vec<Entry>), &'static str> {
    const DAMAGED: &str =
        "is damaged or gone. Restore it, or run `waldelta resync --discard-history`";
    let (format, _) =
        bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or(DAMAGED)?;
    if u32::from_le_bytes(*format) > FORMAT {
        return Err("has a newer format than this release's. Upgrade waldelta");
    }
    let parts = || {
        let (body, _) = bytes
            .split_last_chunk()
            .filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum)?;
        let (count, rest) = body.get(8..)?.split_first_chunk()?;
        let (ids, entries) = rest.split_at_checked(u32::from_le_bytes(*count) as usize * 8)?;
        let entry = |[name, version]: &[[u8; 16]; 2]| {
            let version = u128::from_le_bytes(*version);
            (
                u128::from_le_bytes(*name),
                Loaded { tag: version as u64, content: (version >> 64) as u64 },
            )
        };
        let ids = ids.as_chunks().0.iter().map(|id| u64::from_le_bytes(*id));
        Some((ids.collect(), entries.as_chunks().0.as_chunks().0.iter().map(entry).collect()))
    };
    parts().ok_or(DAMAGED)
}

fn name(id: u64) -> String {
    format!("{id:020}.files")
}

pub(super) struct Ledger {
    folder: Folder,
    /// Oldest first.
    segments: Vec<Segment>,
    /// What has been loaded since the last segment.
    new: BTreeMap<u128, Loaded>,
    /// The newest id that has been used.
    id: u64,
    /// Segments that the next commit leaves without use.
    replaced: Vec<u64>,
}

impl Ledger {
    /// An empty one, whose segments will follow the one with the id `after`.
    pub(super) fn new(folder: Folder, after: u64) -> Self {
        Self { folder, segments: Vec::new(), new: BTreeMap::new(), id: after, replaced: Vec::new() }
    }

    async fn segment(&self, id: u64) -> Result<(Vec<u64>, Segment)> {
        let bytes = self.folder.get(&name(id)).await?.unwrap_or_default();
        let failed = |problem| {
            Error::Stopped(format!(
                "the record of loaded files at {}/{} {problem}",
                self.folder.location(),
                name(id)
            ))
        };
        decode(&bytes).map(|(others, entries)| (others, Segment { id, entries })).map_err(failed)
    }

    pub(super) async fn load(folder: Folder, id: Option<u64>) -> Result<Self> {
        let mut own = Self::new(folder, id.unwrap_or(0));
        if let Some(id) = id {
            let (others, newest) = own.segment(id).await?;
            for id in others {
                own.segments.push(own.segment(id).await?.1);
            }
            own.segments.push(newest);
        }
        Ok(own)
    }

    /// Deletes what crashes and fresh loads have left. No later commit can name an older segment that ours does not.
    pub(super) async fn sweep(&self) -> Result<()> {
        let is_stray = |it: &String| {
            *it < name(self.id) && self.segments.iter().all(|own| name(own.id) != *it)
        };
        let strays = Vec::from_iter(
            self.folder
                .list()
                .await?
                .into_iter()
                .filter(|it| !it.is_unfinished())
                .map(|it| it.name)
                .filter(is_stray),
        );
        Ok(self.folder.delete(&strays).await?)
    }

    pub(super) fn get(&self, name: u128) -> Option<Loaded> {
        let find = |it: &Segment| {
            Some(it.entries[it.entries.binary_search_by_key(&name, |entry| entry.0).ok()?].1)
        };
        self.new.get(&name).copied().or_else(|| self.segments.iter().rev().find_map(find))
    }

    /// How many files it has.
    pub(super) fn len(&self) -> usize {
        let is_newest = |at: usize, name: u128| {
            self.segments[at + 1..]
                .iter()
                .all(|it| it.entries.binary_search_by_key(&name, |it| it.0).is_err())
        };
        self.segments
            .iter()
            .enumerate()
            .map(|(at, it)| it.entries.iter().filter(|entry| is_newest(at, entry.0)).count())
            .sum()
    }

    pub(super) fn note(&mut self, name: u128, loaded: Loaded) -> Result<()> {
        if self.segments.iter().map(|it| it.entries.len()).sum::<usize>() + self.new.len()
            >= MOST_FILES
        {
            return Err(Error::Stopped(format!(
                "it has loaded {MOST_FILES} files, which is the limit. Give further files to another pipe"
            )));
        }
        self.new.insert(name, loaded);
        Ok(())
    }

    pub(super) fn has_new(&self) -> bool {
        !self.new.is_empty()
    }

    /// Returns the offset for the commit. If that fails, the ledger must be loaded again.
    pub(super) async fn write(&mut self) -> Result<u64> {
        let mut entries = Vec::from_iter(std::mem::take(&mut self.new));
        while let Some(older) = self.segments.pop_if(|last| last.entries.len() <= 2 * entries.len())
        {
            entries.extend(older.entries);
            // The sort is stable, so the newer of two entries for a file comes first.
            entries.sort_by_key(|entry| entry.0);
            entries.dedup_by_key(|entry| entry.0);
            self.replaced.push(older.id);
        }
        entries.shrink_to_fit();
        self.id = ((self.id >> RANDOM_BITS) + 1) << RANDOM_BITS
            | uuid::Uuid::new_v4().as_u128() as u64 & ((1 << RANDOM_BITS) - 1);
        let others = Vec::from_iter(self.segments.iter().map(|it| it.id));
        if self.folder.put_if_absent(&name(self.id), encode(&others, &entries).into()).await?
            == waldelta_storage::PutOutcome::Taken
        {
            return Err(Error::Interrupted);
        }
        self.segments.push(Segment { id: self.id, entries });
        Ok(self.id)
    }

    /// Call after the commit. What it fails to delete is swept later.
    pub(super) async fn tidy(&mut self) {
        let names = Vec::from_iter(self.replaced.drain(..).map(name));
        let _ = self.folder.delete(&names).await;
    }
}

#[cfg(test)]
mod tests {
    use waldelta_storage::LakeSettings;

    use super::*;

    #[tokio::test]
    async fn it_keeps_the_newest_version_of_each_file_in_few_segments() {
        let home = tempfile::tempdir().unwrap();
        let folder = Folder::open(&LakeSettings {
            url: home.path().display().to_string(),
            ..Default::default()
        })
        .unwrap();
        let (mut ledger, mut id) = (Ledger::new(folder.clone(), 0), 0);
        for number in 0..100u64 {
            ledger.note((number % 70).into(), Loaded { tag: number, content: !number }).unwrap();
            id = ledger.write().await.unwrap();
            ledger.tidy().await;
        }
        // A segment whose commit never came.
        ledger.note(500, Loaded { tag: 0, content: 0 }).unwrap();
        ledger.write().await.unwrap();

        let ledger = Ledger::load(folder.clone(), Some(id)).await.unwrap();
        let found = [0, 69, 500].map(|name| ledger.get(name).map(|it| (it.tag, !it.content)));
        assert_eq!((found, ledger.len()), ([Some((70, 70)), Some((69, 69)), None], 70));
        assert!(folder.list().await.unwrap().len() <= 8);
    }

    #[test]
    fn a_changed_byte_or_a_newer_format_is_refused() {
        let bytes = encode(&[7], &[(1, Loaded { tag: 2, content: 3 })]);
        assert_eq!(decode(&bytes), Ok((vec![7], vec![(1, Loaded { tag: 2, content: 3 })])));
        for position in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[position] ^= 2;
            let problem = decode(&changed).unwrap_err();
            assert_eq!(problem.contains("Upgrade"), (4..8).contains(&position), "byte {position}");
        }
    }
}
