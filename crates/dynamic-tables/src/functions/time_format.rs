//! The patterns of `to_char`, `to_date` and `to_timestamp`.

use chrono::{Datelike, NaiveDateTime, Timelike};

use crate::error::{Error, Result};
use crate::values::calendar::{HOUR, MINUTE, SECOND, civil, midnight};

/// A longer one comes before any that it starts with.
const PATTERNS: [&str; 29] = [
    "YYYY", "IYYY", "YY", "MONTH", "MON", "MM", "MI", "MS", "DDD", "DD", "DAY", "DY", "D", "HH24",
    "HH12", "HH", "SSSS", "SS", "US", "IW", "ID", "WW", "W", "Q", "AM", "PM", "FM", "TZ", "OF",
];

enum Piece<'a> {
    /// The pattern in upper case, and as it was written.
    Pattern(&'static str, &'a str),
    Literal(&'a str),
}

fn pieces(mut format: &str) -> Result<Vec<Piece<'_>>> {
    let mut pieces = Vec::new();
    while let Some(first) = format.chars().next() {
        let written = |pattern: &str| {
            format.get(..pattern.len()).filter(|it| it.eq_ignore_ascii_case(pattern))
        };
        // TZH and TZM are other patterns, and Tz or Of is none.
        let is_other = |pattern: &str, written: &str| match pattern {
            "TZ" if format[2..].starts_with(['H', 'h', 'M', 'm']) => true,
            "TZ" | "OF" => !["TZ", "tz", "OF"].contains(&written),
            _ => false,
        };
        let length = match PATTERNS.into_iter().find_map(|it| Some((it, written(it)?))) {
            Some((pattern, written)) if !is_other(pattern, written) => {
                pieces.push(Piece::Pattern(pattern, written));
                pattern.len()
            }
            _ if first == '"' => {
                let quoted = format[1..].split('"').next().unwrap_or_default();
                pieces.push(Piece::Literal(quoted));
                format.len().min(quoted.len() + 2)
            }
            _ if first.is_ascii_alphabetic() || first == '\\' => {
                return Err(Error::data(format!(
                    "a date format has a pattern that waldelta does not have. It has {}. Put other \
                     letters in double quotes",
                    PATTERNS.join(", ")
                )));
            }
            _ => {
                pieces.push(Piece::Literal(&format[..first.len_utf8()]));
                first.len_utf8()
            }
        };
        format = &format[length..];
    }
    Ok(pieces)
}

/// The number that a pattern stands for, and its width.
fn number(pattern: &str, time: &NaiveDateTime) -> Option<(u32, usize)> {
    Some(match pattern {
        "YYYY" => (time.year() as u32, 4),
        "IYYY" => (time.iso_week().year() as u32, 4),
        "YY" => (time.year() as u32 % 100, 2),
        "MM" => (time.month(), 2),
        "DDD" => (time.ordinal(), 3),
        "DD" => (time.day(), 2),
        "D" => (time.weekday().number_from_sunday(), 1),
        "ID" => (time.weekday().number_from_monday(), 1),
        "HH24" => (time.hour(), 2),
        "HH12" | "HH" => (time.hour12().1, 2),
        "MI" => (time.minute(), 2),
        "SS" => (time.second(), 2),
        "SSSS" => (time.num_seconds_from_midnight(), 1),
        "MS" => (time.nanosecond() / 1_000_000, 3),
        "US" => (time.nanosecond() / 1000, 6),
        "IW" => (time.iso_week().week(), 2),
        "WW" => (time.ordinal0() / 7 + 1, 2),
        "W" => (time.day0() / 7 + 1, 1),
        "Q" => (time.quarter(), 1),
        _ => return None,
    })
}

/// A time of day has no date, so it takes only the patterns of the clock.
pub(super) fn format_time(time: i64, pattern: &str) -> Result<Option<String>> {
    const OF_CLOCK: [&str; 11] =
        ["HH24", "HH12", "HH", "MI", "SS", "SSSS", "MS", "US", "AM", "PM", "FM"];
    let is_of_date =
        |piece: &Piece<'_>| matches!(piece, Piece::Pattern(it, _) if !OF_CLOCK.contains(it));
    match time >= 24 * HOUR || pieces(pattern)?.iter().any(is_of_date) {
        true => {
            Err(Error::data("to_char takes a time before 24:00, and no pattern of a date for it"))
        }
        false => format(time, "", pattern),
    }
}

/// `zone` is empty for a timestamp that has none.
pub(super) fn format(time: i64, zone: &str, format: &str) -> Result<Option<String>> {
    let (time, mut result, mut is_filled) = (civil(time)?, String::new(), true);
    for piece in pieces(format)? {
        let (pattern, written) = match piece {
            Piece::Literal(text) => {
                result += text;
                continue;
            }
            Piece::Pattern(pattern, written) => (pattern, written),
        };
        let is_filled = std::mem::replace(&mut is_filled, pattern != "FM");
        let (name, width) = match (pattern, number(pattern, &time)) {
            (_, Some((number, width))) => {
                let width = if is_filled || matches!(pattern, "MS" | "US") { width } else { 0 };
                result += &format!("{number:0width$}");
                continue;
            }
            ("FM", _) => continue,
            ("TZ", _) => (zone, 0),
            ("OF", _) => (if is_filled { "+00" } else { "+0" }, 0),
            ("MONTH", _) => ("%B", 9),
            ("MON", _) => ("%b", 0),
            ("DAY", _) => ("%A", 9),
            ("DY", _) => ("%a", 0),
            _ => ("%p", 0),
        };
        let name =
            format!("{:1$}", time.format(name).to_string(), if is_filled { width } else { 0 });
        result += &match written.starts_with(char::is_lowercase) {
            true => name.to_lowercase(),
            false if written == pattern => name.to_uppercase(),
            false => name,
        };
    }
    Ok(Some(result).filter(|_| !format.is_empty()))
}

/// Stricter than Postgres: it takes only numeric fields, and the text must follow the format.
pub(super) fn parse(mut text: &str, format: &str) -> Result<i64> {
    let invalid = || {
        Error::data(
            "a text does not fit its date format, which takes YYYY, MM, DD, HH24, MI and SS",
        )
    };
    let (mut date, mut time) = ([0, 1, 1], 0);
    for piece in pieces(format)? {
        let pattern = match piece {
            Piece::Literal(literal) => {
                text = text.strip_prefix(literal).ok_or_else(invalid)?;
                continue;
            }
            Piece::Pattern(pattern, _) => pattern,
        };
        let width = text
            .bytes()
            .take(if pattern == "YYYY" { 4 } else { 2 })
            .take_while(u8::is_ascii_digit)
            .count();
        let value: i64 = text[..width].parse().map_err(|_| invalid())?;
        text = &text[width..];
        match (pattern, value) {
            ("YYYY", _) => date[0] = value,
            ("MM", _) => date[1] = value,
            ("DD", _) => date[2] = value,
            ("HH24", ..24) => time += value * HOUR,
            ("MI", ..60) => time += value * MINUTE,
            ("SS", ..60) => time += value * SECOND,
            _ => return Err(invalid()),
        }
    }
    midnight(date[0], date[1], date[2])
        .filter(|_| text.is_empty())
        .map(|day| day + time)
        .ok_or_else(invalid)
}
