//! `+`, `-`, `*`, `/` and `%`. No result wraps around, and no exact one loses a digit unnoticed.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Decimal128Array};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::try_binary;
use datafusion::arrow::datatypes::Decimal128Type;

use super::comparison::resolve_literal;
use super::no_such_function;
use crate::error::{Error, Result};
use crate::values::calendar::{self, DAY};
use crate::values::decimal::{self, narrow, shift, wide};
use crate::values::{Cell, Form, Interval, Numeric, Scalar, Type};

/// The decimal places of a quotient, unless an operand has more.
pub(crate) const QUOTIENT_SCALE: u8 = 16;
/// A product has no more places than this unless its values need them, which leaves it 20 whole digits.
const PRODUCT_SCALE: u8 = 18;

/// `free_scale` is the number of decimal places that the query's values have turned out to need.
pub(crate) fn arithmetic(op: &str, left: Scalar, right: Scalar, free_scale: u8) -> Result<Scalar> {
    let literal_type = |other: &Type| match (op, other) {
        ("+", Type::Timestamp | Type::TimestampTz | Type::Time) => Type::Interval,
        ("*" | "/", Type::Interval) => Type::Float8,
        _ => other.clone(),
    };
    let left = resolve_literal(left, &literal_type(&right.ty))?;
    let right = resolve_literal(right, &literal_type(&left.ty))?;
    let Some(common) = left.ty.common(&right.ty).filter(Type::is_number) else {
        return temporal(op, left, right);
    };
    match common {
        Type::Numeric(_) => decimals(op, left, right, free_scale),
        Type::Float4 | Type::Float8 if op == "%" => Err(no_such_function(op, &[left, right])),
        Type::Float4 if left.ty == right.ty => floats(op, left, right, common),
        Type::Float4 | Type::Float8 => floats(op, left, right, Type::Float8),
        _ => {
            let kernel = match op {
                "+" => numeric::add,
                "-" => numeric::sub,
                "*" => numeric::mul,
                "/" => numeric::div,
                _ => numeric::rem,
            };
            let args = [left.cast(&common)?, right.cast(&common)?];
            Ok(Scalar::kernel(op, common, args, move |args, _| Ok(kernel(&args[0], &args[1])?)))
        }
    }
}

pub(crate) fn negate(value: Scalar) -> Result<Scalar> {
    let ty = value.ty.clone();
    match ty {
        Type::Interval => {
            Ok(Scalar::strict("-", ty, [value], |c| Interval::default().plus(c[0].interval(), -1)))
        }
        _ if ty.is_float() => Ok(Scalar::strict("-", ty, [value], |c| Ok(-c[0].float()))),
        _ if ty.is_number() => {
            Ok(Scalar::kernel("-", ty, [value], |args, _| Ok(numeric::neg(&args[0].array)?)))
        }
        _ => Err(no_such_function("-", &[value])),
    }
}

fn floats(op: &str, left: Scalar, right: Scalar, ty: Type) -> Result<Scalar> {
    let (args, sign) = ([left.cast(&ty)?, right.cast(&ty)?], op.as_bytes()[0]);
    Ok(Scalar::strict(op, ty, args, move |c| {
        let (a, b) = (c[0].float(), c[1].float());
        let result = match sign {
            b'+' => a + b,
            b'-' => a - b,
            b'*' => a * b,
            _ if b == 0.0 && !a.is_nan() => return Err(Error::data("division by zero")),
            _ => a / b,
        };
        match result.is_infinite() && a.is_finite() && b.is_finite() {
            true => Err(Error::data("double precision out of range")),
            false => Ok(result),
        }
    }))
}

fn decimal_kernel(
    op: &str,
    result: Numeric,
    args: [Scalar; 2],
    apply: impl Fn(i128, i128) -> Result<i128> + Send + Sync + 'static,
) -> Scalar {
    let ty = Type::Numeric(result);
    let name = format!("{op} at scale {}", result.scale);
    Scalar::kernel(&name, ty.clone(), args, move |args, rows| {
        let (left, right) = (args[0].expand(rows)?, args[1].expand(rows)?);
        let failure = std::cell::Cell::new(None);
        let values: Decimal128Array = try_binary(
            left.as_primitive::<Decimal128Type>(),
            right.as_primitive::<Decimal128Type>(),
            |a, b| {
                Ok(apply(a, b).unwrap_or_else(|error| {
                    failure.set(Some(error));
                    0
                }))
            },
        )?;
        failure.take().map_or(Ok(Arc::new(values.with_data_type(ty.arrow())) as ArrayRef), Err)
    })
}

