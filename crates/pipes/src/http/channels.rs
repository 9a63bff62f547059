//! Decides from its channel's offsets whether a request is written.

use std::collections::BTreeMap;

use waldelta_writer::Position;

pub(super) const MOST_CHANNELS: usize = 1000;
const LAST: &str = "channel ";
/// A channel that started at 0 does without this input.
const FIRST: &str = "first of channel ";

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Write,
    Repeated,
    /// The request is neither the next nor an earlier one. This is the next.
    OutOfTurn(u64),
    TooManyChannels,
}

/// Each channel's first and last offset, committed or not.
pub(super) struct Channels(BTreeMap<String, (u64, u64)>);

impl Channels {
    pub(super) fn of(position: &Position) -> Self {
        let channel = |(input, last): (&str, u64)| {
            let name = input.strip_prefix(LAST)?;
            Some((name.to_owned(), (position.offset(&format!("{FIRST}{name}")).unwrap_or(0), last)))
        };
        Self(position.iter().filter_map(channel).collect())
    }

    pub(super) fn judge(&self, name: &str, offset: u64) -> Verdict {
        match self.0.get(name) {
            None if self.0.len() >= MOST_CHANNELS => Verdict::TooManyChannels,
            Some(&(first, last)) if (first..=last).contains(&offset) => Verdict::Repeated,
            Some(&(_, last)) if offset != last + 1 => Verdict::OutOfTurn(last + 1),
            _ => Verdict::Write,
        }
    }

    pub(super) fn advance(&mut self, name: &str, offset: u64) {
        self.0.entry(name.into()).or_insert((offset, offset)).1 = offset;
    }

    pub(super) fn offsets(&self) -> BTreeMap<String, u64> {
        self.0.iter().map(|(name, &(_, last))| (name.clone(), last)).collect()
    }

    pub(super) fn position(&self) -> Position {
        let inputs = |(name, &(first, last)): (&String, &(u64, u64))| {
            [(format!("{LAST}{name}"), last)]
                .into_iter()
                .chain((first > 0).then(|| (format!("{FIRST}{name}"), first)))
        };
        self.0.iter().flat_map(inputs).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    #[test]
    fn only_an_offset_that_was_written_counts_as_repeated() {
        let mut channels = Channels::of(&Position::default());
        channels.advance("a", 5);
        channels.advance("a", 6);
        let channels = Channels::of(&channels.position());
        let verdicts = [4, 5, 6, 7, 8].map(|offset| channels.judge("a", offset));
        assert_eq!(verdicts, [OutOfTurn(7), Repeated, Repeated, Write, OutOfTurn(7)]);
        assert_eq!(channels.judge("b", 9), Write);
    }

    #[test]
    fn a_channel_past_the_limit_is_refused_and_the_others_go_on() {
        let channels =
            Channels((0..MOST_CHANNELS).map(|name| (name.to_string(), (0, 0))).collect());
        assert_eq!([channels.judge("new", 0), channels.judge("7", 1)], [TooManyChannels, Write]);
    }
}
