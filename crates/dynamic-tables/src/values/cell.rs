//! One value, outside any array. Functions that are not worth a kernel of their own work on these.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::*;

use super::{Interval, Type, calendar, decimal};
use crate::error::{Error, Result};

/// Arrow's offsets have 32 bits.
const MOST_BYTES: usize = 1 << 30;

/// A value means something only together with its [`Type`]. The accessors give a default for a value of
/// another kind, which the binder's checks rule out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cell<'a> {
    Null,
    Bool(bool),
    /// Also days since 1970, and microseconds since 1970 or since midnight.
    Int(i64),
    /// The digits, without the decimal point.
    Decimal(i128),
    Float(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    List(Vec<Cell<'static>>),
}

impl<'a> Cell<'a> {
    pub(crate) fn at(array: &'a dyn Array, row: usize) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        match array.data_type() {
            DataType::Boolean => Self::Bool(array.as_boolean().value(row)),
            DataType::Int16 => Self::Int(array.as_primitive::<Int16Type>().value(row).into()),
            DataType::Int32 => Self::Int(array.as_primitive::<Int32Type>().value(row).into()),
            DataType::Int64 => Self::Int(array.as_primitive::<Int64Type>().value(row)),
            DataType::Date32 => Self::Int(array.as_primitive::<Date32Type>().value(row).into()),
            DataType::Timestamp(..) => {
                Self::Int(array.as_primitive::<TimestampMicrosecondType>().value(row))
            }
            DataType::Float32 => Self::Float(array.as_primitive::<Float32Type>().value(row).into()),
            DataType::Float64 => Self::Float(array.as_primitive::<Float64Type>().value(row)),
            DataType::Decimal128(..) => {
                Self::Decimal(array.as_primitive::<Decimal128Type>().value(row))
            }
            DataType::Utf8 => Self::Text(array.as_string::<i32>().value(row).into()),
            DataType::Binary => Self::Bytes(array.as_binary::<i32>().value(row).into()),
            DataType::List(_) => {
                let elements = array.as_list::<i32>().value(row);
                Self::List((0..elements.len()).map(|at| Cell::at(&elements, at).owned()).collect())
            }
            _ => Self::Null,
        }
    }

    pub(crate) fn owned(self) -> Cell<'static> {
        match self {
            Self::Null => Cell::Null,
            Self::Bool(value) => Cell::Bool(value),
            Self::Int(value) => Cell::Int(value),
            Self::Decimal(value) => Cell::Decimal(value),
            Self::Float(value) => Cell::Float(value),
            Self::Text(value) => Cell::Text(value.into_owned().into()),
            Self::Bytes(value) => Cell::Bytes(value.into_owned().into()),
            Self::List(values) => Cell::List(values),
        }
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub(crate) fn bool(&self) -> bool {
        matches!(self, Self::Bool(true))
    }

    pub(crate) fn int(&self) -> i64 {
        if let Self::Int(value) = self { *value } else { 0 }
    }

    /// Of an integer too.
    pub(crate) fn decimal(&self) -> i128 {
        if let Self::Decimal(value) = self { *value } else { self.int().into() }
    }

    pub(crate) fn float(&self) -> f64 {
        if let Self::Float(value) = self { *value } else { 0.0 }
    }

    pub(crate) fn text(&self) -> &str {
        if let Self::Text(value) = self { value } else { "" }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        if let Self::Bytes(value) = self { value } else { self.text().as_bytes() }
    }

    pub(crate) fn list(&self) -> &[Cell<'static>] {
        if let Self::List(values) = self { values } else { &[] }
    }

    pub(crate) fn interval(&self) -> Interval {
        Interval::from_bytes(self.bytes())
    }

    /// Roughly what it takes in memory.
    pub(crate) fn size(&self) -> usize {
        size_of::<Self>() + self.bytes().len() + self.list().iter().map(Cell::size).sum::<usize>()
    }
}

macro_rules! cell_from {
    ($($from:ty => |$value:ident| $cell:expr;)*) => {$(
        impl From<$from> for Cell<'_> {
            fn from($value: $from) -> Self {
                $cell
            }
        }
    )*};
}

