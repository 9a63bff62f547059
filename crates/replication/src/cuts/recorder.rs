//! Records cuts in the state, so that they can be found again within the retention.

use std::time::Duration;

use tokio::time::Instant;
use waldelta_state::{Announcement, Cut, CutId, CutLog, StateError};

use crate::context::Context;
use crate::runtime::now_millis;

const EXPIRE_EVERY: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Series {
    last: Option<Cut>,
    expired: Option<Instant>,
}

impl Series {
    /// Returns the id under which these versions are on record.
    async fn record(
        &mut self,
        log: &CutLog,
        cut: Cut,
        retention: Duration,
    ) -> Result<CutId, StateError> {
        match &self.last {
            Some(last) if last.versions == cut.versions => return Ok(last.id),
            Some(_) => {}
            None => log.forget_base().await,
        }
        log.put(&cut).await?;
        if self.expired.is_none_or(|expired| expired.elapsed() > retention.min(EXPIRE_EVERY)) {
            self.expired = Some(Instant::now());
            log.expire((now_millis() as i64 - retention.as_millis() as i64) * 1000).await?;
        }
        Ok(self.last.insert(cut).id)
    }
}

#[derive(Default)]
pub(crate) struct Recorder {
    complete: Series,
    partial: Series,
}

impl Recorder {
    pub(crate) async fn record_complete(
        &mut self,
        context: &Context,
        cut: Cut,
    ) -> Result<(), StateError> {
        let last = self.complete.last.as_ref().map(|last| last.id);
        let id = self
            .complete
            .record(context.state.complete_cuts(), cut, context.settings.retention())
            .await?;
        // The next partial cut must be found after this one, even if it has the versions of the last.
        self.partial.last.take_if(|_| last != Some(id));
        Ok(())
    }

    pub(crate) async fn record_partial(
        &mut self,
        context: &Context,
        cut: Cut,
        is_awaited: bool,
    ) -> Result<(), StateError> {
        let (log, lsn) = (context.state.partial_cuts(), cut.id.lsn);
        // A cut that a slow table has joined late could overwrite the base of a later one.
        let (id, versions) = match &self.partial.last {
            Some(last) if last.id.lsn > lsn => (cut.id, Some(cut.versions)),
            _ => (self.partial.record(log, cut, context.settings.retention()).await?, None),
        };
        if is_awaited {
            log.announce(&Announcement { id, lsn, versions }).await?;
            context.state_changed.send_replace(());
        }
        Ok(())
    }
}
