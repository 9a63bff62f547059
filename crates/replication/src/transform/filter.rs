//! The `filter` option: a small subset of SQL, evaluated on Postgres's text of a row.
//!
//! The subset has only what gives the same answer here as in Postgres. That leaves out the order of
//! text, which depends on a collation.

use std::cmp::Ordering;

use chrono::{DateTime, NaiveDate, NaiveDateTime};
use sqlparser::ast::{BinaryOperator, Expr, UnaryOperator, Value};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;
use waldelta_model::{Cell, ColumnDef, ColumnType};

const LONGEST_FILTER: usize = 1 << 16;
const DEEPEST_FILTER: usize = 200;
/// Well past that, since the parser does not always say that it was its limit which stopped it.
const PARSER_DEPTH: usize = 5 * DEEPEST_FILTER;
const SUBSET: &str =
    "a filter can compare a column with a literal, and use IN, IS NULL, AND, OR and NOT";

fn too_deep() -> String {
    format!("it has more than {DEEPEST_FILTER} levels; IN takes a long list")
}

/// How a column's values compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Exact,
    Real,
    Double,
    Date,
    Timestamp { has_zone: bool },
    Boolean,
    Text,
    Padded,
    Uuid,
}

/// A number's text as something that sorts by size, among numbers of one sign.
fn magnitude(digits: &[u8]) -> (usize, &[u8], &[u8]) {
    let (mut whole, mut fraction) =
        digits.split_at(digits.iter().position(|&byte| byte == b'.').unwrap_or(digits.len()));
    while let [b'0', rest @ ..] = whole {
        whole = rest;
    }
    while let [rest @ .., b'0' | b'.'] = fraction {
        fraction = rest;
    }
    (whole.len(), whole, fraction)
}

fn compare_exact(a: &[u8], b: &[u8]) -> Ordering {
    let rank = |text: &[u8]| match text {
        b"NaN" => 3,
        b"Infinity" => 2,
        b"-Infinity" => -2,
        _ if !text.iter().any(|byte| (b'1'..=b'9').contains(byte)) => 0,
        [b'-', ..] => -1,
        _ => 1,
    };
    rank(a).cmp(&rank(b)).then_with(|| match rank(a) {
        1 => magnitude(a).cmp(&magnitude(b)),
        -1 => magnitude(&b[1..]).cmp(&magnitude(&a[1..])),
        _ => Ordering::Equal,
    })
}

/// ISO text sorts by itself within the years 1 to 9999, which is where literals lie.
fn time_rank(text: &[u8]) -> (i8, &[u8]) {
    match text {
        b"-infinity" => (-2, b""),
        b"infinity" => (2, b""),
        _ if text.ends_with(b" BC") => (-1, b""),
        _ if text.get(4) != Some(&b'-') => (1, b""),
        _ => (0, text.strip_suffix(b"+00").unwrap_or(text)),
    }
}

fn float<T: std::str::FromStr + Into<f64>>(text: &[u8]) -> f64 {
    str::from_utf8(text).ok().and_then(|text| text.parse::<T>().ok()).map_or(f64::NAN, Into::into)
}

impl Kind {
    pub(crate) fn of(column: &ColumnDef) -> Option<Kind> {
        Some(match column.scalar_oid {
            _ if matches!(column.column_type, ColumnType::Array { .. }) => return None,
            _ if column.labels.is_some() => Kind::Text,
            20 | 21 | 23 | 26 | 1700 => Kind::Exact,
            700 => Kind::Real,
            701 => Kind::Double,
            1082 => Kind::Date,
            1114 | 1184 => Kind::Timestamp { has_zone: column.scalar_oid == 1184 },
            16 => Kind::Boolean,
            19 | 25 | 1043 => Kind::Text,
            1042 => Kind::Padded,
            2950 => Kind::Uuid,
            _ => return None,
        })
    }

    pub(super) fn is_ordered(self) -> bool {
        !matches!(self, Kind::Boolean | Kind::Text | Kind::Padded | Kind::Uuid)
    }