fn decimals(op: &str, left: Scalar, right: Scalar, free_scale: u8) -> Result<Scalar> {
    let (Some(a), Some(b)) = (left.ty.exact(), right.ty.exact()) else {
        return Err(no_such_function(op, &[left, right]));
    };
    let (form, most) = (a.form.max(b.form), a.scale.max(b.scale));
    if [a.form, b.form].contains(&Form::Money) && !matches!(op, "+" | "-") {
        return Err(Error::sql(
            "money cannot be multiplied, divided or averaged as Postgres would. Cast it with ::numeric",
        ));
    }
    let checked = |digits: Option<i128>| {
        digits.filter(|&digits| decimal::fits(digits)).ok_or_else(decimal::overflow)
    };
    let at_scale = |it: Numeric| match op {
        "*" | "/" => Type::Numeric(it),
        _ => Type::Numeric(Numeric::new(it.whole_digits(), most, it.form)),
    };
    let args = [left.cast(&at_scale(a))?, right.cast(&at_scale(b))?];
    let whole_digits = a.whole_digits().max(b.whole_digits()) + 1;
    let aligned = Numeric::new(whole_digits, most, form);
    let places = a.scale + b.scale;
    let scale = places.min(most.max(PRODUCT_SCALE).max(free_scale));
    let product = Numeric::new(a.whole_digits() + b.whole_digits(), scale, form);
    let (result, can_fail) = match op {
        "+" => (decimal_kernel(op, aligned, args, move |a, b| checked(a.checked_add(b))), aligned),
        "-" => (decimal_kernel(op, aligned, args, move |a, b| checked(a.checked_sub(b))), aligned),
        "*" if scale == places => {
            (decimal_kernel(op, product, args, move |a, b| checked(a.checked_mul(b))), product)
        }
        "*" => {
            let result = Numeric::widest(scale, form.max(Form::Padded));
            return Ok(decimal_kernel(op, result, args, move |a, b| match form {
                Form::Rounded => {
                    narrow(shift(wide(a) * wide(b), i32::from(scale) - i32::from(places))?)
                }
                _ => decimal::rescale_exactly(wide(a) * wide(b), places.into(), scale),
            }));
        }
        "%" => {
            let rest = |a: i128, b| a.checked_rem(b).ok_or_else(|| Error::data("division by zero"));
            return Ok(decimal_kernel(op, aligned, args, rest));
        }
        _ => {
            let result = Numeric::widest(most.max(QUOTIENT_SCALE), Form::Rounded);
            let places = i32::from(result.scale - a.scale + b.scale);
            return Ok(decimal_kernel(op, result, args, move |a, b| {
                narrow(decimal::quotient(shift(wide(a), places)?, wide(b))?)
            }));
        }
    };
    Ok(if can_fail.precision < Numeric::DIGITS { result.infallible() } else { result })
}

fn temporal(op: &str, left: Scalar, right: Scalar) -> Result<Scalar> {
    use Type::{Date, Float8, Int4, Time, Timestamp};
    let sign: i64 = if op == "-" { -1 } else { 1 };
    let signed = move |cell: &Cell<'_>| Interval::default().plus(cell.interval(), sign.into());
    let (a, b) = (left.ty.clone(), right.ty.clone());
    Ok(match (&a, op, &b) {
        (Type::Interval, "+" | "-", Type::Interval) => {
            Scalar::strict(op, a, [left, right], move |c| {
                c[0].interval().plus(c[1].interval(), sign.into())
            })
        }
        (Type::Interval, "*" | "/", _) if b.is_number() => {
            let divides = op == "/";
            Scalar::strict(op, a, [left, right.cast(&Float8)?], move |c| match c[1].float() {
                0.0 if divides => Err(Error::data("division by zero")),
                by => c[0].interval().scaled(|part| if divides { part / by } else { part * by }),
            })
        }
        (_, "*", Type::Interval) if a.is_number() => return temporal(op, right, left),
        (_, "+", Date) if a.is_integer() || a == Time => return temporal(op, right, left),
        (Type::Interval, "+", _) if b.is_moment() || b == Time => return temporal(op, right, left),
        (Date, "+" | "-", Type::Int2 | Int4) => {
            Scalar::strict(op, a, [left, right], move |c| Ok(c[0].int() + sign * c[1].int()))
        }
        (Date, "-", Date) => {
            Scalar::strict(op, Int4, [left, right], |c| Ok(c[0].int() - c[1].int()))
        }
        (Date, "+", Time) => {
            Scalar::strict(op, Timestamp, [left, right], |c| Ok(c[0].int() * DAY + c[1].int()))
        }
        (Time, "+" | "-", Type::Interval) => Scalar::strict(op, a, [left, right], move |c| {
            Ok((c[0].int() + signed(&c[1])?.micros % DAY).rem_euclid(DAY))
        }),
        (Time, "-", Time) => Scalar::strict(op, Type::Interval, [left, right], |c| {
            Interval::new(0, 0, (c[0].int() - c[1].int()).into())
        }),
        (_, "+" | "-", Type::Interval) if a.is_moment() => {
            let ty = if a == Date { Timestamp } else { a };
            let args = [left.cast(&ty)?, right];
            Scalar::strict(op, ty, args, move |c| calendar::add(c[0].int(), signed(&c[1])?))
        }
        (_, "-", _) if a.is_moment() && b.is_moment() => {
            let args = [left.cast(&Timestamp)?, right.cast(&Timestamp)?];
            let length = |c: &[Cell<'_>]| Interval::between(c[1].int(), c[0].int());
            Scalar::strict(op, Type::Interval, args, length).infallible()
        }
        _ => return Err(no_such_function(op, &[left, right])),
    })
}
