//! The targets that have left the configuration, and whose Delta tables are still in the lake.

use std::collections::BTreeMap;

use waldelta_model::Target;

use crate::{Shelf, StateError, StateStore, Unwritten};

/// A record stays when its target is written again. Readers pass over it then.
pub struct UnwrittenTargets(Shelf<(Target, Unwritten)>);

impl UnwrittenTargets {
    pub fn of(state: &StateStore) -> Self {
        Self(state.shelf("unwritten"))
    }

    pub async fn all(&self) -> Result<BTreeMap<Target, Unwritten>, StateError> {
        Ok(self.0.all().await?.into_values().collect())
    }

    pub async fn add(&self, target: Target, record: Unwritten) -> Result<(), StateError> {
        self.0.put(&target.record_id(), &(target, record)).await
    }

    pub async fn remove(&self, target: &Target) -> Result<(), StateError> {
        self.0.delete(&[target.record_id()]).await
    }
}

impl Unwritten {
    /// `kind` is what wrote the target, such as "pipe".
    pub fn removed(
        kind: &str,
        target: &Target,
        name: waldelta_model::TableName,
        version: u64,
    ) -> Self {
        let reason = format!(
            "{target} is no longer written, since the configuration no longer has its {kind}. {}",
            Self::advice(target)
        );
        Self { name, version, reason }
    }

    pub fn advice(target: &Target) -> String {
        format!("`waldelta forget {target} --delete-data` deletes it")
    }
}
