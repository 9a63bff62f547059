//! The ways in which a query or a refresh fails, grouped by what mends them.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use waldelta_model::Severity;
use waldelta_state::StateError;
use waldelta_storage::StorageError;
use waldelta_writer::WriterError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// No message quotes a value of a table.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    // Other SQL or another configuration mends these.
    #[error("{0}")]
    Sql(String),
    #[error(
        "it needs more memory than sql.memory allows, in an operator that cannot spill. Raise sql.memory"
    )]
    Memory,
    #[error("it took longer than sql.timeout, which is {} s. Raise that, or simplify the SQL", .0.as_secs_f64())]
    Timeout(Duration),

    // Other rows in the inputs mend these.
    #[error("{0}")]
    Data(String),
    /// The plan is made again with this scale, if a decimal can have it.
    #[error(
        "a numeric value has {0} decimal places, which is too many. Round it, or cast it to double precision"
    )]
    NeedsScale(u32),
    #[error("its input {0} has failed")]
    InputFailed(String),

    // Trying again may help.
    #[error("{0}")]
    Waiting(String),
    #[error(transparent)]
    Writer(Arc<WriterError>),
    #[error(transparent)]
    State(Arc<StateError>),
    #[error("interrupted")]
    Interrupted,

    /// An incremental refresh gives up with this, and a full one follows.
    #[error("{0}")]
    TooCostly(String),
    #[error("the SQL engine met a fault of its own: {0}. Please report that, with the SQL")]
    Engine(String),
}

impl Error {
    pub fn severity(&self) -> Severity {
        match self {
            Self::Sql(_) => Severity::Usage,
            _ if self.may_pass() => Severity::Transient,
            _ => Severity::Operator,
        }
    }

    /// Whether the same work on the same inputs may succeed later.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self, Self::Waiting(_) | Self::Writer(_) | Self::State(_) | Self::Interrupted)
    }

    pub(crate) fn data(message: impl Into<String>) -> Self {
        Self::Data(message.into())
    }

    pub(crate) fn sql(message: impl Into<String>) -> Self {
        Self::Sql(message.into())
    }
}

impl From<WriterError> for Error {
    fn from(error: WriterError) -> Self {
        Self::Writer(error.into())
    }
}

impl From<StorageError> for Error {
    fn from(error: StorageError) -> Self {
        WriterError::from(error).into()
    }
}

impl From<StateError> for Error {
    fn from(error: StateError) -> Self {
        Self::State(error.into())
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::DivideByZero => Self::data("division by zero"),
            ArrowError::ArithmeticOverflow(_) => Self::data("integer out of range"),
            other => Self::Engine(other.to_string()),
        }
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        match error.find_root() {
            DataFusionError::ResourcesExhausted(reason) => {
                tracing::debug!(reason, "a query ran out of memory");
                Self::Memory
            }
            DataFusionError::External(own) if own.is::<Self>() => {
                own.downcast_ref::<Self>().cloned().unwrap_or(Self::Interrupted)
            }
            DataFusionError::IoError(error) => Self::Waiting(format!(
                "cannot spill to disk: {error}. Free some space, or change cache_dir"
            )),
            other => Self::Engine(other.strip_backtrace()),
        }
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(error.into())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        if error.is_panic() { Self::Engine(error.to_string()) } else { Self::Interrupted }
    }
}

impl From<waldelta_state::LeaseError> for Error {
    fn from(error: waldelta_state::LeaseError) -> Self {
        match error {
            waldelta_state::LeaseError::State(error) => error.into(),
            waldelta_state::LeaseError::Cache { path, reason } => {
                WriterError::Cache { path, reason }.into()
            }
        }
    }
}
