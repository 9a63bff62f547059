//! Plans every dynamic table without running it, for `explain`, for `check` and before a start.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use waldelta_model::{Semantics, TableDef, TableSchema, Target};
use waldelta_writer::check_ownership;

use crate::engine::{Engine, Shared};
use crate::error::{Error, Result};
use crate::graph::{Graph, Node};
use crate::lake;
use crate::plan::{self, Method};
use crate::refresh::{Compiled, FIRST_SCALE, RefreshKind, SCALE_PROPERTY, Tables};
use crate::service::locate;
use crate::sql::{Reference, Table};

/// The replicated tables as the source now has them, which the lake may not yet.
pub type Upcoming = BTreeMap<Target, (Arc<TableSchema>, TableDef, Semantics)>;

#[derive(Serialize)]
pub struct Explanation {
    /// The tables that it reads.
    pub inputs: Vec<Target>,
    pub refresh: RefreshKind,
    /// What forces a full refresh.
    pub reason: Option<String>,
    /// Each column's name and type.
    pub columns: Vec<(String, String)>,
    pub plan: Vec<String>,
    /// Whether the lake has it under another plan.
    pub is_rebuilt: bool,
}

fn input(shared: &Shared, reference: &Reference, upcoming: &Upcoming) -> Result<Table> {
    if let Some((target, (schema, definition, semantics))) =
        reference.targets().iter().find_map(|target| upcoming.get_key_value(target))
    {
        let mut columns =
            Vec::from_iter(schema.columns.iter().cloned().chain(schema.derived_columns()));
        // A table that retains rows also has the columns that its source has lost.
        if let Some(stored) =
            shared.source(target).version(None).ok().flatten().filter(|_| schema.mode.retains())
        {
            let lost = stored
                .columns()?
                .into_iter()
                .filter(|old| columns.iter().all(|new| new.name != old.name));
            columns.extend(Vec::from_iter(lost));
        }
        return Ok(lake::describe(target, &columns, schema.mode, Some(definition), semantics));
    }
    let located = locate(shared, super::checkpoint(shared)?.as_deref(), reference)?
        .ok_or_else(|| reference.not_found())?;
    let version = shared.source(located.target()).version(None)?;
    super::describe(
        shared,
        located.target(),
        &*version.ok_or_else(|| {
            Error::Waiting(format!("{} has not been copied yet", located.target()))
        })?,
    )
}

fn explain(
    shared: &Shared,
    node: &Node,
    upcoming: &Upcoming,
    planned: &mut BTreeMap<Target, Table>,
) -> Result<Explanation> {
    let target = node.target();
    let clashes = |other: &&Target| {
        *other == target
            || other.ancestors().any(|it| it == *target)
            || target.ancestors().any(|it| it == **other)
    };
    if let Some(other) = upcoming.keys().find(clashes) {
        return Err(Error::sql(format!(
            "its folder clashes with that of the replicated table {other}. Rename it"
        )));
    }
    let source = shared.source(target);
    check_ownership(&source.destination).map_err(|error| match error {
        waldelta_writer::WriterError::ForeignFolder { location } => {
            Error::sql(format!("{location} holds a table or files that are not this dynamic table's. Move them away, or rename it"))
        }
        other => other.into(),
    })?;
    let mut tables = Tables::new();
    for (reference, parent) in &node.parents {
        tables.insert(
            reference.parts.clone(),
            planned.get(parent).cloned().ok_or_else(|| Error::InputFailed(parent.to_string()))?,
        );
    }
    for reference in &node.others {
        tables.insert(reference.parts.clone(), input(shared, reference, upcoming)?);
    }
    let head = source.version(None).unwrap_or_default();
    let scale = head
        .as_ref()
        .and_then(|head| head.property(SCALE_PROPERTY)?.parse().ok())
        .unwrap_or(FIRST_SCALE);
    let compiled = Compiled::new(&node.definition, &node.statement, &tables, scale)?;
    let table = planned.entry(target.clone()).or_insert(compiled.as_table(&node.definition));
    let reason = compiled.stages.iter().find_map(|stage| {
        if let Method::Full(reason) = stage.method { Some(reason.to_owned()) } else { None }
    });
    let mut inputs = Vec::from_iter(tables.into_values().map(|table| table.target));
    inputs.sort();
    inputs.dedup();
    Ok(Explanation {
        inputs,
        refresh: if reason.is_some() { RefreshKind::Full } else { RefreshKind::Incremental },
        reason,
        columns: table
            .columns
            .iter()
            .map(|column| (column.name.clone(), column.ty.to_string()))
            .collect(),
        plan: plan::describe(&compiled.stages),
        is_rebuilt: head.is_some_and(|head| !compiled.has_made(&head)),
    })
}

impl Engine {
    /// One result for each of the graph's tables, in its order.
    pub async fn explain(
        &self,
        graph: Arc<Graph>,
        upcoming: Upcoming,
    ) -> Result<Vec<Result<Explanation>>> {
        self.blocking(move |shared| {
            let mut planned = BTreeMap::new();
            Ok(graph
                .nodes
                .iter()
                .map(|node| explain(shared, node, &upcoming, &mut planned))
                .collect())
        })
        .await
    }
}
