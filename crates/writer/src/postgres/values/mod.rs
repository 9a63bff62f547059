//! Postgres's text becomes Arrow values, with no allocation for each. Copy, stream and `verify`
//! all come through here, and only a copy may use binary forms instead.
//!
//! No text is refused. What a type cannot hold exactly is reported as [`Fit::Lossy`], and the
//! caller keeps the text.

mod array;
pub(crate) mod binary;
mod number;
pub(crate) mod text;
mod time;

use deltalake::arrow::array::{ArrayData, ArrayRef, NullBufferBuilder, make_array};
use deltalake::arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer};
use deltalake::arrow::datatypes::{ArrowNativeType, ToByteSlice};
use deltalake::arrow::error::ArrowError;
use waldelta_model::ColumnType;

use crate::rows::arrow_type;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Exact,
    Lossy,
}

/// Reads texts as one column. Also returns the rows whose text the type cannot hold exactly.
pub(super) fn parse(
    column_type: &ColumnType,
    texts: &[Option<&[u8]>],
) -> Result<(ArrayRef, Vec<usize>), ArrowError> {
    let (mut builder, mut lossy) = (ColumnBuilder::new(column_type), Vec::new());
    for (row, text) in texts.iter().enumerate() {
        let Some(text) = text else {
            builder.push_null();
            continue;
        };
        if builder.push(text) == Fit::Lossy {
            lossy.push(row);
        }
    }
    Ok((builder.finish()?, lossy))
}

pub(crate) struct ColumnBuilder {
    column_type: ColumnType,
    /// Bytes of each value in `data`, or None where `offsets` delimits them.
    width: Option<usize>,
    nulls: NullBufferBuilder,
    data: MutableBuffer,
    offsets: Vec<i32>,
    elements: Option<Box<ColumnBuilder>>,
    unquoted: Vec<u8>,
}

impl ColumnBuilder {
    pub(crate) fn new(column_type: &ColumnType) -> Self {
        let (width, elements) = match column_type {
            ColumnType::Boolean => (Some(1), None),
            ColumnType::Array { element, .. } => (None, Some(Box::new(Self::new(element)))),
            other => (arrow_type(other).primitive_width(), None),
        };
        Self {
            column_type: column_type.clone(),
            width,
            nulls: NullBufferBuilder::new(0),
            data: MutableBuffer::new(0),
            offsets: vec![0],
            elements,
            unquoted: Vec::new(),
        }
    }

    pub(crate) fn push_null(&mut self) {
        self.nulls.append_null();
        match self.width {
            Some(width) => self.data.extend_zeros(width),
            None => self.offsets.push(self.offsets.last().copied().unwrap_or(0)),
        }
    }

    pub(crate) fn push(&mut self, text: &[u8]) -> Fit {
        match self.column_type {
            ColumnType::Boolean => self.exact(match text {
                b"t" => Some(1u8),
                b"f" => Some(0),
                _ => None,
            }),
            ColumnType::Short => self.exact(number::integer::<i16>(text)),
            ColumnType::Integer => self.exact(number::integer::<i32>(text)),
            ColumnType::Long => self.exact(number::integer::<i64>(text)),
            ColumnType::Float => self.exact(fast_float2::parse::<f32, _>(text).ok()),
            ColumnType::Double => self.exact(number::double(text)),
            ColumnType::Decimal { precision, scale } => {
                self.exact(number::decimal(text, precision, scale))
            }
            ColumnType::Money { .. } => self.exact(number::money(text)),
            ColumnType::Date => self.nearest(time::date(text)),
            ColumnType::Timestamp | ColumnType::TimestampNtz => self.nearest(time::timestamp(text)),
            ColumnType::NonEmptyString if text.is_empty() => self.unfit(),
            ColumnType::String | ColumnType::NonEmptyString => {
                self.data.extend_from_slice(text);
                self.end_value(self.data.len())
            }
            ColumnType::Binary => self.push_hex(text),
            ColumnType::Array { delimiter, .. } => self.push_array(text, delimiter),
            ColumnType::Struct(_) => self.unfit(),
        }
    }

    fn exact<T: ArrowNativeType + ToByteSlice>(&mut self, value: Option<T>) -> Fit {
        self.nearest(value.map(|value| (value, Fit::Exact)))
    }

    fn nearest<T: ArrowNativeType + ToByteSlice>(&mut self, value: Option<(T, Fit)>) -> Fit {
        let Some((value, fit)) = value else { return self.unfit() };
        self.data.push(value);
        self.nulls.append_non_null();
        fit
    }

    fn unfit(&mut self) -> Fit {
        self.push_null();
        Fit::Lossy
    }

    /// An offset past 2 GiB turns negative, which `finish` refuses.
    fn end_value(&mut self, end: usize) -> Fit {
        self.offsets.push(i32::try_from(end).unwrap_or(-1));
        self.nulls.append_non_null();
        Fit::Exact
    }

