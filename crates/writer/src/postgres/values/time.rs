//! Dates and times in ISO style and UTC. Delta's range is the years 1 to 9999.

use chrono::{Datelike, NaiveDate};

use super::Fit;
use super::number::digits;

const DAYS_BEFORE_1970: i32 = 719_163;
pub(super) const FIRST_DAY: i32 = 1 - DAYS_BEFORE_1970;
pub(super) const LAST_DAY: i32 = 2_932_896;
pub(super) const MICROS_PER_DAY: i64 = 86_400_000_000;

fn beyond_range<T>(text: &[u8], first: T, last: T) -> Option<(T, Fit)> {
    // Any text can come here, from a column that has since been given this type.
    let year = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let is_date = year >= 4 && matches!(text[year..], [b'-', _, _, b'-', _, _, ..]);
    if text == b"-infinity" || is_date && text.ends_with(b" BC") {
        Some((first, Fit::Lossy))
    } else if text == b"infinity" || is_date && year > 4 {
        Some((last, Fit::Lossy))
    } else {
        None
    }
}

fn days(text: &[u8]) -> Option<i32> {
    let [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2] = *text else { return None };
    let (year, month, day) = (digits(&[y1, y2, y3, y4])?, digits(&[m1, m2])?, digits(&[d1, d2])?);
    let date = NaiveDate::from_ymd_opt(year as i32, month as u32, day as u32)?;
    Some(date.num_days_from_ce() - DAYS_BEFORE_1970)
}

/// Days since 1970.
pub(super) fn date(text: &[u8]) -> Option<(i32, Fit)> {
    days(text).map(|days| (days, Fit::Exact)).or_else(|| beyond_range(text, FIRST_DAY, LAST_DAY))
}

fn micros(text: &[u8]) -> Option<i64> {
    let (date, time) = text.strip_suffix(b"+00").unwrap_or(text).split_at_checked(10)?;
    // A date, from a column that has since become a timestamp.
    let time = if time.is_empty() { b" 00:00:00" } else { time };
    let [b' ', h1, h2, b':', m1, m2, b':', s1, s2, ref fraction @ ..] = *time else { return None };
    let fraction = match fraction {
        [] => 0,
        [b'.', rest @ ..] if rest.len() <= 6 => digits(rest)? * 10u64.pow(6 - rest.len() as u32),
        _ => return None,
    };
    let seconds = (digits(&[h1, h2])? * 60 + digits(&[m1, m2])?) * 60 + digits(&[s1, s2])?;
    Some(i64::from(days(date)?) * MICROS_PER_DAY + (seconds * 1_000_000 + fraction) as i64)
}

/// Microseconds since 1970.
pub(super) fn timestamp(text: &[u8]) -> Option<(i64, Fit)> {
    let first = i64::from(FIRST_DAY) * MICROS_PER_DAY;
    let last = i64::from(LAST_DAY + 1) * MICROS_PER_DAY - 1;
    micros(text).map(|micros| (micros, Fit::Exact)).or_else(|| beyond_range(text, first, last))
}
