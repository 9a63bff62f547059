use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{Client, Config, NoTls, Row, Statement};
use tokio_util::task::AbortOnDropHandle;

use super::{Server, Socket, Wire};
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
        self.sql_on(self.log_in(false).await?).await
    }

    pub(super) async fn sql_on(&self, wire: Wire) -> Result<Sql, SourceError> {
        let sql = self.start_sql(wire).await?;
        // Our commits must not wait for a synchronous standby. Our queries look up a few rows of
        // catalogs that may be huge, and whose statistics may be stale.
        let own = "SET synchronous_commit = local; SET lock_timeout = '3s'; SET enable_seqscan = off;
                   SET enable_hashjoin = off; SET enable_mergejoin = off; SET plan_cache_mode = force_generic_plan";
        sql.run(&format!("{}; {own}", self.pinned_settings())).await?;
        Ok(sql)
    }

    async fn start_sql(&self, wire: Wire) -> Result<Sql, SourceError> {
        let socket = LoggedIn::new(wire.into_socket());
        let (client, driver) = Config::new().user(self.user()).connect_raw(socket, NoTls).await?;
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

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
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

/// Hands tokio-postgres a socket on which we have logged in, so that one login serves both kinds of
/// connection. It drops the library's start-up message, and answers as a server that trusts it would.
struct LoggedIn {
    socket: Socket,
    answer: &'static [u8],
}

impl LoggedIn {
    fn new(socket: Socket) -> Self {
        // AuthenticationOk, and ReadyForQuery.
        Self { socket, answer: b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I" }
    }
}

impl AsyncRead for LoggedIn {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.answer.is_empty() {
            return Pin::new(&mut self.socket).poll_read(cx, into);
        }
        Pin::new(&mut self.answer).poll_read(cx, into)
    }
}

impl AsyncWrite for LoggedIn {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.answer.is_empty() {
            return Pin::new(&mut self.socket).poll_write(cx, bytes);
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
