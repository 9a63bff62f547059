//! Records of a kind that another crate defines.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::{Backend, record_name};
use crate::{StateError, envelope};

/// Records of one type, by id. The last write of an id wins.
pub struct Shelf<T> {
    backend: Arc<dyn Backend>,
    kind: &'static str,
    record: PhantomData<fn(T) -> T>,
}

impl<T: Serialize + DeserializeOwned> Shelf<T> {
    pub(crate) fn new(backend: Arc<dyn Backend>, kind: &'static str) -> Self {
        Self { backend, kind, record: PhantomData }
    }

    /// A damaged record is passed over, and one of a newer format is refused.
    pub async fn all(&self) -> Result<BTreeMap<String, T>, StateError> {
        let mut all = BTreeMap::new();
        for (id, body) in self.backend.get_all(self.kind).await? {
            match envelope::open(&body, &record_name(self.kind, &id)) {
                Ok(record) => drop(all.insert(id, record)),
                Err(error @ StateError::Newer { .. }) => return Err(error),
                Err(error) => tracing::warn!("ignoring a record: {error}"),
            }
        }
        Ok(all)
    }

    pub async fn put(&self, id: &str, record: &T) -> Result<(), StateError> {
        self.backend.put(self.kind, id, envelope::seal(record)).await
    }

    pub async fn delete(&self, ids: &[String]) -> Result<(), StateError> {
        if ids.is_empty() { Ok(()) } else { self.backend.delete(self.kind, ids).await }
    }
}
