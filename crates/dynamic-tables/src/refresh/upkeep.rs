//! Maintenance that a command asks of a dynamic table and its hidden tables, between two refreshes.

use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use waldelta_model::Target;
use waldelta_writer::{
    Destination, Effort as Thoroughness, TableWriter, Vacuum, WriterError, write_checkpoint,
};

use super::stage_table::StageTable;
use crate::engine::Shared;
use crate::error::{Error, Result};
use crate::full::Effort;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Upkeep {
    #[default]
    Routine,
    /// As `maintain` does.
    Thorough,
    /// Also erases deleted rows from storage and from the cache.
    Purge,
}

/// A Delta checkpoint and a vacuum of one table, as far as they are due. Neither needs its writer.
pub(super) struct Tidying {
    destination: Destination,
    checkpoint: Option<u64>,
    /// The version that the vacuum must keep.
    vacuum: Option<u64>,
}

impl Tidying {
    pub(super) fn plan(destination: Destination, writer: &mut TableWriter, vacuums: bool) -> Self {
        let vacuum = writer.head().filter(|_| vacuums).map(|head| head.version);
        Self { destination, checkpoint: writer.take_checkpoint_due(), vacuum }
    }

    /// Returns how many files it deleted.
    pub(super) fn run(
        self,
        thoroughness: Thoroughness,
        is_cancelled: &dyn Fn() -> bool,
        is_writer: &dyn Fn() -> bool,
    ) -> Result<usize, WriterError> {
        let go_on = || if is_cancelled() { Err(WriterError::Abandoned) } else { Ok(()) };
        go_on()?;
        self.checkpoint.map(|version| write_checkpoint(&self.destination, version)).transpose()?;
        let Some(kept) = self.vacuum else { return Ok(0) };
        let vacuum = Vacuum::plan_with(&self.destination, thoroughness, kept, is_cancelled)?;
        go_on()?;
        // If we are still the writer after the listing, it had no staged file of a successor.
        if is_writer() { vacuum.execute() } else { Err(WriterError::Abandoned) }
    }
}

/// Returns how many files it deleted.
pub(super) fn maintain(
    table: &mut StageTable,
    purges: bool,
    effort: &Effort,
    is_writer: &dyn Fn() -> bool,
) -> Result<usize> {
    let (destination, is_cancelled) =
        (table.source.destination.clone(), || effort.check().is_err());
    let Some(writer) = table.writer() else { return Ok(0) };
    let thoroughness = if purges { Thoroughness::Purge } else { Thoroughness::Thorough };
    if let Some(compaction) = writer.plan_compaction(thoroughness)? {
        writer.finish_compaction(compaction.run(is_cancelled)?)?;
    }
    if purges {
        writer.cover_last_commit()?;
    }
    match Tidying::plan(destination, writer, true).run(thoroughness, &is_cancelled, is_writer) {
        Err(WriterError::Abandoned) => effort.check().and(Err(Error::Interrupted)),
        result => Ok(result?),
    }
}

/// Deletes a dynamic table's hidden tables, except those named. Returns how many files went.
pub(crate) fn sweep(shared: &Shared, target: &Target, kept: &[String]) -> Result<usize> {
    let is_stage =
        |name: &String| name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    Handle::current().block_on(async {
        let (own, mut deleted) = (shared.hidden.child(target.as_str()), 0);
        for name in own
            .list_all()
            .await?
            .1
            .into_iter()
            .filter(|name| is_stage(name) && !kept.contains(name))
        {
            // The newest commits go first, so what a crash leaves is an older version, and no broken log.
            for folder in [own.child(&name).child("_delta_log"), own.child(&name)] {
                let files =
                    Vec::from_iter(folder.list().await?.into_iter().rev().map(|file| file.name));
                folder.delete(&files).await?;
                deleted += files.len();
            }
            let _ = std::fs::remove_dir_all(
                shared.directory.join(format!("{}/{target}/{name}", shared.owner.pipeline)),
            );
        }
        Ok(deleted)
    })
}
