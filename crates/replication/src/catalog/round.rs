//! One round of changes to a publication. Each needs a lock on its table, and so may have to wait.

use std::time::Duration;

use waldelta_model::{Oid, TableName};
use waldelta_wal_reader::{Catalog, Operations, Publications, SourceError, Unfit};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Adds the relation, which is the table `root` or a leaf of it.
    Add {
        root: Oid,
        name: TableName,
    },
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Change {
    pub(super) operations: Operations,
    pub(super) relation: Oid,
    pub(super) action: Action,
}

pub(super) enum Verdict {
    Done,
    /// The table is locked, or is no longer as it was seen.
    Later,
    /// It is locked, and makes the application's UPDATEs fail for as long as it stays published.
    Harmful(TableName),
}

/// Changes of one kind to one publication.
pub(super) struct Round {
    pub(super) changes: Vec<Change>,
    /// How long to wait for each lock.
    pub(super) patience: Duration,
}

impl Round {
    /// Tries all at once, and then each by itself. The verdicts are in the order of the changes.
    pub(super) async fn run(&self, catalog: Catalog<'_>) -> Result<Vec<Verdict>, SourceError> {
        let mut verdicts = Vec::new();
        let is_done = self.changes.len() > 1 && self.attempt(catalog, &self.changes).await?;
        for change in &self.changes {
            let is_done = is_done || self.attempt(catalog, std::slice::from_ref(change)).await?;
            verdicts.push(match change.action {
                _ if is_done => Verdict::Done,
                Action::Drop => {
                    harm(catalog, change).await?.map_or(Verdict::Later, Verdict::Harmful)
                }
                Action::Add { .. } => Verdict::Later,
            });
        }
        Ok(verdicts)
    }

    async fn attempt(&self, catalog: Catalog<'_>, changes: &[Change]) -> Result<bool, SourceError> {
        let (Catalog { sql, publications, .. }, Some(first)) = (catalog, changes.first()) else {
            return Ok(true);
        };
        let (operations, oids) =
            (first.operations, Vec::from_iter(changes.iter().map(|it| it.relation)));
        let listed = publications.members_among(sql, operations, &oids).await?;
        let (mut names, mut roots) = (Vec::new(), Vec::new());
        for change in changes {
            match (&change.action, listed.get(&change.relation)) {
                (Action::Drop, Some(name)) => names.push(name),
                (Action::Add { root, name }, None) => {
                    names.push(name);
                    roots.push(*root);
                }
                _ => {}
            }
        }
        if names.is_empty() {
            return Ok(true);
        }
        let adds = !roots.is_empty();
        if adds && Publications::is_being_restored(sql).await? {
            return Ok(false);
        }
        // The statement goes by names, and may have waited for DDL. Its locks now keep the tables as they are.
        sql.run("BEGIN").await?;
        let is_right =
            publications.set_members(sql, operations, &names, adds, self.patience).await?
                && publications.members_among(sql, operations, &oids).await?.len()
                    == if adds { oids.len() } else { 0 }
                && (!adds || may_be_published(catalog, changes, &roots).await?);
        sql.run(if is_right { "COMMIT" } else { "ROLLBACK" }).await?;
        if is_right && !adds {
            let for_inserts = publications.members_among(sql, Operations::Inserts, &oids).await?;
            for (oid, name) in &listed {
                let table = name.to_string();
                match for_inserts.contains_key(oid) {
                    true => {
                        tracing::info!(table, "only the table's inserts are published from now on")
                    }
                    false => {
                        tracing::warn!(table, "unpublished a table that is no longer replicated")
                    }
                }
            }
        }
        Ok(is_right)
    }
}

/// Whether each table is still one that can be replicated, through the relation that is being added.
async fn may_be_published(
    catalog: Catalog<'_>,
    changes: &[Change],
    roots: &[Oid],
) -> Result<bool, SourceError> {
    let described = catalog.describe(roots, changes[0].operations).await?;
    Ok(changes.iter().all(|change| match &change.action {
        Action::Add { root, .. } if roots.contains(root) => {
            described.get(root).is_some_and(|table| {
                table.as_ref().is_ok_and(|table| {
                    table.to_publish.iter().any(|(oid, _)| *oid == change.relation)
                })
            })
        }
        _ => true,
    }))
}

/// The table's name, if it cannot be replicated at all. Mostly that is for lack of a replica identity.
async fn harm(catalog: Catalog<'_>, change: &Change) -> Result<Option<TableName>, SourceError> {
    let (oids, planning) = ([change.relation], Catalog { is_planning: true, ..catalog });
    let described = planning.describe(&oids, change.operations).await?.remove(&change.relation);
    if change.operations == Operations::Inserts
        || !matches!(described, Some(Err(Unfit::Unsupported(_))))
    {
        return Ok(None);
    }
    Ok(catalog
        .publications
        .members_among(catalog.sql, change.operations, &oids)
        .await?
        .remove(&change.relation))
}
