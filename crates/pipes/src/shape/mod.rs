//! This module turns records of any format into rows of the pipe's table, or into rejected records.
//!
//! Fields are matched to columns by name, and a field that has no column may become one. A value that does not fit
//! its column goes to `_rescued`. Masks apply here, before any text can reach a file.

mod builder;
mod columns;
mod guess;
mod helpers;
mod names;
mod records;
mod rows;
pub(crate) mod scalars;
mod typed;
pub(crate) mod value;

use std::sync::Arc;

use deltalake::arrow::array::{
    Array, ArrayRef, Int32Array, Int64Array, RecordBatch, StringArray, StructArray, new_null_array,
};
use deltalake::arrow::datatypes::DataType;
use waldelta_model::{Column, RESCUED};
use waldelta_writer::{arrow_schema, arrow_type};

use self::builder::{Builder, Fit};
pub(crate) use self::columns::{
    Columns, FILE_COLUMN, MOST_COLUMNS, Place, as_configured, is_left_out, source_columns,
};
use self::columns::{declared, mask_of};
use self::guess::Guess;
pub(crate) use self::helpers::shape_chunks;
pub(crate) use self::names::{fold, stored_name};
pub(crate) use self::records::{CHUNK_RECORDS, Origin, Parcel, Records};
use self::rows::{Building, Built};
use self::value::Value;
use crate::declared::Declared;
use crate::definition::{NewColumns, Pipe};
use crate::error::{Error, Result};
use crate::step::{Batch, Rejected, Span, Step, rescued_in};

/// Shapes the records of one file, one request, or some messages.
pub(crate) struct Shaper<'a> {
    pub(crate) pipe: &'a Pipe,
    pub(crate) columns: &'a mut Columns,
    pub(crate) parcel: Parcel<'a>,
    /// Whether all records only name keys to delete.
    pub(crate) deletes: bool,
    pub(crate) emit: &'a mut dyn FnMut(Step) -> Result<()>,
}

/// Where a row came from, its own bytes if it has any, and whether it deletes.
type Source<'a> = (Origin, &'a [u8], bool);

fn row_as_json(
    names: impl Iterator<Item = String>,
    arrays: &[ArrayRef],
    row: usize,
) -> Result<Vec<u8>> {
    let named = names.zip(arrays.iter().map(|values| values.slice(row, 1)));
    let Ok(one) = RecordBatch::try_from_iter(named) else { return Ok(b"{}".into()) };
    Ok(typed::json_of(&(Arc::new(StructArray::from(one)) as ArrayRef), 0)?.into())
}

