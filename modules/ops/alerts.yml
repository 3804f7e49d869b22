# Alert rules for programs that list ops.Module. Add this file to rule_files.
groups:
  - name: keelson
    rules:
      - alert: KeelsonNotReady
        expr: keelson_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been unready for 5 minutes; its /status says why"

      - alert: KeelsonUnhealthy
        expr: keelson_live == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails its liveness probe, and nothing has restarted it"

      - alert: KeelsonServiceRestarting
        expr: increase(keelson_service_restarts_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} keeps restarting"

      - alert: KeelsonChildrenInTrouble
        expr: keelson_children_troubled > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} has children in trouble: {{ $value }}"

      - alert: KeelsonCheckFailing
        expr: keelson_check_status{status!="ok"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The check {{ $labels.check }} on {{ $labels.instance }} is {{ $labels.status }}"

      - alert: KeelsonPanic
        expr: increase(keelson_service_panics_total[15m]) > 0 or increase(keelson_children_panics_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }}, or a child of it, panicked; /status has the stack"

      - alert: KeelsonAbandonedStop
        expr: increase(keelson_service_abandoned_stops_total[15m]) > 0 or increase(keelson_children_abandoned_stops_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }}, or a child of it, did not stop in time; /status has the stack"

      # Any client can cause the two reasons that are left out, so they say nothing of capacity.
      - alert: KeelsonShedding
        expr: sum without (reason) (rate(keelson_overload_shed_total{reason!~"deadline|stalled-client"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} has been shedding load for 5 minutes; /status says why"
