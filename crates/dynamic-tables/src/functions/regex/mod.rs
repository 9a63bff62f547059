//! The functions and operators of regular expressions.

mod search;
mod syntax;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use self::search::{Need, Pattern};
use super::no_such_function;
use super::text::{bounded, padded};
use crate::error::{Error, Result};
use crate::values::{Cell, Scalar, Type};

/// The arguments that can follow the text and the pattern.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Argument {
    Replacement,
    Flags,
    Start,
    /// Which of the matches is meant.
    Ordinal,
    /// Whether the place after the match is wanted, and not its first.
    After,
    Group,
}

/// One call, with its arguments.
struct Call<'a> {
    pattern: Arc<Pattern>,
    text: &'a str,
    arguments: &'a [Argument],
    values: &'a [Cell<'a>],
}

type Body = fn(&Call<'_>) -> Result<Cell<'static>>;

impl Call<'_> {
    fn value(&self, argument: Argument) -> Option<&Cell<'_>> {
        self.values.get(self.arguments.iter().position(|it| *it == argument)?)
    }

    /// `least` is also its default.
    fn number(&self, argument: Argument, least: usize) -> Result<usize> {
        let number = self.value(argument).map_or(Ok(least), |it| usize::try_from(it.int()));
        number.ok().filter(|&it| it >= least).ok_or_else(|| {
            Error::data("a position or a count is out of range for a regular expression's function")
        })
    }

    fn matches(&self) -> Result<impl Iterator<Item = Range<usize>>> {
        let mut places = self.text.char_indices().map(|(at, _)| at).chain([self.text.len()]);
        let from = places.nth(self.number(Argument::Start, 1)? - 1).unwrap_or(usize::MAX);
        Ok(self.pattern.matches(self.text, from))
    }

    /// The group that the arguments choose, in the match that they choose.
    fn chosen(&self, default_group: usize) -> Result<Option<Range<usize>>> {
        let group = self.number(Argument::Group, 0)?.max(default_group);
        let Some(found) = self.matches()?.nth(self.number(Argument::Ordinal, 1)? - 1) else {
            return Ok(None);
        };
        Ok(match (group, self.pattern.groups) {
            (0, _) | (1, 0) => Some(found),
            _ => self.pattern.divide(self.text, found)?.get(group).cloned().flatten(),
        })
    }

    fn slice(&self, span: Option<Range<usize>>) -> Cell<'static> {
        span.map(|span| &self.text[span]).into()
    }
}

fn groups(call: &Call<'_>) -> Result<Cell<'static>> {
    let Some(found) = call.matches()?.next() else { return Ok(Cell::Null) };
    let all = call.pattern.divide(call.text, found)?;
    let groups = all.into_iter().skip(usize::from(call.pattern.groups > 0));
    Ok(Vec::from_iter(groups.map(|span| call.slice(span))).into())
}

fn position(call: &Call<'_>) -> Result<Cell<'static>> {
    let is_after = match call.number(Argument::After, 0)? {
        choice @ (0 | 1) => choice == 1,
        _ => return Err(Error::data("the fifth argument of regexp_instr must be 0 or 1")),
    };
    let at = call.chosen(0)?.map(|span| if is_after { span.end } else { span.start });
    Ok(at.map_or(0, |at| call.text[..at].chars().count() + 1).into())
}

/// An empty match divides nothing at either end of the text, nor just after another match.
fn split(call: &Call<'_>) -> Result<Cell<'static>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for found in call.matches()? {
        if found.start < call.text.len() && found.end > start {
            parts.push(call.slice(Some(start..found.start)));
            start = found.end;
        }
    }
    parts.push(call.slice(Some(start..call.text.len())));
    Ok(parts.into())
}

fn expand(call: &Call<'_>, found: Range<usize>, result: &mut String) -> Result<()> {
    let replacement = call.value(Argument::Replacement).map_or("", Cell::text);
    let groups = match replacement.contains('\\') {
        true => call.pattern.divide(call.text, found)?,
        false => Vec::new(),
    };
    let mut characters = replacement.chars().peekable();
    while let Some(character) = characters.next() {
        match characters.next_if(|next| character == '\\' && matches!(next, '1'..='9' | '&' | '\\'))
        {
            None | Some('\\') => result.push(character),
            Some(group) => {
                let span = groups.get(group.to_digit(10).unwrap_or(0) as usize).cloned().flatten();
                *result += &call.text[span.unwrap_or_default()];
            }
        }
        bounded(result.len().saturating_sub(call.text.len()) as i64)?;
    }
    Ok(())
}

fn replace(call: &Call<'_>) -> Result<Cell<'static>> {
    let is_global = call.value(Argument::Flags).is_some_and(|it| it.text().contains('g'));
    let ordinal = match call.value(Argument::Ordinal) {
        Some(_) => call.number(Argument::Ordinal, 0)?,
        None => usize::from(!is_global),
    };
    let (passed, count) = if ordinal == 0 { (0, usize::MAX) } else { (ordinal - 1, 1) };
    let (mut result, mut start) = (String::new(), 0);
    for found in call.matches()?.skip(passed).take(count) {
        result += &call.text[start..found.start];
        start = found.end;
        expand(call, found, &mut result)?;
    }
    Ok((result + &call.text[start..]).into())
}

/// Compiles a regular expression, and remembers the last one.
#[derive(Default)]
struct LastPattern(Mutex<Option<(String, String, Arc<Pattern>)>>);

impl LastPattern {
    fn get(&self, pattern: &str, flags: &str, need: Need) -> Result<Arc<Pattern>> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., known)) = last.as_ref().filter(|last| last.0 == pattern && last.1 == flags)
        {
            return Ok(known.clone());
        }
        let compiled = Pattern::new(pattern, flags, need)?;
        Ok(last.insert((pattern.into(), flags.into(), compiled.into())).2.clone())
    }
}

