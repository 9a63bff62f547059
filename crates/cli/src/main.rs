//! The `waldelta` binary.

mod arguments;
mod catalog;
mod configuration;
mod daemon;
#[cfg_attr(not(feature = "dynamic-tables"), path = "dynamic/absent.rs")]
mod dynamic;
mod http;
mod init;
mod maintenance;
mod output;
mod pipes;
mod remarks;
mod status;
mod terminal;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use arguments::{
    Arguments, ChangesArguments, ChangesFormat, Command, Format, Location, Part, StatusArguments,
};
use catalog::Listed;
use clap::{CommandFactory, Parser};
use configuration::{Configuration, Logging};
use dynamic::Dynamic;
use status::Status;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use waldelta_model::Severity;
use waldelta_pipeline::{ChangesQuery, Error, ExportFormat, Maintenance, Pipeline};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const NEEDS_OPERATOR: u8 = 3;
const DIFFERENCES_FOUND: u8 = 4;

fn main() -> ExitCode {
    let Arguments { command, location, log_format } = Arguments::parse();
    let loaded = match &command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "waldelta", &mut script);
            return std::io::stdout()
                .write_all(&script)
                .map_or(FAILED.into(), |()| ExitCode::SUCCESS);
        }
        Command::Init(arguments) => configuration::load(&init::location(&location, arguments)),
        _ => configuration::load(&location),
    };
    let logging = loaded.as_ref().map(|loaded| loaded.logging).unwrap_or_default();
    terminal::start_logging(Logging { format: log_format.or(logging.format), ..logging });
    let configuration = match loaded {
        Ok(configuration) => configuration,
        Err(error) => return terminal::fail(&error, WRONG_USAGE),
    };
    // Giving freed memory back at once halves the peak, and makes a copy a third slower.
    let delay_ms = if configuration.pipeline.memory < 128 << 20 { 0 } else { 20 };
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, delay_ms);
    // A burst of reads starts dozens of blocking threads. They then take turns, and each keeps memory that was freed.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = match runtime.enable_all().thread_keep_alive(Duration::from_millis(10)).build() {
        Ok(runtime) => runtime,
        Err(error) => return terminal::fail(&error, FAILED),
    };
    let result = runtime.block_on(async {
        let stop = CancellationToken::new();
        tokio::spawn(watch_signals(stop.clone()));
        if let Command::Init(arguments) = command {
            return until_stopped(
                &stop,
                init::run(&configuration.pipeline, arguments, location.config),
            )
            .await;
        }
        let pipeline = Arc::new(configuration.open(location.config.is_some())?);
        tokio::select! {
            result = execute(command, &pipeline, configuration, &location, &stop) => result,
            never = terminal::show_progress(pipeline.clone()) => match never {},
        }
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
        terminal::fail(&error, status)
    })
}

