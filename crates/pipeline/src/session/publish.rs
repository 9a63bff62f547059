//! Makes our own publications list the tables that we replicate, and no others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Oid, TableName};
use waldelta_wal_reader::{Catalog, Operations};

use super::Session;
use crate::Error;
use crate::entry::Entry;

/// Publishing a locked table holds the loop up for a second, so it is not tried at every look.
const PUBLISH_AGAIN_AFTER: Duration = Duration::from_secs(4);

type Members = BTreeMap<Oid, TableName>;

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
        // A hold is worth nothing once its table is unpublished, and the role may be unable to publish a paused one again.
        let resting = entries()
            .filter(|entry| entry.options.paused || entry.retained.hold.is_some())
            .filter_map(|entry| entry.live.as_ref());
        let mut kept: BTreeSet<Oid> =
            resting.flat_map(|table| table.to_publish.iter().map(|(oid, _)| *oid)).collect();
        let blocked = entries()
            .filter(|entry| entry.live.is_none() && !entry.has_ended)
            .filter_map(|entry| entry.retained.hold.as_ref());
        let blocked = Vec::from_iter(blocked.map(|hold| (hold.covered.definition.oid, operations)));
        let safe = Catalog { is_planning: true, ..self.catalog() }.describe_each(blocked).await?;
        kept.extend(
            safe.into_values().flatten().flat_map(|table| table.to_publish).map(|(oid, _)| oid),
        );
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
            let before = self.sql.inserted_lsn().await?;
            if self.publications.set_member(&self.sql, operations, name, true).await? {
                self.published_at.entry(oid).or_insert(before);
                published = true;
            } else {
                self.publish_again_at.insert(oid, Instant::now() + PUBLISH_AGAIN_AFTER);
            }
        }
        Ok(published)
    }
}
