use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A position in Postgres's write-ahead log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Lsn(pub u64);

impl Lsn {
    pub fn bytes_since(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// Whether the transaction whose commit record starts at `commit_start` ended at or before
    /// this position. A record can start exactly here, and is then still to come.
    pub fn includes_commit_at(self, commit_start: Lsn) -> bool {
        commit_start < self
    }
}

/// The transactions whose commit records end in `(from, to]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LsnRange {
    pub from: Lsn,
    pub to: Lsn,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an LSN: write it as Postgres does, such as 0/16B3748")]
pub struct InvalidLsn(String);

impl FromStr for Lsn {
    type Err = InvalidLsn;

    fn from_str(text: &str) -> Result<Self, InvalidLsn> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| InvalidLsn(text.to_owned()))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl TryFrom<String> for Lsn {
    type Error = InvalidLsn;

    fn try_from(text: String) -> Result<Self, InvalidLsn> {
        text.parse()
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> String {
        lsn.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_form_is_hexadecimal_and_orders_by_value() {
        let (low, high): (Lsn, Lsn) = ("9/FFFFFFFF".parse().unwrap(), "10/0".parse().unwrap());
        assert!(low < high);
        assert_eq!(Lsn(0xA_0000_001F).to_string(), "A/1F");
        for bad in ["", "1", "1/", "g/0", "1/100000000"] {
            assert!(bad.parse::<Lsn>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_commit_that_starts_at_the_position_is_still_to_come() {
        assert!(Lsn(100).includes_commit_at(Lsn(99)));
        assert!(!Lsn(100).includes_commit_at(Lsn(100)));
    }
}
