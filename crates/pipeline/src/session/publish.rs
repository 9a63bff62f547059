//! Makes our own publications list the tables that we replicate, and no others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Oid, TableName};
use waldelta_wal_reader::Operations;

use super::Session;
use crate::Error;
use crate::entry::Entry;

/// Publishing a locked table holds the loop up for a second, so it is not tried at every look.
const PUBLISH_AGAIN_AFTER: Duration = Duration::from_secs(4);

type Members = BTreeMap<Oid, TableName>;

impl Entry {
    /// What must stay published though it may not be active: a hold is worth nothing otherwise, and
    /// the role may be unable to publish a paused table again.
    fn stays_published(&self) -> impl Iterator<Item = Oid> {
        let hold = self.retained.hold.as_ref().filter(|_| !self.has_ended);
        let live = self.live.as_ref().filter(|_| self.options.paused || hold.is_some());
        // The catalog has said that these can be published safely, if nothing else.
        let held = hold
            .filter(|_| live.is_none())
            .into_iter()
            .flat_map(|hold| hold.covered.definition.relations());
        held.chain(live.into_iter().flat_map(|table| table.to_publish.iter().map(|(oid, _)| *oid)))
    }
}

impl Session<'_> {
    /// Of each publication that is ours to change.
    pub(super) async fn members(&self) -> Result<Vec<(Operations, Members)>, Error> {
        let mut all = Vec::new();
        for operations in Operations::BOTH.into_iter().filter(|_| self.publications.is_own) {
            all.push((operations, self.publications.members(&self.sql, operations).await?));
        }
        Ok(all)
    }

    pub(super) async fn publish(
        &mut self,
        members: Vec<(Operations, Members)>,
    ) -> Result<(), Error> {
        let mut published = false;
        for (operations, members) in members {
            published |= self.publish_for(operations, members).await?;
        }
        if published {
            let unpublished = |(index, entry): (usize, &Entry)| {
                entry
                    .live
                    .as_ref()
                    .filter(|table| !table.is_published)
                    .map(|table| (index, Some(table.definition.oid)))
            };
            self.reconcile(self.entries.iter().enumerate().filter_map(unpublished).collect())
                .await?;
        }
        Ok(())
    }

    /// Returns whether it added a table. Dropping comes first: a published table without an identity
    /// makes the application's UPDATEs fail.
    async fn publish_for(
        &mut self,
        operations: Operations,
        members: Members,
    ) -> Result<bool, Error> {
        let entries = || self.entries.iter().filter(|entry| entry.operations() == operations);
        let active =
            entries().filter(|entry| entry.is_active()).filter_map(|entry| entry.live.as_ref());
        let wanted: Members = active.flat_map(|table| table.to_publish.clone()).collect();
        let kept: BTreeSet<Oid> = entries().flat_map(Entry::stays_published).collect();
        for (_, name) in
            members.iter().filter(|(oid, _)| !wanted.contains_key(oid) && !kept.contains(oid))
        {
            if self.publications.set_member(&self.sql, operations, name, false).await? {
                tracing::warn!(
                    table = name.to_string(),
                    "unpublished a table that is no longer replicated"
                );
            }
        }
        let mut published = false;
        for (&oid, name) in wanted.iter().filter(|(oid, _)| !members.contains_key(oid)) {
            if self.publish_again_at.get(&oid).is_some_and(|&at| at > Instant::now()) {
                continue;
            }
            if self.publications.set_member(&self.sql, operations, name, true).await? {
                published = true;
            } else {
                self.publish_again_at.insert(oid, Instant::now() + PUBLISH_AGAIN_AFTER);
            }
        }
        Ok(published)
    }
}
