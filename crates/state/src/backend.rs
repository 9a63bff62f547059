//! What the lake and Postgres both offer for keeping state.

use std::collections::BTreeMap;

use std::sync::Arc;

use async_trait::async_trait;

use crate::StateError;

/// Counts a checkpoint's changes. The first is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub(crate) u64);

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
    /// The states of all pipelines that keep theirs in the same place.
    async fn neighbours(&self) -> Result<Vec<Arc<dyn Backend>>, StateError>;
    /// The ids of one kind of record, in byte order.
    async fn list(&self, kind: &str) -> Result<Vec<String>, StateError>;
    async fn get(&self, kind: &str, id: &str) -> Result<Option<Vec<u8>>, StateError>;
    /// One kind of record, by id.
    async fn get_all(&self, kind: &str) -> Result<BTreeMap<String, Vec<u8>>, StateError>;
    async fn put(&self, kind: &str, id: &str, body: String) -> Result<(), StateError>;
    async fn delete(&self, kind: &str, ids: &[String]) -> Result<(), StateError>;
}

/// Names a record in errors.
pub(crate) fn record_name(kind: &str, id: &str) -> String {
    format!("the record {kind}/{id}")
}

#[cfg(test)]
mod conformance {
    //! What every backend must do. `make test` gives it a Postgres through the variable below.

    use uuid::Uuid;
    use waldelta_storage::Folder;
    use waldelta_wal_reader::Address;

    use super::*;
    use crate::lake::InLake;
    use crate::postgres::InPostgres;

    const REQUESTS: &str = "requests";
    const CUTS: &str = "cuts";

    async fn check<B: Backend>(open: impl Fn(&str) -> B) {
        let name = Uuid::new_v4().simple().to_string();
        let (one, two, other) = (open(&name), open(&name), open(&format!("{name}x")));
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
        check(|name| InLake::new(&lake, name)).await;
    }

    #[tokio::test]
    async fn postgres_conforms() {
        let url = std::env::var("TEST_POSTGRES_URL")
            .expect("run this through `make test` or `make unit`");
        check(|name| InPostgres::new(Address::parse(&url, None).unwrap(), name)).await;
    }
}
