#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| waldelta_writer::check_damaged_run(input));
