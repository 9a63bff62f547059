//! Turns the configuration into the pipeline's settings. `docs/configuration.md` describes each key.
//!
//! [`sources`] merges the file, the environment and the flags into one tree. [`deserializer`] reads
//! that tree into the structs of [`keys`], whose fields have the types of [`values`]. [`settings`]
//! and [`tables`] then fill in the defaults, and check the keys that depend on each other.

mod deserializer;
mod dynamic_tables;
mod keys;
mod pipes;
mod settings;
mod sources;
mod tables;
#[cfg(test)]
mod tests;
mod unknown_keys;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use waldelta_model::{DynamicTable, SqlLimits};
use waldelta_pipeline::pipes::{IngestSettings, Pipe};
use waldelta_pipeline::{Error, Pipeline, ServiceSettings, Settings};

use self::keys::Root;
use self::sources::Sources;
pub(crate) use self::values::duration;
use crate::arguments::{Location, LogFormat};

/// The keys that a running service takes at SIGHUP.
const RELOADED_KEYS: [&str; 7] =
    ["tables", "pipes", "dynamic_tables", "defaults", "exclude", "new_tables", "mask_key_file"];

/// No message quotes a value that could be secret.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error("cannot read the configuration {}: {problem}", path.display())]
    Unreadable { path: PathBuf, problem: String },
    #[error("{key}: {problem}")]
    Invalid { key: String, problem: String },
    #[error("no {0} is given. Pass --{0}, or set {0}.url in the file given by --config")]
    Missing(&'static str),
}

impl ConfigError {
    fn invalid(key: impl Into<String>, problem: impl ToString) -> ConfigError {
        ConfigError::Invalid { key: key.into(), problem: problem.to_string() }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Logging {
    pub(crate) format: Option<LogFormat>,
    pub(crate) level: Option<&'static str>,
}

pub(crate) struct Configuration {
    pub(crate) pipeline: Settings,
    /// In bytes.
    pub(crate) row_cache: u64,
    pub(crate) service: ServiceSettings,
    pub(crate) dynamic_tables: Vec<DynamicTable>,
    pub(crate) sql: SqlLimits,
    pub(crate) pipes: Vec<Pipe>,
    pub(crate) ingest: IngestSettings,
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) logging: Logging,
    /// The keys that a reload does not take. Their values may be secret.
    pub(crate) fixed: BTreeMap<String, serde_json::Value>,
}

impl Configuration {
    /// Without a file, the pipes are those that the service last had.
    pub(crate) fn open(&self, has_file: bool) -> Result<Pipeline, Error> {
        let pipeline = Pipeline::open(self.pipeline.clone())?.with_row_cache(self.row_cache);
        pipeline.with_pipes(self.ingest.clone(), has_file.then(|| self.pipes.clone()))
    }
}

pub(crate) fn load(location: &Location) -> Result<Configuration, ConfigError> {
    resolve(&Sources::read(location)?)
}

fn resolve(sources: &Sources) -> Result<Configuration, ConfigError> {
    let tree = sources.merge()?;
    let mut root: Root = deserializer::read(&tree).map_err(|error| error.explain(&sources.file))?;
    unknown_keys::check_defaults(&root.defaults, &sources.file)?;

    let mut fixed = BTreeMap::from_iter(tree.as_object().cloned().unwrap_or_default());
    fixed.retain(|key, _| !RELOADED_KEYS.contains(&key.as_str()));
    let dynamic_tables = dynamic_tables::tables(&root, sources.flags.config.as_deref())?;
    let mask_key = root.mask_key_file.as_deref().map(settings::read_mask_key).transpose()?;
    let pipes =
        pipes::pipes(std::mem::take(&mut root.pipes), &root, mask_key.as_ref(), &dynamic_tables)?;
    Ok(Configuration {
        row_cache: settings::row_cache(&root),
        service: settings::service(&root),
        ingest: pipes::ingest(&root.ingest)?,
        sql: dynamic_tables::limits(&root.sql),
        listen: root.http.listen.map(|listen| listen.0),
        logging: settings::logging(&root.log),
        pipeline: settings::pipeline(root, mask_key, !pipes.is_empty())?,
        dynamic_tables,
        pipes,
        fixed,
    })
}
