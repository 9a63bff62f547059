//! What a table's metadata tells its readers, besides its columns: how long versions last, who writes
//! it, and whether its change feed can be followed.

use std::collections::BTreeMap;
use std::time::Duration;

use waldelta_model::ColumnType;

use super::definition::Definition;

/// `waldelta catalog` goes by this to tell that a table in Trino's catalog is safe to register again.
pub const DESCRIPTION: &str = "Written by waldelta. Do not write to it, or VACUUM it.";
/// Delta Spark refuses time travel and change feeds past these, whatever files there still are.
const RETENTION_PROPERTIES: [&str; 2] =
    ["delta.deletedFileRetentionDuration", "delta.logRetentionDuration"];
/// A `remove` with no timestamp counts as one from 1970, and is meant to expire at once. A retention that
/// reached back that far would keep it in every Delta checkpoint.
const LONGEST_RETENTION_SECONDS: u64 = 50 * 365 * 86_400;
const FEED: &str = "delta.enableChangeDataFeed";
const FEED_INTERRUPTED: &str = "waldelta.feed_interrupted";
const FEED_DEPARTED: &str = "waldelta.feed_departed";

/// The columns that have left the table since its change feed began, by their names in lower case. Each
/// has its last type, or None if the feed has no old rows that cancel its values.
pub(crate) type Departed = BTreeMap<String, Option<ColumnType>>;

/// What a commit says of the change feed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FeedState {
    Off,
    On(Departed),
    /// Off for this commit alone, which makes every reader of the feed stop here with an error.
    Interrupted,
}

/// In the largest unit that divides it, after rounding up to seconds.
fn interval(length: Duration) -> String {
    let seconds = (length.as_millis().div_ceil(1000) as u64).min(LONGEST_RETENTION_SECONDS);
    let units = [(86_400, "days"), (3600, "hours"), (60, "minutes")];
    let (unit, name) =
        units.into_iter().find(|(unit, _)| seconds.is_multiple_of(*unit)).unwrap_or((1, "seconds"));
    format!("interval {} {name}", seconds / unit)
}

impl Definition {
    /// Sets the retention, and the description unless somebody has given the table another.
    pub(crate) fn advertise(&mut self, retention: Duration) {
        self.metadata.description.get_or_insert_with(|| DESCRIPTION.into());
        for property in RETENTION_PROPERTIES {
            self.metadata.configuration.insert(property.into(), interval(retention));
        }
    }

    pub(crate) fn has_change_feed(&self) -> bool {
        self.metadata.configuration.get(FEED).is_some_and(|on| on.eq_ignore_ascii_case("true"))
    }

    pub(crate) fn feed_state(&self) -> FeedState {
        let properties = &self.metadata.configuration;
        if self.has_change_feed() {
            let departed =
                properties.get(FEED_DEPARTED).and_then(|json| serde_json::from_str(json).ok());
            return FeedState::On(departed.unwrap_or_default());
        }
        if properties.contains_key(FEED_INTERRUPTED) {
            FeedState::Interrupted
        } else {
            FeedState::Off
        }
    }

    pub(crate) fn set_feed_state(&mut self, state: &FeedState) {
        let properties = &mut self.metadata.configuration;
        properties.retain(|key, _| key != FEED_INTERRUPTED && key != FEED_DEPARTED);
        match state {
            FeedState::On(departed) => {
                properties.insert(FEED.into(), "true".into());
                let json = serde_json::to_string(departed).ok().filter(|_| !departed.is_empty());
                properties.extend(json.map(|json| (FEED_DEPARTED.into(), json)));
            }
            FeedState::Interrupted => {
                properties.insert(FEED.into(), "false".into());
                properties.insert(FEED_INTERRUPTED.into(), "true".into());
            }
            // Python's deltalake reads on past a version that merely lacks the property.
            FeedState::Off => {
                _ = properties.entry(FEED.into()).and_modify(|on| *on = "false".into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_is_never_shorter_than_the_retention_unless_that_is_decades() {
        let cases = [
            (30 * 86_400_000, "interval 30 days"),
            (90 * 60_000, "interval 90 minutes"),
            (1500, "interval 2 seconds"),
            (100 * 365 * 86_400_000, "interval 18250 days"),
        ];
        for (millis, expected) in cases {
            assert_eq!(interval(Duration::from_millis(millis)), expected);
        }
    }
}
