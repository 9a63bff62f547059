//! The recorded cuts. A cut of many tables is stored as its difference from an earlier one, its *base*,
//! so that recording it costs what has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use waldelta_model::{Lsn, Target};

use crate::backend::{Backend, record_name};
use crate::{Cut, CutId, StateError, envelope};

/// The format of a cut that is stored as a difference.
const DIFFERENCE_FORMAT: u64 = 4;
/// A cut of no more tables is stored whole.
const MOST_TABLES_WHOLE: usize = 32;
/// The id of the record that [`CutLog::announce`] writes. It is no cut's name.
const ANNOUNCED: &str = "announced";

/// A cut that somebody waits for.
#[derive(Serialize, Deserialize)]
pub struct Announcement {
    pub id: CutId,
    /// The cut was still true here.
    pub lsn: Lsn,
    /// Set if the cut is not in the log, because a later one was there first.
    pub versions: Option<BTreeMap<Target, u64>>,
}

#[derive(Serialize, Deserialize)]
struct Difference {
    id: CutId,
    base: CutId,
    /// A base is overwritten if a later cut has the same id. This tells the two apart.
    base_checksum: u32,
    /// None for a table that only the base has.
    changes: BTreeMap<Target, Option<u64>>,
    /// See [`Base::spent`].
    spent: usize,
}

struct Base {
    cut: Cut,
    checksum: u32,
    /// How many tables all differences from it have listed so far.
    spent: usize,
}

impl Base {
    fn new(cut: Cut, stored: &[u8]) -> Self {
        Self { cut, checksum: crc32fast::hash(stored), spent: 0 }
    }

    /// None once the differences have cost as much as storing the cut whole.
    fn difference_to(&self, cut: &Cut) -> Option<Difference> {
        let (old, new) = (&self.cut.versions, &cut.versions);
        let changed = new.iter().filter(|&(target, version)| old.get(target) != Some(version));
        let changed = changed.map(|(target, &version)| (target.clone(), Some(version)));
        let gone = old.keys().filter(|target| !new.contains_key(target));
        let changes = BTreeMap::from_iter(changed.chain(gone.map(|target| (target.clone(), None))));
        let spent = self.spent + changes.len();
        let (id, base, base_checksum) = (cut.id, self.cut.id, self.checksum);
        let is_usable = spent < new.len() && base.name() < id.name();
        is_usable.then_some(Difference { id, base, base_checksum, changes, spent })
    }
}

enum Stored {
    Whole(Base),
    Difference(Difference),
}

/// One series of cuts.
pub struct CutLog {
    backend: Arc<dyn Backend>,
    kind: &'static str,
    /// The one that the next cut is compared with.
    base: Mutex<Option<Base>>,
}

impl CutLog {
    pub(crate) fn new(backend: Arc<dyn Backend>, kind: &'static str) -> Self {
        Self { backend, kind, base: Mutex::default() }
    }

    /// Oldest first.
    pub async fn list(&self) -> Result<Vec<CutId>, StateError> {
        let names = self.backend.list(self.kind).await?;
        Ok(names.iter().filter_map(|name| CutId::from_name(name)).collect())
    }

    async fn read(&self, id: CutId) -> Result<Option<Stored>, StateError> {
        let Some(body) = self.backend.get(self.kind, &id.name()).await? else { return Ok(None) };
        let what = record_name(self.kind, &id.name());
        Ok(Some(match envelope::format_of(&body, &what)? {
            DIFFERENCE_FORMAT => Stored::Difference(envelope::open(&body, &what)?),
            _ => Stored::Whole(Base::new(envelope::open(&body, &what)?, &body)),
        }))
    }

    /// The cut's base, and its difference from that if it has one.
    async fn resolve(&self, id: CutId) -> Result<Option<(Base, Option<Difference>)>, StateError> {
        let difference = match self.read(id).await? {
            Some(Stored::Difference(difference)) => difference,
            Some(Stored::Whole(base)) => return Ok(Some((base, None))),
            None => return Ok(None),
        };
        Ok(match self.read(difference.base).await? {
            Some(Stored::Whole(base)) if base.checksum == difference.base_checksum => {
                Some((Base { spent: difference.spent, ..base }, Some(difference)))
            }
            _ => None,
        })
    }

    pub async fn get(&self, id: CutId) -> Result<Option<Cut>, StateError> {
        let Some((base, difference)) = self.resolve(id).await? else { return Ok(None) };
        let mut versions = base.cut.versions;
        for (target, version) in difference.into_iter().flat_map(|it| it.changes) {
            match version {
                Some(version) => versions.insert(target, version),
                None => versions.remove(&target),
            };
        }
        Ok(Some(Cut { id, versions }))
    }

