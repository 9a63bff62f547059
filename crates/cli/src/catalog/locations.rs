//! A table's location, in the form that an engine takes.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use waldelta_pipeline::Site;

use super::Dialect;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');

/// What follows the bucket or container in a URL.
fn path(location: &str) -> &str {
    let rest = location.split_once("://").map_or(location, |(_, rest)| rest);
    rest.split_once('/').map_or("", |(_, path)| path)
}

impl Dialect {
    /// For all but ClickHouse.
    pub(super) fn url(self, site: &Site, location: &str) -> String {
        let path = path(location);
        match (site, self) {
            // Outside Amazon's and Databricks's own builds, Spark has no `s3://`.
            (Site::S3 { bucket, .. }, Self::Spark) => format!("s3a://{bucket}/{path}"),
            (Site::S3 { bucket, .. }, _) => format!("s3://{bucket}/{path}"),
            (Site::Azure { .. }, Self::Duckdb)
                if location.starts_with("az://") && !location.contains('@') =>
            {
                location.into()
            }
            (Site::Azure { container, host, .. }, _) => {
                format!("abfss://{container}@{host}/{path}")
            }
            // DuckDB looks for the files elsewhere if a plain path has other letters than ASCII's.
            (Site::Disk, Self::Duckdb) if !location.is_ascii() => {
                format!("file://{}", utf8_percent_encode(location, ESCAPED))
            }
            (Site::Disk | Site::Gcs { .. }, _) => location.into(),
        }
    }
}

/// ClickHouse's table function, and its arguments.
pub(super) fn clickhouse_source(site: &Site, location: &str) -> (&'static str, Vec<String>) {
    let path = path(location);
    match site {
        Site::Disk => ("deltaLakeLocal", vec![location.into()]),
        Site::S3 { endpoint: Some(bucket), .. } => ("deltaLake", vec![format!("{bucket}/{path}")]),
        Site::S3 { bucket, .. } => ("deltaLake", vec![format!("s3://{bucket}/{path}")]),
        Site::Gcs { bucket } => {
            ("deltaLake", vec![format!("https://storage.googleapis.com/{bucket}/{path}")])
        }
        Site::Azure { container, endpoint, .. } => {
            ("deltaLakeAzure", vec![endpoint.clone(), container.clone(), path.into()])
        }
    }
}
