//! A pipe's columns: which field goes where, and how they grow. It only ever adds to them.

use std::sync::Arc;

use foldhash::HashMap;
use waldelta_model::{
    Column, ColumnType, Mask, Mode, Origin, RESCUED, RowKey, TableLayout, TableSchema, Window,
    layout_of,
};

use super::guess::Guess;
use super::names::{fold, is_usable, stored_name};
use crate::declared::Declared;
use crate::definition::{Input, NewColumns, OnChange, Pipe};
use crate::error::{Error, Result};

/// Each field of a nested value counts.
pub(crate) const MOST_COLUMNS: usize = 1000;
pub(crate) const FILE_COLUMN: &str = "_file";
const FEED_COLUMNS: [&str; 3] = ["_change_type", "_commit_version", "_commit_timestamp"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Column(usize),
    /// The options hide it.
    Nowhere,
    /// No column can have its name.
    Rescued,
    New,
}

/// The columns that say where each row came from.
pub(crate) fn source_columns(pipe: &Pipe) -> Vec<(&'static str, ColumnType)> {
    use ColumnType::{Integer, Long, String};
    match (&pipe.input, pipe.source_columns) {
        (Input::Kafka(_), true) => vec![("_partition", Integer), ("_offset", Long)],
        (Input::Http { .. }, true) => vec![("_channel", String), ("_offset", Long)],
        (Input::Files(_), true) => vec![(FILE_COLUMN, String), ("_row", Long)],
        (Input::Files(files), _) if files.on_change == OnChange::Replace => {
            vec![(FILE_COLUMN, String)]
        }
        _ => Vec::new(),
    }
}

fn is_among<'a>(name: &str, names: impl IntoIterator<Item = &'a String>) -> bool {
    let folded = fold(name);
    names.into_iter().any(|other| fold(other) == folded)
}

fn named<'a, T>(name: &str, all: &'a std::collections::BTreeMap<String, T>) -> Option<&'a T> {
    all.iter().find_map(|(other, value)| is_among(name, [other]).then_some(value))
}

pub(crate) fn is_left_out(pipe: &Pipe, name: &str) -> bool {
    let shaping = &pipe.options.shaping;
    is_among(name, &shaping.exclude_columns)
        || !shaping.columns.is_empty() && !is_among(name, &shaping.columns)
}

pub(crate) fn mask_of(pipe: &Pipe, name: &str) -> Option<Mask> {
    named(name, &pipe.options.shaping.mask).copied()
}

/// A masked column holds text, whatever `schema` says.
pub(crate) fn declared<'a>(pipe: &'a Pipe, name: &str) -> Option<&'a Declared> {
    named(name, &pipe.schema).filter(|_| mask_of(pipe, name).is_none())
}

/// `column`, with the type and the mask that the options give it.
pub(crate) fn as_configured(pipe: &Pipe, mut column: Column) -> Column {
    column.mask = match mask_of(pipe, &column.name) {
        Some(Mask::Hash) => pipe.hasher.as_ref().map(|hasher| hasher.mask.clone()),
        Some(Mask::Null) => Some("null".into()),
        None => None,
    };
    match declared(pipe, &column.name).map(Declared::column_type) {
        _ if column.mask.is_some() => column.column_type = ColumnType::String,
        // A declared struct keeps the fields that it has gained.
        Some(wanted) => {
            let grown = Guess::of_type(&column.column_type).widening(&wanted);
            column.column_type =
                if grown.leaves().len() > wanted.leaves().len() { grown } else { wanted };
        }
        None => {}
    }
    column
}

#[derive(Clone)]
pub(crate) struct Columns {
    pipe: Arc<Pipe>,
    all: Vec<Column>,
    /// By folded name.
    positions: HashMap<String, usize>,
    /// How many came from the options alone.
    given: usize,
    /// The error names a column that an option needs, and that no record has had yet.
    schema: Result<Arc<TableSchema>, String>,
}

