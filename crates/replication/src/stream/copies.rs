//! Chooses the tables to copy next, and has finished copies staged.

use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Lsn, Oid, Severity, TableDef};
use waldelta_state::Retry;
use waldelta_wal_reader::SourceError;
use waldelta_writer::WriterError;

use crate::catalog::{Inspector, doubtful_partitions, is_attachment_unseen};
use crate::context::{Context, Marker, Source};
use crate::copy::{CopiedRows, CopyId, CopyJobs, JournalStore, Report, Room, Scope};
use crate::error::Error;
use crate::lifecycle::{Event, State};
use crate::spool::SpoolDisk;
use crate::tables::{Group, Outcome, Pool, TableId, Tables, TargetTable, Writes};

/// With more finished copies still to be committed, no further group starts.
const MOST_UNCOMMITTED: usize = 2 * Room::MOST_TABLES;
/// Looking through the waiting tables takes no more than one part in this many of the loop's time.
const LOOKING_DUTY: u32 = 20;
const NOTE_PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// What a failed copy means for its target.
pub(super) fn failure_of_copy(table: &TargetTable, error: &Error) -> Event {
    let has_own_rows =
        table.source.options.shaping.mode.retains() && table.contents.version.is_some();
    match error {
        Error::Writer(WriterError::Damaged { .. }) if has_own_rows => Event::Failed(
            format!(
                "{error}. Restore it, or give up what only the lake holds with `waldelta resync --discard-history`"
            ),
            Retry::OnRestart,
        ),
        Error::AppendWithoutKey => Event::Failed(error.to_string(), Retry::WithMissingRows),
        Error::Writer(error) => Event::write_failed(error),
        Error::Source(SourceError::GaveWay { .. }) => Event::CopyGaveWay(error.to_string()),
        Error::Source(cause) if cause.is_bad_encoding() => Event::Failed(
            format!(
                "it holds text that cannot be converted to UTF-8. Mend that, and run `waldelta resync`. {error}"
            ),
            Retry::OnRestart,
        ),
        Error::Source(cause)
            if matches!(cause, SourceError::TableChanged) || cause.code() == Some("42703") =>
        {
            Event::NeedsRebuild(error.to_string())
        }
        _ if error.severity() == Severity::Transient || error.may_pass() => {
            Event::CopyLost(error.to_string())
        }
        _ => Event::Failed(error.to_string(), Retry::OnRestart),
    }
}

#[derive(Default)]
pub(super) struct CopyScheduler {
    /// No look through the waiting tables starts before this.
    rests_until: Option<Instant>,
    /// When to look again even if nothing else happens.
    deadline: Option<Instant>,
    /// When the records last got the copies' progress.
    noted: Option<Instant>,
}

impl CopyScheduler {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Puts the progress of the copies into their targets' records, now and then.
    pub(super) fn note_progress(&mut self, tables: &mut Tables) {
        if self.noted.is_none_or(|noted| noted.elapsed() >= NOTE_PROGRESS_EVERY)
            && tables.has_any(Group::Journaled)
        {
            self.noted = Some(Instant::now());
            for id in tables.members(Group::Journaled) {
                if let Some(progress) =
                    tables[id].copy.as_ref().and_then(|copy| copy.pace.progress())
                {
                    tables.update(id, |table| table.copied = Some(progress));
                }
            }
        }
    }

