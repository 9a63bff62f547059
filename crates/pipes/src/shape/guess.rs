//! Infers a column's type from its values. Where they disagree it is a string, which loses nothing.

use waldelta_model::ColumnType::{self, Date, Double, Long, TimestampNtz};

use super::names::{fold, is_usable, stored_name};
use super::scalars::{self, Number};
use super::value::{Value, array, object};
use crate::declared::{DEEPEST, array_of};

/// An object with more fields is taken for a map with free keys, and kept as JSON text.
const MOST_FIELDS: usize = 200;
const TEXT: Guess = Guess::Scalar(ColumnType::String);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Guess {
    #[default]
    Unknown,
    Scalar(ColumnType),
    /// A long that is too large for a double.
    Id,
    Array(Box<Guess>),
    /// Each field with its folded name, and its own.
    Struct(Vec<(String, String, Guess)>),
}

fn of_number(text: &str) -> Option<Guess> {
    let number = Number::parse(text).filter(Number::is_plain)?;
    if number.is_integer() {
        let long = text.parse::<i64>().ok()?;
        return Some(if long.unsigned_abs() < 1 << 53 { Guess::Scalar(Long) } else { Guess::Id });
    }
    number.double()?.1.then_some(Guess::Scalar(Double))
}

fn of_time(text: &str) -> Option<Guess> {
    let time =
        || Some(if scalars::time(text)?.has_zone { ColumnType::Timestamp } else { TimestampNtz });
    scalars::date(text).map(|_| Date).or_else(time).map(Guess::Scalar)
}

impl Guess {
    pub(crate) fn of(value: &Value<'_>, depth: usize) -> Self {
        let literal = |text: &str| {
            of_number(text)
                .or(scalars::boolean(text, false).map(|_| Self::Scalar(ColumnType::Boolean)))
        };
        let guess = match (value, value.written().as_bytes().first()) {
            (Value::Unchanged, _) | (Value::Json(_), Some(b'n')) => Some(Self::Unknown),
            (Value::Misspelt(_), _) => None,
            (Value::Cell(text), _) => literal(text.trim()).or_else(|| of_time(text.trim())),
            (_, Some(b'"')) => value.text().and_then(|text| of_time(&text)),
            (_, Some(b'[' | b'{')) if depth >= DEEPEST => None,
            (Value::Json(text), Some(b'[')) => array(text).map(|elements| {
                let guesses = elements.iter().map(|it| Self::of(&Value::json(it.get()), depth + 1));
                Self::Array(guesses.fold(Self::Unknown, Self::merge).into())
            }),
            (Value::Json(text), Some(b'{')) => {
                object(text).filter(|all| all.len() <= MOST_FIELDS).map(|all| {
                    let usable = all.iter().filter(|(name, _)| is_usable(name));
                    let fields = usable
                        .map(|(name, it)| (fold(name), stored_name(name), Self::of(it, depth + 1)));
                    Self::Struct(Vec::new()).merge(Self::Struct(fields.collect()))
                })
            }
            (Value::Json(text), _) => literal(text),
        };
        guess.unwrap_or(TEXT)
    }

