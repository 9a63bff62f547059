//! Describes what each target is to have: one table, or several that are merged.

use std::collections::BTreeSet;

use foldhash::HashMap;
use waldelta_model::{Oid, TableDef, TableName};
use waldelta_wal_reader::{
    Catalog, DescribedFor, MERGED, Operations, SharedSignature, SourceError, Table, Unfit, merge,
};

use super::Wanted;
use crate::fingerprint::partition;

/// None for a table that has gone, or has another name.
pub type Found = Option<Result<Table, Unfit>>;

/// The descriptions of the tables that are merged, for as long as their signatures stay the same. A merged
/// table is described before each commit, and may have thousands.
#[derive(Default)]
pub struct Members {
    shared: SharedSignature,
    signatures: HashMap<(Oid, Operations), i64>,
    described: DescribedFor,
}

impl Members {
    /// The types that DDL can alter.
    fn types(&self) -> Vec<Oid> {
        let columns = self.described.values().flatten().flat_map(|table| &table.definition.columns);
        Vec::from_iter(BTreeSet::from_iter(
            columns.filter(|it| !it.inner_types.is_empty()).map(|it| it.type_oid),
        ))
    }

    async fn refresh(
        &mut self,
        catalog: Catalog<'_>,
        oids: &[Oid],
        operations: Operations,
    ) -> Result<(), SourceError> {
        let shared = catalog.shared_signature(&self.types()).await?;
        if (&shared.access, &shared.types) != (&self.shared.access, &self.shared.types) {
            *self = Self { shared, ..Self::default() };
        }
        let now = HashMap::from_iter(
            catalog.signatures_of(oids).await?.into_iter().map(|it| (it.oid, it.hash)),
        );
        let differs = |oid: &&Oid| now.get(oid) != self.signatures.get(&(**oid, operations));
        let changed = Vec::from_iter(oids.iter().filter(differs).map(|&oid| (oid, operations)));
        let mut described = catalog.describe_each(changed.clone()).await?;
        for key in changed {
            match described.remove(&key).zip(now.get(&key.0)) {
                Some((table, &hash)) => {
                    drop((self.described.insert(key, table), self.signatures.insert(key, hash)))
                }
                None => drop((self.described.remove(&key), self.signatures.remove(&key))),
            }
        }
        Ok(())
    }

    async fn describe(
        &mut self,
        catalog: Catalog<'_>,
        wanted: &Wanted,
        previous: Option<&TableDef>,
    ) -> Result<Found, SourceError> {
        let (mut members, operations) = (wanted.members.clone(), wanted.operations());
        if !wanted.options.shaping.merge {
            let Some(oid) = wanted.oid else { return Ok(None) };
            members.push((oid, wanted.name.clone()));
        }
        if wanted.options.shaping.children {
            let parents = Vec::from_iter(members.iter().map(|(oid, _)| *oid));
            members.extend(
                catalog
                    .descendants(&parents)
                    .await?
                    .into_iter()
                    .filter(|(oid, _)| !parents.contains(oid)),
            );
        }
        self.refresh(catalog, &Vec::from_iter(members.iter().map(|(oid, _)| *oid)), operations)
            .await?;
        let described = members.iter().filter_map(|(oid, name)| {
            let found =
                self.described.get(&(*oid, operations)).filter(|it| !is_renamed(it, name))?;
            Some((*oid, name, found))
        });
        let described = Vec::from_iter(described);
        let has_parent = wanted.options.shaping.merge
            || described.iter().any(|(oid, ..)| Some(*oid) == wanted.oid);
        let mut found = has_parent.then(|| merge(&wanted.name, described, previous));
        // The description of a table that is unfit does not show its leaves.
        for (leaves, _) in found.iter_mut().flatten().flat_map(|table| &mut table.left_out_parts) {
            if let [table] = leaves[..] {
                leaves.extend(catalog.partitions_of(table).await?);
            }
        }
        Ok(found)
    }
}

fn is_renamed(found: &Result<Table, Unfit>, name: &TableName) -> bool {
    found.as_ref().is_ok_and(|table| table.definition.name != *name)
}

/// Each comes with the table that its target has, if that is known. The results are in the same order.
pub async fn describe_wanted(
    catalog: Catalog<'_>,
    all: &[(&Wanted, Option<&TableDef>)],
    members: &mut Members,
) -> Result<Vec<Found>, SourceError> {
    let source =
        |wanted: &Wanted| Some((wanted.oid.filter(|_| !wanted.is_merged())?, wanted.operations()));
    let described = catalog
        .describe_each(Vec::from_iter(all.iter().filter_map(|(wanted, _)| source(wanted))))
        .await?;
    let mut found = Vec::new();
    for &(wanted, previous) in all {
        found.push(match wanted.is_merged() {
            true => {
                members.describe(catalog, wanted, previous.filter(|it| it.oid == MERGED)).await?
            }
            false => source(wanted)
                .and_then(|it| described.get(&it))
                .filter(|it| !is_renamed(it, &wanted.name))
                .cloned(),
        });
    }
    Ok(found)
}

/// Fails if a part that cannot be replicated is in the lake already, or nothing has been copied yet. `stored` is
/// the table as the lake has it.
pub fn check_left_out_parts(table: Table, stored: Option<&TableDef>) -> Result<Table, Unfit> {
    let is_missed = |leaves: &[Oid]| {
        stored.is_none_or(|stored| leaves.iter().any(|&oid| partition(stored, oid).is_some()))
    };
    match table.left_out_parts.iter().find(|(leaves, _)| is_missed(leaves)) {
        Some((_, unfit)) => Err(unfit.clone()),
        None => Ok(table),
    }
}
