//! This module cuts bytes into records. A record that cannot be parsed is rejected, and the others go on. Only
//! a file or a request that cannot be understood at all is an error.

pub(crate) mod columnar;
mod csv;
mod debezium;
pub(crate) mod feeder;
mod json;
#[cfg(feature = "kafka")]
pub(crate) mod registry;

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::definition::Format;
use crate::error::Result;
use crate::shape::Shaper;

/// The most bytes of one record.
pub(crate) const LONGEST_RECORD: usize = 16 << 20;
/// Records are passed on after about so many bytes.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub(crate) fn open<'a>(self, bytes: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::None => Box::new(bytes),
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
            Self::Zstd => Box::new(zstd::Decoder::new(bytes)?),
        })
    }
}

/// Reads a whole file or request in any format but Parquet, which cannot be read in order.
pub(crate) fn read(format: Format, bytes: impl Read, shaper: &mut Shaper<'_>) -> Result<()> {
    let (mut text, encoding) = (DecodeReaderBytesBuilder::new(), shaper.pipe.csv.encoding);
    text.utf8_passthru(true).strip_bom(true).bom_override(true);
    match format {
        Format::Csv => csv::read(
            text.encoding(encoding).utf8_passthru(encoding.is_none()).build(bytes),
            shaper,
        ),
        Format::Avro => columnar::read_avro(bytes, shaper),
        _ => json::read(text.build(bytes), format, shaper),
    }
}
