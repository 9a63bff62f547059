//! Has large queries take turns. Each uses all cores, so together they would only need more memory.
//! A turn is short, so that a slow query keeps no other waiting for long.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::Effort;
use crate::error::Result;

const LONGEST_TURN: Duration = Duration::from_secs(5);

/// When each running query began.
type Running = Arc<Mutex<Vec<Weak<Instant>>>>;

#[derive(Default)]
pub(super) struct Turns(Running);

pub(super) struct Turn {
    running: Running,
    own: Arc<Instant>,
}

impl Turns {
    pub(super) fn take(&self, effort: &Effort) -> Result<Turn> {
        loop {
            let mut running = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            running.retain(|other| other.strong_count() > 0);
            if running.iter().filter_map(Weak::upgrade).all(|began| began.elapsed() > LONGEST_TURN)
            {
                let own = Arc::new(Instant::now());
                running.push(Arc::downgrade(&own));
                return Ok(Turn { running: self.0.clone(), own });
            }
            drop(running);
            effort.check()?;
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Turn {
    /// Whether another large query is running.
    pub(super) fn has_company(&self) -> bool {
        let running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        running.iter().filter_map(Weak::upgrade).any(|other| !Arc::ptr_eq(&other, &self.own))
    }
}
