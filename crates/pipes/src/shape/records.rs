//! A chunk of records that have been parsed, and where each came from.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::HashMap;
use waldelta_model::ColumnType;

use super::value::{Field, Frame};

/// A format passes on at most so many records at a time. With the limit on columns, that bounds their memory.
pub(crate) const CHUNK_RECORDS: usize = 4096;

/// What is being read.
#[derive(Clone, Copy)]
pub(crate) enum Parcel<'a> {
    /// By a name that a topic which is made anew does not have.
    #[cfg_attr(not(feature = "kafka"), expect(dead_code))]
    Topic(&'a str),
    /// `tag` tells the file's versions apart.
    File {
        name: &'a str,
        tag: u64,
    },
    Request {
        channel: Option<(&'a str, u64)>,
        id: uuid::Uuid,
    },
}

/// A record's place in a [`Parcel`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    pub(crate) partition: i32,
    pub(crate) offset: i64,
    /// From 1. It is 0 for a message that is one record.
    pub(crate) row: u64,
}

impl Origin {
    pub(crate) fn row(row: u64) -> Self {
        Self { row, ..Self::default() }
    }

    pub(crate) fn describe(self, parcel: Parcel<'_>) -> String {
        let Self { partition, offset, row } = self;
        match parcel {
            Parcel::Topic(name) if row == 0 => {
                format!("{name}, partition {partition}, offset {offset}")
            }
            Parcel::Topic(name) => {
                format!("{name}, partition {partition}, offset {offset}, row {row}")
            }
            Parcel::File { name, tag } => format!("{name}, row {row} (version {tag:016x})"),
            Parcel::Request { channel: Some((name, offset)), .. } => {
                format!("channel {name}, offset {offset}, row {row}")
            }
            Parcel::Request { id, .. } => format!("request {id}, row {row}"),
        }
    }
}

pub(crate) struct Record<'a> {
    /// Positions in [`Records::fields`].
    pub(super) fields: Range<usize>,
    pub(super) origin: Origin,
    pub(super) is_delete: bool,
    /// Empty if it has no bytes of its own, as a row of Parquet.
    pub(super) bytes: &'a [u8],
}

#[derive(Default)]
pub(crate) struct Records<'a> {
    /// A format adds a record's fields here, and then calls [`Records::end`].
    pub(crate) fields: Vec<Field<'a>>,
    /// How many of those belong to records that have ended.
    pub(super) ended: usize,
    /// Of the last JSON object.
    pub(crate) frame: Frame<'a>,
    /// By a field's name, the type that its source states.
    pub(crate) types: HashMap<String, ColumnType>,
    /// Set for rows from the pipe's own table: the columns that are masked already.
    pub(crate) masked: Option<Vec<String>>,
    pub(super) records: Vec<Record<'a>>,
    pub(super) rejected: Vec<(Origin, Cow<'a, [u8]>, String)>,
}

impl<'a> Records<'a> {
    pub(crate) fn end(&mut self, origin: Origin, bytes: &'a [u8], is_delete: bool) {
        let start = std::mem::replace(&mut self.ended, self.fields.len());
        self.records.push(Record { fields: start..self.fields.len(), origin, is_delete, bytes });
    }

    /// The reason must repeat none of the record's text.
    pub(crate) fn reject(
        &mut self,
        origin: Origin,
        bytes: impl Into<Cow<'a, [u8]>>,
        reason: impl ToString,
    ) {
        self.fields.truncate(self.ended);
        self.rejected.push((origin, bytes.into(), reason.to_string()));
    }

    /// For records that have been built into rows. Nothing may look at their fields again.
    pub(super) fn discard_fields(&mut self) {
        self.fields.clear();
        self.ended = 0;
    }

    /// With the rejected ones.
    pub(crate) fn len(&self) -> usize {
        self.records.len() + self.rejected.len()
    }
}
