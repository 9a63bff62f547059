//! Functions of dates and times. The session's time zone is UTC.

use chrono::{Datelike, Offset, TimeZone};
use datafusion::arrow::array::timezone::Tz;

use super::{Signature, constant, signature, time_format};
use crate::error::{Error, Result};
use crate::values::calendar::{self, DAY, HOUR, MINUTE, SECOND, civil, midnight};
use crate::values::{Cell, Form, Interval, Numeric, Op, Scalar, Type};

fn no_unit(function: &str) -> Error {
    Error::data(format!("{function} does not have that unit for this type"))
}

fn unit_name(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let name = match lower.as_str() {
        "us" | "usec" | "usecs" => "microsecond",
        "ms" | "msec" | "msecs" => "millisecond",
        "s" | "sec" | "secs" => "second",
        "m" | "min" | "mins" => "minute",
        "h" | "hr" | "hrs" => "hour",
        "d" => "day",
        "w" => "week",
        "mon" | "mons" => "month",
        "qtr" => "quarter",
        "y" | "yr" | "yrs" => "year",
        "centuries" => "century",
        "millennia" => "millennium",
        other => other.strip_suffix('s').unwrap_or(other),
    };
    name.to_owned()
}

fn truncate_interval(unit: &str, interval: Interval) -> Result<Interval> {
    let Interval { months, days, micros } = interval;
    let whole_months = |step: i32| Interval { months: months - months % step, days: 0, micros: 0 };
    let whole_micros = |step: i64| Interval { months, days, micros: micros - micros % step };
    Ok(match unit {
        "microsecond" => interval,
        "millisecond" => whole_micros(1000),
        "second" => whole_micros(SECOND),
        "minute" => whole_micros(MINUTE),
        "hour" => whole_micros(HOUR),
        "day" => Interval { micros: 0, ..interval },
        "month" => whole_months(1),
        "quarter" => whole_months(3),
        "year" => whole_months(12),
        _ => return Err(no_unit("date_trunc")),
    })
}

fn truncate(unit: &str, time: i64) -> Result<i64> {
    let step = match unit {
        "microsecond" => 1,
        "millisecond" => 1000,
        "second" => SECOND,
        "minute" => MINUTE,
        "hour" => HOUR,
        "day" => DAY,
        // 1970 began on a Thursday.
        "week" => return Ok(time - (time + 3 * DAY).rem_euclid(7 * DAY)),
        _ => {
            let date = civil(time)?;
            let (year, month) = (i64::from(date.year()), i64::from(date.month()));
            let start = match unit {
                "month" => midnight(year, month, 1),
                "quarter" => midnight(year, month - (month - 1) % 3, 1),
                "year" => midnight(year, 1, 1),
                "decade" => midnight(year - year % 10, 1, 1),
                "century" => midnight(year - (year - 1) % 100, 1, 1),
                "millennium" => midnight(year - (year - 1) % 1000, 1, 1),
                _ => return Err(no_unit("date_trunc")),
            };
            return start.ok_or_else(calendar::out_of_range);
        }
    };
    Ok(time - time.rem_euclid(step))
}

/// The decimal places that `extract` gives.
fn places(unit: &str, ty: &Type) -> u8 {
    match unit {
        "epoch" | "second" if *ty != Type::Date => 6,
        "millisecond" => 3,
        _ => 0,
    }
}

fn part_of_time(unit: &str, micros: i64) -> Option<i64> {
    match unit {
        "hour" => Some(micros / HOUR),
        "minute" => Some(micros % HOUR / MINUTE),
        "second" | "millisecond" | "microsecond" => Some(micros % MINUTE),
        _ => None,
    }
}

fn part_of_date(unit: &str, time: i64) -> Option<i64> {
    let date = civil(time).ok()?;
    let year = i64::from(date.year());
    Some(match unit {
        "year" => year,
        "quarter" => date.quarter().into(),
        "month" => date.month().into(),
        "week" => date.iso_week().week().into(),
        "isoyear" => date.iso_week().year().into(),
        "day" => date.day().into(),
        "dow" => date.weekday().num_days_from_sunday().into(),
        "isodow" => date.weekday().number_from_monday().into(),
        "doy" => date.ordinal().into(),
        "decade" => year / 10,
        "century" => (year + 99) / 100,
        "millennium" => (year + 999) / 1000,
        _ => return None,
    })
}

/// The digits of a part, with [`places`].
fn part(unit: &str, value: &Cell<'_>, ty: &Type) -> Option<i128> {
    let (time, interval) = (value.int(), value.interval());
    let part = match (ty, unit) {
        (Type::Interval, "epoch") => {
            // A year has 365.25 days here, and any other month 30.
            return Some(
                interval.span() + i128::from(interval.months / 12) * 126 * i128::from(HOUR),
            );
        }
        (Type::Interval, "year") => (interval.months / 12).into(),
        (Type::Interval, "month") => (interval.months % 12).into(),
        (Type::Interval, "day") => interval.days.into(),
        (Type::Interval, _) => part_of_time(unit, interval.micros)?,
        (Type::Date, "epoch") => time * 86_400,
        (Type::Date, _) => part_of_date(unit, time * DAY)?,
        (_, "epoch") => time,
        (Type::Time, _) => part_of_time(unit, time)?,
        _ => part_of_time(unit, time.rem_euclid(DAY)).or_else(|| part_of_date(unit, time))?,
    };
    Some(part.into())
}

