//! Carries out a [`Plan`]: a streaming target is told which parts it loses or lacks, and which columns it gets.

use std::sync::Arc;

use waldelta_model::{Mode, Oid, Stamp, TableDef};
use waldelta_state::{Earlier, Lapse, Leaving, Unread};
use waldelta_wal_reader::{Catalog, Table};

use super::plan::Plan;
use crate::context::Marker;
use crate::error::Error;
use crate::fingerprint::{have_changed, is_under_default, refiled_leaves};
use crate::lifecycle::{Event, Remedy, State};
use crate::tables::{TableId, Tables, Upcoming};
use crate::transform::Shape;

const UNLOGGED: &str = "a partition was rewritten, and may have taken in rows while it was UNLOGGED. If it did, run `waldelta resync` on it";

pub(super) struct Adjustment<'a> {
    pub(super) catalog: Catalog<'a>,
    /// The pipeline's name.
    pub(super) pipeline: &'a str,
    pub(super) tables: &'a mut Tables,
    pub(super) id: TableId,
}

impl Adjustment<'_> {
    pub(super) async fn run(
        mut self,
        old: &Arc<TableDef>,
        table: &Arc<Table>,
        shape: Shape,
        plan: Plan,
    ) -> Result<(), Error> {
        let target = &self.tables[self.id];
        // A change that has been applied may be from after the partition left.
        let may_follow_departure = |oid: Oid| {
            is_under_default(&target.parts.bounds, oid)
                || plan.leaving.iter().any(|(gone, _)| gone.contains(&oid))
        };
        if !plan.leaving.is_empty()
            && target
                .feed
                .as_ref()
                .is_some_and(|feed| feed.table.has_uncommitted_changes_of(may_follow_departure))
        {
            let reason = "a partition left among changes that were not yet committed";
            self.tables.step(self.id, Event::WriteFailed(Remedy::Replay, reason.into()));
            return Ok(());
        }
        if target.source.options.shaping.mode == Mode::Append {
            self.note_unlogged(old, &table.definition, &plan).await?;
        }
        self.follow_parts(table, &plan).await?;
        self.follow_columns(old, table, shape, &plan).await
    }

    async fn follow_parts(&mut self, table: &Arc<Table>, plan: &Plan) -> Result<(), Error> {
        let sql = self.catalog.sql;
        if !plan.kept.is_empty() {
            let now = sql.inserted_lsn().await?;
            self.tables.update_feed(self.id, |feed| feed.insert_replaces = true);
            self.tables.step(
                self.id,
                Event::PartitionsLeft(Vec::from_iter(plan.kept.iter().copied()), now),
            );
        }
        if !plan.leaving.is_empty() || !plan.unread.is_empty() {
            // The marker also has the stream pass this point if the source is idle.
            let (by, time) = (Marker::Nudge.emit(sql, self.pipeline).await?, sql.clock().await?);
            tracing::info!(
                table = table.definition.name.to_string(),
                to_remove = plan.leaving.len(),
                to_copy = plan.unread.len(),
                "its partitions or tenants have changed"
            );
            self.tables.update(self.id, |target| {
                for (relations, region) in plan.leaving.iter().cloned() {
                    target.add_leaving(Leaving {
                        relations,
                        region,
                        by,
                        time,
                        passed_over: Vec::new(),
                    });
                }
                target.add_unread(plan.unread.clone());
                if target.source.options.shaping.mode.retains()
                    && plan.unread.values().any(|it| *it == Unread::New)
                {
                    target.contents.note_passed_over(&target.source.name, Stamp { lsn: by, time });
                }
            });
        }
        let storage = &table.definition.storage;
        self.tables.update(self.id, |target| target.note_bounds(table));
        self.tables.update_feed(self.id, |feed| feed.table.repartition(storage));
        self.tables.step(self.id, Event::Repartitioned(storage.clone()));
        Ok(())
    }

    async fn follow_columns(
        &mut self,
        old: &Arc<TableDef>,
        table: &Arc<Table>,
        shape: Shape,
        plan: &Plan,
    ) -> Result<(), Error> {
        let (target, definition) = (&self.tables[self.id], Arc::new(table.definition.clone()));
        let Some(feed) = &target.feed else { return Ok(()) };
        if feed.upcoming.as_ref().is_some_and(|it| !have_changed(&it.definition, &definition)) {
            self.tables.update_feed(self.id, |feed| {
                feed.upcoming.as_mut().map(|it| it.definition = definition)
            });
            return Ok(());
        }
        if !have_changed(old, &definition) {
            self.tables.update_feed(self.id, |feed| feed.table.layouts().confirm());
            return Ok(());
        }
        let (is_streaming, has_same_schema) = (
            matches!(target.state(), State::Streaming(_)),
            feed.table.shape().schema == shape.schema,
        );
        let is_committed =
            target.state().covered().is_some_and(|it| !have_changed(&it.definition, old));
        let before = target.earlier.as_ref().map_or(old, |earlier| &earlier.definition).clone();
        let earlier = Earlier { definition: before, until: self.catalog.sql.inserted_lsn().await? };
        let is_confirmed = self.tables.update(self.id, |target| {
            let earlier = target.earlier.insert(earlier);
            target.feed.as_mut().is_some_and(|feed| feed.table.layouts().confirm_by(table, earlier))
        });
        if !is_confirmed {
            let reason =
                "changes were read under columns or a key that the table no longer had".into();
            // Nothing of them is committed, and the next connection reads them by the table as it is now.
            self.tables.step(
                self.id,
                if is_streaming {
                    Event::WriteFailed(Remedy::Replay, reason)
                } else {
                    Event::SchemaChanged(reason)
                },
            );
        } else if is_streaming && !(has_same_schema && plan.columns.reasons.is_empty()) {
            let reason = plan.columns.reasons.join(", ");
            tracing::info!(table = definition.name.to_string(), reason, "migrating");
            self.tables.update_feed(self.id, |feed| {
                feed.expect(Upcoming::new(definition, shape, &plan.columns))
            });
        } else {
            self.tables.update_feed(self.id, |feed| feed.adopt(definition.clone(), shape));
            // The checkpoint has new columns only once a commit has them.
            if is_committed && has_same_schema {
                self.tables.step(self.id, Event::Redefined(definition));
            }
        }
        Ok(())
    }

    /// Only for `append` is a partition's new file no reason by itself to read it, since the source may prune.
    async fn note_unlogged(
        &mut self,
        old: &TableDef,
        new: &TableDef,
        plan: &Plan,
    ) -> Result<(), Error> {
        let (mut refiled, sql) = (refiled_leaves(old, new), self.catalog.sql);
        refiled.retain(|leaf| !plan.unread.contains_key(leaf));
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
}
