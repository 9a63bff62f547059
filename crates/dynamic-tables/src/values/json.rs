//! JSON as text. A `jsonb` is in the form in which Postgres prints it, so its parts are too.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::decimal;
use crate::error::{Error, Result};

const DEEPEST: usize = 200;

fn invalid() -> Error {
    Error::data("a text is not valid JSON")
}

pub(crate) fn check(text: &str) -> Result<&str> {
    serde_json::from_str::<&RawValue>(text).map(RawValue::get).map_err(|_| invalid())
}

/// What `jsonb_typeof` says.
pub(crate) fn kind(json: &str) -> &'static str {
    match json.trim_start().bytes().next() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

/// In the order of `jsonb`, which has shorter keys first. None if it is no object.
pub(crate) fn fields(json: &str) -> Option<Vec<(String, &str)>> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    let mut fields = Vec::from_iter(fields.into_iter().map(|(key, value)| (key, value.get())));
    fields.sort_by_key(|(key, _)| key.len());
    Some(fields)
}

/// None if it is no array.
pub(crate) fn elements(json: &str) -> Option<Vec<&str>> {
    let elements: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(elements.into_iter().map(RawValue::get).collect())
}

pub(crate) fn field<'a>(json: &'a str, key: &str) -> Option<&'a str> {
    fields(json)?.into_iter().find(|(own, _)| own == key).map(|(_, value)| value)
}

/// A negative index counts from the end.
pub(crate) fn element(json: &str, index: i64) -> Option<&str> {
    let elements = elements(json)?;
    let index = if index < 0 { index + elements.len() as i64 } else { index };
    elements.get(usize::try_from(index).ok()?).copied()
}

/// What `->>` gives: a string without its quotes, and nothing for null.
pub(crate) fn as_text(json: &str) -> Result<Option<String>> {
    match kind(json) {
        "null" => Ok(None),
        "string" => serde_json::from_str(json).map_err(|_| invalid()),
        _ => Ok(Some(json.trim().to_owned())),
    }
}

pub(crate) fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The text as Postgres prints it once it is a `jsonb`.
pub(crate) fn canonical(text: &str) -> Result<String> {
    print(check(text)?, 0)
}

fn print(json: &str, depth: usize) -> Result<String> {
    let inner = |json: &str| print(json, depth + 1);
    Ok(match kind(json) {
        _ if depth > DEEPEST => return Err(Error::data("JSON is nested more than 200 deep")),
        "object" => {
            let pair =
                |(key, value): (String, _)| Ok(format!("{}: {}", quote(&key), inner(value)?));
            let pairs = fields(json).ok_or_else(invalid)?.into_iter().map(pair);
            format!("{{{}}}", pairs.collect::<Result<Vec<_>>>()?.join(", "))
        }
        "array" => {
            let all = elements(json).ok_or_else(invalid)?.into_iter().map(inner);
            format!("[{}]", all.collect::<Result<Vec<_>>>()?.join(", "))
        }
        "string" => quote(&as_text(json)?.unwrap_or_default()),
        "number" => decimal::parse(json).map(|(digits, scale)| decimal::format(digits, scale))?,
        _ => json.to_owned(),
    })
}

/// The operator `@>`, on two `jsonb`.
pub(crate) fn contains(whole: &str, part: &str) -> Result<bool> {
    match (kind(whole), kind(part)) {
        ("array", "string" | "number" | "boolean" | "null") => {
            contains_at(whole, &format!("[{part}]"), 0)
        }
        _ => contains_at(whole, part, 0),
    }
}

fn contains_at(whole: &str, part: &str, depth: usize) -> Result<bool> {
    fn without_zeros(number: &str) -> &str {
        if number.contains('.') {
            number.trim_end_matches('0').trim_end_matches('.')
        } else {
            number
        }
    }
    if depth > DEEPEST {
        return Err(Error::data("JSON is nested more than 200 deep"));
    }
    let is_among = |candidates: Vec<&str>, wanted: &str| {
        let found = candidates.into_iter().map(|it| contains_at(it, wanted, depth + 1));
        Ok::<_, Error>(found.collect::<Result<Vec<_>>>()?.contains(&true))
    };
    let found: Result<Vec<_>> = match kind(part) {
        own if own != kind(whole) => return Ok(false),
        "object" => (fields(part).into_iter().flatten())
            .map(|(key, value)| is_among(Vec::from_iter(field(whole, &key)), value))
            .collect(),
        "array" => (elements(part).into_iter().flatten())
            .map(|value| is_among(elements(whole).unwrap_or_default(), value))
            .collect(),
        "number" => return Ok(without_zeros(whole) == without_zeros(part)),
        _ => return Ok(whole == part),
    };
    Ok(!found?.contains(&false))
}
