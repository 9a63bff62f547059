//! Each mistake's message names the key, the cause and the fix, and no secret.

use super::{NO_FLAGS, SOURCE, flags, refusal, refusal_from};
use crate::arguments::Location;

/// A file, the key that its message starts with, and words of the rest.
#[track_caller]
fn assert_refused(cases: &[(&str, &str, &str)]) {
    for (file, key, words) in cases {
        let message = refusal_from(file, &[], NO_FLAGS);
        assert!(message.starts_with(&format!("{key}: ")), "{file}: {message}");
        assert!(message.contains(words), "{file}: {message}");
    }
}

#[test]
fn an_unknown_key_has_its_line_and_the_nearest_key() {
    for (file, key, line, nearest) in [
        ("cachedir = 's3cret'", "cachedir", 1, "cache_dir"),
        ("NAME = 'x'", "NAME", 1, "name"),
        ("\n[cpy]\nworkers = 2", "cpy", 2, "copy"),
        (
            "name = 'shop'\n\n[batch]\n# intervall\nintervall = '1s'",
            "batch.intervall",
            5,
            "interval",
        ),
        ("\nbatch = { intervall = '1s' }", "batch.intervall", 2, "interval"),
        ("[[tables]]\nname = 't'\n[[tables]]\ntraget = 'x'", "tables.traget", 4, "target"),
        ("[defaults]\nnome = 'x'", "defaults.nome", 2, "mode"),
        ("[defaults]\ndedupe = { kye = 'id' }", "defaults.dedupe.kye", 2, "key"),
    ] {
        let advice = format!("the nearest known key is `{nearest}`");
        assert_eq!(refusal(file), format!("{key}: there is no such key (line {line}); {advice}"));
    }
}

#[test]
fn a_misplaced_key_is_told_where_it_belongs() {
    assert_refused(&[
        ("[lake]\ncache_dir = 'x'", "lake.cache_dir", "(line 2); it belongs at the top"),
        ("[defaults]\nname = 'x'", "defaults.name", "(line 2); it belongs at the top"),
        ("[defaults]\ntarget = 'x'", "defaults.target", "(line 2); it belongs in [tables]"),
        ("url = 's3cret'", "url", "it belongs in [source]"),
        ("mode = 'append'", "mode", "it belongs in [defaults]"),
        ("[batch]\nworkers = 2", "batch.workers", "it belongs in [copy]"),
        ("[[tables]]\nlookback = '1d'", "tables.lookback", "it belongs in [dedupe]"),
    ]);
}

#[test]
fn a_misspelt_variable_is_an_unknown_key() {
    assert_eq!(
        refusal_from("", &[("WALDELTA_BATCH__INTERVALL", "1s")], flags()),
        "batch.intervall: there is no such key; the nearest known key is `interval`"
    );
}

#[test]
fn a_wrong_type_is_described_and_not_quoted() {
    assert_refused(&[
        ("source = 'postgres://app:s3cret@db'", "source", "a section, written [source]"),
        ("source = ['postgres://app:s3cret@db']", "source", "a section, written [source]"),
        ("source.url = ['postgres://app:s3cret@db']", "source.url", "a single value"),
        ("lake.options = 's3cret'", "lake.options", "a table such as { name = \"value\" }"),
        ("lake.options.key = ['s3cret']", "lake.options.key", "a single value"),
        ("[tables]\nname = 't'", "tables", "each written [[tables]]"),
        ("tables = ['t']", "tables", "each written [[tables]]"),
        ("exclude = [['a']]", "exclude", "a list of names"),
        ("exclude = { a = 1 }", "exclude", "a list of names"),
        ("copy.workers = nan", "copy.workers", "a single value"),
        ("defaults.paused = []", "defaults.paused", "a single value"),
        ("defaults.dedupe = true", "defaults.dedupe", "a section"),
    ]);
}

