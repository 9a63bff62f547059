//! Gives a table other columns without its source: renamed, dropped, added with a constant, or widened.
//!
//! Columns are paired by their origins, which the table stores. So a migration can be staged again on a
//! table that has had it, or an earlier one, as after a crash between the commit and the checkpoint.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use deltalake::arrow::array::{ArrayRef, AsArray, BooleanArray};
use roaring::RoaringBitmap;
use waldelta_model::{Column, Mode, Role, RowKey, TableSchema, added};

use super::reshape::{Conversion, ReshapePlan};
use super::stored::push_dropped;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{DataFile, Donor, FileKind, FileWriter, Files, StagedFile, scan, transplant};
use crate::log::Add;
use crate::rows::{Rows, TextFormat, arrow_type};
use crate::threads::two_at_a_time;

/// The columns that a table is to have. A clone shares the files that have been written for it.
#[derive(Clone)]
pub struct Migration {
    wanted: Arc<TableSchema>,
    fills: BTreeMap<i16, Option<Vec<u8>>>,
    format: TextFormat,
    goes_by_names: bool,
    /// By the path of the file that each replaces.
    prepared: Arc<Mutex<HashMap<String, StagedFile>>>,
}

impl Migration {
    /// Each of the source's columns in `wanted` needs an origin. `fills` has, by its attribute number, the
    /// text that the stored rows get in each column that may be new.
    pub fn new(
        wanted: Arc<TableSchema>,
        fills: BTreeMap<i16, Option<Vec<u8>>>,
        format: TextFormat,
    ) -> Self {
        Self { wanted, fills, format, goes_by_names: false, prepared: Arc::default() }
    }

    /// For a table whose columns may be numbered anew after a crash. A stored column continues under its name
    /// and type, and any other is NULL in the stored rows.
    pub fn by_names(self) -> Self {
        Self { goes_by_names: true, ..self }
    }

    fn is_same(&self, old: &Column, new: &Column) -> bool {
        old.role == new.role
            && match old.origin.filter(|_| old.role == Role::Source) {
                Some(_) if self.goes_by_names => {
                    (&old.source_name, &old.column_type) == (&new.source_name, &new.column_type)
                }
                Some(origin) => Some(origin) == new.origin,
                None => old.name == new.name,
            }
    }

    pub(crate) fn wanted(&self) -> &Arc<TableSchema> {
        &self.wanted
    }

    fn prepared(&self) -> MutexGuard<'_, HashMap<String, StagedFile>> {
        self.prepared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fill(&self, column: &Column) -> Option<Option<&[u8]>> {
        self.fills
            .get(&column.origin?.attnum)
            .map(Option::as_deref)
            .or(self.goes_by_names.then_some(None))
    }

    /// All the columns that a table with `stored` has afterwards. A table that retains rows keeps the
    /// dropped ones, under another name if theirs is taken.
    pub fn schema_after(&self, stored: &TableSchema) -> Result<Arc<TableSchema>, WriterError> {
        Ok(self.pair(stored)?.0)
    }

