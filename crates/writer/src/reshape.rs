//! Rewrites the rows that a table retains, for new columns, types, masks or partitions.
//!
//! A value that changes its type or mask goes back through Postgres's text, and then the way that a
//! new value goes. So an old row ends up as the same row would if it arrived now.

use std::sync::Arc;

use deltalake::arrow::array::{Array, ArrayRef, RecordBatch, StringArray, new_null_array};
use waldelta_model::{Column, ColumnType, Origin, RESCUED, Role, TableSchema};

use crate::files::Files;
use crate::log::Definition;
use crate::rows::{Rescued, arrow_schema, rescued_to_json};
use crate::values::{ColumnBuilder, Fit, arrow_type, text};
use crate::{Destination, FileWriter, Rows, WriterError, scan};

type Hash = Box<dyn Fn(&[u8]) -> [u8; 64] + Send>;

/// What the new options hide.
#[derive(Default)]
pub struct Reshaping {
    /// The source's columns that the target is not to have.
    pub left_out: Vec<(Origin, String)>,
    pub hash: Option<Hash>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Conversion {
    None,
    Cast,
    Hash,
    Blank,
}

pub(crate) struct Plan {
    old: Vec<Column>,
    /// With the dropped columns.
    pub(crate) schema: Arc<TableSchema>,
    /// For each new column, the old one that it continues.
    sources: Vec<Option<(usize, Conversion)>>,
    hash: Option<Hash>,
    keeps_files: bool,
}

/// Whether Delta would take `name` for one that the table has.
pub(crate) fn is_taken(schema: &TableSchema, name: &str) -> bool {
    let names =
        schema.columns.iter().cloned().chain(schema.derived_columns()).map(|column| column.name);
    names.chain([RESCUED.to_owned()]).any(|taken| taken.to_lowercase() == name.to_lowercase())
}

/// For each of `new`, its position in `old`: by origin, and else by name.
fn pair(old: &[Column], new: &[Column]) -> Vec<Option<usize>> {
    let by_origin =
        |new: &Column| old.iter().position(|old| old.origin.is_some() && old.origin == new.origin);
    let mut sources: Vec<_> = new.iter().map(by_origin).collect();
    for (position, new) in new.iter().enumerate() {
        let is_namesake = |old: &Column| {
            old.source_name == new.source_name
                && (old.role == Role::Added) == (new.role == Role::Added)
        };
        let by_name = (0..old.len()).find(|&n| is_namesake(&old[n]) && !sources.contains(&Some(n)));
        sources[position] = sources[position].or(by_name);
    }
    sources
}

impl Plan {
    /// Origins from before a gap mean nothing: the source may be another cluster now.
    pub(crate) fn new(
        before: &Definition,
        origins_hold: bool,
        wanted: &TableSchema,
        reshaping: Reshaping,
    ) -> Result<Self, WriterError> {
        let mut old = before.own_columns()?;
        old.iter_mut().for_each(|column| column.origin = column.origin.filter(|_| origins_hold));
        let left_out = reshaping.left_out.iter().map(|(origin, name)| Column {
            origin: Some(*origin),
            ..Column::new(name, ColumnType::String)
        });
        let mut sources =
            pair(&old, &Vec::from_iter(wanted.columns.iter().cloned().chain(left_out)));
        let (mut schema, hidden) = (wanted.clone(), sources.split_off(wanted.columns.len()));
        for (position, column) in old.iter().enumerate() {
            if column.role != Role::Added
                && !sources.contains(&Some(position))
                && !hidden.contains(&Some(position))
            {
                let mut dropped = Column { role: Role::Dropped, ..column.clone() };
                while is_taken(&schema, &dropped.name) {
                    dropped.name += "_dropped";
                    dropped.source_name = dropped.name.clone();
                }
                schema.columns.push(dropped);
                sources.push(Some(position));
            }
        }

        let partitions = &before.metadata.partition_columns;
        let conversion = |(source, new): (Option<usize>, &Column)| {
            let old = &old[source?];
            let is_alike = arrow_type(&old.column_type) == arrow_type(&new.column_type)
                && partitions.contains(&old.name)
                    == schema.layout.partition_by.iter().any(|p| p.name == new.name);
            // A hash under an earlier key cannot be made anew, and hides as well as before.
            let conversion = match new.mask.as_deref() {
                Some("null") if old.mask != new.mask => Conversion::Blank,
                Some(_) if old.mask.is_none() => Conversion::Hash,
                _ if is_alike => Conversion::None,
                _ => Conversion::Cast,
            };
            Some((source?, conversion))
        };
        let sources: Vec<_> = sources.into_iter().zip(&schema.columns).map(conversion).collect();
        let stays = |(position, column): (usize, &Column)| {
            let mut continued = sources.iter().zip(&schema.columns);
            continued.any(|(source, new)| {
                *source == Some((position, Conversion::None)) && new.name == column.name
            })
        };
        let keeps_files = old.iter().enumerate().all(stays)
            && partitions.iter().eq(schema.layout.partition_by.iter().map(|p| &p.name))
            && (before.is_copy_on_write() || !schema.layout.copy_on_write);
        Ok(Self { old, schema: schema.into(), sources, hash: reshaping.hash, keeps_files })
    }

