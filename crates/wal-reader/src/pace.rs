//! When to read the stream.
//!
//! The WAL sender writes each message by itself. Waking us for each costs it more than decoding does,
//! so once its socket is drained we let that fill for a moment. On loopback the sender also pays for
//! receiving each packet. There we keep the TCP window narrow, so that messages pile up behind it and
//! leave as a few large packets. Over a network that would starve the sender's buffer, which the
//! kernel sizes by the window. A Unix socket holds only a few hundred messages, so any pause would
//! stall the sender.

use std::time::Duration;

pub(crate) const NARROW_WINDOW: usize = 16 << 10;
const SHORTEST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// Bytes a second from which the stream counts as a backlog.
const BUSY: f64 = 4e6;
/// Well below what the sender's socket holds on loopback.
const PILE: f64 = 1e6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Link {
    Network,
    /// With [`NARROW_WINDOW`].
    Loopback,
    Unix,
}

pub(crate) struct Pace {
    link: Link,
    /// Since the last pause began.
    bytes: usize,
    busy_for: Duration,
}

impl Pace {
    pub(crate) fn new(link: Link) -> Self {
        Self { link, bytes: 0, busy_for: Duration::ZERO }
    }

    /// How long to pause after a read of `length` bytes, if at all. `elapsed` is since the last pause began.
    pub(crate) fn after_read(&mut self, length: usize, elapsed: Duration) -> Option<Duration> {
        self.bytes += length;
        let is_drained = match self.link {
            Link::Network => length < 256 << 10,
            Link::Loopback => length < NARROW_WINDOW / 4,
            Link::Unix => false,
        };
        if !is_drained {
            return None;
        }
        let rate = std::mem::take(&mut self.bytes) as f64 / elapsed.as_secs_f64().max(1e-6);
        self.busy_for = if self.link == Link::Loopback && rate >= BUSY {
            self.busy_for + elapsed
        } else {
            Duration::ZERO
        };
        // A burst is delayed by a small part of its own length.
        let pause = (self.busy_for / 8).min(Duration::from_secs_f64(PILE / rate.max(BUSY)));
        Some(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause after this many cycles of 10 ms.
    fn pause(link: Link, megabytes_a_second: usize, cycles: usize) -> u128 {
        let (mut pace, cycle) = (Pace::new(link), Duration::from_millis(10));
        let run = |_| {
            pace.after_read(megabytes_a_second * 10_000, cycle)
                .or_else(|| pace.after_read(1, cycle))
        };
        Vec::from_iter((0..cycles).map(run)).pop().flatten().unwrap().as_millis()
    }

    #[test]
    fn only_a_lasting_backlog_of_small_messages_gets_long_pauses() {
        use Link::{Loopback, Network};
        assert_eq!(pause(Loopback, 30, 100), 20);
        for (link, rate, cycles) in
            [(Loopback, 1, 100), (Loopback, 30, 3), (Loopback, 500, 100), (Network, 30, 100)]
        {
            assert_eq!(pause(link, rate, cycles), 4, "{link:?} {rate} {cycles}");
        }
    }

    #[test]
    fn a_unix_socket_is_read_without_pauses() {
        assert_eq!(Pace::new(Link::Unix).after_read(1, Duration::from_millis(10)), None);
    }
}
