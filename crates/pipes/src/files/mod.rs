//! This module loads the files of a folder, each once. A commit has whole files, and the [`ledger`] that names them.

mod ledger;
mod store;

use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use waldelta_storage::Folder;
use waldelta_writer::{Position, WriterError};

use self::ledger::{Ledger, Loaded};
use self::store::{Download, Listed, Store};
use crate::definition::{FilesInput, Format, OnChange};
use crate::error::{Error, Result};
use crate::formats::{self, Compression};
use crate::shape::{FILE_COLUMN, Parcel, Shaper, span};
use crate::source::{Intake, Source, TURN};
use crate::step::Step;

const INPUT: &str = "files";
/// One listing yields at most so many files to load.
const MOST_QUEUED: usize = 100_000;
/// A local file may still be growing until it is this old.
const SETTLES_IN: chrono::TimeDelta = chrono::TimeDelta::seconds(1);
const LARGEST_FILE: u64 = 64 << 30;
/// A file may unpack to this many times its size, and a small one to `LEAST_UNPACKED`.
const MOST_EXPANSION: u64 = 1000;
const LEAST_UNPACKED: u64 = 64 << 20;

/// The files that cannot be loaded as they are, by id: the version's tag, and what to tell an operator.
#[derive(Clone, Default)]
pub(crate) struct Held(Arc<Mutex<BTreeMap<u128, (u64, String)>>>);

impl Held {
    fn all(&self) -> MutexGuard<'_, BTreeMap<u128, (u64, String)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has each tried again.
    pub(crate) fn clear(&self) {
        self.all().clear();
    }
}

/// Fails once a file has given more bytes than it may.
struct Limited<R>(R, u64);

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let (length, problem) = (
            self.0.read(buffer)?,
            "it unpacks to over 1,000 times its size, or is larger than 64 GiB",
        );
        self.1 = self
            .1
            .checked_sub(length as u64)
            .ok_or_else(|| std::io::Error::other(Error::TooLarge(problem.into())))?;
        Ok(length)
    }
}

pub(crate) struct Files {
    input: FilesInput,
    store: Store,
    /// Where the ledger lies, and the id of its segment in the table's position.
    home: (Folder, Option<u64>),
    ledger: Ledger,
    held: Held,
    cache: PathBuf,
    /// Oldest first.
    queue: VecDeque<Listed>,
    download: Option<Download>,
    /// How many files wait beyond the queue, and how many have a name that cannot be read.
    unqueued: u64,
    unnamed: u64,
    interval: Duration,
    commit_at: Instant,
    list_at: Instant,
}

impl Files {
    /// The ledger is not read if the table `is_afresh`, so that a damaged one can be replaced.
    pub(crate) fn open(
        input: &FilesInput,
        site: FilesSite<'_>,
        stored: &Position,
        is_afresh: bool,
    ) -> Result<Self> {
        let FilesSite { lake, ledger: folder, cache, held, interval } = site;
        let (store, id, now) = (Store::open(input, lake)?, stored.offset(INPUT), Instant::now());
        let ledger = match is_afresh {
            true => Ledger::new(folder.clone(), id.unwrap_or(0)),
            false => {
                tokio::runtime::Handle::current().block_on(Ledger::load(folder.clone(), id))?
            }
        };
        let (input, home, queue) = (input.clone(), (folder, id), VecDeque::new());
        Ok(Self {
            input,
            store,
            home,
            ledger,
            held,
            cache,
            queue,
            download: None,
            unqueued: 0,
            unnamed: 0,
            interval,
            commit_at: now,
            list_at: now,
        })
    }

    /// How many files are there.
    pub(crate) fn count(&self) -> Result<u64> {
        let mut count = 0;
        tokio::runtime::Handle::current().block_on(self.store.list(|_| count += 1)).map(|_| count)
    }

    /// Queues the oldest of the files that pass the test.
    fn list(
        &mut self,
        intake: &Intake,
        is_wanted: impl Fn(&Ledger, &Listed) -> bool,
    ) -> Result<()> {
        let (started, mut files, mut count) = (Instant::now(), Vec::new(), 0);
        let keep_oldest = |files: &mut Vec<Listed>| {
            files.sort_unstable_by(|one, two| {
                (one.meta.last_modified, one.name()).cmp(&(two.meta.last_modified, two.name()))
            });
            files.truncate(MOST_QUEUED);
        };
        let (before, mut held) = (self.held.all().clone(), BTreeMap::new());
        let visit = |file: Listed| match before.get(&file.id).filter(|it| it.0 == file.tag) {
            Some(known) => drop(held.insert(file.id, known.clone())),
            None if is_wanted(&self.ledger, &file) => {
                count += 1;
                files.push(file);
                if files.len() >= 2 * MOST_QUEUED {
                    keep_oldest(&mut files);
                }
            }
            None => {}
        };
        self.unnamed = intake.wait(self.store.list(visit))??;
        keep_oldest(&mut files);
        *self.held.all() = held;
        (self.unqueued, self.queue, self.download) =
            (count - files.len() as u64, files.into(), None);
        // A listing of a million files takes a while, and must not take most of the time.
        self.list_at = Instant::now()
            + if self.unqueued > 0 {
                Duration::ZERO
            } else {
                self.input.interval.max(started.elapsed() * 4)
            };
        Ok(())
    }

