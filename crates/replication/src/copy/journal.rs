//! The loop's side of a copy that can be resumed: it notes which rows the stream touches.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use tokio_util::task::AbortOnDropHandle;
use waldelta_model::{Cell, Lsn, Oid, TableDef, Target};
use waldelta_state::open;
use waldelta_storage::Folder;
use waldelta_wal_reader::SourceError;
use waldelta_wal_reader::pgoutput::{Change, Relation};

use super::progress::{Manifest, Progress, Purpose, Saving, file_prefix};
use super::record::journal_key;
use crate::error::Error;

pub(crate) struct Journal {
    progress: Arc<Progress>,
    /// The names of the key's columns, if rows are noted by their keys.
    key: Option<Arc<[String]>>,
    /// For each relation, where its tuples have those. None if its changes do not say which row they are of.
    places: HashMap<Oid, Option<Vec<usize>>>,
    saver: AbortOnDropHandle<()>,
}

fn places(relation: &Relation, key: &[String]) -> Option<Vec<usize>> {
    let is_identity = relation.identity_is_full
        || relation.columns.iter().filter(|it| it.in_identity).count() == key.len();
    let place =
        |name: &String| relation.columns.iter().position(|it| it.name == *name && it.in_identity);
    key.iter().map(place).collect::<Option<_>>().filter(|_| is_identity)
}

impl Journal {
    fn start(folder: Folder, manifest: Manifest, saving: Saving) -> Self {
        let key = manifest
            .record
            .table
            .as_ref()
            .and_then(|table| journal_key(table, &manifest.purpose.shaping));
        let progress = Arc::new(Progress::new(folder, manifest, saving));
        let saver = AbortOnDropHandle::new(tokio::spawn(progress.clone().keep_saving()));
        Self { progress, key, places: HashMap::default(), saver }
    }

    /// It must get each of the table's changes from before the copy's first snapshot is taken.
    pub(crate) fn new(folder: Folder, purpose: Purpose) -> Self {
        let (record, segments, touched, until) = Default::default();
        Self::start(folder, Manifest { purpose, record, segments, touched, until }, Saving::NotYet)
    }

    /// Call before each attempt, with the table as the catalog now shows it.
    pub(crate) fn expect(&mut self, table: &TableDef) {
        self.key = journal_key(table, &self.progress.state().manifest.purpose.shaping);
        self.places.clear();
    }

    pub(crate) fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    pub(crate) fn forget_relation(&mut self, relation: Oid) {
        self.places.remove(&relation);
    }

    pub(crate) fn note(
        &mut self,
        relation: &Relation,
        change: &Change<'_>,
        commit_start: Lsn,
    ) -> Result<(), SourceError> {
        let places =
            self.places.entry(relation.oid).or_insert_with(|| places(relation, self.key.as_ref()?));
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

    /// How far the slot may go, if a later process is to find it whole.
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
        state.saving != Saving::GivenUp && state.manifest.purpose.base == purpose.base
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
    folder: Folder,
    names: BTreeSet<String>,
}

impl SavedCopies {
    pub(crate) async fn list(folder: Folder) -> Result<Self, Error> {
        let names = folder.list().await?.into_iter().map(|entry| entry.name).collect();
        Ok(Self { folder, names })
    }

    /// The journal of an unfinished copy for this purpose, if the stream from `slot` on has all that it lacks.
    /// `forked_at` is where the present timeline left the one before.
    pub(crate) async fn resume(
        &self,
        purpose: Purpose,
        slot: Lsn,
        forked_at: Option<Lsn>,
    ) -> Result<Option<Journal>, Error> {
        let name = format!("{}.json", file_prefix(&purpose.target));
        let stored = if self.names.contains(&name) { self.folder.get(&name).await? } else { None };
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
        Ok((manifest.purpose == purpose && slot <= manifest.until)
            .then(|| Journal::start(self.folder.clone(), manifest, saving)))
    }

    /// Deletes the files of all copies but these.
    pub(crate) async fn sweep(self, kept: impl Iterator<Item = &Target>) -> Result<(), Error> {
        let kept = BTreeSet::from_iter(kept.map(file_prefix));
        let is_kept = |name: &String| name.get(..32).is_some_and(|prefix| kept.contains(prefix));
        let names = Vec::from_iter(self.names.into_iter().filter(|name| !is_kept(name)));
        if !names.is_empty() {
            self.folder.delete(&names).await?;
        }
        Ok(())
    }
}
