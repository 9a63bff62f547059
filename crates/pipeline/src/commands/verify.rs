//! Compares source and lake at one LSN: takes a snapshot, has the writer close a batch exactly
//! there, and compares the snapshot with the versions that the batch left.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use waldelta_model::{Lsn, Mode, Target};
use waldelta_state::{Answer, Ask, Checkpoint, Request, Status, TargetRecord, Verification};
use waldelta_wal_reader::{
    Catalog, NamePattern, Progress, RowReader, Server, Snapshot, SourceError, Table,
};
use waldelta_writer::{
    Destination, Difference, DifferenceKind, Rows, Sample, TableVersion, Tally, WriterError,
};

use super::{choose, is_replicated, pass_over_kept_rows};
use crate::{Error, Pipeline};
use waldelta_replication::Shape;
use waldelta_replication::decode_rows;
use waldelta_replication::fingerprint::{Verdict, compare};
use waldelta_replication::runtime::blocking;
use waldelta_replication::runtime::now_millis;
use waldelta_replication::selection::advice;
use waldelta_replication::selection::{Members, Selector, describe_wanted};
use waldelta_replication::{Marker, PIN_PATIENCE};

const LISTED_DIFFERENCES: usize = 100;
/// Snapshots to try for a table that DDL or a rebuild keeps taking away.
const ATTEMPTS: usize = 5;
const LAKE_READERS: usize = 2;

#[derive(Debug, Default, Serialize)]
pub struct VerifyReport {
    /// Of the last snapshot. A table that had to be tried again has a later one than the others.
    pub lsn: Lsn,
    pub tables: Vec<TableComparison>,
}

#[derive(Debug, Serialize)]
pub struct TableComparison {
    pub name: String,
    pub target: Target,
    pub lsn: Lsn,
    pub version: u64,
    pub source_rows: u64,
    pub lake_rows: u64,
    pub equal: bool,
    /// Whether it differed, and was rebuilt before this comparison.
    pub repaired: bool,
    /// Whether the two have other columns, so that no rows were compared.
    pub columns_differ: bool,
    /// Set if a file of the table is missing, unreadable or overwritten.
    pub damage: Option<String>,
    /// The first hundred.
    pub differences: Vec<Difference>,
}

/// Takes in rows on several threads, each with a clone of its own.
trait Accumulator: Clone + Send + Sync + 'static {
    fn add(&mut self, rows: &Rows) -> Result<(), WriterError>;
    fn merge(&mut self, other: Self);
}

impl Accumulator for Tally {
    fn add(&mut self, rows: &Rows) -> Result<(), WriterError> {
        Tally::add(self, rows)
    }

    fn merge(&mut self, other: Self) {
        Tally::merge(self, other);
    }
}

impl Accumulator for Sample {
    fn add(&mut self, rows: &Rows) -> Result<(), WriterError> {
        Sample::add(self, rows)
    }

    fn merge(&mut self, other: Self) {
        Sample::merge(self, other);
    }
}

struct Sides<'a> {
    snapshot: &'a Snapshot,
    table: &'a Table,
    progress: &'a Arc<Progress>,
    shape: Shape,
    lake: Arc<TableVersion>,
}

