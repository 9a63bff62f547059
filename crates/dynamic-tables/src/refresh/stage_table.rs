//! One stage's Delta table, and its refresh: incremental if that is possible and cheap, and else full.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use tokio_util::sync::{CancellationToken, DropGuard};
use waldelta_model::{ColumnType, Stamp};
use waldelta_writer::{ArrowChanges, Operation, Position, Step, TableWriter, Version, WriterError};

use super::compiled::Shape;
use super::offsets::{
    FORMER_INPUTS_PROPERTY, TIME, check_offset, is_in_future, offset_name, tables_ever_read,
    target_of,
};
use crate::engine::Shared;
use crate::error::{Error, Result};
use crate::full::{Effort, Joins, Moment, Request};
use crate::incremental::{self, Budget, NEW, OLD, Work};
use crate::lake::{Source, store};
use crate::plan::{Input, Method, Stage};
use crate::values::Batch;

/// What a refresh of one stage is to reach.
pub(super) struct Goal<'a> {
    pub(super) shared: &'a Shared,
    pub(super) stage: &'a Stage,
    pub(super) shape: &'a Shape,
    pub(super) sources: &'a BTreeMap<Input, Arc<Source>>,
    pub(super) moment: &'a Moment,
    pub(super) effort: &'a Effort,
    /// Offsets to record besides those of its inputs.
    pub(super) offsets: BTreeMap<String, u64>,
    /// Why it must be full.
    pub(super) forced: Option<&'static str>,
    pub(super) weighs_cost: bool,
}

impl Goal<'_> {
    fn inputs(&self) -> Result<BTreeMap<Input, Arc<Version>>> {
        self.stage
            .rel
            .scans()
            .map(|scan| Ok((scan.input.clone(), self.moment.version(&scan.input)?.clone())))
            .collect()
    }

    /// All that its commit is to record.
    fn all_offsets(&self) -> Result<BTreeMap<String, u64>> {
        let mut offsets = self.offsets.clone();
        for (input, version) in self.inputs()? {
            offsets
                .extend([(offset_name(&input, &version), version.number), check_offset(&version)]);
        }
        offsets.insert(TIME.into(), self.moment.now as u64);
        Ok(offsets)
    }

    /// Why no later refresh will get past this position, if that is so. Else it is only ahead of this one.
    fn voids(&self, position: &Position) -> Result<Option<&'static str>> {
        const WENT_BACK: Option<&str> = Some("an input has lost its newest commits");
        if position.offset(TIME).is_some_and(is_in_future) {
            return Ok(Some("its last refresh lies in the future"));
        }
        let mut sources = BTreeMap::new();
        for (input, version) in self.inputs()? {
            let (name, (check, own)) = (offset_name(&input, &version), check_offset(&version));
            if position.offset(&name) == Some(version.number) && position.offset(&check) > Some(own)
            {
                return Ok(WENT_BACK);
            }
            sources.insert(name, self.sources[&input].clone());
        }
        for (name, offset) in self.all_offsets()? {
            let Some(recorded) = position.offset(&name).filter(|&it| it > offset) else { continue };
            let source =
                sources.remove(&name).or_else(|| Some(self.shared.source(&target_of(&name)?)));
            if let Some(source) = source
                && source.version(None)?.is_some_and(|head| head.number < recorded)
            {
                return Ok(WENT_BACK);
            }
        }
        Ok(None)
    }

    fn stored(&self, batch: &Batch) -> Result<RecordBatch> {
        let mut columns = Vec::new();
        for ((name, var), column) in self.stage.columns.iter().zip(&self.shape.schema.columns) {
            let array = store(batch.column(var.id)?, &var.ty)?;
            if column.column_type == ColumnType::NonEmptyString
                && array.as_string::<i32>().iter().any(|text| text == Some(""))
            {
                return Err(Error::data(format!(
                    "the partition column {name:?} has an empty text, which Delta reads as NULL. Use nullif(…, '')"
                )));
            }
            columns.push((name, array, true));
        }
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    }
}

/// What a refresh of one stage did.
#[derive(Default)]
pub(super) struct Progress {
    /// Why it was full.
    pub(super) full: Option<String>,
    pub(super) input_changes: u64,
    pub(super) rows_changed: u64,
}

struct Open {
    writer: TableWriter,
    /// The inputs that the table's rows stand for, or why a full refresh is needed. They can be newer than
    /// those in its last commit, since a refresh that changes nothing need not commit.
    seen: Result<Moment, &'static str>,
    /// Ends the chores that were planned from this writer.
    closing: DropGuard,
}

impl Open {
    fn new(writer: TableWriter, seen: Result<Moment, &'static str>) -> Self {
        Self { writer, seen, closing: CancellationToken::new().drop_guard() }
    }
}

pub(super) struct StageTable {
    pub(super) source: Arc<Source>,
    /// None until it is needed, and after any failure.
    open: Option<Open>,
    /// Why nothing of the stored table may be built on.
    condemned: Option<&'static str>,
}

