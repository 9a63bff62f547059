//! Runs the parts of waldelta side by side: reloading, metrics, health, and the operators' commands.

mod commands;
#[cfg(feature = "dynamic-tables")]
mod dynamic;
mod metrics;
mod pipeline;
pub mod pipes;
mod service;

pub use commands::{
    Bound, ChangesQuery, CheckReport, Cost, CutReport, Forgotten, Maintained, Maintenance,
    MaintenanceReport, Moment, StatusReport, StillHeld, TableComparison, TableState, TableStatus,
    Teardown, Unreached, VerifyReport, has_numbers_as_text, list_tables, setup_script,
    setup_script_for_existing_tables, stands_for,
};
#[cfg(feature = "dynamic-tables")]
pub use dynamic::{DynamicState, DynamicStatus, DynamicTables, Explained, Refreshed, Validated};
pub use pipeline::Pipeline;
pub use service::{Service, ServiceSettings};
#[cfg(feature = "dynamic-tables")]
pub use waldelta_dynamic_tables::{QueryFormat, RefreshReport};
pub use waldelta_replication::monitor::{Standing, Task};
pub use waldelta_replication::{Error, Gap, MaskKey, OnGap, Settings};
pub use waldelta_state::ColumnRange;
pub use waldelta_storage::{LakeSettings, Site};
pub use waldelta_wal_reader::{Address, CopyLimits, Finding, Level};
pub use waldelta_writer::{DESCRIPTION, Difference, DifferenceKind, ExportFormat};
