//! A URL becomes a durable object store with put-if-absent.

mod cloud;
mod error;
mod folder;
mod listing;
mod local;
mod profile;
mod recent;
mod site;
mod space;
mod upload;

pub use error::StorageError;
pub use folder::{Entry, Folder, LakeSettings, PutOutcome};
pub use site::Site;
pub use space::{free_bytes, is_disk_full};
pub use upload::Upload;
