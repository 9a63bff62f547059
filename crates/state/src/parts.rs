//! What the checkpoint knows of a target's parts: partitions, inheriting tables or merged ones.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use waldelta_model::{Bound, Lsn, Oid, Region};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parts {
    /// The catalog forgets a partition's bound when that leaves. Those on hidden columns are not here. One
    /// that is a `_source` stays for as long as its part is kept.
    pub bounds: BTreeMap<Oid, Bound>,
    /// Oldest first. Their rows are in the Delta table unless its position is at or after `by`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub leaving: Vec<Leaving>,
    /// The leaves that are still to be copied.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unread: BTreeMap<Oid, Unread>,
    /// For each part that cannot be replicated, why. The Delta table lacks its rows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
}

impl Parts {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The `_source` of each part that has one, those that have left first.
    pub fn labels(&self) -> impl Iterator<Item = (Oid, &str)> {
        let left = self
            .leaving
            .iter()
            .flat_map(|it| it.relations.iter().filter_map(|&oid| Some((oid, it.region.label()?))));
        left.chain(self.bounds.iter().filter_map(|(&oid, bound)| Some((oid, bound.label()?))))
    }

    pub fn label_of(&self, relation: Oid) -> Option<&str> {
        let left =
            || self.leaving.iter().find(|it| it.relations.contains(&relation))?.region.label();
        self.bounds.get(&relation).and_then(Bound::label).or_else(left)
    }

    /// Whether the Delta table may have rows that the source's table has lost, or lack some that it has gained.
    pub fn has_work(&self) -> bool {
        !self.leaving.is_empty() || !self.unread.is_empty()
    }
}

/// A partition that has left its table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leaving {
    /// It and those under it.
    pub relations: Vec<Oid>,
    /// Those among them that were never copied, so that their changes find no rows.
    pub passed_over: Vec<Oid>,
    pub region: Region,
    /// It had left by then.
    pub by: Lsn,
    /// Of that moment, in microseconds since 1970.
    pub time: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unread {
    /// The lake has its rows, and takes its changes, but may have missed some.
    Changed,
    /// Its changes are passed over until its copy's snapshot.
    New,
}
