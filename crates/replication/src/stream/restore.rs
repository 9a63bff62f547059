//! Makes the targets of a new connection from the checkpoint's records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, stream};
use waldelta_model::{Lsn, NewTables, Target};
use waldelta_state::{Checkpoint, Covered, Lapse, Status, TargetRecord, UnwrittenTargets};
use waldelta_writer::{CommittedCopy, committed_copy};

use crate::context::{Context, Marker, Source};
use crate::copy::{CopySource, JournalStore, SavedCopies};
use crate::error::Error;
use crate::lifecycle::{Event, Progress, State};
use crate::runtime::{blocking, now_millis};
use crate::selection::{Departure, Resolved, Selector, Wanted, departures, still_in_lake};
use crate::settings::Settings;
use crate::spool::SpoolDisk;
use crate::tables::{
    Feed, Group, Intake, PendingParts, StreamingTable, TableId, Tables, TargetTable,
};
use crate::transform::{Backlog, Shape};

const READS_AT_ONCE: usize = 16;

/// Adds the targets that the checkpoint has and the configuration still selects. `unfinished` are those
/// that the connection before was copying, or about to.
pub(super) async fn restore_tables(
    context: &Context,
    checkpoint: &mut Checkpoint,
    resolved: &Resolved,
    mut unfinished: BTreeMap<Target, TargetTable>,
    tables: &mut Tables,
) -> Result<(), Error> {
    let (settings, selector) = (&context.settings, Selector::new(&context.settings.selection));
    let is_restart =
        checkpoint.writer != context.instance || checkpoint.selection != settings.selection;
    note_unwritten(context, checkpoint, &selector, resolved).await?;
    let existing = BTreeSet::from_iter(
        resolved.wanted.values().map(|it| &it.name).chain(resolved.passed_over.keys()),
    );
    let known = checkpoint.targets.iter().filter_map(|(target, record)| {
        // A table that is still selected but has vanished stays on record, with its data.
        let has_vanished =
            || selector.leads_by_itself(target, &record.name) && !existing.contains(&record.name);
        let vanished = || {
            let options = selector.options_of(&record.name).filter(|_| has_vanished())?.clone();
            Some(Wanted {
                name: record.name.clone(),
                oid: None,
                pages: 0,
                options,
                is_named: false,
                members: Vec::new(),
            })
        };
        let source = resolved.wanted.get(target).cloned().or_else(vanished)?;
        let carried = unfinished.remove(target).filter(|table| {
            matches!(record.status, Status::Copying { .. })
                && (&table.source.options, &table.source.name) == (&source.options, &source.name)
                && table.life().retained_wal() == record.retained.hold.as_ref()
        });
        Some((tables.make(target.clone(), source).restored(record), record, carried))
    });
    let known = Vec::from_iter(known);
    let look = |(table, record, carried): (TargetTable, &TargetRecord, Option<TargetTable>)| {
        let may_be_committed = matches!(record.status, Status::Copying { .. })
            && record.name == table.source.name
            && carried
                .as_ref()
                .is_none_or(|it| it.copy.as_ref().is_some_and(|copy| copy.was_staged()));
        let (destination, record) = (table.destination.clone(), record.clone());
        async move {
            let version = record.version;
            let committed = match may_be_committed {
                // A fault here costs only the copy, and the copy will report it.
                true => {
                    blocking(move || committed_copy(&destination, version)).await.ok().flatten()
                }
                false => None,
            };
            (table, record, carried, committed)
        }
    };
    let looks = Vec::from_iter(known.into_iter().map(look));
    let mut looked = stream::iter(looks).buffered(READS_AT_ONCE);
    while let Some((table, record, carried, committed)) = looked.next().await {
        context.monitor.beat();
        let committed = committed.filter(|copy| copy.head.position >= tables.checkpoint());
        match (
            committed.and_then(|copy| Some((serde_json::from_str(&copy.source).ok()?, copy))),
            carried,
        ) {
            (Some((source, copy)), _) => {
                checkpoint.copied_at = now_millis() as i64 * 1000;
                let (table, record) = after_copy(table, tables, source, &copy, is_restart);
                resume(settings, tables, table.restored(&record), &record, false);
            }
            (None, Some(mut carried)) => {
                carried.source = table.source;
                tables.add(carried);
            }
            (None, None) => resume(settings, tables, table, &record, is_restart),
        }
    }
    Ok(())
}