    /// Returns whether the files had to be rewritten.
    pub(crate) fn apply(
        &self,
        destination: &Destination,
        files: &mut Files,
    ) -> Result<bool, WriterError> {
        if self.keeps_files {
            return Ok(false);
        }
        let mut output = FileWriter::new(destination, &self.schema);
        for file in files.views()? {
            let mut seen = file.deleted.len();
            scan::read_live_rows(destination, &file.add, &file.deleted, &self.old, |rows| {
                seen += rows.len() as u64;
                output.write(&self.convert(&rows)?)
            })?;
            if seen != u64::from(file.rows) {
                return Err(WriterError::miscount(&file.add));
            }
        }
        files.remove_where(|_| true);
        files.extend(output.finish()?);
        Ok(true)
    }

    fn convert(&self, rows: &Rows) -> Result<Rows, WriterError> {
        let before: Vec<Rescued> = (0..rows.len()).map(|row| rows.rescued(row)).collect();
        // What was rescued for no column stays, unless a column now has its name.
        let is_stray =
            |name: &String| self.old.iter().chain(&self.schema.columns).all(|c| c.name != *name);
        let strays = |rescued: &Rescued| {
            rescued.clone().into_iter().filter(|(name, _)| is_stray(name)).collect()
        };
        let mut after: Vec<Rescued> = before.iter().map(strays).collect();
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (new, source) in self.schema.columns.iter().zip(&self.sources) {
            let exact = |source: usize| {
                before.iter().map(move |rescued| rescued.get(&self.old[source].name))
            };
            columns.push(match *source {
                None | Some((_, Conversion::Blank)) => {
                    new_null_array(&arrow_type(&new.column_type), rows.len())
                }
                Some((source, Conversion::None)) => {
                    for (text, rescued) in exact(source).zip(&mut after) {
                        rescued.extend(text.map(|text| (new.name.clone(), text.clone())));
                    }
                    rows.0.column(source).clone()
                }
                Some((source, conversion)) => self.through_text(
                    rows.0.column(source),
                    exact(source),
                    conversion,
                    new,
                    &mut after,
                )?,
            });
        }
        columns.push(Arc::new(after.iter().map(rescued_to_json).collect::<StringArray>()));
        Ok(Rows(RecordBatch::try_new(arrow_schema(&self.schema.columns), columns)?))
    }

    fn through_text<'a>(
        &self,
        values: &ArrayRef,
        exact: impl Iterator<Item = Option<&'a String>>,
        conversion: Conversion,
        new: &Column,
        rescued: &mut [Rescued],
    ) -> Result<ArrayRef, WriterError> {
        let mut builder = ColumnBuilder::new(&match new.column_type {
            ColumnType::Money { scale } => ColumnType::Decimal { precision: 19, scale },
            ref other => other.clone(),
        });
        let mut written = Vec::new();
        for (row, exact) in exact.enumerate() {
            written.clear();
            match exact {
                Some(exact) => written.extend(exact.as_bytes()),
                None if values.is_valid(row) => text::write(values, row, &mut written)?,
                None => {
                    builder.push_null();
                    continue;
                }
            }
            if conversion == Conversion::Hash {
                written = self.hash.as_ref().ok_or(WriterError::Abandoned)?(&written).to_vec();
            }
            if builder.push(&written) == Fit::Lossy {
                rescued[row]
                    .insert(new.name.clone(), String::from_utf8_lossy(&written).into_owned());
            }
        }
        Ok(builder.finish()?)
    }
}
