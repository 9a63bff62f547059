//! Refreshes one dynamic table, and keeps its plan and its writers from one refresh to the next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use waldelta_model::{DynamicTable, RefreshMode, Target};
use waldelta_writer::{Destination, Position, Version};

use super::chores::{Chores, Routine};
use super::compiled::{Compiled, FIRST_SCALE, SCALE_PROPERTY, Tables, with_enough_scale};
use super::offsets::{TIME, is_in_future, offset_name};
use super::stage_table::{DAMAGED, Goal, Progress, StageTable, is_damage};
use super::upkeep::{self, Upkeep};
use super::{RefreshKind, RefreshReport};
use crate::engine::Shared;
use crate::error::{Error, Result};
use crate::full::{Effort, Moment};
use crate::graph::Node;
use crate::lake::Source;
use crate::plan::Input;

/// One refresh to do.
pub(crate) struct Job {
    pub(crate) node: Arc<Node>,
    /// Each name in the SQL, with its table and the version to read.
    pub(crate) inputs: Vec<(Vec<String>, Target, u64)>,
    /// The [`Refreshed::origins`] of the dynamic tables among those.
    pub(crate) origins: BTreeMap<String, u64>,
    pub(crate) now: i64,
    pub(crate) is_full: bool,
    pub(crate) effort: Effort,
}

#[derive(Clone)]
pub(crate) struct Refreshed {
    pub(crate) version: u64,
    pub(crate) rows: u64,
    /// The versions of all tables that it comes from, however indirectly, that are not dynamic.
    pub(crate) origins: BTreeMap<String, u64>,
    pub(crate) uses_time: bool,
    /// None if no input had changed.
    pub(crate) report: Option<RefreshReport>,
    pub(crate) files_deleted: usize,
}

struct Plan {
    /// What it was made from.
    basis: (DynamicTable, Tables, u8),
    compiled: Compiled,
    /// One for each stage.
    tables: Vec<StageTable>,
    /// The versions and the sources of the last refresh, until the cache has been filled for them.
    to_warm: Option<(Moment, BTreeMap<Input, Arc<Source>>)>,
    /// Whether the hidden tables of other plans have been deleted.
    is_swept: bool,
}

pub(crate) struct Refresher {
    shared: Arc<Shared>,
    target: Target,
    plan: Option<Plan>,
    routine: Routine,
}

impl Plan {
    fn new(shared: &Shared, node: &Node, basis: (DynamicTable, Tables, u8)) -> Result<Self> {
        let compiled = Compiled::new(&basis.0, &node.statement, &basis.1, basis.2)?;
        let mut tables = Vec::new();
        for stage in &compiled.stages[..compiled.stages.len() - 1] {
            let target = Target::try_from(format!("{}/{}", node.target(), stage.name))
                .map_err(Error::Engine)?;
            tables.push(StageTable::new(
                Source::new(Destination::new(shared.owner.clone(), &shared.hidden, &target)).into(),
            ));
        }
        tables.push(StageTable::new(shared.source(node.target())));
        Ok(Self { basis, compiled, tables, to_warm: None, is_swept: false })
    }

