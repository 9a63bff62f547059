//! The rows to delete from a stage's table and to insert into it, by each [`Method`].

use std::collections::BTreeMap;
use std::sync::Arc;

use waldelta_writer::Step;

use super::accumulate;
use super::evaluator::Evaluator;
use super::probe::Probe;
use super::rows::{NEW, OLD, Rows};
use super::tables::{Budget, Tables};
use crate::error::{Error, Result};
use crate::full::{Executor, GIVEN, Joins, Moment, Request};
use crate::lake::Cache;
use crate::plan::{Input, Method, Rel, Scan, Stage};
use crate::values::Var;

/// What an incremental refresh of one stage goes by.
pub(crate) struct Work<'a> {
    pub(crate) stage: &'a Stage,
    /// The inputs' new versions, and the stage's own table as `Input::State` of its name.
    pub(crate) moment: &'a Moment,
    /// The time of the last refresh.
    pub(crate) then: i64,
    pub(crate) steps: &'a BTreeMap<Input, Arc<Step>>,
    pub(crate) cache: &'a Cache,
    pub(crate) executor: &'a Executor,
    pub(crate) budget: &'a Budget<'a>,
}

impl<'a> Work<'a> {
    fn evaluator(&self, is_warming: bool) -> Evaluator<'a> {
        let Self { moment, steps, cache, budget, then, .. } = *self;
        Evaluator {
            tables: Tables { moment, steps, cache, budget, known: Default::default(), is_warming },
            then,
        }
    }

    /// The stored columns, each once.
    fn own_scan(&self) -> Rel {
        let mut columns = self.stage.columns.clone();
        columns.sort_by_key(|(_, var)| var.id);
        columns.dedup_by_key(|(_, var)| var.id);
        Rel::Scan(Scan { input: Input::State(self.stage.name.clone()), columns })
    }

    /// The stored rows whose `own` columns have the values that `vars` have in `changes`.
    fn stored(
        &self,
        evaluator: &Evaluator<'_>,
        own: &[Var],
        changes: &Rows,
        vars: &[Var],
    ) -> Result<Rows> {
        let found =
            evaluator.find(&self.own_scan(), &Probe::of_columns(own, &changes.batch, vars)?)?;
        found.with_keys(own, &changes.batch, vars)?.retag(|_, _| OLD)
    }

    /// The stage's result for these rows of its base.
    fn compute(&self, rows: Rows) -> Result<Vec<Rows>> {
        let rel = self.stage.with_base(Rel::WorkTable(GIVEN.into(), self.stage.base().columns()));
        let request = Request {
            rel: &rel,
            order: &[],
            moment: self.moment,
            joins: Joins::Hashed,
            given: Some(rows.batch),
        };
        self.executor
            .run(request, self.budget.effort)?
            .map(|batch| Ok(Rows::tagged(batch?, NEW)))
            .collect()
    }

    fn keys(&self) -> (Vec<Var>, Vec<Var>) {
        match (&self.stage.method, &self.stage.rel) {
            (Method::ByKey(keys), _) => keys.iter().cloned().unzip(),
            (Method::Accumulate, Rel::Aggregate(aggregate)) => {
                (aggregate.keys.clone(), aggregate.keys.clone())
            }
            _ => Default::default(),
        }
    }
}

pub(crate) fn changes_of(work: &Work<'_>) -> Result<Rows> {
    let (evaluator, stage, columns) =
        (work.evaluator(false), work.stage, work.own_scan().columns());
    match stage.method {
        Method::Full(reason) => return Err(Error::TooCostly(reason.into())),
        Method::Changes => return evaluator.changes(&stage.rel)?.cancel(&columns),
        _ => {}
    }
    let (base, (keys, own_keys)) = (stage.base(), work.keys());
    let mut changes = evaluator.changes(base)?;
    if stage.method != Method::Accumulate {
        changes = changes.cancel(&base.columns())?;
    }
    if changes.is_empty() {
        return Ok(Rows::none(&columns));
    }
    let stored = work.stored(&evaluator, &own_keys, &changes, &keys)?;
    let current = |probe: Probe| evaluator.find(base, &probe)?.retag(|_, tag| tag & NEW);
    let mut parts = match (&stage.method, &stage.rel) {
        (Method::Accumulate, Rel::Aggregate(aggregate)) => {
            vec![Rows::tagged(
                accumulate::new_rows(&evaluator, aggregate, &changes, &stored.batch)?,
                NEW,
            )]
        }
        (Method::Top, Rel::Limit(limit)) => {
            let is_intact = limit.skip == 0
                && changes.only(OLD)?.with_keys(&columns, &stored.batch, &columns)?.is_empty();
            work.compute(match is_intact {
                true => Rows::concat(&columns, vec![stored.clone(), changes.only(NEW)?])?,
                false => current(Probe::All)?,
            })?
        }
        _ => {
            work.compute(current(Probe::of_columns(&keys, &changes.batch, &keys)?)?.with_keys(
                &keys,
                &changes.batch,
                &keys,
            )?)?
        }
    };
    parts.push(stored);
    Rows::concat(&columns, parts)?.cancel(&columns)
}

/// Fills the cache with the columns and indexes that later refreshes can need.
pub(crate) fn warm(work: &Work<'_>) -> Result<()> {
    let (evaluator, (keys, own_keys)) = (work.evaluator(true), work.keys());
    let base =
        if work.stage.method == Method::Changes { &work.stage.rel } else { work.stage.base() };
    let changes = evaluator.changes(base)?;
    if matches!(work.stage.method, Method::ByKey(_)) {
        evaluator.find(base, &Probe::of_columns(&keys, &changes.batch, &keys)?)?;
    }
    if !keys.is_empty() {
        work.stored(&evaluator, &own_keys, &changes, &keys)?;
    }
    Ok(())
}
