//! The types that a pipe's `schema` can give to a column.

use serde::Deserialize;
use waldelta_model::{ColumnType, TypeOverride};

/// Values that are nested more deeply are kept as JSON text.
pub(crate) const DEEPEST: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Declared {
    Plain(ColumnType),
    /// Any JSON value, as its text.
    Json,
    /// A timestamp that comes as a number of units since 1970. Each unit has this many microseconds.
    Epoch(i64),
}

impl Declared {
    pub(crate) fn column_type(&self) -> ColumnType {
        match self {
            Self::Plain(column_type) => column_type.clone(),
            Self::Json => ColumnType::String,
            Self::Epoch(_) => ColumnType::Timestamp,
        }
    }
}

pub(crate) fn array_of(element: ColumnType) -> ColumnType {
    ColumnType::Array { element: element.into(), delimiter: b',' }
}

/// The parts between the commas that no brackets enclose.
fn fields(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    text.split(move |character| {
        depth += i32::from("<(".contains(character)) - i32::from(">)".contains(character));
        character == ',' && depth == 0
    })
}

fn parse(text: &str, depth: usize) -> Option<ColumnType> {
    let text = Some(text.trim()).filter(|_| depth <= DEEPEST)?;
    if let Some((kind, inside)) = text.strip_suffix('>').and_then(|text| text.split_once('<')) {
        let field = |text: &str| {
            let (name, own) = text.split_once(':').map(|(name, own)| (name.trim(), own))?;
            let is_plain =
                !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || it == '_');
            Some((is_plain.then(|| name.to_owned())?, parse(own, depth + 1)?))
        };
        return match kind.trim().to_lowercase().as_str() {
            "array" => parse(inside, depth + 1).map(array_of),
            "struct" => fields(inside).map(field).collect::<Option<_>>().map(ColumnType::Struct),
            _ => None,
        };
    }
    Some(match text.to_lowercase().as_str() {
        "boolean" => ColumnType::Boolean,
        "short" => ColumnType::Short,
        "integer" => ColumnType::Integer,
        "long" => ColumnType::Long,
        "float" => ColumnType::Float,
        "double" => ColumnType::Double,
        "date" => ColumnType::Date,
        "timestamp" => ColumnType::Timestamp,
        "timestamp_ntz" => ColumnType::TimestampNtz,
        "binary" => ColumnType::Binary,
        "string" => ColumnType::String,
        other => match TypeOverride::try_from(other.to_owned()) {
            Ok(TypeOverride::Decimal { precision, scale }) => {
                ColumnType::Decimal { precision, scale }
            }
            _ => return None,
        },
    })
}

impl TryFrom<String> for Declared {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(match text.trim().to_lowercase().as_str() {
            "json" => Self::Json,
            "epoch_seconds" => Self::Epoch(1_000_000),
            "epoch_millis" => Self::Epoch(1000),
            "epoch_micros" => Self::Epoch(1),
            _ => Self::Plain(parse(&text, 0).ok_or_else(|| {
                format!(
                    "{text:?} is not a type. Use boolean, short, integer, long, float, double, decimal(p,s), date, \
                     timestamp, timestamp_ntz, epoch_seconds, epoch_millis, epoch_micros, string, binary, json, \
                     array<long> or struct<id: long, name: string>"
                )
            })?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_types_are_read_and_malformed_ones_refused() {
        let price = ColumnType::Decimal { precision: 9, scale: 2 };
        let line = vec![("unitPrice".into(), price), ("tags".into(), array_of(ColumnType::String))];
        let text = "Array<struct<unitPrice: decimal(9, 2), tags: array<STRING>>>";
        assert_eq!(parse(text, 0), Some(array_of(ColumnType::Struct(line))));
        let deep = format!("{}long{}", "array<".repeat(40), ">".repeat(40));
        for text in
            ["", "struct<>", "array<long", "struct<a b: long>", "decimal(40,0)", "map<long>", &deep]
        {
            assert_eq!(parse(text, 0), None, "{text}");
        }
    }
}