    /// Returns what each stage did.
    fn run(
        &mut self,
        shared: &Shared,
        job: &Job,
        mut moment: Moment,
        origins: &BTreeMap<String, u64>,
    ) -> Result<Vec<Progress>> {
        let direct = moment
            .versions
            .iter()
            .map(|(input, version)| (offset_name(input, version), version.number));
        let all_offsets = BTreeMap::from_iter(direct.chain(origins.clone()));
        let mut sources = BTreeMap::from_iter(
            job.inputs
                .iter()
                .map(|(_, target, _)| (Input::Table(target.clone()), shared.source(target))),
        );
        let (mut done, last): (Vec<Progress>, _) = (Vec::new(), self.tables.len() - 1);
        for (number, table) in self.tables.iter_mut().enumerate() {
            let (stage, shape, is_output) =
                (&self.compiled.stages[number], &self.compiled.shapes[number], number == last);
            let goal = Goal {
                shared,
                stage,
                shape,
                sources: &sources,
                moment: &moment,
                effort: &job.effort,
                offsets: if is_output { all_offsets.clone() } else { BTreeMap::new() },
                forced: job.is_full.then_some("it was asked for"),
                weighs_cost: self.basis.0.refresh == RefreshMode::Auto,
            };
            // The dynamic table's own log must say which versions it stands for.
            let must_commit = |position: &Position, own: &Progress| {
                let has_moved =
                    origins.iter().any(|(name, &version)| position.offset(name) != Some(version));
                is_output && (has_moved || done.iter().chain([own]).any(|it| it.input_changes > 0))
            };
            done.push(table.refresh(&goal, &must_commit)?);
            if !is_output {
                let head = table.head().inspect_err(|_| table.close())?;
                moment.versions.insert(Input::State(stage.name.clone()), head);
                sources.insert(Input::State(stage.name.clone()), table.source.clone());
            }
        }
        if done.iter().any(|it| it.full.is_some()) {
            self.to_warm = Some((moment, sources));
        }
        Ok(done)
    }

    /// Deletes the hidden tables of other plans, once. Returns how many files went.
    fn sweep(&mut self, shared: &Shared, is_writer: &dyn Fn() -> bool) -> Result<usize> {
        if self.is_swept || !is_writer() {
            return Ok(0);
        }
        let names = Vec::from_iter(self.compiled.stages.iter().map(|stage| stage.name.clone()));
        let deleted = upkeep::sweep(shared, &self.basis.0.target, &names)?;
        self.is_swept = true;
        Ok(deleted)
    }
}

fn report(done: &[Progress], started: Instant, effort: &Effort) -> Option<RefreshReport> {
    let (changes, rows_changed) =
        (done.iter().map(|it| it.input_changes).max()?, done.last()?.rows_changed);
    let (kind, reason) = match done.iter().find_map(|it| it.full.clone()) {
        Some(reason) => (RefreshKind::Full, reason),
        None if changes > 0 => (RefreshKind::Incremental, "its inputs changed little".into()),
        None if rows_changed > 0 => (RefreshKind::Incremental, "time passed".into()),
        None => return None,
    };
    Some(RefreshReport {
        kind,
        reason,
        seconds: started.elapsed().as_secs_f64(),
        rows_read: effort.rows_read.load(Relaxed),
        rows_changed,
    })
}

impl Refresher {
    pub(crate) fn new(shared: Arc<Shared>, target: Target) -> Self {
        Self { shared, target, plan: None, routine: Routine::default() }
    }

    /// The scale that the table has needed so far, and a time that is not before its last refresh.
    fn resume(&mut self, now: i64) -> Result<(u8, i64)> {
        let not_before = |last: Option<u64>| {
            now.max(last.filter(|&last| !is_in_future(last)).unwrap_or(0) as i64)
        };
        if let Some(plan) = &mut self.plan
            && let Some(writer) = plan.tables.last_mut().and_then(StageTable::writer)
        {
            return Ok((plan.basis.2, not_before(writer.position().offset(TIME))));
        }
        let head: Option<Arc<Version>> =
            self.shared.source(&self.target).version(None).unwrap_or_default();
        let scale = head.as_ref().and_then(|head| head.property(SCALE_PROPERTY)?.parse().ok());
        let offsets = head.map(|head| head.offsets_at(head.number)).transpose()?.flatten();
        Ok((scale.unwrap_or(FIRST_SCALE), not_before(offsets.and_then(|it| it.get(TIME).copied()))))
    }

