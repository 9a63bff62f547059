# promtool test rules alerts.test.yml
# A check without exp_alerts expects silence.
rule_files: [alerts.yml]

tests:
  - name: a takeover is quiet, but two that stand by are not
    interval: 1m
    input_series:
      - series: waldelta_writer{job="j", instance="a", pipeline="shop"}
        values: 1x10 stale
      - series: waldelta_writer{job="j", instance="b", pipeline="shop"}
        values: 0x12 1x17 0x20
      - series: waldelta_writer{job="j", instance="c", pipeline="shop"}
        values: 0x60
    alert_rule_test:
      - {alertname: WaldeltaNoWriter, eval_time: 12m}
      - {alertname: WaldeltaNoWriter, eval_time: 30m}
      - alertname: WaldeltaNoWriter
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: critical}
            exp_annotations:
              summary: shop has no writer, and its slot holds WAL. Run waldelta check.

  - name: a pipeline vanishes beside one that stays
    interval: 1m
    input_series:
      - series: waldelta_writer{job="j", instance="a", pipeline="shop"}
        values: 1x10 stale
      - series: waldelta_writer{job="j", instance="b", pipeline="other"}
        values: 1x180
    alert_rule_test:
      - {alertname: WaldeltaNoWriter, eval_time: 14m}
      - alertname: WaldeltaNoWriter
        eval_time: 3h
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: critical}
            exp_annotations:
              summary: shop has no writer, and its slot holds WAL. Run waldelta check.

  - name: only waldelta's own scrapes count
    interval: 1m
    input_series:
      - series: up{job="waldelta", instance="a"}
        values: 1x5 0x20
      - series: up{job="node", instance="a"}
        values: 0x25
    alert_rule_test:
      - {alertname: WaldeltaDown, eval_time: 12m}
      - alertname: WaldeltaDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: waldelta, instance: a, severity: warning}
            exp_annotations:
              summary: a does not answer. The end of its log says why.

  - name: the main loop is stuck
    interval: 1m
    input_series:
      - series: waldelta_healthy{job="j", instance="a", pipeline="shop"}
        values: 1x5 0x5
    alert_rule_test:
      - {alertname: WaldeltaStuck, eval_time: 5m}
      - alertname: WaldeltaStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: j, instance: a, pipeline: shop, severity: critical}
            exp_annotations:
              summary: shop makes no progress. Read its log, and run waldelta check.

  - name: a restart of Postgres is quiet, but an outage is not
    interval: 1m
    input_series:
      - series: waldelta_source_up{job="j", instance="a", pipeline="shop"}
        values: 1 0 0 1x5 0x10
    alert_rule_test:
      - {alertname: WaldeltaSourceDown, eval_time: 2m}
      - alertname: WaldeltaSourceDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: warning}
            exp_annotations:
              summary: shop cannot reach Postgres. Run waldelta check.

  - name: a bad configuration is left in place
    interval: 1m
    input_series:
      - series: waldelta_config_reload_success{job="j", instance="a", pipeline="shop"}
        values: 1 0 0 1x5 0x10
    alert_rule_test:
      - {alertname: WaldeltaReloadFailed, eval_time: 2m}
      - alertname: WaldeltaReloadFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, instance: a, pipeline: shop, severity: warning}
            exp_annotations:
              summary: shop refused its new configuration. Mend it before the next restart.

  - name: a burst is quiet, and lasting lag outlasts a takeover
    interval: 1m
    input_series:
      - series: waldelta_lag_seconds{job="j", instance="a", pipeline="shop"}
        values: 900x5 0x13 600x4 stale
      - series: waldelta_lag_seconds{job="j", instance="b", pipeline="shop"}
        values: _x25 600x10
    alert_rule_test:
      - {alertname: WaldeltaLagging, eval_time: 5m}
      - {alertname: WaldeltaLagging, eval_time: 19m}
      - alertname: WaldeltaLagging
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: warning}
            exp_annotations:
              summary: shop is 10m 0s behind. Run waldelta status.

  - name: WAL piles up by 1 GiB a minute
    interval: 1m
    input_series:
      - series: waldelta_retained_wal_bytes{job="j", instance="a", pipeline="shop"}
        values: 0+1073741824x30
    alert_rule_test:
      - {alertname: WaldeltaRetainsWal, eval_time: 20m}
      - alertname: WaldeltaRetainsWal
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: warning}
            exp_annotations:
              summary: shop holds 30GiB of WAL. Check the source's disk.

  - name: the room runs out, unless it is unlimited
    interval: 1m
    input_series:
      - series: waldelta_retained_wal_bytes{job="j", instance="a", pipeline="shop"}
        values: 0+10x10
      - series: waldelta_wal_room_bytes{job="j", instance="a", pipeline="shop"}
        values: 100-10x10
      - series: waldelta_retained_wal_bytes{job="j", instance="b", pipeline="other"}
        values: 0+10x10
    alert_rule_test:
      - {alertname: WaldeltaSlotNearlyLost, eval_time: 7m}
      - alertname: WaldeltaSlotNearlyLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: critical}
            exp_annotations:
              summary: shop is about to lose its slot. Raise max_slot_wal_keep_size.

  - name: a table fails, and one is skipped
    interval: 1m
    input_series:
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/t", state="failed"}
        values: 0x5 1x10
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/u", state="failed"}
        values: 0x15
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/u", state="skipped"}
        values: 1x15
    alert_rule_test:
      - {alertname: WaldeltaTableFailed, eval_time: 8m}
      - alertname: WaldeltaTableFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: critical}
            exp_annotations:
              summary: public/t has failed. waldelta status has the fix.

  - name: a partition cannot be published
    interval: 1m
    input_series:
      - series: waldelta_table_left_out_parts{job="j", instance="a", pipeline="shop", target="public/t"}
        values: 0x2 1x10
    alert_rule_test:
      - {alertname: WaldeltaTableLacksParts, eval_time: 6m}
      - alertname: WaldeltaTableLacksParts
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: critical}
            exp_annotations:
              summary: public/t lacks a partition or a tenant. waldelta status has the fix.

  - name: a lock keeps a table without a key published
    interval: 1m
    input_series:
      - series: waldelta_unpublish_blocked_tables{job="j", instance="a", pipeline="shop"}
        values: 0x2 1x2
    alert_rule_test:
      - {alertname: WaldeltaCannotUnpublish, eval_time: 2m}
      - alertname: WaldeltaCannotUnpublish
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: critical}
            exp_annotations:
              summary: shop cannot unpublish a table, whose UPDATEs may be failing. The log names it.

  - name: a table's writes fail briefly, and then for good
    interval: 1m
    input_series:
      - series: waldelta_table_stalled{job="j", instance="a", pipeline="shop", target="public/t"}
        values: 1x5 0x5 1x15
    alert_rule_test:
      - {alertname: WaldeltaTableStalled, eval_time: 5m}
      - alertname: WaldeltaTableStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: warning}
            exp_annotations:
              summary: Writes to public/t keep failing. waldelta status has the reason.

  - name: one copy ends, and another does not
    interval: 1m
    input_series:
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/t", state="copying"}
        values: 1x240
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/u", state="copying"}
        values: 1x120 0x120
    alert_rule_test:
      - {alertname: WaldeltaTableStillCopying, eval_time: 2h}
      - alertname: WaldeltaTableStillCopying
        eval_time: 4h
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: warning}
            exp_annotations:
              summary: The copy of public/t does not end. waldelta status has the reason.

  - name: a table stops streaming, and one that never did is quiet
    interval: 1m
    input_series:
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/t", state="streaming"}
        values: 1x10 0x30
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/t", state="skipped"}
        values: 0x10 1x30
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/u", state="streaming"}
        values: 0x40
      - series: waldelta_table_state{job="j", instance="a", pipeline="shop", target="public/u", state="skipped"}
        values: 1x40
    alert_rule_test:
      - {alertname: WaldeltaTableSkipped, eval_time: 20m}
      - alertname: WaldeltaTableSkipped
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: warning}
            exp_annotations:
              summary: public/t is no longer replicated. waldelta status has the reason.

  - name: scheduled verify fails once, and then again and again
    interval: 1m
    input_series:
      - series: waldelta_verify_failures_total{job="j", instance="a", pipeline="shop"}
        values: 0x60 1x90 2x10 3x10 4x10
    alert_rule_test:
      - {alertname: WaldeltaVerifyFails, eval_time: 90m}
      - alertname: WaldeltaVerifyFails
        eval_time: 3h
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: warning}
            exp_annotations:
              summary: shop cannot finish its scheduled verify. The log says why.

  - name: a table holds the slot for hours
    interval: 1m
    input_series:
      - series: waldelta_table_holds_wal{job="j", instance="a", pipeline="shop", target="public/t"}
        values: 1x180
      - series: waldelta_table_holds_wal{job="j", instance="a", pipeline="shop", target="public/u"}
        values: 1x60 0x120
    alert_rule_test:
      - {alertname: WaldeltaTableHoldsWal, eval_time: 1h}
      - alertname: WaldeltaTableHoldsWal
        eval_time: 3h
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: warning}
            exp_annotations:
              summary: public/t holds the slot back while it is paused, failed or being rebuilt.

  - name: a new writer finds a new gap, and an old gap is quiet
    interval: 1m
    input_series:
      - series: waldelta_table_gaps{job="j", instance="a", pipeline="shop", target="public/t"}
        values: 1x10 stale
      - series: waldelta_table_gaps{job="j", instance="b", pipeline="shop", target="public/t"}
        values: _x20 2x10
      - series: waldelta_table_gaps{job="j", instance="a", pipeline="shop", target="public/u"}
        values: 1x30
    alert_rule_test:
      - {alertname: WaldeltaTableGap, eval_time: 10m}
      - alertname: WaldeltaTableGap
        eval_time: 21m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: warning}
            exp_annotations:
              summary: Changes to public/t may have gone unrecorded. waldelta status says when.

  - name: verify finds a difference, which is then repaired
    interval: 1m
    input_series:
      - series: waldelta_verify_equal{job="j", instance="a", pipeline="shop", target="public/t"}
        values: 1x5 0x5 1x5
    alert_rule_test:
      - {alertname: WaldeltaTableDiffers, eval_time: 5m}
      - {alertname: WaldeltaTableDiffers, eval_time: 15m}
      - alertname: WaldeltaTableDiffers
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: critical}
            exp_annotations:
              summary: public/t differs from its source. waldelta verify shows where.

  - name: one table is rebuilt often, and one twice
    interval: 1m
    input_series:
      - series: waldelta_rebuilds_total{job="j", instance="a", pipeline="shop", target="public/t"}
        values: 0x60 1+1x10
      - series: waldelta_rebuilds_total{job="j", instance="a", pipeline="shop", target="public/u"}
        values: 0x60 1 2x10
    alert_rule_test:
      - {alertname: WaldeltaTableKeepsRebuilding, eval_time: 63m}
      - alertname: WaldeltaTableKeepsRebuilding
        eval_time: 66m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: warning}
            exp_annotations:
              summary: public/t is copied again and again. The log names the cause.

  - name: values are rescued once, and a restart resets the counter
    interval: 1m
    input_series:
      - series: waldelta_rescued_values_total{job="j", instance="a", pipeline="shop", target="public/t"}
        values: 0x5 2x70 0x10
    alert_rule_test:
      - {alertname: WaldeltaValuesRescued, eval_time: 5m}
      - {alertname: WaldeltaValuesRescued, eval_time: 80m}
      - alertname: WaldeltaValuesRescued
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: public/t, severity: info}
            exp_annotations:
              summary: public/t got values that do not fit their columns. They are in _rescued.

  - name: the process that refreshes dynamic tables gives up, and no standby follows
    interval: 1m
    input_series:
      - series: waldelta_dynamic_tables_writer{job="j", instance="a", pipeline="shop"}
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: WaldeltaNoRefresher, eval_time: 12m}
      - alertname: WaldeltaNoRefresher
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: warning}
            exp_annotations:
              summary: No process refreshes the dynamic tables of shop. Start one.

  - name: a dynamic table falls behind, and then fails
    interval: 1m
    input_series:
      - series: waldelta_dynamic_table_lag_seconds{job="j", instance="a", pipeline="shop", target="gold/t"}
        values: 0+60x60
      - series: waldelta_dynamic_table_target_lag_seconds{job="j", instance="a", pipeline="shop", target="gold/t"}
        values: 600x60
      - series: waldelta_dynamic_table_state{job="j", instance="a", pipeline="shop", target="gold/t", state="failed"}
        values: 0x39 1x20
    alert_rule_test:
      - {alertname: WaldeltaDynamicTableLagging, eval_time: 24m}
      - alertname: WaldeltaDynamicTableLagging
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: gold/t, severity: warning}
            exp_annotations:
              summary: gold/t is far behind its target_lag. waldelta status shows its last refresh.
      - {alertname: WaldeltaDynamicTableLagging, eval_time: 50m}
      - {alertname: WaldeltaDynamicTableFailed, eval_time: 42m}
      - alertname: WaldeltaDynamicTableFailed
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: gold/t, severity: critical}
            exp_annotations:
              summary: gold/t cannot be refreshed. waldelta status has the reason.

  - name: a pipe rejects a record, falls behind and fails, and then its process gives up
    interval: 1m
    input_series:
      - series: waldelta_pipe_rejected_rows{job="j", instance="a", pipeline="shop", target="raw/t"}
        values: 0x9 1x60
      - series: waldelta_pipe_lag{job="j", instance="a", pipeline="shop", target="raw/t"}
        values: 5000x19 5000+2000x50
      - series: waldelta_pipe_state{job="j", instance="a", pipeline="shop", target="raw/t", state="failed"}
        values: 0x49 1x20
      - series: waldelta_pipes_writer{job="j", instance="a", pipeline="shop"}
        values: 1x59 0x10
    alert_rule_test:
      - {alertname: WaldeltaRecordsRejected, eval_time: 8m}
      - {alertname: WaldeltaPipeFallsBehind, eval_time: 25m}
      - {alertname: WaldeltaPipeStopped, eval_time: 52m}
      - {alertname: WaldeltaNoPipeLoader, eval_time: 62m}
      - alertname: WaldeltaRecordsRejected
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: raw/t, severity: info}
            exp_annotations:
              summary: raw/t got records that it cannot take. They are in its rejected table.
      - alertname: WaldeltaPipeFallsBehind
        eval_time: 48m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: raw/t, severity: warning}
            exp_annotations:
              summary: raw/t is loaded more slowly than its source grows.
      - alertname: WaldeltaPipeStopped
        eval_time: 58m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, target: raw/t, severity: critical}
            exp_annotations:
              summary: raw/t is not being loaded, or not in full. waldelta status has the reason.
      - alertname: WaldeltaNoPipeLoader
        eval_time: 68m
        exp_alerts:
          - exp_labels: {job: j, pipeline: shop, severity: critical}
            exp_annotations:
              summary: No process loads the pipes of shop. Start one.
