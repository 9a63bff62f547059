//! A guard for Postgres 14, which remembers for each connection whether a table is published, and does
//! not forget that when the table is attached to a published one. If the connection has seen a change to
//! the table from before, the partition's changes are never sent.
//!
//! So a table with attached partitions is copied only on a connection that starts after we saw them.
//! While a target retains WAL no connection does, and a change to the publications has to make it forget.

use waldelta_model::{Lsn, Partition};
use waldelta_state::Retry;
use waldelta_wal_reader::{Publications, Table};

use crate::context::{Marker, Source};
use crate::error::Error;
use crate::lifecycle::{Event, State};
use crate::tables::{Group, Tables, TargetTable};

pub(super) fn forgets_attachments(version: u32) -> bool {
    version < 15
}

/// The partitions that a server of this version may take for unpublished.
pub(crate) fn doubtful_partitions(version: u32, table: &Table) -> Vec<Partition> {
    let all = table.definition.partitions().iter().filter(|_| forgets_attachments(version));
    all.filter(|partition| !table.born_attached.contains(&partition.oid)).cloned().collect()
}

enum Need {
    /// A position after these attachments is still to be found.
    Position(Vec<Partition>),
    StreamFrom(Lsn),
}

fn need(source: &Source, table: &TargetTable) -> Option<Need> {
    let described =
        table.described.as_ref().filter(|_| matches!(table.state(), State::Waiting { .. }))?;
    let doubtful = doubtful_partitions(source.server.version, described);
    match &table.attached_by {
        _ if doubtful.is_empty() => None,
        Some((seen, lsn)) if *seen == doubtful => {
            (source.stream_start < *lsn).then_some(Need::StreamFrom(*lsn))
        }
        _ => Some(Need::Position(doubtful)),
    }
}

/// Whether the table's copy must wait for another connection.
pub(crate) fn is_attachment_unseen(source: &Source, table: &TargetTable) -> bool {
    need(source, table).is_some()
}

/// Whether a connection that started at `saved`, where the slot can be by now, is the one that a copy waits for.
pub(crate) async fn needs_later_stream(
    source: &Source,
    tables: &mut Tables,
    saved: Lsn,
) -> Result<bool, Error> {
    if !forgets_attachments(source.server.version) {
        return Ok(false);
    }
    for id in tables.members(Group::Partitioned) {
        let (Some(need), Some(table)) = (need(source, &tables[id]), &tables[id].described) else {
            continue;
        };
        let attached_by = match need {
            _ if tables.has_any(Group::RetainsWal) => {
                match Publications::unsettle(&source.sql).await {
                    Err(error) if error.code() == Some("42501") => {
                        let reason = "on Postgres 14, copying attached partitions while a table holds the slot needs CREATE on the database. Grant that, and restart";
                        tables.step(id, Event::Failed(reason.into(), Retry::OnRestart));
                        continue;
                    }
                    unsettled => {
                        unsettled?;
                        // A later replay must end with a transaction that both connections are sent.
                        source.mark(Marker::Nudge).await?;
                        (doubtful_partitions(source.server.version, table), Lsn::default())
                    }
                }
            }
            Need::StreamFrom(lsn) if saved >= lsn => return Ok(true),
            Need::StreamFrom(_) => continue,
            Need::Position(doubtful) => (doubtful, source.mark(Marker::Cut).await?),
        };
        tables.update(id, |table| table.attached_by = Some(attached_by));
    }
    Ok(false)
}
