//! Applies a change to one target, whether it comes from the stream or from a spool.

use waldelta_model::Oid;
use waldelta_state::Lapse;
use waldelta_wal_reader::pgoutput::{Change, Relation};

use crate::catalog::Inspector;
use crate::error::Error;
use crate::lifecycle::{Event, State};
use crate::spool::Commit;
use crate::tables::{TableId, Tables, TargetTable, Tuples};
use crate::transform::Layout;

/// For a change that does not fit the layouts that the target knows. Returns the memory that it took.
pub(super) async fn apply_slowly(
    tables: &mut Tables,
    inspector: &mut Inspector,
    id: TableId,
    commit: Commit,
    relation: &Relation,
    change: &Change<'_>,
) -> Result<usize, Error> {
    for is_described_afresh in [false, true] {
        if is_described_afresh {
            inspector.inspect(tables, &[id]).await?;
        }
        let applied = tables.deliver(id, |table| {
            let is_kept = table.life().kept_partitions().contains_key(&relation.oid);
            let Some(streaming) = table.feed.as_mut().map(|feed| &mut feed.table) else {
                return Ok(Some(0));
            };
            if let Some(bytes) = streaming.apply_to_backlog(relation, change, commit)? {
                return Ok(Some(bytes));
            }
            let described = table.described.as_ref();
            if let Some(layout) =
                described.and_then(|it| Layout::new(relation, it, is_kept, streaming.mode()))
            {
                streaming.set_layout(relation.oid, layout);
            }
            streaming.try_apply(change, commit, &mut Tuples::default())
        });
        if let Some(bytes) = applied? {
            note_doubts(tables, id, commit);
            return Ok(bytes);
        }
    }
    tables.step(
        id,
        Event::SchemaChanged("its columns, key or enum labels were different for a while".into()),
    );
    Ok(0)
}

pub(super) fn truncate(tables: &mut Tables, id: TableId, commit: Commit, oids: &[Oid]) {
    let is_applied = tables.update_feed(id, |feed| {
        !feed.table.takes(commit.start, None) || feed.table.truncate(oids, commit)
    });
    if is_applied == Some(false) {
        tables.step(id, Event::NeedsRebuild("a partition was truncated".into()));
    }
    note_doubts(tables, id, commit);
}

/// Records as lapses what the target's backlog could not record exactly.
fn note_doubts(tables: &mut Tables, id: TableId, commit: Commit) {
    let take = |table: &mut TargetTable| table.feed.as_mut().map(|feed| feed.table.take_doubts());
    for (reason, snapshot) in tables.deliver(id, take).unwrap_or_default() {
        let (until, time) = match (snapshot, tables[id].state()) {
            (Some(snapshot), _) => (snapshot.lsn, snapshot.time),
            (None, State::Draining { until, .. }) => (*until, commit.stamp.time),
            (None, _) => (commit.start, commit.stamp.time),
        };
        tables.update(id, |table| table.note_lapse(Lapse { until, time, reason: reason.into() }));
    }
}

/// The target's spool cannot be written or read, so all that is in it is lost.
pub(super) fn lose_spool(tables: &mut Tables, id: TableId, error: &Error) {
    let (reason, table) = (error.to_string(), &tables[id]);
    let is_for_range =
        table.state().is_up_to_date() && table.feed.as_ref().is_some_and(|feed| feed.is_direct());
    tables.update(id, |table| table.spool = None);
    if is_for_range {
        tables.update(id, |table| table.copy.as_mut().map(|copy| copy.result = Some(Err(reason))));
    } else if tables[id].state().is_up_to_date() {
        tables.step(id, Event::WriteFailed(crate::lifecycle::Remedy::Replay, reason));
    } else {
        tables.step(id, Event::CopyLost(reason));
    }
}
