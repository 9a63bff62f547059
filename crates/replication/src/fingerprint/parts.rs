//! Which parts of a table have come, gone or been written anew, and which rows are theirs.

use std::collections::{BTreeMap, BTreeSet};

use waldelta_model::{Bound, BoundValues, Limit, Oid, Partition, Region, TableDef};
use waldelta_state::Unread;
use waldelta_wal_reader::Table;

pub(crate) type Bounds = BTreeMap<Oid, Bound>;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct PartChanges {
    /// The partitions whose rows have left the table, with all under them. One that has come back is among them.
    pub(crate) gone: BTreeSet<Oid>,
    /// The leaves whose rows the stream has not shown.
    pub(crate) unread: BTreeMap<Oid, Unread>,
    /// The leaves that are new, and whose rows the stream has all shown.
    pub(crate) fresh: BTreeSet<Oid>,
}

pub(crate) fn partition(table: &TableDef, oid: Oid) -> Option<&Partition> {
    let all = table.partitions();
    all.binary_search_by_key(&oid, |partition| partition.oid).ok().map(|found| &all[found])
}

/// The partition, and then each above it but the root.
pub(crate) fn ancestry(bounds: &Bounds, oid: Oid) -> impl Iterator<Item = Oid> {
    std::iter::successors(Some(oid), |oid| Some(bounds.get(oid)?.parent))
        .take_while(|oid| bounds.contains_key(oid))
}

/// Whether it can take in the range of a partition that leaves.
pub(crate) fn is_under_default(bounds: &Bounds, oid: Oid) -> bool {
    ancestry(bounds, oid).any(|oid| bounds[&oid].values == BoundValues::Default)
}

/// `was_always_in` says of a new partition whether it has held no row outside the table, nor one that the
/// stream passed over. A new file is no reason to read a leaf of a table that `may_be_pruned`.
pub(crate) fn judge_parts(
    old: &TableDef,
    table: &Table,
    was_always_in: impl Fn(Oid) -> bool,
    may_be_pruned: bool,
) -> PartChanges {
    let (new, mut changes) = (&table.definition, PartChanges::default());
    let has_lasted = |oid: Oid| {
        let attached = |table| partition(table, oid).map(|it| it.attached);
        attached(old).is_some() && attached(old) == attached(new)
    };
    let stays = |oid: Oid| has_lasted(oid) && ancestry(&table.bounds, oid).all(has_lasted);
    changes.gone = old.partitions().iter().map(|it| it.oid).filter(|&oid| !stays(oid)).collect();
    let listed = BTreeSet::from_iter(table.to_publish.iter().map(|(oid, _)| *oid));
    // Columns that were added without a value have one after a rewrite.
    let continues = |before: &Partition, now: &Partition| {
        before.relfilenode == now.relfilenode
            && table.continued.get(&now.oid).is_some_and(|all| all.contains(&before.membership))
    };
    for leaf in new.partitions().iter().filter(|it| it.relfilenode != 0) {
        let is_whole = |oid| has_lasted(oid) || partition(old, oid).is_none() && was_always_in(oid);
        let unread = match partition(old, leaf.oid).filter(|_| stays(leaf.oid)) {
            Some(before) if before.membership != leaf.membership && !continues(before, leaf) => {
                Unread::New
            }
            // A spell of being UNLOGGED cannot be told from TRUNCATE or VACUUM FULL.
            Some(before) if before.relfilenode != leaf.relfilenode && !may_be_pruned => {
                Unread::Changed
            }
            Some(_) => continue,
            None if leaf.membership.is_empty()
                && !listed.contains(&leaf.oid)
                && ancestry(&table.bounds, leaf.oid).all(is_whole) =>
            {
                changes.fresh.insert(leaf.oid);
                continue;
            }
            None => Unread::New,
        };
        changes.unread.insert(leaf.oid, unread);
    }
    changes
}

fn not(region: Region) -> Region {
    Region::Not(region.into())
}

/// The rows whose key, which has no NULL, is not before `limits`.
fn from(key: &[i16], limits: &[Limit]) -> Region {
    match (key, limits) {
        (_, [Limit::Greatest, ..]) => Region::Any(Vec::new()),
        ([column], [Limit::Value(value), ..]) => Region::AtLeast(*column, value.clone()),
        ([column, key @ ..], [Limit::Value(value), limits @ ..]) => {
            let is_above = not(Region::Among(*column, vec![Some(value.clone())]));
            let after = Region::Any(vec![is_above, from(key, limits)]);
            Region::All(vec![Region::AtLeast(*column, value.clone()), after])
        }
        _ => Region::All(Vec::new()),
    }
}

