//! Puts tables into rounds: those that are due, and those that a request names.

use std::collections::BTreeMap;
use std::sync::Arc;

use waldelta_model::Target;
use waldelta_state::Cut;

use super::cuts::{Cuts, age};
use super::inputs::{Inputs, Located};
use super::jobs::{Jobs, Order};
use super::requests::Open;
use super::tracker::{Origins, Tracker};
use super::{Condition, Request};
use crate::error::{Error, Result};
use crate::graph::{Graph, Node};
use crate::refresh::Upkeep;
use crate::sql::Reference;

/// One turn's view of the scheduler's parts.
pub(super) struct Rounds<'a> {
    /// This shard's tables.
    pub(super) graph: &'a Graph,
    pub(super) inputs: &'a Inputs,
    pub(super) cuts: &'a Cuts,
    pub(super) trackers: &'a mut BTreeMap<Target, Tracker>,
    pub(super) jobs: &'a mut Jobs,
    pub(super) now: i64,
}

fn version_of(input: &Located, cut: Option<&Arc<Cut>>) -> Option<u64> {
    match input {
        Located::Own(target) => cut?.versions.get(target).copied(),
        Located::Foreign(_, version) => Some(*version),
    }
}

fn own<'a>(leaves: &[&'a Located]) -> Vec<&'a Target> {
    leaves.iter().filter(|it| matches!(it, Located::Own(_))).map(|it| it.target()).collect()
}

