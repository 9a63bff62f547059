use serde::Serialize;
use waldelta_model::{Lsn, TableName, Target};
use waldelta_state::{Consumer, Status, TargetRecord};

use crate::{Error, Pipeline};

#[derive(Debug, Serialize)]
pub struct StatusReport {
    /// None before the first run.
    pub lsn: Option<Lsn>,
    /// This and the next two are None if the source cannot be reached.
    pub running: Option<bool>,
    pub lag_bytes: Option<u64>,
    pub retained_wal_bytes: Option<u64>,
    pub tables: Vec<TableStatus>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub consumers: Vec<ConsumerStatus>,
    #[serde(skip)]
    pub source: TableName,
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
        let checkpoint = self.state.load().await?.map(|(_, checkpoint)| checkpoint);
        let lsn = checkpoint.as_ref().and_then(|checkpoint| checkpoint.lsn);
        let source = async {
            let sql = self.connect().await?;
            Ok::<_, Error>((sql.slot(&self.settings.name).await?, sql.flushed_lsn().await?))
        };
        let source = source
            .await
            .inspect_err(|error| tracing::warn!(reason = %error, "showing the lake's side only"))
            .ok();
        let targets = checkpoint.map(|checkpoint| checkpoint.targets).unwrap_or_default();
        let consumers = self.state.consumers().await?;
        Ok(StatusReport {
            lsn,
            running: source.as_ref().map(|(slot, _)| slot.as_ref().is_some_and(|slot| slot.active)),
            lag_bytes: source.as_ref().zip(lsn).map(|((_, now), lsn)| now.bytes_since(lsn)),
            retained_wal_bytes: source.and_then(|(slot, _)| slot?.retained_bytes),
            tables: targets
                .into_iter()
                .map(|(target, record)| self.table_status(target, record, &consumers))
                .collect(),
        })
    }

    fn table_status(
        &self,
        target: Target,
        record: TargetRecord,
        consumers: &[Consumer],
    ) -> TableStatus {
        let ignored = "it appeared later, and new_tables is \"ignore\". Name it in [[tables]], or run `waldelta resync` on it";
        let (state, reason) = match record.status {
            Status::Streaming(covered) => {
                (TableState::Streaming, covered.stalled.map(|reason| format!("stalled: {reason}")))
            }
            Status::Copying { reason } => (TableState::Copying, Some(reason)),
            Status::Skipped { reason } => (TableState::Skipped, Some(reason)),
            Status::Ignored => (TableState::Skipped, Some(ignored.into())),
            Status::Failed { reason, .. } => (TableState::Failed, Some(reason)),
        };
        let (name, location) =
            (record.name.to_string(), self.lake.child(target.as_str()).location().to_owned());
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
            source: record.name,
            name,
            target,
            location,
            state,
            version: record.version,
            rows: record.rows,
            reason,
        }
    }
}
