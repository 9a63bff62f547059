//! Connections of two kinds, which share one way of finding the host, securing the socket and
//! pinning the session's settings: [`Sql`] from tokio-postgres, and our own [`Wire`], which has the
//! replication mode that tokio-postgres lacks and reads in large chunks.

mod address;
mod login;
mod sql;
mod tls;
mod wire;

use std::sync::Arc;
use std::time::Duration;

pub use address::Address;
use address::{Host, SslMode};
use futures::FutureExt;
use futures::future::BoxFuture;
use socket2::{SockRef, TcpKeepalive};
pub use sql::Sql;
use tls::{Channel, Encryption};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, UnixStream};
pub(crate) use wire::{Frames, Wire, frames, server_error};

use crate::SourceError;
use crate::pace::{Link, NARROW_WINDOW};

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

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
pub(crate) type Socket = Box<dyn Io>;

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
        self.find(false).await
    }

    /// The first host that answers.
    pub async fn any_server(&self) -> Result<Server, SourceError> {
        self.find(true).await
    }

    async fn find(&self, standby_serves: bool) -> Result<Server, SourceError> {
        let (address, mut errors) = (Arc::new(self.clone()), Vec::new());
        for host in &self.hosts {
            let server = Server {
                address: address.clone(),
                host: host.clone(),
                version: 0,
                is_standby: false,
            };
            match server.examine().await {
                Ok(server) if standby_serves || !server.is_standby => return Ok(server),
                Ok(_) => errors.push(SourceError::Standby { host: host.to_string() }),
                Err(error) => errors.push(error),
            }
        }
        // That one host is a standby says least: the primary may be the one that failed.
        errors.sort_by_key(|error| matches!(error, SourceError::Standby { .. }));
        let no_host = || SourceError::InvalidAddress { reason: "it names no host".into() };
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
    async fn examine(mut self) -> Result<Server, SourceError> {
        let mut wire = self
            .log_in(false, |server, channel| login::start(server, channel, false).boxed())
            .await?;
        let query = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(), \
                     pg_catalog.current_setting('server_version_num')";
        let row = tokio::time::timeout(self.address.connect_timeout, wire.query_row(query)).await;
        let [pid, in_recovery, version] =
            row.map_err(|_| SourceError::Silent(self.address.connect_timeout))??;
        // A pooler makes up the process id that it announces.
        if pid != wire.pid.to_string() {
            return Err(SourceError::Pooler { host: self.host.to_string() });
        }
        wire.close().await;
        self.version = version.parse::<u32>().unwrap_or(0) / 10_000;
        self.is_standby = in_recovery == "t";
        if self.version < OLDEST_VERSION {
            return Err(SourceError::TooOld { host: self.host.to_string(), version: self.version });
        }
        Ok(self)
    }

    fn pinned_settings(&self) -> String {
        let transaction_timeout =
            if self.version >= 17 { "; SET transaction_timeout = 0" } else { "" };
        format!("{PINNED}{transaction_timeout}")
    }

    pub(crate) async fn wire(&self, replication: bool) -> Result<Wire, SourceError> {
        let mut wire = match replication {
            true => {
                self.log_in(true, |server, channel| login::start(server, channel, true).boxed())
                    .await?
            }
            false => {
                self.log_in(false, |server, channel| login::start(server, channel, false).boxed())
                    .await?
            }
        };
        wire.query(&self.pinned_settings()).await?;
        // Such a database holds any bytes. If the server checked them, one bad value would stop the
        // stream for all tables; this way it fails only its own.
        if wire.server_encoding == "SQL_ASCII" {
            wire.query("SET client_encoding = SQL_ASCII").await?;
        }
        Ok(wire)
    }

    /// On loopback, one that `streams` gets the narrow window that [`crate::pace`] wants.
    async fn socket(&self, streams: bool) -> std::io::Result<(Socket, Link)> {
        if let Some(path) = self.host.socket_path() {
            return Ok((Box::new(UnixStream::connect(path).await?), Link::Unix));
        }
        let mut connected = Err(std::io::Error::other("the name has no address"));
        for address in tokio::net::lookup_host((self.host.name.as_str(), self.host.port)).await? {
            let is_narrow = streams && address.ip().is_loopback();
            let connect = async {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                // Only before connecting: a window that shrinks later drops packets, and can stall for good.
                if is_narrow {
                    socket.set_recv_buffer_size(NARROW_WINDOW as u32)?;
                }
                Ok((socket.connect(address).await?, is_narrow))
            };
            connected = connect.await;
            if connected.is_ok() {
                break;
            }
        }
        let (socket, is_narrow) = connected?;
        socket.set_nodelay(true)?;
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(30))
            .with_interval(Duration::from_secs(10));
        SockRef::from(&socket).set_tcp_keepalive(&probes)?;
        Ok((Box::new(socket), if is_narrow { Link::Loopback } else { Link::Network }))
    }

    /// Tries the kinds of encryption that `sslmode` allows, in its order.
    async fn log_in<T>(
        &self,
        streams: bool,
        start: for<'a> fn(&'a Server, Channel) -> BoxFuture<'a, Result<T, SourceError>>,
    ) -> Result<T, SourceError> {
        let (first, second) = match self.address.ssl_mode {
            _ if self.host.socket_path().is_some() => (Encryption::Disable, None),
            SslMode::Disable => (Encryption::Disable, None),
            SslMode::Allow => (Encryption::Disable, Some(Encryption::Require)),
            SslMode::Prefer => (Encryption::Prefer, Some(Encryption::Disable)),
            _ => (Encryption::Require, None),
        };
        let attempt = |encryption| async move {
            let unreachable =
                |reason: String| SourceError::Unreachable { host: self.host.to_string(), reason };
            let started = async {
                let (socket, link) =
                    self.socket(streams).await.map_err(|error| unreachable(error.to_string()))?;
                start(self, Channel { link, ..tls::secure(self, socket, encryption).await? }).await
            };
            let started = tokio::time::timeout(self.address.connect_timeout, started).await;
            started.unwrap_or_else(|_| Err(unreachable("it did not answer in time".into())))
        };
        let result = match (attempt(first).await, second) {
            (Err(error), Some(second))
                if error.code() == Some("28000") || matches!(error, SourceError::Tls { .. }) =>
            {
                attempt(second).await.map_err(|_| error)
            }
            (result, _) => result,
        };
        result.map_err(|error| self.explain_refusal(error))
    }

    fn explain_refusal(&self, error: SourceError) -> SourceError {
        let SourceError::Server(reported) = &error else { return error };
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

    /// Asks the server to cancel a backend's statement. It blocks, briefly, so that `Drop` can use it.
    fn cancel(&self, pid: i32, secret: i32) -> std::io::Result<()> {
        use std::io::Write;
        use std::net::ToSocketAddrs;
        let mut request = bytes::BytesMut::new();
        postgres_protocol::message::frontend::cancel_request(pid, secret, &mut request);
        if let Some(path) = self.host.socket_path() {
            return std::os::unix::net::UnixStream::connect(path)?.write_all(&request);
        }
        let connect =
            |address| std::net::TcpStream::connect_timeout(&address, Duration::from_secs(1)).ok();
        let socket = (self.host.name.as_str(), self.host.port).to_socket_addrs()?.find_map(connect);
        socket.map_or(Ok(()), |mut socket| socket.write_all(&request))
    }
}
