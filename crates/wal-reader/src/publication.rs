//! The publications that a pipeline reads.
//!
//! Our own list tables one by one and have neither row filters nor column lists, since each
//! alternative can make the application's UPDATEs or DDL fail. They do not publish through a
//! partition's root: under their own OIDs, leaves tell us of their TRUNCATEs, and a leaf that came
//! and went between two looks at the catalog cannot leave rows behind.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use waldelta_model::{Mode, Oid, TableName, quote_identifier, quote_literal};

use crate::{Delegation, SourceError, Sql};

/// Marks publications that an administrator made for whichever pipeline of their name comes first.
const PREPARED: &str = "Prepared for waldelta";
const COMMENT_PREFIX: &str = "Managed by waldelta pipeline ";
const MEMBERS: &str = "SELECT c.oid::int8, n.nspname AS schema, c.relname AS table
    FROM pg_publication_rel r JOIN pg_class c ON c.oid = r.prrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE r.prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1::text)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publications {
    /// The publication with all operations.
    pub name: String,
    /// False for a DBA's publication, which is used as it is.
    pub is_own: bool,
}

/// Which changes of a table are needed. Inserts alone ask for no replica identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operations {
    All,
    Inserts,
}

impl Operations {
    pub const BOTH: [Self; 2] = [Self::All, Self::Inserts];

    pub fn of(mode: Mode) -> Self {
        if mode == Mode::Append { Self::Inserts } else { Self::All }
    }
}

