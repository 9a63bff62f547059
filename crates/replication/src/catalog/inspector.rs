//! Describes tables on the loop's own connection, and has each target follow what is found.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use waldelta_model::{Lsn, Oid, Storage};
use waldelta_wal_reader::{Catalog, NamePattern, Operations, Publications, Sql, Table};

use super::reconcile::Reconciler;
use crate::error::Error;
use crate::fingerprint::FIRST_USER_OID;
use crate::monitor::Warnings;
use crate::selection::{Found, Members, Selector, Wanted, describe_wanted};
use crate::settings::Settings;
use crate::tables::{TableId, Tables};

/// `money` and its array, whose meaning depends on a setting.
const MONEY: [Oid; 2] = [790, 791];

pub(crate) struct Inspector {
    settings: Arc<Settings>,
    sql: Arc<Sql>,
    publications: Publications,
    selector: Selector,
    /// The source's major version.
    version: u32,
    /// Transactions that may have held DDL, and that queries may not see yet.
    unseen_xids: HashSet<u32>,
    /// Relations whose changes were dropped because no target had them.
    unrouted: HashSet<Oid>,
    /// For each table that this connection has published: a position before which none of its changes were sent.
    unpublished_at: HashMap<Oid, Lsn>,
    alterable_types: BTreeSet<Oid>,
    /// Targets whose description may be newer than their signature. If that change is undone, the
    /// signature will be as it was, so the next poll has them described whatever it finds.
    unconfirmed: BTreeSet<TableId>,
    wants_poll: bool,
    members: Members,
    pub(super) warnings: Warnings,
}

fn alterable_types(table: &Table) -> impl Iterator<Item = Oid> {
    let types = table.definition.columns.iter().map(|column| column.type_oid);
    types.filter(|oid| *oid >= FIRST_USER_OID || MONEY.contains(oid))
}

impl Inspector {
    pub(crate) fn new(settings: Arc<Settings>, sql: Arc<Sql>, version: u32) -> Self {
        Self {
            publications: settings.publications(),
            selector: Selector::new(&settings.selection),
            settings,
            sql,
            version,
            unseen_xids: HashSet::default(),
            unrouted: HashSet::default(),
            unpublished_at: HashMap::default(),
            alterable_types: BTreeSet::new(),
            unconfirmed: BTreeSet::new(),
            wants_poll: false,
            members: Members::default(),
            warnings: Warnings::default(),
        }
    }

