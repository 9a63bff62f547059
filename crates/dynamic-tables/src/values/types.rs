//! The types of SQL, and which of them become which others without a cast.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, TimeUnit};
use serde::{Deserialize, Serialize};

/// How a decimal relates to the `numeric` that Postgres would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Form {
    /// It has the same value, and as many decimal places.
    Fixed,
    /// It has the same value, and may have more trailing zeros.
    Padded,
    /// It is `money`, whose products and quotients Postgres rounds by other rules.
    Money,
    /// It comes from a quotient, which Postgres rounds at another place.
    Rounded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Numeric {
    pub(crate) precision: u8,
    pub(crate) scale: u8,
    pub(crate) form: Form,
}

impl Numeric {
    pub(crate) const DIGITS: u8 = 38;

    pub(crate) fn new(whole_digits: u8, scale: u8, form: Form) -> Self {
        Self { precision: whole_digits.saturating_add(scale).clamp(1, Self::DIGITS), scale, form }
    }

    pub(crate) fn widest(scale: u8, form: Form) -> Self {
        Self::new(Self::DIGITS, scale, form)
    }

    pub(crate) fn whole_digits(self) -> u8 {
        self.precision - self.scale
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Type {
    /// A quoted literal or NULL, which takes the type that its place calls for.
    Unknown,
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric(Numeric),
    Text,
    Varchar,
    /// Values keep their padding.
    Char(u32),
    Bytea,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
    Uuid,
    Json,
    Jsonb,
    /// The lake has its labels, and not their order.
    Enum,
    /// The lake has its text, and not its rules for equality or order.
    Opaque,
    /// Text under a collation by which different bytes can be equal. A cast would keep that collation.
    Collated,
    Array(Box<Type>),
}

impl Type {
    /// How values are held while a query runs. Times are in UTC.
    pub(crate) fn arrow(&self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int2 => DataType::Int16,
            Self::Int4 => DataType::Int32,
            Self::Int8 | Self::Time => DataType::Int64,
            Self::Float4 => DataType::Float32,
            Self::Float8 => DataType::Float64,
            Self::Numeric(numeric) => DataType::Decimal128(Numeric::DIGITS, numeric.scale as i8),
            Self::Bytea | Self::Interval => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp | Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Array(element) => {
                DataType::List(Arc::new(Field::new_list_field(element.arrow(), true)))
            }
            _ => DataType::Utf8,
        }
    }

    pub(crate) fn array(self) -> Self {
        Self::Array(self.into())
    }

    pub(crate) fn is_integer(&self) -> bool {
        matches!(self, Self::Int2 | Self::Int4 | Self::Int8)
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self, Self::Float4 | Self::Float8)
    }

    pub(crate) fn is_number(&self) -> bool {
        self.is_float() || self.exact().is_some()
    }

    pub(crate) fn is_text(&self) -> bool {
        matches!(self, Self::Text | Self::Varchar | Self::Char(_))
    }

    pub(crate) fn is_moment(&self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::TimestampTz)
    }

    /// The decimal that holds every value of an integer or numeric type.
    pub(crate) fn exact(&self) -> Option<Numeric> {
        match self {
            Self::Int2 => Some(Numeric::new(5, 0, Form::Fixed)),
            Self::Int4 => Some(Numeric::new(10, 0, Form::Fixed)),
            Self::Int8 => Some(Numeric::new(19, 0, Form::Fixed)),
            Self::Numeric(numeric) => Some(*numeric),
            _ => None,
        }
    }

    pub(crate) fn scale(&self) -> u8 {
        self.exact().map_or(0, |numeric| numeric.scale)
    }

    /// Whether equal values can be told from others as Postgres would.
    pub(crate) fn has_equality(&self) -> bool {
        match self {
            Self::Json | Self::Jsonb | Self::Opaque | Self::Collated => false,
            Self::Array(element) => element.is_equal_by_bytes(),
            _ => true,
        }
    }

    /// Whether equal values have equal bytes. A float can be -0, and a day equals 24 hours.
    pub(crate) fn is_equal_by_bytes(&self) -> bool {
        self.has_equality() && !self.is_float() && *self != Self::Interval
    }

    pub(crate) fn has_order(&self) -> bool {
        match self {
            Self::Array(element) => self.has_equality() && element.has_order(),
            _ => self.has_equality() && *self != Self::Enum,
        }
    }

    /// Within one category, a type becomes any of a higher rank.
    fn rank(&self) -> Option<(u8, u8)> {
        Some(match self {
            Self::Int2 => (0, 0),
            Self::Int4 => (0, 1),
            Self::Int8 => (0, 2),
            Self::Numeric(_) => (0, 3),
            Self::Float4 => (0, 4),
            Self::Float8 => (0, 5),
            Self::Date => (1, 0),
            Self::Timestamp => (1, 1),
            Self::TimestampTz => (1, 2),
            Self::Char(_) => (2, 0),
            Self::Varchar => (2, 1),
            Self::Text => (2, 2),
            _ => return None,
        })
    }

    /// The type that both become in `CASE`, `UNION` and the like.
    pub(crate) fn common(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            _ if self == other => return Some(self.clone()),
            (Self::Unknown, known) | (known, Self::Unknown) => return Some(known.clone()),
            (Self::Array(one), Self::Array(two)) => return Some(one.common(two)?.array()),
            _ => {}
        }
        let (one, two) = self.rank().zip(other.rank()).filter(|(one, two)| one.0 == two.0)?;
        match (if one < two { other } else { self }, self.exact().zip(other.exact())) {
            (Self::Numeric(_), Some((one, two))) => {
                let padding = if one.scale == two.scale { Form::Fixed } else { Form::Padded };
                let whole_digits = one.whole_digits().max(two.whole_digits());
                let form = padding.max(one.form).max(two.form);
                Some(Self::Numeric(Numeric::new(whole_digits, one.scale.max(two.scale), form)))
            }
            // Postgres would keep each value's own padding.
            (Self::Char(_), _) => None,
            (higher, _) => Some(higher.clone()),
        }
    }

    /// Whether a function that takes `wanted` takes this type too.
    pub(crate) fn becomes(&self, wanted: &Self) -> bool {
        self.common(wanted).as_ref() == Some(wanted)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unknown => "unknown",
            Self::Bool => "boolean",
            Self::Int2 => "smallint",
            Self::Int4 => "integer",
            Self::Int8 => "bigint",
            Self::Float4 => "real",
            Self::Float8 => "double precision",
            Self::Numeric(_) => "numeric",
            Self::Text => "text",
            Self::Varchar => "character varying",
            Self::Char(length) => return write!(f, "character({length})"),
            Self::Bytea => "bytea",
            Self::Date => "date",
            Self::Time => "time",
            Self::Timestamp => "timestamp",
            Self::TimestampTz => "timestamp with time zone",
            Self::Interval => "interval",
            Self::Uuid => "uuid",
            Self::Json => "json",
            Self::Jsonb => "jsonb",
            Self::Enum => "an enum",
            Self::Opaque => "a type that the lake has only as text",
            Self::Collated => "text with a nondeterministic collation",
            Self::Array(element) => return write!(f, "{element}[]"),
        })
    }
}
