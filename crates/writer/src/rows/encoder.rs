//! Turns a row's values into bytes, for hashing and for grouping.

use deltalake::arrow::array::{Array, ArrayData};
use deltalake::arrow::datatypes::DataType;

use super::Rows;

/// Gives rows a byte form that is equal only for equal values. NULLs leave no trace in it, so
/// adding a column changes no stored row's form.
pub(crate) struct RowEncoder<'a> {
    rows: &'a Rows,
    has_rescued: bool,
    columns: Vec<ArrayData>,
}

impl<'a> RowEncoder<'a> {
    pub(crate) fn new(rows: &'a Rows) -> Self {
        let columns = rows.0.columns().iter().map(|column| column.to_data()).collect();
        Self { rows, has_rescued: rows.has_rescued(), columns }
    }

    pub(crate) fn encode<'b>(
        &self,
        row: usize,
        columns: std::ops::Range<usize>,
        out: &'b mut Vec<u8>,
    ) -> &'b [u8] {
        out.clear();
        let rescued = self.has_rescued.then(|| self.rows.rescued(row));
        for column in columns {
            let tag = column as u16 * 2;
            if self.columns[column].is_valid(row) {
                out.extend_from_slice(&tag.to_le_bytes());
                encode_value(&self.columns[column], row, out);
            }
            let name = || self.rows.0.schema_ref().field(column).name();
            if let Some(text) = rescued.as_ref().and_then(|rescued| rescued.get(name())) {
                out.extend_from_slice(&(tag + 1).to_le_bytes());
                encode_bytes(text.as_bytes(), out);
            }
        }
        out
    }
}

fn encode_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes);
}

fn encode_value(array: &ArrayData, row: usize, out: &mut Vec<u8>) {
    let span = || {
        let offsets = array.buffer::<i32>(0);
        offsets[row] as usize..offsets[row + 1] as usize
    };
    let at = array.offset() + row;
    match array.data_type() {
        DataType::Boolean => out.push(array.buffers()[0][at / 8] >> (at % 8) & 1),
        DataType::Utf8 | DataType::Binary => encode_bytes(&array.buffers()[1][span()], out),
        DataType::List(_) => {
            let elements = &array.child_data()[0];
            out.extend_from_slice(&(span().len() as u32).to_le_bytes());
            for element in span() {
                out.push(elements.is_valid(element).into());
                if elements.is_valid(element) {
                    encode_value(elements, element, out);
                }
            }
        }
        DataType::Struct(_) => {
            for (field, tag) in array.child_data().iter().zip(1u16..) {
                if field.is_valid(at) {
                    out.extend_from_slice(&tag.to_le_bytes());
                    encode_value(field, at, out);
                }
            }
            out.extend_from_slice(&[0, 0]);
        }
        fixed => {
            let width = fixed.primitive_width().unwrap_or(0);
            out.extend_from_slice(&array.buffers()[0][at * width..][..width]);
        }
    }
}
