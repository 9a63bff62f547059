//! What a purge or an erasure has reached, and what it has not.

use serde::Serialize;
use waldelta_model::Target;
use waldelta_state::Unwritten;

use super::inventory::{Inventory, MOST_FOLDERS};
use crate::{Error, Maintained};

#[derive(Debug, Serialize)]
pub struct Unreached {
    /// Its folder in the lake.
    pub target: String,
    /// Whether this pipeline wrote it.
    pub is_own: bool,
    /// With the way to reach it.
    pub reason: String,
}

/// Rows with the erased value that stay, since the source has them too.
#[derive(Debug, Serialize)]
pub struct StillHeld {
    pub target: Target,
    pub rows: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct MaintenanceReport {
    pub tables: Vec<Maintained>,
    pub unreached: Vec<Unreached>,
    pub still_held: Vec<StillHeld>,
    /// The tables that an erasure has left alone, since they have no such column.
    pub without_column: Vec<String>,
    /// The first fault. Its table is among the unreached.
    #[serde(skip)]
    pub failure: Option<Error>,
    /// Whether some table has the column to erase by.
    #[serde(skip)]
    pub(crate) knows_column: bool,
}

impl MaintenanceReport {
    pub(crate) fn add(&mut self, table: Maintained) {
        self.unreached.retain(|it| it.target != table.target.as_str());
        self.tables.push(table);
    }

    pub(crate) fn miss(&mut self, target: &Target, reason: impl ToString) {
        self.unreached.retain(|it| it.target != target.as_str());
        self.unreached.push(Unreached {
            target: target.to_string(),
            is_own: true,
            reason: reason.to_string(),
        });
    }

    pub(crate) fn fail(&mut self, target: &Target, reason: &str, may_pass: bool) {
        self.miss(target, reason);
        let (table, reason) = (target.to_string(), reason.to_owned());
        self.failure.get_or_insert(match may_pass {
            true => Error::Stalled { table, reason },
            false => Error::TablesFailed(vec![(table, reason)]),
        });
    }

    /// Starts a report on the whole lake. Each table counts as unreached until it is added.
    pub(super) async fn of_lake(
        inventory: &Inventory<'_>,
        column: Option<&str>,
        purges_all: bool,
    ) -> Result<Self, Error> {
        let (mut report, strays) = (Self::default(), inventory.strays().await?);
        for (target, _) in inventory.others.iter().filter(|(_, is_stored)| **is_stored) {
            report.miss(target, "this configuration or shard does not have it. Run the command with the one that does");
        }
        let foreign =
            |target, reason: &str| Unreached { target, is_own: false, reason: reason.into() };
        for folder in strays.folders {
            let table = match Target::try_from(folder.clone()) {
                Ok(target) => {
                    inventory.open(&target).await.ok().flatten().map(|table| (target, table))
                }
                Err(_) => None,
            };
            let Some((target, table)) = table else {
                let reason = "it has an unfinished copy, or a table that waldelta cannot read. Delete it if nothing writes it";
                report.unreached.push(foreign(folder, reason));
                continue;
            };
            let has = |column| {
                table.columns().map_or(true, |all| all.iter().any(|it| it.stands_for(column)))
            };
            report.knows_column |= column.is_some_and(has);
            match (inventory.is_own(&table), table.pipeline()) {
                // One of our own may have the value in a rejected record, or in `_rescued`.
                (false, _) if !purges_all && !column.is_some_and(has) => {
                    report.without_column.push(folder)
                }
                (true, _) => report.miss(
                    &target,
                    format!("it is no longer written. {}", Unwritten::advice(&target)),
                ),
                (false, Some(_)) => report.unreached.push(foreign(
                    folder,
                    "another pipeline wrote it. Run the command with that one's configuration too",
                )),
                (false, None) => report
                    .unreached
                    .push(foreign(folder, "waldelta did not write it. Use the engine that did")),
            }
        }
        if strays.is_cut_short {
            let reason = format!(
                "the search for other tables ended after {MOST_FOLDERS} folders. Look through the rest yourself"
            );
            report.unreached.push(foreign(".".into(), &reason));
        }
        Ok(report)
    }
}