fn range(key: &[i16], start: &[Limit], end: &[Limit]) -> Region {
    let is_set = key.iter().map(|&column| not(Region::Among(column, vec![None])));
    Region::All([from(key, start), not(from(key, end))].into_iter().chain(is_set).collect())
}

/// The rows that are in none of the parent's other partitions. Ranges that adjoin are tested as one.
fn rest(bounds: &Bounds, default: &Bound) -> Option<Region> {
    let (mut listed, mut ranges) = (Vec::new(), Vec::new());
    for sibling in bounds.values().filter(|it| it.parent == default.parent) {
        match &sibling.values {
            BoundValues::List(values) => listed.extend_from_slice(values),
            BoundValues::Range(start, end) => ranges.push((start, end)),
            BoundValues::Default => {}
            BoundValues::Unknown => return None,
        }
    }
    ranges.dedup_by(|next, last| (last.1 == next.0).then(|| last.1 = next.1).is_some());
    let mut taken =
        Vec::from_iter(ranges.into_iter().map(|(start, end)| range(&default.key, start, end)));
    taken.extend(default.key.first().map(|&column| Region::Among(column, listed)));
    Some(not(Region::Any(taken)))
}

/// The rows of a partition. None if only the source can tell them.
pub(crate) fn region(bounds: &Bounds, oid: Oid) -> Option<Region> {
    let own = |oid: Oid| {
        let bound = &bounds[&oid];
        match &bound.values {
            BoundValues::Range(start, end) => Some(range(&bound.key, start, end)),
            BoundValues::List(values) => Some(Region::Among(*bound.key.first()?, values.clone())),
            BoundValues::Default => rest(bounds, bound),
            BoundValues::Unknown => None,
        }
    };
    let all: Vec<_> = ancestry(bounds, oid).map(own).collect::<Option<_>>()?;
    (!all.is_empty()).then_some(Region::All(all))
}

/// Whether `bounds` has every partition as it was attached in `table`.
pub(crate) fn bounds_match(bounds: &Bounds, table: &TableDef) -> bool {
    table
        .partitions()
        .iter()
        .all(|it| bounds.get(&it.oid).is_some_and(|own| own.attached == it.attached))
}

/// For each of the highest partitions among `gone`: it and those under it or with its label, and their rows.
pub(crate) fn departures(bounds: &Bounds, gone: &BTreeSet<Oid>) -> Option<Vec<(Vec<Oid>, Region)>> {
    let mut groups = BTreeMap::<Oid, Vec<Oid>>::new();
    let mut by_label = BTreeMap::new();
    for &oid in gone {
        let top = match bounds.get(&oid)?.label() {
            Some(label) => *by_label.entry(label).or_insert(oid),
            None => ancestry(bounds, oid).filter(|it| gone.contains(it)).last()?,
        };
        groups.entry(top).or_default().push(oid);
    }
    groups.into_iter().map(|(top, all)| Some((all, region(bounds, top)?))).collect()
}

