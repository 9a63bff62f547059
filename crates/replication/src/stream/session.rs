//! The loop of one connection to the slot. It passes events between its parts, and decides nothing
//! about any one table.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waldelta_model::Target;
use waldelta_wal_reader::{Chunk, Stream};

use super::acquire::Acquired;
use super::caution::Caution;
use super::checkpointer::Checkpointer;
use super::closing::Closing;
use super::commits::{Boundary, Commits};
use super::copies::{self, CopyScheduler};
use super::deletions::Deletions;
use super::migrations::Migrations;
use super::operators::Desk;
use super::parts::PartCopies;
use super::ranges::Backfills;
use super::receiver::{Receiver, Sinks};
use super::recovery::{Recovery, check_patience};
use super::refill::Refill;
use super::replays::{self, Replayer};
use super::requests::Requests;
use super::restore::{expect_retained_changes, restore_tables, resume_copies, unfinished};
use super::written::note_written;
use crate::catalog::{CatalogWatch, Inspector};
use crate::context::{Context, Marker, Source};
use crate::copy::{CopyJobs, Journal};
use crate::cuts::Purpose;
use crate::error::{Error, Gap};
use crate::maintenance::Maintenance;
use crate::monitor::Standing;
use crate::spool::SpoolDisk;
use crate::tables::{Done, Group, Tables, TargetTable, Ticket, Writes};

/// How long a stop waits for the rest of the transaction that is arriving, and for tables that are catching up.
const FINISH_WITHIN: Duration = Duration::from_secs(2);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub(super) enum Ending {
    Stopped,
    /// Some target needs the stream from an earlier point, or a later one.
    Reconnect,
}

/// What outlives a session.
pub(super) struct Carried {
    /// In a row, without the checkpoint moving.
    pub(super) failures: u32,
    pub(super) caution: Caution,
    pub(super) copies: CopyJobs,
    disk: SpoolDisk,
    /// The targets that were waiting for a copy or in one.
    unfinished: BTreeMap<Target, TargetTable>,
    /// The epoch and timeline for which those hold.
    history: Option<(u32, u32)>,
}

impl Carried {
    pub(super) fn new(context: &Context) -> Self {
        let disk = SpoolDisk::new(context.settings.cache_dir.clone());
        Self {
            failures: 0,
            caution: Caution::None,
            copies: CopyJobs::default(),
            disk,
            unfinished: BTreeMap::new(),
            history: None,
        }
    }
}

/// Where a session is heading.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Course {
    Streaming,
    /// It ends once no table would lose work by that. Until the jobs before this ticket have ended, which
    /// may take long, all goes on as usual.
    Reconnecting(Ticket),
    StoppingBy(Instant),
}

pub(super) struct Session<'a> {
    context: &'a Context,
    carried: &'a mut Carried,
    source: Source,
    stream: Stream,
    receiver: Receiver,
    tables: Tables,
    writes: Writes,
    commits: Commits<'a>,
    inspector: Inspector,
    catalog: CatalogWatch,
    copies: CopyScheduler,
    backfills: Backfills,
    deletions: Deletions,
    migrations: Migrations,
    part_copies: PartCopies,
    maintenance: Maintenance,
    requests: Requests,
    recovery: Recovery,
    course: Course,
    /// Whether the tables are to be told a new retention as they are opened.
    has_new_retention: bool,
}

