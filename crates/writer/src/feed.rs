//! Writes a commit's Change Data Feed, as the Delta protocol's "Change Data Files" defines it.
//!
//! The feed is the difference between the committed table and the staged one, not a copy of the
//! changes that led there. So each key has at most one old and one new row in a commit, however many
//! transactions and spills it took, and a rebuild is shown like any other commit.

use std::sync::{Arc, Mutex};

use deltalake::arrow::array::{RecordBatch, StringArray, UInt32Array, new_null_array};
use deltalake::arrow::compute::take_record_batch;
use roaring::RoaringBitmap;
use waldelta_model::{Column, ColumnType, Mode, RowKey, TableSchema};

use crate::data_file::FileKind;
use crate::files::{Files, RowAddress};
use crate::fold::Folded;
use crate::key::KeyDeriver;
use crate::log::{Add, Definition};
use crate::rows::arrow_schema;
use crate::threads::{side_by_side, two_at_a_time};
use crate::values::arrow_type;
use crate::{Destination, FileWriter, Rows, StagedFile, WriterError, scan};

pub(crate) const CHANGE_TYPE: &str = "_change_type";
/// So many old rows get a file of their own, which is encoded while that of the new ones is.
const WORTH_A_FILE: usize = 8192;

/// Committed rows that were ended, as the source sent them under identity FULL.
pub(crate) struct SentRows(Rows);

impl SentRows {
    pub(crate) fn new(
        old_rows: &Rows,
        folded: &Folded,
        addresses: &[Option<RowAddress>],
        files: &Files,
    ) -> Result<Self, WriterError> {
        let is_committed = |address: RowAddress| !files.live[address.file as usize].is_staged();
        let ended = folded
            .ended_as
            .iter()
            .zip(addresses)
            .filter(|(_, address)| address.is_some_and(is_committed));
        let positions: UInt32Array = ended.filter_map(|(&position, _)| position).collect();
        Ok(Self(Rows(take_record_batch(&old_rows.0, &positions)?)))
    }
}

pub(crate) struct Feed<'a> {
    pub(crate) destination: &'a Destination,
    pub(crate) schema: &'a TableSchema,
    /// The table as last committed.
    pub(crate) before: &'a Definition,
    pub(crate) files: &'a Files,
}

fn hides_more(old: &Column, new: &Column) -> bool {
    let is_hash =
        |column: &Column| column.mask.as_ref().is_some_and(|mask| mask.starts_with("hash"));
    new.mask.is_some() && old.mask != new.mask && !(is_hash(old) && is_hash(new))
}

