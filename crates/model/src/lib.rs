//! Positions, schemas and cells: the vocabulary that the other crates share. No I/O happens here.

mod cell;
mod definition;
mod lsn;
mod names;
mod options;
mod schema;
mod severity;

pub use cell::Cell;
pub use definition::{ColumnDef, EnumLabel, Oid, Partition, Storage, TableDef};
pub use lsn::{InvalidLsn, Lsn, LsnRange};
pub use names::{TableName, Target, column_names, quote_identifier, quote_literal};
pub use options::{
    Mask, NewTables, OnPartitionDrop, OnSchemaChange, PartitionBy, Selection, Shaping,
    TableOptions, TableRule, TypeOverride,
};
pub use schema::{
    Column, ColumnType, Partitioning, RESCUED, RowKey, TableLayout, TableSchema, TimeUnit,
};
pub use severity::{Severity, error_chain};
