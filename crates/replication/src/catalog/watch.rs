//! Schedules catalog polls, and turns their findings into work for the inspector and the publisher.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;
use waldelta_model::{NewTables, Oid, Selection};
use waldelta_state::Checkpoint;
use waldelta_wal_reader::{Server, SourceError, Sql};

use super::Inspector;
use super::poll::{Findings, Poller};
use super::publisher::Publisher;
use crate::error::Error;
use crate::lifecycle::Event;
use crate::monitor::Monitor;
use crate::selection::{Resolved, Selector};
use crate::settings::Settings;
use crate::tables::{Group, TableId, Tables};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A turn of the loop describes no more, so that the stream gets its turn too.
const TABLES_AT_ONCE: usize = 100;

/// Counts the polls of one connection.
pub(crate) type PollNumber = u64;

pub(crate) struct FirstPoll {
    poller: Box<Poller>,
    findings: Findings,
}

impl FirstPoll {
    pub(crate) fn resolved(&self) -> &Resolved {
        &self.poller.resolved
    }
}

pub(crate) struct CatalogWatch {
    /// None while a poll runs.
    poller: Option<Box<Poller>>,
    running: JoinSet<(Box<Poller>, Result<Findings, SourceError>)>,
    due: Instant,
    started: PollNumber,
    /// The newest one whose findings have all been acted on.
    settled: PollNumber,
    /// Targets to describe again.
    queue: BTreeSet<TableId>,
    /// Targets to describe again once the poll that is running has ended.
    unconfirmed: BTreeSet<TableId>,
    /// Whether a round has ended since the last poll started. If somebody has undone its work, the
    /// publications look unchanged to the next poll.
    has_published: bool,
    /// Set under `new_tables = "ignore"`: what the writer before this poll would have selected.
    ignoring: Option<Selector>,
    is_restoring: bool,
    /// None for a DBA's publication.
    publisher: Option<Publisher>,
    needs_plan: bool,
}

impl CatalogWatch {
    /// `sql` is a connection of its own.
    pub(crate) fn new(
        settings: &Settings,
        server: &Server,
        sql: Sql,
        checkpoint: &Checkpoint,
    ) -> Self {
        let publications = settings.publications();
        let mut selector = Selector::new(&settings.selection);
        selector.keep_targets_for(checkpoint.targets.values().map(|record| &record.name));
        let poller =
            Poller::new(sql, publications.clone(), checkpoint.pipeline.to_string(), selector);
        Self {
            poller: Some(poller.into()),
            running: JoinSet::new(),
            due: Instant::now(),
            started: 0,
            settled: 0,
            queue: BTreeSet::new(),
            unconfirmed: BTreeSet::new(),
            has_published: false,
            ignoring: None,
            is_restoring: false,
            publisher: publications.is_own.then(|| Publisher::new(server.clone(), publications)),
            needs_plan: true,
        }
    }

    /// Lists all selected tables. The targets that the checkpoint knows are added before it is acted on.
    pub(crate) async fn first_poll(&mut self) -> Result<FirstPoll, Error> {
        let mut poller = self.poller.take().ok_or(SourceError::Cancelled)?;
        Ok(FirstPoll { findings: poller.poll(Vec::new(), Vec::new()).await?, poller })
    }

    /// Adds the targets that are new, and describes all. `previous` is the selection of the writer before.
    pub(crate) async fn start(
        &mut self,
        FirstPoll { poller, findings }: FirstPoll,
        [previous, present]: [&Selection; 2],
        tables: &mut Tables,
        inspector: &mut Inspector,
    ) -> Result<(), Error> {
        (self.poller, self.due) = (Some(poller), Instant::now() + POLL_INTERVAL);
        let ignores =
            |selection| (present.new_tables == NewTables::Ignore).then(|| Selector::new(selection));
        self.ignoring = ignores(previous);
        self.note(findings, tables, inspector);
        self.ignoring = ignores(present);
        self.queue.extend(tables.ids());
        while self.has_work() {
            self.inspect_some(tables, inspector).await?;
        }
        Ok(())
    }

    /// The number that the next poll to start will have.
    pub(crate) fn next_poll(&self) -> PollNumber {
        self.started + 1
    }

    pub(crate) fn settled_poll(&self) -> PollNumber {
        self.settled
    }

    pub(crate) fn poll_soon(&mut self) {
        self.due = Instant::now();
    }

    /// Whether its next turn must not wait for anything.
    pub(crate) fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether more tables will be ready for their copies in a moment.
    pub(crate) fn is_publishing(&self) -> bool {
        self.has_work()
            || !self.is_restoring
                && self.publisher.as_ref().is_some_and(Publisher::has_untried_changes)
    }

    /// Whether a table is about to be dropped from a publication.
    pub(crate) fn is_unpublishing(&self) -> bool {
        self.publisher.as_ref().is_some_and(Publisher::has_untried_drops)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let round = self.publisher.as_ref().and_then(Publisher::next_round_at);
        round.into_iter().chain(self.poller.is_some().then_some(self.due)).min()
    }

