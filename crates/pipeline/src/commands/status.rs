use serde::Serialize;
use waldelta_model::{Lsn, TableName, Target};
use waldelta_state::{
    Checkpoint, Consumer, CopyProgress, Status, TargetRecord, Unwritten, Verification,
};
use waldelta_wal_reader::{Slot, Sql};

use super::forget::has_vanished;
use super::inventory::Inventory;
use crate::{Error, Gap, Pipeline};
use waldelta_replication::runtime::MICROS_BEFORE_2000;

#[derive(Debug, Serialize)]
pub struct StatusReport {
    /// None before the first run.
    pub lsn: Option<Lsn>,
    /// This and the next two are None if the source cannot be reached.
    pub running: Option<bool>,
    pub lag_bytes: Option<u64>,
    pub retained_wal_bytes: Option<u64>,
    /// None too if the server sets no limit.
    pub wal_room_bytes: Option<u64>,
    /// When the source committed the last transaction that the lake has.
    pub last_commit: Option<String>,
    /// What stops the whole pipeline, and what to do.
    pub problem: Option<String>,
    pub tables: Vec<TableStatus>,
    /// Targets that are no longer written, and are still in the lake.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unwritten: Vec<UnwrittenTarget>,
}

#[derive(Debug, Serialize)]
pub struct UnwrittenTarget {
    pub name: String,
    pub target: Target,
    pub location: String,
    pub version: u64,
    pub reason: String,
    #[serde(skip)]
    pub source: TableName,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TableState {
    Copying,
    Streaming,
    Skipped,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct TableStatus {
    pub name: String,
    pub target: Target,
    pub location: String,
    pub state: TableState,
    pub version: Option<u64>,
    pub rows: Option<u64>,
    /// When that version was committed.
    pub written_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub consumers: Vec<ConsumerStatus>,
    /// The slot keeps the WAL from here on for this table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holds_wal_from: Option<Lsn>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<GapStatus>,
    #[serde(skip)]
    pub(crate) earlier_gaps: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late_rows: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rescued_values: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verified: Option<Verified>,
    /// Of a copy that has been under way for a while.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<CopyProgress>,
    /// For each part that is not replicated, why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    #[serde(skip)]
    pub source: TableName,
}

#[derive(Debug, Serialize)]
pub struct GapStatus {
    pub until: Lsn,
    pub time: String,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Verified {
    pub time: String,
    pub equal: bool,
    #[serde(skip)]
    pub(crate) millis: u64,
}

#[derive(Clone)]
pub(crate) struct SourceStatus {
    pub(crate) slot: Option<Slot>,
    pub(crate) flushed: Lsn,
    /// Why a service that holds no slot is waiting to try again, if one is.
    retrying: Option<String>,
}

/// What the state has besides the checkpoint.
#[derive(Clone, Default)]
pub(crate) struct Records {
    consumers: Vec<Consumer>,
    verifications: Vec<Verification>,
}

fn time_text(micros: i64) -> String {
    chrono::DateTime::from_timestamp_micros(micros)
        .unwrap_or_default()
        .to_rfc3339_opts(chrono::SecondsFormat::Micros, true)
}

#[derive(Debug, Serialize)]
pub struct ConsumerStatus {
    pub name: String,
    /// The last one that it has dealt with.
    pub version: u64,
    pub lag_versions: u64,
}

impl Pipeline {
    /// Works whether or not the service runs, and without the source.
    pub async fn status(&self) -> Result<StatusReport, Error> {
        let source = async { self.source_status(&self.context.connect().await?).await };
        let source = source
            .await
            .inspect_err(|error| {
                if self.has_source() {
                    tracing::warn!(reason = %error, "showing the lake's side only")
                }
            })
            .ok();
        // Read after the slot, which follows it.
        let checkpoint = self.context.state.load().await?.map(|(_, checkpoint)| checkpoint);
        let unwritten = Inventory::unwritten(self, checkpoint.as_ref()).await?;

        let confirmed = source.as_ref().and_then(|source| source.slot.as_ref()?.confirmed);
        let limit = checkpoint.as_ref().and_then(Checkpoint::slot_limit);
        let ahead = confirmed.zip(limit).filter(|(slot, lake)| slot > lake);
        let mut report = self.report(checkpoint, source, &self.records().await?);
        report.unwritten = unwritten.into_iter().map(|it| self.unwritten_status(it)).collect();
        report.problem = report
            .problem
            .or(ahead.map(|(slot, lake)| Error::Gap(Gap::SlotAhead { slot, lake }).to_string()));
        Ok(report)
    }

    pub(crate) async fn source_status(&self, sql: &Sql) -> Result<SourceStatus, Error> {
        let slot = sql.slot(&self.context.settings.name).await?;
        let retrying = match &slot {
            Some(slot) if slot.active => None,
            _ => sql.announced_retry(&self.context.settings.name).await?,
        };
        Ok(SourceStatus { slot, flushed: sql.flushed_lsn().await?, retrying })
    }

    /// Of this machine's disks. A cache folder that does not exist is some other machine's.
    fn full_disk(&self) -> Option<String> {
        let cache = self
            .context
            .settings
            .check_cache_space()
            .err()
            .filter(|_| self.context.settings.cache_dir.exists());
        self.context.lake.check_space().err().map(|error| error.to_string()).or(cache)
    }

    pub(crate) async fn records(&self) -> Result<Records, Error> {
        let (consumers, verifications) =
            tokio::try_join!(self.context.state.consumers(), self.context.state.verifications())?;
        Ok(Records { consumers, verifications })
    }

    pub(crate) fn report(
        &self,
        checkpoint: Option<Checkpoint>,
        source: Option<SourceStatus>,
        records: &Records,
    ) -> StatusReport {
        let (lsn, slot) = (
            checkpoint.as_ref().and_then(|checkpoint| checkpoint.lsn),
            source.as_ref().map(|source| source.slot.as_ref()),
        );
        let gap = match slot.filter(|_| lsn.is_some()) {
            Some(None) => Some(Gap::SlotMissing),
            Some(Some(slot)) => slot.invalidated.clone().map(Gap::SlotInvalidated),
            None => None,
        };
        let last = checkpoint.as_ref().and_then(|checkpoint| checkpoint.last_transaction);
        let undecodable = checkpoint
            .as_ref()
            .and_then(|checkpoint| checkpoint.undecodable.clone())
            .map(Gap::Undecodable);
        let (targets, unwritten) =
            checkpoint.map(|it| (it.targets, it.unwritten)).unwrap_or_default();
        let retrying = source.as_ref().and_then(|source| source.retrying.as_ref());

        StatusReport {
            lsn,
            running: slot.map(|slot| slot.is_some_and(|slot| slot.active) || retrying.is_some()),
            lag_bytes: source
                .as_ref()
                .zip(lsn)
                .map(|(source, lsn)| source.flushed.bytes_since(lsn)),
            retained_wal_bytes: slot.and_then(|slot| slot?.retained_bytes),
            wal_room_bytes: slot.and_then(|slot| slot?.room_bytes),
            last_commit: last.map(|last| time_text(last.time + MICROS_BEFORE_2000)),
            problem: (gap.or(undecodable).map(|gap| Error::Gap(gap).to_string()))
                .or_else(|| self.full_disk())
                .or(retrying.map(|reason| format!("the service is trying again, since {reason}"))),
            unwritten: unwritten.into_iter().map(|it| self.unwritten_status(it)).collect(),
            tables: targets
                .into_iter()
                .map(|(target, record)| self.table_status(target, record, records))
                .collect(),
        }
    }

    fn unwritten_status(&self, (target, record): (Target, Unwritten)) -> UnwrittenTarget {
        let location = self.context.lake.child(target.as_str()).location().to_owned();
        let Unwritten { name, version, reason } = record;
        UnwrittenTarget { name: name.to_string(), source: name, target, location, version, reason }
    }

    fn table_status(
        &self,
        target: Target,
        record: TargetRecord,
        Records { consumers, verifications }: &Records,
    ) -> TableStatus {
        let ignored = "it appeared later, and new_tables is \"ignore\". Name it in [[tables]], or run `waldelta resync` on it";
        let has_vanished = has_vanished(&record);
        let (state, reason) = match record.status {
            Status::Streaming(covered) => {
                (TableState::Streaming, covered.stalled.map(|reason| format!("stalled: {reason}")))
            }
            Status::Copying { reason } => (TableState::Copying, Some(reason)),
            Status::Skipped { reason } if has_vanished => {
                (TableState::Skipped, Some(format!("{reason}. {}", Unwritten::advice(&target))))
            }
            Status::Skipped { reason } => (TableState::Skipped, Some(reason)),
            Status::Ignored => (TableState::Skipped, Some(ignored.into())),
            Status::Failed { reason, .. } => (TableState::Failed, Some(reason)),
        };
        let (name, location) = (
            record.name.to_string(),
            self.context.lake.child(target.as_str()).location().to_owned(),
        );
        let status = |consumer: &Consumer| {
            let lag_versions = record.version.unwrap_or(0).saturating_sub(consumer.version);
            ConsumerStatus { name: consumer.name.clone(), version: consumer.version, lag_versions }
        };
        TableStatus {
            consumers: consumers
                .iter()
                .filter(|consumer| consumer.target == target)
                .map(status)
                .collect(),
            holds_wal_from: record.retained.hold.map(|hold| hold.lsn),
            gaps: record
                .retained
                .lapses
                .into_iter()
                .map(|lapse| GapStatus {
                    until: lapse.until,
                    time: time_text(lapse.time),
                    reason: lapse.reason,
                })
                .collect(),
            earlier_gaps: record.retained.earlier_lapses,
            late_rows: record.retained.late_rows,
            rescued_values: record.rescued_values,
            verified: verifications.iter().find(|last| last.target == target).map(|last| {
                Verified {
                    time: time_text(last.time as i64 * 1000),
                    equal: last.equal,
                    millis: last.time,
                }
            }),
            progress: record.copied,
            left_out: record.parts.left_out,
            source: record.name,
            name,
            target,
            location,
            state,
            version: record.version,
            rows: record.rows,
            written_at: record.written_at.map(|millis| time_text(millis as i64 * 1000)),
            reason,
        }
    }
}
