//! The warehouses that read Delta tables where they lie. Each statement follows the vendor's own manual.

use waldelta_model::Target;
use waldelta_pipeline::Site;

use super::Dialect;

pub(super) const ATHENA_NEEDS: [&str; 3] = [
    "Athena takes one statement at a time, in a workgroup with engine version 3 and the Glue catalog.",
    "A table that has one of these names stays as it is.",
    "If Athena refuses a table for its deletion vectors, set deletion_vectors = false for that table.",
];
pub(super) const SNOWFLAKE_NEEDS: [&str; 3] = [
    "Run this in the database that is to have the tables, with a role that may create an integration.",
    "Snowflake does not read a table with a change feed, nor follow a change of its Delta protocol.",
    "A table that has one of these names stays as it is. Drop one whose refresh has stopped, and run this again.",
];
pub(super) const BIGQUERY_NEEDS: [&str; 3] = [
    "Run this in the location of the bucket. The default connection of the project must be able to read the lake.",
    "BigQuery does not read timestamp_ntz. Give each Postgres column of the type timestamp the type string, in the option types.",
    "A table that has one of these names stays as it is.",
];
pub(super) const SNOWFLAKE_INTEGRATION: &str = "CREATE CATALOG INTEGRATION IF NOT EXISTS WALDELTA_DELTA \
    CATALOG_SOURCE = OBJECT_STORE TABLE_FORMAT = DELTA ENABLED = TRUE";

impl Dialect {
    /// The error says why it cannot read this lake, or not at a cut.
    pub(crate) fn check(self, site: &Site, is_cut: bool) -> Result<(), &'static str> {
        match (self, site) {
            (Self::Athena | Self::Snowflake | Self::Bigquery, _) if is_cut => {
                Err("this warehouse cannot read a given Delta version. Leave --at out")
            }
            (Self::Athena, Site::S3 { .. }) | (Self::Bigquery, Site::Gcs { .. }) => Ok(()),
            (Self::Athena, _) => Err("Athena reads only from S3. Put the lake at an s3:// URL"),
            (Self::Bigquery, _) => {
                Err("this script is for a lake in Cloud Storage. Put the lake at a gs:// URL")
            }
            (Self::Snowflake, Site::Disk) => Err(
                "Snowflake cannot read a local disk. Put the lake at an s3://, gs:// or az:// URL",
            ),
            _ => Ok(()),
        }
    }
}

pub(super) fn athena(name: &str, url: &str) -> String {
    let location = Dialect::Athena.text(&format!("{url}/"));
    format!(
        "CREATE EXTERNAL TABLE IF NOT EXISTS {name} LOCATION {location} TBLPROPERTIES ('table_type' = 'DELTA')"
    )
}

/// It holds credentials, so the user makes it.
fn snowflake_volume(prefix: &str) -> String {
    format!("{}WALDELTA_LAKE", prefix.to_uppercase())
}

pub(super) fn snowflake_volume_note(prefix: &str) -> String {
    format!(
        "First create the external volume {}, with the lake as its STORAGE_BASE_URL and ALLOW_WRITES = FALSE.",
        snowflake_volume(prefix)
    )
}

pub(super) fn snowflake(name: &str, target: &Target, prefix: &str) -> String {
    format!(
        "CREATE ICEBERG TABLE IF NOT EXISTS {name} EXTERNAL_VOLUME = '{}' CATALOG = 'WALDELTA_DELTA' BASE_LOCATION = {} AUTO_REFRESH = TRUE",
        snowflake_volume(prefix),
        Dialect::Snowflake.text(&format!("{target}/"))
    )
}

pub(super) fn bigquery(name: &str, url: &str) -> String {
    format!(
        "CREATE EXTERNAL TABLE IF NOT EXISTS {name} WITH CONNECTION DEFAULT OPTIONS (format = 'DELTA_LAKE', uris = [{}])",
        Dialect::Bigquery.text(url)
    )
}

#[cfg(test)]
mod tests {
    use waldelta_model::TableName;

    use super::*;
    use crate::catalog::Listed;

    fn last_statement(dialect: Dialect, site: &Site, lake: &str) -> String {
        assert_eq!(dialect.check(site, false), Ok(()));
        assert!(dialect.check(site, true).is_err() && dialect.check(&Site::Disk, false).is_err());
        let name = TableName { schema: "public".into(), table: "orders".into() };
        let target = Target::default_for(&name);
        let table = Listed { location: format!("{lake}/{target}"), name, target };
        dialect.script(site, &[table], "eu_", None).statements.pop().unwrap()
    }

    #[test]
    fn each_warehouse_gets_its_own_statement() {
        let (s3, gcs) =
            (Site::S3 { bucket: "b".into(), endpoint: None }, Site::Gcs { bucket: "b".into() });
        assert_eq!(
            last_statement(Dialect::Athena, &s3, "s3://b/shop"),
            "CREATE EXTERNAL TABLE IF NOT EXISTS `eu_public`.`orders` LOCATION 's3://b/shop/public/orders/' \
             TBLPROPERTIES ('table_type' = 'DELTA');"
        );
        assert_eq!(
            last_statement(Dialect::Snowflake, &s3, "s3://b/shop"),
            "CREATE ICEBERG TABLE IF NOT EXISTS \"EU_PUBLIC\".\"ORDERS\" EXTERNAL_VOLUME = 'EU_WALDELTA_LAKE' \
             CATALOG = 'WALDELTA_DELTA' BASE_LOCATION = 'public/orders/' AUTO_REFRESH = TRUE;"
        );
        assert_eq!(
            last_statement(Dialect::Bigquery, &gcs, "gs://b/shop"),
            "CREATE EXTERNAL TABLE IF NOT EXISTS `eu_public`.`orders` WITH CONNECTION DEFAULT \
             OPTIONS (format = 'DELTA_LAKE', uris = ['gs://b/shop/public/orders']);"
        );
    }
}
