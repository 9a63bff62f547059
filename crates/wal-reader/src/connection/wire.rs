//! The frontend/backend protocol over one socket: simple queries, and COPY data in large chunks.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::{Server, Socket};
use crate::pace::Link;
use crate::{ServerError, SourceError};

const HEADER_BYTES: usize = 5;
/// Postgres cannot build a longer message.
pub(crate) const LONGEST_MESSAGE: usize = 1 << 30;
/// Before the login is over, the peer may not even be Postgres.
const LONGEST_LOGIN_MESSAGE: usize = 1 << 16;
const BULK_READ_BYTES: usize = 1 << 20;
const ANSWER_WITHIN: Duration = Duration::from_secs(120);

/// The length of the message at the start of `bytes`, once its header is there.
fn message_length(bytes: &[u8], limit: usize) -> Result<Option<usize>, SourceError> {
    let Some(&[_, a, b, c, d]) = bytes.first_chunk() else { return Ok(None) };
    match u32::from_be_bytes([a, b, c, d]) as usize {
        length if (4..=limit).contains(&length) => Ok(Some(length + 1)),
        _ => Err(SourceError::Malformed("its length is out of range (the limit is 1 GiB)")),
    }
}

/// The tag and body of each message in what [`Frames::read`] returned.
pub(crate) fn frames(mut bytes: &mut [u8]) -> impl Iterator<Item = (u8, &mut [u8])> {
    std::iter::from_fn(move || {
        let length = message_length(bytes, LONGEST_MESSAGE).ok()??;
        let (header, body) = bytes.split_off_mut(..length)?.split_at_mut(HEADER_BYTES);
        Some((header[0], body))
    })
}

/// Reads the body of an ErrorResponse.
pub(crate) fn server_error(body: &[u8]) -> SourceError {
    let mut error = ServerError::default();
    for (kind, text) in body.split(|&byte| byte == 0).filter_map(<[u8]>::split_first) {
        let text = String::from_utf8_lossy(text).into_owned();
        match kind {
            b'C' => error.code = text,
            b'M' => error.message = text,
            b'D' => error.detail = Some(text),
            b'H' => error.hint = Some(text),
            _ => {}
        }
    }
    SourceError::Server(error)
}

/// Reads one field of a result.
pub(crate) fn parse<T: std::str::FromStr>(text: &str) -> Result<T, SourceError> {
    text.parse().map_err(|_| SourceError::Malformed("a result has the wrong form"))
}

/// Bytes that have arrived, cut at the ends of messages.
#[derive(Default)]
pub(crate) struct Frames {
    buffer: BytesMut,
}

impl Frames {
    /// At least one whole message; with `bulk`, all that have arrived.
    pub(crate) async fn read(
        &mut self,
        socket: &mut (impl AsyncRead + Unpin),
        bulk: bool,
        limit: Option<usize>,
        silence: Duration,
    ) -> Result<BytesMut, SourceError> {
        loop {
            let (mut whole, mut wanted) = (0, 0);
            while let Some(length) =
                message_length(&self.buffer[whole..], limit.unwrap_or(LONGEST_MESSAGE))?
            {
                if whole + length > self.buffer.len() || whole > 0 && !bulk {
                    wanted = length;
                    break;
                }
                whole += length;
            }
            if whole > 0 {
                let messages = self.buffer.split_to(whole);
                // What is left would keep the memory of a huge message.
                if whole > 8 * BULK_READ_BYTES {
                    self.buffer = self.buffer[..].into();
                }
                return Ok(messages);
            }
            let (missing, room) = (
                wanted.saturating_sub(self.buffer.len()),
                if bulk { BULK_READ_BYTES } else { 8192 },
            );
            if self.buffer.capacity() - self.buffer.len() < missing.max(room / 4) {
                self.buffer.reserve(missing.max(room));
            }
            match tokio::time::timeout(silence, socket.read_buf(&mut self.buffer)).await {
                Err(_) => return Err(SourceError::Silent(silence)),
                Ok(Ok(0)) => {
                    return Err(SourceError::Disconnected {
                        reason: "the server closed it".into(),
                    });
                }
                Ok(read) => read?,
            };
        }
    }
}

pub(crate) struct Wire {
    server: Server,
    socket: Socket,
    pub(crate) link: Link,
    incoming: Frames,
    /// The backend's own process id, once [`Server::wire`] has asked for it.
    pub(crate) pid: i32,
    /// What the login announced. Behind a proxy, its process id is made up.
    pub(super) cancel_key: Option<(i32, i32)>,
    pub(super) is_logged_in: bool,
    pub(super) server_encoding: String,
    /// How long the server may be silent while we wait for it.
    pub(crate) patience: Duration,
    /// Whether a statement runs, which dropping the connection must cancel: a backend that waits
    /// for a lock does not notice a closed socket.
    busy: bool,
}

