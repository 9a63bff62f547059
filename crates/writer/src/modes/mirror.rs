//! `mirror`: a change ends the stored row with its key, and its new row is appended.

use super::{Folding, Stager};
use crate::error::WriterError;
use crate::feed::SentRows;
use crate::files::FileWriter;
use crate::threads::side_by_side;

/// With this many stored rows to find, the new rows are written on another thread meanwhile.
const WORTH_A_THREAD: usize = 512;

impl Stager<'_> {
    pub(super) fn mirror(&mut self, mut folding: Folding) -> Result<Option<SentRows>, WriterError> {
        // Unless values are to be filled in, the new rows need not wait for the old ones to be found.
        let is_parallel =
            folding.changes.unchanged.is_empty() && folding.folded.ended.len() >= WORTH_A_THREAD;
        let destination = self.destination;
        let write = || {
            let mut output = FileWriter::new(destination, &folding.changes.schema);
            output.write(&folding.rows.filter(folding.folded.survives.clone())?)?;
            output.finish()
        };
        let (written, addresses) = match is_parallel {
            true => side_by_side(|| write().map(Some), || self.end_stored(&folding)),
            false => (Ok(None), self.end_stored(&folding)),
        };
        let (addresses, Folding { changes, folded, old_rows, .. }) = (addresses?, &mut folding);
        let old_rows =
            old_rows.take().filter(|_| changes.schema.columns.len() == self.stored.columns.len());
        let sent = old_rows.map(|rows| SentRows::new(&rows, folded, &addresses, self.files));
        self.files.delete_if_present(&self.keys(), &folded.fresh)?;
        match written? {
            Some(files) => self.files.extend(files),
            None => self.write(&folding, &addresses, None)?,
        }
        sent.transpose()
    }
}