    /// Starts a poll if one is due. Returns its number.
    pub(crate) fn start_poll(&mut self, inspector: &mut Inspector) -> Option<PollNumber> {
        if inspector.take_wants_poll() {
            self.poll_soon();
        }
        let mut poller =
            self.poller.take_if(|_| self.due <= Instant::now() && self.queue.is_empty())?;
        let (xids, types) = (inspector.unseen_xids(), inspector.alterable_types());
        self.unconfirmed = inspector.take_unconfirmed();
        if std::mem::take(&mut self.has_published) {
            poller.forget_members();
        }
        self.running.spawn(async move {
            let findings = poller.poll(xids, types).await;
            (poller, findings)
        });
        // However long a poll takes, the next is not put off: the application may be waiting for its findings.
        (self.started, self.due) = (self.started + 1, Instant::now() + POLL_INTERVAL);
        Some(self.started)
    }

    /// Waits until a poll or a round of publishing ends, and notes what it found. Safe to cancel.
    pub(crate) async fn next(
        &mut self,
        tables: &mut Tables,
        inspector: &mut Inspector,
    ) -> Result<(), Error> {
        let round = async { self.publisher.as_mut()?.finish_round().await };
        tokio::select! {
            Some(polled) = self.running.join_next() => {
                let (poller, findings) = polled.map_err(|_| SourceError::Cancelled)?;
                self.poller = Some(poller);
                self.note(findings?, tables, inspector);
            }
            Some(published) = round => {
                self.has_published = true;
                self.enqueue(&BTreeSet::from_iter(published?), tables);
            }
            else => std::future::pending().await,
        }
        Ok(())
    }

    fn enqueue(&mut self, oids: &BTreeSet<Oid>, tables: &Tables) {
        if !oids.is_empty() {
            let concerned = tables.iter().filter(|(_, table)| {
                table.source.is_merged() || table.source.oid.is_some_and(|oid| oids.contains(&oid))
            });
            self.queue.extend(concerned.map(|(id, _)| id));
        }
    }

    fn note(&mut self, findings: Findings, tables: &mut Tables, inspector: &mut Inspector) {
        inspector.note_visible(&findings.xids);
        for conflict in findings.conflicts {
            inspector.warnings.warn(conflict);
        }
        if findings.is_restoring && !self.is_restoring {
            tracing::info!("waiting for pg_restore to end before publishing");
        }
        self.is_restoring = findings.is_restoring;
        if let Some((publisher, members)) = self.publisher.as_mut().zip(findings.members) {
            publisher.set_members(members);
            self.needs_plan = true;
        }
        for (target, source) in findings.targets {
            match (tables.find(&target), source) {
                (Some(id), source) => {
                    tables.update(id, |table| match source {
                        Some(source) => table.source = source,
                        None => (table.source.oid, table.source.members) = (None, Vec::new()),
                    });
                    self.queue.insert(id);
                }
                (None, Some(source)) => {
                    let ignoring = self.ignoring.as_ref().filter(|_| !source.is_named);
                    let has_appeared =
                        ignoring.is_some_and(|before| before.options_of(&source.name).is_some());
                    let id = tables.add(tables.make(target, source));
                    if has_appeared {
                        tables.step(id, Event::Ignored);
                    }
                    self.queue.insert(id);
                }
                (None, None) => {}
            }
        }
        self.enqueue(&findings.tables, tables);
        if findings.has_other_access || findings.has_other_types {
            let concerned = tables.iter().filter(|(_, table)| {
                findings.has_other_access
                    || table.described.as_deref().is_none_or(Inspector::has_alterable_types)
            });
            self.queue.extend(concerned.map(|(id, _)| id));
        }
        // No signature covers the tables that inherit, nor the types of all that are merged.
        let merged = tables
            .each_in(Group::Merged)
            .filter(|(_, it)| it.source.options.shaping.children || findings.has_other_types);
        self.queue.extend(merged.map(|(id, _)| id));
        self.queue.append(&mut self.unconfirmed);
        self.needs_plan |= !self.queue.is_empty();
    }

    /// Describes the next few tables that have changed. Once none is left, it plans the publications' changes.
    pub(crate) async fn inspect_some(
        &mut self,
        tables: &mut Tables,
        inspector: &mut Inspector,
    ) -> Result<(), Error> {
        let some =
            Vec::from_iter(std::iter::from_fn(|| self.queue.pop_first()).take(TABLES_AT_ONCE));
        inspector.inspect(tables, &some).await?;
        if self.has_work() {
            return Ok(());
        }
        let needs_plan = std::mem::take(&mut self.needs_plan) | tables.take_publishing_changed();
        if let Some(publisher) = self.publisher.as_mut().filter(|_| needs_plan) {
            let unpublished = publisher.plan(tables, inspector.catalog()).await?;
            inspector.note_unpublished(unpublished).await?;
        }
        if self.poller.is_some() && !self.is_unpublishing() {
            self.settled = self.started;
        }
        Ok(())
    }

    /// Call only when the checkpoint has each target's state. A partition that a target has kept may be
    /// about to be published as a table of its own.
    pub(crate) fn publish(&mut self, monitor: &Monitor) {
        if let Some(publisher) = self.publisher.as_mut().filter(|_| self.queue.is_empty()) {
            publisher.start_round(!self.is_restoring);
            monitor.seen().harmful_tables = publisher.harmful_tables();
        }
    }
}
