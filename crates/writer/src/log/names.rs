//! The names of the files in a table's folder and in its log.

use std::time::SystemTime;

use uuid::Uuid;
use waldelta_storage::{Entry as ListedFile, Folder};

use super::actions::Descriptor;
use crate::destination::Destination;

pub(crate) const CHANGE_FOLDER: &str = "_change_data";
const ENCODED_UUID_LENGTH: usize = 20;

pub(crate) fn folder(destination: &Destination) -> Folder {
    destination.folder.child("_delta_log")
}

pub(crate) fn commit_name(version: u64) -> String {
    format!("{version:020}.json")
}

/// The version of a commit or checkpoint file.
pub(crate) fn version_of(entry: &ListedFile) -> Option<u64> {
    entry.name.split_once('.').filter(|(digits, _)| digits.len() == 20)?.0.parse().ok()
}

/// The commits in a listing of the log, oldest first, each with its time.
pub(crate) fn commits_in(log: &[ListedFile]) -> Vec<(u64, SystemTime)> {
    let commit = |entry: &ListedFile| {
        let version = version_of(entry).filter(|&version| entry.name == commit_name(version))?;
        Some((version, entry.modified))
    };
    log.iter().filter_map(commit).collect()
}

pub(crate) fn is_data_file_name(name: &str) -> bool {
    name.starts_with("wd-") && name.ends_with(".parquet")
}

pub(crate) fn vector_file_name(id: Uuid) -> String {
    format!("deletion_vector_{id}.bin")
}

pub(crate) fn is_vector_file_name(name: &str) -> bool {
    name.starts_with("deletion_vector_") && name.ends_with(".bin")
}

impl Descriptor {
    /// The file that holds the vector, relative to the table. None if it is not in such a file.
    pub(crate) fn file(&self) -> Option<String> {
        let text = Some(&self.path_or_inline_dv).filter(|_| self.storage_type == "u")?;
        let (folder, id) = text.split_at_checked(text.len().checked_sub(ENCODED_UUID_LENGTH)?)?;
        let name = vector_file_name(Uuid::from_slice(&z85::decode(id).ok()?).ok()?);
        Some(if folder.is_empty() { name } else { format!("{folder}/{name}") })
    }
}

/// A path in the log is a URI; the store has the file under its decoded name.
pub(crate) fn stored_name(path: &str) -> String {
    percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned()
}

pub(crate) fn stored_names(path: &str, vector: Option<&Descriptor>) -> Vec<String> {
    [Some(stored_name(path)), vector.and_then(Descriptor::file)].into_iter().flatten().collect()
}
