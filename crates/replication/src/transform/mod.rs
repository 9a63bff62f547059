//! What becomes of a source row on its way to a target: its columns' places, filters, masks and types.

mod alignment;
mod backlog;
mod filter;
mod layout;
mod matcher;
mod shape;

pub(crate) use self::alignment::{Alignment, align, looks_current};
pub(crate) use self::backlog::Backlog;
pub(crate) use self::filter::{Filter, Kind};
pub(crate) use self::layout::{Layout, Sighting};
pub(crate) use self::matcher::Matcher;
pub use self::shape::{MaskKey, Shape, hidden_columns};
pub(crate) use self::shape::{RowChange, by_default, is_key, now_hidden};
