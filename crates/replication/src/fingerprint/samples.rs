//! Tables for the tests of several modules.

use waldelta_model::{ColumnDef, ColumnType, RowKey, Storage, TableDef, TableName};

/// An `integer`, named `c1`, `c2` and so on.
pub(crate) fn integer(attnum: i16) -> ColumnDef {
    ColumnDef {
        attnum,
        name: format!("c{attnum}"),
        type_oid: 23,
        typmod: -1,
        scalar_oid: 23,
        column_type: ColumnType::Integer,
        xmin: 1,
        has_missing: false,
        labels: None,
        inner_types: String::new(),
    }
}

/// Its key is the first column.
pub(crate) fn table(columns: Vec<ColumnDef>) -> TableDef {
    TableDef {
        oid: 1,
        name: TableName { schema: "s".into(), table: "t".into() },
        last_attnum: columns.len() as i16,
        columns,
        dropped_columns: 0,
        key: RowKey::Unique(vec![0]),
        key_constraint: Some(5),
        storage: Storage::Heap { relfilenode: 1 },
        membership: "m".into(),
    }
}
