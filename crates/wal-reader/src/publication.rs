//! The publications that a pipeline reads, and what the server must allow before it starts.
//!
//! Our own list tables one by one and have neither row filters nor column lists, since each
//! alternative can make the application's UPDATEs or DDL fail. They do not publish through a
//! partition's root: under their own OIDs, leaves tell us of their TRUNCATEs, and a leaf that came
//! and went between two looks at the catalog cannot leave rows behind.

use std::collections::BTreeMap;

use serde::Deserialize;
use waldelta_model::{Oid, TableName, quote_identifier, quote_literal};

use crate::{SourceError, Sql};

const ALL_OPERATIONS: &str = "insert, update, delete, truncate";
const COMMENT_PREFIX: &str = "Managed by waldelta pipeline ";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publications {
    /// The publication that mirrored tables are in.
    pub name: String,
    /// False for a DBA's publication, which is used as it is.
    pub is_own: bool,
}

#[derive(Deserialize)]
struct Member {
    oid: Oid,
    #[serde(flatten)]
    name: TableName,
}

fn misconfigured(problem: String, fix: String) -> SourceError {
    SourceError::Misconfigured { problem, fix }
}

impl Publications {
    /// All that the stream names. A publication must exist before the slot does, so the one for
    /// insert-only tables is there from the start.
    pub fn names(&self) -> Vec<String> {
        let inserts = self.is_own.then(|| format!("{}_inserts", self.name));
        std::iter::once(self.name.clone()).chain(inserts).collect()
    }

    /// Checks, changing nothing, that they can be used or created. Returns those to create.
    pub async fn check(&self, sql: &Sql, pipeline: &str) -> Result<Vec<String>, SourceError> {
        let mut missing = Vec::new();
        for name in self.names() {
            let query = "SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = $1::text";
            match sql.values::<Option<String>>(query, &[&name]).await?.pop() {
                None if self.is_own => missing.push(name),
                None => {
                    let fix = "Create it, or correct source.publication".into();
                    return Err(misconfigured(
                        format!("the publication {name:?} does not exist"),
                        fix,
                    ));
                }
                Some(comment)
                    if self.is_own && comment != Some(format!("{COMMENT_PREFIX}{pipeline}")) =>
                {
                    let problem =
                        format!("the publication {name:?} exists, and was not made for this lake");
                    let fix = "Give this pipeline another `name`, or drop the publication if nothing uses it";
                    return Err(misconfigured(problem, fix.into()));
                }
                Some(_) => {}
            }
        }
        let grant =
            "SELECT format('GRANT CREATE ON DATABASE %I TO %I', current_database(), current_user)
                     WHERE NOT has_database_privilege(current_database(), 'CREATE')";
        if !missing.is_empty()
            && let Some(grant) = sql.values::<String>(grant, &[]).await?.pop()
        {
            let problem = format!("the role {} may not create publications", sql.server.user());
            return Err(misconfigured(problem, format!("Run: {grant};")));
        }
        Ok(missing)
    }

    /// Creates our own if they are missing, and undoes changes to what they publish.
    pub async fn ensure(&self, sql: &Sql, pipeline: &str) -> Result<(), SourceError> {
        let generated =
            if sql.server.version >= 18 { ", publish_generated_columns = stored" } else { "" };
        for name in self.check(sql, pipeline).await? {
            let operations = if name == self.name { ALL_OPERATIONS } else { "insert" };
            let (quoted, comment) =
                (quote_identifier(&name), quote_literal(&format!("{COMMENT_PREFIX}{pipeline}")));
            sql.run(&format!(
                "CREATE PUBLICATION {quoted} WITH (publish = '{operations}'{generated});
                 COMMENT ON PUBLICATION {quoted} IS {comment}"
            ))
            .await?;
            tracing::info!(publication = name, "created a publication");
        }
        let altered = "SELECT EXISTS (SELECT FROM pg_publication p WHERE pubname = $1::text
                       AND (to_jsonb(p) ->> 'pubgencols' <> 's' OR pubviaroot OR NOT (pubinsert AND pubupdate AND pubdelete AND pubtruncate)))";
        if self.is_own && sql.value(altered, &[&self.name]).await? {
            tracing::warn!(publication = self.name, "restoring the publication's settings");
            let settings = format!(
                "publish = '{ALL_OPERATIONS}', publish_via_partition_root = false{generated}"
            );
            sql.run(&format!(
                "ALTER PUBLICATION {} SET ({settings})",
                quote_identifier(&self.name)
            ))
            .await?;
        }
        Ok(())
    }

    /// The tables that the publication lists.
    pub async fn members(&self, sql: &Sql) -> Result<BTreeMap<Oid, TableName>, SourceError> {
        let query = "SELECT c.oid::int8, n.nspname AS schema, c.relname AS table
            FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                JOIN pg_class c ON c.oid = r.prrelid JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE p.pubname = $1::text";
        let members = sql.records::<Member>(query, &[&self.name]).await?;
        Ok(members.into_iter().map(|member| (member.oid, member.name)).collect())
    }

    /// Returns false if the table is locked, or has changed, so that a later try is needed.
    pub async fn set_member(
        &self,
        sql: &Sql,
        table: &TableName,
        published: bool,
    ) -> Result<bool, SourceError> {
        let (publication, verb) =
            (quote_identifier(&self.name), if published { "ADD" } else { "DROP" });
        // Just over deadlock_timeout's default, after which an autovacuum in the way yields.
        let statement = format!(
            "SET LOCAL lock_timeout = '1200ms'; ALTER PUBLICATION {publication} {verb} TABLE ONLY {}",
            table.to_sql()
        );
        match sql.run(&statement).await {
            Ok(()) => Ok(true),
            Err(error)
                if matches!(
                    error.code(),
                    Some("55P03" | "40P01" | "42P01" | "3F000" | "42704" | "42710")
                ) =>
            {
                tracing::info!(
                    table = table.to_string(),
                    "cannot change the publication yet: {error}"
                );
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}

impl Sql {
    /// Refuses a server that cannot decode, or on which streaming would hold up commits.
    pub async fn check_settings(&self) -> Result<(), SourceError> {
        let query =
            "SELECT current_setting('wal_level'), current_setting('synchronous_standby_names')";
        let row = self
            .query(query, &[])
            .await?
            .pop()
            .ok_or(SourceError::Malformed("a result has no row"))?;
        let (level, standbys): (String, String) = (row.try_get(0)?, row.try_get(1)?);
        if level != "logical" {
            let fix = "Run: ALTER SYSTEM SET wal_level = logical; and restart Postgres";
            return Err(misconfigured(
                format!("wal_level is {level}, and must be logical"),
                fix.into(),
            ));
        }
        let name = self.server.application_name();
        if names_standby(&standbys, name) {
            let problem = format!(
                "synchronous_standby_names ({standbys}) matches {name:?}, so the application's commits could wait for the lake"
            );
            return Err(misconfigured(
                problem,
                "List the real standbys by name in that setting".into(),
            ));
        }
        Ok(())
    }
}

fn names_standby(setting: &str, name: &str) -> bool {
    let list =
        setting.split_once('(').map_or(setting, |(_, list)| list.trim_end().trim_end_matches(')'));
    let mut entries = list.split(',').map(|entry| entry.trim().trim_matches('"'));
    entries.any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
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
