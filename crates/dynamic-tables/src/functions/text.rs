//! Functions of text. Lengths and positions count characters, from 1.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::compute::kernels::comparison;

use super::{Signature, no_such_function, signature};
use crate::error::{Error, Result};
use crate::values::cast::{check_printable, format};
use crate::values::{Cell, Scalar, Type};

const LONGEST_TEXT: i64 = 16 << 20;

fn length(text: &str) -> i64 {
    text.chars().count() as i64
}

/// The characters from `start` up to, but without, `end`, counted from 0.
fn slice(text: &str, start: i64, end: i64) -> String {
    text.chars().take(end.max(0) as usize).skip(start.max(0) as usize).collect()
}

pub(super) fn bounded(characters: i64) -> Result<usize> {
    match characters {
        ..=LONGEST_TEXT => Ok(characters.max(0) as usize),
        _ => Err(Error::data("a function would make a text of more than 16 MiB")),
    }
}

fn pad(text: &str, width: i64, filler: &str, is_left: bool) -> Result<Cell<'static>> {
    let missing = bounded(width)?.saturating_sub(length(text) as usize);
    let (text, padding) =
        (slice(text, 0, width), String::from_iter(filler.chars().cycle().take(missing)));
    Ok(if is_left { padding + &text } else { text + &padding }.into())
}

/// Postgres changes the case of each character by itself.
fn with_case(c: char, is_upper: bool) -> char {
    let changed: Vec<char> =
        if is_upper { c.to_uppercase().collect() } else { c.to_lowercase().collect() };
    if let [one] = changed[..] {
        one
    } else if is_upper {
        c
    } else {
        changed[0]
    }
}

fn recase(text: &str, is_upper: bool) -> String {
    match text.is_ascii() {
        true if is_upper => text.to_ascii_uppercase(),
        true => text.to_ascii_lowercase(),
        false => text.chars().map(|c| with_case(c, is_upper)).collect(),
    }
}

fn initcap(text: &str) -> String {
    let mut in_word = false;
    let next = |c: char| with_case(c, !std::mem::replace(&mut in_word, c.is_alphanumeric()));
    text.chars().map(next).collect()
}

fn split<'a>(text: &'a str, delimiter: &'a str) -> Vec<&'a str> {
    if delimiter.is_empty() { vec![text] } else { text.split(delimiter).collect() }
}

