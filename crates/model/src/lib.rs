//! Positions, schemas and cells: the vocabulary that the other crates share. No I/O happens here.

mod binary;
mod cell;
mod definition;
mod dynamic;
mod layout;
mod lsn;
mod mode;
mod names;
mod numeric;
mod options;
mod parts;
mod schema;
mod severity;

pub use binary::Binary;
pub use cell::Cell;
pub use definition::{ColumnDef, EnumLabel, Oid, Partition, Semantics, Storage, TableDef};
pub use dynamic::{DynamicTable, RefreshMode, SqlLimits, TargetLag};
pub use layout::{find_column, layout_of};
pub use lsn::{InvalidLsn, Lsn, LsnRange};
pub use mode::{Mode, Stamp, added};
pub use names::{
    TableName, Target, column_names, escape_controls, printable_identifier, quote_identifier,
    quote_literal,
};
pub use options::{
    Dedupe, Mask, NewTables, OnPartitionDrop, OnSchemaChange, PartitionBy, Selection, Shaping,
    Shard, TableOptions, TableRule, TypeOverride,
};
pub use parts::{Bound, BoundValues, Limit, Region, SOURCE_ATTNUM, SOURCE_COLUMN};
pub use schema::{
    Column, ColumnType, Origin, PIPE_JSON_PROPERTY, Partitioning, RESCUED, Role, RowKey,
    TableLayout, TableSchema, TimeUnit, Window,
};
pub use severity::{Severity, error_chain};

/// Our messages give the cause in their first sentence, and the fix in the others.
pub fn cause_and_fix(text: &str) -> (&str, Option<&str>) {
    let starts_sentence = |first: char| first.is_uppercase() || first == '`';
    let end =
        text.match_indices(". ").find(|(end, _)| text[end + 2..].starts_with(starts_sentence));
    end.map_or((text, None), |(end, _)| (&text[..end], Some(&text[end + 2..])))
}
