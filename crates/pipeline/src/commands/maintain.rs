use serde::Serialize;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Column, ColumnDef, Mode, Target, quote_identifier, quote_literal};
use waldelta_state::{Answer, Ask, Checkpoint, Covered, Erasure, Status, TargetRecord};
use waldelta_wal_reader::Sql;
use waldelta_writer::{Destination, TableVersion};

use super::choose;
use crate::{Error, MaskKey, Pipeline};
use waldelta_replication::Marker;
use waldelta_replication::runtime::blocking;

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
    /// Expired or erased.
    pub rows_removed: u64,
}

const NOT_STREAMING: &str =
    "it is not streaming. Mend that, or else delete its folder and name the other targets";
const INCOMPARABLE: &str = "the column cannot be compared with that value";

fn unknown_column(column: &str) -> Error {
    Error::InvalidSelection(format!(
        "--erase names the column {column:?}, which none of these tables has. If they once had, --purge removes their old versions"
    ))
}

/// None if the server finds fault with the value. Its error would repeat it.
async fn ask(sql: &Sql, query: &str) -> Result<Option<String>, Error> {
    match sql.value(query, &[]).await {
        Err(error)
            if error.code().is_some_and(|code| {
                code.starts_with("22") || code.starts_with("23") || code == "42883"
            }) =>
        {
            Ok(None)
        }
        answer => Ok(answer?),
    }
}

/// The value as the stream would have it in this column, unless the column would round it or cut it short.
async fn source_text(sql: &Sql, column: &ColumnDef, value: &str) -> Result<Option<String>, Error> {
    let names = "SELECT ARRAY[format_type($1, $2), format_type($1, -1)]";
    let names: Vec<String> = sql.value(names, &[&column.type_oid, &column.typmod]).await?;
    let casts = Vec::from_iter(
        names.iter().map(|name| format!("CAST({} AS {name})", quote_literal(value))),
    );
    let is_exact = if column.typmod == -1 { "true".into() } else { casts.join(" = ") };
    ask(
        sql,
        &format!(
            "SELECT CASE WHEN {is_exact} THEN format('%s', {}) END",
            casts.first().map_or("NULL", String::as_str)
        ),
    )
    .await
}

async fn is_in_source(
    sql: &Sql,
    covered: &Covered,
    stored: &Column,
    text: &str,
) -> Result<Option<bool>, Error> {
    let (table, column, text) = (
        covered.definition.name.to_sql(),
        quote_identifier(&stored.source_name),
        quote_literal(text),
    );
    let mut test = format!("{column} = {text}");
    // As the erasure itself does.
    if stored.ignores_padding() {
        test += &format!(" OR rtrim({column}::text) = rtrim({text})");
    }
    Ok(ask(sql, &format!("SELECT EXISTS (SELECT FROM {table} WHERE {test})::text"))
        .await?
        .map(|answer| answer == "true"))
}