pub(super) const DAMAGED: &str = "its files were damaged";

pub(super) fn is_damage(error: &Error) -> bool {
    matches!(error, Error::Writer(error) if matches!(**error, WriterError::Damaged { .. } | WriterError::Altered { .. }))
}

impl StageTable {
    pub(super) fn new(source: Arc<Source>) -> Self {
        Self { source, open: None, condemned: None }
    }

    pub(super) fn close(&mut self) {
        self.open = None;
    }

    /// Has the next refresh build the table again.
    pub(super) fn condemn(&mut self, reason: &'static str) {
        (self.open, self.condemned) = (None, Some(reason));
    }

    pub(super) fn writer(&mut self) -> Option<&mut TableWriter> {
        self.open.as_mut().map(|open| &mut open.writer).filter(|writer| writer.is_clean())
    }

    /// Is cancelled when the present writer is given up.
    pub(super) fn closed(&self) -> Option<CancellationToken> {
        self.open.as_ref().map(|open| open.closing.token().clone())
    }

    /// The newest version that this process has written or found.
    pub(super) fn head(&self) -> Result<Arc<Version>> {
        let number =
            self.open.as_ref().and_then(|open| open.writer.head()).map(|head| head.version);
        self.source
            .version(number)?
            .ok_or_else(|| Error::Waiting("its Delta log has just been deleted".into()))
    }

    fn load(&self, goal: &Goal<'_>) -> Result<Open> {
        let (destination, schema) = (&self.source.destination, goal.shape.schema.clone());
        let head = self.source.version(None);
        let reason = match head.clone() {
            _ if let Some(reason) = self.condemned => reason,
            Err(error) if is_damage(&error) => DAMAGED,
            Err(error) => return Err(error),
            Ok(None) => "nothing has been built from this SQL yet",
            Ok(Some(head)) if !goal.shape.fits(&head) => {
                "its SQL, its options or its inputs' columns changed"
            }
            Ok(Some(head)) => {
                let writer = TableWriter::resume(destination, schema, head.number)?;
                // A newer commit may be of another plan.
                if writer.head().is_some_and(|own| own.version != head.number) {
                    return Err(Error::Waiting("another process has just written to it".into()));
                }
                let seen = match head.offsets_at(head.number)? {
                    Some(_) => Self::recorded(writer.position(), goal)?.ok_or(
                        "an input was deleted and created again, or its old version is gone",
                    ),
                    None => Err("another engine changed its rows"),
                };
                return Ok(Open::new(writer, seen));
            }
        };
        let mut writer = TableWriter::open_for_copy(destination, schema, None, String::new())?;
        if goal.voids(writer.position())?.is_some() {
            writer.forget_position();
        }
        for (name, value) in &goal.shape.properties {
            writer.set_property(name, value.clone());
        }
        if let Ok(Some(head)) = head {
            let former = tables_ever_read(&head)?;
            writer.set_property(FORMER_INPUTS_PROPERTY, serde_json::json!(former).to_string());
        }
        Ok(Open::new(writer, Err(reason)))
    }

    fn recorded(position: &Position, goal: &Goal<'_>) -> Result<Option<Moment>> {
        let mut moment =
            Moment { now: position.offset(TIME).unwrap_or(0) as i64, ..Moment::default() };
        for (input, version) in goal.inputs()? {
            let Some(number) = position.offset(&offset_name(&input, &version)) else {
                return Ok(None);
            };
            let Ok(Some(old)) = goal.sources[&input].version(Some(number)) else { return Ok(None) };
            let (check, own) = check_offset(&old);
            if position.offset(&check) != Some(own) {
                return Ok(None);
            }
            moment.versions.insert(input, old);
        }
        Ok(Some(moment))
    }

    fn steps(seen: &Moment, goal: &Goal<'_>) -> Result<BTreeMap<Input, Arc<Step>>> {
        let step = |(input, version): (Input, Arc<Version>)| match goal.sources[&input]
            .step(seen.version(&input)?, &version)?
        {
            Some(step) if !step.is_rebuilt => Ok((input, step)),
            Some(_) => Err(Error::TooCostly("an input was rebuilt".into())),
            None => Err(Error::TooCostly(
                "an input was deleted and created again, \
                 or its old version is gone or too far back"
                    .into(),
            )),
        };
        goal.inputs()?.into_iter().map(step).collect()
    }