/// The fewest leaves that include `unread` and whose rows `is_exact` can tell, and those rows. So a hash
/// partition is read together with its siblings.
pub(crate) fn to_read(
    table: &Table,
    unread: impl IntoIterator<Item = Oid>,
    is_exact: impl Fn(&Region) -> bool,
) -> Option<(BTreeSet<Oid>, Region)> {
    let (bounds, mut units) = (&table.bounds, BTreeMap::new());
    for leaf in unread {
        let exact = |oid| Some((oid, region(bounds, oid).filter(&is_exact)?));
        units.extend([ancestry(bounds, leaf).find_map(exact)?]);
    }
    let leaves =
        table.definition.partitions().iter().filter(|it| it.relfilenode != 0).map(|it| it.oid);
    // The leaves of one merged table have the same bound.
    let labels =
        Vec::from_iter(units.keys().map(|oid| &bounds[oid].values).filter(|_| table.is_merged));
    let is_read = |&leaf: &Oid| {
        ancestry(bounds, leaf)
            .any(|oid| units.contains_key(&oid) || labels.contains(&&bounds[&oid].values))
    };
    let leaves = leaves.filter(is_read).collect();
    Some((leaves, Region::Any(units.into_values().collect())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: Oid = 1;
    type Row = [Option<i32>; 2];

    fn holds(region: &Region, row: Row) -> bool {
        let cell = |column: &i16| row[*column as usize - 1];
        match region {
            Region::All(all) => all.iter().all(|it| holds(it, row)),
            Region::Any(any) => any.iter().any(|it| holds(it, row)),
            Region::Not(other) => !holds(other, row),
            Region::AtLeast(column, least) => cell(column) >= Some(least.parse().unwrap()),
            Region::Among(column, all) => all.contains(&cell(column).map(|it| it.to_string())),
        }
    }

    fn between(start: &str, end: &str) -> BoundValues {
        let limit = |text| match text {
            "min" => Limit::Least,
            "max" => Limit::Greatest,
            value => Limit::Value(String::from(value)),
        };
        BoundValues::Range(
            start.split(' ').map(limit).collect(),
            end.split(' ').map(limit).collect(),
        )
    }

    fn bound(parent: Oid, key: &[i16], values: BoundValues) -> Bound {
        Bound { parent, attached: 1, key: key.to_vec(), values }
    }

    fn owners(bounds: &Bounds, row: Row) -> Vec<Oid> {
        let has_row = |oid: &Oid| holds(&region(bounds, *oid).unwrap(), row);
        bounds.keys().copied().filter(has_row).collect()
    }

    /// Ranges of the first column with a default. 11 is split again by a list of the second.
    fn two_levels() -> Bounds {
        Bounds::from([
            (10, bound(ROOT, &[1], between("min", "0"))),
            (11, bound(ROOT, &[1], between("0", "10"))),
            (12, bound(ROOT, &[1], between("20", "max"))),
            (13, bound(ROOT, &[1], BoundValues::Default)),
            (20, bound(11, &[2], BoundValues::List(vec![Some("7".into()), None]))),
            (21, bound(11, &[2], BoundValues::Default)),
        ])
    }

    #[test]
    fn a_row_is_in_the_partitions_that_postgres_routes_it_through() {
        let cases: [(Row, &[Oid]); 8] = [
            ([Some(-1), Some(7)], &[10]),
            ([Some(0), Some(7)], &[11, 20]),
            ([Some(9), None], &[11, 20]),
            ([Some(9), Some(8)], &[11, 21]),
            ([Some(10), Some(7)], &[13]),
            ([Some(19), None], &[13]),
            ([Some(20), None], &[12]),
            ([None, Some(7)], &[13]),
        ];
        for (row, expected) in cases {
            assert_eq!(owners(&two_levels(), row), expected, "{row:?}");
        }
    }

    #[test]
    fn a_range_of_two_columns_is_ordered_as_rows_are_and_has_no_null() {
        let bounds = Bounds::from([
            (10, bound(ROOT, &[1, 2], between("1 5", "3 2"))),
            (11, bound(ROOT, &[1, 2], between("3 2", "3 max"))),
            (12, bound(ROOT, &[1, 2], between("5 min", "max max"))),
            (13, bound(ROOT, &[1, 2], BoundValues::Default)),
        ]);
        let values = || (0..7).map(Some).chain([None]);
        for row in values().flat_map(|a| values().map(move |b| [a, b])) {
            let expected = match row[0].zip(row[1]) {
                Some(key) if ((1, 5)..(3, 2)).contains(&key) => 10,
                Some((3, 2..)) => 11,
                Some((5.., _)) => 12,
                _ => 13,
            };
            assert_eq!(owners(&bounds, row), [expected], "{row:?}");
        }
    }

    #[test]
    fn a_bound_that_only_the_source_can_tell_hides_the_default_beside_it_and_all_below_it() {
        let mut bounds = two_levels();
        bounds.insert(11, bound(ROOT, &[1], BoundValues::Unknown));
        let known = bounds.keys().copied().filter(|&oid| region(&bounds, oid).is_some());
        assert_eq!(Vec::from_iter(known), [10, 12]);
        assert_eq!(departures(&bounds, &BTreeSet::from([10, 20])), None);
    }

    #[test]
    fn a_partition_that_leaves_takes_those_below_it_in_one_step() {
        let bounds = two_levels();
        let left = departures(&bounds, &BTreeSet::from([10, 11, 20, 21]));
        let of = |oid| region(&bounds, oid).unwrap();
        assert_eq!(left, Some(vec![(vec![10], of(10)), (vec![11, 20, 21], of(11))]));
        assert_eq!(departures(&bounds, &BTreeSet::from([99])), None);
    }
}
