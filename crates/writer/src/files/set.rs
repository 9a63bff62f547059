//! A table's data files, with the deletions and additions that the next commit will make.

use std::collections::HashSet;
use std::sync::Arc;

use roaring::RoaringBitmap;
use waldelta_model::TableSchema;

use super::deletion_vector::VectorFile;
use super::new_file::FileKind;
use super::row_cache::entry_path;
use super::staged::StagedFile;
use super::view::FileView;
use super::write::FileWriter;
use super::{deletion_vector, scan, statistics};
use crate::destination::{Destination, Reservation};
use crate::error::WriterError;
use crate::index::{Key, KeyDeriver, Offer, Run, run_path, sorted};
use crate::log::{Action, Add};
use crate::threads::two_at_a_time;

/// A file's position in [`Files::live`], and a row's in that file. It is valid until files
/// are next added or committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RowAddress {
    pub(crate) file: u32,
    pub(crate) row: u32,
}

pub(crate) struct DataFile {
    /// As last committed.
    pub(crate) add: Add,
    pub(crate) rows: u32,
    /// Committed and pending deletions. Empty until [`Files::load_vectors`].
    pub(crate) deleted: RoaringBitmap,
    /// The rows that have been deleted since the last commit.
    pub(crate) ended: RoaringBitmap,
    /// The bytes of the deletion vectors that this writer has written for it.
    pub(crate) vector_bytes: u64,
    run: Option<Arc<Run>>,
    /// Keeps vacuum away until the file is committed. None for a committed file.
    staged: Option<Arc<Reservation>>,
}

impl DataFile {
    pub(crate) fn view(&self) -> FileView {
        FileView { add: self.add.clone(), rows: self.rows, deleted: self.deleted.clone() }
    }

    /// Marks rows as deleted. Call after [`Files::load_vectors`].
    pub(crate) fn end(&mut self, rows: &RoaringBitmap) {
        self.ended |= rows - &self.deleted;
        self.deleted |= rows;
    }

    pub(crate) fn run(&self) -> Option<Arc<Run>> {
        self.run.clone()
    }

    pub(crate) fn is_staged(&self) -> bool {
        self.staged.is_some()
    }

    /// Whether a copy has left its rows to be partitioned once they are staged.
    pub(crate) fn is_mixed(&self, schema: &TableSchema) -> bool {
        self.add.partition_values.is_empty() && !schema.layout.partition_by.is_empty()
    }

    fn committed_deletions(&self) -> u64 {
        self.add.deletion_vector.as_ref().map_or(0, |vector| vector.cardinality)
    }

    /// False until [`Files::load_vectors`] has succeeded, if the file has a deletion vector.
    pub(crate) fn has_its_vector(&self) -> bool {
        self.deleted.len() >= self.committed_deletions()
    }

    pub(crate) fn live_rows(&self) -> u64 {
        u64::from(self.rows).saturating_sub(self.deleted.len().max(self.committed_deletions()))
    }
}

pub(crate) struct Files {
    destination: Destination,
    /// Oldest first, as far as we know.
    pub(crate) live: Vec<DataFile>,
    pub(crate) removed: Vec<DataFile>,
    /// Whether a file that was added has `_rescued`.
    pub(crate) have_rescued: bool,
    vectors_loaded: bool,
    /// Whether every run has been checked whole since it was opened.
    runs_checked: bool,
}

impl Files {
    pub(crate) fn new(
        destination: &Destination,
        stored: Vec<(Add, Option<usize>)>,
    ) -> Result<Self, WriterError> {
        let mut live = Vec::new();
        for (add, rows) in stored.into_iter().rev() {
            let rows = rows.map_or_else(|| scan::count_rows(destination, &add), Ok)?;
            let rows = u32::try_from(rows).map_err(|_| WriterError::Unsupported {
                feature: "a file of over four billion rows".into(),
            })?;
            live.push(DataFile {
                add,
                rows,
                deleted: RoaringBitmap::new(),
                ended: RoaringBitmap::new(),
                vector_bytes: 0,
                run: None,
                staged: None,
            });
        }
        let files = Self { live, vectors_loaded: false, ..Self::none(destination) };
        files.sweep_cache();
        Ok(files)
    }