    fn list_new(
        &mut self,
        intake: &Intake,
        until: Option<chrono::DateTime<chrono::Utc>>,
    ) -> Result<()> {
        let ignores = self.input.on_change == OnChange::Ignore;
        self.list(intake, |ledger, file| {
            ledger.get(file.id).is_none_or(|it| it.tag != file.tag && !ignores)
                && until
                    .is_none_or(|it| !(it..it + SETTLES_IN * 2).contains(&file.meta.last_modified))
        })
    }

    fn parse(&self, file: &Listed, bytes: &mut impl Read, shaper: &mut Shaper<'_>) -> Result<()> {
        let compression = match file
            .name()
            .rsplit('.')
            .next()
            .unwrap_or_default()
            .to_lowercase()
            .as_str()
        {
            "gz" | "gzip" => Compression::Gzip,
            "zst" | "zstd" => Compression::Zstd,
            "zip" | "bz2" | "xz" | "7z" | "tgz" | "xlsx" | "xls" => {
                return Err(Error::Unreadable("it is an archive or a workbook. Send the plain file, or compress it as .gz or .zst".into()));
            }
            _ => Compression::None,
        };
        let most =
            file.meta.size.saturating_mul(MOST_EXPANSION).clamp(LEAST_UNPACKED, LARGEST_FILE);
        let mut bytes = Limited(compression.open(bytes)?, most);
        if shaper.pipe.format != Format::Parquet {
            return formats::read(shaper.pipe.format, bytes, shaper);
        }
        let failed = |error: std::io::Error| WriterError::Cache {
            path: self.cache.clone(),
            reason: error.to_string(),
        };
        let mut copy = std::fs::create_dir_all(&self.cache)
            .and_then(|()| tempfile::tempfile_in(&self.cache))
            .map_err(failed)?;
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = bytes.read(&mut buffer)? {
            copy.write_all(&buffer[..length]).map_err(failed)?;
        }
        formats::columnar::read_parquet(copy, shaper)
    }

    /// Passes on the rows of a file that has just left the queue. Returns a hash of its bytes.
    fn read(&mut self, file: &Listed, intake: &mut Intake) -> Result<u64> {
        let queued = || [file].into_iter().chain(self.queue.iter().take(1000)).cloned().collect();
        let mut download = self.download.take().unwrap_or_else(|| self.store.download(queued()));
        let mut content = download.open(file);
        intake.read(Parcel::File { name: file.name(), tag: file.tag }, |shaper| {
            self.parse(file, &mut content, shaper)
        })?;
        let hash = content.finish()?;
        self.download = Some(download).filter(|it| !it.is_done());
        Ok(hash)
    }

    fn load(&mut self, file: &Listed, intake: &mut Intake) -> Result<()> {
        if let Some(before) = self.ledger.get(file.id) {
            self.download = None;
            let content = self.store.download(vec![file.clone()]).open(file).finish()?;
            match self.input.on_change {
                _ if content == before.content => {
                    return self.ledger.note(file.id, Loaded { tag: file.tag, content });
                }
                OnChange::Stop | OnChange::Ignore => {
                    return Err(Error::Unreadable(format!(
                        "it has changed since it was loaded. Restore it, set files.on_change to \"append\" or \"ignore\", or load all files afresh with `waldelta resync {} --discard-history`",
                        intake.pipe.name
                    )));
                }
                OnChange::Replace => {
                    let column =
                        intake.columns.position(FILE_COLUMN).map(|it| &intake.columns.all()[it]);
                    let own = column
                        .map(|it| span(&intake.pipe, it, [Some(file.name()); 2], true))
                        .transpose()?;
                    intake.outlet.send(Step::Delete(Some(own.ok_or(Error::Interrupted)?)))?;
                }
                OnChange::Append => {}
            }
        }
        let content = self.read(file, intake)?;
        self.ledger.note(file.id, Loaded { tag: file.tag, content })
    }

    /// A file that fails is left for later. If it has passed on rows, the pipe starts again from its last commit.
    fn load_next(&mut self, intake: &mut Intake) -> Result<()> {
        let Some(file) = self.queue.pop_front() else { return Ok(()) };
        let (steps, columns) = (intake.outlet.steps, intake.columns.clone());
        match self.load(&file, intake) {
            Err(Error::Unreadable(reason) | Error::TooLarge(reason)) => {
                tracing::error!(pipe = %intake.pipe.name, file = file.name(), reason, "a file is not loaded");
                self.held.all().insert(
                    file.id,
                    (file.tag, format!("{:?} is not loaded: {reason}", file.name())),
                );
            }
            Err(Error::Interrupted) if !intake.outlet.stop.is_cancelled() => self.unqueued += 1,
            other => return other,
        }
        intake.columns = columns;
        if steps == intake.outlet.steps { Ok(()) } else { Err(Error::Interrupted) }
    }
}

