//! `changelog`: one entry for each change. Stored entries are looked up only for a value that
//! the source did not send, and to tell whether a row was inside the filter.

use std::sync::Arc;

use deltalake::arrow::array::{AsArray, Int64Array, StringArray};
use foldhash::HashSet;
use roaring::RoaringBitmap;
use waldelta_model::{Column, Lsn, Role, RowKey, Stamp, TableSchema, added};

use super::lookup::{Describe, Lookup, RankedRow};
use super::{Folding, Stager};
use crate::changes::{Outline, Previous};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{FileView, FileWriter, RowAddress, StagedFile, scan};
use crate::index::{Key, KeyDeriver};
use crate::log::TableProperties;
use crate::rows::Rows;

/// Stands for the key of a `truncate`, and sorts first.
const TRUNCATE: Key = Key { high: 0, low: 0 };

/// Ranks entries in the order in which they were made.
pub(crate) struct EntryOrder {
    keys: KeyDeriver,
    added: Vec<Column>,
    lsn_restarts: Vec<i64>,
    keyed_since: i64,
}

impl EntryOrder {
    pub(crate) fn new(
        destination: &Destination,
        schema: &TableSchema,
        properties: &TableProperties,
    ) -> Self {
        Self {
            keys: KeyDeriver::new(schema, destination.owner.pipeline),
            added: schema.columns_that_are(Role::Added).cloned().collect(),
            lsn_restarts: properties.lsn_restarts.clone(),
            keyed_since: properties.keyed_since,
        }
    }

    /// The rank of a transaction's first entry.
    pub(crate) fn rank(&self, lsn: i64, time: i64) -> u128 {
        let restarts = self.lsn_restarts.partition_point(|&restart| restart <= time);
        (restarts as u128) << 112 | u128::from(lsn as u64) << 48
    }
}

impl Describe for EntryOrder {
    fn columns(&self) -> Vec<Column> {
        [&self.keys.columns[..], &self.added].concat()
    }

    fn entries(&self, rows: &Rows) -> Result<Vec<Option<RankedRow>>, WriterError> {
        let [lsns, times, seqs] =
            [added::LSN, added::COMMITTED_AT, added::SEQ].map(|name| rows.numbers(name));
        let (lsns, times, seqs) = (lsns?, times?, seqs?);
        let operations = rows.0.column(rows.0.schema_ref().index_of(added::OP)?).as_string::<i32>();
        let entry = |(row, key): (usize, Key)| {
            let rank =
                self.rank(lsns.value(row), times.value(row)) | u128::from(seqs.value(row) as u64);
            let key = match operations.value(row) {
                "truncate" => TRUNCATE,
                // Nothing shows which of these belong together, so each lasts until the next truncate.
                _ if times.value(row) < self.keyed_since => {
                    return Some(RankedRow::new(
                        Key { high: (rank >> 64) as u64, low: rank as u64 },
                        rank,
                    ));
                }
                _ => key,
            };
            Some(RankedRow {
                is_delete: operations.value(row) == "delete",
                ..RankedRow::new(key, rank)
            })
        };
        Ok(self.keys.of_keys(rows)?.into_iter().enumerate().map(entry).collect())
    }
}

/// A whole changelog, for working out which rows it implies.
pub(crate) struct Replay<'a> {
    files: &'a [FileView],
    is_keyed: bool,
    lookup: Lookup,
}

impl<'a> Replay<'a> {
    pub(crate) fn open(
        destination: &Destination,
        schema: &TableSchema,
        order: &EntryOrder,
        files: &'a [FileView],
    ) -> Result<Self, WriterError> {
        let mut lookup = Lookup::default();
        lookup.open(destination, files.iter().map(|file| &file.add).zip(0..), order)?;
        Ok(Self { files, is_keyed: schema.key != RowKey::WholeRow, lookup })
    }

    fn entries(&self) -> impl Iterator<Item = RankedRow> {
        self.lookup
            .merged()
            .filter(|entry| !self.files[entry.file as usize].deleted.contains(entry.row))
    }

