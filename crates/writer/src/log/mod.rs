//! This module reads and writes a table's Delta log.
//!
//! The `deltalake` library replays the log and writes its checkpoints. Commits are plain
//! put-if-absent writes of our own, because the library's committer lists the whole log each time,
//! and takes the next version after a conflict. That would apply row addresses to a table that has
//! changed.

mod actions;
mod checkpoint;
mod commits;
mod definition;
mod for_readers;
mod names;
mod position;
mod properties;
mod snapshot;

use deltalake::{DeltaTable, DeltaTableBuilder, DeltaTableError};
use waldelta_model::error_chain;

pub(crate) use self::actions::{
    Action, Add, CommitInfo, CommitKind, Descriptor, PartitionValues, Provenance, millis,
};
pub use self::checkpoint::write_checkpoint;
pub(crate) use self::checkpoint::{checkpoint_as_stored, last_checkpoint};
pub use self::commits::has_version;
pub(crate) use self::commits::{Commit, commit};
pub(crate) use self::definition::Definition;
pub use self::for_readers::DESCRIPTION;
pub(crate) use self::for_readers::{Departed, FeedState};
pub(crate) use self::names::{
    CHANGE_FOLDER, commit_name, commits_in, folder, is_data_file_name, is_vector_file_name,
    stored_name, stored_names, vector_file_name, version_of,
};
pub use self::position::Position;
pub(crate) use self::properties::TableProperties;
pub(crate) use self::snapshot::Snapshot;
pub use self::snapshot::{check_ownership, stored_mode, stored_position};
use crate::destination::Destination;
use crate::error::WriterError;

async fn load(
    destination: &Destination,
    version: Option<u64>,
) -> Result<DeltaTable, DeltaTableError> {
    // The library must reach the store through us, so it is told of a table at a store's root.
    let url = url::Url::parse("memory:///").map_err(|e| DeltaTableError::Generic(e.to_string()))?;
    let builder = DeltaTableBuilder::from_url(url.clone())?;
    let builder = builder.with_storage_backend(destination.folder.as_store(), url);
    match version {
        Some(version) => builder.with_version(version).load().await,
        None => builder.load().await,
    }
}

fn unreadable(destination: &Destination, error: &dyn std::error::Error) -> WriterError {
    let location = destination.folder.location().to_owned();
    let text = error_chain(error);
    // A store's error can quote the request, with its signature or token.
    let reason = text.split(['?', '<', '\n']).next().unwrap_or_default().to_owned();
    WriterError::LogUnreadable { location, reason }
}

fn convert<T: serde::de::DeserializeOwned>(from: &impl serde::Serialize) -> serde_json::Result<T> {
    serde_json::from_value(serde_json::to_value(from)?)
}
