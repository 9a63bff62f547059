//! Has streaming targets take their new columns, and lose the parts that have left.

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use waldelta_model::Lsn;
use waldelta_writer::{Migration, WriterError};

use crate::lifecycle::Event;
use crate::runtime::blocking;
use crate::spool::SpoolDisk;
use crate::tables::{Feed, Group, Intake, Readiness, SharedWriter, TableId, Tables};

/// Each pass has only the files that were committed during the one before.
const PASSES: usize = 3;

#[derive(Default)]
pub(super) struct Migrations {
    preparing: JoinSet<(TableId, CancellationToken)>,
}

/// Gives the target its new columns, if it has some coming and its writer is open.
pub(super) fn switch(tables: &mut Tables, id: TableId) {
    if let Some(Err(reason)) = tables.update_feed(id, Feed::switch) {
        tables.step(id, Event::SchemaChanged(reason));
    }
}

fn prepare(
    writer: &SharedWriter,
    migration: &Migration,
    cancelled: &CancellationToken,
) -> Result<(), WriterError> {
    for _ in 0..PASSES {
        let preparation = writer.lock().plan_migration(migration)?;
        preparation.run(|| cancelled.is_cancelled())?;
    }
    Ok(())
}

impl Migrations {
    /// The stream has had the transactions that end at or before `position`.
    pub(super) fn take_turn(&mut self, tables: &mut Tables, position: Lsn, disk: &SpoolDisk) {
        for id in tables.members(Group::Migrating) {
            let Some(feed) = &tables[id].feed else { continue };
            let (parts, is_direct) = (feed.table.parts(), feed.is_direct());
            if matches!(feed.intake, Intake::Closed) {
                tables.update(id, |table| table.open(disk));
                continue;
            }
            let is_due = is_direct && parts.is_due_at(position);
            match feed.upcoming.as_ref().zip(feed.writer().cloned()) {
                Some((upcoming, _)) if upcoming.is_ready() || !parts.is_empty() => {
                    switch(tables, id)
                }
                Some((upcoming, writer)) if matches!(upcoming.readiness, Readiness::Unprepared) => {
                    self.start(tables, id, writer)
                }
                _ => {}
            }
            if is_due {
                tables.update_feed(id, |feed| {
                    feed.table.reach(position);
                    feed.demand_commit();
                });
            }
            if tables[id]
                .feed
                .as_ref()
                .is_some_and(|feed| feed.is_direct() && feed.table.has_bulk())
            {
                tables.update(id, |table| table.spool_while_staging(disk));
            }
        }
    }

    fn start(&mut self, tables: &mut Tables, id: TableId, writer: SharedWriter) {
        let started = tables.update_feed(id, |feed| {
            feed.upcoming.as_mut().map(|it| (it.migration.clone(), it.start_preparing()))
        });
        let Some((migration, cancelled)) = started.flatten() else { return };
        self.preparing.spawn(async move {
            let token = cancelled.clone();
            // Staging the migration writes whatever is missing, and meets any lasting fault again.
            if let Err(error) = blocking(move || prepare(&writer, &migration, &token)).await {
                tracing::debug!(%error, "cannot write a migration's files ahead");
            }
            (id, cancelled)
        });
    }

    /// Waits until some target's files are ready. None if none are being written. Safe to cancel.
    pub(super) async fn next(&mut self) -> Option<Prepared> {
        let (id, cancelled) = self.preparing.join_next().await?.ok()?;
        Some(Prepared((!cancelled.is_cancelled()).then_some(id)))
    }
}

/// None if the target has gone on without those files.
pub(super) struct Prepared(Option<TableId>);

impl Prepared {
    pub(super) fn note(self, tables: &mut Tables) {
        if let Some(id) = self.0 {
            switch(tables, id);
        }
    }
}
