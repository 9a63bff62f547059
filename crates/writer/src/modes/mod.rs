//! This module applies a run of changes to a table's files, in the way that the table's mode
//! records them.
//!
//! A mirror ends the old row and adds the new one. `history` and `soft_delete` also keep the old
//! row, marked as closed. `changelog` and `append` only add rows. All of that is staged: nothing
//! here commits.

mod append;
mod changelog;
mod history;
mod lookup;
mod lookup_cache;
mod mirror;
mod ordering;
mod reconcile;
mod unchanged;

use waldelta_model::{Mode, Stamp, TableSchema};

pub(crate) use self::changelog::{EntryOrder, Replay, Sequence};
pub(crate) use self::history::open_rows;
pub(crate) use self::lookup::Lookup;
use self::lookup::RankedRow;
pub(crate) use self::lookup_cache::LookupCache;
pub(crate) use self::ordering::are_current;
use self::unchanged::Survivors;
use crate::changes::{ArrowChanges, Folded, Operation, Outline, fold};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::feed::SentRows;
use crate::files::{FileWriter, Files, RowAddress, StagedFile};
use crate::index::{Key, KeyDeriver};
use crate::log::TableProperties;
use crate::rows::Rows;
use crate::threads::side_by_side;

/// With this many stored rows to find, the new rows are written on another thread meanwhile.
const WORTH_A_THREAD: usize = 512;

/// The parts of a table's writer that staging reads and changes.
pub(crate) struct Stager<'a> {
    pub(crate) destination: &'a Destination,
    /// The table's schema, with all the columns that stored rows may have.
    pub(crate) stored: &'a TableSchema,
    pub(crate) files: &'a mut Files,
    pub(crate) properties: &'a mut TableProperties,
    pub(crate) lookups: &'a mut LookupCache,
    pub(crate) sequence: &'a mut Sequence,
    /// The columns whose retained values this rebuild could not bring into the form that its copy has.
    pub(crate) reformed: &'a [usize],
    /// Whether an insert replaces any row with its key.
    pub(crate) upsert: bool,
    /// Whether any row may have a rescued value.
    pub(crate) has_rescued: bool,
}

/// A run of changes, in Arrow and folded by key.
struct Folding {
    changes: Outline,
    rows: Rows,
    old_rows: Option<Rows>,
    new_keys: Vec<Key>,
    old_keys: Vec<Key>,
    folded: Folded,
    /// The transaction of each operation.
    stamps: Vec<Stamp>,
}

