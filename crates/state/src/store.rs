use async_trait::async_trait;
use uuid::Uuid;
use waldelta_storage::{Folder, StorageError};
use waldelta_wal_reader::{Address, SourceError};

use crate::lake::InLake;
use crate::postgres::InPostgres;
use crate::{Checkpoint, Request, envelope};

/// Counts a checkpoint's changes. The first is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub(crate) u64);

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error("the state database (state.url): {0}")]
    Postgres(#[from] SourceError),
    #[error("another process changed the checkpoint")]
    Superseded,
    #[error(
        "{what} is damaged: {reason}. Restore it from a backup; \"A damaged checkpoint\" in \
         docs/runbook.md has the other ways on"
    )]
    Damaged { what: String, reason: String },
    #[error("{what} has format {found}, which is newer than this release's. Upgrade waldelta")]
    Newer { what: String, found: u64 },
}

/// Stores bytes for one pipeline.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    /// Makes ready for writing. Reading works without it.
    async fn prepare(&self) -> Result<(), StateError>;
    /// With a name for it in errors.
    async fn checkpoint(&self) -> Result<Option<(Revision, Vec<u8>, String)>, StateError>;
    /// Succeeds only if `next` directly follows the stored revision.
    async fn swap(&self, next: Revision, body: String) -> Result<(), StateError>;
    async fn requests(&self) -> Result<Vec<Vec<u8>>, StateError>;
    async fn put_request(&self, id: Uuid, body: String) -> Result<(), StateError>;
    async fn delete_request(&self, id: Uuid) -> Result<(), StateError>;
}

pub struct StateStore(Box<dyn Backend>);

impl StateStore {
    pub fn in_lake(lake: &Folder, pipeline_name: &str) -> Self {
        Self(Box::new(InLake::new(lake, pipeline_name)))
    }

    pub fn in_postgres(address: Address, pipeline_name: &str) -> Self {
        Self(Box::new(InPostgres::new(address, pipeline_name)))
    }

    /// Call once before writing.
    pub async fn prepare(&self) -> Result<(), StateError> {
        self.0.prepare().await
    }

    pub async fn load(&self) -> Result<Option<(Revision, Checkpoint)>, StateError> {
        let Some((revision, body, place)) = self.0.checkpoint().await? else { return Ok(None) };
        Ok(Some((revision, envelope::open(&body, &format!("the checkpoint in {place}"))?)))
    }

    /// Compare-and-swap: `current` is what was loaded or last saved, or the default if there was
    /// none. Returns the new revision and its size.
    pub async fn save(
        &self,
        current: Revision,
        checkpoint: &Checkpoint,
    ) -> Result<(Revision, usize), StateError> {
        let (next, body) = (Revision(current.0 + 1), envelope::seal(checkpoint));
        let size = body.len();
        self.0.swap(next, body).await.map(|()| (next, size))
    }

    /// Oldest first. One that cannot be read is passed over, so that it stops no replication.
    pub async fn requests(&self) -> Result<Vec<Request>, StateError> {
        let readable = |body: Vec<u8>| {
            let opened = envelope::open::<Request>(&body, "a request");
            opened.inspect_err(|error| tracing::warn!("ignoring a request: {error}")).ok()
        };
        let mut requests: Vec<_> =
            self.0.requests().await?.into_iter().filter_map(readable).collect();
        requests.sort_by_key(|request| request.made_at);
        Ok(requests)
    }

    pub async fn put_request(&self, request: &Request) -> Result<(), StateError> {
        self.0.put_request(request.id, envelope::seal(request)).await
    }

    pub async fn delete_request(&self, id: Uuid) -> Result<(), StateError> {
        self.0.delete_request(id).await
    }
}

#[cfg(test)]
mod conformance {
    //! What every backend must do. `make test` gives it a Postgres through the variable below.

    use super::*;

    async fn check(open: impl Fn(&str) -> StateStore) {
        let name = Uuid::new_v4().simple().to_string();
        let (one, two, other) = (open(&name).0, open(&name).0, open(&format!("{name}x")).0);
        assert!(one.checkpoint().await.unwrap().is_none());
        assert!(one.requests().await.unwrap().is_empty());
        let (first, second) = tokio::join!(one.prepare(), two.prepare());
        first.and(second).unwrap();

        // Of two writers that race, at most one is told that it won, and its bytes are the stored ones.
        for revision in (1..40).map(Revision) {
            let (a, b) = (format!("a{revision:?}"), format!("b{revision:?}"));
            let winner =
                match tokio::join!(one.swap(revision, a.clone()), two.swap(revision, b.clone())) {
                    (Ok(()), Err(StateError::Superseded)) => a,
                    (Err(StateError::Superseded), Ok(())) => b,
                    outcome => panic!("{outcome:?}"),
                };
            let (stored, body, _) = two.checkpoint().await.unwrap().unwrap();
            assert_eq!((stored, body), (revision, winner.into_bytes()));
        }

        // A writer that slept cannot come back, even where its revision was cleaned away.
        for stale in [1, 2, 39] {
            assert!(matches!(
                one.swap(Revision(stale), "stale".into()).await,
                Err(StateError::Superseded)
            ));
            assert_eq!(two.checkpoint().await.unwrap().unwrap().0, Revision(39));
        }

        let id = Uuid::new_v4();
        one.put_request(id, "asked".into()).await.unwrap();
        two.put_request(id, "answered".into()).await.unwrap();
        assert_eq!(one.requests().await.unwrap(), [b"answered"]);
        assert!(
            other.checkpoint().await.unwrap().is_none()
                && other.requests().await.unwrap().is_empty()
        );
        for _ in 0..2 {
            two.delete_request(id).await.unwrap();
        }
        assert!(one.requests().await.unwrap().is_empty());
    }

    #[tokio::test]
    async fn the_lake_conforms() {
        let directory = tempfile::tempdir().unwrap();
        let url = directory.path().display().to_string();
        let lake =
            Folder::open(&waldelta_storage::LakeSettings { url, ..Default::default() }).unwrap();
        check(|name| StateStore::in_lake(&lake, name)).await;
    }

    #[tokio::test]
    async fn postgres_conforms() {
        let url = std::env::var("TEST_POSTGRES_URL")
            .expect("run this through `make test` or `make unit`");
        check(|name| StateStore::in_postgres(Address::parse(&url, None).unwrap(), name)).await;
    }
}
