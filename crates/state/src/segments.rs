//! Stores a large checkpoint so that a save costs what has changed.
//!
//! The checkpoint's *head* is swapped at each save. It has the targets that changed lately, and names
//! *segments*: records that never change, and hold the other targets. The head overrides the segments,
//! and a later segment an earlier one. A new segment takes in those that are not much larger than
//! itself, so there are about log2(targets) of them, and a target is rewritten about as often.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::Target;

use crate::{Checkpoint, Revision};

/// The format of a head that names segments, and of the segments.
pub(crate) const FORMAT: u64 = 4;
/// A checkpoint with no more targets is stored whole.
const MOST_TARGETS_WHOLE: usize = 32;
/// Unchanged targets leave the head when there are more than this.
const MOST_IDLE: usize = 16;
/// Fewer leave it once they have been rewritten this often in all, which costs about as much as a segment.
const MOST_REWRITES: usize = 64;
/// A segment that was merged away stays for this many saves, since the lake keeps older heads too.
const KEEP_FOR_REVISIONS: u64 = 12;

#[derive(Serialize, Deserialize)]
pub(crate) struct Head {
    /// Oldest first.
    pub(crate) segments: Vec<String>,
    pub(crate) checkpoint: Checkpoint,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Segment {
    /// The first and the last revision whose changes it has, and a random part.
    pub(crate) id: String,
    pub(crate) targets: BTreeSet<Target>,
}

fn revisions_of(id: &str) -> Option<(u64, u64)> {
    let mut parts = id.split('-');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}

/// Which part of a stored checkpoint has which target.
#[derive(Debug, Default)]
pub(crate) struct Placement {
    pub(crate) revision: Revision,
    pub(crate) segments: Vec<Segment>,
    pub(crate) in_head: BTreeSet<Target>,
    rewrites: usize,
}

impl Placement {
    pub(crate) fn new(
        revision: Revision,
        segments: Vec<Segment>,
        in_head: BTreeSet<Target>,
    ) -> Self {
        Self { revision, segments, in_head, rewrites: 0 }
    }

    /// As [`Placement::next`], but building on no earlier revision.
    pub(crate) fn whole<T>(revision: Revision, all: &BTreeMap<Target, T>) -> (Self, bool) {
        let targets = all.keys().cloned().collect();
        if all.len() <= MOST_TARGETS_WHOLE {
            return (Self::new(revision, Vec::new(), targets), false);
        }
        let segment = Segment { id: segment_id(0, revision), targets };
        (Self::new(revision, vec![segment], BTreeSet::new()), true)
    }

    /// The placement for `revision`, which has `all` targets. Of those, `changed` are new, gone or
    /// different. Also returns whether its last segment is new, and must be written.
    pub(crate) fn next<T>(
        mut self,
        revision: Revision,
        all: &BTreeMap<Target, T>,
        changed: &BTreeSet<Target>,
    ) -> (Self, bool) {
        // No segment can say that a target is gone.
        let is_stale = |target: &Target| {
            !all.contains_key(target) && self.segments.iter().any(|it| it.targets.contains(target))
        };
        if all.len() <= MOST_TARGETS_WHOLE || changed.iter().any(is_stale) {
            return Self::whole(revision, all);
        }
        let mut idle = &self.in_head - changed;
        self.revision = revision;
        self.rewrites += idle.len();
        self.in_head = changed.iter().filter(|it| all.contains_key(it)).cloned().collect();
        if idle.len() <= MOST_IDLE && self.rewrites <= MOST_REWRITES {
            self.in_head.append(&mut idle);
            return (self, false);
        }
        let mut first = revision.0;
        while let Some(mut merged) = self.segments.pop_if(|it| it.targets.len() <= 2 * idle.len()) {
            first = revisions_of(&merged.id).map_or(0, |(first, _)| first);
            idle.append(&mut merged.targets);
        }
        self.segments.push(Segment { id: segment_id(first, revision), targets: idle });
        self.rewrites = 0;
        (self, true)
    }

