//! Says where a table lies and who writes it, and keeps vacuum away from its uncommitted files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::{Lsn, Target};
use waldelta_storage::Folder;

use crate::cache_budget::RowCache;
use crate::error::WriterError;

/// The pipeline that writes, and its settings that all its tables share.
#[derive(Clone, Debug)]
pub struct Owner {
    /// Marks tables as this pipeline's, and keys the index's hash.
    pub pipeline: Uuid,
    pub name: String,
    pub lineage: Lineage,
    /// Where the present timeline left the one before it.
    pub forked_at: Option<Lsn>,
    pub cache_dir: PathBuf,
    pub retention: Duration,
    /// Decoded bytes in one row group, which is the most that reading a file holds at a time.
    pub row_group_bytes: usize,
    pub activity: Arc<Activity>,
}

impl Owner {
    pub(crate) fn row_cache_folder(&self) -> PathBuf {
        self.cache_dir.join(format!("{}.rows", self.pipeline))
    }
}

/// What a process's writers let others see of their work.
#[derive(Debug, Default)]
pub struct Activity {
    /// Goes up with each few rows that are read or written.
    pub steps: AtomicU64,
    /// The size of all lookups. Their files have no name, so listing the cache does not show them.
    pub lookup_bytes: AtomicU64,
}

/// The history of the source that a writer follows. A later one compares greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lineage {
    pub epoch: u32,
    pub timeline: u32,
}

/// Where one Delta table lies. Everything in a process that writes to the table must share one of
/// these, since it tells vacuum which files are still to be committed.
#[derive(Clone)]
pub struct Destination {
    pub(crate) owner: Arc<Owner>,
    pub(crate) folder: Folder,
    pub(crate) cache: Arc<Path>,
    /// Where its entries of the row cache lie.
    pub(crate) cached_rows: Arc<Path>,
    row_cache: Option<Arc<RowCache>>,
    staged: Arc<Mutex<HashSet<String>>>,
    /// Whether the log has said that the table has too many partitions.
    pub(crate) has_warned: Arc<AtomicBool>,
}

impl Destination {
    pub fn new(owner: Arc<Owner>, lake: &Folder, target: &Target) -> Self {
        let cache = owner.cache_dir.join(owner.pipeline.to_string()).join(target.as_str()).into();
        let cached_rows = owner.row_cache_folder().join(target.as_str()).into();
        let (folder, (row_cache, staged, has_warned)) =
            (lake.child(target.as_str()), Default::default());
        Self { owner, folder, cache, cached_rows, row_cache, staged, has_warned }
    }

    pub fn with_row_cache(self, row_cache: Arc<RowCache>) -> Self {
        Self { row_cache: Some(row_cache), ..self }
    }

    /// Deletes what this machine has cached of a table that is no longer written.
    pub fn delete_cache(&self) {
        for folder in [&self.cache, &self.cached_rows] {
            let _ = std::fs::remove_dir_all(folder);
        }
    }

    pub(crate) fn row_cache(&self) -> Option<&RowCache> {
        self.row_cache.as_deref().filter(|cache| cache.is_on())
    }

    /// For an open writer's reads of what it has just written, which then need no request.
    pub(crate) fn remembering(&self) -> Self {
        Self { folder: self.folder.remembering(), ..self.clone() }
    }

    pub(crate) fn note_progress(&self) {
        self.owner.activity.steps.fetch_add(1, Relaxed);
    }

    pub(crate) fn cache_error(&self, error: &std::io::Error) -> WriterError {
        WriterError::Cache { path: self.cache.to_path_buf(), reason: error.to_string() }
    }

    /// The names of the files that are reserved.
    pub(crate) fn staged(&self) -> MutexGuard<'_, HashSet<String>> {
        self.staged.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call before the file is created.
    pub(crate) fn reserve(&self, name: String) -> Reservation {
        self.staged().insert(name.clone());
        Reservation { name, destination: self.clone() }
    }
}

/// Keeps vacuum away from a file until it is committed or given up.
pub(crate) struct Reservation {
    pub(crate) name: String,
    destination: Destination,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.destination.staged().remove(&self.name);
    }
}
