//! What a copy is asked for, and whether a target that retains rows needs the source's at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waldelta_model::{Mode, Oid, Shaping, TableDef, Target};
use waldelta_state::{ColumnRange, Consent, Covered, Hidden, Hold};
use waldelta_wal_reader::Table;
use waldelta_writer::{Destination, RebuildPlan, Reshaping};

use super::Pace;
use super::progress::Progress;
use crate::error::Error;
use crate::fingerprint::{keeps_text, was_streamed};
use crate::selection::Wanted;
use crate::transform::{Filter, Shape};

/// Tells one attempt at a copy from another, also across connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CopyId {
    pub(crate) target: Target,
    pub(crate) attempt: Uuid,
}

pub(crate) enum Scope {
    Table,
    Range(ColumnRange),
    Parts(BTreeSet<Oid>),
}

pub(crate) struct CopyRequest {
    pub(crate) id: CopyId,
    pub(crate) source: Wanted,
    /// As the loop had it when the copy was asked for.
    pub(crate) planned: Arc<Table>,
    pub(crate) hidden: Option<Hidden>,
    pub(crate) hold: Option<Hold>,
    /// The table as the lake has it, if that is known.
    pub(crate) last_covered: Option<Arc<TableDef>>,
    pub(crate) consent: Option<Consent>,
    pub(crate) scope: Scope,
    /// Set if it can go on from an earlier attempt.
    pub(crate) progress: Option<Arc<Progress>>,
    pub(crate) meter: Arc<Pace>,
    pub(crate) destination: Destination,
    pub(crate) cancelled: CancellationToken,
}

/// Whether the filter is the same, and one of its columns is not.
fn filters_on_other_columns(before: &Covered, table: &TableDef, shaping: &Shaping) -> bool {
    let Some(filter) = shaping.filter.as_ref().filter(|_| shaping.filter == before.shaping.filter)
    else {
        return false;
    };
    let mut steady = table.columns.clone();
    steady.retain(|new| {
        before.definition.columns.iter().any(|old| old.attnum == new.attnum && keeps_text(old, new))
    });
    Filter::parse(filter, &steady).is_err()
}

impl CopyRequest {
    pub(super) fn reshaping(&self, table: &TableDef, shape: &Shape) -> Reshaping {
        shape.reshaping(
            table,
            &self.source.options.shaping,
            self.hold.as_ref().map(|hold| &hold.covered),
        )
    }

    /// For a target whose rows stay: whether it needs the source's, and why changes may have gone unrecorded.
    pub(super) fn need(
        &self,
        table: &Table,
        plan: &RebuildPlan,
    ) -> Result<(bool, Option<&'static str>), Error> {
        let (lapse, may_lack_rows) = match &self.hold {
            None => (Some("the slot had not kept the table's changes"), true),
            Some(hold) if !was_streamed(&hold.covered.definition, table) => {
                (Some("the table, or a partition of it, was not published all the time"), true)
            }
            Some(hold)
                if filters_on_other_columns(
                    &hold.covered,
                    &table.definition,
                    &self.source.options.shaping,
                ) =>
            {
                (
                    Some(
                        "a column of the filter was replaced or retyped, so changes may have been misjudged",
                    ),
                    true,
                )
            }
            Some(hold) => (
                None,
                hold.may_lack_rows
                    || hold.covered.shaping.filter != self.source.options.shaping.filter,
            ),
        };
        match (plan.stored_mode, may_lack_rows) {
            (Mode::Append, false) => Ok((false, None)),
            (Mode::Append, true) if !plan.has_comparable_keys => match self.consent {
                Some(_) => Ok((
                    false,
                    lapse.or(Some("an operator had it go on without rows that it may lack")),
                )),
                None => Err(Error::AppendWithoutKey),
            },
            _ => Ok((true, lapse)),
        }
    }
}
