//! State in the schema `waldelta` of a Postgres database.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;
use waldelta_wal_reader::{Address, SourceError, Sql};

use crate::backend::Backend;
use crate::{Revision, StateError};

/// Applied in order, each once. A released one never changes.
const MIGRATIONS: [&str; 1] = [include_str!("../../../migrations/0001_state.sql")];
/// "waldelta" in ASCII.
const MIGRATION_LOCK: i64 = 0x7761_6c64_656c_7461;

pub(crate) struct InPostgres {
    address: Address,
    name: String,
    connection: Mutex<Option<Arc<Sql>>>,
}

/// Zero if there is no state yet.
async fn schema_version(sql: &Sql) -> Result<usize, StateError> {
    let exists = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'waldelta' AND tablename = 'migrations')";
    if !sql.value::<bool>(exists, &[]).await? {
        return Ok(0);
    }
    match sql.value::<i32>("SELECT coalesce(max(version), 0) FROM waldelta.migrations", &[]).await?
        as usize
    {
        found if found > MIGRATIONS.len() => Err(StateError::Newer {
            what: "the schema of the checkpoint's database".into(),
            found: found as u64,
        }),
        found => Ok(found),
    }
}

impl InPostgres {
    pub(crate) fn new(address: Address, pipeline_name: &str) -> Self {
        Self { address, name: pipeline_name.to_owned(), connection: Mutex::default() }
    }

    async fn connect(&self) -> Result<Sql, StateError> {
        let sql = self.address.primary().await?.sql().await?;
        // The slot moves once a checkpoint is saved, so that must be as durable as this server offers.
        let durable =
            "SELECT set_config(name, CASE reset_val WHEN 'off' THEN 'on' ELSE reset_val END, false)
                       FROM pg_settings WHERE name = 'synchronous_commit'";
        sql.run(durable).await?;
        schema_version(&sql).await?;
        Ok(sql)
    }

    /// Runs `work` on the shared connection, which any failure discards.
    async fn with<T, F>(&self, work: impl FnOnce(Arc<Sql>) -> F) -> Result<T, StateError>
    where
        F: Future<Output = Result<T, SourceError>>,
    {
        let mut connection = self.connection.lock().await;
        let sql = match connection.take() {
            Some(open) => open,
            None => self.connect().await?.into(),
        };
        let result = work(sql.clone()).await?;
        *connection = Some(sql);
        Ok(result)
    }
}

/// Before the first migration there is nothing to read.
fn or_nothing<T>(read: Result<Vec<T>, SourceError>) -> Result<Vec<T>, SourceError> {
    match read {
        Err(error) if error.code() == Some("42P01") => Ok(Vec::new()),
        read => read,
    }
}

#[async_trait]
impl Backend for InPostgres {
    async fn neighbours(&self) -> Result<Vec<Arc<dyn Backend>>, StateError> {
        let query = "SELECT name FROM waldelta.checkpoints";
        let names =
            self.with(|sql| async move { or_nothing(sql.values::<String>(query, &[]).await) });
        Ok(names
            .await?
            .iter()
            .map(|name| Arc::new(Self::new(self.address.clone(), name)) as _)
            .collect())
    }

    async fn may_prepare(&self) -> Result<(), StateError> {
        let sql = self.connect().await?;
        let grant = "SELECT format('GRANT CREATE ON DATABASE %I TO %I', current_database(), current_user)
                     WHERE to_regnamespace('waldelta') IS NULL AND NOT has_database_privilege(current_database(), 'CREATE')";
        let refusal = |grant| SourceError::Misconfigured {
            problem: "the role may not create the schema waldelta".into(),
            fix: format!("Run: {grant};"),
        };
        sql.values::<String>(grant, &[])
            .await?
            .pop()
            .map_or(Ok(()), |grant| Err(refusal(grant).into()))
    }

