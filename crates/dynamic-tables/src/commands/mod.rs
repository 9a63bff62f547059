//! This module is the commands that only read: `explain`, `check`, `query` and `verify`.

mod explain;
mod query;
mod verify;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use waldelta_model::Target;
use waldelta_state::Cut;
use waldelta_writer::Version;

pub use self::explain::{Explanation, Upcoming};
pub use self::query::{Query, QueryFormat};
pub use self::verify::Comparison;
use crate::engine::{Engine, Shared};
use crate::error::{Error, Result};
use crate::refresh::{tables_ever_read, target_of};
use crate::sql::Table;

/// As [`crate::lake::Catalog::describe`], and waits a little for a checkpoint that is behind its table.
fn describe(shared: &Shared, target: &Target, version: &Version) -> Result<Table> {
    for _ in 0..100 {
        match shared.catalog.describe(target, version) {
            Err(Error::Waiting(_)) => std::thread::sleep(Duration::from_millis(100)),
            result => return result,
        }
    }
    shared.catalog.describe(target, version)
}

fn checkpoint(shared: &Shared) -> Result<Option<Arc<waldelta_state::Checkpoint>>> {
    Handle::current().block_on(shared.catalog.own(Duration::ZERO))
}

/// How the replicated tables that a version stands for compare with a cut: whether none is later, and whether all are equal.
fn relation_to(
    offsets: &BTreeMap<String, u64>,
    cut: &BTreeMap<Target, u64>,
    ids: &BTreeMap<Target, String>,
) -> (bool, bool) {
    let pairs = ids.iter().filter_map(|(target, id)| {
        Some((offsets.get(&format!("{target}@{id}"))?, cut.get(target)?))
    });
    (pairs.clone().all(|(own, cut)| own <= cut), pairs.clone().all(|(own, cut)| own == cut))
}

/// A dynamic table's newest version that is not ahead of a cut, and whether it stands exactly at that cut.
fn version_at(
    shared: &Shared,
    head: &Version,
    cut: &BTreeMap<Target, u64>,
) -> Result<Option<(u64, bool)>> {
    let (mut ids, mut is_whole) = (BTreeMap::new(), true);
    for name in head.offsets_at(head.number)?.unwrap_or_default().into_keys() {
        let Some(target) = target_of(&name) else { continue };
        let Some(input) = shared.source(&target).version(None)? else { continue };
        let is_own = checkpoint(shared)?.is_some_and(|own| Some(own.pipeline) == input.pipeline());
        is_whole &= cut.contains_key(&target) || !is_own;
        ids.insert(target, input.table_id().to_owned());
    }
    // Versions that are gone count as early, so the search ends at the last that is not ahead.
    let (mut low, mut high) = (0, head.number + 1);
    while low < high {
        let middle = low + (high - low) / 2;
        match head.offsets_at(middle)?.is_none_or(|offsets| relation_to(&offsets, cut, &ids).0) {
            true => low = middle + 1,
            false => high = middle,
        }
    }
    let Some(number) = low.checked_sub(1).filter(|_| is_whole) else { return Ok(None) };
    Ok(head.offsets_at(number)?.map(|offsets| (number, relation_to(&offsets, cut, &ids).1)))
}

impl Engine {
    /// Those of these dynamic tables of which some version has come from one of `inputs`.
    pub async fn past_readers(
        &self,
        targets: Vec<Target>,
        inputs: BTreeSet<Target>,
    ) -> Result<BTreeSet<Target>> {
        self.blocking(move |shared| {
            let mut readers = BTreeSet::new();
            for target in targets {
                if let Some(head) = shared.source(&target).version(None)?
                    && !tables_ever_read(&head)?.is_disjoint(&inputs)
                {
                    readers.insert(target);
                }
            }
            Ok(readers)
        })
        .await
    }

    /// For each of these dynamic tables that has one, a version that equals its query at the cut.
    pub async fn versions_at(
        &self,
        targets: Vec<Target>,
        cut: Cut,
    ) -> Result<BTreeMap<Target, u64>> {
        self.blocking(move |shared| {
            let mut versions = BTreeMap::new();
            for target in targets {
                if let Some(head) = shared.source(&target).version(None)?
                    && let Some((number, true)) = version_at(shared, &head, &cut.versions)?
                {
                    versions.insert(target, number);
                }
            }
            Ok(versions)
        })
        .await
    }
}
