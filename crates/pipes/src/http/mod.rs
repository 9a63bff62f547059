//! This module takes rows from HTTP requests. A request is parsed whole before any of it goes to the table, so one
//! that is refused leaves no trace. Those that arrive during a commit share the next, and are answered after it.

mod channels;
mod inbox;
mod listener;
mod routes;

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde_json::json;
use tokio::sync::oneshot;
use waldelta_writer::Position;

use self::channels::{Channels, MOST_CHANNELS, Verdict};
use self::inbox::{Answer, Request, refusal};
pub(crate) use self::inbox::{Inbox, read_tokens};
pub use self::listener::{IngestSettings, Listener};
use crate::error::{Error, Result};
use crate::formats::{self, Compression};
use crate::shape::{Parcel, Shaper};
use crate::source::{Intake, Source, TURN};
use crate::step::Step;

/// A request's rows may take this many times `ingest.max_request` in memory, or at least `LEAST_ROW_BYTES`.
const ROW_BYTES_FACTOR: usize = 3;
const LEAST_ROW_BYTES: usize = 64 << 20;

pub(crate) struct Requests {
    inbox: Arc<Inbox>,
    channels: Channels,
    /// What the next commit answers.
    waiting: Vec<(oneshot::Sender<Answer>, serde_json::Value)>,
    is_committing: Arc<AtomicBool>,
    interval: Duration,
    commit_at: Instant,
}

impl Requests {
    pub(crate) fn open(inbox: Arc<Inbox>, stored: &Position, interval: Duration) -> Self {
        Self {
            inbox,
            channels: Channels::of(stored),
            waiting: Vec::new(),
            is_committing: Arc::default(),
            interval,
            commit_at: Instant::now(),
        }
    }

    fn unpack(&self, compression: Compression, body: Vec<u8>) -> Result<Vec<u8>> {
        if compression == Compression::None {
            return Ok(body);
        }
        let (mut plain, most) = (Vec::new(), self.inbox.max_request);
        match compression.open(&body[..])?.take(most as u64 + 1).read_to_end(&mut plain)? > most {
            true => Err(Error::TooLarge(format!(
                "it unpacks to more than ingest.max_request, {most} bytes"
            ))),
            false => Ok(plain),
        }
    }

    fn parse(&self, request: &mut Request, intake: &mut Intake) -> Result<Vec<Step>> {
        let (mut steps, mut room) =
            (Vec::new(), (self.inbox.max_request * ROW_BYTES_FACTOR).max(LEAST_ROW_BYTES));
        let emit = &mut |step: Step| {
            room = room.checked_sub(step.bytes()).ok_or_else(|| {
                Error::TooLarge("its rows take too much memory. Send fewer at a time".into())
            })?;
            steps.push(step);
            Ok(())
        };
        if request.deletes && intake.pipe.key.is_empty() {
            return Err(Error::Unreadable("op=delete needs a pipe with a `key`".into()));
        }
        let body = self.unpack(request.compression, std::mem::take(&mut request.body))?;
        let channel = request.channel.as_ref().map(|(name, offset)| (name.as_str(), *offset));
        let parcel = Parcel::Request { channel, id: uuid::Uuid::new_v4() };
        let shaper = &mut Shaper {
            pipe: &intake.pipe,
            columns: &mut intake.columns,
            parcel,
            deletes: request.deletes,
            emit,
        };
        match request.format {
            _ if body.starts_with(&[0x1f, 0x8b]) => {
                Err(Error::Unreadable("it is gzip. Send it with Content-Encoding: gzip".into()))
            }
            Some(format) => formats::read(format, &body[..], shaper),
            None => formats::columnar::read_arrow(&body, shaper),
        }?;
        Ok(steps)
    }