impl Columns {
    /// `stored` are those that the table has.
    pub(crate) fn new(pipe: Arc<Pipe>, stored: Vec<Column>) -> Result<Self> {
        let (all, positions, given) = Default::default();
        let mut own =
            Self { pipe: pipe.clone(), all, positions, given, schema: Err(String::new()) };
        stored.into_iter().for_each(|column| own.push(&column.name, column.column_type));
        let names =
            pipe.key.iter().chain(pipe.schema.keys()).chain(pipe.options.shaping.mask.keys());
        let configured = names.filter(|name| !is_left_out(&pipe, name) && is_usable(name));
        let configured = configured
            .filter(|name| declared(&pipe, name).is_some() || mask_of(&pipe, name).is_some());
        let given = configured.map(|name| (stored_name(name), ColumnType::String));
        let given = Vec::from_iter(
            given.chain(source_columns(&pipe).into_iter().map(|(name, it)| (name.into(), it))),
        );
        for (name, column_type) in &given {
            if own.position(name).is_none() {
                own.push(name, column_type.clone());
            }
        }
        own.given =
            own.all.iter().filter(|it| is_among(&it.name, given.iter().map(|it| &it.0))).count();
        own.lay_out()?;
        Ok(own)
    }

    fn push(&mut self, name: &str, column_type: ColumnType) {
        let origin = Some(Origin { table: 0, attnum: self.all.len() as i16 + 1 });
        self.positions.insert(fold(name), self.all.len());
        self.all
            .push(as_configured(&self.pipe, Column { origin, ..Column::new(name, column_type) }));
    }

    pub(crate) fn all(&self) -> &[Column] {
        &self.all
    }

    pub(crate) fn schema(&self) -> Result<&Arc<TableSchema>, &String> {
        self.schema.as_ref()
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(&fold(name)).copied()
    }

    pub(crate) fn place(&self, name: &str) -> Place {
        let folded = fold(name);
        let is_derived = |it: &waldelta_model::PartitionBy| {
            it.unit.is_some_and(|unit| fold(&format!("{} {unit:?}", it.column)) == folded)
        };
        let is_reserved = folded == RESCUED
            || FEED_COLUMNS.contains(&&*folded)
            || source_columns(&self.pipe).iter().any(|it| it.0 == folded)
            || self.pipe.options.shaping.partition_by.iter().any(is_derived);
        match self.positions.get(&folded) {
            _ if is_left_out(&self.pipe, name) => Place::Nowhere,
            _ if is_reserved || !is_usable(name) => match mask_of(&self.pipe, name) {
                Some(_) => Place::Nowhere,
                None => Place::Rescued,
            },
            Some(&position) => Place::Column(position),
            None => Place::New,
        }
    }

    /// Without a `schema`, the first records decide the columns under any setting.
    pub(crate) fn policy(&self) -> NewColumns {
        let is_open =
            self.schema.is_err() || self.pipe.schema.is_empty() && self.all.len() == self.given;
        if is_open { NewColumns::Add } else { self.pipe.new_columns }
    }

    /// Adds columns and nested fields for these values, as far as there is room. Returns whether it has.
    pub(crate) fn grow(&mut self, guesses: Vec<(String, Guess)>) -> Result<bool> {
        let size = |column_type: &ColumnType| column_type.leaves().len();
        let before: usize = self.all.iter().map(|it| size(&it.column_type)).sum();
        let (mut count, policy) = (before, self.policy());
        for (name, guess) in guesses {
            let stored =
                self.position(&name).map(|position| (position, &self.all[position].column_type));
            let wanted =
                stored.map(|(_, stored)| guess.widening(stored)).or_else(|| guess.column_type());
            let added =
                wanted.as_ref().map_or(0, size) - stored.map_or(0, |(_, stored)| size(stored));
            let Some(wanted) = wanted.filter(|_| added > 0 && policy != NewColumns::Rescue) else {
                continue;
            };
            if policy == NewColumns::Stop {
                return Err(Error::Unreadable(format!(
                    "a record has a new field, in {name:?}, and new_columns is \"stop\". Declare it in `schema`, name it \
                     in exclude_columns, or change new_columns"
                )));
            }
            match stored.map(|(position, _)| position) {
                _ if count + added > MOST_COLUMNS => continue,
                Some(position) => self.all[position].column_type = wanted,
                None => self.push(&stored_name(&name), wanted),
            }
            count += added;
        }
        if count > before { self.lay_out().map(|()| true) } else { Ok(false) }
    }

