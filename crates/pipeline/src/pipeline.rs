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

    /// The tables that are being copied or verified.
    pub fn tasks(&self) -> Vec<Task> {
        self.context.monitor.tasks()
    }
}
