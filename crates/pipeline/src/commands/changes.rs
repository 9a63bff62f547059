//! `changes`: a table's change feed between two versions, or from a consumer's offset on.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, LineWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use waldelta_model::Target;
use waldelta_state::{Consumer, Status};
use waldelta_writer::{ChangeLog, Destination, ExportError, ExportFormat, Extent, WriterError};

use super::choose;
use crate::{Error, Pipeline};
use waldelta_replication::runtime::blocking;

/// One end of a range of versions.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    Version(u64),
    Time(SystemTime),
}

pub struct ChangesQuery {
    pub table: String,
    pub from: Option<Bound>,
    pub to: Option<Bound>,
    pub format: ExportFormat,
    /// None for stdout.
    pub output: Option<PathBuf>,
    pub consumer: Option<String>,
    /// Whether the consumer's offset follows the output.
    pub acknowledge: bool,
}

struct Feed {
    target: Target,
    log: ChangeLog,
    table_id: String,
    newest: u64,
}

impl Feed {
    fn existing(&self, version: u64) -> Result<u64, Error> {
        let error = || {
            Error::InvalidSelection(format!(
                "{} has no version {version}: its newest is {}",
                self.target, self.newest
            ))
        };
        Some(version).filter(|&version| version <= self.newest).ok_or_else(error)
    }

    /// The version after the last one whose time passes `is_before`. Where the log no longer has
    /// such a one, versions that have been removed may lie on either side.
    fn first_after(&self, is_before: impl Fn(SystemTime) -> bool) -> Result<u64, Error> {
        let last_before = self.log.commits.iter().take_while(|(_, time)| is_before(*time)).last();
        match (last_before, self.log.commits.first()) {
            (Some((version, _)), _) => Ok(version + 1),
            (None, Some(&(oldest, _))) if oldest > 0 => {
                Err(ExportError::Removed(oldest - 1).into())
            }
            _ => Ok(0),
        }
    }

    fn extent(&self, query: &ChangesQuery, offset: Option<u64>) -> Result<Extent, Error> {
        let from = match query.from {
            Some(Bound::Version(version)) => Some(self.existing(version)?),
            Some(Bound::Time(from)) => Some(self.first_after(|time| in_millis(time) < from)?),
            None => offset.map(|offset| offset + 1),
        };
        let to = match query.to {
            Some(Bound::Version(version)) => Some(self.existing(version)?),
            Some(Bound::Time(to)) => self.first_after(|time| in_millis(time) <= to)?.checked_sub(1),
            None => Some(self.newest),
        };
        if let (Some(Bound::Version(from)), Some(Bound::Version(to))) = (query.from, query.to)
            && from > to
        {
            return Err(Error::InvalidSelection(format!("--from {from} is after --to {to}")));
        }
        Ok(match (from, to, &query.consumer) {
            (_, None, _) => Extent::Versions(self.newest + 1..=self.newest),
            (None, Some(to), Some(_)) => Extent::Rows(to),
            (Some(from), Some(to), Some(_)) => Extent::VersionsWhileAlike(from..=to),
            (from, Some(to), None) => Extent::Versions(from.unwrap_or(0)..=to),
        })
    }
}

/// As `_commit_timestamp` shows it.
fn in_millis(time: SystemTime) -> SystemTime {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    SystemTime::UNIX_EPOCH + std::time::Duration::from_millis(since.as_millis() as u64)
}

/// Stdout, where values must not steer a terminal.
struct Terminal;

