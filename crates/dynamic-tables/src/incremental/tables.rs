//! The changes and lookups of a scan, and the budget that they draw on.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::execution::memory_pool::MemoryReservation;
use waldelta_writer::{LiveFile, Step};

use super::probe::Probe;
use super::rows::{BOTH, NEW, OLD, Rows, group_numbers};
use crate::error::{Error, Result};
use crate::full::{Effort, Moment};
use crate::lake::{Cache, Reader};
use crate::plan::{Input, Scan};
use crate::values::Id;

/// Rows are fetched in pieces, so that the budget stops a refresh before its memory is taken.
const ROWS_AT_ONCE: usize = 1 << 14;
/// Rows are copied a few times on their way through the operators.
const COPIES: usize = 3;
/// So few changes, and so few rows read for them, are cheap however small the inputs are.
const CHEAP_CHANGES: u64 = 10_000;
const CHEAP_ROWS: u64 = 250_000;

/// Ends an incremental refresh once a full one would be cheaper, or once it outgrows memory.
pub(crate) struct Budget<'a> {
    most_changes: u64,
    rows_left: Cell<u64>,
    memory: MemoryReservation,
    pub(super) effort: &'a Effort,
}

impl<'a> Budget<'a> {
    /// `input_rows` is what a full refresh would read. With None, only memory is a limit.
    pub(crate) fn new(
        input_rows: Option<u64>,
        memory: MemoryReservation,
        effort: &'a Effort,
    ) -> Self {
        let most_changes = input_rows.map_or(u64::MAX, |rows| CHEAP_CHANGES.max(rows / 4));
        let rows = input_rows.map_or(u64::MAX, |rows| CHEAP_ROWS.max(rows / 2));
        Self { most_changes, rows_left: Cell::new(rows), memory, effort }
    }

    pub(super) fn spend_rows(&self, rows: usize) -> Result<()> {
        let left = self.rows_left.get().checked_sub(rows as u64);
        self.rows_left
            .set(left.ok_or_else(|| Error::TooCostly("the changes touch too many rows".into()))?);
        self.effort.check()
    }

    pub(super) fn spend_bytes(&self, bytes: usize) -> Result<()> {
        self.memory
            .try_grow(bytes * COPIES)
            .map_err(|_| Error::TooCostly("the changes do not fit sql.memory".into()))
    }
}

type InputColumns = (Input, Vec<(String, Id)>);

pub(super) struct Tables<'a> {
    pub(super) moment: &'a Moment,
    pub(super) steps: &'a BTreeMap<Input, Arc<Step>>,
    pub(super) cache: &'a Cache,
    pub(super) budget: &'a Budget<'a>,
    /// Each scan's changes.
    pub(super) known: RefCell<BTreeMap<InputColumns, Rows>>,
    /// Whether a lookup of no keys still reaches the scans, and fills the cache.
    pub(super) is_warming: bool,
}

impl Tables<'_> {
    fn reader(&self, scan: &Scan) -> Result<Reader> {
        Reader::new(scan, self.moment.version(&scan.input)?.clone())
    }

    fn fetch(&self, reader: &Reader, wanted: Vec<(&LiveFile, Vec<u32>, u8)>) -> Result<Rows> {
        let (count, mut parts) = (wanted.iter().map(|(_, rows, _)| rows.len()).sum(), Vec::new());
        self.budget.spend_rows(count)?;
        self.budget.effort.rows_read.fetch_add(count as u64, Relaxed);
        for (file, rows, tag) in wanted {
            for rows in rows.chunks(ROWS_AT_ONCE) {
                let batch = reader.take(file, rows, self.cache)?;
                self.budget.spend_bytes(batch.bytes() + rows.len() * 16)?;
                parts.push(Rows::tagged(batch, tag));
            }
        }
        Rows::concat(&reader.vars, parts)
    }

    /// An update of columns that the scan does not read is no change.
    pub(super) fn changes(&self, scan: &Scan) -> Result<Rows> {
        let key = (
            scan.input.clone(),
            scan.columns.iter().map(|(name, var)| (name.clone(), var.id)).collect(),
        );
        if let Some(rows) = self.known.borrow().get(&key) {
            return Ok(rows.clone());
        }
        let reader = self.reader(scan)?;
        let changes = self.steps.get(&scan.input).into_iter().flat_map(|step| &step.changes);
        let count: u64 = changes.clone().map(|it| it.inserted.len() + it.deleted.len()).sum();
        if count > self.budget.most_changes {
            return Err(Error::TooCostly(format!(
                "an input of {} rows had {count} inserts and deletes",
                reader.version.rows()
            )));
        }
        if self.is_warming {
            for file in reader.version.files().filter(|file| file.rows > 0) {
                self.budget.effort.check()?;
                reader.take(file, &[], self.cache)?;
            }
        }
        let wanted = changes.flat_map(|it| {
            [
                (&it.file, it.deleted.iter().collect(), OLD),
                (&it.file, it.inserted.iter().collect(), NEW),
            ]
        });
        let rows = self.fetch(&reader, wanted.collect())?.cancel(&reader.vars)?;
        self.known.borrow_mut().insert(key, rows.clone());
        Ok(rows)
    }

    /// The index has the new version's rows. Those that are among the changes are new, and the changes add the old ones.
    pub(super) fn find(&self, scan: &Scan, probe: &Probe) -> Result<Rows> {
        let (reader, wanted) = (self.reader(scan)?, probe.wanted()?);
        let found = match &wanted {
            Some(wanted) => reader.find(probe.key(), wanted, self.cache)?,
            None if self.is_warming => Vec::new(),
            None if reader.version.rows() > self.budget.rows_left.get() => {
                return Err(Error::TooCostly(
                    "the changes affect all rows of a large input".into(),
                ));
            }
            None => reader
                .version
                .files()
                .map(|file| (file, file.live().into_iter().collect()))
                .collect(),
        };
        let found = self
            .fetch(&reader, found.into_iter().map(|(file, rows)| (file, rows, BOTH)).collect())?;
        let changes = self.changes(scan)?;
        let matches = probe.finds(wanted.as_ref(), &changes.batch)?;
        let changes = changes.retag(|row, tag| if matches[row] { tag } else { 0 })?;
        let (inserted, mut found) = (changes.only(NEW)?, found);
        if !inserted.is_empty() {
            let sets = [&inserted, &found].map(|rows| rows.batch.arrays(&reader.vars));
            let [new, all] = sets;
            let ([new, all], count) =
                group_numbers([(&new?, inserted.len()), (&all?, found.len())])?;
            let mut unseen = vec![0; count];
            new.into_iter().for_each(|group| unseen[group] += 1);
            for (tag, group) in found.tags.iter_mut().zip(all) {
                if unseen[group] > 0 {
                    (*tag, unseen[group]) = (NEW, unseen[group] - 1);
                }
            }
        }
        Rows::concat(&reader.vars, vec![found, changes.only(OLD)?])
    }
}