    fn push_hex(&mut self, text: &[u8]) -> Fit {
        let valid =
            |hex: &&[u8]| hex.len().is_multiple_of(2) && hex.iter().all(u8::is_ascii_hexdigit);
        let Some(hex) = text.strip_prefix(b"\\x").filter(valid) else { return self.unfit() };
        let nibble = |digit: u8| (digit & 15) + 9 * (digit >> 6);
        self.data.extend(hex.chunks_exact(2).map(|pair| nibble(pair[0]) << 4 | nibble(pair[1])));
        self.end_value(self.data.len())
    }

    fn push_array(&mut self, text: &[u8], delimiter: u8) -> Fit {
        let (Some(elements), Some((body, mut fit))) = (&mut self.elements, array::body(text))
        else {
            return self.unfit();
        };
        array::split(body, delimiter, &mut self.unquoted, |element| match element {
            Some(text) => fit = fit.max(elements.push(text)),
            None => elements.push_null(),
        });
        let end = elements.nulls.len();
        self.end_value(end).max(fit)
    }

    /// Fails on text that is not UTF-8.
    pub(crate) fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        let rows = self.nulls.len();
        let data = Buffer::from(std::mem::replace(&mut self.data, MutableBuffer::new(0)));
        let offsets = Buffer::from_vec(std::mem::replace(&mut self.offsets, vec![0]));
        let array = ArrayData::builder(arrow_type(&self.column_type)).len(rows);
        let array = match (&mut self.elements, self.width) {
            (Some(elements), _) => {
                array.add_buffer(offsets).add_child_data(elements.finish()?.to_data())
            }
            (None, None) => array.add_buffer(offsets).add_buffer(data),
            (None, Some(1)) => {
                array.add_buffer(BooleanBuffer::collect_bool(rows, |i| data[i] != 0).into_inner())
            }
            (None, Some(_)) => array.add_buffer(data),
        };
        Ok(make_array(array.nulls(self.nulls.finish()).align_buffers(true).build()?))
    }
}

#[cfg(test)]
mod tests {
    use deltalake::arrow::util::display::{ArrayFormatter, FormatOptions};

    use super::{Fit::*, *};

    #[test]
    fn each_text_gives_its_value_or_is_reported_lossy() {
        let decimal = |precision, scale| ColumnType::Decimal { precision, scale };
        let array = |element| ColumnType::Array { element: Box::new(element), delimiter: b',' };
        let cases = [
            (ColumnType::Long, "-9223372036854775808", "-9223372036854775808", Exact),
            (ColumnType::Long, "9223372036854775808", "∅", Lossy),
            (ColumnType::Long, "12.00", "12", Exact),
            (ColumnType::Long, "12.5", "∅", Lossy),
            (ColumnType::Double, "-Infinity", "-inf", Exact),
            (ColumnType::Double, "1e400", "∅", Lossy),
            (decimal(5, 2), "-0.5", "-0.50", Exact),
            (decimal(5, 2), "999.990", "999.99", Exact),
            (decimal(5, 2), "1000", "∅", Lossy),
            (decimal(5, 2), "0.001", "∅", Lossy),
            (decimal(5, 2), "NaN", "∅", Lossy),
            (
                ColumnType::Money { scale: 2 },
                "-$92,233,720,368,547,758.08",
                "-92233720368547758.08",
                Exact,
            ),
            (ColumnType::Money { scale: 0 }, "(1.234 ¥)", "-1234", Exact),
            (ColumnType::Date, "2000-02-29", "2000-02-29", Exact),
            (ColumnType::Date, "0044-03-15 BC", "0001-01-01", Lossy),
            (ColumnType::Date, "10000-01-01", "9999-12-31", Lossy),
            (ColumnType::TimestampNtz, "1969-12-31 23:59:59.5", "1969-12-31T23:59:59.500", Exact),
            (ColumnType::TimestampNtz, "infinity", "9999-12-31T23:59:59.999999", Lossy),
            (ColumnType::Timestamp, "2024-01-02 03:04:05+00", "2024-01-02T03:04:05Z", Exact),
            (ColumnType::Timestamp, "2024-01-02 03:04:05+01", "∅", Lossy),
            (ColumnType::Binary, "\\x00ff9a", "00ff9a", Exact),
            (
                array(ColumnType::String),
                r#"{NULL,"NULL","a\"\\,",""}"#,
                r#"[∅, NULL, a"\,, ]"#,
                Exact,
            ),
            (array(ColumnType::Integer), "{}", "[]", Exact),
            (array(ColumnType::Integer), "[0:1]={1,2}", "[1, 2]", Lossy),
            (array(ColumnType::Integer), "{{1},{2}}", "∅", Lossy),
            (array(decimal(3, 0)), "{1,NaN}", "[1, ∅]", Lossy),
            (array(array(ColumnType::Integer)), r#"{"{1,2}",{3}}"#, "[[1, 2], [3]]", Exact),
        ];
        for (column_type, text, shown, fit) in cases {
            let mut builder = ColumnBuilder::new(&column_type);
            assert_eq!(builder.push(text.as_bytes()), fit, "{text}");
            let (array, options) = (builder.finish().unwrap(), FormatOptions::new().with_null("∅"));
            assert_eq!(
                ArrayFormatter::try_new(&array, &options).unwrap().value(0).to_string(),
                shown
            );
        }
    }
}