    /// By file, the entries ranked below `until` that are not a row of the table as it then was.
    pub(crate) fn superseded(&self, until: u128) -> Vec<RoaringBitmap> {
        let mut superseded = vec![RoaringBitmap::new(); self.files.len()];
        let (mut truncated_at, mut rows) = (0, Vec::<RankedRow>::new());
        for entry in self.entries().filter(|entry| entry.rank < until) {
            if rows.last().is_some_and(|row| row.key != entry.key) {
                rows.clear();
            }
            if entry.key == TRUNCATE {
                truncated_at = entry.rank;
            }
            let ended = if entry.is_delete || self.is_keyed { rows.pop() } else { None };
            let is_row = !entry.is_delete && entry.rank > truncated_at;
            rows.extend(is_row.then_some(entry));
            for gone in ended.into_iter().chain((!is_row).then_some(entry)) {
                superseded[gone.file as usize].insert(gone.row);
            }
        }
        superseded
    }

    /// Adds the entries that would be rows again without a chosen one: those before a `delete` of their
    /// key, and with `rows_go` those before its last entry.
    pub(crate) fn widen(&self, chosen: &mut [RoaringBitmap], rows_go: bool) {
        self.lookup.for_each_key(
            |_| self.is_keyed,
            |entries| {
                let last = entries.iter().enumerate().rposition(|(number, entry)| {
                    (entry.is_delete || rows_go && number + 1 == entries.len())
                        && chosen[entry.file as usize].contains(entry.row)
                });
                for entry in &entries[..last.unwrap_or(0)] {
                    chosen[entry.file as usize].insert(entry.row);
                }
            },
        );
    }
}

/// Numbers the entries of each transaction, which can span several runs of changes.
#[derive(Default)]
pub(crate) struct Sequence {
    transaction: Lsn,
    next: i64,
}

impl Sequence {
    fn take(&mut self, transaction: Lsn) -> i64 {
        let seq = if self.transaction == transaction { self.next } else { 0 };
        *self = Self { transaction, next: seq + 1 };
        seq
    }
}