    /// Returns the answer, which is to wait for the next commit if it is Ok.
    fn take(
        &mut self,
        request: &mut Request,
        intake: &mut Intake,
    ) -> Result<Result<serde_json::Value, Answer>> {
        if let Some((name, offset)) = &request.channel {
            let repeated = json!({"rows": 0, "rejected": 0, "duplicate": true});
            let committed = self.inbox.committed().as_ref().and_then(|all| all.get(name).copied());
            match self.channels.judge(name, *offset) {
                Verdict::Write => {}
                Verdict::Repeated if committed >= Some(*offset) => {
                    return Ok(Err((StatusCode::OK, repeated)));
                }
                Verdict::Repeated => return Ok(Ok(repeated)),
                Verdict::OutOfTurn(next) => {
                    let reason =
                        format!("the channel's offsets are consecutive, and its next is {next}");
                    return Ok(Err((StatusCode::CONFLICT, json!({"error": reason, "next": next}))));
                }
                Verdict::TooManyChannels => {
                    let reason = format!(
                        "the pipe has {MOST_CHANNELS} channels, which is the limit. Use one of those"
                    );
                    return Ok(Err(refusal(StatusCode::BAD_REQUEST, reason)));
                }
            }
        }
        let (columns, mut counts) = (intake.columns.clone(), [0, 0]);
        let steps = match self.parse(request, intake).inspect_err(|_| intake.columns = columns) {
            Ok(steps) => steps,
            Err(Error::TooLarge(reason)) => {
                return Ok(Err(refusal(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("the request is refused: {reason}"),
                )));
            }
            Err(error) => {
                return Ok(Err(refusal(
                    StatusCode::BAD_REQUEST,
                    format!("the request is refused: {error}"),
                )));
            }
        };
        for step in steps {
            match &step {
                Step::Rows(batch) => counts[0] += batch.rows.num_rows(),
                Step::Rejected(all) => counts[1] += all.len(),
                Step::Delete(_) => {}
            }
            intake.outlet.send(step)?;
        }
        if let Some((name, offset)) = &request.channel {
            self.channels.advance(name, *offset);
        }
        Ok(Ok(json!({"rows": counts[0], "rejected": counts[1], "duplicate": false})))
    }

    fn commit(&mut self, intake: &mut Intake) -> Result<()> {
        let (waiting, position, offsets) =
            (std::mem::take(&mut self.waiting), self.channels.position(), self.channels.offsets());
        let (inbox, is_committing) = (self.inbox.clone(), self.is_committing.clone());
        self.is_committing.store(true, Relaxed);
        self.commit_at = Instant::now() + self.interval;
        intake.outlet.loader.send(0, move |tables| {
            tables.commit(&position)?;
            if let Some(committed) = &mut *inbox.committed() {
                *committed = offsets;
            }
            is_committing.store(false, Relaxed);
            waiting
                .into_iter()
                .for_each(|(answer, body)| drop(answer.send((StatusCode::OK, body))));
            Ok(())
        })
    }
}

impl Source for Requests {
    fn turn(&mut self, intake: &mut Intake) -> Result<()> {
        if self.inbox.committed().is_none() {
            // Once all that was taken is committed, the channels' offsets are the table's.
            self.flush(intake)?;
            *self.inbox.committed() = Some(self.channels.offsets());
        }
        let due_in = self
            .commit_at
            .saturating_duration_since(Instant::now())
            .clamp(Duration::from_micros(200), TURN);
        // A client that has given up sends its request again.
        if let Some(mut request) = self
            .inbox
            .next(if self.waiting.is_empty() { TURN } else { due_in })
            .filter(|it| !it.answer.is_closed())
        {
            let taken = self.take(&mut request, intake)?;
            drop(request.room);
            match taken {
                Ok(body) => self.waiting.push((request.answer, body)),
                Err(answer) => drop(request.answer.send(answer)),
            }
        }
        let is_due = !self.waiting.is_empty()
            && self.commit_at <= Instant::now()
            && !self.is_committing.load(Relaxed);
        if is_due { self.commit(intake) } else { Ok(()) }
    }

    fn flush(&mut self, intake: &mut Intake) -> Result<()> {
        if !self.waiting.is_empty() {
            self.commit(intake)?;
        }
        intake.outlet.loader.call(|_| Ok(()))
    }

    /// Each request that has been answered is in the lake already.
    fn catch_up(&mut self, intake: &mut Intake) -> Result<()> {
        self.flush(intake)
    }

    fn replay(&mut self, _: &mut Intake, _: bool) -> Result<Position> {
        Ok(Position::default())
    }

    fn loss(&mut self, _: &Intake) -> Result<Option<String>> {
        Ok(Some("requests cannot be read again".into()))
    }

    fn lag(&self) -> Option<u64> {
        Some(self.waiting.len() as u64)
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        *self.inbox.committed() = None;
        std::iter::from_fn(|| self.inbox.next(Duration::ZERO)).for_each(drop);
    }
}
