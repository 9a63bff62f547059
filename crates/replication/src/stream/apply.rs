//! Applies a change to one target, whether it comes from the stream or from a spool.

use waldelta_model::{Mode, Oid};
use waldelta_state::{Lapse, Unread};
use waldelta_wal_reader::pgoutput::{Change, Relation};

use super::migrations::switch;
use crate::catalog::Inspector;
use crate::error::Error;
use crate::fingerprint::{is_under_default, partition, region};
use crate::lifecycle::{Event, State};
use crate::spool::Commit;
use crate::tables::{Feed, TableId, Tables, TargetTable, Tuples};
use crate::transform::Matcher;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Try {
    AsKnown,
    DescribedAfresh,
    WithNewColumns,
}

/// For a change that does not fit the layouts that the target knows. Returns the memory that it took.
pub(super) async fn apply_slowly(
    tables: &mut Tables,
    inspector: &mut Inspector,
    id: TableId,
    commit: Commit,
    relation: &Relation,
    change: &Change<'_>,
) -> Result<usize, Error> {
    for step in [Try::AsKnown, Try::DescribedAfresh, Try::WithNewColumns] {
        match step {
            Try::AsKnown => {}
            Try::DescribedAfresh => inspector.inspect(tables, &[id]).await?,
            Try::WithNewColumns => switch(tables, id),
        }
        let applied = tables.deliver(id, |table| {
            let Some(streaming) = table.feed.as_mut().map(|feed| &mut feed.table) else {
                return Ok(Some(0));
            };
            if let Some(bytes) = streaming.apply_to_backlog(relation, change, commit)? {
                return Ok(Some(bytes));
            }
            if let Some(described) = &table.described {
                streaming.learn(
                    relation,
                    commit,
                    (described, table.earlier.as_ref()),
                    table.parts.label_of(relation.oid),
                    step != Try::AsKnown,
                );
            }
            streaming.try_apply(change, commit, &mut Tuples::default())
        });
        if let Some(bytes) = applied? {
            note_doubts(tables, id, commit);
            return Ok(bytes);
        }
    }
    let is_merged = tables[id].described.as_ref().is_some_and(|it| it.is_merged);
    let is_leaving =
        |feed: &Feed| feed.table.mode().is_mirror() && feed.table.parts().is_leaving(relation.oid);
    let has_label = tables[id].parts.label_of(relation.oid).is_some();
    if has_label && tables[id].feed.as_deref().is_some_and(is_leaving) {
        tables.update_feed(id, |feed| {
            feed.table.change_parts(|parts, _, _| parts.give_up(relation.oid, commit.stamp))
        });
    } else if !(is_merged && read_again(tables, id, &[relation.oid], Unread::New, commit)) {
        let reason = "its columns, key, enum labels or partitions were different for a while";
        tables.step(id, Event::SchemaChanged(reason.into()));
    }
    Ok(0)
}

/// Has these leaves copied by themselves, since the stream has not shown what became of their rows. Returns
/// false if only a rebuild can make up for that.
fn read_again(
    tables: &mut Tables,
    id: TableId,
    leaves: &[Oid],
    unread: Unread,
    commit: Commit,
) -> bool {
    let table = &tables[id];
    let (State::Streaming(covered), Some(feed), Some(described)) =
        (table.state(), &table.feed, &table.described)
    else {
        return false;
    };
    let (mode, parts) = (covered.shaping.mode, feed.table.parts());
    let own = leaves.iter().copied().filter(|&leaf| {
        partition(feed.table.definition(), leaf).is_some_and(|it| it.relfilenode != 0)
    });
    let own = Vec::from_iter(own);
    // A mirror's copy replaces whatever a TRUNCATE should have ended. Other modes record when that was.
    let matcher = |&leaf: &Oid| {
        Matcher::new(&region(&described.bounds, leaf)?, feed.table.definition(), feed.table.shape())
    };
    let emptied: Option<Vec<_>> = own.iter().filter(|_| mode.retains()).map(matcher).collect();
    // The leaves of one merged table cannot be told apart in the lake.
    let label = |leaf: &Oid| described.bounds.get(leaf).map(|it| &it.values);
    let mut others =
        described.bounds.keys().filter(|leaf| described.is_merged && !own.contains(leaf));
    let shares_label = others.any(|other| own.iter().any(|leaf| label(leaf) == label(other)));
    // A default partition may have had other bounds when it was emptied.
    let has_own_bounds =
        parts.are_among(&own) || !own.iter().any(|&leaf| is_under_default(&described.bounds, leaf));
    let can_record = unread == Unread::Changed && !shares_label && has_own_bounds;
    let is_possible = table.life().retained_wal().is_none()
        && table.life().kept_partitions().is_empty()
        && described.can_be_read_in_parts()
        && (mode.is_mirror() || mode != Mode::Append && can_record)
        && (mode.is_mirror() || !leaves.iter().any(|&leaf| parts.is_leaving(leaf)));
    let Some(emptied) =
        emptied.filter(|_| is_possible && (unread == Unread::Changed || !own.is_empty()))
    else {
        return false;
    };
    let new = own
        .into_iter()
        .filter(|leaf| parts.unread().get(leaf) < Some(&unread))
        .map(|leaf| (leaf, unread))
        .collect();
    tables.update(id, |table| {
        if let Some(feed) = &mut table.feed {
            feed.table.change_parts(|parts, _, _| {
                emptied.iter().for_each(|it| parts.remove_now(it, commit.stamp))
            });
        }
        table.add_unread(new);
    });
    true
}

pub(super) fn truncate(tables: &mut Tables, id: TableId, commit: Commit, oids: &[Oid]) {
    let is_applied = tables.update_feed(id, |feed| {
        !feed.table.takes(commit.start, None) || feed.table.truncate(oids, commit)
    });
    if is_applied == Some(false) && !read_again(tables, id, oids, Unread::Changed, commit) {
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
