//! Opens a table, either to go on from its position or to rebuild it.

use std::collections::BTreeMap;
use std::sync::Arc;

use waldelta_model::TableSchema;

use super::{Head, Rebuild, TableWriter};
use crate::changes::Counts;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::Files;
use crate::log::{self, Commit, Position, Snapshot, TableProperties};
use crate::modes::{LookupCache, Sequence};
use crate::rows::TextFormat;
use crate::schema::{ReshapePlan, Reshaping, with_stored};
use crate::threads::block_on;

fn altered(reason: &str) -> WriterError {
    WriterError::Altered { reason: reason.to_owned() }
}

impl TableWriter {
    fn new(
        destination: &Destination,
        schema: Arc<TableSchema>,
        snapshot: Option<Snapshot>,
    ) -> Result<Self, WriterError> {
        let (stored, properties, position, committed) = match snapshot {
            Some(Snapshot { version, definition, position, properties, files }) => {
                (files, properties, position, Some((version, definition)))
            }
            None => Default::default(),
        };
        block_on(log::folder(destination).make_durable())?;
        // The table may have been made anew since our last commits, which then had other bytes.
        block_on(log::folder(destination).forget_writes());
        let files = Files::new(destination, stored)?;
        let (rows, late_rows) =
            (files.rows(), schema.window.as_ref().map(|_| properties.late_rows));
        let committed = committed.map(|(version, definition)| {
            let position = position.lsn().unwrap_or_default();
            let rescued_values = properties.rescued_values;
            (Head { version, position, rows, late_rows, rescued_values }, definition)
        });
        Ok(Self {
            destination: destination.clone(),
            schema,
            files,
            properties,
            lookups: LookupCache::default(),
            sequence: Sequence::default(),
            reformed: Vec::new(),
            counts: Counts::default(),
            checkpointed: log::last_checkpoint(destination)?,
            has_rescued: committed.as_ref().is_some_and(|(_, table)| table.has_rescued()),
            committed,
            position,
            columns_changed: false,
            has_migrated_rows: false,
            upsert: false,
            rebuild: None,
            has_staged: false,
            sent_rows: None,
            waiting_compaction: None,
            abandoned: false,
            own_properties: BTreeMap::new(),
        })
    }

    /// Opens a table that was right at `known_version`, to go on from its position. Later commits
    /// may be our own or another engine's compaction.
    pub fn resume(
        destination: &Destination,
        schema: Arc<TableSchema>,
        known_version: u64,
    ) -> Result<Self, WriterError> {
        Self::fitting(destination, schema, Self::load_since(destination, known_version)?)
    }

    /// As [`TableWriter::resume`], and also for a table that a migration has given other columns since. The
    /// flag then is true, and a migration must be staged before anything else.
    pub fn resume_migrated(
        destination: &Destination,
        schema: Arc<TableSchema>,
        known_version: u64,
    ) -> Result<(Self, bool), WriterError> {
        let snapshot = Self::load_since(destination, known_version)?;
        let definition = &snapshot.definition;
        if definition.columns_short_of(&schema) == Some(0) || !definition.is_laid_out_as(&schema) {
            return Ok((Self::fitting(destination, schema, snapshot)?, false));
        }
        let mut columns = definition.columns()?;
        columns.retain(|stored| schema.derived_columns().all(|it| it.name != stored.name));
        for stored in columns.iter_mut().filter(|stored| stored.origin.is_none()) {
            stored.origin =
                schema.columns.iter().find(|it| it.name == stored.name).and_then(|it| it.origin);
        }
        let stored = TableSchema { columns, ..(*schema).clone() }.into();
        Ok((Self { has_staged: true, ..Self::new(destination, stored, Some(snapshot))? }, true))
    }

