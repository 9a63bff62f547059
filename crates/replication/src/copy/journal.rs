//! The loop's side of a copy that can be resumed: it notes which rows the stream touches.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use tokio_util::task::AbortOnDropHandle;
use waldelta_model::{Cell, Lsn, Oid, Target};
use waldelta_state::open;
use waldelta_wal_reader::SourceError;
use waldelta_wal_reader::Table;
use waldelta_wal_reader::pgoutput::{Change, Relation};

use super::Scope;
use super::progress::{JournalStore, Manifest, Progress, Purpose, Replaced, Saving, file_prefix};
use super::record::journal_key;
use crate::error::Error;
use crate::transform::MaskKey;

pub(crate) struct Journal {
    progress: Arc<Progress>,
    /// The names of the key's columns, if rows are noted by their keys.
    key: Option<Arc<[String]>>,
    /// For each relation, where its tuples have those. None if its changes do not say which row they are of.
    places: HashMap<Oid, Option<Vec<usize>>>,
    /// The relations whose changes it notes, if its copy is of some parts only.
    only: Option<BTreeSet<Oid>>,
    /// The root, if the changes of its leaves arrive as its own.
    via_root: Option<Oid>,
    /// Whether its copy has been handed over, so that a commit may get its files.
    is_spent: bool,
    saver: AbortOnDropHandle<()>,
}

fn places(relation: &Relation, key: &[String]) -> Option<Vec<usize>> {
    key.iter().map(|name| relation.columns.iter().position(|it| it.name == *name)).collect()
}

/// Whether the relation's changes say which key a row had before.
fn is_identified_by(relation: &Relation, key: &[String]) -> bool {
    let identity = || relation.columns.iter().filter(|it| it.in_identity);
    key.iter().all(|name| identity().any(|it| it.name == *name))
        && (relation.identity_is_full || identity().count() == key.len())
}

impl Journal {
    fn start(store: JournalStore, manifest: Manifest, saving: Saving) -> Self {
        let Manifest { record, purpose, .. } = &manifest;
        let key = (record.table.as_ref())
            .and_then(|table| journal_key(table, &purpose.shaping, store.secret.is_some()));
        let is_partial = matches!(purpose.replaced, Replaced::Parts(_));
        let only = is_partial.then(|| record.leaves.keys().copied().collect());
        let via_root = record.via_root;
        let progress = Arc::new(Progress::new(store, manifest, saving));
        let saver = AbortOnDropHandle::new(tokio::spawn(progress.clone().keep_saving()));
        Self { progress, key, places: HashMap::default(), only, via_root, is_spent: false, saver }
    }

    /// It must get each of the table's changes from before the copy's first snapshot is taken.
    pub(crate) fn new(store: JournalStore, purpose: Purpose) -> Self {
        let (record, segments, touched, changed, until) = Default::default();
        let secret = store.secret.as_ref().map(MaskKey::name);
        let manifest = Manifest { purpose, record, secret, segments, touched, changed, until };
        Self::start(store, manifest, Saving::NotYet)
    }

    /// Call before each attempt, with the table as the catalog now shows it.
    pub(crate) fn expect(&mut self, table: &Table, scope: &Scope) {
        let (is_encrypted, state) = (self.progress.is_encrypted(), self.progress.state());
        self.key = journal_key(&table.definition, &state.manifest.purpose.shaping, is_encrypted);
        self.via_root = table.via_root.then_some(table.definition.oid);
        self.places.clear();
        if let (Some(only), Scope::Parts(leaves)) = (&mut self.only, scope) {
            only.extend(leaves);
        }
    }

    pub(crate) fn is_partial(&self) -> bool {
        self.only.is_some()
    }

    pub(crate) fn spend(&mut self) {
        self.is_spent = true;
    }

    pub(crate) fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    /// Call for each Relation message.
    pub(crate) fn describe(&mut self, relation: &Relation, commit_start: Lsn) {
        self.places.remove(&relation.oid);
        // The root's message has the root's identity, but a leaf's decides what is sent. If that is not the
        // key, any row of the leaf may be the one that changes.
        let has_key = || self.key.as_ref().is_some_and(|key| is_identified_by(relation, key));
        if self.via_root.is_some_and(|root| root != relation.oid) && !has_key() {
            self.progress.note(relation.oid, None, commit_start);
        }
    }

