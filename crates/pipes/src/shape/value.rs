//! One field's value, as a record has it.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Clone)]
pub(crate) enum Value<'a> {
    /// Well-formed JSON.
    Json(Cow<'a, str>),
    /// Text that says nothing of its type, as in a CSV file.
    Cell(Cow<'a, str>),
    /// A cell that is not spelt as the others of its column are. It fits only a string.
    Misspelt(&'a str),
    /// The source has left it out, because it did not change.
    Unchanged,
}

impl<'a> Value<'a> {
    pub(crate) fn json(text: &'a str) -> Self {
        Self::Json(text.into())
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Json(text) if text == "null")
    }

    /// A JSON string's content, and anything else as it is written. None for a string that is not Unicode.
    pub(crate) fn text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Json(text) if text.starts_with('"') => {
                match memchr::memchr(b'\\', text.as_bytes()) {
                    None => Some(text[1..text.len() - 1].into()),
                    Some(_) => serde_json::from_str::<String>(text).ok().map(Cow::Owned),
                }
            }
            _ => Some(self.written().into()),
        }
    }

    pub(crate) fn written(&self) -> &str {
        match self {
            Self::Json(text) | Self::Cell(text) => text,
            Self::Misspelt(text) => text,
            Self::Unchanged => "",
        }
    }

    /// What `_rescued` keeps of it, and what a mask hashes.
    pub(crate) fn exact(&self) -> Cow<'_, str> {
        self.text().unwrap_or(self.written().into())
    }
}

pub(crate) type Field<'a> = (Cow<'a, str>, Value<'a>);

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

struct Fields<'a, 'v>(&'v mut Vec<Field<'a>>);

impl<'a> Visitor<'a> for Fields<'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((Name(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.0.push((name, Value::json(value.get())));
        }
        Ok(())
    }
}

/// Appends the fields of a JSON object. The error repeats nothing of the text.
pub(crate) fn read_object<'a>(text: &'a str, fields: &mut Vec<Field<'a>>) -> Result<(), String> {
    if !text.trim_start().starts_with('{') {
        return Err("it is not a JSON object".into());
    }
    let (before, mut json) = (fields.len(), serde_json::Deserializer::from_str(text));
    json.deserialize_map(Fields(fields)).and_then(|()| json.end()).map_err(|error| {
        fields.truncate(before);
        format!("it is not valid JSON: {error}")
    })
}

pub(crate) fn object(text: &str) -> Option<Vec<Field<'_>>> {
    let mut fields = Vec::new();
    read_object(text, &mut fields).ok().map(|()| fields)
}

pub(crate) fn array(text: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(text).ok()
}
