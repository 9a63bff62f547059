//! Finds the changes that are older than the row which they would replace, by a column that only grows.
//!
//! Each change is judged by those before it alone, so the result does not depend on where batches end. A deleted
//! key leaves no trace, so any later row with it is taken.

use deltalake::arrow::array::{Array, AsArray};
use deltalake::arrow::compute::cast;
use deltalake::arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use foldhash::HashMap;
use waldelta_model::{Column, TableSchema};

use super::lookup::{Describe, Lookup, RankedRow};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::Files;
use crate::index::KeyDeriver;
use crate::rows::Rows;

struct Ordering {
    keys: KeyDeriver,
    column: Column,
}

impl Ordering {
    /// None for NULL.
    fn ranks(&self, rows: &Rows) -> Result<Vec<Option<u128>>, WriterError> {
        let values = rows.0.column(rows.0.schema_ref().index_of(&self.column.name)?);
        let rank = |number: i128| number as u128 ^ 1 << 127;
        if let Some(decimals) = values.as_primitive_opt::<Decimal128Type>() {
            return Ok(decimals.iter().map(|number| number.map(rank)).collect());
        }
        if values.data_type().is_floating() {
            let floats = cast(values, &DataType::Float64)?;
            // The bits of floats with one sign are in the order of their magnitudes.
            let signed = |float: f64| float.signum() as i128 * i128::from(float.abs().to_bits());
            return Ok(floats
                .as_primitive::<Float64Type>()
                .iter()
                .map(|it| it.map(signed).map(rank))
                .collect());
        }
        Ok(rows.numbers(&self.column.name)?.iter().map(|it| it.map(|it| rank(it.into()))).collect())
    }
}

impl Describe for Ordering {
    fn columns(&self) -> Vec<Column> {
        let own = Some(&self.column).filter(|column| !self.keys.columns.contains(column));
        self.keys.columns.iter().chain(own).cloned().collect()
    }

    fn entries(&self, rows: &Rows) -> Result<Vec<Option<RankedRow>>, WriterError> {
        let ranked = self.keys.of_keys(rows)?.into_iter().zip(self.ranks(rows)?);
        Ok(ranked.map(|(key, rank)| Some(RankedRow::new(key, rank?))).collect())
    }
}

/// For each of `rows`, whether it is to be applied. One with a NULL in `column` always is.
pub(crate) fn are_current(
    destination: &Destination,
    schema: &TableSchema,
    (files, lookup): (&mut Files, &mut Lookup),
    (rows, are_deletes): (&Rows, &[bool]),
    column: usize,
) -> Result<Vec<bool>, WriterError> {
    let keys = KeyDeriver::new(schema, destination.owner.pipeline);
    let ordering = Ordering { keys, column: schema.columns[column].clone() };
    let (keys, ranks) = (ordering.keys.of_rows(rows)?, ordering.ranks(rows)?);
    files.load_vectors()?;
    let stored = lookup.open(destination, files.numbered(), &ordering)?;
    let stored = stored.newest(&keys, |entry| entry.is_live_in(files)).into_iter().flatten();
    let mut newest: HashMap<_, _> = stored.map(|entry| (entry.key, entry.rank)).collect();
    let judge = |((key, rank), &is_delete): ((_, Option<u128>), &bool)| {
        if rank.zip(newest.get(&key)).is_some_and(|(rank, &newest)| rank < newest) {
            return false;
        }
        match rank.filter(|_| !is_delete) {
            Some(rank) => newest.insert(key, rank),
            None => newest.remove(&key),
        };
        true
    };
    Ok(keys.into_iter().zip(ranks).zip(are_deletes).map(judge).collect())
}
