//! The configuration file and the mask key, as editors save them.

use tempfile::NamedTempFile;

use super::{SECRET, accept, flags, refusal};
use crate::arguments::Location;
use crate::configuration::sources::Sources;
use crate::configuration::{ConfigError, Configuration, resolve};

fn saved(content: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    file
}

fn load_file(file: &NamedTempFile) -> Result<Configuration, ConfigError> {
    let sources = Sources::read(&Location { config: Some(file.path().into()), ..flags() })?;
    resolve(&Sources { variables: Vec::new(), ..sources })
}

#[test]
fn a_file_from_a_windows_editor_is_understood() {
    let text = "\u{feff}name = 'shop'\r\n[source]\r\npublication = 'café'\r\n";
    for (encoding, bytes) in [
        ("UTF-8", Vec::from(text)),
        ("UTF-16LE", text.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", text.encode_utf16().flat_map(u16::to_be_bytes).collect()),
    ] {
        let pipeline = load_file(&saved(&bytes)).unwrap().pipeline;
        assert_eq!(pipeline.name, "shop", "{encoding}");
        assert_eq!(pipeline.publication.as_deref(), Some("café"), "{encoding}");
    }
}

#[test]
fn an_unreadable_file_is_named_with_the_cause_and_not_quoted() {
    for (content, cause) in [
        (&b"[source]\nurl = \"postgres://app:s3cret@db/shop\n"[..], "line 2"),
        (b"name = 'a'\nname = 's3cret'\n", "duplicate key"),
        (b"# caf\xe9\n", "save it as UTF-8"),
        (&vec![b'\n'; (4 << 20) + 1], "limit of 4.0 MiB"),
    ] {
        let file = saved(content);
        let message = load_file(&file).err().expect(cause).to_string();
        assert!(message.contains(&file.path().display().to_string()), "{message}");
        assert!(message.contains(cause) && !message.contains(SECRET), "{message}");
    }
}

#[test]
fn a_mask_key_is_the_same_with_any_line_end() {
    let key_name = |content: &str| {
        let key = saved(content.as_bytes());
        let file = format!("mask_key_file = {:?}\ndefaults.mask.v = 'hash'", key.path());
        accept(&file).pipeline.selection.rules.remove(0).options.shaping.mask_key.unwrap()
    };

    assert_eq!(key_name("0123456789abcdef"), key_name("0123456789abcdef\r\n"));
    assert_ne!(key_name("0123456789abcdef"), key_name("0123456789abcdeF"));
}

#[test]
fn a_short_or_absent_mask_key_is_refused() {
    let key = saved(SECRET.as_bytes());
    for (path, words) in [
        (key.path().to_owned(), "at least 16 bytes. Make one with: openssl rand"),
        (key.path().with_extension("absent"), "cannot read"),
    ] {
        let message = refusal(&format!("mask_key_file = {path:?}"));
        assert!(message.starts_with("mask_key_file: ") && message.contains(words), "{message}");
    }
}
