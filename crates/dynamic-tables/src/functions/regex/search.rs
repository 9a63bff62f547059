//! Finds the match that Postgres finds, and the same text for each of its groups.
//!
//! Most engines take the first alternative that fits. Postgres takes the longest match, or the shortest if
//! its first quantifier is lazy and comes before any alternatives. It then divides that match among the parts from left to right, by
//! each part's own preference. Here the engine only says where a part can end, and a [`Plan`] does the dividing.

use std::collections::BTreeSet;
use std::ops::Range;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

use super::syntax::{Node, Parsed, Preference, Repeat, parse, refuse};
use crate::error::Result;

const LONGEST_PATTERN: usize = 32 << 10;
const MOST_GROUPS: usize = 100;
/// What one pattern may take once it is compiled, and any one part of it.
const MOST_BYTES: usize = 128 << 20;
const MOST_BYTES_OF_A_PART: usize = MOST_BYTES / 4;
/// Dividing one match can take the square of its length, or more. This bounds the bytes that its parts match.
const MOST_EFFORT: usize = 1 << 30;

type Span = Range<usize>;

struct Compiler {
    ignores_case: bool,
    bytes: usize,
}

impl Compiler {
    fn compile(&mut self, node: &Node, kind: MatchKind) -> Result<Regex> {
        let mut builder = Regex::builder();
        builder
            .configure(Regex::config().match_kind(kind).nfa_size_limit(Some(MOST_BYTES_OF_A_PART)));
        builder.syntax(syntax::Config::new().case_insensitive(self.ignores_case).nest_limit(1000));
        let regex = builder.build(&node.to_string()).ok();
        self.bytes += regex.as_ref().map_or(0, Regex::memory_usage);
        regex
            .filter(|_| self.bytes <= MOST_BYTES)
            .ok_or_else(|| refuse("too many parts or repetitions"))
    }
}

/// Tells where a part of the expression can end.
struct Part {
    ends: Regex,
    is_lazy: bool,
}

impl Part {
    fn new(node: &Node, compiler: &mut Compiler) -> Result<Self> {
        let is_lazy = node.preference() == Some(Preference::Shortest);
        Ok(Self { ends: compiler.compile(node, MatchKind::All)?, is_lazy })
    }

    /// The first or the last end within `span` of a match from its start.
    fn end(&self, text: &str, span: Span, is_first: bool) -> Option<usize> {
        let input = Input::new(text).span(span).anchored(Anchored::Yes).earliest(is_first);
        self.ends.search_half(&input).map(|found| found.offset())
    }
}

/// How a text that a part is known to match is divided among the groups in that part.
enum Plan {
    Nothing,
    Group(usize, Box<Plan>),
    Split(Box<[(Part, Plan); 2]>),
    FirstOf(Vec<(Part, Plan)>),
    /// From none to at most so many times. The last time sets the groups.
    Repeat(Box<(Part, Plan)>, Option<u32>),
}

fn is_mixed(nodes: &[Node]) -> bool {
    [Preference::Longest, Preference::Shortest]
        .iter()
        .all(|it| nodes.iter().any(|node| node.has(*it)))
}

impl Plan {
    fn with_part(node: &Node, compiler: &mut Compiler) -> Result<(Part, Self)> {
        Ok((Part::new(node, compiler)?, Self::new(node, compiler)?))
    }

    fn new(node: &Node, compiler: &mut Compiler) -> Result<Self> {
        let mut part = |node: &Node| Self::with_part(node, compiler);
        Ok(match node {
            Node::Group(number, inner) => Self::Group(*number, Self::new(inner, compiler)?.into()),
            Node::Atom(_) => Self::Nothing,
            _ if !node.has_groups() => Self::Nothing,
            Node::Alternatives(all) => Self::FirstOf(all.iter().map(part).collect::<Result<_>>()?),
            Node::Sequence(items) if items.len() == 1 => Self::new(&items[0], compiler)?,
            Node::Sequence(items) => {
                // Items that have no groups and agree in their preference are taken together.
                let is_plain =
                    |count: &usize| !items[count - 1].has_groups() && !is_mixed(&items[..*count]);
                let count = (1..items.len()).take_while(is_plain).last().unwrap_or(1);
                let [first, rest] =
                    [&items[..count], &items[count..]].map(|it| Node::Sequence(it.into()));
                Self::Split([part(&first)?, part(&rest)?].into())
            }
            Node::Repeat(Repeat { inner, least: 0, most, .. }) => {
                Self::Repeat(part(inner)?.into(), *most)
            }
            Node::Repeat(own) => {
                let earlier =
                    Repeat { least: own.least - 1, most: own.most.map(|it| it - 1), ..own.clone() };
                let last = part(&own.inner)?;
                Self::Split(
                    [(Part::new(&Node::Repeat(earlier), compiler)?, Self::Nothing), last].into(),
                )
            }
        })
    }
}

struct Division<'a> {
    text: &'a str,
    groups: Vec<Option<Span>>,
    effort: usize,
}

