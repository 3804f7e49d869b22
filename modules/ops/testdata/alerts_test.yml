rule_files: [../alerts.yml]
tests:
  - name: a start, one restart and a brief outage raise nothing
    interval: 1m
    input_series:
      - {series: 'keelson_ready{instance="a"}', values: 0 0 1x10 0 0 1x10}
      - {series: 'keelson_live{instance="a"}', values: 1x24}
      - {series: 'keelson_service_restarts_total{instance="a",service="db"}', values: 0x12 1x12}
      - {series: 'keelson_service_panics_total{instance="a",service="db"}', values: 0x24}
      - {series: 'keelson_children_troubled{instance="a",service="tenants"}', values: 0x12 3 3 0x10}
      - {series: 'keelson_check_status{instance="a",check="db",status="ok"}', values: 1x24}
      - {series: 'keelson_check_status{instance="a",check="db",status="down"}', values: 0x24}
      - {series: 'keelson_overload_shed_total{instance="a",server="http",reason="cpu"}', values: 0x12 900x12}
      - {series: 'keelson_overload_shed_total{instance="a",server="grpc",reason="deadline"}', values: 0+50x24}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 14m, exp_samples: []}
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 24m, exp_samples: []}

  - name: lasting trouble raises every alert
    interval: 1m
    input_series:
      - {series: 'keelson_ready{instance="a"}', values: 0x20}
      - {series: 'keelson_live{instance="a"}', values: 0x20}
      - {series: 'keelson_service_restarts_total{instance="a",service="db"}', values: 0+1x20}
      - {series: 'keelson_service_panics_total{instance="a",service="tenants"}', values: 0x20}
      - {series: 'keelson_children_panics_total{instance="a",service="tenants"}', values: 0x10 1x10}
      - {series: 'keelson_service_abandoned_stops_total{instance="a",service="db"}', values: 0x10 1x10}
      - {series: 'keelson_children_troubled{instance="a",service="tenants"}', values: 3x20}
      - {series: 'keelson_check_status{instance="a",check="db",status="down"}', values: 1x20}
      - {series: 'keelson_overload_shed_total{instance="a",server="http",reason="pile-up"}', values: 0+600x20}
    promql_expr_test:
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KeelsonNotReady"}', value: 1}
          - {labels: '{alertname="KeelsonUnhealthy"}', value: 1}
          - {labels: '{alertname="KeelsonServiceRestarting"}', value: 1}
          - {labels: '{alertname="KeelsonChildrenInTrouble"}', value: 1}
          - {labels: '{alertname="KeelsonCheckFailing"}', value: 1}
          - {labels: '{alertname="KeelsonPanic"}', value: 1}
          - {labels: '{alertname="KeelsonAbandonedStop"}', value: 1}
          - {labels: '{alertname="KeelsonShedding"}', value: 1}

  - name: a failover, a mended file and jobs on time raise nothing
    interval: 1m
    input_series:
      - {series: 'keelson_config_refused{instance="a"}', values: 0x5 1 1 0x13}
      - {series: 'keelson_fleet_singleton_has_leader{job="shop",instance="a",singleton="poller"}', values: 1x18 0 1}
      - {series: 'keelson_fleet_singleton_has_leader{job="shop",instance="cut-off",singleton="poller"}', values: 0x20}
      - {series: 'keelson_fleet_spread_unowned_shards{job="shop",instance="a",set="tenants"}', values: 0x18 80 0}
      - {series: 'keelson_cron_missed_total{job="shop",instance="a",cron_job="report"}', values: 3x20}
      - {series: 'keelson_cron_next_run_timestamp_seconds{job="shop",instance="a",cron_job="report"}', values: 60+60x20}
      - {series: 'keelson_cron_failing{job="shop",instance="a",cron_job="report"}', values: 0x15 1x5}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}

  - name: a refused reload, and work that no replica does
    interval: 1m
    input_series:
      - {series: 'keelson_config_refused{instance="a"}', values: 1x20}
      - {series: 'keelson_fleet_singleton_has_leader{job="shop",instance="a",singleton="poller"}', values: 0x20}
      - {series: 'keelson_fleet_spread_unowned_shards{job="shop",instance="a",set="tenants"}', values: 80x20}
      - {series: 'keelson_cron_missed_total{job="shop",instance="a",cron_job="report"}', values: 0x10 2x10}
      - {series: 'keelson_cron_next_run_timestamp_seconds{job="shop",instance="a",cron_job="overdue"}', values: 60x20}
      - {series: 'keelson_cron_failing{job="shop",instance="a",cron_job="report"}', values: 1x20}
    promql_expr_test:
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KeelsonReloadRefused"}', value: 1}
          - {labels: '{alertname="KeelsonSingletonHasNoLeader"}', value: 1}
          - {labels: '{alertname="KeelsonKeysHaveNoOwner"}', value: 1}
          - {labels: '{alertname="KeelsonJobMissed"}', value: 2}
          - {labels: '{alertname="KeelsonJobFailing"}', value: 1}

  - name: a backlog that shrinks, a slow handler and letters that were replayed raise nothing
    interval: 1m
    input_series:
      - {series: 'keelson_bus_lag_messages{job="shop",instance="a",subscription="import"}', values: 90000-1000x30}
      - {series: 'keelson_bus_handled_total{job="shop",instance="a",subscription="import"}', values: 0+1000x30}
      - {series: 'keelson_bus_lag_messages{job="shop",instance="a",subscription="mailer"}', values: 5x30}
      - {series: 'keelson_bus_handled_total{job="shop",instance="a",subscription="mailer"}', values: 0x30}
      - {series: 'keelson_bus_handled_total{job="shop",instance="b",subscription="mailer"}', values: 0+60x30}
      - {series: 'keelson_bus_stuck_subscriptions{job="shop",instance="a",subscription="mailer"}', values: 0x27 1 1 1}
      - {series: 'keelson_bus_dead_letters{job="shop",instance="a",subscription="mailer"}', values: 3x20 0x10}
      - {series: 'keelson_bus_dead_letters{job="shop",instance="a",subscription="*detached"}', values: 3x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}

  - name: dead letters, a growing and a standing backlog, and a stuck handler
    interval: 1m
    input_series:
      - {series: 'keelson_bus_dead_letters{job="shop",instance="a",subscription="mailer"}', values: 3x30}
      - {series: 'keelson_bus_dead_letters{job="shop",instance="b",subscription="mailer"}', values: 3x30}
      - {series: 'keelson_bus_lag_messages{job="shop",instance="a",subscription="import"}', values: 0+500x30}
      - {series: 'keelson_bus_handled_total{job="shop",instance="a",subscription="import"}', values: 0+1000x30}
      - {series: 'keelson_bus_lag_messages{job="shop",instance="a",subscription="mailer"}', values: 500x30}
      - {series: 'keelson_bus_handled_total{job="shop",instance="a",subscription="mailer"}', values: 40x30}
      - {series: 'keelson_bus_stuck_subscriptions{job="shop",instance="a",subscription="mailer"}', values: 1x30}
    promql_expr_test:
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KeelsonDeadLetters"}', value: 1}
          - {labels: '{alertname="KeelsonSubscriptionLagging"}', value: 2}
          - {labels: '{alertname="KeelsonHandlerStuck"}', value: 1}

  - name: an outbox that stays behind alerts once for the fleet, and one that catches up does not
    interval: 1m
    input_series:
      - {series: 'keelson_outbox_backlog_age_seconds{job="stuck",instance="a"}', values: 0+60x20}
      - {series: 'keelson_outbox_backlog_age_seconds{job="stuck",instance="b"}', values: 0+60x20}
      - {series: 'keelson_outbox_backlog_age_seconds{job="brief",instance="c"}', values: 0x17 60 120 180}
      - {series: 'keelson_outbox_set_aside_messages{job="refused",instance="d"}', values: 0x19 1}
      - {series: 'keelson_outbox_set_aside_messages{job="brief",instance="c"}', values: 1x10 0x9}
    promql_expr_test:
      - expr: 'count by (alertname, job) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KeelsonOutboxBehind",job="stuck"}', value: 1}
          - {labels: '{alertname="KeelsonOutboxSetAside",job="refused"}', value: 1}
