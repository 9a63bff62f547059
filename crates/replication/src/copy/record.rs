//! The record of how far a copy has come, and which of it still holds at a later snapshot. It does no I/O.
//!
//! A row that no transaction has touched stays on its page, so it is read exactly once, whichever snapshot
//! reads that page. The rows that were touched are read again by key, and take the place of what was read
//! before. Where keys are not known, a leaf that was touched is read again whole.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use waldelta_model::{
    ColumnDef, Lsn, Mode, Oid, Partition, RowKey, SOURCE_ATTNUM, Shaping, Storage, TableDef,
};
use waldelta_wal_reader::{Extent, Table, Task};
use waldelta_writer::{SavedFile, StagedFile};

use crate::fingerprint::{FIRST_USER_OID, Verdict, ancestry, compare, is_under_default, partition};

/// The integers, dates, timestamps and `uuid`.
const IMPERSONAL_TYPES: [Oid; 7] = [20, 21, 23, 1082, 1114, 1184, 2950];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Leaf {
    /// None if the stream may not have shown its changes, so that nothing read of it outlasts its snapshot.
    file: Option<Partition>,
    /// It has been read at this snapshot or at later ones. Its earlier changes do not matter.
    pub(super) since: Lsn,
    /// Later pages have only rows that were touched since.
    pages: u64,
    /// An estimate.
    rows: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Content {
    Pages(Vec<(Oid, Range<u64>)>),
    /// The rows with the keys in these segments of the journal.
    Keys(Vec<Uuid>),
}

/// Files that were written together.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Piece {
    pub(super) snapshot: Lsn,
    pub(super) content: Content,
    pub(super) saved: Vec<SavedFile>,
    pub(super) rescued_values: u64,
    /// Empty until a process that has loaded the record has found the files.
    #[serde(skip)]
    pub(super) files: Vec<StagedFile>,
}

impl Piece {
    pub(super) fn new(
        snapshot: Lsn,
        content: Content,
        files: Vec<StagedFile>,
        rescued_values: u64,
    ) -> Self {
        Self {
            snapshot,
            content,
            saved: files.iter().map(SavedFile::of).collect(),
            rescued_values,
            files,
        }
    }

    pub(super) fn pages(&self) -> &[(Oid, Range<u64>)] {
        if let Content::Pages(pages) = &self.content { pages } else { &[] }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    /// As the snapshots have had it.
    pub(super) table: Option<Arc<TableDef>>,
    pub(super) leaves: BTreeMap<Oid, Leaf>,
    /// Oldest first.
    pub(super) pieces: Vec<Piece>,
    /// The first `_seq` that no piece has.
    pub(super) next_seq: i64,
    /// Whether `table` may be from a history that a failover has undone, and so lack some old leaves.
    pub(super) is_rewound: bool,
    /// The root, if the journal has the changes of all leaves under its name.
    pub(super) via_root: Option<Oid>,
}

/// The names of the columns by which touched rows are read again. None if they cannot be, or if the keys may
/// not be written down as they are: a mask or a filter may be there to keep them out of the lake.
pub(super) fn journal_key(
    table: &TableDef,
    shaping: &Shaping,
    is_encrypted: bool,
) -> Option<Arc<[String]>> {
    let RowKey::Unique(key) = &table.key else { return None };
    let columns = key
        .iter()
        .map(|&position| &table.columns[position])
        .filter(|it| it.attnum != SOURCE_ATTNUM);
    let is_public = |column: &ColumnDef| {
        !shaping.hides(&column.name)
            && (shaping.filter.is_none() || IMPERSONAL_TYPES.contains(&column.scalar_oid))
    };
    // No index finds a composite value by its text.
    let is_fit = |column: &ColumnDef| {
        (column.scalar_oid < FIRST_USER_OID || column.inner_types.is_empty())
            && (is_encrypted || is_public(column))
    };
    columns.clone().all(is_fit).then(|| columns.map(|column| column.name.clone()).collect())
}

fn file(table: &TableDef, leaf: Oid) -> Option<Partition> {
    match table.storage {
        Storage::Heap { relfilenode } => {
            Some(Partition { oid: table.oid, relfilenode, attached: 0, membership: String::new() })
        }
        Storage::Partitioned(_) => partition(table, leaf).cloned(),
    }
}

/// Whether rows that were copied under `old` are still valid under `new`. The partitions' files are checked apart.
fn has_same_values(old: &TableDef, new: &TableDef) -> bool {
    let is_rewritten = matches!(old.storage, Storage::Heap { .. }) && old.storage != new.storage;
    let old = TableDef { storage: new.storage.clone(), ..old.clone() };
    !is_rewritten && matches!(compare(&old, new, Mode::Mirror), Verdict::InPlace { .. })
}

/// A snapshot at which a copy goes on.
pub(super) struct Visit<'a> {
    /// As the publication of all changes has it, if it is in that, and else as `own`.
    pub(super) table: &'a Table,
    /// As the target's own publication has it.
    pub(super) own: &'a TableDef,
    /// The table as the loop has it, which notes the changes of these leaves.
    pub(super) planned: &'a Table,
    pub(super) extents: &'a [Extent],
    pub(super) lsn: Lsn,
    pub(super) is_keyed: bool,
    /// Whether the stream shows updates and deletes.
    pub(super) sees_all: bool,
    /// Whether only some of the table's leaves are copied.
    pub(super) is_partial: bool,
}

