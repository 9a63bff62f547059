//! Opens a pipe's source and tables: to go on, to load them afresh, or only to check them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use waldelta_model::{Shard, Target};
use waldelta_state::{ColumnRange, StateStore};
use waldelta_storage::Folder;
use waldelta_writer::Position;

use crate::definition::{FilesInput, Input, Pipe};
use crate::error::{Error, Result};
use crate::files::{Files, FilesSite, Held};
use crate::http::{Inbox, IngestSettings, Requests, read_tokens};
use crate::shape::{Columns, fold, span};
use crate::source::{Counts, Intake, Outlet, Source};
use crate::step::Step;
use crate::table::{Change, Loader, Site, Standing, Stored, Tables};

pub struct PipeSettings {
    /// The pipeline's.
    pub name: String,
    pub lake: Folder,
    pub state: Arc<StateStore>,
    pub cache_dir: PathBuf,
    pub retention: Duration,
    /// Between two commits of a topic or of files.
    pub interval: Duration,
    pub shard: Option<Shard>,
    pub ingest: IngestSettings,
}

impl PipeSettings {
    /// Where the record of a pipe's loaded files lies.
    pub(super) fn ledger(&self, target: &Target) -> Folder {
        self.lake.child("_waldelta").child(&self.name).child("loaded-files").child(target.as_str())
    }
}

/// All that outlasts one attempt at loading a pipe.
#[derive(Clone)]
pub(super) struct Setup {
    pub(super) pipe: Arc<Pipe>,
    pub(super) settings: Arc<PipeSettings>,
    pub(super) site: Site,
    pub(super) inbox: Option<Arc<Inbox>>,
    pub(super) held: Held,
    pub(super) stop: CancellationToken,
}

impl Setup {
    fn files(&self, input: &FilesInput, position: &Position, is_afresh: bool) -> Result<Files> {
        let PipeSettings { lake, interval, .. } = &*self.settings;
        let ledger = self.settings.ledger(&self.pipe.target());
        let site = FilesSite {
            lake,
            ledger,
            cache: self.site.owner.cache_dir.clone(),
            held: self.held.clone(),
            interval: *interval,
        };
        Files::open(input, site, position, is_afresh)
    }

    #[cfg(feature = "kafka")]
    fn topic(
        &self,
        input: &crate::definition::KafkaInput,
        position: &Position,
    ) -> Result<crate::kafka::Topic> {
        let group = format!("{}.{}", self.settings.name, self.pipe.name);
        crate::kafka::Topic::open(input, &group, position.clone(), self.settings.interval)
    }

    pub(super) fn source(&self, position: &Position, is_afresh: bool) -> Result<Box<dyn Source>> {
        Ok(match (&self.pipe.input, &self.inbox) {
            #[cfg(feature = "kafka")]
            (Input::Kafka(input), _) => Box::new(self.topic(input, position)?),
            (Input::Files(input), _) => Box::new(self.files(input, position, is_afresh)?),
            (_, Some(inbox)) => {
                Box::new(Requests::open(inbox.clone(), position, self.settings.ingest.interval))
            }
            _ => return Err(Error::Stopped("this build has no Kafka client".into())),
        })
    }

    pub(super) fn intake(
        &self,
        (tables, columns): (Tables, Columns),
        report: impl Fn(Standing) + Send + 'static,
    ) -> Result<Intake> {
        let outlet = Outlet {
            loader: Loader::start(tables, report)?,
            stop: self.stop.clone(),
            only: None,
            counts: Counts::default(),
            steps: 0,
        };
        Ok(Intake { pipe: self.pipe.clone(), columns, outlet })
    }

    pub(super) fn tables(&self) -> Result<(Tables, Columns)> {
        Tables::open(&self.pipe, &self.site, &|| self.stop.is_cancelled())
    }

    /// Loads the table, or a range of it, afresh in one commit.
    pub(super) fn resync(
        &self,
        range: Option<&ColumnRange>,
        may_discard: bool,
    ) -> Result<Standing> {
        let (pipe, stored) = (&self.pipe, Stored::find(&self.pipe, &self.site)?);
        let refuse = |reason: &str| {
            Error::Stopped(format!(
                "a resync would lose rows that only the lake has, since {reason}. Confirm with --discard-history"
            ))
        };
        let position = match stored.position() {
            Err(Error::Stopped(_)) if may_discard => Position::default(),
            position => position?,
        };
        let known = position.clone();
        let mut source = self.source(&position, may_discard && range.is_none())?;
        let tables = match range {
            Some(_) => self.tables()?,
            None => Tables::replace(
                pipe,
                &self.site,
                &stored,
                if self.inbox.is_some() { position } else { Position::default() },
            )?,
        };
        if range.is_some() && *tables.0.position() != known {
            return Err(Error::Interrupted);
        }
        let (mut intake, may_discard) =
            (self.intake(tables, |_| {})?, may_discard || stored.rows() == 0);
        if !may_discard && let Some(reason) = source.loss(&intake)? {
            return Err(refuse(&reason));
        }
        if let Some(ColumnRange { column, from, to }) = range {
            let found =
                intake.columns.position(column).map(|position| &intake.columns.all()[position]);
            let problem = match found {
                _ if pipe.options.shaping.dedupe.is_some() => {
                    "--range cannot apply `dedupe` to old rows. Leave it out"
                }
                _ if !pipe.key.is_empty() && pipe.key.iter().all(|it| fold(it) != fold(column)) => {
                    "--range needs a column of the pipe's `key`"
                }
                Some(found) if found.mask.is_none() => "",
                _ => "--range needs a column that the table has, and that has no mask",
            };
            let found = found
                .filter(|_| problem.is_empty())
                .ok_or_else(|| Error::Stopped(problem.into()))?;
            let span = span(pipe, found, [from.as_deref(), to.as_deref()], false)?;
            intake.outlet.send(Step::Delete(Some(span.clone())))?;
            intake.outlet.only = Some(span);
        }
        let offsets = source.replay(&mut intake, range.is_none())?;
        // A compacted topic has lost records without a trace in its offsets.
        if !may_discard
            && pipe.key.is_empty()
            && intake.outlet.loader.call(Tables::staged_rows)? < stored.rows()
        {
            return Err(refuse("the source now gives fewer rows than the table has"));
        }
        intake.commit(offsets)?;
        intake.outlet.loader.call(|tables| Ok(tables.standing()))
    }

    /// Says what a run would find. It writes nothing.
    pub(super) fn check(&self) -> Result<String> {
        let (pipe, stored) = (&self.pipe, Stored::find(&self.pipe, &self.site)?);
        let (position, change) = (stored.position()?, stored.change(pipe)?);
        Columns::new(pipe.clone(), Vec::new())?;
        let source = match &pipe.input {
            #[cfg(feature = "kafka")]
            Input::Kafka(input) => {
                self.topic(input, &position)?.check().map(|()| "its topic can be read".into())?
            }
            #[cfg(not(feature = "kafka"))]
            Input::Kafka(_) => String::new(),
            Input::Files(input) => format!(
                "its folder can be listed. Matching files: {}",
                self.files(input, &position, false)?.count()?
            ),
            Input::Http { token_file } => {
                self.settings.ingest.acceptor()?;
                format!(
                    "it can take requests. Valid tokens: {}",
                    read_tokens(token_file).map_err(Error::Stopped)?.len()
                )
            }
        };
        Ok(if change == Change::Rewrite {
            source + ", and the next run rewrites its table under the new options"
        } else {
            source
        })
    }
}
