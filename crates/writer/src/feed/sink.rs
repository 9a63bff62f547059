//! Writes rows as JSON Lines, CSV or Parquet, losing no value.

use std::borrow::Cow;
use std::io::Write;
use std::sync::Arc;

use deltalake::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use deltalake::arrow::compute::cast;
use deltalake::arrow::datatypes::{DataType, Field, FieldRef, Float64Type, SchemaRef};
use deltalake::arrow::error::ArrowError;
use deltalake::arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, make_encoder,
};
use deltalake::arrow::{csv, json};
use deltalake::parquet::arrow::ArrowWriter;

use crate::files::portable_properties;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportFormat {
    JsonLines,
    Csv,
    /// CSV in which no text can be taken for a spreadsheet's formula.
    SpreadsheetCsv,
    Parquet,
}

/// Writes batches of one schema in an [`ExportFormat`].
pub enum Sink<W: Write + Send> {
    JsonLines(json::Writer<W, LineDelimited>),
    Csv { writer: Box<csv::Writer<W>>, escapes_formulas: bool },
    Parquet(Box<ArrowWriter<W>>),
}

type Written<T = ()> = Result<T, Box<dyn std::error::Error>>;

impl<W: Write + Send> Sink<W> {
    pub fn new(format: ExportFormat, schema: SchemaRef, output: W) -> Written<Self> {
        Ok(match format {
            ExportFormat::JsonLines => {
                let builder = json::WriterBuilder::new().with_explicit_nulls(true);
                Self::JsonLines(builder.with_encoder_factory(Arc::new(ExactFloats)).build(output))
            }
            ExportFormat::Csv | ExportFormat::SpreadsheetCsv => Self::Csv {
                writer: csv::Writer::new(output).into(),
                escapes_formulas: format == ExportFormat::SpreadsheetCsv,
            },
            ExportFormat::Parquet => {
                let properties =
                    portable_properties(&schema).set_max_row_group_bytes(Some(32 << 20)).build();
                Self::Parquet(ArrowWriter::try_new(output, schema, Some(properties))?.into())
            }
        })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Written {
        match self {
            Self::JsonLines(writer) => writer.write(batch)?,
            Self::Csv { writer, escapes_formulas } => {
                let mut columns = Vec::new();
                for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                    let (name, column) = (field.name().as_str(), flattened(column)?);
                    columns.push(match escapes_formulas {
                        true => (as_text(name), without_formulas(column)),
                        false => (name.into(), column),
                    });
                }
                writer.write(&RecordBatch::try_from_iter(columns)?)?;
            }
            Self::Parquet(writer) => writer.write(batch)?,
        }
        Ok(())
    }

    pub fn finish(self) -> Written {
        let mut output = match self {
            Self::JsonLines(writer) => writer.into_inner(),
            Self::Csv { writer, .. } => writer.into_inner(),
            Self::Parquet(writer) => writer.into_inner()?,
        };
        Ok(output.flush()?)
    }
}

/// A spreadsheet takes a cell that starts with an apostrophe for text.
fn as_text(cell: &str) -> Cow<'_, str> {
    let is_formula = cell.starts_with(['\t', '\r', '\n'])
        || cell.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula { format!("'{cell}").into() } else { cell.into() }
}

fn without_formulas(column: ArrayRef) -> ArrayRef {
    match column.as_string_opt::<i32>() {
        Some(texts) => Arc::new(StringArray::from_iter(texts.iter().map(|cell| cell.map(as_text)))),
        None => column,
    }
}

/// Arrays and structs as JSON text, and other values as they are. Without the fields that are NULL, a struct's text
/// stays the same when its type gains a field.
pub fn flattened(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    if !column.data_type().is_nested() {
        return Ok(column.clone());
    }
    let field = Field::new("", column.data_type().clone(), true).into();
    let options = EncoderOptions::default().with_encoder_factory(Arc::new(ExactFloats));
    let mut encoder = make_encoder(&field, column, &options)?;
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
