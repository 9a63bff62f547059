use std::collections::BTreeMap;

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Mode, Target, quote_identifier, quote_literal};
use waldelta_state::{Answer, Ask, Checkpoint, Covered, Erasure, Status};
use waldelta_wal_reader::Sql;
use waldelta_writer::{Destination, TableVersion};

use super::choose;
use crate::filter::Kind;
use crate::session::Marker;
use crate::{Error, Pipeline, blocking};

pub struct Maintenance {
    /// Tables, globs or targets. None for all.
    pub tables: Vec<String>,
    pub purge: bool,
    pub discard_history: bool,
    /// A column, and a value as the source writes it.
    pub erase: Option<(String, String)>,
}

#[derive(Debug, Serialize)]
pub struct Maintained {
    pub target: Target,
    pub files_deleted: usize,
}

/// Neither error repeats the value.
async fn refuse_if_in_source(
    sql: &Sql,
    covered: &Covered,
    column: &str,
    value: &str,
) -> Result<(), Error> {
    let table = &covered.definition.name;
    let query = format!(
        "SELECT EXISTS (SELECT FROM {} WHERE {} = {})",
        table.to_sql(),
        quote_identifier(column),
        quote_literal(value)
    );
    let problem = match sql.value(&query, &[]).await {
        Ok(false) => return Ok(()),
        Ok(true) => "the source still has such a row. Delete it there first",
        Err(error)
            if error.code().is_some_and(|code| code.starts_with("22") || code == "42883") =>
        {
            "the column cannot be compared with that value"
        }
        Err(error) => return Err(error.into()),
    };
    Err(Error::InvalidSelection(format!("cannot erase from {table}: {problem}")))
}

impl Pipeline {
    /// Expires, compacts and vacuums now.
    pub async fn maintain(
        &self,
        asked: &Maintenance,
        stop: &CancellationToken,
    ) -> Result<Vec<Maintained>, Error> {
        let pipeline = self.as_last_run().await?;
        let command = async {
            let checkpoint = pipeline.await_cut(None, None).await?;
            // A table that is passed over would keep what was to be erased.
            let is_wanted =
                |status: &Status| matches!(status, Status::Streaming(_)) || asked.erase.is_some();
            let mut targets = choose(&checkpoint, &asked.tables, is_wanted)?;
            let mut erase = Vec::new();
            if let Some((column, value)) = &asked.erase {
                erase = pipeline.erasures(&checkpoint, &targets, column, value).await?;
                targets = erase.iter().map(|erasure| erasure.target.clone()).collect();
            }
            let (purge, discard_history) =
                (asked.purge || asked.erase.is_some(), asked.discard_history);
            let request =
                pipeline.file(Ask::Maintain { targets, purge, discard_history, erase }).await?;
            pipeline.mark(&pipeline.connect().await?, Marker::Requests).await?;
            match pipeline.await_answer(request.id).await? {
                Answer::Maintained { results } => Ok(results),
                Answer::Pinned { .. } => Ok(BTreeMap::new()),
            }
        };
        let report = |(target, result): (Target, Result<usize, String>)| match result {
            Ok(files_deleted) => Ok(Maintained { target, files_deleted }),
            Err(reason) => Err(Error::Stalled { table: target.to_string(), reason }),
        };
        pipeline.with_writer(stop, command).await?.into_iter().map(report).collect()
    }

    /// For those of the targets that have the column.
    async fn erasures(
        &self,
        checkpoint: &Checkpoint,
        targets: &[Target],
        column: &str,
        value: &str,
    ) -> Result<Vec<Erasure>, Error> {
        let (sql, mut erasures) = (self.connect().await?, Vec::new());
        let records = targets.iter().filter_map(|target| checkpoint.targets.get_key_value(target));
        for (target, record) in records.filter(|(_, record)| record.version.is_some()) {
            let invalid = |problem: &str| {
                Error::InvalidSelection(format!("cannot erase from {target}: {problem}"))
            };
            let destination = Destination::new(self.owner(checkpoint), &self.lake, target);
            let columns =
                blocking(move || TableVersion::open(&destination, None)?.columns()).await?;
            let Some(stored) = columns.into_iter().find(|stored| stored.source_name == column)
            else {
                continue;
            };
            let Status::Streaming(covered) = &record.status else {
                return Err(invalid(
                    "it is not streaming. Mend that, or delete its folder, or name the other tables",
                ));
            };
            let source = covered.definition.columns.iter().find(|source| source.name == column);
            let is_nested = stored.column_type != *stored.column_type.scalar();
            let value = source
                .and_then(Kind::of)
                .map_or(Some(value.to_owned()), |kind| kind.normalize(value));
            let mut value = value
                .filter(|_| !is_nested)
                .ok_or_else(|| invalid("the column cannot be compared with that value"))?;
            // Such a table cannot tell which of its rows the source still has.
            let is_blind = covered.shaping.mode == Mode::Append
                || covered.shaping.mode.is_mirror() && !record.kept_partitions.is_empty();
            if is_blind && source.is_some() {
                refuse_if_in_source(&sql, covered, column, &value).await?;
            }
            let is_hashed = stored.mask.is_some_and(|mask| mask != "null");
            if let Some(key) = self.settings.mask_key.as_ref().filter(|_| is_hashed) {
                value = String::from_utf8_lossy(&key.hash(value.as_bytes())).into_owned();
            }
            // A plain mirror's rows are all the source's, so it is only purged.
            let column = if is_blind || covered.shaping.mode.retains() {
                Some(column.to_owned())
            } else {
                None
            };
            erasures.push(Erasure {
                target: target.clone(),
                matching: column.map(|column| (column, value)),
            });
        }
        if erasures.is_empty() {
            return Err(Error::InvalidSelection(format!(
                "--erase names the column {column:?}, which none of these tables has"
            )));
        }
        Ok(erasures)
    }
}
