//! Results on stdout, for people or as JSON.

use std::io::Write;
use std::process::ExitCode;

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;
use waldelta_model::{Lsn, Target};
use waldelta_pipeline::{
    CutReport, Difference, DifferenceKind, Maintained, StatusReport, TableComparison, VerifyReport,
};

use crate::arguments::Format;
use crate::catalog::{Dialect, Registration};

/// Names and values come from users, and must not steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A closed pipe is no error: the reader has had enough.
fn print(format: Format, value: &impl Serialize, lines: impl FnOnce() -> Vec<String>) {
    let text = match format.json {
        true => serde_json::to_string_pretty(value).unwrap_or_default(),
        false => lines().iter().map(|line| plain(line.trim_end())).collect::<Vec<_>>().join("\n"),
    };
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub(crate) fn fail(error: &dyn std::error::Error, status: u8) -> ExitCode {
    let lines: Vec<_> = error.to_string().lines().map(plain).collect();
    let _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n"));
    status.into()
}

fn aligned<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widths: [usize; N] =
        std::array::from_fn(|n| rows.iter().map(|row| row[n].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect()
    };
    rows.iter().map(line).collect()
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn status(report: &StatusReport, format: Format) {
    print(format, report, || {
        let Some(lsn) = report.lsn else {
            return vec!["Nothing has been replicated yet. Start with `waldelta run`.".into()];
        };
        let service = report
            .running
            .map_or("unknown", |running| if running { "running" } else { "not running" });
        let mut lines = aligned(&[
            ["Service".into(), service.into()],
            ["Position".into(), lsn.to_string()],
            ["Lag".into(), or_dash(report.lag_bytes.map(ByteSize))],
            ["Retained WAL".into(), or_dash(report.retained_wal_bytes.map(ByteSize))],
        ]);
        let mut rows = vec![["TABLE", "STATE", "ROWS", "VERSION", "TARGET", ""].map(String::from)];
        rows.extend(report.tables.iter().map(|table| {
            let (state, reason) = (
                format!("{:?}", table.state).to_lowercase(),
                table.reason.clone().unwrap_or_default(),
            );
            [
                table.name.clone(),
                state,
                or_dash(table.rows),
                or_dash(table.version),
                table.target.to_string(),
                reason,
            ]
        }));
        lines.push(String::new());
        lines.extend(aligned(&rows));
        for table in &report.tables {
            let consumers = table.consumers.iter();
            lines.extend(consumers.map(|c| {
                format!(
                    "Consumer {} of {} is {} versions behind.",
                    c.name, table.target, c.lag_versions
                )
            }));
        }
        lines
    });
}

pub(crate) fn wait(lsn: Lsn, format: Format) {
    print(format, &json!({"lsn": lsn}), || vec![format!("Every table holds {lsn}.")]);
}

pub(crate) fn cut(cut: &CutReport, format: Format) {
    let time = humantime::format_rfc3339_micros(cut.time).to_string();
    print(format, &json!({"lsn": cut.lsn, "time": time, "tables": cut.tables}), || {
        let rows: Vec<_> = cut
            .tables
            .iter()
            .map(|(target, version)| [target.to_string(), format!("version {version}")])
            .collect();
        [vec![format!("At {}, committed {time}:", cut.lsn)], aligned(&rows)].concat()
    });
}

/// A table in its usual folder has the source's name. Any other is named after its folder.
pub(crate) fn catalog(
    dialect: Dialect,
    status: &StatusReport,
    cut: Option<&CutReport>,
    format: Format,
) {
    let mut tables = Vec::new();
    for table in status.tables.iter().filter(|table| table.version.is_some()) {
        let version = cut.and_then(|cut| cut.tables.get(&table.target).copied());
        let (schema, name) = match table.target.as_str().split_once('/') {
            _ if table.target == Target::default_for(&table.source) => {
                (&*table.source.schema, table.source.table.clone())
            }
            Some((schema, rest)) => (schema, rest.replace('/', "_")),
            None => (&*table.source.schema, table.target.to_string()),
        };
        if cut.is_none() || version.is_some() {
            tables.push(Registration { schema, table: name, location: &table.location, version });
        }
    }
    let statements = dialect.statements(&tables);
    let text = if format.json {
        json!({"statements": statements}).to_string()
    } else {
        statements.join("\n")
    };
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub(crate) fn resync(targets: &[Target], format: Format) {
    print(format, &json!({"targets": targets}), || {
        let asked = targets.iter().map(|target| format!("{target}: to be rebuilt"));
        asked
            .chain(["The running service, or else the next run, carries this out.".into()])
            .collect()
    });
}

pub(crate) fn maintain(tables: &[Maintained], format: Format) {
    let line = |table: &Maintained| {
        format!("{}: compacted, and {} files deleted", table.target, table.files_deleted)
    };
    print(format, &json!({"tables": tables}), || tables.iter().map(line).collect());
}

fn difference(difference: &Difference) -> String {
    let key: Vec<_> =
        difference.key.iter().map(|(column, value)| format!("{column}={value}")).collect();
    let what = match difference.kind {
        DifferenceKind::Changed => format!("differs in {}", difference.columns.join(", ")),
        DifferenceKind::Missing => "is missing from the lake".into(),
        DifferenceKind::Extra => "is an extra row in the lake".into(),
    };
    format!("  {} {what}", key.join(", "))
}

fn comparison(table: &TableComparison) -> Vec<String> {
    let verdict = match table {
        TableComparison { equal: true, repaired: true, .. } => {
            format!("repaired, and now equal ({} rows)", table.source_rows)
        }
        TableComparison { equal: true, .. } => format!("equal ({} rows)", table.source_rows),
        TableComparison { damage: Some(damage), .. } => format!("DIFFERS: {damage}"),
        TableComparison { columns_differ: true, .. } => {
            "DIFFERS: the lake has other columns than the source".into()
        }
        _ => format!(
            "DIFFERS: {} rows in the source, {} in the lake",
            table.source_rows, table.lake_rows
        ),
    };
    let heading = format!(
        "{} (version {} of {}, at {}): {verdict}",
        table.name, table.version, table.target, table.lsn
    );
    std::iter::once(heading).chain(table.differences.iter().map(difference)).collect()
}

pub(crate) fn verify(report: &VerifyReport, format: Format) {
    print(format, report, || {
        let advice = report
            .tables
            .iter()
            .any(|table| !table.equal)
            .then(|| "`waldelta verify --repair` rebuilds what differs.".into());
        report.tables.iter().flat_map(comparison).chain(advice).collect()
    });
}
