//! What a fresh description of its table means for one target.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;
use waldelta_model::{Mode, Oid, OnSchemaChange, TableDef};
use waldelta_wal_reader::{Catalog, Table, Unfit};

use super::adjust::Adjustment;
use super::attached::forgets_attachments;
use super::plan::{Follower, Plan};
use crate::error::Error;
use crate::fingerprint::{Verdict, compare, confusable_labels, partition};
use crate::lifecycle::{Event, State, VANISHED};
use crate::monitor::Warnings;
use crate::selection::{advice, check_left_out_parts};
use crate::settings::Settings;
use crate::tables::{TableId, Tables};
use crate::transform::{Shape, hidden_columns};

const UNPUBLISHED: &str = "it, or a partition of it, was out of the publication for a while";

pub(super) struct Reconciler<'a> {
    pub(super) settings: &'a Settings,
    pub(super) catalog: Catalog<'a>,
    pub(super) version: u32,
    pub(super) unrouted: &'a HashSet<Oid>,
    pub(super) warnings: &'a mut Warnings,
    pub(super) tables: &'a mut Tables,
    pub(super) id: TableId,
}

impl Reconciler<'_> {
    /// `found` is None if the table does not exist.
    pub(super) async fn run(mut self, found: Option<Result<Table, Unfit>>) -> Result<(), Error> {
        let target = &self.tables[self.id];
        let missing =
            if target.source.is_named { "it does not exist in the source" } else { VANISHED };
        let found = found.unwrap_or_else(|| Err(Unfit::Unsupported(missing.into())));
        if let (Ok(table), Some(known), Some(own)) =
            (&found, &target.described, target.next_definition())
            && (table, &table.definition, table.is_published) == (&**known, &**own, true)
            && target.life().retained_wal().is_none()
        {
            self.tables.deliver(self.id, |target| {
                target.feed.as_mut().map(|feed| feed.table.layouts().confirm())
            });
            return Ok(());
        }
        match found
            .and_then(|table| check_left_out_parts(table, target.stored_definition()))
            .and_then(|table| Ok((self.shape(&table.definition).map_err(Unfit::Blocked)?, table)))
        {
            Ok((shape, table)) => {
                let table = Arc::new(table);
                self.note_seen(&table);
                self.follow(&table, shape).await?;
                self.note_departures(&table.definition).await
            }
            Err(unfit) => {
                self.tables.update(self.id, |target| target.described = None);
                self.step(Event::Unfit(unfit));
                Ok(())
            }
        }
    }

    fn step(&mut self, event: Event) {
        self.tables.step(self.id, event);
    }

    /// The error says which option does not fit the table.
    fn shape(&mut self, definition: &TableDef) -> Result<Shape, String> {
        self.tables.update(self.id, |target| {
            let shape = self.settings.shape(definition, &target.source.options)?;
            target.hidden =
                hidden_columns(definition, &target.source.options.shaping, target.hidden.as_ref())?;
            Ok(shape)
        })
    }

    fn note_seen(&mut self, table: &Arc<Table>) {
        let known = self.tables.update(self.id, |target| {
            target.semantics = table.semantics.clone();
            let left_out = Vec::from_iter(
                table.left_out_parts.iter().map(|(_, unfit)| unfit.reason().to_owned()),
            );
            for reason in left_out.iter().filter(|it| !target.parts.left_out.contains(it)) {
                tracing::error!(
                    table = target.source.name.to_string(),
                    reason,
                    "a part of the table is left out"
                );
            }
            target.parts.left_out = left_out;
            target.described.replace(table.clone())
        });
        self.step(Event::Seen(Arc::new(table.definition.clone())));
        let source = &self.tables[self.id].source;
        if known.as_ref() != Some(table) {
            for warning in advice::all(table, &source.options.shaping) {
                self.warnings.warn(format!("{}: {warning}", source.name));
            }
        }
    }

    async fn follow(&mut self, table: &Arc<Table>, shape: Shape) -> Result<(), Error> {
        let (target, new) = (&self.tables[self.id], &table.definition);
        let Some(old) = target.definition().cloned() else {
            if target.copy.as_ref().is_some_and(|copy| copy.table.definition.oid != new.oid) {
                self.step(Event::NeedsRebuild("another table has taken its name".into()));
            }
            return Ok(());
        };
        if *old == *new && table.is_published {
            self.tables.update(self.id, |target| target.note_bounds(table));
            return Ok(());
        }
        let labels =
            confusable_labels(target.earlier.as_ref().map_or(&old, |it| &it.definition), new);
        if !labels.is_empty() && self.catalog.were_renamed(&labels, &self.settings.name).await? {
            self.step(Event::SchemaChanged("a new enum label was renamed".into()));
            return Ok(());
        }
        let whole = self.whole_partitions(&old, table).await?;
        let rebuild = self.need_for_rebuild(&old, table, &whole);
        let target = &self.tables[self.id];
        let follower = Follower {
            definition: &old,
            options: &target.source.options,
            parts: &target.parts,
            has_kept_rows: !target.life().kept_partitions().is_empty(),
            version: self.version,
        };
        let plan = follower.plan(table, &shape, |oid| whole.contains(&oid));
        let stops = target.source.options.on_schema_change == OnSchemaChange::Stop
            && matches!(rebuild, Some(Event::SchemaChanged(_)));
        let may_migrate = target.life().retained_wal().is_none() && !stops;
        match (target.state(), plan, rebuild) {
            // The next connection finds the same, and has a writer to follow it with.
            (State::Stalled(_), Ok(_), _) if may_migrate => {}
            (State::Streaming(_), Ok(plan), _) if may_migrate => {
                self.carry_out(&old, table, shape, plan).await?
            }
            (_, Ok(plan), None) if plan.leaving.is_empty() && plan.unread.is_empty() => {
                self.carry_out(&old, table, shape, plan).await?
            }
            (_, plan, rebuild) => {
                let is_doubted = !table
                    .definition
                    .partitions()
                    .iter()
                    .all(|it| partition(&old, it.oid).is_some() || whole.contains(&it.oid));
                let event = match (rebuild, plan) {
                    (Some(Event::SchemaChanged(_)) | None, Err(reason)) if !stops => {
                        Event::SchemaChanged(reason)
                    }
                    (Some(Event::NeedsRebuild(_)), Err(reason)) if table.is_merged => {
                        Event::NeedsRebuild(reason)
                    }
                    (rebuild, _) => rebuild.unwrap_or(Event::NeedsRebuild(UNPUBLISHED.into())),
                };
                self.step(event);
                if is_doubted {
                    self.step(Event::Doubted);
                }
            }
        }
        Ok(())
    }

    /// The new partitions that have held no row outside the table, nor one that the stream passed over.
    async fn whole_partitions(
        &self,
        old: &TableDef,
        table: &Table,
    ) -> Result<BTreeSet<Oid>, Error> {
        let kept = self.tables[self.id].life().kept_partitions();
        let added = table
            .definition
            .partitions()
            .iter()
            .map(|it| it.oid)
            .filter(|&oid| partition(old, oid).is_none());
        let trusted = added.filter(|oid| !self.unrouted.contains(oid) && !kept.contains_key(oid));
        let (mut whole, attached): (BTreeSet<_>, BTreeSet<_>) =
            trusted.partition(|oid| table.born_attached.contains(oid));
        // A leaf that was born into a partition is no proof, if that partition was attached later.
        let all = Vec::from_iter(whole.iter().chain(&attached).copied());
        if !attached.is_empty()
            && !forgets_attachments(self.version)
            && self.catalog.are_pristine(&all).await?
        {
            whole.extend(attached);
        }
        Ok(whole)
    }

    /// What becomes of a target that takes no migration, if it cannot simply go on.
    fn need_for_rebuild(
        &self,
        old: &TableDef,
        table: &Table,
        whole: &BTreeSet<Oid>,
    ) -> Option<Event> {
        let (target, options) = (&self.tables[self.id], &self.tables[self.id].source.options);
        let keeps = options.keeps_partitions()
            && (target.state().is_up_to_date() || options.shaping.mode == Mode::Append);
        Some(Event::SchemaChanged(match compare(old, &table.definition, options.shaping.mode) {
            Verdict::Altered(reason) => reason,
            Verdict::InPlace { .. } if !table.is_published => {
                return Some(Event::NeedsRebuild(UNPUBLISHED.into()));
            }
            Verdict::Unpublished => return Some(Event::NeedsRebuild(UNPUBLISHED.into())),
            Verdict::InPlace { removed, .. } if !removed.is_empty() && !keeps => {
                "a partition was dropped or detached".into()
            }
            Verdict::InPlace { added, .. } if !added.iter().all(|oid| whole.contains(oid)) => {
                "a partition that may hold rows was attached".into()
            }
            Verdict::InPlace { .. } => return None,
        }))
    }

    async fn carry_out(
        &mut self,
        old: &Arc<TableDef>,
        table: &Arc<Table>,
        shape: Shape,
        plan: Plan,
    ) -> Result<(), Error> {
        let (catalog, pipeline) = (self.catalog, self.settings.name.as_str());
        Adjustment { catalog, pipeline, tables: self.tables, id: self.id }
            .run(old, table, shape, plan)
            .await
    }

    /// A partition that has left a target which retains WAL may be published as a table of its own from now on.
    async fn note_departures(&mut self, table: &TableDef) -> Result<(), Error> {
        let life = self.tables[self.id].life();
        let Some(hold) = life.retained_wal() else { return Ok(()) };
        let (present, kept) = (BTreeSet::from_iter(table.relations()), life.kept_partitions());
        let before = hold.covered.definition.partitions().iter().map(|partition| partition.oid);
        let gone =
            Vec::from_iter(before.filter(|oid| !present.contains(oid) && !kept.contains_key(oid)));
        let back = Vec::from_iter(kept.keys().copied().filter(|oid| present.contains(oid)));
        self.step(Event::PartitionsReturned(back));
        if !gone.is_empty() {
            let now = self.catalog.sql.inserted_lsn().await?;
            self.step(Event::PartitionsLeft(gone, now));
        }
        Ok(())
    }
}
