//! Postgres's `interval`: months, days and microseconds, which are kept apart.

use std::fmt;

use super::calendar::{DAY, HOUR, MINUTE, SECOND, format_time, parse_time};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Interval {
    pub(crate) months: i32,
    pub(crate) days: i32,
    pub(crate) micros: i64,
}

fn out_of_range() -> Error {
    Error::data("interval out of range")
}

/// The months, days and microseconds in one of a unit.
fn unit(name: &str) -> Option<(i32, i32, i64)> {
    Some(match name {
        "us" | "usec" | "usecs" | "microsecond" | "microseconds" => (0, 0, 1),
        "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => (0, 0, 1000),
        "s" | "sec" | "secs" | "second" | "seconds" => (0, 0, SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => (0, 0, MINUTE),
        "h" | "hr" | "hrs" | "hour" | "hours" => (0, 0, HOUR),
        "d" | "day" | "days" => (0, 1, 0),
        "w" | "week" | "weeks" => (0, 7, 0),
        "mon" | "mons" | "month" | "months" => (1, 0, 0),
        "y" | "yr" | "yrs" | "year" | "years" => (12, 0, 0),
        "decade" | "decades" => (120, 0, 0),
        "century" | "centuries" => (1200, 0, 0),
        _ => return None,
    })
}

impl Interval {
    /// How many of the bytes hold the span. Two intervals are equal if these are.
    pub(crate) const SPAN_BYTES: usize = 16;

    pub(crate) fn new(months: i128, days: i128, micros: i128) -> Result<Self> {
        match (months.try_into(), days.try_into(), micros.try_into()) {
            (Ok(months), Ok(days), Ok(micros)) => Ok(Self { months, days, micros }),
            _ => Err(out_of_range()),
        }
    }

    /// A length of time, with each 24 hours as a day.
    pub(crate) fn between(earlier: i64, later: i64) -> Result<Self> {
        let micros = later - earlier;
        Self::new(0, (micros / DAY).into(), (micros % DAY).into())
    }

    /// Postgres compares intervals by this, with 30 days in a month.
    pub(crate) fn span(self) -> i128 {
        (i128::from(self.months) * 30 + i128::from(self.days)) * i128::from(DAY)
            + i128::from(self.micros)
    }

    /// The bytes sort as the intervals do.
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let span = (self.span() ^ i128::MIN).to_be_bytes();
        [&span[..], &self.months.to_be_bytes(), &self.days.to_be_bytes()].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        let Some((span, rest)) = bytes.split_first_chunk() else { return Self::default() };
        let [months, days] = rest.as_chunks().0 else { return Self::default() };
        let whole = Self {
            months: i32::from_be_bytes(*months),
            days: i32::from_be_bytes(*days),
            micros: 0,
        };
        Self { micros: ((i128::from_be_bytes(*span) ^ i128::MIN) - whole.span()) as i64, ..whole }
    }

    pub(crate) fn parts(self) -> [i128; 3] {
        [self.months.into(), self.days.into(), self.micros.into()]
    }

    /// Adds `other` a whole number of times.
    pub(crate) fn plus(self, other: Self, times: i128) -> Result<Self> {
        let part = |at: usize| self.parts()[at] + other.parts()[at] * times;
        Self::new(part(0), part(1), part(2))
    }

    /// Applies a multiplication or a division to each part. A fraction of a month becomes days, and a
    /// fraction of a day becomes time.
    pub(crate) fn scaled(self, scale: impl Fn(f64) -> f64) -> Result<Self> {
        let to_micro = |value: f64| (value * 1e6).round_ties_even() / 1e6;
        let (months, days) = (scale(self.months.into()), scale(self.days.into()));
        let month_days = to_micro(months.fract() * 30.0);
        let seconds = to_micro((days.fract() + month_days.fract()) * 86_400.0);
        let days = days.trunc() + month_days.trunc() + (seconds / 86_400.0).trunc();
        let micros = (scale(self.micros as f64) + seconds % 86_400.0 * 1e6).round_ties_even();
        match (months + days + micros).is_finite() {
            true => Self::new(months as i128, days as i128, micros as i128),
            false => Err(out_of_range()),
        }
    }

    /// Reads Postgres's own form, such as `1 year -2 days 03:04:05`, and that of ISO 8601.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let invalid = || Error::data("a text is not an interval. Write it like '2 days 03:00:00'");
        let text = text.trim_ascii().to_ascii_lowercase();
        let text = match text.strip_prefix('p') {
            Some(iso) => {
                let (date, time) = iso.split_once('t').unwrap_or((iso, ""));
                format!("{} {time}", date.replace('m', "mon"))
            }
            None => text,
        };
        let (mut rest, sign) = text.strip_suffix("ago").map_or((&*text, 1), |rest| (rest, -1));
        let mut total = None;
        loop {
            rest = rest.trim_start_matches([' ', '@', ',']);
            let Some(_) = rest.chars().next() else { break };
            let (number, after) = split_while(rest, |c| c.is_ascii_digit() || "+-.:".contains(c));
            let part;
            if number.contains(':') {
                let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
                let micros = parse_time(unsigned).ok_or_else(invalid)?;
                let micros = if number.starts_with('-') { -micros } else { micros };
                (part, rest) = (Self { micros, ..Self::default() }, after);
            } else {
                let (name, after) = split_while(after.trim_start(), |c| c.is_ascii_alphabetic());
                let name = if name.is_empty() && after.is_empty() { "s" } else { name };
                let (one, amount) = unit(name).zip(number.parse().ok()).ok_or_else(invalid)?;
                (part, rest) = (Self::of_unit(one, amount)?, after);
            }
            total = Some(total.unwrap_or(Self::default()).plus(part, sign)?);
        }
        total.ok_or_else(invalid)
    }

    fn of_unit((months, days, micros): (i32, i32, i64), amount: f64) -> Result<Self> {
        match months {
            // A fraction of a year is rounded to whole months.
            12.. => Self::new((f64::from(months) * amount).round_ties_even() as i128, 0, 0),
            _ => Self { months, days, micros }.scaled(|part| part * amount),
        }
    }
}

