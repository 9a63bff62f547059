//! Reads the columns of one scan at one version: whole files from Parquet, and single rows from the cache.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, RecordBatch, StringArray, UInt32Array,
};
use datafusion::arrow::datatypes::{Int64Type, UInt32Type};
use waldelta_model::{Column, ColumnType, RESCUED};
use waldelta_writer::{LiveFile, Version, WriterError};

use super::cache::{Cache, Entry};
use super::conversion::load;
use super::index::{KeySet, index_keys};
use crate::error::{Error, Result};
use crate::plan::{Input, Scan};
use crate::values::{Batch, Scalar, Var};

const ROWS_TO_INDEX_AT_ONCE: u32 = 1 << 16;

#[derive(Clone)]
pub(crate) struct Reader {
    pub(crate) version: Arc<Version>,
    table: String,
    pub(crate) vars: Vec<Var>,
    /// One for each of `vars`, and then `_rescued` if it must be checked.
    columns: Vec<Column>,
    /// Whether a row whose true value is in `_rescued` is an error. A query that reads that column deals with it.
    refuses_rescued: bool,
}

/// Carries an error of ours through the writer's callback.
fn with_callback(
    read: impl FnOnce(&mut dyn FnMut(RecordBatch) -> Result<(), WriterError>) -> Result<(), WriterError>,
    mut consume: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let mut failure = None;
    let result = read(&mut |batch| {
        consume(batch).map_err(|error| failure = Some(error)).map_err(|()| WriterError::Abandoned)
    });
    failure.map_or(result.map_err(Error::from), Err)
}

impl Reader {
    pub(crate) fn new(scan: &Scan, version: Arc<Version>) -> Result<Self> {
        let table = match &scan.input {
            Input::Table(target) => target.to_string(),
            Input::State(_) => "a hidden table".into(),
        };
        let (stored, rescued) = (version.columns()?, Column::new(RESCUED, ColumnType::String));
        let find = |(name, _): &(String, Var)| {
            let found = stored.iter().chain([&rescued]).find(|column| column.name == *name);
            found.cloned().ok_or_else(|| {
                Error::sql(format!("{table} has no column {name:?} at version {}", version.number))
            })
        };
        let mut columns = scan.columns.iter().map(find).collect::<Result<Vec<_>>>()?;
        let refuses_rescued = !columns.contains(&rescued);
        columns.extend(version.has_rescued().then_some(rescued));
        Ok(Self {
            vars: scan.columns.iter().map(|(_, var)| var.clone()).collect(),
            version,
            table,
            columns,
            refuses_rescued,
        })
    }

