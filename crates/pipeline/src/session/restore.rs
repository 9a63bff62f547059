//! Sets a session up from the checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;
use waldelta_model::{OnSchemaChange, Target};
use waldelta_state::{Covered, Retry, Status, TargetRecord};
use waldelta_writer::{Destination, landed_copy};

use super::apply::Audit;
use super::batch::Batch;
use super::{Carried, Session};
use crate::acquire::Acquired;
use crate::copy::CopySource;
use crate::entry::{Entry, Mirror, State};
use crate::selection::{Selector, Wanted};
use crate::service::Role;
use crate::{Error, Pipeline, Settings, blocking};

impl<'a> Session<'a> {
    pub(super) fn new(
        pipeline: &'a Pipeline,
        role: Role,
        acquired: Acquired,
        carried: &'a mut Carried,
    ) -> Self {
        let Acquired { server, mut sql, stream, slot_position, revision, mut checkpoint } =
            acquired;
        let (settings, position) = (&pipeline.settings, checkpoint.lsn.unwrap_or(slot_position));
        sql.limit_patience(stream.silence);
        // A spool has a hole if another process has moved the checkpoint meanwhile.
        let history = Some((checkpoint.epoch, checkpoint.source.timeline));
        if carried.history != history || checkpoint.writer != pipeline.instance {
            *carried = Carried { failures: carried.failures, history, ..Carried::default() };
        }
        checkpoint.cut = None;
        checkpoint.retention_ms = settings.retention().as_millis() as u64;
        Self {
            pipeline,
            role,
            carried,
            server,
            sql,
            stream,
            publications: settings.publications(),
            selector: Selector::new(&settings.selection),
            owner: pipeline.owner(&checkpoint),
            revision,
            checkpoint_bytes: 0,
            unsaved: true,
            entries: Vec::new(),
            by_target: BTreeMap::new(),
            routes: Default::default(),
            relations: Default::default(),
            unrouted: Default::default(),
            unseen_xids: Vec::new(),
            position,
            last_transaction: checkpoint.last_transaction,
            transaction: None,
            stream_start: slot_position,
            audit: Audit::new(slot_position, position, checkpoint.last_transaction),
            batch: Batch::new(position),
            flush: Default::default(),
            upkeep: Default::default(),
            wants_cut: true,
            cuts: Default::default(),
            slices: Default::default(),
            pins: Vec::new(),
            requests_due: Instant::now(),
            taken_requests: Default::default(),
            refresh_due: Instant::now(),
            publish_again_at: Default::default(),
            replay: None,
            warned: Default::default(),
            checkpoint,
        }
    }

    /// Turns the checkpoint's records into entries, and takes the checkpoint over.
    pub(super) async fn restore(&mut self) -> Result<(), Error> {
        let is_restart = self.checkpoint.writer != self.pipeline.instance;
        let mut wanted = self.resolve().await?;
        let existing: BTreeSet<_> = wanted.values().map(|table| table.name.clone()).collect();
        let mut unfinished = std::mem::take(&mut self.carried.unfinished);
        for (target, record) in std::mem::take(&mut self.checkpoint.targets) {
            // A table that is still selected but has vanished stays on record, with its data.
            let vanished = || Wanted {
                name: record.name.clone(),
                oid: None,
                pages: 0,
                options: Default::default(),
                is_named: false,
            };
            let has_vanished = || {
                target == Target::default_for(&record.name)
                    && !existing.contains(&record.name)
                    && self.selector.selects(&record.name)
            };
            let Some(table) = wanted.remove(&target).or_else(|| has_vanished().then(vanished))
            else {
                continue;
            };
            let index = self.add_entry(target.clone(), &table);
            match unfinished
                .remove(&target)
                .filter(|_| matches!(record.status, Status::Copying { .. }))
            {
                Some(entry) => self.entries[index] = entry,
                None => self.restore_entry(index, record, is_restart).await?,
            }
        }
        self.entries_changed();
        self.refresh_all().await?;
        self.checkpoint.writer = self.pipeline.instance;
        self.checkpoint.selection = self.pipeline.settings.selection.clone();
        self.save().await?;
        tracing::info!(
            tables = self.entries.iter().filter(|e| e.is_active()).count(),
            "streaming from {}",
            self.position
        );
        Ok(())
    }

