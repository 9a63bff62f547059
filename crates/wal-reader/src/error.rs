use std::fmt;
use std::time::Duration;

use waldelta_model::{Severity, error_chain};

use crate::connection::OLDEST_VERSION;

/// An error as Postgres reported it.
#[derive(Clone, Debug, Default)]
pub struct ServerError {
    /// The SQLSTATE.
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.detail.iter().chain(&self.hint).try_for_each(|more| write!(f, " ({more})"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("the connection string is not usable: {reason}")]
    InvalidAddress { reason: String },
    #[error("cannot reach Postgres at {host}: {reason}. Check the host and port, and that it runs")]
    Unreachable { host: String, reason: String },
    #[error("Postgres at {host} refused the login: {reason}. {fix}")]
    LoginRefused { host: String, reason: String, fix: &'static str },
    #[error("TLS with {host} failed: {reason}. Check sslmode, sslrootcert and the host's name")]
    Tls { host: String, reason: String },
    #[error(
        "{host} is a connection pooler, which cannot carry replication. Give the address of a \
         direct connection to Postgres"
    )]
    Pooler { host: String },
    #[error(
        "{host} is a standby. Point source.url at the primary, or list both hosts in it; \
         source.copy_url may name a standby"
    )]
    Standby { host: String },
    #[error("{host} runs Postgres {version}. Upgrade it to {OLDEST_VERSION} or later")]
    TooOld { host: String, version: u32 },
    #[error("{problem}. {fix}")]
    Misconfigured { problem: String, fix: String },
    #[error("the connection to Postgres broke: {reason}")]
    Disconnected { reason: String },
    #[error("Postgres did not answer for {} s", .0.as_secs())]
    Silent(Duration),
    #[error("Postgres sent a malformed message: {0}")]
    Malformed(&'static str),
    #[error("Postgres reported: {0}")]
    Server(ServerError),
    #[error("the slot is in use by another process")]
    SlotInUse,
    #[error("the table was changed after the copy's snapshot was taken")]
    TableChanged,
    #[error("its copy kept process {blocked_pid} from locking the table")]
    GaveWay { blocked_pid: i32 },
    #[error("the copy was cancelled")]
    Cancelled,
}

impl SourceError {
    pub fn severity(&self) -> Severity {
        match self {
            Self::InvalidAddress { .. }
            | Self::LoginRefused { .. }
            | Self::Tls { .. }
            | Self::Pooler { .. } => Severity::Usage,
            Self::Standby { .. } | Self::TooOld { .. } | Self::Misconfigured { .. } => {
                Severity::Operator
            }
            Self::Server(error) if error.code == "42501" => Severity::Operator,
            _ => Severity::Transient,
        }
    }

    /// Whether the error came while connecting. A failover or a password rotation causes these.
    pub fn is_at_login(&self) -> bool {
        matches!(self, Self::LoginRefused { .. } | Self::Tls { .. } | Self::Standby { .. })
    }

    /// The SQLSTATE, if Postgres reported the error.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Server(error) => Some(&error.code),
            _ => None,
        }
    }

    /// Whether stored text cannot be converted to UTF-8.
    pub fn is_bad_encoding(&self) -> bool {
        matches!(self.code(), Some("22021" | "22P05"))
    }
}

impl From<std::io::Error> for SourceError {
    fn from(error: std::io::Error) -> Self {
        Self::Disconnected { reason: error.to_string() }
    }
}

impl From<tokio_postgres::Error> for SourceError {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(reported) = error.as_db_error() else {
            return Self::Disconnected { reason: error_chain(&error) };
        };
        Self::Server(ServerError {
            code: reported.code().code().to_owned(),
            message: reported.message().to_owned(),
            detail: reported.detail().map(str::to_owned),
            hint: reported.hint().map(str::to_owned),
        })
    }
}
