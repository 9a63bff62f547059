//! Turns a worker's rows into files.

use std::sync::Arc;

use waldelta_model::{Binary, Cell, Stamp};
use waldelta_wal_reader::{RowReader, SourceError, Table};
use waldelta_writer::{
    CopyStamper, Destination, FileWriter, RowBuilder, Rows, StagedFile, WriterError, catch_panic,
};

use super::CopyRequest;
use crate::error::Error;
use crate::transform::Shape;

const ROWS_BYTES: usize = 2 << 20;

/// Decodes a worker's rows, and passes them on a few at a time. Returns how many values were rescued.
pub fn decode_rows(
    reader: &mut RowReader,
    shape: &Shape,
    binary_forms: Option<&[Binary]>,
    mut consume: impl FnMut(&Rows) -> Result<(), WriterError>,
) -> Result<u64, Error> {
    let mut rows = RowBuilder::new(&shape.schema.columns);
    let push = |rows: &mut RowBuilder, cells: &[Cell<'_>]| {
        if shape.admits(cells) {
            shape.project(cells, |cells| {
                rows.push(|column| cells.get(column).copied().unwrap_or(Cell::Null))
            });
        }
    };
    let (mut scratch, mut fits) = (Vec::new(), true);
    while match binary_forms {
        Some(forms) => {
            reader.read_binary(|values| fits &= rows.push_binary(forms, values, &mut scratch))?
        }
        None => reader.read(|cells| push(&mut rows, cells))?,
    } {
        // Since the snapshot, a column of another type has taken the name.
        if !fits {
            return Err(SourceError::TableChanged.into());
        }
        if rows.bytes() >= ROWS_BYTES {
            consume(&rows.finish()?)?;
        }
    }
    consume(&rows.finish()?)?;
    Ok(rows.rescued_values())
}

pub(super) struct Encoder {
    destination: Destination,
    shape: Shape,
    forms: Option<Vec<Binary>>,
    stamper: CopyStamper,
}

impl Encoder {
    pub(super) fn new(
        request: &CopyRequest,
        table: &Table,
        shape: &Shape,
        snapshot: Stamp,
        next_seq: i64,
    ) -> Arc<Self> {
        Arc::new(Self {
            destination: request.destination.clone(),
            forms: shape.binary_forms(&table.definition),
            stamper: CopyStamper::new(shape.schema.clone(), snapshot).starting_at(next_seq),
            shape: shape.clone(),
        })
    }

    /// The first `_seq` that no row has yet.
    pub(super) fn next_seq(&self) -> i64 {
        self.stamper.next_seq()
    }

    /// Also returns how many values were rescued.
    pub(super) fn encode(&self, reader: &mut RowReader) -> Result<(Vec<StagedFile>, u64), Error> {
        let mut files = FileWriter::for_copy(&self.destination, &self.shape.schema);
        catch_panic(|| {
            let write = |rows: &_| files.write(&self.stamper.stamp(rows)?);
            let rescued = decode_rows(reader, &self.shape, self.forms.as_deref(), write)?;
            Ok((files.finish()?, rescued))
        })
    }
}
