//! What a difference between two readings of a table's catalog entry calls for.
//!
//! Any number of steps may lie between the two, and the stream may be anywhere among them. A change
//! is applied in place only if no sequence of steps with this outcome can have changed a stored row.
//!
//! [`compare`] says whether the target can simply go on. Where it cannot, `columns` and `parts` say whether a
//! migration can spare it a rebuild.

mod columns;
mod parts;
#[cfg(test)]
pub(crate) mod samples;

use std::collections::BTreeSet;

use waldelta_model::{ColumnDef, Mode, Oid, Partition, Storage, TableDef};
use waldelta_wal_reader::Table;

pub use self::columns::ColumnChanges;
pub(crate) use self::columns::{column, confusable_labels, have_changed, judge_columns};
pub(crate) use self::parts::{
    PartChanges, ancestry, bounds_match, departures, is_under_default, judge_parts, partition,
    region, to_read,
};

/// Lower OIDs are Postgres's own.
pub(crate) const FIRST_USER_OID: Oid = 16384;
const TEXT: Oid = 25;
const VARCHAR: Oid = 1043;
const PADDED: Oid = 1042;
/// The integers, and numeric.
const NUMBERS: [Oid; 4] = [20, 21, 23, 1700];

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Stored rows are right, provided that each added partition was empty when it joined, and but
    /// for the rows of the removed ones.
    InPlace { added: Vec<Oid>, removed: BTreeSet<Oid> },
    /// DDL may have changed stored rows.
    Altered(String),
    /// The table is the same, but changes may not have been published.
    Unpublished,
}

/// Whether a value has the same text under both types.
pub(crate) fn same_text(a: Oid, b: Oid) -> bool {
    a == b || [a, b].iter().all(|oid| [TEXT, VARCHAR].contains(oid))
}

/// Whether a value that went from the one column to the other by a plain cast has the same text.
pub(crate) fn keeps_text(old: &ColumnDef, new: &ColumnDef) -> bool {
    let (old, new) = (old.scalar_oid, new.scalar_oid);
    old == new
        || NUMBERS.contains(&old) && NUMBERS.contains(&new)
        || same_text(new, TEXT) && old != PADDED
}

/// The column of `old` whose stored values `column` of `new` continues.
fn predecessor<'t>(old: &'t TableDef, new: &TableDef, column: &ColumnDef) -> Option<&'t ColumnDef> {
    let itself =
        old.columns.iter().find(|known| old.oid == new.oid && known.attnum == column.attnum);
    itself.or_else(|| old.columns.iter().find(|known| known.name == column.name))
}

/// Whether a retype may have given the old values of this column of `new` another text.
pub(crate) fn is_converted(old: &TableDef, new: &TableDef, column: &ColumnDef) -> bool {
    predecessor(old, new, column).is_some_and(|before| {
        // As from `text` to `citext`, which needs no rewrite.
        let is_relabelled = same_text(before.scalar_oid, TEXT)
            && (old.oid, &old.storage, before.attnum) == (new.oid, &new.storage, column.attnum);
        !is_relabelled && !keeps_text(before, column)
    })
}

/// The leaves that have another file than the stream has known them with.
pub(crate) fn refiled_leaves(old: &TableDef, new: &TableDef) -> Vec<Oid> {
    let is_refiled = |leaf: &&Partition| {
        let known = old.partitions().binary_search_by_key(&leaf.oid, |known| known.oid);
        leaf.relfilenode != 0
            && leaf.relfilenode
                != known.map_or(leaf.oid, |found| old.partitions()[found].relfilenode)
    };
    new.partitions().iter().filter(is_refiled).map(|leaf| leaf.oid).collect()
}

/// Whether any of the table's rows may have been written anew by DDL.
pub(crate) fn may_be_rewritten(old: &TableDef, new: &TableDef) -> bool {
    match old.storage {
        Storage::Heap { .. } => old.storage != new.storage,
        _ => old.oid != new.oid || !refiled_leaves(old, new).is_empty(),
    }
}

fn column_change(old: &ColumnDef, new: Option<&ColumnDef>, rewritten: bool) -> Option<String> {
    let what = match new.filter(|new| new.attnum == old.attnum) {
        None => "was dropped",
        Some(new) if new.name != old.name => "was renamed",
        Some(new)
            if !same_text(old.type_oid, new.type_oid) || old.column_type != new.column_type =>
        {
            "changed its type"
        }
        // Each by itself is harmless: VACUUM FULL gives a new file, and SET NOT NULL a new xmin.
        Some(new) if rewritten && new.xmin != old.xmin => "was altered, and the table rewritten",
        Some(new) if new.inner_types != old.inner_types => "has a type that was altered",
        // Rows that arrive with a label that no longer exists are caught on arrival.
        Some(new)
            if old
                .labels
                .iter()
                .flatten()
                .any(|label| !new.labels.iter().flatten().any(|l| l == label)) =>
        {
            "has an enum label that was renamed"
        }
        // One may have been used, renamed, and its name given to the next.
        Some(new)
            if new.labels.iter().flatten().count() > old.labels.iter().flatten().count() + 1 =>
        {
            "has several new enum labels"
        }
        Some(_) => return None,
    };
    Some(format!("column {:?} {what}", old.name))
}

