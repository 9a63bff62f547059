//! Whether the lake can follow a change of columns by itself.
//!
//! An attribute number tells a column from all others, whatever it is called. Without a rewrite of the table
//! no stored value has changed, and the rows from before a column have its missing value.

use std::collections::BTreeMap;

use waldelta_model::{ColumnDef, Mode, Oid, RowKey, Storage, TableDef, TableOptions};
use waldelta_wal_reader::Table;

use super::{may_be_rewritten, same_text};

/// What the lake must do to have a table's new columns.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ColumnChanges {
    /// By attribute number, what the stored rows get in each new column.
    pub fills: BTreeMap<i16, Option<String>>,
    /// A phrase for each change.
    pub reasons: Vec<String>,
    /// Whether it is certain that every file must be written again.
    pub rewrites: bool,
    /// Whether the old columns can hold the table's changes meanwhile, as long as those give each new
    /// column its missing value.
    pub can_wait: bool,
}

pub(crate) fn column(table: &TableDef, attnum: i16) -> Option<&ColumnDef> {
    table.columns.iter().find(|column| column.attnum == attnum)
}

fn key(table: &TableDef) -> Option<Vec<i16>> {
    let RowKey::Unique(key) = &table.key else { return None };
    Some(key.iter().map(|&position| table.columns[position].attnum).collect())
}

/// Whether anything differs that the stream's messages may show of the columns.
pub(crate) fn have_changed(old: &TableDef, new: &TableDef) -> bool {
    (&old.columns, old.last_attnum, old.dropped_columns, old.key_constraint)
        != (&new.columns, new.last_attnum, new.dropped_columns, new.key_constraint)
}

/// The new labels of each enum column that has several. One of them may have been used under another's name.
pub(crate) fn confusable_labels<'a>(old: &TableDef, new: &'a TableDef) -> Vec<&'a str> {
    let of_column = |now: &'a ColumnDef| {
        let known = column(old, now.attnum).and_then(|it| it.labels.as_deref()).unwrap_or_default();
        let added = now.labels.iter().flatten().filter(|label| !known.contains(label));
        Some(Vec::from_iter(added.map(|it| it.label.as_str()))).filter(|added| added.len() > 1)
    };
    new.columns.iter().filter_map(of_column).flatten().collect()
}

/// Why the stored values of a column that has stayed may be wrong.
fn harm(
    old: &ColumnDef,
    new: &ColumnDef,
    options: &TableOptions,
    rewritten: bool,
) -> Option<&'static str> {
    let shaping = &options.shaping;
    let treatment =
        |name| (shaping.leaves_out(name), shaping.mask.get(name), shaping.types.get(name));
    let is_widened = old.is_numeric() && old.type_oid == new.type_oid;
    let has_label = |label| new.labels.iter().flatten().any(|own| own == label);
    Some(match new {
        _ if !same_text(old.scalar_oid, new.scalar_oid) => "changed its type",
        _ if old.column_type != new.column_type && !is_widened => "changed its type",
        _ if rewritten && old.column_type != new.column_type => "changed its type",
        _ if rewritten && new.xmin != old.xmin => "was altered, and the table rewritten",
        _ if new.inner_types != old.inner_types => "has a type that was altered",
        _ if !old.labels.iter().flatten().all(has_label) => "has an enum label that was renamed",
        _ if treatment(&old.name) != treatment(&new.name) => {
            "was renamed, and the options treat its new name otherwise"
        }
        _ => return None,
    })
}

/// The leaves whose stored rows are still the source's.
fn lasting_leaves(old: &TableDef, new: &TableDef) -> Vec<Oid> {
    let leaves =
        new.partitions().iter().filter(|it| it.relfilenode != 0 && old.partitions().contains(it));
    match new.storage {
        Storage::Heap { .. } => vec![new.oid],
        Storage::Partitioned(_) => leaves.map(|leaf| leaf.oid).collect(),
    }
}

fn fill(
    old: &TableDef,
    table: &Table,
    added: &ColumnDef,
    rewritten: bool,
) -> Result<Option<String>, &'static str> {
    let mut leaves = lasting_leaves(old, &table.definition);
    // The rows of new partitions may have been taken under the old columns.
    if leaves.is_empty() {
        leaves.extend(table.missing.keys().filter(|it| it.1 == added.attnum).map(|it| it.0));
    }
    let mut values = leaves.into_iter().map(|leaf| table.missing.get(&(leaf, added.attnum)));
    let value = values.next().flatten();
    match value {
        _ if added.attnum <= old.last_attnum => Err("is now published"),
        _ if values.any(|other| other != value) => {
            Err("was added with other defaults in its partitions")
        }
        // A rewrite stores defaults in the rows, and clears the missing value.
        None if rewritten => Err("was added, and the table rewritten"),
        _ => Ok(value.cloned()),
    }
}

