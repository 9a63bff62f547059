//! What is known of a target's Delta table.

use waldelta_model::{Stamp, TableName};
use waldelta_state::{Lapse, TargetRecord};
use waldelta_writer::Head;

use crate::runtime::now_millis;

const MOST_LAPSES: usize = 20;
const PASSED_OVER: &str =
    "a part of the table was copied, since the stream had not shown all its changes";

/// [`TargetRecord`] and [`waldelta_state::Retained`] say what each field is.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) version: Option<u64>,
    pub(crate) rows: Option<u64>,
    pub(crate) rescued_values: Option<u64>,
    pub(crate) late_rows: Option<u64>,
    pub(crate) vacuum_due: Option<u64>,
    pub(crate) keep_ms: Option<u64>,
    pub(crate) expiry_due: u64,
    pub(super) lapses: Vec<Lapse>,
    pub(super) earlier_lapses: u64,
}

impl Contents {
    pub(crate) fn stored(record: &TargetRecord) -> Self {
        let retained = &record.retained;
        Self {
            version: record.version,
            rows: record.rows,
            rescued_values: record.rescued_values,
            late_rows: retained.late_rows,
            vacuum_due: record.vacuum_due,
            keep_ms: retained.keep_ms,
            expiry_due: retained.expiry_due,
            lapses: retained.lapses.clone(),
            earlier_lapses: retained.earlier_lapses,
        }
    }

    pub(crate) fn note_commit(&mut self, head: Head, retention_ms: u64) {
        if self.version < Some(head.version) {
            (self.version, self.rows) = (Some(head.version), Some(head.rows));
            self.late_rows = head.late_rows;
            self.rescued_values = Some(head.rescued_values).filter(|&count| count > 0);
            self.vacuum_due.get_or_insert(now_millis().saturating_add(retention_ms));
        }
    }

    /// A copy replaces all the rows, so what was said of the earlier ones no longer holds.
    pub(crate) fn start_afresh(&mut self, keep_ms: Option<u64>) {
        (self.keep_ms, self.expiry_due, self.late_rows) = (keep_ms, 0, None);
        (self.lapses, self.earlier_lapses) = (Vec::new(), 0);
    }

    pub(crate) fn note_lapse(&mut self, table: &TableName, lapse: Lapse) {
        if self
            .lapses
            .iter()
            .all(|known| (known.until, &known.reason) != (lapse.until, &lapse.reason))
        {
            tracing::warn!(table = table.to_string(), reason = lapse.reason, until = %lapse.until, "changes may have gone unrecorded");
            self.lapses.push(lapse);
            let surplus = self.lapses.len().saturating_sub(MOST_LAPSES);
            self.earlier_lapses += self.lapses.drain(..surplus).len() as u64;
        }
    }

    /// The changes of a new part are passed over from now until its copy.
    pub(crate) fn note_passed_over(&mut self, table: &TableName, Stamp { lsn, time }: Stamp) {
        self.note_lapse(table, Lapse { until: lsn, time, reason: PASSED_OVER.into() });
    }

    /// The copy of that part is of this snapshot.
    pub(crate) fn end_passing_over(&mut self, snapshot: Stamp) {
        if let Some(lapse) = self.lapses.iter_mut().rfind(|it| it.reason == PASSED_OVER) {
            (lapse.until, lapse.time) = (snapshot.lsn, snapshot.time);
        }
    }

    /// A longer `keep` discards nothing. A shorter one waits for an operator.
    pub(crate) fn adopt_keep(&mut self, table: &TableName, wanted: Option<u64>) {
        if wanted.unwrap_or(u64::MAX) >= self.keep_ms.unwrap_or(u64::MAX) {
            self.keep_ms = wanted;
        } else if self.version.is_some() {
            tracing::warn!(
                table = table.to_string(),
                "the new `keep` would discard history. It takes effect after `waldelta maintain --discard-history`"
            );
        }
    }

    pub(crate) fn is_vacuum_due(&self, now: u64) -> bool {
        self.vacuum_due.is_some_and(|due| due <= now)
    }

    pub(crate) fn is_expiry_due(&self, now: u64) -> bool {
        self.keep_ms.is_some() && self.expiry_due <= now
    }
}
