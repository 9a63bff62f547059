//! Postgres's binary forms. A value that its column holds exactly goes straight in. Any other is
//! first written as Postgres would write it, and then fares as that text does. `verify` and the
//! stream use only text, so they check this.

use std::io::Write;

use chrono::{Datelike, NaiveDate};
use waldelta_model::{Binary, ColumnType};

use super::ColumnBuilder;
use super::time::{FIRST_DAY, LAST_DAY, MICROS_PER_DAY};

const DAYS_BEFORE_2000: i64 = 10_957;
const DAYS_IN_400_YEARS: i64 = 146_097;

/// In groups of four decimal digits, of which the first is worth 10,000 to the power `weight`.
struct Numeric<'a> {
    weight: i32,
    sign: u16,
    scale: usize,
    groups: &'a [[u8; 2]],
}

const NEGATIVE: u16 = 0x4000;

impl<'a> Numeric<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([count, weight, sign, scale, groups @ ..], []) = bytes.as_chunks() else {
            return None;
        };
        let numeric = Self {
            weight: i16::from_be_bytes(*weight).into(),
            sign: u16::from_be_bytes(*sign),
            scale: u16::from_be_bytes(*scale).into(),
            groups,
        };
        (groups.len() == usize::from(u16::from_be_bytes(*count))).then_some(numeric)
    }

    /// In units of 10^-scale. None unless it is finite, and small enough to be quick.
    fn units(&self, precision: u8, scale: u8) -> Option<i128> {
        if self.sign & !NEGATIVE != 0 || self.groups.len() > 4 {
            return None;
        }
        let digits = self
            .groups
            .iter()
            .fold(0u64, |value, group| value * 10_000 + u64::from(u16::from_be_bytes(*group)));
        let exponent = 4 * (self.weight + 1 - self.groups.len() as i32) + i32::from(scale);
        let factor = 10u64.checked_pow(exponent.unsigned_abs())?;
        let units = match exponent {
            0.. => digits.checked_mul(factor)?,
            _ => digits.is_multiple_of(factor).then_some(digits / factor)?,
        };
        let fits = units.checked_ilog10().is_none_or(|magnitude| magnitude < precision.into());
        fits.then_some(if self.sign == NEGATIVE { -i128::from(units) } else { units.into() })
    }

    fn write(&self, out: &mut Vec<u8>) -> std::io::Result<()> {
        match self.sign {
            0 => {}
            NEGATIVE => out.push(b'-'),
            0xd000 => return out.write_all(b"Infinity"),
            0xf000 => return out.write_all(b"-Infinity"),
            _ => return out.write_all(b"NaN"),
        }
        let group = |power: i32| {
            usize::try_from(self.weight - power)
                .ok()
                .and_then(|n| self.groups.get(n))
                .map_or(0, |group| u16::from_be_bytes(*group))
        };
        write!(out, "{}", group(self.weight.max(0)))?;
        (0..self.weight).rev().try_for_each(|power| write!(out, "{:04}", group(power)))?;
        let end = out.len() + if self.scale > 0 { 1 + self.scale } else { 0 };
        out.push(b'.');
        (1..=self.scale.div_ceil(4) as i32)
            .try_for_each(|place| write!(out, "{:04}", group(-place)))?;
        out.truncate(end);
        Ok(())
    }
}

/// `days` are since 2000, and `time` goes between the date and its era.
fn write_date(days: i64, time: &str, out: &mut Vec<u8>) -> Option<()> {
    let in_cycle =
        NaiveDate::from_epoch_days((days.rem_euclid(DAYS_IN_400_YEARS) + DAYS_BEFORE_2000) as i32)?;
    let year = i64::from(in_cycle.year()) + 400 * days.div_euclid(DAYS_IN_400_YEARS);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    write!(out, "{year:04}-{:02}-{:02}{time}{era}", in_cycle.month(), in_cycle.day()).ok()
}

