//! The parser's dialect for Postgres, with three faults mended.
//!
//! It reads each argument of a function twice, which doubles the time with each nested call. It takes all
//! that follows `IS DISTINCT FROM` for the right side, even past an `AND`. And its backtracking has no bound.

use std::any::TypeId;
use std::cell::Cell;

use sqlparser::ast::Expr;
use sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use sqlparser::keywords::Keyword::{self, DISTINCT, FROM, IS, NOT};
use sqlparser::parser::{Parser, ParserError};

const MOST_STEPS: u32 = 200_000;

#[derive(Debug, Default)]
pub(super) struct Postgres {
    steps: Cell<u32>,
}

macro_rules! as_in_postgres {
    ($($name:ident($($argument:ident: $ty:ty)?) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $ty)?) -> $result {
            PostgreSqlDialect {}.$name($($argument)?)
        }
    )*};
}

impl Dialect for Postgres {
    as_in_postgres! {
        dialect() -> TypeId;
        is_delimited_identifier_start(character: char) -> bool;
        is_identifier_start(character: char) -> bool;
        is_identifier_part(character: char) -> bool;
        is_custom_operator_part(character: char) -> bool;
        is_reserved_for_identifier(keyword: Keyword) -> bool;
        get_next_precedence(parser: &Parser<'_>) -> Option<Result<u8, ParserError>>;
        prec_value(precedence: Precedence) -> u8;
        allow_extract_custom() -> bool;
        allow_extract_single_quotes() -> bool;
        supports_array_typedef_with_brackets() -> bool;
        supports_bitwise_shift_operators() -> bool;
        supports_comma_separated_trim() -> bool;
        supports_empty_projections() -> bool;
        supports_filter_during_aggregation() -> bool;
        supports_geometric_types() -> bool;
        supports_group_by_expr() -> bool;
        supports_interval_options() -> bool;
        supports_nested_comments() -> bool;
        supports_notnull_operator() -> bool;
        supports_string_escape_constant() -> bool;
        supports_unicode_string_literal() -> bool;
        supports_numeric_literal_underscores() -> bool;
    }

    fn parse_prefix(&self, _: &mut Parser<'_>) -> Option<Result<Expr, ParserError>> {
        self.steps.update(|steps| steps.saturating_add(1));
        (self.steps.get() > MOST_STEPS).then_some(Err(ParserError::RecursionLimitExceeded))
    }

    fn parse_infix(
        &self,
        parser: &mut Parser<'_>,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        let test = match () {
            _ if parser.parse_keywords(&[IS, DISTINCT, FROM]) => Expr::IsDistinctFrom,
            _ if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) => Expr::IsNotDistinctFrom,
            _ => return None,
        };
        Some(parser.parse_subexpr(precedence).map(|right| test(left.clone().into(), right.into())))
    }
}
