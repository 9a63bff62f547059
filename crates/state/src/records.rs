//! Cuts, the offsets of the change feed's consumers, and the results of `verify`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use waldelta_model::{Lsn, Target};

/// Sorts by age, and is all that finding a cut needs, so it is the stored name too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutId {
    pub epoch: u32,
    pub lsn: Lsn,
    /// Of the last transaction in it, by the source's clock, in microseconds since 1970.
    pub time: i64,
}

impl CutId {
    pub(crate) fn name(&self) -> String {
        format!("{:08x}-{:016x}-{}", self.epoch, self.lsn.0, self.time)
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        let mut parts = name.splitn(3, '-');
        let epoch = u32::from_str_radix(parts.next()?, 16).ok()?;
        Some(Self {
            epoch,
            lsn: Lsn(u64::from_str_radix(parts.next()?, 16).ok()?),
            time: parts.next()?.parse().ok()?,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cut {
    pub id: CutId,
    pub versions: BTreeMap<Target, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Consumer {
    pub target: Target,
    /// Of letters, digits, `_` and `-`.
    pub name: String,
    /// The Delta table's id, to which `version` belongs.
    pub table_id: String,
    /// The last one that it has dealt with.
    pub version: u64,
}

impl Consumer {
    pub(crate) fn id(target: &Target, name: &str) -> String {
        format!("{}+{name}", target.record_id())
    }
}

/// The last one of a target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verification {
    pub target: Target,
    /// Milliseconds since 1970.
    pub time: u64,
    pub equal: bool,
}
