//! Prometheus metrics. They are put together for each scrape, so a table that has gone leaves no series.
//! `docs/operating.md` describes each.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use prometheus::core::Collector;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Histogram, TextEncoder};
use waldelta_writer::Counts;

use crate::{Standing, StatusReport, TableState, TableStatus};
use waldelta_replication::monitor::{Monitor, TableCounters};

type Labels<'a> = &'a [(&'a str, &'a str)];

pub(crate) struct Page<'a> {
    pipeline: &'a str,
    families: BTreeMap<&'static str, MetricFamily>,
}

fn label((name, value): (&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value.into());
    pair
}

impl<'a> Page<'a> {
    pub(crate) fn new(pipeline: &'a str) -> Self {
        Self { pipeline, families: BTreeMap::new() }
    }

    pub(crate) fn into_text(self) -> String {
        TextEncoder::new()
            .encode_to_string(&Vec::from_iter(self.families.into_values()))
            .unwrap_or_default()
    }

    /// A name that ends in `_total` is a counter's.
    pub(crate) fn put(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        value: Option<f64>,
    ) {
        let Some(value) = value else { return };
        let (family, mut metric) = (self.families.entry(name).or_default(), Metric::default());
        family.set_name(format!("waldelta_{name}"));
        family.set_help(help.into());
        metric.set_label(
            [("pipeline", self.pipeline)].iter().chain(labels).copied().map(label).collect(),
        );
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            family.set_field_type(MetricType::COUNTER);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            family.set_field_type(MetricType::GAUGE);
        }
        family.mut_metric().push(metric);
    }

    fn table(
        &mut self,
        table: &TableStatus,
        TableCounters { counts, rebuilds }: TableCounters,
        watermark: Option<f64>,
    ) {
        let own = [("table", &*table.name), ("target", table.target.as_str())];
        let with = |name, value| [own[0], own[1], (name, value)];
        let states = [
            ("copying", TableState::Copying),
            ("streaming", TableState::Streaming),
            ("skipped", TableState::Skipped),
            ("failed", TableState::Failed),
        ];
        for (name, state) in states {
            self.put(
                "table_state",
                "Whether the table is in this state",
                &with("state", name),
                flag(table.state == state),
            );
        }
        let is_streaming = table.state == TableState::Streaming;
        self.put(
            "table_watermark_seconds",
            "The table has all commits up to this Unix time",
            &own,
            watermark.filter(|_| is_streaming),
        );
        self.put("table_rows", "Rows in the Delta table", &own, table.rows.and_then(count));
        self.put("table_version", "Its newest Delta version", &own, table.version.and_then(count));
        self.put(
            "table_stalled",
            "Whether writing to it fails at present",
            &own,
            flag(is_streaming && table.reason.is_some()),
        );
        self.put(
            "table_holds_wal",
            "Whether it keeps the slot back",
            &own,
            flag(table.holds_wal_from.is_some()),
        );
        self.put(
            "table_gaps",
            "Stretches in which changes may have gone unrecorded",
            &own,
            count(table.gaps.len() as u64 + table.earlier_gaps),
        );
        self.put(
            "table_left_out_parts",
            "Partitions or merged tables that are not replicated",
            &own,
            count(table.left_out.len() as u64),
        );
        if let Some(progress) = table.progress {
            self.put(
                "copy_rows",
                "Rows that its unfinished copy has read",
                &own,
                count(progress.rows),
            );
            self.put(
                "copy_expected_rows",
                "Rows that this copy is expected to read in all",
                &own,
                count(progress.expected_rows),
            );
            self.put(
                "copy_remaining_seconds",
                "How long that will take at the pace so far",
                &own,
                progress.seconds_left.and_then(count),
            );
        }
        let Counts { copied, inserted, updated, deleted, truncates, rescued_values } = counts;
        for (operation, rows) in [
            ("copy", copied),
            ("insert", inserted),
            ("update", updated),
            ("delete", deleted),
            ("truncate", truncates),
        ] {
            self.put(
                "rows_total",
                "Changes that were committed to the lake",
                &with("operation", operation),
                count(rows),
            );
        }
        self.put("rebuilds_total", "Copies that landed after the first", &own, count(rebuilds));
        self.put(
            "rescued_values_total",
            "Values that went to _rescued",
            &own,
            count(rescued_values),
        );
        self.put(
            "late_rows_total",
            "Rows that were older than the window of dedupe",
            &own,
            table.late_rows.and_then(count),
        );
        if let Some(verified) = &table.verified {
            self.put(
                "verify_equal",
                "Whether the last verify found the table equal",
                &own,
                flag(verified.equal),
            );
            self.put(
                "verify_timestamp_seconds",
                "When that was",
                &own,
                Some(verified.millis as f64 / 1e3),
            );
        }
        for consumer in &table.consumers {
            self.put(
                "consumer_lag_versions",
                "Versions that the consumer has yet to read",
                &with("consumer", &consumer.name),
                count(consumer.lag_versions),
            );
        }
    }
}

