//! Logs, progress bars and questions, which all share stderr.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressState, ProgressStyle};
use tracing_subscriber::EnvFilter;
use waldelta_pipeline::Pipeline;

use crate::arguments::LogFormat;
use crate::configuration::Logging;
use crate::output::plain;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Writes above the bars.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn start_logging(Logging { format, level }: Logging) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| format!("waldelta={}", level.unwrap_or("info")).into());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(|| Stderr);
    match FORMAT.get_or_init(|| format.unwrap_or(LogFormat::Text)) {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

pub(crate) fn fail(error: &dyn std::fmt::Display, status: u8) -> ExitCode {
    if FORMAT.get() == Some(&LogFormat::Json) {
        tracing::error!(status, "{error}");
    } else {
        let lines: Vec<_> = error.to_string().lines().map(plain).collect();
        let _ = Stderr.write(format!("error: {}\n", lines.join("\n")).as_bytes());
    }
    status.into()
}

/// Has a bar for each table that is being read, until it is dropped.
pub(crate) async fn show_progress(pipeline: Arc<Pipeline>) -> std::convert::Infallible {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {human_pos} rows, {rate} rows/s, {eta} left",
    );
    let Some(style) =
        style.ok().filter(|_| io::stderr().is_terminal() && FORMAT.get() == Some(&LogFormat::Text))
    else {
        return std::future::pending().await;
    };
    let style = style.with_key("rate", |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let _ = write!(out, "{:.0}", state.per_sec());
    });
    let mut bars: BTreeMap<String, ProgressBar> = BTreeMap::new();
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let mut known = std::mem::take(&mut bars);
        for task in pipeline.tasks() {
            let new = || {
                BARS.add(
                    ProgressBar::new(0).with_style(style.clone()).with_message(plain(&task.label)),
                )
            };
            let bar = bars
                .entry(task.label.clone())
                .or_insert_with(|| known.remove(&task.label).unwrap_or_else(new));
            bar.set_length(task.expected_rows.max(task.rows));
            bar.set_position(task.rows);
        }
    }
}

/// None if there is nobody to ask.
async fn confirm(question: String) -> Option<bool> {
    let ask = move || {
        let mut answer = String::new();
        write!(io::stderr(), "{question} [y/N] ")
            .and_then(|()| io::stdin().read_line(&mut answer))
            .ok()?;
        Some(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
    };
    io::stdin().is_terminal().then(|| tokio::task::spawn_blocking(ask))?.await.ok()?
}

/// Asks whether to go on. If not, it says that nothing was `done`, and returns the exit status.
pub(crate) async fn refusal(warning: &str, done: &str) -> Option<std::process::ExitCode> {
    let reason = match confirm(format!("{warning}. Go on?")).await {
        Some(true) => return None,
        Some(false) => format!("nothing was {done}"),
        None => format!("{warning}. Confirm with --yes"),
    };
    Some(fail(&reason, crate::WRONG_USAGE))
}