    /// The next group to copy, if there is room for one. While more tables are about to be published, only
    /// a full group starts. `is_free` says whether nothing writes to a table any more.
    pub(super) fn next_group(
        &mut self,
        jobs: &CopyJobs,
        source: &Source,
        tables: &Tables,
        is_publishing: bool,
        is_free: impl Fn(TableId) -> bool,
    ) -> Option<(Room, Vec<TableId>)> {
        let now = Instant::now();
        let uncommitted = tables.group(Group::Copied).len() + tables.group(Group::Landing).len();
        self.deadline = jobs.small_room_at().filter(|_| tables.has_any(Group::Waiting));
        let room = jobs
            .room()
            .filter(|_| tables.has_any(Group::Waiting) && uncommitted < MOST_UNCOMMITTED)?;
        self.deadline = self.rests_until.filter(|until| *until > now);
        if self.deadline.is_some() {
            return None;
        }
        let mut ready = Vec::new();
        for (id, table) in tables.each_in(Group::Waiting) {
            if table.not_before() > now {
                self.deadline =
                    Some(self.deadline.map_or(table.not_before(), |at| at.min(table.not_before())));
            } else if table.described.as_ref().is_some_and(|it| it.is_published)
                && !table.lacks_retained_changes()
                && !is_attachment_unseen(source, table)
                && is_free(id)
            {
                ready.push((table.source.pages, id));
            }
        }
        let rest = now.elapsed() * LOOKING_DUTY;
        self.rests_until = (rest > Duration::from_millis(1)).then(|| now + rest);
        let is_worthwhile = !is_publishing || ready.len() >= Room::MOST_TABLES;
        Some((room, room.choose(ready))).filter(|(_, group)| is_worthwhile && !group.is_empty())
    }
}

/// The checkpoint must say that these tables are out of date.
pub(super) fn start_group(
    (room, group): (Room, Vec<TableId>),
    jobs: &mut CopyJobs,
    (context, source, disk): (&Context, &Source, &SpoolDisk),
    tables: &mut Tables,
    inspector: &mut Inspector,
) {
    let mut requests = Vec::new();
    for id in group {
        tables.step(id, Event::CopyStarted);
        requests.extend(tables.start_journaled_copy(
            id,
            Scope::Table,
            JournalStore::of(context),
            disk,
        ));
        if let Some(table) = &tables[id].described {
            inspector.note_copy(table);
        }
    }
    jobs.start(room, context, source.server.clone(), requests);
}

/// The target, if it still waits for this copy.
fn awaiting(tables: &Tables, copy: &CopyId) -> Option<TableId> {
    let is_awaited = |id: &TableId| {
        tables[*id].copy.as_ref().is_some_and(|it| it.id == copy.attempt && it.result.is_none())
    };
    tables.find(&copy.target).filter(is_awaited)
}

fn note_advance(tables: &mut Tables, id: TableId) {
    tables.update(id, |table| table.copy.as_mut().map(|copy| copy.has_advanced = true));
    tables.step(id, Event::CopyAdvanced);
}

/// Returns when the snapshot was taken, if the report is of a finished copy.
pub(super) async fn note_report(
    report: Report,
    source: &Source,
    tables: &mut Tables,
    inspector: &mut Inspector,
) -> Result<Option<i64>, Error> {
    let mut fail =
        |tables: &mut Tables, id: TableId, event: Event, reason: String| {
            if matches!(event, Event::NeedsRebuild(_)) {
                inspector.distrust(id);
            }
            match tables[id].state().is_up_to_date() {
                true => drop(tables.update(id, |table| {
                    table.copy.as_mut().map(|it| it.result = Some(Err(reason)))
                })),
                false => tables.step(id, event),
            }
        };
    match report {
        Report::NotBefore(copies, lsn) => {
            for id in Vec::from_iter(copies.iter().filter_map(|copy| awaiting(tables, copy))) {
                tables.deliver(id, |table| {
                    table.spool.as_mut().map(|spool| spool.discard_until(lsn))
                });
            }
        }
        Report::Ended(copies) => {
            for id in Vec::from_iter(copies.iter().filter_map(|copy| awaiting(tables, copy))) {
                let reason = "its copy ended without a result";
                fail(tables, id, Event::CopyLost(reason.into()), reason.into());
            }
        }
        Report::Finished(copy, result, has_advanced) => match (awaiting(tables, &copy), result) {
            (None, _) => {}
            (Some(id), Ok(None)) => {
                note_advance(tables, id);
                fail(tables, id, Event::CopyYielded, "its snapshot has become old".into());
            }
            (Some(id), Err(error)) => {
                if has_advanced {
                    note_advance(tables, id);
                }
                let event = failure_of_copy(&tables[id], &error);
                fail(tables, id, event, error.to_string());
            }
            (Some(id), Ok(Some(copied))) => {
                let time = copied.snapshot.time;
                tables
                    .update(id, |table| table.copy.as_mut().map(|it| it.result = Some(Ok(copied))));
                tables.step(id, Event::CopyRead);
                // These wait for the stream to pass the snapshot, which must not depend on other writes.
                if tables[id].life().retained_wal().is_some() || tables[id].state().is_up_to_date()
                {
                    source.mark(Marker::Nudge).await?;
                }
                return Ok(Some(time));
            }
        },
    }
    Ok(None)
}