    /// A literal as Postgres would print it, or None if it is not a value of this kind.
    pub(crate) fn normalize(self, literal: &str) -> Option<String> {
        let date = || NaiveDate::parse_from_str(literal, "%Y-%m-%d").ok();
        let normal = match self {
            Kind::Exact | Kind::Real | Kind::Double
                if ["NaN", "Infinity", "-Infinity"].contains(&literal) =>
            {
                literal.into()
            }
            Kind::Exact => {
                let is_plain = literal
                    .trim_start_matches('-')
                    .bytes()
                    .all(|byte| byte.is_ascii_digit() || byte == b'.');
                literal.parse::<f64>().ok().filter(|_| is_plain).map(|_| literal.into())?
            }
            Kind::Real | Kind::Double => literal.parse::<f64>().ok()?.to_string(),
            Kind::Date | Kind::Timestamp { .. } if ["infinity", "-infinity"].contains(&literal) => {
                return Some(literal.into());
            }
            Kind::Date => date()?.to_string(),
            Kind::Timestamp { has_zone } => {
                let text = literal.replace('T', " ");
                let zoned = DateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S%.f%#z")
                    .ok()
                    .filter(|_| has_zone);
                let local = ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M"]
                    .iter()
                    .find_map(|f| NaiveDateTime::parse_from_str(&text, f).ok());
                let time = zoned
                    .map(|time| time.naive_utc())
                    .or(local)
                    .or_else(|| date()?.and_hms_opt(0, 0, 0))?;
                time.format("%Y-%m-%d %H:%M:%S%.6f")
                    .to_string()
                    .trim_end_matches('0')
                    .trim_end_matches('.')
                    .into()
            }
            Kind::Boolean => ["true", "false"]
                .iter()
                .find(|word| [**word, &word[..1]].contains(&&*literal.to_lowercase()))?[..1]
                .into(),
            Kind::Text => literal.into(),
            Kind::Padded => literal.trim_end_matches(' ').into(),
            Kind::Uuid => uuid::Uuid::parse_str(literal).ok()?.to_string(),
        };
        Some(normal).filter(|normal: &String| {
            !matches!(self, Kind::Date | Kind::Timestamp { .. })
                || time_rank(normal.as_bytes()).0 == 0
        })
    }

    pub(super) fn compare(self, mut value: &[u8], literal: &[u8]) -> Ordering {
        // In Postgres NaN equals itself, and is above all else.
        let floats = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
        match self {
            Kind::Exact => compare_exact(value, literal),
            Kind::Real => floats(float::<f32>(value), float::<f64>(literal)),
            Kind::Double => floats(float::<f64>(value), float::<f64>(literal)),
            Kind::Date | Kind::Timestamp { .. } => time_rank(value).cmp(&time_rank(literal)),
            Kind::Boolean | Kind::Text | Kind::Uuid => value.cmp(literal),
            Kind::Padded => {
                while let [rest @ .., b' '] = value {
                    value = rest;
                }
                value.cmp(literal)
            }
        }
    }
}

#[derive(Clone)]
pub(crate) enum Filter {
    /// Holds if the column compares so with any of the literals.
    Compare {
        column: usize,
        kind: Kind,
        holds: fn(Ordering) -> bool,
        literals: Vec<Option<String>>,
    },
    IsNull(usize),
    Not(Box<Filter>),
    And(Box<[Filter; 2]>),
    Or(Box<[Filter; 2]>),
}

/// The least and the most that a condition can be, where false < NULL < true. They differ only if
/// it depends on a value that Postgres did not send.
type Truth = (u8, u8);
const FALSE: Truth = (0, 0);
const NULL: Truth = (1, 1);
const TRUE: Truth = (2, 2);

