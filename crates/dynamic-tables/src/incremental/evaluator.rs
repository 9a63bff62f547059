//! Changes and lookups for the operators that remember nothing.

use datafusion::arrow::array::{Array, AsArray, UInt32Array};
use datafusion::arrow::compute::take;

use super::join;
use super::probe::Probe;
use super::rows::{BOTH, NEW, OLD, Rows};
use super::tables::Tables;
use super::time::Passage;
use crate::error::{Error, Result};
use crate::plan::Rel;
use crate::values::{Batch, Scalar, Var};

pub(super) struct Evaluator<'a> {
    pub(super) tables: Tables<'a>,
    /// The time of the old version.
    pub(super) then: i64,
}

fn needs_state<T>() -> Result<T> {
    Err(Error::Engine("an operator that needs its last result is inside a stage".into()))
}

fn renaming(vars: &[Var], own: &[Var]) -> Vec<(Var, Scalar)> {
    vars.iter().cloned().zip(own.iter().map(Var::scalar)).collect()
}

fn project(rows: Rows, items: &[(Var, Scalar)]) -> Result<Rows> {
    Ok(Rows { batch: rows.batch.project(items)?, tags: rows.tags })
}

/// A filter or a projection, with `scalars` in place of its own.
fn compute(rel: &Rel, scalars: &[Scalar], rows: Rows) -> Result<Rows> {
    if let Rel::Project(_, items) = rel {
        return project(
            rows,
            &Vec::from_iter(items.iter().map(|(var, _)| var.clone()).zip(scalars.iter().cloned())),
        );
    }
    let passes = Scalar::all(scalars.into()).test(&rows.batch)?;
    rows.retag(|row, tag| if passes.value(row) { tag } else { 0 })
}

impl Evaluator<'_> {
    fn passage(&self, rel: &Rel) -> Result<Passage> {
        Passage::new(rel.scalars(), self.then, self.tables.moment.now)
    }

    /// Applies a filter or a projection. A row that the time affects becomes an old one and a new one.
    fn apply(&self, rel: &Rel, passage: &Passage, rows: Rows) -> Result<Rows> {
        if passage.probes.is_empty() {
            return compute(rel, &passage.new, rows);
        }
        let affected = passage.first_probes(&rows.batch)?;
        let old = rows
            .retag(|row, tag| if tag == OLD || affected[row].is_some() { tag & OLD } else { 0 })?;
        let new =
            rows.retag(
                |row, tag| if tag == OLD || affected[row].is_some() { tag & NEW } else { tag },
            )?;
        Rows::concat(
            &rel.columns(),
            vec![compute(rel, &passage.old, old)?, compute(rel, &passage.new, new)?],
        )
    }

    fn unnest(&self, arrays: &[(Var, Var)], rows: Rows) -> Result<Rows> {
        let lists = arrays
            .iter()
            .map(|(array, _)| Ok(rows.batch.column(array.id)?.as_list::<i32>()))
            .collect::<Result<Vec<_>>>()?;
        let length = |list: &datafusion::arrow::array::ListArray, row| {
            if list.is_null(row) { 0 } else { list.value_length(row) }
        };
        let longest = |row| lists.iter().map(|list| length(list, row)).max().unwrap_or(0);
        let places = Vec::from_iter(
            (0..rows.len()).flat_map(|row| (0..longest(row)).map(move |at| (row, at))),
        );
        let mut batch = rows.batch.clone();
        batch.columns.retain(|(id, _)| arrays.iter().all(|(array, _)| array.id != *id));
        self.tables.budget.spend_bytes(places.len() * (16 + batch.bytes() / rows.len().max(1)))?;
        batch = batch.take(&Vec::from_iter(places.iter().map(|&(row, _)| row as u32)))?;
        for (list, (_, element)) in lists.iter().zip(arrays) {
            let position = |&(row, at): &(usize, i32)| {
                (at < length(list, row)).then(|| (list.value_offsets()[row] + at) as u32)
            };
            batch.columns.push((
                element.id,
                take(list.values(), &UInt32Array::from_iter(places.iter().map(position)), None)?,
            ));
        }
        Ok(Rows { batch, tags: places.into_iter().map(|(row, _)| rows.tags[row]).collect() })
    }

    pub(super) fn changes(&self, rel: &Rel) -> Result<Rows> {
        match rel {
            Rel::Scan(scan) => self.tables.changes(scan),
            Rel::Values(vars, _) => Ok(Rows::none(vars)),
            Rel::Filter(input, _) | Rel::Project(input, _) => {
                let (passage, mut parts) = (self.passage(rel)?, vec![self.changes(input)?]);
                for (number, probe) in passage.probes.iter().enumerate() {
                    let found = self.find(input, probe)?.only(BOTH)?;
                    let first = passage.first_probes(&found.batch)?;
                    parts.push(
                        found.retag(|row, tag| if first[row] == Some(number) { tag } else { 0 })?,
                    );
                }
                self.apply(rel, &passage, Rows::concat(&input.columns(), parts)?)
            }
            Rel::Union(vars, inputs) => {
                let part = |(input, own): &(Rel, Vec<Var>)| {
                    project(self.changes(input)?, &renaming(vars, own))
                };
                Rows::concat(vars, inputs.iter().map(part).collect::<Result<_>>()?)
            }
            Rel::Unnest(input, arrays) => self.unnest(arrays, self.changes(input)?),
            Rel::Join(own) => join::changes(self, own, &rel.columns()),
            _ => needs_state(),
        }
    }

    pub(super) fn find(&self, rel: &Rel, probe: &Probe) -> Result<Rows> {
        // A key can be a constant in one branch of a union.
        let is_ruled_out =
            || probe.keeping(|key| key.ids().is_empty()).wants_nulls(&[]).map(|wants| !wants);
        if probe.is_empty() && !self.tables.is_warming || is_ruled_out()? {
            return Ok(Rows::none(&rel.columns()));
        }
        match rel {
            Rel::Scan(scan) => self.tables.find(scan, &probe.within(&rel.columns())),
            Rel::Values(vars, rows) => Ok(Rows::tagged(Batch::of_cells(vars, rows)?, BOTH)),
            Rel::Filter(input, _) => self.apply(rel, &self.passage(rel)?, self.find(input, probe)?),
            Rel::Project(input, items) => {
                self.apply(rel, &self.passage(rel)?, self.find(input, &probe.through(items))?)
            }
            Rel::Union(vars, inputs) => {
                let part = |(input, own): &(Rel, Vec<Var>)| {
                    let items = renaming(vars, own);
                    project(self.find(input, &probe.through(&items))?, &items)
                };
                Rows::concat(vars, inputs.iter().map(part).collect::<Result<_>>()?)
            }
            Rel::Unnest(input, arrays) => {
                self.unnest(arrays, self.find(input, &probe.within(&input.columns()))?)
            }
            Rel::Join(own) => join::find(self, own, probe, &rel.columns()),
            _ => needs_state(),
        }
    }
}
