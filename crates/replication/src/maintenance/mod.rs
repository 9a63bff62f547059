//! Expiry, Delta checkpoints, compaction and vacuum, beside the stream.

mod job;
mod orders;

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waldelta_state::{Answer, Request};
use waldelta_writer::{Effort, Removal, WriterError};

use self::job::{Job, Report, Vacuumed};
use self::orders::Order;
use crate::context::Context;
use crate::lifecycle::{BatchNumber, Event, Remedy, State};
use crate::runtime::now_millis;
use crate::spool::SpoolDisk;
use crate::tables::{Generation, Group, TableId, Tables, TargetTable, Ticket, Writes};

const JOBS_AT_ONCE: usize = 2;
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(10);
const LOOK_AT_TIMERS: Duration = Duration::from_secs(1);
const LONGEST_VACUUM_INTERVAL: Duration = Duration::from_secs(3600);
const LONGEST_EXPIRY_INTERVAL: Duration = Duration::from_secs(86_400);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// Of the tables that wait for a job, so many are considered in one turn.
const LOOK_AHEAD: usize = 16;

struct Running {
    of: Generation,
    request: Option<Uuid>,
    cancelled: CancellationToken,
    /// When the next expiry is due, if this job carries one out.
    next_expiry: Option<u64>,
    /// Its report may show a batch's commit that the loop has yet to hear of. So it waits here for the
    /// writes before this ticket.
    report: Option<(Report, Ticket)>,
}

#[derive(Default)]
pub(crate) struct Maintenance {
    jobs: JoinSet<(TableId, Report)>,
    running: BTreeMap<TableId, Running>,
    paused: BTreeMap<TableId, Instant>,
    /// Tables whose vacuum or expiry was due when that was last looked at.
    timed: VecDeque<TableId>,
    timers_seen: Option<Instant>,
    /// Oldest first.
    orders: Vec<Order>,
}

fn is_well(table: &TargetTable) -> bool {
    matches!(table.state(), State::Streaming(_)) && table.life().retained_wal().is_none()
}

/// Whether its writer can be used now. If that is closed, this has it opened.
fn has_open_writer(tables: &mut Tables, id: TableId, disk: &SpoolDisk) -> bool {
    let is_open = tables[id].feed.as_ref().is_some_and(|feed| feed.is_direct());
    if !is_open {
        tables.update(id, |table| table.open(disk));
    }
    is_open
}

impl Maintenance {
    /// Takes an operator's request. Each table's job starts once the table has committed `batch`.
    pub(crate) fn order(&mut self, request: Request, tables: Vec<TableId>, batch: BatchNumber) {
        self.orders.push(Order::new(request, tables, batch));
    }

    /// Returns whether a job for this table is still running.
    pub(crate) fn cancel(&self, table: TableId) -> bool {
        self.running.get(&table).inspect(|job| job.cancelled.cancel()).is_some()
    }