impl Feed<'_> {
    /// The committed rows that are going, by file.
    fn ended(&self) -> Vec<(&Add, RoaringBitmap)> {
        let removed = self
            .files
            .removed
            .iter()
            .filter(|file| !file.is_staged())
            .map(|file| (&file.add, file.view().live() | &file.ended));
        let kept = self
            .files
            .live
            .iter()
            .filter(|file| !file.is_staged())
            .map(|file| (&file.add, file.ended.clone()));
        removed.chain(kept).filter(|(_, rows)| !rows.is_empty()).collect()
    }

    fn old_rows_have_keys(&self) -> Result<bool, WriterError> {
        let (before, RowKey::Unique(key)) = (self.before.columns()?, &self.schema.key) else {
            return Ok(true);
        };
        let is_shown =
            |new: &Column| before.iter().any(|old| old.name == new.name && !hides_more(old, new));
        Ok(key.iter().all(|&column| is_shown(&self.schema.columns[column])))
    }

    /// Writes nothing for a commit that only adds rows: readers take its files as they are. Nor for
    /// a rebuild whose old rows could not be named: no feed is better than one that misleads.
    pub(crate) fn write(&self, sent: Option<SentRows>) -> Result<Vec<StagedFile>, WriterError> {
        let ended = self.ended();
        if ended.is_empty() || !self.old_rows_have_keys()? {
            return Ok(Vec::new());
        }
        let (mut output, mut paired) =
            (self.output(), vec![RoaringBitmap::new(); self.files.live.len()]);
        let count: u64 = ended.iter().map(|(_, rows)| rows.len()).sum();
        match sent.filter(|SentRows(rows)| rows.len() as u64 == count) {
            Some(SentRows(rows)) if rows.len() >= WORTH_A_FILE => {
                let (rows, mut own) = (self.label_old(rows, &mut paired)?, self.output());
                let (old, new) = side_by_side(
                    move || own.write(&rows).and_then(|()| own.finish()),
                    || self.write_new(&paired, output),
                );
                return Ok(old?.into_iter().chain(new?).collect());
            }
            Some(SentRows(rows)) => output.write(&self.label_old(rows, &mut paired)?)?,
            None => {
                let shared = Mutex::new((&mut output, &mut paired));
                let write = |rows| {
                    let (output, paired) =
                        &mut *shared.lock().map_err(|_| WriterError::Abandoned)?;
                    output.write(&self.label_old(rows, paired)?)
                };
                two_at_a_time(ended, |(add, rows)| self.read_old(add, &rows, write))?
            }
        }
        self.write_new(&paired, output)
    }

    fn output(&self) -> FileWriter {
        FileWriter::of_kind(self.destination, self.schema, FileKind::Changes)
    }

    fn label(&self, rows: Rows, labels: StringArray) -> Result<Rows, WriterError> {
        let label = [Column::new(CHANGE_TYPE, ColumnType::String)];
        let (schema, mut columns) =
            (arrow_schema(&[&self.schema.columns[..], &label].concat()), rows.0.columns().to_vec());
        columns.insert(columns.len() - 1, Arc::new(labels));
        Ok(Rows(RecordBatch::try_new(schema, columns)?))
    }

    /// Adds the staged rows that replace these to `paired`, by file.
    fn label_old(&self, rows: Rows, paired: &mut [RoaringBitmap]) -> Result<Rows, WriterError> {
        // In a history, a key has many rows.
        let has_updates = self.schema.key != RowKey::WholeRow
            && matches!(self.schema.mode, Mode::Mirror | Mode::SoftDelete);
        let keys = KeyDeriver::new(self.schema, self.destination.owner.pipeline);
        // After a rebuild that changed the key's columns, old rows may have none.
        let keys = has_updates.then(|| keys.of_rows(&rows).ok()).flatten();
        let is_update =
            keys.map_or_else(|| vec![false; rows.len()], |keys| self.files.pair(&keys, paired));
        let label = |is_update| Some(if is_update { "update_preimage" } else { "delete" });
        self.label(rows, is_update.into_iter().map(label).collect())
    }

    fn write_new(
        &self,
        paired: &[RoaringBitmap],
        mut output: FileWriter,
    ) -> Result<Vec<StagedFile>, WriterError> {
        for (file, paired) in
            self.files.live.iter().zip(paired).filter(|(file, _)| file.is_staged())
        {
            let mut live = (0..file.rows).filter(|&row| !file.deleted.contains(row));
            let label =
                |row| Some(if paired.contains(row) { "update_postimage" } else { "insert" });
            let write = |rows: Rows| {
                let labels = Vec::from_iter(live.by_ref().take(rows.len()).map(label));
                output.write(&self.label(rows, labels.into())?)
            };
            scan::read_live_rows(
                self.destination,
                &file.add,
                &file.deleted,
                &self.schema.columns,
                write,
            )?;
        }
        output.finish()
    }

    /// In the new columns. One that is newly masked is NULL, and so is `_rescued` after any
    /// such change: the text that they hold must not be written again.
    fn read_old(
        &self,
        add: &Add,
        rows: &RoaringBitmap,
        mut consume: impl FnMut(Rows) -> Result<(), WriterError>,
    ) -> Result<(), WriterError> {
        let (before, now) = (self.before.columns()?, &self.schema.columns);
        let is_remasked =
            |new: &Column| before.iter().any(|old| old.name == new.name && hides_more(old, new));
        let is_derived =
            |old: &Column| self.schema.derived_columns().any(|derived| derived.name == old.name);
        let is_kept = |old: &Column| {
            is_derived(old) || now.iter().any(|new| new.name == old.name && !is_remasked(new))
        };
        let keeps_rescued = before.iter().all(is_kept);
        scan::read_old_file(self.destination, add, now, &Vec::from_iter(rows), |rows| {
            let mut columns = rows.0.columns().to_vec();
            for (position, column) in
                now.iter().enumerate().filter(|(_, column)| is_remasked(column))
            {
                columns[position] = new_null_array(&arrow_type(&column.column_type), rows.len());
            }
            if !keeps_rescued {
                columns[now.len()] = Arc::new(StringArray::new_null(rows.len()));
            }
            consume(Rows(RecordBatch::try_new(rows.0.schema(), columns)?))
        })
    }
}
