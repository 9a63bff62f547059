//! One source and one lake. The [commands](crate::commands) are its methods.

use waldelta_replication::Context;

use crate::{Error, Settings, Task};

pub struct Pipeline {
    pub(crate) context: Context,
}

impl Pipeline {
    /// Opens no connection.
    pub fn open(settings: Settings) -> Result<Self, Error> {
        Ok(Self { context: Context::open(settings)? })
    }

    /// Lets the cache keep so many bytes of the rows that updates read back. Without this it keeps none.
    pub fn with_row_cache(self, bytes: u64) -> Self {
        self.context.row_cache.set_limit(bytes);
        self
    }

    /// The tables that are being copied or verified.
    pub fn tasks(&self) -> Vec<Task> {
        self.context.monitor.tasks()
    }
}