/// `_op` and `_seq` of some entries.
#[derive(Default)]
struct Labels(Vec<&'static str>, Vec<i64>);

impl Labels {
    fn put_on(self, rows: &mut Rows, schema: &TableSchema) -> Result<(), WriterError> {
        rows.set(schema, added::OP, || Arc::new(StringArray::from(self.0)))?;
        rows.set(schema, added::SEQ, || Arc::new(Int64Array::from(self.1)))
    }
}

impl Stager<'_> {
    fn label(&mut self, labels: &mut Labels, operation: &'static str, stamp: Stamp) {
        labels.0.push(operation);
        labels.1.push(self.sequence.take(stamp.lsn));
    }

    pub(super) fn log_truncate(&mut self, stamp: Stamp) -> Result<(), WriterError> {
        let mut labels = Labels::default();
        self.label(&mut labels, "truncate", stamp);
        let (mut rows, mut output) =
            (Rows::nulls(&self.stored.columns, 1)?, FileWriter::new(self.destination, self.stored));
        rows.stamp(self.stored, |_| stamp)?;
        labels.put_on(&mut rows, self.stored)?;
        output.write(&rows)?;
        self.files.extend(output.finish()?);
        Ok(())
    }

    /// Adds a `delete` for each row of a part, and then the part's copy. `own` has, by file, all its entries.
    pub(super) fn log_replacement(
        &mut self,
        own: Vec<RoaringBitmap>,
        copy: Vec<StagedFile>,
        mut stamp: Stamp,
    ) -> Result<(), WriterError> {
        // The deletes must sort before the copy, so they take the LSN before its own, at which no transaction ends.
        if !copy.is_empty() {
            stamp.lsn = Lsn(stamp.lsn.0.saturating_sub(1));
        }
        if !own.iter().all(RoaringBitmap::is_empty) {
            self.log_deletes(own, stamp)?;
        }
        self.files.extend(copy);
        Ok(())
    }

    /// Appends a `delete` for each of these entries that is still a current row.
    fn log_deletes(&mut self, own: Vec<RoaringBitmap>, stamp: Stamp) -> Result<(), WriterError> {
        let (destination, stored) = (self.destination, self.stored);
        let order = EntryOrder::new(destination, stored, self.properties);
        let files = self.files.views()?;
        let superseded = Replay::open(destination, stored, &order, &files)?.superseded(u128::MAX);
        let mut output = FileWriter::new(destination, stored);
        for ((file, own), superseded) in files.iter().zip(own).zip(superseded) {
            let current = Vec::from_iter(own - superseded);
            if current.is_empty() {
                continue;
            }
            scan::read_file(
                destination,
                &file.add,
                &stored.columns,
                Some(&current),
                |mut rows| {
                    let mut labels = Labels::default();
                    (0..rows.len()).for_each(|_| self.label(&mut labels, "delete", stamp));
                    rows.stamp(stored, |_| stamp)?;
                    labels.put_on(&mut rows, stored)?;
                    output.write(&rows)
                },
            )?;
        }
        self.files.extend(output.finish()?);
        Ok(())
    }

    /// For each key, the stored entry that is its row. A key that is asked for again has none left.
    fn find(
        &mut self,
        changes: &Outline,
        keys: &[Key],
    ) -> Result<Vec<Option<RowAddress>>, WriterError> {
        self.files.load_vectors()?;

        let order = EntryOrder {
            keys: self.keys_of(changes),
            ..EntryOrder::new(self.destination, self.stored, self.properties)
        };
        let lookup = self.lookups.lookup_by(&changes.key_columns).open(
            self.destination,
            self.files.numbered(),
            &order,
        )?;
        let newest = |keys: &[Key]| lookup.newest(keys, |entry| entry.is_live_in(self.files));
        let (truncated_at, mut seen) =
            (newest(&[TRUNCATE])[0].map(|entry| entry.rank), HashSet::default());
        let address = |entry: Option<RankedRow>| {
            let row = entry.filter(|entry| {
                !entry.is_delete && Some(entry.rank) > truncated_at && seen.insert(entry.key)
            })?;
            Some(RowAddress { file: row.file, row: row.row })
        };
        Ok(newest(keys).into_iter().map(address).collect())
    }

    pub(super) fn log(&mut self, mut folding: Folding) -> Result<(), WriterError> {
        let Folding { changes, rows, old_rows, new_keys, old_keys, folded, stamps } = &mut folding;
        let schema = changes.schema.clone();
        let addresses = match changes.lenient || !changes.unchanged.is_empty() {
            true => self.find(changes, &folded.ended)?,
            false => vec![None; folded.ended.len()],
        };
        let (mut new, mut old) = (Labels::default(), Labels::default());
        let (mut is_entry, mut old_stamps) = (Vec::new(), Vec::new());
        for (step, &stamp) in folded.steps(&changes.operations).into_iter().zip(&*stamps) {
            let existed = match step.ends {
                Previous::None => false,
                Previous::New(_) => true,
                Previous::Stored(position) => {
                    !changes.lenient || addresses[position as usize].is_some()
                }
            };
            let key_stays = |old: usize| {
                schema.key != RowKey::WholeRow
                    && step.new.is_some_and(|new| new_keys[new] == old_keys[old])
            };
            let deletes = existed && step.old.is_some_and(|old| !key_stays(old));
            is_entry.extend(step.old.map(|_| deletes));
            if deletes {
                self.label(&mut old, "delete", stamp);
                old_stamps.push(stamp);
            }
            if step.new.is_some() {
                self.label(&mut new, if existed && !deletes { "update" } else { "insert" }, stamp);
            }
        }
        new.put_on(rows, &schema)?;
        folded.survives.fill(true);
        let mut deleted = old_rows.take().ok_or(WriterError::Abandoned)?.filter(is_entry)?;
        deleted.stamp(&schema, |row| old_stamps[row])?;
        old.put_on(&mut deleted, &schema)?;
        self.write(&folding, &addresses, Some(&deleted))
    }
}
