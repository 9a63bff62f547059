//! Tells the rows of a part by their values, alike in the stream and in the lake.

use std::sync::Arc;

use waldelta_model::{Cell, Column, ColumnType, Region, TableDef};
use waldelta_writer::{PartReplacement, StagedCopy, TextFormat};

use super::{Kind, Shape};

/// Its first two numbers are positions: among the matcher's columns, and among the table's.
struct Operand {
    own: usize,
    source: usize,
    kind: Kind,
    /// Whether the lake sorts its values as `kind` does.
    is_sorted_alike: bool,
}

enum Test {
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    AtLeast(Operand, String),
    /// The values are sorted. The flag stands for NULL.
    Among(Operand, Vec<String>, bool),
}

/// Whether a test can be true, and whether it can be false.
type Chances = (bool, bool);

impl Test {
    /// For the rows whose values lie between the two that `cells` gives for each column.
    fn chances<'c>(&self, cells: &impl Fn(&Operand) -> [Cell<'c>; 2]) -> Chances {
        match self {
            Self::All(all) => {
                let mut may_fail = false;
                let may_hold = all.iter().map(|it| it.chances(cells)).all(|(holds, fails)| {
                    may_fail |= fails;
                    holds
                });
                (may_hold, may_fail)
            }
            Self::Any(any) => {
                let mut may_hold = false;
                let may_fail = any.iter().map(|it| it.chances(cells)).all(|(holds, fails)| {
                    may_hold |= holds;
                    fails
                });
                (may_hold, may_fail)
            }
            Self::Not(inner) => {
                let (holds, fails) = inner.chances(cells);
                (fails, holds)
            }
            Self::AtLeast(operand, value) => match cells(operand) {
                [Cell::Text(low), Cell::Text(high)] if operand.is_sorted_alike || low == high => {
                    let reaches = |text| operand.kind.compare(text, value.as_bytes()).is_ge();
                    let holds = reaches(high);
                    (holds, !holds || low != high && !reaches(low))
                }
                [Cell::Null, _] => (false, true),
                _ => (true, true),
            },
            Self::Among(operand, values, has_null) => match cells(operand) {
                [Cell::Text(low), Cell::Text(high)] if operand.is_sorted_alike || low == high => {
                    let compare =
                        |text, value: &String| operand.kind.compare(text, value.as_bytes());
                    let next = values.get(values.partition_point(|it| compare(low, it).is_gt()));
                    let holds = next.is_some_and(|value| compare(high, value).is_ge());
                    (holds, !holds || low != high)
                }
                [Cell::Null, _] => (*has_null, !has_null),
                _ => (true, true),
            },
        }
    }
}

struct Compiler<'a> {
    table: &'a TableDef,
    shape: &'a Shape,
    columns: Vec<Column>,
}

impl Compiler<'_> {
    /// None unless the lake has the column as the source does, and we compare it as Postgres does.
    fn operand(&mut self, attnum: i16) -> Option<Operand> {
        let source = self.table.columns.iter().position(|column| column.attnum == attnum)?;
        let column = &self.table.columns[source];
        let kind = Kind::of(column).filter(|kind| !matches!(kind, Kind::Real | Kind::Double))?;
        let stored =
            self.shape.schema.source_columns().iter().find(|it| it.source_name == column.name)?;
        let is_text = matches!(stored.column_type, ColumnType::String | ColumnType::NonEmptyString);
        if stored.mask.is_some() || !is_text && stored.column_type != column.column_type {
            return None;
        }
        if !self.columns.contains(stored) {
            self.columns.push(stored.clone());
        }
        let own = self.columns.iter().position(|it| it == stored)?;
        Some(Operand {
            own,
            source,
            kind,
            is_sorted_alike: !is_text || matches!(kind, Kind::Text | Kind::Uuid),
        })
    }

    fn test(&mut self, region: &Region) -> Option<Test> {
        Some(match region {
            Region::All(all) => {
                Test::All(all.iter().map(|it| self.test(it)).collect::<Option<_>>()?)
            }
            Region::Any(any) => {
                Test::Any(any.iter().map(|it| self.test(it)).collect::<Option<_>>()?)
            }
            Region::Not(inner) => Test::Not(self.test(inner)?.into()),
            Region::AtLeast(attnum, value) => {
                let operand = self.operand(*attnum).filter(|it| it.kind.is_ordered())?;
                let value = operand.kind.normalize(value)?;
                Test::AtLeast(operand, value)
            }
            Region::Among(attnum, values) => {
                let operand = self.operand(*attnum)?;
                let normal = values.iter().flatten().map(|value| operand.kind.normalize(value));
                let mut normal: Vec<_> = normal.collect::<Option<_>>()?;
                normal.sort_by(|a, b| operand.kind.compare(a.as_bytes(), b.as_bytes()));
                Test::Among(operand, normal, values.contains(&None))
            }
        })
    }
}

#[derive(Clone)]
pub(crate) struct Matcher {
    test: Arc<Test>,
    /// The target's columns that it reads.
    columns: Vec<Column>,
}

