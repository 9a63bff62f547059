//! Copies the parts of a streaming target that the stream has not shown, such as an attached partition.
//!
//! The target's changes go to a spool meanwhile, and the checkpoint waits for them. They are then replayed, with
//! the copy at its snapshot. So readers see the old table until they see the source's. A copy that is cut off, or
//! that gives up its snapshot, goes on from its journal.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;
use waldelta_model::{Oid, Region};
use waldelta_state::Leaving;
use waldelta_wal_reader::Table;

use crate::catalog::Inspector;
use crate::context::Context;
use crate::copy::{Copied, CopiedRows, CopyRequest, JournalStore, Scope};
use crate::error::{COMMAND_ATTEMPTS, Error, backoff};
use crate::fingerprint::{have_changed, partition, to_read};
use crate::lifecycle::Event;
use crate::spool::SpoolDisk;
use crate::tables::{
    Group, Intake, PartsCopy, StreamingTable, TableId, Tables, TargetTable, Writes,
};
use crate::transform::Matcher;

/// The checkpoint waits no longer than this for a part to be published. A rebuild keeps nothing waiting.
const PUBLISHED_WITHIN: Duration = Duration::from_secs(60);

struct Attempts {
    failures: u32,
    not_before: Instant,
}

#[derive(Default)]
pub(super) struct PartCopies(BTreeMap<TableId, Attempts>);

fn plan(
    table: &Table,
    streaming: &StreamingTable,
    leaves: &BTreeSet<Oid>,
) -> Option<(BTreeSet<Oid>, Region)> {
    let is_exact = Matcher::is_exact_for(streaming.definition(), streaming.shape());
    to_read(table, leaves.iter().copied(), is_exact)
}

/// Hands a finished copy to its target. The error says why that cannot be.
fn accept(table: &mut TargetTable, copied: Copied) -> Result<(), String> {
    let altered = || "the table was altered meanwhile".to_owned();
    let (feed, now) = table.feed.as_mut().zip(table.described.as_ref()).ok_or_else(altered)?;
    let (CopiedRows::Parts(leaves, rows), then) = (copied.rows, &copied.table) else {
        return Err(altered());
    };
    let (planned, own) = (plan(then, &feed.table, &leaves), feed.table.definition());
    let is_same = |&leaf: &Oid| partition(&then.definition, leaf) == partition(own, leaf);
    // The rows of a part that had left by the snapshot must go before the copy takes their place.
    let had_left = |oid: &Oid| leaves.contains(oid) || partition(&then.definition, *oid).is_none();
    let is_overtaken =
        |it: &Leaving| it.by > rows.snapshot.lsn && it.relations.iter().any(had_left);
    let fits = !table.parts.leaving.iter().any(is_overtaken)
        && !have_changed(&then.definition, own)
        && leaves.iter().all(is_same)
        && planned == plan(now, &feed.table, &leaves);
    let (_, region) = planned.filter(|(all, _)| fits && *all == leaves).ok_or_else(altered)?;
    if leaves.iter().any(|&leaf| feed.table.parts().passes_over(leaf)) {
        table.contents.end_passing_over(rows.snapshot);
    }
    let copy = PartsCopy { leaves, region, rows };
    feed.table
        .change_parts(|parts, table, shape| parts.add_copy(copy, table, shape))
        .ok_or_else(altered)?;
    if let Some(journal) = &mut table.journal {
        journal.spend();
    }
    Ok(())
}

impl PartCopies {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0.values().map(|it| it.not_before).filter(|&at| at > Instant::now()).min()
    }

    /// Takes in the copies that have ended.
    pub(super) async fn finish(
        &mut self,
        tables: &mut Tables,
        inspector: &mut Inspector,
    ) -> Result<(), Error> {
        self.0.retain(|id, _| tables.group(Group::LacksParts).contains(id));
        let has_ended = |table: &TargetTable| {
            table.feed.as_ref().is_some_and(|feed| matches!(feed.intake, Intake::Paused(_)))
                && table.copy.as_ref().is_none_or(|copy| copy.result.is_some())
        };
        let ended = tables.each_in(Group::CatchingUp).filter(|(_, table)| has_ended(table));
        let ended = Vec::from_iter(ended.map(|(id, _)| id));
        inspector.inspect(tables, &ended).await?;
        for &id in Vec::from_iter(ended.iter().filter(|&&id| has_ended(&tables[id]))) {
            let has_advanced = tables[id].copy.as_ref().is_some_and(|copy| copy.has_advanced);
            let accepted = tables.update(id, |table| {
                table.replay_spool();
                let result = table.copy.take().and_then(|copy| copy.result);
                accept(table, *result.unwrap_or_else(|| Err("its copy was lost".into()))?)
            });
            match accepted {
                Ok(()) => {}
                Err(reason) if has_advanced => {
                    let table = tables[id].source.name.to_string();
                    tracing::info!(table, reason, "the copy of a part goes on at another snapshot");
                    self.0.remove(&id);
                }
                Err(reason) => self.fail(tables, id, reason),
            }
        }
        Ok(())
    }

    /// What cannot be copied in parts is rebuilt whole.
    fn fail(&mut self, tables: &mut Tables, id: TableId, reason: String) {
        let failures = self.0.get(&id).map_or(0, |it| it.failures) + 1;
        self.0.insert(id, Attempts { failures, not_before: Instant::now() + backoff(failures) });
        tracing::warn!(
            table = tables[id].source.name.to_string(),
            reason,
            "retrying the copy of a part"
        );
        if failures >= COMMAND_ATTEMPTS {
            tables.step(
                id,
                Event::NeedsRebuild(format!("a part of it could not be copied: {reason}")),
            );
        }
    }

    /// The next copy to start, if any target is ready for one. Call once the checkpoint has each target's state.
    pub(super) fn next_request(
        &mut self,
        (context, disk): (&Context, &SpoolDisk),
        tables: &mut Tables,
        inspector: &mut Inspector,
        writes: &Writes,
    ) -> Option<CopyRequest> {
        for id in tables.members(Group::LacksParts) {
            let attempts =
                self.0.entry(id).or_insert(Attempts { failures: 0, not_before: Instant::now() });
            let Some((feed, table)) = tables[id].feed.as_ref().zip(tables[id].described.clone())
            else {
                continue;
            };
            let is_free =
                feed.is_direct() && feed.upcoming.is_none() && feed.table.parts().needs_copy();
            if !is_free || writes.is_busy(id) || attempts.not_before > Instant::now() {
                continue;
            }
            let unread = feed.table.parts().unread().keys().copied().collect();
            let reason = match plan(&table, &feed.table, &unread) {
                Some((leaves, _)) if table.is_published => {
                    inspector.note_copy(&table);
                    tables.update(id, |table| table.pause(disk));
                    let store = JournalStore::of(context);
                    return tables.start_journaled_copy(id, Scope::Parts(leaves), store, disk);
                }
                Some(_) if attempts.not_before.elapsed() < PUBLISHED_WITHIN => continue,
                Some(_) => "a part of it cannot be published yet",
                None => {
                    "a partition was attached, truncated or rewritten, and only the source can tell its rows"
                }
            };
            tables.step(id, Event::NeedsRebuild(reason.into()));
        }
        None
    }
}
