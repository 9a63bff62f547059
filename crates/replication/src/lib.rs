//! Replication from Postgres. `docs/architecture.md` has a map of the folders, and the argument for why
//! every change is applied exactly once.
//!
//! This crate serves `waldelta-pipeline`, which exports all that other programs may rely on.

mod catalog;
mod context;
mod copy;
mod cuts;
mod error;
pub mod fingerprint;
mod lifecycle;
mod maintenance;
pub mod monitor;
pub mod runtime;
pub mod selection;
mod settings;
mod spool;
mod stream;
mod tables;
mod transform;

pub use catalog::{Follower, Plan};
pub use context::{Context, Marker};
pub use copy::{copy_server, decode_rows, range_of};
pub use error::{Error, Gap};
pub use lifecycle::{VANISHED, stopped_by_schema_change, would_discard_partitions};
pub use settings::{OnGap, Settings};
pub use stream::{Attempt, PIN_PATIENCE, Replicator, Role};
pub use transform::{MaskKey, Shape, hidden_columns};