impl Matcher {
    /// None if the lake cannot tell exactly which of its rows are in the region.
    pub(crate) fn new(region: &Region, table: &TableDef, shape: &Shape) -> Option<Self> {
        let mut compiler = Compiler { table, shape, columns: Vec::new() };
        Some(Self { test: compiler.test(region)?.into(), columns: compiler.columns })
    }

    /// Says of a region whether there is a matcher for it.
    pub(crate) fn is_exact_for(table: &TableDef, shape: &Shape) -> impl Fn(&Region) -> bool {
        move |region| Self::new(region, table, shape).is_some()
    }

    /// For a row in the order of the table's columns. None if that depends on a value that was not sent.
    pub(crate) fn matches(&self, row: &[Cell<'_>]) -> Option<bool> {
        let cell = |operand: &Operand| [row.get(operand.source).copied().unwrap_or(Cell::Null); 2];
        let (holds, fails) = self.test.chances(&cell);
        (holds != fails).then_some(holds)
    }

    /// Puts `copy` in the place of the rows that match.
    pub(crate) fn replacement(self, copy: StagedCopy) -> PartReplacement {
        let Self { test, columns } = self;
        let judge = move |low: &[Cell<'_>], high: &[Cell<'_>]| {
            let (holds, fails) = test.chances(&|operand| [low[operand.own], high[operand.own]]);
            (holds != fails).then_some(holds)
        };
        PartReplacement::new(columns, TextFormat::POSTGRES, judge, copy)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use waldelta_model::{Bound, BoundValues, Limit, TableOptions};

    use super::*;
    use crate::fingerprint::region;
    use crate::fingerprint::samples::{integer, table};

    type Row = [Option<i32>; 2];

    /// Ranges of both columns, of which the third is split into lists of the second.
    fn matchers() -> BTreeMap<u32, Matcher> {
        let value = |number: i32| Limit::Value(number.to_string());
        let range = |from: [Limit; 2], to: [Limit; 2]| BoundValues::Range(from.into(), to.into());
        let bounds = [
            (10, 1, range([Limit::Least, Limit::Least], [value(-1), value(2)])),
            (11, 1, range([value(-1), value(2)], [value(2), Limit::Least])),
            (12, 1, range([value(9), Limit::Least], [value(10), Limit::Greatest])),
            (13, 1, BoundValues::Default),
            (20, 12, BoundValues::List(vec![Some("10".into()), Some("2".into()), None])),
            (21, 12, BoundValues::Default),
        ];
        let bounds = BTreeMap::from(bounds.map(|(oid, parent, values)| {
            let key = if parent == 1 { vec![1, 2] } else { vec![2] };
            (oid, Bound { parent, attached: 0, key, values })
        }));
        let table = table(vec![integer(1), integer(2)]);
        let shape = Shape::new(&table, &TableOptions::default(), None).unwrap();
        let matcher = |oid| Matcher::new(&region(&bounds, oid).unwrap(), &table, &shape).unwrap();
        [10, 11, 13, 20, 21].map(|oid| (oid, matcher(oid))).into()
    }

    fn leaf_of(row: Row) -> u32 {
        match row[0].zip(row[1]) {
            Some(key) if key < (-1, 2) => 10,
            Some((..2, _)) => 11,
            Some((9 | 10, 2 | 10)) => 20,
            Some((9 | 10, _)) => 21,
            _ => 13,
        }
    }

    fn chances(matcher: &Matcher, corners: [Row; 2]) -> Chances {
        let texts = corners.map(|row| row.map(|value| value.map(|it| it.to_string())));
        let cell = |corner: usize, it: &Operand| {
            texts[corner][it.source].as_ref().map_or(Cell::Null, |text| Cell::Text(text.as_bytes()))
        };
        matcher.test.chances(&|operand| [cell(0, operand), cell(1, operand)])
    }

    #[test]
    fn each_row_is_in_the_leaf_that_postgres_gives_it() {
        let values = || (-3..12).map(Some).chain([None]);
        for (oid, matcher) in matchers() {
            for row in values().flat_map(|a| values().map(move |b| [a, b])) {
                let is_own = leaf_of(row) == oid;
                assert_eq!(chances(&matcher, [row; 2]), (is_own, !is_own), "{oid} {row:?}");
            }
        }
    }

    #[test]
    fn a_verdict_on_the_extremes_holds_for_all_rows_between_them() {
        let spans = || (-3..12).flat_map(|low| [0, 1, 5].map(|width| (low, low + width)));
        let mut verdicts = 0;
        for (oid, matcher) in matchers() {
            for ((a, b), (c, d)) in spans().flat_map(|one| spans().map(move |other| (one, other))) {
                let (holds, fails) = chances(&matcher, [[Some(a), Some(c)], [Some(b), Some(d)]]);
                verdicts += usize::from(holds != fails && a < b);
                for row in (a..=b).flat_map(|x| (c..=d).map(move |y| [Some(x), Some(y)])) {
                    assert!(if leaf_of(row) == oid { holds } else { fails }, "{oid} {row:?}");
                }
            }
        }
        assert!(verdicts > 1000);
    }
}