impl<'a> Session<'a> {
    /// `is_patient` is false for a command, which must come to an end even if a table keeps failing.
    pub(super) async fn run(
        context: &'a Context,
        acquired: Acquired,
        carried: &'a mut Carried,
        is_patient: bool,
        stop: &CancellationToken,
    ) -> Result<Ending, Error> {
        let (mut session, restored) = Self::restore(context, acquired, carried).await?;
        let mut ending = match restored {
            Ok(()) => session.replicate(is_patient, stop).await,
            Err(error) => Err(error),
        };
        // With shortcuts, the server also prints rows that are then rolled back.
        if let Err(Error::Source(error)) = &ending
            && session.receiver.is_undecodable()
            && session.carried.caution != Caution::Due
        {
            let reason = error.to_string();
            session.commits.checkpointer().note_undecodable(reason.clone());
            ending = session
                .commits
                .save(&mut session.tables)
                .await
                .and(Err(Error::Gap(Gap::Undecodable(reason))));
        }
        if session.receiver.doubt().is_some() || session.stream.has_failed_in_bulk() {
            session.carried.caution = Caution::Due;
        }
        session.end(ending.is_ok()).await;
        ending
    }

    /// An error that comes once the targets have been restored is returned beside the session, whose end
    /// hands their copies on.
    async fn restore(
        context: &'a Context,
        Acquired {
            server,
            mut sql,
            for_polls,
            stream,
            slot_position,
            revision,
            mut checkpoint,
        }: Acquired,
        carried: &'a mut Carried,
    ) -> Result<(Self, Result<(), Error>), Error> {
        let (settings, position) = (&context.settings, checkpoint.lsn.unwrap_or(slot_position));
        // A spool has a hole if another process has moved the checkpoint meanwhile.
        let history = Some((checkpoint.epoch, checkpoint.source.timeline));
        if carried.history != history || checkpoint.writer != context.instance {
            let Carried { failures, caution, .. } = *carried;
            *carried = Carried { failures, caution, history, ..Carried::new(context) };
        }
        let mut for_polls = match for_polls {
            Some(opened) => opened,
            None => server.sql().await?,
        };
        sql.limit_patience(stream.silence);
        for_polls.limit_patience(stream.silence);
        let mut catalog = CatalogWatch::new(settings, &server, for_polls, &checkpoint);
        let (sql, pipeline_name) = (Arc::new(sql), settings.name.clone());
        let mut inspector = Inspector::new(settings.clone(), sql.clone(), server.version);
        let source = Source { server, sql, stream_start: slot_position, pipeline_name };
        let mut tables = Tables::new(
            context.owner(&checkpoint),
            context.lake.clone(),
            context.row_cache.clone(),
            context.monitor.clone(),
            position,
        );

        let (first_poll, ()) = tokio::try_join!(catalog.first_poll(), inspector.plan_queries())?;
        let unfinished = std::mem::take(&mut carried.unfinished);
        restore_tables(context, &mut checkpoint, first_poll.resolved(), unfinished, &mut tables)
            .await?;
        let selections = [&checkpoint.selection, &settings.selection];
        let restored = async {
            resume_copies(context, &checkpoint, slot_position, &mut tables).await?;
            catalog.start(first_poll, selections, &mut tables, &mut inspector).await?;
            expect_retained_changes(settings, &source, &mut tables, &carried.disk).await
        };
        let restored = restored.await;
        let has_new_retention = checkpoint.retention_ms != tables.retention_ms();
        (checkpoint.writer, checkpoint.selection) = (context.instance, settings.selection.clone());
        (checkpoint.retention_ms, checkpoint.cut) = (tables.retention_ms(), None);
        let session = Self {
            context,
            carried,
            source,
            stream,
            receiver: Receiver::new(slot_position, position, checkpoint.last_transaction, settings),
            commits: Commits::new(context, Checkpointer::new(revision, checkpoint, &tables)),
            tables,
            writes: Writes::default(),
            inspector,
            catalog,
            copies: CopyScheduler::default(),
            backfills: Backfills::default(),
            deletions: Deletions::default(),
            migrations: Migrations::default(),
            part_copies: PartCopies::default(),
            maintenance: Maintenance::default(),
            requests: Requests::new(),
            recovery: Recovery::default(),
            course: Course::Streaming,
            has_new_retention,
        };
        Ok((session, restored))
    }