/// What a pipe of files needs of its process.
pub(crate) struct FilesSite<'a> {
    pub(crate) lake: &'a Folder,
    pub(crate) ledger: Folder,
    pub(crate) cache: PathBuf,
    pub(crate) held: Held,
    /// Between two commits.
    pub(crate) interval: Duration,
}

impl Source for Files {
    fn turn(&mut self, intake: &mut Intake) -> Result<()> {
        if self.queue.is_empty() {
            if self.list_at > Instant::now() {
                std::thread::sleep(TURN);
                return Ok(());
            }
            self.list_new(intake, self.store.is_local().then(|| chrono::Utc::now() - SETTLES_IN))?;
            self.commit_at = Instant::now() + self.interval;
        }
        self.load_next(intake)?;
        if self.queue.is_empty() || self.commit_at <= Instant::now() {
            self.flush(intake)
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, intake: &mut Intake) -> Result<()> {
        if self.ledger.has_new() {
            let runtime = tokio::runtime::Handle::current();
            intake
                .commit(Position::from_iter([(INPUT, runtime.block_on(self.ledger.write())?)]))?;
            runtime.block_on(self.ledger.tidy());
            if self.home.1.take().is_some() {
                runtime.block_on(self.ledger.sweep())?;
            }
        }
        self.commit_at = Instant::now() + self.interval;
        Ok(())
    }

    fn catch_up(&mut self, intake: &mut Intake) -> Result<()> {
        loop {
            self.list_new(intake, None)?;
            // A file that is still growing after this pause is left for later.
            let newest = self
                .queue
                .back()
                .map(|file| file.meta.last_modified)
                .filter(|_| self.store.is_local());
            let unsettled = newest.and_then(|time| {
                (time + SETTLES_IN - chrono::Utc::now()).min(SETTLES_IN).to_std().ok()
            });
            if let Some(pause) = unsettled {
                std::thread::sleep(pause + TURN);
                self.list_new(intake, Some(chrono::Utc::now() - SETTLES_IN))?;
            }
            self.commit_at = Instant::now() + self.interval;
            while !self.queue.is_empty() {
                self.turn(intake)?;
            }
            if self.unqueued == 0 {
                return self.flush(intake);
            }
            std::thread::sleep(TURN);
        }
    }

    fn replay(&mut self, intake: &mut Intake, is_afresh: bool) -> Result<Position> {
        let empty = Ledger::new(self.home.0.clone(), self.home.1.unwrap_or(0));
        let loaded = std::mem::replace(&mut self.ledger, empty);
        let was_loaded = |file: &Listed| loaded.get(file.id).is_some_and(|it| it.tag == file.tag);
        loop {
            self.list(intake, |again, file| {
                again.get(file.id).is_none() && (is_afresh || was_loaded(file))
            })?;
            while !self.queue.is_empty() {
                self.load_next(intake)?;
            }
            if self.unqueued == 0 {
                break;
            }
        }
        // The table would otherwise lose the rows that it has of such a file.
        if let Some((_, (_, problem))) =
            self.held.all().iter().find(|(id, _)| loaded.get(**id).is_some())
        {
            return Err(Error::Stopped(problem.clone()));
        }
        let id = if is_afresh { Some((INPUT, intake.wait(self.ledger.write())??)) } else { None };
        Ok(Position::from_iter(id))
    }

    fn loss(&mut self, intake: &Intake) -> Result<Option<String>> {
        let mut unchanged = 0;
        intake.wait(self.store.list(|file| {
            unchanged += usize::from(self.ledger.get(file.id).is_some_and(|it| it.tag == file.tag))
        }))??;
        Ok(match self.ledger.len().saturating_sub(unchanged) {
            0 if self.home.1.is_none() => Some("they did not come from files".into()),
            0 if self.input.on_change == OnChange::Append => Some(
                "files.on_change is \"append\", so it may have rows of overwritten files".into(),
            ),
            0 => None,
            gone => {
                Some(format!("{gone} of the files that it has loaded are gone or have changed"))
            }
        })
    }

    fn lag(&self) -> Option<u64> {
        Some(self.queue.len() as u64 + self.unqueued + self.held.all().len() as u64)
    }

    fn problem(&self) -> Option<String> {
        let held = self.held.all();
        let more = if held.len() > 1 {
            format!(". The log names {} more such files", held.len() - 1)
        } else {
            String::new()
        };
        let unnamed = (self.unnamed > 0).then(|| {
            format!(
                "{} files have names with control characters, or not in UTF-8. Rename them",
                self.unnamed
            )
        });
        held.values().next().map(|(_, problem)| format!("{problem}{more}")).or(unnamed)
    }
}
