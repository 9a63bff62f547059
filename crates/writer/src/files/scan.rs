//! Reads stored rows back: for unchanged values, the index, compaction and `verify`.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use deltalake::arrow::array::{ArrayRef, BooleanArray, RecordBatch, StringArray, new_null_array};
use deltalake::arrow::datatypes::{FieldRef, SchemaRef};
use deltalake::parquet::arrow::arrow_reader::{ArrowReaderOptions, RowSelection};
use deltalake::parquet::arrow::async_reader::AsyncFileReader;
use deltalake::parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use deltalake::parquet::errors::{ParquetError, Result as ParquetResult};
use deltalake::parquet::file::metadata::{
    PageIndexPolicy, ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader,
};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use roaring::RoaringBitmap;
use waldelta_model::Column;
use waldelta_storage::Folder;

use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::{self, Add};
use crate::rows::{Rows, arrow_schema, cast_by_name};
use crate::threads::block_on;

const BATCH_BYTES: i64 = 4 << 20;
const BATCH_ROWS: i64 = 8192;
const FOOTER_GUESS: u64 = 64 << 10;

struct StoredFile {
    folder: Folder,
    name: String,
    size: u64,
    /// The file's end, which is all of a small file, and where it starts.
    tail: Option<(u64, Bytes)>,
    page_index: PageIndexPolicy,
}

impl StoredFile {
    async fn fetch(&mut self, ranges: Vec<Range<u64>>) -> ParquetResult<Vec<Bytes>> {
        if ranges.iter().any(|range| range.start > range.end || range.end > self.size) {
            return Err(ParquetError::EOF(format!("{} is cut short", self.name)));
        }
        if let Some((start, tail)) = &self.tail
            && ranges.iter().all(|range| range.start >= *start)
        {
            let slice =
                |r: &Range<u64>| tail.slice((r.start - start) as usize..(r.end - start) as usize);
            return Ok(ranges.iter().map(slice).collect());
        }
        let fetched = self.folder.get_ranges(&self.name, &ranges).await;
        let fetched = fetched.map_err(|error| ParquetError::External(error.into()))?;
        let complete =
            |(bytes, range): (&Bytes, &Range<u64>)| bytes.len() as u64 == range.end - range.start;
        if !fetched.iter().zip(&ranges).all(complete) {
            return Err(ParquetError::EOF(format!("{} is cut short", self.name)));
        }
        Ok(fetched)
    }
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        async { Ok(self.fetch(vec![range]).await?.pop().unwrap_or_default()) }.boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        self.fetch(ranges).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        async {
            let (start, size) = (self.size.saturating_sub(FOOTER_GUESS), self.size);
            self.tail = Some((start, self.get_bytes(start..size).await?));
            // A chunk that is copied keeps the encodings of its pages, by which readers trust its dictionary.
            // Only a footer with offsets is copied from.
            let is_mask_enough = self.page_index == PageIndexPolicy::Skip;
            let options = ParquetMetaDataOptions::new().with_encoding_stats_as_mask(is_mask_enough);
            let reader = ParquetMetaDataReader::new()
                .with_offset_index_policy(self.page_index)
                .with_metadata_options(Some(options));
            Ok(Arc::new(reader.load_and_finish(self, size).await?))
        }
        .boxed()
    }
}

fn open(
    destination: &Destination,
    add: &Add,
    page_index: PageIndexPolicy,
) -> Result<ParquetRecordBatchStreamBuilder<StoredFile>, WriterError> {
    let (folder, name) = (destination.folder.clone(), log::stored_name(&add.path));
    let file = StoredFile { folder, name, size: add.size, tail: None, page_index };
    Ok(block_on(ParquetRecordBatchStreamBuilder::new(file))?)
}

pub(crate) fn footer(
    destination: &Destination,
    add: &Add,
) -> Result<Arc<ParquetMetaData>, WriterError> {
    Ok(open(destination, add, PageIndexPolicy::Skip)?.metadata().clone())
}

pub(super) fn footer_with_offsets(
    destination: &Destination,
    add: &Add,
) -> Result<Arc<ParquetMetaData>, WriterError> {
    Ok(open(destination, add, PageIndexPolicy::Optional)?.metadata().clone())
}

pub(crate) fn count_rows(destination: &Destination, add: &Add) -> Result<usize, WriterError> {
    Ok(footer(destination, add)?.file_metadata().num_rows() as usize)
}

