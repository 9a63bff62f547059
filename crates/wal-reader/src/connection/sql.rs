use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{Client, Config, Row, Statement};
use tokio_util::task::AbortOnDropHandle;

use super::{Server, tls::Channel};
use crate::SourceError;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);

type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// A connection for short statements, none of which can hang.
pub struct Sql {
    client: Client,
    pub(crate) server: Server,
    patience: Duration,
    prepared: Mutex<HashMap<String, Statement>>,
    _driver: AbortOnDropHandle<()>,
}

impl Server {
    pub async fn sql(&self) -> Result<Sql, SourceError> {
        let sql = self.log_in(false, |server, channel| Box::pin(server.start_sql(channel))).await?;
        // Our commits must not wait for a synchronous standby. Our queries look up a few rows of
        // catalogs that may be huge, and whose statistics may be stale.
        let own = "SET synchronous_commit = local; SET lock_timeout = '3s'; SET enable_seqscan = off;
                   SET enable_hashjoin = off; SET enable_mergejoin = off; SET plan_cache_mode = force_generic_plan";
        sql.run(&format!("{}; {own}", self.pinned_settings())).await?;
        Ok(sql)
    }

    async fn start_sql(&self, channel: Channel) -> Result<Sql, SourceError> {
        let (address, mut config) = (&self.address, Config::new());
        config
            .user(&address.user)
            .dbname(&address.database)
            .application_name(&address.application_name);
        // Direct negotiation sends no request for TLS: it only calls `Secured`.
        config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        config.channel_binding(address.channel_binding);
        if let Some(options) = &address.options {
            config.options(options);
        }
        if let Some(password) = address.password(&self.host)? {
            config.password(password.expose_secret());
        }
        let (client, driver) = config.connect_raw(channel, Secured).await?;
        let driver = tokio::spawn(async { drop(driver.await) });
        let (server, prepared) = (self.clone(), Mutex::default());
        Ok(Sql {
            client,
            server,
            patience: ANSWER_WITHIN,
            prepared,
            _driver: AbortOnDropHandle::new(driver),
        })
    }
}

impl Sql {
    /// Takes a shorter silence than usual for a dead connection.
    pub fn limit_patience(&mut self, limit: Duration) {
        self.patience = self.patience.min(limit);
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T, SourceError> {
        Ok(tokio::time::timeout(self.patience, work)
            .await
            .map_err(|_| SourceError::Silent(self.patience))??)
    }

    /// Runs statements that have no parameters, as one transaction.
    pub async fn run(&self, statements: &str) -> Result<(), SourceError> {
        self.in_time(self.client.batch_execute(statements)).await
    }

    pub async fn query(
        &self,
        query: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, SourceError> {
        let prepared = || self.prepared.lock().unwrap_or_else(PoisonError::into_inner);
        let known = prepared().get(query).cloned();
        let statement = match known {
            Some(statement) => statement,
            None => {
                let statement = self.in_time(self.client.prepare(query)).await?;
                prepared().insert(query.to_owned(), statement.clone());
                statement
            }
        };
        self.in_time(self.client.query(&statement, parameters)).await
    }

    /// The first column of each row.
    pub async fn values<T: FromSqlOwned>(
        &self,
        query: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<T>, SourceError> {
        let rows = self.query(query, parameters).await?;
        Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }

    pub async fn value<T: FromSqlOwned>(
        &self,
        query: &str,
        parameters: Parameters<'_>,
    ) -> Result<T, SourceError> {
        self.values(query, parameters)
            .await?
            .pop()
            .ok_or(SourceError::Malformed("a result has no row"))
    }

    /// Each row, by the names of its columns. JSON has OIDs as strings: cast them to `int8`.
    pub(crate) async fn records<T: DeserializeOwned>(
        &self,
        query: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<T>, SourceError> {
        let as_json = format!("SELECT row_to_json(record)::text FROM ({query}) record");
        let parse = |json: String| {
            serde_json::from_str(&json)
                .map_err(|_| SourceError::Malformed("a catalog row has the wrong shape"))
        };
        self.values(&as_json, parameters).await?.into_iter().map(parse).collect()
    }
}

/// Hands tokio-postgres a socket whose encryption is already settled, with its channel binding.
struct Secured;

impl TlsConnect<Channel> for Secured {
    type Stream = Channel;
    type Error = io::Error;
    type Future = std::future::Ready<io::Result<Channel>>;

    fn connect(self, channel: Channel) -> Self::Future {
        std::future::ready(Ok(channel))
    }
}

impl TlsStream for Channel {
    fn channel_binding(&self) -> ChannelBinding {
        self.binding.clone().map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, into)
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
