//! Which process refreshes a shard's tables.
//!
//! The lease only spares work. Two processes that both think they have it do no harm, because each Delta
//! commit is written put-if-absent, and is right for the input versions that it records.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use uuid::Uuid;
use waldelta_model::Shard;
use waldelta_state::Shelf;
use waldelta_writer::WriterError;

use super::records::{Holder, Records};
use crate::engine::{Shared, now_micros};
use crate::error::Result;

const LASTS: i64 = 15_000_000;
const RENEW_AFTER: i64 = 4_000_000;
const RELEASE_WITHIN: Duration = Duration::from_secs(3);

/// Tells work on other threads whether the lease still holds.
#[derive(Clone, Default)]
pub(super) struct Tenure(Arc<AtomicI64>);

impl Tenure {
    pub(super) fn holds(&self) -> bool {
        now_micros() < self.0.load(Relaxed)
    }
}

pub(super) struct Lease {
    shared: Arc<Shared>,
    holders: Shelf<Holder>,
    shard: Option<Shard>,
    process: Uuid,
    lock: Option<(File, Uuid)>,
    /// Once set, a holder with the same cache id is alive, on a copy of the cache.
    has_held: bool,
    pub(super) tenure: Tenure,
}

fn overlap(one: Option<Shard>, two: Option<Shard>) -> bool {
    one.zip(two).is_none_or(|(one, two)| one.count != two.count || one.number == two.number)
}

impl Lease {
    pub(super) fn new(shared: Arc<Shared>, shard: Option<Shard>) -> Self {
        let holders = Records::new(&shared.state).leases;
        Self {
            shared,
            holders,
            shard,
            process: Uuid::new_v4(),
            lock: None,
            has_held: false,
            tenure: Tenure::default(),
        }
    }

    pub(super) fn id(&self) -> String {
        self.shard.map_or("all".into(), |shard| format!("{}-of-{}", shard.number, shard.count))
    }

    /// None if another process has the file locked.
    fn lock(&self) -> std::io::Result<Option<(File, Uuid)>> {
        std::fs::create_dir_all(&self.shared.directory)?;
        let path = self.shared.directory.join(format!("{}.lock", self.id()));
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
    pub(super) async fn take(&mut self) -> Result<bool> {
        if now_micros() < self.tenure.0.load(Relaxed) - LASTS + RENEW_AFTER {
            return Ok(true);
        }
        if self.lock.is_none() {
            let path = self.shared.directory.clone();
            self.lock = self
                .lock()
                .map_err(|error| WriterError::Cache { path, reason: error.to_string() })?;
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
            self.shared.state.prepare().await?;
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
    pub(super) async fn release(self) {
        if self.tenure.holds() {
            self.end();
            let _ = tokio::time::timeout(RELEASE_WITHIN, self.holders.delete(&[self.id()])).await;
        }
    }
}
