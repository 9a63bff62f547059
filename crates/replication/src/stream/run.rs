//! Runs sessions, one after another.
//!
//! A session is one connection to the slot. After any fault that concerns more than one table it is
//! thrown away, and the next starts from the checkpoint. So recovering from a fault and recovering
//! from a crash are the same code.

use std::sync::atomic::Ordering::Relaxed;

use tokio_util::sync::CancellationToken;
use waldelta_state::StateError;
use waldelta_storage::StorageError;
use waldelta_wal_reader::Sql;

use super::acquire::{Acquisition, acquire};
use super::session::{Carried, Ending, Session};
use crate::context::Context;
use crate::error::{COMMAND_ATTEMPTS, Error, backoff};
use crate::monitor::Standing;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Service,
    /// The writer for as long as a command needs one.
    StandIn,
}

/// The pipeline's writer. Its copies go on from one run to the next, as across a reload.
pub struct Replicator {
    role: Role,
    carried: Carried,
}

impl Replicator {
    pub fn new(context: &Context, role: Role) -> Self {
        Self { role, carried: Carried::new(context) }
    }

    /// Returns once the copies' connections have cancelled what they were waiting for.
    pub async fn stop(self) {
        self.carried.copies.stop().await;
    }

    /// Replicates, or stands by, until `stop` is cancelled or an error comes that trying again cannot mend.
    pub async fn run(&mut self, context: &Context, stop: &CancellationToken) -> Result<(), Error> {
        let (role, carried) = (self.role, &mut self.carried);
        let (mut known_gap, mut has_connected, mut is_standby) =
            (None, *context.monitor.standing.borrow() != Standing::Starting, false);
        let mut announcement = None;
        loop {
            let wants_spare = role == Role::StandIn && !has_connected;
            let standing_by = || {
                has_connected = true;
                context.monitor.stand(Standing::Standby);
                context.state_changed.send_replace(());
                if !std::mem::replace(&mut is_standby, true) {
                    match role {
                        Role::Service => {
                            tracing::info!("another process holds the slot: standing by")
                        }
                        _ => tracing::debug!("the running service does the work: standing by"),
                    }
                }
            };
            let acquiring = stop.run_until_cancelled(acquire(
                context,
                known_gap.take(),
                wants_spare,
                &mut carried.caution,
                standing_by,
            ));
            let acquired = acquiring.await;
            announcement.take();
            let error = match acquired {
                None => return Ok(()),
                Some(Ok(Acquisition::TryAgain)) => continue,
                Some(Ok(Acquisition::Acquired(acquired))) => {
                    (has_connected, is_standby) = (true, false);
                    let is_patient = role == Role::Service;
                    let ending = Session::run(context, *acquired, carried, is_patient, stop).await;
                    // Whatever ended the session may have broken the spare connection too.
                    context.replace_spare(None);
                    match ending {
                        Ok(Ending::Stopped) => return Ok(()),
                        Ok(Ending::Reconnect) => {
                            context.monitor.counters.replays.fetch_add(1, Relaxed);
                            continue;
                        }
                        Err(Error::Gap(gap)) => {
                            known_gap = Some(gap);
                            continue;
                        }
                        Err(error) => error,
                    }
                }
                Some(Err(error)) => error,
            };
            // Two instances that start together race for the first checkpoint.
            has_connected |= matches!(error, Error::State(StateError::Superseded));
            if !has_connected {
                return Err(explain_at_start(context, error).await);
            }
            carried.failures += 1;
            let gives_up = role == Role::StandIn
                && (carried.failures >= COMMAND_ATTEMPTS || matches!(error, Error::Stalled { .. }));
            if !error.may_pass() || gives_up || stop.is_cancelled() {
                return Err(error);
            }
            context.monitor.stand(Standing::Retrying);
            context.monitor.counters.retries.fetch_add(1, Relaxed);
            let pause = backoff(carried.failures);
            tracing::warn!(reason = %error, after = ?pause, "retrying; the slot keeps the WAL meanwhile");
            let wait = async {
                announcement = announce_retry(context, role, &error).await;
                tokio::time::sleep(pause).await;
            };
            if stop.run_until_cancelled(wait).await.is_none() {
                return Ok(());
            }
        }
    }
}

/// Lets `status` tell why a service holds no slot, for as long as the result is kept.
async fn announce_retry(context: &Context, role: Role, error: &Error) -> Option<Sql> {
    if role != Role::Service || matches!(error, Error::Source(_)) {
        return None;
    }
    let sql = context.connect().await.ok()?;
    sql.announce_retry(&context.settings.name, &error.to_string()).await.ok().map(|()| sql)
}

/// A failed read says little of why. A failed write tells a wrong lake from an outage.
async fn explain_at_start(context: &Context, error: Error) -> Error {
    let (Error::Storage(cause) | Error::State(StateError::Storage(cause))) = &error else {
        return error;
    };
    let location = context.lake.location().to_owned();
    match cause {
        StorageError::Refused { reason, .. } => {
            StorageError::Unwritable { location, reason: reason.clone() }.into()
        }
        _ if cause.is_misconfiguration() => error,
        _ => context
            .lake
            .probe()
            .await
            .err()
            .filter(StorageError::is_misconfiguration)
            .map_or(error, Error::from),
    }
}
