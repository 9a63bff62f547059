//! Finds out how a file writes the numbers or the dates of a column, and rewrites them plainly.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime};
use waldelta_model::ColumnType;

use crate::definition::CsvOptions;
use crate::shape::scalars::Number;

const DATE_FORMATS: [&str; 11] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%B %d, %Y",
];
const TIME_FORMATS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Spelling {
    Plain,
    /// With this before the fraction, and any other mark between the thousands.
    Number(char),
    Date(String),
}

fn number(text: &str, decimal: char) -> Option<String> {
    let (sign, text) = text.strip_prefix(['-', '−']).map_or(("", text), |rest| ("-", rest));
    let (whole, fraction) =
        text.split_once(decimal).map_or((text, None), |(whole, it)| (whole, Some(it)));
    let mark = whole.chars().find(|it| ",.' ’\u{a0}\u{202f}".contains(*it));
    let groups = Vec::from_iter(whole.split(|it| Some(it) == mark));
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|it| it.len() == 3);
    let plain = format!(
        "{sign}{}{}",
        groups.concat(),
        fraction.map_or(String::new(), |it| format!(".{it}"))
    );
    ((mark.is_none() || is_grouped) && Number::parse(&plain).is_some()).then_some(plain)
}

fn date(text: &str, format: &str) -> Option<String> {
    // A format that has a time is tried whole, or that time or its zone would be dropped.
    let has_time = ["%H", "%I", "%k", "%l", "%R", "%T", "%r", "%s", "%+", "%c", "%X", "%-H", "%-I"]
        .iter()
        .any(|it| format.contains(it));
    if has_time {
        let zoned = DateTime::parse_from_str(text, format).map(|it| (it.year(), it.to_rfc3339()));
        let local =
            |_| NaiveDateTime::parse_from_str(text, format).map(|it| (it.year(), it.to_string()));
        return zoned.or_else(local).ok().filter(|it| it.0 >= 1000).map(|it| it.1);
    }
    let (date, rest) =
        NaiveDate::parse_and_remainder(text, format).ok().filter(|it| it.0.year() >= 1000)?;
    let time =
        |format: &&str| NaiveTime::parse_from_str(rest.strip_prefix([' ', 'T'])?, format).ok();
    Some(if rest.is_empty() {
        date.to_string()
    } else {
        date.and_time(TIME_FORMATS.iter().find_map(time)?).to_string()
    })
}

impl Spelling {
    /// Whether a cell is plain already, which is quicker to see than to rewrite it.
    pub(super) fn leaves(&self, cell: &str) -> bool {
        match self {
            Self::Plain => true,
            Self::Number(mark) => cell
                .bytes()
                .all(|it| it.is_ascii_digit() || it == b'-' || it == b'.' && *mark == '.'),
            Self::Date(_) => false,
        }
    }

    /// None if the cell is not spelt so.
    pub(super) fn rewrite(&self, cell: &str) -> Option<String> {
        match self {
            Self::Plain => None,
            Self::Number(decimal) => number(cell.trim(), *decimal),
            Self::Date(format) => date(cell.trim(), format),
        }
    }
}

/// Some of one column's cells, none of them empty.
pub(super) struct Sample<'a> {
    pub(super) name: &'a str,
    pub(super) cells: Vec<&'a str>,
    /// None for a new column, which gets a type only if all its cells have it.
    pub(super) wanted: Option<&'a ColumnType>,
}

