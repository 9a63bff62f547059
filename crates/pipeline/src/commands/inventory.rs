//! Which tables the lake has, whether or not this pipeline still writes them.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use waldelta_model::Target;
use waldelta_replication::runtime::blocking;
use waldelta_state::{Checkpoint, Status, Unwritten, UnwrittenTargets};
use waldelta_writer::Version;

use crate::{Error, Pipeline};

const REQUESTS_AT_ONCE: usize = 16;
pub(super) const MOST_FOLDERS: usize = 10_000;

/// Tables that nothing here writes.
#[derive(Default)]
pub(super) struct Strays {
    pub(super) folders: Vec<String>,
    /// Whether the search ended at [`MOST_FOLDERS`].
    pub(super) is_cut_short: bool,
}

pub(super) struct Inventory<'a> {
    pipeline: &'a Pipeline,
    checkpoint: Option<&'a Checkpoint>,
    /// The targets of all shards' pipes and dynamic tables, and whether each has been written.
    pub(super) others: BTreeMap<Target, bool>,
    /// The rejected table of each of those pipes, which is purged with it.
    rejected: BTreeSet<Target>,
}

/// The folders of the tables that lie inside another folder, given all its files. Each comes once for each file of its log.
pub(super) fn inner_tables(files: &[String]) -> impl Iterator<Item = &str> {
    files.iter().filter_map(|name| Some(name.split_once("/_delta_log/")?.0))
}

impl<'a> Inventory<'a> {
    pub(super) async fn read(
        pipeline: &'a Pipeline,
        checkpoint: Option<&'a Checkpoint>,
    ) -> Result<Self, Error> {
        let (mut others, mut rejected) = (BTreeMap::new(), BTreeSet::new());
        for pipe in pipeline.pipes.status().await? {
            rejected.insert(Target::default_for(&pipe.rejected_table()));
            others.insert(pipe.target, pipe.version.is_some());
        }
        #[cfg(feature = "dynamic-tables")]
        others.extend(crate::dynamic::recorded_targets(pipeline).await?);
        Ok(Self { pipeline, checkpoint, others, rejected })
    }

    /// The targets that the state has as a table's, a pipe's or a dynamic table's.
    pub(super) fn known(&self) -> BTreeSet<&Target> {
        let replicated = self.checkpoint.iter().flat_map(|it| it.targets.keys());
        replicated.chain(self.others.keys()).chain(&self.rejected).collect()
    }

    /// Those of them whose files the state speaks for. Any other may have files from an earlier life.
    fn stored(&self) -> BTreeSet<&str> {
        let records = self.checkpoint.iter().flat_map(|it| &it.targets);
        let replicated = records
            .filter(|(_, it)| it.version.is_some() || matches!(it.status, Status::Copying { .. }));
        let others = self.others.iter().filter(|(_, is_stored)| **is_stored).map(|it| it.0);
        replicated.map(|it| it.0).chain(others).chain(&self.rejected).map(Target::as_str).collect()
    }

    /// None if the folder has no Delta table.
    pub(super) async fn open(&self, target: &Target) -> Result<Option<Version>, Error> {
        let destination = self.pipeline.pipes.destination(target);
        Ok(blocking(move || Version::open(&destination, None)).await?)
    }

    pub(super) fn is_own(&self, table: &Version) -> bool {
        let marks = [
            self.checkpoint.map(|it| it.pipeline),
            Some(self.pipeline.pipes.mark()),
            #[cfg(feature = "dynamic-tables")]
            Some(waldelta_dynamic_tables::Engine::mark(&self.pipeline.context.settings.name)),
        ];
        table.pipeline().is_some_and(|mark| marks.contains(&Some(mark)))
    }

    /// The tables that lie inside these folders, as paths in the lake.
    async fn tables_inside(&self, folders: Vec<String>) -> Result<Vec<String>, Error> {
        let list = async |path: String| {
            let files = self.pipeline.context.lake.child(&path).list_deep().await?;
            Ok::<_, Error>(BTreeSet::from_iter(
                inner_tables(&files).map(|it| format!("{path}/{it}")),
            ))
        };
        let found: Vec<_> =
            stream::iter(folders).map(list).buffered(REQUESTS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Looks through the whole lake.
    pub(super) async fn strays(&self) -> Result<Strays, Error> {
        let known = self.stored();
        let (mut strays, mut level, mut listed) = (Strays::default(), vec![String::new()], 0);
        while !level.is_empty() {
            strays.is_cut_short |= listed + level.len() > MOST_FOLDERS;
            level.truncate(MOST_FOLDERS - listed);
            listed += level.len();
            let list = async |path: String| {
                let (files, folders) = self.pipeline.context.lake.child(&path).list_all().await?;
                let is_table = folders.iter().any(|name| name == "_delta_log")
                    || files.iter().any(|file| file.name.starts_with("wd-"));
                Ok::<_, Error>((path, is_table, folders))
            };
            let listings = stream::iter(std::mem::take(&mut level)).map(list);
            let listings: Vec<_> = listings.buffered(REQUESTS_AT_ONCE).try_collect().await?;
            for (path, is_table, folders) in listings {
                if is_table && !path.is_empty() {
                    strays.folders.push(path);
                    continue;
                }
                let inside = |name| format!("{path}/{name}").trim_start_matches('/').to_owned();
                let is_unknown = |path: &String| path != "_waldelta" && !known.contains(&**path);
                level.extend(folders.into_iter().map(inside).filter(is_unknown));
            }
        }
        let tables = known.iter().map(|&it| it.to_owned()).chain(strays.folders.clone()).collect();
        let inner = BTreeSet::from_iter(self.tables_inside(tables).await?);
        strays.folders.extend(inner.into_iter().filter(|path| !known.contains(&**path)));
        Ok(strays)
    }

    /// The targets that have left the configuration, and are still in the lake.
    pub(super) async fn unwritten(
        pipeline: &Pipeline,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Vec<(Target, Unwritten)>, Error> {
        let mut all = UnwrittenTargets::of(&pipeline.context.state).all().await?;
        if !all.is_empty() {
            let inventory = Inventory::read(pipeline, checkpoint).await?;
            let known = inventory.known();
            all.retain(|target, _| !known.contains(target));
        }
        all.extend(checkpoint.map(|it| it.unwritten.clone()).unwrap_or_default());
        let if_there = async |(target, record): (Target, Unwritten)| {
            let log = pipeline.context.lake.child(target.as_str()).child("_delta_log");
            let has = async |name: &str| log.exists(name).await.unwrap_or(true);
            let is_there =
                has(&format!("{:020}.json", record.version)).await || has("_last_checkpoint").await;
            is_there.then_some((target, record))
        };
        let found: Vec<_> =
            stream::iter(all).map(if_there).buffered(REQUESTS_AT_ONCE).collect().await;
        Ok(found.into_iter().flatten().collect())
    }
}
