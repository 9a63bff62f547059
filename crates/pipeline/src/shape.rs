//! A target's options, applied to one table: its Delta schema, and what becomes of each row.
//!
//! Copy, stream and `verify` all pass their rows through here, before any reaches a data file.

use std::sync::Arc;

use aws_lc_rs::hmac;
use waldelta_model::{
    Binary, Cell, Column, ColumnDef, ColumnType, Dedupe, Mask, Oid, Origin, PartitionBy,
    Partitioning, Role, RowKey, Shaping, TableDef, TableLayout, TableOptions, TableSchema,
    TypeOverride, Window, column_names,
};
use waldelta_state::Hidden;
use waldelta_wal_reader::pgoutput::ChangeKind;
use waldelta_writer::{Changes, Reshaping};

use crate::filter::Filter;

const NUMERIC: Oid = 1700;

/// The secret of the `hash` mask.
#[derive(Clone)]
pub struct MaskKey(hmac::Key);

impl MaskKey {
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    pub(crate) fn hash(&self, text: &[u8]) -> [u8; 64] {
        let tag = hmac::sign(&self.0, text);
        std::array::from_fn(|digit| {
            b"0123456789abcdef"[usize::from(tag.as_ref()[digit / 2] >> (4 - digit % 2 * 4) & 15)]
        })
    }

    /// As a hashed column's metadata has it.
    pub(crate) fn mask(&self) -> String {
        format!("hash {}", self.name())
    }

    /// Tells keys apart. No text value has a zero byte, so this is no value's hash.
    pub fn name(&self) -> String {
        String::from_utf8_lossy(&self.hash(b"\0")[..16]).into_owned()
    }
}

#[derive(Clone)]
pub(crate) struct Shape {
    pub(crate) schema: Arc<TableSchema>,
    filter: Option<Filter>,
    /// For each of the target's columns, the source's position and its mask. None if they are the same.
    sources: Option<Vec<(usize, Option<Mask>)>>,
    mask_key: Option<MaskKey>,
}

/// One row change, with cells in the order of the source table's columns.
pub(crate) struct RowChange<'a, 'c> {
    pub(crate) kind: ChangeKind,
    /// Empty if it was not sent.
    pub(crate) old: &'a [Cell<'c>],
    /// Whether `old` has more than the key.
    pub(crate) old_is_whole: bool,
    pub(crate) new: &'a mut [Cell<'c>],
}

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
    let is_number = is_integer || column.scalar_oid == NUMERIC;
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

fn position(table: &TableDef, option: &str, name: &str) -> Result<usize, String> {
    let found = table.columns.iter().position(|column| column.name == name);
    found.ok_or_else(|| format!("`{option}` names the column {name:?}, which the table does not have. Correct the option"))
}