    /// Those of the stored segments that no head which is still kept can name. A writer that has taken
    /// over meanwhile names only segments of this placement, and ones of later revisions.
    pub(crate) fn garbage(&self, stored: &[String]) -> Vec<String> {
        let spans = Vec::from_iter(stored.iter().filter_map(|id| revisions_of(id)));
        let was_merged = |(first, last): (u64, u64)| {
            spans.iter().any(|&(from, to)| {
                from <= first && last < to && to + KEEP_FOR_REVISIONS <= self.revision.0
            })
        };
        let is_garbage = |id: &&String| {
            self.segments.iter().all(|segment| segment.id != **id)
                && revisions_of(id).is_some_and(was_merged)
        };
        stored.iter().filter(is_garbage).cloned().collect()
    }
}

fn segment_id(first: u64, last: Revision) -> String {
    format!("{first}-{}-{}", last.0, &Uuid::new_v4().simple().to_string()[..12])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(number: u64) -> Target {
        format!("public/t{number}").try_into().unwrap()
    }

    /// A store in which a target's value is the revision that last changed it.
    #[derive(Default)]
    struct Model {
        all: BTreeMap<Target, u64>,
        placement: Placement,
        stored: BTreeMap<String, BTreeMap<Target, u64>>,
        heads: Vec<Vec<String>>,
    }

    impl Model {
        /// Returns how many targets the save wrote.
        fn save(&mut self, changed: impl IntoIterator<Item = u64>, gone: Option<u64>) -> usize {
            let revision = Revision(self.placement.revision.0 + 1);
            let mut changed = BTreeSet::from_iter(changed.into_iter().map(target));
            self.all.extend(changed.iter().map(|target| (target.clone(), revision.0)));
            if let Some(gone) = gone.map(target) {
                self.all.remove(&gone);
                changed.insert(gone);
            }
            let (placement, is_new) =
                std::mem::take(&mut self.placement).next(revision, &self.all, &changed);
            let values = |targets: &BTreeSet<Target>| {
                BTreeMap::from_iter(targets.iter().map(|it| (it.clone(), self.all[it])))
            };
            let mut written = placement.in_head.len();
            if is_new {
                let Segment { id, targets } = placement.segments.last().unwrap();
                self.stored.insert(id.clone(), values(targets));
                written += targets.len();
                for id in placement.garbage(&Vec::from_iter(self.stored.keys().cloned())) {
                    self.stored.remove(&id);
                }
            }
            let segments = placement.segments.iter().flat_map(|it| self.stored[&it.id].clone());
            assert_eq!(BTreeMap::from_iter(segments.chain(values(&placement.in_head))), self.all);
            self.heads.push(placement.segments.iter().map(|it| it.id.clone()).collect());
            let mut kept = self.heads.iter().rev().take(KEEP_FOR_REVISIONS as usize).flatten();
            assert!(kept.all(|id| self.stored.contains_key(id)));
            self.placement = placement;
            written
        }
    }

    #[test]
    fn a_change_to_one_target_writes_one_however_many_there_are() {
        let mut model = Model::default();
        let copied: usize = (0..30).map(|n| model.save(n * 100..n * 100 + 100, None)).sum();
        assert!(copied < 3000 * 6, "{copied}");
        model.save([], None);
        assert!((0..20).all(|_| model.save([7], None) == 1));
    }

    #[test]
    fn any_run_of_saves_reads_back_whole_from_few_segments() {
        let (mut model, mut seed) = (Model::default(), 1u64);
        let mut random = |below: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % below
        };
        for _ in 0..600 {
            let most = [2, 5, 60][random(3) as usize];
            let changed = Vec::from_iter((0..random(most)).map(|_| random(300)));
            model.save(changed, (random(40) == 0).then(|| random(300)));
            assert!(model.placement.segments.len() <= 9 && model.stored.len() <= 40);
        }
    }
}
