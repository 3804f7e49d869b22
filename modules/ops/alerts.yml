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

      - alert: KeelsonReloadRefused
        expr: keelson_config_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on its last good configuration; its /status says why the new one was refused"

      - alert: KeelsonSingletonHasNoLeader
        expr: max by (job, singleton) (keelson_fleet_singleton_has_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.job }} runs the singleton {{ $labels.singleton }}"

      - alert: KeelsonKeysHaveNoOwner
        expr: min by (job, set) (keelson_fleet_spread_unowned_shards) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Some keys of {{ $labels.set }} run on no replica of {{ $labels.job }}"

      - alert: KeelsonJobMissed
        expr: max by (job, cron_job) (increase(keelson_cron_missed_total[1h])) > 0 or max by (job, cron_job) (time() - (keelson_cron_next_run_timestamp_seconds > 0)) > 300
        labels: {severity: warning}
        annotations:
          summary: "The scheduled job {{ $labels.cron_job }} of {{ $labels.job }} has missed a slot"

      - alert: KeelsonJobFailing
        expr: max by (job, cron_job) (keelson_cron_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The scheduled job {{ $labels.cron_job }} of {{ $labels.job }} keeps failing"

      # Every replica reports the same dead letters and the same lag, so these alert once for the job.
      # "*detached" is the letters of subscriptions that may be another program's.
      - alert: KeelsonDeadLetters
        expr: max by (job, subscription) (keelson_bus_dead_letters{subscription!="*detached"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} of {{ $labels.job }} has {{ $value }} dead letters; replay or drop them from /status"

      - alert: KeelsonSubscriptionLagging
        expr: |
          max by (job, subscription) (keelson_bus_lag_messages) > 1000
            and max by (job, subscription) (deriv(keelson_bus_lag_messages[10m])) >= 0
          or max by (job, subscription) (keelson_bus_lag_messages) > 0
            and sum by (job, subscription) (rate(keelson_bus_handled_total[10m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} of {{ $labels.job }} has {{ $value }} messages waiting, and is not catching up"

      - alert: KeelsonHandlerStuck
        expr: keelson_bus_stuck_subscriptions > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A handler of {{ $labels.subscription }} on {{ $labels.instance }} does not return; /status has its stack"

      - alert: KeelsonOutboxBehind
        expr: max by (job) (keelson_outbox_backlog_age_seconds) > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Messages that {{ $labels.job }} has committed are not reaching the bus; its /status says why"

      - alert: KeelsonOutboxSetAside
        expr: max by (job) (keelson_outbox_set_aside_messages) > 0
        labels: {severity: warning}
        annotations:
          summary: "The bus has refused messages of {{ $labels.job }} for good; its control outbox-set-aside lists them"
