//! Dates and times as numbers since 1970, in the years that Delta readers take.

use std::ops::Range;

use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveDateTime};

use super::Interval;
use crate::error::{Error, Result};

pub(crate) const SECOND: i64 = 1_000_000;
pub(crate) const MINUTE: i64 = 60 * SECOND;
pub(crate) const HOUR: i64 = 60 * MINUTE;
pub(crate) const DAY: i64 = 24 * HOUR;
/// The years 1 to 9999.
pub(crate) const DAYS: Range<i64> = -719_162..2_932_897;

pub(crate) fn out_of_range() -> Error {
    Error::data("a date or a timestamp is outside the years 1 to 9999")
}

pub(crate) fn civil(micros: i64) -> Result<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros).map(|time| time.naive_utc()).ok_or_else(out_of_range)
}

pub(crate) fn micros(time: NaiveDateTime) -> i64 {
    time.and_utc().timestamp_micros()
}

/// The start of that day, if there is one.
pub(crate) fn midnight(year: i64, month: i64, day: i64) -> Option<i64> {
    let (year, month, day) = (year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?);
    Some(micros(NaiveDate::from_ymd_opt(year, month, day)?.into()))
}

/// A day past the end of the new month becomes its last.
pub(crate) fn add(time: i64, interval: Interval) -> Result<i64> {
    let months = Months::new(interval.months.unsigned_abs());
    let moved = match interval.months {
        0 => Some(time),
        1.. => civil(time)?.checked_add_months(months).map(micros),
        _ => civil(time)?.checked_sub_months(months).map(micros),
    };
    let rest = Interval { months: 0, ..interval }.span();
    moved.and_then(|time| (i128::from(time) + rest).try_into().ok()).ok_or_else(out_of_range)
}

/// The difference in months and days, as Postgres's `age` counts it.
pub(crate) fn age(later: i64, earlier: i64) -> Result<Interval> {
    if later < earlier {
        return Interval::default().plus(age(earlier, later)?, -1);
    }
    let (end, start) = (civil(later)?, civil(earlier)?);
    let time = later.rem_euclid(DAY) - earlier.rem_euclid(DAY);
    let mut days = end.day() as i32 - start.day() as i32 - i32::from(time < 0);
    let mut months = (end.year() - start.year()) * 12 + end.month() as i32 - start.month() as i32;
    if days < 0 {
        (days, months) = (days + i32::from(start.date().num_days_in_month()), months - 1);
    }
    Ok(Interval { months, days, micros: time.rem_euclid(DAY) })
}

fn digits(text: &str) -> Option<i64> {
    text.parse().ok().filter(|_| text.len() <= 12 && text.bytes().all(|b| b.is_ascii_digit()))
}

/// Reads `H:MM`, `H:MM:SS` or `H:MM:SS.F`, with any number of hours.
pub(crate) fn parse_time(text: &str) -> Option<i64> {
    let (hours, rest) = text.split_once(':')?;
    let (minutes, seconds) = rest.split_once(':').unwrap_or((rest, "0"));
    let (seconds, fraction) = seconds.split_once('.').unwrap_or((seconds, "0"));
    let (minutes, seconds) = (digits(minutes)?, digits(seconds)?);
    let fraction = digits(fraction)? as f64 / 10f64.powi(fraction.len() as i32);
    let rest = minutes * MINUTE + seconds * SECOND + (fraction * 1e6).round_ties_even() as i64;
    digits(hours)?.checked_mul(HOUR)?.checked_add(rest).filter(|_| minutes < 60 && seconds <= 60)
}

/// Reads the forms of ISO 8601. Returns the time as written, and its offset from UTC.
pub(crate) fn parse_timestamp(text: &str) -> Option<(i64, i64)> {
    let text = text.trim_ascii();
    if text.eq_ignore_ascii_case("epoch") {
        return Some((0, 0));
    }
    let (date, rest) = text.split_once([' ', 'T', 't']).unwrap_or((text, "0:00"));
    let (year, month, day) = match date.split(['-', '/']).collect::<Vec<_>>()[..] {
        [year, month, day] if year.len() == 4 => (year, month, day),
        [all] if all.len() == 8 => (all.get(..4)?, all.get(4..6)?, all.get(6..)?),
        _ => return None,
    };
    let date = midnight(digits(year)?, digits(month)?, digits(day)?)?;
    let rest = rest.trim_start();
    let end = rest.find(|c: char| !c.is_ascii_digit() && c != ':' && c != '.');
    let (time, zone) = rest.split_at(end.unwrap_or(rest.len()));
    let time = parse_time(time).filter(|&time| time <= DAY)?;
    let offset = match zone.trim_start().to_ascii_uppercase().as_str() {
        "" | "Z" | "UTC" | "GMT" => 0,
        zone => {
            let size = match zone.strip_prefix(['+', '-'])? {
                size if size.contains(':') => parse_time(size)?,
                size if size.len() <= 2 => digits(size)? * HOUR,
                size if size.len() == 4 => {
                    digits(size).map(|n| n / 100 * HOUR + n % 100 * MINUTE)?
                }
                _ => return None,
            };
            Some(if zone.starts_with('-') { -size } else { size }).filter(|_| size < 16 * HOUR)?
        }
    };
    Some((date + time, offset))
}

pub(crate) fn format_time(micros: u64) -> String {
    let (seconds, fraction) = (micros / 1_000_000, format!(".{:06}", micros % 1_000_000));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

pub(crate) fn format_date(micros: i64) -> Result<String> {
    Ok(civil(micros)?.date().to_string())
}

pub(crate) fn format_timestamp(micros: i64) -> Result<String> {
    Ok(format!("{} {}", format_date(micros)?, format_time(micros.rem_euclid(DAY) as u64)))
}
