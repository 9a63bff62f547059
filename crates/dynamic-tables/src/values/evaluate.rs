//! Computes an expression for a batch of rows.
//!
//! A part that can fail is computed only for the rows that reach it. So `b <> 0 AND a / b > 1` and
//! `CASE WHEN b <> 0 THEN a / b END` never divide by zero.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::kernels::cmp;
use datafusion::arrow::compute::{
    FilterBuilder, and_kleene, interleave, is_null, not, or_kleene, take,
};

use super::{Cell, Comparison, Id, Op, Scalar, Var, build_array};
use crate::error::{Error, Result};

/// An array, or one value that stands for all rows.
#[derive(Clone)]
pub(crate) struct Value {
    pub(crate) array: ArrayRef,
    pub(crate) is_constant: bool,
}

impl Datum for Value {
    fn get(&self) -> (&dyn Array, bool) {
        (&self.array, self.is_constant)
    }
}

impl From<ArrayRef> for Value {
    fn from(array: ArrayRef) -> Self {
        Self { array, is_constant: false }
    }
}

impl Value {
    pub(crate) fn cell(&self, row: usize) -> Cell<'_> {
        Cell::at(self.array.as_ref(), if self.is_constant { 0 } else { row })
    }

    pub(crate) fn expand(&self, rows: usize) -> Result<ArrayRef> {
        match self.is_constant {
            true => Ok(take(&self.array, &UInt32Array::from_value(0, rows), None)?),
            false => Ok(self.array.clone()),
        }
    }
}

/// Rows, with their columns by id.
#[derive(Clone)]
pub(crate) struct Batch {
    pub(crate) columns: Vec<(Id, ArrayRef)>,
    pub(crate) rows: usize,
}

impl Batch {
    pub(crate) fn new(columns: Vec<(Id, ArrayRef)>, rows: usize) -> Self {
        Self { columns, rows }
    }

    pub(crate) fn of(
        vars: &[Var],
        arrays: impl IntoIterator<Item = ArrayRef>,
        rows: usize,
    ) -> Self {
        Self::new(vars.iter().map(|var| var.id).zip(arrays).collect(), rows)
    }

    pub(crate) fn of_cells(vars: &[Var], rows: &[Vec<Cell<'static>>]) -> Result<Self> {
        let column = |(at, var): (usize, &Var)| {
            build_array(&Vec::from_iter(rows.iter().map(|row| row[at].clone())), &var.ty)
        };
        Ok(Self::of(
            vars,
            vars.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?,
            rows.len(),
        ))
    }

    pub(crate) fn nulls(vars: &[Var], rows: usize) -> Self {
        Self::of(vars, vars.iter().map(|var| new_null_array(&var.ty.arrow(), rows)), rows)
    }

    pub(crate) fn column(&self, id: Id) -> Result<&ArrayRef> {
        let found = self.columns.iter().find(|(own, _)| *own == id);
        found
            .map(|(_, array)| array)
            .ok_or_else(|| Error::Engine(format!("column {id} is missing")))
    }

    pub(crate) fn arrays(&self, vars: &[Var]) -> Result<Vec<ArrayRef>> {
        vars.iter().map(|var| self.column(var.id).cloned()).collect()
    }

    pub(crate) fn project(&self, items: &[(Var, Scalar)]) -> Result<Self> {
        let column = |(var, scalar): &(Var, Scalar)| Ok((var.id, scalar.array(self)?));
        Ok(Self::new(items.iter().map(column).collect::<Result<_>>()?, self.rows))
    }

    pub(crate) fn take(&self, rows: &[u32]) -> Result<Self> {
        let indices = UInt32Array::from(rows.to_vec());
        let column = |(id, array): &(Id, ArrayRef)| Ok((*id, take(array, &indices, None)?));
        Ok(Self::new(self.columns.iter().map(column).collect::<Result<_>>()?, rows.len()))
    }

    /// The selected rows, with only the columns that `scalar` uses.
    fn for_scalar(&self, scalar: &Scalar, selected: &BooleanArray) -> Result<Self> {
        let filter = FilterBuilder::new(selected).optimize().build();
        let column = |id| Ok((id, filter.filter(self.column(id)?)?));
        Ok(Self::new(scalar.ids().into_iter().map(column).collect::<Result<_>>()?, filter.count()))
    }

    pub(crate) fn bytes(&self) -> usize {
        let size = |array: &ArrayRef| array.to_data().get_slice_memory_size().unwrap_or(0);
        self.columns.iter().map(|(_, array)| size(array)).sum()
    }
}

fn compare(comparison: Comparison, left: &Value, right: &Value, rows: usize) -> Result<ArrayRef> {
    if left.array.data_type().is_nested() {
        let equal = |row| match (left.cell(row), right.cell(row)) {
            (one, two) if comparison == Comparison::NotDistinct => Some(one == two),
            (Cell::Null, _) | (_, Cell::Null) => None,
            (one, two) => Some((one == two) == (comparison == Comparison::Equal)),
        };
        return Ok(Arc::new(BooleanArray::from_iter((0..rows).map(equal))));
    }
    let kernel = match comparison {
        Comparison::Equal => cmp::eq,
        Comparison::NotEqual => cmp::neq,
        Comparison::Less => cmp::lt,
        Comparison::LessOrEqual => cmp::lt_eq,
        Comparison::Greater => cmp::gt,
        Comparison::GreaterOrEqual => cmp::gt_eq,
        Comparison::NotDistinct => cmp::not_distinct,
    };
    Ok(Arc::new(kernel(left, right)?))
}

/// The rows at which a condition is true, and not false or NULL.
fn where_true(condition: &BooleanArray) -> BooleanArray {
    match condition.nulls() {
        Some(valid) => BooleanArray::new(condition.values() & valid.inner(), None),
        None => condition.clone(),
    }
}

/// Collects a result from parts, each of which has values for some of the rows.
struct Parts {
    values: Vec<Value>,
    /// For each row, its part and its place there. The first part is a NULL.
    places: Vec<(usize, usize)>,
}

impl Parts {
    fn new(scalar: &Scalar, rows: usize) -> Self {
        Self {
            values: vec![new_null_array(&scalar.ty.arrow(), 1).into()],
            places: vec![(0, 0); rows],
        }
    }

