//! Which of a table's columns a Relation message has, where that can be proved.
//!
//! The message has names and types as they then were, and no attribute numbers, and the catalog is ahead of
//! it. But it lists the columns in their order. So it has all that have lasted since the table's earlier
//! definition, any of those that were dropped since, and the first few of those that were added. A name
//! counts as proof only for a column whose catalog row has not changed.

use waldelta_model::{ColumnDef, Oid, TableDef};
use waldelta_wal_reader::pgoutput::{Relation, RelationColumn};
use waldelta_wal_reader::{DroppedColumn, Table};

use crate::fingerprint::{FIRST_USER_OID, column, same_text};

/// For each sent column, the table's attribute number. None for a dropped one whose number is open.
pub(crate) type Alignment = Vec<Option<i16>>;

/// A column that the relation may have had.
enum Candidate<'a> {
    Present {
        now: &'a ColumnDef,
        before: Option<&'a ColumnDef>,
    },
    /// It is one of the table's columns that one transaction dropped, each with its earlier definition if it has one.
    Dropped(Vec<(i16, Option<&'a ColumnDef>)>),
}

impl Candidate<'_> {
    fn can_be(&self, sent: &RelationColumn) -> bool {
        let has_name = |column: &ColumnDef| column.name == sent.name;
        let has_type = |column: &ColumnDef| same_text(column.type_oid, sent.type_oid);
        match *self {
            Self::Present { now, before } => {
                let is_unaltered = before.is_some_and(|before| before.xmin == now.xmin);
                (has_type(now) || before.is_some_and(has_type)) && (has_name(now) || !is_unaltered)
            }
            Self::Dropped(ref among) => {
                among.iter().any(|(_, before)| before.is_none_or(|it| has_name(it) || has_type(it)))
            }
        }
    }

    fn attnum(&self, sent: &RelationColumn) -> Option<i16> {
        match self {
            Self::Present { now, .. } => Some(now.attnum),
            Self::Dropped(among) => {
                let is_named =
                    |before: Option<&ColumnDef>| before.is_some_and(|it| it.name == sent.name);
                among
                    .iter()
                    .find(|(_, before)| among.len() == 1 || is_named(*before))
                    .map(|it| it.0)
            }
        }
    }
}

/// In the relation's order. None for a relation that the table no longer has.
fn candidates<'a>(
    relation: Oid,
    table: &'a Table,
    earlier: &'a TableDef,
) -> Option<Vec<Candidate<'a>>> {
    let now = &table.definition;
    let dropped = |oid| table.dropped.get(&oid).into_iter().flatten();
    let is_recent = |it: &&DroppedColumn| {
        it.attnum > earlier.last_attnum || column(earlier, it.attnum).is_some()
    };
    let present = |name: &String| {
        let now = now.columns.iter().find(|column| column.name == *name)?;
        Some(Candidate::Present { now, before: column(earlier, now.attnum) })
    };
    let mut all: Vec<_> =
        table.layouts.get(&relation)?.iter().map(present).collect::<Option<_>>()?;
    // A leaf has numbers of its own, and loses a column in the same transaction as its root.
    for own in dropped(relation).rev() {
        let is_it = |it: &&DroppedColumn| {
            if relation == now.oid { *it == own } else { it.xmin == own.xmin }
        };
        let among = dropped(now.oid).filter(is_recent).filter(is_it);
        let among = Vec::from_iter(among.map(|it| (it.attnum, column(earlier, it.attnum))));
        if !among.is_empty() {
            all.insert(own.place.min(all.len()), Candidate::Dropped(among));
        }
    }
    Some(all)
}

