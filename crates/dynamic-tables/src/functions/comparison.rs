//! Equality and order, and the choice of one type for several values.

use super::{keys, no_such_function};
use crate::error::{Error, Result};
use crate::values::{Cell, Comparison, Form, Interval, Numeric, Op, Scalar, Type, decimal};

/// Gives a quoted literal the type of its neighbour, but with the length and the places that it has itself.
pub(crate) fn resolve_literal(value: Scalar, neighbour: &Type) -> Result<Scalar> {
    match (neighbour, value.as_constant()) {
        _ if value.ty != Type::Unknown => Ok(value),
        (Type::Numeric(_), Some(Cell::Text(text))) => {
            let places = decimal::parse(text)?.1.min(Numeric::DIGITS.into()) as u8;
            value.cast(&Type::Numeric(Numeric::widest(places, Form::Fixed)))
        }
        (Type::Array(element), Some(Cell::Text(_))) => match **element {
            Type::Numeric(it) => {
                value.cast(&Type::Numeric(Numeric::widest(it.scale, Form::Padded)).array())
            }
            Type::Char(_) => value.cast(&Type::Varchar.array()),
            _ => value.cast(neighbour),
        },
        (Type::Char(_), Some(Cell::Text(_))) => value.cast(&Type::Varchar),
        _ => value.cast(neighbour),
    }
}

/// Casts the values to their common type. `place` names the construct, such as `CASE`.
pub(crate) fn unify(place: &str, values: Vec<Scalar>) -> Result<Vec<Scalar>> {
    let common = |values: &[Scalar]| {
        values.iter().try_fold(Type::Unknown, |common, value| {
            common.common(&value.ty).ok_or_else(|| {
                Error::sql(format!("{place} types {common} and {} cannot be matched", value.ty))
            })
        })
    };
    let known = Some(common(&values)?).filter(|ty| *ty != Type::Unknown).unwrap_or(Type::Text);
    let values = values.into_iter().map(|value| resolve_literal(value, &known));
    let values = values.collect::<Result<Vec<_>>>()?;
    let ty = common(&values)?;
    if values.iter().any(|value| matches!(value.ty, Type::Char(_)) && value.ty != ty) {
        return Err(Error::sql(format!(
            "{place} mixes char(n) with other text. Cast it with ::text"
        )));
    }
    values.into_iter().map(|value| value.cast(&ty)).collect()
}

/// A value whose bytes are equal where Postgres takes the values for equal.
pub(crate) fn equality_key(value: Scalar) -> Result<Scalar> {
    let ty = value.ty.clone();
    Ok(match ty {
        Type::Collated => return value.cast(&Type::Text),
        _ if !ty.has_equality() => {
            return Err(Error::sql(format!(
                "values of {ty} cannot be compared or grouped as Postgres would. Cast them with \
                 ::text, or for citext write lower(…::text), or for JSON take a field with ->>"
            )));
        }
        Type::Float4 | Type::Float8 => {
            Scalar::strict("without -0", ty, [value], |c| Ok(c[0].float() + 0.0)).infallible()
        }
        Type::Interval => Scalar::strict("span", Type::Bytea, [value], |c| {
            Ok(Cell::Bytes(c[0].bytes().iter().take(Interval::SPAN_BYTES).copied().collect()))
        })
        .infallible(),
        Type::Unknown => value.cast(&Type::Text)?,
        _ => value,
    })
}

pub(crate) fn sort_key(value: Scalar) -> Result<Scalar> {
    if value.ty.has_equality() && !value.ty.has_order() {
        return Err(Error::sql(format!(
            "values of {} cannot be sorted as Postgres would. Sort by the text, with ::text, or by a CASE",
            value.ty
        )));
    }
    match value.ty {
        Type::Array(_) => equality_key(value).map(keys::of_array),
        _ => equality_key(value),
    }
}