impl Write for Terminal {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_refused = |character: char| character.is_control() && character != '\n';
        let text = String::from_utf8_lossy(bytes).replace(is_refused, "\u{fffd}");
        io::stdout().write_all(text.as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

/// A file appears whole, and is durable, before this returns.
fn export_to_file(
    log: &ChangeLog,
    extent: Extent,
    format: ExportFormat,
    path: &Path,
) -> Result<Option<u64>, ExportError> {
    let failed = |error: io::Error| ExportError::Output(format!("{}: {error}", path.display()));
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return log.export(extent, format, BufWriter::new(File::create(path).map_err(failed)?));
    }
    let directory =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let file =
        tempfile::Builder::new().permissions(permissions).tempfile_in(directory).map_err(failed)?;
    let last = log.export(extent, format, BufWriter::new(file.as_file()))?;
    file.as_file().sync_all().and_then(|()| Ok(file.persist(path)?)).map_err(failed)?;
    File::open(directory).and_then(|directory| directory.sync_all()).map_err(failed)?;
    Ok(last)
}

impl Pipeline {
    async fn locate(&self, table: &str) -> Result<(Target, Destination), Error> {
        if let Some(target) = self.pipes.find(table).await? {
            return Ok((target.clone(), self.pipes.destination(&target)));
        }
        #[cfg(feature = "dynamic-tables")]
        if !self.has_source()
            && let Some(target) = crate::dynamic::recorded_target(self, table).await?
        {
            return Ok((target.clone(), self.pipes.destination(&target)));
        }
        let checkpoint = self.stored().await?;
        let targets =
            choose(&checkpoint, &[table.to_owned()], |status| !matches!(status, Status::Ignored));
        #[cfg(feature = "dynamic-tables")]
        let targets = match targets {
            Err(error) => vec![crate::dynamic::recorded_target(self, table).await?.ok_or(error)?],
            Ok(targets) => targets,
        };
        #[cfg(not(feature = "dynamic-tables"))]
        let targets = targets?;
        let [target] = <[Target; 1]>::try_from(targets).map_err(|targets| {
            let targets: Vec<_> = targets.iter().map(Target::as_str).collect();
            Error::InvalidSelection(format!(
                "{table:?} has several targets. Name one of them: {}",
                targets.join(", ")
            ))
        })?;
        let destination =
            Destination::new(self.context.owner(&checkpoint), &self.context.lake, &target);
        Ok((target, destination))
    }

    async fn feed(&self, table: &str) -> Result<Feed, Error> {
        let (target, destination) = self.locate(table).await?;
        let open = move || ChangeLog::open(&destination).and_then(|log| Ok((log.table_id()?, log)));
        let (table_id, log) = blocking(open).await?;
        match table_id.zip(log.commits.last().map(|&(version, _)| version)) {
            Some((table_id, newest)) => Ok(Feed { target, log, table_id, newest }),
            None => Err(Error::InvalidSelection(format!(
                "{target} has not been copied yet: see `waldelta status`"
            ))),
        }
    }

    /// Writes the changes. A consumer's offset moves only once they are written.
    pub async fn changes(&self, query: ChangesQuery) -> Result<(), Error> {
        let feed = self.feed(&query.table).await?;
        let known = match query.consumer.as_ref().filter(|_| query.from.is_none()) {
            Some(name) => self.context.state.consumer(&feed.target, name).await?,
            None => None,
        };
        if let Some(known) = known.as_ref().filter(|known| known.table_id != feed.table_id) {
            return Err(ExportError::Removed(known.version + 1).into());
        }
        let extent = feed.extent(&query, known.map(|known| known.version))?;
        let (
            ChangesQuery { format, output, consumer, acknowledge, .. },
            Feed { target, log, table_id, .. },
        ) = (query, feed);
        let export = move || match output {
            Some(path) => export_to_file(&log, extent, format, &path),
            None if io::stdout().is_terminal() => {
                log.export(extent, format, LineWriter::new(Terminal))
            }
            None => log.export(extent, format, BufWriter::with_capacity(1 << 16, io::stdout())),
        };
        let last =
            tokio::task::spawn_blocking(export).await.map_err(|_| WriterError::Abandoned)??;
        if let Some((name, version)) = consumer.zip(last).filter(|_| acknowledge) {
            self.context.state.put_consumer(&Consumer { target, name, table_id, version }).await?;
        }
        Ok(())
    }

    /// Records that the consumer has dealt with all versions up to this one.
    pub async fn acknowledge(&self, table: &str, name: String, version: u64) -> Result<(), Error> {
        let feed = self.feed(table).await?;
        let version = feed.existing(version)?;
        Ok(self
            .context
            .state
            .put_consumer(&Consumer { target: feed.target, name, table_id: feed.table_id, version })
            .await?)
    }
}
