//! This module carries a table's rows across a change of its columns.
//!
//! A *migration* needs no source, and is for changes that are known to have altered no value. After any
//! other, a mirror is simply copied again. The other modes hold rows that the source no longer has, so a
//! rebuild pairs their old columns with the new ones, keeps the dropped ones, and rewrites the rows
//! if a type, a mask or a partition has changed.

mod migration;
mod rebuild_plan;
mod reshape;
mod rewrite;
mod stored;

pub use self::migration::Migration;
pub(crate) use self::migration::MigrationPlan;
pub use self::rebuild_plan::RebuildPlan;
pub(crate) use self::reshape::ReshapePlan;
pub use self::reshape::Reshaping;
pub(crate) use self::stored::{has_comparable_keys, with_stored};
