//! Keeps the targets in line with the source's catalog, and our publications in line with the targets.
//!
//! The stream shows too little of DDL, so the catalog is read in two ways. A *catalog poll* runs beside
//! the loop, and finds out which tables may have changed. The [`Inspector`] then describes those, and each
//! table that is about to be committed, with queries that take no lock on a user's table. Whatever does
//! need such a lock is left to the [`Publisher`], on a connection of its own.

mod adjust;
mod attached;
mod inspector;
mod partitions;
mod plan;
mod poll;
mod publisher;
mod reconcile;
mod round;
mod watch;

pub(crate) use self::attached::{doubtful_partitions, is_attachment_unseen, needs_later_stream};
pub(crate) use self::inspector::Inspector;
pub(crate) use self::partitions::{check_leaf, look_for_lost_partition, look_for_partitions};
pub use self::plan::{Follower, Plan};
pub(crate) use self::poll::await_restore;
pub(crate) use self::watch::{CatalogWatch, PollNumber};