/// The error says why only a copy can tell the table's rows.
pub(crate) fn judge_columns(
    old: &TableDef,
    table: &Table,
    options: &TableOptions,
) -> Result<ColumnChanges, String> {
    let (new, shaping) = (&table.definition, &options.shaping);
    let rewritten = may_be_rewritten(old, new);
    let dropped = table.dropped.get(&new.oid).map_or(&[][..], Vec::as_slice);
    let mut changes = ColumnChanges { can_wait: true, ..ColumnChanges::default() };
    let said = |column: &ColumnDef, what: &str| format!("column {:?} {what}", column.name);
    for before in &old.columns {
        let (after, is_stored) = (column(new, before.attnum), !shaping.leaves_out(&before.name));
        let (what, rewrites, can_wait) = match after {
            None if !table.is_merged && dropped.iter().all(|it| it.attnum != before.attnum) => {
                return Err(said(before, "is no longer published"));
            }
            None => {
                ("was dropped", options.shaping.change_feed || new.key == RowKey::WholeRow, false)
            }
            Some(after)
                if let Some(what) = harm(before, after, options, rewritten && !table.is_merged) =>
            {
                return Err(said(before, what));
            }
            Some(after) if after.column_type != before.column_type => ("was widened", true, false),
            Some(after) if after.name != before.name => ("was renamed", true, true),
            Some(_) => continue,
        };
        let mut arranging = (shaping.partition_by.iter().map(|it| &it.column))
            .chain(shaping.dedupe.iter().flat_map(|it| it.key.iter().chain([&it.time])));
        if arranging.any(|name| *name == before.name) {
            return Err(said(before, &format!("{what}, and rows are laid out by it")));
        }
        changes.reasons.push(said(before, what));
        changes.rewrites |= rewrites && is_stored;
        changes.can_wait &= can_wait;
    }
    for added in new.columns.iter().filter(|it| column(old, it.attnum).is_none()) {
        let value = fill(old, table, added, rewritten && !table.is_merged)
            .map_err(|what| said(added, what))?;
        let is_reused = old.columns.iter().any(|it| it.name == added.name);
        // There the new column continues the old one, which a rebuild does without a copy.
        if is_reused && shaping.mode == Mode::Append {
            return Err(said(added, "was added under a name that another has had"));
        }
        changes.reasons.push(said(
            added,
            if value.is_some() { "was added with a default" } else { "was added" },
        ));
        changes.rewrites |= (value.is_some() || is_reused) && !shaping.leaves_out(&added.name);
        changes.fills.insert(added.attnum, value);
    }
    // A retained row would have its value in `_rescued`, which only a rebuild writes.
    if shaping.mode.retains() && dropped.iter().any(|it| it.attnum > old.last_attnum) {
        return Err("a column was added and dropped".into());
    }
    // Under a root's name, no message shows which key a change was made under.
    if key(old) != key(new) || old.key_constraint != new.key_constraint && table.via_root {
        return Err("its key changed".into());
    }
    Ok(changes)
}

#[cfg(test)]
mod tests {
    use waldelta_model::{ColumnType, EnumLabel, Mask};

    use super::*;
    use crate::fingerprint::samples::integer;

    #[test]
    fn a_column_keeps_its_values_only_where_the_catalog_proves_it() {
        let labels = |names: &str| {
            Some(Vec::from_iter(names.split(' ').map(|it| EnumLabel { label: it.into(), xmin: 1 })))
        };
        let old = ColumnDef { labels: labels("a b"), ..integer(1) };
        let altered = ColumnDef { xmin: 2, ..old.clone() };
        let named = |name: &str| ColumnDef { name: name.into(), ..altered.clone() };
        let widened =
            ColumnDef { scalar_oid: 20, column_type: ColumnType::Long, ..altered.clone() };
        let mut options = TableOptions::default();
        options.shaping.mask.insert("masked".into(), Mask::Null);
        let cases = [
            (old.clone(), true, true),
            (altered.clone(), false, true),
            (altered.clone(), true, false),
            (named("other"), false, true),
            (named("masked"), false, false),
            (widened, true, false),
            (ColumnDef { labels: labels("a b c d"), ..old.clone() }, false, true),
            (ColumnDef { labels: labels("a c"), ..old.clone() }, false, false),
            (ColumnDef { inner_types: "other".into(), ..old.clone() }, false, false),
        ];
        for (number, (new, is_rewritten, lasts)) in cases.into_iter().enumerate() {
            assert_eq!(harm(&old, &new, &options, is_rewritten).is_none(), lasts, "case {number}");
        }
    }
}
