//! What all parts of one pipeline share.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OnceCell, watch};
use uuid::Uuid;
use waldelta_model::Lsn;
use waldelta_state::{Checkpoint, StateStore};
use waldelta_storage::Folder;
use waldelta_wal_reader::{Server, SourceError, Sql};
use waldelta_writer::{Lineage, Owner, RowCache};

use crate::error::Error;
use crate::monitor::Monitor;
use crate::settings::Settings;

/// A clone is the same writer of the same lake.
#[derive(Clone)]
pub struct Context {
    pub settings: Arc<Settings>,
    pub lake: Folder,
    pub state: Arc<StateStore>,
    /// Tells this process from other writers.
    pub(crate) instance: Uuid,
    /// Marked whenever this process changes the state, or finds that another is the writer.
    pub state_changed: watch::Sender<()>,
    /// A connection that the writer opened as it started, for the command that it stands in for.
    spare: Arc<Mutex<Option<Sql>>>,
    pub monitor: Arc<Monitor>,
    pub row_cache: Arc<RowCache>,
    /// Whether its tables were taken from the checkpoint, which it must then not set back to them.
    pub(crate) is_as_last_run: bool,
    prepared: OnceCell<()>,
}

impl Context {
    /// Opens no connection.
    pub fn open(settings: Settings) -> Result<Self, Error> {
        let lake = Folder::open(&settings.lake)?;
        let state = match &settings.state {
            Some(address) => StateStore::in_postgres(address.clone(), &settings.name),
            None => StateStore::in_lake(&lake, &settings.name),
        };
        Ok(Self {
            settings: settings.into(),
            lake,
            state: state.into(),
            instance: Uuid::new_v4(),
            state_changed: watch::Sender::new(()),
            spare: Arc::default(),
            monitor: Monitor::new().into(),
            row_cache: Arc::default(),
            is_as_last_run: false,
            prepared: OnceCell::new(),
        })
    }

    /// `is_as_last_run` says that the settings have the checkpoint's tables, and not a user's.
    pub fn with_settings(&self, settings: Settings, is_as_last_run: bool) -> Self {
        Self { settings: settings.into(), is_as_last_run, ..self.clone() }
    }

    pub fn owner(&self, checkpoint: &Checkpoint) -> Arc<Owner> {
        Arc::new(Owner {
            pipeline: checkpoint.pipeline,
            name: self.settings.name.clone(),
            lineage: Lineage { epoch: checkpoint.epoch, timeline: checkpoint.source.timeline },
            forked_at: checkpoint.source.forked_at,
            cache_dir: self.settings.cache_dir.clone(),
            retention: self.settings.retention(),
            row_group_bytes: self.settings.row_group_bytes(),
            activity: self.monitor.activity.clone(),
        })
    }

    /// Takes the spare connection, if there is one that is still open.
    pub async fn connect(&self) -> Result<Sql, Error> {
        match self.replace_spare(None).filter(|sql| !sql.is_closed()) {
            Some(sql) => Ok(sql),
            None => Ok(self.settings.source.primary().await?.sql().await?),
        }
    }

    pub(crate) fn replace_spare(&self, sql: Option<Sql>) -> Option<Sql> {
        std::mem::replace(&mut self.spare.lock().unwrap_or_else(PoisonError::into_inner), sql)
    }

    /// Makes sure, once, that lake and state can be written.
    pub(crate) async fn prepare(&self) -> Result<(), Error> {
        let prepare = || async {
            self.lake.probe().await?;
            Ok(self.state.prepare().await?)
        };
        self.prepared.get_or_try_init(prepare).await.copied()
    }
}

/// A message that is committed into the stream, so that the writer hears of it in order and without polling.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Marker {
    /// Make a complete cut at or after this point.
    Cut,
    /// Make a cut of whichever tables can be in one.
    PartialCut,
    /// Look at the requests in the state.
    Requests,
    /// It asks for nothing, but has the stream pass this point even if the source is idle.
    Nudge,
}

impl Marker {
    const PREFIX: &str = "waldelta";

    fn content(self, pipeline_name: &str) -> String {
        match self {
            Self::Cut => format!("{pipeline_name} cut"),
            Self::PartialCut => format!("{pipeline_name} partial cut"),
            Self::Requests => format!("{pipeline_name} requests"),
            Self::Nudge => String::new(),
        }
    }

    /// Whether a message with this prefix is some pipeline's marker.
    pub(crate) fn is_ours(prefix: &[u8]) -> bool {
        prefix == Self::PREFIX.as_bytes()
    }

    pub(crate) fn parse(pipeline_name: &str, prefix: &[u8], content: &[u8]) -> Option<Self> {
        let mut all = [Self::Cut, Self::PartialCut, Self::Requests].into_iter();
        all.find(|marker| {
            Self::is_ours(prefix) && content == marker.content(pipeline_name).as_bytes()
        })
    }

    /// Whatever was committed before ends at or before the result.
    pub async fn emit(self, sql: &Sql, pipeline_name: &str) -> Result<Lsn, SourceError> {
        sql.emit_message(Self::PREFIX, &self.content(pipeline_name)).await
    }
}

/// The primary, as one connection to its stream knows it.
pub(crate) struct Source {
    pub(crate) server: Server,
    /// For short statements that take no lock on a user's table.
    pub(crate) sql: Arc<Sql>,
    pub(crate) stream_start: Lsn,
    pub(crate) pipeline_name: String,
}

impl Source {
    pub(crate) async fn mark(&self, marker: Marker) -> Result<Lsn, SourceError> {
        marker.emit(&self.sql, &self.pipeline_name).await
    }
}
