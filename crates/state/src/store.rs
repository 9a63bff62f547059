use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;
use waldelta_model::Target;
use waldelta_storage::Folder;
use waldelta_wal_reader::Address;

use crate::backend::{Backend, record_name};
use crate::checkpoint_store::CheckpointStore;
use crate::lake::InLake;
use crate::postgres::InPostgres;
use crate::{
    Checkpoint, Consumer, Cut, CutId, CutLog, Request, Revision, Shelf, StateError, Verification,
    envelope,
};

const REQUESTS: &str = "requests";
const CUTS: &str = "cuts";
const PARTIAL_CUTS: &str = "partial-cuts";
const VERIFICATIONS: &str = "verifications";
const CONSUMERS: &str = "consumers";

fn open_record<T: DeserializeOwned>(kind: &str, id: &str, body: &[u8]) -> Result<T, StateError> {
    envelope::open(body, &record_name(kind, id))
}

pub struct StateStore {
    backend: Arc<dyn Backend>,
    checkpoints: CheckpointStore,
    cuts: CutLog,
    partial_cuts: CutLog,
}

impl StateStore {
    fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            checkpoints: CheckpointStore::new(backend.clone()),
            cuts: CutLog::new(backend.clone(), CUTS),
            partial_cuts: CutLog::new(backend.clone(), PARTIAL_CUTS),
            backend,
        }
    }

    pub fn in_lake(lake: &Folder, pipeline_name: &str) -> Self {
        Self::new(Arc::new(InLake::new(lake, pipeline_name)))
    }

    pub fn in_postgres(address: Address, pipeline_name: &str) -> Self {
        Self::new(Arc::new(InPostgres::new(address, pipeline_name)))
    }

    /// The states of all pipelines that keep theirs in the same lake or database, this one's included.
    pub async fn neighbours(&self) -> Result<Vec<Self>, StateError> {
        Ok(self.backend.neighbours().await?.into_iter().map(Self::new).collect())
    }

    /// `kind` must be one that this crate does not use.
    pub fn shelf<T: Serialize + DeserializeOwned>(&self, kind: &'static str) -> Shelf<T> {
        Shelf::new(self.backend.clone(), kind)
    }

    /// Call once before writing.
    pub async fn prepare(&self) -> Result<(), StateError> {
        self.backend.prepare().await
    }

    /// Whether [`StateStore::prepare`] would be allowed. It changes nothing.
    pub async fn may_prepare(&self) -> Result<(), StateError> {
        self.backend.may_prepare().await
    }

    pub async fn load(&self) -> Result<Option<(Revision, Checkpoint)>, StateError> {
        self.checkpoints.load().await
    }

    /// The checkpoint with no targets, which costs the same however many it has.
    pub async fn load_head(&self) -> Result<Option<(Revision, Checkpoint)>, StateError> {
        self.checkpoints.load_head().await
    }

    /// Compare-and-swap: `current` is what was loaded or last saved, or the default if there was
    /// none. Returns the new revision and its size.
    pub async fn save(
        &self,
        current: Revision,
        checkpoint: &Checkpoint,
    ) -> Result<(Revision, usize), StateError> {
        self.checkpoints.save(current, checkpoint, None).await
    }

    /// As [`StateStore::save`], where only these targets are new, gone or other than in `current`.
    /// The size is that of what it wrote.
    pub async fn save_changes(
        &self,
        current: Revision,
        checkpoint: &Checkpoint,
        changed: &BTreeSet<Target>,
    ) -> Result<(Revision, usize), StateError> {
        self.checkpoints.save(current, checkpoint, Some(changed)).await
    }

    async fn record<T: DeserializeOwned>(
        &self,
        kind: &str,
        id: &str,
    ) -> Result<Option<T>, StateError> {
        let body = self.backend.get(kind, id).await?;
        body.map(|body| open_record(kind, id, &body)).transpose()
    }

    /// One that cannot be read is passed over, so that it stops nothing else.
    async fn records<T: DeserializeOwned>(&self, kind: &str) -> Result<Vec<T>, StateError> {
        let open = |(id, body): (String, Vec<u8>)| {
            open_record(kind, &id, &body)
                .inspect_err(|error| tracing::warn!("ignoring a record: {error}"))
                .ok()
        };
        Ok(self.backend.get_all(kind).await?.into_iter().filter_map(open).collect())
    }

    /// Oldest first.
    pub async fn requests(&self) -> Result<Vec<Request>, StateError> {
        let mut requests: Vec<Request> = self.records(REQUESTS).await?;
        requests.sort_by_key(|request| request.made_at);
        Ok(requests)
    }

    pub async fn put_request(&self, request: &Request) -> Result<(), StateError> {
        self.backend.put(REQUESTS, &request.id.to_string(), envelope::seal(request)).await
    }

    pub async fn delete_request(&self, id: Uuid) -> Result<(), StateError> {
        self.backend.delete(REQUESTS, &[id.to_string()]).await
    }

    /// The cuts that have all replicated tables.
    pub fn complete_cuts(&self) -> &CutLog {
        &self.cuts
    }

    /// The cuts that lack some table, as while it is being copied.
    pub fn partial_cuts(&self) -> &CutLog {
        &self.partial_cuts
    }

    /// The complete ones, oldest first.
    pub async fn cuts(&self) -> Result<Vec<CutId>, StateError> {
        self.cuts.list().await
    }

    pub async fn cut(&self, id: CutId) -> Result<Option<Cut>, StateError> {
        self.cuts.get(id).await
    }

    pub async fn put_cut(&self, cut: &Cut) -> Result<(), StateError> {
        self.cuts.put(cut).await
    }

    pub async fn delete_cuts(&self, ids: &[CutId]) -> Result<(), StateError> {
        self.cuts.delete(ids).await
    }

    pub async fn verifications(&self) -> Result<Vec<Verification>, StateError> {
        self.records(VERIFICATIONS).await
    }

    pub async fn put_verification(&self, result: &Verification) -> Result<(), StateError> {
        self.backend.put(VERIFICATIONS, &result.target.record_id(), envelope::seal(result)).await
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
        self.backend
            .put(
                CONSUMERS,
                &Consumer::id(&consumer.target, &consumer.name),
                envelope::seal(consumer),
            )
            .await
    }
}