async fn execute(
    command: Command,
    pipeline: &Arc<Pipeline>,
    configuration: Configuration,
    location: &Location,
    stop: &CancellationToken,
) -> Result<ExitCode, Error> {
    let dynamic = Dynamic::new(pipeline.clone(), &configuration, location)?;
    if let Some(status) = dynamic.execute(&command, stop).await? {
        return Ok(status);
    }
    match command {
        Command::Init(_)
        | Command::Completions { .. }
        | Command::Query { .. }
        | Command::Explain { .. }
        | Command::Refresh { .. } => {}
        Command::Run { once: false, only } => {
            return daemon::run(pipeline.clone(), dynamic, only, configuration, location, stop)
                .await;
        }
        Command::Check { format } => {
            let report = until_stopped(stop, async { Ok(pipeline.check().await) }).await?;
            output::check(&report, format);
            if !report.ok {
                return Ok(NEEDS_OPERATOR.into());
            }
        }
        Command::Teardown { yes, format } => {
            return until_stopped(stop, teardown(pipeline, yes, format)).await;
        }
        Command::Forget { target, delete_data, yes, format } => {
            return maintenance::forget(pipeline, &target, delete_data, yes, format, stop).await;
        }
        Command::Status(asked) if asked.watch => {
            stop.run_until_cancelled(watch(pipeline, &dynamic, &asked)).await.unwrap_or(Ok(()))?
        }
        Command::Run { once: true, only } => {
            dynamic.adopt(until_stopped(stop, dynamic.validate(&configuration)).await?);
            run_once(pipeline, &dynamic, &only, stop).await?;
        }
        Command::Status(asked) => until_stopped(stop, status(pipeline, &dynamic))
            .await?
            .narrowed(&asked)?
            .print(asked.format),
        Command::Wait { tables, lsn, timeout, format } => output::wait(
            until_stopped(stop, pipeline.wait_for(&tables, lsn, timeout)).await?,
            format,
        ),
        Command::Resync { tables, all, range, discard_history, format } => {
            let (piped, tables) = match all {
                true => Default::default(),
                false => {
                    pipeline.pipes().resync(&tables, range.clone(), discard_history, stop).await?
                }
            };
            if range.is_some() && discard_history && !tables.is_empty() {
                return Err(Error::InvalidSelection(
                    "--discard-history cannot be used with --range, except for a pipe".into(),
                ));
            }
            let (names, range) = ((!all).then_some(&tables[..]), range.as_ref());
            let resync = async {
                match location.config {
                    _ if !all && tables.is_empty() => Ok(Vec::new()),
                    Some(_) => pipeline.resync_as_configured(names, range, discard_history).await,
                    None => pipeline.resync(names, range, discard_history).await,
                }
            };
            output::resync(&until_stopped(stop, resync).await?, &piped, range.is_some(), format);
        }
        Command::Cut { tables, at, format } => {
            output::cut(&dynamic.cut_of(&tables, at, stop).await?, format)
        }
        Command::Changes(arguments) => until_stopped(stop, changes(pipeline, arguments)).await?,
        Command::Catalog { dialect, prefix, at, format } => {
            let site = configuration.pipeline.lake.site()?;
            dialect
                .check(&site, at.is_some())
                .map_err(|reason| Error::InvalidSelection(reason.into()))?;
            let cut = match at {
                Some(at) => Some(dynamic.cut_of(&[], at, stop).await?),
                None => None,
            };
            let status = until_stopped(stop, pipeline.status()).await?;
            let mut tables = Listed::replicated(&status);
            tables.extend(pipes::listed(until_stopped(stop, pipeline.pipes().status()).await?));
            tables.extend(until_stopped(stop, dynamic.listed(&status)).await?);
            output::catalog(
                &dialect.script(&site, &tables, &prefix.unwrap_or_default(), cut.as_ref()),
                format,
            );
        }
        Command::Maintain { tables, purge, erase, discard_history, format } => {
            let asked = Maintenance { tables, purge, discard_history, erase };
            let report = dynamic.maintain(&asked, stop).await?;
            return maintenance::report(report, &asked, pipeline.lake_location(), format);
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

async fn run_once(
    pipeline: &Pipeline,
    dynamic: &Dynamic,
    only: &[Part],
    stop: &CancellationToken,
) -> Result<(), Error> {
    let replicate = async {
        if Part::replicates(only, pipeline) {
            tracing::info!("the lake holds all up to {}", pipeline.run_once(stop).await?);
        }
        Ok(())
    };
    let load = async {
        if Part::Pipes.is_among(only) {
            pipeline.pipes().catch_up(None, stop).await
        } else {
            Ok(())
        }
    };
    let (replicated, loaded) = tokio::join!(replicate, load);
    // A failed table holds back only the dynamic tables that read it.
    match replicated {
        Ok(()) | Err(Error::TablesFailed(_)) if Part::DynamicTables.is_among(only) => {
            replicated.and(loaded).and(dynamic.catch_up(stop).await)
        }
        _ => replicated.and(loaded),
    }
}

async fn status(pipeline: &Pipeline, dynamic: &Dynamic) -> Result<Status, Error> {
    let replicated = pipeline.status().await?;
    let pipes = pipes::entries(pipeline.pipes().status().await?);
    Ok(Status { pipes, dynamic_tables: dynamic.status(&replicated).await?, replicated })
}

/// It outlasts faults that may pass, and ends with its reader.
async fn watch(
    pipeline: &Pipeline,
    dynamic: &Dynamic,
    asked: &StatusArguments,
) -> Result<(), Error> {
    loop {
        match status(pipeline, dynamic).await.and_then(|status| status.narrowed(asked)) {
            Ok(shown) if shown.redraw(asked.format).is_err() => return Ok(()),
            Err(error) if error.severity() != Severity::Transient => return Err(error),
            Err(error) => tracing::warn!(reason = %error, "cannot read the state"),
            Ok(_) => {}
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

async fn teardown(pipeline: &Pipeline, yes: bool, format: Format) -> Result<ExitCode, Error> {
    let plan = pipeline.plan_teardown().await?;
    if let Some(parts) = output::parts(&plan).filter(|_| !yes) {
        let warning =
            format!("This drops {parts}. The lake stays, but can go on only from a fresh copy");
        if let Some(status) = terminal::refusal(&warning, "dropped").await {
            return Ok(status);
        }
    }
    pipeline.teardown(&plan).await?;
    output::teardown(&plan, format);
    Ok(ExitCode::SUCCESS)
}

async fn changes(pipeline: &Pipeline, arguments: ChangesArguments) -> Result<(), Error> {
    let ChangesArguments {
        table,
        from,
        to,
        format,
        escape_formulas,
        output,
        consumer,
        no_ack,
        ack,
        ..
    } = arguments;
    if let Some((name, version)) = consumer.clone().zip(ack) {
        return pipeline.acknowledge(&table, name, version).await;
    }
    let format = match format {
        ChangesFormat::Csv if escape_formulas => ExportFormat::SpreadsheetCsv,
        _ if escape_formulas => {
            return Err(Error::InvalidSelection("--escape-formulas needs --format csv".into()));
        }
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