pub(crate) fn compare(comparison: Comparison, left: Scalar, right: Scalar) -> Result<Scalar> {
    let left = resolve_literal(left, &right.ty)?;
    let right = resolve_literal(right, &left.ty)?;
    let trim = |value: Scalar| {
        let text = |c: &[Cell<'_>]| Ok(c[0].text().trim_end_matches(' ').to_owned());
        Scalar::strict("without padding", Type::Text, [value], text).infallible()
    };
    let (left, right) = match (&left.ty, &right.ty, left.ty.common(&right.ty)) {
        (a, b, _) if a == b => (left, right),
        (Type::Char(_), Type::Char(_) | Type::Varchar, _) | (Type::Varchar, Type::Char(_), _) => {
            (trim(left), trim(right))
        }
        (.., Some(Type::Float4)) => (left.cast(&Type::Float8)?, right.cast(&Type::Float8)?),
        (.., Some(common)) => (left.cast(&common)?, right.cast(&common)?),
        _ => return Err(no_such_function("=", &[left, right])),
    };
    let key = match comparison {
        Comparison::Equal | Comparison::NotEqual | Comparison::NotDistinct => equality_key,
        _ => sort_key,
    };
    Ok(key(left)?.compare(comparison, key(right)?))
}

pub(super) fn special(name: &str, args: &[Scalar]) -> Result<Option<Scalar>> {
    Ok(Some(match (name, args) {
        ("coalesce", [_, ..]) => {
            let args = unify("COALESCE", args.into())?;
            Scalar { op: Op::Coalesce, ty: args[0].ty.clone(), args }
        }
        ("nullif", [value, other]) => {
            let is_equal = compare(Comparison::Equal, value.clone(), other.clone())?;
            let value = match value.ty.common(&other.ty) {
                Some(Type::Numeric(_)) if value.ty.is_integer() => {
                    value.clone().cast(&Type::Numeric(Numeric::widest(0, Form::Fixed)))?
                }
                Some(common) if common.is_float() || value.ty == Type::Unknown => {
                    value.clone().cast(&common)?
                }
                _ => value.clone(),
            };
            let ty = value.ty.clone();
            Scalar { op: Op::Case, args: vec![is_equal, Scalar::null(ty.clone()), value], ty }
        }
        ("greatest" | "least", [_, ..]) => {
            let args = unify(name, args.into())?;
            sort_key(args[0].clone())?;
            let wanted = if name == "least" {
                std::cmp::Ordering::Less
            } else {
                std::cmp::Ordering::Greater
            };
            let extreme = Scalar::lenient(name, args[0].ty.clone(), args, move |cells| {
                let present = cells.iter().filter(|cell| !cell.is_null());
                let best =
                    present.reduce(|best, it| if order(it, best) == wanted { it } else { best });
                Ok(best.map_or(Cell::Null, |best| best.clone().owned()))
            });
            extreme.infallible()
        }
        ("num_nulls" | "num_nonnulls", [_, ..]) => {
            let counts_nulls = name == "num_nulls";
            Scalar::lenient(name, Type::Int4, args, move |cells| {
                Ok(cells.iter().filter(|cell| cell.is_null() == counts_nulls).count().into())
            })
        }
        _ => return Ok(None),
    }))
}

/// Of two values of one type. NULL comes last.
pub(crate) fn order(one: &Cell<'_>, two: &Cell<'_>) -> std::cmp::Ordering {
    match one {
        _ if one.is_null() || two.is_null() => one.is_null().cmp(&two.is_null()),
        Cell::List(own) => {
            let differing =
                own.iter().zip(two.list()).map(|(one, two)| order(one, two)).find(|it| it.is_ne());
            differing.unwrap_or(own.len().cmp(&two.list().len()))
        }
        Cell::Float(one) => (one + 0.0).total_cmp(&(two.float() + 0.0)),
        _ => {
            (one.bool(), one.decimal(), one.bytes()).cmp(&(two.bool(), two.decimal(), two.bytes()))
        }
    }
}
