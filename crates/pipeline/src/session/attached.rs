//! A guard for Postgres 14, which remembers for each connection whether a table is published and
//! does not forget that when the table is attached to a published one. If the connection has seen a
//! change to the table from before, the partition's changes are never sent.
//!
//! So a table with attached partitions is copied only on a connection that starts after we saw them.
//! While a target holds the slot no connection does, and a change to the publications has to make it forget.

use waldelta_model::{Lsn, Partition};
use waldelta_state::Retry;
use waldelta_wal_reader::{Publications, Table};

use super::{MARKER_PREFIX, Marker, Session};
use crate::Error;
use crate::entry::{Entry, State};

impl Session<'_> {
    pub(super) fn forgets_attachments(&self) -> bool {
        self.server.version < 15
    }

    /// The partitions that this server may take for unpublished.
    pub(super) fn doubtful_partitions(&self, table: &Table) -> Vec<Partition> {
        let all = table.definition.partitions().iter().filter(|_| self.forgets_attachments());
        all.filter(|partition| !table.born_attached.contains(&partition.oid)).cloned().collect()
    }

    /// For an entry that waits for a new connection: where that must start, if this is known yet.
    pub(super) fn needs_new_stream(&self, entry: &Entry) -> Option<Option<Lsn>> {
        let table = entry.live.as_ref().filter(|_| matches!(entry.state, State::Waiting { .. }))?;
        let doubtful =
            Some(self.doubtful_partitions(table)).filter(|doubtful| !doubtful.is_empty())?;
        match &entry.attached_by {
            Some((seen, lsn)) if *seen == doubtful => {
                (self.stream_start < *lsn).then_some(Some(*lsn))
            }
            _ => Some(None),
        }
    }

    /// Whether the checkpoint has come far enough for the new connection that a copy waits for.
    pub(super) async fn new_stream_is_due(&mut self) -> Result<bool, Error> {
        for index in
            (0..self.entries.len()).take_while(|_| self.forgets_attachments()).collect::<Vec<_>>()
        {
            match (self.needs_new_stream(&self.entries[index]), self.entries[index].live.clone()) {
                (Some(_), Some(table))
                    if self.entries.iter().any(|entry| entry.retained.hold.is_some()) =>
                {
                    match Publications::unsettle(&self.sql).await {
                        Err(error) if error.code() == Some("42501") => {
                            let reason = "on Postgres 14, copying attached partitions while a table holds the slot needs CREATE on the database. Grant that, and restart";
                            self.fail(index, reason.into(), Retry::OnRestart);
                        }
                        unsettled => {
                            unsettled?;
                            // A later replay must end with a transaction that both connections are sent.
                            self.sql.emit_message(MARKER_PREFIX, "").await?;
                            self.entries[index].attached_by =
                                Some((self.doubtful_partitions(&table), Lsn::default()));
                        }
                    }
                }
                (Some(Some(lsn)), _) if self.checkpoint.lsn >= Some(lsn) => return Ok(true),
                (Some(None), Some(table)) => {
                    let marker = Marker::Cut.content(&self.pipeline.settings.name);
                    let lsn = self.sql.emit_message(MARKER_PREFIX, &marker).await?;
                    self.entries[index].attached_by = Some((self.doubtful_partitions(&table), lsn));
                }
                _ => {}
            }
        }
        Ok(false)
    }
}