fn extract(unit: &Scalar, value: Scalar) -> Result<Scalar> {
    let (unit, ty) = (unit_name(constant("extract", unit)?.text()), value.ty.clone());
    part(&unit, &Cell::Int(0), &ty).ok_or_else(|| no_unit("extract"))?;
    let result = Type::Numeric(Numeric::new(18, places(&unit, &ty), Form::Fixed));
    let name = format!("extract {unit}");
    Ok(Scalar::strict(&name, result, [value], move |c| Ok(part(&unit, &c[0], &ty))).infallible())
}

/// What an abbreviation means is a setting of the server, so only names and offsets are taken. An offset
/// counts westwards, as in POSIX.
fn zone(name: &str) -> Result<Tz> {
    let offset = name.strip_prefix("UTC").unwrap_or(name);
    let own = match offset.split_at_checked(1) {
        _ if name.eq_ignore_ascii_case("utc") || name.eq_ignore_ascii_case("gmt") => {
            "Etc/UTC".into()
        }
        Some((sign @ ("+" | "-"), rest)) => {
            let (hours, minutes) = rest.split_once(':').unwrap_or((rest, "00"));
            format!("{}{hours:0>2}:{minutes}", if sign == "+" { '-' } else { '+' })
        }
        _ if name.len() > 4 || name.contains('/') => name.into(),
        _ => String::new(),
    };
    own.parse().map_err(|_| {
        Error::data("a time zone is not known. Give a name such as 'Europe/Berlin', or 'UTC'")
    })
}

fn offset_at(zone: &Tz, utc: i64) -> Result<i64> {
    Ok(i64::from(zone.offset_from_utc_datetime(&civil(utc)?).fix().local_minus_utc()) * SECOND)
}

fn to_local(zone: &Tz, utc: i64) -> Result<i64> {
    Ok(utc + offset_at(zone, utc)?)
}

/// A time that occurs twice is the later one, and one that is skipped goes by the offset before.
fn to_utc(zone: &Tz, local: i64) -> Result<i64> {
    let offset = match zone.offset_from_local_datetime(&civil(local)?).latest() {
        Some(offset) => i64::from(offset.fix().local_minus_utc()) * SECOND,
        None => offset_at(zone, local - DAY)?,
    };
    Ok(local - offset)
}

