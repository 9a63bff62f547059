//! What decoded records ask of a pipe's tables.

use std::sync::Arc;

use deltalake::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, Scalar};
use deltalake::arrow::compute::kernels::cmp::{gt_eq, lt, lt_eq};
use deltalake::arrow::compute::{and, filter_record_batch, is_not_null};
use deltalake::arrow::error::ArrowError;
use waldelta_model::{Column, TableSchema};

pub(crate) enum Step {
    Rows(Batch),
    Rejected(Vec<Rejected>),
    /// With None, of all rows.
    Delete(Option<Span>),
}

impl Step {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Rows(batch) => batch.rows.get_array_memory_size(),
            Self::Rejected(all) => {
                all.iter().map(|it| 256 + it.record.as_ref().map_or(0, Vec::len)).sum()
            }
            Self::Delete(_) => 0,
        }
    }
}

pub(crate) struct Batch {
    pub(crate) schema: Arc<TableSchema>,
    /// The schema's columns, and then `_rescued`.
    pub(crate) rows: RecordBatch,
    /// For each row, whether it only names a key to delete.
    pub(crate) are_deletes: Vec<bool>,
    /// Row and column of each cell that keeps its stored value.
    pub(crate) unchanged: Vec<(u32, u32)>,
}

impl Batch {
    pub(crate) fn filter(self, is_kept: &[bool]) -> Result<Self, ArrowError> {
        if !is_kept.contains(&false) {
            return Ok(self);
        }
        let mut next = 0..;
        let places = Vec::from_iter(is_kept.iter().map(|&is| if is { next.next() } else { None }));
        let moved = |&(row, column): &(u32, u32)| Some((places[row as usize]?, column));
        let are_deletes =
            self.are_deletes.iter().zip(is_kept).filter_map(|(&it, is)| is.then_some(it));
        Ok(Self {
            rows: filter_record_batch(&self.rows, &is_kept.to_vec().into())?,
            are_deletes: are_deletes.collect(),
            unchanged: self.unchanged.iter().filter_map(moved).collect(),
            schema: self.schema,
        })
    }
}

pub(crate) struct Rejected {
    /// The same each time that this record is read, and no other record's.
    pub(crate) origin: String,
    pub(crate) reason: String,
    /// None if it may have hidden text.
    pub(crate) record: Option<Vec<u8>>,
}

/// The rows whose value in one column lies between two others. Each bound is an array of one value.
#[derive(Clone)]
pub(crate) struct Span {
    pub(crate) column: Column,
    pub(crate) from: Option<ArrayRef>,
    pub(crate) to: Option<ArrayRef>,
    pub(crate) includes_end: bool,
}

impl Span {
    pub(crate) fn contains(&self, rows: &RecordBatch) -> Result<BooleanArray, ArrowError> {
        let values = rows.column(rows.schema_ref().index_of(&self.column.name)?);
        let mut inside = is_not_null(values)?;
        if let Some(from) = &self.from {
            inside = and(&inside, &gt_eq(values, &Scalar::new(from))?)?;
        }
        if let Some(to) = &self.to {
            let compare = if self.includes_end { lt_eq } else { lt };
            inside = and(&inside, &compare(values, &Scalar::new(to))?)?;
        }
        Ok(inside.iter().map(|is| Some(is == Some(true))).collect())
    }
}

/// One row's `_rescued`: exact texts by name.
pub(crate) fn rescued_in(
    rows: &RecordBatch,
    row: usize,
) -> std::collections::BTreeMap<String, String> {
    let column = rows.columns().last().and_then(|column| column.as_string_opt::<i32>());
    let text = column.filter(|column| column.is_valid(row)).map(|column| column.value(row));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}