impl Sample<'_> {
    /// The spellings that read the most cells, if that is enough. Several are left only if they disagree.
    fn best(&self, all: impl Iterator<Item = Spelling>) -> Vec<Spelling> {
        let least = if self.wanted.is_some() { 1 } else { self.cells.len() };
        let is_promising = |it: &Spelling| {
            self.cells
                .iter()
                .take(if self.wanted.is_some() { 20 } else { 1 })
                .any(|cell| it.rewrite(cell).is_some())
        };
        let read =
            |it: Spelling| (Vec::from_iter(self.cells.iter().map(|cell| it.rewrite(cell))), it);
        let mut readings = Vec::from_iter(all.filter(is_promising).map(read));
        let count = |reading: &[Option<String>]| reading.iter().flatten().count();
        let most = readings.iter().map(|it| count(&it.0)).max().unwrap_or(0).max(least);
        readings.retain(|it| count(&it.0) == most);
        // Cells such as 1/1/2026 agree, and say nothing of the later ones.
        if readings.iter().all(|it| matches!(it.1, Spelling::Number(_))) {
            readings.dedup_by(|one, two| one.0 == two.0);
        }
        readings.into_iter().map(|it| it.1).collect()
    }

    fn may_be(&self, is_fit: impl Fn(&ColumnType) -> bool) -> bool {
        self.wanted.is_none_or(is_fit)
    }

    fn may_be_numbers(&self) -> bool {
        use ColumnType::*;
        self.may_be(|it| matches!(it, Short | Integer | Long | Float | Double | Decimal { .. }))
    }

    /// The decimal mark, if these cells can have only one.
    pub(super) fn decimal(&self) -> Option<char> {
        let has_mark = |cell: &&str| cell.bytes().any(|it| matches!(it, b'.' | b','));
        let has_marks = self.may_be_numbers() && self.cells.iter().any(has_mark);
        match self.best(['.', ','].into_iter().filter(|_| has_marks).map(Spelling::Number))[..] {
            [Spelling::Number(mark)] if self.cells.iter().any(|cell| cell.contains(mark)) => {
                Some(mark)
            }
            _ => None,
        }
    }

    fn numbers(
        &self,
        delimiter: u8,
        options: &CsvOptions,
        elsewhere: Option<char>,
    ) -> Result<Option<Spelling>, String> {
        let doubt = || {
            format!(
                "it is not clear whether the numbers in its column {:?} have a decimal point or a decimal comma. Set \
             csv.decimal, or declare the column a string in `schema`",
                self.name
            )
        };
        if self.cells.iter().all(|it| Self::is_plain(it)) {
            return Ok(None);
        }
        let has = |mark: char| self.cells.iter().any(|cell| cell.contains(mark));
        let marks = options.decimal.map_or(vec!['.', ','], |mark| vec![mark]);
        let mark = match self.best(marks.into_iter().map(Spelling::Number))[..] {
            [] => {
                return Ok(options.decimal.filter(|_| self.wanted.is_some()).map(Spelling::Number));
            }
            [Spelling::Number(_)] if !has('.') && !has(',') => {
                options.decimal.or(elsewhere).unwrap_or('.')
            }
            [Spelling::Number(mark)] => mark,
            _ => elsewhere.or((delimiter != b';' && !has(',')).then_some('.')).ok_or_else(doubt)?,
        };
        // An address such as 192.168.100.200, a telephone number, or a list such as 1,2.
        let is_new = self.wanted.is_none() && options.decimal.is_none();
        let is_address = self.cells.iter().all(|cell| cell.matches('.').count() == 3);
        match mark {
            ',' if is_new && delimiter == b',' && has(',') && !has('.') => Err(doubt()),
            ',' if is_new && !has(',') && (is_address || elsewhere != Some(',')) => {
                Ok(Some(Spelling::Plain))
            }
            _ if is_new && !has(mark) && has(' ') => Ok(Some(Spelling::Plain)),
            _ => Ok(Some(Spelling::Number(mark))),
        }
    }

    fn dates(&self, options: &CsvOptions) -> Result<Option<Spelling>, String> {
        let given = options.date_format.as_deref();
        let formats = given.map_or(DATE_FORMATS.to_vec(), |format| vec![format]);
        let has_short_year = |cell: &&str| {
            let parts = Vec::from_iter(cell.trim().split([' ', '/', '.', '-']).take(3));
            let is_padded = parts.iter().all(|it| it.len() == 2) || cell.contains('/');
            parts.len() == 3
                && is_padded
                && parts[2].len() == 2
                && parts.iter().all(|it| it.len() <= 2 && it.parse::<u8>().is_ok())
        };
        match &self.best(formats.into_iter().map(|it| Spelling::Date(it.into())))[..] {
            [one] => Ok(Some(one.clone())),
            [] if given.is_some() || !self.cells.iter().all(has_short_year) => Ok(None),
            _ => Err(format!(
                "it is not clear which part is the day and which the month or the year in its column {:?}. Set \
                 csv.date_format, such as to \"%d/%m/%Y\", or declare the column a string in `schema`",
                self.name
            )),
        }
    }

    /// Whether the cell is an integer or a time as ISO writes it. Those are the same in any spelling.
    pub(super) fn is_plain(cell: &str) -> bool {
        let bytes = cell.as_bytes();
        bytes.strip_prefix(b"-").unwrap_or(bytes).iter().all(u8::is_ascii_digit)
            || matches!(
                bytes,
                [_, _, _, _, b'-', _, _, b'-', _, _]
                    | [_, _, _, _, b'-', _, _, b'-', _, _, _, _, _, b':', _, _, b':', ..]
            )
    }

    /// None if later cells must decide. `elsewhere` is the decimal mark of the file's other columns.
    pub(super) fn spelling(
        &self,
        delimiter: u8,
        options: &CsvOptions,
        elsewhere: Option<char>,
    ) -> Result<Option<Spelling>, String> {
        use ColumnType::{Date, Timestamp, TimestampNtz};
        let may_be_dates = self.may_be(|it| matches!(it, Date | Timestamp | TimestampNtz));
        if !may_be_dates && !self.may_be_numbers() {
            return Ok(Some(Spelling::Plain));
        }
        if self.cells.is_empty()
            || options.date_format.is_none() && self.cells.iter().all(|it| Self::is_plain(it))
        {
            return Ok(None);
        }
        match if may_be_dates { self.dates(options)? } else { None } {
            None if self.may_be_numbers() => self.numbers(delimiter, options, elsewhere),
            found => Ok(found),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(cells: &[&str], delimiter: u8) -> Result<String, String> {
        let sample = Sample { name: "v", cells: cells.to_vec(), wanted: None };
        let spelling =
            sample.spelling(delimiter, &CsvOptions::default(), None)?.unwrap_or(Spelling::Plain);
        Ok(spelling.rewrite(cells[0]).unwrap_or(cells[0].into()))
    }

    #[test]
    fn other_spellings_become_plain_ones_and_codes_stay() {
        let cases: [(&[&str], u8, &str); 13] = [
            (&["1.234,50", "7"], b';', "1234.50"),
            (&["1,234", "0,5"], b';', "1.234"),
            (&["1,234", "12.5"], b',', "1234"),
            (&["1.234"], b',', "1.234"),
            (&["−1 234,5"], b';', "-1234.5"),
            (&["192.168.100.200"], b';', "192.168.100.200"),
            (&["123 456 789"], b',', "123 456 789"),
            (&["1.2.10"], b',', "1.2.10"),
            (&["01.02.2026"], b';', "2026-02-01"),
            (&["01/02/2026", "01/13/2026"], b',', "2026-01-02"),
            (&["1/2/2026 9:05 PM", "13/2/2026"], b',', "2026-02-01 21:05:00"),
            (&["Feb 1, 2026"], b',', "2026-02-01"),
            (&["2026-02-01 09:05"], b',', "2026-02-01 09:05:00"),
        ];
        for (cells, delimiter, expected) in cases {
            assert_eq!(rewritten(cells, delimiter), Ok(expected.into()), "{cells:?}");
        }
    }

    #[test]
    fn a_given_format_keeps_the_zone_and_never_drops_a_time() {
        let zoned = date("31/01/2026 12:00 +0200", "%d/%m/%Y %H:%M %z");
        assert_eq!(zoned.as_deref(), Some("2026-01-31T12:00:00+02:00"));
        assert_eq!(date("31/01/2026 03:00", "%d/%m/%Y %I:%M"), None);
    }

    #[test]
    fn doubt_names_the_option() {
        for (cell, delimiter, option) in [
            ("1,234", b',', "decimal"),
            ("1.234", b';', "decimal"),
            ("1,5", b',', "decimal"),
            ("01/01/2026", b',', "date_format"),
            ("31.12.26", b';', "date_format"),
        ] {
            assert!(rewritten(&[cell], delimiter).is_err_and(|it| it.contains(option)), "{cell}");
        }
    }
}
