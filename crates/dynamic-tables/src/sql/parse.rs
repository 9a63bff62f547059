//! Parses one SELECT, and finds the tables that it names.

use std::ops::ControlFlow;

use sqlparser::ast::{
    self, Ident, ObjectName, Query, SetExpr, Spanned, TableFactor, Visit, Visitor,
};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer};
use waldelta_model::{TableName, Target};

use super::dialect::Postgres;
use crate::error::{Error, Result};

const LONGEST: usize = 256 << 10;
/// A chain such as `a + b + …` becomes a tree as deep as it is long, which must fit the stack.
const MOST_TOKENS: usize = 20_000;
const LONGEST_CHAIN: usize = 1000;
const DEEPEST_PARSE: usize = 100;
const PLACE: &str = " (line ";

pub(crate) struct Statement {
    pub(super) query: Box<Query>,
    pub(crate) references: Vec<Reference>,
    /// Where the names start that follow `ONLY`.
    pub(super) only: Vec<Location>,
}

/// A table's name in the SQL.
#[derive(Clone, Debug)]
pub(crate) struct Reference {
    pub(crate) parts: Vec<String>,
    span: Span,
}

impl Reference {
    /// The folders that it may stand for, in the order in which they are tried.
    pub(crate) fn targets(&self) -> Vec<Target> {
        let by_name = match &self.parts[..] {
            [table] => Some(TableName { schema: "public".into(), table: table.clone() }),
            [schema, table] => Some(TableName { schema: schema.clone(), table: table.clone() }),
            _ => None,
        };
        let mut targets = Vec::from_iter(by_name.as_ref().map(Target::default_for));
        targets.extend(Target::try_from(self.parts.join("/")));
        targets.dedup();
        targets
    }

    pub(crate) fn refuse(&self, message: String) -> Error {
        placed(Error::Sql(message), self.span)
    }

    pub(crate) fn not_found(&self) -> Error {
        let message = format!(
            "the lake has no table {:?}. `waldelta status` lists the targets, and the target \
             public/orders is public.orders in SQL",
            self.parts.join(".")
        );
        self.refuse(message)
    }
}

/// Adds the place in the text to an error that has none yet.
pub(super) fn placed(error: Error, span: Span) -> Error {
    match error {
        Error::Sql(message) | Error::Data(message)
            if span.start.line > 0 && !message.contains(PLACE) =>
        {
            Error::Sql(format!(
                "{message}{PLACE}{}, column {})",
                span.start.line, span.start.column
            ))
        }
        other => other,
    }
}

/// A name without quotes is in lower case.
pub(super) fn name_of(ident: &Ident) -> String {
    match ident.quote_style {
        Some(_) => ident.value.clone(),
        None => ident.value.to_ascii_lowercase(),
    }
}

pub(super) fn parts_of(name: &ObjectName) -> Vec<String> {
    name.0.iter().filter_map(|part| part.as_ident()).map(name_of).collect()
}

fn syntax_error(error: ParserError) -> Error {
    match error {
        ParserError::RecursionLimitExceeded => Error::sql(format!(
            "the SQL is nested too deeply: {DEEPEST_PARSE} levels are the limit"
        )),
        ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
            let message = match message.rsplit_once(" at Line: ") {
                Some((what, place)) => {
                    format!("{what}{PLACE}{})", place.replace("Column:", "column"))
                }
                None => format!("{message} (at the end)"),
            };
            Error::sql(format!("syntax error. {}", message.replace(char::is_control, " ")))
        }
    }
}

/// Removes each `ONLY` before a table's name, which the parser lacks. Returns where those names start.
fn take_only(tokens: &mut Vec<TokenWithSpan>) -> Vec<Location> {
    let keyword = |it: &TokenWithSpan| {
        if let Token::Word(word) = &it.token { Some(word.keyword) } else { None }
    };
    let is_only = |[before, word, name]: &[TokenWithSpan; 3]| {
        let starts_table = matches!(before.token, Token::Comma | Token::LParen)
            || matches!(keyword(before), Some(Keyword::FROM | Keyword::JOIN));
        starts_table && keyword(word) == Some(Keyword::ONLY) && keyword(name).is_some()
    };
    let found = tokens.array_windows().filter(|it| is_only(it));
    let (words, names): (Vec<_>, Vec<_>) =
        found.map(|[_, word, name]| (word.span, name.span.start)).unzip();
    tokens.retain(|it| !words.contains(&it.span));
    names
}

