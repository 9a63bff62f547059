//! Array literals as `array_out` writes them.

use super::Fit;

/// What stands between the braces of a one-dimensional array. A Delta array always starts at its
/// first element, so other bounds are lost.
pub(super) fn body(text: &[u8]) -> Option<(&[u8], Fit)> {
    let (literal, fit) = match text.first()? {
        b'[' => (&text[memchr::memchr(b'=', text)? + 1..], Fit::Lossy),
        _ => (text, Fit::Exact),
    };
    let body = literal.strip_prefix(b"{")?.strip_suffix(b"}")?;
    (!body.starts_with(b"{")).then_some((body, fit))
}

/// Calls `element` with each element's text, or with None for NULL.
pub(super) fn split(
    mut rest: &[u8],
    delimiter: u8,
    unquoted: &mut Vec<u8>,
    mut element: impl FnMut(Option<&[u8]>),
) {
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(b"\"") {
            rest = unquote(quoted, unquoted);
            element(Some(unquoted));
        } else {
            let plain;
            (plain, rest) = rest.split_at(memchr::memchr(delimiter, rest).unwrap_or(rest.len()));
            element((plain != b"NULL").then_some(plain));
        }
        rest = rest.get(1..).unwrap_or_default();
    }
}

/// Returns what follows the closing quote.
fn unquote<'a>(mut text: &'a [u8], into: &mut Vec<u8>) -> &'a [u8] {
    into.clear();
    while let Some(at) = memchr::memchr2(b'"', b'\\', text) {
        into.extend_from_slice(&text[..at]);
        if text[at] == b'"' {
            return &text[at + 1..];
        }
        into.extend(text.get(at + 1));
        text = text.get(at + 2..).unwrap_or_default();
    }
    &[]
}
