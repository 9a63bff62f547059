//! Connections of two kinds, which share one way of finding the host, securing the socket and
//! pinning the session's settings: [`Sql`] from tokio-postgres, and our own [`Wire`], which has the
//! replication mode that tokio-postgres lacks and reads in large chunks.

mod address;
mod downgrade;
mod login;
mod parameters;
mod password;
mod socket;
mod sql;
mod tls;
mod wire;

use std::sync::Arc;

pub use address::Address;
use address::Host;
use downgrade::{Downgrade, Outcome};
use socket::Opened;
pub(crate) use socket::Socket;
pub use sql::Sql;
use tls::{Channel, SslMode};
pub(crate) use wire::{Frames, LONGEST_MESSAGE, Wire, frames, parse, server_error};

use crate::SourceError;

pub(crate) const OLDEST_VERSION: u32 = 14;

/// Values must have one text form whatever the role or database has set, and nothing that the role
/// was given for short queries may cut a copy off. `lc_monetary` is left alone: it says what the
/// digits of a `money` value mean.
const PINNED: &str =
    "SET DateStyle = 'ISO, YMD'; SET IntervalStyle = postgres; SET TimeZone = 'UTC';
    SET bytea_output = hex; SET extra_float_digits = 3; SET search_path = pg_catalog, pg_temp;
    SET quote_all_identifiers = off; SET standard_conforming_strings = on; SET row_security = off;
    SET statement_timeout = 0; SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0;
    SET idle_session_timeout = 0; SET default_transaction_isolation = 'read committed';
    SET default_transaction_read_only = off; SET jit = off";

const EXAMINATION: &str = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(),
    pg_catalog.current_setting('server_version_num')";
/// A pooler logs in with a start-up message of its own, and applies its client's settings afterwards, so
/// the server does not list those as the client's.
const HAS_OUR_STARTUP: &str = "SELECT pg_catalog.bool_and(source = 'client')
    FROM pg_catalog.pg_settings WHERE name IN ('application_name', 'client_encoding')";
const HAS_CLIENT_CERTIFICATE: &str = "SELECT EXISTS (SELECT FROM pg_catalog.pg_stat_ssl
    WHERE pid = pg_catalog.pg_backend_pid() AND client_dn IS NOT NULL)";

/// One Postgres server. All connections that must see the same server are made from one of these.
#[derive(Clone)]
pub struct Server {
    address: Arc<Address>,
    host: Host,
    /// The major version.
    pub version: u32,
    pub is_standby: bool,
}

impl Address {
    /// The first host that answers and is not in recovery.
    pub async fn primary(&self) -> Result<Server, SourceError> {
        let (server, wire) = self.find(false).await?;
        wire.close().await;
        Ok(server)
    }

    /// As [`Address::primary`], with the connection that found it.
    pub async fn connect_to_primary(&self) -> Result<(Server, Sql), SourceError> {
        let (server, wire) = self.find(false).await?;
        let sql = server.sql_on(wire).await?;
        Ok((server, sql))
    }

    /// The first host that answers.
    pub async fn any_server(&self) -> Result<Server, SourceError> {
        let (server, wire) = self.find(true).await?;
        wire.close().await;
        Ok(server)
    }

    async fn find(&self, standby_serves: bool) -> Result<(Server, Wire), SourceError> {
        let (address, mut errors) = (Arc::new(self.clone()), Vec::new());
        for host in &self.hosts {
            let server = Server {
                address: address.clone(),
                host: host.clone(),
                version: 0,
                is_standby: false,
            };
            match server.examine().await {
                Ok((server, wire)) if standby_serves || !server.is_standby => {
                    return Ok((server, wire));
                }
                Ok((_, wire)) => {
                    wire.close().await;
                    errors.push(SourceError::Standby { host: host.to_string() });
                }
                Err(error) => errors.push(error),
            }
        }
        // That one host is a standby says least: the primary may be the one that failed.
        errors.sort_by_key(|error| matches!(error, SourceError::Standby { .. }));
        let no_host = || SourceError::InvalidAddress {
            reason: "none is configured, and this command needs source.url".into(),
        };
        Err(errors.into_iter().next().unwrap_or_else(no_host))
    }
}

impl Server {
    pub(crate) fn user(&self) -> &str {
        &self.address.user
    }

    pub(crate) fn application_name(&self) -> &str {
        &self.address.application_name
    }

    /// Sets nothing, since a pooler would hand the settings on to its other clients.
    async fn examine(mut self) -> Result<(Server, Wire), SourceError> {
        let mut wire = self.log_in(false).await?;
        wire.patience = self.address.connect_timeout;
        let [pid, in_recovery, version] = wire.query_row(EXAMINATION).await?;
        // A pooler makes up the process id that it announces, but so do some proxies that pool nothing.
        let is_announced =
            wire.cancel_key.is_some_and(|(announced, _)| pid.parse() == Ok(announced));
        if !is_announced && wire.query_row(HAS_OUR_STARTUP).await? != ["t"] {
            return Err(SourceError::Pooler { host: self.host.to_string() });
        }
        if self.address.tls.needs_certificate
            && wire.query_row(HAS_CLIENT_CERTIFICATE).await? != ["t"]
        {
            let fix = "sslcertmode=require needs sslcert here, and ssl_ca_file on the server";
            return Err(self.refused("no client certificate was used", fix));
        }
        self.version = version.parse::<u32>().unwrap_or(0) / 10_000;
        self.is_standby = in_recovery == "t";
        if self.version < OLDEST_VERSION {
            return Err(SourceError::TooOld { host: self.host.to_string(), version: self.version });
        }
        Ok((self, wire))
    }

