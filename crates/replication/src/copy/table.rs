//! Reads one table, or a range of it, into files that no commit names yet.

use std::sync::Arc;

use waldelta_model::{Binary, Cell, Stamp};
use waldelta_state::{Consent, Lapse};
use waldelta_wal_reader::{DescribedFor, Progress, RowReader, Snapshot, SourceError};
use waldelta_writer::{
    CopyStamper, FileWriter, RebuildPlan, RowBuilder, Rows, StagedCopy, WriterError, catch_panic,
};

use super::{Copied, CopiedRows, CopyRequest, Rebuild, range_of};
use crate::error::Error;
use crate::runtime::blocking;
use crate::settings::Settings;
use crate::transform::{Shape, hidden_columns};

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

pub(super) async fn copy_table(
    settings: &Settings,
    snapshot: &Snapshot,
    tables: &DescribedFor,
    request: Arc<CopyRequest>,
    progress: &Arc<Progress>,
) -> Result<Copied, Error> {
    let table = tables.get(&request.source()).and_then(|table| table.as_ref().ok());
    let table = table.filter(|table| table.is_published && table.definition.name == request.name);
    let mut table = table.ok_or(SourceError::TableChanged)?.clone();
    // The next catalog poll finds the same misfit, and explains it.
    let (definition, misfit) = (&table.definition, |_| SourceError::TableChanged);
    hidden_columns(definition, &request.options.shaping, request.hidden.as_ref())
        .map_err(misfit)?;
    let shape = settings.shape(definition, &request.options).map_err(misfit)?;

    let backfill;
    (backfill, table.condition) = request
        .range
        .as_ref()
        .map(|range| range_of(definition, &shape, range))
        .transpose()
        .map_err(misfit)?
        .unzip();
    let (destination, wanted) = (request.destination.clone(), shape.schema.mode);
    let (schema, reshaping) = (shape.schema.clone(), request.reshaping(&table.definition, &shape));
    let stored = blocking(move || RebuildPlan::of(&destination, &schema, reshaping)).await?;
    let retained = stored.filter(|table| {
        table.stored_mode.retains() && request.consent != Some(Consent::DiscardHistory)
    });
    let (needs_rows, lapse) = match &retained {
        Some(RebuildPlan { stored_mode, .. }) if *stored_mode != wanted => {
            return Err(WriterError::WouldDiscard {
                stored: stored_mode.name(),
                wanted: wanted.name(),
            }
            .into());
        }
        Some(plan) if backfill.is_none() => request.need(&table, plan)?,
        Some(plan) if !plan.has_comparable_keys => return Err(Error::AppendWithoutKey),
        _ => (true, request.hold.as_ref().map(|_| "the Delta table was gone")),
    };

    tracing::info!(table = request.name.to_string(), snapshot = %snapshot.lsn, "copying");
    let stamp = Stamp { lsn: snapshot.lsn, time: snapshot.time };
    let mut copy = StagedCopy { files: Vec::new(), snapshot: stamp, rescued_values: 0 };
    let (destination, for_workers, stamper) =
        (request.destination.clone(), shape.clone(), CopyStamper::new(shape.schema.clone(), stamp));
    let forms = shape.binary_forms(&table.definition);
    let work = move |reader: &mut RowReader| {
        let mut files = FileWriter::for_copy(&destination, &for_workers.schema);
        catch_panic(|| {
            let rescued = decode_rows(reader, &for_workers, forms.as_deref(), |rows| {
                files.write(&stamper.stamp(rows)?)
            })?;
            Ok::<_, Error>((files.finish()?, rescued))
        })
    };
    for (files, rescued) in
        if needs_rows { snapshot.read(&table, progress, work).await? } else { Vec::new() }
    {
        copy.files.extend(files);
        copy.rescued_values += rescued;
    }

    let rows = match backfill {
        Some(mut backfill) => {
            backfill.files = copy.files;
            CopiedRows::Range(backfill)
        }
        None => {
            let lapse = lapse.map(|reason| Lapse {
                until: stamp.lsn,
                time: stamp.time,
                reason: reason.into(),
            });
            CopiedRows::Table(Rebuild::new(request, copy, retained.is_some(), lapse))
        }
    };
    Ok(Copied { snapshot: stamp, table: table.into(), shape, rows })
}
