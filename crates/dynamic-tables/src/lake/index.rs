//! The keys of an index: one number for each row.
//!
//! A lone integer, date or timestamp is its own key, so its index serves ranges too. Any other key is a
//! hash. Equal keys thus do not prove equal values, and whoever uses an index compares the values again.

use std::ops::RangeInclusive;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::Result;
use crate::values::Cell;

pub(crate) fn is_ordered(data_type: &DataType) -> bool {
    data_type.is_integer() || matches!(data_type, DataType::Date32 | DataType::Timestamp(..))
}

/// Indexes on disk have these, so a change here needs another format of the cache.
fn hash(cell: &Cell<'_>, seed: u64) -> u64 {
    match cell {
        Cell::Null => !seed,
        Cell::Bool(value) => xxh3_64_with_seed(&[u8::from(*value)], seed),
        Cell::Int(_) | Cell::Decimal(_) => xxh3_64_with_seed(&cell.decimal().to_le_bytes(), seed),
        Cell::Float(value) => xxh3_64_with_seed(&value.to_le_bytes(), seed),
        Cell::Text(_) | Cell::Bytes(_) => xxh3_64_with_seed(cell.bytes(), seed),
        Cell::List(cells) => cells.iter().fold(seed, |seed, cell| hash(cell, seed)),
    }
}

pub(crate) fn index_keys(arrays: &[ArrayRef]) -> Result<Vec<i64>> {
    if let [array] = arrays
        && is_ordered(array.data_type())
    {
        let numbers = cast(array, &DataType::Int64)?;
        return Ok(numbers
            .as_primitive::<Int64Type>()
            .iter()
            .map(|key| key.unwrap_or(i64::MIN))
            .collect());
    }
    let key = |row| arrays.iter().fold(0, |seed, array| hash(&Cell::at(array, row), seed)) as i64;
    Ok((0..arrays.first().map_or(0, |array| array.len())).map(key).collect())
}

/// The keys that a lookup wants.
pub(crate) enum KeySet {
    /// Sorted, without duplicates.
    Listed(Vec<i64>),
    Range(RangeInclusive<i64>),
}

impl KeySet {
    pub(crate) fn of(arrays: &[ArrayRef]) -> Result<Self> {
        let mut keys = index_keys(arrays)?;
        keys.sort_unstable();
        keys.dedup();
        Ok(Self::Listed(keys))
    }

    pub(crate) fn contains(&self, key: i64) -> bool {
        match self {
            Self::Listed(keys) => keys.binary_search(&key).is_ok(),
            Self::Range(range) => range.contains(&key),
        }
    }

    /// The positions of the wanted keys in a sorted index.
    pub(super) fn positions(&self, index: &[i64]) -> Vec<usize> {
        let wanted = match self {
            Self::Listed(keys) => keys,
            Self::Range(range) => {
                return (index.partition_point(|key| key < range.start())
                    ..index.partition_point(|key| key <= range.end()))
                    .collect();
            }
        };
        let (mut found, mut next, mut position) = (Vec::new(), 0, 0);
        while let (Some(&key), Some(&here)) = (wanted.get(next), index.get(position)) {
            match key.cmp(&here) {
                std::cmp::Ordering::Less => next += gallop(&wanted[next..], here),
                std::cmp::Ordering::Greater => position += gallop(&index[position..], key),
                std::cmp::Ordering::Equal => {
                    found.push(position);
                    position += 1;
                }
            }
        }
        found
    }
}

/// How many of the sorted keys are below `bound`. It is quick when those are few.
fn gallop(keys: &[i64], bound: i64) -> usize {
    let mut reach = 1;
    while reach < keys.len() && keys[reach] < bound {
        reach *= 2;
    }
    reach / 2 + keys[reach / 2..reach.min(keys.len())].partition_point(|&key| key < bound)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_position_of_every_wanted_key_is_found() {
        let index = Vec::from_iter((0..200).map(|n| n / 3 * 2));
        let sets = [
            KeySet::Listed(vec![-1, 0, 5, 6, 100, 132, 999]),
            KeySet::Range(7..=12),
            KeySet::Listed(vec![]),
        ];
        for set in sets {
            assert_eq!(
                set.positions(&index),
                Vec::from_iter((0..200).filter(|&at| set.contains(index[at])))
            );
        }
    }
}
