//! The selected tables as the catalog now has them, and what keeps any from being replicated.

use futures::{StreamExt, stream};
use waldelta_model::{TableDef, Target};
use waldelta_state::Checkpoint;
use waldelta_wal_reader::{Catalog, Sql, Table, Unfit};
use waldelta_writer::{Destination, WriterError, check_ownership};

use super::{Found, Members, Resolved, Selector, Wanted, check_left_out_parts, describe_wanted};
use crate::context::Context;
use crate::error::Error;
use crate::runtime::blocking;
use crate::settings::Settings;

pub enum Problem {
    /// The table is passed over.
    Skipped(String),
    /// It is no use starting with this one.
    Refused(String),
    /// The table fails until this is mended.
    Blocked(String),
    Options(String),
}

impl Problem {
    pub fn reason(&self) -> &str {
        let (Self::Skipped(reason)
        | Self::Refused(reason)
        | Self::Blocked(reason)
        | Self::Options(reason)) = self;
        reason
    }
}

pub struct SelectedTable {
    pub target: Target,
    pub wanted: Wanted,
    pub table: Result<Table, Problem>,
}

fn fit(
    settings: &Settings,
    wanted: &Wanted,
    found: Found,
    stored: Option<&TableDef>,
) -> Result<Table, Problem> {
    let table = match found.map(|found| check_left_out_parts(found?, stored)) {
        None if wanted.is_named => {
            return Err(Problem::Refused(
                "it does not exist. Check its name and letter case".into(),
            ));
        }
        None => return Err(Problem::Skipped("it has just been dropped".into())),
        Some(Err(Unfit::Unsupported(reason))) if wanted.is_named => {
            return Err(Problem::Refused(reason));
        }
        Some(Err(Unfit::Unsupported(reason))) => return Err(Problem::Skipped(reason)),
        Some(Err(Unfit::Forbidden(reason))) => {
            return Err(Problem::Refused(format!("{reason} Or leave it out with `exclude`")));
        }
        Some(Err(Unfit::Blocked(reason))) => return Err(Problem::Blocked(reason)),
        Some(Ok(table)) => table,
    };
    settings.shape(&table.definition, &wanted.options).map_err(Problem::Options)?;
    let is_unknown = |name: &&String| {
        wanted.is_named && table.definition.columns.iter().all(|column| column.name != **name)
    };
    match wanted.options.shaping.types.keys().find(is_unknown) {
        Some(unknown) => Err(Problem::Options(format!(
            "`types` names the column {unknown:?}, which it does not have. Correct the option"
        ))),
        None => Ok(table),
    }
}

pub async fn resolve(selector: &Selector, catalog: Catalog<'_>) -> Result<Resolved, Error> {
    Ok(selector.resolve(&catalog.list(&selector.patterns()).await?))
}

pub async fn describe_selected(
    settings: &Settings,
    catalog: Catalog<'_>,
) -> Result<Vec<SelectedTable>, Error> {
    let resolved = resolve(&Selector::new(&settings.selection), catalog).await?;
    describe_resolved(settings, catalog, resolved, None).await
}

pub async fn describe_resolved(
    settings: &Settings,
    catalog: Catalog<'_>,
    resolved: Resolved,
    checkpoint: Option<&Checkpoint>,
) -> Result<Vec<SelectedTable>, Error> {
    let stored = |target: &Target| checkpoint?.targets.get(target)?.stored_definition();
    if let Some(conflict) = resolved.conflicts.into_iter().next() {
        return Err(Error::InvalidSelection(conflict));
    }
    let mut wanted = resolved.wanted;
    wanted.retain(|_, wanted| wanted.is_named || !wanted.name.is_own_state());
    let asked = Vec::from_iter(wanted.iter().map(|(target, wanted)| (wanted, stored(target))));
    let found = describe_wanted(catalog, &asked, &mut Members::default()).await?;
    let selected = |((target, wanted), found): ((Target, Wanted), Found)| {
        let table = fit(settings, &wanted, found, stored(&target));
        SelectedTable { target, wanted, table }
    };
    Ok(wanted.into_iter().zip(found).map(selected).collect())
}

/// Refuses options that do not fit their tables.
pub async fn check_options(context: &Context, sql: &Sql) -> Result<Vec<SelectedTable>, Error> {
    let tables =
        describe_selected(&context.settings, Catalog::new(sql, &context.settings.publications()))
            .await?;
    for SelectedTable { wanted, table, .. } in &tables {
        if let Err(Problem::Options(reason)) = table {
            return Err(Error::InvalidSelection(format!("{}: {reason}", wanted.name)));
        }
    }
    Ok(tables)
}

/// For each target, whether its folder is free or this pipeline's.
pub async fn check_folders(
    context: &Context,
    checkpoint: &Checkpoint,
    targets: Vec<Target>,
) -> Vec<Result<(), WriterError>> {
    let owner = context.owner(checkpoint);
    let check = move |target| {
        let destination = Destination::new(owner.clone(), &context.lake, &target);
        blocking(move || check_ownership(&destination))
    };
    stream::iter(targets).map(check).buffered(16).collect().await
}
