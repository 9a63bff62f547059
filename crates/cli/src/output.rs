//! Results on stdout, for people or as JSON.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;
use waldelta_model::{Lsn, Target, escape_controls};
use waldelta_pipeline::{
    CheckReport, Cost, CutReport, Difference, DifferenceKind, Finding, Level, Maintained,
    StatusReport, TableComparison, TableStatus, Teardown, VerifyReport,
};

use crate::arguments::Format;
use crate::catalog::Script;

/// Names and values come from users, and must not steer the terminal.
pub(crate) fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn joined(lines: &[String]) -> String {
    lines.iter().map(|line| plain(line.trim_end())).collect::<Vec<_>>().join("\n")
}

/// JSON itself escapes only the first 32 control characters.
fn plain_json(json: &str) -> String {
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

pub(crate) fn aligned<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widths: [usize; N] =
        std::array::from_fn(|n| rows.iter().map(|row| row[n].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect()
    };
    rows.iter().map(line).collect()
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// What needs more room than the table's row has.
fn notes(table: &TableStatus) -> Vec<String> {
    let target = &table.target;
    let hold = table
        .holds_wal_from
        .map(|lsn| format!("{target} holds the slot: the source keeps all WAL from {lsn} on."));
    let gaps = table
        .gaps
        .iter()
        .map(|gap| format!("{target} may lack changes from before {}: {}.", gap.time, gap.reason));
    let differs = table.verified.iter().filter(|last| !last.equal);
    let differs = differs.map(|last| {
        format!(
            "{target} differed from its source at {}. Run `waldelta verify --repair`.",
            last.time
        )
    });
    let late = table
        .late_rows
        .filter(|&rows| rows > 0)
        .map(|rows| format!("{target} has kept {rows} rows that were too late for `dedupe`."));
    let rescued = table.rescued_values.map(|count| {
        format!("{target} has had {count} values that did not fit their columns. Their exact text is in _rescued.")
    });
    let consumers = table
        .consumers
        .iter()
        .map(|c| format!("Consumer {} of {target} is {} versions behind.", c.name, c.lag_versions));
    let left_out = table
        .left_out
        .iter()
        .map(|reason| format!("PROBLEM: {target} lacks the rows of a part: {reason}."));
    let progress = table.progress.map(|it| {
        let left =
            it.seconds_left.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)));
        let left = left.map(|left| format!(", and needs about {left} more")).unwrap_or_default();
        format!(
            "The copy of {target} has read {} of about {} rows{left}.",
            it.rows, it.expected_rows
        )
    });
    hold.into_iter()
        .chain(progress)
        .chain(left_out)
        .chain(gaps)
        .chain(differs)
        .chain(late)
        .chain(rescued)
        .chain(consumers)
        .collect()
}

fn status_lines(report: &StatusReport) -> Vec<String> {
    let Some(lsn) = report.lsn else {
        let problem = report.problem.iter().map(|problem| format!("PROBLEM: {problem}"));
        return problem
            .chain(["Nothing has been replicated yet. Start with `waldelta run`.".into()])
            .collect();
    };
    let service = match report.running {
        Some(true) => "running",
        Some(false) => {
            "not running; the source keeps WAL until `waldelta run` or `waldelta teardown`"
        }
        None => "unknown, since the source does not answer; `waldelta check` says why",
    };
    let room = report.wal_room_bytes.map(|room| format!(", with room for {} more", ByteSize(room)));
    let mut lines = aligned(&[
        ["Service".into(), service.into()],
        ["Position".into(), lsn.to_string()],
        ["Last commit".into(), or_dash(report.last_commit.as_ref())],
        ["Lag".into(), or_dash(report.lag_bytes.map(ByteSize))],
        [
            "Retained WAL".into(),
            or_dash(report.retained_wal_bytes.map(ByteSize)) + &room.unwrap_or_default(),
        ],
    ]);
    lines.extend(report.problem.iter().map(|problem| format!("PROBLEM: {problem}")));
    let mut rows = vec![["TABLE", "STATE", "ROWS", "VERSION", "TARGET", ""].map(String::from)];
    rows.extend(report.tables.iter().map(|table| {
        let (state, reason) =
            (format!("{:?}", table.state).to_lowercase(), table.reason.clone().unwrap_or_default());
        [
            table.name.clone(),
            state,
            or_dash(table.rows),
            or_dash(table.version),
            table.target.to_string(),
            reason,
        ]
    }));
    let unwritten = report.unwritten.iter().map(|target| format!("{}.", target.reason));
    let notes = report.tables.iter().flat_map(notes).chain(unwritten).collect();
    [lines, vec![String::new()], aligned(&rows), notes].concat()
}