    /// Also returns, for each of those columns, the position of the stored one that it continues.
    fn pair(
        &self,
        stored: &TableSchema,
    ) -> Result<(Arc<TableSchema>, Vec<Option<usize>>), WriterError> {
        let altered = |column: &Column, what: &str| {
            Err(WriterError::Altered { reason: format!("its column {:?} {what}", column.name) })
        };
        let mut schema = (*self.wanted).clone();
        let partitions = |it: &TableSchema| {
            Vec::from_iter(it.layout.partition_by.iter().map(|it| it.name.clone()))
        };
        if partitions(stored) != partitions(&schema) {
            return Err(WriterError::Altered {
                reason: "a partition column has another name now".into(),
            });
        }
        let source = |new| stored.columns.iter().position(|old| self.is_same(old, new));
        let mut sources = Vec::from_iter(self.wanted.columns.iter().map(source));
        for (new, source) in schema.columns.iter_mut().zip(&sources) {
            match (source.map(|position| &stored.columns[position]), self.fill(new)) {
                (Some(old), _) if old.mask == new.mask => {
                    new.earlier_forms.clone_from(&old.earlier_forms)
                }
                (None, Some(None)) if stored.mode.retains() => {
                    new.earlier_forms.insert(Column::ABSENT.into());
                }
                (None, Some(_)) => {}
                _ => return altered(new, "is not as it was written"),
            }
        }
        let mut gone =
            Vec::from_iter((0..stored.columns.len()).filter(|&it| !sources.contains(&Some(it))));
        gone.sort_by_key(|&position| stored.columns[position].role != Role::Dropped);
        for position in gone {
            let old = &stored.columns[position];
            let is_replaced = |new: &Column| new.name == old.name && self.fill(new).is_some();
            if old.origin.is_none() && old.role != Role::Dropped {
                return altered(old, "is not the source's");
            } else if schema.mode == Mode::Append && schema.columns.iter().any(is_replaced) {
                return altered(old, "was dropped, and a new one continues it");
            } else if schema.mode.retains() {
                let mut dropped = Column { role: Role::Dropped, ..old.clone() };
                // Masking or erasing a renamed column must also cover the dropped ones whose name it took.
                let successor = stored
                    .source_columns()
                    .iter()
                    .find(|it| Some(&it.source_name) == old.former_name.as_ref());
                if let Some(new) = successor
                    .and_then(|it| self.wanted.columns.iter().find(|new| self.is_same(it, new)))
                {
                    dropped.former_name = Some(new.source_name.clone());
                }
                push_dropped(&mut schema, dropped);
                sources.push(Some(position));
            }
        }
        Ok((schema.into(), sources))
    }

    /// `stale` are the names, in lower case, of columns that files may have though the table does not.
    pub(crate) fn plan(
        &self,
        stored: &TableSchema,
        stale: &BTreeSet<String>,
    ) -> Result<MigrationPlan, WriterError> {
        let ((schema, sources), old) = (self.pair(stored)?, &stored.columns);
        let source = |(position, new): (Option<usize>, &Column)| {
            let position = position?;
            let is_alike = arrow_type(&old[position].column_type) == arrow_type(&new.column_type);
            Some((position, if is_alike { Conversion::None } else { Conversion::Cast }))
        };
        let sources = Vec::from_iter(sources.into_iter().zip(&schema.columns).map(source));
        let is_left = |position: &usize| sources.iter().flatten().all(|(from, _)| from != position);
        let left = BTreeSet::from_iter(
            (0..old.len()).filter(is_left).map(|it| old[it].name.to_lowercase()),
        );
        let (mut fills, mut rewrites) = (BTreeMap::new(), false);
        for (position, (new, source)) in schema.columns.iter().zip(&sources).enumerate() {
            let name = new.name.to_lowercase();
            rewrites |= match (source, self.fill(new).flatten()) {
                (Some((from, conversion)), _) => {
                    old[*from].name != new.name || *conversion != Conversion::None
                }
                (None, Some(text)) => {
                    let (value, lossy) = (self.format.parse)(&new.column_type, &[Some(text)])?;
                    let exact = lossy.first().map(|_| String::from_utf8_lossy(text).into_owned());
                    fills.insert(position, Fill { value, exact });
                    true
                }
                (None, None) => stale.contains(&name) || left.contains(&name),
            };
        }
        // The change feed must take a dropped column's values back.
        rewrites |= !left.is_empty() && schema.layout.change_feed;
        // A whole row's key has each column at its place.
        let has_stayed = |place: usize| {
            place < schema.source_columns().len()
                && sources[place].as_ref().is_some_and(|it| it.0 == place)
        };
        rewrites |=
            schema.key == RowKey::WholeRow && !(0..stored.source_columns().len()).all(has_stayed);
        let reshape = ReshapePlan::without_masks(old.clone(), schema, sources);
        Ok(MigrationPlan { migration: self.clone(), reshape, fills, left, rewrites })
    }
}

/// What the stored rows get in a new column.
struct Fill {
    value: ArrayRef,
    /// Its text, if the column cannot hold it exactly.
    exact: Option<String>,
}

pub(crate) struct MigrationPlan {
    migration: Migration,
    reshape: ReshapePlan,
    /// By the column's position.
    fills: BTreeMap<usize, Fill>,
    /// The names, in lower case, of the columns that leave the table.
    pub(crate) left: BTreeSet<String>,
    /// Whether every file must be written again.
    pub(crate) rewrites: bool,
}