    async fn prepare(&self) -> Result<(), StateError> {
        let sql = self.connect().await?;
        if schema_version(&sql).await? == MIGRATIONS.len() {
            return Ok(());
        }
        sql.run(&format!("SELECT pg_advisory_lock({MIGRATION_LOCK})")).await?;
        sql.run("BEGIN").await?;
        // IF NOT EXISTS would ask for the privilege to create it even where a DBA has done so.
        if sql.value("SELECT to_regnamespace('waldelta') IS NULL", &[]).await? {
            sql.run("CREATE SCHEMA waldelta").await?;
        }
        sql.run("CREATE TABLE IF NOT EXISTS waldelta.migrations (version int PRIMARY KEY)").await?;
        for (migration, version) in MIGRATIONS.iter().zip(1..).skip(schema_version(&sql).await?) {
            sql.run(&format!("{migration}; INSERT INTO waldelta.migrations VALUES ({version})"))
                .await?;
        }
        Ok(sql.run("COMMIT").await?)
    }

    async fn checkpoint(&self) -> Result<Option<(Revision, Vec<u8>, String)>, StateError> {
        let query = "SELECT revision, body FROM waldelta.checkpoints WHERE name = $1";
        self.with(|sql| async move {
            let Some(row) = or_nothing(sql.query(query, &[&self.name]).await)?.pop() else {
                return Ok(None);
            };
            let (revision, body): (i64, String) = (row.try_get(0)?, row.try_get(1)?);
            Ok(Some((Revision(revision as u64), body.into_bytes(), "waldelta.checkpoints".into())))
        })
        .await
    }

    async fn swap(&self, next: Revision, body: String) -> Result<(), StateError> {
        let statement = match next.0 {
            1 => {
                "INSERT INTO waldelta.checkpoints VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING 1"
            }
            _ => {
                "UPDATE waldelta.checkpoints SET revision = $2, body = $3 WHERE name = $1 AND revision = $2::int8 - 1 RETURNING 1"
            }
        };
        let changed = self.with(|sql| async move {
            sql.query(statement, &[&self.name, &(next.0 as i64), &body]).await
        });
        if changed.await?.is_empty() { Err(StateError::Superseded) } else { Ok(()) }
    }

    async fn list(&self, kind: &str) -> Result<Vec<String>, StateError> {
        let query = "SELECT id FROM waldelta.records WHERE name = $1 AND kind = $2 ORDER BY id";
        self.with(|sql| async move { or_nothing(sql.values(query, &[&self.name, &kind]).await) })
            .await
    }

    async fn get(&self, kind: &str, id: &str) -> Result<Option<Vec<u8>>, StateError> {
        let query = "SELECT body FROM waldelta.records WHERE name = $1 AND kind = $2 AND id = $3";
        let bodies = self.with(|sql| async move {
            or_nothing(sql.values(query, &[&self.name, &kind, &id]).await)
        });
        Ok(bodies.await?.pop().map(String::into_bytes))
    }

    async fn get_all(&self, kind: &str) -> Result<BTreeMap<String, Vec<u8>>, StateError> {
        let query = "SELECT id, body FROM waldelta.records WHERE name = $1 AND kind = $2";
        self.with(|sql| async move {
            let rows = or_nothing(sql.query(query, &[&self.name, &kind]).await)?;
            rows.iter()
                .map(|row| Ok((row.try_get(0)?, row.try_get::<_, String>(1)?.into_bytes())))
                .collect()
        })
        .await
    }

    async fn put(&self, kind: &str, id: &str, body: String) -> Result<(), StateError> {
        let statement = "INSERT INTO waldelta.records VALUES ($1, $2, $3, $4) ON CONFLICT (name, kind, id) DO UPDATE SET body = $4";
        self.with(|sql| async move {
            sql.query(statement, &[&self.name, &kind, &id, &body]).await.map(drop)
        })
        .await
    }

    async fn delete(&self, kind: &str, ids: &[String]) -> Result<(), StateError> {
        let statement =
            "DELETE FROM waldelta.records WHERE name = $1 AND kind = $2 AND id = ANY ($3)";
        self.with(
            |sql| async move { sql.query(statement, &[&self.name, &kind, &ids]).await.map(drop) },
        )
        .await
    }
}
