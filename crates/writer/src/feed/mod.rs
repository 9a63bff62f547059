//! This module writes each commit's Change Data Feed, and reads the feed back for export.

mod export;
mod old_columns;
mod sink;
mod write;

pub use self::export::{ChangeLog, ExportError, Extent};
pub(crate) use self::old_columns::NowHidden;
pub use self::sink::{ExportFormat, Sink, flattened};
pub(crate) use self::write::{Feed, SentRows};
