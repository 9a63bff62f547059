//! Where requests wait for their pipe.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use openssl::sha::sha256;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::definition::Format;
use crate::formats::Compression;

const SHORTEST_TOKEN: usize = 16;
const READ_TOKENS_EVERY: Duration = Duration::from_secs(1);

/// A status, and a JSON body.
pub(super) type Answer = (StatusCode, serde_json::Value);

pub(super) fn refusal(status: StatusCode, reason: impl ToString) -> Answer {
    (status, serde_json::json!({"error": reason.to_string()}))
}

pub(super) struct Request {
    pub(super) body: Vec<u8>,
    pub(super) compression: Compression,
    /// None for Arrow.
    pub(super) format: Option<Format>,
    pub(super) channel: Option<(String, u64)>,
    pub(super) deletes: bool,
    /// Dropping it answers that the pipe is not available.
    pub(super) answer: oneshot::Sender<Answer>,
    pub(super) room: Option<OwnedSemaphorePermit>,
}

pub(crate) struct Inbox {
    token_file: PathBuf,
    /// Their hashes, and when they were read.
    tokens: Mutex<Option<(Instant, Vec<[u8; 32]>)>>,
    pub(super) format: Format,
    pub(super) max_request: usize,
    /// The bytes of bodies that may wait.
    pub(super) room: Arc<Semaphore>,
    pub(super) sender: Sender<Request>,
    pub(super) receiver: Mutex<Receiver<Request>>,
    /// Each channel's last committed offset. None unless this process is loading the pipe.
    committed: Mutex<Option<BTreeMap<String, u64>>>,
}

/// The hashes of a file's tokens, of which each line has one.
pub(crate) fn read_tokens(file: &std::path::Path) -> Result<Vec<[u8; 32]>, String> {
    let bytes = std::fs::read(file)
        .map_err(|error| format!("cannot read http.token_file {}: {error}", file.display()))?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let tokens = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
    if tokens.is_empty() || tokens.iter().any(|token| token.len() < SHORTEST_TOKEN) {
        return Err(format!(
            "each token in {} must have at least {SHORTEST_TOKEN} characters. Make one with: openssl rand -hex 32",
            file.display()
        ));
    }
    Ok(tokens.into_iter().map(|token| sha256(token.as_bytes())).collect())
}

impl Inbox {
    pub(crate) fn new(token_file: PathBuf, format: Format, max_request: usize) -> Self {
        let ((sender, receiver), (tokens, committed)) = (channel(), Default::default());
        Self {
            token_file,
            tokens,
            format,
            max_request,
            room: Semaphore::new(2 * max_request).into(),
            sender,
            receiver: receiver.into(),
            committed,
        }
    }

    /// No token is right while the file cannot be read.
    pub(super) fn admits(&self, token: &[u8]) -> bool {
        let mut tokens = self.tokens.lock().unwrap_or_else(PoisonError::into_inner);
        tokens.take_if(|(read, _)| read.elapsed() > READ_TOKENS_EVERY);
        let (_, known) = tokens.get_or_insert_with(|| {
            (
                Instant::now(),
                read_tokens(&self.token_file)
                    .inspect_err(|reason| tracing::error!("{reason}"))
                    .unwrap_or_default(),
            )
        });
        known.iter().any(|known| openssl::memcmp::eq(known, &sha256(token)))
    }

    pub(super) fn committed(&self) -> MutexGuard<'_, Option<BTreeMap<String, u64>>> {
        self.committed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn next(&self, patience: Duration) -> Option<Request> {
        self.receiver.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(patience).ok()
    }
}
