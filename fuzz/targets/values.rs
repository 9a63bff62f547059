#![no_main]

use waldelta_model::ColumnType::*;
use waldelta_model::{Cell, Column};
use waldelta_writer::RowBuilder;

// The first byte chooses the type, and the second how deep in arrays it lies.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [kind, depth, text @ ..] = input else { return };
    let scalars = [
        Boolean,
        Short,
        Integer,
        Long,
        Float,
        Double,
        Decimal { precision: 38, scale: 0 },
        Decimal { precision: 38, scale: 38 },
        Decimal { precision: 5, scale: 2 },
        Money { scale: 2 },
        Date,
        Timestamp,
        TimestampNtz,
        Binary,
        String,
        NonEmptyString,
    ];
    let mut column_type = scalars[usize::from(*kind) % scalars.len()].clone();
    for _ in 0..depth % 3 {
        column_type = Array { element: column_type.into(), delimiter: b',' };
    }
    let mut rows = RowBuilder::new(&[Column::new("c", column_type)]);
    for cell in [Cell::Text(text), Cell::Null, Cell::Text(text)] {
        rows.push(|_| cell);
    }
    // No text is refused, unless it is not UTF-8.
    assert!(rows.finish().is_ok() || str::from_utf8(text).is_err());
});