    fn pinned_settings(&self) -> String {
        let transaction_timeout =
            if self.version >= 17 { "; SET transaction_timeout = 0" } else { "" };
        format!("{PINNED}{transaction_timeout}")
    }

    pub(crate) async fn wire(&self, replication: bool) -> Result<Wire, SourceError> {
        let mut wire = self.log_in(replication).await?;
        let [pid] =
            wire.query_row(&format!("{}; SELECT pg_backend_pid()", self.pinned_settings())).await?;
        wire.pid = pid.parse().map_err(|_| SourceError::Malformed("a process id is no number"))?;
        // Such a database holds any bytes. If the server checked them, one bad value would stop the
        // stream for all tables; this way it fails only its own.
        if wire.server_encoding == "SQL_ASCII" {
            wire.query("SET client_encoding = SQL_ASCII").await?;
        }
        Ok(wire)
    }

    /// Tries the kinds of encryption that `sslmode` allows, in its order.
    async fn log_in(&self, replication: bool) -> Result<Wire, SourceError> {
        let mode = match self.host.socket_path() {
            Some(_) => SslMode::Disable,
            None => self.address.tls.mode,
        };
        let encrypts_first = mode >= SslMode::Prefer;
        let mut result = self.attempt(replication, encrypts_first).await;
        if let Err(error) = &result
            && matches!(mode, SslMode::Allow | SslMode::Prefer)
            && let Some(downgrade) = cause_for_other_transport(error)
            && let Ok((wire, mut outcome)) = self.attempt(replication, !encrypts_first).await
        {
            outcome.downgrades.extend(encrypts_first.then_some(downgrade));
            result = Ok((wire, outcome));
        }
        let (wire, outcome) = result.map_err(|error| self.explain_refusal(error))?;
        outcome.log(self.user(), &self.host.to_string(), replication);
        Ok(wire)
    }

    async fn attempt(
        &self,
        replication: bool,
        encrypts: bool,
    ) -> Result<(Wire, Outcome), SourceError> {
        let (address, host) = (&self.address, &self.host);
        let unreachable =
            |reason: String| SourceError::Unreachable { host: host.to_string(), reason };
        let started = async {
            let opened = address.socket.open(host, replication).await;
            let Opened { socket, link, is_local } =
                opened.map_err(|error| unreachable(error.to_string()))?;
            let Channel { socket, binding, downgrades } = match encrypts {
                true => tls::secure(&address.tls, host, socket).await?,
                false => Channel::plain(socket),
            };
            let mut wire = Wire::new(self.clone(), socket, link);
            login::start(self, &mut wire, binding, replication).await?;
            Ok((wire, Outcome { downgrades, is_local }))
        };
        let started = tokio::time::timeout(address.connect_timeout, started).await;
        started.unwrap_or_else(|_| Err(unreachable("it did not answer in time".into())))
    }

    fn explain_refusal(&self, error: SourceError) -> SourceError {
        let reported = match &error {
            SourceError::Server(reported) => reported,
            // Under TLS 1.3, the server judges our certificate after our side of the handshake is over.
            SourceError::Disconnected { reason } if reason.contains(" alert ") => {
                return self.refused(reason, "Check the certificate in sslcert");
            }
            _ => return error,
        };
        let fix = match reported.code.as_str() {
            "28P01" => "Check the user and password",
            "28000" => "Check the user, sslmode, and the server's pg_hba.conf",
            "3D000" => "Check the database's name",
            _ => return error,
        };
        self.refused(reported.to_string(), fix)
    }

    fn refused(&self, reason: impl Into<String>, fix: &'static str) -> SourceError {
        SourceError::LoginRefused { host: self.host.to_string(), reason: reason.into(), fix }
    }

    /// Asks the server to cancel a backend's statement.
    fn cancel(&self, pid: i32, secret: i32) -> std::io::Result<()> {
        let mut request = bytes::BytesMut::new();
        postgres_protocol::message::frontend::cancel_request(pid, secret, &mut request);
        socket::send_and_close(&self.host, &request)
    }
}

/// Why a login failed, if it may succeed with or without TLS instead. A wrong password is no such
/// cause, unlike in libpq, which would send it again in the clear.
fn cause_for_other_transport(error: &SourceError) -> Option<Downgrade> {
    match error {
        SourceError::Tls { reason, .. } => Some(Downgrade::HandshakeFailed(reason.clone())),
        SourceError::Server(refusal) if refusal.code == "28000" => Some(Downgrade::LoginRefused),
        _ => None,
    }
}
