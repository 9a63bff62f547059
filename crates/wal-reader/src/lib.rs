//! Everything that talks to the source: connections, the catalog, publication and slot, the
//! replication stream with its decoder, and table copies.

mod catalog;
mod connection;
mod copy;
mod delegation;
mod diagnosis;
mod error;
mod pace;
pub mod pgoutput;
mod presence;
mod provider;
mod publication;
mod script;
mod slot;
mod stream;

pub use catalog::{
    Catalog, Described, DescribedFor, DroppedColumn, Listed, MERGED, NamePattern, Purpose,
    SharedSignature, Signature, Table, Unfit, merge,
};
pub use connection::{Address, Server, Sql};
pub use copy::{
    CopyLimits, Extent, Progress, RowReader, Snapshot, Task, Throttle, split_binary_row, split_row,
};
pub use delegation::{Coverage, Delegation};
pub use diagnosis::{Finding, Level};
pub use error::{ServerError, SourceError};
pub use publication::{Operations, Publications};
pub use slot::{Replication, Slot, SystemIdentity};
pub use stream::{Chunk, Event, Stream};
