//! What a lookup asks for. Its answer has every row that matches, and may have others.

use std::ops::RangeInclusive;

use datafusion::arrow::array::ArrayRef;

use crate::error::Result;
use crate::lake::{KeySet, index_keys};
use crate::values::{Batch, Scalar, Var};

#[derive(Clone)]
pub(super) enum Probe {
    All,
    /// The rows at which the expressions have the values of some row of the arrays.
    Keys(Vec<Scalar>, Vec<ArrayRef>),
    /// The rows at which an integer, a date or a timestamp lies in the range.
    Range(Scalar, RangeInclusive<i64>),
}

impl Probe {
    pub(super) fn keys(key: Vec<Scalar>, values: Vec<ArrayRef>) -> Self {
        if key.is_empty() { Self::All } else { Self::Keys(key, values) }
    }

    /// Asks for the rows whose `own` columns have the values of `vars` in `batch`.
    pub(super) fn of_columns(own: &[Var], batch: &Batch, vars: &[Var]) -> Result<Self> {
        Ok(Self::keys(own.iter().map(Var::scalar).collect(), batch.arrays(vars)?))
    }

    pub(super) fn key(&self) -> &[Scalar] {
        match self {
            Self::All => &[],
            Self::Keys(key, _) => key,
            Self::Range(key, _) => std::slice::from_ref(key),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Keys(_, values) if values[0].is_empty())
    }

    /// None if it wants all rows.
    pub(super) fn wanted(&self) -> Result<Option<KeySet>> {
        Ok(match self {
            Self::All => None,
            Self::Keys(_, values) => Some(KeySet::of(values)?),
            Self::Range(_, range) => Some(KeySet::Range(range.clone())),
        })
    }

    /// For each row, whether an index would find it.
    pub(super) fn finds(&self, wanted: Option<&KeySet>, batch: &Batch) -> Result<Vec<bool>> {
        let Some(wanted) = wanted else { return Ok(vec![true; batch.rows]) };
        let values = self.key().iter().map(|it| it.array(batch)).collect::<Result<Vec<_>>>()?;
        Ok(index_keys(&values)?.into_iter().map(|key| wanted.contains(key)).collect())
    }

    /// A wider probe, with only the expressions that pass the test.
    pub(super) fn keeping(&self, is_kept: impl Fn(&Scalar) -> bool) -> Self {
        match self {
            Self::Keys(key, values) => {
                let (key, values) = key
                    .iter()
                    .cloned()
                    .zip(values.iter().cloned())
                    .filter(|(key, _)| is_kept(key))
                    .unzip();
                Self::keys(key, values)
            }
            Self::Range(key, _) if is_kept(key) => self.clone(),
            _ => Self::All,
        }
    }

    pub(super) fn within(&self, columns: &[Var]) -> Self {
        self.keeping(|key| key.is_within(columns) && key.uses_any(columns))
    }

    /// The probe of a projection's input.
    pub(super) fn through(&self, items: &[(Var, Scalar)]) -> Self {
        let below = match self {
            Self::All => Self::All,
            Self::Keys(key, values) => {
                Self::Keys(key.iter().map(|it| it.substitute(items)).collect(), values.clone())
            }
            Self::Range(key, range) => Self::Range(key.substitute(items), range.clone()),
        };
        below.keeping(|key| !key.uses_time() && key.size() < 1000)
    }

    /// Whether it may want a row in which all these columns are NULL. It must use no others.
    pub(super) fn wants_nulls(&self, columns: &[Var]) -> Result<bool> {
        Ok(self.finds(self.wanted()?.as_ref(), &Batch::nulls(columns, 1))?[0])
    }
}
