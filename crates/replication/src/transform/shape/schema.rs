//! The Delta schema that a target's options give a table, or why they do not fit it.

use std::collections::BTreeMap;

use waldelta_model::{
    Column, ColumnDef, ColumnType, Dedupe, Mask, Origin, Role, RowKey, Shaping, TableDef,
    TableOptions, TableSchema, TypeOverride, Window, column_names, find_column, layout_of,
};
use waldelta_state::Hidden;
use waldelta_wal_reader::MERGED;

fn with_scalar(column_type: &ColumnType, scalar: ColumnType) -> ColumnType {
    match column_type {
        ColumnType::Array { element, delimiter } => ColumnType::Array {
            element: with_scalar(element, scalar).into(),
            delimiter: *delimiter,
        },
        _ => scalar,
    }
}

fn overridden(
    column: &ColumnDef,
    wanted: TypeOverride,
    is_key: bool,
) -> Result<ColumnType, String> {
    use ColumnType::{Integer, Long, Short, Timestamp, TimestampNtz};
    let natural = column.column_type.scalar();
    let is_integer = matches!(natural, Short | Integer | Long);
    let is_number = is_integer || column.is_numeric();
    let refused = |why: &str| {
        Err(format!("`types` cannot make column {:?} {}: {why}", column.name, String::from(wanted)))
    };
    let scalar = match wanted {
        TypeOverride::String => return Ok(ColumnType::String),
        TypeOverride::Timestamp if matches!(natural, Timestamp | TimestampNtz) => Timestamp,
        TypeOverride::Timestamp => return refused("it is not a timestamp"),
        _ if !is_number => return refused("it is neither an integer nor a numeric"),
        TypeOverride::Decimal { precision, scale } => ColumnType::Decimal { precision, scale },
        TypeOverride::Long if is_integer || !is_key => Long,
        TypeOverride::Double if !is_key => ColumnType::Double,
        TypeOverride::Long | TypeOverride::Double => {
            return refused("it is part of the key, which must stay exact");
        }
    };
    Ok(with_scalar(&column.column_type, scalar))
}

/// Whether rounding could make `dedupe` take two rows for one.
fn merges_keys(column: &ColumnDef, wanted: TypeOverride, shaping: &Shaping) -> bool {
    let is_exact = matches!(column.column_type.scalar(), ColumnType::Short | ColumnType::Integer);
    wanted == TypeOverride::Double
        && !is_exact
        && shaping.dedupe.as_ref().is_some_and(|dedupe| dedupe.key.contains(&column.name))
}

/// The type of a column that `types` does not name. `numeric` is for many tables at once, so it passes
/// over the columns that it would not suit: a key that it would round, and a partition column.
pub(crate) fn by_default(column: &ColumnDef, shaping: &Shaping, is_key: bool) -> ColumnType {
    let is_partition = shaping.partition_by.iter().any(|partition| partition.column == column.name);
    let wanted = shaping.numeric.filter(|&wanted| {
        wanted != TypeOverride::String
            && !merges_keys(column, wanted, shaping)
            && column.is_numeric_without_precision()
            && !is_partition
    });
    let changed = wanted.and_then(|wanted| overridden(column, wanted, is_key).ok());
    changed.unwrap_or_else(|| column.column_type.clone())
}

fn position(table: &TableDef, option: &str, name: &str) -> Result<usize, String> {
    let found = table.columns.iter().position(|column| column.name == name);
    found.ok_or_else(|| format!("`{option}` names the column {name:?}, which the table does not have. Correct the option"))
}

pub(crate) fn is_key(table: &TableDef, column: usize) -> bool {
    matches!(&table.key, RowKey::Unique(key) if key.contains(&column))
}

/// A merged table's columns are numbered anew if its record is lost, so there the name is part of it.
pub(crate) fn origin(table: &TableDef, column: &ColumnDef) -> Origin {
    let oid = if table.oid == MERGED { crc32fast::hash(column.name.as_bytes()) } else { table.oid };
    Origin { table: oid, attnum: column.attnum }
}

