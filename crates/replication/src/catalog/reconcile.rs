//! What a fresh description of its table means for one target.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;
use waldelta_model::{Mode, Oid, TableDef};
use waldelta_state::Lapse;
use waldelta_wal_reader::{Catalog, Table, Unfit};

use super::attached::forgets_attachments;
use crate::error::Error;
use crate::fingerprint::{Verdict, compare, refiled_leaves};
use crate::lifecycle::{Event, VANISHED};
use crate::monitor::Warnings;
use crate::selection::advice;
use crate::settings::Settings;
use crate::tables::{TableId, Tables};
use crate::transform::{Shape, hidden_columns};

const UNLOGGED: &str = "a partition was rewritten, and may have taken in rows while it was UNLOGGED. If it did, run `waldelta resync` on it";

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
            (&found, &target.described, target.definition())
            && (table, &table.definition, table.is_published) == (&**known, &**own, true)
            && target.life().retained_wal().is_none()
        {
            return Ok(());
        }
        match found
            .and_then(|table| Ok((self.shape(&table.definition).map_err(Unfit::Blocked)?, table)))
        {
            Ok((shape, table)) => {
                let table = Arc::new(table);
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

    async fn follow(&mut self, table: &Arc<Table>, shape: Shape) -> Result<(), Error> {
        let known = self.tables.update(self.id, |target| {
            target.semantics = table.semantics.clone();
            target.described.replace(table.clone())
        });
        let definition = Arc::new(table.definition.clone());
        self.step(Event::Seen(definition.clone()));
        let target = &self.tables[self.id];
        if known.as_ref() != Some(table) {
            for warning in advice::all(table, &target.source.options.shaping) {
                self.warnings.warn(format!("{}: {warning}", target.source.name));
            }
        }
        let Some(old) = target.definition().cloned() else {
            if target.copy.as_ref().is_some_and(|copy| copy.table.definition.oid != definition.oid)
            {
                self.step(Event::NeedsRebuild("another table has taken its name".into()));
            }
            return Ok(());
        };
        match compare(&old, &definition, shape.schema.mode) {
            _ if old == definition && table.is_published => {}
            Verdict::Altered(reason) => self.step(Event::SchemaChanged(reason)),
            Verdict::InPlace { added, removed } if table.is_published => {
                if let Some(reason) = self.partition_change(table, &added, &removed).await? {
                    self.step(Event::SchemaChanged(reason.into()));
                    self.step(Event::Doubted);
                    return Ok(());
                }
                self.note_unlogged(&old, &definition).await?;
                self.keep_partitions(removed).await?;
                self.adopt(definition, shape);
            }
            _ => self.step(Event::NeedsRebuild(
                "it, or a partition of it, was out of the publication for a while".into(),
            )),
        }
        Ok(())
    }

    fn adopt(&mut self, definition: Arc<TableDef>, shape: Shape) {
        let covered = self.tables[self.id].state().covered();
        let has_same_columns =
            covered.is_some_and(|it| it.definition.columns.len() == definition.columns.len());
        self.tables.update_feed(self.id, |feed| {
            let has_new_schema = feed.table.shape().schema != shape.schema;
            feed.table.adopt(definition.clone(), shape);
            // The checkpoint has a new column only once a commit has added it.
            if has_new_schema || !has_same_columns {
                feed.progress.forget_versions();
                feed.demand_commit();
            }
        });
        if has_same_columns {
            self.step(Event::Redefined(definition));
        }
    }

    /// Only for `append` is a partition's new file no reason by itself to rebuild, since the source may prune.
    async fn note_unlogged(&mut self, old: &TableDef, new: &TableDef) -> Result<(), Error> {
        let (refiled, sql) = (refiled_leaves(old, new), self.catalog.sql);
        if !refiled.is_empty() && !self.catalog.are_empty(&refiled).await? {
            let lapse = Lapse {
                until: sql.inserted_lsn().await?,
                time: sql.clock().await?,
                reason: UNLOGGED.into(),
            };
            self.tables.update(self.id, |target| target.note_lapse(lapse));
        }
        Ok(())
    }

    /// Why these partitions' coming and going needs a rebuild, if it does.
    async fn partition_change(
        &self,
        table: &Table,
        added: &[Oid],
        removed: &BTreeSet<Oid>,
    ) -> Result<Option<&'static str>, Error> {
        let (target, options) = (&self.tables[self.id], &self.tables[self.id].source.options);
        let keeps = options.keeps_partitions()
            && (target.state().is_up_to_date() || options.shaping.mode == Mode::Append);
        if !removed.is_empty() && !keeps {
            return Ok(Some("a partition was dropped or detached"));
        }
        // A leaf that was born into a partition is no proof, if that partition was attached later.
        let all_born = added.iter().all(|oid| table.born_attached.contains(oid));
        let is_suspect = added.iter().any(|oid| {
            self.unrouted.contains(oid) || target.life().kept_partitions().contains_key(oid)
        });
        let is_whole = !is_suspect
            && (all_born
                || !forgets_attachments(self.version) && self.catalog.are_pristine(added).await?);
        Ok((!is_whole).then_some("a partition that may hold rows was attached"))
    }

    async fn keep_partitions(&mut self, removed: BTreeSet<Oid>) -> Result<(), Error> {
        if !removed.is_empty() {
            let now = self.catalog.sql.inserted_lsn().await?;
            self.tables.update_feed(self.id, |feed| feed.insert_replaces = true);
            self.step(Event::PartitionsLeft(Vec::from_iter(removed), now));
        }
        Ok(())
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