    fn with_work<T>(
        &self,
        goal: &Goal<'_>,
        then: i64,
        steps: &BTreeMap<Input, Arc<Step>>,
        run: impl FnOnce(&Work<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut moment = Moment { versions: goal.inputs()?, now: goal.moment.now };
        let rows = moment.versions.values().map(|version| version.rows()).sum();
        if goal.stage.method != Method::Changes {
            moment.versions.insert(Input::State(goal.stage.name.clone()), self.head()?);
        }
        let (cache, executor) = (&goal.shared.cache, &goal.shared.executor);
        let budget = Budget::new(goal.weighs_cost.then_some(rows), executor.reserve(), goal.effort);
        run(&Work {
            stage: goal.stage,
            moment: &moment,
            then,
            steps,
            cache,
            executor,
            budget: &budget,
        })
    }

    pub(super) fn warm(&self, goal: &Goal<'_>) -> Result<()> {
        match goal.stage.method {
            Method::Full(_) => Ok(()),
            _ => self.with_work(goal, goal.moment.now, &BTreeMap::new(), incremental::warm),
        }
    }

    fn open(&mut self, goal: &Goal<'_>) -> Result<&mut Open> {
        let open = match self.open.take().filter(|open| !open.writer.is_abandoned()) {
            Some(open) => open,
            None => self.load(goal)?,
        };
        Ok(self.open.insert(open))
    }

    fn incrementally(&mut self, goal: &Goal<'_>, progress: &mut Progress) -> Result<()> {
        let seen =
            self.open(goal)?.seen.clone().map_err(|reason| Error::TooCostly(reason.into()))?;
        if let Some(reason) = goal.forced {
            return Err(Error::TooCostly(reason.into()));
        }
        let steps = Self::steps(&seen, goal)?;
        progress.input_changes = steps
            .values()
            .flat_map(|step| &step.changes)
            .map(|it| it.inserted.len() + it.deleted.len())
            .sum();
        if progress.input_changes == 0
            && !goal.stage.rel.any_scalar(crate::values::Scalar::uses_time)
        {
            return Ok(());
        }
        let changes = self.with_work(goal, seen.now, &steps, incremental::changes_of)?;
        if changes.is_empty() {
            return Ok(());
        }
        let (old, new) =
            (goal.stored(&changes.only(OLD)?.batch)?, goal.stored(&changes.only(NEW)?.batch)?);
        let operations = [(Operation::Delete, old.num_rows()), (Operation::Insert, new.num_rows())];
        let operations = operations.into_iter().flat_map(|(operation, count)| {
            std::iter::repeat_n((operation, Stamp::default()), count)
        });
        self.open(goal)?.writer.stage_arrow(ArrowChanges::new(
            goal.shape.schema.clone(),
            operations,
            Some(&new),
            Some(&old),
        )?)?;
        progress.rows_changed = changes.len() as u64;
        Ok(())
    }

    fn fully(&mut self, goal: &Goal<'_>, joins: Joins) -> Result<u64> {
        let request =
            Request { rel: &goal.stage.rel, order: &[], moment: goal.moment, joins, given: None };
        let batches = goal.shared.executor.run(request, goal.effort)?;
        self.open(goal)?.writer.stage_replacement(batches.map(|batch| goal.stored(&batch?)))
    }

    fn attempt(
        &mut self,
        goal: &Goal<'_>,
        must_commit: &dyn Fn(&Position, &Progress) -> bool,
    ) -> Result<Progress> {
        let (inputs, offsets) = (goal.inputs()?, goal.all_offsets()?);
        if let Some(reason) = goal.voids(self.open(goal)?.writer.position())? {
            self.condemn(reason);
        }
        let position = self.open(goal)?.writer.position();
        if offsets.iter().any(|(name, &offset)| position.offset(name) > Some(offset)) {
            return Err(Error::Waiting(
                "it is ahead of the newest cut, or of this machine's clock".into(),
            ));
        }
        let mut progress = Progress::default();
        progress.full = match self.incrementally(goal, &mut progress) {
            Ok(()) => None,
            Err(Error::TooCostly(reason)) => Some(reason),
            Err(error @ (Error::Interrupted | Error::Timeout(_))) => return Err(error),
            Err(Error::Writer(error)) if matches!(*error, WriterError::Storage(_)) => {
                return Err(Error::Writer(error));
            }
            // An index also has deleted rows, so its errors need not be the query's.
            Err(error) => Some(format!("an incremental refresh failed: {error}")),
        };
        if progress.full.is_some() {
            progress.rows_changed = match self.fully(goal, Joins::Hashed) {
                Err(Error::Memory) => self.fully(goal, Joins::Sorted),
                result => result,
            }?;
        }
        let open = self.open(goal)?;
        if !open.writer.is_clean()
            || progress.full.is_some()
            || must_commit(open.writer.position(), &progress)
        {
            goal.effort.check()?;
            open.writer.commit_at(&offsets.into_iter().collect())?;
        }
        open.seen = Ok(Moment { versions: inputs, now: goal.moment.now });
        Ok(progress)
    }

    /// A refresh that changes no row commits only if `must_commit` says so of the recorded position.
    pub(super) fn refresh(
        &mut self,
        goal: &Goal<'_>,
        must_commit: &dyn Fn(&Position, &Progress) -> bool,
    ) -> Result<Progress> {
        let mut result = self.attempt(goal, must_commit);
        if result.as_ref().is_err_and(is_damage) {
            self.condemn(DAMAGED);
            result = self.attempt(goal, must_commit);
        }
        self.condemned = None;
        result.inspect_err(|_| self.close())
    }
}
