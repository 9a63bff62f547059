//! Arrays of one dimension, and the functions that return a set, which are arrays until they are unnested.

use super::comparison::{equality_key, order, resolve_literal, sort_key};
use super::{json, no_such_function, unify};
use crate::error::{Error, Result};
use crate::values::cast::{check_printable, format};
use crate::values::{self, Cell, Scalar, Type, calendar};

const LONGEST_SERIES: usize = 5_000_000;

pub(crate) fn array_of(elements: Vec<Scalar>) -> Result<Scalar> {
    let elements = unify("ARRAY", elements)?;
    let ty = elements.first().map_or(Type::Unknown, |first| first.ty.clone());
    if matches!(ty, Type::Array(_)) {
        return Err(Error::sql("arrays of several dimensions are not supported"));
    }
    let array = Scalar::lenient("array", ty.array(), elements, |cells| {
        Ok(Cell::List(cells.iter().map(|cell| cell.clone().owned()).collect()))
    });
    Ok(array.infallible())
}

/// The numbers from 1 to the length of the longest of these arrays.
pub(crate) fn ordinality(arrays: Vec<Scalar>) -> Scalar {
    Scalar::lenient("ordinality", Type::Int8.array(), arrays, |arrays| {
        let longest = arrays.iter().map(|array| array.list().len()).max().unwrap_or(0);
        Ok(Cell::List((1..=longest).map(Cell::from).collect()))
    })
}

/// One element, or with `last` a slice.
pub(crate) fn subscript(array: Scalar, first: Scalar, last: Option<Scalar>) -> Result<Scalar> {
    let Type::Array(element) = array.ty.clone() else {
        return if array.ty == Type::Jsonb && last.is_none() {
            super::call("->", vec![array, first])
        } else {
            Err(Error::sql(format!("cannot subscript type {}", array.ty)))
        };
    };
    let first = first.cast(&Type::Int4)?;
    let Some(last) = last else {
        return Ok(Scalar::strict("[]", *element, [array, first], |c| {
            Ok(usize::try_from(c[1].int() - 1).ok().and_then(|at| c[0].list().get(at)).cloned())
        }));
    };
    Ok(Scalar::strict("[:]", array.ty.clone(), [array, first, last.cast(&Type::Int4)?], |c| {
        let within = c[0].list().iter().take(c[2].int().max(0) as usize);
        Ok(Vec::from_iter(within.skip((c[1].int() - 1).max(0) as usize).cloned()))
    }))
}

/// Both as arrays of one type. One that is no array is taken for an element.
fn alike(left: &Scalar, right: &Scalar, is_element: bool) -> Result<Vec<Scalar>> {
    let as_array = |value: &Scalar, other: &Scalar| match (&value.ty, &other.ty) {
        (Type::Array(_), _) => Ok(value.clone()),
        (Type::Unknown, _) if !is_element => resolve_literal(value.clone(), &other.ty),
        (_, Type::Array(element)) => array_of(vec![resolve_literal(value.clone(), element)?]),
        _ => array_of(vec![value.clone()]),
    };
    unify("array", vec![as_array(left, right)?, as_array(right, left)?])
}

fn searching(name: &str, left: &Scalar, right: &Scalar) -> Result<Scalar> {
    let args = alike(left, right, name.starts_with("array_") || name == "= any")?;
    equality_key(args[0].clone())?;
    fn is_in(cell: &Cell<'_>, list: &Cell<'_>) -> bool {
        !cell.is_null() && list.list().iter().any(|it| it == cell)
    }
    Ok(match name {
        "@>" => Scalar::strict(name, Type::Bool, args, |c| {
            Ok(c[1].list().iter().all(|it| is_in(it, &c[0])))
        }),
        "<@" => Scalar::strict(name, Type::Bool, args, |c| {
            Ok(c[0].list().iter().all(|it| is_in(it, &c[1])))
        }),
        "&&" => Scalar::strict(name, Type::Bool, args, |c| {
            Ok(c[0].list().iter().any(|it| is_in(it, &c[1])))
        }),
        "= any" => Scalar::strict(name, Type::Bool, args, |c| {
            let (all, wanted) = (c[0].list(), c[1].list());
            let is_found = wanted.iter().any(|it| is_in(it, &c[0]));
            let is_open = !all.is_empty() && all.iter().chain(wanted).any(Cell::is_null);
            Ok((is_found || !is_open).then_some(is_found))
        }),
        "array_position" => Scalar::strict(name, Type::Int4, args, |c| {
            Ok(c[0].list().iter().position(|it| c[1].list().contains(it)).map(|at| at + 1))
        }),
        "array_positions" => Scalar::strict(name, Type::Int4.array(), args, |c| {
            let found = c[0].list().iter().zip(1..).filter(|(it, _)| c[1].list().contains(it));
            Ok(Vec::from_iter(found.map(|(_, at)| Cell::Int(at))))
        }),
        _ => Scalar::strict(name, args[0].ty.clone(), args, |c| {
            Ok(Vec::from_iter(c[0].list().iter().filter(|it| !c[1].list().contains(it)).cloned()))
        }),
    })
}

