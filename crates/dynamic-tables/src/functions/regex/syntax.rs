//! Reads a regular expression as Postgres does.

use std::fmt;

use crate::error::{Error, Result};

const DEEPEST: usize = 100;
const MOST_REPEATS: u32 = 255;
const WORD: &str = r"\p{Alphabetic}\p{Nd}_";
/// White space, except U+0085 and the spaces that do not break.
const SPACE: &str = r"\s--\x85\xA0\x{2007}\x{202F}";

/// Which of several possible matches a part takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Preference {
    Longest,
    Shortest,
}

/// It prints in the syntax of the engine that runs it, without its groups. Every quantifier is printed as lazy,
/// so that a search for a match's start stops soon after that.
#[derive(Clone, Debug)]
pub(super) enum Node {
    /// Text to match as it is, or a condition on a place, in the engine's syntax.
    Atom(String),
    /// Groups count from 1.
    Group(usize, Box<Node>),
    Sequence(Vec<Node>),
    Alternatives(Vec<Node>),
    Repeat(Repeat),
}

#[derive(Clone, Debug)]
pub(super) struct Repeat {
    pub(super) inner: Box<Node>,
    pub(super) least: u32,
    pub(super) most: Option<u32>,
    /// `{3}` has none of its own.
    pub(super) preference: Option<Preference>,
}

impl Node {
    pub(super) fn children(&self) -> &[Node] {
        match self {
            Self::Atom(_) => &[],
            Self::Group(_, inner) | Self::Repeat(Repeat { inner, .. }) => {
                std::slice::from_ref(inner)
            }
            Self::Sequence(all) | Self::Alternatives(all) => all,
        }
    }

    pub(super) fn preference(&self) -> Option<Preference> {
        match self {
            Self::Alternatives(_) => Some(Preference::Longest),
            Self::Repeat(Repeat { preference: Some(own), .. }) => Some(*own),
            _ => self.children().iter().find_map(Node::preference),
        }
    }

    /// Whether it, or any part of it, has this preference.
    pub(super) fn has(&self, preference: Preference) -> bool {
        self.preference() == Some(preference) || self.children().iter().any(|it| it.has(preference))
    }

    pub(super) fn has_groups(&self) -> bool {
        matches!(self, Self::Group(..)) || self.children().iter().any(Node::has_groups)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = |all: &[Node]| Vec::from_iter(all.iter().map(Node::to_string));
        match self {
            Self::Atom(text) => f.write_str(text),
            Self::Group(_, inner) => inner.fmt(f),
            Self::Sequence(all) => f.write_str(&parts(all).concat()),
            Self::Alternatives(all) => write!(f, "(?:{})", parts(all).join("|")),
            Self::Repeat(Repeat { inner, least, most, .. }) => {
                let most = most.map(|most| most.to_string()).unwrap_or_default();
                write!(f, "(?:{inner}){{{least},{most}}}?")
            }
        }
    }
}

pub(super) struct Parsed {
    pub(super) root: Node,
    pub(super) groups: usize,
    pub(super) ignores_case: bool,
}

pub(super) fn refuse(what: &str) -> Error {
    Error::data(format!("a regular expression has {what}"))
}

fn literal(character: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(character))
}

fn named_class(name: &str) -> Result<&'static str> {
    Ok(match name {
        "alpha" => r"\p{Alphabetic}",
        "alnum" => r"\p{Alphabetic}\p{Nd}",
        "word" => WORD,
        "upper" => r"\p{Uppercase}",
        "lower" => r"\p{Lowercase}",
        "digit" => "0-9",
        "xdigit" => "0-9a-fA-F",
        "space" => SPACE,
        "blank" => r" \t",
        "ascii" => r"\x00-\x7F",
        "cntrl" => r"\p{Cc}",
        _ => return Err(refuse("a character class that waldelta does not have")),
    })
}

enum Escape {
    Character(char),
    Class(String),
    Condition(&'static str),
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a str,
    groups: usize,
    ignores_case: bool,
    is_literal: bool,
    /// Whether `.` and a negated class leave out the newline.
    stops_at_newline: bool,
    /// Whether `^` and `$` also match at a newline.
    anchors_lines: bool,
}

impl Parser<'_> {
    fn set_flag(&mut self, flag: char) -> Result<()> {
        match flag {
            'i' | 'c' => self.ignores_case = flag == 'i',
            'q' => self.is_literal = true,
            'n' | 'm' | 'p' | 'w' | 's' => {
                (self.stops_at_newline, self.anchors_lines) =
                    ("nmp".contains(flag), "nmw".contains(flag));
            }
            _ => {
                return Err(refuse(
                    "a flag that waldelta does not have, or that does not fit here",
                ));
            }
        }
        Ok(())
    }