    /// For files that are put together beside the table's own.
    pub(crate) fn none(destination: &Destination) -> Self {
        let (live, removed, have_rescued, runs_checked) = Default::default();
        Self {
            destination: destination.clone(),
            live,
            removed,
            have_rescued,
            vectors_loaded: true,
            runs_checked,
        }
    }

    /// The staged files that have live rows.
    pub(crate) fn into_staged(self) -> Vec<StagedFile> {
        let has_rescued = self.have_rescued;
        let staged = |DataFile { add, rows, deleted, run, staged, .. }| {
            Some(StagedFile { add, rows, run, has_rescued, deleted, reservation: staged? })
        };
        self.live.into_iter().filter(|file| file.live_rows() > 0).filter_map(staged).collect()
    }

    /// Deletes what a crash or another writer left in the cache without a data file. While the row cache is
    /// off, all of its entries go.
    pub(crate) fn sweep_cache(&self) {
        let destination = &self.destination;
        let list = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten();
        let cached = list(&destination.cache).chain(list(&destination.cached_rows));
        let cached: Vec<_> = cached.map(|entry| entry.path()).collect();
        let staged = destination.staged().clone();
        let names = self.live.iter().map(|file| &file.add.path).chain(&staged);
        let paths = |name: &String| {
            let entry = destination.row_cache().map(|_| entry_path(destination, name));
            entry.into_iter().chain([run_path(destination, name)])
        };
        let needed: HashSet<_> = names.flat_map(paths).collect();
        for path in cached.iter().filter(|path| !needed.contains(*path)) {
            let _ = std::fs::remove_file(path);
        }
    }

    pub(crate) fn rows(&self) -> u64 {
        self.live.iter().map(DataFile::live_rows).sum()
    }

    pub(crate) fn views(&mut self) -> Result<Vec<FileView>, WriterError> {
        self.load_vectors()?;
        Ok(self.live.iter().map(DataFile::view).collect())
    }

    /// Refuses files that a commit already names, as after a commit that only seemed to fail. The next
    /// commit would otherwise name one path twice.
    pub(crate) fn check_new(&self, files: &[StagedFile]) -> Result<(), WriterError> {
        let known: HashSet<_> =
            self.live.iter().chain(&self.removed).map(|file| &file.add.path).collect();
        match files.iter().find(|file| known.contains(&file.add.path)) {
            Some(file) => {
                Err(WriterError::Altered { reason: format!("it already has {}", file.add.path) })
            }
            None => Ok(()),
        }
    }

    pub(crate) fn extend(&mut self, files: Vec<StagedFile>) {
        for StagedFile { add, rows, run, has_rescued, deleted, reservation } in files {
            self.have_rescued |= has_rescued;
            // A run that is opened from the cache may be damaged.
            self.runs_checked &= run.is_some();
            let (ended, staged) = (deleted.clone(), Some(reservation));
            self.live.push(DataFile { add, rows, ended, deleted, vector_bytes: 0, run, staged });
        }
    }

    pub(crate) fn remove_where(&mut self, mut unwanted: impl FnMut(&DataFile) -> bool) {
        self.removed.extend(self.live.extract_if(.., |file| unwanted(file)));
    }

    pub(crate) fn remove_all(&mut self, schema: &TableSchema) -> Result<(), WriterError> {
        if schema.layout.change_feed {
            self.load_vectors()?;
        }
        self.remove_where(|_| true);
        Ok(())
    }

    /// Each live file, with its position.
    pub(crate) fn numbered(&self) -> impl Iterator<Item = (&Add, u32)> {
        self.live.iter().map(|file| &file.add).zip(0..)
    }

