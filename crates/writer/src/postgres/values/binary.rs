//! Postgres's binary forms. A value that its column holds exactly goes straight in. Any other is
//! first written as Postgres would write it, and then fares as that text does. `verify` uses only
//! the server's text, so it checks this.

use waldelta_model::{Binary, ColumnType};

use super::ColumnBuilder;
use super::time::{FIRST_DAY, LAST_DAY, MICROS_PER_DAY};

const DAYS_BEFORE_2000: i64 = 10_957;

/// The value's text. None if the bytes are not of this type, or would have gone straight into its column.
pub(crate) fn text<'a>(form: Binary, bytes: &'a [u8], out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    match form {
        Binary::Text => Some(bytes),
        Binary::Jsonb => bytes.strip_prefix(&[1]),
        Binary::Bytes | Binary::Boolean | Binary::Integer | Binary::Float => None,
        _ => {
            out.clear();
            form.print(bytes, out).map(|()| &out[..])
        }
    }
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
                self.data.push(Binary::numeric_units(bytes, precision, scale)?)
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
