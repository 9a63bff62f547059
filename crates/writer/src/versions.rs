//! One version of a table as a reader sees it, and the rows by which a later one differs.
//!
//! That difference needs no change feed. Files never change, so it is the difference between each file's
//! live rows before and after. Commits that only move rows, such as compactions, are left out of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use roaring::RoaringBitmap;
use waldelta_model::{Column, Mode};

use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{deletion_vector, scan};
use crate::log::{self, Add, Commit, CommitKind, Definition, Snapshot};
use crate::rows::Rows;
use crate::threads::block_on;

const READS_AT_ONCE: usize = 16;

/// A data file with its deletion vector.
#[derive(Clone)]
pub struct LiveFile {
    add: Arc<Add>,
    /// Deleted ones included.
    pub rows: u32,
    pub deleted: Arc<RoaringBitmap>,
}

impl LiveFile {
    pub fn path(&self) -> &str {
        &self.add.path
    }

    pub fn live(&self) -> RoaringBitmap {
        let mut all = RoaringBitmap::new();
        all.insert_range(0..self.rows);
        all - &*self.deleted
    }
}

/// Rows of one file that came or went.
pub struct FileChange {
    pub file: LiveFile,
    pub inserted: RoaringBitmap,
    pub deleted: RoaringBitmap,
}

/// What happened between two versions. A row can come in one change and go in a later one.
#[derive(Default)]
pub struct Step {
    pub changes: Vec<FileChange>,
    /// Whether a copy or a migration replaced the table, after which its files' columns may mean something else.
    pub is_rebuilt: bool,
}

#[derive(Clone)]
pub struct Version {
    pub number: u64,
    /// The table has had these columns, with this meaning, at least since this version.
    pub shaped_at: u64,
    destination: Destination,
    definition: Arc<Definition>,
    /// Tells this version from one of a table that was deleted and made again.
    digest: u64,
    files: BTreeMap<String, LiveFile>,
}

/// By path, each file's newest `add`, or None if it was removed.
type Pending = BTreeMap<String, Option<(Add, Option<usize>)>>;

fn recorded_rows(add: &Add) -> Option<usize> {
    let stats: serde_json::Value = serde_json::from_str(add.stats.as_deref()?).ok()?;
    Some(stats["numRecords"].as_u64()? as usize)
}

impl Version {
    /// The newest one, unless a number is given. None if there is no such table, or no longer that version.
    pub fn open(
        destination: &Destination,
        number: Option<u64>,
    ) -> Result<Option<Self>, WriterError> {
        if number.map(|number| log::has_version(destination, number)).transpose()? == Some(false) {
            return Ok(None);
        }
        let Some(Snapshot { version, definition, files, .. }) =
            Snapshot::load(destination, number)?
        else {
            return Ok(None);
        };
        definition.check_readable(destination)?;
        let Some(Commit { digest, .. }) = block_on(Commit::read(destination, version))? else {
            return Ok(None);
        };
        let (destination, definition) = (destination.clone(), definition.into());
        let mut opened = Self {
            number: version,
            shaped_at: version,
            destination,
            definition,
            digest,
            files: BTreeMap::new(),
        };
        opened.apply(
            files.into_iter().map(|file| (file.0.path.clone(), Some(file))).collect(),
            None,
        )?;
        Ok(Some(opened))
    }

    /// The same table at a later version, or else at its newest. None if the log no longer leads there.
    pub fn advance(&self, to: Option<u64>) -> Result<Option<(Self, Step)>, WriterError> {
        let reads = stream::iter(self.number..=to.unwrap_or(u64::MAX))
            .map(|number| Commit::read(&self.destination, number));
        let mut commits = reads.buffered(if to.is_some() { READS_AT_ONCE } else { 2 });
        if block_on(commits.try_next())?.flatten().is_none_or(|own| own.digest != self.digest) {
            return Ok(None);
        }
        let (mut next, mut step) = (self.clone(), Step::default());
        let (mut pending, mut changes_rows) = (Pending::new(), true);
        while let Some(Some(commit)) = block_on(commits.try_next())? {
            if commit.changes_rows != changes_rows
                && !(commit.adds.is_empty() && commit.removes.is_empty())
            {
                next.apply(std::mem::take(&mut pending), changes_rows.then_some(&mut step))?;
                changes_rows = commit.changes_rows;
            }
            (next.number, next.digest) = (next.number + 1, commit.digest);
            let is_copy =
                commit.provenance.is_some_and(|own| own.kind == CommitKind::Copy || own.migrated);
            step.is_rebuilt |= is_copy;
            if is_copy || commit.metadata.is_some() {
                next.shaped_at = next.number;
            }
            if let Some(metadata) = commit.metadata {
                Arc::make_mut(&mut next.definition).metadata = metadata;
                next.definition.check_readable(&self.destination)?;
            }
            pending.extend(commit.removes.into_iter().map(|path| (path, None)));
            pending
                .extend(commit.adds.into_iter().map(|add| (add.path.clone(), Some((add, None)))));
        }
        if to.is_some_and(|to| to != next.number) {
            return Ok(None);
        }
        next.apply(pending, changes_rows.then_some(&mut step))?;
        Ok(Some((next, step)))
    }