fn overlay(c: &[Cell<'_>], count: i64) -> Result<Cell<'static>> {
    let (text, start) = (c[0].text(), c[2].int() - 1);
    match start {
        ..0 => Err(Error::data("negative substring length not allowed")),
        _ => {
            Ok((slice(text, 0, start) + c[1].text() + &slice(text, start + count, i64::MAX)).into())
        }
    }
}

pub(super) fn signatures() -> Vec<Signature> {
    use Type::{Bool, Bytea, Int4, Text};
    fn among<'a>(cell: &'a Cell<'_>) -> impl Fn(char) -> bool + 'a {
        |c| cell.text().contains(c)
    }
    vec![
        signature("length", &[Text], Int4, |c| Ok(length(c[0].text()).into())),
        signature("length", &[Bytea], Int4, |c| Ok(c[0].bytes().len().into())),
        signature("lower", &[Text], Text, |c| Ok(recase(c[0].text(), false).into())),
        signature("upper", &[Text], Text, |c| Ok(recase(c[0].text(), true).into())),
        signature("initcap", &[Text], Text, |c| Ok(initcap(c[0].text()).into())),
        signature("reverse", &[Text], Text, |c| {
            Ok(String::from_iter(c[0].text().chars().rev()).into())
        }),
        signature("btrim", &[Text], Text, |c| Ok(c[0].text().trim_matches(' ').into())),
        signature("ltrim", &[Text], Text, |c| Ok(c[0].text().trim_start_matches(' ').into())),
        signature("rtrim", &[Text], Text, |c| Ok(c[0].text().trim_end_matches(' ').into())),
        signature("btrim", &[Text, Text], Text, |c| {
            Ok(c[0].text().trim_start_matches(among(&c[1])).trim_end_matches(among(&c[1])).into())
        }),
        signature("ltrim", &[Text, Text], Text, |c| {
            Ok(c[0].text().trim_start_matches(among(&c[1])).into())
        }),
        signature("rtrim", &[Text, Text], Text, |c| {
            Ok(c[0].text().trim_end_matches(among(&c[1])).into())
        }),
        signature("substr", &[Text, Int4], Text, |c| {
            Ok(slice(c[0].text(), c[1].int() - 1, i64::MAX).into())
        }),
        signature("substr", &[Text, Int4, Int4], Text, |c| match c[2].int() {
            ..0 => Err(Error::data("negative substring length not allowed")),
            count => Ok(slice(c[0].text(), c[1].int() - 1, c[1].int() - 1 + count).into()),
        }),
        signature("left", &[Text, Int4], Text, |c| {
            let (text, count) = (c[0].text(), c[1].int());
            Ok(slice(text, 0, if count < 0 { length(text) + count } else { count }).into())
        }),
        signature("right", &[Text, Int4], Text, |c| {
            let (text, count) = (c[0].text(), c[1].int());
            Ok(slice(text, if count < 0 { -count } else { length(text) - count }, i64::MAX).into())
        }),
        signature("lpad", &[Text, Int4], Text, |c| pad(c[0].text(), c[1].int(), " ", true)),
        signature("rpad", &[Text, Int4], Text, |c| pad(c[0].text(), c[1].int(), " ", false)),
        signature("lpad", &[Text, Int4, Text], Text, |c| {
            pad(c[0].text(), c[1].int(), c[2].text(), true)
        }),
        signature("rpad", &[Text, Int4, Text], Text, |c| {
            pad(c[0].text(), c[1].int(), c[2].text(), false)
        }),
        signature("strpos", &[Text, Text], Int4, |c| {
            let text = c[0].text();
            Ok(text.find(c[1].text()).map_or(0, |at| length(&text[..at]) + 1).into())
        }),
        signature("starts_with", &[Text, Text], Bool, |c| {
            Ok(c[0].text().starts_with(c[1].text()).into())
        }),
        signature("replace", &[Text, Text, Text], Text, |c| {
            let parts = split(c[0].text(), c[1].text());
            bounded((parts.len() * c[2].text().len()) as i64)?;
            Ok(parts.join(c[2].text()).into())
        }),
        signature("translate", &[Text, Text, Text], Text, |c| {
            let place = |own| c[1].text().chars().position(|it| it == own);
            let other = |own| place(own).map_or(Some(own), |at| c[2].text().chars().nth(at));
            Ok(String::from_iter(c[0].text().chars().filter_map(other)).into())
        }),
        signature("repeat", &[Text, Int4], Text, |c| {
            bounded(c[1].int() * c[0].text().len() as i64)?;
            Ok(c[0].text().repeat(c[1].int().max(0) as usize).into())
        }),
        signature("split_part", &[Text, Text, Int4], Text, |c| {
            let parts = split(c[0].text(), c[1].text());
            let at = match c[2].int() {
                0 => return Err(Error::data("field position must not be zero")),
                at @ 1.. => at - 1,
                at => parts.len() as i64 + at,
            };
            Ok(usize::try_from(at).ok().and_then(|at| parts.get(at)).map_or("", |it| it).into())
        }),
        signature("ascii", &[Text], Int4, |c| {
            Ok(c[0].text().chars().next().map_or(0, |it| it as i64).into())
        }),
        signature("chr", &[Int4], Text, |c| match char::from_u32(c[0].int() as u32) {
            None | Some('\0') => Err(Error::data("chr was given a number that is no character")),
            Some(character) => Ok(character.to_string().into()),
        }),
        signature("overlay", &[Text, Text, Int4], Text, |c| overlay(c, length(c[1].text()))),
        signature("overlay", &[Text, Text, Int4, Int4], Text, |c| overlay(c, c[3].int())),
        signature("bit_length", &[Text], Int4, |c| Ok((c[0].text().len() * 8).into())),
    ]
}

/// As text, with the padding of a `char(n)`, which patterns see.
pub(super) fn padded(name: &str, value: &Scalar) -> Result<Scalar> {
    match value.ty.becomes(&Type::Text) {
        true => Ok(Scalar { ty: Type::Text, ..value.clone() }),
        false => Err(no_such_function(name, std::slice::from_ref(value))),
    }
}

/// `escape` is empty or one character.
pub(crate) fn like(
    value: &Scalar,
    pattern: Scalar,
    escape: &str,
    ignores_case: bool,
) -> Result<Scalar> {
    let escape = escape.chars().next();
    let with_backslashes = move |c: &[Cell<'_>]| {
        let (mut pattern, mut characters) = (String::new(), c[0].text().chars());
        while let Some(character) = characters.next() {
            let is_escape = Some(character) == escape;
            let meant = if is_escape { characters.next() } else { Some(character) };
            let meant =
                meant.ok_or_else(|| Error::data("a LIKE pattern must not end with its escape"))?;
            pattern.extend((meant == '\\' || is_escape && "%_".contains(meant)).then_some('\\'));
            pattern.push(meant);
        }
        Ok(pattern)
    };
    padded("LIKE", &pattern)?;
    let name = format!("pattern with {escape:?}");
    let pattern = Scalar::strict(&name, Type::Text, [pattern.cast(&Type::Text)?], with_backslashes);
    let mut args = vec![padded("LIKE", value)?, pattern];
    if ignores_case {
        args =
            args.into_iter().map(|arg| super::call("lower", vec![arg])).collect::<Result<_>>()?;
    }
    let kernel = Scalar::kernel("like", Type::Bool, args, |args, _| {
        Ok(Arc::new(comparison::like(&args[0], &args[1])?) as ArrayRef)
    });
    Ok(kernel.infallible())
}

/// `concat`, or with a separator as its first argument `concat_ws`.
fn concatenate(name: &str, args: &[Scalar]) -> Result<Scalar> {
    let (types, skipped) =
        (Vec::from_iter(args.iter().map(|arg| arg.ty.clone())), usize::from(name != "concat"));
    types.iter().try_for_each(check_printable)?;
    let joined = Scalar::lenient(name, Type::Text, args, move |cells| {
        let separator = cells[..skipped].first();
        let present = cells.iter().zip(&types).skip(skipped).filter(|(cell, _)| !cell.is_null());
        let parts = present.map(|(cell, ty)| format(cell, ty)).collect::<Result<Vec<_>>>()?;
        Ok(match separator {
            Some(Cell::Null) => Cell::Null,
            _ => parts.join(separator.map_or("", Cell::text)).into(),
        })
    });
    Ok(joined)
}

pub(super) fn special(name: &str, args: &[Scalar]) -> Result<Option<Scalar>> {
    let is_text = |arg: &Scalar| arg.ty.becomes(&Type::Text);
    let is_plain = |arg: &Scalar| !matches!(arg.ty, Type::Array(_) | Type::Jsonb | Type::Bytea);
    Ok(Some(match (name, args) {
        ("||", [left, right]) if args.iter().any(is_text) && args.iter().all(is_plain) => {
            let args = [left.clone().cast(&Type::Text)?, right.clone().cast(&Type::Text)?];
            Scalar::strict(name, Type::Text, args, |c| Ok([c[0].text(), c[1].text()].concat()))
        }
        ("concat", [_, ..]) | ("concat_ws", [_, _, ..]) => concatenate(name, args)?,
        ("char_length" | "character_length", [_]) => super::call("length", args.into())?,
        ("octet_length", [value]) if is_text(value) || value.ty == Type::Bytea => {
            Scalar::strict(name, Type::Int4, args, |c| Ok(c[0].bytes().len()))
        }
        ("substring", _) => super::call("substr", args.into())?,
        ("string_to_array", [_, _] | [_, _, _]) if args.iter().all(is_text) => {
            let args = args.iter().map(|arg| arg.clone().cast(&Type::Text));
            Scalar::lenient(name, Type::Text.array(), args.collect::<Result<Vec<_>>>()?, |c| {
                let parts = match (c[0].text(), &c[1]) {
                    _ if c[0].is_null() => return Ok(Cell::Null),
                    ("", _) => Vec::new(),
                    (text, Cell::Null) => text.split_inclusive(|_| true).collect(),
                    (text, by) => split(text, by.text()),
                };
                let stands_for_null =
                    |part: &&str| c.get(2).is_some_and(|it| *it == Cell::from(*part));
                Ok(Cell::List(
                    parts
                        .into_iter()
                        .map(|it| Some(it).filter(|it| !stands_for_null(it)).into())
                        .collect(),
                ))
            })
        }
        _ => return Ok(None),
    }))
}