impl Stager<'_> {
    fn keys(&self) -> KeyDeriver {
        KeyDeriver::new(self.stored, self.destination.owner.pipeline)
    }

    fn keys_of(&self, changes: &Outline) -> KeyDeriver {
        let (schema, secret) = (&changes.schema, self.destination.owner.pipeline);
        match changes.has_other_key() {
            true => KeyDeriver::over(schema, changes.key_columns.clone(), secret),
            false => KeyDeriver::new(schema, secret),
        }
    }

    /// A transaction just after a snapshot can have a time before the one that the copy took.
    fn after_copy(&self, stamp: Stamp) -> Stamp {
        Stamp { time: stamp.time.max(self.properties.copied_at), ..stamp }
    }

    /// Returns the committed rows that the changes ended, if the source sent them all.
    pub(crate) fn stage(&mut self, changes: ArrowChanges) -> Result<Option<SentRows>, WriterError> {
        let ArrowChanges {
            outline: mut changes,
            new_rows: mut rows,
            old_keys: old_key_values,
            old_rows,
        } = changes;
        if let Some(backfill) = &changes.backfill {
            self.files.check_new(&backfill.files)?;
        }
        if let Some(copy) = &changes.copy {
            self.files.check_new(&copy.files)?;
        }
        if let Some(stamp) = changes.truncate {
            self.truncate(self.after_copy(stamp))?;
        }
        match changes.backfill.take() {
            Some(backfill) if self.stored.mode == Mode::Append => {
                self.add_missing(backfill.files)?
            }
            Some(backfill) => {
                let files =
                    backfill.clear_way(self.destination, self.stored, self.files, self.upsert)?;
                self.files.extend(files);
            }
            None => {}
        }
        if let Some(copy) = changes.copy.take() {
            self.reconcile(copy)?;
        }
        if let Some(part) = changes.part.take() {
            self.replace_part(part)?;
        }
        // Whatever kind of copy came in above, its mixed files are split now.
        self.files.rewrite(self.stored, |file| file.is_mixed(self.stored))?;
        if changes.operations.is_empty() {
            return Ok(None);
        }
        let schema = changes.schema.clone();
        let stamps = changes.stamps.take().into_iter().flatten();
        let stamps: Vec<Stamp> = stamps.map(|stamp| self.after_copy(stamp)).collect();
        let with_rows = stamps
            .iter()
            .zip(&changes.operations)
            .filter(|(_, operation)| **operation != Operation::Delete);
        let of_rows: Vec<Stamp> = with_rows.map(|(stamp, _)| *stamp).collect();
        rows.stamp(&schema, |row| of_rows[row])?;
        if schema.mode == Mode::Append {
            return self.append(&schema, rows, &stamps).map(|()| None);
        }
        if (self.upsert || changes.insert_replaces) && schema.mode.closing_column().is_some() {
            changes.lenient = true;
            let inserts =
                changes.operations.iter_mut().filter(|operation| **operation == Operation::Insert);
            inserts.for_each(|operation| *operation = Operation::Update);
        }
        let keys = self.keys_of(&changes);
        let (new_keys, old_keys) = (keys.of_rows(&rows)?, keys.of_keys(&old_key_values)?);
        drop(old_key_values);
        let folded =
            fold(&changes.operations, &new_keys, &old_keys, self.upsert && schema.mode.is_mirror());
        let folding = Folding { changes, rows, old_rows, new_keys, old_keys, folded, stamps };
        match schema.mode {
            Mode::Changelog => self.log(folding).map(|()| None),
            Mode::History | Mode::SoftDelete => self.version(folding).map(|()| None),
            Mode::Mirror | Mode::Append => self.mirror(folding),
        }
    }

    fn truncate(&mut self, stamp: Stamp) -> Result<(), WriterError> {
        match self.stored.mode {
            Mode::Mirror => self.files.remove_all(self.stored),
            Mode::Append => Ok(()),
            Mode::Changelog => self.log_truncate(stamp),
            Mode::History | Mode::SoftDelete => self.close_all(stamp),
        }
    }

    /// Deletes the stored rows that the changes end, and says where they were.
    fn end_stored(
        &mut self,
        Folding { changes, folded, .. }: &Folding,
    ) -> Result<Vec<Option<RowAddress>>, WriterError> {
        match changes.lenient || changes.is_loose {
            true if changes.has_other_key() => self.end_by_other_key(changes, &folded.ended),
            true => self.files.delete_if_present(&self.keys(), &folded.ended),
            false => self.files.delete(&self.keys(), &folded.ended),
        }
    }

    fn end_by_other_key(
        &mut self,
        changes: &Outline,
        keys: &[Key],
    ) -> Result<Vec<Option<RowAddress>>, WriterError> {
        self.files.load_vectors()?;
        let by = self.keys_of(changes);
        let lookup = self.lookups.lookup_by(&changes.key_columns).open(
            self.destination,
            self.files.numbered(),
            &by,
        )?;
        let end = |&key: &Key| {
            let RankedRow { file, row, .. } =
                lookup.newest(&[key], |entry| entry.is_live_in(self.files))[0]?;
            self.files.live[file as usize].end(&[row].into());
            Some(RowAddress { file, row })
        };
        Ok(keys.iter().map(end).collect())
    }

    /// Does `work` on the stored rows. Where that is worth a thread, it also returns the files of the new rows
    /// that survive, which it has written meanwhile.
    fn writing_beside<T>(
        &mut self,
        folding: &Folding,
        work: impl FnOnce(&mut Self) -> Result<T, WriterError>,
    ) -> Result<(Option<Vec<StagedFile>>, T), WriterError> {
        // A value that is to be filled in must wait for its old row to be found.
        if !folding.changes.unchanged.is_empty() || folding.folded.ended.len() < WORTH_A_THREAD {
            return Ok((None, work(self)?));
        }
        let Folding { changes: Outline { schema, .. }, rows, folded, .. } = folding;
        let destination = self.destination;
        let write = || {
            let mut output = FileWriter::new(destination, schema);
            output.write(&rows.filter(folded.survives.clone())?)?;
            output.finish()
        };
        let (written, done) = side_by_side(write, || work(self));
        let done = done?;
        Ok((Some(written?), done))
    }

    /// Adds the new rows that survive, and `more`. The addresses are not valid afterwards.
    fn write(
        &mut self,
        folding: &Folding,
        addresses: &[Option<RowAddress>],
        more: Option<&Rows>,
    ) -> Result<(), WriterError> {
        let Folding { changes: Outline { schema, unchanged, is_loose, .. }, rows, folded, .. } =
            folding;
        let survivors =
            Survivors { schema, rows, folded, unchanged, addresses, is_loose: *is_loose };
        let mut output = FileWriter::new(self.destination, schema);
        survivors.complete(self.destination, self.files, |rows| output.write(rows))?;
        more.map_or(Ok(()), |rows| output.write(rows))?;
        self.files.extend(output.finish()?);
        Ok(())
    }
}
