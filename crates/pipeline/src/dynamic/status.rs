//! How each dynamic table stands, from its record and the checkpoint, and the metrics of that.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use waldelta_dynamic_tables::{Condition, Record, Records, RefreshReport};
use waldelta_model::{Target, TargetLag};

use super::DynamicTables;
use super::requests::micros;
use crate::metrics::{Page, count, flag};
use crate::{Error, StatusReport};

/// No refresh is instant, so a table that is being refreshed is fresh within this, whatever its `target_lag`.
const LEAST_LAG: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DynamicState {
    Building,
    Fresh,
    Stale,
    Paused,
    Failed,
}

#[derive(Serialize)]
pub struct DynamicStatus {
    pub name: String,
    pub target: Target,
    pub location: String,
    pub state: DynamicState,
    pub reason: Option<String>,
    pub version: Option<u64>,
    pub rows: Option<u64>,
    /// For how long it has lacked a change that its inputs have.
    pub lag_seconds: Option<f64>,
    pub last_refresh: Option<RefreshReport>,
    #[serde(skip)]
    target_lag: TargetLag,
}

fn status(
    record: Record,
    location: String,
    replicated: &StatusReport,
    is_refreshing: bool,
    now: i64,
) -> DynamicStatus {
    let is_behind = replicated.tables.iter().any(|table| {
        record.inputs.get(&table.target).is_some_and(|&own| Some(own) < table.version)
    });
    // With nobody to notice changes, they may be as old as the last refresh.
    let unnoticed = if is_refreshing { Some(now) } else { record.refreshed_at };
    let has_failed = matches!(record.condition, Condition::Failed(_));
    let behind = record
        .behind_since
        .or(if has_failed { record.refreshed_at } else { unnoticed.filter(|_| is_behind) })
        .map(|since| Duration::from_micros((now - since).max(0) as u64));
    let allowed = match record.definition.lag {
        TargetLag::Within(lag) if is_refreshing => Some(lag.max(LEAST_LAG)),
        TargetLag::Within(lag) => Some(lag),
        TargetLag::Downstream | TargetLag::Manual => None,
    };
    let (state, reason) = match record.condition {
        _ if record.definition.options.paused => (DynamicState::Paused, None),
        Condition::Failed(reason) => (DynamicState::Failed, Some(reason)),
        Condition::New if record.definition.lag == TargetLag::Manual => {
            (DynamicState::Stale, Some("it waits for `waldelta refresh`".into()))
        }
        Condition::New => (DynamicState::Building, None),
        Condition::Building { rows_read } => {
            (DynamicState::Building, Some(format!("{rows_read} rows read so far")))
        }
        Condition::Waiting(reason)
            if record.version.is_none() && record.definition.lag != TargetLag::Manual =>
        {
            (DynamicState::Building, Some(reason))
        }
        Condition::Waiting(reason) => (DynamicState::Stale, Some(reason)),
        Condition::Ready if behind > allowed => {
            (DynamicState::Stale, Some("its inputs have changed since its last refresh".into()))
        }
        Condition::Ready => (DynamicState::Fresh, None),
    };
    DynamicStatus {
        name: record.definition.name,
        target: record.definition.target,
        location,
        state,
        reason,
        version: record.version,
        rows: record.rows,
        lag_seconds: record.version.map(|_| behind.unwrap_or_default().as_secs_f64()),
        last_refresh: record.last_refresh,
        target_lag: record.definition.lag,
    }
}

impl DynamicTables {
    /// The tables that the service last had, and those that have been defined since.
    pub async fn status(&self, replicated: &StatusReport) -> Result<Vec<DynamicStatus>, Error> {
        let mut records = Vec::from_iter(self.records.tables.all().await?.into_values());
        let is_unknown = |table: &&waldelta_model::DynamicTable| {
            records.iter().all(|it| it.definition.target != table.target)
        };
        let new =
            Vec::from_iter(self.graph().tables().filter(is_unknown).cloned().map(Record::new));
        records.extend(new);
        let is_refreshing =
            !records.is_empty() && Records::is_leased(&self.pipeline.context.state).await?;
        let of = |record: Record| {
            let location = self
                .pipeline
                .context
                .lake
                .child(record.definition.target.as_str())
                .location()
                .to_owned();
            status(record, location, replicated, is_refreshing, micros(SystemTime::now()))
        };
        Ok(records.into_iter().map(of).collect())
    }

    /// In Prometheus's text format. Only the process that refreshes a table reports it.
    pub fn metrics(&self, tables: &[DynamicStatus]) -> String {
        let (mut page, totals) =
            (Page::new(&self.pipeline.context.settings.name), self.totals.borrow().clone());
        if self.is_empty() {
            return String::new();
        }
        page.put(
            "dynamic_tables_defined",
            "Dynamic tables in this process's configuration",
            &[],
            count(self.graph().tables().count() as u64),
        );
        page.put(
            "dynamic_tables_writer",
            "Whether this process refreshes dynamic tables",
            &[],
            flag(totals.is_some()),
        );
        page.put(
            "sql_cache_bytes",
            "Disk that the column cache takes",
            &[],
            self.engine.get().and_then(|engine| count(engine.cache_bytes())),
        );
        for (table, totals) in
            tables.iter().filter_map(|table| Some((table, *totals.as_ref()?.get(&table.target)?)))
        {
            let own = [("table", &*table.name), ("target", table.target.as_str())];
            let with = |name, value| [own[0], own[1], (name, value)];
            use DynamicState::*;
            for (name, state) in [
                ("building", Building),
                ("fresh", Fresh),
                ("stale", Stale),
                ("paused", Paused),
                ("failed", Failed),
            ] {
                page.put(
                    "dynamic_table_state",
                    "Whether the dynamic table is in this state",
                    &with("state", name),
                    flag(table.state == state),
                );
            }
            let target_lag = if let TargetLag::Within(lag) = table.target_lag {
                Some(lag.as_secs_f64())
            } else {
                None
            };
            page.put(
                "dynamic_table_lag_seconds",
                "For how long it has lacked a change of its inputs",
                &own,
                table.lag_seconds,
            );
            page.put(
                "dynamic_table_target_lag_seconds",
                "Its target_lag, if that is a duration",
                &own,
                target_lag,
            );
            page.put(
                "dynamic_table_rows",
                "Rows in the dynamic table",
                &own,
                table.rows.and_then(count),
            );
            for (kind, refreshes) in [
                ("incremental", totals.incremental),
                ("full", totals.full),
                ("failed", totals.failed),
            ] {
                page.put(
                    "dynamic_refreshes_total",
                    "Refreshes that had changed inputs",
                    &with("kind", kind),
                    count(refreshes),
                );
            }
            page.put(
                "dynamic_refresh_seconds_total",
                "Time that refreshes took",
                &own,
                Some(totals.seconds),
            );
            page.put(
                "dynamic_rows_read_total",
                "Rows that refreshes read",
                &own,
                count(totals.rows_read),
            );
            page.put(
                "dynamic_rows_changed_total",
                "Rows that refreshes inserted or deleted",
                &own,
                count(totals.rows_changed),
            );
        }
        page.into_text()
    }
}
