//! One field's value, as a record has it.

use std::borrow::Cow;

use jiter::{Jiter, JiterError};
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

#[inline(never)]
fn unescaped(string: &str) -> Option<String> {
    serde_json::from_str(string).ok()
}

impl<'a> Value<'a> {
    pub(crate) fn json(text: &'a str) -> Self {
        Self::Json(text.into())
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Json(text) if text == "null")
    }

    /// A JSON string's content, and anything else as it is written. None for a string that is not Unicode.
    #[inline(always)]
    pub(crate) fn text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Json(text) if text.starts_with('"') => match text.as_bytes().contains(&b'\\') {
                false => Some(text[1..text.len() - 1].into()),
                true => unescaped(text).map(Cow::Owned),
            },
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

/// `name`, which is a part of `text` unless it had an escape.
fn borrowed<'a>(name: &str, text: &'a str) -> Cow<'a, str> {
    let start = name.as_ptr().addr().wrapping_sub(text.as_ptr().addr());
    text.get(start..start.wrapping_add(name.len()))
        .map_or_else(|| name.to_owned().into(), Cow::from)
}

/// It takes half the time that `serde_json` needs for raw values.
fn read_fields<'a>(text: &'a str, fields: &mut Vec<Field<'a>>) -> Result<(), JiterError> {
    let mut json = Jiter::new(text.as_bytes());
    let mut next = json.next_object()?.map(|name| borrowed(name, text));
    while let Some(name) = next {
        let (kind, start) = (json.peek()?, json.current_index());
        json.known_skip(kind)?;
        fields.push((name, Value::json(&text[start..json.current_index()])));
        next = json.next_key()?.map(|name| borrowed(name, text));
    }
    json.finish()
}

/// Appends the fields of a JSON object. The error repeats nothing of the text.
pub(crate) fn read_object<'a>(text: &'a str, fields: &mut Vec<Field<'a>>) -> Result<(), String> {
    if !text.trim_start().starts_with('{') {
        return Err("it is not a JSON object".into());
    }
    let before = fields.len();
    read_fields(text, fields).map_err(|error| {
        fields.truncate(before);
        format!("it is not valid JSON: {error}")
    })
}

/// All of an object's text but its values. Most records have the frame of the one before, and comparing that is
/// quicker than parsing their names.
#[derive(Default)]
pub(crate) struct Frame<'a> {
    /// For each value, the text since the one before, and the name in that.
    leads: Vec<(&'a str, Cow<'a, str>)>,
    /// None until an object has been read.
    end: Option<&'a str>,
}

impl<'a> Frame<'a> {
    /// Does what [`read_object`] does.
    pub(crate) fn read(
        &mut self,
        text: &'a str,
        fields: &mut Vec<Field<'a>>,
    ) -> Result<(), String> {
        let before = fields.len();
        if self.read_alike(text, fields).is_some() {
            return Ok(());
        }
        fields.truncate(before);
        read_object(text, fields)?;
        self.leads.clear();
        let mut rest = text;
        for (name, value) in &fields[before..] {
            let value = value.written();
            let (lead, own) = rest.split_at(value.as_ptr().addr() - rest.as_ptr().addr());
            self.leads.push((lead, name.clone()));
            rest = &own[value.len()..];
        }
        self.end = Some(rest);
        Ok(())
    }

    fn read_alike(&self, mut text: &'a str, fields: &mut Vec<Field<'a>>) -> Option<()> {
        for (lead, name) in &self.leads {
            text = text.strip_prefix(lead)?;
            let mut json = Jiter::new(text.as_bytes());
            let (kind, start) = (json.peek().ok()?, json.current_index());
            json.known_skip(kind).ok()?;
            let (value, rest) = text.split_at(json.current_index());
            fields.push((name.clone(), Value::json(&value[start..])));
            text = rest;
        }
        (self.end == Some(text)).then_some(())
    }
}

pub(crate) fn object(text: &str) -> Option<Vec<Field<'_>>> {
    let mut fields = Vec::new();
    read_object(text, &mut fields).ok().map(|()| fields)
}

pub(crate) fn array(text: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(text).ok()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn read_after(first: &str, second: &str) -> (Result<(), String>, Vec<(String, String)>) {
        let (mut frame, mut fields) = (Frame::default(), Vec::new());
        let _ = frame.read(first, &mut Vec::new());
        let result = frame.read(second, &mut fields);
        (result, fields.iter().map(|it| (it.0.to_string(), it.1.written().into())).collect())
    }

    #[test]
    fn an_object_with_any_one_character_changed_is_read_as_serde_json_reads_it() {
        let whole = r#"{"a": -0.5e+3, "\u00e9\n" :[1, {"":null}],"ü":"x\"ß" ,"d":true,"e":10}"#;
        let others = "{}[]\",:\\ \n\0-+.0eEunNIé".chars().map(String::from).chain([String::new()]);
        for other in others {
            for (at, own) in whole.char_indices() {
                let text = [&whole[..at], &other, &whole[at + own.len_utf8()..]].concat();
                let owned = |name: &str, value: &str| (name.to_owned(), value.to_owned());
                let read = object(&text).map(|all| {
                    BTreeMap::from_iter(all.iter().map(|it| owned(&it.0, it.1.written())))
                });
                let expected = serde_json::from_str::<BTreeMap<String, &RawValue>>(&text).ok();
                let expected =
                    expected.map(|all| all.iter().map(|it| owned(it.0, it.1.get())).collect());
                assert_eq!(read, expected, "{text}");
                for (first, second) in [(whole, &*text), (&text, whole)] {
                    assert_eq!(read_after(first, second), read_after("", second), "{text}");
                }
            }
        }
    }

    #[test]
    fn a_number_keeps_all_its_digits() {
        let number = "9".repeat(400);
        assert_eq!(object(&format!("{{\"n\":{number}}}")).unwrap()[0].1.written(), number);
    }
}
