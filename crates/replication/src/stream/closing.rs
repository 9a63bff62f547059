//! Hands a batch's changes to the tables' writers.
//!
//! A table that is still busy with an earlier commit is normally left out, and its next commit has both
//! batches. A cut needs every table at the same batch, so for an *exact* batch the commit is queued instead.

use super::batcher::{Batcher, ClosedBatch};
use crate::lifecycle::State;
use crate::tables::{Group, Pool, TableId, Tables, Writes};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Closing {
    Ordinary,
    Exact,
}

fn is_direct(tables: &Tables, id: TableId) -> bool {
    tables[id].feed.as_ref().is_some_and(|feed| feed.is_direct())
}

fn pool(tables: &Tables, id: TableId) -> Pool {
    if tables[id].state().is_up_to_date() { Pool::Batches } else { Pool::Rebuilds }
}

/// Nothing is queued behind the commit of a copy, which a restart finds only if it is the newest.
fn can_commit(tables: &Tables, writes: &Writes, id: TableId, closing: Closing) -> bool {
    let may_queue =
        closing == Closing::Exact && !matches!(tables[id].state(), State::Committing { .. });
    let is_held = tables[id].feed.as_ref().is_some_and(|feed| feed.holds_commits());
    is_direct(tables, id) && !is_held && (may_queue || !writes.is_busy(id))
}

/// Whether an exact batch would leave out no table, and put none more than one commit behind.
pub(super) fn can_be_exact(tables: &Tables, writes: &Writes) -> bool {
    let has_room =
        |&id: &TableId| can_commit(tables, writes, id, Closing::Exact) && writes.depth(id) <= 1;
    tables.group(Group::Dirty).iter().all(has_room)
}

/// Whether a table that should not wait for the interval can commit now.
pub(super) fn is_urgent(tables: &Tables, writes: &Writes) -> bool {
    tables.group(Group::Urgent).iter().any(|&id| can_commit(tables, writes, id, Closing::Ordinary))
}

/// False while all tables with changes are busy. The batch then grows, as one commit for each is cheaper.
pub(super) fn is_worthwhile(tables: &Tables, writes: &Writes) -> bool {
    let mut direct =
        tables.group(Group::Dirty).iter().filter(|&&id| is_direct(tables, id)).peekable();
    direct.peek().is_none() || direct.any(|&id| !writes.is_busy(id))
}

/// The tables that a batch would commit now.
pub(super) fn committing(tables: &Tables, writes: &Writes, closing: Closing) -> Vec<TableId> {
    tables
        .group(Group::Dirty)
        .iter()
        .copied()
        .filter(|&id| can_commit(tables, writes, id, closing))
        .collect()
}

/// Starts the commits of the tables in `inspected`, which is sorted, and has every table with changes owe
/// the batch. Returns whether none was left out. The catalog must have been read for those tables after
/// the batch's last transaction, since DDL can change rows without a message.
pub(super) fn commit(
    tables: &mut Tables,
    writes: &mut Writes,
    batch: ClosedBatch,
    inspected: &[TableId],
) -> bool {
    let mut is_exact = true;
    for id in tables.members(Group::Dirty) {
        let write = tables.update_feed(id, |feed| {
            feed.progress.owe(batch.number, batch.from);
            feed.is_urgent = true;
            let is_ready = inspected.binary_search(&id).is_ok() && !feed.holds_commits();
            if is_ready { feed.commit(batch.number, batch.to) } else { None }
        });
        match write.flatten() {
            Some(write) => writes.write_batch(tables.generation(id), pool(tables, id), write),
            None => is_exact = false,
        }
    }
    is_exact
}

/// Frees the memory of all changes that have come from the stream, by having the writers stage them.
pub(super) fn spill(tables: &mut Tables, writes: &mut Writes) {
    for id in tables.members(Group::Dirty) {
        let has_bytes = is_direct(tables, id)
            && tables[id].feed.as_ref().is_some_and(|it| it.table.bytes() > 0);
        if has_bytes && let Some(write) = tables.update_feed(id, |feed| feed.stage()).flatten() {
            writes.write_batch(tables.generation(id), pool(tables, id), write);
        }
    }
}

/// Has the open batch count the changes that the last one left behind.
pub(super) fn carry_over(tables: &Tables, batcher: &mut Batcher) {
    let feeds = tables.each_in(Group::Dirty).filter_map(|(_, table)| table.feed.as_ref());
    batcher.carry_over(feeds.filter(|feed| feed.is_direct()).map(|feed| feed.table.bytes()).sum());
}
