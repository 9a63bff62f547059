//! The bounds of `resync --range`.

use waldelta_model::{Mode, RowKey, TableDef, quote_identifier, quote_literal};
use waldelta_state::ColumnRange;
use waldelta_writer::RangeBackfill;

use crate::transform::{Kind, Shape};

/// The range for the lake's side, and as SQL for the source's. The error says why it cannot be used.
pub fn range_of(
    table: &TableDef,
    shape: &Shape,
    range: &ColumnRange,
) -> Result<(RangeBackfill, String), String> {
    use waldelta_model::ColumnType::{
        Date, Decimal, Integer, Long, Short, Timestamp, TimestampNtz,
    };
    if !matches!(shape.schema.mode, Mode::Mirror | Mode::Append) {
        return Err("--range is for mirrors without soft_delete, and for append. A resync of all of it keeps what it holds".into());
    }
    if table.key == RowKey::WholeRow {
        return Err("--range needs a table with a key. Resync all of it".into());
    }
    let stored = shape
        .schema
        .source_columns()
        .iter()
        .find(|column| column.source_name == range.column && column.mask.is_none());
    let stored = stored.filter(|c| {
        matches!(
            c.column_type,
            Short | Integer | Long | Decimal { .. } | Date | Timestamp | TimestampNtz
        )
    });
    let kind = table.columns.iter().find(|column| column.name == range.column).and_then(Kind::of);
    let Some((stored, kind)) = stored.zip(kind) else {
        return Err(format!(
            "--range needs an integer, decimal, date or timestamp column, and the target has no such column {:?}",
            range.column
        ));
    };
    let unfit = || format!("a bound of --range is not a value that {:?} can hold", range.column);
    let normal = |bound: &Option<String>| {
        bound.as_ref().map(|text| kind.normalize(text).ok_or_else(unfit)).transpose()
    };
    let (from, to) = (normal(&range.from)?, normal(&range.to)?);
    let backfill = RangeBackfill::new(stored, from.as_deref(), to.as_deref()).ok_or_else(unfit)?;
    let (column, cast) =
        (quote_identifier(&range.column), if kind == Kind::Exact { "::numeric" } else { "" });
    let bounds = [(">=", from), ("<", to)].into_iter();
    let bounds = bounds.filter_map(|(operator, bound)| {
        Some(format!(" AND {column} {operator} {}{cast}", quote_literal(&bound?)))
    });
    Ok((backfill, format!("{column} IS NOT NULL{}", bounds.collect::<String>())))
}