#[test]
fn a_bad_value_is_told_what_would_do() {
    let long_name = format!("{:?}", "a".repeat(56));
    for (key, value, words) in [
        ("name", "'Shop'", "\"Shop\" cannot name a replication slot. Use up to 55 of a-z"),
        ("name", &long_name, "up to 55"),
        ("cache_dir", "' '", "it is empty"),
        ("new_tables", "'skip'", r#""skip" is not one of "add", "ignore""#),
        ("shard", "'4/3'", "Write \"1/3\""),
        ("shard", "'0/3'", "Write \"1/3\""),
        ("shard", "3", "Write \"1/3\""),
        ("source.on_gap", "'ignore'", r#"not one of "stop", "resync""#),
        ("source.max_retained_wal", "0", "too small"),
        ("lake.instance_credentials", "'yes'", r#"not one of "true", "false""#),
        ("lake.retention", "'101years'", "up to 100 years"),
        ("batch.interval", "'soon'", r#"a number and a unit, such as "500ms", "5s""#),
        ("batch.interval", "5", "a number and a unit"),
        ("batch.memory", "'plenty'", "a number and a unit, such as \"256MiB\""),
        ("batch.memory", "'1KiB'", "the least is 1.0 MiB"),
        ("copy.workers", "0", "from 1 to 64"),
        ("copy.workers", "65", "from 1 to 64"),
        ("copy.max_rate", "'fast'", "is not a size"),
        ("http.listen", "'everywhere'", "Write 9464, or \"0.0.0.0:9464\""),
        ("health.timeout", "'2s'", "at least 3s"),
        ("verify.interval", "'500ms'", "at least 1s"),
        ("log.format", "'xml'", r#"not one of "text", "json""#),
        ("log.level", "'loud'", r#"not one of "error", "warn", "info", "debug""#),
        ("defaults.numeric", "'timestamp'", "Use decimal(p,s)"),
        ("defaults.numeric", "'decimal(39,2)'", "Use decimal(p,s)"),
        ("defaults.numeric", "'money'", "Use decimal(p,s)"),
        ("defaults.types.price", "'money'", "use string, long, double"),
        ("defaults.mask.email", "'scramble'", r#"not one of "hash", "null""#),
    ] {
        assert_refused(&[(&format!("{key} = {value}"), key, words)]);
    }
}

#[test]
fn a_bad_table_option_is_named() {
    for (options, key, words) in [
        ("mode = 'archive'", "mode", r#"not one of "mirror", "append", "changelog", "history""#),
        ("mode = 'soft_delete'", "mode", "not one of"),
        ("mode = 'history', soft_delete = true", "soft_delete", r#"it is for mode "mirror", and"#),
        ("mode = 'append', soft_delete = true", "soft_delete", r#"the mode is "append""#),
        ("mode = 'changelog', sync_columns = true", "sync_columns", r#""mirror" or "append""#),
        ("keep = '1d'", "keep", r#"the mode is "mirror""#),
        ("mode = 'mirror', keep = '1d'", "keep", r#""changelog" or "history""#),
        ("mode = 'append', keep = '1d'", "keep", r#""changelog" or "history""#),
        ("mode = 'history', keep = 'long'", "keep", "is not a duration"),
        ("mode = 'history', keep = '0s'", "keep", "longer than nothing"),
        (
            "columns = ['id'], exclude_columns = ['v']",
            "exclude_columns",
            "either this or `columns`",
        ),
        ("mask = { v = 'hash' }", "mask", "set mask_key_file"),
        ("filter = ''", "filter", "it is empty"),
        ("target = '../outside'", "target", "\"../outside\" is not a folder inside the lake"),
        ("target = 'a/../../outside'", "target", "\"a/../../outside\" is not a folder inside"),
        ("target = '_waldelta/a'", "target", "\"_waldelta/a\" is not a folder inside"),
    ] {
        let file = format!("tables = [{{ name = 't', {options} }}]");
        assert_refused(&[(&file, &format!("tables.{key}"), words)]);
    }
    assert_refused(&[
        ("[[tables]]\nmode = 'append'", "tables.name", "each [[tables]] needs one"),
        ("[[tables]]\nname = 'public.*'\ntarget = 'x'", "tables.target", "is a glob"),
        ("[defaults]\nmode = 'append'\nkeep = '1d'", "defaults.keep", "it is for mode"),
        (
            "defaults.keep = 'long'\n[[tables]]\nname = 't'\nmode = 'history'",
            "defaults.keep",
            "long",
        ),
        (&"[[tables]]\nname = 't'\n".repeat(20_001), "tables", "the limit is 20000"),
    ]);
}

#[test]
fn dedupe_needs_its_mode_and_all_three_keys() {
    for (mode, dedupe, key, words) in [
        ("history", "key = ['id'], time = 'at', lookback = '1d'", "", r#"it is for mode "append""#),
        ("append", "key = [], time = 'at', lookback = '1d'", ".key", "missing. Write dedupe = {"),
        ("append", "key = ['id'], lookback = '1d'", ".time", "missing"),
        ("append", "key = ['id'], time = '', lookback = '1d'", ".time", "it is empty"),
        ("append", "key = ['id'], time = 'at'", ".lookback", "missing"),
        ("append", "key = ['id'], time = 'at', lookback = 'x'", ".lookback", "not a duration"),
    ] {
        let file = format!("[[tables]]\nname = 't'\nmode = '{mode}'\ndedupe = {{ {dedupe} }}");
        assert_refused(&[(&file, &format!("tables.dedupe{key}"), words)]);
    }
}

#[test]
fn a_malformed_address_is_refused_without_its_password() {
    for url in [
        "mysql://postgres:s3cret@db:5432/shop",
        "postgres://postgres:s3cret@db:port/shop",
        "postgres://postgres:s3cret@db:5432/shop?sslmode=always",
        "postgres://postgres:s3cret@db:5432/shop?colour=red",
        "host=db port=5432 password='s3cret",
        "host=db port=5432 password=s3cret dbname",
    ] {
        assert_refused(&[(&format!("source.url = {url:?}"), "source.url", "")]);
        for key in ["source.copy_url", "state.url"] {
            let message = refusal(&format!("{key} = {url:?}"));
            assert!(message.starts_with(&format!("{key}: ")), "{url}: {message}");
        }
    }
}

#[test]
fn a_missing_source_or_lake_names_its_flag_and_its_key() {
    let only_source = Location { source: Some(SOURCE.into()), ..NO_FLAGS };
    for (flags, start) in [
        (NO_FLAGS, "no source is given. Pass --source, or set source.url"),
        (only_source, "no lake is given. Pass --lake, or set lake.url"),
    ] {
        let message = refusal_from("", &[], flags);
        assert!(message.starts_with(start), "{message}");
    }
}
