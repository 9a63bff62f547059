//! Reads and swaps the checkpoint, whole or in [segments](crate::segments).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::future::try_join_all;
use waldelta_model::Target;

use crate::backend::{Backend, record_name};
use crate::segments::{FORMAT, Head, Placement, Segment};
use crate::{Checkpoint, Revision, StateError, TargetRecord, envelope};

const SEGMENTS: &str = "targets";

type Targets = BTreeMap<Target, TargetRecord>;

pub(crate) struct CheckpointStore {
    backend: Arc<dyn Backend>,
    /// Of the newest revision that was loaded or saved.
    placement: Mutex<Placement>,
}

impl CheckpointStore {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, placement: Mutex::default() }
    }

    fn placement(&self) -> MutexGuard<'_, Placement> {
        self.placement.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Also returns its name for errors.
    async fn head(&self) -> Result<Option<(Revision, Head, String)>, StateError> {
        let Some((revision, body, place)) = self.backend.checkpoint().await? else {
            return Ok(None);
        };
        let what = format!("the checkpoint in {place}");
        let head = match envelope::format_of(&body, &what)? {
            FORMAT => envelope::open(&body, &what)?,
            _ => Head { segments: Vec::new(), checkpoint: envelope::open(&body, &what)? },
        };
        Ok(Some((revision, head, what)))
    }

    pub(crate) async fn load_head(&self) -> Result<Option<(Revision, Checkpoint)>, StateError> {
        let head = self.head().await?;
        Ok(head.map(|(revision, head, _)| (revision, head.checkpoint.with_targets(Targets::new()))))
    }

    pub(crate) async fn load(&self) -> Result<Option<(Revision, Checkpoint)>, StateError> {
        let mut incomplete = None;
        loop {
            let Some((revision, Head { segments, mut checkpoint }, what)) = self.head().await?
            else {
                return Ok(None);
            };
            let bodies = try_join_all(segments.iter().map(|id| self.backend.get(SEGMENTS, id)));
            let bodies = bodies.await?;
            if let Some(missing) = bodies.iter().position(Option::is_none) {
                // A quick writer deletes segments that its newer head no longer names.
                if incomplete.replace(revision) != Some(revision) {
                    continue;
                }
                let reason = format!("{} is missing", record_name(SEGMENTS, &segments[missing]));
                return Err(StateError::Damaged { what, reason });
            }
            let mut in_head = std::mem::take(&mut checkpoint.targets);
            let mut placed = Vec::new();
            for (id, body) in segments.into_iter().zip(bodies.into_iter().flatten()) {
                let mut targets: Targets = envelope::open(&body, &record_name(SEGMENTS, &id))?;
                placed.push(Segment { id, targets: targets.keys().cloned().collect() });
                checkpoint.targets.append(&mut targets);
            }
            let mut placement = self.placement();
            if placement.revision < revision {
                *placement = Placement::new(revision, placed, in_head.keys().cloned().collect());
            }
            checkpoint.targets.append(&mut in_head);
            return Ok(Some((revision, checkpoint)));
        }
    }

    /// `changed` is None if any target may have.
    pub(crate) async fn save(
        &self,
        current: Revision,
        checkpoint: &Checkpoint,
        changed: Option<&BTreeSet<Target>>,
    ) -> Result<(Revision, usize), StateError> {
        // Taken out, so that the save after a failed one builds on nothing.
        let (known, next) = (std::mem::take(&mut *self.placement()), Revision(current.0 + 1));
        let (placement, has_new_segment) = match changed {
            Some(changed) if known.revision == current => {
                known.next(next, &checkpoint.targets, changed)
            }
            _ => Placement::whole(next, &checkpoint.targets),
        };
        let records = |targets: &BTreeSet<Target>| -> BTreeMap<_, _> {
            targets.iter().filter_map(|target| checkpoint.targets.get_key_value(target)).collect()
        };
        let mut size = 0;
        if let Some(Segment { id, targets }) = placement.segments.last().filter(|_| has_new_segment)
        {
            let body = envelope::seal_as(FORMAT, &records(targets));
            size += body.len();
            self.backend.put(SEGMENTS, id, body).await?;
        }
        let body = if placement.segments.is_empty() {
            envelope::seal_as(checkpoint.format(), checkpoint)
        } else {
            let in_head = records(&placement.in_head).into_iter();
            let in_head = in_head.map(|(target, record)| (target.clone(), record.clone()));
            let segments = placement.segments.iter().map(|segment| segment.id.clone()).collect();
            let checkpoint = checkpoint.with_targets(in_head.collect());
            envelope::seal_as(FORMAT, &Head { segments, checkpoint })
        };
        size += body.len();
        self.backend.swap(next, body).await?;
        if has_new_segment && let Err(error) = self.delete_garbage(&placement).await {
            tracing::warn!("cannot delete old parts of the checkpoint: {error}");
        }
        *self.placement() = placement;
        Ok((next, size))
    }

    async fn delete_garbage(&self, placement: &Placement) -> Result<(), StateError> {
        match placement.garbage(&self.backend.list(SEGMENTS).await?) {
            garbage if garbage.is_empty() => Ok(()),
            garbage => self.backend.delete(SEGMENTS, &garbage).await,
        }
    }
}
