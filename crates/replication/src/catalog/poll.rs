//! One catalog poll. It reads a signature of each selected table, and reports only what differs.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use waldelta_model::{Oid, Target};
use waldelta_wal_reader::{
    Catalog, Listed, Operations, Publications, SharedSignature, SourceError, Sql,
};

use crate::monitor::Monitor;
use crate::selection::{Resolved, Selector, Wanted};

/// A parallel restore has moments with no connection.
const RESTORE_MAY_PAUSE: Duration = Duration::from_secs(2);

/// The tables that each of our own publications lists.
pub(super) type Members = BTreeSet<(Operations, Oid)>;

/// What has changed since the poll before.
#[derive(Default)]
pub(super) struct Findings {
    /// Targets whose source table is new or another, or with None is no longer selected.
    pub(super) targets: Vec<(Target, Option<Wanted>)>,
    pub(super) tables: BTreeSet<Oid>,
    /// Whether any table's description may have, through privileges or the publications.
    pub(super) has_other_access: bool,
    pub(super) has_other_types: bool,
    pub(super) members: Option<Members>,
    pub(super) conflicts: Vec<String>,
    /// Whether `pg_restore` is at work, so that we must not make or fill a publication.
    pub(super) is_restoring: bool,
    /// The transactions that it waited for.
    pub(super) xids: Vec<u32>,
}

pub(super) struct Poller {
    sql: Sql,
    publications: Publications,
    pipeline: String,
    selector: Selector,
    /// Of the last poll that read the catalog: the source's transactions, and the types asked about.
    asked: (String, Vec<Oid>),
    shared: SharedSignature,
    tables: HashMap<Oid, (i64, Listed)>,
    pub(super) resolved: Resolved,
    knows_members: bool,
    restore_seen: Option<Instant>,
}

impl Poller {
    pub(super) fn new(
        sql: Sql,
        publications: Publications,
        pipeline: String,
        selector: Selector,
    ) -> Self {
        let (asked, shared, tables, resolved) = Default::default();
        Self {
            sql,
            publications,
            pipeline,
            selector,
            asked,
            shared,
            tables,
            resolved,
            knows_members: false,
            restore_seen: None,
        }
    }

    /// Has the next poll read the publications' members, even if they seem to be what the last poll found.
    pub(super) fn forget_members(&mut self) {
        self.knows_members = false;
    }

    /// It sees all DDL of the transactions `xids`. `types` are those of the tables' columns that can be altered.
    pub(super) async fn poll(
        &mut self,
        xids: Vec<u32>,
        types: Vec<Oid>,
    ) -> Result<Findings, SourceError> {
        let catalog = Catalog::new(&self.sql, &self.publications);
        catalog.await_visible(&xids).await?;
        self.sql.check_settings().await?;
        let asked = (catalog.transactions_signature().await?, types);
        let mut findings = Findings { xids, ..Findings::default() };
        if asked == self.asked && self.restore_seen.is_none() {
            return Ok(findings);
        }
        if self.publications.is_own && Publications::is_being_restored(&self.sql).await? {
            self.restore_seen = Some(Instant::now());
        }
        self.restore_seen.take_if(|seen| seen.elapsed() > RESTORE_MAY_PAUSE);
        findings.is_restoring = self.restore_seen.is_some();
        if !findings.is_restoring {
            self.publications.ensure(&self.sql, &self.pipeline).await?;
        }

        let (is_first, shared) =
            (self.asked.0.is_empty(), catalog.shared_signature(&asked.1).await?);
        findings.has_other_access = shared.access != self.shared.access;
        findings.has_other_types = shared.types != self.shared.types;
        // Before the tables are listed, so that one which an administrator adds meanwhile is not dropped.
        if self.publications.is_own
            && (!self.knows_members || shared.members != self.shared.members)
        {
            self.knows_members = true;
            findings.members = Some(self.members().await?);
        }
        if self.list(&mut findings).await? || is_first {
            self.resolve(&mut findings);
        }
        (self.asked, self.shared) = (asked, shared);
        Ok(findings)
    }

    async fn members(&self) -> Result<Members, SourceError> {
        let mut all = Members::new();
        for operations in Operations::BOTH {
            let members = self.publications.members(&self.sql, operations).await?;
            all.extend(members.into_keys().map(|oid| (operations, oid)));
        }
        Ok(all)
    }

    /// Lists again the tables whose signatures differ. Returns whether that changed the listing.
    async fn list(&mut self, findings: &mut Findings) -> Result<bool, SourceError> {
        let catalog = Catalog::new(&self.sql, &self.publications);
        let signatures = catalog.signatures(&self.selector.patterns()).await?;
        let signatures = HashMap::from_iter(signatures.into_iter().map(|it| (it.oid, it.hash)));
        let differs = |(oid, hash): &(&Oid, &i64)| {
            findings.has_other_access
                || self.tables.get(oid).is_none_or(|(known, _)| known != *hash)
        };
        let changed = Vec::from_iter(signatures.iter().filter(differs).map(|(&oid, _)| oid));
        let listed =
            if changed.is_empty() { Vec::new() } else { catalog.list_by_oid(&changed).await? };
        let count = self.tables.len();
        self.tables.retain(|oid, _| signatures.contains_key(oid));
        let mut has_changed = self.tables.len() != count;
        for table in listed {
            let hash = signatures.get(&table.oid).copied().unwrap_or_default();
            has_changed |= self.tables.get(&table.oid).is_none_or(|(_, known)| *known != table);
            self.tables.insert(table.oid, (hash, table));
        }
        findings.tables.extend(changed);
        Ok(has_changed)
    }

    fn resolve(&mut self, findings: &mut Findings) {
        let resolved = self.selector.resolve(self.tables.values().map(|(_, listed)| listed));
        let (old, new) = (&self.resolved.wanted, &resolved.wanted);
        let changed = new.iter().filter(|&(target, table)| old.get(target) != Some(table));
        let gone = old.keys().filter(|target| !new.contains_key(target));
        findings
            .targets
            .extend(changed.map(|(target, table)| (target.clone(), Some(table.clone()))));
        findings.targets.extend(gone.map(|target| (target.clone(), None)));
        findings.conflicts.clone_from(&resolved.conflicts);
        self.selector.keep_targets_for(new.values().map(|table| &table.name));
        self.resolved = resolved;
    }
}

/// Returns once our own publications are as we left them, or no `pg_restore` is about to bring them back.
pub(crate) async fn await_restore(
    sql: &Sql,
    publications: &Publications,
    pipeline: &str,
    monitor: &Monitor,
) -> Result<(), SourceError> {
    if !publications.is_own || matches!(publications.check(sql, pipeline).await, Ok(true)) {
        return Ok(());
    }
    let mut seen: Option<Instant> = None;
    loop {
        if Publications::is_being_restored(sql).await? && seen.replace(Instant::now()).is_none() {
            tracing::info!("waiting for pg_restore to end before publishing");
        }
        if seen.is_none_or(|seen| seen.elapsed() > RESTORE_MAY_PAUSE) {
            return Ok(());
        }
        monitor.beat();
        tokio::time::sleep(RESTORE_MAY_PAUSE / 10).await;
    }
}
