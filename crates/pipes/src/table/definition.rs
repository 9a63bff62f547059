//! What a pipe's table records of its options, and what it takes to go on under other ones.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use waldelta_model::{Column, Shaping};
use waldelta_storage::Folder;

use crate::declared::Declared;
use crate::definition::{Input, NewColumns, OnChange, Pipe};
use crate::shape::{as_configured, fold, is_left_out, source_columns};

pub(super) const PROPERTY: &str = "waldelta.pipe";
const FORMAT: u32 = 1;

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Definition {
    format: u32,
    source: String,
    /// Of a pipe of files.
    folder: Option<String>,
    key: Vec<String>,
    source_columns: BTreeSet<String>,
    /// The columns that are declared as `json`.
    pub(super) json: BTreeSet<String>,
    pub(super) shaping: Shaping,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Change {
    None,
    /// The table's own rows can be brought into the new form.
    Rewrite,
    /// Only the source has what the new form needs. The text names the option.
    Reload(&'static str),
}

impl Definition {
    pub(super) fn of(pipe: &Pipe) -> Self {
        let source = match pipe.input {
            Input::Kafka(_) => "kafka",
            Input::Files(_) => "files",
            Input::Http { .. } => "http",
        };
        let folder = match &pipe.input {
            Input::Files(input) => {
                Folder::open(&input.store()).ok().map(|it| format!("{}/", it.location()))
            }
            _ => None,
        };
        Self {
            format: FORMAT,
            folder,
            source: source.into(),
            key: pipe.key.iter().map(|name| fold(name)).collect(),
            source_columns: source_columns(pipe).into_iter().map(|it| it.0.into()).collect(),
            json: pipe
                .schema
                .iter()
                .filter(|it| *it.1 == Declared::Json)
                .map(|it| fold(it.0))
                .collect(),
            shaping: pipe.options.shaping.clone(),
        }
    }

    /// The error says that a newer release wrote it.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        match serde_json::from_value(json.clone()) {
            Ok(known @ Self { format: FORMAT, .. }) => Ok(known),
            _ => Err(format!("{} for pipes", json["format"])),
        }
    }

    /// `stored` are the table's columns.
    pub(super) fn change_to(&self, pipe: &Pipe, stored: &[Column]) -> Change {
        let wanted = Self::of(pipe);
        let configured = |column: &Column| as_configured(pipe, column.clone());
        let is_unmasked = |it: &Column| {
            let mask = configured(it).mask;
            it.mask.is_some()
                && it.mask != mask
                && mask.as_deref() != Some("null")
                && !is_left_out(pipe, &it.name)
        };
        let is_rekeyed = |it: &Column| {
            self.key.contains(&fold(&it.name)) && configured(it).column_type != it.column_type
        };
        let is_retyped = |it: &Column| {
            configured(it) != *it
                || self.json.contains(&fold(&it.name)) != wanted.json.contains(&fold(&it.name))
        };
        let is_new = |name: &String| {
            !is_left_out(pipe, name) && stored.iter().all(|it| fold(&it.name) != fold(name))
        };
        let may_be_rescued = pipe.new_columns == NewColumns::Rescue
            && !stored.is_empty()
            && pipe.schema.keys().any(is_new);
        // Inside or around the old folder, the same files have other paths. Elsewhere, other files may have the
        // same paths, and these two options would then lose rows without a word.
        let loses_rows = matches!(&pipe.input, Input::Files(it) if matches!(it.on_change, OnChange::Ignore | OnChange::Replace));
        let is_risky = |(old, new): (&String, &String)| {
            old != new && (loses_rows || old.starts_with(new) || new.starts_with(old))
        };
        match () {
            _ if self.folder.as_ref().zip(wanted.folder.as_ref()).is_some_and(is_risky) => {
                Change::Reload("files.url")
            }
            _ if self.source != wanted.source => Change::Reload("its kind of source"),
            _ if self.key != wanted.key || stored.iter().any(is_rekeyed) => {
                Change::Reload("its `key`, or that key's type")
            }
            _ if !wanted.source_columns.is_subset(&self.source_columns) => {
                Change::Reload("source_columns or files.on_change")
            }
            _ if stored.iter().any(is_unmasked) => Change::Reload("a mask or its key"),
            _ if self.shaping != wanted.shaping
                || stored.iter().any(is_retyped)
                || may_be_rescued =>
            {
                Change::Rewrite
            }
            _ => Change::None,
        }
    }
}
