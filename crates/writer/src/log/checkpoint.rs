//! Writes Delta checkpoints, and finds the newest.

use super::names::folder;
use super::{load, unreadable};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::threads::block_on;

/// Writes a Delta checkpoint, so that readers need not replay the commits up to `version`. It takes the
/// commits that this process has written from memory.
pub fn write_checkpoint(destination: &Destination, version: u64) -> Result<(), WriterError> {
    checkpoint_as_stored(&destination.remembering(), version)
}

/// For work that may have no open writer, and so cannot rely on the commits in memory.
pub(crate) fn checkpoint_as_stored(
    destination: &Destination,
    version: u64,
) -> Result<(), WriterError> {
    let written = block_on(async {
        deltalake::checkpoints::create_checkpoint(&load(destination, Some(version)).await?, None)
            .await
    });
    written.map_err(|error| unreadable(destination, &error))
}

/// The version of the newest Delta checkpoint that `_last_checkpoint` knows of.
pub(crate) fn last_checkpoint(destination: &Destination) -> Result<u64, WriterError> {
    let hint = block_on(folder(destination).get("_last_checkpoint"))?;
    let hint = hint.and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
    Ok(hint.and_then(|hint| hint["version"].as_u64()).unwrap_or(0))
}
