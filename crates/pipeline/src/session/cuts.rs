//! Records cuts, so that they can be found again within the retention.
//!
//! A checkpoint that leaves every table at its LSN is a *candidate*. It becomes a cut when a later
//! look at the whole catalog changes nothing, which costs no query of its own.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Cut, CutId};

use super::Session;
use crate::entry::Entry;
use crate::{Error, MICROS_BEFORE_2000, now_millis};

const CLEAN_EVERY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Cuts {
    pub(super) candidate: Option<Cut>,
    recorded: Option<BTreeMap<Target, u64>>,
    cleaned: Option<Instant>,
}

impl Session<'_> {
    /// Call when the checkpoint has moved to `lsn`.
    pub(super) fn propose_cut(&mut self, lsn: Lsn) {
        let version = |entry: &Entry| {
            let mirror = entry.mirror()?;
            let is_there = mirror
                .covered
                .as_ref()
                .is_some_and(|c| c.position <= lsn && c.definition == mirror.definition);
            Some((entry.target.clone(), entry.version.filter(|_| is_there)?))
        };
        let versions: Option<_> =
            self.entries.iter().filter(|entry| entry.is_active()).map(version).collect();
        let last = self.checkpoint.last_transaction.map(|last| last.time + MICROS_BEFORE_2000);
        let id = CutId {
            epoch: self.checkpoint.epoch,
            lsn,
            time: last.unwrap_or(0).max(self.checkpoint.copied_at),
        };
        self.cuts.candidate = versions.map(|versions| Cut { id, versions });
    }

    /// Call when the whole catalog has been read since the candidate's LSN.
    pub(super) async fn record_cut(&mut self) -> Result<(), Error> {
        let Some(cut) = self
            .cuts
            .candidate
            .take()
            .filter(|cut| Some(&cut.versions) != self.cuts.recorded.as_ref())
        else {
            return Ok(());
        };
        let (state, retention) = (&self.pipeline.state, self.pipeline.settings.retention());
        state.put_cut(&cut).await?;
        self.cuts.recorded = Some(cut.versions);
        if self.cuts.cleaned.is_none_or(|cleaned| cleaned.elapsed() > retention.min(CLEAN_EVERY)) {
            self.cuts.cleaned = Some(Instant::now());
            // The newest one before the retention was still current inside it.
            let (all, oldest) =
                (state.cuts().await?, (now_millis() as i64 - retention.as_millis() as i64) * 1000);
            let expired = all.iter().take_while(|id| id.time < oldest).count();
            state.delete_cuts(&all[..expired.saturating_sub(1)]).await?;
        }
        Ok(())
    }
}
