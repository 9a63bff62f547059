//! What the stream's Relation messages reveal of partitions that the last catalog poll did not see.

use waldelta_model::{Lsn, Oid, TableDef};
use waldelta_state::Lapse;
use waldelta_wal_reader::Operations;
use waldelta_wal_reader::pgoutput::Relation;

use super::Inspector;
use crate::error::Error;
use crate::lifecycle::Event;
use crate::spool::Commit;
use crate::tables::{Group, Tables, TargetTable};

/// An unknown relation may be a partition that is newer than the last poll.
pub(crate) async fn look_for_partitions(
    inspector: &mut Inspector,
    tables: &mut Tables,
) -> Result<(), Error> {
    let roots = tables.each_in(Group::Partitioned);
    let roots = roots.filter(|(_, table)| table.state().is_active() && table.described.is_some());
    let roots = Vec::from_iter(roots.map(|(id, _)| id));
    inspector.inspect(tables, &roots).await
}

/// The changes of `leaf` are arriving as those of `root`. If the catalog does not have the one under the
/// other, it was there only for a while, and neither table is right any more.
pub(crate) async fn check_leaf(
    inspector: &mut Inspector,
    tables: &mut Tables,
    [root, leaf]: [Oid; 2],
    commit_start: Lsn,
) -> Result<(), Error> {
    if tables.fed_by(root) != tables.fed_by(leaf) {
        look_for_partitions(inspector, tables).await?;
    }
    let (roots, leaves) = (tables.fed_by(root).to_vec(), tables.fed_by(leaf).to_vec());
    for &id in roots.iter().chain(&leaves) {
        let (table, is_root) = (&tables[id], roots.contains(&id));
        let keeps = is_root && table.source.options.keeps_partitions();
        let is_new = match &table.feed {
            Some(feed) => feed.table.wants(commit_start),
            None => !table.state().is_up_to_date(),
        };
        if is_root != leaves.contains(&id) && is_new && !keeps {
            tables.step(id, Event::SchemaChanged("a partition was attached and detached".into()));
        }
    }
    Ok(())
}

/// A relation that arrives though nobody knew it to be published, and has the columns of a partitioned
/// table, may have been a partition that came and went between two polls. A target that retains rows
/// then records a lapse.
pub(crate) async fn look_for_lost_partition(
    inspector: &Inspector,
    tables: &mut Tables,
    relation: &Relation,
    commit: Commit,
) -> Result<(), Error> {
    let has_it = |table: &TableDef| table.relations().any(|oid| oid == relation.oid);
    let is_known = |table: &TargetTable| {
        table.source.name == relation.name
            || table.described.as_ref().is_some_and(|it| has_it(&it.definition))
    };
    let has_its_columns = |table: &TableDef| {
        relation.columns.iter().all(|sent| table.columns.iter().any(|it| it.name == sent.name))
    };
    let may_be_root = tables.each_in(Group::Partitioned).filter(|(id, table)| {
        let hold = table.life().retained_wal();
        table.source.options.shaping.mode.retains()
            && !table.source.is_merged()
            && table.contents.version.is_some()
            && table.last_seen().is_some_and(has_its_columns)
            && !hold.map_or(tables.checkpoint(), |hold| hold.lsn).includes_commit_at(commit.start)
            && !tables.fed_by(relation.oid).contains(id)
            && hold.is_none_or(|hold| !has_it(&hold.covered.definition))
            && !is_known(table)
    });
    let roots = Vec::from_iter(may_be_root.map(|(id, _)| id));
    let catalog = inspector.catalog();
    let is_lost = match inspector.unpublished_at(relation.oid) {
        _ if roots.is_empty() => false,
        Some(since) => since.includes_commit_at(commit.start),
        None if !tables.fed_by(relation.oid).is_empty()
            || tables.iter().any(|(_, it)| is_known(it)) =>
        {
            false
        }
        // A DBA's publication may have tables that we know nothing of.
        None => {
            catalog.publications.is_own
                || catalog.describe(&[relation.oid], Operations::Inserts).await?.is_empty()
        }
    };
    for id in roots.into_iter().filter(|_| is_lost) {
        let reason =
            format!("{} may have been a partition, and left before it was seen", relation.name);
        tables.update(id, |table| {
            table.note_lapse(Lapse { until: commit.start, time: commit.stamp.time, reason })
        });
    }
    Ok(())
}
