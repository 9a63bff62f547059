//! The last few cuts. The newest may lack a table that is slow or being copied, and an older one then serves.

use std::sync::Arc;

use waldelta_model::{Lsn, Target};
use waldelta_state::{Cut, StateStore};

use crate::error::Result;

const KEPT: usize = 16;

/// Sorts cuts by age.
pub(super) type Age = (u32, Lsn);

pub(super) fn age(cut: &Cut) -> Age {
    (cut.id.epoch, cut.id.lsn)
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Cuts(Vec<Arc<Cut>>);

impl Cuts {
    pub(super) fn add(&mut self, cut: Arc<Cut>) {
        let is_same = |known: &Arc<Cut>| {
            age(known) == age(&cut) && known.versions.keys().all(|it| cut.versions.contains_key(it))
        };
        self.0.retain(|known| !is_same(known));
        self.0.insert(self.0.partition_point(|known| age(known) <= age(&cut)), cut);
        if self.0.len() > KEPT {
            // The only cut that has a slow table is the last to go.
            let is_outdone = |at: &usize| {
                let has_all = |newer: &Arc<Cut>| {
                    self.0[*at].versions.keys().all(|it| newer.versions.contains_key(it))
                };
                self.0[at + 1..].iter().any(has_all)
            };
            self.0.remove((0..KEPT).find(is_outdone).unwrap_or(0));
        }
    }

    /// Adds the newest recorded ones.
    pub(super) async fn read(&mut self, state: &StateStore) -> Result<()> {
        for log in [state.partial_cuts(), state.complete_cuts()] {
            if let Some(id) = log.list().await?.pop()
                && let Some(cut) = log.get(id).await?
            {
                self.add(cut.into());
            }
        }
        Ok(())
    }

    pub(super) fn newest(&self) -> Option<&Arc<Cut>> {
        self.0.last()
    }

    pub(super) fn newest_with(&self, targets: &[&Target]) -> Option<&Arc<Cut>> {
        self.0.iter().rfind(|cut| targets.iter().all(|target| cut.versions.contains_key(target)))
    }
}
