//! Rows with their tags.

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::concat;
use datafusion::arrow::row::{RowConverter, SortField};
use foldhash::HashMap;

use crate::error::Result;
use crate::values::{Batch, Var};

pub(crate) const OLD: u8 = 1;
pub(crate) const NEW: u8 = 2;
pub(super) const BOTH: u8 = OLD | NEW;

#[derive(Clone)]
pub(crate) struct Rows {
    pub(crate) batch: Batch,
    pub(crate) tags: Vec<u8>,
}

/// Numbers the distinct rows of several sets of arrays alike, in the order in which they first come. Each
/// set is given with its length. NULL equals NULL. Also returns how many distinct rows there are.
pub(crate) fn group_numbers<const N: usize>(
    sets: [(&[ArrayRef], usize); N],
) -> Result<([Vec<usize>; N], usize)> {
    if sets[0].0.is_empty() {
        return Ok((sets.map(|(_, rows)| vec![0; rows]), 1));
    }
    let converter = RowConverter::new(
        sets[0].0.iter().map(|array| SortField::new(array.data_type().clone())).collect(),
    )?;
    let encoded = sets
        .iter()
        .map(|(arrays, _)| converter.convert_columns(arrays))
        .collect::<Result<Vec<_>, _>>()?;
    let mut known = HashMap::<&[u8], usize>::default();
    let numbers = std::array::from_fn(|set| {
        let number = |row| {
            let next = known.len();
            *known.entry(encoded[set].row(row).data()).or_insert(next)
        };
        (0..sets[set].1).map(number).collect()
    });
    Ok((numbers, known.len()))
}

impl Rows {
    pub(crate) fn tagged(batch: Batch, tag: u8) -> Self {
        Self { tags: vec![tag; batch.rows], batch }
    }

    pub(crate) fn none(vars: &[Var]) -> Self {
        Self::tagged(Batch::nulls(vars, 0), BOTH)
    }

    pub(crate) fn len(&self) -> usize {
        self.tags.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tags.is_empty()
    }

    pub(crate) fn concat(vars: &[Var], mut parts: Vec<Self>) -> Result<Self> {
        parts.retain(|part| !part.is_empty());
        if parts.is_empty() {
            return Ok(Self::none(vars));
        }
        let column = |var: &Var| {
            let arrays =
                parts.iter().map(|part| Ok(part.batch.column(var.id)?.as_ref() as &dyn Array));
            Ok(concat(&arrays.collect::<Result<Vec<_>>>()?)?)
        };
        let tags = Vec::from_iter(parts.iter().flat_map(|part| part.tags.iter().copied()));
        Ok(Self {
            batch: Batch::of(
                vars,
                vars.iter().map(column).collect::<Result<Vec<_>>>()?,
                tags.len(),
            ),
            tags,
        })
    }

    /// Gives each row the tag that `tag` makes of its number and its tag, and drops it if that is zero.
    pub(crate) fn retag(&self, mut tag: impl FnMut(usize, u8) -> u8) -> Result<Self> {
        let all = self.tags.iter().enumerate().map(|(row, &own)| (row as u32, tag(row, own)));
        let (rows, tags): (Vec<u32>, Vec<u8>) = all.filter(|&(_, tag)| tag != 0).unzip();
        Ok(Self {
            batch: if rows.len() == self.len() {
                self.batch.clone()
            } else {
                self.batch.take(&rows)?
            },
            tags,
        })
    }

    pub(crate) fn only(&self, wanted: u8) -> Result<Self> {
        self.retag(|_, tag| if tag == wanted { tag } else { 0 })
    }

    pub(super) fn changed(&self) -> Result<Self> {
        self.retag(|_, tag| if tag == BOTH { 0 } else { tag })
    }

    /// Drops each pair of an old and a new row that are equal in these columns.
    pub(crate) fn cancel(&self, vars: &[Var]) -> Result<Self> {
        if !(self.tags.contains(&OLD) && self.tags.contains(&NEW)) {
            return Ok(self.clone());
        }
        let ([groups], count) = group_numbers([(&self.batch.arrays(vars)?, self.len())])?;
        let weight = |tag: u8| if tag == NEW { 1 } else { -1i64 };
        let mut net = vec![0; count];
        for (&group, &tag) in groups.iter().zip(&self.tags) {
            net[group] += weight(tag);
        }
        self.retag(|row, tag| {
            let remains = net[groups[row]].signum() == weight(tag);
            net[groups[row]] -= i64::from(remains) * weight(tag);
            if remains { tag } else { 0 }
        })
    }

    /// The rows whose `own` columns have one of the keys.
    pub(super) fn with_keys(&self, own: &[Var], keys: &Batch, vars: &[Var]) -> Result<Self> {
        let ([wanted, groups], _) = group_numbers([
            (&keys.arrays(vars)?, keys.rows),
            (&self.batch.arrays(own)?, self.len()),
        ])?;
        let last = wanted.into_iter().max();
        self.retag(|row, tag| if Some(groups[row]) <= last { tag } else { 0 })
    }
}