fn split_while(text: &str, test: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !test(c)).unwrap_or(text.len()))
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut words, mut was_negative) = (Vec::new(), false);
        for (amount, unit) in
            [(self.months / 12, "year"), (self.months % 12, "mon"), (self.days, "day")]
        {
            if amount != 0 {
                let sign = if was_negative && amount > 0 { "+" } else { "" };
                words.push(format!("{sign}{amount} {unit}{}", if amount == 1 { "" } else { "s" }));
                was_negative = amount < 0;
            }
        }
        if self.micros != 0 || words.is_empty() {
            let plus = if was_negative { "+" } else { "" };
            let sign = if self.micros < 0 { "-" } else { plus };
            words.push(format!("{sign}{}", format_time(self.micros.unsigned_abs())));
        }
        f.write_str(&words.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_read_as_in_postgres() {
        for (text, expected) in [
            ("1 year 2 mons -3 days +04:05:06.5", "1 year 2 mons -3 days +04:05:06.5"),
            ("90 minutes", "01:30:00"),
            ("1.5 days", "1 day 12:00:00"),
            ("2 weeks ago", "-14 days"),
            ("P1Y2M3DT4H5M6S", "1 year 2 mons 3 days 04:05:06"),
            ("0", "00:00:00"),
        ] {
            let interval = Interval::parse(text).unwrap();
            assert_eq!(Interval::from_bytes(&interval.to_bytes()).to_string(), expected);
        }
        for text in ["", "day", "1 fortnight", "1 2", "infinity"] {
            assert!(Interval::parse(text).is_err(), "{text}");
        }
    }
}