    pub async fn put(&self, cut: &Cut) -> Result<(), StateError> {
        let (mut cached, name) = (self.base.lock().await, cut.id.name());
        let mut base = cached.take();
        if cut.versions.len() <= MOST_TABLES_WHOLE {
            return self.backend.put(self.kind, &name, envelope::seal(cut)).await;
        }
        if base.is_none()
            && let Some(newest) = self.list().await?.pop()
        {
            // One that cannot be read only makes this cut a new base.
            base = self.resolve(newest).await.ok().flatten().map(|(base, _)| base);
        }
        let (body, base) = match base.and_then(|base| Some((base.difference_to(cut)?, base))) {
            Some((difference, base)) => (
                envelope::seal_as(DIFFERENCE_FORMAT, &difference),
                Base { spent: difference.spent, ..base },
            ),
            None => {
                let body = envelope::seal(cut);
                let base = Base::new(cut.clone(), body.as_bytes());
                (body, base)
            }
        };
        self.backend.put(self.kind, &name, body).await?;
        *cached = Some(base);
        Ok(())
    }

    /// Drops what is remembered of the log, which another writer may have added to or expired.
    pub async fn forget_base(&self) {
        *self.base.lock().await = None;
    }

    pub(crate) async fn delete(&self, ids: &[CutId]) -> Result<(), StateError> {
        self.backend.delete(self.kind, &Vec::from_iter(ids.iter().map(CutId::name))).await
    }

    /// Deletes the cuts that were no longer the newest at `time`, in microseconds since 1970.
    pub async fn expire(&self, time: i64) -> Result<(), StateError> {
        let mut expired = self.list().await?;
        expired.truncate(expired.iter().take_while(|id| id.time < time).count());
        let Some(current) = expired.pop().filter(|_| !expired.is_empty()) else { return Ok(()) };
        if let Ok(Some(Stored::Difference(difference))) = self.read(current).await {
            expired.retain(|&id| id != difference.base);
        }
        self.delete(&expired).await
    }

    /// Tells those who wait for a cut of one.
    pub async fn announce(&self, announcement: &Announcement) -> Result<(), StateError> {
        self.backend.put(self.kind, ANNOUNCED, envelope::seal(announcement)).await
    }

    /// What [`CutLog::announce`] was last given.
    pub async fn announced(&self) -> Result<Option<Announcement>, StateError> {
        let body = self.backend.get(self.kind, ANNOUNCED).await?;
        body.map(|body| envelope::open(&body, &record_name(self.kind, ANNOUNCED))).transpose()
    }
}

#[cfg(test)]
mod tests {
    use waldelta_storage::{Folder, LakeSettings};

    use super::*;
    use crate::lake::InLake;

    /// Of 40 tables, of which the one numbered `missing` is left out. The first has `lsn` as its version.
    fn cut(lsn: u64, missing: u64) -> Cut {
        let version =
            |n: u64| (format!("s/t{n}").try_into().unwrap(), if n == 0 { lsn } else { 0 });
        let id = CutId { epoch: 1, lsn: Lsn(lsn), time: lsn as i64 };
        Cut { id, versions: (0..40).filter(|&n| n != missing).map(version).collect() }
    }

    fn log(directory: &tempfile::TempDir) -> CutLog {
        let url = directory.path().display().to_string();
        let lake = Folder::open(&LakeSettings { url, ..Default::default() }).unwrap();
        CutLog::new(Arc::new(InLake::new(&lake, "p")), "cuts")
    }

    #[tokio::test]
    async fn cuts_read_back_whole_across_restarts_and_expiry() {
        let (directory, mut whole) = (tempfile::tempdir().unwrap(), 0);
        for lsn in 1..=60 {
            log(&directory).put(&cut(lsn, 1 + lsn / 25)).await.unwrap();
            let stored = log(&directory).read(cut(lsn, 0).id).await.unwrap();
            whole += usize::from(matches!(stored, Some(Stored::Whole(_))));
        }
        assert!((2..=4).contains(&whole), "{whole}");

        let log = log(&directory);
        log.expire(46).await.unwrap();
        assert_eq!(log.list().await.unwrap().len(), 17, "those from 45 on, and the base of 45");
        for expected in (45..=60).map(|lsn| cut(lsn, 1 + lsn / 25)) {
            assert_eq!(log.get(expected.id).await.unwrap().unwrap().versions, expected.versions);
        }
    }

    #[tokio::test]
    async fn a_cut_whose_base_was_overwritten_is_gone_and_not_wrong() {
        let directory = tempfile::tempdir().unwrap();
        let log = log(&directory);
        for cut in [cut(1, 5), cut(2, 5), cut(1, 6)] {
            log.put(&cut).await.unwrap();
        }
        assert!(log.get(cut(2, 5).id).await.unwrap().is_none());
    }
}
