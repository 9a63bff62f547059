//! Stages changes and copies, as each mode records them.

mod append;
pub(crate) mod changelog;
pub(crate) mod history;
mod reconcile;

use std::collections::HashMap;

use waldelta_model::{Lsn, Mode, Stamp, TableSchema};

use crate::feed::SentRows;
use crate::files::{Files, RowAddress};
use crate::fold::{Folded, Operation, fold};
use crate::key::{Key, KeyDeriver};
use crate::log::Ledger;
use crate::lookup::{Entry, Lookup};
use crate::threads::side_by_side;
use crate::unchanged::Survivors;
use crate::{Changes, Destination, FileWriter, Rows, WriterError};

/// Of rows to find.
const WORTH_A_THREAD: usize = 512;

/// What a writer keeps between changes, and can do without.
#[derive(Default)]
pub(crate) struct Recall {
    lookup: Lookup,
    /// The columns that it goes by.
    lookup_key: Vec<usize>,
    /// For `dedupe`: by path, a time that no row of the file is later than.
    latest: HashMap<String, i64>,
    /// A changelog's newest transaction, and its next `_seq`.
    sequence: (Lsn, i64),
}

impl Recall {
    fn lookup_by(&mut self, key: &[usize]) -> &mut Lookup {
        if self.lookup_key != key {
            (self.lookup, self.lookup_key) = (Lookup::default(), key.to_vec());
        }
        &mut self.lookup
    }
}

pub(crate) struct Stager<'a> {
    pub(crate) destination: &'a Destination,
    /// With all the columns that stored rows may have.
    pub(crate) stored: &'a TableSchema,
    pub(crate) files: &'a mut Files,
    pub(crate) ledger: &'a mut Ledger,
    pub(crate) recall: &'a mut Recall,
    /// The columns that this rebuild has left other than its copy has them.
    pub(crate) reformed: &'a [usize],
    /// Whether an insert replaces any row with its key.
    pub(crate) upsert: bool,
}

/// A run of changes, in Arrow and folded by key.
struct Folding {
    changes: Changes,
    rows: Rows,
    new_keys: Vec<Key>,
    old_keys: Vec<Key>,
    folded: Folded,
    /// For each operation.
    stamps: Vec<Stamp>,
}

impl Stager<'_> {
    fn keys(&self) -> KeyDeriver {
        KeyDeriver::new(self.stored, self.destination.owner.pipeline)
    }

    fn keys_of(&self, changes: &Changes) -> KeyDeriver {
        let (schema, secret) = (&changes.schema, self.destination.owner.pipeline);
        match changes.has_other_key() {
            true => KeyDeriver::over(schema, changes.key_columns().to_vec(), secret),
            false => KeyDeriver::new(schema, secret),
        }
    }

    /// A transaction just after a snapshot can have a time before the one that the copy took.
    fn after_copy(&self, stamp: Stamp) -> Stamp {
        Stamp { time: stamp.time.max(self.ledger.copied_at), ..stamp }
    }

    /// Returns the committed rows that the changes ended, if the source sent them all.
    pub(crate) fn stage(&mut self, mut changes: Changes) -> Result<Option<SentRows>, WriterError> {
        if changes.incomplete {
            return Err(WriterError::ValueNotSent);
        }
        if let Some(slice) = &changes.slice {
            self.files.check_new(&slice.files)?;
        }
        if let Some(copy) = &changes.copy {
            self.files.check_new(&copy.files)?;
        }
        if let Some(stamp) = changes.truncate {
            self.truncate(self.after_copy(stamp))?;
        }
        match changes.slice.take() {
            Some(slice) if self.stored.mode == Mode::Append => self.add_missing(slice.files)?,
            Some(slice) => {
                let files =
                    slice.clear_way(self.destination, self.stored, self.files, self.upsert)?;
                self.files.extend(files);
            }
            None => {}
        }
        if let Some(copy) = changes.copy.take() {
            self.reconcile(copy)?;
        }
        if changes.operations.is_empty() {
            return Ok(None);
        }
        let (schema, mut rows) = (changes.schema.clone(), changes.new_rows.finish()?);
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
        let (new_keys, old_keys) =
            (keys.of_rows(&rows)?, keys.of_keys(&changes.old_keys.finish()?)?);
        let folded =
            fold(&changes.operations, &new_keys, &old_keys, self.upsert && schema.mode.is_mirror());
        let folding = Folding { changes, rows, new_keys, old_keys, folded, stamps };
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

    fn mirror(&mut self, mut folding: Folding) -> Result<Option<SentRows>, WriterError> {
        // Unless values are to be filled in, the new rows need not wait for the old ones to be found.
        let is_parallel =
            folding.changes.unchanged.is_empty() && folding.folded.ended.len() >= WORTH_A_THREAD;
        let destination = self.destination;
        let write = || {
            let mut output = FileWriter::new(destination, &folding.changes.schema);
            output.write(&folding.rows.filter(folding.folded.survives.clone())?)?;
            output.finish()
        };
        let (written, addresses) = match is_parallel {
            true => side_by_side(|| write().map(Some), || self.end_stored(&folding)),
            false => (Ok(None), self.end_stored(&folding)),
        };
        let (addresses, Folding { changes, folded, .. }) = (addresses?, &mut folding);
        let old_rows = changes
            .old_rows
            .take()
            .filter(|_| changes.schema.columns.len() == self.stored.columns.len());
        let sent =
            old_rows.map(|mut rows| SentRows::new(&rows.finish()?, folded, &addresses, self.files));
        self.files.delete_if_present(&self.keys(), &folded.fresh)?;
        match written? {
            Some(files) => self.files.extend(files),
            None => self.write(&folding, &addresses, None)?,
        }
        sent.transpose()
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
        changes: &Changes,
        keys: &[Key],
    ) -> Result<Vec<Option<RowAddress>>, WriterError> {
        self.files.load_vectors()?;
        let by = self.keys_of(changes);
        let lookup = self.recall.lookup_by(changes.key_columns()).open(
            self.destination,
            self.files.numbered(),
            &by,
        )?;
        let end = |&key: &Key| {
            let Entry { file, row, .. } = lookup.newest(&[key], |entry| self.files.has(entry))[0]?;
            self.files.live[file as usize].end(&[row].into());
            Some(RowAddress { file, row })
        };
        Ok(keys.iter().map(end).collect())
    }

    /// Adds the new rows that survive, and `more`. The addresses are not valid afterwards.
    fn write(
        &mut self,
        folding: &Folding,
        addresses: &[Option<RowAddress>],
        more: Option<&Rows>,
    ) -> Result<(), WriterError> {
        let Folding { changes: Changes { schema, unchanged, is_loose, .. }, rows, folded, .. } =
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
