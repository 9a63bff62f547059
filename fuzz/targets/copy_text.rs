#![no_main]

libfuzzer_sys::fuzz_target!(|row: &[u8]| {
    let (mut bytes, mut cells) = (row.to_vec(), Vec::new());
    waldelta_wal_reader::split_row(&mut bytes, &mut cells);
    assert_eq!(cells.len(), row.split(|&byte| byte == b'\t').count());
});
