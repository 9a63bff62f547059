//! COPY's binary format. The server sends each row as one message.

/// With no flags, and no extension.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const TRAILER: &[u8] = b"\xff\xff";

/// Splits a message into values, and leaves none for the trailer. None if it is malformed.
pub fn split_binary_row<'a>(message: &'a [u8], values: &mut Vec<Option<&'a [u8]>>) -> Option<()> {
    values.clear();
    // No row starts so: that would be 20,551 columns.
    let row = message.strip_prefix(HEADER).unwrap_or(message);
    if row == TRAILER {
        return Some(());
    }
    let (count, mut rest) = row.split_first_chunk()?;
    for _ in 0..u16::from_be_bytes(*count) {
        let (length, after) = rest.split_first_chunk()?;
        rest = after;
        values.push(match i32::from_be_bytes(*length) {
            -1 => None,
            length => Some(rest.split_off(..usize::try_from(length).ok()?)?),
        });
    }
    (rest.is_empty() && !values.is_empty()).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_split_only_if_it_is_whole() {
        let (message, mut values) =
            ([HEADER, b"\0\x03\0\0\0\x02ab\xff\xff\xff\xff\0\0\0\0"].concat(), Vec::new());
        assert_eq!(split_binary_row(&message, &mut values), Some(()));
        assert_eq!(values, [Some(&b"ab"[..]), None, Some(b"")]);
        for length in 0..message.len() {
            assert_eq!(split_binary_row(&message[..length], &mut values), None, "{length}");
        }
    }
}