impl Shaper<'_> {
    pub(crate) fn records(&mut self, records: Records<'_>) -> Result<()> {
        if records.len() == 0 {
            return Ok(());
        }
        let mut built = rows::build(self.pipe, self.columns, &records)?;
        let may_grow =
            built.wants_more && records.masked.is_none() && !self.deletes_in_formed_table();
        if may_grow && self.columns.grow(rows::guess(self.columns, &records))? {
            built = rows::build(self.pipe, self.columns, &records)?;
        }
        self.pass(&records, built)
    }

    /// Takes the records that `parse` makes of these items.
    pub(crate) fn parse<'r, T>(
        &mut self,
        items: &'r [T],
        parse: impl Fn(&'r T, &mut Records<'r>),
    ) -> Result<()> {
        if self.columns.schema().is_ok() && !items.is_empty() {
            let mut records = Records::default();
            let mut building = Building::new(self.pipe, self.columns, &records, items.len());
            // Fields that are used at once stay in the processor's cache.
            for item in items {
                parse(item, &mut records);
                building.catch_up(&records);
                records.discard_fields();
            }
            let built = building.finish()?;
            if !built.wants_more || self.columns.policy() == NewColumns::Rescue {
                return self.pass(&records, built);
            }
        }
        // A new column gets its type from all the records.
        let mut records = Records::default();
        items.iter().for_each(|item| parse(item, &mut records));
        self.records(records)
    }

    fn pass(&mut self, records: &Records<'_>, mut built: Built) -> Result<()> {
        let hides = self.pipe.options.shaping.hides_any();
        let rejected = records.rejected.iter().map(|(origin, bytes, reason)| Rejected {
            origin: origin.describe(self.parcel),
            reason: reason.clone(),
            record: (!hides).then(|| bytes.to_vec()),
        });
        self.reject(rejected.collect())?;
        if records.records.is_empty() {
            return Ok(());
        }
        let sources = Vec::from_iter(
            records.records.iter().map(|it| (it.origin, it.bytes, it.is_delete || self.deletes)),
        );
        if records.masked.is_none() {
            self.say_whence(&mut built.arrays, &sources);
        }
        self.finish(built, &sources)
    }

    fn deletes_in_formed_table(&self) -> bool {
        self.deletes && self.columns.schema().is_ok()
    }

    /// For rows that have types of their own. There is an origin for each.
    pub(crate) fn batch(&mut self, batch: &RecordBatch, origins: &[Origin]) -> Result<()> {
        let fields = batch.schema_ref().fields();
        if fields.len() > 2 * MOST_COLUMNS {
            return Err(Error::TooLarge(format!(
                "it has {} columns, and the limit is {MOST_COLUMNS}",
                fields.len()
            )));
        }
        let stated = fields
            .iter()
            .filter_map(|it| Some((it.name().clone(), typed::column_type(it.data_type(), 0)?)));
        let mut records = Records { types: stated.clone().collect(), ..Records::default() };
        let has_place = |(name, _): &(String, _)| {
            matches!(self.columns.place(name), Place::New | Place::Column(_))
        };
        let guesses =
            stated.filter(has_place).map(|(name, it)| (name, Guess::of_type(&it))).collect();
        if !self.deletes_in_formed_table() {
            self.columns.grow(guesses)?;
        }
        if let Some(mut arrays) = self.as_they_are(batch) {
            let sources =
                Vec::from_iter(origins.iter().map(|&origin| (origin, &[][..], self.deletes)));
            self.say_whence(&mut arrays, &sources);
            let built = Built { arrays, ..Built::default() };
            return self.finish(built, &sources);
        }
        for (row, &origin) in origins.iter().enumerate() {
            for (field, values) in fields.iter().zip(batch.columns()) {
                records
                    .fields
                    .push((field.name().into(), typed::value_of(values, row).map_err(unreadable)?));
            }
            records.end(origin, &[], false);
        }
        self.records(records)
    }

    /// For rows of the pipe's own table, which had the columns `stored`. A rescued value gets another chance.
    pub(crate) fn own_rows(&mut self, rows: &RecordBatch, stored: &[Column]) -> Result<()> {
        let masked = stored.iter().filter(|it| it.mask.is_some()).map(|it| it.name.clone());
        let mut records = Records { masked: Some(masked.collect()), ..Records::default() };
        for row in 0..rows.num_rows() {
            let mut rescued = rescued_in(rows, row);
            for (column, values) in stored.iter().zip(rows.columns()) {
                let is_json = declared(self.pipe, &column.name) == Some(&Declared::Json);
                let value = match (rescued.remove(&column.name), typed::value_of(values, row)?) {
                    (Some(exact), _) => Value::Cell(exact.into()),
                    (None, value) if is_json && !value.is_null() => {
                        Value::Cell(value.exact().into_owned().into())
                    }
                    (None, value) => value,
                };
                records.fields.push((column.name.as_str().into(), value));
            }
            // A repeated field was rescued under its name and a remark.
            let is_hidden =
                |name: &str| is_left_out(self.pipe, name) || mask_of(self.pipe, name).is_some();
            rescued.retain(|name, _| {
                !name.match_indices(" (").any(|(end, _)| is_hidden(&name[..end]))
            });
            records.fields.extend(
                rescued.into_iter().map(|(name, exact)| (name.into(), Value::Cell(exact.into()))),
            );
            records.end(Origin::default(), &[], false);
        }
        self.records(records)
    }

    /// None unless every field has a column of its own, and fits that without a mask.
    fn as_they_are(&self, batch: &RecordBatch) -> Option<Vec<ArrayRef>> {
        let (all, rows) = (self.columns.all(), batch.num_rows());
        let mut arrays = vec![None; all.len()];
        for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            match self.columns.place(field.name()) {
                Place::Column(at) if all[at].mask.is_none() && arrays[at].is_none() => {
                    let is_json = declared(self.pipe, field.name()) == Some(&Declared::Json);
                    arrays[at] =
                        Some(typed::conformed(values, &all[at].column_type).filter(|_| !is_json)?);
                }
                place if place == Place::Nowhere || values.logical_null_count() == rows => {}
                _ => return None,
            }
        }
        let filled = arrays.into_iter().zip(all).map(|(it, column)| {
            it.unwrap_or_else(|| new_null_array(&arrow_type(&column.column_type), rows))
        });
        Some(filled.chain([new_null_array(&DataType::Utf8, rows)]).collect())
    }

    fn say_whence(&self, arrays: &mut [ArrayRef], sources: &[Source<'_>]) {
        let origins = || sources.iter().map(|source| source.0);
        let text = |text: Option<&str>| Arc::new(StringArray::from_iter(origins().map(|_| text)));
        for (name, _) in source_columns(self.pipe) {
            let values: ArrayRef = match (name, self.parcel) {
                ("_partition", _) => {
                    Arc::new(Int32Array::from_iter_values(origins().map(|it| it.partition)))
                }
                ("_row", _) => {
                    Arc::new(Int64Array::from_iter_values(origins().map(|it| it.row as i64)))
                }
                (_, Parcel::Topic(_)) => {
                    Arc::new(Int64Array::from_iter_values(origins().map(|it| it.offset)))
                }
                (_, Parcel::File { name, .. }) => text(Some(name)),
                ("_channel", Parcel::Request { channel, .. }) => text(channel.map(|it| it.0)),
                (_, Parcel::Request { channel, .. }) => Arc::new(Int64Array::from_iter(
                    origins().map(|_| channel.map(|it| it.1 as i64)),
                )),
            };
            if let Some(position) = self.columns.position(name) {
                arrays[position] = values;
            }
        }
    }

    /// For each row, why the table cannot take it, if so.
    fn refusals(&self, built: &Built, sources: &[Source<'_>]) -> Vec<Option<String>> {
        let mut refusals = vec![self.columns.schema().err().cloned(); sources.len()];
        let mut refuse = |row: usize, reason: &dyn Fn() -> String| {
            refusals[row].get_or_insert_with(reason);
        };
        for &row in &built.inexact_keys {
            refuse(row, &|| "its key does not fit the column's type".into());
        }
        let needed = self
            .pipe
            .key
            .iter()
            .map(|name| ("key", name))
            .chain(self.pipe.order_by.iter().map(|name| ("order_by", name)));
        for (option, name) in needed {
            let Some(nulls) = self.columns.position(name).and_then(|it| built.arrays[it].nulls())
            else {
                continue;
            };
            for row in (0..sources.len())
                .filter(|&row| nulls.is_null(row) && (option == "key" || !sources[row].2))
            {
                refuse(row, &|| {
                    format!("it has no usable value for {name:?}, which `{option}` names")
                });
            }
        }
        for row in (0..sources.len()).filter(|&row| self.pipe.key.is_empty() && sources[row].2) {
            refuse(row, &|| "it is a delete, and the pipe has no `key`".into());
        }
        refusals
    }

    fn finish(&mut self, built: Built, sources: &[Source<'_>]) -> Result<()> {
        let (refusals, mut rejected) = (self.refusals(&built, sources), Vec::new());
        for (row, (reason, &(origin, bytes, _))) in refusals.iter().zip(sources).enumerate() {
            let Some(reason) = reason.clone() else { continue };
            let names = self.columns.all().iter().map(|it| it.name.clone()).chain([RESCUED.into()]);
            let record = match bytes.is_empty() || self.pipe.options.shaping.hides_any() {
                true => row_as_json(names, &built.arrays, row)?,
                false => bytes.to_vec(),
            };
            rejected.push(Rejected {
                origin: origin.describe(self.parcel),
                reason,
                record: Some(record),
            });
        }
        self.reject(rejected)?;
        let Ok(schema) = self.columns.schema().cloned() else { return Ok(()) };
        let rows = RecordBatch::try_new(arrow_schema(&schema.columns), built.arrays)?;
        let are_deletes = sources.iter().map(|source| source.2).collect();
        let batch = Batch { schema, rows, are_deletes, unchanged: built.unchanged };
        (self.emit)(Step::Rows(
            batch.filter(&Vec::from_iter(refusals.iter().map(Option::is_none)))?,
        ))
    }

    fn reject(&mut self, rejected: Vec<Rejected>) -> Result<()> {
        if rejected.is_empty() { Ok(()) } else { (self.emit)(Step::Rejected(rejected)) }
    }
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::Unreadable(format!("it has a value that cannot be read: {error}"))
}

/// The rows between two values, which are written as in a record.
pub(crate) fn span(
    pipe: &Pipe,
    column: &Column,
    [from, to]: [Option<&str>; 2],
    includes_end: bool,
) -> Result<Span> {
    let bound = |text: &str| {
        let given = Declared::Plain(column.column_type.clone());
        let mut builder =
            Builder::new(&column.column_type, declared(pipe, &column.name).or(Some(&given)), 1);
        match builder.push(&Value::Cell(text.into())) == Fit::Exact
            && !arrow_type(&column.column_type).is_nested()
        {
            true => Ok(builder.finish()?),
            false => Err(Error::Stopped(format!(
                "the column {:?} cannot be compared with that value",
                column.name
            ))),
        }
    };
    Ok(Span {
        column: column.clone(),
        from: from.map(bound).transpose()?,
        to: to.map(bound).transpose()?,
        includes_end,
    })
}
