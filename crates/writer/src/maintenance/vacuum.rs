//! Deletes the files and log entries that no version inside the retention needs.
//!
//! The *horizon* is the version that was current one retention ago. A file goes if it was written
//! no later than the horizon's commit, and is named by neither the horizon, nor a later commit, nor
//! a reservation. Files are listed first, then reservations noted, then the log read: a listed file
//! that is no longer reserved has by then been committed or given up.
//!
//! The library's vacuum goes by tombstones, and takes deletion vector files for strays.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use waldelta_storage::Entry as ListedFile;

use super::compaction::Effort;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::{self, CHANGE_FOLDER, Commit, Snapshot, is_vector_file_name};
use crate::threads::block_on;

/// An unfinished file of this age is no longer being written.
const LONGEST_WRITE: Duration = Duration::from_secs(3600);
/// A file's time says nothing of which commit names it, so a vacuum reads every commit that it keeps.
/// Routine vacuum reads up to this many whenever it is due.
const CHEAP_TO_READ: usize = 1000;
/// Where more are kept, it waits until the expired commits number one for each this many of them.
const READS_FOR_EACH_EXPIRED: usize = 8;

fn is_worth_reading(expired: usize, kept: usize) -> bool {
    kept <= CHEAP_TO_READ.max(expired * READS_FOR_EACH_EXPIRED)
}

pub struct Vacuum {
    destination: Destination,
    /// Oldest first, so that a crash leaves no gap in the log.
    log_files: Vec<String>,
    data_files: Vec<String>,
    /// Whether versions are left that will expire later.
    pub more_to_come: bool,
}

