//! State under `_waldelta/<name>/` in the lake.
//!
//! Each revision of the checkpoint is a numbered file, written put-if-absent, which is the one
//! conditional write that every store has. Old files are deleted, so a writer that slept could
//! take a freed number: a swap therefore counts only if its file is then the highest.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, stream};

use waldelta_storage::{Entry, Folder, PutOutcome};

use crate::backend::Backend;
use crate::{Revision, StateError};

/// Old revisions go in one request once there are this many.
const CLEAN_AT: usize = 12;
const KEEP: usize = 3;
const READS_AT_ONCE: usize = 16;
const UNFINISHED_FOR: Duration = Duration::from_secs(3600);

pub(crate) struct InLake {
    lake: Folder,
    checkpoints: Folder,
    records: Folder,
    /// By kind, the records that have been read. Each scrape asks for those of every table.
    known: Mutex<HashMap<String, Known>>,
}

/// By id: how a record was listed, and its body.
type Known = BTreeMap<String, (Entry, Vec<u8>)>;

fn file_name(revision: Revision) -> String {
    format!("{:020}.json", revision.0)
}

fn revisions(listed: &[Entry]) -> Vec<Revision> {
    let revision = |entry: &Entry| {
        Some(Revision(entry.name.strip_suffix(".json")?.parse().ok()?))
            .filter(|r| file_name(*r) == entry.name)
    };
    listed.iter().filter_map(revision).collect()
}

impl InLake {
    pub(crate) fn new(lake: &Folder, pipeline_name: &str) -> Self {
        let folder = lake.child("_waldelta").child(pipeline_name);
        Self {
            lake: lake.clone(),
            checkpoints: folder.child("checkpoint"),
            records: folder,
            known: Mutex::default(),
        }
    }

    /// By id.
    async fn listed(&self, kind: &str) -> Result<BTreeMap<String, Entry>, StateError> {
        let with_id = |entry: Entry| Some((entry.name.strip_suffix(".json")?.to_owned(), entry));
        Ok(self.records.child(kind).list().await?.into_iter().filter_map(with_id).collect())
    }

    fn with_known<T>(&self, kind: &str, work: impl FnOnce(&mut Known) -> T) -> T {
        work(
            self.known
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(kind.into())
                .or_default(),
        )
    }
}

#[async_trait]
impl Backend for InLake {
    async fn neighbours(&self) -> Result<Vec<Arc<dyn Backend>>, StateError> {
        let (_, names) = self.lake.child("_waldelta").list_all().await?;
        Ok(names.iter().map(|name| Arc::new(Self::new(&self.lake, name)) as _).collect())
    }

    async fn prepare(&self) -> Result<(), StateError> {
        Ok(())
    }

    async fn checkpoint(&self) -> Result<Option<(Revision, Vec<u8>, String)>, StateError> {
        // The newest file can be cleaned away between listing and reading, if the writer is quick.
        for _ in 0..20 {
            let Some(revision) = revisions(&self.checkpoints.list().await?).pop() else {
                return Ok(None);
            };
            let name = file_name(revision);
            if let Some(body) = self.checkpoints.get(&name).await? {
                return Ok(Some((
                    revision,
                    body.into(),
                    format!("{}/{name}", self.checkpoints.location()),
                )));
            }
        }
        Err(StateError::Superseded)
    }

    async fn swap(&self, next: Revision, body: String) -> Result<(), StateError> {
        if self.checkpoints.put_if_absent(&file_name(next), body.into()).await? == PutOutcome::Taken
        {
            return Err(StateError::Superseded);
        }
        let listed = self.checkpoints.list().await?;
        let revisions = revisions(&listed);
        if revisions.last() != Some(&next) {
            return Err(StateError::Superseded);
        }
        if revisions.len() >= CLEAN_AT {
            let stale = |entry: &&Entry| {
                entry.is_unfinished()
                    && entry.modified.elapsed().is_ok_and(|age| age > UNFINISHED_FOR)
            };
            let old =
                revisions[..revisions.len() - KEEP].iter().map(|&revision| file_name(revision));
            let names: Vec<_> =
                old.chain(listed.iter().filter(stale).map(|entry| entry.name.clone())).collect();
            if let Err(error) = self.checkpoints.delete(&names).await {
                tracing::warn!("cannot delete old checkpoints: {error}");
            }
        }
        Ok(())
    }

    async fn list(&self, kind: &str) -> Result<Vec<String>, StateError> {
        Ok(self.listed(kind).await?.into_keys().collect())
    }

    async fn get(&self, kind: &str, id: &str) -> Result<Option<Vec<u8>>, StateError> {
        Ok(self.records.get(&format!("{kind}/{id}.json")).await?.map(Vec::from))
    }

    async fn get_all(&self, kind: &str) -> Result<BTreeMap<String, Vec<u8>>, StateError> {
        let mut listed = self.listed(kind).await?;
        let mut all: BTreeMap<_, _> = self.with_known(kind, |known| {
            known.retain(|id, (entry, _)| entry.tag.is_some() && listed.get(id) == Some(entry));
            known.iter().map(|(id, (_, body))| (id.clone(), body.clone())).collect()
        });
        listed.retain(|id, _| !all.contains_key(id));
        let read =
            |(id, entry): (String, Entry)| async move { (self.get(kind, &id).await, id, entry) };
        let mut reads = stream::iter(listed).map(read).buffer_unordered(READS_AT_ONCE);
        while let Some((body, id, entry)) = reads.next().await {
            let Some(body) = body? else { continue };
            // Noted at once, so that a caller that gives up has less to wait for the next time.
            self.with_known(kind, |known| known.insert(id.clone(), (entry, body.clone())));
            all.insert(id, body);
        }
        Ok(all)
    }

    async fn put(&self, kind: &str, id: &str, body: String) -> Result<(), StateError> {
        Ok(self.records.put(&format!("{kind}/{id}.json"), body.into()).await?)
    }

    async fn delete(&self, kind: &str, ids: &[String]) -> Result<(), StateError> {
        let names: Vec<_> = ids.iter().map(|id| format!("{kind}/{id}.json")).collect();
        Ok(self.records.delete(&names).await?)
    }
}