impl Division<'_> {
    fn matches(&mut self, part: &Part, span: Span) -> Result<bool> {
        let end = part.end(self.text, span.clone(), false);
        self.effort += 16 + end.unwrap_or(span.start) - span.start;
        match self.effort > MOST_EFFORT {
            true => Err(refuse("groups that take too long to find in so long a text")),
            false => Ok(end == Some(span.end)),
        }
    }

    /// The places in `span` where the part may end, with the one that it prefers last.
    fn candidates(&mut self, part: &Part, span: Span) -> Vec<usize> {
        let last = part.end(self.text, span.clone(), false);
        let places = last.into_iter().flat_map(|last| span.start..=last);
        let mut all = Vec::from_iter(places.filter(|&at| self.text.is_char_boundary(at)));
        if part.is_lazy {
            all.reverse();
        }
        self.effort += 16 * all.len();
        all
    }

    /// Where the last repetition starts. None of them is empty.
    fn last_repetition(&mut self, part: &Part, span: Span, most: Option<u32>) -> Result<usize> {
        let mut path = vec![(span.start, self.candidates(part, span.clone()))];
        let mut tried = BTreeSet::new();
        while let Some((start, ends)) = path.last_mut() {
            let (start, Some(end)) = (*start, ends.pop()) else {
                path.pop();
                continue;
            };
            let left = most.map(|most| most as usize - path.len());
            if end == start || !self.matches(part, start..end)? {
                continue;
            } else if end == span.end {
                return Ok(start);
            } else if left != Some(0) && tried.insert((end, left)) {
                path.push((end, self.candidates(part, end..span.end)));
            }
        }
        Ok(span.start)
    }

    fn divide(&mut self, plan: &Plan, span: Span) -> Result<()> {
        match plan {
            Plan::Nothing => {}
            Plan::Group(number, inner) => {
                self.groups[*number] = Some(span.clone());
                self.divide(inner, span)?;
            }
            Plan::Split(parts) => {
                let [(first, of_first), (rest, of_rest)] = &**parts;
                for at in self.candidates(first, span.clone()).into_iter().rev() {
                    if self.matches(rest, at..span.end)? && self.matches(first, span.start..at)? {
                        self.divide(of_first, span.start..at)?;
                        return self.divide(of_rest, at..span.end);
                    }
                }
            }
            Plan::FirstOf(all) => {
                for (part, plan) in all {
                    if self.matches(part, span.clone())? {
                        return self.divide(plan, span);
                    }
                }
            }
            Plan::Repeat(inner, most) => {
                let (part, plan) = &**inner;
                if !span.is_empty() {
                    let start = self.last_repetition(part, span.clone(), *most)?;
                    self.divide(plan, start..span.end)?;
                } else if !part.is_lazy && self.matches(part, span.clone())? {
                    self.divide(plan, span)?;
                }
            }
        }
        Ok(())
    }
}

/// What a function needs to know of a match.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Whether,
    Groups,
}

pub(super) struct Pattern {
    starts: Regex,
    whole: Option<(Part, Plan)>,
    pub(super) groups: usize,
}

impl Pattern {
    pub(super) fn new(pattern: &str, flags: &str, need: Need) -> Result<Self> {
        if pattern.len() > LONGEST_PATTERN {
            return Err(refuse("more than 32 KiB"));
        }
        let Parsed { root, groups, ignores_case } = parse(pattern, flags)?;
        let compiler = &mut Compiler { ignores_case, bytes: 0 };
        let whole = match need {
            Need::Whether => None,
            Need::Groups if groups > MOST_GROUPS => return Err(refuse("more than 100 groups")),
            Need::Groups => Some(Plan::with_part(&root, compiler)?),
        };
        Ok(Self { starts: compiler.compile(&root, MatchKind::LeftmostFirst)?, whole, groups })
    }

    pub(super) fn is_in(&self, text: &str) -> bool {
        self.starts.is_match(text)
    }

    /// The matches from the byte `from` on. After an empty one, the search goes on one character later.
    pub(super) fn matches(&self, text: &str, from: usize) -> impl Iterator<Item = Span> {
        let find = move |from: usize| {
            let (whole, _) = self.whole.as_ref().filter(|_| from <= text.len())?;
            let start = self.starts.search(&Input::new(text).range(from..))?.start();
            Some(start..whole.end(text, start..text.len(), whole.is_lazy)?)
        };
        let step = |at: usize| text[at..].chars().next().map_or(1, char::len_utf8);
        std::iter::successors(find(from), move |last| {
            find(last.end + if last.is_empty() { step(last.end) } else { 0 })
        })
    }

    /// The match itself, and then each group's part of it.
    pub(super) fn divide(&self, text: &str, found: Span) -> Result<Vec<Option<Span>>> {
        let mut division = Division { text, groups: vec![None; self.groups + 1], effort: 0 };
        division.groups[0] = Some(found.clone());
        if let Some((_, plan)) = &self.whole {
            division.divide(plan, found)?;
        }
        Ok(division.groups)
    }
}
