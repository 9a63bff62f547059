//! `explain`, `query`, and the dynamic tables' part in `check`, `cut` and `verify`.

use std::io::Write;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use waldelta_dynamic_tables::{self as sql, Explanation, QueryFormat, RefreshKind};
use waldelta_model::{DynamicTable, Lsn, Target, TargetLag};

use super::requests::{Manner, micros};
use super::{DynamicTables, convert};
use crate::commands::{Cost, PendingChange, problem};
use crate::{CheckReport, CutReport, Error, Finding, Level, Moment, TableComparison, VerifyReport};

#[derive(Serialize)]
pub struct Explained {
    pub name: String,
    pub target: Target,
    pub target_lag: String,
    #[serde(flatten)]
    pub explanation: Option<Explanation>,
    /// Why its SQL does not fit.
    pub error: Option<String>,
}

fn lag_text(lag: TargetLag) -> String {
    match lag {
        TargetLag::Within(lag) => format!("{}s", lag.as_secs_f64()),
        TargetLag::Downstream => "downstream".into(),
        TargetLag::Manual => "manual".into(),
    }
}

impl DynamicTables {
    /// Each table comes after those that it reads.
    pub async fn explain(&self) -> Result<Vec<Explained>, Error> {
        if self.is_empty() {
            return Ok(Vec::new());
        }
        let (graph, upcoming) =
            (self.graph(), Self::upcoming(&self.pipeline).await.unwrap_or_default());
        let plans = self.engine().await?.explain(graph.clone(), upcoming).await.map_err(convert)?;
        let explained =
            |(table, plan): (&DynamicTable, Result<Explanation, sql::Error>)| Explained {
                name: table.name.clone(),
                target: table.target.clone(),
                target_lag: lag_text(table.lag),
                error: plan.as_ref().err().map(ToString::to_string),
                explanation: plan.ok(),
            };
        Ok(graph.tables().zip(plans).map(explained).collect())
    }

    /// As [`crate::Pipeline::check`], with a finding for each of these tables.
    pub async fn check(&self, tables: Option<Vec<DynamicTable>>) -> CheckReport {
        let mut report = self.pipeline.check().await;
        let is_configured = tables.is_some();
        match async { self.define(tables).await.and(self.explain().await) }.await {
            Err(error) if is_configured => {
                report.findings.push(problem("dynamic_tables", Level::Error, error))
            }
            // The other findings say why the state cannot be read.
            Err(_) => {}
            Ok(all) => all.into_iter().for_each(
                |Explained { name, target, explanation, error, .. }| match explanation {
                    None => {
                        let waits = self.find(&name).is_some_and(|it| {
                            super::reads_pipe(&self.graph(), &it, &self.pipeline)
                        });
                        let level = if waits { Level::Warning } else { Level::Error };
                        report.findings.push(problem(name, level, error.unwrap_or_default()))
                    }
                    Some(plan) => {
                        report.findings.push(match plan.refresh {
                            RefreshKind::Incremental => {
                                Finding::ok(&name, "it is refreshed incrementally")
                            }
                            RefreshKind::Full => Finding::ok(
                                &name,
                                format!(
                                    "every refresh is full, since {}",
                                    plan.reason.unwrap_or_default()
                                ),
                            ),
                        });
                        let reason = "its SQL, its options or its inputs' columns changed".into();
                        if plan.is_rebuilt {
                            report.add_change(PendingChange {
                                name,
                                target,
                                cost: Cost::Copy,
                                reason,
                            });
                        }
                    }
                },
            ),
        }
        report.ok = report.findings.iter().all(|finding| finding.level < Level::Error);
        report
    }

    /// With no moment, the lake as it is, which needs no source.
    pub async fn query(
        &self,
        text: String,
        at: Option<Moment>,
        format: QueryFormat,
        output: Box<dyn Write + Send>,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let engine = self.engine().await?;
        let query = engine.prepare(text).await.map_err(convert)?;
        let names = Vec::from_iter(query.replicated().iter().map(Target::to_string));
        let (cut, past) = match at {
            // Each version of one table is whole transactions.
            None if names.len() < 2 => (None, None),
            Some(Moment::Now) if names.is_empty() => (None, None),
            None => match self.pipeline.cut_of(&names, Moment::Lsn(Lsn(u64::MAX)), stop).await {
                Err(Error::NoCut) => {
                    (Some(self.pipeline.cut_of(&names, Moment::Now, stop).await?), None)
                }
                recorded => (Some(recorded?), None),
            },
            Some(Moment::Now) => {
                (Some(self.pipeline.cut_of(&names, Moment::Now, stop).await?), None)
            }
            Some(moment) => {
                let cut = self
                    .pipeline
                    .cut_of(if query.reads_others() { &[] } else { &names }, moment, stop)
                    .await?;
                let time = micros(if let Moment::Time(time) = moment { time } else { cut.time });
                (Some(cut), Some(time))
            }
        };
        engine
            .query(
                query,
                cut.map(|cut| cut.tables).unwrap_or_default(),
                past,
                format,
                output,
                stop.clone(),
            )
            .await
            .map_err(convert)
    }