impl MigrationPlan {
    pub(crate) fn schema(&self) -> &Arc<TableSchema> {
        &self.reshape.schema
    }

    /// For each row, whether it is an entry of a changelog that has no values but for its key.
    fn valueless(&self, rows: &Rows) -> BooleanArray {
        let schema = self.schema();
        let operations =
            rows.0.column_by_name(added::OP).filter(|_| schema.mode == Mode::Changelog);
        let is_valueless =
            |op: &str| op == "truncate" || op == "delete" && schema.key != RowKey::WholeRow;
        match operations.and_then(|operations| operations.as_string_opt::<i32>()) {
            Some(operations) => BooleanArray::from_unary(operations, is_valueless),
            None => vec![false; rows.len()].into(),
        }
    }

    /// Writes the file's replacement, unless that is there already or its rows must be decoded for it.
    pub(crate) fn prepare(&self, destination: &Destination, add: &Add) -> Result<(), WriterError> {
        let ReshapePlan { old, schema, sources, .. } = &self.reshape;
        if self.migration.prepared().contains_key(&add.path)
            || sources.iter().flatten().any(|(_, conversion)| *conversion != Conversion::None)
            || self.fills.values().any(|fill| fill.exact.is_some())
        {
            return Ok(());
        }
        let operation = old.iter().find(|it| it.role == Role::Added && it.name == added::OP);
        let nulls = match operation.filter(|_| !self.fills.is_empty()).map(std::slice::from_ref) {
            Some(column) => {
                scan::select(destination, add, column, |rows| Ok(self.valueless(rows)))?
            }
            None => RoaringBitmap::new(),
        };
        let donor = |(position, source): (usize, &Option<(usize, Conversion)>)| {
            match (source, self.fills.get(&position)) {
                (Some((from, _)), _) => Donor::Column(old[*from].name.clone()),
                (None, Some(fill)) => Donor::Constant(fill.value.clone(), nulls.clone()),
                // No column has an empty name.
                (None, None) => Donor::Column(String::new()),
            }
        };
        let donors = Vec::from_iter(sources.iter().enumerate().map(donor));
        if let Some(file) = transplant(destination, add, schema, &donors)? {
            self.migration.prepared().insert(add.path.clone(), file);
        }
        Ok(())
    }

    /// Replaces every file. Returns how many more values it had to rescue.
    pub(crate) fn rewrite(
        &self,
        destination: &Destination,
        files: &mut Files,
    ) -> Result<u64, WriterError> {
        files.load_vectors()?;
        files.remove_where(|file| file.live_rows() == 0);
        let adds = Vec::from_iter(files.live.iter().map(|file| &file.add));
        two_at_a_time(adds, |add| self.prepare(destination, add))?;
        let mut prepared = std::mem::take(&mut *self.migration.prepared());
        let (mut replacements, mut rescued) = (Vec::new(), 0);
        for file in &files.live {
            match prepared.remove(&file.add.path) {
                Some(new) if new.rows != file.rows => return Err(file.add.miscount()),
                Some(new) => {
                    let run = file.run().filter(|_| self.schema().key != RowKey::WholeRow);
                    replacements.push(StagedFile { run, deleted: file.deleted.clone(), ..new })
                }
                None => replacements.extend(self.decode(destination, file, &mut rescued)?),
            }
        }
        files.remove_where(|_| true);
        files.extend(replacements);
        Ok(rescued)
    }

    fn decode(
        &self,
        destination: &Destination,
        file: &DataFile,
        rescued: &mut u64,
    ) -> Result<Vec<StagedFile>, WriterError> {
        let mut output = FileWriter::of_kind(destination, self.schema(), FileKind::of(&file.add));
        file.view().read_live(destination, &self.reshape.old, |rows| {
            let mut rows = self.reshape.convert(&rows, self.migration.format, rescued)?;
            let valueless = self.valueless(&rows);
            for (&position, Fill { value, exact }) in &self.fills {
                rows = rows.filled(position, value, exact.as_deref(), &valueless)?;
                *rescued += exact.as_ref().map_or(0, |_| valueless.false_count() as u64);
            }
            output.write(&rows)
        })?;
        output.finish()
    }
}
