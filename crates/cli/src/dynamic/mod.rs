//! The dynamic tables' part in each command. `absent.rs` stands in for this in a build without them.

mod output;

use std::io::{BufWriter, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use waldelta_model::DynamicTable;
use waldelta_pipeline::{
    CutReport, DynamicTables, Error, ExportFormat, Maintenance, MaintenanceReport, Moment,
    Pipeline, QueryFormat, StatusReport, Validated,
};

use crate::arguments::{Command, Location, Part, ResultFormat};
use crate::catalog::Listed;
use crate::configuration::Configuration;
use crate::status::Entry;
use crate::{DIFFERENCES_FOUND, NEEDS_OPERATOR, until_stopped};

const STATUS_WITHIN: Duration = Duration::from_secs(3);

pub(crate) struct Dynamic {
    tables: DynamicTables,
    pipeline: Arc<Pipeline>,
    /// None without `--config`. Commands then go by the tables that the service last had.
    configured: Option<Vec<DynamicTable>>,
}

pub(crate) struct Checked(Validated);

impl Dynamic {
    pub(crate) fn new(
        pipeline: Arc<Pipeline>,
        configuration: &Configuration,
        location: &Location,
    ) -> Result<Self, Error> {
        let configured = location.config.as_ref().map(|_| configuration.dynamic_tables.clone());
        Ok(Self {
            tables: DynamicTables::new(pipeline.clone(), configuration.sql),
            pipeline,
            configured,
        })
    }

    /// Whether there are any.
    async fn load(&self) -> Result<bool, Error> {
        self.tables.define(self.configured.clone()).await?;
        Ok(!self.tables.is_empty())
    }

    /// For a start or a reload.
    pub(crate) async fn validate(&self, configuration: &Configuration) -> Result<Checked, Error> {
        let tables = configuration.dynamic_tables.clone();
        match tables.is_empty() {
            true => self.tables.validate(tables, &self.pipeline).await,
            false => self.tables.validate(tables, &configuration.open(true)?).await,
        }
        .map(Checked)
    }

    pub(crate) fn adopt(&self, Checked(validated): Checked) {
        self.tables.adopt(validated);
    }

    pub(crate) async fn run(&self, only: &[Part], stop: &CancellationToken) -> Result<(), Error> {
        self.tables.run(Part::DynamicTables.is_among(only), stop).await
    }

    /// For `run --once`.
    pub(crate) async fn catch_up(&self, stop: &CancellationToken) -> Result<(), Error> {
        if self.tables.is_empty() { Ok(()) } else { self.tables.catch_up(stop).await }
    }

    pub(crate) async fn status(&self, replicated: &StatusReport) -> Result<Vec<Entry>, Error> {
        if self.configured.is_some() && self.tables.is_empty() {
            // `status` must work with any SQL, to show what the service has.
            let _ = self.load().await;
        }
        Ok(output::status(&self.tables.status(replicated).await?))
    }

    /// What a service adds to `/status` and to `/metrics`.
    pub(crate) async fn served(&self, replicated: &StatusReport) -> (Vec<Entry>, String) {
        let read = async {
            if self.tables.is_empty() {
                Ok(Vec::new())
            } else {
                self.tables.status(replicated).await
            }
        };
        let tables = tokio::time::timeout(STATUS_WITHIN, read)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default();
        (output::status(&tables), self.tables.metrics(&tables))
    }

    pub(crate) async fn maintain(
        &self,
        asked: &Maintenance,
        stop: &CancellationToken,
    ) -> Result<MaintenanceReport, Error> {
        match until_stopped(stop, self.load()).await? {
            true => self.tables.maintain(asked, stop).await,
            false => self.pipeline.maintain_and_report(asked, stop).await,
        }
    }

    pub(crate) async fn cut_of(
        &self,
        tables: &[String],
        at: Moment,
        stop: &CancellationToken,
    ) -> Result<CutReport, Error> {
        until_stopped(stop, self.load()).await?;
        self.tables.cut_of(tables, at, stop).await
    }

    /// The tables that `catalog` registers besides the replicated ones.
    pub(crate) async fn listed(&self, replicated: &StatusReport) -> Result<Vec<Listed>, Error> {
        let built = self
            .tables
            .status(replicated)
            .await?
            .into_iter()
            .filter(|table| table.version.is_some());
        let listed = built.map(|it| Listed {
            name: waldelta_model::TableName::from_dotted(&it.name),
            target: it.target,
            location: it.location,
        });
        Ok(listed.collect())
    }

    /// None for a command in which dynamic tables have no part.
    pub(crate) async fn execute(
        &self,
        command: &Command,
        stop: &CancellationToken,
    ) -> Result<Option<ExitCode>, Error> {
        let has_tables = match command {
            Command::Wait { .. }
            | Command::Verify { .. }
            | Command::Refresh { .. }
            | Command::Explain { .. } => until_stopped(stop, self.load()).await?,
            _ => false,
        };
        let (tables, mut status) = (&self.tables, 0);
        match command {
            Command::Query { sql, at, format, json, escape_formulas } => {
                let format = match format {
                    _ if *json => QueryFormat::Export(ExportFormat::JsonLines),
                    ResultFormat::Csv if *escape_formulas => {
                        QueryFormat::Export(ExportFormat::SpreadsheetCsv)
                    }
                    _ if *escape_formulas => {
                        return Err(Error::InvalidSelection(
                            "--escape-formulas needs --format csv".into(),
                        ));
                    }
                    ResultFormat::Table => QueryFormat::Table,
                    ResultFormat::Jsonl => QueryFormat::Export(ExportFormat::JsonLines),
                    ResultFormat::Csv => QueryFormat::Export(ExportFormat::Csv),
                    ResultFormat::Parquet if std::io::stdout().is_terminal() => {
                        return Err(Error::InvalidSelection(
                            "Parquet is not for a terminal. Redirect it to a file with >".into(),
                        ));
                    }
                    ResultFormat::Parquet => QueryFormat::Export(ExportFormat::Parquet),
                };
                let output = BufWriter::with_capacity(1 << 16, output::Results::new());
                until_stopped(stop, tables.query(sql.clone(), *at, format, Box::new(output), stop))
                    .await?;
            }
            Command::Explain { name, format } => {
                let mut all = until_stopped(stop, tables.explain()).await?;
                if let Some(name) = name {
                    let unknown = || {
                        Error::InvalidSelection(format!(
                            "no dynamic table is named {name:?}. `waldelta explain` lists them"
                        ))
                    };
                    let target = tables.find(name).ok_or_else(unknown)?.target;
                    all.retain(|table| table.target == target);
                }
                output::explain(&all, name.is_some(), *format);
                status = if all.iter().any(|table| table.error.is_some()) {
                    crate::WRONG_USAGE
                } else {
                    0
                };
            }
            Command::Refresh { names, full, format } => {
                output::refresh(&tables.refresh(names, *full, stop).await?, *format)
            }
            Command::Check { format } => {
                let report =
                    until_stopped(stop, async { Ok(tables.check(self.configured.clone()).await) })
                        .await?;
                crate::output::check(&report, *format);
                status = if report.ok { 0 } else { NEEDS_OPERATOR };
            }
            _ if !has_tables => return Ok(None),
            Command::Wait { tables: names, lsn, timeout, format } => {
                crate::output::wait(
                    until_stopped(stop, tables.wait_for(names, *lsn, *timeout, stop)).await?,
                    *format,
                );
            }
            Command::Verify { tables: names, repair, format } => {
                let report = tables.verify(names, *repair, stop).await?;
                crate::output::verify(&report, *format);
                status = if report.tables.iter().all(|table| table.equal) {
                    0
                } else {
                    DIFFERENCES_FOUND
                };
            }
            _ => return Ok(None),
        }
        Ok(Some(status.into()))
    }
}
