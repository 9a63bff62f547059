//! Which process writes a shard's tables, where no replication slot decides that.
//!
//! The lease only spares work. Two processes that both think they have it do no harm, because each Delta
//! commit is written put-if-absent, and is right for the offsets that it records.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::Shard;

use crate::{Shelf, StateError, StateStore};

const LASTS: i64 = 15_000_000;
const RENEW_AFTER: i64 = 4_000_000;
const RELEASE_WITHIN: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error(transparent)]
    State(#[from] StateError),
    #[error("cannot use the cache at {}: {reason}. Free some space, or change cache_dir", path.display())]
    Cache { path: PathBuf, reason: String },
}

#[derive(Serialize, Deserialize)]
struct Holder {
    shard: Option<Shard>,
    process: Uuid,
    /// The id in the file that the holder keeps locked. Whoever can lock that file knows that it has ended.
    cache: Uuid,
    /// In microseconds since 1970.
    until: i64,
}

fn now_micros() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as i64)
}

/// Tells work on other threads whether the lease still holds.
#[derive(Clone, Default)]
pub struct Tenure(Arc<AtomicI64>);

impl Tenure {
    pub fn holds(&self) -> bool {
        now_micros() < self.0.load(Relaxed)
    }
}

pub struct Lease {
    state: Arc<StateStore>,
    directory: PathBuf,
    holders: Shelf<Holder>,
    shard: Option<Shard>,
    process: Uuid,
    lock: Option<(File, Uuid)>,
    /// Once set, a holder with the same cache id is alive, on a copy of the cache.
    has_held: bool,
    pub tenure: Tenure,
}

fn overlap(one: Option<Shard>, two: Option<Shard>) -> bool {
    one.zip(two).is_none_or(|(one, two)| one.count != two.count || one.number == two.number)
}

impl Lease {
    /// `kind` names what is leased, and `directory` is its own folder in the cache.
    pub fn new(
        state: Arc<StateStore>,
        kind: &'static str,
        directory: PathBuf,
        shard: Option<Shard>,
    ) -> Self {
        let holders = state.shelf(kind);
        Self {
            state,
            directory,
            holders,
            shard,
            process: Uuid::new_v4(),
            lock: None,
            has_held: false,
            tenure: Tenure::default(),
        }
    }

    /// Whether any process has a lease of this kind.
    pub async fn is_held(state: &StateStore, kind: &'static str) -> Result<bool, StateError> {
        Ok(state.shelf::<Holder>(kind).all().await?.values().any(|it| it.until > now_micros()))
    }

    pub fn id(&self) -> String {
        self.shard.map_or("all".into(), |shard| format!("{}-of-{}", shard.number, shard.count))
    }

    /// None if another process has the file locked.
    fn lock(&self) -> std::io::Result<Option<(File, Uuid)>> {
        std::fs::create_dir_all(&self.directory)?;
        let path = self.directory.join(format!("{}.lock", self.id()));
        let (mut file, mut bytes) =
            (File::options().read(true).append(true).create(true).open(path)?, Vec::new());
        if file.try_lock().is_err() {
            return Ok(None);
        }
        file.read_to_end(&mut bytes)?;
        let id = Uuid::from_slice(&bytes).unwrap_or_else(|_| Uuid::new_v4());
        if bytes != id.as_bytes() {
            file.set_len(0)?;
            file.write_all(id.as_bytes())?;
        }
        Ok(Some((file, id)))
    }

    /// Takes or renews the lease. Returns whether this process has it.
    pub async fn take(&mut self) -> Result<bool, LeaseError> {
        if now_micros() < self.tenure.0.load(Relaxed) - LASTS + RENEW_AFTER {
            return Ok(true);
        }
        if self.lock.is_none() {
            let path = self.directory.clone();
            self.lock = self
                .lock()
                .map_err(|error| LeaseError::Cache { path, reason: error.to_string() })?;
        }
        let Some(&(_, cache)) = self.lock.as_ref() else { return Ok(false) };
        let is_rival = |other: &Holder| {
            let has_ended = other.until < now_micros() || other.cache == cache && !self.has_held;
            other.process != self.process && overlap(other.shard, self.shard) && !has_ended
        };
        if self.holders.all().await?.values().any(is_rival) {
            (self.lock, self.tenure) = (None, self.end());
            return Ok(false);
        }
        if !self.has_held {
            self.state.prepare().await?;
        }
        let until = now_micros() + LASTS;
        self.holders
            .put(&self.id(), &Holder { shard: self.shard, process: self.process, cache, until })
            .await?;
        self.tenure.0.store(until, Relaxed);
        self.has_held = true;
        Ok(true)
    }

    fn end(&self) -> Tenure {
        self.tenure.0.store(0, Relaxed);
        Tenure::default()
    }

    /// If this fails, the lease runs out by itself.
    pub async fn release(self) {
        if self.tenure.holds() {
            self.end();
            let _ = tokio::time::timeout(RELEASE_WITHIN, self.holders.delete(&[self.id()])).await;
        }
    }
}