/// Under `on_partition_drop = "keep"`: the partitions that have left since the mirror was last up to date.
fn unseen_departures(target: &TargetTable, table: &TableDef) -> Vec<Oid> {
    let options = &target.source.options;
    let matters = options.keeps_partitions() && !options.shaping.mode.retains();
    let last = target.life().last_covered().filter(|last| last.oid == table.oid && matters);
    let before = last.into_iter().flat_map(|last| last.relations());
    before.filter(|oid| table.relations().all(|own| own != *oid)).collect()
}

/// Has writers stage the finished copies whose time has come. Every spool has the transactions up to
/// `reached`, if that is known. Returns when the next copy that failed to be written is to be tried again.
pub(super) fn stage_copies(
    source: &Source,
    tables: &mut Tables,
    writes: &mut Writes,
    reached: Option<Lsn>,
) -> Option<Instant> {
    let (now, mut retries) = (Instant::now(), Vec::new());
    for id in tables.members(Group::Copied) {
        let table = &tables[id];
        let Some((attempt, copied)) = table.copy.as_ref().and_then(|it| Some((it, it.copied()?)))
        else {
            continue;
        };
        retries.extend(Some(table.not_before()).filter(|&at| at > now));
        // The changes from the retained WAL up to the snapshot are recorded before the copy.
        let has_backlog =
            table.life().retained_wal().is_none() || reached >= Some(copied.snapshot.lsn);
        if writes.is_busy(id) || table.not_before() > now || table.spool.is_none() || !has_backlog {
            continue;
        }
        let (version, departed) =
            (source.server.version, unseen_departures(table, &copied.table.definition));
        if doubtful_partitions(version, &attempt.table)
            != doubtful_partitions(version, &copied.table)
        {
            tables.step(id, Event::NeedsRebuild("a partition was attached".into()));
        } else if !departed.is_empty() {
            tables.step(id, Event::PartitionsLeft(departed, copied.snapshot.lsn));
            tables.step(
                id,
                Event::NeedsRebuild("a partition left while it was not streaming".into()),
            );
        } else if let CopiedRows::Table(rebuild) = copied.rows.clone() {
            let (described, shape) = (copied.table.clone(), copied.shape.clone());
            writes.run(tables.generation(id), Pool::Rebuilds, move || {
                let (writer, copy) = rebuild.stage(&described.definition, &shape)?;
                Ok(Outcome::CopyStaged(writer.into(), copy))
            });
        }
    }
    retries.into_iter().min()
}

/// For when the spool is full. A copy that failed to be written waits for its next try while its spool
/// grows, and a new copy needs none of that spool.
pub(super) fn give_up_resting_copies(tables: &mut Tables, writes: &Writes) {
    for id in tables.members(Group::Copied) {
        if tables[id].not_before() > Instant::now() && !writes.is_busy(id) {
            let reason = "its changes passed copy.max_spool while its copy could not be written";
            tables.step(id, Event::CopyLost(reason.into()));
        }
    }
}

pub(super) fn is_staging(tables: &Tables, writes: &Writes) -> bool {
    tables
        .each_in(Group::Copied)
        .any(|(id, it)| matches!(it.state(), State::Copied { .. }) && writes.is_busy(id))
}

/// Whether a writer has a copy that is not yet committed. The end of the connection would undo that work.
pub(super) fn is_landing(tables: &Tables, writes: &Writes) -> bool {
    tables.has_any(Group::Landing) || is_staging(tables, writes)
}
