//! Debezium's change records in JSON. Where they have their schema, its types are kept.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, NaiveTime};
use foldhash::HashMap;
use serde::Deserialize;
use waldelta_model::ColumnType;

use crate::shape::value::{Field, Value, object, read_object};
use crate::shape::{Origin, Records, fold};

/// What stands for a large value that did not change, as a string and as bytes.
const UNAVAILABLE: [&str; 2] =
    ["\"__debezium_unavailable_value\"", "\"X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==\""];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Schema {
    field: String,
    #[serde(rename = "type")]
    kind: String,
    name: String,
    parameters: BTreeMap<String, String>,
    fields: Vec<Schema>,
}

fn decimal(base64: &str, scale: i64) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(base64).ok()?;
    let (is_negative, scale) = (*bytes.first()? >= 0x80, i16::try_from(scale).ok()?);
    // Two's complement, of any length. The digits are gathered from the last.
    let mut digits = vec![0u8];
    let mut multiply_and_add = |factor: u32, mut carry: u32| {
        for digit in &mut digits {
            carry += u32::from(*digit) * factor;
            (*digit, carry) = ((carry % 10) as u8, carry / 10);
        }
        while carry > 0 {
            digits.push((carry % 10) as u8);
            carry /= 10;
        }
    };
    for &byte in bytes.get(..).filter(|all| all.len() <= 1000)? {
        multiply_and_add(256, u32::from(if is_negative { !byte } else { byte }));
    }
    multiply_and_add(1, is_negative.into());
    let text = String::from_iter(digits.iter().rev().map(|digit| char::from(b'0' + digit)));
    let (sign, places) = (if is_negative { "-" } else { "" }, usize::from(scale.unsigned_abs()));
    Some(match scale {
        ..=0 => format!("{sign}{text}{}", "0".repeat(places)),
        _ => {
            let text = format!("{text:0>width$}", width = places + 1);
            format!("{sign}{}.{}", &text[..text.len() - places], &text[text.len() - places..])
        }
    })
}

impl Schema {
    /// The last part of the logical type's name.
    fn logical(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    fn scale(&self) -> Option<i64> {
        self.parameters.get("scale")?.parse().ok()
    }

    fn column_type(&self) -> Option<ColumnType> {
        Some(match (self.logical(), &*self.kind) {
            ("Decimal", _) => {
                let precision =
                    self.parameters.get("connect.decimal.precision").and_then(|it| it.parse().ok());
                match (precision.unwrap_or(38), self.scale().and_then(|it| u8::try_from(it).ok())) {
                    (precision @ 1..=38, Some(scale)) if i32::from(scale) <= precision => {
                        ColumnType::Decimal { precision: precision as u8, scale }
                    }
                    _ => ColumnType::String,
                }
            }
            ("Date", _) => ColumnType::Date,
            ("Timestamp" | "MicroTimestamp" | "NanoTimestamp", _) => ColumnType::TimestampNtz,
            ("ZonedTimestamp", _) => ColumnType::Timestamp,
            ("VariableScaleDecimal" | "Time" | "MicroTime" | "NanoTime", _) | (_, "string") => {
                ColumnType::String
            }
            (_, "int8" | "int16") => ColumnType::Short,
            (_, "int32") => ColumnType::Integer,
            (_, "int64") => ColumnType::Long,
            (_, "float" | "float32") => ColumnType::Float,
            (_, "double" | "float64") => ColumnType::Double,
            (_, "boolean") => ColumnType::Boolean,
            (_, "bytes") => ColumnType::Binary,
            _ => return None,
        })
    }

    /// None if the value stands for itself.
    fn decoded(&self, value: &Value<'_>) -> Option<String> {
        let nanos = |unit: i128| value.written().parse::<i128>().ok()?.checked_mul(unit);
        let moment = |unit| {
            let nanos = nanos(unit)?;
            let seconds = nanos.div_euclid(1_000_000_000).try_into().ok()?;
            DateTime::from_timestamp(seconds, nanos.rem_euclid(1_000_000_000) as u32)
                .map(|it| it.naive_utc())
        };
        let clock = |unit| {
            let nanos = u64::try_from(nanos(unit)?).ok()?;
            let seconds = (nanos / 1_000_000_000).try_into().ok()?;
            NaiveTime::from_num_seconds_from_midnight_opt(seconds, (nanos % 1_000_000_000) as u32)
        };
        Some(match self.logical() {
            "Decimal" if value.written().starts_with('"') => {
                decimal(&value.text()?, self.scale()?)?
            }
            "VariableScaleDecimal" => {
                let parts = object(value.written())?;
                decimal(
                    &field(&parts, "value")?.text()?,
                    field(&parts, "scale")?.written().parse().ok()?,
                )?
            }
            "Date" => moment(86_400_000_000_000)?.date().to_string(),
            "Timestamp" => moment(1_000_000)?.to_string(),
            "MicroTimestamp" => moment(1000)?.to_string(),
            "NanoTimestamp" => moment(1)?.to_string(),
            "Time" => clock(1_000_000)?.to_string(),
            "MicroTime" => clock(1000)?.to_string(),
            "NanoTime" => clock(1)?.to_string(),
            _ => return None,
        })
    }
}

fn field<'f, 'a>(fields: &'f [Field<'a>], name: &str) -> Option<&'f Value<'a>> {
    fields.iter().find(|field| field.0 == name && !field.1.is_null()).map(|field| &field.1)
}