impl Sides<'_> {
    /// Reads both sides once. Returns what the source and the lake gave.
    async fn read<A: Accumulator>(&self, empty: A) -> Result<(A, A), Error> {
        let merge = |mut all: A, part: A| {
            all.merge(part);
            all
        };
        let (start, shape) = (empty.clone(), self.shape.clone());
        let source =
            self.snapshot.read(self.table, self.progress, move |reader: &mut RowReader| {
                let mut part = start.clone();
                decode_rows(reader, &shape, None, |rows| part.add(rows)).map(|_| part)
            });
        let read_file = |file| {
            let (lake, schema, mut part) =
                (self.lake.clone(), self.shape.schema.clone(), empty.clone());
            blocking(move || lake.read(file, &schema, |rows| part.add(&rows)).map(|()| part))
        };
        let files =
            stream::iter(0..self.lake.file_count()).map(read_file).buffer_unordered(LAKE_READERS);
        let lake = files
            .map_err(Error::from)
            .try_fold(empty.clone(), |all, part| async move { Ok(merge(all, part)) });
        let (source, lake) = tokio::try_join!(source, lake)?;
        Ok((source.into_iter().fold(empty.clone(), merge), lake))
    }

    async fn compare(&self, report: &mut TableComparison, ignore_extra: bool) -> Result<(), Error> {
        let (source, lake) = self.read(Tally::new(self.shape.schema.clone())).await?;
        (report.source_rows, report.lake_rows) = (source.rows(), lake.rows());
        for sample in source.samples(&lake) {
            let (source, lake) = self.read(sample).await?;
            let matters =
                |difference: &Difference| !ignore_extra || difference.kind != DifferenceKind::Extra;
            report.differences.extend(source.differences(lake).into_iter().filter(matters));
            if report.differences.len() >= LISTED_DIFFERENCES {
                report.differences.truncate(LISTED_DIFFERENCES);
                break;
            }
        }
        report.equal = report.differences.is_empty() && report.damage.is_none();
        Ok(())
    }

    /// For `append`, which rightly has rows that the source has since changed or removed.
    async fn find_missing(&self, report: &mut TableComparison) -> Result<(), Error> {
        let (lake, shape) = (self.lake.clone(), self.shape.clone());
        let schema = shape.schema.clone();
        let keys = blocking(move || lake.keys(&schema)).await?;
        let work = move |reader: &mut RowReader| {
            let (mut count, mut missing) = (0, Vec::new());
            decode_rows(reader, &shape, None, |rows| {
                count += rows.len() as u64;
                keys.iter().try_for_each(|keys| {
                    keys.missing(rows, LISTED_DIFFERENCES - missing.len())
                        .map(|more| missing.extend(more))
                })
            })?;
            Ok::<_, Error>((count, missing, keys.is_some()))
        };
        let mut has_keys = true;
        for (count, missing, by_key) in self.snapshot.read(self.table, self.progress, work).await? {
            (report.source_rows, has_keys) = (report.source_rows + count, by_key);
            report.differences.extend(missing);
        }
        report.differences.truncate(LISTED_DIFFERENCES);
        report.lake_rows = self.lake.rows();
        report.equal = report.differences.is_empty()
            && report.damage.is_none()
            && (has_keys || report.lake_rows >= report.source_rows);
        Ok(())
    }
}

impl Pipeline {
    /// With `repair`, rebuilds the tables that differ and compares them again.
    pub async fn verify(
        &self,
        names: &[String],
        repair: bool,
        stop: &CancellationToken,
    ) -> Result<VerifyReport, Error> {
        let pipeline = self.as_last_run().await?;
        let command = async {
            let mut report = pipeline
                .verify_tables(|checkpoint| choose(checkpoint, names, is_replicated))
                .await?;
            let differing = report.tables.iter().filter(|table| repair && !table.equal);
            let mut differing: Vec<Target> = differing.map(|table| table.target.clone()).collect();
            if repair {
                pass_over_kept_rows(&pipeline.stored().await?, &mut differing);
            }
            if !differing.is_empty() {
                tracing::info!(tables = ?Vec::from_iter(differing.iter().map(Target::as_str)), "repairing");
                pipeline
                    .request(vec![Ask::Resync { targets: differing.clone(), is_repair: true }])
                    .await?;
                let again = pipeline.verify_tables(|_| Ok(differing.clone())).await?;
                for table in again.tables {
                    if let Some(before) =
                        report.tables.iter_mut().find(|before| before.target == table.target)
                    {
                        // A table that has failed for a reason that only `resync` overrides is as it was.
                        *before = TableComparison {
                            repaired: table.equal || table.version != before.version,
                            ..table
                        };
                    }
                }
                report.lsn = again.lsn;
            }
            report.tables.sort_by(|a, b| a.target.cmp(&b.target));
            Ok(report)
        };
        pipeline.with_writer(stop, command).await
    }

