//! Reads one table, or a range or some parts of it, into files that no commit names yet.

use std::sync::Arc;

use tokio::time::Instant;
use waldelta_model::{Mode, Stamp};
use waldelta_state::{Consent, Lapse};
use waldelta_wal_reader::{Catalog, Progress, Snapshot, SourceError, Table};
use waldelta_writer::{RebuildPlan, WriterError};

use super::assembling::Read;
use super::reading::Reading;
use super::watching::with_all_changes;
use super::{Copied, CopiedRows, CopyRequest, Rebuild, Scope, range_of};
use crate::error::Error;
use crate::runtime::blocking;
use crate::selection::{Found, check_left_out_parts};
use crate::settings::Settings;
use crate::transform::{Shape, hidden_columns};

/// For a target that has a Delta table: whether its rows stay, whether it needs the source's, and why changes
/// may have gone unrecorded.
async fn need(
    request: &CopyRequest,
    table: &Table,
    shape: &Shape,
) -> Result<(bool, bool, Option<&'static str>), Error> {
    let (destination, wanted) = (request.destination.clone(), shape.schema.mode);
    let (schema, reshaping) = (shape.schema.clone(), request.reshaping(&table.definition, shape));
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
        Some(plan) if matches!(request.scope, Scope::Table) => request.need(table, plan)?,
        Some(plan) if wanted == Mode::Append && !plan.has_comparable_keys => {
            return Err(Error::AppendWithoutKey);
        }
        _ => (true, request.hold.as_ref().map(|_| "the Delta table was gone")),
    };
    Ok((retained.is_some(), needs_rows, lapse))
}

/// `found` is the table at the snapshot. None if the time is up at `deadline`, and the copy is to go on at another.
pub(super) async fn copy_table(
    settings: &Settings,
    (snapshot, deadline): (Arc<Snapshot>, Instant),
    found: Found,
    request: Arc<CopyRequest>,
    meter: &Arc<Progress>,
) -> Result<Option<Copied>, Error> {
    let table = found.and_then(|found| {
        check_left_out_parts(found.ok()?, Some(&request.planned.definition)).ok()
    });
    let mut table = table.filter(|table| table.is_published).ok_or(SourceError::TableChanged)?;
    // The next catalog poll finds the same misfit, and explains it.
    let (options, misfit) = (&request.source.options, |_| SourceError::TableChanged);
    hidden_columns(&table.definition, &options.shaping, request.hidden.as_ref()).map_err(misfit)?;
    let shape = settings.shape(&table.definition, options).map_err(misfit)?;
    let mut backfill = None;
    if let Scope::Range(range) = &request.scope {
        (backfill, table.condition) =
            Some(range_of(&table.definition, &shape, range).map_err(misfit)?).unzip();
    }
    let (retains, needs_rows, lapse) = need(&request, &table, &shape).await?;

    tracing::info!(table = request.source.name.to_string(), snapshot = %snapshot.lsn, "copying");
    let (stamp, table) = (Stamp { lsn: snapshot.lsn, time: snapshot.time }, Arc::new(table));
    // A later snapshot would lack the rows that were inserted and then deleted, which `append` is there to keep.
    let deadline = Some(deadline).filter(|_| shape.schema.mode != Mode::Append);
    let reading = Reading {
        snapshot: &snapshot,
        table: &table,
        shape: &shape,
        request: &request,
        meter,
        deadline,
    };
    let leaves = match &request.scope {
        Scope::Parts(leaves) => Vec::from_iter(leaves.clone()),
        Scope::Table | Scope::Range(_) => table.leaves().collect(),
    };
    let read = match &request.progress {
        _ if !needs_rows => Some(Read::nothing()),
        Some(progress) if table.can_be_read_in_parts() => {
            let publications = settings.publications();
            let catalog = Catalog::new(&snapshot.sql, &publications);
            let watched = with_all_changes(catalog, &request, &table).await?;
            reading.resume(leaves, watched.as_deref(), progress).await?
        }
        _ => Some(reading.at_once(leaves).await?),
    };
    drop(snapshot);
    let Some(read) = read else { return Ok(None) };
    let copy = read.assemble(&request, &table, &shape, stamp).await?;
    let rows = match (backfill, &request.scope) {
        (Some(mut backfill), _) => {
            backfill.files = copy.files;
            CopiedRows::Range(backfill)
        }
        (None, Scope::Parts(leaves)) => CopiedRows::Parts(leaves.clone(), copy),
        (None, _) => {
            let lapse = lapse.map(|reason| Lapse {
                until: stamp.lsn,
                time: stamp.time,
                reason: reason.into(),
            });
            CopiedRows::Table(Rebuild::new(request, copy, retains, lapse))
        }
    };
    Ok(Some(Copied { snapshot: stamp, table, shape, rows }))
}
