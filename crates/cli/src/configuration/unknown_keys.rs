//! The advice for a key that does not exist: its line, and where it belongs or what was meant.

use serde_json::{Value, json};

use super::ConfigError;
use super::deserializer::{self, Problem};
use super::keys::{Root, Table};

/// The keys of [`Table`] that `[defaults]` does not take.
const ONLY_IN_TABLES: [&str; 2] = ["name", "target"];

/// Asks the structs for the keys of a section. `probe` has the key `""` in that section, and serde
/// refuses an unknown key with the list of those that it knows. There are none if it is no section.
fn keys_beside(probe: &Value) -> &'static [&'static str] {
    match deserializer::read::<Root>(probe).map_err(|error| error.problem) {
        Err(Problem::UnknownKey { known }) => known,
        _ => &[],
    }
}

/// The keys of a section, by the last part of its name. The top of the file is the section `""`.
pub(super) fn keys_of(section: &str) -> Vec<&'static str> {
    let unknown = json!({ "": "" });
    let mut keys = Vec::from(keys_beside(&match section {
        "" => unknown,
        "tables" | "dynamic_tables" | "pipes" => json!({ section: [unknown] }),
        "kafka" | "files" | "csv" => json!({ "pipes": [{ section: unknown }] }),
        "dedupe" => json!({ "defaults": { section: unknown } }),
        _ => json!({ section: unknown }),
    }));
    if section == "defaults" {
        keys.retain(|key| !ONLY_IN_TABLES.contains(key));
    }
    keys
}

/// `[defaults]` shares its struct with `[[tables]]`, so serde accepts two keys too many there.
pub(super) fn check_defaults(defaults: &Table, file: &str) -> Result<(), ConfigError> {
    let are_set = [defaults.name.is_some(), defaults.target.is_some()];
    for (key, is_set) in ONLY_IN_TABLES.into_iter().zip(are_set) {
        if is_set {
            let problem = explain("defaults", key, file);
            return Err(ConfigError::invalid(format!("defaults.{key}"), problem));
        }
    }
    Ok(())
}

pub(super) fn explain(section: &str, key: &str, file: &str) -> String {
    let advice = advice(section, key);
    match line_of(section, key, file) {
        Some(line) => format!("there is no such key (line {line}); {advice}"),
        None => format!("there is no such key; {advice}"),
    }
}

fn advice(section: &str, key: &str) -> String {
    let top = keys_of("");
    if section == "http" && key.starts_with("token") {
        return "a pipe takes http = { token_file = \"…\" }".into();
    }
    if top.contains(&key) && key != "sql" {
        return "it belongs at the top of the file, before any section".into();
    }
    let mut sections = top.into_iter().chain(["dedupe"]);
    if let Some(other) = sections.find(|other| keys_of(other).contains(&key)) {
        return format!("it belongs in [{other}]");
    }
    let key = key.to_lowercase();
    let distance = |known: &&str| strsim::damerau_levenshtein(known, &key);
    let nearest = keys_of(section).into_iter().min_by_key(distance).unwrap_or_default();
    format!("the nearest known key is `{nearest}`")
}

/// Where a key is set, for the usual ways of writing TOML: under its section's header, or on one
/// line with the section's name.
fn line_of(section: &str, key: &str, file: &str) -> Option<usize> {
    let mut header = "";
    for (number, line) in (1..).zip(file.lines()) {
        let code = line.split('#').next().unwrap_or_default().trim();
        if code.starts_with('[') {
            header = code.trim_start_matches('[').split(']').next().unwrap_or_default().trim();
        }
        let words: Vec<_> =
            code.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').collect();
        let is_in_section = section.is_empty() || header == section || words.contains(&section);
        if is_in_section && words.contains(&key) {
            return Some(number);
        }
    }
    None
}
