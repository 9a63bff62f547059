//! What a stream asks of the server, and what it must know of the server first.

use std::time::Duration;

use waldelta_model::{Lsn, quote_identifier, quote_literal};

use super::bulk::Allowance;
use crate::connection::{Wire, parse};
use crate::{Server, SourceError};

/// The WAL sender passes over less confirmed WAL than this quickly enough.
const WORTH_SKIPPING: u64 = 64 << 20;
const SKIP_WITHIN: Duration = Duration::from_secs(10);

pub(crate) struct Subscription {
    pub(super) server: Server,
    pub(super) slot: String,
    pub(super) publications: Vec<String>,
    pub(super) has_shortcuts: bool,
}

/// The server and the slot, just before the slot is taken.
pub(super) struct Survey {
    pub(super) sender_timeout: Duration,
    /// Whether the server is safe for shortcuts.
    pub(super) is_mended: bool,
    /// None if nothing can be read in bulk.
    pub(super) allowance: Option<Allowance>,
    pub(super) confirmed: Lsn,
    /// Where decoding starts.
    restart: Lsn,
    pub(super) flushed: Lsn,
}

/// Before the releases of May 2025, advancing a slot could let vacuum remove catalog rows that decoding
/// still needed, and an open transaction could leave a decoder with an outdated view of the publications.
pub(super) fn is_mended(version_number: u32) -> bool {
    let least_minor = match version_number / 10_000 {
        14 => 18,
        15 => 13,
        16 => 9,
        17 => 5,
        _ => 0,
    };
    version_number % 10_000 >= least_minor
}

impl Subscription {
    pub(crate) fn new(server: Server, slot: &str, publications: &[String]) -> Self {
        let (slot, publications) = (slot.to_owned(), publications.to_vec());
        Self { server, slot, publications, has_shortcuts: false }
    }

    /// pgoutput's options, as names and values.
    pub(super) fn options(&self) -> Vec<(&'static str, String)> {
        let names = Vec::from_iter(self.publications.iter().map(|name| quote_identifier(name)));
        let version = if self.has_shortcuts { "2" } else { "1" };
        let mut options = vec![
            ("proto_version", version.into()),
            ("publication_names", names.join(",")),
            ("messages", "true".into()),
        ];
        options.extend(self.has_shortcuts.then(|| ("streaming", "true".into())));
        options
    }

    pub(super) fn command(&self, from: Lsn) -> String {
        // Replication commands have no escape strings, and take backslashes as they are.
        let option = |(name, value): (_, String)| format!("{name} '{}'", value.replace('\'', "''"));
        let options = Vec::from_iter(self.options().into_iter().map(option)).join(", ");
        format!(
            "START_REPLICATION SLOT {} LOGICAL {from} ({options})",
            quote_identifier(&self.slot)
        )
    }

    pub(super) async fn survey(&self, wire: &mut Wire) -> Result<Survey, SourceError> {
        let query = format!(
            "SELECT (extract(epoch FROM current_setting('wal_sender_timeout')::interval) * 1000)::int8, {},
                    coalesce(confirmed_flush_lsn, '0/0'), coalesce(restart_lsn, '0/0'), pg_current_wal_flush_lsn()
             FROM (SELECT) one LEFT JOIN pg_get_replication_slots() ON slot_name = {}",
            Allowance::columns(self.server.version),
            quote_literal(&self.slot)
        );
        let [timeout, version, limit, may_set, confirmed, restart, flushed] =
            wire.query_row(&query).await?;
        Ok(Survey {
            sender_timeout: Duration::from_millis(parse(&timeout)?),
            is_mended: is_mended(parse(&version)?),
            allowance: Allowance::new(parse(&version)?, parse(&limit)?, may_set == "t").ok(),
            confirmed: parse(&confirmed)?,
            restart: parse(&restart)?,
            flushed: parse(&flushed)?,
        })
    }

    /// Decoding starts well before the slot's position. A WAL sender collects the transactions on the way
    /// only to drop them, and writes the large ones to the source's disk. Advancing the slot to where it
    /// is already moves that start without either. If that fails, the sender does the work.
    pub(super) async fn skip_confirmed_wal(&self, survey: &Survey) {
        if !self.has_shortcuts || survey.confirmed.bytes_since(survey.restart) < WORTH_SKIPPING {
            return;
        }
        let Ok(mut wire) = self.server.wire(false).await else { return };
        let advance = format!(
            "SELECT pg_replication_slot_advance(slot_name, confirmed_flush_lsn)
             FROM pg_replication_slots WHERE slot_name = {} AND NOT active",
            quote_literal(&self.slot)
        );
        wire.try_for(SKIP_WITHIN, &advance).await;
        wire.close().await;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_releases_since_may_2025_get_shortcuts() {
        let versions = [140_017, 140_018, 150_012, 150_013, 160_008, 170_004, 170_005, 180_000];
        let expected = [false, true, false, true, false, false, true, true];
        assert_eq!(versions.map(super::is_mended), expected);
    }
}
