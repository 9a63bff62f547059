//! Becomes the pipeline's one writer, and proves that the stream continues the checkpoint.
//!
//! The slot is the lock: Postgres lets one connection stream from it. Whoever holds it then swaps
//! the checkpoint, which makes any earlier writer's next swap fail. Nothing is created or dropped
//! before all checks have passed, and nothing that is not provably ours.

use std::collections::BTreeMap;
use std::time::Duration;

use uuid::Uuid;
use waldelta_model::{Lsn, Selection, Target};
use waldelta_state::{Ask, Checkpoint, Revision, Source, Status, TargetRecord};
use waldelta_wal_reader::{Replication, Server, Slot, SourceError, Sql, Stream};
use waldelta_writer::{Destination, WriterError, stored_position};

use super::caution::Caution;
use crate::catalog::await_restore;
use crate::context::Context;
use crate::error::{Error, Gap};
use crate::runtime::blocking;
use crate::selection::{Problem, SelectedTable, check_folders, check_options};
use crate::settings::OnGap;

/// A service lets go of the slot for a moment when it reloads or replays. A command leaves it this long to return.
const SERVICE_RETURNS_WITHIN: Duration = Duration::from_secs(3);
const LOOK_AT_SLOT: Duration = Duration::from_millis(100);

/// The slot is held, and the checkpoint is as it was after that.
pub(super) struct Acquired {
    pub(super) server: Server,
    pub(super) sql: Sql,
    /// The connection for catalog polls, if it could be opened meanwhile.
    pub(super) for_polls: Option<Sql>,
    pub(super) stream: Stream,
    /// Where the stream starts, which is before the checkpoint if confirmations were lost.
    pub(super) slot_position: Lsn,
    pub(super) revision: Revision,
    pub(super) checkpoint: Checkpoint,
}

pub struct Attempt<'a> {
    context: &'a Context,
    sql: &'a Sql,
    source: Source,
}

pub(super) enum Acquisition {
    Acquired(Box<Acquired>),
    /// Another process was the writer, and has let go.
    TryAgain,
}

/// `known_gap` is one that the last stream revealed. `standing_by` is called before any wait. With
/// `wants_spare`, it may leave a connection in the context, for a command that waits for this start.
pub(super) async fn acquire(
    context: &Context,
    known_gap: Option<Gap>,
    wants_spare: bool,
    caution: &mut Caution,
    standing_by: impl FnOnce(),
) -> Result<Acquisition, Error> {
    let (server, sql) = context.settings.source.connect_to_primary().await?;
    let checked = async {
        sql.check_settings().await?;
        sql.slot(&context.settings.name).await
    };
    // A wrong setting explains best why the other connection fails, so its error comes first.
    let (slot, replication) = tokio::join!(checked, Replication::connect(&server));
    let (slot, mut replication) = (slot?, replication?);
    let attempt = Attempt::new(context, &sql, replication.timeline().await?).await?;
    if *caution == Caution::Due {
        *caution = Caution::until(sql.flushed_lsn().await?);
    }

    // A restart has no slot to wait for, so it can open meanwhile what the session is about to need.
    let is_restart = slot.is_some_and(|slot| !slot.active);
    let connect_if = async |is_wanted| if is_wanted { server.sql().await.ok() } else { None };
    let connecting =
        async { (connect_if(is_restart).await, connect_if(is_restart && wants_spare).await) };
    let (started, (for_polls, spare)) =
        tokio::join!(attempt.run(replication, known_gap, *caution), connecting);
    match started {
        Ok((stream, slot_position, revision, checkpoint)) => {
            context.replace_spare(spare);
            let acquired =
                Acquired { server, sql, for_polls, stream, slot_position, revision, checkpoint };
            Ok(Acquisition::Acquired(acquired.into()))
        }
        Err(Error::Source(SourceError::SlotInUse)) => {
            drop((for_polls, spare));
            standing_by();
            for wait in (1..).map(|n| LOOK_AT_SLOT * n.min(10)) {
                context.monitor.beat();
                tokio::time::sleep(wait).await;
                if sql.slot(&context.settings.name).await?.is_none_or(|slot| !slot.active) {
                    break;
                }
            }
            if context.is_as_last_run {
                tokio::time::sleep(SERVICE_RETURNS_WITHIN).await;
            }
            Ok(Acquisition::TryAgain)
        }
        Err(error) => Err(error),
    }
}

