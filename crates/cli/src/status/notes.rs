//! What there is to say of a replicated table besides its state.

use std::time::Duration;

use waldelta_pipeline::{TableState, TableStatus};

pub(super) fn problems(table: &TableStatus) -> Vec<String> {
    let (target, mut notes) = (&table.target, Vec::new());
    for reason in &table.left_out {
        notes.push(format!("PROBLEM: {target} lacks the rows of a part: {reason}."));
    }
    if let Some(last) = table.verified.as_ref().filter(|last| !last.equal) {
        notes.push(format!(
            "PROBLEM: {target} differed from its source at {}. Run `waldelta verify --repair`.",
            last.time
        ));
    }
    notes
}

pub(super) fn others(table: &TableStatus) -> Vec<String> {
    let (target, mut notes) = (&table.target, Vec::new());
    if let Some(lsn) = table.holds_wal_from {
        notes.push(format!("{target} holds the slot: the source keeps all WAL from {lsn} on."));
    }
    if let Some(it) = table.progress {
        let left =
            it.seconds_left.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)));
        let left = left.map(|left| format!(", and needs about {left} more")).unwrap_or_default();
        notes.push(format!(
            "The copy of {target} has read {} of about {} rows{left}.",
            it.rows, it.expected_rows
        ));
    }
    for gap in &table.gaps {
        notes.push(format!("{target} may lack changes from before {}: {}.", gap.time, gap.reason));
    }
    if let Some(rows @ 1..) = table.late_rows {
        notes.push(format!("{target} has kept {rows} rows that were too late for `dedupe`."));
    }
    if let Some(count) = table.rescued_values {
        notes.push(format!("{target} has had {count} values that did not fit their columns. Their exact text is in _rescued."));
    }
    for it in &table.consumers {
        notes.push(format!(
            "Consumer {} of {target} is {} versions behind.",
            it.name, it.lag_versions
        ));
    }
    notes
}

/// Whether a reader of the table gets the source's rows, and since when they have not changed.
pub(super) fn freshness(table: &TableStatus, now: std::time::SystemTime) -> String {
    let written = table.written_at.as_deref().and_then(|time| humantime::parse_rfc3339(time).ok());
    let age = written.map(|time| match now.duration_since(time).unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds} s ago"),
        seconds @ ..7200 => format!("{} min ago", seconds / 60),
        seconds @ ..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} days ago", seconds / 86_400),
    });
    let is_stale =
        table.version.is_some() && (table.state != TableState::Streaming || table.reason.is_some());
    match (age, is_stale) {
        (Some(age), true) => format!("{age}, stale"),
        (None, true) => "stale".into(),
        (age, false) => age.unwrap_or("-".into()),
    }
}
