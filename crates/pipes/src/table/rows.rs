//! Stages batches into one Delta table, which is created when the first of them shows its columns.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::{BooleanArray, RecordBatch};
use deltalake::arrow::compute::{concat_batches, filter_record_batch, not};
use deltalake::arrow::error::ArrowError;
use waldelta_model::{Column, Mode, RowKey, Stamp, TableLayout, TableSchema};
use waldelta_writer::{
    ArrowChanges, Destination, FileWriter, Head, Operation, Position, Rows, TableWriter,
    WriterError,
};

use crate::error::Result;
use crate::step::Batch;

/// Rows that may replace others are staged in runs of this size. A file of so many is not compacted again.
const RUN_ROWS: usize = 1 << 19;
const RUN_BYTES: usize = 64 << 20;

pub(super) struct RowWriter {
    pub(super) destination: Destination,
    /// None until the table has columns, or is to be replaced.
    pub(super) writer: Option<TableWriter>,
    /// For the next commit.
    pub(super) properties: Vec<(&'static str, String)>,
    /// The name of the column by which older rows are passed over.
    pub(super) order_by: Option<String>,
    /// Whether no two rows have the same key, as when they come from the table itself.
    pub(super) are_distinct: bool,
    /// As last committed.
    pub(super) position: Position,
    /// While there is no writer: the version that the table is known to be at, and that a new one may replace.
    version: Option<u64>,
    /// For each column that the table had before it is replaced, whether the options hide it now.
    pub(super) hidden: BTreeMap<String, bool>,
    /// Has rows that only add to the table.
    output: Option<FileWriter>,
    run: Vec<Batch>,
    run_bytes: usize,
}

/// A table whose columns are not known yet has only `_rescued`.
fn without_columns() -> Arc<TableSchema> {
    let layout = TableLayout { copy_on_write: true, ..TableLayout::default() };
    TableSchema {
        columns: Vec::new(),
        key: RowKey::WholeRow,
        layout,
        mode: Mode::Append,
        window: None,
    }
    .into()
}

impl RowWriter {
    /// `version` is the one that has `position`.
    pub(super) fn new(destination: Destination, version: Option<u64>, position: Position) -> Self {
        let (writer, properties, order_by, are_distinct, hidden, output, run, run_bytes) =
            Default::default();
        Self {
            destination,
            writer,
            properties,
            order_by,
            are_distinct,
            position,
            version,
            hidden,
            output,
            run,
            run_bytes,
        }
    }

    /// A writer opens the newest version. If that is not the one whose offsets we read, its rows would be doubled or lost.
    fn checked(&self, writer: TableWriter) -> Result<TableWriter> {
        match writer.head().map(|head| head.version) {
            found if found == self.version => Ok(writer),
            found => Err(WriterError::Conflict { version: found.unwrap_or(0) }.into()),
        }
    }

    /// Goes on with the rows that the table has.
    pub(super) fn resume(&mut self, schema: &Arc<TableSchema>) -> Result<()> {
        let writer =
            TableWriter::resume(&self.destination, schema.clone(), self.version.unwrap_or(0))?;
        self.writer = Some(self.checked(writer)?);
        Ok(())
    }

    /// Gives the table these columns, with which it is created if it has none.
    pub(super) fn shape(&mut self, schema: &Arc<TableSchema>) -> Result<&mut TableWriter> {
        if self.writer.as_ref().is_some_and(|writer| !Arc::ptr_eq(&writer.schema(), schema)) {
            self.stage()?;
        }
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.replacement(schema.clone())?,
        };
        writer.widen(schema.clone());
        Ok(self.writer.insert(writer))
    }

    fn replacement(&self, schema: Arc<TableSchema>) -> Result<TableWriter> {
        let mut writer =
            TableWriter::open_for_copy(&self.destination, schema, None, String::new())?;
        writer.forget_position();
        self.checked(writer.hiding_columns(self.hidden.clone()))
    }

