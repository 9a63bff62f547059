//! The SQL that registers the tables in a query engine.

mod locations;
mod names;
mod warehouses;

use std::collections::BTreeSet;

use serde::Serialize;
use waldelta_model::{TableName, Target};
use waldelta_pipeline::{CutReport, DESCRIPTION, Site, StatusReport};

/// Trino cannot replace a table by a view, so a cut's views get a schema of their own.
const CUT_SUFFIX: &str = "_cut";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Dialect {
    Duckdb,
    Spark,
    Databricks,
    Trino,
    Clickhouse,
    Athena,
    Snowflake,
    Bigquery,
}

#[derive(Serialize)]
pub(crate) struct Script {
    /// What the reader of the script must know. Each is one line, with no semicolon.
    pub(crate) notes: Vec<String>,
    pub(crate) statements: Vec<String>,
}

/// A table that the lake has.
pub(crate) struct Listed {
    pub(crate) name: TableName,
    pub(crate) target: Target,
    pub(crate) location: String,
}

impl Listed {
    pub(crate) fn replicated(status: &StatusReport) -> Vec<Self> {
        let copied = status.tables.iter().filter(|table| table.version.is_some());
        copied
            .map(|it| Self {
                name: it.source.clone(),
                target: it.target.clone(),
                location: it.location.clone(),
            })
            .collect()
    }
}

struct Registration<'a> {
    name: TableName,
    target: &'a Target,
    location: &'a str,
    /// Set for a cut.
    version: Option<u64>,
}

