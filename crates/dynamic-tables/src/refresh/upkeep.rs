//! Maintenance of a dynamic table and its hidden tables, between two refreshes.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use waldelta_model::Target;
use waldelta_writer::{Effort as Thoroughness, Vacuum, write_checkpoint};

use super::stage_table::StageTable;
use crate::engine::Shared;
use crate::error::{Error, Result};
use crate::full::Effort;

const VACUUM_EVERY: Duration = Duration::from_secs(3600);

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

#[derive(Default)]
pub(super) struct Schedule {
    vacuumed: Option<Instant>,
}

impl Schedule {
    pub(super) fn is_vacuum_due(&mut self, upkeep: Upkeep, retention: Duration) -> bool {
        let period = (retention / 2).clamp(Duration::from_secs(1), VACUUM_EVERY);
        let is_due =
            upkeep != Upkeep::Routine || self.vacuumed.is_none_or(|last| last.elapsed() > period);
        self.vacuumed = self.vacuumed.filter(|_| !is_due).or(Some(Instant::now()));
        is_due
    }
}

/// Returns how many files it deleted.
pub(super) fn maintain(
    table: &mut StageTable,
    upkeep: Upkeep,
    vacuums: bool,
    effort: &Effort,
    is_writer: &dyn Fn() -> bool,
) -> Result<usize> {
    let (source, is_cancelled) = (table.source.clone(), || effort.check().is_err());
    let Some(writer) = table.writer() else { return Ok(0) };
    let thoroughness = match upkeep {
        Upkeep::Routine => Thoroughness::Routine,
        Upkeep::Thorough => Thoroughness::Thorough,
        Upkeep::Purge => Thoroughness::Purge,
    };
    if let Some(compaction) = writer.plan_compaction(thoroughness)? {
        writer.finish_compaction(compaction.run(is_cancelled)?)?;
    }
    if upkeep == Upkeep::Purge {
        writer.cover_last_commit()?;
    }
    if let Some(version) = writer.take_checkpoint_due() {
        write_checkpoint(&source.destination, version)?;
    }
    let Some(head) = writer.head().filter(|_| vacuums) else { return Ok(0) };
    let vacuum = Vacuum::plan_with(&source.destination, thoroughness, head.version, is_cancelled)?;
    // If we are still the writer after the listing, it had no staged file of a successor.
    if is_writer() { Ok(vacuum.execute()?) } else { Err(Error::Interrupted) }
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