    fn take(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Result<char> {
        let character = self.rest.chars().next().ok_or_else(|| refuse("no proper end"))?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    fn number(&mut self, radix: u32, most_digits: usize) -> Option<u32> {
        let count = self.rest.chars().take(most_digits).take_while(|it| it.is_digit(radix)).count();
        let digits;
        (digits, self.rest) = self.rest.split_at(count);
        (count > 0).then(|| u32::from_str_radix(digits, radix).unwrap_or(u32::MAX))
    }

    /// What follows a backslash.
    fn escape(&mut self) -> Result<Escape> {
        let unknown = || refuse("a back reference, or an escape that waldelta does not have");
        let class = |members: &str, letter: char| {
            Escape::Class(format!("[{}{members}]", if letter.is_uppercase() { "^" } else { "" }))
        };
        Ok(match self.next()? {
            letter @ ('d' | 'D') => class("0-9", letter),
            letter @ ('s' | 'S') => class(SPACE, letter),
            letter @ ('w' | 'W') => class(WORD, letter),
            'A' => Escape::Condition(r"\A"),
            'Z' => Escape::Condition(r"\z"),
            'm' => Escape::Condition(r"\b{start}"),
            'M' => Escape::Condition(r"\b{end}"),
            'y' => Escape::Condition(r"\b"),
            'Y' => Escape::Condition(r"\B"),
            't' => Escape::Character('\t'),
            'n' => Escape::Character('\n'),
            'r' => Escape::Character('\r'),
            'f' => Escape::Character('\x0c'),
            'v' => Escape::Character('\x0b'),
            letter @ ('x' | 'u') => {
                let code = self.number(16, if letter == 'u' { 4 } else { usize::MAX });
                Escape::Character(code.and_then(char::from_u32).ok_or_else(unknown)?)
            }
            other if other.is_alphanumeric() => return Err(unknown()),
            other => Escape::Character(other),
        })
    }

    fn member(&mut self) -> Result<Escape> {
        if self.take("[:") {
            let name;
            (name, self.rest) =
                self.rest.split_once(":]").ok_or_else(|| refuse("no proper end"))?;
            return Ok(Escape::Class(format!("[{}]", named_class(name)?)));
        }
        match self.next()? {
            '[' if self.rest.starts_with(['.', '=']) => Err(refuse("a collating element")),
            '\\' => self.escape(),
            other => Ok(Escape::Character(other)),
        }
    }

    /// What follows an opening bracket.
    fn class(&mut self) -> Result<String> {
        let (is_negated, mut members) = (self.take("^"), String::new());
        while members.is_empty() || !self.take("]") {
            let first = self.member()?;
            let last = (!self.rest.starts_with("-]") && self.take("-")).then(|| self.member());
            members += &match (first, last.transpose()?) {
                (Escape::Character(one), None) => literal(one),
                (Escape::Class(class), None) => class,
                (Escape::Character(low), Some(Escape::Character(high))) if low <= high => {
                    format!("{}-{}", literal(low), literal(high))
                }
                _ => return Err(refuse("a mistake in a class of characters")),
            };
        }
        Ok(match is_negated {
            true if self.stops_at_newline => format!(r"[^{members}\n]"),
            true => format!("[^{members}]"),
            false => format!("[{members}]"),
        })
    }

    fn group(&mut self, depth: usize) -> Result<Node> {
        let captures = !self.take("?:");
        if captures && self.rest.starts_with('?') {
            return Err(refuse("a lookaround, or options after its start"));
        }
        self.groups += usize::from(captures);
        let (number, inner) = (self.groups, self.alternatives(depth + 1)?);
        match self.take(")") {
            true if captures => Ok(Node::Group(number, inner.into())),
            true => Ok(inner),
            false => Err(refuse("a parenthesis that is not closed")),
        }
    }

    fn starts_with_bound(&self) -> bool {
        self.rest.strip_prefix('{').is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()))
    }

