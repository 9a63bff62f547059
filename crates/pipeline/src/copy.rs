//! Copies a group of tables at one snapshot into staged files. It runs beside the stream, and
//! outlives the stream's reconnections.

use std::sync::Arc;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;
use waldelta_model::{
    Cell, Lsn, Oid, RowKey, Shaping, TableDef, TableName, TableOptions, quote_identifier,
    quote_literal,
};
use waldelta_state::{ColumnRange, Hidden};
use waldelta_wal_reader::{Catalog, Described, RowReader, Server, Snapshot, SourceError, Table};
use waldelta_writer::{
    Destination, FileWriter, RowBuilder, Rows, Slice, TableWriter, WriterError, check_ownership,
};

use crate::filter::Kind;
use crate::shape::{Shape, hidden_columns};
use crate::{Error, Settings, blocking};

const ROWS_BYTES: usize = 2 << 20;

pub(crate) struct Order {
    pub(crate) id: Uuid,
    pub(crate) oid: Oid,
    pub(crate) name: TableName,
    pub(crate) options: TableOptions,
    pub(crate) hidden: Option<Hidden>,
    /// None for the whole table.
    pub(crate) range: Option<ColumnRange>,
    pub(crate) destination: Destination,
    pub(crate) cancelled: CancellationToken,
}

pub(crate) struct Copied {
    pub(crate) snapshot: Lsn,
    pub(crate) snapshot_time: i64,
    pub(crate) table: Table,
    pub(crate) shape: Shape,
    pub(crate) staged: Staged,
}

pub(crate) enum Staged {
    Table(Box<TableWriter>),
    Slice(Slice),
}

/// Goes into the copy's commit, so that a copy that landed just before a crash is not made again.
#[derive(Serialize, Deserialize)]
pub(crate) struct CopySource {
    pub(crate) definition: TableDef,
    pub(crate) shaping: Shaping,
}

pub(crate) type Outcome = (Uuid, Result<Box<Copied>, Arc<Error>>);

pub(crate) struct CopyJob {
    pub(crate) outcomes: mpsc::UnboundedReceiver<Outcome>,
    task: AbortOnDropHandle<()>,
}

