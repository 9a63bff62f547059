//! What commands ask of the writer. They file a request in the state, and then commit a marker
//! into the stream, so the writer hears of it in order and without polling.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Lsn, Target};
use waldelta_state::{Answer, Ask, Consent, Request};
use waldelta_writer::Effort;

use super::Session;
use super::slices::SliceTask;
use super::upkeep::Asked;
use crate::entry::{Entry, State};
use crate::{Error, now_millis};

pub(crate) const MARKER_PREFIX: &str = "waldelta";
/// For requests whose marker could not be sent.
const LOOK_FOR_REQUESTS: Duration = Duration::from_secs(60);
/// How long the stream may stand still for `verify` to take its snapshot.
pub(crate) const PIN_PATIENCE: RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(60);
const FORGET_ANSWERS_AFTER_MS: u64 = 86_400_000;

#[derive(Clone, Copy)]
pub(crate) enum Marker {
    /// Make a cut at or after this point.
    Cut,
    /// Look at the requests.
    Requests,
}

impl Marker {
    pub(crate) fn content(self, pipeline_name: &str) -> String {
        match self {
            Marker::Cut => format!("{pipeline_name} cut"),
            Marker::Requests => format!("{pipeline_name} requests"),
        }
    }
}

impl Session<'_> {
    pub(super) fn on_marker(&mut self, prefix: &[u8], content: &[u8]) {
        let is = |marker: Marker| {
            prefix == MARKER_PREFIX.as_bytes()
                && content == marker.content(&self.pipeline.settings.name).as_bytes()
        };
        if self.audit.is_none() && is(Marker::Cut) {
            (self.wants_cut, self.batch.is_urgent) = (true, true);
        }
        self.batch.has_requests |= self.audit.is_none() && is(Marker::Requests);
    }

    /// Call between transactions.
    pub(super) async fn take_requests(&mut self) -> Result<(), Error> {
        self.requests_due = Instant::now() + LOOK_FOR_REQUESTS;
        for request in self.pipeline.state.requests().await? {
            match &request.ask {
                _ if request.answer.is_some()
                    && request.made_at + FORGET_ANSWERS_AFTER_MS < now_millis() =>
                {
                    self.pipeline.state.delete_request(request.id).await?;
                }
                _ if request.answer.is_some() || self.taken_requests.contains(&request.id) => {}
                Ask::Resync { targets, .. } | Ask::Discard { targets } => {
                    self.resync(&request, self.indexes_of(targets)).await?
                }
                Ask::ResyncAll => {
                    let is_wanted = |&index: &usize| {
                        !matches!(self.entries[index].state, State::Ignored | State::Skipped { .. })
                    };
                    self.resync(&request, (0..self.entries.len()).filter(is_wanted).collect())
                        .await?;
                }
                Ask::ResyncRange { target, range } => match self.by_target.get(target) {
                    Some(&index) => {
                        self.taken_requests.insert(request.id);
                        self.slices.push_back(SliceTask::new(request.id, index, range.clone()));
                    }
                    None => self.pipeline.state.delete_request(request.id).await?,
                },
                Ask::Maintain { targets, purge, .. } => {
                    let (indexes, effort) = (
                        self.indexes_of(targets),
                        if *purge { Effort::Purge } else { Effort::Thorough },
                    );
                    self.maintain(request, indexes, effort).await?;
                }
                &Ask::Pin { patience_ms, .. } => {
                    self.pin(request, Duration::from_millis(patience_ms)).await?
                }
            }
        }
        Ok(())
    }

    fn indexes_of(&self, targets: &[Target]) -> Vec<usize> {
        targets.iter().filter_map(|target| self.by_target.get(target).copied()).collect()
    }

    pub(super) async fn answer(&mut self, request: Request, answer: Answer) -> Result<(), Error> {
        self.taken_requests.remove(&request.id);
        self.pipeline.state.put_request(&Request { answer: Some(answer), ..request }).await?;
        self.pipeline.state_changed.send_replace(());
        Ok(())
    }

    async fn resync(&mut self, request: &Request, indexes: Vec<usize>) -> Result<(), Error> {
        self.await_flush().await?;
        for index in indexes {
            let entry = &mut self.entries[index];
            let is_named = matches!(request.ask, Ask::Resync { is_repair: false, .. });
            let consent = match request.ask {
                Ask::Discard { .. } => Some(Consent::DiscardHistory),
                _ => (is_named && entry.lacks_a_key()).then_some(Consent::MissingRows),
            };
            entry.resync(consent, is_named);
        }
        self.wants_cut = true;
        self.entries_changed();
        self.refresh_all().await?;
        self.save().await?;
        Ok(self.pipeline.state.delete_request(request.id).await?)
    }

    async fn maintain(
        &mut self,
        request: Request,
        indexes: Vec<usize>,
        effort: Effort,
    ) -> Result<(), Error> {
        if indexes.is_empty() {
            return self
                .answer(
                    request,
                    Answer::Maintained { results: BTreeMap::new(), rows_removed: BTreeMap::new() },
                )
                .await;
        }
        // Deletions that are waiting in the batch are among what is to be erased.
        self.close_batch().await?;
        self.await_flush().await?;
        for &index in &indexes {
            self.open_writer(index).await;
            if let Ask::Maintain { discard_history: true, .. } = request.ask {
                self.entries[index].retained.keep_ms = self.entries[index].options.keep_ms;
            }
        }
        self.taken_requests.insert(request.id);
        self.upkeep.asked.push(Asked {
            request,
            effort,
            unfinished: indexes.len(),
            to_start: indexes,
            results: BTreeMap::new(),
            rows_removed: BTreeMap::new(),
        });
        Ok(())
    }

    /// The snapshot's LSN is later than the marker that brought us here, but is not known until it
    /// has been taken. So the stream stands still until then.
    async fn pin(&mut self, mut request: Request, patience: Duration) -> Result<(), Error> {
        let deadline = Instant::now() + patience.clamp(*PIN_PATIENCE.start(), *PIN_PATIENCE.end());
        while matches!(request.ask, Ask::Pin { lsn: None, .. }) && Instant::now() < deadline {
            self.pipeline.monitor.beat();
            tokio::time::sleep(Duration::from_millis(20)).await;
            match self.pipeline.state.requests().await?.into_iter().find(|now| now.id == request.id)
            {
                Some(now) => request = now,
                None => return Ok(()),
            }
        }
        match request.ask {
            Ask::Pin { lsn: Some(lsn), .. } if lsn >= self.position => {
                self.taken_requests.insert(request.id);
                self.pins.push((lsn, request));
                self.pins.sort_by_key(|&(lsn, _)| std::cmp::Reverse(lsn));
                Ok(())
            }
            _ => self.answer(request, Answer::Pinned { versions: BTreeMap::new() }).await,
        }
    }

    /// All transactions that end at or before `reached` have been received, and no other.
    pub(super) async fn answer_pins(&mut self, reached: Lsn) -> Result<(), Error> {
        while let Some((lsn, request)) = self.pins.pop_if(|(lsn, _)| *lsn <= reached) {
            self.position = self.position.max(lsn);
            self.refresh_all().await?;
            self.close_batch().await?;
            self.await_flush().await?;
            let is_pinned = |entry: &&Entry| {
                entry.is_covered() && entry.is_settled_at(lsn) && self.position == lsn
            };
            let versions = self
                .entries
                .iter()
                .filter(is_pinned)
                .filter_map(|e| Some((e.target.clone(), e.version?)))
                .collect();
            self.answer(request, Answer::Pinned { versions }).await?;
        }
        Ok(())
    }
}
