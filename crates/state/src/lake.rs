//! State under `_waldelta/<name>/` in the lake.
//!
//! Each revision of the checkpoint is a numbered file, written put-if-absent, which is the one
//! conditional write that every store has. Old files are deleted, so a writer that slept could
//! take a freed number: a swap therefore counts only if its file is then the highest.

use std::time::Duration;

use async_trait::async_trait;
use waldelta_storage::{Entry, Folder, PutOutcome};

use crate::store::Backend;
use crate::{Revision, StateError};

/// Old revisions go in one request once there are this many.
const CLEAN_AT: usize = 12;
const KEEP: usize = 3;
const UNFINISHED_FOR: Duration = Duration::from_secs(3600);

pub(crate) struct InLake {
    checkpoints: Folder,
    records: Folder,
}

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
        Self { checkpoints: folder.child("checkpoint"), records: folder }
    }
}

#[async_trait]
impl Backend for InLake {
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
        let listed = self.records.child(kind).list().await?;
        let mut ids: Vec<_> = listed
            .iter()
            .filter_map(|entry| entry.name.strip_suffix(".json"))
            .map(String::from)
            .collect();
        ids.sort();
        Ok(ids)
    }

    async fn get(&self, kind: &str, id: &str) -> Result<Option<Vec<u8>>, StateError> {
        Ok(self.records.get(&format!("{kind}/{id}.json")).await?.map(Vec::from))
    }

    async fn put(&self, kind: &str, id: &str, body: String) -> Result<(), StateError> {
        Ok(self.records.put(&format!("{kind}/{id}.json"), body.into()).await?)
    }

    async fn delete(&self, kind: &str, ids: &[String]) -> Result<(), StateError> {
        let names: Vec<_> = ids.iter().map(|id| format!("{kind}/{id}.json")).collect();
        Ok(self.records.delete(&names).await?)
    }
}
