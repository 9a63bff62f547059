//! The small files that this process has just written to an object store.
//!
//! Compaction and Delta checkpoints soon read them back, and each read would be a request that the store
//! charges for. Only a [`crate::Folder::remembering`] looks here, so all else still sees the store's damage.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::sync::Mutex;

const LARGEST_FILE: usize = 256 << 10;
const MOST_BYTES: usize = 16 << 20;
/// About what keeping a file takes besides its bytes.
const BYTES_PER_FILE: usize = 512;

#[derive(Default)]
pub(crate) struct RecentWrites {
    pub(crate) files: Arc<InMemory>,
    /// The files with their sizes, oldest first, and the sum of those.
    queue: Mutex<(VecDeque<(Path, usize)>, usize)>,
}

impl RecentWrites {
    /// Call once the store is known to have these bytes.
    pub(crate) async fn note(&self, path: &Path, bytes: &[u8]) {
        if bytes.len() > LARGEST_FILE {
            return;
        }
        let ((queue, total), size) = (&mut *self.queue.lock().await, bytes.len() + BYTES_PER_FILE);
        queue.push_back((path.clone(), size));
        *total += size;
        let _ = self.files.put(path, Bytes::copy_from_slice(bytes).into()).await;
        while let Some((oldest, size)) = queue.pop_front_if(|_| *total > MOST_BYTES) {
            *total -= size;
            let _ = self.files.delete(&oldest).await;
        }
    }

    pub(crate) async fn forget(&self, folder: &Path) {
        let paths = self.files.list(Some(folder)).map_ok(|file| file.location);
        self.files.delete_stream(paths.boxed()).count().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_keeps_the_newest_small_files_until_their_folder_is_forgotten() {
        let recent = RecentWrites::default();
        for number in 0..100 {
            recent.note(&format!("{}/{number}", number % 2).into(), &[0; LARGEST_FILE]).await;
        }
        recent.note(&"1/large".into(), &[0; LARGEST_FILE + 1]).await;
        recent.forget(&"0".into()).await;
        for (path, expected) in
            [("1/99", true), ("1/1", false), ("0/98", false), ("1/large", false)]
        {
            assert_eq!(recent.files.head(&path.into()).await.is_ok(), expected, "{path}");
        }
    }
}
