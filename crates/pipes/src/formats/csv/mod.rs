//! CSV as people save it. What a file leaves in doubt is an error that names the option which settles it.
//!
//! The `csv` crate cuts the rows, as it does inside Arrow's reader. That reader itself would fail a whole batch
//! for one bad row.

mod dialect;
mod rows;
mod spelling;

use std::collections::BTreeSet;
use std::io::Read;

use waldelta_model::ColumnType;

use self::rows::{Chunk, Cutter};
use self::spelling::{Sample, Spelling};
use crate::error::{Error, Result};
use crate::shape::value::Value;
use crate::shape::{Place, Shaper, shape_chunks};

const SAMPLE_BYTES: u64 = 256 << 10;

/// What a file's cells have shown so far.
#[derive(Clone, PartialEq)]
struct Learnt {
    /// For each column. None until some cell has shown it.
    spellings: Vec<Option<Spelling>>,
    decimals: BTreeSet<char>,
}

struct Table<'a> {
    delimiter: u8,
    names: Vec<String>,
    /// The text that stands for NULL.
    null: Option<&'a str>,
}

impl Table<'_> {
    fn unless_null<'c>(&self, cell: &'c str) -> &'c str {
        if Some(cell) == self.null { "" } else { cell }
    }

    fn learn(&self, chunk: &Chunk, learnt: &mut Learnt, shaper: &Shaper<'_>) -> Result<()> {
        let (options, mut samples) = (&shaper.pipe.csv, Vec::new());
        for (at, name) in self.names.iter().enumerate() {
            let cells = || chunk.column(at, self.names.len()).map(|it| self.unless_null(it));
            let says_nothing = || options.date_format.is_none() && cells().all(Sample::is_plain);
            if learnt.spellings[at].is_some() || says_nothing() {
                continue;
            }
            let wanted = match shaper.columns.place(name) {
                Place::Column(position) => Some(&shaper.columns.all()[position].column_type),
                Place::New => None,
                Place::Nowhere | Place::Rescued => Some(&ColumnType::String),
            };
            let cells = cells().filter(|it| !it.trim_ascii().is_empty()).collect();
            samples.push((at, Sample { name, cells, wanted }));
        }
        learnt.decimals.extend(samples.iter().filter_map(|(_, sample)| sample.decimal()));
        let agreed = learnt.decimals.first().copied().filter(|_| learnt.decimals.len() == 1);
        for (at, sample) in samples {
            learnt.spellings[at] =
                sample.spelling(self.delimiter, options, agreed).map_err(Error::Unreadable)?;
        }
        Ok(())
    }

    fn pass(&self, chunk: &Chunk, learnt: &mut Learnt, shaper: &mut Shaper<'_>) -> Result<()> {
        self.learn(chunk, learnt, shaper)?;
        shaper.parse(&chunk.rows, |row, records| match &row.first_cell {
            Ok(first) => {
                let columns = self.names.iter().zip(&learnt.spellings);
                for ((name, spelling), cell) in columns.zip(chunk.cells_from(*first)) {
                    records.fields.push((name.into(), value_of(self.unless_null(cell), spelling)));
                }
                records.end(row.origin, chunk.bytes_of(row), false);
            }
            Err(reason) => records.reject(row.origin, chunk.bytes_of(row), reason),
        })
    }
}

#[inline]
fn value_of<'a>(cell: &'a str, spelling: &Option<Spelling>) -> Value<'a> {
    match spelling {
        _ if cell.is_empty() => Value::json("null"),
        Some(spelling) if !spelling.leaves(cell) => rewritten(cell, spelling),
        _ => Value::Cell(cell.into()),
    }
}

fn rewritten<'a>(cell: &'a str, spelling: &Spelling) -> Value<'a> {
    match spelling.rewrite(cell) {
        Some(plain) => Value::Cell(plain.into()),
        // Read plainly, 1.5 among numbers with a decimal comma would pass for one of them.
        None if *spelling == Spelling::Number(',') => Value::Misspelt(cell),
        None => Value::Cell(cell.into()),
    }
}

pub(super) fn read(mut input: impl Read, shaper: &mut Shaper<'_>) -> Result<()> {
    let (mut sample, options) = (Vec::new(), &shaper.pipe.csv);
    input.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
    let Some(dialect) = dialect::detect(&sample, options).map_err(Error::Unreadable)? else {
        return Ok(());
    };
    let Some(mut cutter) = Cutter::open(sample[dialect.start..].chain(input), dialect.delimiter)?
    else {
        return Ok(());
    };
    let names = dialect::names(&cutter.header, options).map_err(Error::Unreadable)?;
    let mut learnt = Learnt { spellings: vec![None; names.len()], decimals: BTreeSet::new() };
    let table = Table { delimiter: dialect.delimiter, names, null: options.null.as_deref() };
    // Nearly always the first chunk shows a spelling, which would void the work on those after it.
    cutter.next()?.map_or(Ok(()), |first| table.pass(&first, &mut learnt, shaper))?;
    let next = || cutter.next();
    shape_chunks(shaper, &mut learnt, next, |chunk, learnt, shaper| {
        table.pass(chunk, learnt, shaper)
    })
}
