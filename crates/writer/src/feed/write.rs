//! Writes a commit's Change Data Feed, as the Delta protocol's "Change Data Files" defines it.
//!
//! The feed is the difference between the committed table and the staged one, not a copy of the
//! changes that led there. So each key has at most one old and one new row in a commit, however many
//! transactions and spills it took. A rebuild can change the columns: [`super::old_columns`] says how its old
//! rows are then shown, and when they cannot be.

use std::sync::{Arc, Mutex};

use deltalake::arrow::array::{RecordBatch, StringArray, UInt32Array};
use deltalake::arrow::compute::{CastOptions, cast_with_options, take_record_batch};
use roaring::RoaringBitmap;
use waldelta_model::{Column, ColumnType, Mode, RowKey, TableSchema};

use super::old_columns::{Before, Interruption, NowHidden, OldColumns};
use crate::changes::Folded;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{
    DataFile, FileKind, FileWriter, Files, RowAddress, StagedFile, row_cache, scan,
};
use crate::index::KeyDeriver;
use crate::log::{Add, Definition, Departed, FeedState};
use crate::rows::{Rows, arrow_schema, rescued_to_json};
use crate::threads::{side_by_side, two_at_a_time};

pub(crate) const CHANGE_TYPE: &str = "_change_type";
/// So many old rows get a file of their own, which is encoded while that of the new ones is.
const WORTH_A_FILE: usize = 8192;

/// Committed rows that were ended, as the source sent them. They save reading the table.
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
    pub(crate) files: &'a Files,
    pub(crate) is_rebuild: bool,
    pub(crate) columns_changed: bool,
    pub(crate) hidden: Option<&'a NowHidden>,
}

/// Why no change files were written.
enum Failure {
    Interrupted(Interruption),
    Writer(WriterError),
}

impl From<Interruption> for Failure {
    fn from(interruption: Interruption) -> Self {
        Self::Interrupted(interruption)
    }
}

impl From<WriterError> for Failure {
    fn from(error: WriterError) -> Self {
        Self::Writer(error)
    }
}

/// Rows of [`OldColumns::stored`] as [`OldColumns::shown`] has them.
fn as_shown(rows: &Rows, old: &OldColumns) -> Result<Rows, WriterError> {
    let (schema, strict) =
        (arrow_schema(&old.shown.columns), CastOptions { safe: false, ..Default::default() });
    let typed = rows.0.columns().iter().zip(schema.fields());
    let typed = typed.map(|(values, field)| cast_with_options(values, field.data_type(), &strict));
    let mut columns = typed.collect::<Result<Vec<_>, _>>()?;
    if !old.withheld.is_empty() {
        let shown = |row| {
            let mut rescued = rows.rescued(row);
            rescued.retain(|name, _| old.shown.columns.iter().any(|column| column.name == *name));
            rescued_to_json(&rescued)
        };
        columns[old.shown.columns.len()] =
            Arc::new(StringArray::from_iter((0..rows.len()).map(shown)));
    }
    Ok(Rows(RecordBatch::try_new(schema, columns)?))
}

