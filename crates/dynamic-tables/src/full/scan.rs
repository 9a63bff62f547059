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

#[derive(Clone)]
struct Files {
    reader: Reader,
    files: Vec<LiveFile>,
    schema: SchemaRef,
    effort: Effort,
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
        let (sender, Self { reader, files, schema, effort }) = (builder.tx(), self.clone());
        builder.spawn_blocking(move || {
            let send = |batch: Batch| {
                effort.rows_read.fetch_add(batch.rows as u64, Relaxed);
                sender
                    .blocking_send(Ok(record_batch(&batch, &reader.vars, &schema)?))
                    .map_err(|_| Error::Interrupted)
            };
            Ok(files.iter().try_for_each(|file| reader.scan(file, send))?)
        });
        builder.build()
    }
}

pub(super) fn of_table(
    reader: Reader,
    partitions: usize,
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
        }) as Arc<dyn PartitionStream>
    };
    Ok(Arc::new(StreamingTable::try_new(
        schema.clone(),
        shares.into_iter().map(partition).collect(),
    )?))
}