/// The flags say whether it is to descend, and whether NULLs come first.
fn sorted(elements: &[Cell<'static>], flags: &[Cell<'_>]) -> Vec<Cell<'static>> {
    let (is_descending, nulls_first) =
        (flags.first().is_some_and(Cell::bool), flags.last().is_some_and(Cell::bool));
    let mut all = elements.to_vec();
    all.sort_by(|one, two| if is_descending { order(two, one) } else { order(one, two) });
    all.sort_by_key(|it| it.is_null() != nulls_first);
    all
}

pub(super) fn special(name: &str, args: &[Scalar]) -> Result<Option<Scalar>> {
    let Some(Type::Array(element)) =
        args.iter().map(|arg| &arg.ty).find(|ty| matches!(ty, Type::Array(_)))
    else {
        return Ok(None);
    };
    let starts_with_array = matches!(args[0].ty, Type::Array(_));
    Ok(Some(match (name, args) {
        ("cardinality", [_]) => Scalar::strict(name, Type::Int4, args, |c| Ok(c[0].list().len())),
        ("array_length" | "array_upper", [_, dimension]) if dimension.ty.is_integer() => {
            Scalar::strict(name, Type::Int4, args, |c| {
                Ok(Some(c[0].list().len()).filter(|&length| length > 0 && c[1].int() == 1))
            })
        }
        ("array_ndims", [_]) => {
            Scalar::strict(name, Type::Int4, args, |c| Ok(c[0].list().first().map(|_| 1_i64)))
        }
        ("array_lower", [_, dimension]) if dimension.ty.is_integer() => {
            Scalar::strict(name, Type::Int4, args, |c| {
                Ok(c[0].list().first().filter(|_| c[1].int() == 1).map(|_| 1_i64))
            })
        }
        ("array_dims", [_]) => Scalar::strict(name, Type::Text, args, |c| {
            Ok(c[0].list().first().map(|_| format!("[1:{}]", c[0].list().len())))
        }),
        ("array_reverse", [array]) => Scalar::strict(name, array.ty.clone(), args, |c| {
            Ok(Vec::from_iter(c[0].list().iter().rev().cloned()))
        }),
        ("array_sort", [array, flags @ ..])
            if flags.len() < 3 && flags.iter().all(|it| it.ty == Type::Bool) =>
        {
            sort_key(Scalar::null((**element).clone()))?;
            Scalar::strict(name, array.ty.clone(), args, |c| Ok(sorted(c[0].list(), &c[1..])))
        }
        ("array_position", [array, wanted, start])
            if starts_with_array && start.ty.is_integer() =>
        {
            let args = [searching("array_positions", array, wanted)?, start.clone()];
            Scalar::strict(name, Type::Int4, args, |c| {
                Ok(c[0].list().iter().map(Cell::int).find(|&at| at >= c[1].int()))
            })
        }
        ("array_replace", [array, old, new]) if starts_with_array => {
            let args = unify(name, [alike(array, old, true)?, alike(array, new, true)?].concat())?;
            equality_key(args[0].clone())?;
            Scalar::strict(name, args[0].ty.clone(), [0, 1, 3].map(|at| args[at].clone()), |c| {
                let replaced = |it| if c[1].list().contains(it) { &c[2].list()[0] } else { it };
                Ok(Vec::from_iter(c[0].list().iter().map(replaced).cloned()))
            })
        }
        ("||" | "array_cat" | "array_append" | "array_prepend", [left, right]) => {
            let args = alike(left, right, name.ends_with("pend"))?;
            Scalar::lenient(name, args[0].ty.clone(), args, |c| match c {
                [Cell::Null, Cell::Null] => Ok(Cell::Null),
                _ => Ok([c[0].list(), c[1].list()].concat().into()),
            })
        }
        ("@>" | "<@" | "&&", [left, right]) => searching(name, left, right)?,
        ("array_position" | "array_positions" | "array_remove" | "= any", [left, right])
            if starts_with_array =>
        {
            searching(name, left, right)?
        }
        ("array_to_string", [array, texts @ ..])
            if starts_with_array && matches!(texts.len(), 1 | 2) =>
        {
            check_printable(element)?;
            let (element, texts) =
                (element.clone(), texts.iter().map(|it| it.clone().cast(&Type::Text)));
            let args = [Ok(array.clone())].into_iter().chain(texts).collect::<Result<Vec<_>>>()?;
            Scalar::lenient(name, Type::Text, args, move |c| {
                let for_null =
                    c.get(2).filter(|it| !it.is_null()).map(|it| Ok(it.text().to_owned()));
                let text = |it: &Cell<'_>| {
                    if it.is_null() { for_null.clone() } else { Some(format(it, &element)) }
                };
                let texts = c[0].list().iter().filter_map(text).collect::<Result<Vec<_>>>()?;
                Ok((!c[..2].iter().any(Cell::is_null)).then(|| texts.join(c[1].text())).into())
            })
        }
        _ => return Ok(None),
    }))
}

