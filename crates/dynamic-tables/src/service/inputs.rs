//! Finds the tables that a query reads, and says why one is not in the cuts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use waldelta_model::Target;
use waldelta_state::{Checkpoint, Status};

use super::Condition;
use crate::engine::Shared;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::sql::Reference;

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub(crate) enum Located {
    /// This pipeline replicates it, so cuts say which version to read.
    Own(Target),
    /// Any other table, with its newest version.
    Foreign(Target, u64),
}

impl Located {
    pub(crate) fn target(&self) -> &Target {
        let (Self::Own(target) | Self::Foreign(target, _)) = self;
        target
    }
}

/// Call on a blocking thread.
pub(crate) fn locate(
    shared: &Shared,
    checkpoint: Option<&Checkpoint>,
    reference: &Reference,
) -> Result<Option<Located>> {
    for target in reference.targets() {
        if checkpoint.is_some_and(|it| it.targets.contains_key(&target)) {
            return Ok(Some(Located::Own(target)));
        }
        match shared.source(&target).version(None)? {
            Some(version) if version.pipeline() == checkpoint.map(|it| it.pipeline) => {
                return Ok(Some(Located::Own(target)));
            }
            // The pipeline may have started, and written this, since its checkpoint was looked for.
            Some(_)
                if checkpoint.is_none()
                    && let Some(own) =
                        Handle::current().block_on(shared.catalog.own(Duration::ZERO))? =>
            {
                return locate(shared, Some(&own), reference);
            }
            Some(version) => return Ok(Some(Located::Foreign(target, version.number))),
            None => {}
        }
    }
    Ok(None)
}

/// Where the names in the graph's SQL lead, as of the last look.
#[derive(Default)]
pub(super) struct Inputs {
    found: BTreeMap<Vec<String>, Result<Option<Located>>>,
    checkpoint: Option<Arc<Checkpoint>>,
    looked: Option<Instant>,
}

impl Inputs {
    /// Has the next [`Inputs::look`] be a fresh one.
    pub(super) fn expire(&mut self) {
        self.looked = None;
    }

    /// `is_cut` says whether the newest cut has a table. While it has all inputs, looking costs nothing.
    pub(super) async fn look(
        &mut self,
        shared: &Arc<Shared>,
        graph: &Graph,
        is_cut: impl Fn(&Target) -> bool,
    ) -> Result<()> {
        let references = graph.nodes.iter().flat_map(|node| &node.others);
        let mut open = BTreeMap::new();
        for reference in references {
            match reference
                .targets()
                .into_iter()
                .next()
                .filter(&is_cut)
                .or_else(|| self.own(reference).filter(&is_cut))
            {
                Some(target) => {
                    drop(self.found.insert(reference.parts.clone(), Ok(Some(Located::Own(target)))))
                }
                None => drop(open.insert(reference.parts.clone(), reference.clone())),
            }
        }
        if open.is_empty() || self.looked.is_some_and(|last| last.elapsed() < LOOK_EVERY) {
            return Ok(());
        }
        let is_foreign = |name: &Vec<String>| {
            matches!(self.found.get(name), Some(Ok(Some(Located::Foreign(..)))))
        };
        let age =
            if open.keys().all(is_foreign) { Duration::from_secs(60) } else { Duration::ZERO };
        self.checkpoint = shared.catalog.own(age).await?;
        let (shared, checkpoint) = (shared.clone(), self.checkpoint.clone());
        let find = move || {
            Vec::from_iter(
                open.into_iter()
                    .map(|(name, it)| (name, locate(&shared, checkpoint.as_deref(), &it))),
            )
        };
        self.found.extend(tokio::task::spawn_blocking(find).await?);
        self.looked = Some(Instant::now());
        Ok(())
    }

    fn own(&self, reference: &Reference) -> Option<Target> {
        match self.found.get(&reference.parts) {
            Some(Ok(Some(Located::Own(target)))) => Some(target.clone()),
            _ => None,
        }
    }

    pub(super) fn get(&self, reference: &Reference) -> Result<&Located> {
        match self.found.get(&reference.parts) {
            Some(Ok(Some(located))) => Ok(located),
            Some(Err(error)) => Err(error.clone()),
            _ if self.checkpoint.as_ref().is_none_or(|it| it.cut.is_none()) => Err(Error::Waiting(
                format!("it waits for the table {:?} to be replicated", reference.parts.join(".")),
            )),
            _ => Err(reference.not_found()),
        }
    }

    /// What it means for a dynamic table that a cut lacks this input. None if the input is only slow.
    pub(super) fn hindrance(&self, target: &Target) -> Option<Condition> {
        Some(match self.checkpoint.as_ref()?.targets.get(target).map(|record| &record.status) {
            Some(Status::Streaming(covered)) => Condition::Waiting(format!(
                "its input {target} is stalled: {}",
                covered.stalled.as_ref()?
            )),
            Some(Status::Copying { .. }) => {
                Condition::Waiting(format!("it waits for {target} to be copied"))
            }
            Some(Status::Skipped { reason }) => {
                Condition::Waiting(format!("its input {target} is skipped: {reason}"))
            }
            Some(Status::Failed { reason, .. }) => {
                Condition::Failed(format!("its input {target} has failed: {reason}"))
            }
            Some(Status::Ignored) | None => {
                Condition::Failed(format!("its input {target} is not replicated any more"))
            }
        })
    }
}
