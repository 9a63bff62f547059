//! Rewrites retained rows as a [`ReshapePlan`] says.
//!
//! A value that changes its type or mask goes back to the source's text, and then the way that a
//! new value goes. So an old row ends up as the same row would if it arrived now.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::array::{
    Array, ArrayRef, LargeBinaryBuilder, RecordBatch, StringArray, new_null_array,
};
use waldelta_model::{Column, ColumnType};

use super::reshape::{Conversion, ReshapePlan};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{FileWriter, Files};
use crate::rows::{
    Rescued, Rows, TextFormat, arrow_schema, arrow_type, rescued_to_json, stray_name,
};

impl ReshapePlan {
    /// Replaces the files, and returns how many more values it had to rescue. None if the files can stay.
    pub(crate) fn apply(
        &self,
        destination: &Destination,
        files: &mut Files,
        format: TextFormat,
    ) -> Result<Option<u64>, WriterError> {
        if self.keeps_files {
            return Ok(None);
        }
        let (mut output, mut rescued) = (FileWriter::new(destination, &self.schema), 0);
        for file in files.views()? {
            file.read_live(destination, &self.old, |rows| {
                output.write(&self.convert(&rows, format, &mut rescued)?)
            })?;
        }
        files.remove_where(|_| true);
        files.extend(output.finish()?);
        Ok(Some(rescued))
    }

    /// The values that were rescued for no column, if they may stay. They follow a renamed namesake.
    fn strays(&self, rows: &[Rescued]) -> Vec<Rescued> {
        let names = |(source, new): (&Option<(usize, Conversion)>, &Column)| {
            Some((stray_name(&self.old[(*source)?.0].source_name), stray_name(&new.source_name)))
        };
        let renamed: BTreeMap<_, _> =
            self.sources.iter().zip(&self.schema.columns).filter_map(names).collect();
        let strays = |row: &Rescued| {
            let is_free = |name: &&String| renamed.contains_key(*name) || !row.contains_key(*name);
            let kept =
                row.iter().filter(|(name, _)| name.starts_with('(') && !self.reshaping.hides_any);
            kept.map(|(name, text)| {
                (renamed.get(name).filter(is_free).unwrap_or(name).clone(), text.clone())
            })
            .collect()
        };
        rows.iter().map(strays).collect()
    }

    pub(super) fn convert(
        &self,
        rows: &Rows,
        format: TextFormat,
        newly_rescued: &mut u64,
    ) -> Result<Rows, WriterError> {
        let before: Vec<Rescued> = (0..rows.len()).map(|row| rows.rescued(row)).collect();
        let mut after = self.strays(&before);
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (new, source) in self.schema.columns.iter().zip(&self.sources) {
            let exact = |source: usize| {
                before.iter().map(move |rescued| rescued.get(&self.old[source].name))
            };
            columns.push(match *source {
                None | Some((_, Conversion::Blank)) => {
                    new_null_array(&arrow_type(&new.column_type), rows.len())
                }
                Some((source, Conversion::None)) => {
                    for (text, rescued) in exact(source).zip(&mut after) {
                        rescued.extend(text.map(|text| (new.name.clone(), text.clone())));
                    }
                    rows.0.column(source).clone()
                }
                Some((source, conversion)) => self.through_text(
                    rows.0.column(source),
                    exact(source),
                    conversion,
                    [&self.old[source], new],
                    format,
                    &mut after,
                )?,
            });
        }
        let gained =
            before.iter().zip(&after).map(|(old, new)| new.len().saturating_sub(old.len()));
        *newly_rescued += gained.sum::<usize>() as u64;
        columns.push(Arc::new(after.iter().map(rescued_to_json).collect::<StringArray>()));
        Ok(Rows(RecordBatch::try_new(arrow_schema(&self.schema.columns), columns)?))
    }

    fn through_text<'a>(
        &self,
        values: &ArrayRef,
        exact: impl Iterator<Item = Option<&'a String>>,
        conversion: Conversion,
        [old, new]: [&Column; 2],
        format: TextFormat,
        rescued: &mut [Rescued],
    ) -> Result<ArrayRef, WriterError> {
        // A stored amount is printed as a plain decimal, without a currency format.
        let column_type = match new.column_type {
            ColumnType::Money { scale } => ColumnType::Decimal { precision: 19, scale },
            ref other => other.clone(),
        };
        let (mut texts, mut written) = (LargeBinaryBuilder::new(), Vec::new());
        for (row, exact) in exact.enumerate() {
            written.clear();
            match exact {
                Some(exact) => written.extend(exact.as_bytes()),
                None if values.is_valid(row) => (format.print)(values, row, &mut written)?,
                None => {
                    texts.append_null();
                    continue;
                }
            }
            // A mask that was lifted has left its hashes in the rows of its time.
            let is_hash = written.len() == 64
                && written.iter().all(u8::is_ascii_hexdigit)
                && old.earlier_forms.iter().any(|form| form.starts_with("hash"));
            if conversion == Conversion::Hash && !is_hash {
                written =
                    self.reshaping.hash.as_ref().ok_or(WriterError::Abandoned)?(&written).to_vec();
            }

            texts.append_value(&written);
        }
        let texts = texts.finish();
        let (converted, lossy) = (format.parse)(&column_type, &Vec::from_iter(&texts))?;
        for row in lossy {
            let text = String::from_utf8_lossy(texts.value(row)).into_owned();
            rescued[row].insert(new.name.clone(), text);
        }
        Ok(converted)
    }
}
