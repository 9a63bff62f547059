//! Adds changes to the stored groups of an aggregate of counts, exact sums and extremes.

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::arrow::compute::take;

use super::evaluator::Evaluator;
use super::probe::Probe;
use super::rows::{NEW, OLD, Rows, group_numbers};
use crate::error::{Error, Result};
use crate::functions::order;
use crate::plan::{Aggregate, Call};
use crate::values::{Batch, Cell, Type, build_array, decimal};

/// The groups that the changes touch, numbered from 0.
struct Groups<'a> {
    changes: &'a Rows,
    stored: &'a Batch,
    /// The group of each change.
    of_change: Vec<usize>,
    /// For each group, its first change and its stored row.
    first_change: Vec<u32>,
    stored_row: Vec<Option<usize>>,
}

impl<'a> Groups<'a> {
    fn stored(&self, call: &Call) -> Result<impl Iterator<Item = Cell<'a>>> {
        let array = self.stored.column(call.output.id)?;
        Ok(self
            .stored_row
            .iter()
            .map(move |row| row.map_or(Cell::Null, |row| Cell::at(array, row))))
    }

    /// Each change's group, tag and value, unless that is NULL.
    fn values(&self, call: &Call) -> Result<impl Iterator<Item = (usize, u8, Cell<'a>)>> {
        let array = call.args.first().map(|arg| self.changes.batch.column(arg.id)).transpose()?;
        let value = move |row| array.map_or(Cell::Bool(true), |array| Cell::at(array, row));
        let all = (0..self.changes.len())
            .map(move |row| (self.of_change[row], self.changes.tags[row], value(row)));
        Ok(all.filter(|(.., value)| !value.is_null()))
    }

    fn totals(&self, call: &Call) -> Result<Vec<i128>> {
        let mut totals = Vec::from_iter(self.stored(call)?.map(|cell| cell.decimal()));
        for (group, tag, value) in self.values(call)? {
            let amount = if call.name == "count" { 1 } else { value.decimal() };
            totals[group] = totals[group]
                .checked_add(if tag == NEW { amount } else { -amount })
                .ok_or_else(decimal::overflow)?;
        }
        Ok(totals)
    }

    /// None for a group whose extreme was deleted, with nothing as good inserted.
    fn extremes(&self, call: &Call) -> Result<Vec<Option<Cell<'static>>>> {
        let stored = Vec::from_iter(self.stored(call)?);
        let (mut inserted, mut is_deleted) =
            (vec![Cell::Null; stored.len()], vec![false; stored.len()]);
        for (group, tag, value) in self.values(call)? {
            match tag {
                OLD => is_deleted[group] |= value == stored[group],
                _ if is_as_good(call, &value, &inserted[group]) => inserted[group] = value,
                _ => {}
            }
        }
        let extreme =
            |((stored, inserted), is_deleted): ((Cell<'_>, Cell<'_>), bool)| match is_as_good(
                call, &inserted, &stored,
            ) {
                true => Some(inserted.owned()),
                false => (!is_deleted).then(|| stored.owned()),
            };
        Ok(stored.into_iter().zip(inserted).zip(is_deleted).map(extreme).collect())
    }
}

fn is_as_good(call: &Call, value: &Cell<'_>, other: &Cell<'_>) -> bool {
    let is_within =
        if call.name == "min" { order(value, other).is_le() } else { order(value, other).is_ge() };
    !value.is_null() && (other.is_null() || is_within)
}

/// The new rows of the groups that `changes` touch. `stored` has their old rows, and no others.
pub(super) fn new_rows(
    evaluator: &Evaluator<'_>,
    aggregate: &Aggregate,
    changes: &Rows,
    stored: &Batch,
) -> Result<Batch> {
    let Aggregate { input, keys, calls } = aggregate;
    let ([of_change, of_stored], count) = group_numbers([
        (&changes.batch.arrays(keys)?, changes.len()),
        (&stored.arrays(keys)?, stored.rows),
    ])?;
    let mut groups = Groups {
        changes,
        stored,
        first_change: vec![0; count],
        stored_row: vec![None; count],
        of_change,
    };
    for (row, &group) in groups.of_change.iter().enumerate().rev() {
        groups.first_change[group] = row as u32;
    }
    for (row, group) in of_stored.into_iter().enumerate() {
        groups.stored_row[group] = Some(row);
    }
    let count_of = |args: &[_]| {
        let call = calls.iter().find(|call| call.name == "count" && call.args == args);
        groups.totals(call.ok_or_else(|| Error::Engine("a count is missing".into()))?)
    };
    let sizes = count_of(&[])?;
    if sizes.iter().any(|&size| size < 0) {
        return Err(Error::TooCostly("its stored groups did not fit the changes".into()));
    }
    let mut columns = Vec::new();
    for call in calls {
        let number = |total: i128| match call.output.ty {
            Type::Int8 => {
                i64::try_from(total).map(Cell::Int).map_err(|_| Error::data("bigint out of range"))
            }
            _ => Ok(Cell::Decimal(total)),
        };
        columns.push(match call.name {
            "min" | "max" => groups.extremes(call)?,
            "count" => groups
                .totals(call)?
                .into_iter()
                .map(|total| number(total).map(Some))
                .collect::<Result<_>>()?,
            _ => {
                let sum = |(total, count)| {
                    if count == 0 { Ok(Some(Cell::Null)) } else { number(total).map(Some) }
                };
                groups
                    .totals(call)?
                    .into_iter()
                    .zip(count_of(&call.args)?)
                    .map(sum)
                    .collect::<Result<_>>()?
            }
        });
    }
    let key_rows = |chosen: &[usize]| {
        let rows =
            UInt32Array::from_iter_values(chosen.iter().map(|&group| groups.first_change[group]));
        changes
            .batch
            .arrays(keys)?
            .iter()
            .map(|array| Ok(take(array, &rows, None)?))
            .collect::<Result<Vec<ArrayRef>>>()
    };
    let open =
        Vec::from_iter((0..count).filter(|&group| {
            sizes[group] > 0 && columns.iter().any(|column| column[group].is_none())
        }));
    if !open.is_empty() {
        let open_keys = Batch::of(keys, key_rows(&open)?, open.len());
        let rows = evaluator
            .find(input, &Probe::of_columns(keys, &open_keys, keys)?)?
            .retag(|_, tag| tag & NEW)?;
        let ([_, of_row], _) = group_numbers([
            (&open_keys.arrays(keys)?, open.len()),
            (&rows.batch.arrays(keys)?, rows.len()),
        ])?;
        for (call, column) in
            calls.iter().zip(&mut columns).filter(|(call, _)| matches!(call.name, "min" | "max"))
        {
            let values = rows.batch.column(call.args[0].id)?;
            for (row, &group) in of_row
                .iter()
                .enumerate()
                .filter_map(|(row, &number)| Some((row, open.get(number)?)))
            {
                let value = Cell::at(values, row);
                if is_as_good(call, &value, column[group].as_ref().unwrap_or(&Cell::Null)) {
                    column[group] = Some(value.owned());
                }
            }
        }
    }
    let kept = Vec::from_iter((0..count).filter(|&group| sizes[group] > 0 || keys.is_empty()));
    let mut batch = Batch::of(keys, key_rows(&kept)?, kept.len());
    for (call, mut column) in calls.iter().zip(columns) {
        let cells =
            Vec::from_iter(kept.iter().map(|&group| column[group].take().unwrap_or(Cell::Null)));
        batch.columns.push((call.output.id, build_array(&cells, &call.output.ty)?));
    }
    Ok(batch)
}