impl<'a> Attempt<'a> {
    pub async fn new(context: &'a Context, sql: &'a Sql, timeline: u32) -> Result<Self, Error> {
        let (identity, publication) = (sql.identity().await?, context.settings.publication.clone());
        Ok(Self {
            context,
            sql,
            source: Source { identity, timeline, forked_at: None, publication },
        })
    }

    async fn run(
        &self,
        mut replication: Replication,
        known_gap: Option<Gap>,
        caution: Caution,
    ) -> Result<(Stream, Lsn, Revision, Checkpoint), Error> {
        let (settings, state) = (&self.context.settings, &self.context.state);
        // In this order: a checkpoint is saved before its slot is created, and before it moves.
        let mut slot = self.sql.slot(&settings.name).await?;
        let stored = state.load().await?;
        if slot.is_none() && stored.is_some() {
            slot = self.sql.slot(&settings.name).await?;
        }
        let id = stored.as_ref().map_or_else(Uuid::new_v4, |(_, checkpoint)| checkpoint.pipeline);
        self.check_ownership(slot.as_ref(), stored.as_ref().map(|(_, checkpoint)| checkpoint), id)
            .await?;
        if stored.is_some() {
            await_restore(
                self.sql,
                &settings.publications(),
                &id.to_string(),
                &self.context.monitor,
            )
            .await?;
        }
        settings.publications().check(self.sql, &id.to_string()).await?;
        let is_taken = slot.as_ref().is_some_and(|slot| slot.active);
        // A standby that could not take over must not pass for one.
        if !(is_taken && self.context.is_as_last_run) {
            self.check_tables(stored.as_ref().map(|(_, checkpoint)| checkpoint), id).await?;
            self.context.prepare().await?;
        }
        if is_taken {
            return Err(SourceError::SlotInUse.into());
        }

        let (mut revision, mut checkpoint, slot) = match stored {
            None => {
                let first = self.new_epoch(id, 1, BTreeMap::new());
                (state.save(Revision::default(), &first).await?.0, first, None)
            }
            Some((revision, checkpoint)) => match known_gap
                .or(self.find_gap(&checkpoint, slot.as_ref(), &mut replication).await?)
            {
                Some(gap) => {
                    let renewed = self.cross_gap(gap, checkpoint, slot.is_some()).await?;
                    (state.save(revision, &renewed).await?.0, renewed, None)
                }
                None => (revision, checkpoint, slot),
            },
        };
        settings.publications().ensure(self.sql, &id.to_string()).await?;
        if checkpoint.lsn.is_none() {
            checkpoint.lsn = match slot {
                Some(slot) => slot.confirmed,
                None => Some(replication.create_slot(&settings.name, self.sql).await?),
            };
            revision = state.save(revision, &checkpoint).await?.0;
        }

        if checkpoint.source.timeline != self.source.timeline {
            let forked_at =
                replication.fork_point(checkpoint.source.timeline, self.source.timeline).await?;
            checkpoint.source = Source { forked_at, ..self.source.clone() };
        }

        let (name, publications) = (&settings.name, settings.publications().names());
        let stream = if caution == Caution::None {
            let bulk_bytes = self.context.monitor.counters.bulk_bytes.clone();
            replication.start_with_shortcuts(name, &publications, bulk_bytes).await?
        } else {
            replication.start(name, &publications).await?
        };
        // The server moves a start position forward without a word, so compare only now.
        let slot = self.sql.slot(&settings.name).await?.and_then(|slot| slot.confirmed);
        let unchanged = state.load_head().await?.is_some_and(|(now, _)| now == revision);
        match slot.zip(checkpoint.slot_limit()) {
            Some((slot, lake)) if unchanged && slot <= lake => {
                Ok((stream, slot, revision, checkpoint))
            }
            // The next attempt sees what has happened.
            _ => Err(SourceError::SlotInUse.into()),
        }
    }