impl Filter {
    pub(crate) fn parse(text: &str, columns: &[ColumnDef]) -> Result<Filter, String> {
        let parse = || {
            if text.len() > LONGEST_FILTER {
                return Err(format!("it is longer than {LONGEST_FILTER} bytes"));
            }
            let mut parser = Parser::new(&PostgreSqlDialect {})
                .with_recursion_limit(PARSER_DEPTH)
                .try_with_sql(text)
                .map_err(|error| error.to_string())?;
            let expression = parser
                .parse_expr()
                .and_then(|parsed| parser.expect_token(&Token::EOF).map(|_| parsed));
            match expression {
                Ok(expression) => Compiler(columns).condition(&expression, 0),
                Err(ParserError::RecursionLimitExceeded) => Err(too_deep()),
                Err(error) => Err(error.to_string()),
            }
        };
        parse().map_err(|problem| format!("`filter` is not usable: {problem}"))
    }

    /// None if that depends on an unchanged cell.
    pub(crate) fn admits(&self, row: &[Cell<'_>]) -> Option<bool> {
        let (least, most) = self.truth(row);
        (least == TRUE.0 || most < TRUE.0).then_some(least == TRUE.0)
    }

    fn truth(&self, row: &[Cell<'_>]) -> Truth {
        let cell = |column: usize| row.get(column).copied().unwrap_or(Cell::Null);
        let combine = |[a, b]: &[Filter; 2], pick: fn(u8, u8) -> u8| {
            let (a, b) = (a.truth(row), b.truth(row));
            (pick(a.0, b.0), pick(a.1, b.1))
        };
        match self {
            Filter::Compare { column, kind, holds, literals } => match cell(*column) {
                Cell::Null => NULL,
                Cell::Unchanged => (FALSE.0, TRUE.1),
                Cell::Text(value)
                    if literals
                        .iter()
                        .flatten()
                        .any(|l| holds(kind.compare(value, l.as_bytes()))) =>
                {
                    TRUE
                }
                Cell::Text(_) if literals.contains(&None) => NULL,
                Cell::Text(_) => FALSE,
            },
            Filter::IsNull(column) if cell(*column) == Cell::Null => TRUE,
            Filter::IsNull(_) => FALSE,
            Filter::Not(inner) => {
                let (least, most) = inner.truth(row);
                (TRUE.0 - most, TRUE.0 - least)
            }
            Filter::And(both) => combine(both, u8::min),
            Filter::Or(either) => combine(either, u8::max),
        }
    }
}

struct Compiler<'a>(&'a [ColumnDef]);

/// The text of a literal, with None for NULL. The outer None is for anything else.
fn literal(expression: &Expr) -> Option<Option<String>> {
    match expression {
        Expr::Value(value) => match &value.value {
            Value::Null => Some(None),
            Value::Boolean(value) => Some(Some(value.to_string())),
            Value::Number(text, _) | Value::SingleQuotedString(text) => Some(Some(text.clone())),
            _ => None,
        },
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => {
            Some(Some(format!("-{}", literal(expr)??)))
        }
        _ => None,
    }
}

impl Compiler<'_> {
    fn column(&self, expression: &Expr) -> Result<usize, String> {
        let Expr::Identifier(name) = expression else {
            return Err(format!("{SUBSET}, but not `{expression}`"));
        };
        let name = if name.quote_style.is_some() {
            name.value.clone()
        } else {
            name.value.to_ascii_lowercase()
        };
        self.0
            .iter()
            .position(|column| column.name == name)
            .ok_or_else(|| format!("the table has no column {name:?}"))
    }

