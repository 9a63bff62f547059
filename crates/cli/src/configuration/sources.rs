//! Reads the file and the environment, and merges them with the flags into one tree.

use std::io::Read;
use std::path::Path;

use config::{Config, Environment, File, FileFormat};
use serde_json::Value;

use super::{ConfigError, unknown_keys};
use crate::arguments::Location;

const LONGEST_FILE: u64 = 4 << 20;

pub(super) struct Sources {
    /// The text of the file, which is empty without `--config`.
    pub(super) file: String,
    pub(super) variables: Vec<(String, String)>,
    pub(super) flags: Location,
}

impl Sources {
    pub(super) fn read(flags: &Location) -> Result<Sources, ConfigError> {
        let file = match &flags.config {
            Some(path) => read_text(path).map_err(|problem| unreadable(flags, problem))?,
            None => String::new(),
        };
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Ok(Sources { file, variables: variables.collect(), flags: flags.clone() })
    }

    /// Flags override the environment, which overrides the file.
    pub(super) fn merge(&self) -> Result<Value, ConfigError> {
        let merged = Config::builder()
            .add_source(File::from_str(&self.file, FileFormat::Toml))
            .add_source(self.environment())
            .set_override_option("source.url", self.flags.source.clone())
            .and_then(|builder| builder.set_override_option("lake.url", self.flags.lake.clone()))
            .and_then(|builder| builder.build()?.try_deserialize());
        merged.map_err(|error| unreadable(&self.flags, without_excerpt(&error.to_string())))
    }

    /// An empty variable counts as unset. So does one that has no `__` and names no top-level key,
    /// because Kubernetes sets `WALDELTA_PORT` and the like.
    fn environment(&self) -> Environment {
        let top = unknown_keys::keys_of("");
        let is_ours = |name: &str| match name.strip_prefix("WALDELTA_") {
            Some(key) => name.contains("__") || top.contains(&key.to_lowercase().as_str()),
            None => false,
        };
        let ours = self.variables.iter().filter(|(name, value)| is_ours(name) && !value.is_empty());
        Environment::with_prefix("WALDELTA")
            .prefix_separator("_")
            .separator("__")
            .source(Some(ours.cloned().collect()))
    }
}

fn unreadable(flags: &Location, problem: String) -> ConfigError {
    ConfigError::Unreadable { path: flags.config.clone().unwrap_or_default(), problem }
}

/// The TOML parser quotes the line, as in `2 | url = "…`, and that may hold a password.
fn without_excerpt(message: &str) -> String {
    let is_excerpt = |line: &str| {
        line.trim_start().trim_start_matches(char::is_numeric).trim_start().starts_with('|')
    };
    let lines: Vec<_> = message.lines().filter(|line| !is_excerpt(line)).collect();
    lines.join(": ")
}

/// Windows editors add a byte-order mark, and some save as UTF-16.
pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let bytes = read_limited(path)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err("it is not UTF-8 text; save it as UTF-8".into()),
    }
}

/// Refuses a file past the limit without reading the rest of it.
pub(super) fn read_limited(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes));
    match read.map_err(|error| error.to_string())? as u64 {
        ..=LONGEST_FILE => Ok(bytes),
        _ => Err(format!(
            "it is larger than the limit of {}. Check that it is the right file",
            bytesize::ByteSize(LONGEST_FILE)
        )),
    }
}
