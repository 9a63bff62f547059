//! Puts records' fields into the columns as they are now.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::{ArrayBuilder, ArrayRef, StringBuilder};
use deltalake::arrow::error::ArrowError;
use foldhash::HashMap;
use waldelta_model::{ColumnType, Mask};

use super::builder::{Builder, Fit};
use super::columns::{Columns, MOST_COLUMNS, Place, declared, mask_of};
use super::guess::Guess;
use super::names::fold;
use super::records::Records;
use super::value::{Field, Value};
use crate::definition::Pipe;

/// Remembers where names go. Most records have the same fields in the same order.
struct Places<'a> {
    columns: &'a Columns,
    in_order: Vec<(Cow<'a, str>, Place)>,
    by_name: HashMap<Cow<'a, str>, Place>,
    /// Rows of the pipe's own table bring their source columns along.
    are_own: bool,
}

impl<'a> Places<'a> {
    fn new(columns: &'a Columns, records: &Records<'_>) -> Self {
        Self {
            columns,
            in_order: Vec::new(),
            by_name: HashMap::default(),
            are_own: records.masked.is_some(),
        }
    }

    #[expect(clippy::ptr_arg, reason = "it keeps the name, and copies only one that is owned")]
    fn of(&mut self, position: usize, name: &Cow<'a, str>) -> Place {
        match self.in_order.get(position) {
            // All rows of a CSV file share their names.
            Some((known, place)) if std::ptr::eq::<str>(&**known, &**name) || known == name => {
                *place
            }
            _ => self.look_up(position, name.clone()),
        }
    }

    #[cold]
    fn look_up(&mut self, position: usize, name: Cow<'a, str>) -> Place {
        let find = || match self.columns.position(&name).filter(|_| self.are_own) {
            Some(position) => Place::Column(position),
            None => self.columns.place(&name),
        };
        let place = *self.by_name.entry(name.clone()).or_insert_with(find);
        self.in_order.resize(self.in_order.len().max(position + 1), (name.clone(), place));
        self.in_order[position] = (name, place);
        place
    }
}

#[derive(Default)]
pub(super) struct Built {
    /// One for each column, and then `_rescued`.
    pub(super) arrays: Vec<ArrayRef>,
    pub(super) unchanged: Vec<(u32, u32)>,
    /// The rows in which a column of the key has only the nearest value.
    pub(super) inexact_keys: Vec<usize>,
    /// Whether some value would need a new column or a new nested field.
    pub(super) wants_more: bool,
}

/// Keeps each of several values with one name.
fn rescue(rescued: &mut Option<BTreeMap<String, String>>, name: &str, value: &Value<'_>) {
    let rescued = rescued.get_or_insert_default();
    let name = if rescued.contains_key(name) {
        format!("{name} ({})", rescued.len())
    } else {
        name.into()
    };
    rescued.insert(name, value.exact().into_owned());
}

fn push_masked(builder: &mut Builder, value: &Value<'_>, mask: Mask, pipe: &Pipe) {
    let Some(hasher) = pipe.hasher.as_ref().filter(|_| mask == Mask::Hash && !value.is_null())
    else {
        return builder.push_null();
    };
    builder.push(&Value::Cell(String::from_utf8_lossy(&(hasher.hash)(value.exact().as_bytes()))));
}

/// Rows on their way into Arrow.
pub(super) struct Building<'a> {
    pipe: &'a Pipe,
    places: Places<'a>,
    /// For each column.
    builders: Vec<Builder>,
    masks: Vec<Option<Mask>>,
    key: Vec<usize>,
    rescued_column: StringBuilder,
    /// Without its arrays.
    built: Built,
}

impl<'a> Building<'a> {
    /// With room for `count` rows like those of `records`.
    pub(super) fn new(
        pipe: &'a Pipe,
        columns: &'a Columns,
        records: &Records<'_>,
        count: usize,
    ) -> Self {
        let all = columns.all();
        let builders =
            all.iter().map(|it| Builder::new(&it.column_type, declared(pipe, &it.name), count));
        let is_masked_already =
            |name: &String| records.masked.as_ref().is_some_and(|names| names.contains(name));
        let masks = all.iter().map(|it| {
            mask_of(pipe, &it.name)
                .filter(|&mask| mask == Mask::Null || !is_masked_already(&it.name))
        });
        Self {
            pipe,
            places: Places::new(columns, records),
            builders: builders.collect(),
            masks: masks.collect(),
            key: pipe.key.iter().filter_map(|name| columns.position(name)).collect(),
            rescued_column: StringBuilder::with_capacity(count, 0),
            built: Built::default(),
        }
    }