    pub async fn check_ownership(
        &self,
        slot: Option<&Slot>,
        checkpoint: Option<&Checkpoint>,
        id: Uuid,
    ) -> Result<(), Error> {
        let settings = &self.context.settings;
        let foreign =
            |owner: String| Err(Error::ForeignSlot { name: settings.name.clone(), owner });
        match slot {
            Some(Slot { plugin: None, .. }) => return foreign("a physical standby".into()),
            Some(Slot { in_this_database: false, database: Some(other), .. }) => {
                return foreign(format!("the database {other:?}"));
            }
            Some(Slot { plugin: Some(other), .. }) if other != "pgoutput" => {
                return foreign(format!("a user of the plugin {other}"));
            }
            Some(slot) if slot.temporary || checkpoint.is_none() => {
                return foreign("another lake or program".into());
            }
            _ => {}
        }
        let publications = settings.publications();
        // On another cluster, only our mark on the publication shows that a slot is ours.
        let elsewhere =
            checkpoint.is_some_and(|checkpoint| checkpoint.source.identity != self.source.identity);
        if slot.is_some()
            && elsewhere
            && !(publications.is_own && publications.check(self.sql, &id.to_string()).await?)
        {
            return foreign("another lake or program".into());
        }
        Ok(())
    }

    /// A folder belongs to one pipeline, so no other could take over the tables that this one gave up.
    pub fn check_shard(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let share = |selection: &Selection| selection.shard.filter(|shard| shard.count > 1);
        if checkpoint.selection.rules.is_empty()
            || share(&checkpoint.selection) == share(&self.context.settings.selection)
        {
            return Ok(());
        }
        Err(Error::InvalidSelection("`shard` is not what this pipeline last ran with, and cannot change. Set it back, or copy into a new lake".into()))
    }

    /// Refuses wrong options. On the very first run it also refuses tables that would fail at
    /// once: nothing has been created then, and the user is watching.
    async fn check_tables(&self, checkpoint: Option<&Checkpoint>, id: Uuid) -> Result<(), Error> {
        if checkpoint
            .is_some_and(|checkpoint| checkpoint.selection == self.context.settings.selection)
        {
            return Ok(());
        }
        if self.context.is_as_last_run {
            return Err(Error::Reconfigured);
        }
        checkpoint.map_or(Ok(()), |checkpoint| self.check_shard(checkpoint))?;
        let tables = check_options(self.context, self.sql).await?;
        if checkpoint.is_some() {
            return Ok(());
        }
        let (fit, mut refused): (Vec<_>, Vec<_>) =
            (tables.iter().filter(|table| table.table.is_ok()).collect(), Vec::new());
        for SelectedTable { wanted, table, .. } in &tables {
            if let Err(Problem::Refused(reason)) = table {
                refused.push((wanted.name.to_string(), reason.clone()));
            }
        }
        let targets = fit.iter().map(|table| table.target.clone()).collect();
        for (table, checked) in fit.iter().zip(
            check_folders(self.context, &self.new_epoch(id, 0, BTreeMap::new()), targets).await,
        ) {
            match checked {
                Err(WriterError::Storage(error)) => return Err(error.into()),
                Err(error) => refused.push((table.wanted.name.to_string(), error.to_string())),
                Ok(()) => {}
            }
        }
        if refused.is_empty() { Ok(()) } else { Err(Error::TablesRefused(refused)) }
    }

