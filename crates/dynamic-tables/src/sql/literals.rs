//! Literals, the names of types, and the names that Postgres gives to outputs.

use sqlparser::ast::{
    self, AccessExpr, DataType, Expr, SelectItem, SetExpr, TrimWhereField, Value,
};

use super::parse::{name_of, parts_of};
use super::unsupported;
use crate::error::{Error, Result};
use crate::functions::{QUOTIENT_SCALE, call};
use crate::values::{Cell, Form, Interval, Numeric, Scalar, Type, calendar, decimal};

pub(super) fn number(text: &str) -> Result<Scalar> {
    let text = &text.replace('_', "");
    if let Ok(value) = text.parse::<i64>() {
        return Ok(Scalar::constant(
            value,
            if i32::try_from(value).is_ok() { Type::Int4 } else { Type::Int8 },
        ));
    }
    let (digits, places) = decimal::parse(text)?;
    let scale = u8::try_from(places).ok().filter(|&it| it <= Numeric::DIGITS);
    let (Ok(digits), Some(scale)) = (decimal::narrow(digits), scale) else {
        return Err(Error::sql("a number has more than 38 digits. Write it like '1e100'::float8"));
    };
    let whole_digits = (digits.unsigned_abs().to_string().len() as u8).saturating_sub(scale);
    Ok(Scalar::constant(digits, Type::Numeric(Numeric::new(whole_digits, scale, Form::Fixed))))
}

pub(super) fn literal(value: &Value) -> Result<Scalar> {
    let text = match value {
        Value::Number(text, _) => return number(text),
        Value::Boolean(value) => return Ok(Scalar::constant(*value, Type::Bool)),
        Value::Null => return Ok(Scalar::null(Type::Unknown)),
        Value::SingleQuotedString(text)
        | Value::EscapedStringLiteral(text)
        | Value::UnicodeStringLiteral(text) => text,
        Value::DollarQuotedString(quoted) => &quoted.value,
        _ => return unsupported("this kind of literal"),
    };
    Ok(Scalar::constant(text.clone(), Type::Unknown))
}

/// `INTERVAL '3 days'`, or `INTERVAL '3' DAY`.
pub(super) fn interval(interval: &ast::Interval) -> Result<Scalar> {
    use ast::DateTimeField::{Day, Hour, Minute, Month, Second, Year};
    let text = if let Expr::Value(value) = &*interval.value {
        value.value.clone().into_string()
    } else {
        None
    };
    let text = match (text, &interval.leading_field) {
        _ if interval.last_field.is_some() => None,
        _ if interval.leading_precision.or(interval.fractional_seconds_precision).is_some() => None,
        (Some(text), Some(Second)) => {
            text.trim().parse::<f64>().ok().map(|_| format!("{text} seconds"))
        }
        // The unit also says how fine the result is.
        (Some(text), Some(unit @ (Month | Day | Hour | Minute))) => {
            text.trim().parse::<f64>().ok().map(|amount| format!("{} {unit}", amount.trunc()))
        }
        (Some(text), Some(Year)) => {
            text.trim().parse::<i32>().ok().map(|amount| format!("{amount} years"))
        }
        (_, Some(_)) => None,
        (text, _) => text,
    };
    let text = text.ok_or_else(|| Error::sql("write an interval like INTERVAL '3 days'"))?;
    Ok(Scalar::constant(Interval::parse(&text)?, Type::Interval))
}

/// The type's name in lower case, its modifiers, and whether it is an array.
fn spelling(data_type: &DataType) -> (String, Vec<i64>, bool) {
    let text = data_type.to_string().to_ascii_lowercase();
    let (text, is_array) =
        text.split_once('[').map_or((&*text, false), |(element, _)| (element, true));
    let (before, rest) = text.split_once('(').unwrap_or((text, ")"));
    let (modifiers, after) = rest.split_once(')').unwrap_or_default();
    let modifiers = modifiers.split(',').filter_map(|it| it.trim().parse().ok()).collect();
    (
        format!("{}{after}", before.strip_prefix("pg_catalog.").unwrap_or(before)),
        modifiers,
        is_array,
    )
}

/// What `::numeric` makes of a value, which keeps all its digits.
fn free_numeric(value: &Scalar, free_scale: u8) -> Result<Numeric> {
    let element = if let Type::Array(element) = &value.ty { element } else { &value.ty };
    Ok(match (element.exact(), value.as_constant()) {
        (Some(own), _) if own.form == Form::Money => Numeric { form: Form::Fixed, ..own },
        (Some(own), _) => own,
        (_, Some(Cell::Text(text))) if !text.contains('{') => {
            Numeric::widest(decimal::parse(text)?.1.min(Numeric::DIGITS.into()) as u8, Form::Fixed)
        }
        (_, Some(Cell::Null)) => Numeric::new(1, 0, Form::Fixed),
        _ if element.is_float() => Numeric::widest(QUOTIENT_SCALE, Form::Rounded),
        _ => Numeric::widest(free_scale, Form::Padded),
    })
}

