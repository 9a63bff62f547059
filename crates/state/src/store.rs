use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use uuid::Uuid;
use waldelta_model::Target;
use waldelta_storage::{Folder, StorageError};
use waldelta_wal_reader::{Address, SourceError};

use crate::lake::InLake;
use crate::postgres::InPostgres;
use crate::{Checkpoint, Consumer, Cut, CutId, Request, Verification, envelope};

const REQUESTS: &str = "requests";
const CUTS: &str = "cuts";
const VERIFICATIONS: &str = "verifications";
const CONSUMERS: &str = "consumers";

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
    /// Whether [`Backend::prepare`] would be allowed. It changes nothing.
    async fn may_prepare(&self) -> Result<(), StateError> {
        Ok(())
    }
    /// With a name for it in errors.
    async fn checkpoint(&self) -> Result<Option<(Revision, Vec<u8>, String)>, StateError>;
    /// Succeeds only if `next` directly follows the stored revision.
    async fn swap(&self, next: Revision, body: String) -> Result<(), StateError>;
    /// The ids of one kind of record, in byte order.
    async fn list(&self, kind: &str) -> Result<Vec<String>, StateError>;
    async fn get(&self, kind: &str, id: &str) -> Result<Option<Vec<u8>>, StateError>;
    /// One kind of record, by id.
    async fn get_all(&self, kind: &str) -> Result<BTreeMap<String, Vec<u8>>, StateError>;
    async fn put(&self, kind: &str, id: &str, body: String) -> Result<(), StateError>;
    async fn delete(&self, kind: &str, ids: &[String]) -> Result<(), StateError>;
}

fn open_record<T: DeserializeOwned>(kind: &str, id: &str, body: &[u8]) -> Result<T, StateError> {
    envelope::open(body, &format!("the record {kind}/{id}"))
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

    /// Whether [`StateStore::prepare`] would be allowed. It changes nothing.
    pub async fn may_prepare(&self) -> Result<(), StateError> {
        self.0.may_prepare().await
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
        let (next, body) =
            (Revision(current.0 + 1), envelope::seal_as(checkpoint.format(), checkpoint));
        let size = body.len();
        self.0.swap(next, body).await.map(|()| (next, size))
    }

    async fn record<T: DeserializeOwned>(
        &self,
        kind: &str,
        id: &str,
    ) -> Result<Option<T>, StateError> {
        let body = self.0.get(kind, id).await?;
        body.map(|body| open_record(kind, id, &body)).transpose()
    }

    /// One that cannot be read is passed over, so that it stops nothing else.
    async fn records<T: DeserializeOwned>(&self, kind: &str) -> Result<Vec<T>, StateError> {
        let open = |(id, body): (String, Vec<u8>)| {
            open_record(kind, &id, &body)
                .inspect_err(|error| tracing::warn!("ignoring a record: {error}"))
                .ok()
        };
        Ok(self.0.get_all(kind).await?.into_iter().filter_map(open).collect())
    }

    /// Oldest first.
    pub async fn requests(&self) -> Result<Vec<Request>, StateError> {
        let mut requests: Vec<Request> = self.records(REQUESTS).await?;
        requests.sort_by_key(|request| request.made_at);
        Ok(requests)
    }

    pub async fn put_request(&self, request: &Request) -> Result<(), StateError> {
        self.0.put(REQUESTS, &request.id.to_string(), envelope::seal(request)).await
    }

    pub async fn delete_request(&self, id: Uuid) -> Result<(), StateError> {
        self.0.delete(REQUESTS, &[id.to_string()]).await
    }

    /// Oldest first.
    pub async fn cuts(&self) -> Result<Vec<CutId>, StateError> {
        Ok(self.0.list(CUTS).await?.iter().filter_map(|name| CutId::from_name(name)).collect())
    }

    pub async fn cut(&self, id: CutId) -> Result<Option<Cut>, StateError> {
        self.record(CUTS, &id.name()).await
    }

    pub async fn put_cut(&self, cut: &Cut) -> Result<(), StateError> {
        self.0.put(CUTS, &cut.id.name(), envelope::seal(cut)).await
    }

    pub async fn delete_cuts(&self, ids: &[CutId]) -> Result<(), StateError> {
        self.0.delete(CUTS, &ids.iter().map(CutId::name).collect::<Vec<_>>()).await
    }

    pub async fn verifications(&self) -> Result<Vec<Verification>, StateError> {
        self.records(VERIFICATIONS).await
    }

    pub async fn put_verification(&self, result: &Verification) -> Result<(), StateError> {
        self.0
            .put(VERIFICATIONS, &result.target.as_str().replace('/', "+"), envelope::seal(result))
            .await
    }

    pub async fn consumers(&self) -> Result<Vec<Consumer>, StateError> {
        self.records(CONSUMERS).await
    }

    pub async fn consumer(
        &self,
        target: &Target,
        name: &str,
    ) -> Result<Option<Consumer>, StateError> {
        self.record(CONSUMERS, &Consumer::id(target, name)).await
    }

    pub async fn put_consumer(&self, consumer: &Consumer) -> Result<(), StateError> {
        self.0
            .put(
                CONSUMERS,
                &Consumer::id(&consumer.target, &consumer.name),
                envelope::seal(consumer),
            )
            .await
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
        assert!(one.list(REQUESTS).await.unwrap().is_empty());
        assert!(one.get_all(REQUESTS).await.unwrap().is_empty());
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

        for (id, body) in [("b", "asked"), ("a+B", "other"), ("b", "answered")] {
            one.put(REQUESTS, id, body.into()).await.unwrap();
            assert_eq!(two.get_all(REQUESTS).await.unwrap()[id], body.as_bytes());
        }
        assert_eq!(two.list(REQUESTS).await.unwrap(), ["a+B", "b"]);
        assert_eq!(two.get(REQUESTS, "b").await.unwrap().unwrap(), b"answered");
        assert!(
            two.list(CUTS).await.unwrap().is_empty() && two.get(CUTS, "b").await.unwrap().is_none()
        );
        assert!(
            other.checkpoint().await.unwrap().is_none()
                && other.list(REQUESTS).await.unwrap().is_empty()
        );
        for _ in 0..2 {
            two.delete(REQUESTS, &["b".into()]).await.unwrap();
        }
        assert_eq!(one.list(REQUESTS).await.unwrap(), ["a+B"]);
        assert_eq!(two.get_all(REQUESTS).await.unwrap(), [("a+B".into(), "other".into())].into());
        assert!(
            two.get_all(CUTS).await.unwrap().is_empty()
                && other.get_all(REQUESTS).await.unwrap().is_empty()
        );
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
