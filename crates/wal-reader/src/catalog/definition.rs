//! Decides from catalog rows whether a table can be replicated safely, and as what.

use std::collections::{BTreeMap, BTreeSet};

use waldelta_model::{
    ColumnDef, Oid, Partition, RowKey, Semantics, Storage, TableDef, quote_identifier,
};

use super::rows::{Attribute, Listing, PublicationRow, RelationRow};
use super::types::Types;
use super::{Table, Unfit, parts};
use crate::{Operations, Publications};

pub(super) struct Context<'a> {
    pub(super) publications: &'a Publications,
    pub(super) operations: Operations,
    pub(super) publication: Option<&'a PublicationRow>,
    pub(super) types: &'a Types,
    pub(super) version: u32,
    pub(super) role: &'a str,
    pub(super) is_planning: bool,
    /// The relations that the administrator's function would publish for the role.
    pub(super) delegated: BTreeSet<Oid>,
}

/// A table and its partitions.
pub(super) struct Tree<'a> {
    pub(super) context: &'a Context<'a>,
    pub(super) root: &'a RelationRow,
    /// The root too.
    pub(super) all: Vec<&'a RelationRow>,
}

struct Key {
    key: RowKey,
    key_constraint: Option<Oid>,
    /// Whether two leaves can have a row with the same key.
    is_only_in_leaves: bool,
}

pub(super) fn unsupported<T>(reason: impl Into<String>) -> Result<T, Unfit> {
    Err(Unfit::Unsupported(reason.into()))
}

const ADD_KEY_AND_RUN: &str = "Add a primary key that is not deferrable, and run";

/// How a table with no usable replica identity gets one.
fn identity_advice(relation: &RelationRow) -> String {
    let alter = format!("ALTER TABLE {} REPLICA IDENTITY", relation.name.to_sql());
    let may_be_full = relation.columns().all(|column| column.generated != "v");
    match (relation.primary_key(), relation.identity, may_be_full) {
        (Some(_), ..) => format!("Run: {alter} DEFAULT;"),
        (None, 'd', true) => {
            format!("Add a primary key that is not deferrable, or run: {alter} FULL;")
        }
        (None, 'd', false) => "Add a primary key that is not deferrable".into(),
        (None, _, true) => {
            format!("Run: {alter} FULL; or add a primary key, and run: {alter} DEFAULT;")
        }
        (None, _, false) => format!("{ADD_KEY_AND_RUN}: {alter} DEFAULT;"),
    }
}

fn forbidden(cause: &str, statement: String) -> Result<(), Unfit> {
    Err(Unfit::Forbidden(format!(
        "it is awaiting a grant, since {cause}. Have an administrator run the script from `waldelta init --sql`, \
         which mends all such tables. Or run: {statement};"
    )))
}

impl<'a> Tree<'a> {
    pub(super) fn new(context: &'a Context<'a>, all: &'a [RelationRow]) -> Option<Self> {
        let root = all.iter().find(|relation| relation.oid == relation.root)?;
        Some(Self { context, root, all: all.iter().collect() })
    }

