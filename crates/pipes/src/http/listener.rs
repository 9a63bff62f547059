//! Accepts connections for the routes, with TLS if that is configured.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_openssl::SslStream;
use tower::ServiceExt;

use super::routes::{Inboxes, router};
use crate::error::{Error, Result};

const MOST_CONNECTIONS: usize = 512;
const HEAD_WITHIN: Duration = Duration::from_secs(30);
const BUFFER_BYTES: usize = 128 << 10;

/// The section `[ingest]`.
#[derive(Clone, PartialEq)]
pub struct IngestSettings {
    pub listen: Option<SocketAddr>,
    /// The files of the certificate and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub max_request: usize,
    /// The least time between two commits of a pipe.
    pub interval: Duration,
}

impl Default for IngestSettings {
    fn default() -> Self {
        Self {
            listen: None,
            tls: None,
            max_request: 64 << 20,
            interval: Duration::from_millis(100),
        }
    }
}

impl IngestSettings {
    pub(crate) fn acceptor(&self) -> Result<Option<SslAcceptor>> {
        let build = |(certificate, key): &(PathBuf, PathBuf)| {
            let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
            builder.set_certificate_chain_file(certificate)?;
            builder.set_private_key_file(key, SslFiletype::PEM)?;
            builder.check_private_key().map(|()| builder.build())
        };
        self.tls.as_ref().map(build).transpose().map_err(|errors| {
            let reason = errors.errors().first().and_then(|it| it.reason()).unwrap_or("a file cannot be read");
            Error::Stopped(format!("ingest.tls_cert_file and ingest.tls_key_file are not usable: {reason}. Give a PEM certificate and its key"))
        })
    }
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<SslAcceptor>,
    router: Router,
}

async fn exchange(socket: impl AsyncRead + AsyncWrite + Unpin, router: Router) -> Option<()> {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEAD_WITHIN).max_buf_size(BUFFER_BYTES);
    server
        .serve_connection(
            TokioIo::new(socket),
            service_fn(|request| router.clone().oneshot(request)),
        )
        .await
        .ok()
}

async fn connection(socket: TcpStream, tls: Option<SslAcceptor>, router: Router) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let Some(tls) = tls else { return exchange(socket, router).await };
    let mut socket = SslStream::new(Ssl::new(tls.context()).ok()?, socket).ok()?;
    tokio::time::timeout(HEAD_WITHIN, Pin::new(&mut socket).accept()).await.ok()?.ok()?;
    exchange(socket, router).await
}

impl Listener {
    /// None if no address is configured.
    pub(crate) async fn bind(settings: &IngestSettings, inboxes: Inboxes) -> Result<Option<Self>> {
        let (Some(address), tls) = (settings.listen, settings.acceptor()?) else { return Ok(None) };
        let failed = |error| {
            Error::Unavailable(format!("cannot listen on {address}: {error}. Change ingest.listen"))
        };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        tracing::info!(address = %socket.local_addr().unwrap_or(address), tls = tls.is_some(), "taking rows");
        Ok(Some(Self { socket, tls, router: router(inboxes) }))
    }

    pub async fn serve(self) -> Infallible {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            if connections.len() >= MOST_CONNECTIONS {
                connections.join_next().await;
            }
            match self.socket.accept().await {
                Ok((socket, _)) => drop(connections.spawn(connection(
                    socket,
                    self.tls.clone(),
                    self.router.clone(),
                ))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }
}
