#![no_main]

use waldelta_state::{Checkpoint, open, seal};

// As a whole file, and as a body under a right checksum, which a fuzzer would never find by itself.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let head = format!(r#"{{"format": 1, "crc32": {}, "body": "#, crc32fast::hash(input));
    for stored in [input, &[head.as_bytes(), input, b"}"].concat()] {
        if let Ok(checkpoint) = open::<Checkpoint>(stored, "it") {
            let again = open::<Checkpoint>(seal(&checkpoint).as_bytes(), "it");
            assert_eq!(again.ok(), Some(checkpoint));
        }
    }
});
