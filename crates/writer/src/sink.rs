//! Writes rows as JSON Lines, CSV or Parquet, losing no value.

use std::io::Write;
use std::sync::Arc;

use deltalake::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use deltalake::arrow::compute::cast;
use deltalake::arrow::datatypes::{DataType, FieldRef, Float64Type, SchemaRef};
use deltalake::arrow::error::ArrowError;
use deltalake::arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, make_encoder,
};
use deltalake::arrow::{csv, json};
use deltalake::parquet::arrow::ArrowWriter;
use deltalake::parquet::basic::Compression;
use deltalake::parquet::file::properties::WriterProperties;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportFormat {
    JsonLines,
    Csv,
    Parquet,
}

pub(crate) enum Sink<W: Write + Send> {
    JsonLines(json::Writer<W, LineDelimited>),
    Csv(Box<csv::Writer<W>>),
    Parquet(Box<ArrowWriter<W>>),
}

type Written<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn json_options() -> EncoderOptions {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(ExactFloats))
}

impl<W: Write + Send> Sink<W> {
    pub(crate) fn new(format: ExportFormat, schema: SchemaRef, output: W) -> Written<Self> {
        Ok(match format {
            ExportFormat::JsonLines => {
                let builder = json::WriterBuilder::new().with_explicit_nulls(true);
                Self::JsonLines(builder.with_encoder_factory(Arc::new(ExactFloats)).build(output))
            }
            ExportFormat::Csv => Self::Csv(csv::Writer::new(output).into()),
            ExportFormat::Parquet => {
                let properties =
                    WriterProperties::builder().set_max_row_group_bytes(Some(32 << 20));
                let properties =
                    properties.set_compression(Compression::ZSTD(Default::default())).build();
                Self::Parquet(ArrowWriter::try_new(output, schema, Some(properties))?.into())
            }
        })
    }

    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Written {
        match self {
            Self::JsonLines(writer) => writer.write(batch)?,
            Self::Csv(writer) => {
                let schema = batch.schema();
                let columns = schema
                    .fields()
                    .iter()
                    .zip(batch.columns())
                    .map(|(field, column)| Ok((field.name(), flat(field, column)?)));
                writer.write(&RecordBatch::try_from_iter(
                    columns.collect::<Result<Vec<_>, ArrowError>>()?,
                )?)?;
            }
            Self::Parquet(writer) => writer.write(batch)?,
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Written {
        let mut output = match self {
            Self::JsonLines(writer) => writer.into_inner(),
            Self::Csv(writer) => writer.into_inner(),
            Self::Parquet(writer) => writer.into_inner()?,
        };
        Ok(output.flush()?)
    }
}

/// CSV has no arrays, so they are written as JSON.
fn flat(field: &FieldRef, column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    if !column.data_type().is_nested() {
        return Ok(column.clone());
    }
    let options = json_options();
    let mut encoder = make_encoder(field, column, &options)?;
    let text = |row: usize| {
        let mut text = Vec::new();
        column.is_valid(row).then(|| encoder.encode(row, &mut text))?;
        String::from_utf8(text).ok()
    };
    Ok(Arc::new((0..column.len()).map(text).collect::<StringArray>()))
}

/// Arrow writes NaN and the infinities as JSON's null. This writes them as strings.
#[derive(Debug)]
struct ExactFloats;

struct FloatEncoder<'a> {
    values: ArrayRef,
    finite: NullableEncoder<'a>,
}

static PLAIN_OPTIONS: std::sync::LazyLock<EncoderOptions> =
    std::sync::LazyLock::new(EncoderOptions::default);

impl EncoderFactory for ExactFloats {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        if !array.data_type().is_floating() {
            return Ok(None);
        }
        let encoder = FloatEncoder {
            values: cast(array, &DataType::Float64)?,
            finite: make_encoder(field, array, &PLAIN_OPTIONS)?,
        };
        Ok(Some(NullableEncoder::new(Box::new(encoder), array.nulls().cloned())))
    }
}

impl Encoder for FloatEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.values.as_primitive::<Float64Type>().value(row) {
            f64::INFINITY => out.extend_from_slice(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend_from_slice(b"\"-Infinity\""),
            value if value.is_nan() => out.extend_from_slice(b"\"NaN\""),
            _ => self.finite.encode(row, out),
        }
    }
}
