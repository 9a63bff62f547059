//! Brings a table into line with a copy of its source, and keeps what only the table has.

use std::collections::HashSet;

use roaring::RoaringBitmap;
use waldelta_model::Mode;

use super::Stager;
use crate::key::KeyDeriver;
use crate::lookup::{Entry, Lookup};
use crate::{StagedCopy, StagedFile, WriterError, scan};

impl Stager<'_> {
    pub(super) fn reconcile(
        &mut self,
        StagedCopy { files, snapshot, .. }: StagedCopy,
    ) -> Result<(), WriterError> {
        self.ledger.note_copy(snapshot.time, self.destination.owner.lineage.epoch);
        let (first, mode) = (self.files.live.len(), self.stored.mode);
        if mode == Mode::Append {
            return self.add_missing(files);
        }
        if mode == Mode::Changelog && first > 0 {
            self.log_truncate(snapshot)?;
        }
        let adds: Vec<_> = files.iter().map(|file| file.add.clone()).collect();
        self.files.extend(files);
        if mode.closing_column().is_none() || first == 0 {
            return Ok(());
        }
        let mut differing =
            self.drop_known((0..self.stored.source_columns().len()).collect(), first)?;
        differing.truncate(first);
        self.close_among(differing, snapshot)?;
        let keys = self.keys();
        for add in adds.iter().filter(|_| mode == Mode::SoftDelete) {
            let mut present = Vec::new();
            scan::read_file(self.destination, add, &keys.columns, None, |rows| {
                keys.of_keys(&rows).map(|keys| present.extend(keys))
            })?;
            self.remove_tombstones(&present)?;
        }
        // Mostly there is little left of the copy.
        let copied: HashSet<_> = adds.into_iter().map(|add| add.path).collect();
        self.files
            .rewrite(self.stored, |file| !file.ended.is_empty() && copied.contains(&file.add.path))
    }

    /// Adds those of a copy's rows that an `append` table lacks.
    pub(super) fn add_missing(&mut self, copy: Vec<StagedFile>) -> Result<(), WriterError> {
        let (first, is_empty) = (self.files.live.len(), copy.is_empty());
        self.files.load_vectors()?;
        self.files.extend(copy);
        if first > 0 && !is_empty {
            self.drop_known(self.stored.key_columns(), first)?;
        }
        if let Some(window) =
            self.stored.window.as_ref().filter(|_| !is_empty || self.ledger.watermark.is_none())
        {
            self.dedupe_copy(window, first)?;
        }
        let is_partitioned = !self.stored.layout.partition_by.is_empty();
        self.files
            .rewrite(self.stored, |file| is_partitioned && file.add.partition_values.is_empty())
    }

    /// Pairs stored rows with rows of a copy, which is the files from `first` on, that are equal in
    /// these columns, and drops the latter. Returns the stored rows that are left over.
    fn drop_known(
        &mut self,
        columns: Vec<usize>,
        first: usize,
    ) -> Result<Vec<RoaringBitmap>, WriterError> {
        self.files.load_vectors()?;
        let (keys, mut lookup) = (
            KeyDeriver::over(self.stored, columns, self.destination.owner.pipeline),
            Lookup::default(),
        );
        lookup.open(self.destination, self.files.numbered(), &keys)?;
        let mut marked = vec![RoaringBitmap::new(); self.files.live.len()];
        lookup.for_each_key(
            |entry| self.files.has(entry),
            |entries| {
                let (stored, copied) = entries
                    .split_at(entries.partition_point(|entry| (entry.file as usize) < first));
                let pairs = stored.len().min(copied.len());
                for Entry { file, row, .. } in stored[pairs..].iter().chain(&copied[..pairs]) {
                    marked[*file as usize].insert(*row);
                }
            },
        );
        self.files.live.iter_mut().zip(&marked).skip(first).for_each(|(file, rows)| file.end(rows));
        Ok(marked)
    }
}
