//! `query`: one SELECT on the lake.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use tokio_util::sync::CancellationToken;
use waldelta_model::Target;
use waldelta_writer::{ExportFormat, Sink, Version};

use crate::engine::{Engine, Shared, now_micros};
use crate::error::{Error, Result};
use crate::full::{Batches, Effort, Joins, Moment, Request};
use crate::lake::{TYPES_PROPERTY, store};
use crate::plan::{self, Ids, Input};
use crate::refresh::{FIRST_SCALE, Tables, with_enough_scale};
use crate::service::{Located, locate};
use crate::sql::{Binder, Statement};
use crate::values::{Batch, Cell, Var, cast};

/// The columns of a table are as wide as these first rows need.
const ROWS_TO_ALIGN: usize = 1000;
/// Output is held back up to this size, so that a query can still start over with more places or less memory.
const HELD_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueryFormat {
    Table,
    Export(ExportFormat),
}

/// A SELECT whose tables have been found.
pub struct Query {
    statement: Statement,
    inputs: Vec<(Vec<String>, Located)>,
}

impl Query {
    /// Whether it reads a table that this pipeline does not replicate.
    pub fn reads_others(&self) -> bool {
        self.inputs.iter().any(|(_, input)| matches!(input, Located::Foreign(..)))
    }

    /// The tables of this pipeline that it reads, which need a cut.
    pub fn replicated(&self) -> Vec<Target> {
        let own = self.inputs.iter().filter(|(_, input)| matches!(input, Located::Own(_)));
        std::collections::BTreeSet::from_iter(own.map(|(_, input)| input.target().clone()))
            .into_iter()
            .collect()
    }
}

fn unwritable(error: impl ToString) -> Error {
    Error::Waiting(format!("cannot write the result: {}", error.to_string()))
}

fn write_table(
    batches: impl Iterator<Item = Result<Batch>>,
    columns: &[(String, Var)],
    output: &mut dyn Write,
) -> Result<()> {
    let printable = |text: String| text.replace(char::is_control, "\u{fffd}");
    let (mut rows, mut widths, mut count) = (
        vec![Vec::from_iter(columns.iter().map(|(name, _)| printable(name.clone())))],
        Vec::new(),
        0,
    );
    let mut flush = |rows: &mut Vec<Vec<String>>| {
        if widths.is_empty() {
            widths = Vec::from_iter((0..columns.len()).map(|at| {
                rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(200)
            }));
            rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
        }
        rows.drain(..).try_for_each(|row| {
            let cell = |((text, &width), (_, var)): ((&String, &usize), &(String, Var))| match var
                .ty
                .is_number()
            {
                true => format!("{text:>width$}"),
                false => format!("{text:width$}"),
            };
            writeln!(
                output,
                "{}",
                Vec::from_iter(row.iter().zip(&widths).zip(columns).map(cell))
                    .join("  ")
                    .trim_end()
            )
        })
    };
    for batch in batches {
        let batch = batch?;
        for row in 0..batch.rows {
            let text = |(_, var): &(String, Var)| match Cell::at(batch.column(var.id)?, row) {
                Cell::Null => Ok(String::new()),
                cell => cast::format(&cell, &var.ty).map(printable),
            };
            rows.push(columns.iter().map(text).collect::<Result<_>>()?);
            count += 1;
            if rows.len() > ROWS_TO_ALIGN {
                flush(&mut rows).map_err(unwritable)?;
            }
        }
    }
    flush(&mut rows).map_err(unwritable)?;
    writeln!(output, "({count} row{})", if count == 1 { "" } else { "s" })
        .and_then(|()| output.flush())
        .map_err(unwritable)
}

fn write(
    batches: impl Iterator<Item = Result<Batch>>,
    columns: &[(String, Var)],
    format: QueryFormat,
    output: &mut (dyn Write + Send),
) -> Result<()> {
    let QueryFormat::Export(format) = format else { return write_table(batches, columns, output) };
    let stored = |batch: &Batch| {
        let column = |(name, var): &(String, Var)| {
            Ok((name.clone(), store(batch.column(var.id)?, &var.ty)?, true))
        };
        Ok::<_, Error>(RecordBatch::try_from_iter_with_nullable(
            columns.iter().map(column).collect::<Result<Vec<_>>>()?,
        )?)
    };
    let empty =
        stored(&Batch::nulls(&Vec::from_iter(columns.iter().map(|(_, var)| var.clone())), 0))?;
    let mut sink = Sink::new(format, empty.schema(), output).map_err(unwritable)?;
    sink.write(&empty).map_err(unwritable)?;
    for batch in batches {
        sink.write(&stored(&batch?)?).map_err(unwritable)?;
    }
    sink.finish().map_err(unwritable)
}

