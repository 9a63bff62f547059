//! This module decides when each dynamic table is refreshed, and at which cut.
//!
//! A *round* is one cut and one time. A table that is due joins a round together with all its ancestors.
//! Each table works through its rounds in order, on its own, and a dependant reads the version that its
//! parent had for the same round. So a diamond never mixes two cuts, and a slow table holds back only the
//! tables that read it.

mod cuts;
mod inputs;
mod jobs;
mod records;
mod requests;
mod rounds;
mod scheduler;
mod tracker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Shard, Target};
use waldelta_state::{Cut, Lease};

pub(crate) use self::inputs::{Located, locate};
pub use self::records::{Answer, Condition, Outcome, Record, Records, Request};
use self::scheduler::Scheduler;
use crate::engine::Engine;
use crate::error::Result;
use crate::graph::Graph;

const TRY_FOR_LEASE_EVERY: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(2);

/// What this process has done for one table.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub incremental: u64,
    pub full: u64,
    pub failed: u64,
    pub seconds: f64,
    pub rows_read: u64,
    pub rows_changed: u64,
}

/// What joins the refreshes to the rest of their process.
pub struct Links {
    /// All dynamic tables, of every shard.
    pub graph: watch::Receiver<Arc<Graph>>,
    pub shard: Option<Shard>,
    /// The newest cut, while this process replicates.
    pub cuts: watch::Receiver<Option<Arc<Cut>>>,
    /// Marked when a command may be about to file a request.
    pub nudges: watch::Receiver<()>,
    /// None while another process refreshes the tables.
    pub totals: watch::Sender<Option<BTreeMap<Target, Totals>>>,
    /// Set for a command, which refreshes nothing but what is requested.
    pub is_standing_in: bool,
}

impl Engine {
    /// Refreshes the tables, or stands by while another process does, until `stop` is cancelled.
    pub async fn run(&self, mut links: Links, stop: CancellationToken) -> Result<()> {
        let shared = self.shared.clone();
        self.spawn(async move {
            let (state, directory) = (shared.state.clone(), shared.directory.clone());
            let mut lease = Lease::new(state, records::LEASES, directory, links.shard);
            let mut has_said = false;
            while !stop.is_cancelled() {
                let result = match stop.run_until_cancelled(lease.take()).await {
                    Some(Ok(true)) => Scheduler::run(&shared, &mut links, &mut lease, &stop).await,
                    Some(Ok(false)) if !links.is_standing_in && !std::mem::replace(&mut has_said, true) => {
                        tracing::info!("another process refreshes the dynamic tables; standing by");
                        Ok(())
                    }
                    other => other.unwrap_or(Ok(false)).map(drop).map_err(Into::into),
                };
                links.totals.send_replace(None);
                let pause = match result {
                    Err(error) if links.is_standing_in => return Err(error),
                    Err(error) => {
                        tracing::warn!(reason = %error, "cannot refresh dynamic tables; trying again");
                        PAUSE_AFTER_FAULT
                    }
                    Ok(()) => TRY_FOR_LEASE_EVERY,
                };
                stop.run_until_cancelled(tokio::time::sleep(pause)).await;
            }
            lease.release().await;
            Ok(())
        })
        .await
    }
}
