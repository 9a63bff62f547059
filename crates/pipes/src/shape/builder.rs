//! Builds one column of Arrow from values that may not fit it.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use deltalake::arrow::array::{
    ArrayRef, BinaryBuilder, BooleanBuilder, Decimal128Builder, Float64Builder, Int64Builder,
    ListArray, NullBufferBuilder, StringBuilder, StructArray,
};
use deltalake::arrow::buffer::OffsetBuffer;
use deltalake::arrow::compute::cast;
use deltalake::arrow::datatypes::{DataType, Date32Type, TimestampMicrosecondType};
use deltalake::arrow::error::ArrowError;
use waldelta_model::ColumnType;
use waldelta_writer::arrow_type;

use super::guess::Guess;
use super::names::fold;
use super::scalars::{self, MICROS, Number};
use super::value::{Value, array, object};
use crate::declared::Declared;

/// The most single values in one chunk of an array column. A small record could otherwise make very many NULLs.
const MOST_NESTED_VALUES: usize = 4 << 20;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Exact,
    /// The column has NULL, the nearest value, or only some of its parts.
    Inexact,
    /// It has a nested field that the column lacks.
    Wider,
}

enum Values {
    Booleans(BooleanBuilder),
    /// Dates and times too.
    Integers(Int64Builder),
    Floats(Float64Builder),
    Decimals(Decimal128Builder),
    Texts(StringBuilder),
    Bytes(BinaryBuilder),
    Arrays {
        lengths: Vec<usize>,
        elements: Box<Builder>,
        most: usize,
        nulls: NullBufferBuilder,
    },
    /// Each field with its name, and its folded name.
    Structs {
        fields: Vec<(String, String, Builder)>,
        nulls: NullBufferBuilder,
    },
}

pub(crate) struct Builder {
    column_type: ColumnType,
    /// A declared type takes what is near enough, such as `007` for an integer.
    declared: Option<Declared>,
    values: Values,
    len: usize,
}

fn integer(
    text: &str,
    column_type: &ColumnType,
    declared: Option<&Declared>,
) -> Option<(i64, Fit)> {
    let number = || Number::parse(text).filter(|it| declared.is_some() || it.is_plain());
    let exact = |value| Some((value, Fit::Exact));
    let bits = match (column_type, declared) {
        (_, Some(&Declared::Epoch(unit))) if let Some(number) = number() => {
            let micros = i64::try_from(number.scaled(unit.ilog10() as u8)?).ok();
            return exact(micros.filter(|it| MICROS.contains(it))?);
        }
        (ColumnType::Date, _) => return exact(scalars::date(text)?),
        (ColumnType::Timestamp | ColumnType::TimestampNtz, _) => {
            let time = scalars::time(text)
                .filter(|it| !it.has_zone || *column_type == ColumnType::Timestamp)?;
            return Some((time.micros, if time.is_exact { Fit::Exact } else { Fit::Inexact }));
        }
        (ColumnType::Short, _) => 15,
        (ColumnType::Integer, _) => 31,
        _ => 63,
    };
    let value = match text.parse::<i64>() {
        Ok(value) if matches!(text.as_bytes(), [b'1'..=b'9', ..]) => value,
        _ => i64::try_from(number()?.scaled(0)?).ok()?,
    };
    exact(Some(value).filter(|value| matches!(value >> bits, 0 | -1))?)
}

fn float(text: &str, column_type: &ColumnType, is_declared: bool) -> Option<f64> {
    if let "NaN" | "Infinity" | "-Infinity" | "inf" | "-inf" = text {
        return text.parse().ok();
    }
    let (value, is_exact) =
        Number::parse(text).filter(|it| is_declared || it.is_plain())?.double()?;
    match column_type {
        ColumnType::Float => {
            let single = text.parse::<f32>().ok().filter(|it| it.is_finite())?;
            let is_same = f64::from(single) == value || single.to_string().parse() == Ok(value);
            (is_same || is_declared).then_some(single.into())
        }
        _ => (is_exact || is_declared).then_some(value),
    }
}

