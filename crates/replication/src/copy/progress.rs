//! Keeps a copy's record and its journal in the lake, so that a later attempt can go on from there.
//!
//! The *journal* has the keys of the rows that the stream has touched since the copy began. It is saved every
//! few seconds, and the slot waits for that. So after a restart, Postgres sends every change that it lacks. A copy that
//! ends within moments saves nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use uuid::Uuid;
use waldelta_model::{Lsn, Oid, Shaping, Target};
use waldelta_state::{open, seal};
use waldelta_storage::Folder;
use waldelta_writer::Lineage;

use super::cipher::{decrypt, encrypt};
use super::record::Record;
use crate::context::Context;
use crate::error::Error;
use crate::transform::MaskKey;

const SAVE_EVERY: Duration = Duration::from_secs(5);
const SEGMENT_BYTES: usize = 8 << 20;
/// While saving fails or lags, the slot waits no longer than this, and memory holds no more.
const LONGEST_UNSAVED: Duration = Duration::from_secs(60);
const MOST_UNSAVED_BYTES: usize = 4 * SEGMENT_BYTES;
const BYTES_PER_KEY: usize = 96;

/// A leaf, the text of a key in it, and the commit LSNs of the first and the last transaction that changed it.
type Touch = (Oid, Vec<String>, [Lsn; 2]);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Segment {
    pub(super) id: Uuid,
    pub(super) keys: usize,
    /// Of the commit records of its transactions, where the last starts.
    pub(super) newest: Lsn,
}

/// Where the records are kept.
#[derive(Clone)]
pub(crate) struct JournalStore {
    pub(super) folder: Folder,
    /// If there is one, it encrypts the keys.
    pub(super) secret: Option<MaskKey>,
}

impl JournalStore {
    pub(crate) fn of(Context { lake, settings, .. }: &Context) -> Self {
        let folder = lake.child("_waldelta").child(&settings.name).child("copies");
        Self { folder, secret: settings.mask_key.clone() }
    }
}

/// What a copy is to take the place of. Committing the copy changes this, so a record that is left over
/// matches no later copy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Replaced {
    /// The table in this Delta version.
    Table(Option<u64>),
    /// Some parts of the table at this position.
    Parts(Lsn),
}

/// What a copy is for. A record of any other is of no use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Purpose {
    pub(crate) pipeline: Uuid,
    pub(crate) target: Target,
    pub(crate) lineage: Lineage,
    pub(crate) replaced: Replaced,
    pub(crate) shaping: Shaping,
}

/// All that is saved, but for the segments' keys.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) purpose: Purpose,
    pub(super) record: Record,
    /// The name of the secret that encrypts the segments.
    pub(super) secret: Option<String>,
    /// Oldest first.
    pub(super) segments: Vec<Segment>,
    /// For each leaf, the last change whose key is not in the journal.
    pub(super) touched: BTreeMap<Oid, Lsn>,
    /// For each leaf, the last change of any kind.
    pub(super) changed: BTreeMap<Oid, Lsn>,
    /// The journal has all transactions that end at or before this.
    pub(super) until: Lsn,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Saving {
    NotYet,
    /// The lake has, or is about to have, the journal up to here.
    Until(Lsn),
    /// Keys have been lost, so only what was read at one snapshot is of use.
    GivenUp,
}

pub(super) struct State {
    pub(super) manifest: Manifest,
    pub(super) saving: Saving,
    unsaved: HashMap<(Oid, Vec<String>), [Lsn; 2]>,
    unsaved_bytes: usize,
    /// Whether the copy waits for the stream.
    pub(super) is_awaited: bool,
}

/// The loop and the copy's task share it.
pub(crate) struct Progress {
    folder: Folder,
    secret: Option<MaskKey>,
    name: String,
    state: Mutex<State>,
    /// The stream has had all transactions that end at or before this.
    pub(super) position: watch::Sender<Lsn>,
    wanted: Notify,
    one_save_at_a_time: tokio::sync::Mutex<()>,
}

/// What the names of a target's files start with.
pub(super) fn file_prefix(target: &Target) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(target.as_str().as_bytes()))
}