    pub(crate) fn cancel_all(&self) {
        for job in self.running.values() {
            job.cancelled.cancel();
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        Some(self.timers_seen? + LOOK_AT_TIMERS)
    }

    fn has_room_for(&self, table: TableId) -> bool {
        self.running.len() < JOBS_AT_ONCE && !self.running.contains_key(&table)
    }

    /// `closed` is the newest batch that has closed.
    pub(crate) fn start_jobs(
        &mut self,
        context: &Context,
        tables: &mut Tables,
        disk: &SpoolDisk,
        closed: BatchNumber,
    ) {
        let now = now_millis();
        if self.deadline().is_none_or(|deadline| deadline <= Instant::now()) {
            self.timers_seen = Some(Instant::now());
            self.paused.retain(|_, until| *until > Instant::now());
            let is_due = |it: &TargetTable| {
                is_well(it) && (it.contents.is_vacuum_due(now) || it.contents.is_expiry_due(now))
            };
            let due =
                tables.iter().filter(|(id, table)| is_due(table) && !self.paused.contains_key(id));
            self.timed = due.map(|(id, _)| id).collect();
        }
        for order in 0..self.orders.len() {
            self.start_ordered(order, context, tables, disk, closed);
        }
        let needy = tables.each_in(Group::NeedsMaintenance);
        let needy = needy
            .filter(|(id, table)| is_well(table) && !self.paused.contains_key(id))
            .map(|(id, _)| id);
        let candidates = Vec::from_iter(
            needy.take(LOOK_AHEAD).chain(self.timed.iter().copied().take(LOOK_AHEAD)),
        );
        for id in candidates {
            if !self.has_room_for(id) {
                continue;
            }
            let (table, contents) = (&tables[id], &tables[id].contents);
            let is_needy = tables.group(Group::NeedsMaintenance).contains(&id);
            if is_well(table)
                && (is_needy || contents.is_vacuum_due(now) || contents.is_expiry_due(now))
            {
                if contents.is_expiry_due(now) && !has_open_writer(tables, id, disk) {
                    continue;
                }
                self.start(context, tables, id, None);
            }
            if let Some(position) =
                self.timed.iter().take(LOOK_AHEAD).position(|&timed| timed == id)
            {
                self.timed.remove(position);
            }
        }
    }

    fn start_ordered(
        &mut self,
        order: usize,
        context: &Context,
        tables: &mut Tables,
        disk: &SpoolDisk,
        closed: BatchNumber,
    ) {
        let Order { deferred, to_start, .. } = &mut self.orders[order];
        // No new connection will come for a table that has stopped streaming, so its job is answered now.
        to_start.extend(deferred.extract_if(.., |id| !tables[*id].state().is_up_to_date()));
        let (batch, mut passed_over) = (self.orders[order].batch, 0);
        while let Some(&id) =
            self.orders[order].to_start.get(passed_over).filter(|_| passed_over < LOOK_AHEAD)
        {
            let table = &tables[id];
            let debt = table.feed.as_ref().and_then(|feed| feed.progress.oldest_debt());
            if let Some(reason) = why_not_maintained(table) {
                self.orders[order].note(table.target.clone(), Err(reason), 0);
            } else if closed >= batch
                && debt.is_none_or(|debt| debt > batch)
                && has_open_writer(tables, id, disk)
                && self.has_room_for(id)
            {
                self.start(context, tables, id, Some(order));
            } else {
                passed_over += 1;
                continue;
            }
            self.orders[order].to_start.remove(passed_over);
        }
    }

    fn start(&mut self, context: &Context, tables: &mut Tables, id: TableId, order: Option<usize>) {
        let (table, order, now) =
            (&tables[id], order.map(|order| &self.orders[order]), now_millis());
        let (contents, writer) =
            (&table.contents, table.feed.as_ref().and_then(|feed| feed.writer().cloned()));
        let keep = contents.keep_ms.filter(|_| order.is_some() || contents.is_expiry_due(now));
        let expiry =
            keep.map(|keep| Removal::Expired { before: (now as i64 - keep as i64) * 1000 });
        let next_expiry = keep.filter(|_| writer.is_some()).map(|keep| {
            now + Duration::from_millis(keep / 10)
                .clamp(SHORTEST_INTERVAL, LONGEST_EXPIRY_INTERVAL)
                .as_millis() as u64
        });
        let job = Job {
            table: table.source.name.to_string(),
            removals: expiry
                .into_iter()
                .chain(order.iter().flat_map(|it| it.erasures(&table.target)))
                .collect(),
            rows_removed: Cell::new(0),
            destination: table.destination.clone(),
            writer,
            effort: order.map_or(Effort::Routine, Order::effort),
            vacuum: contents.version.filter(|_| order.is_some() || contents.is_vacuum_due(now)),
            cancelled: CancellationToken::new(),
            state: context.state.clone(),
            instance: context.instance,
        };
        let (request, cancelled) = (order.map(|order| order.request.id), job.cancelled.clone());
        self.running.insert(
            id,
            Running { of: tables.generation(id), request, cancelled, next_expiry, report: None },
        );
        // A commit during the job, or the job's end, sets this again.
        tables.update_feed(id, |feed| feed.needs_maintenance = false);
        self.jobs.spawn_blocking(move || (id, job.report()));
    }

    /// Waits for a job's end. None if no job runs. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<(TableId, Finished)> {
        // A job catches its own panic.
        let (id, report) = self.jobs.join_next().await?.ok()?;
        Some((id, Finished(report)))
    }