    /// Refuses a table that has changed since `known_version` otherwise than by us.
    fn load_since(destination: &Destination, known_version: u64) -> Result<Snapshot, WriterError> {
        let snapshot =
            Snapshot::load_own(destination)?.ok_or_else(|| altered("its log is gone"))?;
        if snapshot.version < known_version || snapshot.position.is_empty() {
            return Err(altered("commits are missing from its log"));
        }
        // Newest first, since log clean-up may have taken the oldest.
        for version in (known_version + 1..=snapshot.version).rev() {
            match block_on(Commit::read(destination, version))? {
                Some(Commit { provenance: None, changes_rows: true, operation, .. }) => {
                    return Err(WriterError::ForeignWrite { version, operation });
                }
                Some(Commit { provenance: Some(own), .. })
                    if !own.is_in_history_of(&destination.owner) =>
                {
                    return Err(altered(
                        "a writer that followed another history of the source has committed to it",
                    ));
                }
                Some(_) => {}
                None => break,
            }
        }
        Ok(snapshot)
    }

    fn fitting(
        destination: &Destination,
        schema: Arc<TableSchema>,
        snapshot: Snapshot,
    ) -> Result<Self, WriterError> {
        let short = snapshot.definition.columns_short_of(&schema);
        let short = short.ok_or_else(|| altered("its columns are not the source's"))?;
        let schema = match schema.mode.retains() {
            true => with_stored(
                &schema,
                &snapshot.definition.own_columns()?,
                !snapshot.files.is_empty(),
            )?,
            false => schema,
        };
        Ok(Self { columns_changed: short > 0, ..Self::new(destination, schema, Some(snapshot))? })
    }

    /// Opens or creates a table for a rebuild, whose first commit replaces the table. With `retained`
    /// the table's rows stay, in the new shape, and else they go. `source` goes into the commit,
    /// for [`crate::committed_copy`].
    pub fn open_for_copy(
        destination: &Destination,
        schema: Arc<TableSchema>,
        retained: Option<(Reshaping, TextFormat)>,
        source: String,
    ) -> Result<Self, WriterError> {
        let mut snapshot = Snapshot::load_own(destination)?;
        // A writer that slept through a gap or a failover must not put an old copy over a new one.
        for version in (0..snapshot.as_ref().map_or(0, |snapshot| snapshot.version + 1)).rev() {
            match block_on(Commit::read(destination, version))? {
                Some(Commit { provenance: None, .. }) => {}
                Some(Commit { provenance: Some(own), .. })
                    if own.lineage > destination.owner.lineage =>
                {
                    return Err(WriterError::Conflict { version });
                }
                Some(Commit { provenance: Some(own), .. })
                    if !own.is_in_history_of(&destination.owner) =>
                {
                    // A position in another history says nothing about ours.
                    if let Some(snapshot) = &mut snapshot {
                        snapshot.position = Position::default();
                    }
                    break;
                }
                _ => break,
            }
        }
        let plan = retained.zip(snapshot.as_ref()).map(|((reshaping, format), snapshot)| {
            ReshapePlan::new(destination, snapshot, &schema, reshaping).map(|plan| (plan, format))
        });
        let mut writer = Self::new(destination, schema, snapshot)?;
        writer.rebuild = Some(Rebuild { source, retains: plan.is_some(), hidden: None });
        if let Some((plan, format)) = plan.transpose()? {
            if let Some(rescued) = plan.apply(destination, &mut writer.files, format)? {
                writer.has_rescued = false;
                writer.properties.rescued_values += rescued;
            }
            (writer.schema, writer.reformed) = (plan.schema, plan.reformed);
            writer.properties.reshape(&writer.schema);
        } else {
            match writer.files.remove_all(&writer.schema) {
                // The old rows cannot be shown in the change feed, which must not keep them from going.
                Err(WriterError::Damaged { .. }) => writer.files.remove_where(|_| true),
                removed => removed?,
            }
            (writer.has_rescued, writer.properties) = (false, TableProperties::default());
        }
        (writer.columns_changed, writer.has_staged) = (true, true);
        Ok(writer)
    }

    /// For a rebuild under options that hide columns, so that the change feed does not repeat their text.
    /// `hidden` says of each old column, by its name in the source, whether the options hide it now. One
    /// that is not listed, and that leaves the table, is taken for hidden.
    pub fn hiding_columns(mut self, hidden: BTreeMap<String, bool>) -> Self {
        if let Some(rebuild) = &mut self.rebuild {
            rebuild.hidden = Some(hidden);
        }
        self
    }
}
