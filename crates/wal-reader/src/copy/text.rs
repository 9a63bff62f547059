//! COPY's text format, as the server writes it.

use memchr::{memchr, memchr2};
use waldelta_model::Cell;

/// Splits one row, without its newline, into cells. Escapes are undone in place.
pub fn split_row<'a>(mut row: &'a mut [u8], cells: &mut Vec<Cell<'a>>) {
    cells.clear();
    loop {
        let special = memchr2(b'\t', b'\\', row).unwrap_or(row.len());
        let escaped = row.get(special) == Some(&b'\\');
        let end = if escaped { memchr(b'\t', row).unwrap_or(row.len()) } else { special };
        let (field, rest) = row.split_at_mut(end);
        cells.push(match escaped {
            true if field == b"\\N" => Cell::Null,
            true => Cell::Text(unescape(field, special)),
            false => Cell::Text(field),
        });
        match rest {
            [] => return,
            [_, rest @ ..] => row = rest,
        }
    }
}

fn unescape(field: &mut [u8], first_backslash: usize) -> &[u8] {
    let (mut read, mut written) = (first_backslash, first_backslash);
    while let Some(&letter) = field.get(read + 1) {
        field[written] = match letter {
            b'b' => 8,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 11,
            b'f' => 12,
            b'r' => b'\r',
            other => other,
        };
        let start = read + 2;
        read = memchr(b'\\', &field[start..]).map_or(field.len(), |next| start + next);
        field.copy_within(start..read, written + 1);
        written += 1 + read - start;
    }
    &field[..written]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn splitting_undoes_the_servers_escaping(
            fields in proptest::collection::vec(proptest::option::of("[aN\\\\\t\n\r]{0,6}"), 1..5),
        ) {
            let escape = |text: &String| text.replace('\\', "\\\\").replace('\t', "\\t").replace('\n', "\\n").replace('\r', "\\r");
            let escaped: Vec<_> = fields.iter().map(|field| field.as_ref().map_or("\\N".into(), escape)).collect();
            let (mut row, mut cells) = (escaped.join("\t").into_bytes(), Vec::new());
            split_row(&mut row, &mut cells);
            let expected = fields.iter().map(|field| field.as_ref().map_or(Cell::Null, |text| Cell::Text(text.as_bytes())));
            prop_assert_eq!(cells, expected.collect::<Vec<_>>());
        }
    }
}
