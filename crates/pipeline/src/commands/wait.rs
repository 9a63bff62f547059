//! `wait` and `run --once`: commit a marker into the stream, and wait for a cut after it.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Lsn, Target};
use waldelta_replication::Marker;
use waldelta_state::{Announcement, Checkpoint, Cut, Status};
use waldelta_wal_reader::Sql;

use super::{choose, failed_tables, is_replicated};
use crate::{Error, Pipeline};

/// A writer that restarts may have passed our marker without answering it.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(5);

/// Refuses a table that no wait would bring up to date. Returns whether all are streaming.
fn are_streaming(checkpoint: &Checkpoint, targets: &[Target]) -> Result<bool, Error> {
    let records = || targets.iter().filter_map(|target| checkpoint.targets.get(target));
    let stopped = records().filter_map(|record| match &record.status {
        Status::Failed { reason, .. } | Status::Skipped { reason } => {
            Some((record.name.to_string(), reason.clone()))
        }
        Status::Ignored => Some((record.name.to_string(), "it is not replicated".into())),
        Status::Streaming(_) | Status::Copying { .. } => None,
    });
    match Vec::from_iter(stopped) {
        stopped if stopped.is_empty() => Ok(records()
            .all(|record| matches!(&record.status, Status::Streaming(it) if it.stalled.is_none()))),
        stopped => Err(Error::TablesFailed(stopped)),
    }
}

impl Pipeline {
    /// Waits for a complete cut that holds `lsn`, or else all that is committed now.
    pub(crate) async fn await_cut(
        &self,
        lsn: Option<Lsn>,
        timeout: Option<Duration>,
    ) -> Result<Checkpoint, Error> {
        let (state, sql) = (&self.context.state, self.context.connect().await?);
        let before = state.load_head().await?.map(|(revision, _)| revision);
        let (identity, marker) = (&sql.identity().await?, self.mark(&sql, Marker::Cut).await?);
        let goal = lsn.unwrap_or(marker);
        let has_cut = |checkpoint: &Checkpoint| {
            checkpoint.source.identity == *identity && checkpoint.cut >= Some(goal)
        };
        let look = || async {
            let Some((revision, head)) = state.load_head().await? else { return Ok(None) };
            // An older checkpoint may have the LSNs of another cluster, or of one that was since restored.
            if (Some(revision) > before || lsn.is_some()) && has_cut(&head) {
                return Ok(Some(Checkpoint { cut: head.cut, ..self.stored().await? }));
            }
            // A cut needs asking for again, once the WAL has reached an LSN that lay in the future.
            if goal > marker && sql.flushed_lsn().await? >= goal {
                self.mark(&sql, Marker::Cut).await?;
            }
            Ok(None)
        };
        self.within(timeout, &sql, goal, self.poll(look)).await
    }

    /// As [`Pipeline::await_cut`], for these tables alone. The cut has no others, and its LSN is the newest
    /// at which it is known to be true.
    pub(crate) async fn await_cut_of(
        &self,
        names: &[String],
        lsn: Option<Lsn>,
        timeout: Option<Duration>,
    ) -> Result<Cut, Error> {
        let (state, sql) = (&self.context.state, self.context.connect().await?);
        let identity = sql.identity().await?;
        let marker = self.mark(&sql, Marker::PartialCut).await?;
        let goal = lsn.unwrap_or(marker);
        // When the last marker was sent, and whether the tables were ready for a cut at the last look.
        let asked = &Mutex::new((Instant::now(), false));
        let look = || async {
            // In this order, the checkpoint knows all tables that the writer knew when it announced the cut.
            let partial = state.partial_cuts().announced().await?;
            let Some((_, head)) = state.load_head().await? else { return Ok(None) };
            let is_ours = head.source.identity == identity;
            let complete = head.cut.filter(|_| is_ours);
            let partial = partial
                .filter(|it| is_ours && it.id.epoch == head.epoch && Some(it.lsn) > complete);
            let (reached, flushed) =
                (partial.as_ref().map(|it| it.lsn).or(complete), sql.flushed_lsn().await?);
            let (sent, was_ready) = &mut *asked.lock().await;
            let mut asks_again = sent.elapsed() > ASK_AGAIN_AFTER;
            // Only a cut after our marker shows that the writer has seen tables that are new or mended.
            if let Some(reached) = reached.filter(|lsn| (marker..=flushed).contains(lsn)) {
                let checkpoint = self.stored().await?;
                let targets = choose(&checkpoint, names, is_replicated)?;
                let cut = self
                    .newest_cut(partial)
                    .await?
                    .and_then(|cut| super::cut::restricted(cut, &targets));
                if let Some(mut cut) = cut.filter(|_| reached >= goal) {
                    cut.id.lsn = cut.id.lsn.max(reached);
                    return Ok(Some(cut));
                }
                let is_ready = are_streaming(&checkpoint, &targets)? && flushed >= goal;
                asks_again |= !std::mem::replace(was_ready, is_ready) && is_ready;
            }
            if asks_again {
                self.mark(&sql, Marker::PartialCut).await?;
                *sent = Instant::now();
            }
            Ok(None)
        };
        self.within(timeout, &sql, goal, self.poll(look)).await
    }