pub(super) fn cast(value: Scalar, data_type: &DataType, free_scale: u8) -> Result<Scalar> {
    let (name, modifiers, is_array) = spelling(data_type);
    let ty = match (name.as_str(), &modifiers[..]) {
        ("bool" | "boolean", []) => Type::Bool,
        ("smallint" | "int2", []) => Type::Int2,
        ("int" | "integer" | "int4", []) => Type::Int4,
        ("bigint" | "int8", []) => Type::Int8,
        ("real" | "float4", []) | ("float", [..=24]) => Type::Float4,
        ("double precision" | "float8" | "float", _) => Type::Float8,
        ("numeric" | "decimal" | "dec", []) => Type::Numeric(free_numeric(&value, free_scale)?),
        ("numeric" | "decimal" | "dec", &[precision @ 1..=38]) => {
            Type::Numeric(Numeric::new(precision as u8, 0, Form::Fixed))
        }
        ("numeric" | "decimal" | "dec", &[precision @ 1..=38, scale @ 0..=38])
            if scale <= precision =>
        {
            Type::Numeric(Numeric::new((precision - scale) as u8, scale as u8, Form::Fixed))
        }
        ("text", []) => Type::Text,
        ("varchar" | "character varying", []) => Type::Varchar,
        ("varchar" | "character varying", &[length @ 1..=10_485_760]) if !is_array => {
            return call(
                "left",
                vec![value.cast(&Type::Text)?, Scalar::constant(length, Type::Int4)],
            )?
            .cast(&Type::Varchar);
        }
        ("char" | "character", []) => Type::Char(1),
        ("char" | "character", &[length @ 1..=65_535]) => Type::Char(length as u32),
        ("bytea", []) => Type::Bytea,
        ("date", []) => Type::Date,
        ("time" | "time without time zone", [] | [0..=6]) => Type::Time,
        ("timestamp" | "timestamp without time zone", [] | [0..=6]) => Type::Timestamp,
        ("timestamptz" | "timestamp with time zone", [] | [0..=6]) => Type::TimestampTz,
        ("interval", []) => Type::Interval,
        ("uuid", []) => Type::Uuid,
        ("json", []) => Type::Json,
        ("jsonb", []) => Type::Jsonb,
        _ => return unsupported(&format!("a cast to {data_type}")),
    };
    match modifiers[..] {
        [..6] if name.starts_with("time") && is_array => {
            unsupported(&format!("a cast to {data_type}"))
        }
        [places @ ..6] if name.starts_with("time") => {
            Ok(round_time(value.cast(&ty)?, places as u32))
        }
        _ => value.cast(&if is_array { ty.array() } else { ty }),
    }
}

/// To some places of a second. A half goes away from the start of 2000, from which Postgres counts timestamps.
fn round_time(value: Scalar, places: u32) -> Scalar {
    let origin = if value.ty == Type::Time { 0 } else { 10_957 * calendar::DAY };
    let step = 10_i64.pow(6 - places);
    Scalar::strict(&format!("time to {places}"), value.ty.clone(), [value], move |c| {
        let since = c[0].int() - origin;
        Ok(origin + (since + since.signum() * step / 2) / step * step)
    })
}

fn own_name(expr: &Expr) -> Option<String> {
    let keyword = match expr {
        Expr::Identifier(name) => return Some(name_of(name)),
        Expr::CompoundIdentifier(parts) => return parts.last().map(name_of),
        Expr::Function(function) => return parts_of(&function.name).pop(),
        Expr::Nested(inner)
        | Expr::Cast { expr: inner, .. }
        | Expr::Collate { expr: inner, .. } => return own_name(inner),
        Expr::Case { else_result, .. } => return own_name(else_result.as_ref()?),
        Expr::CompoundFieldAccess { root, access_chain } => {
            let field = access_chain
                .iter()
                .rev()
                .find_map(|it| if let AccessExpr::Dot(field) = it { Some(field) } else { None });
            return own_name(field.unwrap_or(root));
        }
        Expr::Subquery(query) => {
            let SetExpr::Select(select) = &*query.body else { return None };
            return match select.projection.first()? {
                SelectItem::UnnamedExpr(expr) => Some(output_name(expr)),
                SelectItem::ExprWithAlias { alias, .. } => Some(name_of(alias)),
                _ => None,
            };
        }
        Expr::Exists { negated: false, .. } => "exists",
        Expr::Array(_) => "array",
        Expr::Extract { .. } => "extract",
        Expr::AtTimeZone { .. } => "timezone",
        Expr::Ceil { .. } => "ceil",
        Expr::Floor { .. } => "floor",
        Expr::Position { .. } => "position",
        Expr::Substring { shorthand: true, .. } => "substr",
        Expr::Substring { .. } => "substring",
        Expr::Trim { trim_where, .. } => trim_function(trim_where.as_ref()),
        _ => return None,
    };
    Some(keyword.into())
}

pub(super) fn trim_function(side: Option<&TrimWhereField>) -> &'static str {
    match side {
        Some(TrimWhereField::Leading) => "ltrim",
        Some(TrimWhereField::Trailing) => "rtrim",
        _ => "btrim",
    }
}

pub(super) fn output_name(expr: &Expr) -> String {
    own_name(expr).unwrap_or_else(|| match expr {
        Expr::Nested(inner) => output_name(inner),
        Expr::Case { .. } => "case".into(),
        Expr::Interval(_) => "interval".into(),
        Expr::Cast { data_type, .. } | Expr::TypedString(ast::TypedString { data_type, .. }) => {
            let name = spelling(data_type).0;
            let internal = [
                ("int", "int4"),
                ("integer", "int4"),
                ("bigint", "int8"),
                ("smallint", "int2"),
                ("boolean", "bool"),
                ("decimal", "numeric"),
                ("real", "float4"),
                ("double precision", "float8"),
            ];
            internal
                .into_iter()
                .find(|(spelled, _)| *spelled == name)
                .map_or(name, |(_, internal)| internal.into())
        }
        _ => "?column?".into(),
    })
}