    async fn replicate(
        &mut self,
        is_patient: bool,
        stop: &CancellationToken,
    ) -> Result<Ending, Error> {
        self.commits.save(&mut self.tables).await?;
        self.commits.cuts().want_complete();
        // Until the audit ends, there is no telling which requests the stream has passed.
        if !self.receiver.is_auditing() {
            self.requests.note_marker();
        }
        self.tables.sweep_row_cache();
        // Tables tell their readers the retention, and an idle one would not otherwise learn of a new one.
        for id in self.tables.ids().into_iter().filter(|_| self.has_new_retention) {
            self.tables.update(id, |table| table.open(&self.carried.disk));
        }
        self.context.monitor.stand(Standing::Writer);
        let tables = self.tables.iter().filter(|(_, table)| table.state().is_active()).count();
        tracing::info!(tables, "streaming from {}", self.receiver.position());
        loop {
            let wake = self.take_turn().await?;
            if !is_patient {
                check_patience(&self.tables, self.carried.failures)?;
            }
            if let Some(ending) = self.ending().await? {
                return self.finish().await.map(|()| ending);
            }
            self.wait(wake, stop).await?;
        }
    }

    /// Waits for one event, or until `wake`, and notes it. With no `wake` it only takes what has happened.
    async fn wait(&mut self, wake: Option<Instant>, stop: &CancellationToken) -> Result<(), Error> {
        let (may_read, slow_disk) = (self.may_read(), self.receiver.slow_disk());
        let has_unread = may_read && self.receiver.has_unread();
        let timer = async {
            match wake.filter(|_| !has_unread) {
                Some(wake) => tokio::time::sleep_until(wake).await,
                None => tokio::task::yield_now().await,
            }
        };
        let is_stopping = matches!(self.course, Course::StoppingBy(_));
        tokio::select! {
            biased;
            () = stop.cancelled(), if !is_stopping => self.course = Course::StoppingBy(Instant::now() + FINISH_WITHIN),
            Some(done) = self.writes.next() => self.note_written(done).await?,
            Some(finished) = self.maintenance.next() => self.maintenance.note_finished(finished, &self.writes),
            Some(report) = self.carried.copies.next() => {
                let copied_at = copies::note_report(report, &self.source, &mut self.tables, &mut self.inspector).await?;
                self.commits.checkpointer().note_copy(copied_at.unwrap_or_default());
            }
            Some(prepared) = self.migrations.next() => prepared.note(&mut self.tables),
            Some(ended) = self.deletions.next() => self.deletions.note_ended(ended, &mut self.tables),
            Some(read) = self.requests.finish_read() => read?,
            noted = self.catalog.next(&mut self.tables, &mut self.inspector) => noted?,
            chunk = self.stream.next(), if may_read && !has_unread => self.receive(Some(chunk?)).await?,
            () = self.carried.disk.progress(), if !has_unread => {}
            Some(()) = OptionFuture::from(slow_disk.as_ref().map(SpoolDisk::progress)) => {}
            () = timer => if has_unread {
                self.receive(None).await?;
            },
        }
        Ok(())
    }

    /// The stream pauses only where a limit on memory or disk has been reached, for a replay that cannot
    /// catch up, for a request, or to stop.
    fn may_read(&mut self) -> bool {
        let is_between = !self.receiver.is_in_transaction();
        // Only a copy or a replay that needs no more of the stream is sure to free the spool.
        let is_spool_full = self.carried.disk.bytes() > self.context.settings.max_spool
            && (self.carried.copies.is_running()
                || copies::is_staging(&self.tables, &self.writes)
                || self.tables.has_any(Group::CatchingUp))
            && !self.tables.journals().any(Journal::is_awaited);
        if is_spool_full {
            self.recovery.warn(
                "the spool is full: reading pauses until the copy is done. See copy.max_spool",
            );
        }
        let must_pause = is_spool_full
            || self.receiver.doubt().is_some()
            || self.commits.batcher().is_full()
            || self.receiver.is_at_boundary() && self.commits.batcher().is_nearly_full()
            || self.carried.disk.is_behind()
            || self.receiver.slow_disk().is_some()
            || replays::must_pause_stream(&self.tables)
            || is_between && self.requests.stop_stream_at(self.receiver.position())
            || is_between && matches!(self.course, Course::StoppingBy(_));
        !must_pause
    }

