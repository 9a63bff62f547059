use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use chrono::DateTime;
use clap::{Args, Parser, Subcommand, ValueEnum};
use waldelta_model::Lsn;
use waldelta_pipeline::{Bound, ColumnRange, Moment, Pipeline};

use crate::catalog::Dialect;

const AFTER_HELP: &str = "\
Examples:
  waldelta run --source postgres://app@db/shop --lake ./lake
  waldelta status --config waldelta.toml --json

Flags override the environment (WALDELTA_SOURCE__URL), which overrides the file.

Exit status: 0 done; 1 failed, and trying again may help; 2 wrong usage or configuration;
3 needs an operator; 4 verify found differences.";

/// Keeps Delta Lake tables equal to Postgres tables.
#[derive(Parser)]
#[command(name = "waldelta", version, after_help = AFTER_HELP)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) location: Location,
    /// How to write logs, on stderr
    #[arg(long, global = true, value_name = "FORMAT", ignore_case = true)]
    pub(crate) log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Args, Clone)]
pub(crate) struct Location {
    /// The TOML configuration file
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// The Postgres database, as a URL or as key=value pairs
    #[arg(long, global = true, value_name = "URL")]
    pub(crate) source: Option<String>,
    /// The lake: a path, or a file://, s3://, gs:// or az:// URL
    #[arg(long, global = true, value_name = "URL")]
    pub(crate) lake: Option<String>,
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:", $("\n  waldelta ", $line),+) };
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Set up what is missing, copy the tables, and stream their changes
    #[command(after_help = examples!("run --source postgres://app@db/shop --lake ./lake", "run --once --config waldelta.toml"))]
    Run {
        /// Exit when all that was committed before the start is in the lake
        #[arg(long)]
        once: bool,
        /// Run only these parts, so that they can be on different machines
        #[arg(long, value_name = "PARTS", value_delimiter = ',', ignore_case = true)]
        only: Vec<Part>,
    },
    /// Look at the database, and write a commented configuration
    #[command(after_help = examples!("init --source postgres://app@db/shop --lake s3://lake/shop", "init --sql --source postgres://admin@db/shop | psql postgres://admin@db/shop"))]
    Init(InitArguments),
    /// Test source, tables, lake and state, and print the fix for each problem
    #[command(after_help = examples!("check --config waldelta.toml"))]
    Check {
        #[command(flatten)]
        format: Format,
    },
    /// Show how many tables are in each state, what needs attention, and the lag
    #[command(after_help = examples!("status --config waldelta.toml --watch", "status --problems --config waldelta.toml", "status public.orders --json --config waldelta.toml"))]
    Status(StatusArguments),
    /// Return when every table holds all that is committed now
    #[command(after_help = examples!("wait --config waldelta.toml --timeout 5m", "wait public.orders --config waldelta.toml"))]
    Wait {
        /// Only these tables, globs or targets, whatever the others are doing; all by default
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
        /// Wait for this position instead, such as 0/16B3748
        #[arg(long)]
        lsn: Option<Lsn>,
        /// Give up after this long, such as 30s
        #[arg(long, value_name = "DURATION", value_parser = crate::configuration::duration)]
        timeout: Option<Duration>,
        #[command(flatten)]
        format: Format,
    },
    /// Compare source and lake, value by value, at one LSN, while writes go on
    #[command(after_help = examples!("verify --config waldelta.toml", "verify public.orders --repair --config waldelta.toml"))]
    Verify {
        /// Tables, globs or targets; all by default
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
        /// Rebuild the tables that differ, and compare them again
        #[arg(long)]
        repair: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Ask for tables to be copied afresh, by the running service or the next run, or load a pipe afresh
    #[command(after_help = examples!("resync public.orders --config waldelta.toml", "resync public.orders --range id=1000..2000 --config waldelta.toml"))]
    Resync {
        /// Tables, globs or targets
        #[arg(value_name = "TABLE", required_unless_present = "all", conflicts_with = "all")]
        tables: Vec<String>,
        /// All tables. This also lets the next run go on after a gap
        #[arg(long)]
        all: bool,
        /// Only the rows from FROM up to, but without, TO. Either may be empty
        #[arg(long, value_name = "COLUMN=FROM..TO", value_parser = range, conflicts_with = "all")]
        range: Option<ColumnRange>,
        /// Replace append, changelog, history and soft_delete tables and pipes too, losing what only they hold
        #[arg(long)]
        discard_history: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print the version of each table at one consistent moment of the source
    #[command(after_help = examples!("cut --at 2026-01-31T12:00:00Z --json --config waldelta.toml"))]
    Cut {
        /// Only these tables, globs or targets, whatever the others are doing; all by default
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
        /// An RFC 3339 time or an LSN; now by default
        #[arg(long, value_name = "TIME|LSN", value_parser = moment, default_value = "now", hide_default_value = true)]
        at: Moment,
        #[command(flatten)]
        format: Format,
    },
    /// Print a table's change records
    #[command(after_help = examples!("changes public.orders --from 12 --format csv --config waldelta.toml", "changes public.orders --consumer billing --output next.jsonl --config waldelta.toml"))]
    Changes(ChangesArguments),
    /// Print the SQL that registers the tables in a query engine
    #[command(after_help = examples!("catalog --dialect duckdb --at now --config waldelta.toml"))]
    Catalog {
        #[arg(long, ignore_case = true)]
        dialect: Dialect,
        /// Put this before each schema's name, such as shop_
        #[arg(long, value_parser = prefix)]
        prefix: Option<String>,
        /// Register them as they were at a cut: now, an RFC 3339 time or an LSN
        #[arg(long, value_name = "TIME|LSN", value_parser = moment)]
        at: Option<Moment>,
        #[command(flatten)]
        format: Format,
    },
    /// Run a SELECT on the lake, with all replicated tables at one cut
    #[command(after_help = examples!("query 'SELECT id, total FROM orders LIMIT 10' --config waldelta.toml"))]
    Query {
        /// Written as for Postgres
        #[arg(allow_hyphen_values = true)]
        sql: String,
        /// Read the tables as they were at a cut: now, an RFC 3339 time or an LSN
        #[arg(long, value_name = "TIME|LSN", value_parser = moment)]
        at: Option<Moment>,
        #[arg(long, default_value = "table", ignore_case = true)]
        format: ResultFormat,
        /// The same as --format jsonl
        #[arg(long, conflicts_with = "format")]
        json: bool,
        /// In CSV, put ' before text that a spreadsheet would take for a formula
        #[arg(long)]
        escape_formulas: bool,
    },
    /// Show how a dynamic table is refreshed, or with no name what each one reads
    #[command(after_help = examples!("explain gold.daily_revenue --config waldelta.toml"))]
    Explain {
        /// A dynamic table
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Bring dynamic tables, and those that they read, up to date now
    #[command(after_help = examples!("refresh gold.daily_revenue --config waldelta.toml"))]
    Refresh {
        /// Dynamic tables; all by default
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        /// Compute them afresh, whatever has changed
        #[arg(long)]
        full: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Compact and vacuum now
    #[command(after_help = examples!("maintain --purge --config waldelta.toml", "maintain --erase email=ann@example.com --config waldelta.toml"))]
    Maintain {
        /// Tables, globs or targets; all by default
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
        /// Also erase deleted rows from storage, giving up all older versions
        #[arg(long)]
        purge: bool,
        /// Remove the matching rows that only the lake still holds, and purge
        #[arg(long, value_name = "COLUMN=VALUE", value_parser = erasure)]
        erase: Option<(String, String)>,
        /// Confirm a `keep` that is new or shorter
        #[arg(long)]
        discard_history: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Forget a target that is no longer written, and perhaps delete its files
    #[command(after_help = examples!("forget public/old_orders --delete-data --config waldelta.toml"))]
    Forget {
        /// Its folder in the lake, or its table's name
        target: String,
        /// Delete its files too
        #[arg(long)]
        delete_data: bool,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Drop the slot and the publications. The lake stays
    #[command(after_help = examples!("teardown --yes --config waldelta.toml"))]
    Teardown {
        /// Do not ask first
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print a shell's completion script
    #[command(after_help = examples!("completions bash > /etc/bash_completion.d/waldelta"))]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct StatusArguments {
    /// Only these tables, globs or targets. '*' lists all, however many they are
    #[arg(value_name = "TABLE")]
    pub(crate) tables: Vec<String>,
    /// Only the tables that need attention
    #[arg(long)]
    pub(crate) problems: bool,
    /// Show it again every two seconds
    #[arg(long)]
    pub(crate) watch: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct InitArguments {
    /// Print the script that an administrator runs: role, grants and publications
    #[arg(long)]
    pub(crate) sql: bool,
    /// The role that the script sets up
    #[arg(long, value_name = "NAME", requires = "sql")]
    pub(crate) role: Option<String>,
    /// Leave out the function that lets the role publish tables that are created later
    #[arg(long, requires = "sql")]
    pub(crate) existing_only: bool,
    /// Print the configuration, instead of writing it to --config or ./waldelta.toml
    #[arg(long, conflicts_with = "sql")]
    pub(crate) stdout: bool,
}

#[derive(Args)]
pub(crate) struct ChangesArguments {
    /// A table, or one of its targets
    pub(crate) table: String,
    /// The first version, or an RFC 3339 time; by default 0, or after the consumer's offset
    #[arg(long, value_name = "VERSION|TIME", value_parser = bound)]
    pub(crate) from: Option<Bound>,
    /// The last version, or an RFC 3339 time; by default the newest
    #[arg(long, value_name = "VERSION|TIME", value_parser = bound)]
    pub(crate) to: Option<Bound>,
    #[arg(long, default_value = "jsonl", ignore_case = true)]
    pub(crate) format: ChangesFormat,
    /// In CSV, put ' before text that a spreadsheet would take for a formula
    #[arg(long)]
    pub(crate) escape_formulas: bool,
    /// The same as --format jsonl
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Write to this file, which appears whole or not at all
    #[arg(long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
    /// Go on from this consumer's offset, and move it once the output is written
    #[arg(long, value_name = "NAME", value_parser = consumer)]
    pub(crate) consumer: Option<String>,
    /// Leave the offset where it is, for a later --ack
    #[arg(long, requires = "consumer")]
    pub(crate) no_ack: bool,
    /// Only move the offset, to this version
    #[arg(long, value_name = "VERSION", requires = "consumer", conflicts_with_all = ["no_ack", "from", "to", "output"])]
    pub(crate) ack: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ChangesFormat {
    Jsonl,
    Csv,
    Parquet,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ResultFormat {
    Table,
    Jsonl,
    Csv,
    Parquet,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Part {
    Replication,
    Pipes,
    DynamicTables,
}

impl Part {
    /// No parts stand for all.
    pub(crate) fn is_among(self, only: &[Self]) -> bool {
        only.is_empty() || only.contains(&self)
    }

    /// Without a source, replication runs only if it is asked for, and then says what is missing.
    pub(crate) fn replicates(only: &[Self], pipeline: &Pipeline) -> bool {
        only.contains(&Self::Replication) || only.is_empty() && pipeline.has_source()
    }
}

fn time(text: &str) -> Option<SystemTime> {
    DateTime::parse_from_rfc3339(text).ok().map(Into::into)
}

fn moment(text: &str) -> Result<Moment, &'static str> {
    let found = (text == "now")
        .then_some(Moment::Now)
        .or(text.parse().ok().map(Moment::Lsn))
        .or(time(text).map(Moment::Time));
    found.ok_or("give an LSN such as 0/16B3748, or a time such as 2026-01-31T12:00:00Z")
}

fn bound(text: &str) -> Result<Bound, &'static str> {
    let found = text.parse().ok().map(Bound::Version).or(time(text).map(Bound::Time));
    found.ok_or("give a version, or a time such as 2026-01-31T12:00:00Z")
}

fn consumer(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=64).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    is_valid.then(|| text.into()).ok_or("use up to 64 letters, digits, `_` and `-`")
}

fn prefix(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() <= 64
        && text.starts_with(|c: char| c.is_ascii_lowercase())
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    is_valid
        .then(|| text.into())
        .ok_or("use up to 64 small letters, digits and `_`, with a letter first")
}

fn range(text: &str) -> Result<ColumnRange, &'static str> {
    let bound = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
    let parts =
        text.rsplit_once('=').and_then(|(column, bounds)| Some((column, bounds.split_once("..")?)));
    let (column, (from, to)) =
        parts.ok_or("write it like id=1000..2000 or created_at=2026-01-01..")?;
    Ok(ColumnRange { column: column.into(), from: bound(from), to: bound(to) })
}

fn erasure(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').map(|(column, value)| (column.into(), value.into()));
    parts.ok_or("write it like email=ann@example.com")
}