/// The value's text. None if the bytes are not of this type, or always go straight in.
pub(crate) fn text<'a>(form: Binary, bytes: &'a [u8], out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    out.clear();
    match form {
        Binary::Text => return Some(bytes),
        Binary::Jsonb => return bytes.strip_prefix(&[1]),
        Binary::Uuid => {
            out.resize(36, 0);
            uuid::Uuid::from_slice(bytes).ok()?.hyphenated().encode_lower(out);
        }
        Binary::Numeric => Numeric::parse(bytes)?.write(out).ok()?,
        Binary::Date => match i32::from_be_bytes(bytes.try_into().ok()?) {
            i32::MIN => return Some(b"-infinity"),
            i32::MAX => return Some(b"infinity"),
            days => write_date(days.into(), "", out)?,
        },
        Binary::Timestamp { has_zone } => match i64::from_be_bytes(bytes.try_into().ok()?) {
            i64::MIN => return Some(b"-infinity"),
            i64::MAX => return Some(b"infinity"),
            micros => {
                let (days, micros) =
                    (micros.div_euclid(MICROS_PER_DAY), micros.rem_euclid(MICROS_PER_DAY));
                let (seconds, zone) = (micros / 1_000_000, if has_zone { "+00" } else { "" });
                let time = format!(
                    " {:02}:{:02}:{:02}.{:06}",
                    seconds / 3600,
                    seconds / 60 % 60,
                    seconds % 60,
                    micros % 1_000_000
                );
                write_date(
                    days,
                    &format!("{}{zone}", time.trim_end_matches('0').trim_end_matches('.')),
                    out,
                )?;
            }
        },
        Binary::Bytes | Binary::Boolean | Binary::Integer | Binary::Float => return None,
    }
    Some(out)
}

impl ColumnBuilder {
    /// Returns None, having done nothing, for a value that must go through its text.
    #[inline]
    pub(crate) fn push_binary(&mut self, bytes: &[u8]) -> Option<()> {
        let is_delta_day = |days: i64| (FIRST_DAY.into()..=LAST_DAY.into()).contains(&days);
        match self.column_type {
            ColumnType::Boolean => self.data.push(u8::from_be_bytes(bytes.try_into().ok()?)),
            ColumnType::Short => self.data.push(i16::from_be_bytes(bytes.try_into().ok()?)),
            ColumnType::Integer => self.data.push(i32::from_be_bytes(bytes.try_into().ok()?)),
            ColumnType::Long => self.data.push(i64::from_be_bytes(bytes.try_into().ok()?)),
            // Text has one NaN, and keys go by bits.
            ColumnType::Float => self.data.push(
                Some(f32::from_be_bytes(bytes.try_into().ok()?))
                    .filter(|value| !value.is_nan())
                    .unwrap_or(f32::NAN),
            ),
            ColumnType::Double => self.data.push(
                Some(f64::from_be_bytes(bytes.try_into().ok()?))
                    .filter(|value| !value.is_nan())
                    .unwrap_or(f64::NAN),
            ),
            ColumnType::Decimal { precision, scale } => {
                self.data.push(Numeric::parse(bytes)?.units(precision, scale)?)
            }
            ColumnType::Date => {
                let days = i64::from(i32::from_be_bytes(bytes.try_into().ok()?)) + DAYS_BEFORE_2000;
                self.data.push(is_delta_day(days).then_some(days as i32)?);
            }
            ColumnType::Timestamp | ColumnType::TimestampNtz => {
                let micros = i64::from_be_bytes(bytes.try_into().ok()?)
                    .checked_add(DAYS_BEFORE_2000 * MICROS_PER_DAY)?;
                self.data.push(is_delta_day(micros.div_euclid(MICROS_PER_DAY)).then_some(micros)?);
            }
            ColumnType::Binary => {
                self.data.extend_from_slice(bytes);
                self.end_value(self.data.len());
                return Some(());
            }
            _ => return None,
        }
        self.nulls.append_non_null();
        Some(())
    }
}
