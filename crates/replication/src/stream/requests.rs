//! What commands ask of the writer. A command files a request in the state, and then commits a marker into
//! the stream. The stream stands still at the marker until the requests have been read, which keeps each in
//! order with the changes around it.
//!
//! `verify` needs a batch that ends exactly at its snapshot. That LSN is later than the marker, but is not
//! known until the snapshot has been taken. So the stream also stands still until the request has it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use foldhash::HashSet;
use tokio::task::JoinSet;
use tokio::time::Instant;
use uuid::Uuid;
use waldelta_model::Lsn;
use waldelta_state::{Answer, Ask, Request, StateError};

use crate::context::Context;
use crate::error::Error;
use crate::runtime::now_millis;

/// For requests whose marker could not be sent.
const READ_EVERY: Duration = Duration::from_secs(60);
const READ_FOR_PIN_EVERY: Duration = Duration::from_millis(20);
/// How long the stream may stand still for `verify` to take its snapshot.
pub const PIN_PATIENCE: RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(60);
const FORGET_ANSWERS_AFTER_MS: u64 = 86_400_000;

pub(super) struct Requests {
    reading: JoinSet<Result<Vec<Request>, StateError>>,
    read: Option<Vec<Request>>,
    due: Instant,
    /// Whether a marker has come since the last read began, and whether that read is for one.
    is_marked: bool,
    is_read_for_marker: bool,
    /// Those that are being carried out.
    taken: HashSet<Uuid>,
    /// Those that have been done since the last read began, which may therefore still show them.
    done: HashSet<Uuid>,
    /// The pins whose LSN is not known yet, and how long each may take.
    unplaced_pins: BTreeMap<Uuid, Instant>,
    /// The latest first.
    pins: Vec<(Lsn, Request)>,
}

impl Requests {
    pub(super) fn new() -> Self {
        let (reading, read, taken, done, unplaced_pins, pins) = Default::default();
        let due = Instant::now();
        Self {
            reading,
            read,
            due,
            is_marked: false,
            is_read_for_marker: false,
            taken,
            done,
            unplaced_pins,
            pins,
        }
    }

    pub(super) fn note_marker(&mut self) {
        self.is_marked = true;
    }

    /// Whether there may be requests that came before the stream's position, and are not known yet.
    pub(super) fn are_unread(&self) -> bool {
        self.is_marked || self.is_read_for_marker
    }

    pub(super) fn stop_stream_at(&self, position: Lsn) -> bool {
        self.are_unread()
            || !self.unplaced_pins.is_empty()
            || self.next_pin().is_some_and(|pin| pin <= position)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.reading.is_empty().then_some(self.due)
    }

    pub(super) fn start_read(&mut self, context: &Context) {
        if self.reading.is_empty()
            && self.read.is_none()
            && (self.is_marked || self.due <= Instant::now())
        {
            (self.is_read_for_marker, self.is_marked) = (self.is_marked, false);
            self.done.clear();
            let state = context.state.clone();
            self.reading.spawn(async move { state.requests().await });
        }
    }

    /// Waits for the read that is under way. None if there is none. Safe to cancel.
    pub(super) async fn finish_read(&mut self) -> Option<Result<(), Error>> {
        let read = self.reading.join_next().await?.unwrap_or(Err(StateError::Superseded));
        Some(read.map(|requests| self.read = Some(requests)).map_err(Error::from))
    }

    /// The new requests, oldest first, but for pins, which it keeps. Each must be [finished](Self::finish).
    /// Call between transactions.
    pub(super) async fn take(
        &mut self,
        context: &Context,
        position: Lsn,
    ) -> Result<Vec<Request>, Error> {
        let Some(all) = self.read.take() else { return Ok(Vec::new()) };
        let (mut new, unplaced, now) =
            (Vec::new(), std::mem::take(&mut self.unplaced_pins), Instant::now());
        self.is_read_for_marker = false;
        for request in all {
            if request.answer.is_some() && request.made_at + FORGET_ANSWERS_AFTER_MS < now_millis()
            {
                context.state.delete_request(request.id).await?;
            }
            if request.answer.is_some()
                || self.taken.contains(&request.id)
                || self.done.contains(&request.id)
            {
                continue;
            }
            let Ask::Pin { lsn, patience_ms } = request.ask else {
                self.taken.insert(request.id);
                new.push(request);
                continue;
            };
            let patience = Duration::from_millis(patience_ms)
                .clamp(*PIN_PATIENCE.start(), *PIN_PATIENCE.end());
            match (lsn, unplaced.get(&request.id).copied().unwrap_or(now + patience)) {
                (None, deadline) if deadline > now => {
                    self.unplaced_pins.insert(request.id, deadline);
                }
                (Some(lsn), _) if lsn >= position => {
                    self.taken.insert(request.id);
                    self.pins.push((lsn, request));
                    self.pins.sort_by_key(|&(lsn, _)| std::cmp::Reverse(lsn));
                }
                _ => {
                    self.answer(context, request, Answer::Pinned { versions: BTreeMap::new() })
                        .await?
                }
            }
        }
        self.due =
            now + if self.unplaced_pins.is_empty() { READ_EVERY } else { READ_FOR_PIN_EVERY };
        Ok(new)
    }

    /// Where the next batch must end.
    pub(super) fn next_pin(&self) -> Option<Lsn> {
        self.pins.last().map(|&(lsn, _)| lsn)
    }

    pub(super) fn take_pin_at(&mut self, position: Lsn) -> Option<Request> {
        self.pins.pop_if(|(lsn, _)| *lsn <= position).map(|(_, request)| request)
    }

    pub(super) async fn answer(
        &mut self,
        context: &Context,
        request: Request,
        answer: Answer,
    ) -> Result<(), Error> {
        self.taken.remove(&request.id);
        self.done.insert(request.id);
        context.state.put_request(&Request { answer: Some(answer), ..request }).await?;
        context.state_changed.send_replace(());
        Ok(())
    }

    /// For a request that has no answer.
    pub(super) async fn finish(&mut self, context: &Context, id: Uuid) -> Result<(), Error> {
        self.taken.remove(&id);
        self.done.insert(id);
        Ok(context.state.delete_request(id).await?)
    }
}