/// The source's columns that the target has. Overrides for columns that the table lacks are passed over.
fn columns(table: &TableDef, shaping: &Shaping) -> Result<Vec<(usize, Column)>, String> {
    let named = (shaping.columns.iter().map(|name| ("columns", name)))
        .chain(shaping.exclude_columns.iter().map(|name| ("exclude_columns", name)))
        .chain(shaping.mask.keys().map(|name| ("mask", name)));
    for (option, name) in named {
        position(table, option, name)?;
    }
    let mut columns = Vec::new();
    let names = column_names(
        table.columns.iter().map(|column| column.name.as_str()),
        &shaping.mode.added_columns(shaping.sync_columns),
    );
    for (position, (source, name)) in table.columns.iter().zip(names).enumerate() {
        let (mask, is_left_out) =
            (shaping.mask.get(&source.name), shaping.leaves_out(&source.name));
        if is_key(table, position) && (is_left_out || mask == Some(&Mask::Null)) {
            return Err(format!(
                "column {:?} is part of the key, and can be hidden only by the mask \"hash\"",
                source.name
            ));
        }
        let column_type = match (mask, shaping.types.get(&source.name)) {
            _ if is_left_out => continue,
            (Some(Mask::Hash), Some(_)) => {
                return Err(format!(
                    "column {:?} has both `types` and a hash, which is a string",
                    source.name
                ));
            }
            (Some(Mask::Hash), None) => ColumnType::String,
            (_, Some(&wanted)) => overridden(
                source,
                wanted,
                is_key(table, position) || merges_keys(source, wanted, shaping),
            )?,
            (_, None) => by_default(source, shaping, is_key(table, position)),
        };
        let mask = mask.map(|mask| match mask {
            Mask::Hash => format!("hash {}", shaping.mask_key.as_deref().unwrap_or_default()),
            Mask::Null => "null".into(),
        });
        let origin = Some(origin(table, source));
        columns.push((
            position,
            Column {
                name,
                source_name: source.name.clone(),
                former_name: None,
                column_type,
                mask,
                role: Role::Source,
                origin,
                earlier_forms: Default::default(),
            },
        ));
    }
    Ok(columns)
}

fn window(columns: &[Column], dedupe: &Dedupe) -> Result<Window, String> {
    let find = |name: &String| match find_column(columns, "dedupe", name)? {
        position if columns[position].mask.as_deref() == Some("null") => {
            Err(format!("`dedupe` cannot go by {name:?}, which is masked with NULL"))
        }
        position => Ok(position),
    };
    let (key, time) = (dedupe.key.iter().map(find).collect::<Result<_, _>>()?, find(&dedupe.time)?);
    if !matches!(
        columns[time].column_type,
        ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampNtz
    ) {
        return Err(format!(
            "the `time` of `dedupe` must be a date or a timestamp, and {:?} is neither",
            dedupe.time
        ));
    }
    Ok(Window { key, time, lookback: dedupe.lookback_ms as i64 * 1000 })
}

/// The columns that the options hide, for the next look. Options go by name, so they would let a
/// hidden column's text out if it were renamed and another took its name: that is an error.
pub fn hidden_columns(
    table: &TableDef,
    shaping: &Shaping,
    before: Option<&Hidden>,
) -> Result<Option<Hidden>, String> {
    let (hidden, shown): (Vec<_>, Vec<_>) =
        table.columns.iter().partition(|column| shaping.hides(&column.name));
    for column in shown {
        let was = before
            .filter(|before| before.table == table.oid)
            .and_then(|before| before.columns.get(&column.attnum));
        if let Some(was) = was.filter(|was| shaping.hides(was)) {
            return Err(format!(
                "the hidden column {was:?} has been renamed to {:?}, which the options do not hide. Hide that too, or run \
                 `waldelta resync` to let it through",
                column.name
            ));
        }
    }
    let columns = hidden.iter().map(|column| (column.attnum, column.name.clone())).collect();
    Ok((!hidden.is_empty()).then_some(Hidden { table: table.oid, columns }))
}

/// By each column's name in `before`, whether the options hide it, under whatever name it has now.
pub(crate) fn now_hidden(
    before: Option<&TableDef>,
    table: &TableDef,
    shaping: &Shaping,
) -> BTreeMap<String, bool> {
    let verdict = |old: &ColumnDef| {
        let now = table.columns.iter().find(|new| new.attnum == old.attnum);
        (old.name.clone(), shaping.hides(&now.unwrap_or(old).name))
    };
    let columns = before.filter(|before| before.oid == table.oid).map_or(&[][..], |it| &it.columns);
    columns.iter().map(verdict).collect()
}

/// Also returns the source's position of each column that is the source's.
pub(super) fn schema(
    table: &TableDef,
    options: &TableOptions,
) -> Result<(TableSchema, Vec<usize>), String> {
    let shaping = &options.shaping;
    let (positions, mut columns): (Vec<_>, Vec<_>) = columns(table, shaping)?.into_iter().unzip();
    let key = match &table.key {
        RowKey::Unique(_) => {
            RowKey::Unique((0..positions.len()).filter(|&n| is_key(table, positions[n])).collect())
        }
        RowKey::WholeRow => RowKey::WholeRow,
    };
    let window = shaping.dedupe.as_ref().map(|dedupe| window(&columns, dedupe)).transpose()?;
    columns.extend(shaping.mode.added_columns(shaping.sync_columns));
    let layout = layout_of(&mut columns, options)?;
    Ok((TableSchema { columns, key, layout, mode: shaping.mode, window }, positions))
}
