//! A pipeline's checkpoint and its operators' requests, kept in the lake or in Postgres.

mod backend;
mod checkpoint;
mod checkpoint_store;
mod cut_log;
mod envelope;
mod error;
mod lake;
mod lease;
mod parts;
mod postgres;
mod records;
mod request;
mod segments;
mod shelf;
mod store;
mod unwritten;

pub use backend::Revision;
pub use checkpoint::{
    Checkpoint, Consent, CopyProgress, Covered, Earlier, Hidden, Hold, Lapse, Retained, Retry,
    Source, Status, TargetRecord, Transaction, Unwritten,
};
pub use cut_log::{Announcement, CutLog};
pub use envelope::{open, seal};
pub use error::StateError;
pub use lease::{Lease, LeaseError, Tenure};
pub use parts::{Leaving, Parts, Unread};
pub use records::{Consumer, Cut, CutId, Verification};
pub use request::{Answer, Ask, ColumnRange, Erasure, Request};
pub use shelf::Shelf;
pub use store::StateStore;
pub use unwritten::UnwrittenTargets;
