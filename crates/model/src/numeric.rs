//! The binary form of Postgres's `numeric`.

/// In groups of four decimal digits, of which the first is worth 10,000 to the power `weight`.
pub(crate) struct Numeric<'a> {
    weight: i32,
    sign: u16,
    scale: usize,
    groups: &'a [[u8; 2]],
}

const NEGATIVE: u16 = 0x4000;

impl<'a> Numeric<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([count, weight, sign, scale, groups @ ..], []) = bytes.as_chunks() else {
            return None;
        };
        let numeric = Self {
            weight: i16::from_be_bytes(*weight).into(),
            sign: u16::from_be_bytes(*sign),
            scale: u16::from_be_bytes(*scale).into(),
            groups,
        };
        (groups.len() == usize::from(u16::from_be_bytes(*count))).then_some(numeric)
    }

    /// In units of 10^-scale. None unless it is finite, and small enough to be quick.
    pub(crate) fn units(&self, precision: u8, scale: u8) -> Option<i128> {
        if self.sign & !NEGATIVE != 0 || self.groups.len() > 4 {
            return None;
        }
        let digits = self
            .groups
            .iter()
            .fold(0u64, |value, group| value * 10_000 + u64::from(u16::from_be_bytes(*group)));
        let exponent = 4 * (self.weight + 1 - self.groups.len() as i32) + i32::from(scale);
        let factor = 10u64.checked_pow(exponent.unsigned_abs())?;
        let units = match exponent {
            0.. => digits.checked_mul(factor)?,
            _ => digits.is_multiple_of(factor).then_some(digits / factor)?,
        };
        let fits = units.checked_ilog10().is_none_or(|magnitude| magnitude < precision.into());
        fits.then_some(if self.sign == NEGATIVE { -i128::from(units) } else { units.into() })
    }

    /// Appends the text that Postgres has for it.
    pub(crate) fn print(&self, out: &mut Vec<u8>) {
        match self.sign {
            0 => {}
            NEGATIVE => out.push(b'-'),
            0xd000 => return out.extend_from_slice(b"Infinity"),
            0xf000 => return out.extend_from_slice(b"-Infinity"),
            _ => return out.extend_from_slice(b"NaN"),
        }
        let group = |power: i32| {
            usize::try_from(self.weight - power)
                .ok()
                .and_then(|n| self.groups.get(n))
                .map_or(0, |group| u16::from_be_bytes(*group).into())
        };
        out.extend_from_slice(itoa::Buffer::new().format(group(self.weight.max(0))).as_bytes());
        for power in (0..self.weight).rev() {
            out.extend_from_slice(&digits::<4>(group(power)));
        }
        let end = out.len() + if self.scale > 0 { 1 + self.scale } else { 0 };
        out.push(b'.');
        for place in 1..=self.scale.div_ceil(4) as i32 {
            out.extend_from_slice(&digits::<4>(group(-place)));
        }
        out.truncate(end);
    }
}

/// The last `N` decimal digits. `format!` would take most of the time of reading a backlog.
#[inline]
pub(crate) fn digits<const N: usize>(mut number: u32) -> [u8; N] {
    let mut digits = [0; N];
    for digit in digits.iter_mut().rev() {
        (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
    }
    digits
}