fn inside<'a>(fields: &[Field<'a>], name: &str) -> Option<Vec<Field<'a>>> {
    match field(fields, name)? {
        Value::Json(Cow::Borrowed(text)) => object(text),
        _ => None,
    }
}

/// Reads the records of one chunk, whose size bounds what it remembers.
#[derive(Default)]
pub(crate) struct Debezium {
    /// By a hash of the envelope's schema, those of the row's fields.
    schemas: HashMap<u128, HashMap<String, Schema>>,
}

impl Debezium {
    fn schemas_in(&mut self, envelope: &[Field<'_>]) -> Option<&HashMap<String, Schema>> {
        let text = field(envelope, "schema")?.written();
        Some(self.schemas.entry(xxhash_rust::xxh3::xxh3_128(text.as_bytes())).or_insert_with(
            || {
                let parts = serde_json::from_str::<Schema>(text).unwrap_or_default().fields;
                let row = parts.into_iter().find(|part| part.field == "after").unwrap_or_default();
                row.fields.into_iter().map(|it| (it.field.clone(), it)).collect()
            },
        ))
    }

    /// Adds what one change does. Returns true if it empties the table instead.
    pub(super) fn read<'a>(
        &mut self,
        text: &'a str,
        origin: Origin,
        key: &[String],
        records: &mut Records<'a>,
    ) -> Result<bool, String> {
        let mut change = Vec::new();
        if text == "null" {
            return Ok(false);
        }
        read_object(text, &mut change)?;
        let schemas = self.schemas_in(&change);
        if change.iter().any(|field| field.0 == "payload") {
            if field(&change, "payload").is_none() && change.len() <= 2 {
                return Ok(false);
            }
            change = inside(&change, "payload").ok_or("its `payload` is not a JSON object")?;
        }
        let is_key = |field: &Field<'_>| {
            key.iter().any(|name| *name == field.0 || fold(name) == fold(&field.0))
        };
        let old_key =
            inside(&change, "before").map(|row| Vec::from_iter(row.into_iter().filter(is_key)));
        let (old_key, new_row) = match field(&change, "op").map(Value::written) {
            Some("\"t\"") => return Ok(true),
            Some("\"m\"") => return Ok(false),
            Some("\"d\"") => (Some(old_key.ok_or("it is a delete without `before`")?), None),
            Some("\"c\"" | "\"r\"" | "\"u\"") => {
                let row = inside(&change, "after").ok_or("it has no row in `after`")?;
                let has_changed = |(name, old): &Field<'_>| {
                    !old.is_null()
                        && field(&row, name).is_some_and(|new| new.written() != old.written())
                };
                (old_key.filter(|key| key.iter().any(has_changed)), Some(row))
            }
            _ => {
                return Err(
                    "it is not a change record of Debezium, since it has no known `op`".into()
                );
            }
        };
        for (row, is_delete) in [(old_key, true), (new_row, false)] {
            let Some(row) = row else { continue };
            for (name, mut value) in row {
                let schema = schemas.and_then(|all| all.get(&*name));
                if !records.types.contains_key(&*name)
                    && let Some(stated) = schema.and_then(Schema::column_type)
                {
                    records.types.insert(name.to_string(), stated);
                }
                if UNAVAILABLE.contains(&value.written()) {
                    value = Value::Unchanged;
                } else if let Some(decoded) = schema.and_then(|it| it.decoded(&value)) {
                    value = Value::Cell(decoded.into());
                }
                records.fields.push((name, value));
            }
            records.end(origin, text.as_bytes(), is_delete);
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_of_any_size_and_sign_are_decoded() {
        let decoded = |unscaled: i128, scale| {
            decimal(&BASE64_STANDARD.encode(unscaled.to_be_bytes()), scale).unwrap()
        };
        assert_eq!(
            [decoded(1999, 2), decoded(-5, 3), decoded(-256, 0), decoded(0, 1), decoded(12, -2)],
            ["19.99", "-0.005", "-256", "0.0", "1200"]
        );
        assert_eq!(decoded(i128::MIN, 0), i128::MIN.to_string());
    }
}
