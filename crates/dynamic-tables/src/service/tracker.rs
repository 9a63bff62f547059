//! What the scheduler knows of one table, and when that table is due. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use waldelta_model::{DynamicTable, Target, TargetLag, cause_and_fix};

use super::cuts::Age;
use super::{Condition, Record, Totals};
use crate::error::{Error, Result};
use crate::refresh::{RefreshKind, Refreshed};

const SECOND: i64 = 1_000_000;

/// The versions of all tables, other than dynamic ones, that a table comes from.
pub(super) type Origins = BTreeMap<Target, u64>;

/// Times are in microseconds since 1970.
pub(super) struct Tracker {
    pub(super) record: Record,
    pub(super) totals: Totals,
    /// What its last job was to reach. None if it has had none under this definition.
    pub(super) attempted: Option<Origins>,
    /// The cut of its last job. No later job may use an older one.
    pub(super) cut: Age,
    /// How many of its jobs have not ended.
    pub(super) pending: usize,
    /// It or an ancestor does.
    pub(super) uses_time: bool,
    started: Option<i64>,
    took: i64,
    /// The faults in a row that may pass, and when the last ended.
    faults: Option<(u32, i64)>,
    /// When a change was first seen that its last job lacks.
    newer_since: Option<i64>,
    /// Since when it has been due, and its ancestors past the newest cut that has all its inputs.
    outrun_since: Option<i64>,
    /// Its own condition, while the record shows what an input keeps it from.
    unhindered: Option<Condition>,
}

impl Tracker {
    /// `stored` is the table's record from an earlier process or definition.
    pub(super) fn new(definition: &DynamicTable, stored: Option<Record>) -> Self {
        let mut record = stored.unwrap_or_else(|| Record::new(definition.clone()));
        if !record.definition.is_same_table(definition)
            || matches!(record.condition, Condition::Building { .. })
        {
            record.condition = Condition::New;
        }
        record.definition = definition.clone();
        Self {
            started: record.refreshed_at.filter(|_| record.condition == Condition::Ready),
            record,
            totals: Totals::default(),
            attempted: None,
            cut: Age::default(),
            pending: 0,
            uses_time: false,
            took: 0,
            faults: None,
            newer_since: None,
            outrun_since: None,
            unhindered: None,
        }
    }

    pub(super) fn redefine(&mut self, definition: &DynamicTable) {
        if !std::mem::replace(&mut self.record.definition, definition.clone())
            .is_same_table(definition)
        {
            (self.record.condition, self.unhindered) = (Condition::New, None);
        }
    }

    /// Whether its last job's result is as good as a new one for these inputs.
    pub(super) fn is_settled_at(&self, origins: &Origins) -> bool {
        self.attempted.as_ref() == Some(origins) && !self.uses_time && self.faults.is_none()
    }

    /// An input keeps it from being refreshed. Once that has passed, it is refreshed at once.
    pub(super) fn note_hindrance(&mut self, hindrance: Condition) {
        if self.pending == 0 {
            let own = std::mem::replace(&mut self.record.condition, hindrance);
            self.unhindered.get_or_insert(own);
            self.start_over();
        }
    }

    /// Forgets its last job, since it or an ancestor has a new definition.
    pub(super) fn start_over(&mut self) {
        (self.attempted, self.started, self.faults) = (None, None, None);
    }

    fn end_hindrance(&mut self) {
        if let Some(own) = self.unhindered.take() {
            self.record.condition = own;
        }
    }

    pub(super) fn note_inputs(&mut self, origins: &Origins, now: i64) {
        self.end_hindrance();
        // The clock may have been set back.
        self.started = self.started.map(|started| started.min(now));
        self.faults = self.faults.map(|(count, ended)| (count, ended.min(now)));
        if self.attempted.as_ref().unwrap_or(&self.record.inputs) != origins {
            self.newer_since.get_or_insert(now);
            self.record.behind_since.get_or_insert(now);
        }
    }

    /// When its next refresh should begin, if its inputs are at `origins`.
    pub(super) fn due(&self, origins: &Origins) -> Option<i64> {
        let has_changed = self.attempted.as_ref() != Some(origins);
        let lag = match self.record.definition.lag {
            _ if self.pending > 0 => return None,
            TargetLag::Within(lag) => lag.min(Duration::from_secs(1 << 32)).as_micros() as i64,
            // Until it has succeeded, it tries by itself, so that its state is known.
            TargetLag::Downstream if self.record.condition != Condition::Ready => 0,
            TargetLag::Downstream | TargetLag::Manual => return None,
        };
        if let Some((count, ended)) = self.faults {
            return Some(ended + ((SECOND / 50) << count.min(11)).min(30 * SECOND));
        }
        let period = match self.record.condition {
            _ if !has_changed && !self.uses_time => return None,
            Condition::Failed(_) => lag.min(5 * SECOND).max(self.took * 4),
            // It starts early enough to be done within the lag.
            _ => (lag / 10 * 9 - self.took).max(0),
        };
        Some(
            self.started.map_or(0, |started| {
                started + if has_changed { period } else { period.max(SECOND) }
            }),
        )
    }