    async fn receive(&mut self, chunk: Option<Chunk>) -> Result<(), Error> {
        let Self { context, source, tables, inspector, commits, carried, .. } = self;
        let (batcher, next_pin) = (commits.batcher(), self.requests.next_pin());
        let (sql, disk) = (&*source.sql, &carried.disk);
        let mut sinks = Sinks { context, sql, tables, inspector, batcher, disk, next_pin };
        let received = self.receiver.receive(chunk, &mut sinks).await;
        received.inspect_err(|error| carried.caution.note_fault(error))?;
        if self.stream.awaits_confirmation(self.receiver.position()) {
            commits.close_soon();
        }
        for marker in self.receiver.take_markers() {
            match marker {
                Marker::Cut => {
                    commits.cuts().want_complete();
                    commits.close_soon();
                }
                Marker::PartialCut => commits.cuts().want_partial(),
                Marker::Requests => self.requests.note_marker(),
                Marker::Nudge => {}
            }
        }
        Ok(())
    }

    /// Notes this job, and all others that have ended.
    async fn note_written(&mut self, done: Done) -> Result<(), Error> {
        let (counters, horizon) = (&self.context.monitor.counters, self.commits.cuts().horizon());
        let all = std::iter::once(done).chain(std::iter::from_fn(|| self.writes.try_next()));
        let outdated = Vec::from_iter(
            all.filter_map(|done| note_written(&mut self.tables, counters, done, horizon)),
        );
        self.inspector.inspect(&mut self.tables, &outdated).await
    }

    /// Does whatever is due. Returns when the next thing will be, or None if that is now.
    async fn take_turn(&mut self) -> Result<Option<Instant>, Error> {
        let (started, position) = (Instant::now(), self.receiver.position());
        let Self { context, source, tables, writes, inspector, commits, recovery, carried, .. } =
            self;
        context.monitor.note_turn(position, carried.disk.bytes() + self.receiver.spooled_bytes());
        self.catalog.inspect_some(tables, inspector).await?;
        self.copies.note_progress(tables);
        self.part_copies.finish(tables, inspector).await?;
        if !self.receiver.is_auditing() {
            self.migrations.take_turn(tables, position, &carried.disk);
            tables.journals().for_each(|journal| journal.reach(position));
        }
        let (settings, batcher) = (&context.settings, commits.batcher());
        let replayed =
            Replayer { settings, tables, writes, inspector, batcher }.take_turn().await?;
        if replayed.has_caught_up {
            commits.cuts().want_complete();
        }
        recovery.note_stalls(tables, &mut carried.failures);
        if recovery
            .limit_retained_wal(source, tables, settings.max_retained_wal, carried.failures)
            .await?
        {
            commits.close_soon();
        }
        let mut has_more = replayed.has_more;
        if self.receiver.is_at_boundary() {
            if recovery.end_drains(tables, position, commits.batcher().number()) {
                commits.close_soon();
            }
            has_more |= self.serve_requests().await?;
            self.close_batch_if_due().await?;
        } else {
            commits.spill_if_full(tables, writes);
        }
        has_more |= self.settle().await?;
        self.refill_spools().await?;

        let deadlines = [
            self.start_work(),
            self.catalog.deadline(),
            self.copies.deadline(),
            self.backfills.deadline(),
            self.part_copies.deadline(),
            self.maintenance.deadline(),
            self.requests.deadline(),
            self.recovery.deadline(&self.tables),
            if let Course::StoppingBy(deadline) = self.course { Some(deadline) } else { None },
        ];
        let deadlines = deadlines.into_iter().chain(self.commits.deadlines(
            position,
            &self.tables,
            &self.writes,
        ));
        // One that had passed before this turn is waiting for something else, which will wake us.
        let wake = deadlines
            .flatten()
            .filter(|&at| at > started)
            .fold(started + LONGEST_SLEEP, Instant::min);
        Ok(Some(wake)
            .filter(|&wake| !has_more && !self.catalog.has_work() && wake > Instant::now()))
    }