    pub(crate) async fn verify_tables(
        &self,
        targets: impl Fn(&Checkpoint) -> Result<Vec<Target>, Error>,
    ) -> Result<VerifyReport, Error> {
        let (mut report, mut left) = (VerifyReport::default(), None::<Vec<Target>>);
        for attempt in 1.. {
            let checkpoint = self.await_cut(None, None).await?;
            let targets = match left.take() {
                Some(left) => left,
                None => targets(&checkpoint)?,
            };
            let server = self.context.settings.source.primary().await?;
            let (snapshot, versions) = match self.pin(&server).await {
                // The long transaction may have been a single one.
                Err(Error::SlowSnapshot(_)) => self.pin(&server).await?,
                pinned => pinned?,
            };
            report.lsn = snapshot.lsn;
            if self.stored_selection().await? != self.context.settings.selection {
                return Err(Error::Reconfigured);
            }
            for target in targets {
                match self
                    .verify_table(
                        &server,
                        &snapshot,
                        &checkpoint,
                        &target,
                        versions.get(&target).copied(),
                    )
                    .await
                {
                    Ok(comparison) => {
                        self.context
                            .state
                            .put_verification(&Verification {
                                target,
                                time: now_millis(),
                                equal: comparison.equal,
                            })
                            .await?;
                        report.tables.push(comparison);
                    }
                    Err(Error::Source(SourceError::TableChanged | SourceError::GaveWay { .. }))
                        if attempt < ATTEMPTS =>
                    {
                        left.get_or_insert_default().push(target);
                    }
                    Err(error @ Error::TablesFailed(_)) => return Err(error),
                    Err(error) => {
                        return Err(Error::NotVerified {
                            table: target.to_string(),
                            reason: error.to_string(),
                        });
                    }
                }
            }
            if left.is_none() {
                break;
            }
        }
        Ok(report)
    }

    async fn pin(&self, server: &Server) -> Result<(Snapshot, BTreeMap<Target, u64>), Error> {
        // A snapshot waits for the transactions that are open. A first one outlasts the long ones
        // while the stream still runs, and shows how long they are.
        let started = Instant::now();
        drop(Snapshot::take(server, self.context.settings.copy).await?);
        let patience = (*PIN_PATIENCE.start() + 2 * started.elapsed()).min(*PIN_PATIENCE.end());
        let pin = |lsn| Ask::Pin { lsn, patience_ms: patience.as_millis() as u64 };
        let (sql, request) = (server.sql().await?, self.file(pin(None)).await?);
        self.mark(&sql, Marker::Requests).await?;
        let started = Instant::now();
        let snapshot = Snapshot::take(server, self.context.settings.copy).await?;
        let was_slow = started.elapsed() > patience;
        self.context
            .state
            .put_request(&Request { ask: pin(Some(snapshot.lsn)), ..request.clone() })
            .await?;
        self.mark(&sql, Marker::Requests).await?;
        match self.await_answer(request.id).await? {
            Answer::Pinned { versions } if versions.is_empty() && was_slow => {
                Err(Error::SlowSnapshot(patience))
            }
            Answer::Pinned { versions } => Ok((snapshot, versions)),
            Answer::Maintained { .. } => Ok((snapshot, BTreeMap::new())),
        }
    }