fn bind(
    name: &str,
    args: &[Scalar],
    arguments: &'static [Argument],
    ty: Type,
    body: Body,
) -> Result<Scalar> {
    use Argument::{Flags, Replacement};
    // The text and the pattern are typed as a replacement is.
    let kinds = [Replacement; 2].iter().chain(arguments);
    let typed = args.iter().zip(kinds).map(|(arg, kind)| match kind {
        Replacement | Flags => padded(name, arg),
        _ if arg.ty.becomes(&Type::Int4) => arg.clone().cast(&Type::Int4),
        _ => Err(no_such_function(name, args)),
    });
    let typed = typed.collect::<Result<Vec<_>>>()?;
    let replaces = arguments.contains(&Replacement);
    if typed.len() != args.len() || args.len() < 2 + usize::from(replaces) {
        return Err(no_such_function(name, args));
    }
    let (last, need) =
        (LastPattern::default(), if ty == Type::Bool { Need::Whether } else { Need::Groups });
    let flags_at =
        arguments.iter().position(|it| *it == Flags).map(|at| at + 2).filter(|at| *at < args.len());
    let compile =
        move |pattern: &Cell<'_>, flags: Option<&Cell<'_>>| match flags.map_or("", Cell::text) {
            flags if replaces => last.get(pattern.text(), &flags.replace('g', ""), need),
            flags => last.get(pattern.text(), flags, need),
        };
    if let Some(pattern) = typed[1].as_constant()
        && flags_at.is_none_or(|at| typed[at].as_constant().is_some())
    {
        compile(pattern, flags_at.and_then(|at| typed[at].as_constant()))?;
    }
    Ok(Scalar::strict(name, ty, typed, move |c| {
        let pattern = compile(&c[1], flags_at.map(|at| &c[at]))?;
        body(&Call { pattern, text: c[0].text(), arguments, values: &c[2..] })
    }))
}

fn is_match(name: &str, args: &[Scalar]) -> Result<Scalar> {
    bind(name, args, &[Argument::Flags], Type::Bool, |call| {
        Ok(call.pattern.is_in(call.text).into())
    })
}

/// `escape` is empty or one character.
pub(crate) fn similar(value: Scalar, pattern: Scalar, escape: &str) -> Result<Scalar> {
    let escape = escape.chars().next();
    padded("SIMILAR TO", &pattern)?;
    let (name, args) = (format!("similar with {escape:?}"), [pattern.cast(&Type::Text)?]);
    let pattern = Scalar::strict(&name, Type::Text, args, move |c| {
        Ok(syntax::from_similar(c[0].text(), escape))
    });
    is_match("SIMILAR TO", &[value, pattern.fold(None)?])
}

pub(super) fn special(name: &str, args: &[Scalar]) -> Result<Option<Scalar>> {
    use Argument::{After, Flags, Group, Ordinal, Replacement, Start};
    let has_number_at = |at: usize| args.get(at).is_some_and(|arg| arg.ty.is_integer());
    let (arguments, ty, body): (&[Argument], Type, Body) = match (name, args) {
        ("~", [_, _]) => return is_match(name, args).map(Some),
        ("~*", [_, _]) => {
            return is_match(name, &[args, &[Scalar::constant("i", Type::Text)]].concat())
                .map(Some);
        }
        ("!~" | "!~*", [_, _]) => return Ok(Some(super::call(&name[1..], args.into())?.negated())),
        ("regexp_like", _) => {
            (&[Flags], Type::Bool, |call| Ok(call.pattern.is_in(call.text).into()))
        }
        ("regexp_match", _) => (&[Flags], Type::Text.array(), groups),
        ("regexp_split_to_array", _) => (&[Flags], Type::Text.array(), split),
        ("regexp_count", _) => {
            (&[Start, Flags], Type::Int4, |call| Ok(call.matches()?.count().into()))
        }
        ("regexp_instr", _) => (&[Start, Ordinal, After, Flags, Group], Type::Int4, position),
        ("regexp_substr", _) => {
            (&[Start, Ordinal, Flags, Group], Type::Text, |call| Ok(call.slice(call.chosen(0)?)))
        }
        ("substring", [_, pattern]) if pattern.ty.becomes(&Type::Text) => {
            (&[], Type::Text, |call| Ok(call.slice(call.chosen(1)?)))
        }
        ("regexp_replace", _) if has_number_at(3) => {
            (&[Replacement, Start, Ordinal, Flags], Type::Text, replace)
        }
        ("regexp_replace", _) => (&[Replacement, Flags], Type::Text, replace),
        _ => return Ok(None),
    };
    // Unlike the operators, the functions do not see the padding of a `char(n)`.
    let unpadded = |arg: &Scalar| {
        if arg.ty.is_text() { arg.clone().cast(&Type::Text) } else { Ok(arg.clone()) }
    };
    bind(name, &args.iter().map(unpadded).collect::<Result<Vec<_>>>()?, arguments, ty, body)
        .map(Some)
}