    /// Returns whether there may be more to do at once. Call between transactions.
    async fn serve_requests(&mut self) -> Result<bool, Error> {
        let desk = Desk {
            context: self.context,
            source: &self.source,
            tables: &mut self.tables,
            inspector: &mut self.inspector,
            commits: &mut self.commits,
            backfills: &mut self.backfills,
            deletions: &mut self.deletions,
            maintenance: &mut self.maintenance,
            copies: &mut self.carried.copies,
            disk: &self.carried.disk,
        };
        desk.take_turn(&mut self.requests, self.receiver.position()).await
    }

    /// Call between transactions.
    fn boundary(&mut self) -> (&mut Commits<'a>, Boundary<'_>) {
        let Self { receiver, tables, writes, inspector, catalog, .. } = self;
        let (position, last_transaction) = (receiver.position(), receiver.last_transaction());
        (
            &mut self.commits,
            Boundary { position, last_transaction, tables, writes, inspector, catalog },
        )
    }

    async fn close_batch_if_due(&mut self) -> Result<(), Error> {
        let position = self.receiver.position();
        if self.requests.next_pin().is_none_or(|pin| pin > position) {
            let backfilling = (!self.requests.are_unread()).then(|| self.backfills.tables());
            let (commits, at) = self.boundary();
            return commits.close_if_due(at, backfilling).await;
        }
        while Commits::can_pin(&self.tables)
            && let Some(request) = self.requests.take_pin_at(position)
        {
            let (commits, at) = self.boundary();
            commits.close(at, Purpose::Pin(request), Closing::Exact).await?;
        }
        Ok(())
    }

    /// Makes durable what has been done, and only then tells the source and those who have asked. Returns
    /// whether there is more to do at once.
    async fn settle(&mut self) -> Result<bool, Error> {
        let Self { context, tables, commits, .. } = self;
        let maintained = self.maintenance.conclude(tables, &self.writes);
        let settled = commits.settle(tables, self.catalog.settled_poll()).await?;
        if settled.has_advanced {
            self.carried.failures = 0;
        }
        for (request, answer) in maintained.into_iter().chain(settled.pins) {
            commits.save(tables).await?;
            self.requests.answer(context, request, answer).await?;
        }
        if !self.receiver.is_auditing() {
            self.stream.confirm(tables.slot_within(commits.slot_limit()));
        }
        Ok(settled.needs_batch)
    }

    async fn refill_spools(&mut self) -> Result<(), Error> {
        let Self { context, source, receiver, tables, inspector, carried, .. } = self;
        let Some(recent) = receiver.recent() else { return Ok(()) };
        let (settings, version) = (&context.settings, source.server.version);
        Refill { settings, version, tables, inspector, disk: &carried.disk }.run(recent).await
    }

