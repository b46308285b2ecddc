# promtool test rules tuning/alerts.test.yml
# In each case the alerts fire for the job or instance "bad", and for nothing that only comes close.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: nodes
    interval: 1m
    input_series:
      - {series: 'up{job="spool",instance="bad"}', values: 0x20}
      - {series: 'up{job="spool",instance="restarting"}', values: 1x18 0 0}
      - {series: 'up{job="other"}', values: 0x20}
      - {series: 'spool_shard_stuck{instance="bad"}', values: 0x17 1 1 1}
      - {series: 'spool_shard_stuck{instance="good"}', values: 0x19 1}
      - {series: 'spool_certificate_expiry_time_seconds{instance="bad"}', values: 86400x20}
      - {series: 'spool_certificate_expiry_time_seconds{instance="good"}', values: 2000000x20}
      - {series: 'spool_certificate_expiry_time_seconds{instance="plain"}', values: 0x20}
      - {series: 'spool_node_login_refused{instance="bad"}', values: 0x19 1}
      - {series: 'spool_node_login_refused{instance="good"}', values: 1x10 0x9}
      - {series: 'spool_jwks_fetch_failures_total{instance="bad"}', values: 0+6x20}
      - {series: 'spool_jwks_fetch_failures_total{instance="good"}', values: 0x17 3 3 3}
      - {series: 'spool_ready{instance="bad"}', values: 0x20}
      - {series: 'spool_ready{instance="good"}', values: 1x10 0x9}
      - {series: 'spool_scrape_incomplete{instance="bad"}', values: 1x20}
      - {series: 'spool_scrape_incomplete{instance="good"}', values: 0x18 1 1}
    promql_expr_test:
      - expr: &firing 'count without (alertstate, severity) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SpoolDown",job="spool",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolShardStuck",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolCertificateExpiring",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolNodeLoginRefused",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolTokenKeysStale",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolNotReady",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolScrapeIncomplete",instance="bad"}', value: 1}

  - name: controllers
    interval: 1m
    input_series:
      - {series: 'spool_active_controller{job="bad",instance="a"}', values: 1 0x4}
      - {series: 'spool_active_controller{job="bad",instance="b"}', values: 0x5}
      - {series: 'spool_active_controller{job="split",instance="a"}', values: 1x5}
      - {series: 'spool_active_controller{job="split",instance="b"}', values: 1x5}
      - {series: 'spool_active_controller{job="good",instance="a"}', values: 1 1 0 0 1 1}
      - {series: 'spool_active_controller{job="good",instance="b"}', values: 0 0 0 1 1 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="SpoolNoActiveController",job="bad"}', value: 1}
          - {labels: '{alertname="SpoolSplitCluster",job="split"}', value: 1}

  - name: partitions
    interval: 1m
    input_series:
      - {series: 'spool_offline_partitions{job="bad",instance="a"}', values: 2x40}
      - {series: 'spool_offline_partitions{job="bad",instance="b"}', values: 2x40}
      - {series: 'spool_offline_partitions{job="good"}', values: 0x39 1}
      - {series: 'spool_under_min_isr_partitions{job="bad",shard="0"}', values: 0x40}
      - {series: 'spool_under_min_isr_partitions{job="bad",shard="1"}', values: 1x40}
      - {series: 'spool_under_min_isr_partitions{job="good"}', values: 0x40}
      - {series: 'spool_under_replicated_partitions{job="bad"}', values: 5x40}
      - {series: 'spool_under_replicated_partitions{job="good"}', values: 0x33 5x6}
      - {series: 'spool_broker_fenced{job="bad",broker="3"}', values: 1x40}
      - {series: 'spool_broker_fenced{job="good",broker="3"}', values: 0x37 1x2}
      - {series: 'spool_isr_shrinks_total{instance="bad"}', values: 0+1x40}
      - {series: 'spool_isr_shrinks_total{instance="good"}', values: 0x5 500x29 1000x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SpoolOfflinePartitions",job="bad"}', value: 1}
          - {labels: '{alertname="SpoolUnderMinIsr",job="bad"}', value: 1}
          - {labels: '{alertname="SpoolUnderReplicated",job="bad"}', value: 1}
          - {labels: '{alertname="SpoolBrokerFenced",job="bad",broker="3"}', value: 1}
          - {labels: '{alertname="SpoolIsrFlapping",instance="bad"}', value: 1}
    alert_rule_test:
      - alertname: SpoolOfflinePartitions
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations: {summary: 2 partitions of bad have no leader.}

  - name: disks
    interval: 1m
    input_series:
      - {series: 'spool_log_directory_offline{instance="bad"}', values: 0x29 1}
      - {series: 'spool_log_directory_offline{instance="good"}', values: 0x30}
      - {series: 'spool_log_directory_full{instance="bad"}', values: 0x27 1 1 0}
      - {series: 'spool_log_directory_full{instance="good"}', values: 1x10 0x19}
      - {series: 'spool_disk_size_bytes{directory="low"}', values: 1000x30}
      - {series: 'spool_disk_free_bytes{directory="low"}', values: 90x30}
      - {series: 'spool_disk_size_bytes{directory="fast"}', values: 1000x30}
      - {series: 'spool_disk_free_bytes{directory="fast"}', values: 400-2x30}
      - {series: 'spool_disk_size_bytes{directory="steady"}', values: 1000x30}
      - {series: 'spool_disk_free_bytes{directory="steady"}', values: 200x30}
      - {series: 'spool_disk_size_bytes{directory="roomy"}', values: 1000x30}
      - {series: 'spool_disk_free_bytes{directory="roomy"}', values: 900-3x30}
      - {series: 'spool_offline_replicas{instance="bad"}', values: 1x30}
      - {series: 'spool_offline_replicas{instance="good"}', values: 0x30}
      - {series: 'spool_damaged_replicas{instance="bad",shard="0"}', values: 0x30}
      - {series: 'spool_damaged_replicas{instance="bad",shard="1"}', values: 0x15 1x14}
      - {series: 'spool_damaged_replicas{instance="repairing"}', values: 0x25 1x4}
      - {series: 'spool_cleaner_stopped_partitions{instance="bad"}', values: 1x30}
      - {series: 'spool_cleaner_stopped_partitions{instance="good"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SpoolDirectoryOffline",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolDirectoryFull",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolDiskFillingUp",directory="low"}', value: 1}
          - {labels: '{alertname="SpoolDiskFillingUp",directory="fast"}', value: 1}
          - {labels: '{alertname="SpoolOfflineReplicas",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolDamagedReplicas",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolCompactionStopped",instance="bad"}', value: 1}

  - name: load
    interval: 1m
    input_series:
      - {series: 'spool_shard_busy_seconds_total{instance="bad"}', values: 0+57x30}
      - {series: 'spool_shard_busy_seconds_total{instance="good"}', values: 0+50x30}
      - {series: 'spool_shard_stalled_seconds_total{instance="bad"}', values: 0+2x30}
      - {series: 'spool_shard_stalled_seconds_total{instance="good"}', values: 0+0.5x30}
      - {series: 'spool_memory_used_bytes{instance="bad"}', values: 95x30}
      - {series: 'spool_memory_budget_bytes{instance="bad"}', values: 100x30}
      - {series: 'spool_memory_used_bytes{instance="good"}', values: 10x28 100 100}
      - {series: 'spool_memory_budget_bytes{instance="good"}', values: 100x30}
      - {series: 'process_open_fds{job="spool",instance="bad"}', values: 900x30}
      - {series: 'process_max_fds{job="spool",instance="bad"}', values: 1024x30}
      - {series: 'process_open_fds{job="other"}', values: 900x30}
      - {series: 'process_max_fds{job="other"}', values: 1024x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="bad",api="Produce",le="0.262144"}', values: 0+900x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="bad",api="Produce",le="1.048576"}', values: 0+1000x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="bad",api="Produce",le="+Inf"}', values: 0+1000x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="good",api="Produce",le="0.262144"}', values: 0+995x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="good",api="Produce",le="1.048576"}', values: 0+1000x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="good",api="Produce",le="+Inf"}', values: 0+1000x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="good",api="Fetch",le="0.262144"}', values: 0+0x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="good",api="Fetch",le="1.048576"}', values: 0+1000x30}
      - {series: 'spool_request_duration_seconds_bucket{instance="good",api="Fetch",le="+Inf"}', values: 0+1000x30}
      - {series: 'spool_request_errors_total{instance="bad",error="KAFKA_STORAGE_ERROR"}', values: 0+1x30}
      - {series: 'spool_request_errors_total{instance="good",error="NOT_LEADER_OR_FOLLOWER"}', values: 0+9x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SpoolShardOverloaded",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolShardStalls",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolMemoryShort",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolDescriptorsShort",job="spool",instance="bad"}', value: 1}
          - {labels: '{alertname="SpoolProduceSlow",instance="bad",api="Produce"}', value: 1}
          - {labels: '{alertname="SpoolServerErrors",instance="bad",error="KAFKA_STORAGE_ERROR"}', value: 1}

  - name: groups, whose coordinator has no replica
    interval: 1m
    input_series:
      - {series: 'spool_replica_high_watermark{instance="a",topic="t",partition="0"}', values: 100000+1000x60}
      - {series: 'spool_replica_high_watermark{instance="b",topic="t",partition="0"}', values: 5x60}
      - {series: 'spool_replica_high_watermark{instance="a",topic="quiet",partition="0"}', values: 50x60}
      - {series: 'spool_group_committed_offset{instance="c",group="slow",topic="t",partition="0"}', values: 100000+500x60}
      - {series: 'spool_group_members{instance="c",group="slow"}', values: 1x60}
      - {series: 'spool_group_committed_offset{instance="c",group="recovering",topic="t",partition="0"}', values: 0+1500x60}
      - {series: 'spool_group_members{instance="c",group="recovering"}', values: 1x60}
      - {series: 'spool_group_committed_offset{instance="c",group="ahead",topic="t",partition="0"}', values: 100007+1000x60}
      - {series: 'spool_group_members{instance="c",group="ahead"}', values: 1x60}
      - {series: 'spool_group_committed_offset{instance="c",group="stalled",topic="quiet",partition="0"}', values: 40x60}
      - {series: 'spool_group_members{instance="c",group="stalled"}', values: 1x60}
      - {series: 'spool_group_committed_offset{instance="c",group="gone",topic="quiet",partition="0"}', values: 40x60}
      - {series: 'spool_group_members{instance="c",group="gone"}', values: 0x60}
      - {series: 'spool_group_committed_offset{instance="c",group="done",topic="quiet",partition="0"}', values: 50x60}
      - {series: 'spool_group_members{instance="c",group="done"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="SpoolConsumerFallingBehind",group="slow",topic="t"}', value: 1}
          - {labels: '{alertname="SpoolConsumerStalled",group="stalled",topic="quiet"}', value: 1}
      - expr: sum by (group) (topic:spool_group_lag:sum{topic="t"})
        eval_time: 60m
        exp_samples:
          - {labels: '{group="slow"}', value: 30000}
          - {labels: '{group="recovering"}', value: 70000}
          - {labels: '{group="ahead"}', value: 0}