impl CopyJob {
    /// The tables must be published, and their changes spooled, before this is called.
    pub(crate) fn start(settings: Arc<Settings>, primary: Server, orders: Vec<Order>) -> Self {
        let (sender, outcomes) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            match prepare(&settings, &primary, &orders).await {
                Ok((snapshot, tables)) => {
                    let copy = |order: Order| {
                        let (settings, snapshot, tables, sender) =
                            (&settings, &snapshot, &tables, &sender);
                        async move {
                            let copied = order
                                .cancelled
                                .run_until_cancelled(copy_table(settings, snapshot, tables, &order))
                                .await;
                            let _ = copied
                                .map(|copied| sender.send((order.id, copied.map_err(Arc::new))));
                        }
                    };
                    stream::iter(orders).for_each_concurrent(settings.copy.workers, copy).await;
                }
                Err(error) => {
                    let error = Arc::new(error);
                    orders
                        .iter()
                        .for_each(|order| drop(sender.send((order.id, Err(error.clone())))));
                }
            }
        });
        Self { outcomes, task: AbortOnDropHandle::new(task) }
    }

    /// Returns once its connections have cancelled what they were waiting for.
    pub(crate) async fn stop(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

async fn prepare(
    settings: &Settings,
    primary: &Server,
    orders: &[Order],
) -> Result<(Snapshot, Described), Error> {
    let snapshot = take_snapshot(settings, primary).await?;
    let oids: Vec<Oid> = orders.iter().map(|order| order.oid).collect();
    let tables = Catalog { sql: &snapshot.sql, publications: &settings.publications() }
        .describe(&oids)
        .await?;
    Ok((snapshot, tables))
}

/// A snapshot that holds all that the primary has committed by now.
async fn take_snapshot(settings: &Settings, primary: &Server) -> Result<Snapshot, Error> {
    let Some(address) = &settings.copy_source else {
        return Ok(Snapshot::take(primary, settings.copy).await?);
    };
    let (server, sql) = (address.any_server().await?, primary.sql().await?);
    if server.sql().await?.identity().await? != sql.identity().await? {
        return Err(Error::WrongCopySource("it is another cluster or database than source.url"));
    }
    if server.is_standby && server.version < 16 {
        return Err(Error::WrongCopySource("copying from a standby needs Postgres 16 or later"));
    }
    if !server.is_standby && server.timeline().await? != primary.timeline().await? {
        return Err(Error::WrongCopySource(
            "it has been promoted, and no longer follows source.url",
        ));
    }
    let now = sql.flushed_lsn().await?;
    let hasten = async {
        loop {
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            sql.hasten_standby_slot().await;
        }
    };
    let take = async {
        loop {
            let snapshot = Snapshot::take(&server, settings.copy).await?;
            if snapshot.lsn >= now {
                return Ok(snapshot);
            }
            tracing::info!(
                behind = now.bytes_since(snapshot.lsn),
                "waiting for the standby in source.copy_url"
            );
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    };
    tokio::select! { taken = take => taken, never = hasten => never }
}

/// Decodes a worker's rows, and passes them on a few at a time.
pub(crate) fn decode_rows(
    reader: &mut RowReader,
    shape: &Shape,
    mut consume: impl FnMut(&Rows) -> Result<(), WriterError>,
) -> Result<(), Error> {
    let mut rows = RowBuilder::new(&shape.schema.columns);
    let push = |rows: &mut RowBuilder, cells: &[Cell<'_>]| {
        if shape.admits(cells) {
            shape.project(cells, |cells| rows.push(|column| cells[column]));
        }
    };
    while reader.read(|cells| push(&mut rows, cells))? {
        if rows.bytes() >= ROWS_BYTES {
            consume(&rows.finish()?)?;
        }
    }
    Ok(consume(&rows.finish()?)?)
}

/// The range for the lake's side, and as SQL for the source's. The error says why it cannot be used.
pub(crate) fn slice_of(
    table: &TableDef,
    shape: &Shape,
    range: &ColumnRange,
) -> Result<(Slice, String), String> {
    use waldelta_model::ColumnType::{
        Date, Decimal, Integer, Long, Short, Timestamp, TimestampNtz,
    };
    if table.key == RowKey::WholeRow {
        return Err("--range needs a table with a key. Resync all of it".into());
    }
    let stored = shape
        .schema
        .columns
        .iter()
        .find(|column| column.source_name == range.column && column.mask.is_none());
    let stored = stored.filter(|c| {
        matches!(
            c.column_type,
            Short | Integer | Long | Decimal { .. } | Date | Timestamp | TimestampNtz
        )
    });
    let kind = table.columns.iter().find(|column| column.name == range.column).and_then(Kind::of);
    let Some((stored, kind)) = stored.zip(kind) else {
        return Err(format!(
            "--range needs an integer, decimal, date or timestamp column, and the target has no such column {:?}",
            range.column
        ));
    };
    let unfit = || format!("a bound of --range is not a value that {:?} can hold", range.column);
    let normal = |bound: &Option<String>| {
        bound.as_ref().map(|text| kind.normalize(text).ok_or_else(unfit)).transpose()
    };
    let (from, to) = (normal(&range.from)?, normal(&range.to)?);
    let slice = Slice::new(stored, from.as_deref(), to.as_deref()).ok_or_else(unfit)?;
    let (column, cast) =
        (quote_identifier(&range.column), if kind == Kind::Exact { "::numeric" } else { "" });
    let bounds = [(">=", from), ("<", to)].into_iter();
    let bounds = bounds.filter_map(|(operator, bound)| {
        Some(format!(" AND {column} {operator} {}{cast}", quote_literal(&bound?)))
    });
    Ok((slice, format!("{column} IS NOT NULL{}", bounds.collect::<String>())))
}

async fn copy_table(
    settings: &Settings,
    snapshot: &Snapshot,
    tables: &Described,
    order: &Order,
) -> Result<Box<Copied>, Error> {
    let table = tables.get(&order.oid).and_then(|table| table.as_ref().ok());
    let table = table.filter(|table| table.is_published && table.definition.name == order.name);
    let mut table = table.ok_or(SourceError::TableChanged)?.clone();
    // The next look at the catalog finds the same misfit, and explains it.
    let (definition, misfit) = (&table.definition, |_| SourceError::TableChanged);
    hidden_columns(definition, &order.options.shaping, order.hidden.as_ref()).map_err(misfit)?;
    let shape = settings.shape(definition, &order.options).map_err(misfit)?;
    let for_workers = shape.clone();
    let source =
        CopySource { definition: definition.clone(), shaping: order.options.shaping.clone() };
    let slice;
    (slice, table.condition) = order
        .range
        .as_ref()
        .map(|range| slice_of(definition, &shape, range))
        .transpose()
        .map_err(misfit)?
        .unzip();
    let destination = order.destination.clone();
    blocking(move || check_ownership(&destination)).await?;

    tracing::info!(table = order.name.to_string(), snapshot = %snapshot.lsn, "copying");
    let destination = order.destination.clone();
    let work = move |reader: &mut RowReader| {
        let mut files = FileWriter::new(&destination, &for_workers.schema);
        decode_rows(reader, &for_workers, |rows| files.write(rows))?;
        Ok::<_, Error>(files.finish()?)
    };
    let files = snapshot.read(&table, work).await?.into_iter().flatten().collect();

    let staged = match slice {
        Some(mut slice) => {
            slice.files = files;
            Staged::Slice(slice)
        }
        None => {
            let source = serde_json::to_string(&source).unwrap_or_default();
            let (destination, schema) = (order.destination.clone(), shape.schema.clone());
            Staged::Table(
                blocking(move || TableWriter::replace(&destination, schema, files, source))
                    .await?
                    .into(),
            )
        }
    };
    Ok(Box::new(Copied {
        snapshot: snapshot.lsn,
        snapshot_time: snapshot.time,
        table,
        shape,
        staged,
    }))
}
