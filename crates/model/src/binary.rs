//! Postgres's binary forms of values, and the text that it has for each.

use chrono::{Datelike, NaiveDate};

use crate::numeric::{Numeric, digits};
use crate::{ColumnDef, Oid};

const DAYS_BEFORE_2000: i64 = 10_957;
const DAYS_IN_400_YEARS: i64 = 146_097;
const MICROS_PER_DAY: i64 = 86_400_000_000;

/// A built-in type whose binary form says exactly what its text does, and costs the server less.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// The binary form is the text.
    Text,
    Jsonb,
    Uuid,
    Bytes,
    Boolean,
    /// Of 2, 4 or 8 bytes.
    Integer,
    /// Of 4 or 8 bytes.
    Float,
    Numeric,
    Date,
    Timestamp {
        has_zone: bool,
    },
}

impl Binary {
    pub fn of(column: &ColumnDef) -> Option<Self> {
        if column.labels.is_some() { Some(Self::Text) } else { Self::of_type(column.type_oid) }
    }

    #[doc(hidden)]
    pub fn of_type(type_oid: Oid) -> Option<Self> {
        Some(match type_oid {
            // text, json, character, character varying
            25 | 114 | 1042 | 1043 => Self::Text,
            3802 => Self::Jsonb,
            2950 => Self::Uuid,
            17 => Self::Bytes,
            16 => Self::Boolean,
            20 | 21 | 23 => Self::Integer,
            700 | 701 => Self::Float,
            1700 => Self::Numeric,
            1082 => Self::Date,
            1114 | 1184 => Self::Timestamp { has_zone: type_oid == 1184 },
            _ => return None,
        })
    }

    /// A `numeric` in units of 10^-scale. None unless that is exact, and small enough to be quick.
    #[doc(hidden)]
    #[inline]
    pub fn numeric_units(bytes: &[u8], precision: u8, scale: u8) -> Option<i128> {
        Numeric::parse(bytes)?.units(precision, scale)
    }

    /// Appends the value's text, in ISO date style and UTC. None for a float, and for bytes of another form.
    #[doc(hidden)]
    #[inline]
    pub fn print(self, bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Text => out.extend_from_slice(bytes),
            Self::Jsonb => out.extend_from_slice(bytes.strip_prefix(&[1])?),
            Self::Uuid => {
                let uuid = uuid::Uuid::from_slice(bytes).ok()?.hyphenated();
                out.extend_from_slice(uuid.encode_lower(&mut [0; 36]).as_bytes());
            }
            Self::Bytes => {
                let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
                out.extend_from_slice(b"\\x");
                out.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
            }
            Self::Boolean => {
                out.push(if <[u8; 1]>::try_from(bytes).ok()? == [0] { b'f' } else { b't' })
            }
            Self::Integer => {
                let number = match *bytes {
                    [a, b] => i16::from_be_bytes([a, b]).into(),
                    [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
                    _ => i64::from_be_bytes(bytes.try_into().ok()?),
                };
                out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            }
            Self::Float => return None,
            Self::Numeric => Numeric::parse(bytes)?.print(out),
            Self::Date => match i32::from_be_bytes(bytes.try_into().ok()?) {
                i32::MIN => out.extend_from_slice(b"-infinity"),
                i32::MAX => out.extend_from_slice(b"infinity"),
                days => print_date(days.into(), out, |_| {})?,
            },
            Self::Timestamp { has_zone } => match i64::from_be_bytes(bytes.try_into().ok()?) {
                i64::MIN => out.extend_from_slice(b"-infinity"),
                i64::MAX => out.extend_from_slice(b"infinity"),
                micros => print_date(micros.div_euclid(MICROS_PER_DAY), out, |out| {
                    print_time(micros.rem_euclid(MICROS_PER_DAY), has_zone, out)
                })?,
            },
        }
        Some(())
    }
}

/// `days` are since 2000. What `time` appends goes between the date and its era.
fn print_date(days: i64, out: &mut Vec<u8>, time: impl FnOnce(&mut Vec<u8>)) -> Option<()> {
    let in_cycle =
        NaiveDate::from_epoch_days((days.rem_euclid(DAYS_IN_400_YEARS) + DAYS_BEFORE_2000) as i32)?;
    let year = i64::from(in_cycle.year()) + 400 * days.div_euclid(DAYS_IN_400_YEARS);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    match year {
        ..10_000 => out.extend_from_slice(&digits::<4>(year as u32)),
        _ => out.extend_from_slice(itoa::Buffer::new().format(year).as_bytes()),
    }
    for part in [in_cycle.month(), in_cycle.day()] {
        out.push(b'-');
        out.extend_from_slice(&digits::<2>(part));
    }
    time(out);
    out.extend_from_slice(era.as_bytes());
    Some(())
}

fn print_time(micros: i64, has_zone: bool, out: &mut Vec<u8>) {
    let (seconds, fraction) = ((micros / 1_000_000) as u32, (micros % 1_000_000) as u32);
    for (before, part) in [(b' ', seconds / 3600), (b':', seconds / 60 % 60), (b':', seconds % 60)]
    {
        out.push(before);
        out.extend_from_slice(&digits::<2>(part));
    }
    let fraction = digits::<6>(fraction);
    if let Some(last) = fraction.iter().rposition(|&digit| digit != b'0') {
        out.push(b'.');
        out.extend_from_slice(&fraction[..=last]);
    }
    if has_zone {
        out.extend_from_slice(b"+00");
    }
}