impl Record {
    /// Forgets all that was read of these leaves. Rows that were read by key may be of any.
    pub(super) fn forget(&mut self, leaves: &BTreeSet<Oid>) {
        if !leaves.is_empty() {
            self.leaves.retain(|oid, _| !leaves.contains(oid));
            self.keep_pieces(|piece| {
                !piece.pages().is_empty()
                    && piece.pages().iter().all(|(it, _)| !leaves.contains(it))
            });
        }
    }

    /// Pages that are read anew may be older than what was read by key, so that goes too.
    pub(super) fn keep_pieces(&mut self, is_kept: impl Fn(&Piece) -> bool) {
        if !self.pieces.iter().all(&is_kept) {
            self.pieces.retain(|piece| is_kept(piece) && !piece.pages().is_empty());
        }
    }

    fn stale_leaves(&self, visit: &Visit<'_>, touched: &BTreeMap<Oid, Lsn>) -> BTreeSet<Oid> {
        let unfinished = BTreeSet::from_iter(self.tasks().iter().map(|(leaf, _)| *leaf));
        let wanted = BTreeSet::from_iter(visit.extents.iter().map(|it| it.leaf));
        let of_root = self.via_root.and_then(|root| touched.get(&root));
        let is_stale = |(oid, leaf): &(&Oid, &Leaf)| {
            leaf.since < visit.lsn
                && (leaf.file.is_none()
                    || !wanted.contains(oid)
                    || leaf.file != file(&visit.table.definition, **oid)
                    || touched.get(oid).max(of_root).is_some_and(|&lsn| lsn >= leaf.since)
                    || !visit.sees_all && unfinished.contains(oid))
        };
        self.leaves.iter().filter(is_stale).map(|(&oid, _)| oid).collect()
    }

    /// Keeps what still holds at this snapshot, and begins the other leaves. `touched` has, for each leaf, the
    /// last change whose row is not read again by its key.
    pub(super) fn revise(&mut self, visit: &Visit<'_>, touched: &BTreeMap<Oid, Lsn>) {
        let (table, now) = (visit.table, &visit.table.definition);
        let via_root = table.via_root.then_some(now.oid);
        let is_same = self.table.as_ref().is_some_and(|then| has_same_values(then, now));
        if !is_same || self.via_root != via_root {
            *self = Self { via_root, ..Self::default() };
        }
        let before = self.table.replace(now.clone().into());
        let is_rewound = std::mem::take(&mut self.is_rewound);
        // The journal has every row of a leaf that was created in the table since the last snapshot. Not so for one
        // that may have been filled elsewhere, been published late, or had changes without a key.
        let is_journaled = |leaf: Oid| {
            visit.is_keyed
                && !is_rewound
                && !visit.is_partial
                && via_root.is_none()
                && !is_under_default(&table.bounds, leaf)
                && !touched.contains_key(&leaf)
                && before.as_ref().is_some_and(|before| partition(before, leaf).is_none())
                && partition(now, leaf).is_some_and(|it| it.membership.is_empty())
                && ancestry(&table.bounds, leaf).all(|oid| {
                    table.born_attached.contains(&oid)
                        || before
                            .as_ref()
                            .is_some_and(|before| partition(before, oid) == partition(now, oid))
                })
                && table.born_attached.contains(&leaf)
        };
        while let stale = self.stale_leaves(visit, touched)
            && !stale.is_empty()
        {
            self.forget(&stale);
        }
        let is_read = |it: &Extent| !self.leaves.contains_key(&it.leaf) && !is_journaled(it.leaf);
        if visit.is_keyed && visit.extents.iter().any(is_read) {
            // A row may have moved from a default partition into a new leaf. Its key in the journal would then
            // delete it, so the default partition is read again.
            let defaults = self.leaves.iter().filter(|(oid, leaf)| {
                leaf.since < visit.lsn && is_under_default(&table.bounds, **oid)
            });
            self.forget(&defaults.map(|(&oid, _)| oid).collect());
            self.pieces.retain(|piece| !piece.pages().is_empty());
        }
        let planned = &visit.planned.definition;
        for &Extent { leaf, pages, rows, .. } in visit.extents {
            let (current, is_journaled) = (file(now, leaf), is_journaled(leaf));
            let is_watched = (is_journaled || file(visit.own, leaf) == file(planned, leaf))
                && (&now.columns, &now.key, table.via_root)
                    == (&planned.columns, &planned.key, visit.planned.via_root);
            self.leaves.entry(leaf).or_insert(match is_watched && is_journaled {
                true => Leaf { file: current, since: Lsn::default(), pages: 0, rows: 0 },
                false => {
                    Leaf { file: current.filter(|_| is_watched), since: visit.lsn, pages, rows }
                }
            });
        }
    }

