//! Reads a table's Change Data Feed.

use std::io::Write;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use deltalake::arrow::array::{
    AsArray, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use futures::{StreamExt, TryStreamExt, stream};
use waldelta_model::{Column, ColumnType};

use super::sink::{ExportFormat, Sink};
use super::write::CHANGE_TYPE;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{deletion_vector, scan};
use crate::log::{self, Add, Commit, Definition, FeedState, Snapshot};
use crate::rows::{Rows, arrow_schema, arrow_type};
use crate::threads::block_on;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Table(#[from] WriterError),
    #[error("cannot write the output: {0}")]
    Output(String),
    #[error(
        "the changes of version {0} are gone: retention or a purge has removed them. Start again from the current rows, as a new consumer"
    )]
    Removed(u64),
    #[error(
        "version {0} has no change records: change_feed was off, or it is a rebuild whose old rows cannot be shown. Start again from the current rows, as a new consumer"
    )]
    NoFeed(u64),
    #[error(
        "version {0} is a rebuild that changed the columns. Ask for the changes before it and from it on separately"
    )]
    ColumnsChanged(u64),
}

impl ExportError {
    /// Vacuum takes a version's change files when it takes the version before.
    fn at_version(self, version: u64) -> Self {
        match self {
            Self::Removed(_) => Self::Removed(version),
            other => other,
        }
    }
}

/// What to export.
pub enum Extent {
    Versions(RangeInclusive<u64>),
    /// As many of them as have the same columns.
    VersionsWhileAlike(RangeInclusive<u64>),
    /// This version's rows, as inserts.
    Rows(u64),
}

/// The versions that a table's log has now.
pub struct ChangeLog {
    destination: Destination,
    /// Oldest first, each with its time.
    pub commits: Vec<(u64, SystemTime)>,
}

/// One version's changes. Files that are not change files hold inserted rows.
struct Step {
    version: u64,
    files: Vec<Add>,
}

struct Plan {
    steps: Vec<Step>,
    /// All that any step has.
    columns: Vec<Column>,
    has_rescued: bool,
}

/// The columns that left the table in a commit. Its old rows still have them, as [`super::old_columns`] explains.
fn departed_columns(before: &Definition, after: &Definition) -> Result<Vec<Column>, WriterError> {
    let (mut departed, now) = (before.columns()?, after.columns()?);
    departed.retain(|old| now.iter().all(|new| new.name != old.name));
    if let FeedState::On(known) = after.feed_state() {
        departed.retain(|old| known.get(&old.name.to_lowercase()) != Some(&None));
    }
    Ok(departed)
}

impl ChangeLog {
    pub fn open(destination: &Destination) -> Result<Self, WriterError> {
        let commits = log::commits_in(&block_on(log::folder(destination).list())?);
        Ok(Self { destination: destination.clone(), commits })
    }

    /// Tells this table from one that was made anew in the same folder.
    pub fn table_id(&self) -> Result<Option<String>, WriterError> {
        Ok(Snapshot::load(&self.destination, None)?.map(|snapshot| snapshot.definition.metadata.id))
    }

    fn time_of(&self, version: u64) -> Result<SystemTime, ExportError> {
        let found = self.commits.binary_search_by_key(&version, |&(version, _)| version);
        found.map(|position| self.commits[position].1).map_err(|_| ExportError::Removed(version))
    }

    fn snapshot(&self, version: u64) -> Result<Snapshot, ExportError> {
        self.time_of(version)?;
        let snapshot = Snapshot::load(&self.destination, Some(version))?
            .ok_or(ExportError::Removed(version))?;
        if snapshot.definition.has_change_feed() {
            Ok(snapshot)
        } else {
            Err(ExportError::NoFeed(version))
        }
    }