pub(crate) fn flag(is: bool) -> Option<f64> {
    Some(is.into())
}

pub(crate) fn count(number: u64) -> Option<f64> {
    Some(number as f64)
}

pub(crate) fn render(
    pipeline: &str,
    monitor: &Monitor,
    status: &StatusReport,
    is_healthy: bool,
    has_taken_reload: bool,
    index_bytes: u64,
) -> String {
    let (mut page, standing, counters) =
        (Page::new(pipeline), *monitor.standing.borrow(), &monitor.counters);
    let seen = monitor.seen();
    page.put("build_info", "The release", &[("version", env!("CARGO_PKG_VERSION"))], flag(true));
    page.put(
        "writer",
        "Whether this process is the pipeline's writer",
        &[],
        flag(standing == Standing::Writer),
    );
    page.put("healthy", "Whether the main loop makes progress", &[], flag(is_healthy));
    page.put("source_up", "Whether the source answers", &[], flag(status.running.is_some()));
    page.put(
        "config_reload_success",
        "Whether the last reload was taken",
        &[],
        flag(has_taken_reload),
    );
    page.put(
        "retries_total",
        "Faults after which something was tried again",
        &[],
        count(counters.retries.load(Relaxed)),
    );
    page.put(
        "replays_total",
        "Times that the stream was read again for a table",
        &[],
        count(counters.replays.load(Relaxed)),
    );
    page.put(
        "bulk_read_bytes_total",
        "Bytes of backlogs that were read in bulk, through temporary files on the source",
        &[],
        count(counters.bulk_bytes.load(Relaxed)),
    );
    page.put(
        "verify_failures_total",
        "Scheduled verifications that came to no result",
        &[],
        count(counters.verify_failures.load(Relaxed)),
    );
    page.put(
        "retained_wal_bytes",
        "WAL that the slot keeps",
        &[],
        status.retained_wal_bytes.and_then(count),
    );
    page.put(
        "wal_room_bytes",
        "WAL that can be written before the slot is lost",
        &[],
        status.wal_room_bytes.and_then(count),
    );
    page.put(
        "index_bytes",
        "Size of the key index and the lookups",
        &[],
        count(index_bytes + monitor.activity.lookup_bytes.load(Relaxed)),
    );
    if standing != Standing::Standby && seen.checkpoint.is_some() {
        page.put("lag_bytes", "WAL after the checkpoint", &[], status.lag_bytes.and_then(count));
        page.put(
            "lag_seconds",
            "Age of the oldest commit that the lake lacks",
            &[],
            Some(seen.lag.micros() as f64 / 1e6),
        );
        page.put(
            "state_bytes",
            "What the last save of the checkpoint wrote",
            &[],
            count(seen.checkpoint_bytes as u64),
        );
        page.put("spool_bytes", "Changes that wait for a copy", &[], count(seen.spool_bytes));
        page.put(
            "unpublish_blocked_tables",
            "Published tables that cannot be replicated, and that a lock keeps in the publication",
            &[],
            count(seen.harmful_tables as u64),
        );
        let (tables, watermark) =
            (counters.tables(), seen.lag.watermark().map(|time| time as f64 / 1e6));
        status.tables.iter().for_each(|table| {
            page.table(table, tables.get(&table.target).copied().unwrap_or_default(), watermark)
        });
    }
    drop(seen);
    let mut commits: Vec<_> = counters.commits.iter().flat_map(Histogram::collect).collect();
    commits
        .iter_mut()
        .flat_map(MetricFamily::mut_metric)
        .for_each(|metric| metric.set_label(vec![label(("pipeline", pipeline))]));
    TextEncoder::new().encode_to_string(&commits).unwrap_or_default() + &page.into_text()
}
