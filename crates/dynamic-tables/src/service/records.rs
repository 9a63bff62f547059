//! What dynamic tables keep in the pipeline's state. None of it decides a table's rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::{DynamicTable, Target};
use waldelta_state::{Cut, Lease, Shelf, StateError, StateStore};

use crate::refresh::{RefreshReport, Upkeep};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// Its definition has not been refreshed yet.
    New,
    /// Its first refresh is running.
    Building {
        rows_read: u64,
    },
    Ready,
    Waiting(String),
    Failed(String),
}

/// How one table stands, for `status`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub definition: DynamicTable,
    pub condition: Condition,
    pub version: Option<u64>,
    pub rows: Option<u64>,
    /// The versions of the replicated tables that it stands for.
    pub inputs: BTreeMap<Target, u64>,
    /// When the last refresh that succeeded began. Times are in microseconds since 1970.
    pub refreshed_at: Option<i64>,
    /// When a change was first seen that it lacks.
    pub behind_since: Option<i64>,
    pub last_refresh: Option<RefreshReport>,
}

impl Record {
    pub fn new(definition: DynamicTable) -> Self {
        let (condition, inputs) = (Condition::New, BTreeMap::new());
        Self {
            definition,
            condition,
            version: None,
            rows: None,
            inputs,
            refreshed_at: None,
            behind_since: None,
            last_refresh: None,
        }
    }
}

/// A command's wish that tables be refreshed at a cut, or at a later one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub id: Uuid,
    pub made_at: i64,
    pub tables: Vec<DynamicTable>,
    /// None if they read no table of this pipeline.
    pub cut: Option<Cut>,
    pub is_full: bool,
    pub upkeep: Upkeep,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub version: u64,
    pub rows: u64,
    pub refresh: Option<RefreshReport>,
    pub files_deleted: usize,
}

/// One process's answer, for the tables of its shard.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// The one at which they were refreshed.
    pub cut: Option<Cut>,
    pub tables: BTreeMap<Target, Result<Outcome, String>>,
}

pub(super) const LEASES: &str = "dynamic-leases";

pub struct Records {
    pub tables: Shelf<Record>,
    pub requests: Shelf<Request>,
    /// An id starts with that of the request.
    pub answers: Shelf<Answer>,
    /// It has one record, which spares other processes a listing of all cuts.
    pub(super) newest_cut: Shelf<Cut>,
}

impl Records {
    pub fn new(state: &StateStore) -> Self {
        Self {
            tables: state.shelf("dynamic-tables"),
            requests: state.shelf("dynamic-requests"),
            answers: state.shelf("dynamic-answers"),
            newest_cut: state.shelf("dynamic-cuts"),
        }
    }

    /// Whether some process refreshes tables.
    pub async fn is_leased(state: &StateStore) -> Result<bool, StateError> {
        Lease::is_held(state, LEASES).await
    }

    pub async fn announce(&self, cut: &Cut) -> Result<(), StateError> {
        self.newest_cut.put("newest", cut).await
    }
}