    fn plan(&self, versions: RangeInclusive<u64>, may_stop: bool) -> Result<Plan, ExportError> {
        let first = if versions.is_empty() { *versions.end() } else { *versions.start() };
        let (mut definition, mut steps) = (self.snapshot(first)?.definition, Vec::new());
        let (mut has_rescued, mut departed) = (definition.has_rescued(), Vec::new());
        let commits =
            stream::iter(versions.clone()).map(|version| Commit::read(&self.destination, version));
        let mut commits = commits.buffered(16);
        for version in versions {
            let commit =
                block_on(commits.try_next())?.flatten().ok_or(ExportError::Removed(version))?;
            let may_have_departures = commit.metadata.is_some() && !commit.change_files.is_empty();
            let mut before = (may_have_departures && version > first).then(|| definition.clone());
            if may_have_departures && version == first {
                let previous = self.snapshot(first.saturating_sub(1));
                before = Some(previous.map_err(|error| error.at_version(first))?.definition);
            }
            if let Some(metadata) = commit.metadata.filter(|_| version > first) {
                let next = Definition { metadata, ..definition.clone() };
                let (old, new) = (definition.columns()?, next.columns()?);
                let is_kept = |old: &Column| {
                    new.iter().any(|new| {
                        (&new.name, arrow_type(&new.column_type))
                            == (&old.name, arrow_type(&old.column_type))
                    })
                };
                let is_back = |gone: &Column| new.iter().any(|new| new.name == gone.name);
                // Stopping with no row to show would leave a consumer nothing to acknowledge.
                match old.iter().all(is_kept) && !departed.iter().any(is_back)
                    || steps.iter().all(|step: &Step| step.files.is_empty())
                {
                    true => (has_rescued, definition) = (has_rescued || next.has_rescued(), next),
                    false if may_stop => break,
                    false => return Err(ExportError::ColumnsChanged(version)),
                }
            }
            if !definition.has_change_feed()
                || commit.removes_rows && commit.change_files.is_empty()
            {
                return Err(ExportError::NoFeed(version));
            }
            if let Some(before) = before {
                departed.extend(departed_columns(&before, &definition)?);
            }
            let inserted = commit
                .adds
                .into_iter()
                .filter(|add| add.data_change && commit.change_files.is_empty())
                .collect();
            steps.push(Step { version, files: [inserted, commit.change_files].concat() });
        }
        // Vacuum takes the oldest version's change files before it takes the version.
        if let Some(Step { version, files }) = steps.first()
            && let Some(file) = files.first()
            && !block_on(self.destination.folder.exists(&log::stored_name(&file.path)))
                .map_err(WriterError::from)?
        {
            return Err(ExportError::Removed(*version));
        }
        Ok(Plan { steps, columns: [definition.columns()?, departed].concat(), has_rescued })
    }

    /// Returns the last version that was written, if there was one.
    pub fn export(
        &self,
        extent: Extent,
        format: ExportFormat,
        output: impl Write + Send,
    ) -> Result<Option<u64>, ExportError> {
        let Plan { steps, mut columns, has_rescued } = match extent {
            Extent::Versions(versions) => self.plan(versions, false)?,
            Extent::VersionsWhileAlike(versions) => self.plan(versions, true)?,
            Extent::Rows(version) => {
                let Snapshot { definition, files, .. } = self.snapshot(version)?;
                let steps =
                    vec![Step { version, files: files.into_iter().map(|(add, _)| add).collect() }];
                Plan {
                    steps,
                    columns: definition.columns()?,
                    has_rescued: definition.has_rescued(),
                }
            }
        };
        columns.push(Column::new(CHANGE_TYPE, ColumnType::String));
        let labelled =
            |rows: &Rows, version: u64, time: SystemTime| label(rows, has_rescued, version, time);
        let nothing = labelled(
            &Rows(RecordBatch::new_empty(arrow_schema(&columns))),
            0,
            SystemTime::UNIX_EPOCH,
        )?;
        let failed = |error: Box<dyn std::error::Error>| ExportError::Output(error.to_string());
        let mut sink = Sink::new(format, nothing.schema(), output).map_err(failed)?;
        sink.write(&nothing).map_err(failed)?;
        for (version, file) in
            steps.iter().flat_map(|step| step.files.iter().map(|file| (step.version, file)))
        {
            let (time, mut output_error) = (self.time_of(version)?, None);
            let deleted =
                deletion_vector::read(&self.destination, &[file.deletion_vector.as_ref()])?;
            let read =
                scan::read_live_rows(&self.destination, file, &deleted[0], &columns, |rows| {
                    output_error = sink.write(&labelled(&rows, version, time)?).err();
                    output_error.as_ref().map_or(Ok(()), |_| Err(WriterError::Abandoned))
                });
            output_error.map_or(read.map_err(ExportError::from), |error| Err(failed(error)))?;
        }
        sink.finish().map_err(failed)?;
        Ok(steps.last().map(|step| step.version))
    }
}

/// `rows` ends in `_change_type`, which is NULL for a plain data file, and `_rescued`.
fn label(
    rows: &Rows,
    has_rescued: bool,
    version: u64,
    time: SystemTime,
) -> Result<RecordBatch, WriterError> {
    let (schema, count) = (rows.0.schema(), rows.len());
    let mut columns: Vec<_> = schema
        .fields()
        .iter()
        .map(|field| field.name().as_str())
        .zip(rows.0.columns().to_vec())
        .collect();
    let (_, types) = columns.remove(columns.len() - 2);
    columns.truncate(columns.len() - usize::from(!has_rescued));
    let types = StringArray::from_iter_values(
        types.as_string::<i32>().iter().map(|label| label.unwrap_or("insert")),
    );
    let times =
        TimestampMicrosecondArray::from_value(log::millis(time) * 1000, count).with_timezone("UTC");
    columns.push((CHANGE_TYPE, Arc::new(types)));
    columns.push(("_commit_version", Arc::new(Int64Array::from_value(version as i64, count))));
    columns.push(("_commit_timestamp", Arc::new(times)));
    Ok(RecordBatch::try_from_iter_with_nullable(
        columns.into_iter().map(|(name, column)| (name, column, true)),
    )?)
}
