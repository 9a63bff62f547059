//! `cut`: one version of each table, all at the same moment of the source.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Checkpoint, CutId};
use waldelta_writer::{Destination, has_version};

use super::failed_tables;
use crate::{Error, Pipeline, blocking};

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

    async fn find_cut(&self, checkpoint: &Checkpoint, moment: Moment) -> Result<CutReport, Error> {
        let is_early_enough = |id: &CutId| match moment {
            Moment::Now => true,
            Moment::Lsn(lsn) => id.epoch == checkpoint.epoch && id.lsn <= lsn,
            Moment::Time(time) => time_of(id) <= time,
        };
        let id = self.state.cuts().await?.into_iter().rfind(is_early_enough).ok_or(Error::NoCut)?;
        let cut = self.state.cut(id).await?.ok_or(Error::NoCut)?;
        let exists = |(target, &version)| {
            let destination = Destination::new(self.owner(checkpoint), &self.lake, target);
            blocking(move || has_version(&destination, version))
        };
        let all: Vec<bool> =
            stream::iter(&cut.versions).map(exists).buffer_unordered(16).try_collect().await?;
        if all.contains(&false) {
            return Err(Error::NoCut);
        }
        Ok(CutReport { lsn: id.lsn, time: time_of(&id), tables: cut.versions })
    }
}
