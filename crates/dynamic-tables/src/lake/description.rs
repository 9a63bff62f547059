//! What SQL sees of a table. The lake has many of Postgres's types as strings, so the source's catalog must
//! say what each of those is.

use waldelta_model::{
    Column, ColumnDef, ColumnType, Mode, RESCUED, Role, RowKey, Semantics, Storage, TableDef,
    Target,
};

use crate::sql::{Descendants, Table, TableColumn};
use crate::values::{Form, Numeric, Type};

/// The table property in which a dynamic table has its columns' types in SQL.
pub(crate) const TYPES_PROPERTY: &str = "waldelta.sql.types";

fn type_of_text(column: &Column, source: Option<&ColumnDef>) -> Type {
    let Some(source) = source.filter(|_| column.mask.is_none()) else {
        let is_own = column.mask.is_some() || column.role == Role::Added;
        return if is_own { Type::Text } else { Type::Opaque };
    };
    // The option `types` has made it a string.
    if *source.column_type.scalar() != ColumnType::String
        || (source.column_type == ColumnType::String) != (column.column_type == ColumnType::String)
    {
        return Type::Text;
    }
    match source.scalar_oid {
        18 | 19 | 25 => Type::Text,
        1043 => Type::Varchar,
        1042 if (5..65_536).contains(&source.typmod) => Type::Char(source.typmod as u32 - 4),
        114 => Type::Json,
        3802 => Type::Jsonb,
        1083 => Type::Time,
        1186 => Type::Interval,
        2950 => Type::Uuid,
        _ if source.is_numeric() => Type::Numeric(Numeric::widest(0, Form::Padded)),
        _ if source.labels.is_some() => Type::Enum,
        _ => Type::Opaque,
    }
}

fn is_money(source: &ColumnDef) -> bool {
    matches!(source.column_type.scalar(), ColumnType::Money { .. })
}

fn sql_type(stored: &ColumnType, column: &Column, source: Option<&ColumnDef>) -> Type {
    match stored {
        ColumnType::Boolean => Type::Bool,
        ColumnType::Short => Type::Int2,
        ColumnType::Integer => Type::Int4,
        ColumnType::Long => Type::Int8,
        ColumnType::Float => Type::Float4,
        ColumnType::Double => Type::Float8,
        &ColumnType::Decimal { precision, scale } if source.is_some_and(is_money) => {
            Type::Numeric(Numeric { precision, scale, form: Form::Money })
        }
        &ColumnType::Decimal { precision, scale } => {
            let is_declared = source.is_some_and(|source| source.column_type.scalar() == stored);
            Type::Numeric(Numeric {
                precision,
                scale,
                form: if is_declared { Form::Fixed } else { Form::Padded },
            })
        }
        &ColumnType::Money { scale } => {
            Type::Numeric(Numeric { precision: 19, scale, form: Form::Money })
        }
        ColumnType::Date => Type::Date,
        ColumnType::Timestamp => Type::TimestampTz,
        ColumnType::TimestampNtz => Type::Timestamp,
        ColumnType::Binary => Type::Bytea,
        ColumnType::String | ColumnType::NonEmptyString => type_of_text(column, source),
        ColumnType::Array { element, .. } => sql_type(element, column, source).array(),
        ColumnType::Struct(_) => Type::Jsonb,
    }
}

fn plain(name: &str, stored_name: &str, ty: Type, is_in_star: bool) -> TableColumn {
    TableColumn {
        name: name.into(),
        stored_name: stored_name.into(),
        ty,
        has_free_scale: false,
        is_in_star,
        is_in_key: false,
    }
}

fn collated(ty: Type) -> Type {
    match ty {
        Type::Array(element) => collated(*element).array(),
        _ => Type::Collated,
    }
}

