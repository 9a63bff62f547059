//! The versions of one table that refreshes are using. Dependants share them, and so read each commit once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use waldelta_writer::{Destination, Step, Version};

use crate::error::Result;

const REMEMBERED: usize = 4;
/// Past this many commits, a Delta checkpoint is the quicker way to a version.
const LONGEST_STEP: u64 = 20_000;

struct Known {
    version: Arc<Version>,
    /// The digest of the version from which it was reached, and what changed on the way.
    reached: Option<(u64, Arc<Step>)>,
}

pub(crate) struct Source {
    pub(crate) destination: Destination,
    /// Newest last.
    known: Mutex<VecDeque<Known>>,
}

impl Source {
    pub(crate) fn new(destination: Destination) -> Self {
        Self { destination, known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, VecDeque<Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remember(&self, version: Version, reached: Option<(u64, Arc<Step>)>) -> Arc<Version> {
        let (version, mut known) = (Arc::new(version), self.known());
        known.retain(|it| it.version.table_id() == version.table_id());
        if known.len() == REMEMBERED {
            known.pop_front();
        }
        known.push_back(Known { version: version.clone(), reached });
        version
    }

    /// The newest version, unless a number is given. None if there is no such table or version.
    pub(crate) fn version(&self, number: Option<u64>) -> Result<Option<Arc<Version>>> {
        let is_usable = |it: &Arc<Version>| {
            number.is_none_or(|number| (it.number..it.number + LONGEST_STEP).contains(&number))
        };
        let nearest = self
            .known()
            .iter()
            .map(|it| it.version.clone())
            .filter(is_usable)
            .max_by_key(|it| it.number);
        // Even a known version is checked against the log, since the table may have been made anew.
        if let Some(from) = nearest
            && let Some((version, step)) = from.advance(number).ok().flatten()
        {
            return Ok(Some(match version.number == from.number {
                true => from,
                false => self.remember(version, Some((from.digest(), step.into()))),
            }));
        }
        Ok(Version::open(&self.destination, number)?.map(|version| self.remember(version, None)))
    }

    /// None if the log no longer leads from the one to the other.
    pub(crate) fn step(&self, from: &Version, to: &Version) -> Result<Option<Arc<Step>>> {
        if from.table_id() != to.table_id() || to.number - from.number.min(to.number) > LONGEST_STEP
        {
            return Ok(None);
        }
        if from.number == to.number {
            return Ok((from.digest() == to.digest()).then(Arc::default));
        }
        let is_wanted = |it: &&Known| it.version.digest() == to.digest();
        let known = self
            .known()
            .iter()
            .filter(is_wanted)
            .find_map(|it| it.reached.clone().filter(|it| it.0 == from.digest()));
        match known {
            Some((_, step)) => Ok(Some(step)),
            None => Ok(from.advance(Some(to.number))?.map(|(_, step)| step.into())),
        }
    }
}