    /// Call on a blocking thread.
    pub(crate) fn refresh(&mut self, job: &Job) -> Result<Refreshed> {
        let (started, shared) = (Instant::now(), self.shared.clone());
        let (mut scale, now) = self.resume(job.now)?;
        let (mut moment, mut tables, mut origins) =
            (Moment { now, ..Moment::default() }, Tables::new(), job.origins.clone());
        for (name, target, number) in &job.inputs {
            let gone = || {
                Error::Waiting(format!(
                    "version {number} of {target} is gone, and there is no newer cut yet"
                ))
            };
            let (input, version) = (
                Input::Table(target.clone()),
                shared.source(target).version(Some(*number))?.ok_or_else(gone)?,
            );
            tables.insert(name.clone(), shared.catalog.describe(target, &version)?);
            if job.node.parents.iter().all(|(_, parent)| parent != target) {
                origins.insert(offset_name(&input, &version), *number);
            }
            moment.versions.insert(input, version);
        }
        let (done, head, uses_time) = with_enough_scale(&mut scale, |scale| {
            let basis = (job.node.definition.clone(), tables.clone(), scale);
            let plan = match self.plan.take().filter(|plan| plan.basis == basis) {
                Some(plan) => plan,
                None => Plan::new(&shared, &job.node, basis)?,
            };
            let plan = self.plan.insert(plan);
            let done = match plan.run(&shared, job, moment.clone(), &origins) {
                // A stage that was built again and still meets damage may be reading it in a hidden table.
                Err(error) if is_damage(&error) && plan.tables.len() > 1 => {
                    plan.tables.iter_mut().rev().skip(1).for_each(|table| table.condemn(DAMAGED));
                    plan.run(&shared, job, moment.clone(), &origins)
                }
                result => result,
            }?;
            let head = plan.tables.last_mut().and_then(|table| table.writer()?.head());
            Ok((done, head.ok_or(Error::Interrupted)?, plan.compiled.uses_time()))
        })?;
        let report = report(&done, started, &job.effort);
        Ok(Refreshed {
            version: head.version,
            rows: head.rows,
            origins,
            uses_time,
            report,
            files_deleted: 0,
        })
    }

    /// Compacts and vacuums the tables of the last refresh, while no chores run. `is_writer` says whether this
    /// process still has the lease.
    pub(crate) fn maintain(
        &mut self,
        upkeep: Upkeep,
        effort: &Effort,
        is_writer: &dyn Fn() -> bool,
        refreshed: &mut Refreshed,
    ) -> Result<()> {
        let (Some(plan), purges) = (&mut self.plan, upkeep == Upkeep::Purge) else { return Ok(()) };
        for table in &mut plan.tables {
            refreshed.files_deleted += upkeep::maintain(table, purges, effort, is_writer)
                .inspect_err(|_| table.close())?;
            refreshed.version = table
                .writer()
                .and_then(|writer| writer.head())
                .map_or(refreshed.version, |head| head.version);
        }
        refreshed.files_deleted += plan.sweep(&self.shared, is_writer)?;
        if purges {
            plan.to_warm = None;
            self.shared.cache.clear()?;
        }
        Ok(())
    }

    /// Finishes the chores that have ended, and returns those that are due, unless some are still running.
    pub(crate) fn plan_chores(&mut self, is_writer: &dyn Fn() -> bool) -> Result<Option<Chores>> {
        self.finish_chores(false)?;
        let Some(plan) = self.plan.as_mut().filter(|_| !self.routine.is_running()) else {
            return Ok(None);
        };
        plan.sweep(&self.shared, is_writer)?;
        self.routine.plan(&mut plan.tables, self.shared.owner.retention)
    }

    /// As [`Routine::finish`].
    pub(crate) fn finish_chores(&mut self, waits: bool) -> Result<()> {
        self.routine.finish(self.plan.as_mut().map_or(&mut [], |plan| &mut plan.tables), waits)
    }

    /// After a full refresh, fills the cache so that the next change need not wait for that.
    pub(crate) fn warm(&mut self, effort: &Effort) -> Result<()> {
        let Some(plan) = &mut self.plan else { return Ok(()) };
        let Some((moment, sources)) = plan.to_warm.take() else { return Ok(()) };
        for ((table, stage), shape) in
            plan.tables.iter().zip(&plan.compiled.stages).zip(&plan.compiled.shapes)
        {
            let (shared, offsets) = (&*self.shared, BTreeMap::new());
            table.warm(&Goal {
                shared,
                stage,
                shape,
                sources: &sources,
                moment: &moment,
                effort,
                offsets,
                forced: None,
                weighs_cost: false,
            })?;
        }
        Ok(())
    }
}
