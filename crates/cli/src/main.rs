//! The `waldelta` binary.

mod arguments;
mod catalog;
mod configuration;
mod output;

use std::io::IsTerminal;
use std::process::ExitCode;

use arguments::{Arguments, ChangesArguments, ChangesFormat, Command};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;
use waldelta_model::Severity;
use waldelta_pipeline::{ChangesQuery, Error, ExportFormat, Pipeline};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const NEEDS_OPERATOR: u8 = 3;
const DIFFERENCES_FOUND: u8 = 4;

fn main() -> ExitCode {
    // Buffers move between threads quickly. Held for the default second, freed ones double the peak.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    let arguments = Arguments::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "waldelta=info".into());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr);
    logs.with_ansi(std::io::stderr().is_terminal()).log_internal_errors(false).init();

    let settings = match configuration::load(&arguments.location) {
        Ok(settings) => settings,
        Err(error) => return output::fail(&error, WRONG_USAGE),
    };
    let runtime = match tokio::runtime::Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => return output::fail(&error, FAILED),
    };
    let result = runtime.block_on(async {
        let stop = CancellationToken::new();
        tokio::spawn(watch_signals(stop.clone()));
        execute(arguments.command, &Pipeline::open(settings)?, &stop).await
    });
    // What still runs is only staging files that nothing will commit. It ends with the process:
    // shutting the runtime down under it would make its timers panic.
    std::mem::forget(runtime);
    result.unwrap_or_else(|error| {
        let status = match error.severity() {
            Severity::Transient => FAILED,
            Severity::Usage => WRONG_USAGE,
            Severity::Operator => NEEDS_OPERATOR,
        };
        output::fail(&error, status)
    })
}

async fn execute(
    command: Command,
    pipeline: &Pipeline,
    stop: &CancellationToken,
) -> Result<ExitCode, Error> {
    match command {
        Command::Run { once: false } => pipeline.run(stop).await?,
        Command::Run { once: true } => {
            tracing::info!("the lake holds all up to {}", pipeline.run_once(stop).await?)
        }
        Command::Status { format } => {
            output::status(&until_stopped(stop, pipeline.status()).await?, format)
        }
        Command::Wait { lsn, timeout, format } => {
            output::wait(until_stopped(stop, pipeline.wait(lsn, timeout)).await?, format)
        }
        Command::Resync { tables, all, range, format } => {
            output::resync(
                &until_stopped(stop, pipeline.resync((!all).then_some(&tables), range.as_ref()))
                    .await?,
                format,
            );
        }
        Command::Cut { at, format } => output::cut(&pipeline.cut(at, stop).await?, format),
        Command::Changes(arguments) => until_stopped(stop, changes(pipeline, arguments)).await?,
        Command::Catalog { dialect, at, format } => {
            let cut = match at {
                Some(at) => Some(pipeline.cut(at, stop).await?),
                None => None,
            };
            output::catalog(
                dialect,
                &until_stopped(stop, pipeline.status()).await?,
                cut.as_ref(),
                format,
            );
        }
        Command::Maintain { tables, purge, format } => {
            output::maintain(&pipeline.maintain(&tables, purge, stop).await?, format)
        }
        Command::Verify { tables, repair, format } => {
            let report = pipeline.verify(&tables, repair, stop).await?;
            output::verify(&report, format);
            if report.tables.iter().any(|table| !table.equal) {
                return Ok(DIFFERENCES_FOUND.into());
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn changes(pipeline: &Pipeline, arguments: ChangesArguments) -> Result<(), Error> {
    let ChangesArguments { table, from, to, format, output, consumer, no_ack, ack, .. } = arguments;
    if let Some((name, version)) = consumer.clone().zip(ack) {
        return pipeline.acknowledge(&table, name, version).await;
    }
    let format = match format {
        ChangesFormat::Jsonl => ExportFormat::JsonLines,
        ChangesFormat::Csv => ExportFormat::Csv,
        ChangesFormat::Parquet => ExportFormat::Parquet,
    };
    pipeline
        .changes(ChangesQuery { table, from, to, format, output, consumer, acknowledge: !no_ack })
        .await
}

async fn until_stopped<T>(
    stop: &CancellationToken,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    stop.run_until_cancelled(work).await.unwrap_or(Err(Error::Interrupted))
}

/// The first signal asks for a clean stop. A second ends the process, which is just as safe.
async fn watch_signals(stop: CancellationToken) -> std::io::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // With a handler, a file size limit is an error from `write` rather than the end of the process.
    let _file_size = signal(SignalKind::from_raw(25))?;
    loop {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        if stop.is_cancelled() {
            std::process::exit(FAILED.into());
        }
        tracing::info!("stopping");
        stop.cancel();
    }
}
