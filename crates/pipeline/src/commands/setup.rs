//! `init` and `teardown`.

use serde::Serialize;
use uuid::Uuid;
use waldelta_model::{ColumnDef, TableName, quote_identifier};
use waldelta_wal_reader::{Catalog, Coverage, Delegation, Operations, Publications, SourceError};

use crate::{Error, Pipeline, Settings};
use waldelta_replication::Attempt;
use waldelta_replication::selection::advice;
use waldelta_replication::selection::{SelectedTable, Selector, describe_selected};

/// The selected tables, each with why it cannot be replicated, if so.
pub async fn list_tables(settings: &Settings) -> Result<Vec<(TableName, Option<String>)>, Error> {
    let sql = settings.source.primary().await?.sql().await?;
    let tables = describe_selected(settings, Catalog::new(&sql, &settings.publications())).await?;
    let listed = |table: SelectedTable| {
        (table.wanted.name, table.table.err().map(|problem| problem.reason().to_owned()))
    };
    Ok(tables.into_iter().map(listed).collect())
}

/// Whether a selected table has a column that the `numeric` option would keep from being a string.
pub async fn has_numbers_as_text(settings: &Settings) -> Result<bool, Error> {
    let (sql, publications) =
        (settings.source.primary().await?.sql().await?, settings.publications());
    let catalog = Catalog { is_planning: true, ..Catalog::new(&sql, &publications) };
    let has_one = |SelectedTable { wanted, table, .. }: &SelectedTable| {
        let mut columns = table
            .iter()
            .flat_map(|it| advice::numbers_as_text(&it.definition, &wanted.options.shaping));
        columns.any(ColumnDef::is_numeric_without_precision)
    };
    Ok(describe_selected(settings, catalog).await?.iter().any(has_one))
}

/// The script for an administrator.
pub async fn setup_script(settings: &Settings, role: Option<&str>) -> Result<String, Error> {
    script(settings, role, Some(Selector::new(&settings.selection).coverage())).await
}

/// As [`setup_script`], without the function that publishes later tables.
pub async fn setup_script_for_existing_tables(
    settings: &Settings,
    role: Option<&str>,
) -> Result<String, Error> {
    script(settings, role, None).await
}

async fn script(
    settings: &Settings,
    role: Option<&str>,
    later: Option<Coverage>,
) -> Result<String, Error> {
    let (sql, publications) =
        (settings.source.primary().await?.sql().await?, settings.publications());
    let (mut fit, mut notes) = (Vec::new(), String::new());
    for SelectedTable { wanted, table, .. } in describe_selected(
        settings,
        Catalog { is_planning: true, ..Catalog::new(&sql, &publications) },
    )
    .await?
    {
        match table {
            Ok(table) => fit.push((Operations::of(wanted.options.shaping.mode), table)),
            Err(problem) => {
                notes += &format!(
                    "\n-- {}",
                    format!("{} is left out: {}", wanted.name, problem.reason())
                        .replace(char::is_control, " ")
                )
            }
        }
    }
    let role = Publications::role_to_set_up(&sql, role).await?;
    let mut parts = vec![publications.script(&sql, Some(role), &fit).await?];
    if publications.is_own {
        parts.push(Delegation(&publications).script(role, later.as_ref()));
    }
    Ok(format!("{}\n{notes}", parts.join("\n\n")))
}

/// What the pipeline has in the source.
#[derive(Debug, Serialize)]
pub struct Teardown {
    pub slot: Option<String>,
    pub publications: Vec<String>,
}

impl Pipeline {
    /// Refuses what belongs to somebody else, or is in use.
    pub async fn plan_teardown(&self) -> Result<Teardown, Error> {
        let (sql, name) = (self.context.connect().await?, &self.context.settings.name);
        let (slot, checkpoint) = (
            sql.slot(name).await?,
            self.context.state.load().await?.map(|(_, checkpoint)| checkpoint),
        );
        let id = checkpoint.as_ref().map_or_else(Uuid::new_v4, |checkpoint| checkpoint.pipeline);
        Attempt::new(&self.context, &sql, 0)
            .await?
            .check_ownership(slot.as_ref(), checkpoint.as_ref(), id)
            .await?;
        if slot.as_ref().is_some_and(|slot| slot.active) {
            return Err(Error::StillRunning);
        }
        let publications =
            self.context.settings.publications().existing(&sql, &id.to_string()).await?;
        // Without a publication of our own, only its position shows that a slot is ours.
        let limit = checkpoint.and_then(|checkpoint| checkpoint.slot_limit());
        if publications.is_empty()
            && slot
                .as_ref()
                .and_then(|slot| slot.confirmed)
                .zip(limit)
                .is_some_and(|(slot, lake)| slot > lake)
        {
            return Err(Error::ForeignSlot {
                name: name.clone(),
                owner: "another lake or program".into(),
            });
        }
        Ok(Teardown { slot: slot.map(|_| name.clone()), publications })
    }

    /// The slot goes first: that fails if a service has started meanwhile.
    pub async fn teardown(&self, plan: &Teardown) -> Result<(), Error> {
        let sql = self.context.connect().await?;
        if let Some(slot) = &plan.slot {
            sql.drop_slot(slot).await.map_err(|error| match error {
                SourceError::SlotInUse => Error::StillRunning,
                other => other.into(),
            })?;
        }
        for name in &plan.publications {
            sql.run(&format!("DROP PUBLICATION IF EXISTS {}", quote_identifier(name))).await?;
        }
        Ok(())
    }
}
