# Alert rules for waldelta. The thresholds are starting points. alerts.test.yml tests each rule.
groups:
  - name: waldelta-service
    rules:
      # The second half covers a pipeline whose processes have all gone, for a day.
      - alert: WaldeltaNoWriter
        expr: |
          max by (job, pipeline) (waldelta_writer or 0 * max_over_time(waldelta_writer[1d])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has no writer, and its slot holds WAL. Run waldelta check."

      - alert: WaldeltaDown
        expr: up{job=~".*waldelta.*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. The end of its log says why."

      - alert: WaldeltaStuck
        expr: waldelta_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} makes no progress. Read its log, and run waldelta check."

      - alert: WaldeltaSourceDown
        expr: max by (job, pipeline) (waldelta_source_up) == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} cannot reach Postgres. Run waldelta check."

      - alert: WaldeltaReloadFailed
        expr: waldelta_config_reload_success == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} refused its new configuration. Mend it before the next restart."

  # From here on series come from the writer only. Dropping `instance` lets an alert outlast a takeover.
  - name: waldelta-stream
    rules:
      - alert: WaldeltaLagging
        expr: max by (job, pipeline) (waldelta_lag_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind. Run waldelta status."

      - alert: WaldeltaRetainsWal
        expr: max by (job, pipeline) (waldelta_retained_wal_bytes) > 10 * 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} holds {{ $value | humanize1024 }}B of WAL. Check the source's disk."

      - alert: WaldeltaSlotNearlyLost
        expr: |
          min by (job, pipeline) (
            waldelta_wal_room_bytes / (waldelta_wal_room_bytes + waldelta_retained_wal_bytes)
          ) < 0.25
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} is about to lose its slot. Raise max_slot_wal_keep_size."

  - name: waldelta-tables
    rules:
      - alert: WaldeltaTableFailed
        expr: max by (job, pipeline, target) (waldelta_table_state{state="failed"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} has failed. waldelta status has the fix."

      - alert: WaldeltaTableLacksParts
        expr: max by (job, pipeline, target) (waldelta_table_left_out_parts) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} lacks a partition or a tenant. waldelta status has the fix."

      - alert: WaldeltaCannotUnpublish
        expr: max by (job, pipeline) (waldelta_unpublish_blocked_tables) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} cannot unpublish a table, whose UPDATEs may be failing. The log names it."

      - alert: WaldeltaTableStalled
        expr: max by (job, pipeline, target) (waldelta_table_stalled) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writes to {{ $labels.target }} keep failing. waldelta status has the reason."

      - alert: WaldeltaTableStillCopying
        expr: max by (job, pipeline, target) (waldelta_table_state{state="copying"}) == 1
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: "The copy of {{ $labels.target }} does not end. waldelta status has the reason."

      - alert: WaldeltaTableSkipped
        expr: |
          max by (job, pipeline, target) (waldelta_table_state{state="skipped"}) == 1
            and max by (job, pipeline, target) (max_over_time(waldelta_table_state{state="streaming"}[1d])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} is no longer replicated. waldelta status has the reason."

      - alert: WaldeltaVerifyFails
        expr: sum by (job, pipeline) (increase(waldelta_verify_failures_total[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} cannot finish its scheduled verify. The log says why."

      - alert: WaldeltaTableHoldsWal
        expr: max by (job, pipeline, target) (waldelta_table_holds_wal) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} holds the slot back while it is paused, failed or being rebuilt."

      - alert: WaldeltaTableGap
        expr: |
          max by (job, pipeline, target) (waldelta_table_gaps)
            > min by (job, pipeline, target) (min_over_time(waldelta_table_gaps[1d]))
        labels: {severity: warning}
        annotations:
          summary: "Changes to {{ $labels.target }} may have gone unrecorded. waldelta status says when."

      - alert: WaldeltaTableDiffers
        expr: min by (job, pipeline, target) (waldelta_verify_equal) == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} differs from its source. waldelta verify shows where."

      - alert: WaldeltaTableKeepsRebuilding
        expr: sum by (job, pipeline, target) (increase(waldelta_rebuilds_total[1h])) > 3.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} is copied again and again. The log names the cause."

      - alert: WaldeltaValuesRescued
        expr: sum by (job, pipeline, target) (increase(waldelta_rescued_values_total[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.target }} got values that do not fit their columns. They are in _rescued."

  - name: waldelta-dynamic-tables
    rules:
      - alert: WaldeltaNoRefresher
        expr: max by (job, pipeline) (waldelta_dynamic_tables_writer) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No process refreshes the dynamic tables of {{ $labels.pipeline }}. Start one."

      - alert: WaldeltaDynamicTableFailed
        expr: max by (job, pipeline, target) (waldelta_dynamic_table_state{state="failed"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} cannot be refreshed. waldelta status has the reason."

      - alert: WaldeltaDynamicTableLagging
        expr: |
          max by (job, pipeline, target) (
            waldelta_dynamic_table_lag_seconds - waldelta_dynamic_table_target_lag_seconds
          ) > 300
            unless on (job, pipeline, target) waldelta_dynamic_table_state{state=~"paused|failed"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} is far behind its target_lag. waldelta status shows its last refresh."

  - name: waldelta-pipes
    rules:
      - alert: WaldeltaNoPipeLoader
        expr: max by (job, pipeline) (waldelta_pipes_writer) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No process loads the pipes of {{ $labels.pipeline }}. Start one."

      - alert: WaldeltaPipeStopped
        expr: max by (job, pipeline, target) (waldelta_pipe_state{state=~"failed|stalled"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} is not being loaded, or not in full. waldelta status has the reason."

      - alert: WaldeltaPipeFallsBehind
        expr: |
          max by (job, pipeline, target) (min_over_time(waldelta_pipe_lag[10m]))
            > max by (job, pipeline, target) (max_over_time(waldelta_pipe_lag[10m] offset 15m)) + 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} is loaded more slowly than its source grows."

      - alert: WaldeltaRecordsRejected
        expr: max by (job, pipeline, target) (delta(waldelta_pipe_rejected_rows[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.target }} got records that it cannot take. They are in its rejected table."
