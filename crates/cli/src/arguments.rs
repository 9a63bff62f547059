use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use waldelta_model::Lsn;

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
}

#[derive(Args)]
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

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Set up what is missing, copy the tables, and stream their changes
    Run {
        /// Exit when all that was committed before the start is in the lake
        #[arg(long)]
        once: bool,
    },
    /// Show the position, the lag, and each table's state
    Status {
        #[command(flatten)]
        format: Format,
    },
    /// Return when every table holds all that is committed now
    Wait {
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
    /// Ask for tables to be copied afresh, by the running service or the next run
    Resync {
        /// Tables, globs or targets
        #[arg(value_name = "TABLE", required_unless_present = "all", conflicts_with = "all")]
        tables: Vec<String>,
        /// All tables. This also lets the next run go on after a gap
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Compact and vacuum now
    Maintain {
        /// Tables, globs or targets; all by default
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
        /// Also erase deleted rows from storage, giving up all older versions
        #[arg(long)]
        purge: bool,
        #[command(flatten)]
        format: Format,
    },
}