    fn lay_out(&mut self) -> Result<()> {
        let (pipe, mut options) = (self.pipe.clone(), self.pipe.options.clone());
        let dedupe = pipe.options.shaping.dedupe.as_ref();
        let needs = [
            ("key", Vec::from_iter(&pipe.key)),
            ("order_by", Vec::from_iter(&pipe.order_by)),
            (
                "partition_by",
                Vec::from_iter(pipe.options.shaping.partition_by.iter().map(|it| &it.column)),
            ),
            (
                "dedupe",
                Vec::from_iter(dedupe.iter().flat_map(|it| it.key.iter().chain([&it.time]))),
            ),
        ];
        let mut needed =
            needs.iter().flat_map(|(option, names)| names.iter().map(move |name| (option, *name)));
        if let Some((option, name)) = needed
            .clone()
            .find(|it| is_left_out(&pipe, it.1) || mask_of(&pipe, it.1) == Some(Mask::Null))
        {
            return Err(Error::Stopped(format!(
                "`{option}` names the column {name:?}, which other options hide. Correct one of them"
            )));
        }
        if let Some((option, name)) = needed.find(|(_, name)| self.position(name).is_none()) {
            self.schema = Err(format!(
                "no record has had {name:?}, which `{option}` names. Correct that, or declare it in `schema`"
            ));
            return Ok(());
        }
        let positions =
            |names: &[String]| Vec::from_iter(names.iter().filter_map(|name| self.position(name)));
        let name_at = |position: usize| self.all[position].name.clone();
        let (key, order_by) = (positions(&pipe.key), positions(pipe.order_by.as_slice()));
        let window = dedupe.and_then(|it| {
            let lookback = (it.lookback_ms as i64).saturating_mul(1000);
            Some(Window { key: positions(&it.key), time: self.position(&it.time)?, lookback })
        });
        options.cluster_by = positions(&options.cluster_by).into_iter().map(name_at).collect();
        for partitioning in &mut options.shaping.partition_by {
            partitioning.column =
                self.position(&partitioning.column).map(name_at).unwrap_or_default();
        }
        check_types(&self.all, &key, &order_by, window.as_ref())?;
        let mode = if key.is_empty() { Mode::Append } else { Mode::Mirror };
        options.shaping.mode = mode;
        let layout = match self.all.is_empty() {
            true => TableLayout { copy_on_write: true, ..TableLayout::default() },
            false => layout_of(&mut self.all, &options).map_err(|problem| {
                Error::Stopped(format!("{problem}. `schema` can give a column another type"))
            })?,
        };
        let key = if key.is_empty() { RowKey::WholeRow } else { RowKey::Unique(key) };
        self.schema = match self.all.is_empty() {
            true => Err("it has no value from which a column could be made".into()),
            false => {
                Ok(TableSchema { columns: self.all.clone(), key, layout, mode, window }.into())
            }
        };
        Ok(())
    }
}

fn check_types(
    all: &[Column],
    key: &[usize],
    order_by: &[usize],
    window: Option<&Window>,
) -> Result<()> {
    use ColumnType::*;
    let is_time = |it: &ColumnType| matches!(it, Date | Timestamp | TimestampNtz);
    let is_ordered = |it: &ColumnType| {
        is_time(it) || matches!(it, Short | Integer | Long | Float | Double | Decimal { .. })
    };
    let is_single = |it: &ColumnType| !matches!(it, Array { .. } | Struct(_));
    let check = |option: &str,
                 positions: &[usize],
                 fits: &dyn Fn(&ColumnType) -> bool,
                 wanted: &str| {
        match positions.iter().map(|&position| &all[position]).find(|it| !fits(&it.column_type)) {
            Some(Column { name, .. }) => Err(Error::Stopped(format!(
                "`{option}` needs {wanted}, which the column {name:?} is not. Declare its type in `schema`"
            ))),
            None => Ok(()),
        }
    };
    check("key", key, &is_single, "a single value")?;
    check("order_by", order_by, &is_ordered, "a number or a time")?;
    check("dedupe", &Vec::from_iter(window.map(|it| it.time)), &is_time, "a time")
}
