//! Takes rows from a source's own record batches, and gives stored rows back as such.

use deltalake::arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use deltalake::arrow::compute::cast;
use deltalake::arrow::datatypes::FieldRef;
use deltalake::arrow::error::ArrowError;
use waldelta_model::{Column, ColumnType, RESCUED, Role, RowKey, TableSchema};

use super::{Rows, arrow_schema};

fn refusal(column: &str, reason: &str) -> ArrowError {
    ArrowError::InvalidArgumentError(format!("column {column:?} {reason}"))
}

/// The batch's values for `field`, or NULLs if it has none. Only the name of a list's element may
/// differ, since any other cast could change a value unnoticed.
fn values_for(field: &FieldRef, batch: &RecordBatch) -> Result<ArrayRef, ArrowError> {
    let wanted = field.data_type();
    match batch.column_by_name(field.name()) {
        None => Ok(new_null_array(wanted, batch.num_rows())),
        Some(values) if values.data_type().equals_datatype(wanted) => cast(values, wanted),
        Some(values) => {
            Err(refusal(field.name(), &format!("is {}, and not {wanted}", values.data_type())))
        }
    }
}

impl Rows {
    /// Takes a batch's columns by name, without copying their values.
    ///
    /// The batch must have each of the source's columns in exactly its Arrow type, and may have
    /// `_rescued`. Times are in microseconds, and in the zone `UTC` if they have one. The caller must keep
    /// dates and times within the years 1 to 9999, and decimals within their precision.
    pub fn from_arrow(schema: &TableSchema, batch: &RecordBatch) -> Result<Self, ArrowError> {
        Self::from_arrow_having(schema, batch, 0..schema.source_columns().len())
    }

    /// As [`Rows::from_arrow`], but only the columns at `required` must be there. The others are NULL.
    pub(crate) fn from_arrow_having(
        schema: &TableSchema,
        batch: &RecordBatch,
        required: impl IntoIterator<Item = usize>,
    ) -> Result<Self, ArrowError> {
        let mut required = required.into_iter().map(|column| &schema.columns[column].name);
        if let Some(name) = required.find(|name| batch.column_by_name(name).is_none()) {
            return Err(refusal(name, "is missing"));
        }
        for name in batch.schema_ref().fields().iter().map(|field| field.name()) {
            let is_named = |column: &Column| column.name == *name;
            if name != RESCUED && !schema.columns_that_are(Role::Source).any(is_named) {
                return Err(refusal(name, "is not among the table's source columns"));
            }
        }
        let fields = arrow_schema(&schema.columns);
        let columns = fields.fields().iter().map(|field| values_for(field, batch));
        let rows = Self(RecordBatch::try_new(fields.clone(), columns.collect::<Result<_, _>>()?)?);
        rows.check_values(schema)?;
        Ok(rows)
    }

    /// Refuses the values under which a stored row could not be found again.
    fn check_values(&self, schema: &TableSchema) -> Result<(), ArrowError> {
        for (position, (column, values)) in schema.columns.iter().zip(self.0.columns()).enumerate()
        {
            let is_key = matches!(&schema.key, RowKey::Unique(key) if key.contains(&position));
            if is_key && values.null_count() > 0 {
                return Err(refusal(&column.name, "is part of the key, and has a NULL"));
            }
            if column.column_type == ColumnType::NonEmptyString
                && values.as_string::<i32>().iter().any(|text| text == Some(""))
            {
                return Err(refusal(&column.name, "has an empty text, which Delta reads as NULL"));
            }
        }
        Ok(())
    }

    /// The rows as a batch. Its last column is `_rescued`.
    pub fn as_arrow(&self) -> &RecordBatch {
        &self.0
    }
}