/// Postgres reads `->>-1` as an operator and a sign.
fn split_sign(token: TokenWithSpan) -> Vec<TokenWithSpan> {
    let operator = match &token.token {
        Token::CustomBinaryOperator(text) if text == "->-" => Token::Arrow,
        Token::CustomBinaryOperator(text) if text == "->>-" => Token::LongArrow,
        _ => return vec![token],
    };
    [operator, Token::Minus].map(|part| TokenWithSpan::new(part, token.span)).into()
}

impl Statement {
    pub(crate) fn parse(sql: &str) -> Result<Self> {
        let dialect = Postgres::default();
        if sql.len() > LONGEST {
            return Err(Error::sql("the SQL is longer than the limit of 256 KiB"));
        }
        let tokens = Tokenizer::new(&dialect, sql).tokenize_with_location();
        let tokens = tokens.map_err(|error| syntax_error(error.into()))?.into_iter();
        let tokens = tokens.filter(|it| !matches!(it.token, Token::Whitespace(_)));
        let mut tokens = Vec::from_iter(tokens.flat_map(split_sign));
        if tokens.len() > MOST_TOKENS {
            return Err(Error::sql(format!("the SQL has more than {MOST_TOKENS} words and signs")));
        }
        let only = take_only(&mut tokens);
        let mut parser = Parser::new(&dialect)
            .with_recursion_limit(DEEPEST_PARSE)
            .with_tokens_with_locations(tokens);
        let mut statements = parser.parse_statements().map_err(syntax_error)?;
        if parser.peek_token().token != Token::EOF {
            return Err(placed(Error::sql("syntax error"), parser.peek_token().span));
        }
        let (Some(ast::Statement::Query(query)), true) = (statements.pop(), statements.is_empty())
        else {
            return Err(only_select());
        };
        let mut finder = Finder::default();
        match query.visit(&mut finder) {
            ControlFlow::Break(error) => Err(error),
            ControlFlow::Continue(()) => Ok(Self { query, references: finder.found, only }),
        }
    }
}

fn only_select() -> Error {
    Error::sql("the SQL must be exactly one SELECT, which changes nothing")
}

/// The common table expressions of one query.
struct Frame {
    names: Vec<String>,
    /// Where each one's own query lies, to tell when that has been visited.
    addresses: Vec<*const Query>,
    /// How many of them are in scope.
    visible: usize,
}

#[derive(Default)]
struct Finder {
    frames: Vec<Frame>,
    found: Vec<Reference>,
    depth: usize,
}

impl Visitor for Finder {
    type Break = Error;

    fn pre_visit_statement(&mut self, _: &ast::Statement) -> ControlFlow<Error> {
        ControlFlow::Break(only_select())
    }

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.depth += 1;
        match self.depth > LONGEST_CHAIN {
            true => ControlFlow::Break(Error::sql(format!(
                "an expression has more than {LONGEST_CHAIN} operators in a row"
            ))),
            false => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        let names = Vec::from_iter(tables.clone().map(|cte| name_of(&cte.alias.name)));
        let visible =
            if query.with.as_ref().is_some_and(|with| with.recursive) { names.len() } else { 0 };
        self.frames.push(Frame {
            names,
            visible,
            addresses: tables.map(|cte| &raw const *cte.query).collect(),
        });
        match &*query.body {
            SetExpr::Select(select) if select.into.is_some() => ControlFlow::Break(only_select()),
            _ => ControlFlow::Continue(()),
        }
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        self.frames.pop();
        if let Some(frame) = self.frames.last_mut()
            && frame.addresses.get(frame.visible) == Some(&std::ptr::from_ref(query))
        {
            frame.visible += 1;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Table { name, args: None, .. } = factor {
            let parts = parts_of(name);
            let mut visible = self.frames.iter().flat_map(|frame| &frame.names[..frame.visible]);
            if !visible.any(|name| parts == std::slice::from_ref(name)) {
                self.found.push(Reference { parts, span: name.span() });
            }
        }
        ControlFlow::Continue(())
    }
}