    pub(crate) fn load_vectors(&mut self) -> Result<(), WriterError> {
        if !self.vectors_loaded {
            let descriptors: Vec<_> =
                self.live.iter().map(|f| f.add.deletion_vector.as_ref()).collect();
            let vectors = deletion_vector::read(&self.destination, &descriptors)?;
            self.live.iter_mut().zip(vectors).for_each(|(file, vector)| file.deleted |= vector);
            self.vectors_loaded = true;
        }
        Ok(())
    }

    /// Opens each file's run, and builds those that are missing from the files themselves.
    fn load_runs(&mut self, keys: &KeyDeriver) -> Result<(), WriterError> {
        for file in
            self.live.iter_mut().filter(|file| file.run.as_deref().is_none_or(Run::was_truncated))
        {
            file.run = Run::open(&self.destination, &file.add.path, keys, file.rows as usize)
                .map(Arc::new);
        }
        self.build_runs(keys)
    }

    fn build_runs(&mut self, keys: &KeyDeriver) -> Result<(), WriterError> {
        let destination = &self.destination;
        let missing: Vec<_> = self.live.iter_mut().filter(|file| file.run.is_none()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let (table, files) = (destination.folder.location(), missing.len());
        tracing::info!(table, files, "indexing files that the cache lacks");
        two_at_a_time(missing, |file| {
            let mut row_keys = Vec::new();
            scan::read_file(destination, &file.add, &keys.columns_to_read(), None, |rows| {
                keys.of_keys(&rows).map(|batch| row_keys.extend(batch))
            })?;
            if row_keys.len() != file.rows as usize {
                return Err(file.add.miscount());
            }
            file.run = Some(Run::create(destination, &file.add.path, keys, &row_keys)?.into());
            Ok(())
        })
    }

    fn rebuild_damaged_runs(&mut self, keys: &KeyDeriver) -> Result<(), WriterError> {
        for file in &mut self.live {
            file.run.take_if(|run| !run.is_intact());
        }
        self.runs_checked = true;
        self.build_runs(keys)
    }

    /// Deletes one live row for each key, and says where it was.
    pub(crate) fn delete(
        &mut self,
        keys: &KeyDeriver,
        wanted: &[Key],
    ) -> Result<Vec<Option<RowAddress>>, WriterError> {
        let mut found = vec![None; wanted.len()];
        if self.probe(keys, wanted, &mut found)? > 0 {
            self.rebuild_damaged_runs(keys)?;
            let count = self.probe(keys, wanted, &mut found)?;
            if count > 0 {
                return Err(WriterError::RowsNotFound { count });
            }
        }
        Ok(found)
    }

    /// Deletes a live row for each key that has one.
    pub(crate) fn delete_if_present(
        &mut self,
        keys: &KeyDeriver,
        wanted: &[Key],
    ) -> Result<Vec<Option<RowAddress>>, WriterError> {
        if !wanted.is_empty() && !self.runs_checked {
            self.load_runs(keys)?;
            self.rebuild_damaged_runs(keys)?;
        }
        let mut found = vec![None; wanted.len()];
        self.probe(keys, wanted, &mut found).map(|_| found)
    }

    /// For each key, whether a live staged row has it. Those rows are added to `paired`, by file.
    pub(crate) fn pair(&self, wanted: &[Key], paired: &mut [RoaringBitmap]) -> Vec<bool> {
        self.pair_among(wanted, paired, DataFile::is_staged)
    }

    /// Makes every file's deletion vector and run ready for [`Files::pair_among`].
    pub(crate) fn load_all(&mut self, keys: &KeyDeriver) -> Result<(), WriterError> {
        self.load_vectors()?;
        self.load_runs(keys)
    }

    /// As [`Files::pair`], for the chosen files.
    pub(crate) fn pair_among(
        &self,
        wanted: &[Key],
        paired: &mut [RoaringBitmap],
        is_chosen: impl Fn(&DataFile) -> bool,
    ) -> Vec<bool> {
        let ((order, sorted), mut found) = (sorted(wanted), vec![false; wanted.len()]);
        for (file, paired) in self.live.iter().zip(paired).filter(|(file, _)| is_chosen(file)) {
            let Some(run) = file.run.as_ref().filter(|run| !run.was_truncated()) else { continue };
            run.probe(&sorted, |position, row| match &mut found[order[position] as usize] {
                true => Offer::NotNeeded,
                found if !file.deleted.contains(row) && paired.insert(row) => {
                    *found = true;
                    Offer::Taken
                }
                _ => Offer::Declined,
            });
        }
        found
    }

    /// Replaces each of these files by new ones with its live rows.
    pub(crate) fn rewrite(
        &mut self,
        schema: &TableSchema,
        is_chosen: impl Fn(&DataFile) -> bool,
    ) -> Result<(), WriterError> {
        let chosen = self.live.iter().filter(|file| is_chosen(file) && file.live_rows() > 0);
        let (chosen, mut rewritten) = (Vec::from_iter(chosen), Vec::new());
        // Files with the rows of many partitions would each make a file for every one.
        for group in chosen.chunk_by(|a, b| a.is_mixed(schema) && b.is_mixed(schema)) {
            let mut output =
                FileWriter::of_kind(&self.destination, schema, FileKind::of(&group[0].add));
            for file in group {
                file.view()
                    .read_live(&self.destination, &schema.columns, |rows| output.write(&rows))?;
            }
            rewritten.extend(output.finish()?);
        }
        self.remove_where(is_chosen);
        self.extend(rewritten);
        Ok(())
    }

    /// Returns how many keys are still without a row.
    fn probe(
        &mut self,
        keys: &KeyDeriver,
        wanted: &[Key],
        found: &mut [Option<RowAddress>],
    ) -> Result<usize, WriterError> {
        let mut open = found.iter().filter(|address| address.is_none()).count();
        if open == 0 {
            return Ok(0);
        }
        self.load_vectors()?;
        self.load_runs(keys)?;
        let (order, sorted) = sorted(wanted);
        for (number, file) in self.live.iter_mut().enumerate().rev() {
            let Some(run) = file.run.as_ref().filter(|_| open > 0) else { break };
            run.probe(&sorted, |position, row| {
                let address = &mut found[order[position] as usize];
                if address.is_some() {
                    Offer::NotNeeded
                } else if file.deleted.insert(row) {
                    *address = Some(RowAddress { file: number as u32, row });
                    file.ended.insert(row);
                    open -= 1;
                    Offer::Taken
                } else {
                    Offer::Declined
                }
            });
            run.release_after(sorted.len());
        }
        Ok(open)
    }

    /// Takes all that is pending as committed, and returns the actions that make it so. Their
    /// deletion vectors are durable, and the reservations must outlive the commit.
    pub(crate) fn settle(
        &mut self,
        data_change: bool,
    ) -> Result<(Vec<Action>, Vec<Arc<Reservation>>), WriterError> {
        self.remove_where(|file| file.live_rows() == 0);
        let (mut actions, mut reservations) = (Vec::new(), Vec::new());
        for file in self.removed.drain(..) {
            if file.staged.is_none() {
                actions.push(Action::Remove(file.add.to_remove(data_change, true)));
            }
            let _ = std::fs::remove_file(run_path(&self.destination, &file.add.path));
            let _ = std::fs::remove_file(entry_path(&self.destination, &file.add.path));
        }
        let mut vectors = VectorFile::new();
        for file in &mut self.live {
            let has_new_deletions = !std::mem::take(&mut file.ended).is_empty();
            match file.staged.take() {
                Some(reservation) => reservations.push(reservation),
                None if has_new_deletions => {
                    actions.push(Action::Remove(file.add.to_remove(data_change, false)));
                }
                None => continue,
            }
            if has_new_deletions {
                let vector = vectors.push(&file.deleted)?;
                file.vector_bytes += u64::from(vector.size_in_bytes);
                file.add.deletion_vector = Some(vector);
                file.add.stats = statistics::loosened(file.add.stats.as_deref(), file.rows);
            }
            file.add.data_change = data_change;
            actions.push(Action::Add(file.add.clone()));
        }
        reservations.push(vectors.write(&self.destination)?.into());
        Ok((actions, reservations))
    }
}
