//! Casts, and each type's text as Postgres reads and writes it.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute;
use datafusion::arrow::datatypes::{Date32Type, TimestampMicrosecondType};

use super::calendar::{self, DAY};
use super::{Cell, Form, Interval, Numeric, Scalar, Type, decimal, json};
use crate::error::{Error, Result};

fn invalid(ty: &Type) -> Error {
    let form = if ty.is_moment() { ". Write it like '2026-01-31 12:00:00'" } else { "" };
    Error::data(format!("a text is not valid input for type {ty}{form}"))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Brings digits to a numeric type. Only a `Padded` one must keep all of them.
fn to_numeric(digits: decimal::Wide, places: u32, to: Numeric) -> Result<Cell<'static>> {
    let digits = match to.form {
        Form::Padded | Form::Money => decimal::rescale_exactly(digits, places, to.scale)?,
        _ => decimal::narrow(decimal::shift(digits, i32::from(to.scale) - places as i32)?)?,
    };
    match digits.unsigned_abs() < 10u128.pow(to.precision.into()) {
        true => Ok(digits.into()),
        false => {
            Err(Error::data(format!("a value overflows numeric({},{})", to.precision, to.scale)))
        }
    }
}

fn parse_array(text: &str, element: &Type) -> Result<Cell<'static>> {
    let refuse = || Error::data("a text is not an array of one dimension, such as '{1,2}'");
    let inner =
        text.trim().strip_prefix('{').and_then(|it| it.strip_suffix('}')).ok_or_else(refuse)?;
    let (mut cells, mut rest) = (Vec::new(), inner.trim());
    while !rest.is_empty() {
        let (item, after) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').ok_or_else(refuse)?,
            None => rest.split_at(rest.find(',').unwrap_or(rest.len())),
        };
        cells.push(match rest.starts_with('"') {
            _ if item.contains('\\') => return Err(refuse()),
            true => parse(item, element)?,
            false if item.contains(['{', '"']) || item.trim().is_empty() => return Err(refuse()),
            false if item.trim().eq_ignore_ascii_case("null") => Cell::Null,
            false => parse(item.trim(), element)?,
        });
        rest = match after.trim_start() {
            "" => "",
            more => more.strip_prefix(',').ok_or_else(refuse)?.trim_start(),
        };
    }
    Ok(cells.into())
}

pub(crate) fn parse(text: &str, ty: &Type) -> Result<Cell<'static>> {
    let (trimmed, refuse) = (text.trim_ascii(), || invalid(ty));
    let moment = || calendar::parse_timestamp(text).ok_or_else(refuse);
    Ok(match ty {
        Type::Bool => match trimmed.to_ascii_lowercase().as_str() {
            "t" | "true" | "y" | "yes" | "on" | "1" => true.into(),
            "f" | "false" | "n" | "no" | "off" | "0" => false.into(),
            _ => return Err(refuse()),
        },
        Type::Int2 | Type::Int4 | Type::Int8 => Cell::Int(trimmed.parse().map_err(|_| refuse())?),
        Type::Float4 | Type::Float8 => {
            let value = match ty {
                Type::Float4 => trimmed.parse::<f32>().map(f64::from),
                _ => trimmed.parse::<f64>(),
            };
            let has_digits = trimmed.contains(|c: char| c.is_ascii_digit());
            value.ok().filter(|value| value.is_finite() || !has_digits).ok_or_else(refuse)?.into()
        }
        Type::Numeric(to) => {
            decimal::parse(text).and_then(|(d, places)| to_numeric(d, places, *to))?
        }
        Type::Char(length) => format!("{text:length$.length$}", length = *length as usize).into(),
        Type::Bytea => match text.strip_prefix("\\x") {
            Some(digits) => {
                let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
                let bytes: Option<Vec<u8>> = (0..digits.len()).step_by(2).map(byte).collect();
                Cell::Bytes(bytes.ok_or_else(refuse)?.into())
            }
            None if text.contains('\\') => return Err(refuse()),
            None => Cell::Bytes(text.as_bytes().to_vec().into()),
        },
        Type::Date => {
            let date = trimmed.split([' ', 'T', 't']).next().and_then(calendar::parse_timestamp);
            (date.filter(|_| moment().is_ok()).ok_or_else(refuse)?.0 / DAY).into()
        }
        Type::Time => {
            calendar::parse_time(trimmed).filter(|&it| it <= DAY).ok_or_else(refuse)?.into()
        }
        Type::Timestamp => moment()?.0.into(),
        Type::TimestampTz => moment().map(|(local, offset)| local - offset)?.into(),
        Type::Interval => Interval::parse(text)?.into(),
        Type::Uuid => uuid::Uuid::try_parse(text).map_err(|_| refuse())?.to_string().into(),
        Type::Json => json::check(text).map(|_| text)?.into(),
        Type::Jsonb => json::canonical(text)?.into(),
        Type::Array(element) => parse_array(text, element)?,
        Type::Unknown | Type::Text | Type::Varchar | Type::Enum | Type::Opaque | Type::Collated => {
            text.into()
        }
    })
}

