//! Numbers. None means that the type cannot hold the text exactly.

fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    text.strip_prefix(b"-").map_or((false, text), |rest| (true, rest))
}

/// At most 19 digits, which cannot overflow.
pub(super) fn digits(text: &[u8]) -> Option<u64> {
    if text.is_empty() || text.len() > 19 {
        return None;
    }
    text.iter().try_fold(0u64, |value, byte| {
        let digit = byte.wrapping_sub(b'0');
        (digit < 10).then(|| value * 10 + u64::from(digit))
    })
}

pub(super) fn integer<T: TryFrom<i128>>(text: &[u8]) -> Option<T> {
    let (negative, rest) = split_sign(text);
    let value = match digits(rest) {
        Some(value) if negative => -i128::from(value),
        Some(value) => i128::from(value),
        None => decimal(text, 19, 0)?,
    };
    T::try_from(value).ok()
}

/// A `numeric` can be too large for a double without being infinite.
pub(super) fn double(text: &[u8]) -> Option<f64> {
    let value: f64 = fast_float2::parse(text).ok()?;
    (!value.is_infinite() || text.ends_with(b"Infinity")).then_some(value)
}

/// The value in units of 10^-scale.
pub(super) fn decimal(text: &[u8], precision: u8, scale: u8) -> Option<i128> {
    let (negative, text) = split_sign(text);
    let (whole, fraction) = match text.iter().position(|&byte| byte == b'.') {
        Some(point) => (&text[..point], &text[point + 1..]),
        None => (text, &[][..]),
    };
    let (fraction, excess) = fraction.split_at(fraction.len().min(scale.into()));
    let significant = if whole == b"0" { &[] } else { whole };
    let fits = significant.len() + usize::from(scale) <= usize::from(precision.min(38));
    if whole.is_empty() || !fits || excess.iter().any(|&byte| byte != b'0') {
        return None;
    }
    let mut value = 0i128;
    for part in significant.chunks(19).chain(fraction.chunks(19)) {
        value = value * i128::from(10u64.pow(part.len() as u32)) + i128::from(digits(part)?);
    }
    for _ in fraction.len()..scale.into() {
        value *= 10;
    }
    Some(if negative { -value } else { value })
}

/// Every locale prints all digits of the stored integer, whatever it puts between and around them.
pub(super) fn money(text: &[u8]) -> Option<i128> {
    let mut digits = text.iter().filter(|byte| byte.is_ascii_digit()).peekable();
    digits.peek()?;
    let value =
        digits.try_fold(0u64, |v, d| v.checked_mul(10)?.checked_add(u64::from(d - b'0')))?;
    let negative = text.contains(&b'-') || text.starts_with(b"(");
    (value <= 1 << 63).then(|| if negative { -i128::from(value) } else { i128::from(value) })
}
