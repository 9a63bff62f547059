//! The stored form of checkpoints and requests: JSON with a format version and a checksum.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::StateError;

/// Formats 2 and 3 add fields to format 1. Format 4 stores a large checkpoint or cut in parts.
const NEWEST_FORMAT: u64 = 4;

#[derive(Deserialize)]
struct Versioned {
    format: u64,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    crc32: u32,
    #[serde(borrow)]
    body: &'a RawValue,
}

pub fn seal(value: &impl Serialize) -> String {
    seal_as(1, value)
}

pub(crate) fn seal_as(format: u64, value: &impl Serialize) -> String {
    // Our types have only string keys, so this cannot fail. If it did, `open` would say "damaged".
    let body = serde_json::to_string(value).unwrap_or_default();
    format!(
        "{{\"format\": {format}, \"crc32\": {}, \"body\": {body}}}\n",
        crc32fast::hash(body.as_bytes())
    )
}

/// `what` names the stored thing in errors.
pub(crate) fn format_of(stored: &[u8], what: &str) -> Result<u64, StateError> {
    let damaged = |reason: String| StateError::Damaged { what: what.to_owned(), reason };
    match serde_json::from_slice::<Versioned>(stored).map_err(|e| damaged(e.to_string()))?.format {
        known @ 1..=NEWEST_FORMAT => Ok(known),
        0 => Err(damaged("there is no format 0".into())),
        found => Err(StateError::Newer { what: what.to_owned(), found }),
    }
}

/// `what` names the stored thing in errors.
pub fn open<T: DeserializeOwned>(stored: &[u8], what: &str) -> Result<T, StateError> {
    let damaged = |reason: String| StateError::Damaged { what: what.to_owned(), reason };
    let unparsable = |error: serde_json::Error| damaged(error.to_string());
    format_of(stored, what)?;
    let Envelope { crc32, body } = serde_json::from_slice(stored).map_err(unparsable)?;
    if crc32 != crc32fast::hash(body.get().as_bytes()) {
        return Err(damaged("its checksum is wrong".into()));
    }
    serde_json::from_str(body.get()).map_err(unparsable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_changed_byte_gives_another_value() {
        let value = vec!["0/16B3748".to_owned()];
        let sealed = seal(&value).into_bytes();
        assert_eq!(open::<Vec<String>>(&sealed, "it").unwrap(), value);
        for position in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[position] ^= 1;
            assert!(open::<Vec<String>>(&changed, "it").is_err(), "byte {position}");
        }
    }

    #[test]
    fn a_newer_format_is_refused_whatever_else_it_holds() {
        let opened = open::<u8>(br#"{"format": 5, "else": []}"#, "it");
        assert!(matches!(opened, Err(StateError::Newer { found: 5, .. })));
    }
}
