//! The ways in which writing a table fails, grouped by what mends them.

use std::path::PathBuf;

use deltalake::arrow::error::ArrowError;
use deltalake::parquet::errors::ParquetError;
use waldelta_storage::StorageError;

#[derive(Debug, thiserror::Error)]
pub enum WriterError {
    // Trying again, with a writer that is opened anew, may help.
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error("cannot use the cache at {}: {reason}. Free some space, or change cache_dir", path.display())]
    Cache { path: PathBuf, reason: String },
    #[error("somebody else committed version {version}")]
    Conflict { version: u64 },
    #[error("cannot read the Delta log at {location}: {reason}")]
    LogUnreadable { location: String, reason: String },
    #[error("an earlier write to the table failed")]
    Abandoned,

    // A rebuild mends these.
    #[error("the lake lacks {count} of the rows that the source updated or deleted")]
    RowsNotFound { count: usize },
    #[error("a row came without an out-of-line value, and the lake has no earlier version of it")]
    ValueNotSent,
    #[error("the Delta table is not as it was left: {reason}")]
    Altered { reason: String },
    #[error("a file of the table is missing or damaged: {reason}")]
    Damaged { reason: String },

    // These need an operator.
    #[error(
        "{location} holds a table or files that this pipeline did not write. Move them away, or \
         give the table another `target`"
    )]
    ForeignFolder { location: String },
    #[error(
        "another engine changed the table's rows in version {version} ({operation}). `waldelta \
         verify` shows how; `waldelta resync` replaces them with the source's"
    )]
    ForeignWrite { version: u64, operation: String },
    #[error(
        "the Delta table uses {feature}, which waldelta does not write. Turn that off, or move \
         the table away and run `waldelta resync`"
    )]
    Unsupported { feature: String },
    #[error(
        "the Delta table has waldelta's format {found}, which is newer than this release's. Upgrade waldelta"
    )]
    NewerFormat { found: String },
    #[error(
        "column {column:?} holds a value that cannot be stored: {reason}. Text must be valid \
         UTF-8. Mend the value in the source, then run `waldelta resync`"
    )]
    InvalidValue { column: String, reason: String },
    #[error(
        "the lake has this target as {stored}, with rows that the source no longer has, and {wanted} would discard \
         them. Restore the option, or give the new mode another `target`, or confirm with `waldelta resync \
         --discard-history`"
    )]
    WouldDiscard { stored: &'static str, wanted: &'static str },
    #[error(
        "waldelta met a fault of its own while it wrote the table: {reason}. Please report that. A \
         restart, or `waldelta resync`, tries the table again"
    )]
    Panicked { reason: String },
}

/// Runs `work`, and turns its panic into an error. The same rows would cause the same panic again,
/// so it must not pass for a fault that a retry mends. A [`crate::TableWriter`] that a panic
/// interrupted refuses further work by itself.
pub fn catch_panic<T, E: From<WriterError>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str);
        let reason = message.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").into();
        Err(WriterError::Panicked { reason }.into())
    })
}

impl WriterError {
    pub(crate) fn damaged(reason: impl ToString) -> Self {
        Self::Damaged { reason: reason.to_string() }
    }

    /// For a file that the log names.
    pub(crate) fn reading(error: StorageError) -> Self {
        match error {
            StorageError::NotFound { .. } => Self::damaged(error),
            other => Self::Storage(other),
        }
    }
}

impl From<ArrowError> for WriterError {
    fn from(error: ArrowError) -> Self {
        Self::damaged(error)
    }
}

impl From<ParquetError> for WriterError {
    /// Finds the store's own error inside, where there is one.
    fn from(error: ParquetError) -> Self {
        let ParquetError::External(cause) = error else { return Self::damaged(error) };
        let cause = match cause.downcast::<std::io::Error>() {
            Ok(io) if io.get_ref().is_none() => return Self::damaged(io),
            Ok(io) => io.into_inner().unwrap_or_else(|| "I/O error".into()),
            Err(other) => other,
        };
        cause.downcast::<StorageError>().map_or_else(Self::damaged, |store| Self::reading(*store))
    }
}
