//! `exp`, `ln`, `log` and `power` of decimals.
//!
//! A float has 15 sure digits, so it serves only for a result below a million. A larger one is computed
//! again, in fixed point.

use super::{QUOTIENT_SCALE, resolve_literal};
use crate::error::{Error, Result};
use crate::values::cast::parse;
use crate::values::decimal::{self, Wide, narrow, quotient, shift, wide};
use crate::values::{Cell, Form, Numeric, Scalar, Type};

const LARGEST_BY_FLOAT: f64 = 1e6;
/// The decimal places of the fixed point. The product of two numbers below ten then fits.
const PLACES: i32 = 36;
const ONE: Wide = Wide::from_i128(10i128.pow(PLACES as u32));
const TWO: Wide = Wide::from_i128(2);

fn times(one: Wide, two: Wide) -> Result<Wide> {
    Ok(one.checked_mul(two).ok_or_else(decimal::overflow)? / ONE)
}

/// Of a number from 1 to 2.
fn small_ln(value: Wide) -> Result<Wide> {
    let ratio = (value - ONE) * ONE / (value + ONE);
    let (square, mut power, mut sum) = (times(ratio, ratio)?, ratio, Wide::ZERO);
    for divisor in (1..).step_by(2).take(PLACES as usize + 4) {
        sum += power / wide(divisor);
        power = times(power, square)?;
    }
    Ok(sum * TWO)
}

/// Of a positive number.
fn ln(mut value: Wide) -> Result<Wide> {
    let mut doublings = 0;
    while value > ONE * TWO {
        (value, doublings) = (value / TWO, doublings + 1);
    }
    while value < ONE && value.is_positive() {
        (value, doublings) = (value * TWO, doublings - 1);
    }
    Ok(small_ln(value)? + small_ln(ONE * TWO)? * wide(doublings))
}

/// Of a positive number.
fn exp(value: Wide) -> Result<Wide> {
    let ln_of_two = small_ln(ONE * TWO)?;
    let (rest, mut term, mut sum) = (value % ln_of_two, ONE, ONE);
    for divisor in 1..=i128::from(PLACES) {
        term = times(term, rest)? / wide(divisor);
        sum += term;
    }
    let doublings = (value / ln_of_two).to_i128().and_then(|it| u32::try_from(it).ok());
    doublings.and_then(|it| TWO.checked_pow(it)?.checked_mul(sum)).ok_or_else(decimal::overflow)
}

/// The absolute value of a result that is known to be large.
fn large(name: &str, args: &[Wide]) -> Result<Wide> {
    match (name, args) {
        ("exp", &[value]) => exp(value),
        ("power", &[base, exponent]) => {
            let (whole, fraction) = (exponent / ONE, exponent % ONE);
            let ln = ln(base.wrapping_abs())?;
            exp(ln.checked_mul(whole).ok_or_else(decimal::overflow)? + times(ln, fraction)?)
        }
        (_, &[base, value]) => quotient(ln(value)?.wrapping_abs() * ONE, ln(base)?.wrapping_abs()),
        _ => Err(decimal::overflow()),
    }
}

fn estimate(name: &str, args: &[f64]) -> Option<f64> {
    let result = match (name, args) {
        ("exp", [value]) => value.exp(),
        ("ln", [value]) => value.ln(),
        ("power", &[base, exponent]) => base.powf(exponent),
        (_, &[base, value]) if base > 0.0 => value.log(base),
        (_, [value]) => value.log10(),
        _ => return None,
    };
    result.is_finite().then_some(result)
}

pub(super) fn of_decimals(name: &str, args: &[Scalar]) -> Result<Scalar> {
    let ty = Type::Numeric(Numeric::widest(QUOTIENT_SCALE, Form::Rounded));
    let args =
        args.iter().map(|arg| resolve_literal(arg.clone(), &ty)).collect::<Result<Vec<_>>>()?;
    let (function, scales) = (name.to_owned(), Vec::from_iter(args.iter().map(|it| it.ty.scale())));
    Ok(Scalar::strict(&format!("{name} of decimals"), ty.clone(), args, move |c| {
        let args = || c.iter().map(Cell::decimal).zip(scales.iter().copied());
        let floats = Vec::from_iter(args().map(|(digits, scale)| decimal::to_float(digits, scale)));
        let estimate = estimate(&function, &floats)
            .ok_or_else(|| Error::data("an argument is out of a mathematical function's range"))?;
        if estimate.abs() < LARGEST_BY_FLOAT {
            return parse(&format!("{estimate:.14e}"), &ty);
        }
        let fixed = args().map(|(digits, scale)| shift(wide(digits), PLACES - i32::from(scale)));
        let size = large(&function, &fixed.collect::<Result<Vec<_>>>()?)?;
        let size = narrow(shift(size, i32::from(QUOTIENT_SCALE) - PLACES)?)?;
        Ok(Cell::Decimal(if estimate < 0.0 { -size } else { size }))
    }))
}
