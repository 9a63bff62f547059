//! The table of a pipe's rejected records. It is created with the first of them.
//!
//! It commits before the pipe's own table does, so a crash between the two has records rejected again. Their
//! origin is this table's key, so they are then replaced, and never doubled.

use std::sync::Arc;

use deltalake::arrow::array::{
    ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, StringArray,
    TimestampMicrosecondArray, new_null_array,
};
use deltalake::arrow::datatypes::DataType;
use waldelta_model::{
    Column, ColumnType, Mode, Origin, PIPE_JSON_PROPERTY, RowKey, TableLayout, TableSchema,
};
use waldelta_writer::{Destination, Position, TableWriter, Version, arrow_schema};

use super::rows::RowWriter;
use crate::error::Result;
use crate::step::{Batch, Rejected};

const RECORD: usize = 2;

pub(super) struct RejectedTable {
    pub(super) rows: RowWriter,
    schema: Arc<TableSchema>,
    has_staged: bool,
}

fn schema() -> TableSchema {
    use ColumnType::{Binary, String, Timestamp};
    let columns =
        [("origin", String), ("reason", String), ("record", Binary), ("rejected_at", Timestamp)];
    let column = |((name, own), attnum)| Column {
        origin: Some(Origin { table: 0, attnum }),
        ..Column::new(name, own)
    };
    // Rows are hardly ever replaced, so every reader may as well be able to open it.
    let layout = TableLayout { copy_on_write: true, ..TableLayout::default() };
    let columns = columns.into_iter().zip(1..).map(column).collect();
    TableSchema { columns, key: RowKey::Unique(vec![0]), layout, mode: Mode::Mirror, window: None }
}

impl RejectedTable {
    pub(super) fn open(destination: Destination) -> Result<Self> {
        let schema = Arc::new(schema());
        let version = Version::open(&destination, None)?;
        let mut rows =
            RowWriter::new(destination, version.as_ref().map(|it| it.number), Position::default());
        if version.is_some() {
            rows.resume(&schema)?;
        }
        rows.position =
            rows.writer.as_ref().map(|writer| writer.position().clone()).unwrap_or_default();
        rows.properties.push((PIPE_JSON_PROPERTY, "[]".into()));
        Ok(Self { rows, schema, has_staged: false })
    }

    pub(super) fn len(&self) -> u64 {
        self.rows.writer.as_ref().and_then(TableWriter::head).map_or(0, |head| head.rows)
    }

    fn push_columns(&mut self, columns: Vec<ArrayRef>) -> Result<()> {
        let rows = RecordBatch::try_new(arrow_schema(&self.schema.columns), columns)?;
        self.has_staged = true;
        let are_deletes = vec![false; rows.num_rows()];
        self.rows.push(Batch {
            schema: self.schema.clone(),
            rows,
            are_deletes,
            unchanged: Vec::new(),
        })
    }

    pub(super) fn push(&mut self, all: &[Rejected]) -> Result<()> {
        let now =
            TimestampMicrosecondArray::from_value(chrono::Utc::now().timestamp_micros(), all.len());
        self.push_columns(vec![
            Arc::new(StringArray::from_iter_values(all.iter().map(|it| &it.origin))),
            Arc::new(StringArray::from_iter_values(all.iter().map(|it| &it.reason))),
            Arc::new(BinaryArray::from_iter(all.iter().map(|it| it.record.as_ref()))),
            Arc::new(now.with_timezone("UTC")),
            new_null_array(&DataType::Utf8, all.len()),
        ])
    }

    /// Takes the bytes out of all rows, since they may have text that is hidden now.
    pub(super) fn withhold_records(&mut self) -> Result<()> {
        let Some(version) = Version::open(&self.rows.destination, None)? else { return Ok(()) };
        super::read_rows(&version, &self.schema.clone().columns, |rows| {
            let mut columns = rows.columns().to_vec();
            columns[RECORD] = new_null_array(&DataType::Binary, rows.num_rows());
            self.push_columns(columns)
        })
    }

    /// Deletes the rows that have this text in their bytes, which any have of the empty one.
    pub(super) fn delete_having(&mut self, text: &str) -> Result<u64> {
        let has = |record: Option<&[u8]>| {
            Some(memchr::memmem::find(record.unwrap_or_default(), text.as_bytes()).is_some())
        };
        let test = |rows: &RecordBatch| {
            Ok(BooleanArray::from_iter(rows.column(0).as_binary::<i32>().iter().map(has)))
        };
        self.has_staged |= self.rows.writer.is_some();
        self.rows.delete(&self.schema.columns[RECORD..=RECORD], test)
    }

    pub(super) fn commit(&mut self, offsets: &Position) -> Result<()> {
        if std::mem::take(&mut self.has_staged) {
            let is_ahead =
                |&(input, offset): &(&str, u64)| self.rows.position.offset(input) < Some(offset);
            self.rows.commit(&offsets.iter().filter(is_ahead).collect())?;
        }
        Ok(())
    }
}
