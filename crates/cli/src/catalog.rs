//! The SQL that registers the tables in a query engine.

use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Dialect {
    Duckdb,
    Spark,
    Databricks,
    Trino,
    Clickhouse,
}

pub(crate) struct Registration<'a> {
    pub(crate) schema: &'a str,
    pub(crate) table: String,
    pub(crate) location: &'a str,
    /// Set for a cut.
    pub(crate) version: Option<u64>,
}

impl Dialect {
    fn name(self, name: &str) -> String {
        match self {
            Self::Duckdb | Self::Trino => format!("\"{}\"", name.replace('"', "\"\"")),
            Self::Spark | Self::Databricks => format!("`{}`", name.replace('`', "``")),
            Self::Clickhouse => format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`")),
        }
    }

    fn text(self, text: &str) -> String {
        match self {
            Self::Duckdb | Self::Trino => format!("'{}'", text.replace('\'', "''")),
            _ => format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'")),
        }
    }

    fn register(
        self,
        Registration { schema, table, location, version }: &Registration<'_>,
    ) -> Vec<String> {
        let (name, at) =
            (format!("{}.{}", self.name(schema), self.name(table)), self.text(location));
        let view =
            |source: String| format!("CREATE OR REPLACE VIEW {name} AS SELECT * FROM {source}");
        let register = |table: &str| {
            format!(
                "CALL system.register_table(schema_name => {}, table_name => {}, table_location => {at})",
                self.text(schema),
                self.text(table)
            )
        };
        match (self, version) {
            (Self::Duckdb, None) => vec![view(format!("delta_scan({at})"))],
            (Self::Duckdb, Some(version)) => {
                let attached = self.name(&format!("{schema}.{table}@{version}"));
                vec![
                    format!(
                        "ATTACH IF NOT EXISTS {at} AS {attached} (TYPE delta, VERSION {version})"
                    ),
                    view(attached),
                ]
            }
            (Self::Spark | Self::Databricks, None) => {
                vec![format!("CREATE TABLE IF NOT EXISTS {name} USING DELTA LOCATION {at}")]
            }
            (Self::Spark | Self::Databricks, Some(version)) => {
                vec![view(format!("delta.{} VERSION AS OF {version}", self.name(location)))]
            }
            (Self::Trino, None) => vec![register(table)],
            (Self::Trino, Some(version)) => {
                let base = format!("{table}_all_versions");
                vec![
                    register(&base),
                    view(format!(
                        "{}.{} FOR VERSION AS OF {version}",
                        self.name(schema),
                        self.name(&base)
                    )),
                ]
            }
            (Self::Clickhouse, _) => {
                let function =
                    if location.starts_with('/') { "deltaLakeLocal" } else { "deltaLake" };
                let pin = version
                    .map(|version| format!(" SETTINGS delta_lake_snapshot_version = {version}"));
                vec![view(format!("{function}({at}){}", pin.unwrap_or_default()))]
            }
        }
    }

    pub(crate) fn statements(self, tables: &[Registration<'_>]) -> Vec<String> {
        let container = if self == Self::Clickhouse { "DATABASE" } else { "SCHEMA" };
        let schemas: BTreeSet<_> = tables.iter().map(|table| table.schema).collect();
        let schemas = schemas
            .into_iter()
            .map(|schema| format!("CREATE {container} IF NOT EXISTS {}", self.name(schema)));
        schemas
            .chain(tables.iter().flat_map(|table| self.register(table)))
            .map(|statement| statement + ";")
            .collect()
    }
}
