use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::{Lsn, Target};

/// Something that a command asks of whichever process is the writer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: Uuid,
    /// Milliseconds since 1970.
    pub made_at: u64,
    pub ask: Ask,
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Has no answer: the writer deletes it once the checkpoint has the rebuilds.
    Resync {
        targets: Vec<Target>,
        /// Set by `verify --repair`, which gives no consent to lose or to show anything.
        #[serde(default)]
        is_repair: bool,
    },
    /// As `Resync`, and also the operator's consent to go on after a gap.
    ResyncAll,
    /// As `Resync`, and also the consent to replace all that the targets hold.
    Discard { targets: Vec<Target> },
    /// As `Resync`, for the rows in a range.
    ResyncRange { target: Target, range: ColumnRange },
    Maintain {
        targets: Vec<Target>,
        purge: bool,
        /// The consent to a shorter `keep`.
        #[serde(default)]
        discard_history: bool,
        #[serde(default)]
        erase: Vec<Erasure>,
    },
    /// As `Resync`. Drops the record of a target that is no longer written.
    Forget { target: Target, deletes_data: bool },
    /// Close a batch exactly at `lsn`. Until that is known, do not move on.
    Pin {
        lsn: Option<Lsn>,
        /// How long to wait for `lsn`, if longer than usual.
        #[serde(default)]
        patience_ms: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// The version of each target that was right at the pinned LSN.
    Pinned { versions: BTreeMap<Target, u64> },
    /// For each target, the files deleted or what went wrong.
    Maintained {
        results: BTreeMap<Target, Result<usize, String>>,
        /// Expired or erased.
        #[serde(default)]
        rows_removed: BTreeMap<Target, u64>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnRange {
    pub column: String,
    /// Inclusive.
    pub from: Option<String>,
    /// Exclusive.
    pub to: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Erasure {
    pub target: Target,
    pub column: String,
    /// The value in each form that the target may have it in. With none, it is only purged.
    pub values: Vec<String>,
    /// Whether the source was seen to have no such row, so that even current ones go.
    pub is_gone: bool,
}
