//! How far a table has read its spool, and whether it is gaining on the stream.
//!
//! The stream goes on adding to the spool while it is replayed, so it is read in *passes*, each up to
//! where the spool ended when the pass began. Passes normally get shorter until none is left. If one
//! does not, the table's changes come as fast as they can be written, and the stream must pause.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::oneshot::error::TryRecvError;
use waldelta_model::Oid;
use waldelta_wal_reader::pgoutput::Relation;

use crate::spool::{Cursor, Read, Reading, Records, Spool};

pub(crate) struct Replay {
    cursor: Cursor,
    reading: Option<(Reading, Cursor)>,
    pass_end: Cursor,
    /// None during the first pass, which also waits for the copy to be staged.
    pass_bytes: Option<u64>,
    is_losing: bool,
    /// The spool's own Relation messages.
    pub(crate) relations: HashMap<Oid, Arc<Relation>>,
    /// Relations that the table no longer has. Their changes count only before the copy's snapshot.
    pub(crate) gone: Vec<Oid>,
}

impl Replay {
    /// Of a spool that now ends at `end`.
    pub(crate) fn new(end: Cursor, gone: Vec<Oid>) -> Self {
        let relations = HashMap::default();
        Self {
            cursor: 0,
            reading: None,
            pass_end: end,
            pass_bytes: None,
            is_losing: false,
            relations,
            gone,
        }
    }

    pub(crate) fn bytes_left(&self, spool: &Spool) -> u64 {
        spool.end() - self.cursor
    }

    /// The next records, unless the disk has yet to bring them. It then reads ahead.
    pub(crate) fn take_records(&mut self, spool: &Spool) -> io::Result<Option<Records>> {
        let records = match self.reading.as_mut().map(|(reading, end)| (reading.try_recv(), *end)) {
            Some((Err(TryRecvError::Empty), _)) => return Ok(None),
            Some((Err(TryRecvError::Closed), _)) => {
                return Err(io::Error::other("its thread has ended"));
            }
            Some((Ok(records), end)) => {
                (self.cursor, self.reading) = (end, None);
                Some(records?)
            }
            None => None,
        };
        match spool.read(self.cursor) {
            Read::Pending(reading, end) => self.reading = Some((reading, end)),
            Read::Rest(rest) => {
                self.cursor = spool.end();
                return Ok(Some(records.unwrap_or_default().followed_by(rest)));
            }
        }
        Ok(records)
    }

    pub(crate) fn is_at(&self, cursor: Cursor) -> bool {
        self.cursor == cursor
    }

    pub(crate) fn has_ended_pass(&self) -> bool {
        self.cursor >= self.pass_end
    }

    /// `end` is where the spool ends now.
    pub(crate) fn start_pass(&mut self, end: Cursor) {
        let bytes = end - self.cursor;
        self.is_losing |= self.pass_bytes.is_some_and(|last| bytes * 4 > last * 3);
        (self.pass_end, self.pass_bytes) = (end, Some(bytes));
    }

    /// Whether the stream must pause for it to catch up.
    pub(crate) fn is_losing(&self) -> bool {
        self.is_losing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_pauses_only_if_passes_stop_getting_shorter() {
        let cases: [(&[u64], bool); 4] = [
            (&[0, 9000], false),
            (&[10, 9000, 900, 90], false),
            (&[10, 900, 900], true),
            (&[10, 900, 90, 80], true),
        ];
        for (passes, is_losing) in cases {
            let mut replay = Replay::new(passes[0], Vec::new());
            for bytes in &passes[1..] {
                replay.cursor = replay.pass_end;
                replay.start_pass(replay.cursor + bytes);
            }
            assert_eq!(replay.is_losing(), is_losing, "{passes:?}");
        }
    }
}
