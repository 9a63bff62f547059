//! Says when the stream is to be read without its shortcuts: in protocol 1, and never in bulk.
//!
//! A shortcut that has failed would fail again on the same WAL. So it is left alone until the slot has passed
//! all that the source had written by then. A large transaction may still be open, so some time must pass too.

use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::Lsn;
use waldelta_wal_reader::SourceError;

use crate::error::Error;

const AT_LEAST: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Caution {
    #[default]
    None,
    /// The next connection finds out how far the WAL reaches.
    Due,
    Until(Lsn, Instant),
}

impl Caution {
    pub(super) fn until(flushed: Lsn) -> Self {
        Self::Until(flushed, Instant::now() + AT_LEAST)
    }

    /// The stream has failed. Unless its connection was ended, a shortcut may be the cause.
    pub(super) fn note_fault(&mut self, error: &Error) {
        let may_recur = match error {
            Error::Source(SourceError::Malformed(_)) => true,
            Error::Source(SourceError::Server(it)) => {
                !matches!(it.code.get(..2), Some("57" | "08"))
            }
            _ => false,
        };
        if may_recur && *self == Self::None {
            *self = Self::Due;
        }
    }

    /// Ends it if a connection that started at `slot` could take shortcuts again. Returns whether it has.
    pub(super) fn end_by(&mut self, slot: Lsn, now: Instant) -> bool {
        let is_over = matches!(*self, Self::Until(lsn, time) if lsn <= slot && time <= now);
        if is_over {
            *self = Self::None;
        }
        is_over
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_only_once_both_the_wal_and_the_time_have_passed() {
        let (now, mut caution) = (Instant::now(), Caution::until(Lsn(10)));
        let later = now + 2 * AT_LEAST;
        assert!(!caution.end_by(Lsn(10), now) && !caution.end_by(Lsn(9), later));
        assert!(caution.end_by(Lsn(10), later) && caution == Caution::None);
        assert!(!caution.end_by(Lsn(10), later) && !Caution::Due.end_by(Lsn(10), later));
    }
}
