//! What the lake must do to follow a table's DDL without copying all of it. This does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use waldelta_model::{Bound, Mode, Oid, Region, RowKey, TableDef, TableOptions};
use waldelta_state::{Parts, Unread};
use waldelta_wal_reader::Table;

use super::attached::doubtful_partitions;
use crate::fingerprint::{
    ColumnChanges, PartChanges, bounds_match, column, departures, have_changed, is_under_default,
    judge_columns, judge_parts, partition, to_read,
};
use crate::transform::{Filter, Matcher, Shape};

/// A target, as far as it decides what DDL costs.
pub struct Follower<'a> {
    /// The table that its rows are of.
    pub definition: &'a TableDef,
    pub options: &'a TableOptions,
    pub parts: &'a Parts,
    /// Whether it has rows of partitions that have left.
    pub has_kept_rows: bool,
    /// The source's major version.
    pub version: u32,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub columns: ColumnChanges,
    /// The partitions that have left, in groups, each with the rows that must go.
    pub leaving: Vec<(Vec<Oid>, Region)>,
    /// The partitions that have left, and whose rows stay.
    pub kept: BTreeSet<Oid>,
    pub unread: BTreeMap<Oid, Unread>,
}

impl Follower<'_> {
    fn columns(&self, table: &Table) -> Result<ColumnChanges, String> {
        let (old, new) = (self.definition, &table.definition);
        if !have_changed(old, new) && old.key == new.key {
            return Ok(ColumnChanges::default());
        }
        let changes = judge_columns(old, table, self.options)?;
        let mut steady = new.columns.clone();
        steady.retain(|it| column(old, it.attnum).is_some_and(|before| before.name == it.name));
        match self.options.shaping.filter.as_ref().map(|filter| Filter::parse(filter, &steady)) {
            Some(Err(_)) => Err("a column of its filter was renamed or replaced".into()),
            _ => Ok(changes),
        }
    }

    /// Whether a copy of these leaves may take the place of rows that are kept, or about to be.
    fn may_discard(&self, table: &Table, unread: &BTreeMap<Oid, Unread>) -> bool {
        let has_left = |oid: &Oid| partition(&table.definition, *oid).is_none();
        let kept = BTreeSet::from_iter(
            self.parts.labels().filter(|(oid, _)| has_left(oid)).map(|it| it.1),
        );
        unread.keys().any(|leaf| {
            table.bounds.get(leaf).and_then(Bound::label).is_none_or(|it| kept.contains(it))
        })
    }

    /// The leaves of one merged table cannot be told apart in the lake. So if one leaves, the others leave
    /// too, and are read again.
    fn add_siblings(&self, table: &Table, changes: &mut PartChanges) {
        let labels =
            BTreeSet::from_iter(changes.gone.iter().filter_map(|&oid| self.parts.label_of(oid)));
        for (&leaf, _) in
            table.bounds.iter().filter(|(_, it)| it.label().is_some_and(|it| labels.contains(it)))
        {
            changes.gone.extend(partition(self.definition, leaf).map(|_| leaf));
            changes.unread.insert(leaf, Unread::New);
        }
    }

    /// Why these leaves cannot be copied by themselves, if they cannot.
    fn refusal(
        &self,
        table: &Table,
        shape: &Shape,
        unread: &BTreeMap<Oid, Unread>,
    ) -> Option<&'static str> {
        let is_exact = Matcher::is_exact_for(&table.definition, shape);
        let leaves = to_read(table, unread.keys().copied(), is_exact);
        let is_new = |oid: &Oid| unread.get(oid) == Some(&Unread::New);
        let can_replace = match shape.schema.mode {
            // After a spell of being UNLOGGED, deletes of rows that it never had would count against others.
            Mode::Changelog
                if shape.schema.key == RowKey::WholeRow && !unread.keys().all(is_new) =>
            {
                false
            }
            Mode::Append => shape.schema.has_steady_key(),
            Mode::Mirror | Mode::History | Mode::SoftDelete | Mode::Changelog => {
                !(self.has_kept_rows && self.may_discard(table, unread))
            }
        };
        // The changes of a new leaf are passed over, and a table that retains rows must record those that it was sent.
        let was_sent = |oid: &Oid| {
            table.is_merged
                && is_new(oid)
                && self.parts.unread.get(oid) != Some(&Unread::New)
                && partition(self.definition, *oid).is_some()
        };
        let is_possible = can_replace
            && !(shape.schema.mode.retains() && unread.keys().any(was_sent))
            && leaves.is_some()
            && table.can_be_read_in_parts()
            && !doubtful_partitions(self.version, table).iter().any(|it| is_new(&it.oid));
        match unread.keys().any(is_new) {
            _ if unread.is_empty() || is_possible && !table.via_root => None,
            _ if table.is_merged => {
                Some("one of its tables came or changed, and cannot be copied alone")
            }
            true => Some("a partition that may hold rows was attached"),
            false => Some("a partition was truncated or rewritten"),
        }
    }

    /// `shape` is that of `table`. `was_always_in` is as for [`judge_parts`]. The error says why all of the
    /// table must be copied.
    pub fn plan(
        &self,
        table: &Table,
        shape: &Shape,
        was_always_in: impl Fn(Oid) -> bool,
    ) -> Result<Plan, String> {
        let (old, mode) = (self.definition, shape.schema.mode);
        if old.oid != table.definition.oid {
            return Err("another table has taken its name".into());
        }
        let mut plan = Plan { columns: self.columns(table)?, ..Plan::default() };
        if old.membership != table.definition.membership
            || !table.is_published && table.definition.partitions().is_empty()
        {
            return Err("it was out of the publication for a while".into());
        }
        let mut changes = judge_parts(old, table, was_always_in, mode == Mode::Append);
        if table.is_merged && !self.options.keeps_partitions() {
            self.add_siblings(table, &mut changes);
        }
        let PartChanges { gone, mut unread, fresh } = changes;
        // A default partition that was emptied unseen may have had rows in a new partition's range.
        if unread
            .keys()
            .chain(self.parts.unread.keys())
            .any(|&leaf| is_under_default(&table.bounds, leaf))
        {
            unread.extend(fresh.into_iter().map(|leaf| (leaf, Unread::Changed)));
        }
        if let Some(reason) = self.refusal(table, shape, &unread) {
            return Err(reason.into());
        }
        let is_back = gone.iter().any(|oid| table.definition.relations().any(|own| own == *oid));
        if self.options.keeps_partitions()
            && !gone.is_empty()
            && (is_back || self.may_discard(table, &unread) && mode != Mode::Append)
        {
            return Err("a partition was detached, and another or the same one attached".into());
        } else if self.options.keeps_partitions() {
            plan.kept = gone;
        } else if !gone.is_empty() {
            let bounds = Some(&self.parts.bounds).filter(|bounds| bounds_match(bounds, old));
            let is_exact = Matcher::is_exact_for(&table.definition, shape);
            let leaving = bounds.and_then(|bounds| departures(bounds, &gone));
            let is_possible = !table.via_root && !self.has_kept_rows;
            plan.leaving = (leaving
                .filter(|all| is_possible && all.iter().all(|(_, it)| is_exact(it))))
            .ok_or("a partition was dropped or detached")?;
        }
        Ok(Plan { unread, ..plan })
    }
}
