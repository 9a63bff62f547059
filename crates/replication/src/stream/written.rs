//! Acts on the end of a writer's job.

use std::sync::Arc;

use waldelta_model::TableDef;
use waldelta_state::Covered;
use waldelta_writer::{StagedCopy, TableWriter};

use super::copies::failure_of_copy;
use crate::copy::{Copied, CopiedRows};
use crate::error::Error;
use crate::lifecycle::{BatchNumber, Event, Progress, State};
use crate::monitor::Counters;
use crate::tables::{
    Committed, Done, Feed, Intake, Outcome, Replay, SharedWriter, StreamingTable, TableId, Tables,
    TargetTable,
};
use crate::transform::Backlog;

/// With more targets than this, a writer is closed after its copy, so that idle tables take little memory.
const MOST_IDLE_WRITERS: usize = 256;

/// No cut will ask for a batch before `horizon`. Returns the target if its table must be described
/// again before any message is applied to it.
pub(super) fn note_written(
    tables: &mut Tables,
    counters: &Counters,
    done: Done,
    horizon: BatchNumber,
) -> Option<TableId> {
    let (id, is_current) = (done.of.table, tables.is_current(done.of));
    match done.result {
        Ok(Outcome::Committed(committed)) => {
            note_commit(tables, counters, id, committed, is_current, horizon)
        }
        _ if !is_current => {}
        Ok(Outcome::Opened(writer, is_migrated)) => note_opened(tables, id, *writer, is_migrated),
        Ok(Outcome::CopyStaged(writer, copy)) => return start_replay(tables, id, *writer, copy),
        Ok(Outcome::Staged) => {}
        Err(error) if matches!(tables[id].state(), State::Copied { .. }) => {
            tables.step(id, failure_of_copy(&tables[id], &Error::Writer(error)))
        }
        Err(error) => tables.step(id, Event::write_failed(&error)),
    }
    None
}

fn note_opened(tables: &mut Tables, id: TableId, writer: TableWriter, is_migrated: bool) {
    let (head, retention_ms) = (writer.head(), tables.retention_ms());
    let opened = tables.update(id, |table| {
        if let Some(head) = head {
            table.contents.note_commit(head, retention_ms);
        }
        let has_kept_rows = !table.life().kept_partitions().is_empty();
        let keeps_dropped = table.earlier.is_some();
        let (feed, spool) = table.feed.as_mut().zip(table.spool.as_ref())?;
        feed.insert_replaces |= has_kept_rows;
        feed.opened(writer, Replay::new(spool.end(), Vec::new()), is_migrated, keeps_dropped).err()
    });
    if let Some(head) = head {
        tables.step(id, Event::Opened(head.position));
        tables.update(id, |table| table.parts.leaving.retain(|leaving| leaving.by > head.position));
    }
    if let Some(reason) = opened {
        tables.step(id, Event::NeedsRebuild(reason));
    }
}

fn start_replay(
    tables: &mut Tables,
    id: TableId,
    writer: TableWriter,
    copy: Option<StagedCopy>,
) -> Option<TableId> {
    let table = &tables[id];
    let (copied, spool) = (table.copy.as_ref()?.copied()?, table.spool.as_ref()?);
    let CopiedRows::Table(rebuild) = &copied.rows else { return None };
    let (retains, lapse) = (rebuild.retains, rebuild.lapse.clone());
    let streaming = streaming_table(table, copied, &writer, copy);
    let retained = table
        .life()
        .retained_wal()
        .into_iter()
        .flat_map(|hold| hold.covered.definition.relations());
    let leaving = table.parts.leaving.iter().flat_map(|leaving| leaving.relations.iter().copied());
    let gone = retained
        .chain(leaving)
        .filter(|oid| streaming.definition().relations().all(|own| own != *oid))
        .collect();
    // The spool may have columns and partitions that were added after the snapshot.
    let is_outdated = table.described.as_ref() != Some(&copied.table);
    let (stored, described) = (writer.schema(), copied.table.clone());
    let intake = Intake::Replaying(SharedWriter::new(writer), Replay::new(spool.end(), gone));
    tables.update(id, |table| {
        table
            .feed
            .insert(Feed::new(streaming, Progress::default(), intake).into())
            .note_stored(stored);
        table.note_bounds(&described);
        // A commit that fails brings it back here, and then the backlog needs that again.
        if table.life().retained_wal().is_none() {
            table.earlier = None;
        }
        if !retains {
            table.contents.start_afresh(table.source.options.keep_ms);
        }
        if let Some(lapse) = lapse {
            table.note_lapse(lapse);
        }
    });
    tables.step(id, Event::CopyStaged);
    is_outdated.then_some(id)
}

