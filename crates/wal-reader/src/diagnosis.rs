//! What the server must allow, and what to do where it does not.

use serde::{Deserialize, Serialize};
use waldelta_model::{quote_identifier, quote_literal};

use crate::provider::Provider;
use crate::stream::Allowance;
use crate::{SourceError, Sql};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub subject: String,
    pub level: Level,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(subject: impl ToString, message: impl ToString) -> Self {
        Self {
            subject: subject.to_string(),
            level: Level::Ok,
            message: message.to_string(),
            fix: None,
        }
    }

    pub fn problem(
        subject: impl ToString,
        level: Level,
        message: impl ToString,
        fix: impl ToString,
    ) -> Self {
        Self { level, fix: Some(fix.to_string()), ..Self::ok(subject, message) }
    }
}

#[derive(Deserialize)]
struct Facts {
    wal_level: String,
    standby_names: String,
    keep_size: String,
    /// None before Postgres 17.
    synchronized_slots: Option<String>,
    most_slots: i64,
    other_slots: i64,
    most_senders: i64,
    other_senders: i64,
    /// The application names of the physical standbys that are connected.
    standbys: Vec<String>,
    has_physical_slots: bool,
}

const FACTS: &str = "SELECT current_setting('wal_level') AS wal_level,
    current_setting('synchronous_standby_names') AS standby_names, current_setting('max_slot_wal_keep_size') AS keep_size,
    current_setting('synchronized_standby_slots', true) AS synchronized_slots,
    current_setting('max_replication_slots')::int AS most_slots, current_setting('max_wal_senders')::int AS most_senders,
    (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> $1::text) AS other_slots,
    (SELECT count(*) FROM pg_stat_replication WHERE pid NOT IN
        (SELECT active_pid FROM pg_replication_slots WHERE active AND slot_name = $1::text)) AS other_senders,
    ARRAY(SELECT r.application_name FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid) WHERE a.datid IS NULL) AS standbys,
    EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical') AS has_physical_slots";

/// One streams, and the other takes a snapshot for a copy.
const NEEDED: i64 = 2;

fn names_standby(setting: &str, name: &str) -> bool {
    let list =
        setting.split_once('(').map_or(setting, |(_, list)| list.trim_end().trim_end_matches(')'));
    let mut entries = list.split(',').map(|entry| entry.trim().trim_matches('"'));
    entries.any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}

fn room(provider: Provider, subject: &str, setting: &str, most: i64, used: i64) -> Finding {
    let message = format!("{setting} is {most}, others use {used}, and waldelta needs {NEEDED}");
    match most - used >= NEEDED {
        true => Finding::ok(subject, message),
        false => Finding::problem(
            subject,
            Level::Error,
            message,
            provider.set(setting, &(used + 10).to_string(), true),
        ),
    }
}

impl Facts {
    fn wal_level(&self, provider: Provider) -> Finding {
        match &*self.wal_level {
            "logical" => Finding::ok("wal_level", "it is logical"),
            level => {
                let message = format!("wal_level is {level}, and must be logical");
                Finding::problem(
                    "wal_level",
                    Level::Error,
                    message,
                    provider.set("wal_level", "logical", true),
                )
            }
        }
    }

    fn standby_names(&self, provider: Provider, name: &str) -> Finding {
        const SETTING: &str = "synchronous_standby_names";
        if !names_standby(&self.standby_names, name) {
            return Finding::ok(SETTING, "commits never wait for waldelta");
        }
        let message = format!(
            "{SETTING} ({}) matches {name:?}, so the application's commits could wait for the lake",
            self.standby_names
        );
        let real = Vec::from_iter(self.standbys.iter().map(|standby| quote_identifier(standby)))
            .join(", ");
        let fix = match self.standby_names.contains('*') {
            true => {
                let named =
                    if real.is_empty() { real } else { self.standby_names.replace('*', &real) };
                format!(
                    "List the real standbys by name. These are connected now: {}",
                    provider.set(SETTING, &quote_literal(&named), false)
                )
            }
            false => "List only the real standbys there, or give waldelta another application_name"
                .into(),
        };
        Finding::problem(SETTING, Level::Error, message, fix)
    }

