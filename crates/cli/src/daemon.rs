//! `run`: the service with its HTTP endpoints, SIGHUP, and what it tells systemd.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use waldelta_pipeline::{Error, Pipeline, Service, Standing};

use crate::arguments::{Location, Part};
use crate::configuration::{self, Configuration};
use crate::dynamic::Dynamic;
use crate::status::Status;
use crate::{FAILED, http, pipes, terminal};

/// What one process runs.
pub(crate) struct Parts {
    pub(crate) service: Service,
    pipeline: Arc<Pipeline>,
    dynamic: Dynamic,
    only: Vec<Part>,
}

impl Parts {
    fn replicates(&self) -> bool {
        Part::replicates(&self.only, &self.pipeline)
    }

    pub(crate) async fn status(&self) -> Status {
        let replicated = self.service.status().await;
        let piped = pipes::served(self.pipeline.pipes()).await;
        Status {
            pipes: pipes::entries(piped),
            dynamic_tables: self.dynamic.served(&replicated).await.0,
            replicated,
        }
    }

    pub(crate) async fn metrics(&self) -> String {
        let replication =
            if self.replicates() { self.service.metrics().await } else { String::new() };
        let pipes = self.pipeline.pipes();
        replication
            + &pipes.metrics(&pipes::served(pipes).await)
            + &self.dynamic.served(&self.service.status().await).await.1
    }

    /// The end of one part ends the others.
    async fn run(&self, stop: &CancellationToken) -> Result<(), Error> {
        let end = stop.child_token();
        let replicate = async {
            if !self.replicates() {
                end.run_until_cancelled(self.service.stand_aside()).await;
                return Ok(());
            }
            let _end = end.drop_guard_ref();
            self.service.run(&end).await
        };
        let load = async {
            if !Part::Pipes.is_among(&self.only) {
                return Ok(());
            }
            let _end = end.drop_guard_ref();
            self.pipeline.pipes().run(&end).await
        };
        let refresh =
            async { self.dynamic.run(&self.only, &end).await.inspect_err(|_| end.cancel()) };
        let (replicated, loaded, refreshed) = tokio::join!(replicate, load, refresh);
        loaded.and(replicated).and(refreshed)
    }
}

/// Does nothing outside systemd.
fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::debug!(%error, "cannot notify the service manager");
    }
}

async fn report_standing(service: &Service) -> Infallible {
    let (mut standing, mut is_ready) = (service.standing(), false);
    loop {
        let now = *standing.borrow_and_update();
        notify(&[NotifyState::Status(&now.name())]);
        if now.is_ready() && !std::mem::replace(&mut is_ready, true) {
            notify(&[NotifyState::Ready]);
        }
        let _ = standing.changed().await;
    }
}

async fn feed_watchdog(service: &Service) -> Infallible {
    // The library asks for WATCHDOG_PID, which a service manager may leave out.
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    let Some(micros) = number("WATCHDOG_USEC").filter(|&micros| is_ours && micros > 0) else {
        return std::future::pending().await;
    };
    loop {
        // A restart would not end an outage, and would take a refused login for a wrong configuration.
        if service.is_healthy() || *service.standing().borrow() == Standing::Retrying {
            notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(Duration::from_micros(micros / 3)).await;
    }
}

async fn reload(
    parts: &Parts,
    location: &Location,
    fixed: &BTreeMap<String, serde_json::Value>,
) -> Result<(), String> {
    let new = configuration::load(location).map_err(|error| error.to_string())?;
    let checked = parts.dynamic.validate(&new).await.map_err(|error| error.to_string())?;
    if parts.replicates() {
        parts.service.reload(new.pipeline).await.map_err(|error| error.to_string())?;
    }
    parts.pipeline.pipes().define(new.pipes);
    parts.dynamic.adopt(checked);
    let changed =
        fixed.keys().chain(new.fixed.keys()).filter(|key| fixed.get(*key) != new.fixed.get(*key));
    for key in std::collections::BTreeSet::from_iter(changed) {
        tracing::warn!(key, "a change to this takes a restart");
    }
    Ok(())
}

async fn reload_on_signal(
    mut hangups: Signal,
    parts: &Parts,
    location: &Location,
    fixed: BTreeMap<String, serde_json::Value>,
) -> Infallible {
    loop {
        hangups.recv().await;
        notify(&Vec::from_iter(
            [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()),
        ));
        let result = reload(parts, location, &fixed).await;
        parts.service.note_reload(result.is_ok());
        match result {
            Ok(()) => tracing::info!("reloaded the configuration"),
            Err(reason) => tracing::error!(reason, "keeping the old configuration"),
        }
        notify(&[NotifyState::Ready]);
    }
}

pub(crate) async fn run(
    pipeline: Arc<Pipeline>,
    dynamic: Dynamic,
    only: Vec<Part>,
    configuration: Configuration,
    location: &Location,
    stop: &CancellationToken,
) -> Result<ExitCode, Error> {
    let hangups = match signal(SignalKind::hangup()) {
        Ok(hangups) => hangups,
        Err(error) => return Ok(terminal::fail(&error, FAILED)),
    };
    match stop.run_until_cancelled(dynamic.validate(&configuration)).await {
        Some(checked) => dynamic.adopt(checked?),
        None => return Ok(ExitCode::SUCCESS),
    }
    let (parts, mut _server) = (
        Arc::new(Parts {
            service: Service::new(pipeline.clone(), configuration.service),
            pipeline,
            dynamic,
            only,
        }),
        None,
    );
    if let Some(address) = configuration.listen {
        let listener = match TcpListener::bind(address).await {
            Ok(listener) => listener,
            Err(error) => {
                return Ok(terminal::fail(
                    &format!("cannot listen on {address}: {error}. Change http.listen"),
                    FAILED,
                ));
            }
        };
        tracing::info!(address = %listener.local_addr().unwrap_or(address), "listening");
        _server = Some(AbortOnDropHandle::new(tokio::spawn(http::serve(listener, parts.clone()))));
    }
    let announce_stop = async {
        stop.cancelled().await;
        notify(&[NotifyState::Stopping]);
        std::future::pending::<Infallible>().await
    };
    let never = tokio::select! {
        biased;
        never = announce_stop => never,
        never = report_standing(&parts.service) => never,
        never = feed_watchdog(&parts.service) => never,
        never = reload_on_signal(hangups, &parts, location, configuration.fixed) => never,
        result = parts.run(stop) => return result.map(|()| ExitCode::SUCCESS),
    };
    match never {}
}
