//! The operators' commands. Those that need a writer use the running service, or else become the
//! writer for as long as they last.

mod changes;
mod check;
mod coverage;
mod cut;
mod erasure;
mod forget;
mod inventory;
mod maintain;
mod next_step;
mod resync;
mod setup;
mod status;
mod verify;
mod wait;

use std::time::Duration;

pub use changes::{Bound, ChangesQuery};
pub use check::CheckReport;
#[cfg(feature = "dynamic-tables")]
pub(crate) use check::PendingChange;
pub(crate) use check::problem;
pub use coverage::{MaintenanceReport, StillHeld, Unreached};
pub use cut::{CutReport, Moment};
pub use forget::Forgotten;
pub use maintain::{Maintained, Maintenance};
pub use next_step::Cost;
pub use setup::{
    Teardown, has_numbers_as_text, list_tables, setup_script, setup_script_for_existing_tables,
};
pub(crate) use status::{Records, SourceStatus};
pub use status::{StatusReport, TableState, TableStatus};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
pub use verify::{TableComparison, VerifyReport};
use waldelta_model::{Lsn, Selection, TableName, Target};
use waldelta_state::{Answer, Ask, Checkpoint, Request, Status, TargetRecord};
use waldelta_wal_reader::Sql;

use crate::{Error, MaskKey, Pipeline, Settings};
use waldelta_replication::runtime::now_millis;
use waldelta_replication::selection::Pattern;
use waldelta_replication::{Marker, Replicator, Role};

const LONGEST_POLL: Duration = Duration::from_secs(1);
/// How long a command that is waiting bears with a state store that fails.
const BEAR_FAULTS_FOR: Duration = Duration::from_secs(60);

fn failed_tables(checkpoint: &Checkpoint) -> Result<(), Error> {
    let failed = checkpoint.targets.values().filter_map(|record| match &record.status {
        Status::Failed { reason, .. } => Some((record.name.to_string(), reason.clone())),
        _ => None,
    });
    Some(failed.collect::<Vec<_>>())
        .filter(|failed| !failed.is_empty())
        .map_or(Ok(()), |failed| Err(Error::TablesFailed(failed)))
}

fn is_replicated(status: &Status) -> bool {
    !matches!(status, Status::Skipped { .. } | Status::Ignored)
}

/// The test of whether an argument, which is a table, a glob or a target, stands for a table.
pub fn stands_for(argument: &str) -> impl Fn(&TableName, &Target) -> bool {
    let pattern = Pattern::new(argument);
    move |name, target| target.as_str() == argument || pattern.matches(name)
}

/// The targets that `names` stand for: tables, globs or targets. With none, all that `by_default` takes.
fn choose(
    checkpoint: &Checkpoint,
    names: &[String],
    by_default: impl Fn(&Status) -> bool,
) -> Result<Vec<Target>, Error> {
    let mut chosen: Vec<Target> = Vec::new();
    for name in names.iter().map(String::as_str).chain(names.is_empty().then_some("*")) {
        let pattern = Pattern::new(name);
        let matches = checkpoint.targets.iter().filter(|(target, record)| {
            (target.as_str() == name || pattern.matches(&record.name))
                && (!pattern.is_glob() || by_default(&record.status))
        });
        let before = chosen.len();
        chosen.extend(matches.map(|(target, _)| target.clone()));
        if chosen.len() == before && !names.is_empty() {
            return Err(Error::InvalidSelection(format!(
                "no replicated table matches {name:?}. `waldelta status` lists them"
            )));
        }
    }
    chosen.sort();
    chosen.dedup();
    Ok(chosen)
}

/// Takes out the targets that only a `resync` which names them may rebuild.
fn pass_over_kept_rows(checkpoint: &Checkpoint, targets: &mut Vec<Target>) {
    let has_kept_rows = |target: &mut Target| {
        checkpoint.targets.get(target).is_some_and(TargetRecord::has_kept_rows)
    };
    for target in targets.extract_if(.., has_kept_rows) {
        tracing::warn!(
            target = target.as_str(),
            "passed over, since a rebuild would discard the rows of kept partitions. Name it in `waldelta resync` to do that"
        );
    }
}

impl Pipeline {
    pub(crate) async fn stored(&self) -> Result<Checkpoint, Error> {
        let stored = self.context.state.load().await?;
        stored
            .map(|(_, checkpoint)| checkpoint)
                        .ok_or_else(|| match self.has_source() {
                true => Error::NeverRun(self.context.settings.name.clone()),
                false => Error::InvalidSelection(
                    "without source.url there are only pipes. This command is not for those, or no pipe has that name. `waldelta status` lists them".into()),
            })
    }