    fn atom(&mut self, depth: usize) -> Result<Node> {
        if self.rest.starts_with(['*', '+', '?']) || self.starts_with_bound() {
            return Err(refuse("a quantifier with nothing to repeat"));
        }
        Ok(Node::Atom(match self.next()? {
            '(' => return self.group(depth),
            '[' => self.class()?,
            '.' if self.stops_at_newline => r"[^\n]".into(),
            '.' => "(?s:.)".into(),
            anchor @ ('^' | '$') if self.anchors_lines => format!("(?m:{anchor})"),
            anchor @ ('^' | '$') => anchor.into(),
            '\\' => match self.escape()? {
                Escape::Character(character) => literal(character),
                Escape::Class(class) => class,
                Escape::Condition(condition) => condition.into(),
            },
            other => literal(other),
        }))
    }

    fn repeated(&mut self, inner: Node) -> Result<Node> {
        let (least, most, is_exact) = match () {
            _ if self.take("*") => (0, None, false),
            _ if self.take("+") => (1, None, false),
            _ if self.take("?") => (0, Some(1), false),
            _ if self.starts_with_bound() && self.take("{") => {
                let least = self.number(10, usize::MAX).unwrap_or_default();
                let is_exact = !self.take(",");
                let most = if is_exact { Some(least) } else { self.number(10, usize::MAX) };
                if !self.take("}") || !(least..=MOST_REPEATS).contains(&most.unwrap_or(least)) {
                    return Err(refuse("a wrong count of repetitions, or one above 255"));
                }
                (least, most, is_exact)
            }
            _ => return Ok(inner),
        };
        let own = if self.take("?") { Preference::Shortest } else { Preference::Longest };
        let preference = (!is_exact).then_some(own);
        Ok(match most {
            Some(0) => Node::Sequence(Vec::new()),
            _ => Node::Repeat(Repeat { inner: inner.into(), least, most, preference }),
        })
    }

    fn alternatives(&mut self, depth: usize) -> Result<Node> {
        if depth > DEEPEST {
            return Err(refuse("more than 100 levels of parentheses"));
        }
        let mut all = Vec::new();
        while all.is_empty() || self.take("|") {
            let mut items = Vec::new();
            while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
                let atom = self.atom(depth)?;
                items.push(self.repeated(atom)?);
            }
            all.push(Node::Sequence(items));
        }
        Ok(if all.len() == 1 { all.remove(0) } else { Node::Alternatives(all) })
    }
}

pub(super) fn parse(pattern: &str, flags: &str) -> Result<Parsed> {
    let mut parser = Parser { rest: pattern, ..Parser::default() };
    flags.chars().try_for_each(|flag| parser.set_flag(flag))?;
    let options = pattern.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    if let Some((options, rest)) =
        options.filter(|it| !parser.is_literal && it.0.starts_with(char::is_alphabetic))
    {
        options.chars().try_for_each(|flag| parser.set_flag(flag))?;
        parser.rest = rest;
    }
    let root = match parser.is_literal {
        true => Node::Atom(std::mem::take(&mut parser.rest).chars().map(literal).collect()),
        false => parser.alternatives(0)?,
    };
    match parser.rest {
        "" => Ok(Parsed { root, groups: parser.groups, ignores_case: parser.ignores_case }),
        _ => Err(refuse("a parenthesis that was not opened")),
    }
}

/// The regular expression that a pattern of `SIMILAR TO` stands for.
pub(super) fn from_similar(pattern: &str, escape: Option<char>) -> String {
    let (mut own, mut characters, mut class_start) = ("^(?:".to_owned(), pattern.chars(), None);
    let mut brackets = 0;
    while let Some(character) = characters.next() {
        match (character, class_start) {
            _ if Some(character) == escape => match characters.next() {
                // That pair divides the pattern into parts.
                Some('"') if class_start.is_none() => own += ")(?:",
                next => own.extend(next.into_iter().flat_map(|it| ['\\', it])),
            },
            ('\\', _) | ('.' | '^' | '$', None) => own.extend(['\\', character]),
            ('%', None) => own += ".*",
            ('_', None) => own.push('.'),
            ('(', None) => own += "(?:",
            ('[', _) => {
                own.push('[');
                (class_start, brackets) = (class_start.or(Some(own.len())), brackets + 1);
            }
            // A bracket that comes first in its class is a member of it.
            (']', Some(start)) if !matches!(&own[start..], "" | "^") => {
                own.push(']');
                brackets -= 1;
                class_start = class_start.filter(|_| brackets > 0);
            }
            _ => own.push(character),
        }
    }
    own + ")$"
}
