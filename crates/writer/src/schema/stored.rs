//! Adds what only the table knows of its columns to the source's schema.

use std::sync::Arc;

use waldelta_model::{Column, RESCUED, Role, TableSchema};

use crate::error::WriterError;

/// Whether Delta would take `name` for one that the table has.
fn is_taken(schema: &TableSchema, name: &str) -> bool {
    let names =
        schema.columns.iter().cloned().chain(schema.derived_columns()).map(|column| column.name);
    names.chain([RESCUED.to_owned()]).any(|taken| taken.to_lowercase() == name.to_lowercase())
}

/// Adds a dropped column, under another name if its own is taken.
pub(super) fn push_dropped(schema: &mut TableSchema, mut dropped: Column) {
    while is_taken(schema, &dropped.name) {
        dropped.former_name.get_or_insert_with(|| dropped.source_name.clone());
        dropped.name += "_dropped";
        dropped.source_name = dropped.name.clone();
    }
    schema.columns.push(dropped);
}

/// `schema`, with the dropped columns of `stored`, and the forms that its columns have in older rows.
pub(crate) fn with_stored(
    schema: &TableSchema,
    stored: &[Column],
    has_rows: bool,
) -> Result<Arc<TableSchema>, WriterError> {
    let mut all = schema.clone();
    for column in
        all.columns.iter_mut().filter(|column| column.role == Role::Source && schema.mode.retains())
    {
        match stored.iter().find(|stored| stored.name == column.name) {
            Some(stored) => column.earlier_forms.clone_from(&stored.earlier_forms),
            None => column.earlier_forms.extend(has_rows.then(|| Column::ABSENT.into())),
        }
    }
    for column in stored.iter().filter(|column| column.role == Role::Dropped) {
        if is_taken(schema, &column.name) {
            return Err(WriterError::Altered {
                reason: format!("a new column has the name of the dropped {:?}", column.name),
            });
        }
        all.columns.push(column.clone());
    }
    Ok(all.into())
}

/// Whether an `append` table's rows can be told by their key.
pub(crate) fn has_comparable_keys(schema: &TableSchema) -> bool {
    let Some(window) = &schema.window else { return schema.has_steady_key() };
    window.key.iter().all(|&column| schema.columns[column].earlier_forms.is_empty())
        && !schema.columns[window.time].earlier_forms.contains(Column::ABSENT)
}
