//! One source and one lake. The [commands](crate::commands) are its methods.

use std::sync::Arc;

use waldelta_replication::Context;

use crate::pipes::PipeSet;
use crate::{Error, Settings, Task};

pub struct Pipeline {
    pub(crate) context: Context,
    pub(crate) pipes: Arc<PipeSet>,
}

impl Pipeline {
    /// Opens no connection.
    pub fn open(settings: Settings) -> Result<Self, Error> {
        let context = Context::open(settings)?;
        let pipes = PipeSet::new(&context, Default::default(), Some(Vec::new()))?.into();
        Ok(Self { context, pipes })
    }

    /// Lets the cache keep so many bytes of the rows that updates read back. Without this it keeps none.
    pub fn with_row_cache(self, bytes: u64) -> Self {
        self.context.row_cache.set_limit(bytes);
        self
    }

    /// The same pipeline under other settings. `is_as_last_run` says that they have the checkpoint's tables.
    pub(crate) fn with_settings(&self, settings: Settings, is_as_last_run: bool) -> Self {
        Self {
            context: self.context.with_settings(settings, is_as_last_run),
            pipes: self.pipes.clone(),
        }
    }

    /// The path or URL, as a reader would be given it.
    pub fn lake_location(&self) -> &str {
        self.context.lake.location()
    }

    /// The tables that are being copied or verified.
    pub fn tasks(&self) -> Vec<Task> {
        self.context.monitor.tasks()
    }
}