    /// The pages that are still to be read.
    fn tasks(&self) -> Vec<(Oid, Range<u64>)> {
        let mut done = Vec::from_iter(self.pieces.iter().flat_map(Piece::pages));
        done.sort_by_key(|(leaf, pages)| (*leaf, pages.start));
        let (mut done, mut tasks) = (done.into_iter().peekable(), Vec::new());
        for (&oid, leaf) in &self.leaves {
            let mut next = 0;
            while let Some((_, pages)) = done.next_if(|(other, _)| *other == oid) {
                tasks.push((oid, next..pages.start));
                next = pages.end;
            }
            tasks.push((oid, next..leaf.pages));
        }
        tasks.retain(|(_, pages)| !pages.is_empty());
        tasks
    }

    pub(super) fn unread_pages(&self) -> Vec<Task> {
        self.tasks().into_iter().map(|(leaf, pages)| Task::Pages { leaf, pages }).collect()
    }

    /// Whether changes since an earlier snapshot matter.
    pub(super) fn spans_snapshots(&self, lsn: Lsn) -> bool {
        self.leaves.values().any(|leaf| leaf.since < lsn)
    }

    pub(super) fn has_read(&self, segment: Uuid) -> bool {
        self.pieces
            .iter()
            .any(|piece| matches!(&piece.content, Content::Keys(all) if all.contains(&segment)))
    }

    /// The rows that have been read by their pages, and how many there may be in all.
    pub(super) fn rows(&self) -> (u64, u64) {
        let files = self
            .pieces
            .iter()
            .filter(|piece| !piece.pages().is_empty())
            .flat_map(|piece| &piece.saved);
        (files.map(SavedFile::rows).sum(), self.leaves.values().map(|leaf| leaf.rows).sum())
    }

    /// After a failover, forgets what was read past the point where the new timeline left the old.
    pub(super) fn rewind_to(&mut self, fork: Lsn) {
        let lost = self.leaves.iter().filter(|(_, leaf)| leaf.since > fork).map(|(&oid, _)| oid);
        self.forget(&lost.collect());
        self.keep_pieces(|piece| piece.snapshot <= fork);
        self.is_rewound = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two leaves of ten pages, begun at the snapshots 1 and 3.
    fn record() -> Record {
        let leaf = |since| Leaf { file: None, since: Lsn(since), pages: 10, rows: 0 };
        let piece = |lsn, content| Piece::new(Lsn(lsn), content, Vec::new(), 0);
        let pieces = vec![
            piece(1, Content::Pages(vec![(1, 0..2), (1, 5..6)])),
            piece(3, Content::Pages(vec![(1, 8..10), (2, 0..4)])),
            piece(3, Content::Keys(vec![Uuid::nil()])),
        ];
        Record { leaves: [(1, leaf(1)), (2, leaf(3))].into(), pieces, ..Record::default() }
    }

    #[test]
    fn the_pages_that_no_piece_has_are_left() {
        assert_eq!(record().tasks(), [(1, 2..5), (1, 6..8), (2, 4..10)]);
        assert!(record().has_read(Uuid::nil()));
    }

    #[test]
    fn a_leaf_that_is_forgotten_takes_its_pieces_and_the_rows_read_by_key() {
        let mut record = record();
        record.forget(&[2].into());
        assert_eq!(record.tasks(), [(1, 2..5), (1, 6..10)]);
        assert!(!record.has_read(Uuid::nil()));
    }

    #[test]
    fn nothing_from_past_a_fork_is_kept() {
        for (fork, pieces, leaves) in [(0, 0, 0), (2, 1, 1), (3, 3, 2)] {
            let mut record = record();
            record.rewind_to(Lsn(fork));
            assert_eq!((record.pieces.len(), record.leaves.len()), (pieces, leaves), "fork {fork}");
        }
    }
}