fn bin(c: &[Cell<'_>]) -> Result<Cell<'static>> {
    let stride = c[0].interval();
    if stride.months != 0 || stride.span() <= 0 {
        return Err(Error::data("the stride of date_bin must be positive, and without months"));
    }
    let past = i128::from(c[1].int() - c[2].int()).rem_euclid(stride.span());
    Ok(c[1].int().saturating_sub(past.try_into().unwrap_or(i64::MAX)).into())
}

fn make_timestamp(c: &[Cell<'_>]) -> Result<i64> {
    let invalid = || Error::data("date or time field value out of range");
    let date = midnight(c[0].int(), c[1].int(), c[2].int()).ok_or_else(invalid)?;
    let [_, _, _, hour, minute, second] = c else { return Ok(date) };
    let (hour, minute, second) = (hour.int(), minute.int(), second.float());
    let is_valid =
        (0..24).contains(&hour) && (0..60).contains(&minute) && (0.0..=60.0).contains(&second);
    let time = || hour * HOUR + minute * MINUTE + (second * 1e6).round_ties_even() as i64;
    is_valid.then(|| date + time()).ok_or_else(invalid)
}

pub(super) fn signatures() -> Vec<Signature> {
    use Type::{Date, Float8, Int4, Text, Timestamp, TimestampTz};
    let interval = || Type::Interval;
    vec![
        signature("age", &[TimestampTz, TimestampTz], interval(), |c| {
            Ok(calendar::age(c[0].int(), c[1].int())?.into())
        }),
        signature("date_bin", &[interval(), Timestamp, Timestamp], Timestamp, bin),
        signature("date_bin", &[interval(), TimestampTz, TimestampTz], TimestampTz, bin),
        signature("date_trunc", &[Text, interval()], interval(), |c| {
            Ok(truncate_interval(&unit_name(c[0].text()), c[1].interval())?.into())
        }),
        signature("date_trunc", &[Text, TimestampTz, Text], TimestampTz, |c| {
            let (unit, zone) = (unit_name(c[0].text()), zone(c[2].text())?);
            let local = to_local(&zone, c[1].int())?;
            Ok(match part_of_time(&unit, 0) {
                Some(_) => c[1].int() - (local - truncate(&unit, local)?),
                None => to_utc(&zone, truncate(&unit, local)?)?,
            }
            .into())
        }),
        signature(
            "make_date",
            &[Int4, Int4, Int4],
            Date,
            |c| Ok((make_timestamp(c)? / DAY).into()),
        ),
        signature("make_timestamp", &[Int4, Int4, Int4, Int4, Int4, Float8], Timestamp, |c| {
            Ok(make_timestamp(c)?.into())
        }),
        signature("to_timestamp", &[Float8], TimestampTz, |c| match c[0].float() {
            seconds if seconds.is_finite() => Ok(((seconds * 1e6).round_ties_even() as i64).into()),
            _ => Err(calendar::out_of_range()),
        }),
        signature("to_timestamp", &[Text, Text], TimestampTz, |c| {
            Ok(time_format::parse(c[0].text(), c[1].text())?.into())
        }),
        signature("to_date", &[Text, Text], Date, |c| {
            Ok(time_format::parse(c[0].text(), c[1].text())?.div_euclid(DAY).into())
        }),
        signature("to_char", &[TimestampTz, Text], Text, |c| {
            Ok(time_format::format(c[0].int(), "UTC", c[1].text())?.into())
        }),
    ]
}

pub(super) fn special(name: &str, args: &[Scalar]) -> Result<Option<Scalar>> {
    use Type::{Date, Timestamp, TimestampTz};
    let now = || Scalar { op: Op::Now, args: Vec::new(), ty: TimestampTz };
    let has_parts =
        |value: &Scalar| value.ty.is_moment() || matches!(value.ty, Type::Time | Type::Interval);
    let with_time = |value: &Scalar| match value.ty {
        Date | Type::Unknown => value.clone().cast(&TimestampTz),
        _ => Ok(value.clone()),
    };
    Ok(Some(match (name, args) {
        (
            "now"
            | "current_timestamp"
            | "transaction_timestamp"
            | "statement_timestamp"
            | "clock_timestamp",
            [],
        ) => now(),
        ("localtimestamp", []) => now().cast(&Timestamp)?,
        ("localtime", []) => now().cast(&Type::Time)?,
        ("date_trunc", [unit, value]) if value.ty == Type::Time => {
            super::call(name, vec![unit.clone(), value.clone().cast(&Type::Interval)?])?
        }
        ("to_char", [value, format])
            if value.ty == Type::Time && format.ty.becomes(&Type::Text) =>
        {
            let args = [value.clone(), format.clone().cast(&Type::Text)?];
            Scalar::strict("time to_char", Type::Text, args, |c| {
                time_format::format_time(c[0].int(), c[1].text())
            })
        }
        ("to_char", [value, format]) if value.ty == Timestamp && format.ty.becomes(&Type::Text) => {
            let args = [value.clone(), format.clone().cast(&Type::Text)?];
            Scalar::strict("local to_char", Type::Text, args, |c| {
                time_format::format(c[0].int(), "", c[1].text())
            })
        }
        ("current_date", []) => now().cast(&Date)?,
        ("date", [value]) => value.clone().cast(&Date)?,
        ("age", [value]) => super::call(name, vec![now().cast(&Date)?, value.clone()])?,
        ("extract", [unit, value]) if has_parts(value) => extract(unit, value.clone())?,
        ("date_part", [unit, value]) if has_parts(value) => {
            extract(unit, with_time(value)?)?.cast(&Type::Float8)?
        }
        ("date_trunc", [unit, value]) if value.ty.is_moment() && unit.as_constant().is_none() => {
            let args = [unit.clone().cast(&Type::Text)?, with_time(value)?];
            Scalar::strict(name, args[1].ty.clone(), args, |c| {
                truncate(&unit_name(c[0].text()), c[1].int())
            })
        }
        ("date_trunc", [unit, value]) if value.ty.is_moment() => {
            let (unit, value) = (unit_name(constant(name, unit)?.text()), with_time(value)?);
            truncate(&unit, 0)?;
            let name = format!("date_trunc {unit}");
            Scalar::strict(&name, value.ty.clone(), [value], move |c| truncate(&unit, c[0].int()))
        }
        ("timezone", [name, value])
            if name.ty.becomes(&Type::Text) && value.ty.becomes(&TimestampTz) =>
        {
            let args = [name.clone().cast(&Type::Text)?, with_time(value)?];
            if let Some(Cell::Text(name)) = name.as_constant() {
                zone(name)?;
            }
            match value.ty {
                Timestamp => Scalar::strict("to UTC", TimestampTz, args, |c| {
                    to_utc(&zone(c[0].text())?, c[1].int())
                }),
                _ => Scalar::strict("to local", Timestamp, args, |c| {
                    to_local(&zone(c[0].text())?, c[1].int())
                }),
            }
        }
        ("justify_hours", [value]) if value.ty == Type::Interval => {
            Scalar::strict(name, Type::Interval, args, |c| {
                let (interval, day) = (c[0].interval(), i128::from(DAY));
                let span = Interval { months: 0, ..interval }.span();
                Interval::new(interval.months.into(), span / day, span % day)
            })
        }
        _ => return Ok(None),
    }))
}
