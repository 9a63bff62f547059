//! Tells what a rebuild would find, before anything is copied.

use waldelta_model::{Mode, TableSchema};

use super::reshape::{ReshapePlan, Reshaping};
use super::stored::has_comparable_keys;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::Snapshot;

/// What a table is, and would be after a rebuild.
pub struct RebuildPlan {
    pub stored_mode: Mode,
    /// Whether it is an `append` table whose rows could still be matched with the source's by key.
    pub has_comparable_keys: bool,
}

impl RebuildPlan {
    /// None if the folder is empty. It refuses one that is somebody else's.
    pub fn of(
        destination: &Destination,
        wanted: &TableSchema,
        reshaping: Reshaping,
    ) -> Result<Option<Self>, WriterError> {
        let Some(snapshot) = Snapshot::load_own(destination)? else { return Ok(None) };
        let stored_mode = snapshot.definition.mode();
        let has_comparable_keys = stored_mode == Mode::Append
            && (snapshot.files.is_empty()
                || has_comparable_keys(
                    &ReshapePlan::new(destination, &snapshot, wanted, reshaping)?.schema,
                ));
        Ok(Some(Self { stored_mode, has_comparable_keys }))
    }
}
