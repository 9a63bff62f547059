//! Mathematical functions.

use super::powers::of_decimals;
use super::{QUOTIENT_SCALE, Signature, arithmetic, signature, unify};
use crate::error::{Error, Result};
use crate::values::decimal::{self, narrow, shift, wide};
use crate::values::{Cell, Form, Numeric, Scalar, Type};

fn finite(result: f64, cells: &[Cell<'_>]) -> Result<Cell<'static>> {
    match result.is_finite() || cells.iter().any(|cell| !cell.float().is_finite()) {
        true => Ok(result.into()),
        false => Err(Error::data("an argument is out of a mathematical function's range")),
    }
}

pub(super) fn signatures() -> Vec<Signature> {
    use Type::{Float8, Int2, Int4, Int8};
    macro_rules! floats {
        ($($name:literal: $method:ident),*) => {
            vec![$(signature($name, &[Float8], Float8, |c| finite(c[0].float().$method(), c))),*]
        };
    }
    let mut all = floats!(
        "round": round_ties_even, "trunc": trunc, "ceil": ceil, "ceiling": ceil, "floor": floor,
        "sqrt": sqrt, "cbrt": cbrt, "exp": exp, "ln": ln, "log": log10, "log10": log10,
        "sin": sin, "cos": cos, "tan": tan, "asin": asin, "acos": acos, "atan": atan,
        "sinh": sinh, "cosh": cosh, "tanh": tanh, "asinh": asinh, "acosh": acosh, "atanh": atanh,
        "degrees": to_degrees, "radians": to_radians
    );
    all.extend([
        signature("pi", &[], Float8, |_| Ok(std::f64::consts::PI.into())),
        signature("power", &[Float8, Float8], Float8, |c| {
            finite(c[0].float().powf(c[1].float()), c)
        }),
        signature("cot", &[Float8], Float8, |c| Ok(c[0].float().tan().recip().into())),
        signature("atan2", &[Float8, Float8], Float8, |c| {
            Ok(c[0].float().atan2(c[1].float()).into())
        }),
        signature("sign", &[Float8], Float8, |c| {
            Ok((f64::from(c[0].float() > 0.0) - f64::from(c[0].float() < 0.0)).into())
        }),
        signature("<<", &[Int2, Int4], Int2, |c| {
            Ok(i64::from((c[0].int() as i32).wrapping_shl(c[1].int() as u32) as i16).into())
        }),
        signature(">>", &[Int2, Int4], Int2, |c| Ok((c[0].int() >> (c[1].int() & 31)).into())),
        signature("<<", &[Int4, Int4], Int4, |c| {
            Ok(i64::from((c[0].int() as i32).wrapping_shl(c[1].int() as u32)).into())
        }),
        signature(">>", &[Int4, Int4], Int4, |c| Ok((c[0].int() >> (c[1].int() & 31)).into())),
        signature("<<", &[Int8, Int4], Int8, |c| {
            Ok(c[0].int().wrapping_shl(c[1].int() as u32).into())
        }),
        signature(">>", &[Int8, Int4], Int8, |c| {
            Ok(c[0].int().wrapping_shr(c[1].int() as u32).into())
        }),
    ]);
    all
}

/// `round` or `trunc` to a number of places, which may be negative.
fn round(name: &str, value: &Scalar, from: Numeric, places: i64) -> Result<Scalar> {
    if places.abs() > 30 {
        return Err(Error::sql(format!("{name} takes at most 30 decimal places")));
    }
    let (scale, dropped) = (places.max(0) as u8, i32::from(from.scale) - places as i32);
    let whole_digits = from.whole_digits().max(places.unsigned_abs() as u8) + 1;
    let (ty, truncates) = (Numeric::new(whole_digits, scale, Form::Fixed), name == "trunc");
    let name = format!("{name} to {places}");
    Ok(Scalar::strict(&name, Type::Numeric(ty), [value.clone()], move |c| {
        let digits = wide(c[0].decimal());
        let kept = match truncates && dropped > 0 {
            true => digits / shift(wide(1), dropped)?,
            false => shift(digits, -dropped)?,
        };
        narrow(shift(kept, i32::from(scale) - places as i32)?)
    }))
}

/// The result has as many places as the value, since its type cannot depend on the row.
fn round_by_row(name: &str, value: &Scalar, from: Numeric, places: &Scalar) -> Scalar {
    let ty = Numeric::new(from.whole_digits() + 1, from.scale, from.form.max(Form::Padded));
    let truncates = name == "trunc";
    Scalar::strict(name, Type::Numeric(ty), [value.clone(), places.clone()], move |c| {
        let dropped = i64::from(from.scale).saturating_sub(c[1].int()).clamp(0, 39) as i32;
        let (digits, unit) = (wide(c[0].decimal()), shift(wide(1), dropped)?);
        narrow(unit * if truncates { digits / unit } else { decimal::quotient(digits, unit)? })
    })
}

/// `gcd` or `lcm`.
fn of_divisors(name: &str, args: &[Scalar]) -> Result<Scalar> {
    let (args, is_multiple) = (unify(name, args.into())?, name == "lcm");
    let ty = match args[0].ty {
        Type::Numeric(own) => Type::Numeric(Numeric::widest(own.scale, own.form)),
        ref integer => integer.common(&Type::Int4).unwrap_or(Type::Int8),
    };
    let is_integer = ty.is_integer();
    Ok(Scalar::strict(name, ty, args, move |c| {
        let (one, two) = (c[0].decimal().abs(), c[1].decimal().abs());
        let (mut divisor, mut rest) = (one, two);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let result =
            if is_multiple { narrow(wide(one / divisor.max(1)) * wide(two))? } else { divisor };
        match is_integer {
            true => {
                i64::try_from(result).map(Cell::Int).map_err(|_| Error::data("bigint out of range"))
            }
            false => Ok(result.into()),
        }
    }))
}

fn of_numeric(name: &str, value: &Scalar, from: Numeric) -> Result<Option<Scalar>> {
    let whole = Type::Numeric(Numeric::new(from.whole_digits() + 1, 0, Form::Fixed));
    let (unit, args) = (10i128.pow(from.scale.into()), [value.clone()]);
    Ok(Some(match name {
        "round" | "trunc" => round(name, value, from, 0)?,
        "floor" => Scalar::strict(name, whole, args, move |c| Ok(c[0].decimal().div_euclid(unit))),
        "ceil" | "ceiling" => {
            Scalar::strict(name, whole, args, move |c| Ok(-(-c[0].decimal()).div_euclid(unit)))
        }
        "sign" => Scalar::strict(name, whole, args, |c| Ok(c[0].decimal().signum())),
        "sqrt" => {
            let result = Numeric::widest(from.scale.max(QUOTIENT_SCALE), Form::Rounded);
            let places = i32::from(2 * result.scale - from.scale);
            Scalar::strict(name, Type::Numeric(result), args, move |c| match c[0].decimal() {
                ..0 => Err(Error::data("cannot take square root of a negative number")),
                digits => narrow(decimal::root(shift(wide(digits), places)?)),
            })
        }
        "exp" | "ln" | "log" | "log10" => of_decimals(name, &args)?,
        _ => return Ok(None),
    }))
}

fn of_bits(name: &str, left: &Scalar, right: &Scalar) -> Option<Scalar> {
    let apply: fn(i64, i64) -> i64 = match name {
        "&" => |a, b| a & b,
        "|" => |a, b| a | b,
        "#" => |a, b| a ^ b,
        _ => return None,
    };
    let (ty, args) = (left.ty.common(&right.ty)?, [left.clone(), right.clone()]);
    Some(Scalar::strict(name, ty, args, move |c| Ok(apply(c[0].int(), c[1].int()))))
}

pub(super) fn special(name: &str, args: &[Scalar]) -> Result<Option<Scalar>> {
    let is_numeric = |arg: &Scalar| matches!(arg.ty, Type::Numeric(_));
    Ok(Some(match (name, args) {
        ("random", []) => {
            let random = |_: &[Cell<'_>]| {
                let bits = uuid::Uuid::new_v4().as_u64_pair().1 & ((1 << 53) - 1);
                Ok(bits as f64 / (1u64 << 53) as f64)
            };
            Scalar::strict(name, Type::Float8, [], random).volatile()
        }
        ("gen_random_uuid", []) => {
            Scalar::strict(name, Type::Uuid, [], |_| Ok(uuid::Uuid::new_v4().to_string()))
                .volatile()
        }
        ("abs", [value]) if value.ty.is_number() => {
            Scalar::strict(name, value.ty.clone(), args, |c| match c[0] {
                Cell::Float(value) => Ok(value.abs().into()),
                Cell::Decimal(digits) => Ok(digits.abs().into()),
                _ => (c[0].int().checked_abs().map(Cell::Int))
                    .ok_or_else(|| Error::data("bigint out of range")),
            })
        }
        ("mod", [left, right]) => arithmetic("%", left.clone(), right.clone(), 0)?,
        ("pow" | "^", [_, _]) => super::call("power", args.into())?,
        ("power", [_, _])
            if args.iter().any(is_numeric)
                && args.iter().all(|it| it.ty.exact().is_some() || it.ty == Type::Unknown) =>
        {
            of_decimals(name, args)?
        }
        ("log", [_, _]) if args.iter().all(|it| it.ty.exact().is_some()) => {
            of_decimals(name, args)?
        }
        ("gcd" | "lcm", [_, _]) if args.iter().all(|it| it.ty.exact().is_some()) => {
            of_divisors(name, args)?
        }
        ("factorial", [value]) if value.ty.is_integer() => {
            Scalar::strict(name, Type::Numeric(Numeric::widest(0, Form::Fixed)), args, |c| match c
                [0]
            .int()
            {
                count @ 0..=33 => Ok((1..=i128::from(count)).product::<i128>()),
                _ => Err(Error::data("factorial takes a number from 0 to 33")),
            })
        }
        ("round" | "trunc", [value, places]) if places.ty.is_integer() => match value.ty.exact() {
            Some(from) => match places.as_constant() {
                Some(&Cell::Int(places)) => round(name, value, from, places)?,
                _ => round_by_row(name, value, from, places),
            },
            None => return Ok(None),
        },
        (_, [value @ Scalar { ty: Type::Numeric(from), .. }]) => {
            return of_numeric(name, value, *from);
        }
        (_, [left, right]) if left.ty.is_integer() && right.ty.is_integer() => {
            return Ok(of_bits(name, left, right));
        }
        _ => return Ok(None),
    }))
}
