use waldelta_storage::StorageError;
use waldelta_wal_reader::SourceError;

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error("the state database (state.url): {0}")]
    Postgres(#[from] SourceError),
    #[error("another process changed the checkpoint")]
    Superseded,
    #[error(
        "{what} is damaged: {reason}. Restore it from a backup; \"A damaged checkpoint\" in \
         docs/runbook.md has the other ways on"
    )]
    Damaged { what: String, reason: String },
    #[error("{what} has format {found}, which is newer than this release's. Upgrade waldelta")]
    Newer { what: String, found: u64 },
}
