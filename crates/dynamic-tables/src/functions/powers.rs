//! `exp`, `ln`, `log` and `power` of decimals. They are computed in fixed point, since a float has too few digits.

use super::{QUOTIENT_SCALE, resolve_literal};
use crate::error::{Error, Result};
use crate::values::decimal::{self, Wide, narrow, quotient, shift, wide};
use crate::values::{Cell, Form, Numeric, Scalar, Type};

/// The decimal places of the fixed point.
const PLACES: i32 = 36;
/// A result is rounded to this many digits, so that one which should be round is.
const SURE_DIGITS: usize = 31;
const ONE: Wide = Wide::from_i128(10i128.pow(PLACES as u32));
const TWO: Wide = Wide::from_i128(2);
const LN_OF_TWO: Wide = Wide::from_i128(693_147_180_559_945_309_417_232_121_458_176_568);

fn product(one: Wide, two: Wide) -> Result<Wide> {
    one.checked_mul(two).ok_or_else(decimal::overflow)
}

fn ln(mut value: Wide) -> Result<Wide> {
    if !value.is_positive() {
        return Err(Error::data("cannot take the logarithm of a number that is not positive"));
    }
    let mut doublings = 0;
    while value > ONE + ONE / TWO {
        (value, doublings) = (value / TWO, doublings + 1);
    }
    while value + value < ONE + ONE / TWO {
        (value, doublings) = (value * TWO, doublings - 1);
    }
    // The series of the inverse hyperbolic tangent.
    let ratio = (value - ONE) * ONE / (value + ONE);
    let (square, mut power, mut divisor, mut sum) =
        (ratio * ratio / ONE, ratio, Wide::ONE, Wide::ZERO);
    while power != Wide::ZERO {
        sum += power / divisor;
        (power, divisor) = (power * square / ONE, divisor + TWO);
    }
    Ok(sum * TWO + LN_OF_TWO * wide(doublings))
}

fn exp(value: Wide) -> Result<Wide> {
    let (rest, mut term, mut divisor, mut sum) = (value % LN_OF_TWO, ONE, Wide::ONE, Wide::ZERO);
    while term != Wide::ZERO {
        sum += term;
        (term, divisor) = (term * rest / ONE / divisor, divisor + Wide::ONE);
    }
    let doublings =
        (value / LN_OF_TWO).wrapping_abs().to_i128().and_then(|it| u32::try_from(it).ok());
    match doublings.and_then(|it| TWO.checked_pow(it)) {
        scale if value.is_negative() => Ok(scale.map_or(Wide::ZERO, |scale| sum / scale)),
        scale => product(sum, scale.ok_or_else(decimal::overflow)?),
    }
}

fn power(base: Wide, exponent: Wide) -> Result<Wide> {
    let (whole, fraction) = (exponent / ONE, exponent % ONE);
    if base == Wide::ZERO && !exponent.is_negative() {
        return Ok(if exponent == Wide::ZERO { ONE } else { Wide::ZERO });
    }
    if base == Wide::ZERO || base.is_negative() && fraction != Wide::ZERO {
        return Err(Error::data(
            "zero has no negative power, and a negative number no fractional one",
        ));
    }
    let ln = ln(base.wrapping_abs())?;
    let size = exp(product(ln, whole)? + ln * fraction / ONE)?;
    Ok(if base.is_negative() && whole % TWO != Wide::ZERO { -size } else { size })
}

fn apply(name: &str, args: &[Wide]) -> Result<Wide> {
    match (name, args) {
        ("exp", &[value]) => exp(value),
        ("ln", &[value]) => ln(value),
        ("power", &[base, exponent]) => power(base, exponent),
        (_, &[base, value]) => quotient(ln(value)? * ONE, ln(base)?),
        _ => apply(name, &[ONE * wide(10), args[0]]),
    }
}

/// `name` is one of the four, or `log10`.
pub(super) fn of_decimals(name: &str, args: &[Scalar]) -> Result<Scalar> {
    let ty = Type::Numeric(Numeric::widest(QUOTIENT_SCALE, Form::Rounded));
    let args =
        args.iter().map(|arg| resolve_literal(arg.clone(), &ty)).collect::<Result<Vec<_>>>()?;
    let (function, scales) = (name.to_owned(), Vec::from_iter(args.iter().map(|it| it.ty.scale())));
    Ok(Scalar::strict(&format!("{name} of decimals"), ty, args, move |c| {
        let fixed = |(cell, &scale): (&Cell<'_>, &u8)| {
            shift(wide(cell.decimal()), PLACES - i32::from(scale))
        };
        let result =
            apply(&function, &c.iter().zip(&scales).map(fixed).collect::<Result<Vec<_>>>()?)?;
        let unsure = result.wrapping_abs().to_string().len().saturating_sub(SURE_DIGITS) as i32;
        narrow(shift(shift(result, -unsure)?, unsure + i32::from(QUOTIENT_SCALE) - PLACES)?)
    }))
}
