//! What the next run would do about one target, and at what cost. This does no I/O.

use serde::Serialize;
use waldelta_model::OnSchemaChange;
use waldelta_replication::fingerprint::{Verdict, compare, was_streamed};
use waldelta_replication::selection::Wanted;
use waldelta_replication::{Follower, Plan, Settings, hidden_columns};
use waldelta_replication::{stopped_by_schema_change, would_discard_partitions};
use waldelta_state::{Covered, Retry, Status, TargetRecord};
use waldelta_wal_reader::Table;
use waldelta_writer::WriterError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cost {
    /// No row of the source is read, and the lake's files stay.
    Nothing,
    /// The lake's files are written again, and no row of the source is read.
    Rewrite,
    /// Some partitions, or some of the tables that are merged, are read from the source.
    PartialCopy,
    Copy,
}

/// A change's cost and its reason, or None if nothing is pending. The error says why the target would fail.
pub(super) type Step = Result<Option<(Cost, String)>, String>;

pub(super) fn copy(reason: impl Into<String>) -> Step {
    Ok(Some((Cost::Copy, reason.into())))
}

fn cost_of(Plan { columns, leaving, kept, unread }: Plan) -> Option<(Cost, String)> {
    let cost = match columns.rewrites {
        _ if !unread.is_empty() => Cost::PartialCopy,
        true => Cost::Rewrite,
        false => Cost::Nothing,
    };
    let mut reasons = columns.reasons;
    let left = leaving.len() + kept.len();
    reasons.extend((left > 0).then(|| format!("{left} of its parts left")));
    reasons.extend(
        (!unread.is_empty()).then(|| format!("{} of its parts came or changed", unread.len())),
    );
    (!reasons.is_empty()).then(|| (cost, reasons.join(", ")))
}

/// A target that has been written, and its table as the catalog now shows it.
pub(super) struct Pending<'a> {
    pub(super) settings: &'a Settings,
    /// The source's major version.
    pub(super) version: u32,
    pub(super) record: &'a TargetRecord,
    pub(super) wanted: &'a Wanted,
    pub(super) table: &'a Table,
}

impl Pending<'_> {
    fn copy_or_stop(&self, altered: String) -> Step {
        match self.wanted.options.on_schema_change {
            OnSchemaChange::Rebuild => copy(altered),
            OnSchemaChange::Stop => Err(stopped_by_schema_change(&altered)),
        }
    }

    /// For a target that takes no migration.
    fn without_migration(&self, covered: &Covered) -> Step {
        let altered =
            match compare(&covered.definition, &self.table.definition, covered.shaping.mode) {
                Verdict::Unpublished => return copy("it was out of the publication for a while"),
                Verdict::Altered(reason) => reason,
                Verdict::InPlace { removed, .. }
                    if !removed.is_empty() && !self.wanted.options.keeps_partitions() =>
                {
                    "a partition was dropped or detached".into()
                }
                Verdict::InPlace { .. } if !was_streamed(&covered.definition, self.table) => {
                    "a partition that may hold rows was attached".into()
                }
                Verdict::InPlace { .. } => return Ok(None),
            };
        self.copy_or_stop(altered)
    }

    fn change_since(&self, covered: &Covered) -> Step {
        let Self { record, table, version, wanted: Wanted { options, .. }, .. } = *self;
        if !covered.shaping.is_same_for(&options.shaping, &covered.definition) {
            return copy("its options changed");
        }
        let otherwise = self.without_migration(covered)?;
        if record.retained.hold.is_some() || *covered.definition == table.definition {
            return Ok(otherwise);
        }
        let has_kept_rows = !record.kept_partitions.is_empty();
        let follower = Follower {
            definition: &covered.definition,
            options,
            parts: &record.parts,
            has_kept_rows,
            version,
        };
        let shape = self.settings.shape(&table.definition, options)?;
        match follower.plan(table, &shape, |oid| table.born_attached.contains(&oid)) {
            Ok(plan) => Ok(cost_of(plan)),
            Err(reason) => copy(reason),
        }
    }

    pub(super) fn next_step(&self) -> Step {
        let Self { record, wanted: Wanted { options, .. }, table, .. } = *self;
        hidden_columns(&table.definition, &options.shaping, record.hidden.as_ref())?;
        let mode = options.shaping.mode;
        let stored = record.last_known().map(|covered| covered.shaping.mode);
        if let Some(stored) = stored.filter(|&stored| stored.retains() && stored != mode) {
            return Err(WriterError::WouldDiscard { stored: stored.name(), wanted: mode.name() }
                .to_string());
        }
        let step = match (&record.status, &record.retained.hold) {
            (Status::Ignored, _) => Ok(None),
            (Status::Failed { reason, retry: Retry::Never | Retry::WithMissingRows }, _) => {
                Err(reason.clone())
            }
            (Status::Failed { reason, retry: Retry::WhenRebuildsAreAllowed }, _)
                if options.on_schema_change == OnSchemaChange::Stop =>
            {
                Err(reason.clone())
            }
            _ if options.paused => Ok(None),
            (Status::Streaming(covered), _) => self.change_since(covered),
            (_, Some(hold)) if !hold.needs_copy => self.change_since(&hold.covered),
            (Status::Copying { reason }, _) => copy(reason),
            (Status::Failed { .. } | Status::Skipped { .. }, _) => {
                match record
                    .last_covered
                    .as_ref()
                    .map(|last| compare(last, &table.definition, mode))
                {
                    Some(Verdict::Altered(reason)) => self.copy_or_stop(reason),
                    _ => copy("it has been skipped or has failed"),
                }
            }
        };
        match step? {
            Some((Cost::Copy, reason)) if !mode.retains() && !record.kept_partitions.is_empty() => {
                Err(would_discard_partitions(&reason))
            }
            step => Ok(step),
        }
    }
}