/// A replicated table. Without its `definition`, its strings can only be passed on or cast.
pub(crate) fn describe(
    target: &Target,
    columns: &[Column],
    mode: Mode,
    definition: Option<&TableDef>,
    semantics: &Semantics,
) -> Table {
    let column = |column: &Column| {
        let mut column = column.clone();
        if column.column_type == ColumnType::NonEmptyString {
            column.column_type = ColumnType::String;
        }
        let is_source =
            |it: &ColumnDef| column.role == Role::Source && it.name == column.source_name;
        let at = definition.and_then(|table| table.columns.iter().position(is_source));
        let source = definition.zip(at).map(|(table, at)| &table.columns[at]);
        let is_derived = definition.is_some() && source.is_none() && column.role == Role::Source;
        let mut ty = sql_type(&column.column_type, &column, source);
        if is_derived && ty == Type::Opaque {
            ty = Type::Text;
        }
        if column.mask.is_none() && source.is_some_and(|it| semantics.collated.contains(&it.attnum))
        {
            ty = collated(ty);
        }
        let key = definition.map(|table| &table.key).filter(|_| mode.is_mirror());
        let name = if column.role == Role::Source { &column.source_name } else { &column.name };
        TableColumn {
            has_free_scale: column.mask.is_none()
                && *column.column_type.scalar() == ColumnType::String
                && source.is_some_and(ColumnDef::is_numeric)
                && ty != Type::Text,
            is_in_key: matches!((key, at), (Some(RowKey::Unique(key)), Some(at)) if key.contains(&at)),
            ..plain(name, &column.name, ty, !is_derived)
        }
    };
    let is_partial = definition.is_some_and(|table| {
        let is_stored = |own: &&ColumnDef| {
            columns.iter().any(|it| it.role == Role::Source && it.source_name == own.name)
        };
        let in_source = table.last_attnum - table.dropped_columns;
        table.columns.iter().filter(is_stored).count() < in_source as usize
    });
    let mut columns = Vec::from_iter(columns.iter().map(column));
    if columns.iter().all(|column| column.name != RESCUED) {
        columns.push(plain(RESCUED, RESCUED, Type::Json, false));
    }
    let descendants = match definition.map(|table| &table.storage) {
        _ if semantics.has_children => Descendants::LeftOut,
        Some(Storage::Partitioned(_)) => Descendants::Included,
        _ => Descendants::None,
    };
    Table { target: target.clone(), columns, is_partial, descendants }
}

/// A dynamic table, whose `types` are those of its first columns. The others are derived partition columns.
pub(crate) fn describe_dynamic(target: &Target, columns: &[Column], types: &[Type]) -> Table {
    let column = |(at, column): (usize, &Column)| {
        let derived = || {
            Some(sql_type(&column.column_type, column, None))
                .filter(|ty| *ty != Type::Opaque)
                .unwrap_or(Type::Text)
        };
        plain(
            &column.source_name,
            &column.name,
            types.get(at).cloned().unwrap_or_else(derived),
            at < types.len(),
        )
    };
    Table {
        target: target.clone(),
        columns: columns.iter().enumerate().map(column).collect(),
        is_partial: false,
        descendants: Descendants::None,
    }
}

/// A pipe's table. Nested values are `jsonb`, and so is the text of the columns that `json` names.
pub(crate) fn describe_pipe(target: &Target, columns: &[Column], json: &[String]) -> Table {
    let column = |column: &Column| {
        let ty = match &column.column_type {
            ColumnType::Array { element, .. }
                if matches!(**element, ColumnType::Array { .. } | ColumnType::Struct(_)) =>
            {
                Type::Jsonb
            }
            _ if json.contains(&column.name) => Type::Jsonb,
            // Its strings are plain text, as those are that a mode adds.
            stored => sql_type(stored, &Column { role: Role::Added, ..column.clone() }, None),
        };
        plain(&column.name, &column.name, ty, column.origin.is_some())
    };
    let rescued = plain(RESCUED, RESCUED, Type::Json, false);
    let columns = columns.iter().map(column).chain([rescued]).collect();
    Table { target: target.clone(), columns, is_partial: false, descendants: Descendants::None }
}