/// A `copy` that is not staged yet comes after the changes from the retained WAL.
fn streaming_table(
    table: &TargetTable,
    copied: &Copied,
    writer: &TableWriter,
    copy: Option<StagedCopy>,
) -> StreamingTable {
    let (definition, shape) = (Arc::new(copied.table.definition.clone()), copied.shape.clone());
    let mut streaming = match copy.zip(table.retained_wal()) {
        Some((copy, hold)) => {
            let shaping = &table.source.options.shaping;
            let backlog =
                Backlog::new(&hold.covered, definition.clone(), shaping, &shape, writer.schema())
                    .with_labels(&table.parts, &copied.table.bounds);
            let position = writer.head().map_or(hold.lsn, |head| head.position.max(hold.lsn));
            StreamingTable::new(definition, shape, position).with_backlog(backlog, Some(copy))
        }
        None => StreamingTable::new(definition, shape, copied.snapshot.lsn),
    };
    streaming.mark_dirty();
    streaming
}

fn note_commit(
    tables: &mut Tables,
    counters: &Counters,
    id: TableId,
    Committed { plan, head, needs_maintenance, counts, took }: Committed,
    is_current: bool,
    horizon: BatchNumber,
) {
    let (table, retention_ms) = (&tables[id], tables.retention_ms());
    let is_copy = is_current && !table.state().is_up_to_date();
    counters.note_commit(&table.target, counts, took, is_copy && table.contents.version.is_some());
    if is_copy {
        tracing::info!(
            table = table.source.name.to_string(),
            rows = head.rows,
            version = head.version,
            "copied"
        );
    }
    let definition = tables.update(id, |table| {
        // After a copy, the log starts again if the folder was lost.
        table.contents.version.take_if(|_| is_copy);
        table.contents.note_commit(head, retention_ms);
        let feed = table.feed.as_mut().filter(|_| is_current)?;
        feed.progress.committed(plan.batch, head.version, head.position, horizon);
        feed.needs_maintenance = needs_maintenance;
        let (now, is_latest) =
            (feed.table.definition().clone(), plan.revision == feed.table.revision());
        // DDL has been seen meanwhile, which this version lacks.
        if !is_latest || feed.is_migrating() {
            feed.progress.forget_versions();
            feed.is_urgent |= feed.table.is_dirty();
        }
        if is_latest || is_copy {
            table.parts.unread.clear();
        }
        table.parts.leaving.retain(|leaving| !is_copy && leaving.by > head.position);
        Some(if is_latest {
            now
        } else {
            TableDef { storage: now.storage.clone(), ..(*plan.definition).clone() }.into()
        })
    });
    if let Some(definition) = definition {
        let (shaping, timeline) = (tables[id].source.options.shaping.clone(), tables.timeline());
        tables.step(
            id,
            Event::Committed(Covered {
                definition,
                shaping,
                position: head.position,
                timeline,
                stalled: None,
            }),
        );
    }
    if is_copy && tables.count() > MOST_IDLE_WRITERS {
        tables.update_feed(id, Feed::close_if_idle);
    }
}
