//! What all queries and refreshes of a process share: threads, memory, the cache, and the tables' versions.
//!
//! The threads are not replication's, and have a lower priority, so no query makes replication wait.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;
use waldelta_model::{DynamicTable, SqlLimits, Target};
use waldelta_state::StateStore;
use waldelta_storage::Folder;
use waldelta_writer::{Destination, Lineage, Owner};

use crate::error::{Error, Result};
use crate::full::Executor;
use crate::graph::Graph;
use crate::lake::{Cache, Catalog, Source};

/// Binding and evaluating recurse as deep as the SQL is nested. Only the pages in use take memory.
const STACK_BYTES: usize = 64 << 20;
const NICENESS: i32 = 5;

pub struct EngineSettings {
    /// The pipeline's.
    pub name: String,
    /// This and `state` must not share their connections with replication.
    pub lake: Folder,
    pub state: Arc<StateStore>,
    pub cache_dir: PathBuf,
    pub retention: Duration,
    pub limits: SqlLimits,
}

pub(crate) struct Shared {
    pub(crate) state: Arc<StateStore>,
    pub(crate) limits: SqlLimits,
    pub(crate) owner: Arc<Owner>,
    /// This pipeline's folder in `cache_dir`.
    pub(crate) directory: PathBuf,
    pub(crate) cache: Cache,
    pub(crate) executor: Executor,
    pub(crate) catalog: Catalog,
    pub(crate) lake: Folder,
    /// The hidden tables lie here, under their dynamic table's target.
    pub(crate) hidden: Folder,
    sources: Mutex<BTreeMap<Target, Arc<Source>>>,
}

impl Shared {
    pub(crate) fn source(&self, target: &Target) -> Arc<Source> {
        let mut sources = self.sources.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || Source::new(Destination::new(self.owner.clone(), &self.lake, target)).into();
        sources.entry(target.clone()).or_insert_with(new).clone()
    }
}

pub(crate) fn now_micros() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as i64)
}

pub struct Engine {
    pub(crate) shared: Arc<Shared>,
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        // This joins the threads. Detaching one just as it ends can crash glibc, if its stack is as large as ours.
        let runtime = self.runtime.take();
        std::thread::spawn(move || drop(runtime));
    }
}

impl Engine {
    /// The `waldelta.pipeline` of a pipeline's dynamic tables. It follows from the name, so that they need no
    /// checkpoint, and replication refuses their folders.
    pub fn mark(name: &str) -> Uuid {
        Uuid::from_u128(xxhash_rust::xxh3::xxh3_128(format!("dynamic tables of {name}").as_bytes()))
    }

    /// Opens no connection, and writes nothing to the lake.
    pub fn open(settings: EngineSettings) -> Result<Self> {
        let EngineSettings { name, lake, state, cache_dir, retention, limits } = settings;
        let pipeline = Self::mark(&name);
        let directory = cache_dir.join(format!(
            "sql-{:016x}",
            xxhash_rust::xxh3::xxh3_64(format!("{} {name}", lake.location()).as_bytes())
        ));
        let hidden = lake.child("_waldelta").child(&name).child("hidden");
        let owner = Owner {
            pipeline,
            name,
            lineage: Lineage::default(),
            forked_at: None,
            cache_dir: directory.clone(),
            retention,
            row_group_bytes: (limits.memory / 16).clamp(1 << 20, 32 << 20),
            activity: Arc::default(),
        };
        let shared = Shared {
            cache: Cache::open(directory.join("columns"), limits.cache),
            executor: Executor::new(limits.memory, directory.join("spill"))?,
            catalog: Catalog::new(state.clone()),
            owner: owner.into(),
            sources: Mutex::default(),
            state,
            limits,
            directory,
            lake,
            hidden,
        };
        // On Linux a priority belongs to one thread.
        let lower = || {
            if cfg!(target_os = "linux") {
                let _ = rustix::process::setpriority_process(None, NICENESS);
            }
        };
        let runtime = Builder::new_multi_thread()
            .enable_all()
            .thread_name("sql")
            .thread_stack_size(STACK_BYTES)
            .on_thread_start(lower)
            .build();
        let runtime =
            runtime.map_err(|error| Error::Waiting(format!("cannot start threads: {error}")))?;
        Ok(Self { shared: shared.into(), handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    pub(crate) async fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        AbortOnDropHandle::new(self.handle.spawn(work)).await?
    }

    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.shared.clone();
        self.handle.spawn_blocking(move || work(&shared)).await?
    }

    /// Refuses SQL that does not parse, a clash of names, and a cycle.
    pub async fn graph(&self, tables: Vec<DynamicTable>) -> Result<Arc<Graph>> {
        self.blocking(move |_| Graph::new(&tables).map(Arc::new)).await
    }

    /// The disk that the column cache takes.
    pub fn cache_bytes(&self) -> u64 {
        self.shared.cache.disk_bytes()
    }
}
