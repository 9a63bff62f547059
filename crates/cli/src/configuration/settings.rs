//! Makes the settings of the pipeline and the service from the keys, with their defaults.

use std::path::PathBuf;
use std::time::Duration;

use waldelta_pipeline::{Address, CopyLimits, LakeSettings, MaskKey, ServiceSettings, Settings};

use super::keys::{Log, Root};
use super::values::{LogLevel, MIB, OneOf};
use super::{ConfigError, Logging, sources, tables};

const SHORTEST_MASK_KEY: usize = 16;

pub(super) fn service(root: &Root) -> ServiceSettings {
    ServiceSettings {
        health_timeout: root.health.timeout.map_or(Duration::from_secs(300), |timeout| timeout.0),
        verify_interval: root.verify.interval.map(|interval| interval.0),
        is_watched: root.http.listen.is_some(),
    }
}

pub(super) fn row_cache(root: &Root) -> u64 {
    root.batch.cache.as_ref().map_or(4 * 1024 * MIB, |size| size.0)
}

pub(super) fn logging(log: &Log) -> Logging {
    Logging {
        format: log.format.map(|format| format.0),
        level: log.level.map(|OneOf(LogLevel(level))| level),
    }
}

/// With pipes it needs no source, unless it names tables.
pub(super) fn pipeline(
    root: Root,
    mask_key: Option<MaskKey>,
    has_pipes: bool,
) -> Result<Settings, ConfigError> {
    let absent = (has_pipes && root.tables.is_empty()).then(Address::absent).and_then(Result::ok);
    let selection = tables::selection(&root, mask_key.as_ref())?;
    let Root { name, cache_dir, source, lake, state, batch, copy, .. } = root;
    let password_file = source.password_file.map(|path| PathBuf::from(path.0));
    Ok(Settings {
        name: name.map_or_else(|| "waldelta".into(), |name| name.0),
        cache_dir: cache_dir.map_or_else(default_cache_dir, |path| path.0.into()),
        source: address("source.url", source.url, password_file.clone())?
            .or(absent)
            .ok_or(ConfigError::Missing("source"))?,
        publication: source.publication.map(|name| name.0),
        copy_source: address("source.copy_url", source.copy_url, password_file)?,
        on_gap: source.on_gap.0,
        max_retained_wal: source.max_retained_wal.map(|size| size.0),
        lake: LakeSettings {
            url: lake.url.ok_or(ConfigError::Missing("lake"))?.0,
            options: lake.options,
            instance_credentials: lake.instance_credentials,
        },
        retention: lake.retention.map(|retention| retention.0),
        state: address("state.url", state.url, None)?,
        interval: batch.interval.map_or(Duration::from_secs(5), |interval| interval.0),
        memory: batch.memory.map_or(256 * MIB, |size| size.0) as usize,
        copy: CopyLimits {
            workers: copy.workers.map_or(4, |workers| workers.0),
            bytes_per_second: copy.max_rate.map(|rate| rate.0),
        },
        max_spool: copy.max_spool.map_or(20 * 1024 * MIB, |size| size.0),
        selection,
        mask_key,
    })
}

fn default_cache_dir() -> PathBuf {
    dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("waldelta")
}

fn address(
    key: &str,
    url: Option<String>,
    password_file: Option<PathBuf>,
) -> Result<Option<Address>, ConfigError> {
    let parsed = url.map(|url| Address::parse(&url, password_file));
    parsed.transpose().map_err(|error| ConfigError::invalid(key, error))
}

pub(super) fn read_mask_key(path: &str) -> Result<MaskKey, ConfigError> {
    let invalid = |problem| ConfigError::invalid("mask_key_file", problem);
    let path = path.trim();
    let content = sources::read_limited(path.as_ref())
        .map_err(|error| invalid(format!("cannot read {path}: {error}")))?;
    let secret = content.trim_ascii_end();
    if secret.len() < SHORTEST_MASK_KEY {
        return Err(invalid(format!(
            "the key must have at least {SHORTEST_MASK_KEY} bytes. Make one with: openssl rand -hex 32"
        )));
    }
    Ok(MaskKey::new(secret))
}
