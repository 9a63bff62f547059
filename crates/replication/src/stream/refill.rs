//! Gives a target that has begun to retain WAL its changes since then, from the stream's recent messages.
//!
//! Its spool gets what a new connection would put there. If the messages no longer reach back far enough,
//! it stays without a spool, and [`Recovery`](super::recovery::Recovery) asks for that connection.

use std::collections::BTreeSet;

use foldhash::HashSet;
use tokio::time::Instant;
use waldelta_model::{Oid, Storage};
use waldelta_wal_reader::pgoutput::{self, Message};

use super::apply::lose_spool;
use crate::catalog::{Inspector, doubtful_partitions, look_for_lost_partition};
use crate::error::Error;
use crate::settings::Settings;
use crate::spool::{RecentMessages, SpoolDisk};
use crate::tables::{Group, TableId, Tables, TargetTable};

pub(super) struct Refill<'a> {
    pub(super) settings: &'a Settings,
    pub(super) version: u32,
    pub(super) tables: &'a mut Tables,
    pub(super) inspector: &'a mut Inspector,
    pub(super) disk: &'a SpoolDisk,
}

impl Refill<'_> {
    /// Fills the spools that are missing. Then drops the messages that the checkpoint has passed, since no
    /// WAL will be retained from before it.
    pub(super) async fn run(mut self, recent: &mut RecentMessages) -> Result<(), Error> {
        let lacking = Vec::from_iter(self.lacking(recent));
        if !lacking.is_empty() {
            // The catalog says which relations feed these targets now.
            self.inspector.inspect(self.tables, &lacking).await?;
            let mut ids = self.lacking(recent);
            ids.retain(|id| lacking.contains(id));
            self.fill(&ids, recent).await?;
        }
        recent.drop_until(self.tables.checkpoint());
        Ok(())
    }

    fn lacking(&self, recent: &RecentMessages) -> BTreeSet<TableId> {
        let can_be_filled = |table: &TargetTable| {
            table.lacks_retained_changes()
                && table.not_before() <= Instant::now()
                && has_retained_changes(recent, table, self.version)
        };
        let retaining = self.tables.each_in(Group::RetainsWal);
        retaining.filter(|(_, table)| can_be_filled(table)).map(|(id, _)| id).collect()
    }

    async fn fill(
        &mut self,
        ids: &BTreeSet<TableId>,
        recent: &RecentMessages,
    ) -> Result<(), Error> {
        let Self { settings, tables, inspector, disk, .. } = self;
        for &id in ids {
            tables.update(id, |table| table.spool_retained_changes(disk));
        }
        let (mut relation_messages, mut examined) =
            (recent.relation_messages(), HashSet::default());
        for (commit, message) in recent.iter() {
            let (oids, is_change) = match pgoutput::decode(message)? {
                Message::Change(change) => (vec![change.relation], true),
                Message::Truncate(oids) => (oids, false),
                Message::Relation(relation) => {
                    relation_messages.insert(relation.oid, message);
                    examined.remove(&relation.oid);
                    for id in fed_among(tables, ids, &[relation.oid]) {
                        tables.deliver(id, |table| {
                            table.spool.as_mut().map(|spool| spool.forget_relation(relation.oid))
                        });
                    }
                    continue;
                }
                _ => continue,
            };
            let relations =
                || oids.iter().filter_map(|oid| Some((*oid, *relation_messages.get(oid)?)));
            for (oid, described) in relations().filter(|_| recent.has_all_after(commit.start)) {
                if examined.insert(oid)
                    && let Message::Relation(relation) = pgoutput::decode(described)?
                {
                    look_for_lost_partition(inspector, tables, &relation, commit).await?;
                }
            }
            // Each spool passes over the transactions from before its retained WAL.
            for id in fed_among(tables, ids, &oids) {
                if is_change && tables[id].had_left(oids[0], commit.start) {
                    continue;
                }
                let append = |table: &mut TargetTable| {
                    table.spool.as_mut().map(|spool| spool.append(commit, relations(), message))
                };
                if let Some(Err(error)) = tables.deliver(id, append) {
                    lose_spool(tables, id, &settings.spool_error(error));
                }
            }
        }
        Ok(())
    }
}

/// Whether `recent` has all that a new connection to a server of this version would send the target.
fn has_retained_changes(recent: &RecentMessages, target: &TargetTable, version: u32) -> bool {
    let Some((hold, table)) = target.life().retained_wal().zip(target.described.as_ref()) else {
        return false;
    };
    let definitions = [&table.definition, &*hold.covered.definition];
    if definitions.iter().all(|it| matches!(it.storage, Storage::Heap { .. })) {
        return definitions.iter().all(|it| recent.has_all_of(it.oid, hold.lsn));
    }
    // Any relation may have been a partition for a while.
    recent.has_all_after(hold.lsn) && doubtful_partitions(version, table).is_empty()
}

/// Those of `ids` that any of the relations feeds.
fn fed_among(tables: &Tables, ids: &BTreeSet<TableId>, relations: &[Oid]) -> BTreeSet<TableId> {
    let fed = relations.iter().flat_map(|&oid| tables.fed_by(oid));
    fed.copied().filter(|id| ids.contains(id)).collect()
}
