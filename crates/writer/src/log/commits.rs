//! Writes one commit, or reads one back.

use std::collections::BTreeMap;

use waldelta_storage::PutOutcome;

use super::actions::{Action, Add, LoggedAction, Metadata, Provenance};
use super::names::{commit_name, folder, stored_names};
use super::{convert, unreadable};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::threads::block_on;

/// Writes exactly `version`, or nothing.
pub(crate) fn commit(
    destination: &Destination,
    version: u64,
    actions: &[Action],
) -> Result<(), WriterError> {
    let mut lines = Vec::new();
    for action in actions {
        serde_json::to_writer(&mut lines, action).map_err(WriterError::damaged)?;
        lines.push(b'\n');
    }
    match block_on(folder(destination).put_if_absent(&commit_name(version), lines.into()))? {
        PutOutcome::Written => Ok(()),
        PutOutcome::FoundWritten => {
            let table = destination.folder.location();
            tracing::info!(table, version, "read back a commit whose reply was lost: it landed");
            Ok(())
        }
        PutOutcome::Taken => Err(WriterError::Conflict { version }),
    }
}

/// What one commit did.
#[derive(Default)]
pub(crate) struct Commit {
    /// None if another engine wrote it.
    pub(crate) provenance: Option<Provenance>,
    pub(crate) operation: String,
    pub(crate) changes_rows: bool,
    pub(crate) removes_rows: bool,
    pub(crate) metadata: Option<Metadata>,
    pub(crate) adds: Vec<Add>,
    /// The paths of the files that it removes, or adds again with another deletion vector.
    pub(crate) removes: Vec<String>,
    pub(crate) change_files: Vec<Add>,
    /// Of the inputs that have a name.
    pub(crate) offsets: BTreeMap<String, u64>,
    /// Of its bytes.
    pub(crate) digest: u64,
}

impl Commit {
    pub(crate) async fn read(
        destination: &Destination,
        version: u64,
    ) -> Result<Option<Commit>, WriterError> {
        let Some(bytes) = folder(destination).get(&commit_name(version)).await? else {
            return Ok(None);
        };
        let digest = xxhash_rust::xxh3::xxh3_64(&bytes);
        let mut commit =
            Commit { operation: "unknown operation".into(), digest, ..Commit::default() };
        for action in serde_json::Deserializer::from_slice(&bytes).into_iter::<LoggedAction>() {
            let action = action.map_err(|error| unreadable(destination, &error))?;
            if let Some(info) = action.commit_info {
                commit.provenance = convert(&info["waldelta"]).ok();
                commit.operation = info["operation"].as_str().map_or(commit.operation, Into::into);
            }
            if let Some(remove) = action.remove {
                commit.removes_rows |= remove.data_change;
                commit.removes.push(remove.path);
            }
            if let Some(txn) = action.txn
                && let Some((_, input)) = txn.app_id.split_once('/')
            {
                commit.offsets.insert(input.into(), txn.version as u64);
            }
            commit.metadata = action.meta_data.or(commit.metadata);
            commit.adds.extend(action.add);
            commit.change_files.extend(action.cdc);
        }
        commit.changes_rows = commit.removes_rows || commit.adds.iter().any(|add| add.data_change);
        Ok(Some(commit))
    }

    /// The data, deletion vector and change files that it brings.
    pub(crate) fn files(&self) -> Vec<String> {
        let all = self.adds.iter().chain(&self.change_files);
        all.flat_map(|add| stored_names(&add.path, add.deletion_vector.as_ref())).collect()
    }
}

/// Whether log clean-up has left this version.
pub fn has_version(destination: &Destination, version: u64) -> Result<bool, WriterError> {
    Ok(block_on(folder(destination).exists(&commit_name(version)))?)
}
