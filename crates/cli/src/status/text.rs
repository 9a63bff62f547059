//! A status for people: counts first, then problems, and then each table if there are few.

use std::time::SystemTime;

use bytesize::ByteSize;
use waldelta_model::cause_and_fix;
use waldelta_pipeline::{StatusReport, TableState};

use super::{Entry, Status, notes, problem};
use crate::arguments::StatusArguments;
use crate::output::{aligned, lower, or_dash};
use crate::remarks::{self, Remark, grouped};

/// More are listed only if they are asked for.
const MOST_ROWS: usize = 30;
const MOST_NOTES: usize = 10;

/// The commonest state comes first.
fn counts(title: &str, states: impl Iterator<Item = String>) -> Option<[String; 2]> {
    let mut groups = grouped(states, String::clone);
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    let counts = Vec::from_iter(groups.iter().map(|group| format!("{} {}", group.len(), group[0])));
    (!counts.is_empty()).then(|| [title.into(), counts.join(", ")])
}

fn stream(report: &StatusReport) -> Vec<[String; 2]> {
    let Some(lsn) = report.lsn else { return Vec::new() };
    let service = match report.running {
        Some(true) => "running",
        Some(false) if report.retained_wal_bytes.is_none() => "not running",
        Some(false) => {
            "not running; the source keeps WAL until `waldelta run` or `waldelta teardown`"
        }
        None => "unknown, since the source does not answer; `waldelta check` says why",
    };
    let room = report.wal_room_bytes.map(|room| format!(", with room for {} more", ByteSize(room)));
    vec![
        ["Service".into(), service.into()],
        ["Position".into(), lsn.to_string()],
        ["Last commit".into(), or_dash(report.last_commit.as_ref())],
        ["Lag".into(), or_dash(report.lag_bytes.map(ByteSize))],
        [
            "Retained WAL".into(),
            or_dash(report.retained_wal_bytes.map(ByteSize)) + &room.unwrap_or_default(),
        ],
    ]
}

pub(super) fn summary(Status { replicated, pipes, dynamic_tables }: &Status) -> Vec<String> {
    let unwritten = replicated.unwritten.iter().map(|_| "no longer written".into());
    let counts = [
        counts("Tables", replicated.tables.iter().map(|it| lower(it.state)).chain(unwritten)),
        counts("Pipes", pipes.iter().map(|it| it.state.clone())),
        counts("Dynamic tables", dynamic_tables.iter().map(|it| it.state.clone())),
    ];
    let mut lines =
        aligned(&Vec::from_iter(counts.into_iter().flatten().chain(stream(replicated))));
    lines.extend(replicated.problem.iter().map(|problem| format!("PROBLEM: {problem}")));
    if replicated.lsn.is_none() && pipes.is_empty() {
        lines.push("Nothing has been replicated yet. Start with `waldelta run`.".into());
    }
    lines
}

/// The worst come first.
fn problems(status: &Status) -> Vec<String> {
    let tables = status
        .replicated
        .tables
        .iter()
        .filter_map(|it| Some((lower(it.state), it.name.clone(), problem(it)?)));
    let others = status.pipes.iter().chain(&status.dynamic_tables);
    let others = others
        .filter_map(|it| Some((it.state.clone(), it.name.to_string(), it.problem.as_deref()?)));
    let mut all = Vec::from_iter(tables.chain(others));
    all.sort_by_key(|(state, ..)| (state != "failed", state == "skipped"));
    remarks::lines(all.iter().map(|(state, subject, reason)| {
        let (cause, fix) = cause_and_fix(reason);
        Remark { label: state.clone(), subject, cause, fix }
    }))
}

fn listing(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let rows =
        Vec::from_iter([heading.iter().map(|&it| it.into()).collect()].into_iter().chain(rows));
    if rows.len() > 1 { aligned(&rows) } else { Vec::new() }
}

fn listings(Status { replicated, pipes, dynamic_tables }: &Status) -> [Vec<String>; 3] {
    let (now, cells) = (SystemTime::now(), |entry: &Entry| entry.cells.clone());
    let tables = replicated.tables.iter().map(|it| {
        let why = it.reason.clone().filter(|_| it.state == TableState::Copying);
        vec![
            it.name.clone(),
            lower(it.state),
            or_dash(it.rows),
            or_dash(it.version),
            notes::freshness(it, now),
            it.target.to_string(),
            why.unwrap_or_default(),
        ]
    });
    [
        listing(&["TABLE", "STATE", "ROWS", "VERSION", "WRITTEN", "TARGET"], tables),
        listing(&["PIPE", "STATE", "ROWS", "VERSION", "REJECTED", "LAG"], pipes.iter().map(cells)),
        listing(
            &["DYNAMIC TABLE", "STATE", "ROWS", "VERSION", "LAG"],
            dynamic_tables.iter().map(cells),
        ),
    ]
}

pub(super) fn details(status: &Status, asked: &StatusArguments) -> Vec<String> {
    let (StatusReport { tables, unwritten, .. }, is_brief) =
        (&status.replicated, asked.tables.is_empty());
    let shortened = |mut notes: Vec<String>| {
        if is_brief && notes.len() > MOST_NOTES {
            let more = notes.drain(MOST_NOTES..).count();
            notes.push(format!("`waldelta status '*'` has {more} more such notes."));
        }
        notes
    };
    let unwritten = unwritten.iter().map(|target| format!("{}.", target.reason));
    let mut parts = vec![
        problems(status),
        shortened(tables.iter().flat_map(notes::problems).chain(unwritten).collect()),
    ];
    let count = tables.len() + status.pipes.len() + status.dynamic_tables.len();
    if asked.problems && parts.iter().all(Vec::is_empty) {
        parts.push(vec!["No table needs attention.".into()]);
    } else if is_brief && count > MOST_ROWS && !asked.problems {
        parts.push(vec![format!(
            "`waldelta status '*'` lists all {count} tables, and `waldelta status TABLE` shows one."
        )]);
    } else if !is_brief || !asked.problems {
        parts.extend(listings(status));
    }
    parts.push(shortened(tables.iter().flat_map(notes::others).collect()));
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .flat_map(|part| [vec![String::new()], part].concat())
        .collect()
}