    /// Adds a row for each of these records that has none yet.
    pub(super) fn catch_up(&mut self, records: &Records<'a>) {
        for record in &records.records[self.rescued_column.len()..] {
            self.push(&records.fields[record.fields.clone()], &records.types);
        }
    }

    fn push(&mut self, fields: &[Field<'a>], types: &HashMap<String, ColumnType>) {
        let Self { pipe, places, builders, masks, key, rescued_column, built } = self;
        let (all, row, mut rescued) = (places.columns.all(), rescued_column.len(), None);
        let mut unfilled = builders.len();
        for (position, (name, value)) in fields.iter().enumerate() {
            match (places.of(position, name), value) {
                (Place::Column(column), Value::Unchanged) => {
                    built.unchanged.push((row as u32, column as u32))
                }
                (Place::Nowhere, _) | (_, Value::Unchanged) => {}
                (Place::Column(column), _) if builders[column].len() == row => {
                    unfilled -= 1;
                    match masks[column] {
                        Some(mask) => push_masked(&mut builders[column], value, mask, pipe),
                        None => {
                            let fit = builders[column].push(value);
                            if fit != Fit::Exact {
                                rescue(&mut rescued, &all[column].name, value);
                                built.inexact_keys.extend(key.contains(&column).then_some(row));
                                built.wants_more |= fit == Fit::Wider;
                            }
                        }
                    }
                }
                (Place::Column(column), _) if masks[column].is_some() => {}
                (Place::New, _) if Guess::is_hollow(value) => {
                    built.wants_more |= types.contains_key(&**name)
                }
                _ if value.is_null() => {}
                // The column has its value, so the name alone would say that this is the true one.
                (Place::Column(_), _) => rescue(&mut rescued, &format!("{name} (again)"), value),
                (place, _) => {
                    rescue(&mut rescued, name, value);
                    built.wants_more |= place == Place::New;
                }
            }
        }
        builders
            .iter_mut()
            .filter(|it| it.len() == row)
            .take(unfilled)
            .for_each(Builder::push_null);
        rescued_column.append_option(rescued.and_then(|all| serde_json::to_string(&all).ok()));
    }

    pub(super) fn finish(mut self) -> Result<Built, ArrowError> {
        let mut arrays =
            self.builders.into_iter().map(Builder::finish).collect::<Result<Vec<_>, _>>()?;
        arrays.push(Arc::new(self.rescued_column.finish()));
        Ok(Built { arrays, ..self.built })
    }
}

pub(super) fn build(
    pipe: &Pipe,
    columns: &Columns,
    records: &Records<'_>,
) -> Result<Built, ArrowError> {
    let mut building = Building::new(pipe, columns, records, records.records.len());
    building.catch_up(records);
    building.finish()
}

/// The types of the values in new fields and in nested columns, in the order in which their names first come.
pub(super) fn guess(columns: &Columns, records: &Records<'_>) -> Vec<(String, Guess)> {
    let (mut places, mut guesses) = (Places::new(columns, records), Vec::<(String, Guess)>::new());
    let (mut by_name, mut by_folded_name) = (HashMap::<&str, usize>::default(), HashMap::default());
    let is_nested =
        |column: usize| matches!(columns.all()[column].column_type.scalar(), ColumnType::Struct(_));
    let fields =
        records.records.iter().flat_map(|it| records.fields[it.fields.clone()].iter().enumerate());
    for (position, (name, value)) in fields {
        match places.of(position, name) {
            Place::New => {}
            Place::Column(column) if is_nested(column) => {}
            _ => continue,
        }
        if guesses.len() >= 2 * MOST_COLUMNS && !by_name.contains_key(&**name) {
            continue;
        }
        let slot = *by_name.entry(name).or_insert_with(|| {
            *by_folded_name.entry(fold(name)).or_insert_with(|| {
                guesses.push((name.to_string(), Guess::Unknown));
                guesses.len() - 1
            })
        });
        guesses[slot].1 = match records.types.get(&**name) {
            Some(stated) => Guess::of_type(stated),
            None => std::mem::take(&mut guesses[slot].1).merge(Guess::of(value, 0)),
        };
    }
    guesses
}
