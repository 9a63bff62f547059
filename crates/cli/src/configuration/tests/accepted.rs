//! Defaults, spellings, and which of file, environment and flags wins.

use std::collections::BTreeMap;
use std::time::Duration;

use waldelta_model::{Mode, NewTables, Shard, TableOptions};
use waldelta_pipeline::OnGap;

use super::{NO_FLAGS, accept, flags, load_from};
use crate::arguments::{Location, LogFormat};
use crate::configuration::Configuration;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn two_flags_give_the_documented_defaults() {
    let Configuration { pipeline, service, listen, logging, .. } = accept("");

    assert_eq!(pipeline.name, "waldelta");
    assert!(pipeline.cache_dir.ends_with("waldelta"));
    assert_eq!(pipeline.on_gap, OnGap::Stop);
    assert_eq!((pipeline.interval, pipeline.memory), (seconds(5), 256 << 20));
    assert_eq!((pipeline.copy.workers, pipeline.copy.bytes_per_second), (4, None));
    assert_eq!((pipeline.max_spool, pipeline.max_retained_wal), (20 << 30, None));
    assert!(!pipeline.lake.instance_credentials);
    assert_eq!(pipeline.selection.new_tables, NewTables::Add);
    let [rule] = &pipeline.selection.rules[..] else { panic!("{:?}", pipeline.selection) };
    assert_eq!((rule.name.as_str(), &rule.options), ("*.*", &TableOptions::default()));
    assert_eq!((service.health_timeout, service.verify_interval), (seconds(300), None));
    assert!(listen.is_none() && !service.is_watched);
    assert!(logging.format.is_none() && logging.level.is_none());
}

type Check = fn(&Configuration) -> bool;

/// A key, a value as text, and what that must set.
const SPELLINGS: &[(&str, &str, Check)] = &[
    ("name", " shop ", |c| c.pipeline.name == "shop"),
    ("cache_dir", "cache", |c| c.pipeline.cache_dir.as_os_str() == "cache"),
    ("exclude", "a, b.*", |c| c.pipeline.selection.exclude == ["a", "b.*"]),
    ("new_tables", "IGNORE", |c| c.pipeline.selection.new_tables == NewTables::Ignore),
    ("shard", "2 / 3", |c| c.pipeline.selection.shard == Some(Shard { number: 2, count: 3 })),
    ("source.publication", "all", |c| c.pipeline.publication.as_deref() == Some("all")),
    ("source.copy_url", "postgres://app@standby/shop", |c| {
        c.pipeline.copy_source.as_ref().is_some_and(|address| address.shown.contains("standby"))
    }),
    ("source.on_gap", "Resync", |c| c.pipeline.on_gap == OnGap::Resync),
    ("source.max_retained_wal", "10 GB", |c| c.pipeline.max_retained_wal == Some(10_000_000_000)),
    ("lake.options.aws_region", "eu", |c| {
        c.pipeline.lake.options == BTreeMap::from([("aws_region".into(), "eu".into())])
    }),
    ("lake.retention", "7 days", |c| c.pipeline.retention == Some(seconds(7 * 86_400))),
    ("lake.instance_credentials", "True", |c| c.pipeline.lake.instance_credentials),
    ("state.url", "postgres://app@other/shop", |c| {
        c.pipeline.state.as_ref().is_some_and(|address| address.shown.contains("other"))
    }),
    ("batch.interval", "7 s", |c| c.pipeline.interval == seconds(7)),
    ("batch.interval", "2M", |c| c.pipeline.interval == seconds(120)),
    ("batch.memory", "256MB", |c| c.pipeline.memory == 256_000_000),
    ("batch.memory", "1MiB", |c| c.pipeline.memory == 1 << 20),
    ("copy.workers", "64", |c| c.pipeline.copy.workers == 64),
    ("copy.max_rate", "50 mib/s", |c| c.pipeline.copy.bytes_per_second == Some(50 << 20)),
    ("copy.max_spool", "1024", |c| c.pipeline.max_spool == 1024),
    ("http.listen", "9464", |c| c.listen == "127.0.0.1:9464".parse().ok() && c.service.is_watched),
    ("http.listen", ":9464", |c| c.listen == "127.0.0.1:9464".parse().ok()),
    ("http.listen", "localhost:9464", |c| c.listen == "127.0.0.1:9464".parse().ok()),
    ("http.listen", "[::1]:9464", |c| c.listen == "[::1]:9464".parse().ok()),
    ("health.timeout", "3s", |c| c.service.health_timeout == seconds(3)),
    ("verify.interval", "1h", |c| c.service.verify_interval == Some(seconds(3600))),
    ("log.format", "JSON", |c| c.logging.format == Some(LogFormat::Json)),
    ("log.level", "Warn", |c| c.logging.level == Some("warn")),
    ("defaults.mode", "History", |c| {
        c.pipeline.selection.rules[0].options.shaping.mode == Mode::History
    }),
];

