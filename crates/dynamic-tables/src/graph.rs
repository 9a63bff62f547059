//! Which dynamic tables read which. It follows from their SQL alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waldelta_model::{DynamicTable, Shard, TableName, Target};

use crate::error::{Error, Result};
use crate::sql::{Reference, Statement};

const MOST_TABLES: usize = 1000;

pub(crate) struct Node {
    pub(crate) definition: DynamicTable,
    pub(crate) statement: Statement,
    /// The dynamic tables that it reads.
    pub(crate) parents: Vec<(Reference, Target)>,
    /// All other tables that it reads.
    pub(crate) others: Vec<Reference>,
}

impl Node {
    pub(crate) fn target(&self) -> &Target {
        &self.definition.target
    }
}

fn blame(table: &DynamicTable, error: Error) -> Error {
    match error {
        Error::Sql(message) => Error::Sql(format!("dynamic table {}: {message}", table.name)),
        other => other,
    }
}

#[derive(Default)]
pub struct Graph {
    /// Each comes after those that it reads.
    pub(crate) nodes: Vec<Arc<Node>>,
}

fn check_names(tables: &[DynamicTable]) -> Result<()> {
    let mut known = BTreeMap::new();
    for table in tables {
        if let Some(other) = known.insert(&table.target, table) {
            return Err(Error::sql(format!(
                "the dynamic tables {} and {} have the same name. Rename one",
                other.name, table.name
            )));
        }
    }
    for table in tables {
        if let Some(outer) = table.target.ancestors().find_map(|folder| known.get(&folder)) {
            return Err(Error::sql(format!(
                "dynamic table {} would lie inside {}. Rename one",
                table.name, outer.name
            )));
        }
    }
    Ok(())
}

impl Graph {
    /// Refuses SQL that does not parse, a clash of names, and a cycle.
    pub(crate) fn new(tables: &[DynamicTable]) -> Result<Self> {
        if tables.len() > MOST_TABLES {
            return Err(Error::sql(format!(
                "there are {} dynamic tables, and the limit is {MOST_TABLES}",
                tables.len()
            )));
        }
        check_names(tables)?;
        let mut waiting = Vec::new();
        for definition in tables {
            let statement =
                Statement::parse(&definition.sql).map_err(|error| blame(definition, error))?;
            let (mut parents, mut others) = (Vec::new(), Vec::new());
            for reference in statement.references.iter().cloned() {
                match reference
                    .targets()
                    .into_iter()
                    .find(|target| tables.iter().any(|table| table.target == *target))
                {
                    Some(target) => parents.push((reference, target)),
                    None => others.push(reference),
                }
            }
            waiting.push(Arc::new(Node {
                definition: definition.clone(),
                statement,
                parents,
                others,
            }));
        }
        let (mut nodes, mut placed) = (Vec::new(), BTreeSet::new());
        while !waiting.is_empty() {
            let is_ready = |node: &mut Arc<Node>| {
                node.parents.iter().all(|(_, parent)| placed.contains(parent))
            };
            let ready = Vec::from_iter(waiting.extract_if(.., is_ready));
            if ready.is_empty() {
                return Err(cycle(&waiting));
            }
            placed.extend(ready.iter().map(|node| node.target().clone()));
            nodes.extend(ready);
        }
        Ok(Self { nodes })
    }

    pub fn tables(&self) -> impl Iterator<Item = &DynamicTable> {
        self.nodes.iter().map(|node| &node.definition)
    }

    /// The table that `name` stands for: a name or a target.
    pub fn find(&self, name: &str) -> Option<&DynamicTable> {
        self.tables().find(|table| table.is_named(name))
    }

    /// These tables and all that they read, each after those that it reads.
    pub(crate) fn with_ancestors<'a>(
        &self,
        targets: impl IntoIterator<Item = &'a Target>,
    ) -> Vec<&Arc<Node>> {
        let (mut wanted, mut found) =
            (BTreeSet::from_iter(targets.into_iter().cloned()), Vec::new());
        for node in self.nodes.iter().rev() {
            if wanted.contains(node.target()) {
                wanted.extend(node.parents.iter().map(|(_, parent)| parent.clone()));
                found.push(node);
            }
        }
        found.reverse();
        found
    }

    /// The table itself, and all dynamic tables that it comes from.
    pub fn ancestors(&self, target: &Target) -> impl DoubleEndedIterator<Item = &DynamicTable> {
        self.with_ancestors([target]).into_iter().map(|node| &node.definition)
    }

    /// The paused table that keeps this one from being refreshed, which may be itself.
    pub fn paused_by(&self, target: &Target) -> Option<&DynamicTable> {
        self.ancestors(target).rfind(|table| table.options.paused)
    }

    /// The folders of other tables that these tables or their ancestors may read.
    pub fn inputs<'a>(&self, targets: impl IntoIterator<Item = &'a Target>) -> BTreeSet<Target> {
        self.with_ancestors(targets)
            .into_iter()
            .flat_map(|node| &node.others)
            .flat_map(Reference::targets)
            .collect()
    }

    /// The tables of one shard. Those that are connected stay together, under the first of their targets.
    pub fn share(&self, shard: Option<Shard>) -> Self {
        let mut leaders =
            BTreeMap::from_iter(self.nodes.iter().map(|node| (node.target(), node.target())));
        for (child, parent) in self
            .nodes
            .iter()
            .flat_map(|node| node.parents.iter().map(|(_, parent)| (node.target(), parent)))
        {
            let (one, two) = (leaders[child], leaders[parent]);
            leaders
                .values_mut()
                .filter(|leader| **leader == one.max(two))
                .for_each(|leader| *leader = one.min(two));
        }
        let name = |node: &Node| TableName {
            schema: String::new(),
            table: leaders[node.target()].to_string(),
        };
        Self {
            nodes: self
                .nodes
                .iter()
                .filter(|node| shard.is_none_or(|shard| shard.has(&name(node))))
                .cloned()
                .collect(),
        }
    }
}

/// Every one of `nodes` reads another of them.
fn cycle(nodes: &[Arc<Node>]) -> Error {
    let next = |node: &'_ Node| {
        node.parents.iter().find_map(|(reference, parent)| {
            Some((reference.clone(), nodes.iter().position(|it| it.target() == parent)?))
        })
    };
    let mut path = vec![0];
    while let Some((reference, at)) = next(&nodes[path[path.len() - 1]]) {
        if let Some(start) = path.iter().position(|&seen| seen == at) {
            let names = Vec::from_iter(
                path[start..].iter().chain([&at]).map(|&at| nodes[at].definition.name.as_str()),
            );
            let message = format!(
                "a table cannot depend on itself, and this is a cycle: {}",
                names.join(" reads ")
            );
            return blame(&nodes[path[path.len() - 1]].definition, reference.refuse(message));
        }
        path.push(at);
    }
    Error::sql("the dynamic tables form a cycle")
}