/// The shortest digits that read back as the value, with an exponent where Postgres has one.
fn format_float(value: f64, ty: &Type) -> String {
    let (plain, scientific, limit) = match ty {
        Type::Float4 => (format!("{}", value as f32), format!("{:e}", value as f32), 6),
        _ => (format!("{value}"), format!("{value:e}"), 15),
    };
    match scientific.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?)))
    {
        None => plain.replace("inf", "Infinity"),
        Some((_, exponent)) if (-4..limit).contains(&exponent) => plain,
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
    }
}

/// A value that is not NULL, as a client of Postgres would be sent it.
pub(crate) fn format(cell: &Cell<'_>, ty: &Type) -> Result<String> {
    Ok(match ty {
        Type::Bool => if cell.bool() { "t" } else { "f" }.into(),
        Type::Int2 | Type::Int4 | Type::Int8 => cell.int().to_string(),
        Type::Float4 | Type::Float8 => format_float(cell.float(), ty),
        Type::Numeric(it) => decimal::format(decimal::wide(cell.decimal()), it.scale.into()),
        Type::Bytea => format!("\\x{}", hex(cell.bytes())),
        Type::Date => calendar::format_date(cell.int() * DAY)?,
        Type::Time => calendar::format_time(cell.int() as u64),
        Type::Timestamp => calendar::format_timestamp(cell.int())?,
        Type::TimestampTz => calendar::format_timestamp(cell.int())? + "+00",
        Type::Interval => cell.interval().to_string(),
        Type::Array(element) => {
            let item = |cell: &Cell<'_>| {
                let Some(text) = (!cell.is_null()).then(|| format(cell, element)).transpose()?
                else {
                    return Ok("NULL".to_owned());
                };
                let is_special = |c: char| "{},\"\\\x0b".contains(c) || c.is_ascii_whitespace();
                let is_plain = !text.is_empty() && !text.contains(is_special);
                Ok(match is_plain && !text.eq_ignore_ascii_case("null") {
                    true => text,
                    false => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
                })
            };
            format!("{{{}}}", cell.list().iter().map(item).collect::<Result<Vec<_>>>()?.join(","))
        }
        _ => cell.text().to_owned(),
    })
}

/// Refuses a type whose text would differ from Postgres's.
pub(crate) fn check_printable(ty: &Type) -> Result<()> {
    match ty {
        Type::Array(element) => check_printable(element),
        Type::Collated => Err(Error::sql(
            "this text has a nondeterministic collation, whose rules waldelta does not have. To go by \
             its bytes, write COLLATE \"C\" after the column",
        )),
        Type::Numeric(numeric) if numeric.form != Form::Fixed => Err(Error::sql(
            "this numeric has no fixed number of decimal places, so its text would differ from \
             Postgres's. Write round(…, 2), or cast it to numeric(18,2), first",
        )),
        _ => Ok(()),
    }
}

fn exists(from: &Type, to: &Type) -> bool {
    use Type::*;
    match (from, to) {
        (Array(from), Array(to)) => exists(from, to),
        (Opaque | Collated, _) => to.is_text() || to == from,
        _ if from == to || *from == Unknown || from.is_text() || to.is_text() => true,
        (Bool, Int4) | (Int4, Bool) | (Json, Jsonb) | (Jsonb, Json | Bool) => true,
        (Timestamp | TimestampTz, Time) | (Time, Interval) => true,
        (Jsonb, _) => to.is_number(),
        _ => from.is_number() && to.is_number() || from.is_moment() && to.is_moment(),
    }
}