    /// The relations that hold rows.
    pub(super) fn leaves(&self) -> impl Iterator<Item = &'a RelationRow> {
        self.all.iter().copied().filter(|relation| relation.kind != 'p')
    }

    fn needs_only_inserts(&self) -> bool {
        self.context.operations == Operations::Inserts
    }

    fn subject(&self, relation: &RelationRow) -> String {
        if relation.oid == self.root.oid {
            "it".into()
        } else {
            format!("its partition {}", relation.name)
        }
    }

    /// Where each leaf is published by itself, one that cannot be need not keep the others from it.
    pub(super) fn define_what_fits(mut self) -> Result<Table, Unfit> {
        let is_by_leaves = self.root.kind == 'p'
            && self.to_publish().iter().all(|it| it.oid != self.root.oid)
            && self.context.publications.is_own;
        let unfit = |leaf: &'a RelationRow| {
            Some((vec![leaf.oid], self.identity(leaf).err().filter(|_| is_by_leaves)?))
        };
        let mut left_out_parts = Vec::from_iter(self.leaves().filter_map(unfit));
        if left_out_parts.len() == self.leaves().count() {
            left_out_parts.clear();
        }
        let with_all = Tree { all: self.all.clone(), ..self };
        self.all
            .retain(|relation| left_out_parts.iter().all(|(leaves, _)| leaves[0] != relation.oid));
        let mut table = Table { left_out_parts, ..self.define()? };
        // A default partition's rows are those of no other, whether that is replicated or not.
        if table.bounds.is_empty() {
            table.bounds = parts::bounds(&with_all, &table.definition);
        }
        Ok(table)
    }

    fn define(&self) -> Result<Table, Unfit> {
        self.check_kind()?;
        let via_root =
            self.root.kind == 'p' && self.context.publication.is_some_and(|p| p.via_root);
        let listing = self.root.listing.as_ref().filter(|_| self.root.kind != 'p' || via_root);
        let (replicated, left_out): (Vec<_>, Vec<_>) =
            self.root.columns().partition(|column| self.is_published(column, listing));
        if replicated.is_empty() {
            return unsupported("it has no columns");
        }
        for leaf in self.leaves().filter(|leaf| leaf.oid != self.root.oid) {
            let is_replicated = |column: &&Attribute| {
                replicated.iter().any(|c| c.name == column.name && c.generated != column.generated)
            };
            if let Some(column) = leaf.columns().find(is_replicated) {
                return unsupported(format!(
                    "its column {:?} is generated in the partition {} but not in the table, or the reverse. Make them agree",
                    column.name, leaf.name
                ));
            }
        }
        let Key { key, key_constraint, is_only_in_leaves } = self.key(&replicated)?;
        let to_publish = self.to_publish();
        let is_published = self.check_publication(&to_publish, via_root)?;
        self.check_privileges(replicated.iter().all(|column| column.may_select))?;

        let partitions =
            || self.all.iter().copied().filter(|relation| relation.oid != self.root.oid);
        let partition = |relation: &RelationRow| Partition {
            oid: relation.oid,
            relfilenode: relation.relfilenode,
            attached: relation.attached,
            membership: Self::membership(relation),
        };
        let storage = match self.root.kind {
            'p' => Storage::Partitioned(partitions().map(partition).collect()),
            _ => Storage::Heap { relfilenode: self.root.relfilenode },
        };
        let publication = self.context.publication.map(|p| format!("{}.{}", p.oid, p.xmin));
        // Only a table that is listed by name cannot be made UNLOGGED. For any other, a spell of
        // that looks like VACUUM FULL, and like the TRUNCATE by which a table of events is pruned.
        let file = if self.root.listing.is_none() && !self.needs_only_inserts() {
            self.root.relfilenode
        } else {
            0
        };
        let definition = TableDef {
            oid: self.root.oid,
            name: self.root.name.clone(),
            columns: replicated.iter().map(|column| self.column(column)).collect(),
            last_attnum: self.root.last_attnum,
            dropped_columns: self.root.attributes.iter().filter(|a| a.is_dropped).count() as i16,
            key,
            key_constraint,
            storage,
            membership: format!(
                "{}/{}/{file}",
                publication.unwrap_or_default(),
                Self::membership(self.root)
            ),
        };
        let layout = |relation: &RelationRow| {
            let is_replicated =
                |name: &&String| replicated.iter().any(|column| column.name == **name);
            (
                relation.oid,
                relation.columns().map(|c| &c.name).filter(is_replicated).cloned().collect(),
            )
        };
        let is_untouched =
            |r: &&RelationRow| r.kind == 'p' || r.relfilenode == r.oid || self.needs_only_inserts();
        let is_fully_published = self.context.publication.is_some_and(|p| p.all_tables)
            || self.root.schema_listing.is_some();
        let row_filter =
            listing.filter(|l| l.has_filter && !is_fully_published).map(|listing| listing.oid);
        let table = Table {
            definition,
            is_published,
            via_root,
            condition: None,
            inheriting_table: self.root.inheriting_table.clone(),
            semantics: Semantics {
                collated: replicated
                    .iter()
                    .filter(|it| it.is_collated)
                    .map(|it| it.attnum)
                    .collect(),
                has_children: self.root.inheriting_table.is_some(),
            },
            missing: parts::missing_values(self, &replicated),
            dropped: self
                .all
                .iter()
                .filter_map(|it| parts::dropped_columns(it, &replicated))
                .collect(),
            readable: parts::readable(self, row_filter),
            bounds: BTreeMap::new(),
            left_out_parts: Vec::new(),
            is_merged: false,
            members: vec![(self.root.oid, self.root.name.clone())],
            continued: BTreeMap::new(),
            to_publish: to_publish
                .iter()
                .map(|relation| (relation.oid, relation.name.clone()))
                .collect(),
            layouts: if via_root {
                [layout(self.root)].into()
            } else {
                self.leaves().map(layout).collect()
            },
            born_attached: partitions()
                .filter(is_untouched)
                .filter(|r| r.born_attached)
                .map(|r| r.oid)
                .collect(),
            left_out: left_out
                .iter()
                .filter(|c| !c.generated.is_empty())
                .map(|c| c.name.clone())
                .collect(),
        };
        if is_only_in_leaves { parts::labelled(self, table) } else { Ok(table) }
    }

    fn check_kind(&self) -> Result<(), Unfit> {
        if self.root.name.is_own_state() {
            return unsupported("it holds waldelta's own state");
        }
        for relation in self.leaves() {
            let subject = self.subject(relation);
            match relation.kind {
                'v' => return unsupported("it is a view. Replicate the tables under it"),
                'm' => {
                    return unsupported(
                        "it is a materialized view, which Postgres cannot publish. Replicate the tables under it, \
                         or keep its rows in a table",
                    );
                }
                'f' => {
                    return unsupported(format!(
                        "{subject} is a foreign table, whose changes are not in the WAL"
                    ));
                }
                _ if !relation.is_logged => {
                    let name = relation.name.to_sql();
                    return unsupported(format!(
                        "{subject} is UNLOGGED. Run: ALTER TABLE {name} SET LOGGED;"
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn is_published(&self, column: &Attribute, listing: Option<&Listing>) -> bool {
        let stored_ones =
            self.context.publication.map_or(self.context.version >= 18, |p| p.generated_columns);
        match listing.and_then(|listing| listing.attnums.as_ref()) {
            Some(attnums) => attnums.contains(&column.attnum),
            None => column.generated.is_empty() || column.generated == "s" && stored_ones,
        }
    }

    fn column(&self, attribute: &Attribute) -> ColumnDef {
        let resolved = self.context.types.resolve(attribute.type_oid, attribute.typmod);
        let mut everywhere = self.all.iter().flat_map(|relation| relation.columns());
        ColumnDef {
            attnum: attribute.attnum,
            name: attribute.name.clone(),
            type_oid: attribute.type_oid,
            typmod: attribute.typmod,
            scalar_oid: resolved.scalar_oid,
            column_type: resolved.column_type,
            xmin: attribute.xmin,
            has_missing: everywhere
                .any(|column| column.has_missing && column.name == attribute.name),
            labels: resolved.labels,
            inner_types: resolved.inner_types,
        }
    }

    /// The columns that Postgres sends of an old row. None stands for all.
    fn identity(&self, relation: &'a RelationRow) -> Result<Option<BTreeSet<&'a str>>, Unfit> {
        let (subject, name) = (self.subject(relation), relation.name.to_sql());
        let index = match relation.identity {
            'f' if relation.columns().any(|column| column.generated == "v") => {
                let run = if relation.primary_key().is_some() { "Run" } else { ADD_KEY_AND_RUN };
                return unsupported(format!(
                    "{subject} has REPLICA IDENTITY FULL and a virtual generated column, so publishing it would \
                     make UPDATEs fail. {run}: ALTER TABLE {name} REPLICA IDENTITY DEFAULT;"
                ));
            }
            'f' => return Ok(None),
            'd' => relation.primary_key(),
            'i' => relation.unique_indexes.iter().find(|index| index.is_identity),
            _ => None,
        };
        match index {
            Some(index) => Ok(Some(relation.names_in(index))),
            None => unsupported(format!(
                "{subject} has no usable replica identity, so publishing it would make UPDATEs fail. {}",
                identity_advice(relation)
            )),
        }
    }

    fn key(&self, replicated: &[&Attribute]) -> Result<Key, Unfit> {
        let keyed = |names: &BTreeSet<&str>| {
            let is_named = |&column: &usize| names.contains(&*replicated[column].name);
            let positions: Vec<_> = (0..replicated.len()).filter(is_named).collect();
            let primary = self.root.primary_key().filter(|key| self.root.names_in(key) == *names);
            let constraint = primary.and_then(|index| index.primary_key);
            let is_only_in_leaves = primary.is_none() && !self.is_unique(names);
            let key = Key {
                key_constraint: constraint,
                is_only_in_leaves,
                key: RowKey::Unique(positions.clone()),
            };
            (positions.len() == names.len()).then_some(key)
        };
        let by_whole_row =
            Key { key: RowKey::WholeRow, key_constraint: None, is_only_in_leaves: false };
        let primary = self.root.primary_key().map(|index| self.root.names_in(index));
        let leaves = self.leaves().filter(|_| !self.needs_only_inserts());
        let mut identities =
            leaves.map(|leaf| self.identity(leaf)).collect::<Result<BTreeSet<_>, _>>()?;
        if identities.is_empty() && !self.needs_only_inserts() {
            identities.insert(self.identity(self.root)?);
        }
        let has_full = identities.contains(&None);
        let partial: Vec<_> = identities.into_iter().flatten().collect();
        let is_in_each_leaf = |names| self.leaves().all(|leaf| leaf.has_unique_index(names));
        match &partial[..] {
            [] => Ok(primary.as_ref().and_then(keyed).unwrap_or(by_whole_row)),
            [names] if primary.as_ref() == Some(names) || !has_full && is_in_each_leaf(names) => keyed(names).map_or_else(
                || unsupported("a column of its key is not published. Use another key, or REPLICA IDENTITY FULL"),
                Ok,
            ),
            _ => unsupported(
                "its partitions' replica identities are not one key of the whole table. Give the table a primary \
                 key and each partition REPLICA IDENTITY DEFAULT, or give each partition REPLICA IDENTITY FULL",
            ),
        }
    }

    /// Whether columns that are unique within each leaf are so over the whole table.
    fn is_unique(&self, names: &BTreeSet<&str>) -> bool {
        self.all.iter().all(|relation| relation.is_divided_by(names))
    }

    /// A new partition is published at once through its root. That is safe only if it inherits a key, or needs none.
    fn to_publish(&self) -> Vec<&'a RelationRow> {
        match self.root.primary_key() {
            _ if !self.context.publications.is_own => Vec::new(),
            None if !self.needs_only_inserts() => self.leaves().collect(),
            _ => vec![self.root],
        }
    }

    fn membership(relation: &RelationRow) -> String {
        let listing = relation.listing.as_ref().map(|listing| listing.oid.to_string());
        [listing, relation.schema_listing.clone()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("+")
    }

    /// Whether all its changes are published. A DBA's publication must be so already.
    fn check_publication(
        &self,
        to_publish: &[&RelationRow],
        via_root: bool,
    ) -> Result<bool, Unfit> {
        let name = quote_identifier(&self.context.publications.name);
        let Some(publication) = self.context.publication else { return Ok(false) };
        if !(publication.all_operations || publication.inserts && self.needs_only_inserts()) {
            return Err(Unfit::Blocked(format!(
                "the publication leaves some operations out, so the lake would drift from the source. Run: \
                 ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate');"
            )));
        }
        if publication.via_root && self.root.is_partition {
            return unsupported(
                "the publication sends its changes as its root's. Replicate the root",
            );
        }
        if self.context.publications.is_own {
            return Ok(to_publish.iter().all(|relation| relation.listing.is_some()));
        }
        let by_oid: BTreeMap<Oid, &RelationRow> = self.all.iter().map(|&r| (r.oid, r)).collect();
        let covered = |relation: &RelationRow| {
            let mut upwards =
                std::iter::successors(Some(relation), |r| by_oid.get(&r.parent).copied());
            publication.all_tables || upwards.any(|r| !Self::membership(r).is_empty())
        };
        let by_leaves = !via_root && self.leaves().next().is_some() && self.leaves().all(covered);
        if !covered(self.root) && !by_leaves {
            let table = self.root.name.to_sql();
            return unsupported(format!(
                "it is not in the publication. Run: ALTER PUBLICATION {name} ADD TABLE {table};"
            ));
        }
        let narrowed = |r: &RelationRow| {
            r.listing.as_ref().is_some_and(|l| l.has_filter || l.attnums.is_some())
        };
        if self.root.kind == 'p' && !via_root && self.all.iter().copied().any(narrowed) {
            return Err(Unfit::Blocked(
                "its partitions have row filters or column lists of their own. Put them on the root, with \
                 publish_via_partition_root"
                    .into(),
            ));
        }
        Ok(true)
    }

    /// What is still to be published, and is not the role's.
    pub(super) fn unowned(&self) -> Vec<&'a RelationRow> {
        let mut all = self.to_publish();
        all.retain(|relation| !relation.is_owned && relation.listing.is_none());
        all
    }

    /// Whether the administrator's function is about to publish it. That also lets the role read it, before any copy.
    pub(super) fn is_delegated(&self) -> bool {
        let unowned = self.unowned();
        !unowned.is_empty() && unowned.iter().all(|it| self.context.delegated.contains(&it.oid))
    }

    fn check_privileges(&self, may_select: bool) -> Result<(), Unfit> {
        let (role, table) = (quote_identifier(self.context.role), self.root.name.to_sql());
        let unowned =
            self.unowned().into_iter().find(|it| !self.context.delegated.contains(&it.oid));
        if self.root.is_of_extension
            && (unowned.is_some() || !may_select || self.context.is_planning)
        {
            return unsupported("it belongs to an extension, and the role may not publish it");
        }
        if self.context.is_planning {
            return Ok(());
        }
        if !self.root.may_use_schema && !self.is_delegated() {
            let schema = quote_identifier(&self.root.name.schema);
            let fix = format!("GRANT USAGE ON SCHEMA {schema} TO {role}");
            return forbidden("the role may not use its schema", fix);
        }
        if !may_select && !self.is_delegated() {
            return forbidden(
                "the role may not read it",
                format!("GRANT SELECT ON {table} TO {role}"),
            );
        }
        if let Some(relation) = unowned {
            let fix = format!("ALTER TABLE {} OWNER TO {role}", relation.name.to_sql());
            return forbidden("only its owner, or a member of that role, can publish it", fix);
        }
        if self.root.hides_rows {
            return Err(Unfit::Blocked(format!(
                "row-level security would hide rows from the copy. Run: ALTER ROLE {role} BYPASSRLS;"
            )));
        }
        Ok(())
    }
}