/// Finds how far the unfinished copies had come. The stream starts at `slot`.
pub(super) async fn resume_copies(
    context: &Context,
    checkpoint: &Checkpoint,
    slot: Lsn,
    tables: &mut Tables,
) -> Result<(), Error> {
    let saved = SavedCopies::list(JournalStore::of(context)).await?;
    for id in [Group::Waiting, Group::LacksParts].map(|group| tables.members(group)).concat() {
        if tables[id].journal.is_none() {
            let journal =
                saved.resume(tables.copy_purpose(id), slot, checkpoint.source.forked_at).await?;
            tables.update(id, |table| table.journal = journal.map(Box::new));
        }
    }
    for id in Vec::from_iter(
        tables
            .iter()
            .filter(|(_, it)| it.copied.is_some() && it.journal.is_none())
            .map(|(id, _)| id),
    ) {
        tables.update(id, |table| table.copied = None);
    }
    saved.sweep(tables.each_in(Group::Journaled).map(|(_, table)| &table.target)).await
}

async fn note_unwritten(
    context: &Context,
    checkpoint: &mut Checkpoint,
    selector: &Selector,
    resolved: &Resolved,
) -> Result<(), Error> {
    let (mut surprises, others) = (Vec::new(), UnwrittenTargets::of(&context.state));
    for Departure { target, record, is_surprise } in departures(checkpoint, selector, resolved) {
        if !checkpoint.unwritten.contains_key(&target) {
            tracing::warn!("{}", record.reason.replace(char::is_control, " "));
        }
        match is_surprise {
            true => surprises.push((target, record)),
            false => others.add(target, record).await?,
        }
        context.monitor.beat();
    }
    checkpoint.unwritten = still_in_lake(context, checkpoint, surprises).await;
    Ok(())
}

/// The record that the checkpoint would have got, had it heard of the copy's commit.
fn after_copy(
    mut table: TargetTable,
    tables: &Tables,
    CopySource { definition, shaping, lapse, retains }: CopySource,
    copy: &CommittedCopy,
    is_restart: bool,
) -> (TargetTable, TargetRecord) {
    if !retains {
        table.contents.keep_ms = table.source.options.keep_ms;
    } else if is_restart {
        table.contents.adopt_keep(&table.source.name, table.source.options.keep_ms);
    }
    table.contents.note_commit(copy.head, tables.retention_ms());
    if let Some(lapse) = lapse {
        table.note_lapse(lapse);
    }
    let (definition, position, timeline) =
        (Arc::new(definition), copy.head.position, tables.timeline());
    let mut record = table.record_as(Status::Streaming(Covered {
        definition,
        shaping,
        position,
        timeline,
        stalled: None,
    }));
    (record.retained.hold, record.retained.consent) = (None, None);
    (record.earlier, record.parts) = Default::default();
    (table, record)
}

/// None if the options are no longer those that shaped the Delta table.
fn unchanged_shape(settings: &Settings, table: &TargetTable, covered: &Covered) -> Option<Shape> {
    let options = &table.source.options;
    let shape = settings.shape(&covered.definition, options).ok();
    shape.filter(|_| covered.shaping.is_same_for(&options.shaping, &covered.definition))
}

fn resume(
    settings: &Settings,
    tables: &mut Tables,
    mut table: TargetTable,
    record: &TargetRecord,
    is_restart: bool,
) {
    if is_restart {
        table.contents.adopt_keep(&table.source.name, table.source.options.keep_ms);
        // A shorter retention than before brings vacuum forward.
        let latest = now_millis().saturating_add(tables.retention_ms());
        table.contents.vacuum_due = table.contents.vacuum_due.map(|due| due.min(latest));
    }
    let shape = record.last_known().and_then(|covered| unchanged_shape(settings, &table, covered));
    let event = Event::Resumed {
        is_restart,
        has_other_source: record.name != table.source.name,
        has_same_options: shape.is_some(),
        takes_new_tables: settings.selection.new_tables != NewTables::Ignore,
    };
    let id = tables.add(table);
    tables.step(id, event);
    if let Some(shape) = shape {
        start_feed(tables, id, shape);
    }
}

