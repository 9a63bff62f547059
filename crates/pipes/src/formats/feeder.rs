//! Parses single JSON records, wherever they were cut apart, and passes them on.

use std::mem::take;

use super::debezium::Debezium;
use crate::definition::{Format, Pipe};
use crate::error::Result;
use crate::shape::{CHUNK_RECORDS, Origin, Records, Shaper};
use crate::step::Step;

/// Makes one record of some bytes, or rejects them.
pub(crate) type Parser = for<'a> fn(&'a [u8], Origin, &Pipe, &mut Records<'a>);

fn as_text(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|_| "it is not UTF-8. Save the JSON as UTF-8".into())
}

fn parse_object<'a>(bytes: &'a [u8], origin: Origin, _: &Pipe, records: &mut Records<'a>) {
    match as_text(bytes).and_then(|text| records.frame.read(text, &mut records.fields)) {
        Ok(()) => records.end(origin, bytes, false),
        Err(reason) => records.reject(origin, bytes, reason),
    }
}

/// Gathers records until a shaper can take them together.
pub(crate) enum Feeder<'a> {
    /// The shaper parses each just before it builds its row.
    Plain(Vec<(&'a [u8], Origin, Parser)>),
    /// Each is parsed at once, since it may empty the table.
    Debezium(Debezium, Box<Records<'a>>),
}

impl<'a> Feeder<'a> {
    pub(crate) fn new(format: Format) -> Self {
        match format {
            Format::Debezium => Self::Debezium(Debezium::default(), Box::default()),
            _ => Self::Plain(Vec::new()),
        }
    }

    pub(crate) fn push(
        &mut self,
        bytes: &'a [u8],
        origin: Origin,
        shaper: &mut Shaper<'_>,
    ) -> Result<()> {
        let Self::Debezium(debezium, records) = self else {
            return self.push_with(parse_object, bytes, origin, shaper);
        };
        match as_text(bytes).and_then(|text| debezium.read(text, origin, &shaper.pipe.key, records))
        {
            Ok(true) => return self.flush(shaper).and_then(|()| (shaper.emit)(Step::Delete(None))),
            Ok(false) => {}
            Err(reason) => records.reject(origin, bytes, reason),
        }
        self.flush_if_full(shaper)
    }

    pub(crate) fn push_with(
        &mut self,
        parser: Parser,
        bytes: &'a [u8],
        origin: Origin,
        shaper: &mut Shaper<'_>,
    ) -> Result<()> {
        match self {
            Self::Plain(unparsed) => unparsed.push((bytes, origin, parser)),
            Self::Debezium(_, records) => parser(bytes, origin, shaper.pipe, records),
        }
        self.flush_if_full(shaper)
    }

    fn flush_if_full(&mut self, shaper: &mut Shaper<'_>) -> Result<()> {
        let count = match self {
            Self::Plain(unparsed) => unparsed.len(),
            Self::Debezium(_, records) => records.len(),
        };
        if count >= CHUNK_RECORDS { self.flush(shaper) } else { Ok(()) }
    }

    pub(crate) fn flush(&mut self, shaper: &mut Shaper<'_>) -> Result<()> {
        let pipe = shaper.pipe;
        match self {
            Self::Plain(unparsed) => shaper
                .parse(&take(unparsed), |&(bytes, origin, parser), records| {
                    parser(bytes, origin, pipe, records)
                }),
            Self::Debezium(_, records) => shaper.records(take(records)),
        }
    }
}
