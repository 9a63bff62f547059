#![no_main]

use waldelta_model::{Binary, Column, ColumnType};
use waldelta_writer::RowBuilder;

// The first byte chooses the type. The rest is a row, and also a value.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [kind, bytes @ ..] = input else { return };
    let _ = waldelta_wal_reader::split_binary_row(bytes, &mut Vec::new());
    let types = [
        (Binary::Jsonb, ColumnType::String),
        (Binary::Uuid, ColumnType::String),
        (Binary::Boolean, ColumnType::Boolean),
        (Binary::Integer, ColumnType::Long),
        (Binary::Float, ColumnType::Float),
        (Binary::Numeric, ColumnType::String),
        (Binary::Numeric, ColumnType::Decimal { precision: 38, scale: 10 }),
        (Binary::Numeric, ColumnType::Decimal { precision: 5, scale: 2 }),
        (Binary::Date, ColumnType::Date),
        (Binary::Timestamp { has_zone: true }, ColumnType::Timestamp),
    ];
    let (form, column_type) = types[usize::from(*kind) % types.len()].clone();
    let mut rows = RowBuilder::new(&[Column::new("c", column_type)]);
    if rows.push_binary(&[form], &[Some(bytes)], &mut Vec::new()) {
        let _ = rows.finish();
    }
});