/// Does nothing unless the target is up to date.
fn start_feed(tables: &mut Tables, id: TableId, shape: Shape) {
    let (table, hold) = (&tables[id], tables[id].life().retained_wal());
    let Some(covered) = table.state().covered() else { return };
    let position = covered.position.max(hold.map(|hold| hold.lsn).unwrap_or_default());
    let mut streaming = StreamingTable::new(covered.definition.clone(), shape.clone(), position);
    let is_draining = matches!(table.state(), State::Draining { .. });
    let Some(parts) = PendingParts::stored(&table.parts, &covered.definition, &shape) else {
        return tables.step(
            id,
            Event::NeedsRebuild("a partition has left, and its rows can no longer be told".into()),
        );
    };
    if !is_draining {
        streaming.change_parts(|pending, _, _| *pending = parts);
    }
    if let Some(hold) = table.retained_wal().filter(|_| is_draining) {
        let backlog = Backlog::of_leaving(&hold.covered, &shape)
            .with_labels(&table.parts, &table.parts.bounds);
        streaming = streaming.with_backlog(backlog, None);
    }
    let progress = match table.parts.has_work() {
        true => Progress::default(),
        false => Progress::at(table.contents.version.unwrap_or(0), covered.position),
    };
    let mut feed = Feed::new(streaming, progress, Intake::Closed);
    // A commit is what lets retained WAL go. After a failover, one takes the version that a writer on the
    // old primary would need.
    if !is_draining
        && (hold.is_some()
            || !table.parts.unread.is_empty()
            || covered.timeline != tables.timeline())
    {
        feed.demand_commit();
    }
    tables.update(id, |table| table.feed = Some(feed.into()));
}

/// Gives each target that retains WAL a place for the changes that this connection sends again. Call
/// before anything is read from the stream.
pub(super) async fn expect_retained_changes(
    settings: &Settings,
    source: &Source,
    tables: &mut Tables,
    disk: &SpoolDisk,
) -> Result<(), Error> {
    for id in tables.members(Group::RetainsWal) {
        let (table, Some(hold)) = (&tables[id], tables[id].life().retained_wal()) else { continue };
        if table.state().copy_reason().is_some() {
            tables.update(id, |table| table.spool_retained_changes(disk));
        } else if !table.life().can_drain() {
            continue;
        } else if let Some(shape) = unchanged_shape(settings, table, &hold.covered) {
            tables.step(id, Event::DrainStarted(source.mark(Marker::Nudge).await?));
            start_feed(tables, id, shape);
        } else {
            let reason = "the table went while its options were being changed".into();
            let lapse =
                Lapse { until: tables.checkpoint(), time: now_millis() as i64 * 1000, reason };
            tables.update(id, |table| table.note_lapse(lapse));
            tables.step(id, Event::WalReleased);
        }
    }
    Ok(())
}

/// The targets whose copies the next connection goes on with. This one has had the transactions up to `position`.
pub(super) fn unfinished(mut tables: Tables, position: Lsn) -> BTreeMap<Target, TargetTable> {
    for id in tables.members(Group::Landing) {
        tables.step(id, Event::Disconnected);
    }
    let unfinished =
        tables.into_all().into_iter().filter(|table| table.state().copy_reason().is_some());
    let rewound = unfinished.map(|mut table| {
        // The next connection sends the changes from the retained WAL again.
        let is_sent_again = table.life().retained_wal().is_some();
        table.spool.take_if(|_| is_sent_again);
        if let Some(spool) = &mut table.spool {
            spool.rewind_to(position);
        }
        (table.target.clone(), table)
    });
    rewound.collect()
}
