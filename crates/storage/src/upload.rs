use std::io;
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::StorageError;
use crate::recent::RecentWrites;

/// Above S3's minimum, and the same for all parts but the last, as some compatible stores demand.
const PART_BYTES: usize = 8 << 20;

/// A file that is written in order from a blocking thread: one request if it is small, and
/// otherwise in parts, each sent while the next is filled. It appears whole or not at all.
pub struct Upload {
    store: Arc<dyn ObjectStore>,
    recent: Option<Arc<RecentWrites>>,
    path: Path,
    location: String,
    runtime: Handle,
    buffer: Vec<u8>,
    multipart: Option<Box<dyn MultipartUpload>>,
    sending: Option<JoinHandle<object_store::Result<()>>>,
    written: u64,
}

impl Upload {
    pub(crate) fn new(
        store: Arc<dyn ObjectStore>,
        recent: Option<Arc<RecentWrites>>,
        path: Path,
        location: String,
    ) -> Self {
        let (runtime, buffer) = (Handle::current(), Vec::new());
        Self {
            store,
            recent,
            path,
            location,
            runtime,
            buffer,
            multipart: None,
            sending: None,
            written: 0,
        }
    }

    /// Call once, after the last write. Returns the file's size.
    pub fn finish(&mut self) -> Result<u64, StorageError> {
        let finished = self.runtime.clone().block_on(async {
            if self.multipart.is_none() {
                let whole = Bytes::from(std::mem::take(&mut self.buffer));
                self.store.put(&self.path, whole.clone().into()).await?;
                if let Some(recent) = &self.recent {
                    recent.note(&self.path, &whole).await;
                }
                return Ok(());
            }
            if !self.buffer.is_empty() {
                self.send_part().await?;
            }
            self.await_part().await?;
            if let Some(multipart) = &mut self.multipart {
                multipart.complete().await?;
            }
            self.multipart = None;
            Ok(())
        });
        finished.map(|()| self.written).map_err(|error| self.failed(&error))
    }

    async fn await_part(&mut self) -> object_store::Result<()> {
        match self.sending.take() {
            Some(part) => part.await?,
            None => Ok(()),
        }
    }

    async fn send_part(&mut self) -> object_store::Result<()> {
        self.await_part().await?;
        let multipart = match self.multipart.take() {
            Some(started) => started,
            None => self.store.put_multipart(&self.path).await?,
        };
        let part = std::mem::take(&mut self.buffer);
        self.sending = Some(tokio::spawn(self.multipart.insert(multipart).put_part(part.into())));
        Ok(())
    }

    fn failed(&self, error: &object_store::Error) -> StorageError {
        StorageError::writing(self.location.clone(), error)
    }
}

impl io::Write for Upload {
    /// A failure carries a [`StorageError`].
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == PART_BYTES {
            let sent = self.runtime.clone().block_on(self.send_part());
            sent.map_err(|error| io::Error::other(self.failed(&error)))?;
            self.buffer.reserve_exact(PART_BYTES);
        }
        let taken = bytes.len().min(PART_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        self.written += taken as u64;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut multipart) = self.multipart.take() {
            self.runtime.spawn(async move { multipart.abort().await });
        }
    }
}