    /// As [`crate::Pipeline::cut_of`], with the dynamic tables that equal their queries at that cut. For the
    /// present moment, those that are not manual are refreshed first.
    pub async fn cut_of(
        &self,
        names: &[String],
        moment: Moment,
        stop: &CancellationToken,
    ) -> Result<CutReport, Error> {
        let (own, others): (Vec<_>, Vec<_>) =
            names.iter().cloned().partition(|name| self.find(name).is_some());
        if own.is_empty() && !names.is_empty() || self.is_empty() {
            return self.pipeline.cut_of(names, moment, stop).await;
        }
        let tables = self.automatic(&own)?;
        let inputs =
            if names.is_empty() { Vec::new() } else { self.replicated_inputs(&tables).await? };
        let mut report = self.pipeline.cut_of(&[others, inputs].concat(), moment, stop).await?;
        if let Moment::Now = moment {
            let answer = self
                .request(&tables, Some(self.as_cut(&report).await?), Manner::default(), stop)
                .await?;
            // A running service may have gone past the cut that was asked for.
            if let Some(mut cut) = answer
                .cut
                .filter(|cut| report.tables.keys().all(|target| cut.versions.contains_key(target)))
            {
                cut.versions.retain(|target, _| report.tables.contains_key(target));
                report = CutReport {
                    lsn: cut.id.lsn,
                    time: SystemTime::UNIX_EPOCH + Duration::from_micros(cut.id.time.max(0) as u64),
                    tables: cut.versions,
                };
            }
        }
        let candidates =
            if names.is_empty() { self.graph().tables().cloned().collect() } else { tables };
        let targets = candidates.iter().map(|table| table.target.clone()).collect();
        let versions = self
            .engine()
            .await?
            .versions_at(targets, self.as_cut(&report).await?)
            .await
            .map_err(convert)?;
        if let Some(missing) = candidates
            .iter()
            .find(|table| !names.is_empty() && !versions.contains_key(&table.target))
        {
            return Err(Error::TablesFailed(vec![(
                missing.name.clone(),
                "it has no version at that cut. See `waldelta status`".into(),
            )]));
        }
        report.tables.extend(versions);
        Ok(report)
    }

    async fn compare(
        &self,
        table: &DynamicTable,
        lsn: Lsn,
        stop: &CancellationToken,
    ) -> Result<Option<TableComparison>, Error> {
        let compared =
            self.engine().await?.verify(&self.graph(), &table.target, stop.clone()).await;
        let compared = compared.map_err(|error| Error::NotVerified {
            table: table.name.clone(),
            reason: error.to_string(),
        })?;
        let Some(sql::Comparison {
            version,
            query_rows,
            lake_rows,
            equal,
            columns_differ,
            damage,
            differences,
        }) = compared
        else {
            tracing::warn!(
                table = table.name,
                "passed over, since a volatile function gives another answer each time"
            );
            return Ok(None);
        };
        let (name, target) = (table.name.clone(), table.target.clone());
        Ok(Some(TableComparison {
            name,
            target,
            lsn,
            version,
            source_rows: query_rows,
            lake_rows,
            equal,
            repaired: false,
            columns_differ,
            damage,
            differences,
        }))
    }

    /// As [`crate::Pipeline::verify`]. A dynamic table is compared with its query, at the versions that it stands for.
    pub async fn verify(
        &self,
        names: &[String],
        repairs: bool,
        stop: &CancellationToken,
    ) -> Result<VerifyReport, Error> {
        let (own, others): (Vec<_>, Vec<_>) =
            names.iter().cloned().partition(|name| self.find(name).is_some());
        let mut report = match names.is_empty() || !others.is_empty() {
            true => self.pipeline.verify(&others, repairs, stop).await?,
            false => VerifyReport::default(),
        };
        if own.is_empty() && !names.is_empty() || self.is_empty() {
            return Ok(report);
        }
        let records = self.records.tables.all().await?;
        let is_built = |table: &DynamicTable| {
            records.values().any(|it| it.definition.is_same_table(table) && it.version.is_some())
        };
        for table in self.choose(&own, is_built)? {
            let mut compared = self.compare(&table, report.lsn, stop).await;
            // The versions that it stands for may have been vacuumed.
            if matches!(compared, Err(Error::NotVerified { .. })) {
                self.refresh(std::slice::from_ref(&table.name), false, stop).await?;
                compared = self.compare(&table, report.lsn, stop).await;
            }
            let mut compared = compared?;
            if repairs && compared.as_ref().is_some_and(|it| !it.equal) {
                self.refresh(std::slice::from_ref(&table.name), true, stop).await?;
                compared = self
                    .compare(&table, report.lsn, stop)
                    .await?
                    .map(|it| TableComparison { repaired: true, ..it });
            }
            report.tables.extend(compared);
        }
        Ok(report)
    }
}
