//! Turns the configuration into the pipeline's settings. `docs/configuration.md` describes each key.

mod sources;

use std::path::PathBuf;
use std::time::Duration;

use sources::Section;
use waldelta_model::{
    Mask, NewTables, OnPartitionDrop, OnSchemaChange, PartitionBy, Selection, Shaping,
    TableOptions, TableRule, Target, TypeOverride,
};
use waldelta_pipeline::{Address, CopyLimits, LakeSettings, MaskKey, OnGap, Settings};

use crate::arguments::Location;

const MIB: u64 = 1 << 20;
const SHORTEST_MASK_KEY: usize = 16;
const LONGEST_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);
/// Postgres's names have 63 bytes, and the second publication's ends in `_inserts`.
const LONGEST_NAME: usize = 55;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error("cannot read the configuration {}: {problem}", path.display())]
    Unreadable { path: PathBuf, problem: String },
    #[error("{key}: {problem}")]
    Invalid { key: String, problem: String },
    #[error("no {0} is given. Pass --{0}, or set {0}.url in the file given by --config")]
    Missing(&'static str),
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    // Lower case makes `M` minutes: nobody means months here.
    let parsed = humantime::parse_duration(&text.to_lowercase().replace(' ', ""));
    parsed.ok().filter(|parsed| *parsed <= LONGEST_DURATION).ok_or_else(|| {
        format!("{text:?} is not a duration of up to 100 years. Write a number and a unit, such as \"500ms\", \"5s\" or \"7d\"")
    })
}

fn size(text: &str, least: u64) -> Result<u64, String> {
    match text.trim().parse::<bytesize::ByteSize>() {
        Ok(size) if size.0 >= least => Ok(size.0),
        Ok(_) => Err(format!("{text:?} is too small: the least is {}", bytesize::ByteSize(least))),
        Err(_) => Err(format!(
            "{text:?} is not a size. Write a number and a unit, such as \"256MiB\" or \"10GB\""
        )),
    }
}

fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
        found
            .map(|&(_, value)| value)
            .ok_or_else(|| format!("{text:?} is not one of {}", names.join(", ")))
    }
}

fn name(text: &str) -> Result<String, String> {
    let is_valid = (1..=LONGEST_NAME).contains(&text.len())
        && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'));
    is_valid.then(|| text.to_owned()).ok_or_else(|| {
        format!(
            "{text:?} cannot name a replication slot. Use up to {LONGEST_NAME} of a-z, 0-9 and `_`"
        )
    })
}

fn workers(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| (1..=64).contains(count))
        .ok_or_else(|| format!("{text:?} is not a number from 1 to 64"))
}

fn non_empty(text: &str) -> Result<String, String> {
    Some(text.to_owned()).filter(|text| !text.is_empty()).ok_or_else(|| "it is empty".into())
}

fn yes_or_no(text: &str) -> Result<bool, String> {
    one_of(&[("true", true), ("false", false)])(text)
}

fn mask_key(path: &str) -> Result<MaskKey, String> {
    let secret = std::fs::read(path).map_err(|error| format!("cannot read {path}: {error}"))?;
    match secret.trim_ascii_end() {
        secret if secret.len() >= SHORTEST_MASK_KEY => Ok(MaskKey::new(secret)),
        _ => Err(format!(
            "the key must have at least {SHORTEST_MASK_KEY} bytes. Make one with: openssl rand -hex 32"
        )),
    }
}

/// A table's `types` and `mask` add to the defaults'. Each other option replaces its default.
fn shaping(
    table: &Section,
    defaults: &Section,
    key: Option<&MaskKey>,
) -> Result<Shaping, ConfigError> {
    let list = |option| table.or(defaults, option).list(option);
    let switch = |option| table.or(defaults, option).parsed(option, yes_or_no);
    let mut shaping = Shaping {
        columns: list("columns")?.into_iter().collect(),
        exclude_columns: list("exclude_columns")?.into_iter().collect(),
        filter: table.or(defaults, "filter").parsed("filter", non_empty)?,
        partition_by: list("partition_by")?.iter().map(|text| PartitionBy::parse(text)).collect(),
        copy_on_write: switch("deletion_vectors")? == Some(false),
        change_feed: switch("change_feed")? == Some(true),
        ..Shaping::default()
    };
    for section in [defaults, table] {
        for (column, wanted) in section.map("types")? {
            let wanted = TypeOverride::try_from(wanted)
                .map_err(|problem| section.invalid(&format!("types.{column}"), problem))?;
            shaping.types.insert(column, wanted);
        }
        for (column, mask) in section.map("mask")? {
            let mask = one_of(&[("hash", Mask::Hash), ("null", Mask::Null)])(&mask);
            shaping.mask.insert(
                column.clone(),
                mask.map_err(|problem| section.invalid(&format!("mask.{column}"), problem))?,
            );
        }
    }
    if !shaping.columns.is_empty() && !shaping.exclude_columns.is_empty() {
        return Err(table.invalid("exclude_columns", "give either this or `columns`"));
    }
    if shaping.mask.values().any(|&mask| mask == Mask::Hash) {
        let missing = || table.invalid("mask", "\"hash\" needs a secret key: set mask_key_file");
        shaping.mask_key = Some(key.ok_or_else(missing)?.name());
    }
    Ok(shaping)
}