    fn failover(&self, provider: Provider) -> Finding {
        let warning = |message, fix| Finding::problem("failover", Level::Warning, message, fix);
        match self.synchronized_slots.as_deref() {
            _ if provider == Provider::Neon
                || self.standbys.is_empty() && !self.has_physical_slots =>
            {
                Finding::ok("failover", "there is no standby")
            }
            None => warning(
                "before Postgres 17 a standby does not have the slot, so a failover is a gap",
                "Upgrade, or set source.on_gap = \"resync\" to copy all tables afresh after one"
                    .into(),
            ),
            Some("") => warning(
                "synchronized_standby_slots is empty, so the lake can get ahead of the standby, and a failover is then a gap",
                format!(
                    "Set sync_replication_slots and hot_standby_feedback on the standby. {}",
                    provider.set("synchronized_standby_slots", "'<its slot>'", false)
                ),
            ),
            Some(_) => Finding::ok(
                "failover",
                "the stream waits for the standby, which must have sync_replication_slots on",
            ),
        }
    }

    fn keep_size(&self, provider: Provider) -> Finding {
        const SETTING: &str = "max_slot_wal_keep_size";
        match &*self.keep_size {
            "-1" => {
                let message =
                    "it is unlimited, so WAL can fill the source's disk while waldelta is stopped";
                Finding::problem(
                    SETTING,
                    Level::Warning,
                    message,
                    provider.set(SETTING, "'10GB'", false),
                )
            }
            size => Finding::ok(SETTING, format!("the slot keeps at most {size} of WAL")),
        }
    }
}

impl Sql {
    async fn facts(&self, slot: &str) -> Result<(Facts, Provider), SourceError> {
        let facts = self.records(FACTS, &[&slot]).await?.pop();
        Ok((facts.ok_or(SourceError::Malformed("a result has no row"))?, Provider::of(self).await?))
    }

    async fn backlog_finding(&self) -> Result<Finding, SourceError> {
        let query = format!("SELECT {}", Allowance::columns(self.server.version));
        let row = self.query(&query, &[]).await?.pop();
        let row = row.ok_or(SourceError::Malformed("a result has no row"))?;
        let version = row.try_get::<_, i32>(0)?.unsigned_abs();
        let message = match Allowance::new(version, row.try_get(1)?, row.try_get(2)?) {
            Ok(allowance) => format!(
                "a large one is read in bulk, up to {} MiB at a time, through a temporary file on the source",
                allowance.bytes.div_ceil(1 << 20)
            ),
            Err(reason) => format!("a large one is streamed, which is slower, since {reason}"),
        };
        Ok(Finding::ok("backlog", message))
    }

    /// All that there is to say of the server's settings and the role's attributes.
    pub async fn diagnose(&self, slot: &str) -> Result<Vec<Finding>, SourceError> {
        let ((facts, provider), user) = (self.facts(slot).await?, self.server.user());
        let query = format!(
            "SELECT {} FROM pg_roles WHERE rolname = session_user",
            provider.may_replicate()
        );
        let role = match self.value(&query, &[]).await? {
            true => Finding::ok("role", format!("{user} may replicate")),
            false => {
                let fix = provider
                    .grant_replication(user, self.server.version)
                    .map_or_else(|advice| advice, |statement| format!("Run: {statement}"));
                Finding::problem("role", Level::Error, format!("{user} may not replicate"), fix)
            }
        };
        Ok(vec![
            Finding::ok("version", format!("Postgres {}", self.server.version)),
            facts.wal_level(provider),
            room(provider, "slots", "max_replication_slots", facts.most_slots, facts.other_slots),
            room(provider, "senders", "max_wal_senders", facts.most_senders, facts.other_senders),
            role,
            facts.standby_names(provider, self.server.application_name()),
            facts.failover(provider),
            facts.keep_size(provider),
            self.backlog_finding().await?,
        ])
    }

    /// Refuses a server that cannot decode, or on which streaming would hold up commits.
    pub async fn check_settings(&self) -> Result<(), SourceError> {
        let query = "SELECT ARRAY[current_setting('wal_level'), current_setting('synchronous_standby_names')]";
        let (settings, name) =
            (self.value::<Vec<String>>(query, &[]).await?, self.server.application_name());
        if matches!(&settings[..], [level, standbys] if level == "logical" && !names_standby(standbys, name))
        {
            return Ok(());
        }
        let (facts, provider) = self.facts("").await?;
        let refusal = |finding: Finding| {
            Some(SourceError::Misconfigured { problem: finding.message, fix: finding.fix? })
        };
        [facts.wal_level(provider), facts.standby_names(provider, name)]
            .into_iter()
            .find_map(refusal)
            .map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_or_our_name_makes_us_a_synchronous_standby() {
        for setting in ["*", "a, WalDelta", "ANY 1 (a, \"waldelta\")", "2 (a, *) "] {
            assert!(super::names_standby(setting, "waldelta"), "{setting}");
        }
        for setting in ["", "waldelta2", "FIRST 1 (a, b)"] {
            assert!(!super::names_standby(setting, "waldelta"), "{setting}");
        }
    }
}
