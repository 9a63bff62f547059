use crate::ColumnDef;

/// A built-in type whose binary form says exactly what its text does, and costs the server less.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// The binary form is the text.
    Text,
    Jsonb,
    Uuid,
    Bytes,
    Boolean,
    /// Of 2, 4 or 8 bytes.
    Integer,
    /// Of 4 or 8 bytes.
    Float,
    Numeric,
    Date,
    Timestamp {
        has_zone: bool,
    },
}

impl Binary {
    pub fn of(column: &ColumnDef) -> Option<Self> {
        Some(match column.type_oid {
            _ if column.labels.is_some() => Self::Text,
            // text, json, character, character varying
            25 | 114 | 1042 | 1043 => Self::Text,
            3802 => Self::Jsonb,
            2950 => Self::Uuid,
            17 => Self::Bytes,
            16 => Self::Boolean,
            20 | 21 | 23 => Self::Integer,
            700 | 701 => Self::Float,
            1700 => Self::Numeric,
            1082 => Self::Date,
            1114 | 1184 => Self::Timestamp { has_zone: column.type_oid == 1184 },
            _ => return None,
        })
    }
}
