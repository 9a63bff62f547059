//! A store whose listings are what the Delta kernel takes them for: in order, and able to start at
//! an offset. A local disk and an S3 directory bucket list in no order. From an offset, a directory
//! bucket refuses to list, and OneLake lists nothing.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

#[derive(Debug)]
pub(crate) struct KernelStore {
    pub(crate) store: Arc<dyn ObjectStore>,
    /// Copies of some of its files, which are read instead.
    pub(crate) memory: Option<Arc<dyn ObjectStore>>,
}

impl fmt::Display for KernelStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

fn in_order(
    listing: impl Future<Output = Result<Vec<ObjectMeta>>> + Send + 'static,
) -> BoxStream<'static, Result<ObjectMeta>> {
    let sorted = listing.map_ok(|mut all| {
        all.sort_by(|a, b| a.location.cmp(&b.location));
        stream::iter(all).map(Ok)
    });
    sorted.try_flatten_stream().boxed()
}

#[async_trait]
impl ObjectStore for KernelStore {
    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        in_order(self.store.list(prefix).try_collect())
    }

    /// A table's log is never empty past the offsets that the kernel gives, so a store that can list
    /// from an offset is asked only once.
    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, prefix, offset) = (self.store.clone(), prefix.cloned(), offset.clone());
        in_order(async move {
            let from_offset = store.list_with_offset(prefix.as_ref(), &offset).try_collect().await;
            let mut all: Vec<ObjectMeta> = from_offset.unwrap_or_default();
            if all.is_empty() {
                all = store.list(prefix.as_ref()).try_collect().await?;
            }
            all.retain(|object| object.location > offset);
            Ok(all)
        })
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn put_opts(
        &self,
        at: &Path,
        payload: PutPayload,
        opts: PutOptions,
    ) -> Result<PutResult> {
        self.store.put_opts(at, payload, opts).await
    }

    async fn put_multipart_opts(
        &self,
        at: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.store.put_multipart_opts(at, options).await
    }

    async fn get_opts(&self, at: &Path, options: GetOptions) -> Result<GetResult> {
        if let Some(memory) = &self.memory
            && let Ok(remembered) = memory.get_opts(at, options.clone()).await
        {
            return Ok(remembered);
        }
        self.store.get_opts(at, options).await
    }

    async fn get_ranges(&self, at: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.store.get_ranges(at, ranges).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.copy_opts(from, to, options).await
    }
}
