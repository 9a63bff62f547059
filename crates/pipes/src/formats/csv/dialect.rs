//! Finds the delimiter and the header at the start of a CSV file.

use std::cmp::Ordering;

use csv::{ByteRecord, ReaderBuilder};

use crate::definition::CsvOptions;
use crate::shape::scalars::{self, Number};
use crate::shape::{MOST_COLUMNS, fold};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
const SAMPLE_ROWS: usize = 100;
const MOST_TITLE_ROWS: usize = 20;

#[derive(Debug, PartialEq)]
pub(super) struct Dialect {
    pub(super) delimiter: u8,
    /// Where the header starts.
    pub(super) start: usize,
}

pub(super) fn reader<R: std::io::Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(1 << 16)
        .from_reader(text)
}

fn filled(row: &ByteRecord) -> usize {
    row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

/// What a file looks like with one delimiter.
struct Reading {
    delimiter: u8,
    /// Of the header.
    start: usize,
    width: usize,
    cells: Vec<u8>,
    /// How many rows after the header are as wide.
    alike: usize,
    /// Whether the next row has a cell where the header has only padding, as a title has.
    is_padded: bool,
}

fn reading(text: &[u8], delimiter: u8, may_have_title: bool) -> Option<Reading> {
    let rows = reader(delimiter, text).into_byte_records().flatten().filter(|row| filled(row) > 0);
    let rows = Vec::from_iter(rows.take(SAMPLE_ROWS));
    let used = |row: &ByteRecord| {
        row.iter().rposition(|cell| !cell.trim_ascii().is_empty()).map_or(0, |at| at + 1)
    };
    let alike = |at: usize| {
        rows[at + 1..]
            .iter()
            .filter(|row| (used(row)..=row.len()).contains(&rows[at].len()))
            .count()
    };
    // A title has one cell, or else is narrower than most of the rows below it.
    let is_header = |&at: &usize| {
        let wider = rows[at + 1..].iter().filter(|row| filled(row) > rows[at].len()).count();
        let is_after_index = rows[at].len() == 2 && used(&rows[at]) == 2;
        (filled(&rows[at]) > 1 || is_after_index) && (alike(at) >= wider || wider < 3)
    };
    let at = (0..rows.len().min(MOST_TITLE_ROWS))
        .find(is_header)
        .filter(|_| may_have_title)
        .unwrap_or(0);
    let header = rows.get(at)?;
    let is_padded = rows
        .get(at + 1)
        .is_some_and(|next| (used(header) + 1..=header.len()).contains(&used(next)));
    Some(Reading {
        delimiter,
        start: header.position()?.byte() as usize,
        width: header.len(),
        cells: header.as_slice().into(),
        alike: alike(at),
        is_padded,
    })
}

fn after_lines(mut text: &[u8], count: usize) -> &[u8] {
    for _ in 0..count {
        let end = &text[memchr::memchr2(b'\r', b'\n', text).unwrap_or(text.len())..];
        text = end.strip_prefix(b"\r\n").or(end.get(1..)).unwrap_or_default();
    }
    text
}

/// None for a file without rows.
pub(super) fn detect(text: &[u8], options: &CsvOptions) -> Result<Option<Dialect>, String> {
    // Excel takes a first line such as `sep=;` for the delimiter.
    let stated =
        text.strip_prefix(b"sep=").and_then(|rest| rest.first().copied().filter(u8::is_ascii));
    let rest = after_lines(text, options.skip_rows.unwrap_or(stated.is_some().into()));
    let delimiters = options.delimiter.or(stated).map_or(DELIMITERS.to_vec(), |it| vec![it]);
    let mut all = Vec::from_iter(
        delimiters.into_iter().filter_map(|it| reading(rest, it, options.skip_rows.is_none())),
    );
    all.sort_by_key(|it| std::cmp::Reverse((it.width > 1, it.alike, it.width)));
    let Some((best, others)) = all.split_first() else {
        let has_skipped_all = rest.len() < text.len() && options.skip_rows.is_some();
        return if has_skipped_all {
            Err("it has no header after the lines that csv.skip_rows skips".into())
        } else {
            Ok(None)
        };
    };
    let is_plausible = |it: &&Reading| {
        it.width >= best.width.max(2) || it.width > 1 && !it.cells.contains(&best.delimiter)
    };
    let is_rival = |it: &&Reading| match it.start.cmp(&best.start) {
        Ordering::Less => it.alike > 0 && 2 * it.alike >= best.alike,
        Ordering::Equal => (it.alike, it.width) == (best.alike, best.width),
        Ordering::Greater => it.alike > 0 && it.alike == best.alike,
    };
    if let Some(other) = others.iter().filter(is_plausible).find(is_rival) {
        let (one, two) = (char::from(best.delimiter), char::from(other.delimiter));
        return Err(format!("both {one:?} and {two:?} could be its delimiter. Set csv.delimiter"));
    }
    let may_be_one_column = others.iter().any(|it| it.width == 1 && it.alike > 2 * best.alike + 1);
    let has_title = !rest[..best.start].trim_ascii().is_empty();
    if options.skip_rows.is_none() && (best.is_padded || has_title && may_be_one_column) {
        return Err("it is not clear which row is its header. Set csv.skip_rows to the number of lines above that, which may be 0".into());
    }
    Ok(Some(Dialect { delimiter: best.delimiter, start: text.len() - rest.len() + best.start }))
}

/// A column without a name gets one from its position. The error repeats no cell, which may be a value.
pub(super) fn names(header: &ByteRecord, options: &CsvOptions) -> Result<Vec<String>, String> {
    let cells = header.iter().map(str::from_utf8).collect::<Result<Vec<_>, _>>();
    let cells = cells.ok().filter(|all| !all.concat().contains('\0'));
    let cells = cells.ok_or("its header is not UTF-8. Save it as UTF-8, or set csv.encoding, such as to \"windows-1252\"")?;
    if cells.len() > MOST_COLUMNS {
        return Err(format!("it has {} columns, and the limit is {MOST_COLUMNS}", cells.len()));
    }
    let is_value =
        |cell: &str| Number::parse(cell.trim()).is_some() || scalars::time(cell.trim()).is_some();
    let has_gap = cells
        .iter()
        .skip(1)
        .rev()
        .skip_while(|it| it.trim().is_empty())
        .any(|it| it.trim().is_empty());
    let unnamed = cells.iter().filter(|it| it.trim().is_empty()).count();
    if options.skip_rows.is_none()
        && (cells.iter().any(|it| is_value(it)) || has_gap && 2 * unnamed >= cells.len())
    {
        return Err("its first row has numbers, dates or empty cells, and may be no header. Add a header, or set \
                    csv.skip_rows to the number of lines above it, which may be 0".into());
    }
    let name = |(at, cell): (usize, &&str)| {
        Some(fold(cell)).filter(|it| !it.is_empty()).unwrap_or(format!("column_{}", at + 1))
    };
    let names = Vec::from_iter(cells.iter().enumerate().map(name));
    match (1..names.len())
        .find_map(|at| Some((names[..at].iter().position(|it| *it == names[at])?, at)))
    {
        Some((one, two)) => {
            Err(format!("its columns {} and {} have the same name. Rename one", one + 1, two + 1))
        }
        None => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(text: &str) -> Result<Vec<String>, String> {
        let (bytes, options) = (text.as_bytes(), CsvOptions::default());
        let Dialect { delimiter, start } = detect(bytes, &options)?.ok_or("empty")?;
        names(&reader(delimiter, &bytes[start..]).byte_records().next().unwrap().unwrap(), &options)
    }

    #[test]
    fn the_header_is_found_under_titles_and_with_any_delimiter() {
        for text in [
            "id,unit price\n1,2\n",
            " ID ;Unit Price\r\n1;2,5\r\n2;3,5\r\n",
            "id\tunit_price\n1\t\"a,b\"\n",
            "Sales;\n;\nid;unit price\n1;2\n",
            "Sales, by month\n\nid;unit price\n1;2\n3;4\n",
            "sep=|\nid|unit price\n1|2\n",
            "id,unit price",
            "id;unit price\n1;2,50;\n2;3,10;\n",
            "sep=;\rid;unit price\r1;2\r",
        ] {
            assert_eq!(header(text), Ok(vec!["id".into(), "unit_price".into()]), "{text}");
        }
        assert_eq!(
            header(",city\nann,Paris\nbob,Rome\n"),
            Ok(vec!["column_1".into(), "city".into()])
        );
        assert_eq!(header("name\nAnn\nBob\n"), Ok(vec!["name".into()]));
    }

    #[test]
    fn doubt_names_the_option() {
        for (text, words) in [
            ("a;b,c\n1;2,3\n", "csv.delimiter"),
            ("Account:;Checking;\ndate;iban;amount\n1;2;3\n", "csv.skip_rows"),
            ("Sales, May\nid;v\n1;2,5\n", "csv.delimiter"),
            ("1,Ann\n2,Bob\n", "csv.skip_rows"),
            ("Report;;May;\nid;a;b;c\n1;2;3;4\n", "csv.skip_rows"),
            ("name\nAnn\nSmith, Bob\nEve\nJo\n", "csv.skip_rows"),
            ("id,ID\n1,2\n", "same name"),
        ] {
            assert!(header(text).is_err_and(|it| it.contains(words)), "{text}: {:?}", header(text));
        }
    }
}
