//! Exact arithmetic on decimals of 38 digits. A half is rounded away from zero, as in Postgres.

use datafusion::arrow::datatypes::i256;

use crate::error::{Error, Result};

pub(crate) type Wide = i256;

const LIMIT: u128 = 10u128.pow(38);

pub(crate) fn fits(digits: i128) -> bool {
    digits.unsigned_abs() < LIMIT
}

pub(crate) fn overflow() -> Error {
    Error::data(
        "a numeric value needs more than 38 digits. Round earlier, or cast to double precision",
    )
}

pub(crate) fn wide(digits: i128) -> i256 {
    i256::from_i128(digits)
}

pub(crate) fn narrow(digits: i256) -> Result<i128> {
    digits.to_i128().filter(|&digits| fits(digits)).ok_or_else(overflow)
}

fn power(exponent: u32) -> Result<i256> {
    match 10i128.checked_pow(exponent) {
        Some(small) => Ok(wide(small)),
        None => wide(10).checked_pow(exponent).ok_or_else(overflow),
    }
}

pub(crate) fn quotient(dividend: i256, divisor: i256) -> Result<i256> {
    let whole = dividend.checked_div(divisor).ok_or_else(|| Error::data("division by zero"))?;
    let (rest, divisor_size) =
        ((dividend - whole * divisor).wrapping_abs(), divisor.wrapping_abs());
    let away = dividend.signum() * divisor.signum();
    Ok(if rest >= divisor_size - rest { whole + away } else { whole })
}

/// Moves the decimal point to the right by `places`, which may be negative.
pub(crate) fn shift(digits: i256, places: i32) -> Result<i256> {
    match places {
        0.. => digits.checked_mul(power(places as u32)?).ok_or_else(overflow),
        ..-76 => Ok(i256::ZERO),
        _ => quotient(digits, power(places.unsigned_abs())?),
    }
}

pub(crate) fn rescale(digits: i128, from: u8, to: u8) -> Result<i128> {
    narrow(shift(wide(digits), i32::from(to) - i32::from(from))?)
}

/// As [`rescale`], but asks for a larger scale rather than lose a digit.
pub(crate) fn rescale_exactly(digits: i256, from: u32, to: u8) -> Result<i128> {
    let fewer = |places: &u32| {
        power(from - places).is_ok_and(|unit| digits.wrapping_rem(unit) == i256::ZERO)
    };
    match (u32::from(to)..from).find(fewer).unwrap_or(from) {
        needed if needed > u32::from(to) && digits != i256::ZERO => Err(Error::NeedsScale(needed)),
        _ => narrow(shift(digits, i32::from(to) - from as i32)?),
    }
}

/// The square root, rounded to the nearest integer.
pub(crate) fn root(square: i256) -> i256 {
    let (two, mut guess) = (wide(2), square);
    while guess > i256::ONE {
        let better = (guess + square / guess) / two;
        if better >= guess {
            break;
        }
        guess = better;
    }
    if square - guess * guess > guess { guess + i256::ONE } else { guess }
}

/// The digits of a number in text, and how many of them are decimal places.
pub(crate) fn parse(text: &str) -> Result<(i256, u32)> {
    let invalid = || Error::data("a text is not a finite number, and cannot become numeric");
    let text = text.trim_ascii();
    let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent = i32::from(exponent.parse::<i16>().map_err(|_| invalid())?);
    let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let all = || whole.bytes().chain(fraction.bytes());
    if all().next().is_none() || !all().all(|byte| byte.is_ascii_digit()) {
        return Err(invalid());
    }
    let append = |digits: i256, byte: u8| {
        digits.checked_mul(wide(10))?.checked_add(wide((byte - b'0').into()))
    };
    let digits = all().try_fold(i256::ZERO, append).ok_or_else(overflow)?;
    let digits = if number.starts_with('-') { -digits } else { digits };
    match fraction.len() as i32 - exponent {
        places @ 0.. => Ok((digits, places as u32)),
        places => Ok((shift(digits, -places)?, 0)),
    }
}

pub(crate) fn format(digits: i256, scale: u32) -> String {
    let (scale, sign) = (scale as usize, if digits.is_negative() { "-" } else { "" });
    let padded = format!("{:0>1$}", digits.wrapping_abs().to_string(), scale + 1);
    let (whole, fraction) = padded.split_at(padded.len() - scale);
    format!("{sign}{whole}{}{fraction}", if scale == 0 { "" } else { "." })
}

pub(crate) fn to_float(digits: i128, scale: u8) -> f64 {
    // One division of two exact floats is rounded rightly.
    if digits.unsigned_abs() < 1 << 53 && scale <= 22 {
        return digits as f64 / 10f64.powi(scale.into());
    }
    format!("{digits}e-{scale}").parse().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reads_back_with_its_places() {
        for (text, expected) in
            [("1.50", "1.50"), ("-.5", "-0.5"), ("1e3", "1000"), ("12e-3", "0.012"), (" 7. ", "7")]
        {
            let (digits, scale) = parse(text).unwrap();
            assert_eq!(format(digits, scale), expected);
        }
        for text in ["", ".", "NaN", "1e", "--1", "1,5"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn halves_round_away_from_zero_and_exact_rescaling_asks_for_room() {
        assert_eq!([25, -25, 24].map(|digits| rescale(digits, 1, 0).unwrap()), [3, -3, 2]);
        assert_eq!(rescale_exactly(wide(12_500), 4, 2).unwrap(), 125);
        assert!(matches!(rescale_exactly(wide(12_510), 4, 2), Err(Error::NeedsScale(3))));
        assert_eq!([0, 1, 2, 3, 99].map(|square| root(wide(square))), [0, 1, 1, 2, 10].map(wide));
    }
}
