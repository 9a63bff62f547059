#![no_main]

use waldelta_wal_reader::pgoutput::{Message, Streaming, decode};

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    let _ = Streaming::decode(message);
    if let Ok(Message::Change(change)) = decode(message) {
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for width in 0..4 {
            if change.read(width, &mut old, &mut new).is_ok() {
                assert!([old.len(), new.len()].iter().all(|cells| [0, width].contains(cells)));
            }
        }
    }
});