/// Whose one of our own publications is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    Missing,
    Prepared,
    Ours,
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
    /// Just over `deadlock_timeout`'s default, after which an autovacuum that is in the way yields.
    pub const OUTWAIT_AUTOVACUUM: Duration = Duration::from_millis(1200);

    pub fn name_for(&self, operations: Operations) -> String {
        match operations {
            Operations::Inserts if self.is_own => format!("{}_inserts", self.name),
            _ => self.name.clone(),
        }
    }

    /// All that the stream names. A publication must exist before the slot does, so the one for
    /// insert-only tables is there from the start.
    pub fn names(&self) -> Vec<String> {
        let mut names = Operations::BOTH.map(|operations| self.name_for(operations)).to_vec();
        names.dedup();
        names
    }

    /// What goes after `WITH` or `SET`.
    pub(crate) fn parameters(operations: Operations, version: u32) -> String {
        let published = match operations {
            Operations::All => "insert, update, delete, truncate",
            Operations::Inserts => "insert",
        };
        let generated = if version >= 18 { ", publish_generated_columns = stored" } else { "" };
        format!("(publish = '{published}', publish_via_partition_root = false{generated})")
    }

    /// The statement that offers a publication to the pipeline of its name.
    pub(crate) fn mark_as_prepared(name: &str) -> String {
        format!("COMMENT ON PUBLICATION {} IS {}", quote_identifier(name), quote_literal(PREPARED))
    }

    /// An SQL condition: the publication is neither prepared for a pipeline nor in use by one.
    pub(crate) fn is_foreign(name: &str) -> String {
        let [name, prepared, prefix] = [name, PREPARED, COMMENT_PREFIX].map(quote_literal);
        format!(
            "(SELECT comment = {prepared} OR starts_with(comment, {prefix})\n    \
            FROM pg_publication, obj_description(oid, 'pg_publication') comment WHERE pubname = {name}) IS NOT TRUE"
        )
    }

    async fn claim(&self, sql: &Sql, name: &str, pipeline: &str) -> Result<Claim, SourceError> {
        let query = "SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = $1::text";
        match sql.values::<Option<String>>(query, &[&name]).await?.pop() {
            None if self.is_own => Ok(Claim::Missing),
            None => Err(misconfigured(
                format!("the publication {name:?} does not exist"),
                "Create it, or correct source.publication".into(),
            )),
            Some(comment)
                if !self.is_own || comment == Some(format!("{COMMENT_PREFIX}{pipeline}")) =>
            {
                Ok(Claim::Ours)
            }
            Some(comment) if comment.as_deref() == Some(PREPARED) => Ok(Claim::Prepared),
            Some(_) => Err(misconfigured(
                format!("the publication {name:?} exists, and was not made for this lake"),
                "Give this pipeline another `name`, or drop the publication if nothing uses it"
                    .into(),
            )),
        }
    }

    /// Checks, changing nothing, that they can be used or created. Returns whether all are in use already.
    pub async fn check(&self, sql: &Sql, pipeline: &str) -> Result<bool, SourceError> {
        let mut claims = Vec::new();
        for name in self.names() {
            claims.push(self.claim(sql, &name, pipeline).await?);
        }
        let grant =
            "SELECT format('GRANT CREATE ON DATABASE %I TO %I', current_database(), current_user)
                     WHERE NOT has_database_privilege(current_database(), 'CREATE')";
        if claims.contains(&Claim::Missing)
            && let Some(grant) = sql.values::<String>(grant, &[]).await?.pop()
        {
            let problem = format!("the role {} may not create publications", sql.server.user());
            return Err(misconfigured(problem, format!("Run: {grant};")));
        }
        Ok(claims.iter().all(|&claim| claim == Claim::Ours))
    }

    /// Those of our own that exist.
    pub async fn existing(&self, sql: &Sql, pipeline: &str) -> Result<Vec<String>, SourceError> {
        let mut existing = Vec::new();
        for name in self.names().into_iter().filter(|_| self.is_own) {
            if self.claim(sql, &name, pipeline).await? != Claim::Missing {
                existing.push(name);
            }
        }
        Ok(existing)
    }

    /// Creates our own if they are missing, and undoes changes to what they publish.
    pub async fn ensure(&self, sql: &Sql, pipeline: &str) -> Result<(), SourceError> {
        let is_settled = self.check(sql, pipeline).await?;
        for operations in Operations::BOTH.into_iter().filter(|_| self.is_own) {
            let (name, parameters) =
                (self.name_for(operations), Self::parameters(operations, sql.server.version));
            let quoted = quote_identifier(&name);
            let claim =
                if is_settled { Claim::Ours } else { self.claim(sql, &name, pipeline).await? };
            let comment = format!(
                "COMMENT ON PUBLICATION {quoted} IS {}",
                quote_literal(&format!("{COMMENT_PREFIX}{pipeline}"))
            );
            match claim {
                Claim::Missing => {
                    sql.run(&format!("CREATE PUBLICATION {quoted} WITH {parameters}; {comment}"))
                        .await?;
                    tracing::info!(publication = name, "created a publication");
                }
                Claim::Prepared => sql.run(&comment).await?,
                Claim::Ours => {}
            }
            let altered = "SELECT EXISTS (SELECT FROM pg_publication p WHERE pubname = $1::text AND (to_jsonb(p) ->> 'pubgencols' <> 's'
                           OR pubviaroot OR (pubinsert, pubupdate, pubdelete, pubtruncate) <> (true, $2, $2, $2)))";
            if sql.value(altered, &[&name, &(operations == Operations::All)]).await? {
                tracing::warn!(publication = name, "restoring the publication's settings");
                sql.run(&format!("ALTER PUBLICATION {quoted} SET {parameters}")).await?;
            }
        }
        Ok(())
    }

    /// Has every stream, from this point of the WAL on, work out afresh which tables are published.
    pub async fn unsettle(sql: &Sql) -> Result<(), SourceError> {
        let name = format!("waldelta_{}", uuid::Uuid::new_v4().simple());
        sql.run(&format!("CREATE PUBLICATION {name}; DROP PUBLICATION {name}")).await
    }

    /// The tables that the publication lists.
    pub async fn members(
        &self,
        sql: &Sql,
        operations: Operations,
    ) -> Result<BTreeMap<Oid, TableName>, SourceError> {
        let members = sql.records::<Member>(MEMBERS, &[&self.name_for(operations)]).await?;
        Ok(members.into_iter().map(|member| (member.oid, member.name)).collect())
    }

    /// Whether `pg_restore` is connected to the database. A dump has our publications too, and its
    /// restore fails if they, or their tables, are there before it makes them.
    pub async fn is_being_restored(sql: &Sql) -> Result<bool, SourceError> {
        // The view pg_stat_activity takes several times as long to plan, and this runs at each start.
        let query = "SELECT EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE application_name = 'pg_restore'
                     AND datid = (SELECT oid FROM pg_database WHERE datname = current_database()))";
        sql.value(query, &[]).await
    }

    /// Adds or drops the tables together, waiting at most `patience` for each lock. Returns
    /// false if one is locked, or has changed, so that a later try is needed.
    pub async fn set_members(
        &self,
        sql: &Sql,
        operations: Operations,
        tables: &[&TableName],
        published: bool,
        patience: Duration,
    ) -> Result<bool, SourceError> {
        let (publication, verb) =
            (quote_identifier(&self.name_for(operations)), if published { "ADD" } else { "DROP" });
        let (mut statements, tables) = match published {
            true => Delegation(self).split(sql, tables, operations).await?,
            false => (Vec::new(), tables.to_vec()),
        };
        if !tables.is_empty() {
            let names = Vec::from_iter(tables.iter().map(|it| format!("ONLY {}", it.to_sql())));
            statements
                .push(format!("ALTER PUBLICATION {publication} {verb} TABLE {}", names.join(", ")));
        }
        let statement = format!(
            "SET LOCAL lock_timeout = {}; {}",
            patience.as_millis().max(1),
            statements.join("; ")
        );
        match sql.run(&statement).await {
            Ok(()) => Ok(true),
            Err(error)
                if matches!(
                    error.code(),
                    Some("55P03" | "40P01" | "42P01" | "3F000" | "42704" | "42710")
                ) =>
            {
                Ok(false)
            }
            // It has another owner now, or the administrator's function has refused it.
            Err(error) if published && matches!(error.code(), Some("42501" | "42883")) => {
                tracing::warn!(reason = %error, "cannot publish a table");
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Those of these tables that the publication lists, by their present names.
    pub async fn members_among(
        &self,
        sql: &Sql,
        operations: Operations,
        tables: &[Oid],
    ) -> Result<BTreeMap<Oid, TableName>, SourceError> {
        let query = format!("{MEMBERS} AND r.prrelid = ANY ($2)");
        let members = sql.records::<Member>(&query, &[&self.name_for(operations), &tables]).await?;
        Ok(members.into_iter().map(|member| (member.oid, member.name)).collect())
    }

    /// Returns false if the table is locked, or has changed, so that a later try is needed.
    pub async fn set_member(
        &self,
        sql: &Sql,
        operations: Operations,
        table: &TableName,
        published: bool,
    ) -> Result<bool, SourceError> {
        self.set_members(sql, operations, &[table], published, Self::OUTWAIT_AUTOVACUUM).await
    }
}
