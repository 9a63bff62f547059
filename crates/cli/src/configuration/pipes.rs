//! The entries of `[[pipes]]`, and the section `[ingest]`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::format::StrftimeItems;
use waldelta_model::{DynamicTable, Mode};
use waldelta_pipeline::MaskKey;
use waldelta_pipeline::pipes::{
    CsvOptions, FilesInput, Hasher, IngestSettings, Input, KafkaInput, Pipe, Start,
};

use super::keys::{self, Root, Table};
use super::values::{MIB, NonEmpty, OneOf};
use super::{ConfigError, dynamic_tables, tables};

const MOST_PIPES: usize = 256;
const LARGEST_REQUEST: u64 = 256 * MIB;

fn invalid(key: &str, problem: impl ToString) -> ConfigError {
    ConfigError::invalid(format!("pipes.{key}"), problem)
}

fn needed(key: &str, value: &Option<NonEmpty>) -> Result<String, ConfigError> {
    value.as_ref().map(|text| text.0.clone()).ok_or_else(|| invalid(key, "it is missing"))
}

pub(super) fn ingest(keys: &keys::Ingest) -> Result<IngestSettings, ConfigError> {
    let tls = match (&keys.tls_cert_file, &keys.tls_key_file) {
        (Some(certificate), Some(key)) => Some(((&certificate.0).into(), (&key.0).into())),
        (None, None) => None,
        _ => {
            return Err(ConfigError::invalid(
                "ingest.tls_key_file",
                "give both this and tls_cert_file, or neither",
            ));
        }
    };
    let usual = IngestSettings::default();
    let max_request = keys.max_request.as_ref().map_or(usual.max_request as u64, |size| size.0);
    if max_request > LARGEST_REQUEST {
        return Err(ConfigError::invalid("ingest.max_request", "the limit is 256MiB"));
    }
    let interval = keys.interval.map_or(usual.interval, |interval| interval.0);
    Ok(IngestSettings {
        listen: keys.listen.map(|listen| listen.0),
        tls,
        max_request: max_request as usize,
        interval,
    })
}

fn start(text: &str) -> Option<Start> {
    let time = || {
        Some(Start::Time(
            chrono::DateTime::parse_from_rfc3339(text).ok()?.timestamp_millis().max(0),
        ))
    };
    match text.to_lowercase().as_str() {
        "earliest" => Some(Start::Earliest),
        "latest" => Some(Start::Latest),
        _ => text.parse().ok().filter(|&offset| offset >= 0).map(Start::Offset).or_else(time),
    }
}

fn kafka(keys: &keys::Kafka) -> Result<KafkaInput, ConfigError> {
    let problem =
        "write \"earliest\", \"latest\", an offset, or a time such as \"2026-01-31T12:00:00Z\"";
    let topic = needed("kafka.topic", &keys.topic)?;
    if topic.len() > 249
        || !topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    {
        return Err(invalid(
            "kafka.topic",
            "a topic's name has up to 249 letters, digits, `.`, `_` and `-`",
        ));
    }
    let registry = keys.schema_registry.as_ref().map(|url| url.0.clone());
    if registry
        .as_ref()
        .is_some_and(|url| !url.starts_with("http://") && !url.starts_with("https://"))
    {
        return Err(invalid("kafka.schema_registry", "it must be an http:// or https:// URL"));
    }
    Ok(KafkaInput {
        brokers: Some(keys.brokers.0.join(","))
            .filter(|it| !it.is_empty())
            .ok_or_else(|| invalid("kafka.brokers", "it is missing"))?,
        topic,
        start: keys
            .start
            .as_ref()
            .map_or(Some(Start::Earliest), |text| start(&text.0))
            .ok_or_else(|| invalid("kafka.start", problem))?,
        skips_gaps: keys.on_gap.0.0,
        schema_registry: registry,
        options: keys.options.clone(),
    })
}

/// Files in the lake's kind of store have its options, unless they have their own.
fn files(keys: &keys::Files, lake: &keys::Lake) -> Result<FilesInput, ConfigError> {
    let url = needed("files.url", &keys.url)?;
    let scheme = |url: &str| url.split_once("://").map(|it| it.0.to_owned());
    let is_like_lake = keys.options.is_empty()
        && lake.url.as_ref().is_some_and(|it| scheme(&it.0) == scheme(&url));
    Ok(FilesInput {
        url,
        options: if is_like_lake { &lake.options } else { &keys.options }.clone(),
        instance_credentials: lake.instance_credentials,
        pattern: keys.pattern.as_ref().map_or("**/*".into(), |pattern| pattern.0.clone()),
        interval: keys.interval.map_or(Duration::from_secs(10), |interval| interval.0),
        on_change: keys.on_change.0,
    })
}

