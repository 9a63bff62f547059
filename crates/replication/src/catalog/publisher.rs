//! Makes our own publications list the tables that we replicate, and no others.
//!
//! A change is first tried without waiting, together with others. One whose table is locked is then
//! tried alone, and waits long enough for an autovacuum to yield. Dropping comes before adding, because
//! a published table without a replica identity makes the application's UPDATEs fail.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;
use waldelta_model::Oid;
use waldelta_wal_reader::{Catalog, Operations, Publications, Server, SourceError, Sql};

use super::poll::Members;
use super::round::{Action, Change, Round, Verdict};
use crate::tables::{Publishing, Tables};

/// Each takes a place in the server's lock table until the round ends.
const TABLES_IN_A_ROUND: usize = 50;
const ADD_AGAIN_AFTER: Duration = Duration::from_secs(2);
const DROP_AGAIN_AFTER: Duration = Duration::from_millis(500);

type Key = (Operations, Oid);

struct Pending {
    action: Action,
    tries: u32,
    due: Instant,
    is_harmful: bool,
}

impl Pending {
    /// The lowest goes first.
    fn rank(&self) -> u32 {
        match (&self.action, self.tries) {
            (Action::Drop, 0) => 0,
            (Action::Drop, 1) => 1,
            (Action::Add { .. }, 0) => 2,
            _ => 3,
        }
    }
}

type Finished = Result<(Sql, Round, Vec<Verdict>), SourceError>;

pub(super) struct Publisher {
    server: Server,
    publications: Publications,
    members: Members,
    pending: BTreeMap<Key, Pending>,
    /// When the next round can start, and the lowest rank among the changes.
    next: Option<(Instant, u32)>,
    harmful_tables: usize,
    /// Open only while there is something to do.
    idle: Option<Sql>,
    round: JoinSet<Finished>,
}

impl Publisher {
    pub(super) fn new(server: Server, publications: Publications) -> Self {
        let (members, pending, next, harmful_tables, idle, round) = Default::default();
        Self { server, publications, members, pending, next, harmful_tables, idle, round }
    }

    pub(super) fn set_members(&mut self, members: Members) {
        self.members = members;
    }

    /// Works out what is to be added and dropped. Returns the relations that are to be added.
    pub(super) async fn plan(
        &mut self,
        tables: &Tables,
        catalog: Catalog<'_>,
    ) -> Result<Vec<Oid>, SourceError> {
        let (mut actions, mut kept, mut doubtful) =
            (BTreeMap::new(), BTreeSet::<Key>::new(), Vec::new());
        let mut watched = Vec::new();
        for (_, table) in tables.iter() {
            let (operations, table, is_wanted) = match Publishing::of(table) {
                Publishing::Wanted(operations, table) => (operations, table, true),
                Publishing::Watched(table) => {
                    watched.extend(table.members.iter().map(|(oid, _)| (*oid, Operations::All)));
                    (Operations::Inserts, table, true)
                }
                Publishing::Kept(operations, table) => (operations, table, false),
                Publishing::KeptIfSafe(operations, oid) => {
                    doubtful.push((oid, operations));
                    continue;
                }
                Publishing::Nothing => continue,
            };
            for (oid, name) in &table.to_publish {
                kept.insert((operations, *oid));
                if is_wanted && !table.is_published && !self.members.contains(&(operations, *oid)) {
                    let root = if table.is_merged { *oid } else { table.definition.oid };
                    actions.insert((operations, *oid), Action::Add { root, name: name.clone() });
                }
            }
        }
        for ((_, operations), table) in
            (Catalog { is_planning: true, ..catalog }).describe_each(doubtful).await?
        {
            kept.extend(
                table.iter().flat_map(|table| &table.to_publish).map(|(oid, _)| (operations, *oid)),
            );
        }
        let added = actions.keys().map(|&(_, oid)| oid).collect();
        // A table without a replica identity has no such description, and so is not published for its updates.
        for ((root, operations), table) in catalog.describe_each(watched).await? {
            for (oid, name) in table.into_iter().flat_map(|table| table.to_publish) {
                kept.insert((operations, oid));
                if !self.members.contains(&(operations, oid)) {
                    actions.insert((operations, oid), Action::Add { root, name });
                }
            }
        }
        actions.extend(self.members.difference(&kept).map(|&key| (key, Action::Drop)));
        self.pending.retain(|key, pending| actions.get(key) == Some(&pending.action));
        for (key, action) in actions {
            self.pending.entry(key).or_insert(Pending {
                action,
                tries: 0,
                due: Instant::now(),
                is_harmful: false,
            });
        }
        self.look_ahead();
        Ok(added)
    }