impl Dialect {
    fn name(self, name: &str) -> String {
        match self {
            Self::Duckdb | Self::Trino => format!("\"{}\"", name.replace('"', "\"\"")),
            // A name in capitals needs no quotes in a query.
            Self::Snowflake => Self::Trino.name(&name.to_uppercase()),
            Self::Spark | Self::Databricks | Self::Athena | Self::Bigquery => {
                format!("`{}`", name.replace('`', "``"))
            }
            Self::Clickhouse => format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`")),
        }
    }

    fn text(self, text: &str) -> String {
        match self {
            Self::Duckdb | Self::Trino => format!("'{}'", text.replace('\'', "''")),
            _ => format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'")),
        }
    }

    fn create_schema(self, schema: &str) -> String {
        let container =
            if matches!(self, Self::Clickhouse | Self::Athena) { "DATABASE" } else { "SCHEMA" };
        format!("CREATE {container} IF NOT EXISTS {}", self.name(schema))
    }

    fn register(self, site: &Site, prefix: &str, registration: &Registration<'_>) -> Vec<String> {
        let Registration { name: TableName { schema, table }, target, location, version } =
            registration;
        let (name, url) =
            (format!("{}.{}", self.name(schema), self.name(table)), self.url(site, location));
        let (at, view) = (self.text(&url), |source: String| view(&name, &source));
        match (self, version) {
            (Self::Duckdb, None) => vec![view(format!("delta_scan({at})"))],
            (Self::Duckdb, Some(version)) => {
                let attached = self.name(&format!("{schema}.{table}@{version}"));
                let attach = format!(
                    "ATTACH IF NOT EXISTS {at} AS {attached} (TYPE delta, VERSION {version})"
                );
                vec![attach, view(attached)]
            }
            (Self::Spark | Self::Databricks, None) => {
                vec![format!("CREATE TABLE IF NOT EXISTS {name} USING DELTA LOCATION {at}")]
            }
            (Self::Spark | Self::Databricks, Some(version)) => {
                vec![view(format!("delta.{} VERSION AS OF {version}", self.name(&url)))]
            }
            // Trino has no `IF NOT EXISTS` for this. Dropping a registered table leaves its files.
            (Self::Trino, _) => vec![
                format!("DROP TABLE IF EXISTS {name}"),
                format!(
                    "CALL system.register_table(schema_name => {}, table_name => {}, table_location => {at})",
                    self.text(schema),
                    self.text(table)
                ),
            ],
            (Self::Athena, _) => vec![warehouses::athena(&name, &url)],
            (Self::Snowflake, _) => vec![warehouses::snowflake(&name, target, prefix)],
            (Self::Bigquery, _) => vec![warehouses::bigquery(&name, &url)],
            (Self::Clickhouse, _) => {
                let (function, arguments) = locations::clickhouse_source(site, location);
                let arguments =
                    Vec::from_iter(arguments.iter().map(|text| self.text(text))).join(", ");
                let pin = version
                    .map(|version| format!(" SETTINGS delta_lake_snapshot_version = {version}"));
                vec![view(format!("{function}({arguments}){}", pin.unwrap_or_default()))]
            }
        }
    }

    fn needs(self, is_cut: bool) -> Vec<&'static str> {
        match (self, is_cut) {
            (Self::Trino, _) => {
                let always = [
                    "Run this with the Delta Lake catalog as the catalog of the session, as in: trino --catalog delta -f FILE",
                    "That catalog needs the setting delta.register-table-procedure.enabled=true.",
                    "Stop at the first error: the first statement fails if a later one would drop a table that waldelta did not write.",
                ];
                let cut = "The views of the cut are in the schemas that end in _cut. They need a Trino with time travel for Delta Lake.";
                always.into_iter().chain(is_cut.then_some(cut)).collect()
            }
            (Self::Spark | Self::Databricks, false) => {
                vec![
                    "A table or view that has one of these names stays as it is. Drop the views of a cut first.",
                ]
            }
            (Self::Spark | Self::Databricks, true) => {
                vec![
                    "These are views. Drop the tables that have their names first, which leaves the files.",
                ]
            }
            (Self::Athena, _) => warehouses::ATHENA_NEEDS.into(),
            (Self::Snowflake, _) => warehouses::SNOWFLAKE_NEEDS.into(),
            (Self::Bigquery, _) => warehouses::BIGQUERY_NEEDS.into(),
            (Self::Duckdb | Self::Clickhouse, _) => Vec::new(),
        }
    }

    pub(crate) fn script(
        self,
        site: &Site,
        copied: &[Listed],
        prefix: &str,
        cut: Option<&CutReport>,
    ) -> Script {
        let names = self.names(&Vec::from_iter(copied.iter().map(|it| (&it.name, &it.target))));
        let (mut tables, mut notes) =
            (Vec::new(), Vec::from_iter(self.needs(cut.is_some()).into_iter().map(String::from)));
        for (table, mut name) in copied.iter().zip(names) {
            let version = cut.and_then(|cut| cut.tables.get(&table.target).copied());
            if cut.is_some() && version.is_none() {
                continue;
            }
            let is_changed = name != names::natural(&table.name, &table.target);
            name.schema.insert_str(0, prefix);
            if is_changed {
                let shown = name.to_string().replace(';', "\u{fffd}");
                notes.push(format!("{} is named {shown} here, since the engine would refuse or confuse its own name.", table.target));
            }
            tables.push(Registration {
                name,
                target: &table.target,
                location: &table.location,
                version,
            });
        }
        let schemas = BTreeSet::from_iter(tables.iter().map(|table| &table.name.schema));
        let mut statements =
            Vec::from_iter(schemas.iter().map(|schema| self.create_schema(schema)));
        statements.extend(tables.iter().flat_map(|table| self.register(site, prefix, table)));
        if self == Self::Snowflake {
            notes.push(warehouses::snowflake_volume_note(prefix));
            statements.insert(0, warehouses::SNOWFLAKE_INTEGRATION.into());
        }
        if self == Self::Trino && !tables.is_empty() {
            statements.insert(0, trino_guard(&tables));
            let cut_schemas = schemas.iter().filter(|_| cut.is_some());
            statements.extend(
                cut_schemas.map(|schema| self.create_schema(&format!("{schema}{CUT_SUFFIX}"))),
            );
            statements.extend(tables.iter().filter_map(trino_cut_view));
        }
        Script {
            notes,
            statements: statements.into_iter().map(|statement| statement + ";").collect(),
        }
    }
}

fn view(name: &str, source: &str) -> String {
    format!("CREATE OR REPLACE VIEW {name} AS SELECT * FROM {source}")
}

/// Dropping a table that Trino manages would delete its files. This fails if one of the names is taken
/// by anything but a table of ours, which its description shows.
fn trino_guard(tables: &[Registration<'_>]) -> String {
    let text = |text: &str| Dialect::Trino.text(text);
    let lower = |name: &str| text(&name.to_lowercase());
    let schemas = BTreeSet::from_iter(tables.iter().map(|table| lower(&table.name.schema)));
    let names = Vec::from_iter(tables.iter().map(|table| lower(&table.name.to_string())));
    let advice = " exists, and is not known to be a table that waldelta writes. Rename or drop it. If an earlier \
                  release of waldelta wrote it, run waldelta maintain";
    format!(
        "SELECT fail(schema_name || '.' || table_name || {}) FROM system.metadata.table_comments \
         WHERE catalog_name = current_catalog AND schema_name IN ({}) AND schema_name || '.' || table_name IN ({}) \
         AND comment IS DISTINCT FROM {}",
        text(advice),
        Vec::from_iter(schemas).join(", "),
        names.join(", "),
        text(DESCRIPTION)
    )
}

fn trino_cut_view(Registration { name, version, .. }: &Registration<'_>) -> Option<String> {
    let qualified = |schema: &str| {
        format!("{}.{}", Dialect::Trino.name(schema), Dialect::Trino.name(&name.table))
    };
    let source = format!("{} FOR VERSION AS OF {}", qualified(&name.schema), (*version)?);
    Some(view(&qualified(&format!("{}{CUT_SUFFIX}", name.schema)), &source))
}