impl<'a> Rounds<'a> {
    /// All tables that these come from, other than dynamic ones.
    fn leaves<'t>(
        &self,
        targets: impl IntoIterator<Item = &'t Target>,
    ) -> Result<Vec<&'a Located>> {
        let nodes = self.graph.with_ancestors(targets).into_iter();
        nodes.flat_map(|node| &node.others).map(|reference| self.inputs.get(reference)).collect()
    }

    fn origins(&self, target: &Target, cut: Option<&Arc<Cut>>) -> Option<Origins> {
        self.leaves([target])
            .ok()?
            .into_iter()
            .map(|it| Some((it.target().clone(), version_of(it, cut)?)))
            .collect()
    }

    /// Whether no table would have to go back to an older cut than it has had.
    fn is_late_enough<'t>(
        &self,
        targets: impl IntoIterator<Item = &'t Target>,
        cut: Option<&Arc<Cut>>,
    ) -> bool {
        let nodes = self.graph.with_ancestors(targets);
        cut.is_none_or(|cut| nodes.iter().all(|node| self.trackers[node.target()].cut <= age(cut)))
    }

    fn order(
        &self,
        node: &Arc<Node>,
        cut: Option<&Arc<Cut>>,
        request: Option<&Request>,
    ) -> Option<Order> {
        let input = |reference: &Reference| {
            let located = self.inputs.get(reference).ok()?;
            Some((reference.parts.clone(), located.target().clone(), version_of(located, cut)?))
        };
        let request = request
            .filter(|request| request.tables.iter().any(|table| table.target == *node.target()));
        Some(Order {
            node: node.clone(),
            inputs: node.others.iter().map(input).collect::<Option<_>>()?,
            origins: self.origins(node.target(), cut)?,
            now: self.now,
            is_full: request.is_some_and(|request| request.is_full),
            upkeep: request.map_or(Upkeep::Routine, |request| request.upkeep),
        })
    }

    /// The cut must have all that the tables come from.
    fn start(&mut self, targets: &[Target], cut: Option<&Arc<Cut>>, request: Option<&Request>) {
        for node in self.graph.with_ancestors(targets) {
            let (order, has_job) =
                (self.order(node, cut, request), self.jobs.last(node.target()).is_some());
            let (Some(order), Some(tracker)) = (order, self.trackers.get_mut(node.target())) else {
                continue;
            };
            // An ancestor's last result serves again if it was for the same inputs.
            if request.is_none()
                && has_job
                && !targets.contains(node.target())
                && tracker.is_settled_at(&order.origins)
            {
                continue;
            }
            tracker.note_start(
                order.origins.clone(),
                cut.filter(|_| !order.origins.is_empty()).map(|cut| age(cut)),
                self.now,
            );
            self.jobs.push(order);
        }
    }

    /// The newest cut that a table can use, which is None if it needs none. The error says why it has none.
    fn cut_for(&self, target: &Target) -> Result<Option<&'a Arc<Cut>>, Option<Condition>> {
        if let Some(paused) = self.graph.paused_by(target) {
            return Err((paused.target != *target).then(|| {
                Condition::Waiting(format!("it reads {}, which is paused", paused.name))
            }));
        }
        let own = own(&self.leaves([target]).map_err(|error| match error {
            Error::Waiting(reason) => Condition::Waiting(reason),
            _ => Condition::Failed(error.to_string()),
        })?);
        let missing = own
            .iter()
            .filter(|input| self.cuts.newest().is_none_or(|cut| !cut.versions.contains_key(input)));
        match (
            missing.filter_map(|input| self.inputs.hindrance(input)).next(),
            self.cuts.newest_with(&own),
        ) {
            _ if own.is_empty() => Ok(None),
            (None, Some(cut)) => Ok(Some(cut)),
            (hindrance, _) => Err(hindrance),
        }
    }

    /// Starts the tables that are due. Returns when the next one will be.
    pub(super) fn start_due(&mut self) -> Option<i64> {
        let (mut due, mut next) = (BTreeMap::<_, (_, Vec<Target>)>::new(), None::<i64>);
        let mut outrun = Vec::new();
        for target in self.graph.nodes.iter().map(|node| node.target()) {
            let cut = self.cut_for(target);
            let origins = cut.as_ref().ok().and_then(|&cut| self.origins(target, cut));
            let is_usable = cut.as_ref().is_ok_and(|&cut| self.is_late_enough([target], cut));
            let Some(tracker) = self.trackers.get_mut(target) else { continue };
            match (cut, origins) {
                (Ok(cut), Some(origins)) => {
                    tracker.note_inputs(&origins, self.now);
                    match tracker.due(&origins) {
                        Some(time) if time <= self.now && !is_usable => {
                            outrun.extend(tracker.note_outrun(self.now).then_some(target))
                        }
                        Some(time) if time <= self.now => due
                            .entry(cut.map(|cut| age(cut)))
                            .or_insert((cut, Vec::new()))
                            .1
                            .push(target.clone()),
                        time => next = next.into_iter().chain(time).min(),
                    }
                }
                (Err(Some(hindrance)), _) => tracker.note_hindrance(hindrance),
                _ => {}
            }
        }
        // Ancestors that kept running ahead of a slow input would starve the table that reads both.
        let held = self.graph.with_ancestors(outrun);
        let is_held = |node: &Arc<Node>| held.iter().any(|it| it.target() == node.target());
        for (cut, mut targets) in due.into_values() {
            targets.retain(|target| !self.graph.with_ancestors([target]).into_iter().any(is_held));
            self.start(&targets, cut, None);
        }
        next
    }

    /// Why a request cannot have this table. The flag says whether that may pass.
    fn refusal(&self, target: &Target, cut: Option<&Arc<Cut>>) -> Option<(String, bool)> {
        if let Some(paused) = self.graph.paused_by(target) {
            return Some((format!("{} is paused", paused.name), false));
        }
        let leaves = match self.leaves([target]) {
            Ok(leaves) => leaves,
            Err(error) => {
                return Some((
                    error.to_string(),
                    error.may_pass() && !matches!(error, Error::Waiting(_)),
                ));
            }
        };
        let missing = leaves.into_iter().find(|input| version_of(input, cut).is_none())?.target();
        Some(match self.inputs.hindrance(missing) {
            Some(Condition::Waiting(reason) | Condition::Failed(reason)) => (reason, false),
            _ => (format!("its input {missing} is not in the cut"), false),
        })
    }

    /// `all` has the tables of every shard.
    pub(super) fn start_request(&mut self, open: &mut Open, all: &Graph) {
        let (asked, mut targets) = (open.request.cut.clone().map(Arc::new), Vec::new());
        open.answer.tables.clear();
        for table in open.request.tables.clone() {
            let refusal = match self.trackers.contains_key(&table.target) {
                _ if !all.tables().any(|known| known.is_same_table(&table)) => Some((
                    "the running service has another definition of it, or none. Send it SIGHUP"
                        .into(),
                    false,
                )),
                true => self.refusal(&table.target, asked.as_ref()),
                false => continue,
            };
            match refusal {
                Some((_, true)) if open.bears_fault() => return,
                Some((reason, _)) => drop(open.answer.tables.insert(table.target, Err(reason))),
                None => targets.push(table.target),
            }
        }
        let own = own(&self.leaves(&targets).unwrap_or_default());
        let is_first_try = open.answer.cut.is_none();
        let newest = self.cuts.newest_with(&own).filter(|_| !own.is_empty());
        let cut = if is_first_try && self.is_late_enough(&targets, asked.as_ref()) {
            asked.as_ref()
        } else {
            newest
        };
        if !self.is_late_enough(&targets, cut) || cut.is_none() && !own.is_empty() {
            if open.bears_fault() {
                return;
            }
            let reason = "no cut has all its inputs and is as new as the tables that it reads";
            open.answer.tables.extend(targets.drain(..).map(|target| (target, Err(reason.into()))));
        }
        self.start(&targets, cut, Some(&open.request));
        open.answer.cut = cut.map(|cut| (**cut).clone());
        open.jobs = Some(
            targets
                .into_iter()
                .filter_map(|target| Some((target.clone(), self.jobs.last(&target)?)))
                .collect(),
        );
    }
}