    fn compare(
        &self,
        column: &Expr,
        holds: fn(Ordering) -> bool,
        values: &[Expr],
    ) -> Result<Filter, String> {
        let position = self.column(column)?;
        let kind = Kind::of(&self.0[position])
            .ok_or_else(|| format!("the type of {column} allows only IS NULL"))?;
        if !kind.is_ordered() && holds(Ordering::Less) != holds(Ordering::Greater) {
            return Err(format!("the type of {column} allows only =, <> and IN"));
        }
        let value = |value: &Expr| {
            let text = literal(value).ok_or_else(|| format!("{SUBSET}, but not `{value}`"))?;
            // Postgres compares a `real` with one bare number as a double, and with all else as a real.
            let is_quoted = matches!(value, Expr::Value(quoted) if matches!(quoted.value, Value::SingleQuotedString(_)));
            let as_real = |text: String| match text.parse::<f32>() {
                Ok(real)
                    if kind == Kind::Real
                        && real.is_finite()
                        && (is_quoted || values.len() > 1) =>
                {
                    f64::from(real).to_string()
                }
                _ => text,
            };
            text.map(as_real)
                .map(|text| {
                    kind.normalize(&text)
                        .ok_or_else(|| format!("{value} is not a value for {column}"))
                })
                .transpose()
        };
        Ok(Filter::Compare {
            column: position,
            kind,
            holds,
            literals: values.iter().map(value).collect::<Result<_, _>>()?,
        })
    }

    fn condition(&self, expression: &Expr, depth: usize) -> Result<Filter, String> {
        use BinaryOperator as Op;
        if depth > DEEPEST_FILTER {
            return Err(too_deep());
        }
        let inner = |expression| self.condition(expression, depth + 1);
        let not = |filter| Filter::Not(Box::new(filter));
        Ok(match expression {
            Expr::Nested(nested) => inner(nested)?,
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => not(inner(expr)?),
            Expr::BinaryOp { left, op: Op::And, right } => {
                Filter::And([inner(left)?, inner(right)?].into())
            }
            Expr::BinaryOp { left, op: Op::Or, right } => {
                Filter::Or([inner(left)?, inner(right)?].into())
            }
            Expr::BinaryOp { left, op, right } => {
                let is_reversed = literal(left).is_some();
                let holds = match (op, is_reversed) {
                    (Op::Eq, _) => Ordering::is_eq,
                    (Op::NotEq, _) => Ordering::is_ne,
                    (Op::Lt, false) | (Op::Gt, true) => Ordering::is_lt,
                    (Op::LtEq, false) | (Op::GtEq, true) => Ordering::is_le,
                    (Op::Gt, false) | (Op::Lt, true) => Ordering::is_gt,
                    (Op::GtEq, false) | (Op::LtEq, true) => Ordering::is_ge,
                    _ => return Err(format!("{SUBSET}, but not `{op}`")),
                };
                let (column, value) = if is_reversed { (right, left) } else { (left, right) };
                self.compare(column, holds, std::slice::from_ref(value))?
            }
            Expr::InList { expr, list, negated: false } => {
                self.compare(expr, Ordering::is_eq, list)?
            }
            Expr::InList { expr, list, negated: true } => {
                not(self.compare(expr, Ordering::is_eq, list)?)
            }
            Expr::IsNull(column) => Filter::IsNull(self.column(column)?),
            Expr::IsNotNull(column) => not(Filter::IsNull(self.column(column)?)),
            other => match self.column(other)? {
                column if Kind::of(&self.0[column]) == Some(Kind::Boolean) => Filter::Compare {
                    column,
                    kind: Kind::Boolean,
                    holds: Ordering::is_eq,
                    literals: vec![Some("t".into())],
                },
                _ => return Err(format!("{other} is not a boolean column")),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_numbers_compare_by_value() {
        let ascending = [
            "-Infinity",
            "-10",
            "-9.5",
            "-0.01",
            "0",
            "0.1",
            "0.11",
            "9",
            "10.000001",
            "Infinity",
            "NaN",
        ];
        for (i, a) in ascending.iter().enumerate() {
            for (j, b) in ascending.iter().enumerate() {
                assert_eq!(compare_exact(a.as_bytes(), b.as_bytes()), i.cmp(&j), "{a} {b}");
            }
        }
        assert!(compare_exact(b"10.00", b"010").is_eq() && compare_exact(b"-0", b"0.0").is_eq());
    }
}
