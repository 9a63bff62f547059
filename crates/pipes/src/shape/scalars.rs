//! Reads single values from text. A value that would come out as another one is not read.

use chrono::{Datelike, NaiveDate, Timelike, Utc};
use deltalake::arrow::compute::kernels::cast_utils::string_to_datetime;

/// The days and the microseconds of the years 1 to 9999, since 1970.
pub(crate) const DAYS: std::ops::RangeInclusive<i64> = -719_162..=2_932_896;
pub(crate) const MICROS: std::ops::Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;

/// The parts of a number such as `-12.50e3`.
pub(crate) struct Number<'a> {
    text: &'a str,
    whole: &'a str,
    fraction: &'a str,
    exponent: Option<i32>,
}

fn digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len()))
}

impl<'a> Number<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        let (whole, rest) = digits(text.strip_prefix(['-', '+']).unwrap_or(text));
        let (fraction, rest) = rest.strip_prefix('.').map_or(("", rest), digits);
        let exponent = match rest {
            "" => None,
            _ => Some(rest.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into()),
        };
        (whole.len() + fraction.len() > 0).then_some(Self { text, whole, fraction, exponent })
    }

    /// Whether it is written as numbers are, and not as a code such as `007` or `+4930`.
    pub(crate) fn is_plain(&self) -> bool {
        !(self.text.starts_with('+') || self.whole.len() > 1 && self.whole.starts_with('0'))
    }

    pub(crate) fn is_integer(&self) -> bool {
        self.fraction.is_empty() && self.exponent.is_none()
    }

    fn all_digits(&self) -> impl DoubleEndedIterator<Item = u8> {
        self.whole.bytes().chain(self.fraction.bytes())
    }

    /// With `scale` digits after the point. None if it has more. Spreadsheets write a long id with an exponent and
    /// without its last digits, so no digits are made up for one.
    pub(crate) fn scaled(&self, scale: u8) -> Option<i128> {
        let (exponent, length) = (self.exponent.unwrap_or(0), self.fraction.len() as i32);
        if exponent > length.max(10) {
            return None;
        }
        let shift = i32::from(scale) + exponent - length;
        let kept = (self.whole.len() + self.fraction.len())
            .saturating_sub(shift.min(0).unsigned_abs() as usize);
        let mut value = 0i128;
        for (position, digit) in self.all_digits().enumerate() {
            match position < kept {
                true if position < 37 => value = value * 10 + i128::from(digit - b'0'),
                true => value = value.checked_mul(10)?.checked_add((digit - b'0').into())?,
                false if digit != b'0' => return None,
                false => {}
            }
        }
        let value =
            if shift > 0 { value.checked_mul(10i128.checked_pow(shift as u32)?)? } else { value };
        Some(if self.text.starts_with('-') { -value } else { value })
    }

    /// The nearest double, and whether that gives these digits back.
    pub(crate) fn double(&self) -> Option<(f64, bool)> {
        let value =
            fast_float2::parse::<f64, _>(self.text).ok().filter(|value| value.is_finite())?;
        if self.whole.len() + self.fraction.len() <= 15 && self.exponent.is_none() {
            return Some((value, true));
        }
        let all = String::from_iter(self.all_digits().map(char::from));
        let own = all.trim_matches('0');
        let gives_back = |printed: String| {
            printed.split('e').next().is_some_and(|it| it.replace('.', "") == own)
        };
        let is_exact = own.is_empty()
            || own.len() <= 17 && gives_back(format!("{:.*e}", own.len() - 1, value.abs()));
        Some((value, is_exact))
    }
}

/// `is_declared` allows more words than those from which a boolean is inferred.
pub(crate) fn boolean(text: &str, is_declared: bool) -> Option<bool> {
    if let "true" | "false" = text {
        return Some(text == "true");
    }
    let words = if is_declared { 5 } else { 1 };
    let is_among = |all: [&str; 5]| all[..words].iter().any(|word| word.eq_ignore_ascii_case(text));
    match (is_among(["true", "t", "yes", "y", "1"]), is_among(["false", "f", "no", "n", "0"])) {
        (false, false) => None,
        (value, _) => Some(value),
    }
}

/// The days of `2026-01-31` since 1970.
pub(crate) fn date(text: &str) -> Option<i64> {
    let [_, _, _, _, b'-', _, _, b'-', _, _] = text.as_bytes() else { return None };
    let part =
        |range| text.get(range).filter(|it: &&str| digits(it).1.is_empty())?.parse::<u32>().ok();
    let date = NaiveDate::from_ymd_opt(part(0..4)? as i32, part(5..7)?, part(8..10)?)?;
    Some(i64::from(date.num_days_from_ce()) - 719_163).filter(|days| DAYS.contains(days))
}

pub(crate) struct Time {
    /// Since 1970. A time without a zone counts as UTC.
    pub(crate) micros: i64,
    pub(crate) has_zone: bool,
    /// False if it has a finer fraction than microseconds.
    pub(crate) is_exact: bool,
}

/// As RFC 3339 writes it, or with a space for the `T`, or without a zone.
pub(crate) fn time(text: &str) -> Option<Time> {
    let time = string_to_datetime(&Utc, text).ok()?;
    let has_zone = text.bytes().skip(11).any(|byte| !matches!(byte, b'0'..=b'9' | b':' | b'.'));
    let (micros, nanos) = (time.timestamp_micros(), time.nanosecond());
    MICROS.contains(&micros).then_some(Time {
        micros,
        has_zone,
        is_exact: nanos % 1000 == 0 && nanos < 1_000_000_000,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_scaled_only_if_no_digit_is_lost_or_made_up() {
        let scaled = |text, scale| Number::parse(text)?.scaled(scale);
        assert_eq!(
            [scaled("-12.50", 1), scaled("1e3", 0), scaled("25E-3", 3)],
            [-125, 1000, 25].map(Some)
        );
        assert_eq!(
            [scaled("10.000", 0), scaled(".5", 2), scaled("0e-99", 0)],
            [10, 50, 0].map(Some)
        );
        for text in ["12.55", "1.23457E+15", "1e-9", "", "-", ".", "1e", "1_000", &"9".repeat(60)] {
            assert_eq!(scaled(text, 1), None, "{text}");
        }
    }

    #[test]
    fn a_double_is_exact_if_it_gives_the_digits_back() {
        let is_exact = |text| Number::parse(text).and_then(|it| it.double()).is_some_and(|it| it.1);
        for text in
            ["0.1", "0.30000000000000004", "1e300", "9007199254740992", "0.0000000000000000"]
        {
            assert!(is_exact(text), "{text}");
        }
        for text in
            ["9007199254740993", "12345678901234567890", "0.1234567890123456789", "1e999", "1e-999"]
        {
            assert!(!is_exact(text), "{text}");
        }
    }

    #[test]
    fn times_keep_their_zone_and_say_when_digits_are_lost() {
        let read = |text| time(text).map(|it| (it.micros, it.has_zone, it.is_exact));
        assert_eq!(read("1970-01-01T01:00:00+01:00"), Some((0, true, true)));
        assert_eq!(read("1970-01-01 00:00:01.000000001"), Some((1_000_000, false, false)));
        assert_eq!([read("0000-01-01T00:00:00Z"), read("é1970-01-01"), read("12:00")], [None; 3]);
        assert_eq!(["1970-01-02", "2026-02-30", "2026-+1-01"].map(date), [Some(1), None, None]);
    }
}
