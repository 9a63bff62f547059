//! Keys from AWS's shared credentials file. It is read for each request, so that whatever renews
//! temporary keys in it is followed at once.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;

#[derive(Debug)]
pub(crate) struct AwsProfile {
    file: PathBuf,
    profile: String,
}

impl AwsProfile {
    /// The profile that the environment chooses, if it has keys.
    pub(crate) fn find() -> Option<Self> {
        let file = std::env::var_os("AWS_SHARED_CREDENTIALS_FILE")
            .map(PathBuf::from)
            .or_else(|| Some(dirs::home_dir()?.join(".aws/credentials")))?;
        let profile = std::env::var("AWS_PROFILE").unwrap_or_else(|_| "default".into());
        Some(Self { file, profile }).filter(|found| found.read().is_some())
    }

    fn read(&self) -> Option<AwsCredential> {
        let text = std::fs::read_to_string(&self.file).ok()?;
        let header = format!("[{}]", self.profile);
        let value = |key: &str| {
            let section = text.lines().map(str::trim).skip_while(|line| *line != header).skip(1);
            section
                .take_while(|line| !line.starts_with('['))
                .filter_map(|line| line.split_once('='))
                .find(|(name, _)| name.trim().eq_ignore_ascii_case(key))
                .map(|(_, value)| value.trim().to_owned())
        };
        Some(AwsCredential {
            key_id: value("aws_access_key_id")?,
            secret_key: value("aws_secret_access_key")?,
            token: value("aws_session_token"),
        })
    }
}

#[async_trait]
impl CredentialProvider for AwsProfile {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.read().map(Arc::new).ok_or_else(|| object_store::Error::Generic {
            store: "S3",
            source: format!("{} has no keys for [{}]", self.file.display(), self.profile).into(),
        })
    }
}
