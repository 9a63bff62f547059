//! `cut`: one version of each table, all at the same moment of the source.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Checkpoint, Cut, CutId};
use waldelta_writer::{Destination, has_version};

use super::{choose, failed_tables, is_replicated};
use crate::{Error, Pipeline};
use waldelta_replication::runtime::blocking;

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    Now,
    Lsn(Lsn),
    Time(SystemTime),
}

#[derive(Debug)]
pub struct CutReport {
    pub lsn: Lsn,
    /// When the source committed the last transaction in it, or the last copy in it was taken.
    pub time: SystemTime,
    pub tables: BTreeMap<Target, u64>,
}

fn time_of(id: &CutId) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(id.time.max(0) as u64)
}

fn is_early_enough(id: &CutId, checkpoint: &Checkpoint, moment: Moment) -> bool {
    match moment {
        Moment::Now => true,
        Moment::Lsn(lsn) => id.epoch == checkpoint.epoch && id.lsn <= lsn,
        Moment::Time(time) => time_of(id) <= time,
    }
}

/// None unless the cut has all these targets.
pub(super) fn restricted(cut: Cut, targets: &[Target]) -> Option<Cut> {
    let versions = targets.iter().map(|target| Some((target.clone(), *cut.versions.get(target)?)));
    Some(Cut { id: cut.id, versions: versions.collect::<Option<_>>()? })
}

impl Pipeline {
    /// The newest cut at or before `moment`.
    pub async fn cut(&self, moment: Moment, stop: &CancellationToken) -> Result<CutReport, Error> {
        let Moment::Now = moment else { return self.find_cut(&self.stored().await?, moment).await };
        let pipeline = self.as_last_run().await?;
        let checkpoint = pipeline.with_writer(stop, pipeline.await_cut(None, None)).await?;
        failed_tables(&checkpoint)?;
        // A cut is recorded only if its versions are new, so the newest may be from before this LSN.
        let found = self.find_cut(&checkpoint, moment).await?;
        Ok(CutReport { lsn: found.lsn.max(checkpoint.cut.unwrap_or_default()), ..found })
    }

    /// As [`Pipeline::cut`], of these tables, globs or targets, whatever the others are doing. With none, of all.
    pub async fn cut_of(
        &self,
        tables: &[String],
        moment: Moment,
        stop: &CancellationToken,
    ) -> Result<CutReport, Error> {
        if tables.is_empty() {
            return self.cut(moment, stop).await;
        }
        if let Moment::Now = moment {
            let pipeline = self.as_last_run().await?;
            let cut = pipeline.with_writer(stop, pipeline.await_cut_of(tables, None, None)).await?;
            return self.report_cut(&self.stored().await?, cut).await;
        }
        let (checkpoint, state) = (self.stored().await?, &self.context.state);
        let targets = choose(&checkpoint, tables, is_replicated)?;
        let mut candidates = Vec::new();
        for log in [state.complete_cuts(), state.partial_cuts()] {
            let ids =
                log.list().await?.into_iter().filter(|id| is_early_enough(id, &checkpoint, moment));
            candidates.extend(ids.map(|id| (id, log)));
        }
        candidates.sort_by_key(|(id, _)| (id.epoch, id.lsn, id.time));
        for (id, log) in candidates.into_iter().rev() {
            match log.get(id).await?.and_then(|cut| restricted(cut, &targets)) {
                Some(cut) => return self.report_cut(&checkpoint, cut).await,
                // It lacks only the tables that were not replicated then.
                None if std::ptr::eq(log, state.complete_cuts()) => break,
                None => {}
            }
        }
        Err(Error::NoCut)
    }

    async fn find_cut(&self, checkpoint: &Checkpoint, moment: Moment) -> Result<CutReport, Error> {
        let state = &self.context.state;
        let id =
            state.cuts().await?.into_iter().rfind(|id| is_early_enough(id, checkpoint, moment));
        let cut = state.cut(id.ok_or(Error::NoCut)?).await?.ok_or(Error::NoCut)?;
        self.report_cut(checkpoint, cut).await
    }

    /// Refuses a cut whose versions no longer exist.
    async fn report_cut(&self, checkpoint: &Checkpoint, cut: Cut) -> Result<CutReport, Error> {
        let exists = |(target, &version)| {
            let destination =
                Destination::new(self.context.owner(checkpoint), &self.context.lake, target);
            blocking(move || has_version(&destination, version))
        };
        let all: Vec<bool> =
            stream::iter(&cut.versions).map(exists).buffer_unordered(16).try_collect().await?;
        if all.contains(&false) {
            return Err(Error::NoCut);
        }
        Ok(CutReport { lsn: cut.id.lsn, time: time_of(&cut.id), tables: cut.versions })
    }
}
