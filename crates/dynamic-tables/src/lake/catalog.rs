//! Finds what the checkpoints say of a replicated table: whose it is, and what its columns are in Postgres.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use waldelta_model::{PIPE_JSON_PROPERTY, Target};
use waldelta_state::{Checkpoint, StateStore, Status};
use waldelta_writer::Version;

use super::description::{TYPES_PROPERTY, describe, describe_dynamic, describe_pipe};
use crate::error::{Error, Result};
use crate::sql::Table;

/// A collation or an inheriting table can come without a commit to the Delta table.
const DESCRIBE_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Known {
    own: Option<(Instant, Option<Arc<Checkpoint>>)>,
    /// By table id, with the version at which it got that shape, and when it was described.
    tables: HashMap<String, (u64, Instant, Table)>,
}

pub(crate) struct Catalog {
    state: Arc<StateStore>,
    known: Mutex<Known>,
}

impl Catalog {
    pub(crate) fn new(state: Arc<StateStore>) -> Self {
        Self { state, known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// This pipeline's checkpoint, read no longer ago than `age`.
    pub(crate) async fn own(&self, age: Duration) -> Result<Option<Arc<Checkpoint>>> {
        if let Some((_, checkpoint)) =
            self.known().own.clone().filter(|(read, _)| read.elapsed() < age)
        {
            return Ok(checkpoint);
        }
        let checkpoint = self.state.load().await?.map(|(_, checkpoint)| Arc::new(checkpoint));
        Ok(self.known().own.insert((Instant::now(), checkpoint)).1.clone())
    }

    async fn checkpoint_of(
        &self,
        version: &Version,
        age: Duration,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let is_writer = |checkpoint: &Checkpoint| Some(checkpoint.pipeline) == version.pipeline();
        if let Some(own) = self.own(age).await?.filter(|it| is_writer(it)) {
            return Ok(Some(own));
        }
        for state in self.state.neighbours().await? {
            if let Ok(Some((_, checkpoint))) = state.load().await
                && is_writer(&checkpoint)
            {
                return Ok(Some(checkpoint.into()));
            }
        }
        Ok(None)
    }

    /// Call on a blocking thread.
    pub(crate) fn describe(&self, target: &Target, version: &Version) -> Result<Table> {
        let known = self
            .known()
            .tables
            .get(version.table_id())
            .filter(|it| it.0 == version.shaped_at)
            .cloned();
        let age = match known {
            Some((_, described, table)) if described.elapsed() < DESCRIBE_EVERY => {
                return Ok(table);
            }
            Some(_) => DESCRIBE_EVERY,
            None => Duration::ZERO,
        };
        let columns = version.columns()?;
        let table = match version.property(TYPES_PROPERTY) {
            Some(types) => {
                let unknown = |_| {
                    Error::sql(format!(
                        "{target} has column types of a newer release. Upgrade waldelta"
                    ))
                };
                describe_dynamic(
                    target,
                    &columns,
                    &serde_json::from_str::<Vec<_>>(types).map_err(unknown)?,
                )
            }
            None if let Some(json) = version.property(PIPE_JSON_PROPERTY) => describe_pipe(
                target,
                &columns,
                &serde_json::from_str::<Vec<_>>(json).unwrap_or_default(),
            ),
            None => {
                let checkpoint = Handle::current().block_on(self.checkpoint_of(version, age))?;
                let record =
                    checkpoint.as_ref().and_then(|checkpoint| checkpoint.targets.get(target));
                // A table commits before its checkpoint says what the columns have become.
                if record.is_some_and(|it| {
                    it.version < Some(version.shaped_at)
                        && matches!(it.status, Status::Streaming(_) | Status::Copying { .. })
                }) {
                    return Err(Error::Waiting(format!(
                        "the checkpoint does not yet describe the newest version of {target}"
                    )));
                }
                let definition = record.and_then(|it| {
                    it.last_known().map(|known| &known.definition).or(it.last_covered.as_ref())
                });
                let semantics = record.map(|it| it.semantics.clone()).unwrap_or_default();
                describe(target, &columns, version.mode(), definition.map(Arc::as_ref), &semantics)
            }
        };
        self.known()
            .tables
            .insert(version.table_id().into(), (version.shaped_at, Instant::now(), table.clone()));
        Ok(table)
    }
}
