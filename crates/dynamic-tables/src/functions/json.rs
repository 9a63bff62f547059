//! Operators and functions of `json` and `jsonb`.

use super::{Signature, signature};
use crate::error::{Error, Result};
use crate::values::cast::{check_printable, format};
use crate::values::{Cell, Scalar, Type, json};

fn follow<'a>(document: &'a str, path: &[Cell<'_>]) -> Option<&'a str> {
    path.iter().try_fold(document, |document, step| match json::kind(document) {
        _ if step.is_null() => None,
        "array" => json::element(document, step.text().parse().ok()?),
        _ => json::field(document, step.text()),
    })
}

fn has_key(document: &str, key: &Cell<'_>) -> bool {
    let quoted = json::quote(key.text());
    !key.is_null()
        && match json::kind(document) {
            "array" => json::elements(document).is_some_and(|all| all.contains(&quoted.as_str())),
            "object" => json::field(document, key.text()).is_some(),
            _ => document == quoted,
        }
}

pub(super) fn elements<'a>(document: &'a Cell<'_>) -> Result<Vec<&'a str>> {
    json::elements(document.text()).ok_or_else(|| Error::data("a JSON value is not an array"))
}

pub(super) fn signatures() -> Vec<Signature> {
    use Type::{Bool, Int4, Json, Jsonb, Text};
    vec![
        signature("jsonb_typeof", &[Jsonb], Text, |c| Ok(json::kind(c[0].text()).into())),
        signature("json_typeof", &[Json], Text, |c| Ok(json::kind(c[0].text()).into())),
        signature("jsonb_array_length", &[Jsonb], Int4, |c| Ok(elements(&c[0])?.len().into())),
        signature("json_array_length", &[Json], Int4, |c| Ok(elements(&c[0])?.len().into())),
        signature("?", &[Jsonb, Text], Bool, |c| Ok(has_key(c[0].text(), &c[1]).into())),
        signature("?|", &[Jsonb, Text.array()], Bool, |c| {
            Ok(c[1].list().iter().any(|key| has_key(c[0].text(), key)).into())
        }),
        signature("?&", &[Jsonb, Text.array()], Bool, |c| {
            Ok(c[1].list().iter().all(|key| key.is_null() || has_key(c[0].text(), key)).into())
        }),
        signature("@>", &[Jsonb, Jsonb], Bool, |c| {
            Ok(json::contains(c[0].text(), c[1].text())?.into())
        }),
        signature("<@", &[Jsonb, Jsonb], Bool, |c| {
            Ok(json::contains(c[1].text(), c[0].text())?.into())
        }),
    ]
}

/// Any JSON text of the value.
fn encode(cell: &Cell<'_>, ty: &Type) -> Result<String> {
    Ok(match ty {
        _ if cell.is_null() => "null".into(),
        Type::Bool => cell.bool().to_string(),
        Type::Json | Type::Jsonb => cell.text().into(),
        Type::Timestamp => json::quote(&format(cell, ty)?.replace(' ', "T")),
        Type::TimestampTz => json::quote(&(format(cell, ty)?.replace(' ', "T") + ":00")),
        Type::Array(element) => {
            let all = cell.list().iter().map(|it| encode(it, element));
            format!("[{}]", all.collect::<Result<Vec<_>>>()?.join(","))
        }
        _ if ty.is_number() && cell.float().is_finite() => format(cell, ty)?,
        _ => json::quote(&format(cell, ty)?),
    })
}

fn encodable(args: &[Scalar]) -> Result<Vec<Type>> {
    let check = |arg: &Scalar| match &arg.ty {
        ty if *ty == Type::Opaque || *ty == Type::Opaque.array() => {
            Err(Error::sql(format!("{ty} cannot become JSON. Cast it with ::text")))
        }
        ty => check_printable(ty).map(|()| ty.clone()),
    };
    args.iter().map(check).collect()
}

pub(crate) fn to_jsonb(value: Scalar) -> Result<Scalar> {
    let types = encodable(std::slice::from_ref(&value))?;
    Ok(Scalar::strict("to_jsonb", Type::Jsonb, [value], move |c| {
        json::canonical(&encode(&c[0], &types[0])?)
    }))
}

fn build(name: &str, args: &[Scalar]) -> Result<Scalar> {
    let (types, is_object) = (encodable(args)?, name.ends_with("object"));
    if is_object && !args.len().is_multiple_of(2) {
        return Err(Error::sql("jsonb_build_object takes keys and values in pairs"));
    }
    Ok(Scalar::lenient(name, Type::Jsonb, args, move |cells| {
        let mut text = String::new();
        for (number, (cell, ty)) in cells.iter().zip(&types).enumerate() {
            text += &match is_object && number.is_multiple_of(2) {
                true if cell.is_null() => return Err(Error::data("a JSON key must not be NULL")),
                true => json::quote(&json::as_text(&encode(cell, ty)?)?.unwrap_or_default()) + ":",
                false => encode(cell, ty)? + ",",
            };
        }
        let text = text.trim_end_matches(',');
        Ok(json::canonical(&if is_object { format!("{{{text}}}") } else { format!("[{text}]") })?
            .into())
    }))
}

pub(super) fn special(name: &str, args: &[Scalar]) -> Result<Option<Scalar>> {
    let is_json = |value: &Scalar| matches!(value.ty, Type::Json | Type::Jsonb);
    Ok(Some(match (name, args) {
        ("->" | "->>" | "#>" | "#>>", [document, step]) if is_json(document) => {
            let wanted = match name.starts_with('#') {
                true => Type::Text.array(),
                false if step.ty.is_integer() => Type::Int4,
                false => Type::Text,
            };
            if !step.ty.becomes(&wanted) {
                return Ok(None);
            }
            let gives_text = name.ends_with(">>");
            let ty = if gives_text { Type::Text } else { document.ty.clone() };
            Scalar::strict(name, ty, [document.clone(), step.clone().cast(&wanted)?], move |c| {
                let found = match &c[1] {
                    Cell::Int(index) => json::element(c[0].text(), *index),
                    Cell::List(path) => follow(c[0].text(), path),
                    key => json::field(c[0].text(), key.text()),
                };
                match found {
                    Some(found) if gives_text => json::as_text(found),
                    _ => Ok(found.map(str::to_owned)),
                }
            })
        }
        (
            "jsonb_extract_path"
            | "json_extract_path"
            | "jsonb_extract_path_text"
            | "json_extract_path_text",
            [document, path @ ..],
        ) => {
            let operator = if name.ends_with("text") { "#>>" } else { "#>" };
            super::call(operator, vec![document.clone(), super::array_of(path.into())?])?
        }
        ("to_jsonb", [value]) => to_jsonb(value.clone())?,
        ("jsonb_build_object" | "jsonb_build_array", _) => build(name, args)?,
        _ => return Ok(None),
    }))
}