fn added_column_change(old: &TableDef, added: &ColumnDef, rewritten: bool) -> Option<String> {
    let what = match added {
        _ if added.attnum <= old.last_attnum => "is now published",
        _ if added.has_missing => "was added with a default",
        // A rewrite stores defaults in the rows, and clears the sign of them.
        _ if rewritten => "was added, and the table rewritten",
        // Its type may have been altered since rows were written to it.
        _ if !added.inner_types.is_empty() => "was added, with a type that can be altered",
        _ => return None,
    };
    Some(format!("column {:?} {what}", added.name))
}

/// Whether the stream has had every change of the table between the two readings.
pub fn was_streamed(old: &TableDef, new: &Table) -> bool {
    let is_streamed =
        |now: &Partition| match old.partitions().iter().find(|then| then.oid == now.oid) {
            Some(then) => (then.attached, &then.membership) == (now.attached, &now.membership),
            None => now.membership.is_empty() && new.born_attached.contains(&now.oid),
        };
    let new = &new.definition;
    (old.oid, &old.membership) == (new.oid, &new.membership)
        && new.partitions().iter().all(is_streamed)
}

pub fn compare(old: &TableDef, new: &TableDef, mode: Mode) -> Verdict {
    if old.oid != new.oid {
        return Verdict::Altered("another table has taken its name".into());
    }
    let rewritten = matches!(old.storage, Storage::Heap { .. }) && old.storage != new.storage;
    let kept = old
        .columns
        .iter()
        .enumerate()
        .find_map(|(n, column)| column_change(column, new.columns.get(n), rewritten));
    let mut added = new.columns.iter().skip(old.columns.len());
    let altered = kept
        .or_else(|| added.find_map(|column| added_column_change(old, column, rewritten)))
        .or_else(|| {
            (old.dropped_columns != new.dropped_columns).then(|| "a column was dropped".into())
        })
        .or_else(|| {
            ((&old.key, old.key_constraint) != (&new.key, new.key_constraint))
                .then(|| "its key changed".into())
        });
    if let Some(reason) = altered {
        return Verdict::Altered(reason);
    }

    let mut removed = BTreeSet::new();
    let mut membership_changed = old.membership != new.membership;
    for before in old.partitions() {
        match new.partitions().binary_search_by_key(&before.oid, |partition| partition.oid) {
            Err(_) => drop(removed.insert(before.oid)),
            Ok(found) => match &new.partitions()[found] {
                after if after.attached != before.attached => {
                    return Verdict::Altered("a partition was detached and attached again".into());
                }
                // A spell of being UNLOGGED cannot be told from TRUNCATE or VACUUM FULL.
                after if after.relfilenode != before.relfilenode && mode != Mode::Append => {
                    return Verdict::Altered("a partition was truncated or rewritten".into());
                }
                after => membership_changed |= after.membership != before.membership,
            },
        }
    }
    let is_new =
        |oid: Oid| old.partitions().binary_search_by_key(&oid, |partition| partition.oid).is_err();
    let added: Vec<_> = new.partitions().iter().filter(|partition| is_new(partition.oid)).collect();
    if membership_changed || added.iter().any(|partition| !partition.membership.is_empty()) {
        return Verdict::Unpublished;
    }
    Verdict::InPlace { added: added.iter().map(|partition| partition.oid).collect(), removed }
}

#[cfg(test)]
mod tests {
    use waldelta_model::ColumnType;

    use super::*;

    fn column(attnum: i16) -> ColumnDef {
        ColumnDef {
            type_oid: VARCHAR,
            scalar_oid: VARCHAR,
            column_type: ColumnType::String,
            ..samples::integer(attnum)
        }
    }

    #[test]
    fn only_what_cannot_have_changed_a_row_is_done_in_place() {
        let old = samples::table(vec![column(1), column(2)]);
        type Step = fn(&mut TableDef);
        let rewrite: Step = |t| t.storage = Storage::Heap { relfilenode: 2 };
        let alter: Step = |t| t.columns[1].xmin = 2;
        let add: Step = |t| t.columns.push(column(3));
        let cases: [(&[Step], bool); 11] = [
            (&[rewrite], true),
            (&[alter], true),
            (&[add], true),
            (&[alter, |t| t.columns[1].type_oid = TEXT], true),
            (&[rewrite, alter], false),
            (&[rewrite, add], false),
            (&[add, |t| t.columns[2].has_missing = true], false),
            (&[|t| t.dropped_columns = 1], false),
            (&[|t| t.columns[1].attnum = 3], false),
            (&[|t| t.key_constraint = Some(6)], false),
            (&[|t| t.membership = "n".into()], false),
        ];
        for (number, (steps, in_place)) in cases.into_iter().enumerate() {
            let mut new = old.clone();
            steps.iter().for_each(|step| step(&mut new));
            assert_eq!(
                matches!(compare(&old, &new, Mode::Mirror), Verdict::InPlace { .. }),
                in_place,
                "case {number}"
            );
        }
    }
}
