//! Takes values that come in Arrow already: as they are where they fit their column, and else as text.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use deltalake::arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray, new_null_array};
use deltalake::arrow::compute::{CastOptions, cast, cast_with_options};
use deltalake::arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Int64Type, TimeUnit, TimestampMicrosecondType,
};
use deltalake::arrow::error::ArrowError;
use deltalake::arrow::util::display::{ArrayFormatter, FormatOptions};
use waldelta_model::ColumnType;
use waldelta_writer::arrow_type;

use super::scalars::{DAYS, MICROS};
use super::value::Value;
use crate::declared::{DEEPEST, array_of};

/// The nearest type of Delta. None for a type that has no values.
pub(crate) fn column_type(data_type: &DataType, depth: usize) -> Option<ColumnType> {
    use DataType::*;
    let decimal = |precision: u8, scale: i8| match u8::try_from(scale) {
        Ok(scale) if (1..=38).contains(&precision) && scale <= precision => {
            ColumnType::Decimal { precision, scale }
        }
        _ => ColumnType::String,
    };
    Some(match data_type {
        Null => return None,
        Boolean => ColumnType::Boolean,
        Int8 | Int16 | UInt8 => ColumnType::Short,
        Int32 | UInt16 => ColumnType::Integer,
        Int64 | UInt32 => ColumnType::Long,
        UInt64 => decimal(20, 0),
        Float16 | Float32 => ColumnType::Float,
        Float64 => ColumnType::Double,
        Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s) => decimal(*p, *s),
        Date32 => ColumnType::Date,
        Timestamp(_, Some(_)) => ColumnType::Timestamp,
        Timestamp(_, None) | Date64 => ColumnType::TimestampNtz,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => ColumnType::Binary,
        Dictionary(_, values) => column_type(values, depth)?,
        _ if depth >= DEEPEST => ColumnType::String,
        List(it) | LargeList(it) | FixedSizeList(it, _) | Map(it, _) => {
            array_of(column_type(it.data_type(), depth + 1)?)
        }
        Struct(fields) => {
            let typed = fields.iter().filter_map(|it| {
                Some((it.name().clone(), column_type(it.data_type(), depth + 1)?))
            });
            ColumnType::Struct(Some(Vec::from_iter(typed)).filter(|all| !all.is_empty())?)
        }
        _ => ColumnType::String,
    })
}

/// The values in the column's own Arrow type. None unless each of them stays what it is.
pub(crate) fn conformed(values: &ArrayRef, wanted: &ColumnType) -> Option<ArrayRef> {
    let (target, nulls) = (arrow_type(wanted), values.nulls().cloned());
    match (values.data_type(), wanted, &target) {
        (DataType::Null, ..) => Some(new_null_array(&target, values.len())),
        (DataType::List(_), ColumnType::Array { element, .. }, DataType::List(field)) => {
            let list = values.as_list::<i32>();
            let elements = conformed(list.values(), element)?;
            Some(Arc::new(
                ListArray::try_new(field.clone(), list.offsets().clone(), elements, nulls).ok()?,
            ))
        }
        (DataType::Struct(own), ColumnType::Struct(fields), DataType::Struct(types)) => {
            let child = |(name, it): &(String, ColumnType)| {
                conformed(values.as_struct().column_by_name(name)?, it)
            };
            let children = fields
                .iter()
                .map(child)
                .collect::<Option<_>>()
                .filter(|_| own.len() == fields.len())?;
            Some(Arc::new(StructArray::try_new(types.clone(), children, nulls).ok()?))
        }
        (own, ..) if own.is_nested() || column_type(own, 0).as_ref() != Some(wanted) => None,
        (DataType::Timestamp(unit, _), ..) => {
            let numbers = cast(values, &DataType::Int64).ok()?;
            let micros = numbers
                .as_primitive::<Int64Type>()
                .try_unary::<_, TimestampMicrosecondType, ()>(|time| {
                    let micros = match unit {
                        TimeUnit::Second => time.checked_mul(1_000_000),
                        TimeUnit::Millisecond => time.checked_mul(1000),
                        TimeUnit::Microsecond => Some(time),
                        TimeUnit::Nanosecond => (time % 1000 == 0).then_some(time / 1000),
                    };
                    micros.filter(|it| MICROS.contains(it)).ok_or(())
                });
            Some(Arc::new(micros.ok()?.with_data_type(target)))
        }
        (
            DataType::Date64 | DataType::Time32(_) | DataType::Time64(_) | DataType::Duration(_),
            ..,
        )
        | (DataType::Dictionary(..), ColumnType::Timestamp | ColumnType::TimestampNtz, _) => None,
        _ => {
            let values = cast_with_options(
                values,
                &target,
                &CastOptions { safe: false, ..Default::default() },
            )
            .ok()?;
            let is_valid = match wanted {
                ColumnType::Date => values
                    .as_primitive::<Date32Type>()
                    .iter()
                    .flatten()
                    .all(|it| DAYS.contains(&it.into())),
                ColumnType::Decimal { precision, .. } => values
                    .as_primitive::<Decimal128Type>()
                    .validate_decimal_precision(*precision)
                    .is_ok(),
                _ => true,
            };
            is_valid.then_some(values)
        }
    }
}