/// Files lack their partition columns and those added later, and other engines choose other physical types.
pub(super) fn conform(
    batch: &RecordBatch,
    add: &Add,
    schema: &SchemaRef,
) -> Result<Rows, WriterError> {
    let column = |field: &FieldRef| {
        let partition = add.partition_values.get(field.name()).map(|value| {
            let value = value.as_deref().filter(|value| !value.is_empty());
            Arc::new(StringArray::from(vec![value; batch.num_rows()])) as ArrayRef
        });
        match partition.as_ref().or(batch.column_by_name(field.name())) {
            Some(stored) => cast_by_name(stored, field.data_type()),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        }
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_, _>>()?;
    Ok(Rows(RecordBatch::try_new(schema.clone(), columns)?))
}

/// Passes `columns` and `_rescued` of a file's rows to `consume`, in order, deleted or not. With
/// `only`, which is sorted, it reads just the pages that hold those rows.
pub(crate) fn read_file(
    destination: &Destination,
    add: &Add,
    columns: &[Column],
    only: Option<&[u32]>,
    mut consume: impl FnMut(Rows) -> Result<(), WriterError>,
) -> Result<(), WriterError> {
    let schema = arrow_schema(columns);
    let page_index = if only.is_some() { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip };
    let mut file = open(destination, add, page_index)?;
    let groups = file.metadata().row_groups().iter();
    let row_bytes = groups.map(|g| g.total_byte_size() / g.num_rows().max(1)).max().unwrap_or(0);
    let stored = file.schema().fields().iter().enumerate();
    let wanted = stored.filter(|(_, field)| schema.field_with_name(field.name()).is_ok());
    let mask = ProjectionMask::roots(file.parquet_schema(), wanted.map(|(position, _)| position));
    if let Some(rows) = only {
        let total = file.metadata().file_metadata().num_rows() as usize;
        if rows.last().is_some_and(|&last| last as usize >= total) {
            return Err(WriterError::damaged(format!("{} has too few rows", add.path)));
        }
        let ranges = rows.iter().map(|&row| row as usize..row as usize + 1);
        file = file.with_row_selection(RowSelection::from_consecutive_ranges(ranges, total));
    }
    let batch_rows = (BATCH_BYTES / row_bytes.max(1)).clamp(1, BATCH_ROWS) as usize;
    let mut batches = file.with_projection(mask).with_batch_size(batch_rows).build()?;
    let mut unread = only.map_or(usize::MAX, <[u32]>::len);
    while let Some(batch) = block_on(batches.try_next())? {
        destination.note_progress();
        unread = unread.saturating_sub(batch.num_rows());
        if unread == 0 {
            // The reader still has the pages, which may be a huge value's.
            drop(batches);
            return consume(conform(&batch, add, &schema)?);
        }
        consume(conform(&batch, add, &schema)?)?;
    }
    Ok(())
}

/// As [`read_file`], without the deleted rows.
pub(crate) fn read_live_rows(
    destination: &Destination,
    add: &Add,
    deleted: &RoaringBitmap,
    columns: &[Column],
    mut consume: impl FnMut(Rows) -> Result<(), WriterError>,
) -> Result<(), WriterError> {
    let mut start = 0u32;
    read_file(destination, add, columns, None, |mut rows| {
        let range = start..start + rows.len() as u32;
        start = range.end;
        if deleted.range_cardinality(range.clone()) > 0 {
            let mut live = vec![true; rows.len()];
            deleted.range(range.clone()).for_each(|row| live[(row - range.start) as usize] = false);
            rows = rows.filter(live)?;
        }
        consume(rows)
    })
}

/// The numbers of the file's rows for which `test`, given `columns`, is true. Deleted ones are among them.
pub(crate) fn select(
    destination: &Destination,
    add: &Add,
    columns: &[Column],
    test: impl Fn(&Rows) -> Result<BooleanArray, WriterError>,
) -> Result<RoaringBitmap, WriterError> {
    let (mut selected, mut numbers) = (RoaringBitmap::new(), 0..);
    read_file(destination, add, columns, None, |rows| {
        let passed = test(&rows)?;
        selected.extend(
            passed.iter().zip(&mut numbers).filter_map(|(passes, row)| passes?.then_some(row)),
        );
        Ok(())
    })?;
    Ok(selected)
}