    pub(super) fn push(&mut self, batch: Batch) -> Result<()> {
        let (schema, are_distinct) = (&batch.schema, self.are_distinct);
        self.shape(schema)?;
        if let Some(writer) = &self.writer
            && (are_distinct || schema.mode == Mode::Append && schema.window.is_none())
        {
            let output = self.output.get_or_insert_with(|| writer.file_writer());
            return Ok(output.write(&Rows::from_arrow(schema, &batch.rows)?)?);
        }
        self.run_bytes += batch.rows.get_array_memory_size();
        self.run.push(batch);
        let rows: usize = self.run.iter().map(|batch| batch.rows.num_rows()).sum();
        if rows >= RUN_ROWS || self.run_bytes >= RUN_BYTES || self.run.len() >= 4096 {
            self.stage()
        } else {
            Ok(())
        }
    }

    fn take_run(&mut self) -> Result<Option<Batch>> {
        let (run, mut start) = (std::mem::take(&mut self.run), 0);
        let Some(first) = run.first() else { return Ok(None) };
        let rows = concat_batches(first.rows.schema_ref(), run.iter().map(|batch| &batch.rows))?;
        let mut whole = Batch {
            schema: first.schema.clone(),
            rows,
            are_deletes: Vec::new(),
            unchanged: Vec::new(),
        };
        for batch in run {
            whole
                .unchanged
                .extend(batch.unchanged.iter().map(|&(row, column)| (start + row, column)));
            whole.are_deletes.extend(batch.are_deletes);
            start += batch.rows.num_rows() as u32;
        }
        self.run_bytes = 0;
        Ok(Some(whole))
    }

    /// Stages all that has been pushed.
    pub(super) fn stage(&mut self) -> Result<()> {
        let (run, output) = (self.take_run()?, self.output.take());
        let Some(writer) = &mut self.writer else { return Ok(()) };
        if let Some(output) = output {
            writer.stage_written(output)?;
        }
        let Some(mut batch) = run else { return Ok(()) };
        let is_ordering = |it: &Column| Some(crate::shape::fold(&it.name)) == self.order_by;
        if let Some(column) = batch.schema.columns.iter().position(is_ordering) {
            let rows = Rows::from_arrow(&batch.schema, &batch.rows)?;
            let are_current = writer.are_current(&rows, &batch.are_deletes, column)?;
            drop(rows);
            batch = batch.filter(&are_current)?;
        }
        Ok(writer.stage_arrow(changes(batch)?)?)
    }

    /// Deletes the rows that pass the test. Returns how many they are.
    pub(super) fn delete(
        &mut self,
        columns: &[Column],
        test: impl Fn(&RecordBatch) -> Result<BooleanArray, ArrowError>,
    ) -> Result<u64> {
        self.stage()?;
        Ok(self.writer.as_mut().map_or(Ok(0), |writer| writer.stage_deletion(columns, test))?)
    }

    /// An input that `offsets` leave out keeps its offset.
    pub(super) fn commit(&mut self, offsets: &Position) -> Result<Head> {
        self.stage()?;
        let position = self.position.iter().chain(offsets.iter()).collect();
        let mut provisional = None;
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => {
                let writer = provisional.insert(self.replacement(without_columns())?);
                writer.widen(without_columns());
                writer
            }
        };
        self.properties.iter().for_each(|(name, value)| writer.set_property(name, value.clone()));
        let head = writer.commit_at(&position)?;
        (self.position, self.version) = (position, Some(head.version));
        Ok(head)
    }
}

fn changes(batch: Batch) -> Result<ArrowChanges, ArrowError> {
    let stamp = Stamp { lsn: Default::default(), time: chrono::Utc::now().timestamp_micros() };
    let upsert =
        if batch.schema.mode == Mode::Append { Operation::Insert } else { Operation::Update };
    let operations = Vec::from_iter(
        batch.are_deletes.iter().map(|&is| (if is { Operation::Delete } else { upsert }, stamp)),
    );
    let are_deletes = BooleanArray::from(batch.are_deletes.clone());
    let (keys, are_new) = (filter_record_batch(&batch.rows, &are_deletes)?, not(&are_deletes)?);
    let Batch { schema, rows, unchanged, .. } = batch.filter(&Vec::from_iter(are_new.values()))?;
    let changes = ArrowChanges::new(schema, operations, Some(&rows), Some(&keys))?;
    Ok(changes.tolerating_absent_rows().leaving_unchanged(unchanged))
}
