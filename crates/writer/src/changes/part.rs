//! Replaces the rows of one part of a table, such as a partition, by a fresh copy or by nothing.

use deltalake::arrow::array::{ArrayRef, BooleanArray, make_comparator};
use roaring::RoaringBitmap;
use waldelta_model::{Cell, Column};

use super::StagedCopy;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{Files, scan, statistics};
use crate::log::Add;
use crate::rows::{Rows, TextFormat};

/// Neighbouring rows are mostly of one part, so this many are first judged together.
const ROWS_AT_ONCE: usize = 512;

type Judge = Box<dyn Fn(&[Cell<'_>], &[Cell<'_>]) -> Option<bool> + Send>;

pub struct PartReplacement {
    columns: Vec<Column>,
    format: TextFormat,
    judge: Judge,
    pub(crate) copy: StagedCopy,
}

fn cells(texts: &[Option<Vec<u8>>]) -> Vec<Cell<'_>> {
    texts.iter().map(|text| text.as_deref().map_or(Cell::Null, Cell::Text)).collect()
}

impl PartReplacement {
    /// `judge` is given the least and the greatest text in each of `columns`. It says whether the rows between
    /// them are the part's, or None if only some may be. It must know where the two are equal.
    pub fn new(
        columns: Vec<Column>,
        format: TextFormat,
        judge: impl Fn(&[Cell<'_>], &[Cell<'_>]) -> Option<bool> + Send + 'static,
        copy: StagedCopy,
    ) -> Self {
        Self { columns, format, judge: Box::new(judge), copy }
    }

    fn print(
        &self,
        values: &ArrayRef,
        row: usize,
        text: &mut Option<Vec<u8>>,
    ) -> Result<(), WriterError> {
        let mut written = text.take().unwrap_or_default();
        if values.is_valid(row) {
            written.clear();
            (self.format.print)(values, row, &mut written)?;
            *text = Some(written);
        }
        Ok(())
    }

    /// `extremes` has for each column some values, and the places among them of the least and the greatest.
    fn judge_between(
        &self,
        extremes: Option<Vec<(ArrayRef, [usize; 2])>>,
    ) -> Result<Option<bool>, WriterError> {
        let Some(extremes) = extremes else { return Ok(None) };
        let mut texts = [vec![None; self.columns.len()], vec![None; self.columns.len()]];
        for (position, (values, rows)) in extremes.iter().enumerate() {
            for (&row, texts) in rows.iter().zip(&mut texts) {
                self.print(values, row, &mut texts[position])?;
            }
        }
        Ok((self.judge)(&cells(&texts[0]), &cells(&texts[1])))
    }

    fn judge_file(&self, add: &Add) -> Result<Option<bool>, WriterError> {
        self.judge_between(
            self.columns.iter().map(|it| Some((statistics::extremes(add, it)?, [0, 1]))).collect(),
        )
    }

    fn judge_together(&self, rows: &Rows) -> Result<Option<bool>, WriterError> {
        let extremes = |values: &ArrayRef| {
            let compare = make_comparator(values, values, Default::default())
                .ok()
                .filter(|_| values.null_count() == 0)?;
            let (all, order) = (0..values.len(), |a: &usize, b: &usize| compare(*a, *b));
            Some((values.clone(), [all.clone().min_by(order)?, all.max_by(order)?]))
        };
        let columns = rows.0.columns().iter().take(self.columns.len());
        self.judge_between(
            columns.map(extremes).collect::<Option<_>>().filter(|_| !rows.has_rescued()),
        )
    }

    fn judge_each(&self, rows: &Rows, matches: &mut Vec<bool>) -> Result<(), WriterError> {
        let (mut texts, has_rescued) = (vec![None; self.columns.len()], rows.has_rescued());
        for row in 0..rows.len() {
            let mut rescued = if has_rescued { rows.rescued(row) } else { Default::default() };
            for ((column, values), text) in
                self.columns.iter().zip(rows.0.columns()).zip(&mut texts)
            {
                match rescued.remove(&column.name) {
                    Some(exact) => *text = Some(exact.into_bytes()),
                    None => self.print(values, row, text)?,
                }
            }
            let row = cells(&texts);
            matches.push((self.judge)(&row, &row) != Some(false));
        }
        Ok(())
    }

    fn test(&self, rows: &Rows) -> Result<BooleanArray, WriterError> {
        let mut matches = Vec::with_capacity(rows.len());
        for start in (0..rows.len()).step_by(ROWS_AT_ONCE) {
            let some = Rows(rows.0.slice(start, ROWS_AT_ONCE.min(rows.len() - start)));
            match self.judge_together(&some)? {
                Some(all) => matches.resize(start + some.len(), all),
                None => self.judge_each(&some, &mut matches)?,
            }
        }
        Ok(matches.into())
    }

    /// For each live file, its live rows that are the part's. A rescued value lies outside its file's
    /// statistics, so those serve only a table that has none.
    pub(crate) fn find(
        &self,
        destination: &Destination,
        files: &mut Files,
        has_rescued: bool,
    ) -> Result<Vec<RoaringBitmap>, WriterError> {
        files.load_vectors()?;
        let mut found = Vec::new();
        for file in &files.live {
            let own = match self.judge_file(&file.add)?.filter(|_| !has_rescued) {
                Some(true) => file.view().live(),
                Some(false) => RoaringBitmap::new(),
                None => {
                    scan::select(destination, &file.add, &self.columns, |rows| self.test(rows))?
                }
            };
            found.push(own - &file.deleted);
        }
        Ok(found)
    }
}
