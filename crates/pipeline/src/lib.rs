//! Runs the parts of waldelta side by side: reloading, metrics, health, and the operators' commands.

mod commands;
mod metrics;
mod pipeline;
mod service;

pub use commands::{
    Bound, ChangesQuery, CheckReport, CutReport, Maintained, Maintenance, Moment, StatusReport,
    TableComparison, TableState, TableStatus, Teardown, VerifyReport, has_numbers_as_text,
    list_tables, setup_script,
};
pub use pipeline::Pipeline;
pub use service::{Service, ServiceSettings};
pub use waldelta_replication::monitor::{Standing, Task};
pub use waldelta_replication::{Error, Gap, MaskKey, OnGap, Settings};
pub use waldelta_state::ColumnRange;
pub use waldelta_storage::{LakeSettings, Site};
pub use waldelta_wal_reader::{Address, CopyLimits, Finding, Level};
pub use waldelta_writer::{DESCRIPTION, Difference, DifferenceKind, ExportFormat};