    /// Whether a value is only empty arrays and objects, and NULLs. Without a column it counts as NULL.
    pub(crate) fn is_hollow(value: &Value<'_>) -> bool {
        let has_only = |fields: Vec<super::value::Field<'_>>| {
            fields.iter().all(|it| it.1.is_null() || matches!(it.1.written(), "[]" | "{}"))
        };
        value.is_null()
            || matches!(value, Value::Json(text) if array(text).is_some_and(|it| it.is_empty()) || object(text).is_some_and(has_only))
    }

    /// For a type that the source states.
    pub(crate) fn of_type(column_type: &ColumnType) -> Self {
        match column_type {
            ColumnType::Array { element, .. } => Self::Array(Self::of_type(element).into()),
            ColumnType::Struct(fields) => {
                let usable = fields.iter().filter(|(name, _)| is_usable(name));
                let fields =
                    usable.map(|(name, it)| (fold(name), stored_name(name), Self::of_type(it)));
                let mut known = Vec::new();
                merge_fields(&mut known, fields);
                Self::Struct(known)
            }
            scalar => Self::Scalar(scalar.clone()),
        }
    }

    pub(crate) fn merge(self, other: Self) -> Self {
        use Guess::{Array, Id, Scalar, Struct, Unknown};
        match (self, other) {
            (Unknown, one) | (one, Unknown) => one,
            (Array(one), Array(two)) => Array(one.merge(*two).into()),
            (Struct(mut fields), Struct(more)) => {
                merge_fields(&mut fields, more);
                if fields.len() > MOST_FIELDS { TEXT } else { Struct(fields) }
            }
            (Id, Id | Scalar(Long)) | (Scalar(Long), Id) => Id,
            (Scalar(Long), Scalar(Double)) | (Scalar(Double), Scalar(Long)) => Scalar(Double),
            (Scalar(Date), Scalar(TimestampNtz)) | (Scalar(TimestampNtz), Scalar(Date)) => {
                Scalar(TimestampNtz)
            }
            (one, two) if one == two => one,
            _ => TEXT,
        }
    }

    /// None if no value has shown a type yet.
    pub(crate) fn column_type(&self) -> Option<ColumnType> {
        match self {
            Self::Unknown => None,
            Self::Scalar(scalar) => Some(scalar.clone()),
            Self::Id => Some(Long),
            Self::Array(element) => element.column_type().map(array_of),
            Self::Struct(fields) => {
                let typed = fields
                    .iter()
                    .filter_map(|(_, name, it)| Some((name.clone(), it.column_type()?)));
                Some(Vec::from_iter(typed)).filter(|all| !all.is_empty()).map(ColumnType::Struct)
            }
        }
    }

    /// `stored`, with the nested fields that only this has. No field changes its type.
    pub(crate) fn widening(&self, stored: &ColumnType) -> ColumnType {
        match (self, stored) {
            (Self::Array(own), ColumnType::Array { element, .. }) => {
                array_of(own.widening(element))
            }
            (Self::Struct(own), ColumnType::Struct(fields)) => {
                let mut fields = fields.clone();
                for (folded, name, guess) in own {
                    match fields.iter_mut().find(|(name, _)| fold(name) == *folded) {
                        Some((_, known)) => *known = guess.widening(known),
                        None => fields.extend(guess.column_type().map(|it| (name.clone(), it))),
                    }
                }
                ColumnType::Struct(fields)
            }
            _ => stored.clone(),
        }
    }
}

fn merge_fields(
    fields: &mut Vec<(String, String, Guess)>,
    more: impl IntoIterator<Item = (String, String, Guess)>,
) {
    for (folded, name, guess) in more {
        match fields.iter_mut().find(|field| field.0 == folded) {
            Some((_, _, known)) => *known = std::mem::take(known).merge(guess),
            None => fields.push((folded, name, guess)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::declared::Declared;

    fn guess(values: &[&str]) -> Guess {
        values.iter().map(|it| Guess::of(&Value::json(it), 0)).fold(Guess::Unknown, Guess::merge)
    }

    fn declared(text: &str) -> Option<ColumnType> {
        Declared::try_from(text.to_owned()).ok().map(|it| it.column_type())
    }

    #[test]
    fn a_type_is_inferred_only_if_it_holds_every_value() {
        let cases: [(&[&str], &str); 10] = [
            (&["1", "null", "2.5"], "double"),
            (&["1", "9007199254740993"], "long"),
            (&["2.5", "9007199254740993"], "string"),
            (&["12345678901234567890"], "string"),
            (&[r#""12""#], "string"),
            (&[r#""2026-01-31T00:00:00Z""#], "timestamp"),
            (&[r#""2026-01-31T00:00:00Z""#, r#""2026-01-31 00:00:00""#], "string"),
            (
                &[r#"[{"a": 1}]"#, r#"[{"A": 2, "b": [true], "c": null}]"#],
                "array<struct<a: long, b: array<boolean>>>",
            ),
            (&["{}", "1"], "string"),
            (&["[]", "null"], "none"),
        ];
        for (values, expected) in cases {
            assert_eq!(guess(values).column_type(), declared(expected), "{values:?}");
        }
        for code in ["007", "+4930123", "1_000"] {
            assert_eq!(Guess::of(&Value::Cell(code.into()), 0), TEXT);
        }
    }

    #[test]
    fn a_struct_gains_fields_and_keeps_its_types() {
        let widened =
            guess(&[r#"{"b": true, "A": "text"}"#]).widening(&declared("struct<a: long>").unwrap());
        assert_eq!(Some(widened), declared("struct<a: long, b: boolean>"));
    }
}