    fn look_ahead(&mut self) {
        let (due, rank) =
            (self.pending.values().map(|it| it.due), self.pending.values().map(Pending::rank));
        self.next = due.min().zip(rank.min());
        self.harmful_tables = self.pending.values().filter(|it| it.is_harmful).count();
        self.idle.take_if(|_| self.next.is_none());
    }

    pub(super) fn next_round_at(&self) -> Option<Instant> {
        self.next.map(|(due, _)| due).filter(|_| self.round.is_empty())
    }

    /// Whether some table is to be dropped, and has not yet had its chance.
    pub(super) fn has_untried_drops(&self) -> bool {
        self.next.is_some_and(|(_, rank)| rank < 2)
    }

    /// Whether more tables are about to be published.
    pub(super) fn has_untried_changes(&self) -> bool {
        self.next.is_some_and(|(_, rank)| rank < 3)
    }

    /// How many tables make the application's UPDATEs fail, since they cannot be unpublished.
    pub(super) fn harmful_tables(&self) -> usize {
        self.harmful_tables
    }

    pub(super) fn start_round(&mut self, may_add: bool) {
        let now = Instant::now();
        if self.next_round_at().is_none_or(|due| due > now) {
            return;
        }
        let is_due = |it: &Pending| it.due <= now && (may_add || it.action == Action::Drop);
        let due = || self.pending.iter().filter(|(_, pending)| is_due(pending));
        let Some((&(publication, _), first)) = due().min_by_key(|(_, it)| (it.rank(), it.due))
        else {
            return;
        };
        let change = |(&(operations, relation), pending): (&Key, &Pending)| Change {
            operations,
            relation,
            action: pending.action.clone(),
        };
        let alike = due().filter(|((operations, _), it)| {
            *operations == publication && it.rank() == first.rank()
        });
        let round = match first.tries {
            0 => Round {
                changes: alike.take(TABLES_IN_A_ROUND).map(change).collect(),
                patience: Duration::ZERO,
            },
            _ => Round {
                changes: alike.min_by_key(|(_, it)| it.due).map(change).into_iter().collect(),
                patience: Publications::OUTWAIT_AUTOVACUUM,
            },
        };
        let (idle, server, publications) =
            (self.idle.take(), self.server.clone(), self.publications.clone());
        self.round.spawn(async move {
            let sql = match idle {
                Some(sql) => sql,
                None => server.sql().await?,
            };
            let verdicts = round.run(Catalog::new(&sql, &publications)).await?;
            Ok((sql, round, verdicts))
        });
    }

    /// Waits for the round's end, if there is a round. Returns the tables that it published. Safe to cancel.
    pub(super) async fn finish_round(&mut self) -> Option<Result<Vec<Oid>, SourceError>> {
        let finished = self.round.join_next().await?.unwrap_or(Err(SourceError::Cancelled));
        Some(finished.map(|(sql, round, verdicts)| {
            let published = round.changes.into_iter().zip(verdicts);
            let published =
                published.filter_map(|(change, verdict)| self.note(change, verdict)).collect();
            self.idle = Some(sql);
            self.look_ahead();
            published
        }))
    }

    fn note(
        &mut self,
        Change { operations, relation, action }: Change,
        verdict: Verdict,
    ) -> Option<Oid> {
        let key = (operations, relation);
        if let Verdict::Done = verdict {
            self.pending.remove(&key);
            let Action::Add { root, .. } = action else {
                self.members.remove(&key);
                return None;
            };
            self.members.insert(key);
            return Some(root);
        }
        let pending = self.pending.get_mut(&key)?;
        pending.tries += 1;
        if pending.tries > 1 {
            pending.due = Instant::now()
                + if action == Action::Drop { DROP_AGAIN_AFTER } else { ADD_AGAIN_AFTER };
        }
        let was_harmful = pending.is_harmful;
        pending.is_harmful = pending.tries > 1 && matches!(verdict, Verdict::Harmful(_));
        match (verdict, action) {
            (Verdict::Harmful(name), _) if pending.is_harmful && !was_harmful => tracing::error!(
                table = name.to_string(),
                "cannot unpublish a table while it is locked, and Postgres refuses its UPDATEs and DELETEs as long \
                 as it has no replica identity. End the statement that locks it, such as CREATE INDEX CONCURRENTLY, \
                 and start that again once the table is unpublished"
            ),
            (_, Action::Add { name, .. }) if pending.tries == 2 => {
                tracing::info!(
                    table = name.to_string(),
                    "cannot publish the table yet, since it is locked"
                )
            }
            _ => {}
        }
        None
    }
}