fn is_key(table: &TableDef, column: usize) -> bool {
    matches!(&table.key, RowKey::Unique(key) if key.contains(&column))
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
            (_, Some(&wanted)) => overridden(source, wanted, is_key(table, position))?,
            (_, None) => source.column_type.clone(),
        };
        let mask = mask.map(|mask| match mask {
            Mask::Hash => format!("hash {}", shaping.mask_key.as_deref().unwrap_or_default()),
            Mask::Null => "null".into(),
        });
        let origin =
            shaping.mode.retains().then_some(Origin { table: table.oid, attnum: source.attnum });
        columns.push((
            position,
            Column {
                name,
                source_name: source.name.clone(),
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

fn find(columns: &[Column], option: &str, name: &str) -> Result<usize, String> {
    let found = columns.iter().rposition(|column| column.source_name == name);
    found.ok_or_else(|| format!("`{option}` names the column {name:?}, which the target does not have. Correct the option"))
}

fn window(columns: &[Column], dedupe: &Dedupe) -> Result<Window, String> {
    let find = |name: &String| match find(columns, "dedupe", name)? {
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

fn layout(columns: &mut [Column], options: &TableOptions) -> Result<TableLayout, String> {
    use ColumnType::{
        Boolean, Date, Integer, Long, NonEmptyString, Short, Timestamp, TimestampNtz,
    };

    let mut partition_by: Vec<Partitioning> = Vec::new();
    for PartitionBy { column: source_name, unit } in &options.shaping.partition_by {
        let column = find(columns, "partition_by", source_name)?;
        let name = match (&columns[column].column_type, unit) {
            (Date | Timestamp | TimestampNtz, Some(unit)) => {
                format!("{}_{}", columns[column].name, format!("{unit:?}").to_lowercase())
            }
            (Boolean | Short | Integer | Long | Date | NonEmptyString, None) => {
                columns[column].name.clone()
            }
            (ColumnType::String, None) => {
                columns[column].column_type = NonEmptyString;
                columns[column].name.clone()
            }
            _ => {
                return Err(format!(
                    "`partition_by` cannot use {source_name:?} so. It takes strings, integers, booleans and dates, and \
                     year(), month(), day() or hour() of a date or timestamp"
                ));
            }
        };
        let is_taken = unit.is_some()
            && columns.iter().any(|column| column.name.to_lowercase() == name.to_lowercase());
        if is_taken || partition_by.iter().any(|earlier| earlier.name == name) {
            return Err(format!("`partition_by` would give the target the column {name:?} twice"));
        }
        partition_by.push(Partitioning { name, column, unit: *unit });
    }
    if partition_by.iter().filter(|partitioning| partitioning.unit.is_none()).count()
        == columns.len()
    {
        return Err("`partition_by` and `exclude_columns` must leave at least one column for the data files".into());
    }
    let cluster_by = options
        .cluster_by
        .iter()
        .map(|name| find(columns, "cluster_by", name))
        .collect::<Result<_, _>>()?;
    let Shaping { copy_on_write, change_feed, mode, .. } = options.shaping;
    // Rows that are hardly ever removed are not worth shutting out the readers that lack deletion vectors.
    let copy_on_write = copy_on_write || mode.only_grows();
    Ok(TableLayout { partition_by, cluster_by, copy_on_write, change_feed })
}

/// The columns that the options hide, for the next look. Options go by name, so they would let a
/// hidden column's text out if it were renamed and another took its name: that is an error.
pub(crate) fn hidden_columns(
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

impl Shape {
    /// The error says which option does not fit the table.
    pub(crate) fn new(
        table: &TableDef,
        options: &TableOptions,
        mask_key: Option<&MaskKey>,
    ) -> Result<Self, String> {
        let shaping = &options.shaping;
        let (positions, mut columns): (Vec<_>, Vec<_>) =
            columns(table, shaping)?.into_iter().unzip();
        let key = match &table.key {
            RowKey::Unique(_) => RowKey::Unique(
                (0..positions.len()).filter(|&n| is_key(table, positions[n])).collect(),
            ),
            RowKey::WholeRow => RowKey::WholeRow,
        };
        let window = shaping.dedupe.as_ref().map(|dedupe| window(&columns, dedupe)).transpose()?;
        columns.extend(shaping.mode.added_columns(shaping.sync_columns));
        let layout = layout(&mut columns, options)?;
        let filter =
            shaping.filter.as_ref().map(|text| Filter::parse(text, &table.columns)).transpose()?;
        let with_mask = |&position: &usize| {
            (position, shaping.mask.get(&table.columns[position].name).copied())
        };
        let hides_any = table.columns.iter().any(|column| shaping.hides(&column.name));
        let sources = hides_any.then(|| positions.iter().map(with_mask).collect());
        Ok(Self {
            schema: TableSchema { columns, key, layout, mode: shaping.mode, window }.into(),
            filter,
            sources,
            mask_key: mask_key.cloned(),
        })
    }

    /// The same, for the source's columns alone.
    pub(crate) fn plain(&self) -> Self {
        Self { schema: self.schema.plain().into(), ..self.clone() }
    }

    /// The same, for rows of a table that is `width` wide, followed by the dropped columns of `stored`.
    pub(crate) fn with_dropped(&self, stored: Arc<TableSchema>, width: usize) -> Self {
        let own = self
            .sources
            .clone()
            .unwrap_or_else(|| (0..width).map(|source| (source, None)).collect());
        let added = stored.columns_that_are(Role::Added).map(|_| (usize::MAX, None));
        let own_hash = self.mask_key.as_ref().map(MaskKey::mask);
        let mask = |column: &Column| {
            column
                .mask
                .as_ref()
                .map(|_| if column.mask == own_hash { Mask::Hash } else { Mask::Null })
        };
        let dropped = (width..).zip(stored.columns_that_are(Role::Dropped).map(mask));
        Self {
            sources: Some(own.into_iter().chain(added).chain(dropped).collect()),
            schema: stored,
            ..self.clone()
        }
    }

    /// What rewriting retained rows must know.
    pub(crate) fn reshaping(
        &self,
        table: &TableDef,
        shaping: &Shaping,
        before: Option<&Shaping>,
    ) -> Reshaping {
        let left_out = table.columns.iter().filter(|column| shaping.leaves_out(&column.name));
        Reshaping {
            hides_any: shaping.hides_any(),
            is_newly_listed: !shaping.columns.is_empty()
                && before.is_some_and(|before| before.columns.is_empty()),
            own_types: table
                .columns
                .iter()
                .map(|column| (column.name.clone(), column.column_type.clone()))
                .collect(),
            left_out: left_out
                .map(|column| {
                    (Origin { table: table.oid, attnum: column.attnum }, column.name.clone())
                })
                .collect(),
            hash: self.mask_key.clone().map(|key| Box::new(move |text: &[u8]| key.hash(text)) as _),
        }
    }

    /// The columns' binary forms, if all have one and no option needs their text.
    pub(crate) fn binary_forms(&self, table: &TableDef) -> Option<Vec<Binary>> {
        let form = |(source, stored): (&ColumnDef, &Column)| {
            Binary::of(source).filter(|_| {
                stored.column_type == source.column_type
                    || stored.column_type == ColumnType::NonEmptyString
                        && source.column_type == ColumnType::String
            })
        };
        let forms: Option<_> = table.columns.iter().zip(&self.schema.columns).map(form).collect();
        forms.filter(|_| self.filter.is_none() && self.sources.is_none())
    }

    /// For a row that has all its values.
    pub(crate) fn admits(&self, row: &[Cell<'_>]) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.admits(row) == Some(true))
    }

    /// Calls `with` on the row as the target has it.
    pub(crate) fn project<T>(&self, row: &[Cell<'_>], with: impl FnOnce(&[Cell<'_>]) -> T) -> T {
        let Some(sources) = self.sources.as_ref().filter(|_| !row.is_empty()) else {
            return with(row);
        };
        let cell = |source: usize| row.get(source).copied().unwrap_or(Cell::Null);
        let hash =
            |&(source, mask): &(usize, Option<Mask>)| match (mask, cell(source), &self.mask_key) {
                (Some(Mask::Hash), Cell::Text(text), Some(key)) => Some(key.hash(text)),
                _ => None,
            };
        let hashes: Vec<_> = sources.iter().map(hash).collect();
        let masked = sources.iter().zip(&hashes).map(|(&(source, mask), hash)| {
            match (mask, cell(source), hash) {
                (_, _, Some(hash)) => Cell::Text(hash),
                (None, cell, _) | (Some(Mask::Hash), cell @ Cell::Unchanged, _) => cell,
                (Some(_), ..) => Cell::Null,
            }
        });
        with(&masked.collect::<Vec<_>>())
    }

    /// With `again`, the table may have had this change and later ones already.
    pub(crate) fn apply(&self, change: RowChange<'_, '_>, again: bool, changes: &mut Changes) {
        let RowChange { kind, old, old_is_whole, new } = change;
        let (mut had_old, mut has_new) = (kind != ChangeKind::Insert, kind != ChangeKind::Delete);
        if self.filter.is_some() || again {
            for (cell, sent) in new
                .iter_mut()
                .zip(old)
                .filter(|(cell, sent)| **cell == Cell::Unchanged && **sent != Cell::Null)
            {
                *cell = *sent;
            }
        }
        if let Some(filter) = &self.filter {
            match filter.admits(new).filter(|_| has_new) {
                None if has_new => return changes.mark_incomplete(),
                admitted => has_new = admitted == Some(true),
            }
            if had_old && old_is_whole {
                had_old = self.admits(old);
            } else if had_old {
                changes.tolerate_absent_rows();
            }
        }
        if had_old && !old_is_whole {
            changes.forgo_old_rows();
        }
        self.project(old, |old| {
            self.project(new, |new| {
                let old = Some(old).filter(|old| !old.is_empty());
                match (had_old, has_new) {
                    (false, false) => {}
                    (true, false) => match old {
                        Some(old) => changes.delete(old),
                        None => changes.delete(&key_alone(new, changes.key_columns())),
                    },
                    (_, true) if again => self.upsert(old.filter(|_| had_old), new, changes),
                    (true, true) => changes.update(old, new),
                    (false, true) => changes.insert(new),
                }
            });
        });
    }

    /// Unchanged values can be taken from the stored row only if the key stayed: another row may
    /// have had the old key since.
    fn upsert(&self, old: Option<&[Cell<'_>]>, new: &[Cell<'_>], changes: &mut Changes) {
        let moved = |old: &&[Cell<'_>]| {
            self.schema.key_columns().iter().any(|&column| old.get(column) != new.get(column))
        };
        if let Some(old) = old.filter(moved) {
            changes.delete(old);
            if new.contains(&Cell::Unchanged) {
                changes.mark_incomplete();
            }
        }
        changes.update(None, new);
    }
}

/// A changelog must not show the values with which a row left the filter.
fn key_alone<'c>(row: &[Cell<'c>], key: &[usize]) -> Vec<Cell<'c>> {
    row.iter()
        .enumerate()
        .map(|(column, &cell)| if key.contains(&column) { cell } else { Cell::Null })
        .collect()
}
