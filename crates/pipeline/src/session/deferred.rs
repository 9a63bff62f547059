//! `_lsn` is where a transaction ends, and only its last message says that. So while any target has
//! that column, a transaction is received whole before it is applied: in memory, or else in a spool.

use waldelta_wal_reader::pgoutput::{self, Message};

use super::Session;
use super::apply::Tuples;
use crate::Error;
use crate::spool::Spool;

#[derive(Default)]
pub(super) struct Deferred {
    /// The first messages, and where each ends.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    rest: Option<Spool>,
}

impl Session<'_> {
    /// For each message after a Begin.
    pub(super) async fn defer(&mut self, message: &[u8]) -> Result<(), Error> {
        if let Some(b'C') = message.first()
            && let Message::Commit { end } = pgoutput::decode(message)?
        {
            self.commit.stamp.lsn = end;
            return Box::pin(self.apply_deferred(message)).await;
        }
        let (settings, deferred) = (&self.pipeline.settings, self.deferred.get_or_insert_default());
        if deferred.rest.is_none()
            && deferred.bytes.len() + message.len() <= settings.row_group_bytes() / 4
        {
            deferred.bytes.extend_from_slice(message);
            deferred.ends.push(deferred.bytes.len());
            return Ok(());
        }
        let spool = deferred.rest.get_or_insert_default();
        spool
            .append(&settings.cache_dir, self.commit, message)
            .map_err(|error| settings.spool_error(error))
    }

    async fn apply_deferred(&mut self, commit: &[u8]) -> Result<(), Error> {
        let Deferred { mut bytes, mut ends, rest } = self.deferred.take().unwrap_or_default();
        let (mut tuples, mut start) = (Tuples::default(), 0);
        for &end in &ends {
            self.on_data(&bytes[std::mem::replace(&mut start, end)..end], &mut tuples).await?;
        }
        if let Some(spool) = rest {
            let failed = |error| self.pipeline.settings.spool_error(error);
            let (mut spool, mut message) = (spool.into_reader().map_err(failed)?, Vec::new());
            while spool
                .next(&mut message)
                .map_err(|error| self.pipeline.settings.spool_error(error))?
                .is_some()
            {
                self.on_data(&message, &mut Tuples::default()).await?;
            }
        }
        bytes.clear();
        ends.clear();
        self.deferred = Some(Deferred { bytes, ends, rest: None });
        self.on_data(commit, &mut Tuples::default()).await
    }
}