#[test]
fn a_key_is_read_alike_from_the_file_and_from_its_variable() {
    for (key, value, is_set) in SPELLINGS {
        assert!(!is_set(&accept("")), "{key} = {value} is the default");
        assert!(is_set(&accept(&format!("{key} = {value:?}"))), "{key} = {value}");

        let variable = format!("WALDELTA_{}", key.to_uppercase().replace('.', "__"));
        let from_variable = load_from("", &[(&variable, value)], flags()).unwrap();
        assert!(is_set(&from_variable), "{variable}={value}");
    }
}

#[test]
fn numbers_and_booleans_need_no_quotes() {
    let file = "name = 7\nexclude = ['a,b', 1]\ncopy.workers = 2\nlake.options.allow_http = true";
    let pipeline = accept(file).pipeline;

    assert_eq!((pipeline.name.as_str(), pipeline.copy.workers), ("7", 2));
    assert_eq!(pipeline.selection.exclude, ["a,b", "1"]);
    assert_eq!(pipeline.lake.options["allow_http"], "true");
}

#[test]
fn flags_override_the_environment_which_overrides_the_file() {
    let url = |place: &str| format!("postgres://app@{place}/shop");
    let file = format!("source.url = {:?}\nlake.url = 'file'", url("file"));
    let source = url("variable");
    let set = [("WALDELTA_SOURCE__URL", source.as_str()), ("WALDELTA_LAKE__URL", "variable")];
    let empty = [("WALDELTA_SOURCE__URL", ""), ("WALDELTA_LAKE__URL", "")];
    let both = Location { config: None, source: Some(url("flag")), lake: Some("flag".into()) };

    for (variables, flags, winner) in [
        (&[][..], NO_FLAGS, "file"),
        (&empty, NO_FLAGS, "file"),
        (&set, NO_FLAGS, "variable"),
        (&[], both.clone(), "flag"),
        (&set, both, "flag"),
    ] {
        let pipeline = load_from(&file, variables, flags).unwrap().pipeline;
        assert_eq!(pipeline.lake.url, winner);
        assert!(pipeline.source.shown.contains(winner), "{}", pipeline.source.shown);
    }
}

#[test]
fn a_variable_replaces_even_a_bad_value_and_leaves_the_rest_of_its_section() {
    let file = "[copy]\nworkers = 0\nmax_spool = 5";
    let pipeline = load_from(file, &[("WALDELTA_COPY__WORKERS", "2")], flags()).unwrap().pipeline;

    assert_eq!((pipeline.copy.workers, pipeline.max_spool), (2, 5));
}

#[test]
fn variables_that_name_no_key_are_left_alone() {
    let foreign = [("WALDELTA_PORT", "1"), ("WALDELTA_SERVICE_HOST", "x"), ("BATCH__MEMORY", "x")];

    assert_eq!(load_from("", &foreign, flags()).unwrap().fixed, accept("").fixed);
}

#[test]
fn only_keys_that_a_reload_does_not_take_are_fixed() {
    let file = "name = 'a'\nexclude = 'b'\nnew_tables = 'add'\nbatch.interval = '1s'
                defaults.paused = true\ntables = [{ name = 't' }]";

    assert_eq!(Vec::from_iter(accept(file).fixed.keys()), ["batch", "lake", "name", "source"]);
}
