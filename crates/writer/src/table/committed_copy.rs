//! Finds a copy that was committed just before a crash, so that it need not be made again.

use super::Head;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::{Commit, Provenance, commit_name, folder};
use crate::threads::block_on;

/// A copy that is a table's newest commit.
pub struct CommittedCopy {
    pub head: Head,
    /// What [`crate::TableWriter::open_for_copy`] was given.
    pub source: String,
}

/// The copy that was committed after `known_version`, if it is the last thing that happened.
pub fn committed_copy(
    destination: &Destination,
    known_version: Option<u64>,
) -> Result<Option<CommittedCopy>, WriterError> {
    let version = known_version.map_or(0, |known| known + 1);
    let commit = block_on(Commit::read(destination, version))?.and_then(|commit| commit.provenance);
    let Some(Provenance {
        lineage, to, rows, late_rows, rescued_values, source: Some(source), ..
    }) = commit
    else {
        return Ok(None);
    };
    let log = folder(destination);
    if lineage != destination.owner.lineage || block_on(log.exists(&commit_name(version + 1)))? {
        return Ok(None);
    }
    block_on(log.make_durable())?;
    Ok(Some(CommittedCopy {
        head: Head { version, position: to, rows, late_rows, rescued_values },
        source,
    }))
}