fn csv(keys: &keys::Csv) -> Result<CsvOptions, ConfigError> {
    let delimiter = |text: &String| match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err(invalid(
            "csv.delimiter",
            "it must be one ASCII character, such as \";\" or \"\\t\"",
        )),
    };
    let decimal = |text: &String| {
        text.parse()
            .ok()
            .filter(|mark| ".,".contains(*mark))
            .ok_or_else(|| invalid("csv.decimal", "it must be \".\" or \",\""))
    };
    let rows = |text: &NonEmpty| {
        text.0
            .parse()
            .ok()
            .filter(|&rows| rows <= 1000)
            .ok_or_else(|| invalid("csv.skip_rows", "it must be a number from 0 to 1000"))
    };
    let format = |text: &NonEmpty| match StrftimeItems::new(&text.0).parse().is_ok()
        && text.0.contains('%')
    {
        true => Ok(text.0.clone()),
        false => Err(invalid("csv.date_format", "write it as for strftime, such as \"%d/%m/%Y\"")),
    };
    let encoding = |text: &NonEmpty| {
        encoding_rs::Encoding::for_label_no_replacement(text.0.as_bytes()).ok_or_else(|| {
            invalid("csv.encoding", "it is not known. Write it like \"windows-1252\"")
        })
    };
    Ok(CsvOptions {
        delimiter: keys.delimiter.as_ref().map(delimiter).transpose()?,
        decimal: keys.decimal.as_ref().map(decimal).transpose()?,
        skip_rows: keys.skip_rows.as_ref().map(rows).transpose()?,
        date_format: keys.date_format.as_ref().map(format).transpose()?,
        encoding: keys
            .encoding
            .as_ref()
            .map(encoding)
            .transpose()?
            .filter(|&it| it != encoding_rs::UTF_8),
        null: keys.null.clone(),
    })
}

fn pipe(keys: keys::Pipe, root: &Root, key: Option<&MaskKey>) -> Result<Pipe, ConfigError> {
    let Some(name) = keys.name.as_ref().and_then(|text| dynamic_tables::name(text.trim())) else {
        return Err(invalid(
            "name",
            "each [[pipes]] needs one such as \"raw.clicks\", without quotes or a second dot",
        ));
    };
    let input = match (&keys.kafka, &keys.files, &keys.http) {
        (Some(keys), None, None) => Input::Kafka(kafka(keys)?),
        (None, Some(keys), None) => Input::Files(files(keys, &root.lake)?),
        (None, None, Some(_)) if root.ingest.listen.is_none() => {
            return Err(ConfigError::invalid(
                "ingest.listen",
                format!(
                    "{name} takes requests, so this must say where, such as \"127.0.0.1:9465\""
                ),
            ));
        }
        (None, None, Some(keys)) => {
            Input::Http { token_file: needed("http.token_file", &keys.token_file)?.into() }
        }
        _ => {
            return Err(invalid(
                "kafka",
                format!("{name} needs exactly one of kafka, files and http"),
            ));
        }
    };
    let keys::Pipe {
        columns,
        exclude_columns,
        mask,
        partition_by,
        cluster_by,
        deletion_vectors,
        change_feed,
        dedupe,
        paused,
        ..
    } = keys;
    let table = Table {
        mode: Some(OneOf(Mode::Append)),
        columns,
        exclude_columns,
        mask,
        partition_by,
        cluster_by,
        deletion_vectors,
        change_feed,
        dedupe,
        paused,
        ..Table::default()
    };
    let options = tables::options_alone("pipes", &table, key)?;
    let hasher =
        |key: MaskKey| Hasher { mask: key.mask(), hash: Arc::new(move |text| key.hash(text)) };
    let pipe = Pipe {
        name,
        input,
        format: keys.format.0,
        schema: keys.schema,
        new_columns: keys.new_columns.0,
        csv: csv(&keys.csv)?,
        key: keys.key.0,
        order_by: keys.order_by.map(|name| name.0),
        source_columns: keys.source_columns,
        hasher: key.filter(|_| options.shaping.mask_key.is_some()).cloned().map(hasher),
        options,
    };
    pipe.check().map_err(|(key, problem)| invalid(key, format!("in {}: {problem}", pipe.name)))?;
    Ok(pipe)
}

pub(super) fn pipes(
    entries: Vec<keys::Pipe>,
    root: &Root,
    key: Option<&MaskKey>,
    dynamic: &[DynamicTable],
) -> Result<Vec<Pipe>, ConfigError> {
    if entries.len() > MOST_PIPES {
        return Err(ConfigError::invalid(
            "pipes",
            format!("there are {}, and the limit is {MOST_PIPES}", entries.len()),
        ));
    }
    let pipes =
        entries.into_iter().map(|keys| pipe(keys, root, key)).collect::<Result<Vec<_>, _>>()?;
    let mut taken = BTreeSet::from_iter(dynamic.iter().map(|table| table.target.clone()));
    match pipes
        .iter()
        .flat_map(|pipe| [pipe.target(), pipe.rejected_target()])
        .find(|it| !taken.insert(it.clone()))
    {
        Some(target) => {
            Err(invalid("name", format!("two tables would lie in {target}. Rename one")))
        }
        None => Ok(pipes),
    }
}
