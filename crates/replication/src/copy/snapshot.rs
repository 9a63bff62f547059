//! Takes the snapshot of a copy, on the primary or on a standby.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use waldelta_model::Lsn;
use waldelta_wal_reader::{Server, Snapshot, Throttle};

use crate::error::Error;
use crate::settings::Settings;

/// The server in `source.copy_url`, if that is set.
pub async fn copy_server(settings: &Settings, primary: &Server) -> Result<Option<Server>, Error> {
    let Some(address) = &settings.copy_source else { return Ok(None) };
    let server = address.any_server().await?;
    if server.sql().await?.identity().await? != primary.sql().await?.identity().await? {
        return Err(Error::WrongCopySource("it is another cluster or database than source.url"));
    }
    if server.is_standby && server.version < 16 {
        return Err(Error::WrongCopySource("copying from a standby needs Postgres 16 or later"));
    }
    if !server.is_standby && server.timeline().await? != primary.timeline().await? {
        return Err(Error::WrongCopySource(
            "it has been promoted, and no longer follows source.url",
        ));
    }
    Ok(Some(server))
}

/// A snapshot that holds all that the primary has committed by now. It also holds all that ends at or
/// before any LSN that it gives to `not_before`.
pub(super) async fn take(
    settings: &Settings,
    primary: &Server,
    workers: usize,
    throttle: Option<Arc<Throttle>>,
    not_before: impl Fn(Lsn) + Sync,
) -> Result<Snapshot, Error> {
    let promised = AtomicU64::new(0);
    let promise = |lsn: Lsn| {
        promised.fetch_max(lsn.0, Relaxed);
        not_before(lsn);
    };
    let take_on = async |server: &Server| loop {
        let snapshot = Snapshot::take_with(server, workers, throttle.clone(), &promise).await?;
        let behind = Lsn(promised.load(Relaxed)).bytes_since(snapshot.lsn);
        if behind == 0 {
            promise(snapshot.lsn);
            return Ok::<_, Error>(snapshot);
        }
        if server.is_standby {
            tracing::info!(behind, "waiting for the standby in source.copy_url");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let Some(server) = copy_server(settings, primary).await? else { return take_on(primary).await };
    let sql = primary.sql().await?;
    promise(sql.flushed_lsn().await?);
    let hasten = async {
        loop {
            tokio::time::sleep(Duration::from_millis(300)).await;
            sql.hasten_standby_slot().await;
        }
    };
    tokio::select! { taken = take_on(&server) => taken, never = hasten => never }
}