    async fn stored_selection(&self) -> Result<Selection, Error> {
        let head = self.context.state.load_head().await?;
        Ok(head.map(|(_, checkpoint)| checkpoint.selection).unwrap_or_default())
    }

    async fn mark(&self, sql: &Sql, marker: Marker) -> Result<Lsn, Error> {
        Ok(marker.emit(sql, &self.context.settings.name).await?)
    }

    /// This pipeline with the tables that its writer last had, and by default its retention, so that a command given
    /// only `--source` and `--lake` changes neither.
    pub(crate) async fn as_last_run(&self) -> Result<Pipeline, Error> {
        let Checkpoint { selection, retention_ms, source, .. } = self.stored().await?;
        if selection.rules.is_empty() {
            return Err(Error::NeverRun(self.context.settings.name.clone()));
        }
        let key = self.context.settings.mask_key.as_ref().map(MaskKey::name);
        if selection.rules.iter().any(|rule| {
            rule.options.shaping.mask_key.as_ref().is_some_and(|used| Some(used) != key.as_ref())
        }) {
            return Err(Error::InvalidSelection(
                "this needs the mask_key_file that the service last ran with".into(),
            ));
        }
        let retention =
            self.context.settings.retention.or(Some(Duration::from_millis(retention_ms)));
        let publication = source.publication;
        let settings =
            Settings { selection, retention, publication, ..(*self.context.settings).clone() };
        Ok(self.with_settings(settings, true))
    }

    /// Runs `command` beside a writer that stands by while another process is the writer.
    pub(crate) async fn with_writer<T>(
        &self,
        stop: &CancellationToken,
        command: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let done = stop.child_token();
        let writer = async {
            let mut replicator = Replicator::new(&self.context, Role::StandIn);
            let result = replicator.run(&self.context, &done).await;
            replicator.stop().await;
            result.inspect_err(|_| done.cancel())
        };
        let command = async {
            // Whatever is wrong with source or lake, the writer finds it and explains it best.
            let mut started = self.context.state_changed.subscribe();
            let run = async {
                let _ = started.changed().await;
                command.await
            };
            let result = done.run_until_cancelled(run).await;
            done.cancel();
            result
        };
        match tokio::join!(biased; command, writer) {
            (Some(Ok(result)), Ok(())) => Ok(result),
            (Some(Ok(result)), Err(error)) => {
                tracing::warn!(reason = %error, "the writer did not stop cleanly");
                Ok(result)
            }
            (Some(Err(error)), _) | (None, Err(error)) => Err(error),
            (None, Ok(())) => Err(Error::Interrupted),
        }
    }

    /// Looks at the state until `look` finds something: at once when this process has changed it.
    pub(crate) async fn poll<T, F>(&self, look: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Option<T>, Error>>,
    {
        let (started, mut changed, mut last_seen) =
            (Instant::now(), self.context.state_changed.subscribe(), Instant::now());
        loop {
            match look().await {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => last_seen = Instant::now(),
                Err(error) if error.may_pass() && last_seen.elapsed() < BEAR_FAULTS_FOR => {}
                Err(error) => return Err(error),
            }
            let pause = (started.elapsed() / 20).clamp(Duration::from_millis(2), LONGEST_POLL);
            let _ = tokio::time::timeout(pause, changed.changed()).await;
        }
    }

    async fn file(&self, ask: Ask) -> Result<Request, Error> {
        let request = Request { id: Uuid::new_v4(), made_at: now_millis(), ask, answer: None };
        self.context.state.put_request(&request).await?;
        Ok(request)
    }

    async fn await_answer(&self, id: Uuid) -> Result<Answer, Error> {
        let look = || async {
            Ok(self
                .context
                .state
                .requests()
                .await?
                .into_iter()
                .find(|r| r.id == id)
                .and_then(|r| r.answer))
        };
        let answer = self.poll(look).await?;
        self.context.state.delete_request(id).await?;
        Ok(answer)
    }

    async fn request(&self, asks: Vec<Ask>) -> Result<(), Error> {
        for ask in asks {
            self.file(ask).await?;
        }
        if let Err(error) =
            async { self.mark(&self.context.connect().await?, Marker::Requests).await }.await
        {
            tracing::warn!(reason = %error, "the request is filed, but a running service may take a minute to see it");
        }
        Ok(())
    }
}
