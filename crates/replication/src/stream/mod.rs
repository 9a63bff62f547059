//! The loop that reads the stream, and the parts that only it needs.
//!
//! ```text
//! stream ─► receiver ─► open batch ─► one commit for each table ─► checkpoint ─► confirm to the source
//!              └──────► spools ─► replays ─┘
//! ```
//!
//! A [`session::Session`] lasts as long as one connection to the slot. Its loop alone changes the targets.
//! Whatever can take long runs beside it and reports back: commits, copies, maintenance, catalog polls,
//! changes to the publications, reads of the requests, deletions, and the spools' disk. The loop itself waits
//! only for what all tables need alike, which is short queries that take no lock, and writes to the state.

mod acquire;
mod apply;
mod audit;
mod batcher;
mod caution;
mod checkpointer;
mod closing;
mod commits;
mod copies;
mod deferred;
mod deletions;
mod migrations;
mod operators;
mod parts;
mod ranges;
mod receiver;
mod recovery;
mod refill;
mod replays;
mod requests;
mod restore;
mod run;
mod session;
mod streamed;
mod written;

pub use self::acquire::Attempt;
pub use self::requests::PIN_PATIENCE;
pub use self::run::{Replicator, Role};
