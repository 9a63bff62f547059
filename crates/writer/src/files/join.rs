//! Makes larger files of small ones by copying their row groups, which costs far less than encoding the rows again.
//!
//! No row is decoded, so the new files get neither runs of the key index nor entries in the row cache.

use deltalake::parquet::arrow::ArrowSchemaConverter;
use deltalake::parquet::column::writer::ColumnCloseResult;
use deltalake::parquet::file::metadata::ParquetMetaData;
use waldelta_model::TableSchema;

use super::new_file::FileKind;
use super::parquet::has_calendar_key;
use super::spliced::{SplicedFile, describe_chunk, fetch_chunks, is_encoded_alike, stored_fields};
use super::{FILE_BYTES, FILE_ROWS, FileView, StagedFile, scan};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::is_data_file_name;

/// Row groups with fewer rows than this on average compress badly, and slow readers down.
const LEAST_GROUP_ROWS: usize = 1 << 15;

/// Joins files of one partition. Their rows keep their order.
pub(crate) struct Joiner<'a> {
    destination: &'a Destination,
    schema: &'a TableSchema,
    open: Option<SplicedFile>,
    finished: Vec<StagedFile>,
}

impl<'a> Joiner<'a> {
    pub(crate) fn new(destination: &'a Destination, schema: &'a TableSchema) -> Self {
        Self { destination, schema, open: None, finished: Vec::new() }
    }

    /// As far as that shows without the file's footer. Another engine's statistics may leave NaN out.
    pub(crate) fn may_take(input: &FileView) -> bool {
        input.rows as usize >= LEAST_GROUP_ROWS
            && input.deleted.is_empty()
            && is_data_file_name(&input.add.path)
    }

    /// The chunks of each row group. None if the file has other columns than the table, such as `_rescued`, or has no
    /// offset index.
    fn describe(
        &self,
        input: &FileView,
        footer: &ParquetMetaData,
    ) -> Option<Vec<Vec<ColumnCloseResult>>> {
        let fields = stored_fields(self.schema, &input.add.partition_values);
        let wanted = ArrowSchemaConverter::new().convert(&fields).ok()?;
        let (old, new) = (footer.file_metadata().schema_descr().columns(), wanted.columns());
        let mut pairs = old.iter().zip(new);
        let is_alike = old.len() == new.len()
            && pairs.all(|(old, new)| old.path() == new.path() && is_encoded_alike(old, new));
        let chunks_of = |group| {
            (0..new.len())
                .map(|leaf| describe_chunk(footer, [group, leaf], new[leaf].clone()))
                .collect()
        };
        is_alike.then(|| (0..footer.num_row_groups()).map(chunks_of).collect())?
    }

    /// Returns false, and takes nothing, if the file's rows have to be encoded again.
    pub(crate) fn take(&mut self, input: &FileView) -> Result<bool, WriterError> {
        let (destination, schema) = (self.destination, self.schema);
        let (add, rows) = (&input.add, input.rows as usize);
        if !Self::may_take(input) {
            return Ok(false);
        }
        let footer = scan::footer_with_offsets(destination, add)?;
        if footer.row_groups().iter().map(|group| group.num_rows()).sum::<i64>() != rows as i64 {
            return Err(add.miscount());
        }
        // The new footer has the calendar key, and must not vouch for a file without it.
        let is_fit =
            rows >= LEAST_GROUP_ROWS * footer.num_row_groups() && has_calendar_key(&footer);
        let Some(groups) = is_fit.then(|| self.describe(input, &footer)).flatten() else {
            return Ok(false);
        };
        let would_overflow = |file: &mut SplicedFile| {
            file.rows() + rows > FILE_ROWS
                || file.parquet.bytes_written() + add.size as usize > FILE_BYTES
        };
        if let Some(full) = self.open.take_if(would_overflow) {
            self.finished.push(full.close(schema)?);
        }
        let file = match self.open.take() {
            Some(file) => file,
            None => SplicedFile::new(destination, schema, &add.partition_values, FileKind::Plain)?,
        };
        let parquet = &mut self.open.insert(file).parquet;
        for (group, described) in footer.row_groups().iter().zip(groups) {
            let chunks = fetch_chunks(destination, add, group, 0..described.len())?;
            let mut output = parquet.next_row_group()?;
            for (chunk, metadata) in chunks.iter().zip(described) {
                output.append_column(chunk, metadata)?;
            }
            output.close()?;
            destination.note_progress();
        }
        Ok(true)
    }

    pub(crate) fn finish(mut self) -> Result<Vec<StagedFile>, WriterError> {
        self.finished.extend(self.open.map(|file| file.close(self.schema)).transpose()?);
        Ok(self.finished)
    }
}
