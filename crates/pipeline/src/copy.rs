//! Copies a group of tables at one snapshot into staged files. It runs beside the stream, and
//! outlives the stream's reconnections.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;
use waldelta_model::{Lsn, Oid, TableDef, TableName, TableSchema, TypeOverride};
use waldelta_wal_reader::{Catalog, Described, RowReader, Server, Snapshot, SourceError, Table};
use waldelta_writer::{
    Destination, FileWriter, RowBuilder, Rows, TableWriter, WriterError, check_ownership,
};

use crate::mapping::table_schema;
use crate::{Error, Settings, blocking};

const ROWS_BYTES: usize = 2 << 20;

pub(crate) struct Order {
    pub(crate) id: Uuid,
    pub(crate) oid: Oid,
    pub(crate) name: TableName,
    pub(crate) types: BTreeMap<String, TypeOverride>,
    pub(crate) destination: Destination,
    pub(crate) cancelled: CancellationToken,
}

pub(crate) struct Copied {
    pub(crate) snapshot: Lsn,
    pub(crate) table: Table,
    pub(crate) schema: TableSchema,
    pub(crate) writer: TableWriter,
}

/// Goes into the copy's commit, so that a copy that landed just before a crash is not made again.
#[derive(Serialize, Deserialize)]
pub(crate) struct CopySource {
    pub(crate) definition: TableDef,
    pub(crate) types: BTreeMap<String, TypeOverride>,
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
                        let (snapshot, tables, sender) = (&snapshot, &tables, &sender);
                        async move {
                            let copied = order
                                .cancelled
                                .run_until_cancelled(copy_table(snapshot, tables, &order))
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
    schema: &TableSchema,
    mut consume: impl FnMut(&Rows) -> Result<(), WriterError>,
) -> Result<(), Error> {
    let mut rows = RowBuilder::new(&schema.columns);
    while reader.read(|cells| rows.push(|column| cells[column]))? {
        if rows.bytes() >= ROWS_BYTES {
            consume(&rows.finish()?)?;
        }
    }
    Ok(consume(&rows.finish()?)?)
}

async fn copy_table(
    snapshot: &Snapshot,
    tables: &Described,
    order: &Order,
) -> Result<Box<Copied>, Error> {
    let table = tables.get(&order.oid).and_then(|table| table.as_ref().ok());
    let table = table.filter(|table| table.is_published && table.definition.name == order.name);
    let table = table.ok_or(SourceError::TableChanged)?;
    let schema = Arc::new(
        table_schema(&table.definition, &order.types).map_err(|_| SourceError::TableChanged)?,
    );
    let destination = order.destination.clone();
    blocking(move || check_ownership(&destination)).await?;

    tracing::info!(table = order.name.to_string(), snapshot = %snapshot.lsn, "copying");
    let (destination, columns) = (order.destination.clone(), schema.clone());
    let work = move |reader: &mut RowReader| {
        let mut files = FileWriter::new(&destination, &columns);
        decode_rows(reader, &columns, |rows| files.write(rows))?;
        Ok::<_, Error>(files.finish()?)
    };
    let files = snapshot.read(table, work).await?.into_iter().flatten().collect();

    let source = CopySource { definition: table.definition.clone(), types: order.types.clone() };
    let source = serde_json::to_string(&source).unwrap_or_default();
    let (destination, columns) = (order.destination.clone(), schema.clone());
    let writer =
        blocking(move || TableWriter::replace(&destination, columns, files, source)).await?;
    Ok(Box::new(Copied {
        snapshot: snapshot.lsn,
        table: table.clone(),
        schema: (*schema).clone(),
        writer,
    }))
}
