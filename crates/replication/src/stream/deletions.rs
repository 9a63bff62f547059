//! Deletes the folders of dropped tables for `forget`, beside the loop.
//!
//! Such a table may be created again at any time, so no copy of it starts meanwhile. A deletion ends with its
//! session, after which another process may be the writer. The next session takes the request up again.

use std::collections::BTreeMap;

use tokio::task::JoinSet;
use uuid::Uuid;
use waldelta_storage::Folder;

use crate::tables::{TableId, Tables};

#[derive(Default)]
pub(super) struct Deletions {
    /// Each says whether all of its table's files are gone.
    running: JoinSet<(TableId, bool)>,
    /// The requests that wait for each.
    requests: BTreeMap<TableId, Vec<Uuid>>,
    served: Vec<Uuid>,
}

impl Deletions {
    /// The checkpoint must say that the table's rows are given up, in case only some of them get deleted.
    pub(super) fn start(&mut self, request: Uuid, table: TableId, folder: Folder) {
        if !self.has(table) {
            self.running.spawn(async move {
                let deleted = folder.delete_all().await.inspect_err(|error| {
                    tracing::warn!(folder = folder.location(), reason = %error, "cannot delete a table")
                });
                (table, deleted.is_ok())
            });
        }
        self.requests.entry(table).or_default().push(request);
    }

    pub(super) fn has(&self, table: TableId) -> bool {
        self.requests.contains_key(&table)
    }

    /// None if none is running. Safe to cancel.
    pub(super) async fn next(&mut self) -> Option<(TableId, bool)> {
        self.running.join_next().await?.ok()
    }

    pub(super) fn note_ended(&mut self, (table, is_gone): (TableId, bool), tables: &mut Tables) {
        if is_gone {
            tables.update(table, |table| table.contents = Default::default());
        }
        self.served.extend(self.requests.remove(&table).unwrap_or_default());
    }

    /// The requests whose deletions have ended.
    pub(super) fn take_served(&mut self) -> Vec<Uuid> {
        std::mem::take(&mut self.served)
    }
}
