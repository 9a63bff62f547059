//! A file that has been written, and waits for its commit.

use std::sync::Arc;

use roaring::RoaringBitmap;

use crate::destination::Reservation;
use crate::index::Run;
use crate::log::Add;

/// A durable file that no commit names yet.
///
/// Vacuum leaves the file alone until the last clone is dropped. A writer changes neither the file nor
/// its run, and a run stays mapped after it has left the cache. So a clone is as good as new, whatever a
/// writer that did not commit has done with another clone.
#[derive(Clone)]
pub struct StagedFile {
    pub(crate) add: Add,
    pub(crate) rows: u32,
    /// Its run of the key index. None if it has no use for one, or gets it when a key is first looked up.
    pub(crate) run: Option<Arc<Run>>,
    pub(crate) has_rescued: bool,
    /// Rows that are not to be part of the table.
    pub(crate) deleted: RoaringBitmap,
    pub(crate) reservation: Arc<Reservation>,
}

impl StagedFile {
    pub(crate) fn new(add: Add, rows: u32, reservation: Reservation) -> Self {
        let (deleted, reservation) = (RoaringBitmap::new(), reservation.into());
        Self { add, rows, run: None, has_rescued: false, deleted, reservation }
    }
}
