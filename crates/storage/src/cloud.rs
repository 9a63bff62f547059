//! Clients for S3, Azure and GCS.
//!
//! Without credentials, `object_store` turns to the cloud's instance metadata service. Each builder
//! here lists the combinations of settings that keep it from doing so, and refuses the rest unless
//! the user opted in.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3};
use object_store::azure::{AzureConfigKey as Azure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Gcs};
use object_store::{BackoffConfig, ObjectStore, RetryConfig};

use crate::profile::AwsProfile;
use crate::{LakeSettings, StorageError, error::describe};

type Built = Result<Arc<dyn ObjectStore>, StorageError>;

/// Bounded, so that an outage surfaces as an error and the pipeline decides what to do.
fn retries() -> RetryConfig {
    RetryConfig {
        backoff: BackoffConfig { max_backoff: Duration::from_secs(4), ..Default::default() },
        max_retries: 8,
        retry_timeout: Duration::from_secs(15),
    }
}

fn options<K: FromStr>(
    settings: &LakeSettings,
    store: &'static str,
) -> Result<Vec<(K, String)>, StorageError> {
    let parse = |(key, value): (&String, &String)| match key.to_lowercase().parse() {
        Ok(known) => Ok((known, value.clone())),
        Err(_) => Err(StorageError::UnknownOption { key: key.clone(), store }),
    };
    settings.options.iter().map(parse).collect()
}

fn any_complete<K>(combinations: &[&[K]], value: impl Fn(&K) -> Option<String>) -> bool {
    combinations.iter().any(|keys| keys.iter().all(|key| value(key).is_some()))
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|v| ["1", "true", "on", "yes", "y"].contains(&v.to_lowercase().as_str()))
}

fn finish(store: &'static str, built: object_store::Result<impl ObjectStore>) -> Built {
    match built {
        Ok(client) => Ok(Arc::new(client)),
        Err(error) => Err(StorageError::InvalidSettings { store, reason: describe(&error) }),
    }
}

pub(crate) fn s3(settings: &LakeSettings) -> Built {
    let mut builder = AmazonS3Builder::from_env().with_url(&settings.url).with_retry(retries());
    for (key, value) in options(settings, "S3")? {
        builder = builder.with_config(key, value);
    }
    let combinations: [&[S3]; 4] = [
        &[S3::AccessKeyId],
        &[S3::WebIdentityTokenFile, S3::RoleArn],
        &[S3::ContainerCredentialsRelativeUri],
        &[S3::ContainerCredentialsFullUri, S3::ContainerAuthorizationTokenFile],
    ];
    if !any_complete(&combinations, |key| builder.get_config_value(key)) {
        if let Some(profile) = AwsProfile::find() {
            builder = builder.with_credentials(Arc::new(profile));
        } else if !settings.instance_credentials {
            let fix = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give them in \
                       lake.options or ~/.aws/credentials";
            return Err(StorageError::NoCredentials { store: "S3", fix });
        }
    }
    finish("S3", builder.build())
}

pub(crate) fn azure(settings: &LakeSettings) -> Built {
    let mut builder =
        MicrosoftAzureBuilder::from_env().with_url(&settings.url).with_retry(retries());
    for (key, value) in options(settings, "Azure")? {
        builder = builder.with_config(key, value);
    }
    let combinations: [&[Azure]; 5] = [
        &[Azure::AccessKey],
        &[Azure::Token],
        &[Azure::SasKey],
        &[Azure::ClientId, Azure::AuthorityId, Azure::ClientSecret],
        &[Azure::ClientId, Azure::AuthorityId, Azure::FederatedTokenFile],
    ];
    let given = any_complete(&combinations, |key| builder.get_config_value(key))
        || is_true(builder.get_config_value(&Azure::UseAzureCli))
        || is_true(builder.get_config_value(&Azure::UseEmulator));
    if !given && !settings.instance_credentials {
        let fix = "set AZURE_STORAGE_ACCOUNT_KEY, a SAS token or a service principal, in the \
                   environment or in lake.options";
        return Err(StorageError::NoCredentials { store: "Azure", fix });
    }
    finish("Azure", builder.build())
}

pub(crate) fn gcs(settings: &LakeSettings) -> Built {
    let mut builder =
        GoogleCloudStorageBuilder::from_env().with_url(&settings.url).with_retry(retries());
    for (key, value) in options(settings, "GCS")? {
        builder = builder.with_config(key, value);
    }
    let combinations: [&[Gcs]; 3] =
        [&[Gcs::ServiceAccount], &[Gcs::ServiceAccountKey], &[Gcs::ApplicationCredentials]];
    let gcloud_login = std::env::var_os("HOME").is_some_and(|home| {
        std::path::Path::new(&home)
            .join(".config/gcloud/application_default_credentials.json")
            .exists()
    });
    let given = gcloud_login || any_complete(&combinations, |key| builder.get_config_value(key));
    if !given && !settings.instance_credentials {
        let fix = "set GOOGLE_APPLICATION_CREDENTIALS, or google_service_account in lake.options";
        return Err(StorageError::NoCredentials { store: "GCS", fix });
    }
    finish("GCS", builder.build())
}