cell_from! {
    bool => |value| Self::Bool(value);
    i64 => |value| Self::Int(value);
    usize => |value| Self::Int(value as i64);
    i128 => |value| Self::Decimal(value);
    f64 => |value| Self::Float(value);
    String => |value| Self::Text(value.into());
    &str => |value| Self::Text(value.to_owned().into());
    Interval => |value| Self::Bytes(value.to_bytes().into());
    Vec<Cell<'static>> => |value| Self::List(value);
}

impl<'a, T: Into<Cell<'a>>> From<Option<T>> for Cell<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

fn primitives<T: ArrowPrimitiveType>(
    cells: &[Cell<'_>],
    ty: &Type,
    native: impl Fn(&Cell<'_>) -> Option<T::Native>,
) -> Result<ArrayRef> {
    let mut builder = PrimitiveBuilder::<T>::with_capacity(cells.len()).with_data_type(ty.arrow());
    for cell in cells {
        match cell {
            Cell::Null => builder.append_null(),
            _ => builder.append_value(native(cell).ok_or_else(|| out_of_range(ty))?),
        }
    }
    Ok(Arc::new(builder.finish()))
}

fn out_of_range(ty: &Type) -> Error {
    match ty {
        Type::Numeric(_) => decimal::overflow(),
        _ if ty.is_moment() => calendar::out_of_range(),
        _ => Error::data(format!("{ty} out of range")),
    }
}

/// Refuses a value that is outside the type's range.
pub(crate) fn build_array(cells: &[Cell<'_>], ty: &Type) -> Result<ArrayRef> {
    let present = || cells.iter().map(|cell| Some(cell).filter(|cell| !cell.is_null()));
    if cells.iter().map(|cell| cell.bytes().len()).sum::<usize>() > MOST_BYTES {
        return Err(Error::Memory);
    }
    match ty {
        Type::Bool => Ok(Arc::new(BooleanArray::from_iter(present().map(|c| c.map(Cell::bool))))),
        Type::Int2 => primitives::<Int16Type>(cells, ty, |cell| cell.int().try_into().ok()),
        Type::Int4 => primitives::<Int32Type>(cells, ty, |cell| cell.int().try_into().ok()),
        Type::Int8 | Type::Time => primitives::<Int64Type>(cells, ty, |cell| Some(cell.int())),
        Type::Float4 => primitives::<Float32Type>(cells, ty, |cell| {
            let (wide, narrow) = (cell.float(), cell.float() as f32);
            let fits = narrow.is_finite() == wide.is_finite() && (narrow == 0.0) == (wide == 0.0);
            fits.then_some(if wide.is_nan() { f32::NAN } else { narrow })
        }),
        Type::Float8 => primitives::<Float64Type>(cells, ty, |cell| {
            Some(if cell.float().is_nan() { f64::NAN } else { cell.float() })
        }),
        Type::Numeric(_) => primitives::<Decimal128Type>(cells, ty, |cell| {
            Some(cell.decimal()).filter(|&digits| decimal::fits(digits))
        }),
        Type::Date => primitives::<Date32Type>(cells, ty, |cell| {
            calendar::DAYS.contains(&cell.int()).then_some(cell.int() as i32)
        }),
        Type::Timestamp | Type::TimestampTz => {
            primitives::<TimestampMicrosecondType>(cells, ty, |cell| {
                Some(cell.int()).filter(|t| calendar::DAYS.contains(&t.div_euclid(calendar::DAY)))
            })
        }
        Type::Bytea | Type::Interval => {
            Ok(Arc::new(BinaryArray::from_iter(present().map(|cell| cell.map(Cell::bytes)))))
        }
        Type::Array(element) => {
            let elements = Vec::from_iter(cells.iter().flat_map(Cell::list).cloned());
            Ok(Arc::new(ListArray::try_new(
                Field::new_list_field(element.arrow(), true).into(),
                OffsetBuffer::from_lengths(cells.iter().map(|cell| cell.list().len())),
                build_array(&elements, element)?,
                Some(NullBuffer::from_iter(cells.iter().map(|cell| !cell.is_null()))),
            )?))
        }
        _ => Ok(Arc::new(StringArray::from_iter(present().map(|cell| cell.map(Cell::text))))),
    }
}