    pub(super) fn add_entry(&mut self, target: Target, table: &Wanted) -> usize {
        self.by_target.insert(target.clone(), self.entries.len());
        self.entries.push(Entry {
            name: table.name.clone(),
            options: table.options.clone(),
            is_named: table.is_named,
            destination: Destination::new(self.owner.clone(), &self.pipeline.lake, &target),
            target,
            live: None,
            pages: table.pages,
            version: None,
            rows: None,
            vacuum_due: None,
            kept_partitions: Default::default(),
            hidden: None,
            attached_by: None,
            state: State::Waiting { reason: "it is new".into(), not_before: Instant::now() },
            attempts: Default::default(),
        });
        self.entries.len() - 1
    }

    async fn restore_entry(
        &mut self,
        index: usize,
        record: TargetRecord,
        is_restart: bool,
    ) -> Result<(), Error> {
        let entry = &mut self.entries[index];
        (entry.version, entry.rows, entry.vacuum_due) =
            (record.version, record.rows, record.vacuum_due);
        (entry.kept_partitions, entry.hidden) = (record.kept_partitions, record.hidden);
        // A shorter retention than before brings vacuum forward.
        let latest = crate::now_millis().saturating_add(self.checkpoint.retention_ms);
        entry.vacuum_due =
            entry.vacuum_due.map(|due| if is_restart { due.min(latest) } else { due });
        let may_rebuild = entry.options.on_schema_change == OnSchemaChange::Rebuild;
        match record.status {
            _ if record.name != entry.name => {
                entry.rebuild("its target now has another source table".into())
            }
            Status::Streaming(covered) => {
                let needs_fence = covered.timeline != self.checkpoint.source.timeline;
                resume(&self.pipeline.settings, entry, covered);
                entry.mirror_mut().into_iter().for_each(|mirror| mirror.dirty = needs_fence);
                self.batch.is_urgent |= needs_fence;
            }
            Status::Copying { reason } => {
                let (destination, version) = (entry.destination.clone(), entry.version);
                // A fault here costs only the copy, and the copy will report it.
                let landed =
                    blocking(move || landed_copy(&destination, version)).await.ok().flatten();
                let usable = landed.filter(|landed| landed.head.position >= self.position);
                match usable.and_then(|landed| {
                    Some((landed.head, serde_json::from_str(&landed.source).ok()?))
                }) {
                    Some((head, CopySource { definition, shaping })) => {
                        self.checkpoint.copied_at = crate::now_millis() as i64 * 1000;
                        entry.note_commit(head, self.checkpoint.retention_ms);
                        resume(
                            &self.pipeline.settings,
                            entry,
                            Covered {
                                definition: Arc::new(definition),
                                shaping,
                                position: head.position,
                                timeline: self.checkpoint.source.timeline,
                                stalled: None,
                            },
                        );
                    }
                    None => entry.rebuild(reason),
                }
            }
            Status::Failed { retry: Retry::OnRestart, .. } if is_restart => {
                entry.rebuild("it had failed".into())
            }
            Status::Failed { retry: Retry::WhenRebuildsAreAllowed, .. } if may_rebuild => {
                entry.rebuild("its schema changed".into())
            }
            Status::Failed { reason, retry } => entry.state = State::Failed { reason, retry },
            Status::Skipped { reason } => entry.state = State::Skipped { reason },
            Status::Ignored
                if entry.is_named
                    || self.pipeline.settings.selection.new_tables == Default::default() => {}
            Status::Ignored => entry.state = State::Ignored,
        }
        Ok(())
    }
}

fn resume(settings: &Settings, entry: &mut Entry, covered: Covered) {
    match settings.shape(&covered.definition, &entry.options) {
        Ok(shape) if covered.shaping == entry.options.shaping => {
            let mut mirror = Mirror::new(covered.definition.clone(), shape, covered.position);
            mirror.covered = Some(Covered { stalled: None, ..covered });
            entry.state = State::Streaming(mirror);
        }
        _ => entry.rebuild("its options changed".into()),
    }
}
