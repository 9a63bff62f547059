//! Reads stored values as the type that their column has now. A struct may have gained fields since.

use std::sync::Arc;

use deltalake::arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray, new_null_array};
use deltalake::arrow::compute::{CastOptions, cast_with_options};
use deltalake::arrow::datatypes::{DataType, FieldRef};
use deltalake::arrow::error::ArrowError;

/// Fails on a value that does not fit. A field that `values` lack is NULL.
pub(crate) fn cast_by_name(values: &ArrayRef, wanted: &DataType) -> Result<ArrayRef, ArrowError> {
    let nulls = values.nulls().cloned();
    Ok(match (values.data_type(), wanted) {
        (stored, _) if stored == wanted => values.clone(),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let child = |field: &FieldRef| match values.as_struct().column_by_name(field.name()) {
                Some(child) => cast_by_name(child, field.data_type()),
                None => Ok(new_null_array(field.data_type(), values.len())),
            };
            let children = fields.iter().map(child).collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new(fields.clone(), children, nulls)?)
        }
        (DataType::List(_), DataType::List(element)) => {
            let list = values.as_list::<i32>();
            let elements = cast_by_name(list.values(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), list.offsets().clone(), elements, nulls)?)
        }
        _ => cast_with_options(values, wanted, &CastOptions { safe: false, ..Default::default() })?,
    })
}
