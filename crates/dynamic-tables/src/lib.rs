//! Keeps Delta tables equal to SQL queries on other tables of the lake, at a cost that follows the change.
//! `docs/architecture.md` has a map of the folders, and the argument for why every version is right.
//!
//! This crate serves `waldelta-pipeline`, which exports all that other programs may rely on.

mod commands;
mod engine;
mod error;
mod full;
mod functions;
mod graph;
mod incremental;
mod lake;
mod plan;
mod refresh;
mod service;
mod sql;
mod values;

pub use commands::{Comparison, Explanation, Query, QueryFormat, Upcoming};
pub use engine::{Engine, EngineSettings};
pub use error::Error;
pub use graph::Graph;
pub use refresh::{RefreshKind, RefreshReport, Upkeep};
pub use service::{Answer, Condition, Links, Outcome, Record, Records, Request, Totals};
