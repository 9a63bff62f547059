//! Makes a table without a key hold given rows, by staging only the difference.

use deltalake::arrow::array::{BooleanArray, RecordBatch};
use roaring::RoaringBitmap;

use super::TableWriter;
use crate::error::WriterError;
use crate::files::FileWriter;
use crate::index::KeyDeriver;
use crate::rows::Rows;

impl TableWriter {
    /// Lets a rebuild commit at lower offsets than the table has, for inputs that have themselves gone back.
    pub fn forget_position(&mut self) {
        if self.rebuild.is_some() {
            self.position = Default::default();
        }
    }

    /// Stages what makes the table's rows those of `batches`, which [`Rows::from_arrow`] must take. A stored
    /// row that is among them stays where it is. Returns how many rows were inserted or deleted.
    ///
    /// The table must be a mirror whose key is the whole row. It takes one bit of memory for each stored row.
    pub fn stage_replacement<E: From<WriterError>>(
        &mut self,
        batches: impl Iterator<Item = Result<RecordBatch, E>>,
    ) -> Result<u64, E> {
        if std::mem::replace(&mut self.abandoned, true) {
            return Err(WriterError::Abandoned.into());
        }
        let keys = KeyDeriver::new(&self.schema, self.destination.owner.pipeline);
        let (mut kept, mut changed) = (vec![RoaringBitmap::new(); self.files.live.len()], 0);
        let mut output = FileWriter::new(&self.destination, &self.schema);
        self.files.load_all(&keys)?;
        for batch in batches {
            let mut rows = Rows::from_arrow(&self.schema, &batch?).map_err(WriterError::from)?;
            if !kept.is_empty() {
                let is_stored = self.files.pair_among(&keys.of_rows(&rows)?, &mut kept, |_| true);
                rows = rows
                    .filter(BooleanArray::from_iter(is_stored.into_iter().map(|it| Some(!it))))?;
            }
            changed += rows.len() as u64;
            output.write(&rows)?;
        }
        for (file, kept) in self.files.live.iter_mut().zip(kept) {
            let gone = file.view().live() - kept;
            changed += gone.len();
            file.end(&gone);
        }
        self.files.extend(output.finish()?);
        self.has_staged |= changed > 0;
        self.abandoned = false;
        Ok(changed)
    }
}