    fn add(&mut self, scalar: &Scalar, batch: &Batch, selected: &BooleanArray) -> Result<()> {
        let is_guarded = scalar.can_fail();
        let value = match is_guarded {
            true => scalar.evaluate(&batch.for_scalar(scalar, selected)?)?,
            false => scalar.evaluate(batch)?,
        };
        for (number, row) in selected.values().set_indices().enumerate() {
            let place = if is_guarded { number } else { row };
            self.places[row] = (self.values.len(), if value.is_constant { 0 } else { place });
        }
        self.values.push(value);
        Ok(())
    }

    fn finish(&self) -> Result<ArrayRef> {
        let arrays = Vec::from_iter(self.values.iter().map(|value| value.array.as_ref()));
        Ok(interleave(&arrays, &self.places)?)
    }
}

impl Scalar {
    pub(crate) fn array(&self, batch: &Batch) -> Result<ArrayRef> {
        self.evaluate(batch)?.expand(batch.rows)
    }

    /// The rows at which a condition is true.
    pub(crate) fn test(&self, batch: &Batch) -> Result<BooleanArray> {
        Ok(where_true(self.array(batch)?.as_boolean()))
    }

    /// Right at the selected rows. Elsewhere it has any value.
    fn array_at(&self, batch: &Batch, selected: &BooleanArray) -> Result<ArrayRef> {
        if !self.can_fail() || selected.true_count() == batch.rows {
            return self.array(batch);
        }
        let mut parts = Parts::new(self, batch.rows);
        parts.add(self, batch, selected)?;
        parts.finish()
    }

    fn evaluate(&self, batch: &Batch) -> Result<Value> {
        let args = || self.args.iter().map(|arg| arg.evaluate(batch)).collect::<Result<Vec<_>>>();
        let array = match &self.op {
            _ if batch.rows == 0 => new_empty_array(&self.ty.arrow()),
            Op::Column(id) => batch.column(*id)?.clone(),
            Op::Constant(value) => {
                let array = build_array(std::slice::from_ref(value), &self.ty)?;
                return Ok(Value { array, is_constant: true });
            }
            Op::Now => return Err(Error::Engine("the time is not set".into())),
            Op::Not => Arc::new(not(self.args[0].array(batch)?.as_boolean())?),
            Op::IsNull => Arc::new(is_null(&self.args[0].array(batch)?)?),
            Op::And | Op::Or => self.connect(batch)?,
            Op::Case => self.choose(batch)?,
            Op::Coalesce => self.coalesce(batch)?,
            Op::Compare(comparison) => {
                let args = expand_one(args()?, batch.rows)?;
                compare(*comparison, &args[0], &args[1], batch.rows)?
            }
            Op::Call(function) => (function.kernel)(&expand_one(args()?, batch.rows)?, batch.rows)?,
        };
        Ok(array.into())
    }

    fn connect(&self, batch: &Batch) -> Result<ArrayRef> {
        let mut result = self.args[0].array(batch)?.as_boolean().clone();
        for arg in &self.args[1..] {
            let is_and = self.op == Op::And;
            let decided = where_true(&if is_and { not(&result)? } else { result.clone() });
            let next = arg.array_at(batch, &not(&decided)?)?;
            result = if is_and { and_kleene } else { or_kleene }(&result, next.as_boolean())?;
        }
        Ok(Arc::new(result))
    }

    fn choose(&self, batch: &Batch) -> Result<ArrayRef> {
        let (mut parts, mut open) = (Parts::new(self, batch.rows), all_rows(batch));
        for branch in self.args.chunks(2) {
            let [condition, result] = branch else {
                parts.add(&branch[0], batch, &open)?;
                break;
            };
            let met = where_true(condition.array_at(batch, &open)?.as_boolean());
            parts.add(result, batch, &and_kleene(&open, &met)?)?;
            open = and_kleene(&open, &not(&met)?)?;
        }
        parts.finish()
    }

    fn coalesce(&self, batch: &Batch) -> Result<ArrayRef> {
        let mut result = self.args[0].array(batch)?;
        for arg in &self.args[1..] {
            if result.null_count() == 0 {
                break;
            }
            let places = (0..batch.rows).map(|row| (0, row)).collect();
            let open = is_null(&result)?;
            let mut parts = Parts { values: vec![result.into()], places };
            parts.add(arg, batch, &open)?;
            result = parts.finish()?;
        }
        Ok(result)
    }
}

fn all_rows(batch: &Batch) -> BooleanArray {
    BooleanArray::from(vec![true; batch.rows])
}

/// Arrow's kernels give one row if all their arguments are constant.
fn expand_one(mut args: Vec<Value>, rows: usize) -> Result<Vec<Value>> {
    if !args.is_empty() && args.iter().all(|arg| arg.is_constant) {
        args[0] = args[0].expand(rows)?.into();
    }
    Ok(args)
}
