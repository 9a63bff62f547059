//! Turns values into bytes that sort as the values do, and are equal only where those are.
//!
//! That lets the engine sort arrays, and count distinct rows, by Postgres's rules. A NULL sorts last. Floats
//! keep only their equality, and occur only in rows.

use super::equality_key;
use crate::error::Result;
use crate::values::{Cell, Scalar, Type};

const PRESENT: u8 = 1;
const NULL: u8 = 2;

fn write(cell: &Cell<'_>, key: &mut Vec<u8>) {
    key.push(if cell.is_null() { NULL } else { PRESENT });
    let number = match cell {
        Cell::Null => return,
        Cell::Text(_) | Cell::Bytes(_) => {
            key.extend(cell.bytes().iter().flat_map(|&byte| [PRESENT, byte]));
            return key.push(0);
        }
        Cell::List(all) => {
            all.iter().for_each(|it| write(it, key));
            return key.push(0);
        }
        Cell::Bool(value) => i128::from(*value),
        Cell::Float(value) => value.to_bits().into(),
        Cell::Int(_) | Cell::Decimal(_) => cell.decimal(),
    };
    key.extend((number ^ i128::MIN).to_be_bytes());
}

fn key_of(cells: &[Cell<'_>]) -> Cell<'static> {
    let mut key = Vec::new();
    cells.iter().for_each(|cell| write(cell, &mut key));
    Cell::Bytes(key.into())
}

fn read(key: &mut impl Iterator<Item = u8>, ty: &Type) -> Option<Cell<'static>> {
    if key.next()? == NULL {
        return Some(Cell::Null);
    }
    if *ty == Type::Bytea || ty.arrow() == Type::Text.arrow() {
        let bytes = Vec::from_iter(std::iter::from_fn(|| {
            key.next().filter(|&mark| mark == PRESENT).and_then(|_| key.next())
        }));
        return Some(match ty {
            Type::Bytea => Cell::Bytes(bytes.into()),
            _ => String::from_utf8(bytes).ok()?.into(),
        });
    }
    let number = i128::from_be_bytes(std::array::from_fn(|_| key.next().unwrap_or(0))) ^ i128::MIN;
    Some(match ty {
        Type::Bool => (number != 0).into(),
        Type::Numeric(_) => number.into(),
        _ => (number as i64).into(),
    })
}

pub(super) fn of_array(array: Scalar) -> Scalar {
    Scalar::strict("array as bytes", Type::Bytea, [array], |c| Ok(key_of(c[0].list()))).infallible()
}

/// Undoes [`of_array`].
pub(crate) fn array_from_key(key: Scalar, element: Type) -> Scalar {
    Scalar::strict("array from bytes", element.clone().array(), [key], move |c| {
        let mut key = c[0].bytes().iter().copied();
        Ok(Vec::from_iter(std::iter::from_fn(|| read(&mut key, &element))))
    })
}

pub(crate) fn row_key(fields: Vec<Scalar>) -> Result<Scalar> {
    let fields = fields.into_iter().map(equality_key).collect::<Result<Vec<_>>>()?;
    Ok(Scalar::lenient("row as bytes", Type::Bytea, fields, |c| Ok(key_of(c))).infallible())
}
