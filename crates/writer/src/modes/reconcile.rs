//! Brings a table into line with a copy of its source, and keeps what only the table has.

use std::collections::HashSet;
use std::ops::RangeBounds;

use deltalake::arrow::compute::is_null;
use roaring::RoaringBitmap;
use waldelta_model::{Column, Mode, RowKey, Stamp, added};

use super::Stager;
use super::history::open_rows;
use super::lookup::{Lookup, RankedRow};
use crate::changes::{PartReplacement, StagedCopy};
use crate::error::WriterError;
use crate::files::{StagedFile, scan};
use crate::index::KeyDeriver;

impl Stager<'_> {
    pub(super) fn reconcile(&mut self, copy: StagedCopy) -> Result<(), WriterError> {
        self.properties.note_copy(
            self.stored,
            copy.snapshot.time,
            self.destination.owner.lineage.epoch,
        );
        self.reconcile_except(copy, &[])
    }

    /// As [`Stager::reconcile`], for one part's rows alone.
    pub(super) fn replace_part(&mut self, part: PartReplacement) -> Result<(), WriterError> {
        self.files.check_new(&part.copy.files)?;
        self.properties.copied_at = self.properties.copied_at.max(part.copy.snapshot.time);
        let own = match self.stored.mode {
            Mode::Append => return self.reconcile_except(part.copy, &[]),
            _ => part.find(self.destination, self.files, self.has_rescued)?,
        };
        if self.stored.mode.is_mirror() {
            self.end_rows(&own, ..);
            self.files.extend(part.copy.files);
            return Ok(());
        }
        let stamp = Stamp { time: self.properties.copied_at, ..part.copy.snapshot };
        if self.stored.mode == Mode::Changelog {
            return self.log_replacement(own, part.copy.files, stamp);
        }
        if part.copy.files.is_empty() {
            return self.close_among(own, stamp);
        }
        let others = self.files.views()?.into_iter().zip(own).map(|(file, own)| file.live() - own);
        self.reconcile_except(part.copy, &Vec::from_iter(others))
    }

    /// `others` has, by file, the stored rows of which the copy says nothing.
    fn reconcile_except(
        &mut self,
        StagedCopy { files, snapshot, .. }: StagedCopy,
        others: &[RoaringBitmap],
    ) -> Result<(), WriterError> {
        self.lookups.lookup = Lookup::default();
        let (first, mode) = (self.files.live.len(), self.stored.mode);
        if mode == Mode::Append {
            return self.add_missing(files);
        }
        if mode == Mode::Changelog && first > 0 {
            self.log_truncate(snapshot)?;
        }
        let adds: Vec<_> =
            files.iter().map(|file| (file.add.clone(), file.deleted.clone())).collect();
        self.files.extend(files);
        if mode.closing_column().is_none() || first == 0 {
            return Ok(());
        }
        let all: Vec<usize> = (0..self.stored.source_columns().len()).collect();
        let (mut differing, known) = self.pair(all.clone(), first, others)?;
        self.end_rows(&known, first..);
        // Without a key that all rows have, only its older columns show that a row has gained a value and is not gone.
        let is_older = |column: &usize| {
            !self.reformed.contains(column)
                && !self.stored.columns[*column].earlier_forms.contains(Column::ABSENT)
        };
        let older = Vec::from_iter(all.iter().copied().filter(is_older));
        if mode == Mode::SoftDelete && older != all && !self.have_key(&differing[..first])? {
            let matched = Vec::from_iter(
                self.files
                    .views()?
                    .iter()
                    .zip(&differing)
                    .take(first)
                    .map(|(file, differing)| file.live() - differing),
            );
            let (gone, _) = self.pair(older, first, &matched)?;
            self.end_rows(
                &Vec::from_iter(
                    differing.iter().zip(&gone).map(|(differing, gone)| differing - gone),
                ),
                ..first,
            );
            differing = gone;
        }
        differing.truncate(first);
        self.close_among(differing, snapshot)?;
        let keys = self.keys();
        for (add, deleted) in adds.iter().filter(|_| mode == Mode::SoftDelete) {
            let mut present = Vec::new();
            scan::read_live_rows(self.destination, add, deleted, &keys.columns, |rows| {
                keys.of_keys(&rows).map(|keys| present.extend(keys))
            })?;
            self.remove_tombstones(&present)?;
        }
        // Most of the copy's rows usually matched stored ones and were ended, so its files are rewritten.
        let copied: HashSet<_> = adds.into_iter().map(|(add, _)| add.path).collect();
        self.files
            .rewrite(self.stored, |file| !file.ended.is_empty() && copied.contains(&file.add.path))
    }

    /// Whether the current ones of these rows, by file, have the key as the copy does. Each earlier rebuild saw to
    /// that, but a column may have been added since.
    fn have_key(&self, rows: &[RoaringBitmap]) -> Result<bool, WriterError> {
        let RowKey::Unique(key) = &self.stored.key else { return Ok(false) };
        if key.iter().any(|column| self.reformed.contains(column)) {
            return Ok(false);
        }
        let columns = key.iter().map(|&column| &self.stored.columns[column]);
        for column in columns.filter(|column| column.earlier_forms.contains(Column::ABSENT)) {
            for (file, rows) in
                self.files.live.iter().zip(rows).filter(|(_, rows)| !rows.is_empty())
            {
                let lacking = scan::select(
                    self.destination,
                    &file.add,
                    std::slice::from_ref(column),
                    |rows| Ok(is_null(rows.0.column(0))?),
                )?;
                if !(lacking & rows).is_disjoint(&open_rows(
                    self.destination,
                    &file.add,
                    added::DELETED_AT,
                )?) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Adds those of a copy's rows that an `append` table lacks.
    pub(super) fn add_missing(&mut self, copy: Vec<StagedFile>) -> Result<(), WriterError> {
        let (first, is_empty) = (self.files.live.len(), copy.is_empty());
        self.files.load_vectors()?;
        self.files.extend(copy);
        if first > 0 && !is_empty {
            let columns = match self.stored.has_steady_key() {
                true => self.stored.key_columns(),
                false => self.stored.steady_columns(),
            };
            let (_, known) = self.pair(columns, first, &[])?;
            self.end_rows(&known, first..);
        }
        if let Some(window) =
            self.stored.window.as_ref().filter(|_| !is_empty || self.properties.watermark.is_none())
        {
            self.dedupe_copy(window, first)?;
        }
        Ok(())
    }

    fn end_rows(&mut self, rows: &[RoaringBitmap], files: impl RangeBounds<usize>) {
        let numbered = self.files.live.iter_mut().zip(rows).enumerate();
        numbered
            .filter(|(number, _)| files.contains(number))
            .for_each(|(_, (file, rows))| file.end(rows));
    }

    /// Pairs stored rows, but for those in `except`, with rows of a copy that are equal in these columns.
    /// The copy is the files from `first` on. Returns, by file, the stored rows that found no partner,
    /// and the copy's that did.
    fn pair(
        &mut self,
        columns: Vec<usize>,
        first: usize,
        except: &[RoaringBitmap],
    ) -> Result<(Vec<RoaringBitmap>, Vec<RoaringBitmap>), WriterError> {
        self.files.load_vectors()?;
        let (keys, mut lookup) = (
            KeyDeriver::over(self.stored, columns, self.destination.owner.pipeline),
            Lookup::default(),
        );
        lookup.open(self.destination, self.files.numbered(), &keys)?;
        let mut marked = [(); 2].map(|()| vec![RoaringBitmap::new(); self.files.live.len()]);
        let counts = |entry: &RankedRow| {
            entry.is_live_in(self.files)
                && except.get(entry.file as usize).is_none_or(|rows| !rows.contains(entry.row))
        };
        lookup.for_each_key(counts, |entries| {
            let (stored, copied) =
                entries.split_at(entries.partition_point(|entry| (entry.file as usize) < first));
            let pairs = stored.len().min(copied.len());
            for (marked, entries) in marked.iter_mut().zip([&stored[pairs..], &copied[..pairs]]) {
                entries.iter().for_each(|entry| _ = marked[entry.file as usize].insert(entry.row));
            }
        });
        Ok(marked.into())
    }
}
