//! The formats that state their own types: Parquet, Avro's container files, and Arrow's stream.

use std::io::{BufReader, Read};

use deltalake::arrow::array::RecordBatch;
use deltalake::arrow::datatypes::{DataType, Field, FieldRef, Schema, TimeUnit};
use deltalake::arrow::ipc::reader::StreamReader;
use deltalake::arrow::ipc::root_as_message;
use deltalake::parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use deltalake::parquet::basic::Type as PhysicalType;
use deltalake::parquet::errors::ParquetError;
use deltalake::parquet::file::reader::ChunkReader;
use waldelta_writer::{WriterError, catch_panic};

use super::{CHUNK_BYTES, LONGEST_RECORD};
use crate::error::{Error, Result};
use crate::shape::{CHUNK_RECORDS, Origin, Shaper};

/// The libraries may panic on damaged input, which must count as that.
pub(crate) fn guarded<T, E: ToString>(
    format: &str,
    read: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let result = catch_panic(|| Ok::<_, WriterError>(read().map_err(|error| error.to_string())));
    let result = result.unwrap_or(Err("its parts do not agree".into()));
    result.map_err(|reason| Error::Unreadable(format!("it cannot be read as {format}: {reason}")))
}

fn read_batches<E: ToString>(
    format: &str,
    mut batches: impl Iterator<Item = Result<RecordBatch, E>>,
    shaper: &mut Shaper<'_>,
) -> Result<()> {
    let mut rows = 1..;
    while let Some(batch) = guarded(format, || batches.next().transpose())? {
        for start in (0..batch.num_rows()).step_by(CHUNK_RECORDS) {
            let slice = batch.slice(start, CHUNK_RECORDS.min(batch.num_rows() - start));
            shaper.batch(
                &slice,
                &Vec::from_iter(rows.by_ref().take(slice.num_rows()).map(Origin::row)),
            )?;
        }
    }
    Ok(())
}

/// `field`, with microseconds for the leaves that are INT96. As nanoseconds, the year 9999 would wrap around.
fn in_micros(field: &FieldRef, are_int96: &mut impl Iterator<Item = bool>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|it| in_micros(it, are_int96)).collect())
        }
        DataType::List(element) => DataType::List(in_micros(element, are_int96)),
        DataType::Map(entries, is_sorted) => {
            DataType::Map(in_micros(entries, are_int96), *is_sorted)
        }
        _ if are_int96.next() == Some(true) => {
            DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
        }
        other => other.clone(),
    };
    Field::clone(field).with_data_type(data_type).into()
}

fn metadata(file: &impl ChunkReader) -> Result<ArrowReaderMetadata, ParquetError> {
    let stated = ArrowReaderMetadata::load(file, ArrowReaderOptions::new())?;
    let mut are_int96 = stated
        .parquet_schema()
        .columns()
        .iter()
        .map(|it| it.physical_type() == PhysicalType::INT96);
    if !are_int96.clone().any(|is| is) {
        return Ok(stated);
    }
    let plain = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let plain = ArrowReaderMetadata::try_new(stated.metadata().clone(), plain)?;
    let schema = Schema::new(Vec::from_iter(
        plain.schema().fields().iter().map(|it| in_micros(it, &mut are_int96)),
    ));
    ArrowReaderMetadata::try_new(
        stated.metadata().clone(),
        ArrowReaderOptions::new().with_schema(schema.into()),
    )
}

pub(crate) fn read_parquet(
    file: impl ChunkReader + 'static,
    shaper: &mut Shaper<'_>,
) -> Result<()> {
    let reader = guarded("Parquet", || {
        metadata(&file).map(|it| ParquetRecordBatchReaderBuilder::new_with_metadata(file, it))
    })?;
    let groups = reader.metadata().row_groups().iter();
    let row_bytes =
        groups.map(|it| it.total_byte_size() / it.num_rows().max(1)).max().unwrap_or(0).max(1)
            as usize;
    if row_bytes > LONGEST_RECORD {
        return Err(Error::TooLarge("its rows are longer than 16 MiB".into()));
    }
    let reader = reader.with_batch_size((CHUNK_BYTES / row_bytes).clamp(1, CHUNK_RECORDS));
    read_batches("Parquet", guarded("Parquet", || reader.build())?, shaper)
}

/// Keeps the store's own error, which Avro's reader would turn into text.
struct Watched<'a, R>(R, &'a mut Option<std::io::Error>);

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).map_err(|error| self.1.insert(error).kind().into())
    }
}

pub(super) fn read_avro(bytes: impl Read, shaper: &mut Shaper<'_>) -> Result<()> {
    // Every block ends with the file's marker. The reader would take a file that is cut short for a whole one.
    struct Tail<R>(R, Vec<u8>);
    impl<R: Read> Read for Tail<R> {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let length = self.0.read(buffer)?;
            self.1.extend(&buffer[length.saturating_sub(16)..length]);
            self.1.drain(..self.1.len().saturating_sub(16));
            Ok(length)
        }
    }
    let mut failure = None;
    let mut bytes = Tail(Watched(bytes, &mut failure), Vec::new());
    let reader = guarded("Avro", || {
        arrow_avro::reader::ReaderBuilder::new().build(BufReader::new(&mut bytes))
    });
    let marker = reader.and_then(|reader| {
        let marker = reader.avro_header().sync();
        read_batches("Avro", reader, shaper).map(|()| marker)
    });
    let Tail(_, tail) = bytes;
    match (failure, marker) {
        (Some(failure), _) => Err(failure.into()),
        (None, Ok(marker)) if marker[..] != tail => {
            Err(Error::Unreadable("it is cut short".into()))
        }
        (None, marker) => marker.map(drop),
    }
}

/// The reader allocates what a message claims to need, so those claims are checked first.
fn check_stream(mut bytes: &[u8]) -> Option<()> {
    while !bytes.is_empty() {
        let (length, rest) = bytes.strip_prefix(&[0xff; 4])?.split_first_chunk()?;
        let (header, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        if header.is_empty() {
            return rest.is_empty().then_some(());
        }
        let message = root_as_message(header).ok()?;
        let (body, rest) = rest.split_at_checked(message.bodyLength().try_into().ok()?)?;
        let batch = message
            .header_as_record_batch()
            .or_else(|| message.header_as_dictionary_batch()?.data());
        if let Some(batch) = batch {
            let mut lengths =
                batch.nodes()?.iter().map(|node| node.length()).chain([batch.length()]);
            (batch.compression().is_none() && lengths.all(|it| it as u64 <= 8 * body.len() as u64))
                .then_some(())?;
        }
        bytes = rest;
    }
    Some(())
}

pub(crate) fn read_arrow(bytes: &[u8], shaper: &mut Shaper<'_>) -> Result<()> {
    let problem = "it is not a whole Arrow IPC stream without compressed buffers. Compress it by Content-Encoding";
    check_stream(bytes).ok_or_else(|| Error::Unreadable(problem.into()))?;
    read_batches("Arrow", guarded("Arrow", || StreamReader::try_new(bytes, None))?, shaper)
}
