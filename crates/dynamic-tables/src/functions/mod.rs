//! This module is Postgres's operators and scalar functions. One that is not here is refused, so no
//! query gets another engine's answer under a Postgres name.

mod arithmetic;
mod arrays;
mod comparison;
mod encodings;
mod json;
mod keys;
mod math;
mod powers;
mod regex;
mod text;
mod time;
mod time_format;

use std::sync::LazyLock;

pub(crate) use self::arithmetic::{QUOTIENT_SCALE, arithmetic, negate};
pub(crate) use self::arrays::{array_of, ordinality, set_returning, subscript};
pub(crate) use self::comparison::{compare, equality_key, order, resolve_literal, sort_key, unify};
pub(crate) use self::json::to_jsonb;
pub(crate) use self::keys::{array_from_key, row_key};
pub(crate) use self::regex::similar;
pub(crate) use self::text::like;
use crate::error::{Error, Result};
use crate::values::{Cell, Scalar, Type};

type Body = fn(&[Cell<'_>]) -> Result<Cell<'static>>;

/// A function with fixed types, which is NULL if an argument is.
struct Signature {
    name: &'static str,
    takes: Vec<Type>,
    gives: Type,
    body: Body,
}

fn signature(name: &'static str, takes: &[Type], gives: Type, body: Body) -> Signature {
    Signature { name, takes: takes.into(), gives, body }
}

/// Of those with one name, the first that fits is taken.
static SIGNATURES: LazyLock<Vec<Signature>> = LazyLock::new(|| {
    let all = [
        math::signatures(),
        text::signatures(),
        time::signatures(),
        json::signatures(),
        encodings::signatures(),
    ];
    all.into_iter().flatten().collect()
});

fn no_such_function(name: &str, args: &[Scalar]) -> Error {
    let types = Vec::from_iter(args.iter().map(|arg| arg.ty.to_string())).join(", ");
    let is_operator = !name.starts_with(char::is_alphabetic);
    let what = if is_operator { "operator" } else { "function" };
    Error::sql(format!(
        "the {what} {name}({types}) does not exist, or waldelta does not have it. A cast may help"
    ))
}

/// Calls a function or an operator other than arithmetic and comparison.
pub(crate) fn call(name: &str, args: Vec<Scalar>) -> Result<Scalar> {
    let specials = [
        math::special,
        regex::special,
        text::special,
        time::special,
        json::special,
        arrays::special,
        comparison::special,
    ];
    for special in specials {
        if let Some(found) = special(name, &args)? {
            return Ok(found);
        }
    }
    let fits = |it: &&Signature| {
        it.name == name
            && it.takes.len() == args.len()
            && args.iter().zip(&it.takes).all(|(arg, wanted)| arg.ty.becomes(wanted))
    };
    let found = SIGNATURES.iter().find(fits).ok_or_else(|| no_such_function(name, &args))?;
    let args = args.into_iter().zip(&found.takes).map(|(arg, wanted)| arg.cast(wanted));
    Ok(Scalar::strict(name, found.gives.clone(), args.collect::<Result<Vec<_>>>()?, found.body))
}

/// The value of an argument that decides a result's type.
fn constant<'a>(name: &str, arg: &'a Scalar) -> Result<&'a Cell<'static>> {
    let value = arg.as_constant().filter(|value| !value.is_null());
    value.ok_or_else(|| Error::sql(format!("this argument of {name} must be a constant")))
}
