//! Hands the merged tree to serde, and notes at which key an error arose.
//!
//! `serde_json` has a deserializer too, but it would get three things wrong. The environment has
//! only text, so `2` and `"2"` must be the same value. A wrong type must not be quoted in the error,
//! since `source = "postgres://…"` has a password in it. And an array must not pass for a section.

use std::fmt::Display;
use std::iter::Peekable;

use serde::de::value::SeqDeserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess,
    Visitor,
};
use serde_json::Value;

use super::values::OneOf;
use super::{ConfigError, unknown_keys};

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("there is no such key")]
    UnknownKey { known: &'static [&'static str] },
    #[error("it must be a section")]
    NotASection,
    #[error("it must be a list of sections")]
    NotAListOfSections,
    #[error("{0}")]
    BadValue(String),
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.join("."))]
pub(super) struct KeyError {
    /// Such as `["tables", "dedupe", "time"]`.
    path: Vec<String>,
    pub(super) problem: Problem,
}

impl From<Problem> for KeyError {
    fn from(problem: Problem) -> KeyError {
        KeyError { path: Vec::new(), problem }
    }
}

impl Error for KeyError {
    fn custom<T: Display>(message: T) -> KeyError {
        Problem::BadValue(message.to_string()).into()
    }

    fn invalid_type(_may_be_secret: de::Unexpected, expected: &dyn de::Expected) -> KeyError {
        KeyError::custom(format!("it must be {expected}"))
    }

    fn unknown_field(_: &str, known: &'static [&'static str]) -> KeyError {
        Problem::UnknownKey { known }.into()
    }
}

impl KeyError {
    fn within(mut self, key: &str) -> KeyError {
        self.path.insert(0, key.to_owned());
        self
    }

    /// `file` is the text of the configuration file, in which an unknown key's line is looked up.
    pub(super) fn explain(self, file: &str) -> ConfigError {
        let KeyError { path, problem } = self;
        let mut names = path.iter().rev().map(String::as_str);
        let key = names.next().unwrap_or_default();
        let section = names.next().unwrap_or_default();
        let explanation = match problem {
            Problem::UnknownKey { .. } => unknown_keys::explain(section, key, file),
            Problem::NotASection => format!("{problem}, written [{key}]"),
            Problem::NotAListOfSections => format!("{problem}, each written [[{key}]]"),
            Problem::BadValue(message) => message,
        };
        ConfigError::invalid(path.join("."), explanation)
    }
}

pub(super) fn read<T: DeserializeOwned>(tree: &Value) -> Result<T, KeyError> {
    T::deserialize(Node(tree))
}

#[derive(Clone, Copy)]
struct Node<'a>(&'a Value);

impl Node<'_> {
    fn text(self) -> Result<String, KeyError> {
        match self.0 {
            Value::String(text) => Ok(text.clone()),
            Value::Number(_) | Value::Bool(_) => Ok(self.0.to_string()),
            _ => Err(KeyError::custom("it must be a single value")),
        }
    }
}

impl<'de> Deserializer<'de> for Node<'de> {
    type Error = KeyError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        match self.0 {
            Value::Object(entries) => visitor.visit_map(Entries(entries.iter().peekable())),
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Node))),
            _ => visitor.visit_string(self.text()?),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        visitor.visit_string(self.text()?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        let OneOf(is_on) = self.text()?.try_into().map_err(KeyError::custom)?;
        visitor.visit_bool(is_on)
    }

    /// TOML has no null, so a key that is there has a value.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        visitor.visit_some(self)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        match self.0 {
            Value::Object(_) => self.deserialize_any(visitor),
            _ => Err(KeyError::custom("it must be a table such as { name = \"value\" }")),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &str,
        _fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, KeyError> {
        match self.0 {
            Value::Object(_) => self.deserialize_any(visitor),
            _ => Err(Problem::NotASection.into()),
        }
    }

    /// A `Vec` is a list of sections. A list of values has a type of its own, such as `Names`.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyError> {
        match self.0 {
            Value::Array(items) if items.iter().all(Value::is_object) => {
                self.deserialize_any(visitor)
            }
            _ => Err(Problem::NotAListOfSections.into()),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct enum identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, KeyError> for Node<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The entries of a table. An error in one of them gets that entry's key.
struct Entries<'a>(Peekable<serde_json::map::Iter<'a>>);

impl<'de> MapAccess<'de> for Entries<'de> {
    type Error = KeyError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, KeyError> {
        let Some(&(key, _)) = self.0.peek() else {
            return Ok(None);
        };
        let field = seed.deserialize(key.as_str().into_deserializer());
        field.map(Some).map_err(|error: KeyError| error.within(key))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, KeyError> {
        let (key, value) = self.0.next().ok_or_else(|| KeyError::custom("it has no value"))?;
        seed.deserialize(Node(value)).map_err(|error| error.within(key))
    }
}