    /// Starts what runs beside the loop. Call once the checkpoint has each target's state. Returns when the
    /// next copy that could not be written is to be tried again.
    fn start_work(&mut self) -> Option<Instant> {
        let Self {
            context, source, tables, writes, inspector, commits, maintenance, catalog, ..
        } = self;
        let Carried { copies: jobs, disk, .. } = &mut self.carried;
        if let Some(poll) = catalog.start_poll(inspector) {
            commits.cuts().note_poll(poll);
        }
        catalog.publish(&context.monitor);
        let is_auditing = self.receiver.is_auditing();
        let is_free =
            |id| !maintenance.cancel(id) && !writes.is_busy(id) && !self.deletions.has(id);
        if !is_auditing {
            self.requests.start_read(context);
            // The checkpoint waits for a part, so that goes first.
            if let Some(room) = jobs.room()
                && let Some(request) =
                    self.part_copies.next_request((context, disk), tables, inspector, writes)
            {
                jobs.start(room, context, source.server.clone(), vec![request]);
            }
            if let Some(group) =
                self.copies.next_group(jobs, source, tables, catalog.is_publishing(), is_free)
            {
                copies::start_group(group, jobs, (context, source, disk), tables, inspector);
            }
        }
        if !commits.must_save_before_commits(tables) {
            maintenance.start_jobs(context, tables, disk, commits.batcher().number() - 1);
        }
        replays::open_writers(tables, writes, disk, self.has_new_retention);
        let reached = (!is_auditing).then(|| self.receiver.position());
        if disk.bytes() > context.settings.max_spool {
            copies::give_up_resting_copies(tables, writes);
        }
        let goes_on = match self.course {
            Course::Streaming => true,
            Course::Reconnecting(ticket) => !writes.have_all_passed(ticket),
            Course::StoppingBy(_) => false,
        };
        goes_on.then(|| copies::stage_copies(source, tables, writes, reached))?
    }

    /// How the session ends, if it is to end now.
    async fn ending(&mut self) -> Result<Option<Ending>, Error> {
        let position = self.receiver.position();
        let saved = self.tables.slot_within(self.commits.checkpointer().saved_lsn());
        let is_between = !self.receiver.is_in_transaction();
        if let Some(doubt) = self.receiver.doubt() {
            tracing::warn!(reason = %doubt, "reading a large transaction again, without streaming it");
            return Ok(Some(Ending::Reconnect));
        }
        if self.course == Course::Streaming
            && is_between
            && (self.carried.caution.end_by(saved, Instant::now())
                || self
                    .recovery
                    .needs_connection(&self.source, &mut self.tables, position, saved)
                    .await?)
        {
            self.course = Course::Reconnecting(self.writes.ticket());
        }
        // Nothing can be committed during an audit, so nothing is lost by ending it.
        let is_quiet = || {
            self.receiver.is_auditing()
                || !self.tables.has_any(Group::CatchingUp)
                    && !copies::is_landing(&self.tables, &self.writes)
        };
        Ok(match self.course {
            Course::Reconnecting(ticket)
                if is_between && is_quiet() && self.writes.have_all_passed(ticket) =>
            {
                Some(Ending::Reconnect)
            }
            Course::StoppingBy(deadline)
                if is_between && is_quiet() && !self.catalog.is_unpublishing()
                    || deadline <= Instant::now() =>
            {
                Some(Ending::Stopped)
            }
            _ => None,
        })
    }

    /// Commits what can be committed.
    async fn finish(&mut self) -> Result<(), Error> {
        if self.receiver.is_at_boundary() && self.tables.has_any(Group::Dirty) {
            let (commits, at) = self.boundary();
            commits.close(at, Purpose::Record, Closing::Exact).await?;
        }
        while let Some(done) = self.writes.next().await {
            self.note_written(done).await?;
        }
        self.maintenance.cancel_all();
        while let Some(finished) = self.maintenance.next().await {
            self.maintenance.note_finished(finished, &self.writes);
        }
        self.settle().await?;
        self.commits.save(&mut self.tables).await?;
        self.settle().await.map(drop)
    }

    /// Leaves nothing running but the copies, and hands those on.
    async fn end(mut self, is_healthy: bool) {
        drop(self.deletions);
        self.writes.abandon().await;
        self.maintenance.cancel_all();
        while self.maintenance.next().await.is_some() {}
        self.carried.unfinished = unfinished(self.tables, self.receiver.position());
        if is_healthy {
            self.stream.close().await;
        }
    }
}