    async fn verify_table(
        &self,
        server: &Server,
        snapshot: &Snapshot,
        checkpoint: &Checkpoint,
        target: &Target,
        pinned: Option<u64>,
    ) -> Result<TableComparison, Error> {
        let record @ TargetRecord { name, status, version, kept_partitions, .. } =
            checkpoint.targets.get(target).ok_or(SourceError::TableChanged)?;
        let stopped = match status {
            Status::Failed { reason, .. } | Status::Skipped { reason } => Some(reason.clone()),
            Status::Ignored => Some("it is not replicated".into()),
            _ => None,
        };
        let cannot = || match &stopped {
            Some(reason) => Error::TablesFailed(vec![(name.to_string(), reason.clone())]),
            None => SourceError::TableChanged.into(),
        };
        // A table that has stopped is compared as it stands.
        if pinned.is_none() && (stopped.is_none() || version.is_none()) {
            return Err(cannot());
        }
        let publications = self.context.settings.publications();
        let catalog = Catalog::new(&snapshot.sql, &publications);
        let selector = Selector::new(&self.context.settings.selection);
        let is_merged =
            selector.options_at(target, name).is_some_and(|options| options.shaping.merge);
        let listed = catalog
            .list(&if is_merged {
                selector.patterns()
            } else {
                vec![NamePattern::Exact(name.clone())]
            })
            .await?;
        let wanted = selector.resolve(&listed).wanted.remove(target).ok_or_else(cannot)?;
        let (asked, options) = ([(&wanted, record.stored_definition())], &wanted.options);
        let found =
            describe_wanted(catalog, &asked, &mut Members::default()).await?.pop().flatten();
        let table = found.and_then(Result::ok).ok_or_else(cannot)?;
        let shape =
            self.context.settings.shape(&table.definition, options).map_err(|_| cannot())?;
        for warning in advice::missing_from_target(&table) {
            tracing::warn!(table = name.to_string(), "{}", warning.replace(char::is_control, " "));
        }

        let destination =
            Destination::new(self.context.owner(checkpoint), &self.context.lake, target);
        let lake = blocking(move || TableVersion::open(&destination, pinned)).await;
        let mut report = TableComparison {
            name: name.to_string(),
            target: target.clone(),
            lsn: snapshot.lsn,
            version: lake.as_ref().map_or(0, |lake| lake.version),
            source_rows: 0,
            lake_rows: 0,
            equal: false,
            repaired: false,
            columns_differ: lake.as_ref().is_ok_and(|lake| !lake.has_columns_of(&shape.schema)),
            damage: lake.as_ref().ok().and_then(|lake| lake.damage.clone()),
            differences: Vec::new(),
        };
        let (mode, progress) =
            (shape.schema.mode, &self.context.monitor.start_task(format!("verifying {name}")));
        let compared = match lake {
            Ok(_) if report.columns_differ => Ok(()),
            Ok(lake) if mode == Mode::Append => {
                Sides { snapshot, table: &table, progress, shape, lake: lake.into() }
                    .find_missing(&mut report)
                    .await
            }
            Ok(lake) => {
                let (schema, shape) = (shape.schema.clone(), shape.plain());
                match blocking(move || lake.current_rows(&schema)).await {
                    Ok(lake) => {
                        Sides { snapshot, table: &table, progress, shape, lake: lake.into() }
                            .compare(&mut report, !kept_partitions.is_empty())
                            .await
                    }
                    Err(error) => Err(error.into()),
                }
            }
            Err(error) => Err(error.into()),
        };
        match compared {
            Err(Error::Writer(
                error @ (WriterError::Damaged { .. } | WriterError::Altered { .. }),
            )) => report.damage = Some(error.to_string()),
            Err(Error::Source(error)) if error.code() == Some("42703") => {
                return Err(SourceError::TableChanged.into());
            }
            other => other?,
        }

        // Some DDL is not MVCC-safe, and the lake may have a column that is newer than the snapshot.
        if !report.equal {
            let sql = server.sql().await?;
            let now =
                describe_wanted(Catalog::new(&sql, &publications), &asked, &mut Members::default())
                    .await?
                    .pop()
                    .flatten();
            let unchanged = Verdict::InPlace { added: Vec::new(), removed: Default::default() };
            let is_same = |now: &Table| {
                compare(&table.definition, &now.definition, mode) == unchanged
                    && now.definition.columns.len() == table.definition.columns.len()
            };
            if !now.is_some_and(|now| now.as_ref().is_ok_and(is_same)) {
                return Err(SourceError::TableChanged.into());
            }
        }
        Ok(report)
    }
}
