//! The few values that are committed with a table's rows.
//!
//! Those that only a copy changes are table properties. Those that any commit may change are `txn`
//! actions, which last through log clean-up and do not count as a change of the table's metadata.

use std::collections::{BTreeMap, BTreeSet};

use waldelta_model::{Mode, TableSchema, Window};

use super::actions::Action;

const COPIED_AT: &str = "waldelta.copied_at";
const EPOCH: &str = "waldelta.epoch";
const LSN_RESTARTS: &str = "waldelta.lsn_restarts";
const BASIS: &str = "waldelta.basis";
const KEYED_SINCE: &str = "waldelta.keyed_since";
const STALE_COLUMNS: &str = "waldelta.stale_columns";
pub(super) const WATERMARK: &str = "waldelta.watermark";
pub(super) const LATE_ROWS: &str = "waldelta.late_rows";
pub(super) const RESCUED_VALUES: &str = "waldelta.rescued_values";

/// What the writer must remember of a table besides its rows and its position. Times are in microseconds since 1970.
#[derive(Clone, Debug, Default)]
pub(crate) struct TableProperties {
    /// When the newest copy's snapshot was taken.
    pub(crate) copied_at: i64,
    /// The epoch of the newest copy.
    pub(crate) epoch: Option<u32>,
    /// The times of the copies that followed a gap, from which on LSNs may be lower than before.
    pub(crate) lsn_restarts: Vec<i64>,
    /// Opaque. It differs once a changelog has another key, or `dedupe` another time column.
    basis: String,
    /// A changelog's entries from before this time may have had another key.
    pub(crate) keyed_since: i64,
    /// The names, in lower case, of dropped columns that files may still have.
    pub(crate) stale_columns: BTreeSet<String>,
    /// The newest event time that `dedupe` has seen.
    pub(crate) watermark: Option<i64>,
    pub(crate) late_rows: u64,
    /// See [`crate::Head::rescued_values`].
    pub(crate) rescued_values: u64,
}

fn basis(schema: &TableSchema) -> String {
    let columns = match (&schema.window, schema.mode) {
        (Some(window), _) => vec![window.time],
        (None, Mode::Changelog) => schema.key_columns(),
        _ => return String::new(),
    };
    let described = columns.iter().map(|&column| &schema.columns[column]).map(|column| {
        let (table, attnum) = column.origin.map_or((0, 0), |origin| (origin.table, origin.attnum));
        format!("{table}.{attnum}/{};", column.mask.as_deref().unwrap_or_default())
    });
    let is_whole_row = schema.window.is_none() && schema.key == waldelta_model::RowKey::WholeRow;
    format!(
        "{:016x}",
        xxhash_rust::xxh3::xxh3_64(
            format!("{is_whole_row} {}", described.collect::<String>()).as_bytes()
        )
    )
}

impl TableProperties {
    pub(super) fn from_configuration(properties: &BTreeMap<String, String>) -> Self {
        let text = |key: &str| properties.get(key).map_or("", String::as_str);
        Self {
            copied_at: text(COPIED_AT).parse().unwrap_or(0),
            basis: text(BASIS).into(),
            keyed_since: text(KEYED_SINCE).parse().unwrap_or(0),
            epoch: text(EPOCH).parse().ok(),
            lsn_restarts: text(LSN_RESTARTS)
                .split(' ')
                .filter_map(|time| time.parse().ok())
                .collect(),
            stale_columns: serde_json::from_str(text(STALE_COLUMNS)).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Writes the values that only a copy or a migration changes. A plain mirror stores only its stale columns.
    pub(super) fn to_configuration(
        &self,
        is_plain: bool,
        properties: &mut BTreeMap<String, String>,
    ) {
        match self.stale_columns.is_empty() {
            true => properties.remove(STALE_COLUMNS),
            false => properties
                .insert(STALE_COLUMNS.into(), serde_json::json!(self.stale_columns).to_string()),
        };
        let restarts = Vec::from_iter(self.lsn_restarts.iter().map(i64::to_string)).join(" ");
        let epoch = self.epoch.map(|epoch| epoch.to_string()).unwrap_or_default();
        for (key, value) in [
            (COPIED_AT, self.copied_at.to_string()),
            (EPOCH, epoch),
            (LSN_RESTARTS, restarts),
            (BASIS, self.basis.clone()),
            (KEYED_SINCE, self.keyed_since.to_string()),
        ] {
            match is_plain || value.is_empty() {
                true => properties.remove(key),
                false => properties.insert(key.into(), value),
            };
        }
    }

    /// The `txn` actions of a table with `dedupe`. An absent watermark is written too, to replace an earlier one.
    pub(crate) fn actions(&self) -> [Action; 2] {
        [(WATERMARK, self.watermark.unwrap_or(i64::MIN)), (LATE_ROWS, self.late_rows as i64)]
            .map(|(app_id, version)| Action::Txn { app_id: app_id.into(), version })
    }

    /// The `txn` action of a table with `_rescued`.
    pub(crate) fn rescued_action(&self) -> Action {
        Action::Txn { app_id: RESCUED_VALUES.into(), version: self.rescued_values as i64 }
    }

    /// Forgets the watermark if a rebuild gives `dedupe` another time column.
    pub(crate) fn reshape(&mut self, schema: &TableSchema) {
        if self.basis != basis(schema) {
            self.watermark = None;
        }
    }

    pub(crate) fn note_copy(&mut self, schema: &TableSchema, time: i64, epoch: u32) {
        if std::mem::replace(&mut self.basis, basis(schema)) != self.basis {
            self.keyed_since = time;
        }
        self.lsn_restarts
            .extend(self.epoch.replace(epoch).filter(|&before| before != epoch).map(|_| time));
        self.copied_at = time;
    }

    pub(crate) fn window_start(&self, window: &Window) -> i64 {
        self.watermark.map_or(i64::MIN, |watermark| watermark.saturating_sub(window.lookback))
    }
}