impl Progress {
    pub(super) fn new(
        JournalStore { folder, secret }: JournalStore,
        manifest: Manifest,
        saving: Saving,
    ) -> Self {
        let (name, position) =
            (file_prefix(&manifest.purpose.target), watch::Sender::new(manifest.until));
        let state = State {
            manifest,
            saving,
            unsaved: HashMap::default(),
            unsaved_bytes: 0,
            is_awaited: false,
        };
        Self {
            folder,
            secret,
            name,
            state: state.into(),
            position,
            wanted: Notify::new(),
            one_save_at_a_time: Default::default(),
        }
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.secret.is_some()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Without a key, any row of the leaf may have been touched.
    pub(super) fn note(&self, leaf: Oid, key: Option<Vec<String>>, commit_start: Lsn) {
        let mut state = self.state();
        let last = state.manifest.changed.entry(leaf).or_default();
        *last = commit_start.max(*last);
        let Some(key) = key.filter(|_| state.saving != Saving::GivenUp) else {
            let last = state.manifest.touched.entry(leaf).or_default();
            return *last = commit_start.max(*last);
        };
        let (bytes, count) =
            (BYTES_PER_KEY + key.iter().map(String::len).sum::<usize>(), state.unsaved.len());
        let [first, last] = state.unsaved.entry((leaf, key)).or_insert([commit_start; 2]);
        (*first, *last) = (commit_start.min(*first), commit_start.max(*last));
        state.unsaved_bytes += bytes * (state.unsaved.len() - count);
        match state.unsaved_bytes {
            MOST_UNSAVED_BYTES.. => {
                self.give_up(&mut state, "its changes came faster than they could be noted")
            }
            SEGMENT_BYTES.. => self.wanted.notify_one(),
            _ => {}
        }
    }

    fn give_up(&self, state: &mut State, reason: &str) {
        tracing::warn!(
            target = state.manifest.purpose.target.as_str(),
            reason,
            "a copy cannot be resumed"
        );
        (state.saving, state.unsaved, state.unsaved_bytes) =
            (Saving::GivenUp, HashMap::default(), 0);
    }

    /// Has it saved now, and from now on.
    pub(super) fn save_soon(&self) {
        let mut state = self.state();
        if state.saving == Saving::NotYet {
            state.saving = Saving::Until(*self.position.borrow());
        }
        self.wanted.notify_one();
    }

    fn segment_name(&self, id: Uuid) -> String {
        format!("{}-{id}.json", self.name)
    }

    /// Puts the keys that are in memory into a segment.
    pub(super) async fn save_keys(&self) -> Result<(), Error> {
        let _only = self.one_save_at_a_time.lock().await;
        let (until, touches) = {
            let (until, state) = (*self.position.borrow(), self.state());
            let each =
                |((leaf, key), lsns): (&(Oid, Vec<String>), &[Lsn; 2])| (*leaf, key.clone(), *lsns);
            (until, Vec::from_iter(state.unsaved.iter().map(each)))
        };
        let newest = touches.iter().map(|(_, _, [_, last])| *last).max();
        let segment =
            newest.map(|newest| Segment { id: Uuid::new_v4(), keys: touches.len(), newest });
        if let Some(segment) = segment {
            let text = seal(&touches).into_bytes();
            // A segment that cannot be encrypted is stored empty, and so counts as lost.
            let body = match &self.secret {
                Some(secret) => encrypt(secret, text).unwrap_or_default(),
                None => text,
            };
            self.folder.put(&self.segment_name(segment.id), body.into()).await?;
        }
        let mut state = self.state();
        for (leaf, key, lsns) in touches {
            let (bytes, key) =
                (BYTES_PER_KEY + key.iter().map(String::len).sum::<usize>(), (leaf, key));
            if state.unsaved.get(&key) == Some(&lsns) {
                state.unsaved.remove(&key);
                state.unsaved_bytes -= bytes;
            }
        }
        state.manifest.segments.extend(segment);
        state.manifest.until = state.manifest.until.max(until);
        Ok(())
    }

    async fn save(&self) -> Result<(), Error> {
        let is_saving = matches!(self.state().saving, Saving::Until(_));
        if is_saving || self.state().unsaved_bytes >= SEGMENT_BYTES {
            self.save_keys().await?;
        }
        let saved = Some(self.state())
            .filter(|state| is_saving && state.saving != Saving::GivenUp)
            .map(|state| (seal(&state.manifest), state.manifest.until));
        let Some((body, until)) = saved else { return Ok(()) };
        self.folder.put(&format!("{}.json", self.name), body.into()).await?;
        if let Saving::Until(saved) = &mut self.state().saving {
            *saved = until.max(*saved);
        }
        Ok(())
    }

    /// Runs for as long as the copy may be resumed.
    pub(super) async fn keep_saving(self: Arc<Self>) {
        let mut last = Instant::now();
        while self.state().saving != Saving::GivenUp {
            let _ = tokio::time::timeout(SAVE_EVERY, self.wanted.notified()).await;
            match tokio::time::timeout(LONGEST_UNSAVED, self.save()).await {
                Ok(Ok(())) => last = Instant::now(),
                Ok(Err(_)) if last.elapsed() < LONGEST_UNSAVED => {
                    tokio::time::sleep(SAVE_EVERY / 5).await
                }
                Ok(Err(error)) => self.give_up(&mut self.state(), &error.to_string()),
                Err(_) => self.give_up(&mut self.state(), "the lake does not answer"),
            }
        }
    }

    /// None if the segment is gone or damaged.
    pub(super) async fn load_keys(&self, id: Uuid) -> Result<Option<Vec<Touch>>, Error> {
        let stored = self.folder.get(&self.segment_name(id)).await?;
        let text = match &self.secret {
            Some(secret) => stored.and_then(|stored| decrypt(secret, &stored)).map(Into::into),
            None => stored,
        };
        Ok(text.and_then(|text| open(&text, "a copy's journal").ok()))
    }

    /// Deletes its files. Any that stay are deleted at the next start.
    pub(super) async fn delete(&self) {
        let names = {
            let state = self.state();
            let manifest = (state.saving != Saving::NotYet).then(|| format!("{}.json", self.name));
            Vec::from_iter(
                manifest
                    .into_iter()
                    .chain(state.manifest.segments.iter().map(|it| self.segment_name(it.id))),
            )
        };
        if !names.is_empty()
            && let Err(error) = self.folder.delete(&names).await
        {
            tracing::debug!(%error, "cannot delete the record of a copy");
        }
    }
}