fn series(
    first: i64,
    last: i64,
    is_rising: Option<bool>,
    next: impl Fn(i64) -> Option<i64>,
) -> Result<Vec<Cell<'static>>> {
    let is_rising = is_rising.ok_or_else(|| Error::data("step size cannot equal zero"))?;
    let all = std::iter::successors(Some(first), |&value| next(value));
    let within = all.take_while(|&value| if is_rising { value <= last } else { value >= last });
    let cells = Vec::from_iter(within.take(LONGEST_SERIES + 1).map(Cell::Int));
    match cells.len() > LONGEST_SERIES {
        true => Err(Error::data("generate_series gives at most 5,000,000 values")),
        false => Ok(cells),
    }
}

fn generate_series(args: &[Scalar]) -> Result<Scalar> {
    let name = "generate_series";
    let direction = |step: i128| (step != 0).then_some(step > 0);
    if let [first, last, step] = args
        && step.ty.becomes(&Type::Interval)
        && let Some(ty) = first.ty.common(&last.ty).filter(Type::is_moment)
    {
        let ty = if ty == Type::Date { Type::TimestampTz } else { ty };
        let args = [
            first.clone().cast(&ty)?,
            last.clone().cast(&ty)?,
            step.clone().cast(&Type::Interval)?,
        ];
        return Ok(Scalar::strict(name, ty.array(), args, move |c| {
            let step = c[2].interval();
            series(c[0].int(), c[1].int(), direction(step.span()), |time| {
                calendar::add(time, step).ok()
            })
        }));
    }
    let ty =
        args.iter().try_fold(Type::Int4, |ty, arg| ty.common(&arg.ty)).filter(Type::is_integer);
    let ty =
        ty.filter(|_| matches!(args.len(), 2 | 3)).ok_or_else(|| no_such_function(name, args))?;
    let args = args.iter().map(|arg| arg.clone().cast(&ty)).collect::<Result<Vec<_>>>()?;
    Ok(Scalar::strict(name, ty.array(), args, move |c| {
        let step = c.get(2).map_or(1, Cell::int);
        series(c[0].int(), c[1].int(), direction(step.into()), |value| value.checked_add(step))
    }))
}

/// The columns of a set-returning function, each as an array. None if the name is no such function's.
pub(crate) fn set_returning(name: &str, args: &[Scalar]) -> Result<Option<Vec<(String, Scalar)>>> {
    let kind = name.strip_prefix("jsonb_").or(name.strip_prefix("json_"));
    let json_type = if name.starts_with("jsonb") { Type::Jsonb } else { Type::Json };
    let gives_text = name.ends_with("_text");
    let value_type = if gives_text { Type::Text } else { json_type.clone() };
    let value = move |json: &str| match gives_text {
        true => values::json::as_text(json).map(Cell::from),
        false => Ok(json.into()),
    };
    fn fields<'a>(document: &'a Cell<'_>) -> Result<Vec<(String, &'a str)>> {
        values::json::fields(document.text())
            .ok_or_else(|| Error::data("a JSON value is not an object"))
    }
    Ok(Some(match (name, kind, args) {
        ("unnest", ..)
            if !args.is_empty() && args.iter().all(|arg| matches!(arg.ty, Type::Array(_))) =>
        {
            args.iter().map(|arg| (name.into(), arg.clone())).collect()
        }
        ("unnest", ..) => return Err(no_such_function(name, args)),
        ("generate_series", ..) => vec![(name.into(), generate_series(args)?)],
        ("string_to_table", ..) => {
            vec![(name.into(), super::call("string_to_array", args.into())?)]
        }
        ("regexp_split_to_table", ..) => {
            vec![(name.into(), super::call("regexp_split_to_array", args.into())?)]
        }
        (_, Some("array_elements" | "array_elements_text"), [document])
            if document.ty.becomes(&json_type) =>
        {
            let args = [document.clone().cast(&json_type)?];
            let all = move |c: &[Cell<'_>]| {
                json::elements(&c[0])?.into_iter().map(value).collect::<Result<Vec<_>>>()
            };
            vec![("value".into(), Scalar::strict(name, value_type.array(), args, all))]
        }
        ("jsonb_each" | "jsonb_each_text" | "jsonb_object_keys", _, [document])
            if document.ty.becomes(&json_type) =>
        {
            let args = [document.clone().cast(&json_type)?];
            let keys = Scalar::strict("keys", Type::Text.array(), args.clone(), |c| {
                Ok(Vec::from_iter(fields(&c[0])?.into_iter().map(|(key, _)| Cell::from(key))))
            });
            let values = Scalar::strict(name, value_type.array(), args, move |c| {
                fields(&c[0])?.into_iter().map(|(_, json)| value(json)).collect::<Result<Vec<_>>>()
            });
            match name {
                "jsonb_object_keys" => vec![(name.into(), keys)],
                _ => vec![("key".into(), keys), ("value".into(), values)],
            }
        }
        _ => return Ok(None),
    }))
}
