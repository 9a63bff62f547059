//! Lag is the age of the oldest commit that the lake lacks. That is known exactly once the commit has
//! arrived. Before that, it is bounded by the readings of the source's WAL position that the stream has
//! yet to pass. An idle source has neither.

use std::collections::VecDeque;

use waldelta_model::Lsn;

/// WAL that is not for us is reported by keepalives, which may take this many microseconds.
const KEEPALIVE_DELAY: i64 = 3_000_000;
const MOST_MARKS: usize = 4096;

/// Times are the source's, in microseconds since 1970.
#[derive(Default)]
pub struct Lag {
    /// The first transaction of each batch that the checkpoint lacks.
    pending: VecDeque<(Lsn, i64)>,
    /// Readings of the source's WAL that the stream has not reached.
    ahead: VecDeque<(Lsn, i64)>,
    /// The time of the newest reading that it has reached.
    reached: Option<i64>,
    /// The source's clock, less ours.
    offset: i64,
    position: Lsn,
}

fn local_micros() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

impl Lag {
    pub(crate) fn note_pending(&mut self, end: Lsn, time: i64) {
        if self.pending.len() < MOST_MARKS
            && self.pending.back().is_none_or(|&(last, _)| last < end)
        {
            self.pending.push_back((end, time));
        }
    }

    /// `time` was read before `flushed`.
    pub fn note_source(&mut self, flushed: Lsn, time: i64) {
        self.offset = time - local_micros();
        if self.ahead.len() >= MOST_MARKS {
            self.ahead = self.ahead.iter().copied().step_by(2).collect();
        }
        self.ahead.push_back((flushed, time));
        self.note_position(self.position);
    }

    /// The checkpoint has all that ends at or before `lsn`.
    pub(super) fn note_checkpoint(&mut self, lsn: Option<Lsn>) {
        self.pending.retain(|&(end, _)| Some(end) > lsn);
    }

    pub(super) fn note_position(&mut self, position: Lsn) {
        self.position = position;
        while let Some((_, time)) = self.ahead.pop_front_if(|(lsn, _)| *lsn <= position) {
            self.reached = Some(time);
        }
    }

    /// The lake has all that was committed before this.
    pub fn watermark(&self) -> Option<i64> {
        self.pending.front().map(|&(_, time)| time).or(self.reached)
    }

    pub fn micros(&self) -> i64 {
        let now = local_micros() + self.offset;
        let unseen =
            self.ahead.front().map(|&(_, time)| now - time).filter(|&age| age > KEEPALIVE_DELAY);
        self.pending.front().map(|&(_, time)| now - time).max(unseen).unwrap_or(0).max(0)
    }
}
