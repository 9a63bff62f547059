//! A URL becomes a durable object store with put-if-absent.

mod cloud;
mod error;
mod folder;
mod local;
mod profile;
mod upload;

pub use error::StorageError;
pub use folder::{Entry, Folder, LakeSettings, PutOutcome};
pub use upload::Upload;