/// The first rows, and the rest if there is more.
fn hold_back(mut batches: Batches) -> Result<(Vec<Batch>, Option<Batches>)> {
    let (mut held, mut bytes) = (Vec::new(), 0);
    while bytes < HELD_BYTES {
        let Some(batch) = batches.next().transpose()? else { return Ok((held, None)) };
        bytes += batch.bytes() + 1024;
        held.push(batch);
    }
    Ok((held, Some(batches)))
}

fn version(
    shared: &Shared,
    input: &Located,
    cut: &BTreeMap<Target, u64>,
    is_past: bool,
) -> Result<Arc<Version>> {
    let (target, source) = (input.target(), shared.source(input.target()));
    let missing =
        || Error::sql(format!("{target} has no version for that moment. See `waldelta status`"));
    let number = match input {
        Located::Foreign(..) if is_past => {
            let head = source.version(None)?.filter(|head| head.property(TYPES_PROPERTY).is_some());
            let head = head.ok_or_else(|| {
                Error::sql(format!("--at cannot read {target}, which another pipeline replicates"))
            })?;
            Some(super::version_at(shared, &head, cut)?.ok_or_else(missing)?.0)
        }
        _ => cut.get(target).copied(),
    };
    source.version(number)?.ok_or_else(missing)
}

impl Engine {
    pub async fn prepare(&self, sql: String) -> Result<Query> {
        self.blocking(move |shared| {
            let (statement, checkpoint, mut inputs) =
                (Statement::parse(&sql)?, super::checkpoint(shared)?, Vec::new());
            for reference in &statement.references {
                inputs.push((
                    reference.parts.clone(),
                    locate(shared, checkpoint.as_deref(), reference)?
                        .ok_or_else(|| reference.not_found())?,
                ));
            }
            Ok(Query { statement, inputs })
        })
        .await
    }

    /// A table that `cut` lacks is read at its newest version. `past` is the cut's time, if an earlier moment was asked for.
    pub async fn query(
        &self,
        query: Query,
        cut: BTreeMap<Target, u64>,
        past: Option<i64>,
        format: QueryFormat,
        mut output: Box<dyn Write + Send>,
        stop: CancellationToken,
    ) -> Result<()> {
        self.blocking(move |shared| {
            let effort = Effort::new(shared.limits.timeout, stop, Arc::default());
            let (mut moment, mut tables) = (Moment { now: past.unwrap_or_else(now_micros), ..Moment::default() }, Tables::new());
            for (name, input) in &query.inputs {
                let own = Input::Table(input.target().clone());
                let version = moment.version(&own).cloned().or_else(|_| version(shared, input, &cut, past.is_some()))?;
                tables.insert(name.clone(), super::describe(shared, input.target(), &version)?);
                moment.versions.insert(own, version);
            }
            let (columns, (held, rest)) = with_enough_scale(&mut { FIRST_SCALE }, |scale| {
                let (ids, find) = (Ids::default(), |name: &[String]| tables.get(name).cloned());
                let (rel, columns, order) = Binder::new(&find, &ids, scale).bind(&query.statement)?.settle(&ids)?;
                let mut names = HashSet::new();
                let is_by_name = matches!(format, QueryFormat::Export(ExportFormat::JsonLines | ExportFormat::Parquet));
                if columns.is_empty() || is_by_name && !columns.iter().all(|(name, _)| names.insert(name)) {
                    return Err(Error::sql("the result needs at least one column, and in this format no two with one name. Use AS"));
                }
                let wanted = Vec::from_iter(columns.iter().map(|(_, var)| var).chain(order.iter().map(|key| &key.var)).cloned());
                let rel = plan::optimize(rel, &wanted, &ids);
                let run = |joins| hold_back(shared.executor.run(Request { rel: &rel, order: &order, moment: &moment, joins, given: None }, &effort)?);
                match run(Joins::Hashed) {
                    Err(Error::Memory) => run(Joins::Sorted),
                    result => result,
                }
                .map(|result| (columns, result))
            })?;
            write(held.into_iter().map(Ok).chain(rest.into_iter().flatten()), &columns, format, &mut output)
        })
        .await
    }
}