    /// The cut that was announced, or with None the newest complete one.
    pub(crate) async fn newest_cut(
        &self,
        announced: Option<Announcement>,
    ) -> Result<Option<Cut>, Error> {
        let (complete, partial) =
            (self.context.state.complete_cuts(), self.context.state.partial_cuts());
        Ok(match announced {
            Some(Announcement { id, versions: Some(versions), .. }) => Some(Cut { id, versions }),
            Some(Announcement { id, .. }) => partial.get(id).await?,
            None => match complete.list().await?.pop() {
                Some(id) => complete.get(id).await?,
                None => None,
            },
        })
    }

    async fn within<T>(
        &self,
        timeout: Option<Duration>,
        sql: &Sql,
        goal: Lsn,
        wait: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let Some(after) = timeout else { return wait.await };
        if let Ok(result) = tokio::time::timeout(after, wait).await {
            return result;
        }
        let is_running =
            sql.slot(&self.context.settings.name).await?.is_some_and(|slot| slot.active);
        Err(Error::TimedOut {
            lsn: goal,
            after,
            hint: if is_running { "" } else { ", and `waldelta run` is not running" },
        })
    }

    /// Returns the LSN of a cut that holds `lsn`, or else all that is committed now.
    pub async fn wait(&self, lsn: Option<Lsn>, timeout: Option<Duration>) -> Result<Lsn, Error> {
        let replicated = async {
            if self.has_source() {
                self.wait_for_source(lsn, timeout).await
            } else {
                Ok(Lsn::default())
            }
        };
        let none = Default::default();
        match tokio::join!(replicated, self.pipes.wait(None, &none, timeout)) {
            (Ok(lsn), piped) => piped.map(|_| lsn),
            (failed, _) => failed,
        }
    }

    async fn wait_for_source(
        &self,
        lsn: Option<Lsn>,
        timeout: Option<Duration>,
    ) -> Result<Lsn, Error> {
        let checkpoint = self.await_cut(lsn, timeout).await?;
        failed_tables(&checkpoint)?;
        Ok(checkpoint.cut.unwrap_or_default())
    }

    /// As [`Pipeline::wait`], for these tables, globs or targets, whatever the others are doing. With none, for all.
    pub async fn wait_for(
        &self,
        tables: &[String],
        lsn: Option<Lsn>,
        timeout: Option<Duration>,
    ) -> Result<Lsn, Error> {
        if tables.is_empty() {
            return self.wait(lsn, timeout).await;
        }
        match self.pipes.wait(Some(tables), &Default::default(), timeout).await? {
            Some(tables) => Ok(self.await_cut_of(&tables, lsn, timeout).await?.id.lsn),
            None => Ok(Lsn::default()),
        }
    }

    /// Brings all that is committed now into the lake.
    pub async fn run_once(&self, stop: &CancellationToken) -> Result<Lsn, Error> {
        self.with_writer(stop, self.wait_for_source(None, None)).await
    }
}