    /// Gives empty strings back to partition columns, and refuses any other value that the lake lacks.
    fn restore(&self, arrays: &mut [ArrayRef]) -> Result<()> {
        let Some(rescued) =
            arrays.get(self.vars.len()).filter(|it| it.null_count() < it.len()).cloned()
        else {
            return Ok(());
        };
        let by_row = rescued.as_string::<i32>().iter().map(|json| serde_json::from_str(json?).ok());
        let by_row: Vec<Option<BTreeMap<String, String>>> = by_row.collect();
        for (array, column) in arrays.iter_mut().zip(&self.columns[..self.vars.len()]) {
            let true_value =
                |row: usize| by_row[row].as_ref()?.get(&column.name).map(String::as_str);
            let mut all = (0..by_row.len()).filter_map(true_value).peekable();
            match array.as_string_opt::<i32>() {
                _ if all.peek().is_none() => {}
                Some(texts) if all.all(str::is_empty) => {
                    *array = Arc::new(StringArray::from_iter(
                        texts.iter().enumerate().map(|(row, text)| true_value(row).or(text)),
                    ));
                }
                _ if self.refuses_rescued => {
                    return Err(Error::data(format!(
                        "column {:?} of {} has a value that its type cannot hold, such as NaN or too many digits, and that is in \
                         _rescued. Mend it in the source, give the column a wider type, or use _rescued in the SQL to take the column as it is stored",
                        column.source_name, self.table
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn convert(&self, mut arrays: Vec<ArrayRef>, rows: usize) -> Result<Batch> {
        self.restore(&mut arrays)?;
        let convert =
            |((array, var), column): ((&ArrayRef, &Var), &Column)| match load(array, &var.ty) {
                Err(Error::Data(reason)) => Err(Error::data(format!(
                    "column {:?} of {}: {reason}",
                    column.source_name, self.table
                ))),
                loaded => loaded,
            };
        let arrays = arrays
            .iter()
            .zip(&self.vars)
            .zip(&self.columns)
            .map(convert)
            .collect::<Result<Vec<_>>>()?;
        Ok(Batch::of(&self.vars, arrays, rows))
    }

    /// Reads these of the scan's columns from Parquet.
    fn read(
        &self,
        file: &LiveFile,
        wanted: &[&Column],
        skips_deleted: bool,
        mut consume: impl FnMut(Vec<ArrayRef>, usize) -> Result<()>,
    ) -> Result<()> {
        let own = Vec::from_iter(
            wanted.iter().filter(|column| column.name != RESCUED).map(|&column| column.clone()),
        );
        with_callback(
            |callback| self.version.read(file, &own, skips_deleted, callback),
            |batch| {
                consume(
                    wanted
                        .iter()
                        .filter_map(|it| batch.column_by_name(&it.name).cloned())
                        .collect(),
                    batch.num_rows(),
                )
            },
        )
    }

    /// All live rows of a file, without the cache.
    pub(crate) fn scan(
        &self,
        file: &LiveFile,
        mut consume: impl FnMut(Batch) -> Result<()>,
    ) -> Result<()> {
        self.read(file, &Vec::from_iter(&self.columns), true, |arrays, rows| {
            consume(self.convert(arrays, rows)?)
        })
    }

    /// One entry for each column. Those that are missing are made in one pass over the file.
    fn entries(&self, file: &LiveFile, cache: &Cache) -> Result<Vec<Arc<Entry>>> {
        let path = |column: &Column| {
            cache.path(
                self.version.table_id(),
                &format!("{} {:?} {:?}", file.path(), column.name, column.column_type),
            )
        };
        let mut entries =
            Vec::from_iter(self.columns.iter().map(|column| cache.get(&path(column))));
        let missing = Vec::from_iter(
            self.columns
                .iter()
                .zip(&entries)
                .filter(|(_, entry)| entry.is_none())
                .map(|(column, _)| column),
        );
        if !missing.is_empty() {
            let mut new = Vec::from_iter(missing.iter().map(|column| cache.create(path(column))));
            self.read(file, &missing, false, |arrays, _| {
                let chunk =
                    |array| RecordBatch::try_from_iter_with_nullable([("values", array, true)]);
                new.iter_mut().zip(arrays).try_for_each(|(entry, array)| entry.push(chunk(array)?))
            })?;
            for (entry, new) in entries.iter_mut().filter(|entry| entry.is_none()).zip(new) {
                *entry = Some(new.finish()?);
            }
        }
        Ok(entries.into_iter().flatten().collect())
    }

    /// These rows of a file, deleted or not. With no rows, it only fills the cache.
    pub(crate) fn take(&self, file: &LiveFile, rows: &[u32], cache: &Cache) -> Result<Batch> {
        let arrays = self
            .entries(file, cache)?
            .iter()
            .map(|entry| entry.take(rows))
            .collect::<Result<_>>()?;
        self.convert(arrays, rows.len())
    }

    /// The same scan with only the columns of `key`, numbered in a way that all queries share.
    fn for_key(&self, key: &[Scalar]) -> (Self, Vec<Scalar>) {
        let used = (0..self.vars.len())
            .filter(|&at| key.iter().any(|it| it.ids().contains(&self.vars[at].id)));
        let mut used = Vec::from_iter(used);
        used.sort_by_key(|&at| &self.columns[at].name);
        let vars = Vec::from_iter(
            used.iter().zip(0..).map(|(&at, id)| Var { id, ty: self.vars[at].ty.clone() }),
        );
        let renumbered = Vec::from_iter(
            used.iter().zip(&vars).map(|(&at, var)| (self.vars[at].clone(), var.scalar())),
        );
        let columns = used
            .into_iter()
            .chain(self.vars.len()..self.columns.len())
            .map(|at| self.columns[at].clone())
            .collect();
        let reader = Self { vars, columns, refuses_rescued: false, ..self.clone() };
        (reader, key.iter().map(|it| it.substitute(&renumbered)).collect())
    }

    fn build_index(&self, file: &LiveFile, key: &[Scalar], cache: &Cache) -> Result<RecordBatch> {
        let mut entries = Vec::with_capacity(file.rows as usize);
        for start in (0..file.rows).step_by(ROWS_TO_INDEX_AT_ONCE as usize) {
            let rows =
                Vec::from_iter(start..file.rows.min(start.saturating_add(ROWS_TO_INDEX_AT_ONCE)));
            let batch = self.take(file, &rows, cache)?;
            let values = key.iter().map(|it| it.array(&batch)).collect::<Result<Vec<_>>>()?;
            entries.extend(index_keys(&values)?.into_iter().zip(rows));
        }
        entries.sort_unstable();
        let (keys, rows): (Vec<i64>, Vec<u32>) = entries.into_iter().unzip();
        let columns: [(_, ArrayRef); 2] =
            [("key", Arc::new(Int64Array::from(keys))), ("row", Arc::new(UInt32Array::from(rows)))];
        Ok(RecordBatch::try_from_iter(columns)?)
    }

    /// For each file, its live rows at which the expressions of `key` have a wanted key.
    pub(crate) fn find(
        &self,
        key: &[Scalar],
        wanted: &KeySet,
        cache: &Cache,
    ) -> Result<Vec<(&LiveFile, Vec<u32>)>> {
        let (reader, key) = self.for_key(key);
        let (name, mut found) = (
            format!(
                "{key:?} {:?}",
                Vec::from_iter(reader.columns.iter().take(reader.vars.len()).map(|it| &it.name))
            ),
            Vec::new(),
        );
        for file in self.version.files().filter(|file| file.rows > 0) {
            let path = cache.path(self.version.table_id(), &format!("{} {name}", file.path()));
            let index = match cache.get(&path) {
                Some(index) => index,
                None => {
                    let mut index = cache.create(path);
                    index.push(reader.build_index(file, &key, cache)?)?;
                    index.finish()?
                }
            };
            let (keys, rows) = (
                index.chunks[0].column(0).as_primitive::<Int64Type>(),
                index.chunks[0].column(1).as_primitive::<UInt32Type>(),
            );
            let mut rows = Vec::from_iter(
                wanted.positions(keys.values()).into_iter().map(|at| rows.value(at)),
            );
            rows.sort_unstable();
            rows.retain(|&row| !file.deleted.contains(row));
            found.extend((!rows.is_empty()).then_some((file, rows)));
        }
        Ok(found)
    }
}