impl Wire {
    pub(super) fn new(server: Server, socket: Socket, link: Link) -> Self {
        let (incoming, server_encoding) = (Frames::default(), String::new());
        Self {
            server,
            socket,
            link,
            incoming,
            pid: 0,
            cancel_key: None,
            is_logged_in: false,
            server_encoding,
            patience: ANSWER_WITHIN,
            busy: false,
        }
    }

    pub(super) async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), SourceError> {
        let mut buffer = BytesMut::new();
        write(&mut buffer)?;
        self.socket.write_all(&buffer).await?;
        Ok(self.socket.flush().await?)
    }

    /// One message, which is not an error.
    async fn receive_frame(&mut self) -> Result<BytesMut, SourceError> {
        let limit = (!self.is_logged_in).then_some(LONGEST_LOGIN_MESSAGE);
        let frame = self.incoming.read(&mut self.socket, false, limit, self.patience).await?;
        if frame[0] == b'E' {
            self.busy = false;
            return Err(server_error(&frame[HEADER_BYTES..]));
        }
        Ok(frame)
    }

    pub(super) async fn receive(&mut self) -> Result<Message, SourceError> {
        let parsed = Message::parse(&mut self.receive_frame().await?);
        parsed.ok().flatten().ok_or(SourceError::Malformed("it is not one that this moment allows"))
    }

    /// Starts a statement. After an error the connection is of no further use.
    pub(crate) async fn start(&mut self, sql: &str) -> Result<(), SourceError> {
        self.busy = true;
        self.send(|buffer| frontend::query(sql, buffer)).await
    }

    /// The rows of all statements in `sql`, as text, with NULL as the empty string.
    pub(crate) async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>, SourceError> {
        self.start(sql).await?;
        let mut rows = Vec::new();
        loop {
            match self.receive().await? {
                Message::DataRow(row) => {
                    let text = |range: Option<std::ops::Range<usize>>| {
                        Ok(String::from_utf8_lossy(&row.buffer()[range.unwrap_or(0..0)])
                            .into_owned())
                    };
                    rows.push(row.ranges().map(text).collect()?);
                }
                Message::ReadyForQuery(_) => {
                    self.busy = false;
                    return Ok(rows);
                }
                _ => {}
            }
        }
    }

    pub(crate) async fn query_row<const N: usize>(
        &mut self,
        sql: &str,
    ) -> Result<[String; N], SourceError> {
        let row = self.query(sql).await?.pop().and_then(|row| row.try_into().ok());
        row.ok_or(SourceError::Malformed("a result has the wrong shape"))
    }

    /// Runs statements that may as well fail, and gives each at most `time`. The connection stays usable unless
    /// it has broken.
    pub(crate) async fn try_for(&mut self, time: Duration, sql: &str) {
        let limited = format!("SET LOCAL statement_timeout = {}; {sql}", time.as_millis());
        if let Err(SourceError::Server(_)) = self.query(&limited).await {
            while self.receive_frame().await.is_ok_and(|frame| frame[0] != b'Z') {}
        }
    }

    /// All whole messages that have arrived. Call [`Wire::finished`] on meeting ReadyForQuery.
    pub(crate) async fn receive_bulk(&mut self) -> Result<BytesMut, SourceError> {
        self.incoming.read(&mut self.socket, true, None, self.patience).await
    }

    pub(crate) fn finished(&mut self) {
        self.busy = false;
    }

    /// Runs a statement that enters copy-both mode, and gives up the socket.
    pub(crate) async fn into_copy_both(
        mut self,
        sql: &str,
    ) -> Result<(Socket, Frames), SourceError> {
        self.start(sql).await?;
        while self.receive_frame().await?[0] != b'W' {}
        self.busy = false;
        let incoming = std::mem::take(&mut self.incoming);
        Ok((self.into_socket(), incoming))
    }

    pub(super) fn into_socket(mut self) -> Socket {
        std::mem::replace(&mut self.socket, Box::new(tokio::io::empty()))
    }

    /// Ends the session in a way that leaves no complaint in the server's log.
    pub(crate) async fn close(mut self) {
        let terminate = |buffer: &mut BytesMut| {
            frontend::terminate(buffer);
            Ok(())
        };
        let _ = self.send(terminate).await;
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        if let Some((pid, secret)) = self.cancel_key.filter(|_| self.busy) {
            let _ = self.server.cancel(pid, secret);
        }
    }
}
