//! Between the arrays that the lake has and those that queries work on.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, ListArray};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Field, TimestampMicrosecondType};
use waldelta_model::ColumnType;
use waldelta_writer::flattened;

use crate::error::{Error, Result};
use crate::values::{Cell, Type, build_array, cast, decimal};

pub(crate) fn column_type(ty: &Type) -> ColumnType {
    match ty {
        Type::Bool => ColumnType::Boolean,
        Type::Int2 => ColumnType::Short,
        Type::Int4 => ColumnType::Integer,
        Type::Int8 => ColumnType::Long,
        Type::Float4 => ColumnType::Float,
        Type::Float8 => ColumnType::Double,
        Type::Numeric(it) => ColumnType::Decimal { precision: it.precision, scale: it.scale },
        Type::Bytea => ColumnType::Binary,
        Type::Date => ColumnType::Date,
        Type::Timestamp => ColumnType::TimestampNtz,
        Type::TimestampTz => ColumnType::Timestamp,
        Type::Array(element) => {
            ColumnType::Array { element: column_type(element).into(), delimiter: b',' }
        }
        _ => ColumnType::String,
    }
}

fn map_elements(
    array: &ArrayRef,
    name: &str,
    map: impl FnOnce(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let list = array.as_list::<i32>();
    let values = map(list.values())?;
    let field = Field::new(name, values.data_type().clone(), true).into();
    Ok(Arc::new(ListArray::try_new(field, list.offsets().clone(), values, list.nulls().cloned())?))
}

fn map_cells(
    array: &ArrayRef,
    ty: &Type,
    map: impl Fn(&Cell<'_>) -> Result<Cell<'static>>,
) -> Result<ArrayRef> {
    let cell = |row| if array.is_null(row) { Ok(Cell::Null) } else { map(&Cell::at(array, row)) };
    build_array(&(0..array.len()).map(cell).collect::<Result<Vec<_>>>()?, ty)
}

pub(super) fn load(array: &ArrayRef, ty: &Type) -> Result<ArrayRef> {
    match (array.data_type(), ty) {
        (stored, _) if *stored == ty.arrow() => Ok(array.clone()),
        (stored, Type::Jsonb) if stored.is_nested() => {
            map_cells(&flattened(array)?, ty, |cell| cast::parse(cell.text(), ty))
        }
        (DataType::Utf8, _) => map_cells(array, ty, |cell| cast::parse(cell.text(), ty)),
        (DataType::List(_), Type::Array(element)) => {
            map_elements(array, Field::LIST_FIELD_DEFAULT_NAME, |values| load(values, element))
        }
        (&DataType::Decimal128(_, scale), Type::Numeric(own)) if scale == own.scale as i8 => {
            Ok(Arc::new(array.as_primitive::<Decimal128Type>().clone().with_data_type(ty.arrow())))
        }
        (DataType::Timestamp(..), Type::Timestamp | Type::TimestampTz) => Ok(Arc::new(
            array.as_primitive::<TimestampMicrosecondType>().clone().with_data_type(ty.arrow()),
        )),
        (stored, _) => Err(Error::Engine(format!("a column of {ty} is stored as {stored}"))),
    }
}

/// In the Arrow type of [`column_type`].
pub(crate) fn store(array: &ArrayRef, ty: &Type) -> Result<ArrayRef> {
    match ty {
        Type::Time | Type::Interval => {
            map_cells(array, &Type::Text, |cell| cast::format(cell, ty).map(Cell::from))
        }
        Type::Array(element) => map_elements(array, "element", |values| store(values, element)),
        Type::TimestampTz => Ok(Arc::new(
            array.as_primitive::<TimestampMicrosecondType>().clone().with_timezone("UTC"),
        )),
        Type::Numeric(it) => {
            let digits = array.as_primitive::<Decimal128Type>().clone();
            digits.validate_decimal_precision(it.precision).map_err(|_| decimal::overflow())?;
            Ok(Arc::new(digits.with_precision_and_scale(it.precision, it.scale as i8)?))
        }
        _ => Ok(array.clone()),
    }
}
