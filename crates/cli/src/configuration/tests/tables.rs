//! How a table's options combine with `[defaults]`.

use waldelta_model::{Mode, TableOptions};

use super::accept;

/// The options of a table, given the insides of its inline table and of the defaults'.
fn options(defaults: &str, own: &str) -> TableOptions {
    let file = format!("defaults = {{ {defaults} }}\ntables = [{{ name = 't', {own} }}]");
    accept(&file).pipeline.selection.rules.remove(0).options
}

#[test]
fn each_option_is_inherited_and_can_be_replaced() {
    for (mode, key, default, own) in [
        ("mirror", "numeric", "'double'", "'decimal(10,2)'"),
        ("mirror", "on_schema_change", "'STOP'", "'rebuild'"),
        ("mirror", "on_partition_drop", "'keep'", "'delete'"),
        ("mirror", "columns", "['a', 'b']", "[]"),
        ("mirror", "exclude_columns", "['a']", "['b']"),
        ("mirror", "filter", "'a = 1'", "'b = 2'"),
        ("mirror", "partition_by", "['day(at)']", "['region']"),
        ("mirror", "cluster_by", "['a']", "'b, c'"),
        ("mirror", "deletion_vectors", "false", "true"),
        ("mirror", "change_feed", "true", "false"),
        ("mirror", "soft_delete", "true", "false"),
        ("mirror", "paused", "true", "false"),
        ("append", "sync_columns", "true", "false"),
        ("history", "keep", "'1d'", "'2d'"),
        (
            "append",
            "dedupe",
            "{ key = 'a', time = 'at', lookback = '1d' }",
            "{ key = 'b', time = 'at', lookback = '2d' }",
        ),
    ] {
        let plain = format!("mode = '{mode}'");
        let default = format!("{plain}, {key} = {default}");
        let own = format!("{plain}, {key} = {own}");

        assert_ne!(options("", &default), options("", &plain), "{key} has no effect");
        assert_eq!(options(&default, ""), options("", &default), "{key} is not inherited");
        assert_ne!(options(&default, &own), options(&default, ""), "{key} is not replaced");
        assert_eq!(options(&default, &own), options("", &own), "{key} is mixed with its default");
    }
}

#[test]
fn types_and_masks_add_to_the_defaults() {
    let defaults = "types = { a = 'long', b = 'long' }, mask = { c = 'null' }";
    let own = "types = { b = 'string' }, mask = { d = 'null' }";
    let sum = "types = { a = 'long', b = 'string' }, mask = { c = 'null', d = 'null' }";

    let combined = options(defaults, own);
    assert_eq!((combined.shaping.types.len(), combined.shaping.mask.len()), (2, 2));
    assert_eq!(combined, options("", sum));
}

#[test]
fn a_default_applies_only_in_the_modes_that_have_a_use_for_it() {
    let defaults = "soft_delete = true, sync_columns = true, keep = '1s', \
                    dedupe = { key = 'id', time = 'at', lookback = '2s' }";
    for (mode, expected) in [
        ("mirror", (Mode::SoftDelete, true, None, None)),
        ("append", (Mode::Append, true, None, Some(2000))),
        ("changelog", (Mode::Changelog, false, Some(1000), None)),
        ("history", (Mode::History, false, Some(1000), None)),
    ] {
        let TableOptions { shaping, keep_ms, .. } = options(defaults, &format!("mode = '{mode}'"));
        let lookback_ms = shaping.dedupe.map(|dedupe| dedupe.lookback_ms);
        assert_eq!((shaping.mode, shaping.sync_columns, keep_ms, lookback_ms), expected);
    }
}

#[test]
fn an_option_that_is_off_or_unused_contradicts_no_mode() {
    for (defaults, own, same_as) in [
        ("", "mode = 'history', soft_delete = false, sync_columns = false", "mode = 'history'"),
        ("mode = 'history', keep = '1d'", "mode = 'mirror', keep = false", ""),
        ("keep = 'long', dedupe = { key = 'id' }", "", ""),
    ] {
        assert_eq!(options(defaults, own), options("", same_as), "{defaults}; {own}");
    }
}

#[test]
fn a_quoted_name_is_no_glob_and_may_have_a_target() {
    let rules = accept("[[tables]]\nname = '\"a*\"'\ntarget = 'x/y/'").pipeline.selection.rules;

    assert_eq!(rules[0].target.as_ref().map(|target| target.as_str()), Some("x/y"));
}
