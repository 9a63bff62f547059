//! Staging for a source of loose records, which has neither a catalog nor old rows.

use std::sync::Arc;

use deltalake::arrow::array::{BooleanArray, RecordBatch};
use deltalake::arrow::error::ArrowError;
use waldelta_model::{Column, TableSchema};

use super::TableWriter;
use crate::error::WriterError;
use crate::files::{FileWriter, scan};
use crate::modes::are_current;
use crate::rows::Rows;

impl TableWriter {
    /// Has the next commit give the table these columns and `_rescued`. They must start with the table's own,
    /// whose structs may have gained fields.
    pub fn widen(&mut self, schema: Arc<TableSchema>) {
        self.columns_changed |= !self.has_rescued || schema.columns != self.schema.columns;
        (self.schema, self.has_rescued) = (schema, true);
    }

    /// For rows that replace no others. They can be written as they come, and go to [`TableWriter::stage_written`].
    pub fn file_writer(&self) -> FileWriter {
        FileWriter::new(&self.destination, &self.schema)
    }

    pub fn stage_written(&mut self, output: FileWriter) -> Result<(), WriterError> {
        self.attempt(|writer| {
            writer.has_staged = true;
            output.finish().map(|files| writer.files.extend(files))
        })
    }

    /// Deletes the rows for which `test`, given `columns` and `_rescued`, is true. Returns how many those are.
    pub fn stage_deletion(
        &mut self,
        columns: &[Column],
        test: impl Fn(&RecordBatch) -> Result<BooleanArray, ArrowError>,
    ) -> Result<u64, WriterError> {
        self.attempt(|writer| {
            let before = writer.files.rows();
            writer.has_staged = true;
            writer.files.load_vectors()?;
            for file in &mut writer.files.live {
                let test = |rows: &Rows| Ok(test(&rows.0)?);
                file.end(&scan::select(&writer.destination, &file.add, columns, test)?);
            }
            Ok(before - writer.files.rows())
        })
    }

    /// How many rows the table will have after the next commit.
    pub fn staged_rows(&self) -> u64 {
        self.files.rows()
    }

    /// For each of these upserts and deletes, whether no row before it with its key is greater in `column`. That
    /// is a number or a time, and must be the same for as long as the writer is open.
    pub fn are_current(
        &mut self,
        rows: &Rows,
        are_deletes: &[bool],
        column: usize,
    ) -> Result<Vec<bool>, WriterError> {
        self.attempt(|Self { destination, schema, files, lookups, .. }| {
            are_current(
                destination,
                schema,
                (files, &mut lookups.lookup),
                (rows, are_deletes),
                column,
            )
        })
    }
}