fn convert(cell: &Cell<'_>, from: &Type, to: &Type) -> Result<Cell<'static>> {
    use Type::{Array, Bool, Char, Date, Float4, Json, Jsonb, Time};
    let whole =
        |digits: i128| i64::try_from(digits).map_err(|_| Error::data(format!("{to} out of range")));
    Ok(match (from, to) {
        _ if cell.is_null() || from == to => cell.clone().owned(),
        (Array(from), Array(to)) => {
            cell.list().iter().map(|it| convert(it, from, to)).collect::<Result<Vec<_>>>()?.into()
        }
        (Char(_), Type::Bytea) => parse(cell.text(), to)?,
        (Char(_), _) => parse(cell.text().trim_end_matches(' '), to)?,
        (Bool, _) if to.is_text() => parse(&cell.bool().to_string(), to)?,
        (Jsonb, _) if *to == Bool || to.is_number() => match json::kind(cell.text()) {
            "boolean" if *to == Bool => parse(cell.text(), to)?,
            "number" if to.is_integer() => whole(
                parse(cell.text(), &Type::Numeric(Numeric::widest(0, Form::Fixed)))?.decimal(),
            )?
            .into(),
            "number" if *to != Bool => parse(cell.text(), to)?,
            kind => return Err(Error::data(format!("cannot cast jsonb {kind} to type {to}"))),
        },
        _ if from.is_text() || to.is_text() || matches!(from, Type::Unknown | Json | Jsonb) => {
            parse(&format(cell, from)?, to)?
        }
        (Bool, _) => i64::from(cell.bool()).into(),
        (_, Bool) => (cell.int() != 0).into(),
        (Date, _) => (cell.int() * DAY).into(),
        (_, Date) => cell.int().div_euclid(DAY).into(),
        (_, Time) => cell.int().rem_euclid(DAY).into(),
        (Time, _) => Interval::new(0, 0, cell.int().into())?.into(),
        _ if from.is_moment() || from.is_float() && to.is_float() => cell.clone().owned(),
        // Postgres keeps the digits that a float is sure to have.
        (_, Type::Numeric(_)) if from.is_float() => {
            parse(&format!("{:.*e}", if *from == Float4 { 5 } else { 14 }, cell.float()), to)?
        }
        _ if from.is_float() && cell.float().is_nan() => whole(i128::MAX)?.into(),
        _ if from.is_float() => whole(cell.float().round_ties_even() as i128)?.into(),
        (_, Type::Numeric(to)) => {
            to_numeric(decimal::wide(cell.decimal()), from.scale().into(), *to)?
        }
        (_, Float4) => parse(&format(cell, from)?, to)?,
        _ if to.is_float() => decimal::to_float(cell.decimal(), from.scale()).into(),
        _ => whole(decimal::rescale(cell.decimal(), from.scale(), 0)?)?.into(),
    })
}

/// Whether every value stays as it is, in a type that has room for it.
fn widens(from: &Type, to: &Type) -> bool {
    match from.exact().zip(to.exact()) {
        Some((one, two)) if matches!(to, Type::Numeric(_)) => {
            one.scale <= two.scale && one.whole_digits() <= two.whole_digits()
        }
        _ => from.is_integer() && to.is_integer() && from.becomes(to),
    }
}

impl Scalar {
    pub(crate) fn cast(self, to: &Type) -> Result<Self> {
        use Type::{
            Enum, Json, Jsonb, Opaque, Text, Timestamp, TimestampTz, Unknown, Uuid, Varchar,
        };
        let (from, target) = (self.ty.clone(), to.clone());
        if from == *to {
            return Ok(self);
        }
        if !exists(&from, to) {
            return Err(Error::sql(format!("cannot cast {from} to {to}")));
        }
        if to.is_text() || matches!(to, Type::Array(element) if element.is_text()) {
            check_printable(&from)?;
        }
        let is_relabelled = match (&from, to) {
            (Unknown | Text | Varchar | Uuid | Json | Jsonb | Enum | Opaque, Text | Varchar) => {
                true
            }
            (Timestamp | TimestampTz, Timestamp | TimestampTz) => true,
            _ => from.arrow() == to.arrow() && widens(&from, to),
        };
        if is_relabelled {
            return Ok(Self { ty: target, ..self });
        }
        let name = format!("cast to {to:?}");
        if widens(&from, to) {
            let kernel = Self::kernel(&name, to.clone(), [self], move |args, _| {
                Ok(compute::cast(&args[0].array, &target.arrow())?)
            });
            return kernel.infallible().fold(None);
        }
        if matches!((&from, to), (Timestamp | TimestampTz, Type::Date)) {
            let kernel = Self::kernel(&name, target, [self], |args, _| {
                let times = args[0].array.as_primitive::<TimestampMicrosecondType>();
                let days = times.unary::<_, Date32Type>(|time| time.div_euclid(DAY) as i32);
                Ok(Arc::new(days) as ArrayRef)
            });
            return kernel.infallible().fold(None);
        }
        let is_safe = to.is_text()
            || from.is_moment() && to.is_moment()
            || from.becomes(&Type::Float8) && *to == Type::Float8;
        let cast = Self::strict(&name, to.clone(), [self], move |c| convert(&c[0], &from, &target));
        if is_safe { cast.infallible() } else { cast }.fold(None)
    }
}