    /// Call when it is due, and its ancestors are past the newest cut that it could use. Returns whether they
    /// must wait for a later one. They do so only now and then, since none may come.
    pub(super) fn note_outrun(&mut self, now: i64) -> bool {
        let waited = now - *self.outrun_since.get_or_insert(now);
        (5 * SECOND..15 * SECOND).contains(&(waited % (60 * SECOND)))
    }

    pub(super) fn note_start(&mut self, origins: Origins, cut: Option<Age>, now: i64) {
        self.end_hindrance();
        (self.attempted, self.cut) = (Some(origins), cut.unwrap_or(self.cut));
        (self.started, self.newer_since, self.outrun_since) = (Some(now), None, None);
        self.pending += 1;
        if self.record.condition == Condition::New
            || self.record.version.is_none()
                && matches!(self.record.condition, Condition::Waiting(_))
        {
            self.record.condition = Condition::Building { rows_read: 0 };
        }
    }

    /// For the job that began at `started`, and was to reach `origins`.
    pub(super) fn note_end(
        &mut self,
        result: &Result<Refreshed>,
        origins: Origins,
        started: i64,
        now: i64,
    ) {
        (self.pending, self.took) = (self.pending.saturating_sub(1), (now - started).max(0));
        let (record, totals) = (&mut self.record, &mut self.totals);
        let faults = self.faults.take().map_or(0, |(count, _)| count + 1);
        match result {
            Ok(done) => {
                (record.condition, record.version, record.rows) =
                    (Condition::Ready, Some(done.version), Some(done.rows));
                (record.inputs, record.refreshed_at, self.uses_time) =
                    (origins, Some(started), done.uses_time);
                record.behind_since =
                    if self.pending > 0 { Some(started) } else { self.newer_since };
                if let Some(report) = &done.report {
                    *if report.kind == RefreshKind::Full {
                        &mut totals.full
                    } else {
                        &mut totals.incremental
                    } += 1;
                    totals.seconds += report.seconds;
                    totals.rows_read += report.rows_read;
                    totals.rows_changed += report.rows_changed;
                    record.last_refresh = Some(report.clone());
                }
            }
            Err(error) => {
                self.faults = error.may_pass().then_some((faults, now));
                record.condition = match error {
                    // A moment's wait, as for the checkpoint after a copy, is not worth showing.
                    Error::Waiting(_) | Error::Interrupted if faults < 5 => return,
                    Error::Waiting(_) | Error::Interrupted => Condition::Waiting(error.to_string()),
                    Error::Data(cause) if cause_and_fix(cause).1.is_none() => {
                        Condition::Failed(format!(
                            "{cause}. Correct the rows of its inputs, or have its SQL allow for them"
                        ))
                    }
                    _ => Condition::Failed(error.to_string()),
                };
                totals.failed += u64::from(matches!(record.condition, Condition::Failed(_)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tracker(lag: TargetLag) -> Tracker {
        let target = "t".to_owned().try_into().unwrap();
        let (refresh, options) = Default::default();
        Tracker::new(
            &DynamicTable { name: "t".into(), target, sql: String::new(), lag, refresh, options },
            None,
        )
    }

    fn at(version: u64) -> Origins {
        [("in".to_owned().try_into().unwrap(), version)].into()
    }

    /// A job from second 100 to second 102.
    fn run(tracker: &mut Tracker, result: Result<bool>) {
        tracker.note_start(at(1), None, 100 * SECOND);
        assert_eq!(tracker.due(&at(2)), None, "one job at a time");
        let done = |uses_time| Refreshed {
            version: 0,
            rows: 0,
            origins: BTreeMap::new(),
            uses_time,
            report: None,
            files_deleted: 0,
        };
        tracker.note_end(&result.map(done), at(1), 100 * SECOND, 102 * SECOND);
    }

    #[test]
    fn a_clock_that_is_set_back_does_not_put_refreshes_off() {
        let mut tracker = tracker(TargetLag::Within(Duration::ZERO));
        run(&mut tracker, Ok(false));
        tracker.note_inputs(&at(2), 7 * SECOND);
        assert_eq!(tracker.due(&at(2)), Some(7 * SECOND));
    }

    #[test]
    fn a_table_is_due_by_its_lag_its_inputs_and_its_last_result() {
        let within = |seconds| TargetLag::Within(Duration::from_secs(seconds));
        let cases = [
            // The lag, the last result, and when it is due with the same inputs and with newer ones.
            (within(60), Ok(false), None, Some(152.0)),
            (within(0), Ok(false), None, Some(100.0)),
            (within(0), Ok(true), Some(101.0), Some(100.0)),
            (within(60), Err(Error::data("division by zero")), None, Some(108.0)),
            (within(60), Err(Error::Waiting(String::new())), Some(102.02), Some(102.02)),
            (TargetLag::Downstream, Ok(true), None, None),
            (TargetLag::Manual, Ok(true), None, None),
        ];
        for (lag, result, same, newer) in cases {
            let mut tracker = tracker(lag);
            assert_eq!(tracker.due(&at(1)), (lag != TargetLag::Manual).then_some(0), "{lag:?}");
            run(&mut tracker, result);
            assert_eq!(
                [1, 2].map(|version| tracker.due(&at(version)).map(|due| due as f64 / 1e6)),
                [same, newer],
                "{lag:?}"
            );
        }
    }
}