    fn apply(&mut self, pending: Pending, mut step: Option<&mut Step>) -> Result<(), WriterError> {
        let descriptors =
            Vec::from_iter(pending.values().map(|it| it.as_ref()?.0.deletion_vector.as_ref()));
        let vectors = deletion_vector::read(&self.destination, &descriptors)?;
        for ((path, added), deleted) in pending.into_iter().zip(vectors) {
            let before = self.files.remove(&path);
            if let Some((add, rows)) = added {
                let known = before
                    .as_ref()
                    .map(|file| file.rows as usize)
                    .or(rows)
                    .or_else(|| recorded_rows(&add));
                let rows =
                    known.map_or_else(|| scan::count_rows(&self.destination, &add), Ok)? as u32;
                self.files.insert(
                    path.clone(),
                    LiveFile { add: add.into(), rows, deleted: deleted.into() },
                );
            }
            let Some(step) = &mut step else { continue };
            let (file, inserted, deleted) = match (&before, self.files.get(&path)) {
                (Some(old), Some(new)) => {
                    (new, &*old.deleted - &*new.deleted, &*new.deleted - &*old.deleted)
                }
                (Some(old), None) => (old, RoaringBitmap::new(), old.live()),
                (None, Some(new)) => (new, new.live(), RoaringBitmap::new()),
                (None, None) => continue,
            };
            step.changes.push(FileChange { file: file.clone(), inserted, deleted });
        }
        Ok(())
    }

    pub fn table_id(&self) -> &str {
        &self.definition.metadata.id
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.definition.metadata.configuration.get(name).map(String::as_str)
    }

    /// The pipeline that writes the table.
    pub fn pipeline(&self) -> Option<uuid::Uuid> {
        self.definition.pipeline()
    }

    pub fn mode(&self) -> Mode {
        self.definition.mode()
    }

    /// All but `_rescued`.
    pub fn columns(&self) -> Result<Vec<Column>, WriterError> {
        self.definition.columns()
    }

    pub fn has_rescued(&self) -> bool {
        self.definition.has_rescued()
    }

    pub fn files(&self) -> impl Iterator<Item = &LiveFile> {
        self.files.values()
    }

    pub fn rows(&self) -> u64 {
        self.files().map(|file| u64::from(file.rows).saturating_sub(file.deleted.len())).sum()
    }

    /// Passes a file's rows to `consume` in order, with `columns` and then `_rescued`.
    pub fn read(
        &self,
        file: &LiveFile,
        columns: &[Column],
        skips_deleted: bool,
        mut consume: impl FnMut(RecordBatch) -> Result<(), WriterError>,
    ) -> Result<(), WriterError> {
        let none = RoaringBitmap::new();
        let skipped = if skips_deleted { &file.deleted } else { &none };
        let mut seen = skipped.len();
        scan::read_live_rows(&self.destination, &file.add, skipped, columns, |rows: Rows| {
            seen += rows.len() as u64;
            consume(rows.0)
        })?;
        if seen == u64::from(file.rows) { Ok(()) } else { Err(file.add.miscount()) }
    }

    /// Tells this version from another with its number, as a log has that lost its newest commits.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// The offsets that the table had at a version, by input, or None if that version is gone or another
    /// engine has changed rows since they were recorded.
    pub fn offsets_at(&self, number: u64) -> Result<Option<BTreeMap<String, u64>>, WriterError> {
        for number in (0..=number).rev() {
            match block_on(Commit::read(&self.destination, number))? {
                Some(Commit { provenance: Some(_), offsets, .. }) => return Ok(Some(offsets)),
                Some(Commit { changes_rows: false, .. }) => {}
                _ => break,
            }
        }
        Ok(None)
    }
}