/// For each sent column its position in `all`, under the first reading that fits or the last.
fn reading(sent: &[RelationColumn], all: &[Candidate<'_>], is_last: bool) -> Option<Vec<usize>> {
    let is_dropped = |j: usize| matches!(all[j], Candidate::Dropped(_));
    let has_lasted = |it: &Candidate<'_>| matches!(it, Candidate::Present { before: Some(_), .. });
    // Whether `sent[i..]` can be read from `all[j..]`.
    let mut fits = vec![vec![false; all.len() + 1]; sent.len() + 1];
    fits[sent.len()][all.iter().rposition(has_lasted).map_or(0, |j| j + 1)..].fill(true);
    let ways = |fits: &[Vec<bool>], i: usize, j: usize| {
        (fits[i + 1][j + 1] && all[j].can_be(&sent[i]), fits[i][j + 1] && is_dropped(j))
    };
    for i in (0..sent.len()).rev() {
        for j in (0..all.len()).rev() {
            let (takes, passes) = ways(&fits, i, j);
            fits[i][j] = takes || passes;
        }
    }
    let mut positions = Vec::new();
    for j in (0..all.len()).filter(|_| fits[0][0]) {
        if positions.len() < sent.len() {
            let (takes, passes) = ways(&fits, positions.len(), j);
            positions.extend((takes && !(passes && is_last)).then_some(j));
        }
    }
    fits[0][0].then_some(positions)
}

fn only_reading(sent: &[RelationColumn], all: &[Candidate<'_>]) -> Option<Vec<usize>> {
    reading(sent, all, false).filter(|first| Some(first) == reading(sent, all, true).as_ref())
}

/// For a relation whose own order is not known. Each name must stand for one column, then and now. The
/// tables that are merged may each have types of their own.
fn by_names(
    relation: &Relation,
    now: &TableDef,
    earlier: &TableDef,
    is_merged: bool,
) -> Option<Alignment> {
    let attnum = |sent: &RelationColumn| {
        let named =
            [now, earlier].map(|table| table.columns.iter().find(|it| it.name == sent.name));
        let mut named = named.into_iter().flatten();
        let first = named.next().filter(|it| {
            same_text(it.type_oid, sent.type_oid)
                || is_merged && sent.type_oid.max(it.type_oid) >= FIRST_USER_OID
        })?;
        named.all(|other| other.attnum == first.attnum).then_some(Some(first.attnum))
    };
    relation.columns.iter().map(attnum).collect()
}

/// Whether the message has the first of the relation's columns, under their present names.
pub(crate) fn looks_current(relation: &Relation, table: &Table) -> bool {
    let own = table.layouts.get(&relation.oid).and_then(|own| own.get(..relation.columns.len()));
    own.is_some_and(|own| relation.columns.iter().map(|column| &column.name).eq(own))
}

/// `earlier` is the table at or before the message, if it has been
/// altered since. None if the message may mean several things, or fits nothing that the catalog shows.
pub(crate) fn align(
    relation: &Relation,
    table: &Table,
    earlier: Option<&TableDef>,
) -> Option<Alignment> {
    let (now, sent) = (&table.definition, &relation.columns[..]);
    let Some(earlier) = earlier.filter(|_| !table.is_merged) else {
        let is_known = table.layouts.contains_key(&relation.oid);
        return by_names(relation, now, now, table.is_merged)
            .filter(|_| !is_known || looks_current(relation, table));
    };
    let Some(all) = candidates(relation.oid, table, earlier) else {
        return by_names(relation, now, earlier, false);
    };
    let positions = only_reading(sent, &all)?;
    Some(positions.into_iter().zip(sent).map(|(j, sent)| all[j].attnum(sent)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fingerprint::samples::integer;

    #[test]
    fn a_message_counts_only_if_it_has_one_reading() {
        let [first, second, third] = [1, 2, 3].map(integer);
        let renamed = ColumnDef { name: "other".into(), xmin: 2, ..integer(2) };
        let date = ColumnDef { type_oid: 1082, ..integer(3) };
        let lasted = |now| Candidate::Present { now, before: Some(now) };
        let added = |now| Candidate::Present { now, before: None };
        let dropped = || Candidate::Dropped(vec![(2, Some(&second))]);
        let is_renamed = || Candidate::Present { now: &renamed, before: Some(&second) };
        let cases: [(&str, Vec<_>, Option<&[usize]>); 9] = [
            ("c1 c2", vec![lasted(&first), is_renamed()], Some(&[0, 1])),
            ("c1 between", vec![lasted(&first), is_renamed()], Some(&[0, 1])),
            ("c1 between", vec![lasted(&first), lasted(&second)], None),
            ("c1", vec![lasted(&first), lasted(&second)], None),
            ("c1", vec![lasted(&first), added(&second)], Some(&[0])),
            ("c1 c2 c3", vec![lasted(&first), dropped(), lasted(&third)], Some(&[0, 1, 2])),
            ("c1 c3", vec![lasted(&first), dropped(), lasted(&third)], Some(&[0, 2])),
            ("c1 c2", vec![lasted(&first), dropped(), added(&date)], Some(&[0, 1])),
            // The new column may have been called c2 for a while.
            ("c1 c2", vec![lasted(&first), dropped(), added(&third)], None),
        ];
        for (number, (names, all, expected)) in cases.into_iter().enumerate() {
            let column =
                |name: &str| RelationColumn { name: name.into(), type_oid: 23, in_identity: false };
            let sent = Vec::from_iter(names.split(' ').map(column));
            assert_eq!(only_reading(&sent, &all).as_deref(), expected, "case {number}");
        }
    }
}
