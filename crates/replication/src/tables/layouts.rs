//! How the tuples of each of a target's relations fit it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use waldelta_model::{Mode, Oid, TableDef};
use waldelta_state::Earlier;
use waldelta_wal_reader::Table;
use waldelta_wal_reader::pgoutput::Relation;

use crate::transform::{Alignment, Layout, Sighting, align, looks_current};

/// The columns that tuples are to fit. [`Layout::new`] and [`Sighting`] say what each is.
pub(super) struct Target<'a> {
    pub(super) definition: &'a TableDef,
    pub(super) dropped: &'a [i16],
    pub(super) mode: Mode,
    pub(super) label: Option<&'a str>,
}

#[derive(Default)]
pub(crate) struct Layouts {
    known: HashMap<Oid, Arc<Layout>>,
    /// The messages that were read by a description that may be older. A
    /// column that is dropped and added again can leave a message as it was.
    unconfirmed: Vec<(Relation, Alignment)>,
    /// All relations that have had a layout.
    met: HashSet<Oid>,
}

impl Layouts {
    #[inline]
    pub(super) fn get(&self, relation: Oid) -> Option<&Arc<Layout>> {
        self.known.get(&relation)
    }

    pub(super) fn met(&self) -> impl Iterator<Item = Oid> {
        self.met.iter().copied()
    }

    pub(super) fn forget(&mut self, relation: Oid) {
        self.known.remove(&relation);
    }

    pub(super) fn forget_all(&mut self) {
        self.known.clear();
    }

    pub(super) fn learn(
        &mut self,
        relation: &Relation,
        (table, earlier): (&Table, Option<&Earlier>),
        target: &Target<'_>,
        is_newer: bool,
    ) {
        self.forget(relation.oid);
        let alignment = align(relation, table, earlier.map(|it| &*it.definition));
        // A message with fewer columns is from before some were added, or from after some were dropped.
        let is_whole =
            table.layouts.get(&relation.oid).is_some_and(|own| own.len() == relation.columns.len());
        let is_usual = looks_current(relation, table) && (is_whole || earlier.is_some());
        let Some(alignment) = alignment.filter(|_| is_newer || is_usual) else { return };
        let seen =
            Sighting { relation, alignment: &alignment, table, earlier, label: target.label };
        if let Some(layout) = Layout::new(&seen, target.definition, target.dropped, target.mode) {
            self.known.insert(relation.oid, layout.into());
            self.met.insert(relation.oid);
            self.unconfirmed
                .extend((!is_newer && !table.is_merged).then(|| (relation.clone(), alignment)));
        }
    }

    /// A newer description has shown the same columns.
    pub(crate) fn confirm(&mut self) {
        self.unconfirmed.clear();
    }

    /// A newer description has shown other columns. Returns whether the messages that were decoded already mean
    /// the same under those.
    pub(crate) fn confirm_by(&mut self, table: &Table, earlier: &Earlier) -> bool {
        self.forget_all();
        let (now, before) = (&table.definition, &earlier.definition);
        let is_same = |(relation, alignment): (Relation, Alignment)| {
            // Under FULL, the message does not show a spell without a key.
            (!relation.identity_is_full || now.key_constraint == before.key_constraint)
                && (now.dropped_columns == before.dropped_columns
                    || align(&relation, table, Some(before)) == Some(alignment))
        };
        self.unconfirmed.drain(..).all(is_same)
    }
}
