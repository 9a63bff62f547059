//! Takes runs of changes into the table's next commit.

use std::sync::Arc;

use super::TableWriter;
use crate::changes::ArrowChanges;
use crate::error::WriterError;
use crate::modes::Stager;
use crate::schema::with_stored;

impl TableWriter {
    /// Writes the changes' rows to files, and marks the rows that they end. Readers see nothing of that
    /// before the next commit.
    ///
    /// The source's columns in `changes` are the table's, or the first of them, or those and more.
    pub fn stage_arrow(&mut self, changes: ArrowChanges) -> Result<(), WriterError> {
        self.stage_built(|| Ok(changes))
    }

    /// For a table that has no rows.
    pub(super) fn forget_earlier_forms(&mut self) {
        for column in &mut Arc::make_mut(&mut self.schema).columns {
            column.earlier_forms.clear();
        }
    }

    /// Stages what `build` returns. If that fails, changes are lost, so the writer refuses further work.
    pub(crate) fn stage_built(
        &mut self,
        build: impl FnOnce() -> Result<ArrowChanges, WriterError>,
    ) -> Result<(), WriterError> {
        self.attempt(|writer| {
            writer.has_staged = true;
            let changes = build()?;
            let outline = &changes.outline;
            if let Some(migration) = &outline.migration {
                writer.migrate(migration)?;
            }
            writer.counts += outline.counts;
            // A rebuild that retains rows copies rows that have been counted already.
            if outline.copy.is_none() || writer.rebuild.as_ref().is_none_or(|it| !it.retains) {
                writer.properties.rescued_values += outline.counts.rescued_values;
            }
            if outline.schema.source_columns().len() > writer.schema.source_columns().len() {
                writer.schema = with_stored(
                    &outline.schema,
                    &writer.schema.columns,
                    !writer.files.live.is_empty(),
                )?;
                writer.columns_changed = true;
            }
            if outline.copy.is_some() && writer.files.live.is_empty() {
                writer.forget_earlier_forms();
            }
            let has_rescued = writer.has_rescued || writer.files.have_rescued;
            // The time of a part's copy is among the table's properties.
            writer.columns_changed |= outline.part.is_some() && !writer.schema.is_plain();
            let Self {
                destination,
                schema,
                files,
                properties,
                lookups,
                sequence,
                reformed,
                upsert,
                ..
            } = writer;
            let mut stager = Stager {
                destination,
                stored: schema,
                files,
                properties,
                lookups,
                sequence,
                reformed,
                upsert: *upsert,
                has_rescued,
            };
            writer.sent_rows = stager.stage(changes)?;
            Ok(())
        })
    }
}
