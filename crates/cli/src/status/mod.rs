//! `status`: replicated tables, pipes and dynamic tables, as one report.

mod notes;
mod text;

use std::io::{IsTerminal, Write};

use serde::{Serialize, Serializer};
use serde_json::json;
use waldelta_model::{TableName, Target};
use waldelta_pipeline::{Error, StatusReport, TableState, TableStatus, stands_for};

use crate::arguments::{Format, StatusArguments};
use crate::output::{joined, plain_json, print};

/// A pipe or a dynamic table.
pub(crate) struct Entry {
    pub(crate) name: TableName,
    pub(crate) target: Target,
    pub(crate) state: String,
    /// Set if it needs attention.
    pub(crate) problem: Option<String>,
    /// Its row in the listing.
    pub(crate) cells: Vec<String>,
    pub(crate) json: serde_json::Value,
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

#[derive(Serialize)]
pub(crate) struct Status {
    #[serde(flatten)]
    pub(crate) replicated: StatusReport,
    pub(crate) pipes: Vec<Entry>,
    pub(crate) dynamic_tables: Vec<Entry>,
}

/// Why its rows are not being kept up to date, unless a copy is about to see to that.
fn problem(table: &TableStatus) -> Option<&str> {
    table.reason.as_deref().filter(|_| table.state != TableState::Copying)
}

impl Status {
    fn keep(&mut self, is_wanted: impl Fn(&TableName, &Target, bool) -> bool) {
        let needs_attention =
            |it: &TableStatus| problem(it).is_some() || !notes::problems(it).is_empty();
        self.replicated.tables.retain(|it| is_wanted(&it.source, &it.target, needs_attention(it)));
        self.replicated.unwritten.retain(|it| is_wanted(&it.source, &it.target, true));
        for entries in [&mut self.pipes, &mut self.dynamic_tables] {
            entries.retain(|it| is_wanted(&it.name, &it.target, it.problem.is_some()));
        }
    }

    fn all(&self) -> impl Iterator<Item = (&TableName, &Target)> {
        let tables = self.replicated.tables.iter().map(|it| (&it.source, &it.target));
        let unwritten = self.replicated.unwritten.iter().map(|it| (&it.source, &it.target));
        let others = self.pipes.iter().chain(&self.dynamic_tables).map(|it| (&it.name, &it.target));
        tables.chain(unwritten).chain(others)
    }

    /// Keeps only what the arguments ask for. The summary still counts everything.
    pub(crate) fn narrowed(mut self, asked: &StatusArguments) -> Result<Shown, Error> {
        let summary = text::summary(&self);
        let tests = Vec::from_iter(asked.tables.iter().map(|name| stands_for(name)));
        for (argument, test) in asked.tables.iter().zip(&tests) {
            if !argument.contains(['*', '?'])
                && !self.all().any(|(name, target)| test(name, target))
            {
                return Err(Error::InvalidSelection(format!(
                    "no table is named {argument:?}. `waldelta status '*'` lists them"
                )));
            }
        }
        self.keep(|name, target, needs_attention| {
            (tests.is_empty() || tests.iter().any(|test| test(name, target)))
                && (needs_attention || !asked.problems)
        });
        let lines = [summary, text::details(&self, asked)].concat();
        Ok(Shown { status: self, lines })
    }
}

pub(crate) struct Shown {
    status: Status,
    lines: Vec<String>,
}

impl Shown {
    pub(crate) fn print(self, format: Format) {
        print(format, &self.status, || self.lines);
    }

    /// JSON is one line each time.
    pub(crate) fn redraw(&self, format: Format) -> std::io::Result<()> {
        let mut out = std::io::stdout();
        let clear = if out.is_terminal() { "\x1b[H\x1b[2J" } else { "" };
        match format.json {
            true => writeln!(out, "{}", plain_json(&json!(self.status).to_string())),
            false => writeln!(out, "{clear}{}\n", joined(&self.lines)),
        }
    }
}
