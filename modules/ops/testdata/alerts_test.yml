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