fn label(schema: &TableSchema, rows: Rows, labels: StringArray) -> Result<Rows, WriterError> {
    let label = [Column::new(CHANGE_TYPE, ColumnType::String)];
    let (schema, mut columns) =
        (arrow_schema(&[&schema.columns[..], &label].concat()), rows.0.columns().to_vec());
    columns.insert(columns.len() - 1, Arc::new(labels));
    Ok(Rows(RecordBatch::try_new(schema, columns)?))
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

    /// The change files of what is staged on the table `before`, and what the commit must say of the feed.
    /// A commit that only adds rows needs no files: readers take its data files as they are.
    pub(crate) fn write(
        &self,
        before: &Definition,
        sent: Option<SentRows>,
    ) -> Result<(Vec<StagedFile>, FeedState), WriterError> {
        let reason = match self.record(before, sent) {
            Ok((files, departed)) => return Ok((files, FeedState::On(departed))),
            Err(Failure::Interrupted(reason)) => reason,
            Err(Failure::Writer(WriterError::Damaged { .. })) if self.is_rebuild => {
                Interruption::Unreadable
            }
            Err(Failure::Writer(error)) => return Err(error),
        };
        if reason != Interruption::WasOff {
            let table = self.destination.folder.location();
            tracing::warn!(table, %reason, "the change feed is interrupted: its consumers must start again");
        }
        Ok((Vec::new(), FeedState::Interrupted))
    }

    fn record(
        &self,
        before: &Definition,
        sent: Option<SentRows>,
    ) -> Result<(Vec<StagedFile>, Departed), Failure> {
        let ended = self.ended();
        let FeedState::On(departed) = before.feed_state() else {
            return match ended.is_empty() {
                true => Ok(Default::default()),
                false => Err(Interruption::WasOff.into()),
            };
        };
        if !self.files.removed.iter().all(DataFile::has_its_vector) {
            return Err(Interruption::Unreadable.into());
        }
        if !self.columns_changed {
            return Ok((self.write_streamed(ended, sent)?, departed));
        }
        let partition_columns = before.metadata.partition_columns.clone();
        let before = Before { columns: before.columns()?, partition_columns, departed };
        if !self.is_rebuild || ended.is_empty() {
            let departed = before.follow(self.schema, &[])?;
            return Ok((self.write_streamed(ended, sent)?, departed));
        }
        let old = before.old_columns(self.schema, self.hidden)?;
        let departed = before.follow(self.schema, &old.withheld)?;
        Ok((self.write_rebuilt(ended, &old)?, departed))
    }

    /// Outside a rebuild, the old rows have the table's columns, or lack only those that were just added.
    fn write_streamed(
        &self,
        ended: Vec<(&Add, RoaringBitmap)>,
        sent: Option<SentRows>,
    ) -> Result<Vec<StagedFile>, WriterError> {
        if ended.is_empty() {
            return Ok(Vec::new());
        }
        let (schema, mut output, mut paired) =
            (self.schema, self.output(self.schema), self.unpaired());
        let count: u64 = ended.iter().map(|(_, rows)| rows.len()).sum();
        match sent.filter(|SentRows(rows)| rows.len() as u64 == count) {
            Some(SentRows(rows)) if rows.len() >= WORTH_A_FILE => {
                let (rows, mut own) =
                    (self.label_old(schema, rows, &mut paired)?, self.output(schema));
                let (old, new) = side_by_side(
                    move || own.write(&rows).and_then(|()| own.finish()),
                    || self.write_new(&paired, output),
                );
                return Ok(old?.into_iter().chain(new?).collect());
            }
            Some(SentRows(rows)) => output.write(&self.label_old(schema, rows, &mut paired)?)?,
            None => self.read_old(ended, &schema.columns, |rows| {
                output.write(&self.label_old(schema, rows, &mut paired)?)
            })?,
        }
        self.write_new(&paired, output)
    }

    /// The old rows get files of their own, since their columns differ.
    fn write_rebuilt(
        &self,
        ended: Vec<(&Add, RoaringBitmap)>,
        old: &OldColumns,
    ) -> Result<Vec<StagedFile>, WriterError> {
        let (mut output, mut paired) = (self.output(&old.shown), self.unpaired());
        self.read_old(ended, &old.stored, |rows| {
            output.write(&self.label_old(&old.shown, as_shown(&rows, old)?, &mut paired)?)
        })?;
        let mut files = output.finish()?;
        files.extend(self.write_new(&paired, self.output(self.schema))?);
        Ok(files)
    }

    fn output(&self, schema: &TableSchema) -> FileWriter {
        FileWriter::of_kind(self.destination, schema, FileKind::Changes)
    }

    fn unpaired(&self) -> Vec<RoaringBitmap> {
        vec![RoaringBitmap::new(); self.files.live.len()]
    }

    /// Reads two files at a time, and passes their rows on one batch at a time.
    fn read_old(
        &self,
        ended: Vec<(&Add, RoaringBitmap)>,
        columns: &[Column],
        consume: impl FnMut(Rows) -> Result<(), WriterError> + Send,
    ) -> Result<(), WriterError> {
        let consume = Mutex::new(consume);
        two_at_a_time(ended, |(add, rows)| {
            row_cache::read_rows(
                self.destination,
                add,
                columns,
                columns,
                &Vec::from_iter(rows),
                |rows| consume.lock().map_err(|_| WriterError::Abandoned)?(rows),
            )
        })
    }

    /// `rows` have the columns of `schema`. Adds the staged rows that replace them to `paired`, by file.
    fn label_old(
        &self,
        schema: &TableSchema,
        rows: Rows,
        paired: &mut [RoaringBitmap],
    ) -> Result<Rows, WriterError> {
        // In a history, a key has many rows.
        let has_updates = schema.key != RowKey::WholeRow
            && matches!(schema.mode, Mode::Mirror | Mode::SoftDelete);
        let keys = KeyDeriver::new(schema, self.destination.owner.pipeline);
        // After a rebuild that moved the key to other columns, old rows may have NULL there.
        let keys = has_updates.then(|| keys.of_rows(&rows).ok()).flatten();
        let is_update =
            keys.map_or_else(|| vec![false; rows.len()], |keys| self.files.pair(&keys, paired));
        let kind = |is_update| Some(if is_update { "update_preimage" } else { "delete" });
        label(schema, rows, is_update.into_iter().map(kind).collect())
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
            let kind = |row| Some(if paired.contains(row) { "update_postimage" } else { "insert" });
            let write = |rows: Rows| {
                let labels = Vec::from_iter(live.by_ref().take(rows.len()).map(kind));
                output.write(&label(self.schema, rows, labels.into())?)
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
}
