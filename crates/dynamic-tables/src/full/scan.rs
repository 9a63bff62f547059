//! Feeds DataFusion the live rows of a table's files, or rows from memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::PartitionStream;
use waldelta_writer::LiveFile;

use super::Effort;
use super::expression::name;
use crate::error::{Error, Result};
use crate::lake::Reader;
use crate::values::{Batch, Var};

const BATCH_ROWS: usize = 8192;

pub(super) fn schema(vars: &[Var]) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(
        vars.iter().map(|var| Field::new(name(var.id), var.ty.arrow(), true)),
    )))
}

fn record_batch(batch: &Batch, vars: &[Var], schema: &SchemaRef) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(batch.rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), batch.arrays(vars)?, &options)?)
}

pub(super) fn of_batch(batch: &Batch, vars: &[Var]) -> Result<Arc<dyn TableProvider>> {
    let schema = schema(vars);
    let whole = record_batch(batch, vars, &schema)?;
    let slices = (0..batch.rows)
        .step_by(BATCH_ROWS)
        .map(|start| whole.slice(start, BATCH_ROWS.min(batch.rows - start)));
    Ok(Arc::new(MemTable::try_new(schema, vec![slices.collect()])?))
}

/// How a table's rows are spread over streams and batches.
#[derive(Clone, Copy)]
pub(super) struct Sizing {
    pub(super) partitions: usize,
    /// An operator can spill only if several batches fit in its share of the memory.
    pub(super) batch_bytes: usize,
}

/// The pieces are copies, since a slice would be charged for all its batch.
fn pieces(batch: Batch, most_bytes: usize) -> Result<Vec<Batch>> {
    let count = batch.bytes().div_ceil(most_bytes).min(batch.rows);
    if count <= 1 {
        return Ok(vec![batch]);
    }
    let rows = Vec::from_iter(0..batch.rows as u32);
    rows.chunks(batch.rows.div_ceil(count)).map(|rows| batch.take(rows)).collect()
}

#[derive(Clone)]
struct Files {
    reader: Reader,
    files: Vec<LiveFile>,
    schema: SchemaRef,
    effort: Effort,
    batch_bytes: usize,
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} files", self.files.len())
    }
}

impl PartitionStream for Files {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut builder = RecordBatchReceiverStreamBuilder::new(self.schema.clone(), 2);
        let (sender, Self { reader, files, schema, effort, batch_bytes }) =
            (builder.tx(), self.clone());
        builder.spawn_blocking(move || {
            let send = |batch: Batch| {
                effort.rows_read.fetch_add(batch.rows as u64, Relaxed);
                for piece in pieces(batch, batch_bytes)? {
                    let piece = record_batch(&piece, &reader.vars, &schema)?;
                    sender.blocking_send(Ok(piece)).map_err(|_| Error::Interrupted)?;
                }
                Ok(())
            };
            Ok(files.iter().try_for_each(|file| reader.scan(file, send))?)
        });
        builder.build()
    }
}

pub(super) fn of_table(
    reader: Reader,
    Sizing { partitions, batch_bytes }: Sizing,
    effort: &Effort,
) -> Result<Arc<dyn TableProvider>> {
    let (schema, mut files) =
        (schema(&reader.vars), Vec::from_iter(reader.version.files().cloned()));
    files.sort_by_key(|file| std::cmp::Reverse(file.rows));
    let mut shares = vec![(0, Vec::new()); partitions.min(files.len()).max(1)];
    for file in files {
        if let Some((rows, own)) = shares.iter_mut().min_by_key(|(rows, _)| *rows) {
            *rows += u64::from(file.rows);
            own.push(file);
        }
    }
    let partition = |(_, files)| {
        Arc::new(Files {
            reader: reader.clone(),
            files,
            schema: schema.clone(),
            effort: effort.clone(),
            batch_bytes,
        }) as Arc<dyn PartitionStream>
    };
    Ok(Arc::new(StreamingTable::try_new(
        schema.clone(),
        shares.into_iter().map(partition).collect(),
    )?))
}