    pub async fn find_gap(
        &self,
        checkpoint: &Checkpoint,
        slot: Option<&Slot>,
        replication: &mut Replication,
    ) -> Result<Option<Gap>, Error> {
        if checkpoint.source.identity != self.source.identity {
            return Ok(Some(Gap::OtherSource));
        }
        if checkpoint.source.publication != self.source.publication {
            return Ok(Some(Gap::OtherPublication));
        }
        let Some(lake) = checkpoint.lsn else { return Ok(None) };
        let (then, now) = (checkpoint.source.timeline, self.source.timeline);
        if self.sql.flushed_lsn().await? < lake {
            return Ok(Some(Gap::Diverged(lake)));
        }
        if then != now {
            let newest = lake.max(self.newest_position(checkpoint).await?);
            if replication.fork_point(then, now).await?.is_none_or(|fork| fork < newest) {
                return Ok(Some(Gap::Diverged(newest)));
            }
        }
        let lake = checkpoint.slot_limit().unwrap_or(lake);
        Ok(match slot {
            None => Some(Gap::SlotMissing),
            Some(Slot { invalidated: Some(reason), .. }) => {
                Some(Gap::SlotInvalidated(reason.clone()))
            }
            Some(&Slot { confirmed: Some(slot), .. }) if slot > lake => {
                Some(Gap::SlotAhead { slot, lake })
            }
            Some(_) => checkpoint.undecodable.clone().map(Gap::Undecodable),
        })
    }

    /// A crash can leave tables ahead of the checkpoint.
    async fn newest_position(&self, checkpoint: &Checkpoint) -> Result<Lsn, Error> {
        let (owner, mut newest) = (self.context.owner(checkpoint), Lsn::default());
        let active =
            |status: &Status| matches!(status, Status::Streaming(_) | Status::Copying { .. });
        for (target, _) in checkpoint.targets.iter().filter(|(_, record)| active(&record.status)) {
            let destination = Destination::new(owner.clone(), &self.context.lake, target);
            newest = newest
                .max(blocking(move || stored_position(&destination)).await?.unwrap_or_default());
        }
        Ok(newest)
    }

    /// Starts a new epoch in which no target is up to date, if the operator has allowed that.
    async fn cross_gap(
        &self,
        gap: Gap,
        old: Checkpoint,
        has_slot: bool,
    ) -> Result<Checkpoint, Error> {
        let (settings, requests) = (&self.context.settings, self.context.state.requests().await?);
        if settings.on_gap == OnGap::Stop
            && requests.iter().all(|request| request.ask != Ask::ResyncAll)
        {
            return Err(Error::Gap(gap));
        }
        tracing::warn!(reason = %gap, "rebuilding all tables after a gap");
        // The slot goes first. If we die now, the next run finds a gap again.
        if has_slot {
            self.sql.drop_slot(&settings.name).await?;
        }
        let mut targets = old.targets;
        for record in targets.values_mut() {
            record.retained.hold = None;
            if let Status::Streaming(covered) = &record.status {
                record.last_covered =
                    Some(covered.definition.clone()).filter(|_| !covered.shaping.mode.retains());
                record.status = Status::Copying { reason: gap.to_string() };
            }
        }
        let (selection, unwritten, retention_ms) = (old.selection, old.unwritten, old.retention_ms);
        Ok(Checkpoint {
            selection,
            unwritten,
            retention_ms,
            ..self.new_epoch(old.pipeline, old.epoch + 1, targets)
        })
    }

    pub fn new_epoch(
        &self,
        pipeline: Uuid,
        epoch: u32,
        targets: BTreeMap<Target, TargetRecord>,
    ) -> Checkpoint {
        Checkpoint {
            pipeline,
            writer: self.context.instance,
            epoch,
            source: self.source.clone(),
            lsn: None,
            last_transaction: None,
            cut: None,
            copied_at: 0,
            undecodable: None,
            selection: Default::default(),
            retention_ms: self.context.settings.retention().as_millis() as u64,
            targets,
            unwritten: BTreeMap::new(),
        }
    }
}