fn table_options(
    table: &Section,
    defaults: &Section,
    key: Option<&MaskKey>,
) -> Result<TableOptions, ConfigError> {
    let on_change = one_of(&[("rebuild", OnSchemaChange::Rebuild), ("stop", OnSchemaChange::Stop)]);
    let on_drop = one_of(&[("delete", OnPartitionDrop::Delete), ("keep", OnPartitionDrop::Keep)]);
    let section = |option| table.or(defaults, option);
    Ok(TableOptions {
        shaping: shaping(table, defaults, key)?,
        cluster_by: section("cluster_by").list("cluster_by")?,
        on_schema_change: section("on_schema_change")
            .parsed("on_schema_change", on_change)?
            .unwrap_or_default(),
        on_partition_drop: section("on_partition_drop")
            .parsed("on_partition_drop", on_drop)?
            .unwrap_or_default(),
    })
}

fn selection(top: &Section, key: Option<&MaskKey>) -> Result<Selection, ConfigError> {
    let defaults = top.section("defaults")?;
    let default_options = table_options(&defaults, &defaults, key)?;
    let mut rules = Vec::new();
    for table in top.sections("tables")? {
        let name = table.text("name")?.filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| {
            table.invalid("name", "each [[tables]] needs one, such as \"public.orders\"")
        })?;
        let target = table.parsed("target", |path| Target::try_from(path.to_owned()))?;
        if target.is_some() && name.contains(['*', '?']) && !name.contains('"') {
            return Err(table
                .invalid("target", format!("a target holds one table, and {name:?} is a glob")));
        }
        rules.push(TableRule { name, target, options: table_options(&table, &defaults, key)? });
    }
    if rules.is_empty() {
        rules.push(TableRule { name: "*.*".into(), target: None, options: default_options });
    }
    let new_tables = top
        .parsed("new_tables", one_of(&[("add", NewTables::Add), ("ignore", NewTables::Ignore)]))?;
    Ok(Selection {
        rules,
        exclude: top.list("exclude")?,
        new_tables: new_tables.unwrap_or_default(),
    })
}

pub(crate) fn load(location: &Location) -> Result<Settings, ConfigError> {
    let top = sources::merge(location)?;
    let (source, lake, batch, copy) =
        (top.section("source")?, top.section("lake")?, top.section("batch")?, top.section("copy")?);
    let password_file = source.parsed("password_file", non_empty)?.map(PathBuf::from);
    let address =
        |text: &str| Address::parse(text, password_file.clone()).map_err(|error| error.to_string());
    let default_cache = || dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("waldelta");
    let mask_key = top.parsed("mask_key_file", mask_key)?;
    let rate = |text: &str| size(text.to_lowercase().replace(' ', "").trim_end_matches("/s"), 1);
    Ok(Settings {
        name: top.parsed("name", name)?.unwrap_or_else(|| "waldelta".into()),
        cache_dir: top.parsed("cache_dir", non_empty)?.map_or_else(default_cache, PathBuf::from),
        source: source.parsed("url", address)?.ok_or(ConfigError::Missing("source"))?,
        publication: source.parsed("publication", non_empty)?,
        copy_source: source.parsed("copy_url", address)?,
        on_gap: source
            .parsed("on_gap", one_of(&[("stop", OnGap::Stop), ("resync", OnGap::Resync)]))?
            .unwrap_or_default(),
        max_retained_wal: source.parsed("max_retained_wal", |text| size(text, 1))?,
        lake: LakeSettings {
            url: lake.parsed("url", non_empty)?.ok_or(ConfigError::Missing("lake"))?,
            options: lake.map("options")?,
            instance_credentials: lake.parsed("instance_credentials", yes_or_no)?.unwrap_or(false),
        },
        retention: lake.parsed("retention", duration)?,
        state: top
            .section("state")?
            .parsed("url", |text| Address::parse(text, None).map_err(|error| error.to_string()))?,
        interval: batch.parsed("interval", duration)?.unwrap_or(Duration::from_secs(5)),
        memory: batch.parsed("memory", |text| size(text, MIB))?.unwrap_or(256 * MIB) as usize,
        copy: CopyLimits {
            workers: copy.parsed("workers", workers)?.unwrap_or(4),
            bytes_per_second: copy.parsed("max_rate", rate)?,
        },
        max_spool: copy.parsed("max_spool", |text| size(text, 1))?.unwrap_or(20 << 30),
        selection: selection(&top, mask_key.as_ref())?,
        mask_key,
    })
}
