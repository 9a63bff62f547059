//! `mirror`: a change ends the stored row with its key, and its new row is appended.

use super::{Folding, Stager};
use crate::error::WriterError;
use crate::feed::SentRows;

impl Stager<'_> {
    pub(super) fn mirror(&mut self, mut folding: Folding) -> Result<Option<SentRows>, WriterError> {
        let (written, addresses) =
            self.writing_beside(&folding, |stager| stager.end_stored(&folding))?;
        let Folding { changes, folded, old_rows, .. } = &mut folding;
        let old_rows =
            old_rows.take().filter(|_| changes.schema.columns.len() == self.stored.columns.len());
        let sent = old_rows.map(|rows| SentRows::new(&rows, folded, &addresses, self.files));
        self.files.delete_if_present(&self.keys(), &folded.fresh)?;
        match written {
            Some(files) => self.files.extend(files),
            None => self.write(&folding, &addresses, None)?,
        }
        sent.transpose()
    }
}
