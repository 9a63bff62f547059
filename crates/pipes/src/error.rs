//! The ways in which a pipe fails, grouped by what mends them.

use deltalake::arrow::error::ArrowError;
use waldelta_state::{LeaseError, StateError};
use waldelta_storage::StorageError;
use waldelta_writer::WriterError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // Trying again may help.
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    State(#[from] StateError),
    #[error(transparent)]
    Lease(#[from] LeaseError),
    #[error("{0}")]
    Unavailable(String),
    #[error("interrupted")]
    Interrupted,

    // These concern one file or one request.
    #[error("{0}")]
    Unreadable(String),
    #[error("{0}")]
    TooLarge(String),

    // These mostly need an operator.
    #[error(transparent)]
    Writer(#[from] WriterError),
    #[error("{0}")]
    Stopped(String),
}

impl Error {
    pub fn may_pass(&self) -> bool {
        use WriterError::{Abandoned, Cache, Conflict, LogUnreadable, Storage};
        match self {
            Self::Storage(error) | Self::State(StateError::Storage(error)) => {
                !error.is_misconfiguration()
            }
            Self::State(_) | Self::Lease(_) | Self::Unavailable(_) | Self::Interrupted => true,
            Self::Writer(error) => {
                matches!(
                    error,
                    Storage(_) | Cache { .. } | Conflict { .. } | LogUnreadable { .. } | Abandoned
                )
            }
            Self::Unreadable(_) | Self::TooLarge(_) | Self::Stopped(_) => false,
        }
    }
}

pub(crate) fn no_thread(error: std::io::Error) -> Error {
    Error::Unavailable(format!("cannot start a thread: {error}"))
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::Stopped(format!(
            "waldelta cannot put these rows together: {error}. Please report that"
        ))
    }
}

/// A reader of ours puts its own error inside. Any other is a decompressor's.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            Self::Unreadable(format!(
                "it is damaged, cut short, or not compressed as it says: {error}"
            ))
        })
    }
}
