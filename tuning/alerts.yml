# Prometheus rules for spool. docs/operations.md says what to do about each alert.
# They take one job for each cluster, with a name that starts with "spool".
groups:
  - name: spool-nodes
    rules:
      - alert: SpoolDown
        expr: up{job=~"spool.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: SpoolShardStuck
        expr: spool_shard_stuck == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} has work and makes no turn."
      - alert: SpoolNodeLoginRefused
        expr: spool_node_login_refused == 1
        labels: {severity: critical}
        annotations:
          summary: "A stored password keeps {{ $labels.instance }} from logging in to other brokers."
      - alert: SpoolTokenKeysStale
        expr: increase(spool_jwks_fetch_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read the keys that sign tokens."
      - alert: SpoolCertificateExpiring
        expr: (spool_certificate_expiry_time_seconds > 0) - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}."
      - alert: SpoolNotReady
        expr: spool_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz says why."
      - alert: SpoolScrapeIncomplete
        expr: spool_scrape_incomplete == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Scrapes of {{ $labels.instance }} lack replicas or groups: {{ $labels.reason }}."

  - name: spool-cluster
    rules:
      - alert: SpoolNoActiveController
        expr: sum by (job) (spool_active_controller) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no active controller, so no leader can be replaced."
      - alert: SpoolSplitCluster
        expr: sum by (job) (spool_active_controller) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has {{ $value }} active controllers."
      - alert: SpoolOfflinePartitions
        expr: max by (job) (spool_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have no leader."
      - alert: SpoolUnderMinIsr
        expr: sum by (job) (spool_under_min_isr_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} refuse acks=all."
      - alert: SpoolUnderReplicated
        expr: sum by (job) (spool_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have a replica outside the ISR."
      - alert: SpoolBrokerFenced
        expr: max by (job, broker) (spool_broker_fenced) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.job }} is fenced."
      - alert: SpoolIsrFlapping
        # A restart shrinks each ISR once, so this has to last longer than its window.
        expr: sum by (job, instance) (rate(spool_isr_shrinks_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Followers of {{ $labels.instance }} keep leaving the ISR."

  - name: spool-disks
    rules:
      - alert: SpoolDirectoryOffline
        expr: spool_log_directory_offline == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.directory }} on {{ $labels.instance }} is offline."
      - alert: SpoolDirectoryFull
        # A full disk takes a few writes whenever retention has freed some room.
        expr: max_over_time(spool_log_directory_full[5m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.directory }} on {{ $labels.instance }} is full, and refuses writes."
      - alert: SpoolDiskFillingUp
        expr: |
          spool_disk_free_bytes / spool_disk_size_bytes < 0.1
          or spool_disk_free_bytes / spool_disk_size_bytes < 0.4
            and predict_linear(spool_disk_free_bytes[1h], 6 * 3600) < 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.directory }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} free."
      - alert: SpoolOfflineReplicas
        expr: spool_offline_replicas > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write {{ $value }} of its replicas."
      - alert: SpoolDamagedReplicas
        expr: sum by (job, instance) (spool_damaged_replicas) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} have damage that has not been repaired."
      - alert: SpoolCompactionStopped
        expr: sum by (job, instance) (spool_cleaner_stopped_partitions) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions on {{ $labels.instance }} are too damaged to compact."

  - name: spool-load
    rules:
      - alert: SpoolShardOverloaded
        expr: rate(spool_shard_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} busy."
      - alert: SpoolShardStalls
        expr: rate(spool_shard_stalled_seconds_total[5m]) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is stalled {{ $value | humanizePercentage }} of the time."
      - alert: SpoolMemoryShort
        expr: avg_over_time(spool_memory_used_bytes[5m]) / spool_memory_budget_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} has spent its share of spool.memory.bytes."
      - alert: SpoolDescriptorsShort
        expr: process_open_fds{job=~"spool.*"} / process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its descriptors."
      - alert: SpoolProduceSlow
        expr: histogram_quantile(0.99, rate(spool_request_duration_seconds_bucket{api="Produce"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One Produce in 100 takes {{ $value | humanizeDuration }} on {{ $labels.instance }}."
      - alert: SpoolServerErrors
        expr: rate(spool_request_errors_total{error=~"KAFKA_STORAGE_ERROR|UNKNOWN_SERVER_ERROR|REQUEST_TIMED_OUT"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps answering {{ $labels.api }} with {{ $labels.error }}."

  - name: spool-groups
    rules:
      # A group's coordinator has its offsets, and other brokers may have the watermarks.
      - record: partition:spool_group_lag:max
        expr: |
          clamp_min(
            max by (job, topic, partition) (spool_replica_high_watermark)
            - on (job, topic, partition) group_right ()
            max by (job, group, topic, partition) (spool_group_committed_offset), 0)
      - record: topic:spool_group_lag:sum
        expr: sum by (job, group, topic) (partition:spool_group_lag:max)
      - alert: SpoolConsumerStalled
        expr: |
          sum by (job, group, topic) (
            partition:spool_group_lag:max > 0
            and max by (job, group, topic, partition) (changes(spool_group_committed_offset[10m])) == 0
            and on (job, group) spool_group_members > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The group {{ $labels.group | printf \"%q\" }} has members, and does not get on in {{ $labels.topic }}."
      - alert: SpoolConsumerFallingBehind
        expr: topic:spool_group_lag:sum > 10000 and deriv(topic:spool_group_lag:sum[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The group {{ $labels.group | printf \"%q\" }} is {{ $value | humanize }} records behind in {{ $labels.topic }}."
