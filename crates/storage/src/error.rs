#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error(
        "the lake's URL is not usable: {reason}. Give a path, or a file://, s3://, gs:// or az:// URL"
    )]
    InvalidUrl { reason: String },
    #[error(
        "lake.options has the key {key:?}, which {store} does not know: see docs/configuration.md"
    )]
    UnknownOption { key: String, store: &'static str },
    #[error("the settings for {store} are not usable: {reason}. Check lake.options")]
    InvalidSettings { store: &'static str, reason: String },
    #[error(
        "AWS's configuration files cannot be read: {reason}. Mend ~/.aws/config or ~/.aws/credentials"
    )]
    InvalidProfile { reason: String },
    #[error(
        "{file} has Google credentials of the type {kind:?}, and waldelta takes only \"service_account\" \
         and \"authorized_user\": workload identity federation and impersonation do not work. Use a \
         service account's key, or on GKE and Compute Engine lake.instance_credentials = true"
    )]
    UnsupportedGoogleCredentials { file: String, kind: String },
    #[error(
        "no credentials for {store}: {fix}, or set lake.instance_credentials = true to ask the \
         cloud's instance metadata service"
    )]
    NoCredentials { store: &'static str, fix: &'static str },
    #[error(
        "cannot write to the lake at {location}: {reason}. Check that it exists, and that \
         waldelta's user or credentials may read, write, list and delete there"
    )]
    Unwritable { location: String, reason: String },
    #[error(
        "the store at {location} ignores put-if-absent (If-None-Match), so two writers could \
         overwrite each other's commits. Upgrade it, or use a store with conditional writes"
    )]
    NoConditionalPut { location: String },
    #[error("{location} does not exist")]
    NotFound { location: String },
    #[error("the store refused access to {location}: {reason}. Check or renew the credentials")]
    Refused { location: String, reason: String },
    #[error("the lake is full at {location}: {reason}. Free some space there, or add more")]
    Full { location: String, reason: String },
    #[error("the store failed on {location}: {reason}")]
    Unavailable { location: String, reason: String },
}

impl StorageError {
    /// Whether the fault lies in the configuration. Refused credentials may yet be renewed.
    pub fn is_misconfiguration(&self) -> bool {
        !matches!(
            self,
            Self::NotFound { .. }
                | Self::Refused { .. }
                | Self::Full { .. }
                | Self::Unavailable { .. }
        )
    }

    /// Without the signatures and tokens that the store's own error may repeat.
    pub fn from_store(location: String, error: &object_store::Error) -> Self {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        let reason = describe(error);
        match error {
            NotFound { .. } => Self::NotFound { location },
            PermissionDenied { .. } | Unauthenticated { .. } => Self::Refused { location, reason },
            _ => Self::writing(location, error),
        }
    }

    /// For a write, where nothing is expected to exist yet.
    pub(crate) fn writing(location: String, error: &object_store::Error) -> Self {
        let reason = describe(error);
        if is_full(error) {
            Self::Full { location, reason }
        } else {
            Self::Unavailable { location, reason }
        }
    }
}

/// Whether a disk or a quota has no room, or a store answered with HTTP's status for that.
pub(crate) fn is_full(error: &object_store::Error) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    let mut local = causes.filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    local.any(|cause| matches!(cause.kind(), StorageFull | QuotaExceeded))
        || error.to_string().contains("507 Insufficient Storage")
}

/// The error and its root cause on one line. Query strings go, since they can hold a signature.
pub(crate) fn describe(error: &object_store::Error) -> String {
    let mut text = error.to_string();
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    if let Some(root) = causes.last().map(ToString::to_string).filter(|root| !text.contains(root)) {
        text = format!("{text}: {root}");
    }
    let without_query = |word: &'_ str| match word.split_once('?') {
        Some((address, _)) if address.contains("://") => address.to_owned(),
        _ => word.to_owned(),
    };
    // S3's error documents repeat the request, session token included.
    if let Some(end) = text.find("</Message>") {
        text.truncate(end);
    }
    text.split_whitespace().map(without_query).collect::<Vec<_>>().join(" ")
}
