//! How far one target's commits have come, counted in batches.
//!
//! Tables commit at their own pace, so a batch can close while some table is still busy with an earlier
//! one. That table then *owes* the batch, and its next commit pays for all that it owes. The checkpoint
//! passes no batch that is owed. A cut takes, of each table, the version that was right at one batch.

use std::collections::VecDeque;

use waldelta_model::Lsn;

/// Counts the batches of one connection, from 1.
pub(crate) type BatchNumber = u64;

/// One commit that is due or under way.
#[derive(Clone, Copy, Debug)]
struct Debt {
    /// The first batch whose changes it has.
    batch: BatchNumber,
    /// Where that batch starts.
    from: Lsn,
}

/// The batches at whose ends a Delta version was the source's table.
#[derive(Clone, Copy, Debug)]
struct Span {
    version: u64,
    /// A copy, or a commit from before a crash, can be ahead of the stream.
    position: Lsn,
    first: BatchNumber,
    /// The first batch that changed the table again, once its commit has replaced this version.
    until: Option<BatchNumber>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    /// Oldest first.
    under_way: VecDeque<Debt>,
    /// For the changes of closed batches that no commit has taken yet.
    due: Option<Debt>,
    /// Oldest first.
    spans: VecDeque<Span>,
}

impl Progress {
    /// Of a table that has all closed batches in this version.
    pub(crate) fn at(version: u64, position: Lsn) -> Self {
        let span = Span { version, position, first: 0, until: None };
        Self { spans: [span].into(), ..Self::default() }
    }

    /// A batch that starts at `from` has closed, with changes for the table.
    pub(crate) fn owe(&mut self, batch: BatchNumber, from: Lsn) {
        self.due.get_or_insert(Debt { batch, from });
    }

    /// A commit takes all that is due. Returns where its changes start.
    pub(crate) fn start_commit(&mut self) -> Option<Lsn> {
        let debt = self.due.take()?;
        self.under_way.push_back(debt);
        Some(debt.from)
    }

    /// The oldest commit under way, which was started for `batch`, has ended well. No cut will ask for a
    /// batch before `horizon`.
    pub(crate) fn committed(
        &mut self,
        batch: BatchNumber,
        version: u64,
        position: Lsn,
        horizon: BatchNumber,
    ) {
        let paid = self.under_way.pop_front();
        if let Some(replaced) = self.spans.back_mut() {
            replaced.until = Some(paid.map_or(0, |debt| debt.batch));
        }
        self.spans.retain(|span| span.until > Some(horizon));
        self.spans.push_back(Span { version, position, first: batch, until: None });
    }

    /// Maintenance has given the rows of the newest commit another version.
    pub(crate) fn renumber(&mut self, version: u64) {
        if let Some(span) = self.spans.back_mut() {
            span.version = span.version.max(version);
        }
    }

    /// DDL has changed the table at a moment that the stream does not show, so no version so far is
    /// known to be right at any batch.
    pub(crate) fn forget_versions(&mut self) {
        self.spans.clear();
    }

    pub(crate) fn oldest_debt(&self) -> Option<BatchNumber> {
        self.under_way.front().or(self.due.as_ref()).map(|debt| debt.batch)
    }

    pub(crate) fn has_due_commit(&self) -> bool {
        self.due.is_some()
    }

    /// The version that is the source's table at the end of a closed batch, if there is one.
    pub(crate) fn version_at(&self, batch: BatchNumber, end: Lsn) -> Option<u64> {
        let is_right = |span: &&Span| {
            let is_current = span.until.or(self.oldest_debt()).is_none_or(|until| batch < until);
            span.first <= batch && is_current && span.position <= end
        };
        self.spans.iter().rfind(is_right).map(|span| span.version)
    }
}
