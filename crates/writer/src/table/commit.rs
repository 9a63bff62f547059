//! Makes all that is staged visible, together with the position, as the table's next version.

use waldelta_model::{Lsn, LsnRange};

use super::{Head, TableWriter};
use crate::error::WriterError;
use crate::feed::Feed;
use crate::files::StagedFile;
use crate::log::{
    self, Action, CommitInfo, CommitKind, Definition, FeedState, Position, Provenance,
};
use crate::threads::block_on;

impl TableWriter {
    /// Commits what is staged, as the table at `position`. No offset may go back. An input that is left
    /// out keeps its offset, except that a rebuild forgets it.
    ///
    /// It commits even if the changes cancelled out: an earlier attempt at part of them may still
    /// be on its way to the store, and must find its version taken.
    pub fn commit_at(&mut self, position: &Position) -> Result<Head, WriterError> {
        self.commit_staged(Lsn::default(), position)
    }

    /// As [`TableWriter::commit_at`] for the LSN `range.to`. The commit also records where the range began.
    pub fn commit(&mut self, range: LsnRange) -> Result<Head, WriterError> {
        self.commit_staged(range.from, &range.to.into())
    }

    fn commit_staged(&mut self, from: Lsn, to: &Position) -> Result<Head, WriterError> {
        let head = self.attempt(|writer| {
            if let Some(reason) = writer.position.step_back_to(to) {
                return Err(WriterError::Altered { reason });
            }
            let lsn = writer.position.lsn().unwrap_or_default();
            if writer.rebuild.is_some() {
                let from = lsn.min(to.lsn().unwrap_or_default());
                return writer.write_commit(CommitKind::Copy, from, to.clone());
            }
            writer.write_commit(CommitKind::Batch, from.max(lsn), writer.position.advanced_to(to))
        })?;
        match self.waiting_compaction.take() {
            Some(compacted) => Ok(self.finish_compaction(compacted)?.unwrap_or(head)),
            None => Ok(head),
        }
    }

    /// Commits without moving the position.
    pub(super) fn commit_in_place(&mut self, kind: CommitKind) -> Result<Head, WriterError> {
        self.write_commit(kind, self.position.lsn().unwrap_or_default(), self.position.clone())
    }

    fn write_commit(
        &mut self,
        kind: CommitKind,
        from: Lsn,
        position: Position,
    ) -> Result<Head, WriterError> {
        // A table without any `txn` action could not be told from one of another epoch.
        let position = if position.is_empty() { Lsn::default().into() } else { position };
        let to = position.lsn().unwrap_or_default();
        let (change_files, feed) = self.finish_files(kind)?;
        if let Some(file) =
            self.files.live.iter().find(|it| it.is_staged() && it.is_mixed(&self.schema))
        {
            return Err(WriterError::damaged(format!("{} has no partition values", file.add.path)));
        }
        if (self.files.have_rescued || change_files.iter().any(|file| file.has_rescued))
            && !self.has_rescued
        {
            (self.has_rescued, self.columns_changed) = (true, true);
        }
        let (files, _reservations) = self.files.settle(kind != CommitKind::Compact)?;
        let version = self.head().map_or(0, |head| head.version + 1);
        let late_rows = self.schema.window.as_ref().map(|_| self.properties.late_rows);
        if !self.has_rescued {
            self.properties.rescued_values = 0;
        }
        let (rows, rescued_values) = (self.files.rows(), self.properties.rescued_values);
        let head = Head { version, position: to, rows, late_rows, rescued_values };
        let lineage = self.destination.owner.lineage;
        let source = self.rebuild.take().map(|rebuild| rebuild.source);
        let migrated = std::mem::take(&mut self.has_migrated_rows);
        let provenance = Provenance {
            kind,
            lineage,
            from,
            to,
            rows,
            late_rows,
            rescued_values,
            source,
            migrated,
        };
        let mut actions = vec![Action::CommitInfo(CommitInfo::new(provenance))];

        let before = self.committed.as_ref().map(|(_, definition)| definition);
        let mut definition = before.cloned().unwrap_or_else(|| Definition::new(&self.destination));
        if std::mem::take(&mut self.columns_changed) {
            definition = definition.with_columns(&self.schema, self.has_rescued, &self.properties);
            definition.validate()?;
        }
        definition.advertise(self.destination.owner.retention);
        definition.set_feed_state(&feed);
        definition.list_inputs(&position);
        definition.metadata.configuration.append(&mut self.own_properties);
        if before.is_none_or(|before| before.protocol != definition.protocol) {
            actions.push(Action::Protocol(definition.protocol.clone()));
        }
        if before.is_none_or(|before| before.metadata != definition.metadata) {
            actions.push(Action::MetaData(definition.metadata.clone()));
        }
        actions.extend(position.actions(&self.destination.owner));
        if late_rows.is_some() {
            actions.extend(self.properties.actions());
        }
        actions.extend(self.has_rescued.then(|| self.properties.rescued_action()));
        actions.extend(files);
        for action in actions.iter_mut().filter(|_| kind == CommitKind::Copy) {
            if let Action::Remove(remove) = action {
                remove.forget_partition_values();
            }
        }
        actions.extend(change_files.iter().map(|file| Action::Cdc(file.add.clone().into_cdc())));

        // Put-if-absent proves nothing once our own last commit is gone: clean-up frees old version
        // numbers, and somebody may have deleted the table.
        if version > 0 {
            let previous = log::commit_name(version - 1);
            if !block_on(log::folder(&self.destination).exists(&previous))? {
                return Err(WriterError::Conflict { version });
            }
        }
        log::commit(&self.destination, version, &actions)?;
        self.committed = Some((head, definition));
        self.position = position;
        self.has_staged = false;
        match feed {
            // A second commit, which changes no row, turns the feed on again for new consumers.
            FeedState::Interrupted => self.commit_in_place(CommitKind::Compact),
            _ => Ok(head),
        }
    }

    /// Writes the change feed's files for what is staged, and then rewrites what may keep no deletion vector.
    fn finish_files(
        &mut self,
        kind: CommitKind,
    ) -> Result<(Vec<StagedFile>, FeedState), WriterError> {
        let (schema, sent) = (&*self.schema, self.sent_rows.take());
        let before = self.committed.as_ref().map(|(_, before)| before);
        let (change_files, state) = match before {
            _ if !schema.layout.change_feed => (Vec::new(), FeedState::Off),
            Some(before) if kind != CommitKind::Compact => {
                let feed = Feed {
                    destination: &self.destination.remembering(),
                    schema,
                    files: &self.files,
                    is_rebuild: self.rebuild.is_some() || self.has_migrated_rows,
                    columns_changed: self.columns_changed,
                    hidden: self.rebuild.as_ref().and_then(|rebuild| rebuild.hidden.as_ref()),
                };
                feed.write(before, sent)?
            }
            Some(before) if before.has_change_feed() => (Vec::new(), before.feed_state()),
            _ => (Vec::new(), FeedState::On(Default::default())),
        };
        // Without change files, readers take each added file whole for inserted rows.
        let adds_are_changes = matches!(state, FeedState::On(_))
            && change_files.is_empty()
            && kind != CommitKind::Compact;
        self.files.rewrite(schema, |file| {
            !file.ended.is_empty()
                && (schema.layout.copy_on_write || adds_are_changes && file.is_staged())
        })?;
        Ok((change_files, state))
    }
}
