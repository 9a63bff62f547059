//! Drives replication: batches, each table's life cycle, retries, and the operators' commands.
//! `docs/architecture.md` has the argument for why every change lands exactly once.

mod acquire;
mod commands;
mod copy;
mod entry;
mod error;
mod filter;
mod mapping;
mod schema_change;
mod selection;
mod service;
mod session;
mod settings;
mod shape;
mod spool;

pub use commands::{
    Bound, ChangesQuery, CutReport, Maintained, Moment, StatusReport, TableComparison, TableState,
    TableStatus, VerifyReport,
};
pub use error::{Error, Gap};
pub use service::Pipeline;
pub use settings::{OnGap, Settings};
pub use shape::MaskKey;
pub use waldelta_state::ColumnRange;
pub use waldelta_storage::LakeSettings;
pub use waldelta_wal_reader::{Address, CopyLimits};
pub use waldelta_writer::{Difference, DifferenceKind, ExportFormat};

fn now_millis() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// Runs the writer's blocking code off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, waldelta_writer::WriterError> + Send + 'static,
) -> Result<T, waldelta_writer::WriterError> {
    tokio::task::spawn_blocking(work).await.unwrap_or(Err(waldelta_writer::WriterError::Abandoned))
}