fn displayed(values: &ArrayRef, row: usize) -> Result<String, ArrowError> {
    ArrayFormatter::try_new(values, &FormatOptions::new())?.value(row).try_to_string()
}

fn scalar_text(values: &ArrayRef, row: usize) -> Result<String, ArrowError> {
    let one = || values.slice(row, 1);
    match column_type(values.data_type(), 0) {
        Some(ColumnType::Binary) => {
            Ok(BASE64_STANDARD.encode(cast(&one(), &DataType::Binary)?.as_binary::<i32>().value(0)))
        }
        // A time that no calendar has is kept as its number.
        _ => displayed(values, row).or_else(|_| displayed(&cast(&one(), &DataType::Int64)?, 0)),
    }
}

/// Bytes are written in Base64, and a float that is no number as a string.
pub(crate) fn json_of(values: &ArrayRef, row: usize) -> Result<String, ArrowError> {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let elements: ArrayRef = match values.data_type() {
        data_type if *data_type == DataType::Null || values.is_null(row) => {
            return Ok("null".into());
        }
        DataType::List(_) => values.as_list::<i32>().value(row),
        DataType::LargeList(_) => values.as_list::<i64>().value(row),
        DataType::FixedSizeList(..) => values.as_fixed_size_list().value(row),
        DataType::Union(..) => return json_of(&values.as_union().value(row), 0),
        DataType::Map(..) => Arc::new(values.as_map().value(row)),
        DataType::Dictionary(_, plain) => return json_of(&cast(&values.slice(row, 1), plain)?, 0),
        DataType::Struct(fields) => {
            let named = fields.iter().zip(values.as_struct().columns());
            let fields = named
                .map(|(field, it)| Ok(format!("{}:{}", quoted(field.name()), json_of(it, row)?)));
            return Ok(format!(
                "{{{}}}",
                fields.collect::<Result<Vec<_>, ArrowError>>()?.join(",")
            ));
        }
        data_type => {
            let text = scalar_text(values, row)?;
            let is_literal = *data_type == DataType::Boolean
                || data_type.is_numeric() && !text.ends_with(['N', 'f']);
            return Ok(if is_literal { text } else { quoted(&text) });
        }
    };
    let elements = (0..elements.len()).map(|row| json_of(&elements, row));
    Ok(format!("[{}]", elements.collect::<Result<Vec<_>, _>>()?.join(",")))
}

pub(crate) fn value_of(values: &ArrayRef, row: usize) -> Result<Value<'static>, ArrowError> {
    json_of(values, row).map(|json| Value::Json(json.into()))
}