    pub(crate) fn note_finished(
        &mut self,
        (id, Finished(report)): (TableId, Finished),
        writes: &Writes,
    ) {
        if let Some(job) = self.running.get_mut(&id) {
            job.report = Some((report, writes.ticket()));
        }
    }

    /// Acts on the jobs that have ended. Returns the operators' requests that are done, with their answers.
    pub(crate) fn conclude(
        &mut self,
        tables: &mut Tables,
        writes: &Writes,
    ) -> Vec<(Request, Answer)> {
        let is_ready = |&id: &TableId, job: &mut Running| {
            job.report.as_ref().is_some_and(|(_, ticket)| writes.has_passed(id, *ticket))
        };
        for (_, mut job) in Vec::from_iter(self.running.extract_if(.., is_ready)) {
            if let Some((report, _)) = job.report.take() {
                self.conclude_job(tables, &job, report);
            }
        }
        self.orders.extract_if(.., |order| order.is_done()).map(Order::into_answer).collect()
    }

    fn conclude_job(&mut self, tables: &mut Tables, job: &Running, report: Report) {
        let (id, is_current, retention_ms) =
            (job.of.table, tables.is_current(job.of), tables.retention_ms());
        tables.update(id, |table| note_report(table, job, &report, is_current, retention_ms));
        match &report.result {
            Err(error)
                if is_current
                    && (report.is_writer_broken || Remedy::of(error) != Remedy::Replay) =>
            {
                tables.step(id, Event::write_failed(error))
            }
            Err(error) if is_current && !job.cancelled.is_cancelled() => {
                tracing::warn!(table = tables[id].source.name.to_string(), reason = %error, "retrying maintenance later");
                tables.update_feed(id, |feed| feed.needs_maintenance = true);
                self.paused.insert(id, Instant::now() + PAUSE_AFTER_FAULT);
            }
            _ => {}
        }
        let is_deferred = job.cancelled.is_cancelled() && tables[id].state().is_up_to_date()
            || matches!(report.result, Err(WriterError::Conflict { .. }));
        let order = self.orders.iter_mut().find(|order| Some(order.request.id) == job.request);
        let Some(order) = order else { return };
        if is_deferred {
            order.deferred.push(id);
        } else {
            let deleted = report.result.map(|vacuumed| vacuumed.map_or(0, |it| it.files_deleted));
            let result = why_not_maintained(&tables[id])
                .map_or(deleted.map_err(|error| error.to_string()), Err);
            order.note(tables[id].target.clone(), result, report.rows_removed);
        }
    }
}

/// The end of one table's job.
pub(crate) struct Finished(Report);

fn why_not_maintained(table: &TargetTable) -> Option<String> {
    match table.state() {
        state if !state.is_up_to_date() => {
            Some("it is not streaming; see `waldelta status`".into())
        }
        state => state.stall_reason().map(str::to_owned),
    }
}

fn note_report(
    table: &mut TargetTable,
    job: &Running,
    report: &Report,
    is_current: bool,
    retention_ms: u64,
) {
    if let Some(due) = job.next_expiry.filter(|_| report.result.is_ok()) {
        table.contents.expiry_due = due;
    }
    if let Ok(Some(Vacuumed { files_deleted, more_to_come })) = report.result {
        if files_deleted > 0 {
            tracing::info!(
                table = table.source.name.to_string(),
                deleted = files_deleted,
                "vacuumed"
            );
        }
        let interval = Duration::from_millis(retention_ms / 4)
            .clamp(SHORTEST_INTERVAL, LONGEST_VACUUM_INTERVAL);
        table.contents.vacuum_due =
            more_to_come.then(|| now_millis() + interval.as_millis() as u64);
    }
    let Some(head) = report.head else { return };
    table.contents.note_commit(head, retention_ms);
    if let Some(feed) = table.feed.as_mut().filter(|_| is_current) {
        feed.progress.renumber(head.version);
        feed.needs_maintenance |= report.needs_more;
    }
}