/// The text in each form that rows may have it in. None if one of those cannot be made any more.
fn forms(column: &Column, text: &str, key: Option<&MaskKey>) -> Option<Vec<String>> {
    let is_hashed =
        column.earlier_forms.iter().chain(&column.mask).any(|form| form.starts_with("hash"));
    let form = |mask: Option<&str>| match (mask, key) {
        (None, _) => Some(Some(text.to_owned())),
        (Some(Column::OTHER_VALUES), _) if is_hashed => None,
        (Some("null" | Column::ABSENT | Column::OTHER_VALUES), _) => Some(None),
        (Some(mask), Some(key)) if mask == key.mask() => {
            Some(Some(String::from_utf8_lossy(&key.hash(text.as_bytes())).into_owned()))
        }
        _ => None,
    };
    let masks =
        column.earlier_forms.iter().map(|form| Some(form.as_str())).chain([column.mask.as_deref()]);
    Some(masks.map(form).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

impl Pipeline {
    /// Expires, compacts and vacuums now.
    pub async fn maintain(
        &self,
        asked: &Maintenance,
        stop: &CancellationToken,
    ) -> Result<Vec<Maintained>, Error> {
        let (mut maintained, others, is_piped) = self.pipes.maintain(asked, stop).await?;
        if let Some(tables) = others.filter(|names| self.has_source() || !names.is_empty()) {
            let asked = Maintenance { tables, erase: asked.erase.clone(), ..*asked };
            let replicated = self.maintain_replicated(&asked, is_piped, stop).await?;
            maintained.splice(..0, replicated);
        } else if let Some((column, _)) = asked.erase.as_ref().filter(|_| !is_piped) {
            return Err(unknown_column(column));
        }
        Ok(maintained)
    }

    /// `is_piped` says that a pipe has the column to erase by.
    async fn maintain_replicated(
        &self,
        asked: &Maintenance,
        is_piped: bool,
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
                if erase.is_empty() && !is_piped {
                    return Err(unknown_column(column));
                }
                // Old versions of a table's other targets may have the column, though they do not.
                let table = |target: &Target| {
                    checkpoint
                        .targets
                        .get(target)
                        .filter(|record| record.version.is_some())
                        .map(|record| &record.name)
                };
                targets.retain(|target| {
                    erase.iter().any(|erasure| table(&erasure.target) == table(target))
                });
                let is_idle = |target: &&Target| {
                    checkpoint
                        .targets
                        .get(*target)
                        .is_some_and(|record| !matches!(record.status, Status::Streaming(_)))
                };
                if let Some(target) = targets.iter().find(is_idle) {
                    return Err(Error::InvalidSelection(format!(
                        "cannot purge {target}: {NOT_STREAMING}"
                    )));
                }
            }
            let (purge, discard_history) =
                (asked.purge || asked.erase.is_some(), asked.discard_history);
            let request =
                pipeline.file(Ask::Maintain { targets, purge, discard_history, erase }).await?;
            pipeline.mark(&pipeline.context.connect().await?, Marker::Requests).await?;
            match pipeline.await_answer(request.id).await? {
                Answer::Maintained { results, rows_removed } => Ok((results, rows_removed)),
                Answer::Pinned { .. } => Ok(Default::default()),
            }
        };
        let (results, removed) = pipeline.with_writer(stop, command).await?;
        let report = |(target, result): (Target, Result<usize, String>)| match result {
            Ok(files_deleted) => Ok(Maintained {
                rows_removed: removed.get(&target).copied().unwrap_or(0),
                target,
                files_deleted,
            }),
            Err(reason) => Err(Error::Stalled { table: target.to_string(), reason }),
        };
        results.into_iter().map(report).collect()
    }

    /// For those of the targets that have the column.
    async fn erasures(
        &self,
        checkpoint: &Checkpoint,
        targets: &[Target],
        column: &str,
        value: &str,
    ) -> Result<Vec<Erasure>, Error> {
        let (sql, mut erasures) = (self.context.connect().await?, Vec::new());
        let records = targets.iter().filter_map(|target| checkpoint.targets.get_key_value(target));
        for (target, record) in records.filter(|(_, record)| record.version.is_some()) {
            let destination =
                Destination::new(self.context.owner(checkpoint), &self.context.lake, target);
            let columns =
                blocking(move || TableVersion::open(&destination, None)?.columns()).await?;
            for stored in columns.iter().filter(|stored| stored.stands_for(column)) {
                let erasure = self.erasure(&sql, target, record, stored, value).await?;
                erasures.push(erasure.map_err(|problem| {
                    Error::InvalidSelection(format!("cannot erase from {target}: {problem}"))
                })?);
            }
        }
        Ok(erasures)
    }

    async fn erasure(
        &self,
        sql: &Sql,
        target: &Target,
        record: &TargetRecord,
        stored: &Column,
        value: &str,
    ) -> Result<Result<Erasure, &'static str>, Error> {
        let Status::Streaming(covered) = &record.status else {
            return Ok(Err(NOT_STREAMING));
        };
        let source =
            covered.definition.columns.iter().find(|source| source.name == stored.source_name);
        let text = match source {
            _ if stored.column_type != *stored.column_type.scalar() => None,
            Some(source) => source_text(sql, source, value).await?,
            None => Some(value.to_owned()),
        };
        let Some(text) = text else { return Ok(Err(INCOMPARABLE)) };
        let (mode, keeps_partitions) = (covered.shaping.mode, !record.kept_partitions.is_empty());
        // Such a table cannot tell which of its rows the source still has.
        let source = source.filter(|_| mode == Mode::Append || keeps_partitions);
        let erasure = |values| Erasure {
            target: target.clone(),
            column: stored.source_name.clone(),
            values,
            is_gone: source.is_some(),
        };
        if mode.is_mirror() && !keeps_partitions {
            return Ok(Ok(erasure(Vec::new())));
        }
        if source.is_some() {
            match is_in_source(sql, covered, stored, &text).await? {
                None => return Ok(Err(INCOMPARABLE)),
                Some(true) => {
                    return Ok(Err("the source still has such a row. Delete it there first"));
                }
                Some(false) => {}
            }
        }
        Ok(forms(stored, &text, self.context.settings.mask_key.as_ref()).map(erasure).ok_or("older rows have that column hashed in a way that cannot be repeated. Erase by another column"))
    }
}
