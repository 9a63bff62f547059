//! What the commands print of dynamic tables.

use std::io::{self, IsTerminal, Write};

use serde_json::json;
use waldelta_model::TableName;
use waldelta_pipeline::{DynamicState, DynamicStatus, Explained, RefreshReport, Refreshed};

use crate::arguments::Format;
use crate::output::{aligned, lower, or_dash, print};
use crate::status::Entry;

fn summary(refresh: &RefreshReport) -> String {
    let RefreshReport { kind, reason, seconds, rows_read, rows_changed } = refresh;
    format!(
        "{} in {seconds:.2} s, {rows_read} rows read and {rows_changed} changed, since {reason}",
        lower(kind)
    )
}

pub(super) fn status(tables: &[DynamicStatus]) -> Vec<Entry> {
    let entry = |table: &DynamicStatus| {
        let (problem, news) = match table.state {
            DynamicState::Failed | DynamicState::Stale => (table.reason.clone(), None),
            _ => (None, table.reason.clone()),
        };
        let note = news
            .or(table.last_refresh.as_ref().map(|last| format!("last refresh: {}", summary(last))));
        let lag = or_dash(table.lag_seconds.map(|seconds| format!("{seconds:.0} s")));
        let cells = vec![
            table.name.clone(),
            lower(table.state),
            or_dash(table.rows),
            or_dash(table.version),
            lag,
            note.unwrap_or_default(),
        ];
        Entry {
            name: TableName::from_dotted(&table.name),
            target: table.target.clone(),
            state: lower(table.state),
            problem,
            cells,
            json: json!(table),
        }
    };
    tables.iter().map(entry).collect()
}

fn details(table: &Explained) -> Vec<String> {
    let Some(plan) = &table.explanation else {
        return vec![format!("{}: {}", table.name, table.error.as_deref().unwrap_or_default())];
    };
    let how = match &plan.reason {
        Some(reason) => format!("Every refresh is full, since {reason}."),
        None => "It is refreshed incrementally, unless a full refresh is cheaper.".into(),
    };
    let columns =
        Vec::from_iter(plan.columns.iter().map(|(name, ty)| format!("{name} {ty}"))).join(", ");
    let heading = format!("{} ({columns}), with target_lag {}", table.name, table.target_lag);
    [vec![heading, how, String::new()], plan.plan.clone()].concat()
}

pub(super) fn explain(tables: &[Explained], is_detailed: bool, format: Format) {
    print(format, &json!({"dynamic_tables": tables}), || {
        let mut rows = vec![["DYNAMIC TABLE", "TARGET LAG", "REFRESH", "READS"].map(String::from)];
        for table in tables {
            let plan = table.explanation.as_ref();
            let inputs = plan.map(|plan| {
                Vec::from_iter(plan.inputs.iter().map(|target| target.as_str().replace('/', ".")))
                    .join(", ")
            });
            let last = inputs.or(table.error.clone()).unwrap_or_default();
            rows.push([
                table.name.clone(),
                table.target_lag.clone(),
                or_dash(plan.map(|plan| lower(plan.refresh))),
                last,
            ]);
        }
        match tables {
            [] => vec![
                "There are no dynamic tables. Add [[dynamic_tables]] to the configuration.".into(),
            ],
            [table] if is_detailed => details(table),
            _ => aligned(&rows),
        }
    });
}

pub(super) fn refresh(tables: &[Refreshed], format: Format) {
    let line = |Refreshed { name, outcome, .. }: &Refreshed| {
        let how = outcome.refresh.as_ref().map_or("it was up to date".into(), summary);
        format!("{name} (version {}, {} rows): {how}", outcome.version, outcome.rows)
    };
    print(format, &json!({"dynamic_tables": tables}), || match tables {
        [] => vec!["There is no dynamic table to refresh.".into()],
        _ => tables.iter().map(line).collect(),
    });
}

/// Stdout for a query's rows, which must not steer a terminal.
pub(super) struct Results {
    is_terminal: bool,
}

impl Results {
    pub(super) fn new() -> Self {
        Self { is_terminal: io::stdout().is_terminal() }
    }
}

impl Write for Results {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_refused = |character: char| character.is_control() && character != '\n';
        let written = match self.is_terminal {
            true => io::stdout().write_all(
                String::from_utf8_lossy(bytes).replace(is_refused, "\u{fffd}").as_bytes(),
            ),
            false => io::stdout().write_all(bytes),
        };
        // A closed pipe is no error: the reader has had enough.
        if written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            std::process::exit(0);
        }
        written.map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
