//! Stands in for the dynamic tables in a build without the feature `dynamic-tables`.

use std::process::ExitCode;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use waldelta_pipeline::{
    CutReport, Error, Maintenance, MaintenanceReport, Moment, Pipeline, StatusReport,
};

use crate::arguments::{Command, Location, Part};
use crate::catalog::Listed;
use crate::configuration::Configuration;
use crate::status::Entry;

pub(crate) struct Dynamic(Arc<Pipeline>);

pub(crate) struct Checked;

fn absent() -> Error {
    Error::InvalidSelection(
        "this build has no dynamic tables. Build it with the default features".into(),
    )
}

impl Dynamic {
    pub(crate) fn new(
        pipeline: Arc<Pipeline>,
        configuration: &Configuration,
        _: &Location,
    ) -> Result<Self, Error> {
        let _ = configuration.sql;
        if configuration.dynamic_tables.is_empty() { Ok(Self(pipeline)) } else { Err(absent()) }
    }

    pub(crate) async fn validate(&self, configuration: &Configuration) -> Result<Checked, Error> {
        if configuration.dynamic_tables.is_empty() { Ok(Checked) } else { Err(absent()) }
    }

    pub(crate) fn adopt(&self, _: Checked) {}

    pub(crate) async fn run(&self, only: &[Part], stop: &CancellationToken) -> Result<(), Error> {
        if only == [Part::DynamicTables] {
            return Err(absent());
        }
        stop.cancelled().await;
        Ok(())
    }

    pub(crate) async fn catch_up(&self, _: &CancellationToken) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) async fn status(&self, _: &StatusReport) -> Result<Vec<Entry>, Error> {
        Ok(Vec::new())
    }

    pub(crate) async fn served(&self, _: &StatusReport) -> (Vec<Entry>, String) {
        Default::default()
    }

    pub(crate) async fn maintain(
        &self,
        asked: &Maintenance,
        stop: &CancellationToken,
    ) -> Result<MaintenanceReport, Error> {
        self.0.maintain_and_report(asked, stop).await
    }

    pub(crate) async fn cut_of(
        &self,
        tables: &[String],
        at: Moment,
        stop: &CancellationToken,
    ) -> Result<CutReport, Error> {
        self.0.cut_of(tables, at, stop).await
    }

    pub(crate) async fn listed(&self, _: &StatusReport) -> Result<Vec<Listed>, Error> {
        Ok(Vec::new())
    }

    pub(crate) async fn execute(
        &self,
        command: &Command,
        _: &CancellationToken,
    ) -> Result<Option<ExitCode>, Error> {
        match command {
            Command::Query { .. } | Command::Explain { .. } | Command::Refresh { .. } => {
                Err(absent())
            }
            _ => Ok(None),
        }
    }
}
