//! `init`: a first configuration, or the administrator's script.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use waldelta_model::TableName;
use waldelta_pipeline::{
    Error, Pipeline, Settings, has_numbers_as_text, list_tables, setup_script,
    setup_script_for_existing_tables,
};

use crate::arguments::{InitArguments, Location};
use crate::output::plain;

const TEMPLATE: &str = include_str!("template.toml");
const NUMERIC_ADVICE: &str = "\
[defaults]
# Some numeric columns have no declared precision. They become strings, which readers sort and compare as text.
# This makes them numbers. A value that does not fit is then NULL, and its exact text is in the column _rescued.
# numeric = \"decimal(38,9)\"          # e.g.

";

/// `--config` is what `init` writes, and the script needs no lake.
pub(crate) fn location(given: &Location, arguments: &InitArguments) -> Location {
    match arguments.sql {
        true => Location { lake: Some(".".into()), ..given.clone() },
        false => Location { config: None, ..given.clone() },
    }
}

fn configuration(
    settings: &Settings,
    tables: &[(TableName, Option<String>)],
    suggests_numeric: bool,
) -> String {
    // JSON's strings are TOML's too.
    let quoted = |text: &str| serde_json::json!(text).to_string();
    let lake = &settings.lake.url;
    let lake = match lake.contains("://") {
        true => lake.clone(),
        false => std::path::absolute(lake).map_or(lake.clone(), |path| path.display().to_string()),
    };
    let line = |(name, problem): &(TableName, Option<String>)| match problem {
        Some(problem) => plain(&format!("#   {name} cannot be replicated: {problem}")),
        None => plain(&format!("#   {name}")),
    };
    let tables = if tables.is_empty() {
        "#   none yet".into()
    } else {
        Vec::from_iter(tables.iter().map(line)).join("\n")
    };
    let values = [
        quoted(&settings.name),
        quoted(&settings.source.shown),
        quoted(&lake),
        if suggests_numeric { NUMERIC_ADVICE.into() } else { String::new() },
        tables,
        String::new(),
    ];
    TEMPLATE.split("{{}}").zip(values).map(|(text, value)| format!("{text}{value}")).collect()
}

pub(crate) async fn run(
    settings: &Settings,
    arguments: InitArguments,
    file: Option<PathBuf>,
) -> Result<ExitCode, Error> {
    let text = match arguments.sql {
        true if arguments.existing_only => {
            setup_script_for_existing_tables(settings, arguments.role.as_deref()).await?
        }
        true => setup_script(settings, arguments.role.as_deref()).await?,
        false => {
            // Refuses a lake URL with a secret in it, before that is written anywhere.
            Pipeline::open(settings.clone())?;
            configuration(
                settings,
                &list_tables(settings).await?,
                has_numbers_as_text(settings).await?,
            )
        }
    };
    if arguments.sql || arguments.stdout {
        let _ = writeln!(std::io::stdout(), "{}", text.trim_end());
        return Ok(ExitCode::SUCCESS);
    }
    let path = file.unwrap_or_else(|| "waldelta.toml".into());
    let written =
        std::fs::File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
    let path = path.display();
    written.map_err(|error| {
        Error::InvalidSelection(format!(
            "cannot create {path}: {error}. Name a new file with --config, or use --stdout"
        ))
    })?;
    let _ = writeln!(std::io::stdout(), "Wrote {path}. Next, run: waldelta check --config {path}");
    Ok(ExitCode::SUCCESS)
}