    pub(crate) fn catalog(&self) -> Catalog<'_> {
        Catalog::new(&self.sql, &self.publications)
    }

    /// The transaction has sent a Relation message, as one with DDL does.
    pub(crate) fn note_possible_ddl(&mut self, xid: u32) {
        self.unseen_xids.insert(xid);
    }

    pub(super) fn unseen_xids(&self) -> Vec<u32> {
        self.unseen_xids.iter().copied().collect()
    }

    pub(super) fn note_visible(&mut self, xids: &[u32]) {
        for xid in xids {
            self.unseen_xids.remove(xid);
        }
    }

    pub(crate) fn note_unrouted(&mut self, relation: Oid) {
        self.unrouted.insert(relation);
    }

    /// What was dropped of this table's partitions so far will be in the snapshot of its copy.
    pub(crate) fn note_copy(&mut self, table: &Table) {
        for oid in table.definition.relations() {
            self.unrouted.remove(&oid);
        }
    }

    pub(super) async fn note_unpublished(&mut self, mut relations: Vec<Oid>) -> Result<(), Error> {
        relations.retain(|oid| !self.unpublished_at.contains_key(oid));
        if !relations.is_empty() {
            let now = self.sql.inserted_lsn().await?;
            self.unpublished_at.extend(relations.into_iter().map(|oid| (oid, now)));
        }
        Ok(())
    }

    pub(super) fn unpublished_at(&self, relation: Oid) -> Option<Lsn> {
        self.unpublished_at.get(&relation).copied()
    }

    pub(super) fn has_alterable_types(table: &Table) -> bool {
        alterable_types(table).next().is_some()
    }

    pub(super) fn alterable_types(&self) -> Vec<Oid> {
        self.alterable_types.iter().copied().collect()
    }

    pub(super) fn take_unconfirmed(&mut self) -> BTreeSet<TableId> {
        std::mem::take(&mut self.unconfirmed)
    }

    /// Has the next catalog poll start at once, and describe this target again.
    pub(crate) fn distrust(&mut self, id: TableId) {
        self.unconfirmed.insert(id);
        self.wants_poll = true;
    }

    pub(super) fn take_wants_poll(&mut self) -> bool {
        std::mem::take(&mut self.wants_poll)
    }

    /// Reads these targets' tables from the catalog, with all DDL that the stream has passed.
    pub(crate) async fn inspect(
        &mut self,
        tables: &mut Tables,
        ids: &[TableId],
    ) -> Result<(), Error> {
        if ids.is_empty() {
            return Ok(());
        }
        self.catalog().await_visible(&self.unseen_xids()).await?;
        self.unseen_xids.clear();
        let mut found = self.describe(tables, ids).await?;
        let missing = Vec::from_iter((0..ids.len()).filter(|&n| found[n].is_none()));
        if !missing.is_empty() {
            let ids = Vec::from_iter(missing.iter().map(|&n| ids[n]));
            self.find_by_name(tables, &ids).await?;
            for (n, table) in missing.into_iter().zip(self.describe(tables, &ids).await?) {
                found[n] = table;
            }
        }
        for (&id, found) in ids.iter().zip(found) {
            self.note_found(tables, id, &found);
            let Self { settings, sql, publications, version, unrouted, warnings, .. } = self;
            let catalog = Catalog::new(sql, publications);
            Reconciler { settings, catalog, version: *version, unrouted, warnings, tables, id }
                .run(found)
                .await?;
        }
        Ok(())
    }

    /// Has the server plan the queries that describe tables, which takes longer than running them. The
    /// connection keeps those plans.
    pub(crate) async fn plan_queries(&self) -> Result<(), Error> {
        self.catalog().describe(&[], Operations::All).await?;
        Ok(())
    }

    fn note_found(&mut self, tables: &Tables, id: TableId, found: &Found) {
        let (old, new) =
            (tables[id].described.as_deref(), found.as_ref().and_then(|it| it.as_ref().ok()));
        let is_unconfirmed = match (old, new) {
            (None, Some(new)) => matches!(new.definition.storage, Storage::Partitioned(_)),
            (old, new) => old != new,
        };
        self.unconfirmed.extend(is_unconfirmed.then_some(id));
        // Whatever takes a table away may concern others, as when it is renamed.
        self.wants_poll |= old.is_some() && new.is_none();
        self.alterable_types.extend(new.into_iter().flat_map(alterable_types));
    }

    async fn describe(&mut self, tables: &Tables, ids: &[TableId]) -> Result<Vec<Found>, Error> {
        let sources = Vec::from_iter(ids.iter().map(|&id| tables[id].published_source()));
        let asked =
            sources.iter().zip(ids).map(|(source, &id)| (&**source, tables[id].numbering()));
        let asked: Vec<(&Wanted, _)> = asked.collect();
        Ok(describe_wanted(Catalog::new(&self.sql, &self.publications), &asked, &mut self.members)
            .await?)
    }

    /// Another table may have taken the name since the last poll.
    async fn find_by_name(&self, tables: &mut Tables, ids: &[TableId]) -> Result<(), Error> {
        let names = Vec::from_iter(
            ids.iter().map(|&id| NamePattern::Exact(tables[id].source.name.clone())),
        );
        let mut wanted = self.selector.resolve(&self.catalog().list(&names).await?).wanted;
        for &id in ids {
            tables.update(id, |table| match wanted.remove(&table.target) {
                Some(source) if source.name == table.source.name => table.source = source,
                _ => table.source.oid = None,
            });
        }
        Ok(())
    }
}
