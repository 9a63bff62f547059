//! What `maintain` and `forget` print. The report of an erasure never has the value that was erased.

use std::process::ExitCode;
use std::time::SystemTime;

use serde_json::json;
use tokio_util::sync::CancellationToken;
use waldelta_pipeline::{Error, Maintained, Maintenance, MaintenanceReport, Pipeline};

use crate::arguments::Format;
use crate::output::{aligned, print};
use crate::{NEEDS_OPERATOR, remarks, terminal, until_stopped};

const NOT_COVERED: &str = "This does not cover the source and its WAL, backups, old object versions in the bucket, \
                           the caches of other machines, the sources of pipes, or what readers have copied.";

fn routine(table: &Maintained) -> String {
    format!(
        "{}: compacted, {} rows removed, and {} files deleted",
        table.target, table.rows_removed, table.files_deleted
    )
}

/// A table without the column may once have had it.
fn is_own_part_complete(report: &MaintenanceReport) -> bool {
    report.unreached.iter().all(|it| !it.is_own)
        && report.still_held.is_empty()
        && report.without_column.is_empty()
}

fn purge(report: &MaintenanceReport, heading: [[String; 2]; 4], is_complete: bool) -> Vec<String> {
    let mut rows = vec![["PURGED", "ROWS REMOVED", "FILES DELETED"].map(String::from)];
    rows.extend(report.tables.iter().map(|it| {
        [it.target.to_string(), it.rows_removed.to_string(), it.files_deleted.to_string()]
    }));
    let mut lines =
        [aligned(&heading), vec![String::new()], aligned(&rows), vec![String::new()]].concat();
    lines.extend(
        report.unreached.iter().map(|it| format!("NOT REACHED: {}: {}.", it.target, it.reason)),
    );
    lines.extend(report.still_held.iter().map(|it| {
        format!("STILL THERE: {} has the value in {} of its rows. Delete or change them in the source, and erase again.", it.target, it.rows)
    }));
    if !report.without_column.is_empty() {
        let names =
            remarks::names(&Vec::from_iter(report.without_column.iter().map(String::as_str)));
        lines.push(format!("These have no such column, and keep their old versions unless you add --purge: {names}."));
    }
    let verdict = match is_complete {
        true => {
            "COMPLETE. The tables that were purged have no deleted row and no old version left."
        }
        false if is_own_part_complete(report) => {
            "DONE for this pipeline. The other tables above need a report of their own."
        }
        false => "INCOMPLETE, for the reasons above.",
    };
    lines.extend([format!("Result: {verdict}"), NOT_COVERED.into()]);
    lines
}

/// A fault is returned after the report of what was done in spite of it.
pub(crate) fn report(
    report: MaintenanceReport,
    asked: &Maintenance,
    lake: &str,
    format: Format,
) -> Result<ExitCode, Error> {
    if !asked.purges() {
        print(format, &json!({"tables": report.tables}), || {
            report.tables.iter().map(routine).collect()
        });
        return report.failure.map_or(Ok(ExitCode::SUCCESS), Err);
    }
    let (column, time) = (
        asked.erase.as_ref().map(|(column, _)| column),
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
    );
    let is_complete = report.unreached.is_empty() && is_own_part_complete(&report);
    let mut json = json!(report);
    for (key, value) in
        [("complete", json!(is_complete)), ("column", json!(column)), ("time", json!(time))]
    {
        json[key] = value;
    }
    let action = column.map_or("Purge of deleted rows and old versions".into(), |it| {
        format!("Erasure of one value of the column {it:?}")
    });
    let scope =
        if asked.tables.is_empty() { "The whole lake".into() } else { asked.tables.join(", ") };
    let heading = [
        ["Action".into(), action],
        ["Lake".into(), lake.into()],
        ["Scope".into(), scope],
        ["Finished".into(), time],
    ];
    print(format, &json, || purge(&report, heading, is_complete));
    match report.failure {
        Some(error) => Err(error),
        None if column.is_some() && report.unreached.iter().any(|it| it.is_own) => {
            Ok(terminal::fail(
                &"the erasure has not reached every table. The report names them",
                NEEDS_OPERATOR,
            ))
        }
        None => Ok(ExitCode::SUCCESS),
    }
}

pub(crate) async fn forget(
    pipeline: &Pipeline,
    name: &str,
    deletes_data: bool,
    yes: bool,
    format: Format,
    stop: &CancellationToken,
) -> Result<ExitCode, Error> {
    let plan = until_stopped(stop, pipeline.plan_forget(name)).await?;
    if deletes_data && !yes {
        let warning = format!("This deletes all files in {}, for good", plan.location);
        if let Some(status) =
            until_stopped(stop, async { Ok(terminal::refusal(&warning, "deleted").await) }).await?
        {
            return Ok(status);
        }
    }
    let done = pipeline.forget(plan, deletes_data, stop).await?;
    let line = match deletes_data {
        true => format!("Forgot {}, and deleted its {} files.", done.target, done.files_deleted),
        false => format!("Forgot {}. Its files stay in {}.", done.target, done.location),
    };
    print(format, &done, || vec![line]);
    Ok(ExitCode::SUCCESS)
}
