//! This module reads the lake's tables: their versions, their types in SQL, and their rows.
//!
//! A refresh needs a few scattered rows of large files, and Parquet would decode nearly every page for
//! those. So the [`Cache`] keeps the columns that queries use as plain Arrow, with an index for each key.

mod cache;
mod catalog;
mod conversion;
mod description;
mod index;
mod reader;
mod source;

pub(crate) use self::cache::Cache;
pub(crate) use self::catalog::Catalog;
pub(crate) use self::conversion::{column_type, store};
pub(crate) use self::description::{TYPES_PROPERTY, describe, describe_dynamic};
pub(crate) use self::index::{KeySet, index_keys, is_ordered};
pub(crate) use self::reader::Reader;
pub(crate) use self::source::Source;