/// What the pipes and the dynamic tables add to a status.
#[derive(Default, Serialize)]
pub(crate) struct Appendix {
    pub(crate) pipes: Vec<serde_json::Value>,
    pub(crate) dynamic_tables: Vec<serde_json::Value>,
    #[serde(skip)]
    pub(crate) lines: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Status {
    #[serde(flatten)]
    pub(crate) replicated: StatusReport,
    #[serde(flatten)]
    pub(crate) appendix: Appendix,
}

impl Status {
    fn lines(&self) -> Vec<String> {
        let Self { replicated, appendix } = self;
        if replicated.lsn.is_none() && replicated.problem.is_none() && !appendix.pipes.is_empty() {
            return appendix.lines[1..].to_vec();
        }
        [status_lines(&self.replicated), self.appendix.lines.clone()].concat()
    }
}

pub(crate) fn status(report: &Status, format: Format) {
    print(format, report, || report.lines());
}

/// JSON is one line each time.
pub(crate) fn redraw_status(report: &Status, format: Format) -> std::io::Result<()> {
    let mut out = std::io::stdout();
    let clear = if out.is_terminal() { "\x1b[H\x1b[2J" } else { "" };
    match format.json {
        true => writeln!(out, "{}", plain_json(&json!(report).to_string())),
        false => writeln!(out, "{clear}{}\n", joined(&report.lines())),
    }
}

pub(crate) fn check(report: &CheckReport, format: Format) {
    print(format, report, || {
        let mut findings = Vec::from_iter(&report.findings);
        // Problems come last, where they are still on the screen.
        findings.sort_by_key(|finding| finding.level);
        let lines = |Finding { subject, level, message, fix }: &Finding| {
            let heading = format!("{:8} {subject}: {message}", format!("{level:?}").to_lowercase());
            std::iter::once(heading)
                .chain(fix.iter().map(|fix| format!("{:8} {fix}", "")))
                .collect::<Vec<_>>()
        };
        let changes = report.changes.iter().map(|change| {
            let (does, how) = match change.cost {
                Cost::Nothing => ("updates", " with no rewrite and no copy"),
                Cost::Rewrite => ("rewrites", " in the lake, with no copy"),
                Cost::PartialCopy => ("copies a part of", ""),
                Cost::Copy => ("rebuilds", ""),
            };
            format!("The next run {does} {}{how}: {}.", change.target, change.reason)
        });
        let count = |level| findings.iter().filter(|finding| finding.level == level).count();
        let verdict = if report.ok { "Ready to run" } else { "Not ready" };
        let summary = format!(
            "{verdict}. Errors: {}. Warnings: {}.",
            count(Level::Error),
            count(Level::Warning)
        );
        findings
            .iter()
            .copied()
            .flat_map(lines)
            .chain([String::new()])
            .chain(changes)
            .chain([summary])
            .collect()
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
    let line =
        lsn.map_or("The tables are up to date.".into(), |lsn| format!("Every table holds {lsn}."));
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
pub(crate) fn resync(targets: &[Target], piped: &[Target], format: Format) {
    let all = [piped, targets].concat();
    print(format, &json!({"targets": all}), || {
        let done = piped.iter().map(|target| format!("{target}: loaded afresh"));
        let asked = targets.iter().map(|target| format!("{target}: to be rebuilt"));
        let later = (piped.is_empty() || !targets.is_empty())
            .then(|| "The running service, or else the next run, carries this out.".into());
        done.chain(asked).chain(later).collect()
    });
}

pub(crate) fn maintain(tables: &[Maintained], format: Format) {
    let line = |table: &Maintained| {
        format!(
            "{}: compacted, {} rows removed, and {} files deleted",
            table.target, table.rows_removed, table.files_deleted
        )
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