impl Builder {
    pub(crate) fn new(column_type: &ColumnType, declared: Option<&Declared>, rows: usize) -> Self {
        let inner = |it: &ColumnType| {
            Self::new(it, declared.map(|_| Declared::Plain(it.clone())).as_ref(), rows)
        };
        let nulls = NullBufferBuilder::new(rows);
        let values = match column_type {
            ColumnType::Boolean => Values::Booleans(BooleanBuilder::with_capacity(rows)),
            ColumnType::Float | ColumnType::Double => {
                Values::Floats(Float64Builder::with_capacity(rows))
            }
            ColumnType::Decimal { .. } => Values::Decimals(Decimal128Builder::with_capacity(rows)),
            ColumnType::String | ColumnType::NonEmptyString => {
                Values::Texts(StringBuilder::with_capacity(rows, rows * 8))
            }
            ColumnType::Binary => Values::Bytes(BinaryBuilder::with_capacity(rows, 0)),
            ColumnType::Array { element, .. } => {
                let most = MOST_NESTED_VALUES / element.leaves().len();
                Values::Arrays { lengths: Vec::new(), elements: inner(element).into(), most, nulls }
            }
            ColumnType::Struct(fields) => {
                let fields = fields.iter().map(|(name, it)| (name.clone(), fold(name), inner(it)));
                Values::Structs { fields: fields.collect(), nulls }
            }
            _ => Values::Integers(Int64Builder::with_capacity(rows)),
        };
        Self { column_type: column_type.clone(), declared: declared.cloned(), values, len: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn push_null(&mut self) {
        self.len += 1;
        match &mut self.values {
            Values::Booleans(values) => values.append_null(),
            Values::Integers(values) => values.append_null(),
            Values::Floats(values) => values.append_null(),
            Values::Decimals(values) => values.append_null(),
            Values::Texts(values) => values.append_null(),
            Values::Bytes(values) => values.append_null(),
            Values::Arrays { lengths, nulls, .. } => {
                lengths.push(0);
                nulls.append_null();
            }
            Values::Structs { fields, nulls } => {
                fields.iter_mut().for_each(|(_, _, field)| field.push_null());
                nulls.append_null();
            }
        }
    }

    pub(crate) fn push(&mut self, value: &Value<'_>) -> Fit {
        if value.is_null() {
            self.push_null();
            return Fit::Exact;
        }
        let fit = self.try_push(value);
        match fit {
            Some(_) => self.len += 1,
            None => self.push_null(),
        }
        fit.unwrap_or(Fit::Inexact)
    }

    /// None if it has pushed nothing.
    fn try_push(&mut self, value: &Value<'_>) -> Option<Fit> {
        let Self { column_type, declared, values, len } = self;
        let whole = value.text()?;
        let (text, is_declared) = (whole.trim_ascii(), declared.is_some());
        match values {
            Values::Texts(values) if matches!(declared, Some(Declared::Json)) => {
                let json = serde_json::from_str::<&serde_json::value::RawValue>(value.written());
                values.append_value(json.ok()?.get());
            }
            Values::Texts(_) if whole.is_empty() && *column_type == ColumnType::NonEmptyString => {
                return None;
            }
            Values::Texts(values) => values.append_value(&whole),
            _ if matches!(value, Value::Misspelt(_)) => return None,
            Values::Booleans(values) => values.append_value(scalars::boolean(text, is_declared)?),
            Values::Floats(values) => values.append_value(float(text, column_type, is_declared)?),
            Values::Bytes(values) => values.append_value(BASE64_STANDARD.decode(text).ok()?),
            Values::Integers(values) => {
                let (value, fit) = integer(text, column_type, declared.as_ref())?;
                values.append_value(value);
                return Some(fit);
            }
            Values::Decimals(values) => {
                let &mut ColumnType::Decimal { precision, scale } = column_type else {
                    return None;
                };
                let unscaled =
                    Number::parse(text).filter(|it| is_declared || it.is_plain())?.scaled(scale);
                values.append_value(unscaled.filter(|it| it.abs() < 10i128.pow(precision.into()))?);
            }
            Values::Arrays { lengths, elements, most, nulls } => {
                let all = array(text).filter(|all| elements.len + all.len() <= *most)?;
                lengths.push(all.len());
                nulls.append_non_null();
                return all
                    .iter()
                    .map(|it| elements.push(&Value::json(it.get())))
                    .max()
                    .or(Some(Fit::Exact));
            }
            Values::Structs { fields, nulls } => {
                let fit = push_fields(fields, *len, text)?;
                nulls.append_non_null();
                return Some(fit);
            }
        }
        Some(Fit::Exact)
    }

    pub(crate) fn finish(self) -> Result<ArrayRef, ArrowError> {
        let wanted = arrow_type(&self.column_type);
        Ok(match (self.values, wanted) {
            (Values::Booleans(mut values), _) => Arc::new(values.finish()),
            (Values::Texts(mut values), _) => Arc::new(values.finish()),
            (Values::Bytes(mut values), _) => Arc::new(values.finish()),
            (Values::Floats(mut values), wanted) => cast(&values.finish(), &wanted)?,
            (Values::Decimals(mut values), wanted) => {
                Arc::new(values.finish().with_data_type(wanted))
            }
            (Values::Integers(mut values), wanted @ DataType::Timestamp(..)) => Arc::new(
                values
                    .finish()
                    .reinterpret_cast::<TimestampMicrosecondType>()
                    .with_data_type(wanted),
            ),
            (Values::Integers(mut values), DataType::Date32) => {
                Arc::new(values.finish().unary::<_, Date32Type>(|days| days as i32))
            }
            (Values::Integers(mut values), wanted) => cast(&values.finish(), &wanted)?,
            (Values::Arrays { lengths, elements, mut nulls, .. }, DataType::List(field)) => {
                let offsets = OffsetBuffer::from_lengths(lengths);
                Arc::new(ListArray::try_new(field, offsets, elements.finish()?, nulls.finish())?)
            }
            (Values::Structs { fields, mut nulls }, DataType::Struct(types)) => {
                let children =
                    fields.into_iter().map(|(_, _, it)| it.finish()).collect::<Result<_, _>>()?;
                Arc::new(StructArray::try_new(types, children, nulls.finish())?)
            }
            (_, wanted) => {
                return Err(ArrowError::SchemaError(format!("no builder makes {wanted}")));
            }
        })
    }
}

/// Gives each of `fields`, which have `len` values, one more.
fn push_fields(fields: &mut [(String, String, Builder)], len: usize, text: &str) -> Option<Fit> {
    let mut fit = Fit::Exact;
    for (position, (name, value)) in
        object(text)?.iter().enumerate().filter(|(_, it)| !it.1.is_null())
    {
        let found = match fields.get(position).is_some_and(|field| field.0 == *name) {
            true => Some(position),
            false => fields.iter().position(|field| field.0 == *name).or_else(|| {
                let folded = fold(name);
                fields.iter().position(|field| field.1 == folded)
            }),
        };
        fit = fit.max(match found.map(|position| &mut fields[position].2) {
            Some(field) if field.len == len => field.push(value),
            Some(_) => Fit::Inexact,
            None if Guess::is_hollow(value) => Fit::Exact,
            None => Fit::Wider,
        });
    }
    fields.iter_mut().filter(|it| it.2.len == len).for_each(|it| it.2.push_null());
    Some(fit)
}
