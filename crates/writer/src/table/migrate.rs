//! Stages a change of columns, and lets most of its work be done beside the writer.

use super::TableWriter;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::Add;
use crate::modes::LookupCache;
use crate::schema::{Migration, MigrationPlan};
use crate::threads::two_at_a_time;

/// The files that a migration will replace, as they were at one moment.
pub struct Preparation {
    destination: Destination,
    plan: MigrationPlan,
    files: Vec<Add>,
}

impl Preparation {
    /// Writes their replacements, so that staging the migration has only later files left to write. It gives
    /// up with [`WriterError::Abandoned`] once `cancelled` says so.
    pub fn run(self, cancelled: impl Fn() -> bool + Sync) -> Result<(), WriterError> {
        two_at_a_time(self.files, |add| match cancelled() {
            true => Err(WriterError::Abandoned),
            false => self.plan.prepare(&self.destination, &add),
        })
    }
}

impl TableWriter {
    /// Run the result without holding the writer.
    pub fn plan_migration(&self, migration: &Migration) -> Result<Preparation, WriterError> {
        let plan = migration.plan(&self.schema, &self.properties.stale_columns)?;
        let files = self.files.live.iter().filter(|_| plan.rewrites).map(|it| it.add.clone());
        Ok(Preparation { destination: self.destination.clone(), files: files.collect(), plan })
    }

    pub(super) fn migrate(&mut self, migration: &Migration) -> Result<(), WriterError> {
        let mut plan = migration.plan(&self.schema, &self.properties.stale_columns)?;
        // `_rescued` would go on showing what a dropped column held.
        plan.rewrites |= !plan.left.is_empty() && (self.has_rescued || self.files.have_rescued);
        if plan.rewrites {
            self.properties.rescued_values += plan.rewrite(&self.destination, &mut self.files)?;
            self.properties.stale_columns.clear();
            self.has_migrated_rows = true;
        } else {
            self.properties.stale_columns.append(&mut plan.left);
        }
        self.schema = plan.schema().clone();
        if self.files.live.is_empty() {
            self.forget_earlier_forms();
        }
        (self.lookups, self.sent_rows, self.columns_changed) = (LookupCache::default(), None, true);
        Ok(())
    }
}