    pub(crate) fn note(
        &mut self,
        relation: &Relation,
        change: &Change<'_>,
        commit_start: Lsn,
    ) -> Result<(), SourceError> {
        if self.only.as_ref().is_some_and(|only| !only.contains(&relation.oid)) {
            return Ok(());
        }
        let places = self.places.entry(relation.oid).or_insert_with(|| {
            let is_root = self.via_root == Some(relation.oid);
            places(
                relation,
                self.key.as_ref().filter(|key| is_root || is_identified_by(relation, key))?,
            )
        });
        let Some(places) = places else {
            self.progress.note(relation.oid, None, commit_start);
            return Ok(());
        };
        let (mut old, mut new) = (Vec::new(), Vec::new());
        change.read(relation.columns.len(), &mut old, &mut new)?;
        for tuple in [&old, &new].into_iter().filter(|tuple| !tuple.is_empty()) {
            let text = |&place: &usize| match (tuple[place], old.get(place)) {
                (Cell::Text(text), _) | (Cell::Unchanged, Some(&Cell::Text(text))) => {
                    String::from_utf8(text.to_vec()).ok()
                }
                _ => None,
            };
            self.progress.note(relation.oid, places.iter().map(text).collect(), commit_start);
        }
        Ok(())
    }

    /// It has been given all transactions that end at or before `position`.
    pub(crate) fn reach(&self, position: Lsn) {
        self.progress
            .position
            .send_if_modified(|known| std::mem::replace(known, position.max(*known)) < position);
    }

    /// The slot must not pass this, or a restart would miss keys.
    pub(crate) fn saved_until(&self) -> Option<Lsn> {
        if let Saving::Until(lsn) = self.progress.state().saving { Some(lsn) } else { None }
    }

    /// Whether the copy cannot end unless the stream goes on.
    pub(crate) fn is_awaited(&self) -> bool {
        self.progress.state().is_awaited
    }

    /// False once it has been given up, or once a commit may have its files.
    pub(crate) fn serves(&self, purpose: &Purpose) -> bool {
        let state = self.progress.state();
        state.saving != Saving::GivenUp
            && !self.is_spent
            && state.manifest.purpose.replaced == purpose.replaced
    }

    /// The copy has been committed, or is to start from nothing.
    pub(crate) fn discard(self) {
        let Self { progress, saver, .. } = self;
        saver.abort();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                let _ = saver.await;
                progress.delete().await
            });
        }
    }
}

/// What an earlier process, or an earlier connection, has saved of its copies.
pub(crate) struct SavedCopies {
    store: JournalStore,
    names: BTreeSet<String>,
}

impl SavedCopies {
    pub(crate) async fn list(store: JournalStore) -> Result<Self, Error> {
        let names = store.folder.list().await?.into_iter().map(|entry| entry.name).collect();
        Ok(Self { store, names })
    }

    /// The journal of an unfinished copy for this purpose, if the stream from `slot` on has all that it lacks.
    /// `forked_at` is where the present timeline left the one before.
    pub(crate) async fn resume(
        &self,
        mut purpose: Purpose,
        slot: Lsn,
        forked_at: Option<Lsn>,
    ) -> Result<Option<Journal>, Error> {
        let name = format!("{}.json", file_prefix(&purpose.target));
        let stored =
            if self.names.contains(&name) { self.store.folder.get(&name).await? } else { None };
        let Some(stored) = stored else { return Ok(None) };
        let target = purpose.target.as_str();
        let Ok(mut manifest) = open::<Manifest>(&stored, "the record of a copy")
            .inspect_err(|error| tracing::warn!(target, reason = %error, "copying from the start"))
        else {
            return Ok(None);
        };
        if let Some(fork) =
            forked_at.filter(|_| manifest.purpose.lineage.timeline + 1 == purpose.lineage.timeline)
        {
            manifest.purpose.lineage.timeline += 1;
            manifest.until = manifest.until.min(fork);
            manifest.record.rewind_to(fork);
        }
        let saving = Saving::Until(manifest.until);
        // The checkpoint may not have the table's position, so that is left for `serves` to compare.
        if let (Replaced::Parts(_), Replaced::Parts(_)) =
            (purpose.replaced, manifest.purpose.replaced)
        {
            purpose.replaced = manifest.purpose.replaced;
        }
        let is_of_use = manifest.purpose == purpose
            && manifest.secret == self.store.secret.as_ref().map(MaskKey::name)
            && slot <= manifest.until;
        Ok(is_of_use.then(|| Journal::start(self.store.clone(), manifest, saving)))
    }

    /// Deletes the files of all copies but these.
    pub(crate) async fn sweep(self, kept: impl Iterator<Item = &Target>) -> Result<(), Error> {
        let kept = BTreeSet::from_iter(kept.map(file_prefix));
        let is_kept = |name: &String| name.get(..32).is_some_and(|prefix| kept.contains(prefix));
        let names = Vec::from_iter(self.names.into_iter().filter(|name| !is_kept(name)));
        if !names.is_empty() {
            self.store.folder.delete(&names).await?;
        }
        Ok(())
    }
}
