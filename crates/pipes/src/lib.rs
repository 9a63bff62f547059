//! Pipes load Kafka topics, files and HTTP requests into Delta tables, exactly once.
//!
//! ```text
//! kafka ─┐
//! files ─┼─ formats ─ shape ─► steps ─► table ─► the rejected table's commit, then the table's own
//! http ──┘
//! ```
//!
//! A source's offsets are in the same Delta commit as its rows. After any failure a pipe drops all that it has not
//! committed, opens its table anew, and reads on from those offsets.
//!
//! Each module imports only from those before it in this list: `error`, `declared`, `definition`, `step`, `shape`,
//! `formats`, `table`, `source`, the three sources, `service`. This crate serves `waldelta-pipeline`.

mod declared;
mod definition;
mod error;
mod files;
mod formats;
mod http;
#[cfg(feature = "kafka")]
mod kafka;
mod service;
mod shape;
mod source;
mod step;
mod table;

pub use declared::Declared;
pub use definition::{
    CsvOptions, FilesInput, Format, Hasher, Input, KafkaInput, NewColumns, OnChange, Pipe, Start,
};
pub use error::Error;
pub use http::{IngestSettings, Listener};
pub use service::{Ask, Outcome, PipeSettings, PipeState, PipeStatus, Pipes, Totals};
