//! Results on stdout, for people or as JSON.

use std::io::Write;

use serde::Serialize;
use serde_json::json;
use waldelta_model::{Lsn, Target, escape_controls};
use waldelta_pipeline::{
    CheckReport, Cost, CutReport, Difference, DifferenceKind, Level, TableComparison, Teardown,
    VerifyReport,
};

use crate::arguments::Format;
use crate::catalog::Script;
use crate::remarks::{self, Remark};

const REPLICABLE: &str = "it can be replicated";

/// Names and values come from users, and must not steer the terminal.
pub(crate) fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub(crate) fn joined(lines: &[String]) -> String {
    lines.iter().map(|line| plain(line.trim_end())).collect::<Vec<_>>().join("\n")
}

/// JSON itself escapes only the first 32 control characters.
pub(crate) fn plain_json(json: &str) -> String {
    Vec::from_iter(json.lines().map(|line| escape_controls(line, "\\u"))).join("\n")
}

/// A closed pipe is no error: the reader has had enough.
pub(crate) fn print(format: Format, value: &impl Serialize, lines: impl FnOnce() -> Vec<String>) {
    let text = match format.json {
        true => plain_json(&serde_json::to_string_pretty(value).unwrap_or_default()),
        false => joined(&lines()),
    };
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub(crate) fn aligned(rows: &[impl AsRef<[String]>]) -> Vec<String> {
    let mut widths = Vec::new();
    for row in rows.iter().map(AsRef::as_ref) {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    let line = |row: &[String]| {
        row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")).collect()
    };
    rows.iter().map(AsRef::as_ref).map(line).collect()
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn lower(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

pub(crate) fn check(report: &CheckReport, format: Format) {
    print(format, report, || {
        let mut findings = Vec::from_iter(&report.findings);
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.level));
        let mut lines = remarks::lines(findings.iter().map(|it| {
            // Each table's message has its own target in it.
            let cause = if it.message.starts_with(REPLICABLE) { REPLICABLE } else { &it.message };
            Remark { label: lower(it.level), subject: &it.subject, cause, fix: it.fix.as_deref() }
        }));
        lines.push(String::new());
        for group in remarks::grouped(&report.changes, |it| (lower(it.cost), &it.reason)) {
            let (does, how) = match group[0].cost {
                Cost::Nothing => ("updates", " with no rewrite and no copy"),
                Cost::Rewrite => ("rewrites", " in the lake, with no copy"),
                Cost::PartialCopy => ("copies a part of", ""),
                Cost::Copy => ("rebuilds", ""),
            };
            let targets =
                remarks::names(&Vec::from_iter(group.iter().map(|it| it.target.as_str())));
            lines.push(format!("The next run {does} {targets}{how}: {}.", group[0].reason));
        }
        let count = |level| findings.iter().filter(|finding| finding.level == level).count();
        let verdict = if report.ok { "Ready to run" } else { "Not ready" };
        lines.push(format!(
            "{verdict}. Errors: {}. Warnings: {}.",
            count(Level::Error),
            count(Level::Warning)
        ));
        lines
    });
}

/// None if there is nothing to drop.
pub(crate) fn parts(Teardown { slot, publications }: &Teardown) -> Option<String> {
    let all = slot
        .iter()
        .map(|slot| format!("the slot {slot}"))
        .chain(publications.iter().map(|name| format!("the publication {name}")));
    Some(Vec::from_iter(all).join(", ")).filter(|parts| !parts.is_empty())
}

pub(crate) fn teardown(dropped: &Teardown, format: Format) {
    print(format, dropped, || {
        vec![
            parts(dropped)
                .map_or("There is nothing to drop.".into(), |parts| format!("Dropped {parts}.")),
        ]
    });
}

pub(crate) fn wait(lsn: Lsn, format: Format) {
    // Pipes have no LSN.
    let lsn = Some(lsn).filter(|&lsn| lsn != Lsn::default());
    let line = lsn.map_or("The tables are up to date.".into(), |lsn| {
        format!("The tables are up to date as of LSN {lsn}.")
    });
    print(format, &json!({"lsn": lsn}), || vec![line]);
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

pub(crate) fn catalog(script: &Script, format: Format) {
    let notes = script.notes.iter().map(|note| format!("-- {note}"));
    let text = match format.json {
        true => plain_json(&json!(script).to_string()),
        false => joined(&Vec::from_iter(notes.chain(script.statements.iter().cloned()))),
    };
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// `piped` have been loaded already.
pub(crate) fn resync(targets: &[Target], piped: &[Target], is_range: bool, format: Format) {
    let (loaded, copied) = match is_range {
        true => (
            "the range was loaded again",
            "the range is to be copied again, while the table streams on",
        ),
        false => ("loaded afresh", "to be rebuilt"),
    };
    let all = [piped, targets].concat();
    print(format, &json!({"targets": all}), || {
        let done = piped.iter().map(|target| format!("{target}: {loaded}"));
        let asked = targets.iter().map(|target| format!("{target}: {copied}"));
        let later = (piped.is_empty() || !targets.is_empty())
            .then(|| "The running service, or else the next run, carries this out. `waldelta wait` returns when it is done.".into());
        done.chain(asked).chain(later).collect()
    });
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
    let at =
        if table.lsn == Lsn::default() { String::new() } else { format!(", at {}", table.lsn) };
    let heading =
        format!("{} (version {} of {}{at}): {verdict}", table.name, table.version, table.target);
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