/// The files in the table's folder, in its change feed's, and in partitions' folders, which other
/// engines make. Names are relative to the table.
fn list_files(destination: &Destination) -> Result<Vec<ListedFile>, WriterError> {
    let (mut all, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(folder) = folders.pop() {
        let (files, inside) = block_on(destination.folder.child(&folder).list_all())?;
        all.extend(
            files
                .into_iter()
                .map(|file| ListedFile { name: format!("{folder}{}", file.name), ..file }),
        );
        let is_ours = |name: &&String| *name == CHANGE_FOLDER || name.contains('=');
        folders.extend(inside.iter().filter(is_ours).map(|name| format!("{folder}{name}/")));
    }
    Ok(all)
}

/// Whether a file is newer than the newest commit, as one can be that was written and then given up.
pub(crate) fn has_file_after_last_commit(destination: &Destination) -> Result<bool, WriterError> {
    let commits = log::commits_in(&block_on(log::folder(destination).list())?);
    let Some(&(_, committed)) = commits.last() else { return Ok(false) };
    Ok(list_files(destination)?.iter().any(|file| file.modified > committed))
}

fn named_by(destination: &Destination, version: Option<u64>) -> Result<Vec<String>, WriterError> {
    let snapshot = Snapshot::load(destination, version)?;
    let snapshot = snapshot.ok_or_else(|| WriterError::damaged("there is no Delta log"))?;
    snapshot.definition.check_writable(destination)?;
    let files = snapshot.files.iter();
    Ok(files
        .flat_map(|(add, _)| log::stored_names(&add.path, add.deletion_vector.as_ref()))
        .collect())
}

fn keep(unneeded: &mut HashSet<String>, names: Vec<String>) {
    for name in names {
        unneeded.remove(&name);
    }
}

impl Vacuum {
    /// Finds what may go, and writes the Delta checkpoint that lets the log start at the horizon.
    /// With `purge` the horizon is the newest version. It never passes `keep_version`.
    pub fn plan(
        destination: &Destination,
        purge: bool,
        keep_version: u64,
    ) -> Result<Self, WriterError> {
        let effort = if purge { Effort::Purge } else { Effort::Thorough };
        Self::plan_with(destination, effort, keep_version, || false)
    }

    /// As [`Vacuum::plan`]. It gives up with [`WriterError::Abandoned`] once `cancelled` says so.
    pub fn plan_with(
        destination: &Destination,
        effort: Effort,
        keep_version: u64,
        cancelled: impl Fn() -> bool,
    ) -> Result<Self, WriterError> {
        let now = SystemTime::now();
        let files = list_files(destination)?;
        let reserved: HashSet<String> = destination.staged().clone();
        let log = block_on(log::folder(destination).list())?;
        let commits = log::commits_in(&log);

        let cutoff = now.checked_sub(destination.owner.retention).unwrap_or(SystemTime::UNIX_EPOCH);
        let is_past = |&&(version, time): &&(u64, SystemTime)| {
            version <= keep_version && (effort == Effort::Purge || time <= cutoff)
        };
        let (past, later) = commits.split_at(commits.iter().take_while(is_past).count());
        let mut vacuum = Self {
            destination: destination.clone(),
            log_files: Vec::new(),
            data_files: Vec::new(),
            more_to_come: !later.is_empty(),
        };
        let Some(&(horizon, horizon_time)) = past.last() else { return Ok(vacuum) };

        if effort == Effort::Routine && !is_worth_reading(past.len(), later.len()) {
            return Ok(vacuum);
        }

        let stale = |entry: &ListedFile| entry.modified + LONGEST_WRITE < now;
        let may_go = |entry: &ListedFile| match entry.name.as_str() {
            _ if entry.modified > horizon_time => false,
            _ if entry.is_unfinished() => reserved.is_empty() || stale(entry),
            name => {
                (name.ends_with(".parquet") || is_vector_file_name(name))
                    && !reserved.contains(name)
            }
        };
        let mut unneeded =
            HashSet::from_iter(files.into_iter().filter(may_go).map(|file| file.name));
        keep(&mut unneeded, named_by(destination, Some(horizon))?);
        keep(&mut unneeded, named_by(destination, None)?);
        let reads = stream::iter(later).map(|&(version, _)| Commit::read(destination, version));
        let mut reads = reads.buffered(16);
        while !unneeded.is_empty()
            && let Some(commit) = block_on(reads.try_next())?
        {
            // A commit that has vanished since the listing may have named any of them.
            let commit = commit.filter(|_| !cancelled()).ok_or(WriterError::Abandoned)?;
            keep(&mut unneeded, commit.files());
        }
        vacuum.data_files = Vec::from_iter(unneeded);

        let obsolete = |entry: &&ListedFile| match log::version_of(entry) {
            Some(version) => version < horizon,
            None => entry.is_unfinished() && stale(entry),
        };
        vacuum.log_files = log.iter().filter(obsolete).map(|entry| entry.name.clone()).collect();
        let checkpoint = format!("{horizon:020}.checkpoint.parquet");
        if !vacuum.log_files.is_empty() {
            // `_last_checkpoint` must not point at what is about to go.
            let written = log.iter().any(|entry| entry.name == checkpoint);
            if !written {
                log::checkpoint_as_stored(destination, horizon)?;
            }
            if log::last_checkpoint(destination)? < horizon {
                vacuum.log_files.insert(0, "_last_checkpoint".into());
            }
        }
        Ok(vacuum)
    }

    /// Returns the number of files deleted. The log goes first, so that no version that can still
    /// be opened lacks a file.
    pub fn execute(self) -> Result<usize, WriterError> {
        block_on(log::folder(&self.destination).delete(&self.log_files))?;
        block_on(self.destination.folder.delete(&self.data_files))?;
        Ok(self.log_files.len() + self.data_files.len())
    }
}

#[cfg(test)]
mod tests {
    use super::is_worth_reading;

    #[test]
    fn a_long_log_is_read_only_once_enough_of_it_has_expired() {
        assert!(is_worth_reading(1, 1000));
        assert!(!is_worth_reading(720, 120_000));
        assert!(is_worth_reading(15_000, 120_000));
    }
}
