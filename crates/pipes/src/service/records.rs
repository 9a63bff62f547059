//! What pipes keep in the pipeline's state. None of it decides a table's rows.

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::{TableName, Target};
use waldelta_state::{ColumnRange, Shelf, StateStore};

pub(super) const LEASES: &str = "pipe-leases";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PipeState {
    Loading,
    /// It has a fault that may pass, and tries again.
    Stalled,
    /// It needs an operator. A pipe of files goes on with those that it can read.
    Failed,
    Paused,
    /// No process runs it.
    #[default]
    Stopped,
}

/// How one pipe stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) name: TableName,
    pub(super) state: PipeState,
    pub(super) reason: Option<String>,
    pub(super) version: Option<u64>,
    pub(super) rows: Option<u64>,
    pub(super) rejected: u64,
    pub(super) lag: Option<u64>,
}

impl Record {
    pub(super) fn new(name: TableName) -> Self {
        Self {
            name,
            state: PipeState::Stopped,
            reason: None,
            version: None,
            rows: None,
            rejected: 0,
            lag: None,
        }
    }
}

/// What a command wants of a pipe.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    CatchUp,
    Resync {
        range: Option<ColumnRange>,
        may_discard: bool,
    },
    /// `erase` has a column and a value.
    Maintain {
        purge: bool,
        erase: Option<(String, String)>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) id: Uuid,
    /// In seconds since 1970.
    pub(super) made_at: i64,
    pub(super) targets: Vec<Target>,
    pub(super) ask: Ask,
}

impl Request {
    pub(super) fn answer_id(&self, target: &Target) -> String {
        format!("{}-{}", self.id, target.record_id())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Why it was not done.
    pub failure: Option<String>,
    /// Whether that may pass by itself.
    pub may_pass: bool,
    /// How many rows an erasure removed. None if the pipe does not know its column.
    pub erased: Option<u64>,
    pub files_deleted: usize,
}

impl Outcome {
    pub(super) fn failed(reason: impl ToString, may_pass: bool) -> Self {
        Self { failure: Some(reason.to_string()), may_pass, ..Self::default() }
    }
}

pub(super) struct Records {
    pub(super) pipes: Shelf<Record>,
    pub(super) requests: Shelf<Request>,
    pub(super) answers: Shelf<Outcome>,
}

impl Records {
    pub(super) fn new(state: &StateStore) -> Self {
        Self {
            pipes: state.shelf("pipes"),
            requests: state.shelf("pipe-requests"),
            answers: state.shelf("pipe-answers"),
        }
    }
}
