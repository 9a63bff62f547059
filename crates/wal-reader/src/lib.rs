//! Everything that talks to the source: connections, the catalog, publication and slot, the
//! replication stream with its decoder, and table copies.

mod catalog;
mod connection;
mod copy;
mod error;
pub mod pgoutput;
mod publication;
mod slot;
mod stream;

pub use catalog::{Catalog, Described, Listed, NamePattern, Table, Unfit};
pub use connection::{Address, Server, Sql};
pub use copy::{CopyLimits, RowReader, Snapshot, split_row};
pub use error::{ServerError, SourceError};
pub use publication::Publications;
pub use slot::{Replication, Slot, SystemIdentity};
pub use stream::{Chunk, Event, Stream};
